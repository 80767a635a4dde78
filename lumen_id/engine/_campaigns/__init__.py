"""Test campaigns on the engine."""
