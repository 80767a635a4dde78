"""Compiling and its cache, records, callbacks and matrix kernels."""
