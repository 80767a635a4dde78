"""The statistics that describe an aligned run: means and variances over windows of many widths."""

from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

_WIDER = 4  # each width of window is this many times the last
_LONG = 16  # bins: the fewest of a long window, and of one that shows a variance
_COVERED = 0.75  # of a window's bins must have a value


class Test(IntEnum):
    """What is averaged over a window."""

    LEVEL = 0  # the departure from the family's mean
    RELATION = 1  # what is left of that without the main modes of scatter
    BALANCE = 2  # what is left of a whole segment's, given the other channels'
    ENERGY = 3  # the square of what the modes leave
    ROUGHNESS = 4  # the variance within and between neighbouring bins


class Group(IntEnum):
    """Statistics that share a limit."""

    SHORT = 0  # levels in short windows
    LONG = 1
    LARGE = 2  # levels again, where only a departure counts that is large for the channel's range
    SHORT_RELATION = 3
    LONG_RELATION = 4
    BALANCE = 5
    ENERGY = 6
    ROUGHNESS = 7


class Windows(NamedTuple):
    """A row for each statistic of a channel, in the order of their groups.

    Attributes:
        first, end: Its bins.
        segment: That in which it ends.
        sliding: Whether it is one of a series, between its neighbours in time. The others span a segment, or
            the run up to the end of one.
    """

    test: np.ndarray
    first: np.ndarray
    end: np.ndarray
    segment: np.ndarray
    group: np.ndarray
    sliding: np.ndarray

    @classmethod
    def of(cls, bounds: np.ndarray) -> Self:
        segments = list(pairwise(bounds.tolist()))
        single = [(b, b + 1) for b in range(bounds[-1])]
        sliding = sorted(
            (window for ends in segments for window in _sliding(*ends)), key=lambda w: w[1] - w[0]
        )
        short = single + [(a, b) for a, b in sliding if b - a < _LONG]
        long = [(a, b) for a, b in sliding if b - a >= _LONG]
        whole = segments + [(0, end) for _, end in segments[1:]]
        groups = {
            Group.SHORT: (Test.LEVEL, short, []),
            Group.LONG: (Test.LEVEL, long, whole),
            Group.LARGE: (Test.LEVEL, sliding, whole),
            Group.SHORT_RELATION: (Test.RELATION, short, []),
            Group.LONG_RELATION: (Test.RELATION, long, whole),
            Group.BALANCE: (Test.BALANCE, [], whole),
            Group.ENERGY: (Test.ENERGY, [], [(a, b) for a, b in whole if b - a >= _LONG]),
            Group.ROUGHNESS: (Test.ROUGHNESS, long, [(a, b) for a, b in segments if b - a >= _LONG]),
        }
        rows = [
            (test, *window, group, k < len(series))
            for group, (test, series, others) in groups.items()
            for k, window in enumerate(series + others)
        ]
        test, first, end, group, in_series = np.array(rows).T
        return cls(test, first, end, np.digitize(end - 1, bounds[1:]), group, in_series > 0)

    @property
    def widths(self) -> np.ndarray:
        return self.end - self.first

    def means(self, values: np.ndarray, test: Test) -> np.ndarray:
        """The mean over each of a test's windows. ``values`` are bins by channels."""
        first, end = self.first[self.test == test], self.end[self.test == test]
        known, widths = np.isfinite(values), (end - first)[:, None]
        sums = np.zeros((len(values) + 1, values.shape[1]))
        np.cumsum(np.where(known, values, 0.0), axis=0, out=sums[1:])
        if known.all():
            return (sums[end] - sums[first]) / widths
        counts = np.zeros_like(sums)
        np.cumsum(known, axis=0, out=counts[1:])
        number = counts[end] - counts[first]
        return (sums[end] - sums[first]) / np.where(number < _COVERED * widths, np.nan, number)

    def statistics(
        self,
        residual: np.ndarray,
        left: np.ndarray,
        balance: np.ndarray,
        variance: np.ndarray,
        offset: np.ndarray,
    ) -> np.ndarray:
        """Windows by channels. Variances are taken as the logarithm of themselves plus an ``offset``."""
        rough = roughness(residual, variance)
        variances = np.vstack([self.means(np.square(left), Test.ENERGY), self.means(rough, Test.ROUGHNESS)])
        levels = self.means(residual, Test.LEVEL), self.means(left, Test.RELATION)
        return np.vstack([*levels, balance, np.log(np.maximum(variances, 0) + offset)])

    def one_sided(self, statistics: np.ndarray) -> np.ndarray:
        """A run is not abnormal for being calm, nor where it has no value."""
        least = np.where(self.test >= Test.ENERGY, 0.0, -np.inf)[:, None]
        return np.where(np.isnan(statistics), 0.0, np.maximum(statistics, least))


def roughness(residual: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The ``variance`` within each bin, and that between it and the last."""
    return variance + np.square(np.diff(residual, axis=0, prepend=residual[:1])) / 2


def _sliding(first: int, end: int) -> Iterator[tuple[int, int]]:
    """Windows of growing widths within a segment, each overlapping the next by half."""
    width = _WIDER
    while width < end - first:
        yield from ((a, a + width) for a in [*range(first, end - width, width // 2), end - width])
        width *= _WIDER


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean and sum of squared deviations along the first axis, without NaN."""
    known = np.isfinite(values)
    count = known.sum(axis=0)
    mean = values.sum(axis=0, where=known) / np.where(count, count, np.nan)
    return count, mean, np.square(values - mean).sum(axis=0, where=known)


def median_of(values: np.ndarray) -> np.ndarray:
    """The median along the first axis, without NaN."""
    count = np.isfinite(values).sum(axis=0)
    middle = np.take_along_axis(
        np.sort(values, axis=0), np.array([np.maximum(count - 1, 0) // 2, count // 2]), 0
    )
    return middle.mean(axis=0)


def extent_of(values: np.ndarray) -> np.ndarray:
    """The range along the first axis, without NaN."""
    return np.nan_to_num(np.fmax.reduce(values) - np.fmin.reduce(values))
