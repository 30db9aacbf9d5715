"""`tune --any-shape`: chooses a few kernels that take their sizes at run time, and the regions where each wins."""
