"""Test sequences for identification."""
