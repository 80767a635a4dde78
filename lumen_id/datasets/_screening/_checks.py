"""Signs that a sensor is dead, frozen or clipped."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lumen_id.datasets._notes import as_missing
from lumen_id.datasets._recording import Column
from lumen_id.datasets._run import constant_stretches

# What loggers write for "no reading": absolute zero in Celsius and Fahrenheit, and a common marker.
_NO_READING = (-273.15, -459.67, -9999.0)


def is_no_reading(values: np.ndarray) -> Any:
    """Whether each value is one of those."""
    return np.isclose(values[..., None], _NO_READING, rtol=1e-7, atol=0).any(axis=-1)


class SensorProblem(NamedTuple):
    """A sensor is ``dead``, ``frozen`` or ``clipped`` at this ``level``, between these times."""

    kind: str
    text: str
    level: float
    start: float
    end: float


def no_reading(values: np.ndarray) -> float:
    """The lowest of the values if it is one of those, and otherwise NaN."""
    lowest = np.fmin.reduce(values, initial=np.inf)
    return lowest if is_no_reading(lowest) else np.nan


def mask_no_reading(column: Column, notes: list[str]) -> Column:
    if column.text or column.role != "sensor" or np.isnan(marker := no_reading(column.values)):
        return column
    what = f"'{column.name}' at {marker:g}"
    return replace(column, values=as_missing(column.values, column.values == marker, "value", what, notes))


def problems(time: np.ndarray, column: Column) -> list[str]:
    """What seems wrong with a channel, each as a phrase that starts with dead, frozen or clipped."""
    if column.text:
        return []
    if not np.isfinite(column.values).any():
        return ["dead: no values"]
    found = sensor_problems(time, column.values) if column.role == "sensor" else []
    return [f"{problem.kind}: {problem.text}" for problem in found]


def sensor_problems(time: np.ndarray, values: np.ndarray) -> list[SensorProblem]:
    """What seems wrong with the values that a sensor has."""
    known = np.isfinite(values)
    if known.sum() < 10:
        return []
    time, values = time[known], values[known]
    if not np.isnan(marker := no_reading(values)):
        text = f"reads {marker:g} in {np.mean(values == marker):.0%} of samples"
        return [SensorProblem("dead", text, marker, *time[values == marker][[0, -1]])]
    starts, lengths = constant_stretches(values)
    if len(starts) == 1:
        return [SensorProblem("dead", f"constant at {values[0]:g}", values[0], time[0], time[-1])]
    levels = values[starts]
    if len(np.unique(levels[:100_000])) < 8:  # a switch, or a signal within a few steps of its converter
        return []
    found = []
    # A quiet sensor rests on one step of its converter. A frozen one was changing all the time until then.
    lively = np.convolve(lengths == 1, np.ones(20))[: len(lengths)] >= min(17, len(lengths) // 2)
    stuck = (lengths >= max(20, 10 * np.percentile(lengths, 90))) & lively
    for side, limit in (("top", levels.max()), ("bottom", levels.min())):
        there = levels == limit
        nearest = levels[~there][abs(levels[~there] - limit).argmin()]
        count, beside = lengths[there].sum(), lengths[levels == nearest].sum()
        if count >= max(5, 0.002 * len(values), 5 * beside) and lengths[there].max() > 2:
            text = f"{count / len(values):.1%} of samples at its {side}, {limit:g}"
            found.append(SensorProblem("clipped", text, limit, *time[values == limit][[0, -1]]))
            stuck &= ~there
    if stuck.any():
        worst = int(np.where(stuck, lengths, 0).argmax())
        start, end = time[starts[worst]], time[starts[worst] + lengths[worst] - 1]
        text = f"{levels[worst]:g} from {start:.6g} to {end:.6g} s"
        found.append(SensorProblem("frozen", text, levels[worst], start, end))
    return found
