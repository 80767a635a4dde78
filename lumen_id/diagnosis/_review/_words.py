"""Numbers as a finding gives them."""

from collections.abc import Sequence

import numpy as np

from lumen_id.datasets.internal import counted


def amount(value: float, unit: str = "", digits: int = 3) -> str:
    """So many significant digits, without an exponent for any usual size."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded + 0.0:{'.12g' if abs(rounded) >= 1 else 'g'}} {unit}".rstrip()


def digits_for(value: float, difference: float) -> int:
    """Enough significant digits to show a ``difference`` beside a ``value``."""
    if not (value and difference and np.isfinite(value / difference)):
        return 3
    return int(np.clip(np.floor(np.log10(abs(value))) - np.floor(np.log10(abs(difference))) + 2, 3, 7))


def seconds(time: float) -> str:
    return f"{round(time, 4) + 0.0:.10g} s"


def stretch(start: float, end: float) -> str:
    return f"from {seconds(start).removesuffix(' s')} to {seconds(end)}"


def some_of(names: Sequence[str], noun: str, most: int = 5) -> str:
    return ", ".join(names[:most]) + f" and {counted(len(names) - most, f'more {noun}')}" * (
        len(names) > most
    )
