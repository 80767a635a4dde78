"""Remaining life, from a unit's own trend or from a fleet."""
