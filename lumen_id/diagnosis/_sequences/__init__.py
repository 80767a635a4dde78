"""Runs that repeat one sequence: aligning them, and comparing one with the family of the others."""
