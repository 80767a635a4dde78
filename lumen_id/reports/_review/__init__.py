"""The review of firings, as text and as a page."""
