"""Prints the seconds of one celerite2 likelihood: celerite.py ROWS OSCILLATORS LEVELS."""
import sys
import time

import celerite2
import numpy as np
from celerite2 import terms

row_count, oscillator_count, level_count = (int(float(argument)) for argument in sys.argv[1:])
hours = np.arange(float(row_count))
values = np.sin(hours)
kernel_terms = [terms.Matern32Term(sigma=0.3, rho=5.0)]
kernel_terms += [terms.RealTerm(a=0.5, c=1e-3 * (1 + k)) for k in range(level_count)]
kernel_terms += [
    terms.ComplexTerm(a=0.5, b=0.0, c=1e-3, d=0.037 * (1 + k)) for k in range(oscillator_count)
]


def time_likelihood():
    start = time.perf_counter()
    process = celerite2.GaussianProcess(terms.TermSum(*kernel_terms))
    process.compute(hours, yerr=0.2, check_sorted=False)
    process.log_likelihood(values)
    return time.perf_counter() - start


print(np.median([time_likelihood() for _ in range(5)]))
