"""Deciding the time axis of a log, and lining up those of several."""
