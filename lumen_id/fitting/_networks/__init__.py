"""The search for linear, Wiener, Hammerstein and neural state-space models."""
