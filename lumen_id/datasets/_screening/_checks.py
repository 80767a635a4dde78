"""Signs that a sensor is dead, frozen or clipped."""

import numpy as np

from lumen_id.datasets._recording import Column, counted

# What loggers write for "no reading": absolute zero in Celsius and Fahrenheit, and a common marker.
_NO_READING = (-273.15, -459.67, -9999.0)


def no_reading(column: Column) -> np.ndarray | None:
    """Where a sensor gives one of those values as its lowest, or None if it never does."""
    if column.text or column.role != "sensor":
        return None
    lowest = np.fmin.reduce(column.values)
    return column.values == lowest if np.isclose(lowest, _NO_READING, rtol=1e-7, atol=0).any() else None


def mask_no_reading(column: Column, notes: list[str]) -> Column:
    dead = no_reading(column)
    if dead is None:
        return column
    notes.append(
        f"{counted(dead.sum(), 'value')} of '{column.name}' at {column.values[dead][0]:g} read as missing"
    )
    return Column(column.name, np.where(dead, np.nan, column.values), column.unit, column.declared_role)


def problems(time: np.ndarray, column: Column) -> list[str]:
    """What seems wrong with a channel, each as a phrase that starts with dead, frozen or clipped."""
    if column.text:
        return []
    known = np.isfinite(column.values)
    if not known.any():
        return ["dead: no values"]
    if column.role != "sensor" or known.sum() < 10:
        return []
    if (dead := no_reading(column)) is not None:
        return [f"dead: reads {column.values[dead][0]:g} in {dead.sum() / known.sum():.0%} of samples"]
    time, values = time[known], column.values[known]
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    if len(starts) == 1:
        return [f"dead: constant at {values[0]:g}"]
    levels, lengths = values[starts], np.diff(np.r_[starts, len(values)])
    if len(np.unique(levels[:100_000])) < 8:  # a switch, or a signal within a few steps of its converter
        return []
    found = []
    # A quiet sensor rests on one step of its converter. A frozen one was changing all the time until then.
    lively = np.convolve(lengths == 1, np.ones(20), "full")[: len(lengths)] >= np.minimum(
        17, len(lengths) // 2
    )
    stuck = (lengths >= max(20, 10 * np.percentile(lengths, 90))) & lively
    for side, limit in (("top", levels.max()), ("bottom", levels.min())):
        there = levels == limit
        nearest = levels[~there][abs(levels[~there] - limit).argmin()]
        count = lengths[there].sum()
        if (
            count >= max(5, 0.002 * len(values), 5 * lengths[levels == nearest].sum())
            and lengths[there].max() > 2
        ):
            found.append(f"clipped: {count / len(values):.1%} of samples at its {side}, {limit:g}")
            stuck &= ~there
    if stuck.any():
        worst = int(np.where(stuck, lengths, 0).argmax())
        start, end = time[starts[worst]], time[starts[worst] + lengths[worst] - 1]
        found.append(f"frozen: {levels[worst]:g} from {start:.6g} to {end:.6g} s")
    return found
