"""A model's verdict, gains, time constants and responses, as text and on a page."""
