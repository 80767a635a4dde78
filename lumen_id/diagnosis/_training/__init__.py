"""Fitting and calibrating a diagnoser."""
