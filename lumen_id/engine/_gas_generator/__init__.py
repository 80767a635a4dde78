"""The gas-generator engine: its physics, its sequence, its firings and its start-up task."""
