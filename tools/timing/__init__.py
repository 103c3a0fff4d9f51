"""The benchmarks that tools/benchmark.py runs, one per module."""
