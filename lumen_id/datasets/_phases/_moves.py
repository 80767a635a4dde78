"""A command as holds, and the steps and ramps between them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from lumen_id.datasets._screening._arx import robust_std

_RESOLUTION = 0.005  # of a command's range: how closely straight lines must follow it,
_NOISE = 8.0  # or this many standard deviations of its noise
_LEAST_MOVE = 3.0  # such tolerances: a line that travels less is a hold
_MOST_CORNERS = 200  # a command with more is excitation or a controller's output, and holds nowhere
_STAIR = 0.01  # of the time from the first move to the last: shorter holds on the way up or down are a ramp


class Move(NamedTuple):
    """A step or ramp, from the first sample that has left one level to the first that has reached the next."""

    start: float
    end: float
    before: float
    after: float


def noise_of(values: np.ndarray) -> float:
    """The standard deviation of a signal's white noise, from its second differences. Ramps add nothing to it."""
    bends = np.diff(values, 2)
    bends = bends[:: 1 + len(bends) // 5000]
    bends = bends[np.isfinite(bends)]
    return float(robust_std(bends) / np.sqrt(6)) if len(bends) else 0.0


def move_tolerance(values: np.ndarray) -> float:
    """How far a command may stray and still be holding."""
    known = values[np.isfinite(values)]
    return max(_RESOLUTION * float(np.ptp(known)), _NOISE * noise_of(known)) if len(known) else 0.0


def find_moves(values: np.ndarray, tolerance: float | None = None) -> list[Move]:
    """A command's moves, in samples. A missing value means that the command is held."""
    if not np.isfinite(values).all():
        values = pd.Series(np.where(np.isfinite(values), values, np.nan)).ffill().bfill().to_numpy()
    if not np.ptp(values) > 0:
        return []
    tolerance = move_tolerance(values) if tolerance is None else tolerance
    corners = _corners(values, tolerance)
    if corners is None:
        first, last = np.flatnonzero(np.diff(values))[[0, -1]]
        return [Move(first + 1, last + 1, values[first], values[last + 1])]
    lines = [
        Move(first + 1, last, values[first], values[last])
        for first, last in pairwise(corners)
        if abs(values[last] - values[first]) > _LEAST_MOVE * tolerance
    ]
    moves = lines[:1]
    for line in lines[1:]:
        last = moves[-1]
        same_way = (line.after > line.before) == (last.after > last.before)
        if same_way and line.start - last.end <= max(1, _STAIR * (lines[-1].end - lines[0].start)):
            moves[-1] = last._replace(end=line.end, after=line.after)
        else:
            moves.append(line)
    return moves


def _corners(values: np.ndarray, tolerance: float) -> list[int] | None:
    """The samples between which straight lines follow the signal (Douglas-Peucker), or None for too many."""
    corners, pending = [0, len(values) - 1], [(0, len(values) - 1)]
    while pending:
        first, last = pending.pop()
        errors = np.abs(values[first : last + 1] - np.linspace(values[first], values[last], last - first + 1))
        if errors.max() > tolerance:
            corners.append(corner := first + int(errors.argmax()))
            pending += [(first, corner), (corner, last)]
            if len(corners) > _MOST_CORNERS:
                return None
    return sorted(corners)
