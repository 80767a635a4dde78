"""Runs made ready for a fit: screened, standardised and split."""
