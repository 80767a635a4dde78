"""Handing a model to other tools."""
