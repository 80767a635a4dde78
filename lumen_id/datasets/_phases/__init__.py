"""The phases of a run: found from its commands and its burn, or named by the user."""
