"""The wording of notes on what was dropped, repaired or assumed."""

import numpy as np


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_note(count: int | np.integer, noun: str, note: str) -> list[str]:
    """The note with "3 rows" or the like in place of its ``{}``, or no note if the count is 0."""
    return [note.replace("{}", counted(int(count), noun), 1)] if count else []


def as_missing(values: np.ndarray, bad: np.ndarray, noun: str, what: str, notes: list[str]) -> np.ndarray:
    """The values with NaN where they are ``bad``, and a note of how many those are."""
    notes += count_note(np.count_nonzero(bad), noun, f"{{}} of {what} read as missing")
    return np.where(bad, np.nan, values) if bad.any() else values
