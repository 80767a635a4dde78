"""A tracking task, and what a model can do for it."""
