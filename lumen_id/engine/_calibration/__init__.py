"""Fitting the engine to DLR's published figures."""
