"""Proposing, training, scoring and choosing candidate models."""
