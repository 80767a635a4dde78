"""Training a policy on a surrogate."""
