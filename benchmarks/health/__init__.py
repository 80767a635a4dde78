"""Benchmarks of tracking, life and diagnosis."""
