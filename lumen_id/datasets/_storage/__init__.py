"""Stored runs: one netCDF file, or a folder of them."""
