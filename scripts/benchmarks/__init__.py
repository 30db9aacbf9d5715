"""The measurements behind docs/benchmarks.md. scripts/benchmark runs them."""
