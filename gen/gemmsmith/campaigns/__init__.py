"""Many problems at once: tables, budgets, several GPUs and Dask."""
