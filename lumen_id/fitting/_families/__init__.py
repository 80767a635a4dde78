"""How each family besides the networks is fitted."""
