"""The residual tests, which assume nothing about a fault. `_table` lists them."""
