"""What keeps a controller right as its plant changes: a model with factors, and the monitor that follows them."""
