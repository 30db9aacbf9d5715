"""The search, and the worker process that checks and times its candidates."""
