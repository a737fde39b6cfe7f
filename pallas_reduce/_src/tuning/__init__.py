"""The tuner: the search, what a candidate must compute, and how it is timed."""
