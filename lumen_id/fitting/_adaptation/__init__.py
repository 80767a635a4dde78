"""Adapting a fitted model to a changed plant."""
