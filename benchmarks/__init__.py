"""Benchmarks: `python -m benchmarks` times, and `python -m benchmarks static` counts."""
