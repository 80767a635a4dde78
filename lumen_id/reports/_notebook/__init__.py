"""The summaries and main pictures that results give of themselves."""
