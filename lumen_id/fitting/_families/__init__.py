"""How each model family is fitted, one file each."""
