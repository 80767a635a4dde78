"""Benchmarks of control."""
