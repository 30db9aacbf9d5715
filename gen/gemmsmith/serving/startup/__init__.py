"""The folder that `record` and `run` put on a program's PYTHONPATH."""
