"""The monitor over recorded runs, and its verdicts."""
