"""The rows of `scripts/benchmark.py`, and their baselines."""
