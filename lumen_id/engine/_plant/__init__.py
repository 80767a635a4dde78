"""The engine's equations, parameters and signals."""
