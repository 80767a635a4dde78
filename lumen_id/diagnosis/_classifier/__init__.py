"""Naming faults from labelled examples."""
