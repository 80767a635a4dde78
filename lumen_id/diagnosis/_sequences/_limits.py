"""Limits on a run's statistics, from leaving each run of the family out."""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import stdtr, stdtrit

from lumen_id.diagnosis._sequences._statistics import Group, moments

RUN_RATE = 0.01  # of healthy runs are flagged, in all
FEWEST_RUNS = 5  # with fewer, only large departures can be told from scatter
PRESENT = 0.6  # of the runs must have a value, for the family to have one
# The part of that rate for each group, and the part that a family of ten or fewer adds for large
# departures. Few ways of scattering are large, and the faults that matter are, so that is where it buys the most.
_PART, _LARGE_PART, _SMALL_FAMILY = 0.1, 0.35, 10
# The variance of a short window is pooled with its neighbours', which multiplies its degrees of freedom.
_ALIKE, _POOLED = 9, {Group.SHORT: 2.0, Group.SHORT_RELATION: 1.5}
_DOUBT_RATE = 5.0  # times those rates, for a doubt,
_DOUBT = 7.0  # which also takes as many deviations as would be plain in a large family
_TYPICAL_RATE = 2e-4  # of one statistic
# Times the distance from a channel's held-out median to its largest, for so many runs. With few, the largest is
# mostly chance, which Student's limit allows for already.
_TAIL_RUNS, _TAIL = (10, 30, 100), (1.15, 1.55, 1.7)


def _student_limit(rate: float, freedom: np.ndarray | float) -> np.ndarray:
    return -stdtrit(freedom, rate / 2)


def standardised(values: np.ndarray, floor: np.ndarray, sliding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each statistic's mean and spread. ``values`` become each run's t statistic against the other runs."""
    least = np.square(floor)

    def deviation(variance: np.ndarray) -> np.ndarray:
        """A variance that is low by chance is raised to that of the quieter side."""
        own = np.maximum(variance, least)
        series = np.log(np.fmax(own[sliding], 1e-300))
        sides = (uniform_filter1d(series, _ALIKE, axis=0, origin=side * (_ALIKE // 2)) for side in (1, -1))
        own[sliding] = np.maximum(own[sliding], np.exp(np.minimum(*sides)))
        return np.sqrt(own)

    count, centre, squares = moments(values)
    present = np.where(count >= max(PRESENT * len(values), 2), count, np.nan)
    # Where some runs have no value, the spread is widened to suit a limit that is set for all of them.
    limits = _student_limit(_TYPICAL_RATE, np.arange(len(values) + 1.0) - 1)
    wider, inflation = (limits / limits[-1])[count], present / (present - 1)
    for own in values:
        own -= centre
        others = np.maximum(squares - inflation * np.square(own), 0) / np.maximum(present - 2, 1)
        own *= np.sqrt(inflation) / (wider * deviation(others))
    return centre, wider * deviation(squares / (present - 1)) * np.sqrt(1 + 1 / present)


def calibrated_limits(
    statistics: np.ndarray, groups: np.ndarray, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """The limits for an alarm and for a doubt, groups by channels, from held-out runs by windows by channels.

    The smallest p-value of many correlated tests is close to exponential. Its mean over the held-out runs tells
    how many independent tests a group amounts to, and so the limit for a rate far below one in the number of
    runs. A channel whose tails are heavier than that gets a wider limit.
    """
    runs, _, channels = statistics.shape
    limits = np.full((2, len(Group), channels), np.inf)
    for group in np.unique(groups) if runs > 2 else ():
        own, pooled = statistics[:, groups == group], _POOLED.get(group, 1.0)
        largest = np.maximum(own.max(axis=1), -own.min(axis=1))
        chance = np.minimum(2 * stdtr(pooled * (runs - 2), -largest.max(axis=1)), 0.5)
        allowed = rate * (_PART + _LARGE_PART * min(_SMALL_FAMILY / runs, 1) ** 2 * (group == Group.LARGE))
        each = allowed * max(-np.log1p(-chance).mean(), 1 / own[0].size)
        median = np.median(largest, axis=0)
        tail = median + np.interp(runs, _TAIL_RUNS, _TAIL) * (largest.max(axis=0) - median)
        for row, chosen in enumerate([each, _DOUBT_RATE * each]):
            limits[row, group] = np.maximum(_student_limit(chosen, pooled * (runs - 1)), tail)
    if runs < FEWEST_RUNS:
        limits[:, np.arange(len(Group)) != Group.LARGE] = np.inf
    return limits[0], np.maximum(limits[1], _DOUBT)
