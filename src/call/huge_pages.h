#ifndef RKHS_CALL_HUGE_PAGES_H
#define RKHS_CALL_HUGE_PAGES_H

#include <stddef.h>

/* Requests transparent huge pages for a large, newly allocated array, which makes the first writes
 * several times faster. */
void advise_huge_pages(void *start, size_t bytes);

#endif
