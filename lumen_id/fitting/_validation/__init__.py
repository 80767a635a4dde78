"""A fitted model on new runs: prediction and validation."""
