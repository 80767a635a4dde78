"""Nonlinear least squares for any model structure."""
