"""Comparisons with peers and published results. Run ``python -m benchmarks --help``."""
