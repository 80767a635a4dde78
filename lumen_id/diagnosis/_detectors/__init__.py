"""The detectors that are learned from healthy data alone. `_table` lists them."""
