"""Benchmarks of making and reading runs."""
