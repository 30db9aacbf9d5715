"""Records the products of a running program, and serves them from tuned kernels."""
