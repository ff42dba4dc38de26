"""Benchmarks. Each runs as `python -m benchmarks.NAME` from the root of a checkout and prints Markdown."""
