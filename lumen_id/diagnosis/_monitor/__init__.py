"""The online monitor: residual tests, and the management of faults."""
