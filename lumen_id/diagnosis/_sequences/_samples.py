"""A run as the comparison takes it: one array, without lone spikes and routine gaps."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lumen_id.datasets.internal import noise_of, stretches_of
from lumen_id.diagnosis._gaps import BRIEF_GAP, GAP_MARGIN

_SPIKE_NOISE = 12.0  # standard deviations of a channel's noise that a spike exceeds,
_SPIKE_HEIGHT = 0.02  # and the share of its range,
_SPIKE_RATIO = 5.0  # and times its converter's step, and the largest step among
_NEIGHBOURS = 10  # this many samples on each side
_SPARSE = 0.3  # a channel that misses this share of the samples is read slowly, and has not failed


@dataclass(frozen=True)
class Samples:
    """Samples by channels, the commands first, every ``dt`` seconds.

    ``named`` has the seconds after the first sample at which each phase that the user names begins.
    """

    values: np.ndarray
    dt: float
    named: Mapping[str, float] = field(default_factory=dict)

    @property
    def duration(self) -> float:
        return len(self.values) * self.dt


def lone_spikes(values: np.ndarray) -> np.ndarray:
    """The single samples that stand far outside a signal which goes on as before."""
    steps = np.abs(np.diff(values))
    heights = np.minimum(steps[:-1], steps[1:])
    found = 1 + np.flatnonzero(heights > _SPIKE_NOISE * noise_of(values))
    found = found[np.abs(values[found + 1] - values[found - 1]) < heights[found - 1] / 2]
    if not len(found):
        return found
    extent, converter = np.fmax.reduce(values) - np.fmin.reduce(values), steps[steps > 0].min()
    least = max(_SPIKE_HEIGHT * extent, _SPIKE_RATIO * converter * (converter < extent / 2))
    found = found[heights[found - 1] > least]
    offsets = np.r_[-_NEIGHBOURS:-1, 1:_NEIGHBOURS]
    around = np.nan_to_num(steps[np.clip(found[:, None] + offsets, 0, len(steps) - 1)])
    return found[heights[found - 1] > _SPIKE_RATIO * around.max(axis=1, initial=0)]


def long_gaps(missing: np.ndarray) -> np.ndarray:
    """The stretches without a reading that are neither brief nor the pauses of a slow sensor."""
    gaps = stretches_of(missing)
    lengths = np.diff(gaps).ravel()
    slow = len(gaps) > GAP_MARGIN and missing.mean() >= _SPARSE
    return gaps[lengths > BRIEF_GAP + (GAP_MARGIN * np.median(lengths) if slow else 0)]


def cleaned(values: np.ndarray, commands: int, *, copy: bool = True) -> np.ndarray:
    """The values with commands held through gaps, and with sensors' lone spikes and routine gaps bridged."""
    result = np.array(values, float, order="F", copy=copy or None)
    for number, column in enumerate(result.T):
        if not (known := np.isfinite(column)).all():
            column[~known] = np.nan
            if not known.any():
                continue
            if number < commands:
                column[:] = column[
                    np.maximum.accumulate(np.where(known, np.arange(len(known)), known.argmax()))
                ]
                continue
            column[~known] = np.interp(np.flatnonzero(~known), np.flatnonzero(known), column[known])
            for first, end in long_gaps(~known):
                column[first:end] = np.nan
        if number >= commands and len(column) > _NEIGHBOURS:
            spikes = lone_spikes(column)
            column[spikes] = (column[spikes - 1] + column[spikes + 1]) / 2
    return result
