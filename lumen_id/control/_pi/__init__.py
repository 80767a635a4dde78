"""The PI controller and its tuning."""
