"""Measurements of the real product, each run as `python -m benchmarks.NAME`."""
