# Knot selection on [0, 1] for a constrained fit. The exact minimiser has knots at the observations
# and at the ends of the intervals where a constraint is active.

# Knots at about `count` of the sites `t`, at least `min_spacing` apart; wide gaps are subdivided.
choose_spline_breaks <- function(t, count, min_spacing, edf, fine) {
  knots <- t[select_evenly_spaced_indices(length(t), count)]
  knots <- knots[knots > min_spacing & knots < 1 - min_spacing]
  knots <- knots[!duplicated(floor(knots / (2 * min_spacing)))]
  knots <- c(0, knots[diff(c(0, knots)) > min_spacing], 1)
  # A near-interpolating curve needs several polynomial pieces between adjacent sites.
  min_piece_count <- if (fine) {
    min(4, floor(8 * edf / (length(knots) - 1)))
  } else {
    1 + (edf > length(knots) / 2)
  }
  knots <- insert_graded_knots(knots, 1 / count, if (fine) 2 else 3)
  gaps <- diff(knots)
  piece_counts <- pmax.int(ceiling(gaps * count - 1e-6), min_piece_count)
  piece_counts <- pmax.int(1, pmin.int(piece_counts, gaps %/% min_spacing))
  offsets <- (sequence(piece_counts) - 1) * rep(gaps / piece_counts, piece_counts)
  c(rep(knots[-length(knots)], piece_counts) + offsets, 1)
}

# An active constraint can cause high curvature at the boundary of a dense region of data. From
# there the knot spacing increases geometrically, by the factor `growth`, up to `max_spacing`.
insert_graded_knots <- function(knots, max_spacing, growth) {
  gaps <- diff(knots)
  n <- length(gaps)
  local_spacings <- c(Inf, Inf, gaps[-1] + gaps[-n], Inf, Inf)
  max_offsets <- pmin.int(gaps / 3, max_spacing)
  build_geometric_knots <- function(origin, spacing, direction) {
    knot_counts <- pmax.int(0, floor(log(max_offsets / spacing, growth)) + 1)
    rep(origin, knot_counts) +
      direction * rep(spacing, knot_counts) * growth^(sequence(knot_counts) - 1)
  }
  new_knots <- c(
    build_geometric_knots(knots[-n - 1], local_spacings[seq_len(n)], 1),
    build_geometric_knots(knots[-1], local_spacings[seq_len(n) + 3], -1)
  )
  if (length(new_knots)) sort.int(c(knots, new_knots), method = "quick") else knots
}
