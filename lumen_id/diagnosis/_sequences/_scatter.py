"""The least scatter to assume, where a few runs may by chance show less than there is."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter, minimum_filter1d

from lumen_id.diagnosis._sequences._samples import Samples
from lumen_id.diagnosis._sequences._statistics import Group, Test, Windows, extent_of, moments

LARGE = 0.008  # of a channel's range: the least scatter where only large departures count
_OF_RANGE, _OF_LEVEL = 3e-4, 1e-5  # no sensor repeats better than this,
_OF_STEP, _COARSEST = 0.3, 0.05  # nor than this share of its converter's step, up to this share of its range
_DITHER = 3.0  # noise so many times that resolution makes a mean so many times finer
_NOISE_BINS = 15  # over which the noise is taken to be alike
_JITTER_REACH = 2.0  # deviations of its timing: an edge that moves so far
_JITTER_DEVIATIONS = 4.0  # is out of family by no more than so many
_SUDDEN = 0.5  # of a channel's range: a step of this size between two bins may come a bin early or late
_SLIP = 0.25  # of a bin: the least jitter of a single bin on a slope. A short window has a little less
_NEIGHBOUR = 0.5  # of the next bin's scatter, which is the least that a bin has
_LEAST_LOG_SCATTER = 0.25  # of the logarithm of a variance
_UNSEEN = 5.0  # over the number of runs: more of that, since few runs may lack a whole mode of scatter
_EDGE = 0.5  # of the roughness of a nearby edge, which is added so that the edge's jitter does not count


class Scatter(NamedTuple):
    """Bins by channels, and for each channel its range and the ``least`` scatter that means anything.

    Attributes:
        scale: The standard deviation between the runs.
        noise: Its white part.
        jitter: What the timing of nearby edges would cause in a larger family.
        steps: The mean's larger step to a neighbouring bin.
    """

    scale: np.ndarray
    noise: np.ndarray
    jitter: np.ndarray
    steps: np.ndarray
    extent: np.ndarray
    least: np.ndarray

    @classmethod
    def of(cls, runs: Sequence[Samples], mean: np.ndarray, residuals: np.ndarray, bounds: np.ndarray) -> Self:
        extent, steps, least = extent_of(mean), steps_beside(mean), _resolution(runs, mean)
        differences = _variance(np.diff(residuals, axis=1, prepend=np.nan)) / 2
        noise = np.sqrt(
            np.column_stack([median_filter(own, _NOISE_BINS, mode="mirror") for own in differences.T])
        )
        scale = np.maximum(np.maximum(np.sqrt(_variance(residuals)), noise), least)
        moved = np.maximum(_moved_edges(mean, residuals, bounds), steps * (steps > _SUDDEN * extent))
        nearby = _NEIGHBOUR * maximum_filter1d(scale, 3, axis=0)
        jitter = np.maximum(moved / _JITTER_DEVIATIONS, nearby * (nearby > scale))
        return cls(scale, noise, jitter, steps, extent, least)

    def floor(self, windows: Windows, runs: int) -> np.ndarray:
        """Windows by channels: the least spread of each statistic."""
        floors = []
        for test in Test:
            widths, groups = (part[windows.test == test, None] for part in (windows.widths, windows.group))
            if test >= Test.ENERGY:  # the logarithm of a mean of correlated squares
                floor = np.maximum(np.sqrt(3 / widths), _LEAST_LOG_SCATTER) + _UNSEEN / runs * (
                    test == Test.ENERGY
                )
                floors.append(floor * np.ones_like(self.least))
                continue
            white = np.sqrt(np.abs(windows.means(np.square(self.noise), test)) / widths)
            slip = _SLIP / np.sqrt(widths) * np.isin(groups, [Group.SHORT, Group.SHORT_RELATION])
            timing = np.maximum(windows.means(self.jitter, test), slip * windows.means(self.steps, test))
            least = np.where(white * np.sqrt(widths) > _DITHER * self.least, self.least / _DITHER, self.least)
            least = np.maximum(least, LARGE * self.extent * (groups == Group.LARGE))
            floors.append(np.maximum(np.maximum(white, timing), least))
        return np.vstack(floors)

    def offset(self, windows: Windows, within: np.ndarray) -> np.ndarray:
        """What is added to each variance, given the usual variance ``within`` each bin."""
        edges = maximum_filter1d(within + np.square(self.jitter) + np.square(self.steps), 5, axis=0)
        rough = _EDGE * np.abs(windows.means(edges, Test.ROUGHNESS))
        return np.pad(rough, ((np.sum(windows.test == Test.ENERGY), 0), (0, 0))) + np.square(self.least)


def steps_beside(mean: np.ndarray) -> np.ndarray:
    """For each bin, the larger of the steps to its neighbours."""
    steps = np.abs(np.nan_to_num(np.diff(mean, axis=0, prepend=np.nan, append=np.nan)))
    return np.maximum(steps[:-1], steps[1:])


def _variance(values: np.ndarray) -> np.ndarray:
    count, _, squares = moments(values)
    return squares / np.maximum(count - 1, 1)


def _resolution(runs: Sequence[Samples], mean: np.ndarray) -> np.ndarray:
    some = [np.diff(run.values[:: 1 + len(run.values) // 1000], axis=0) for run in runs[:10]]
    steps, extent = np.abs(np.concatenate(some)), extent_of(mean)
    converter = np.minimum(_OF_STEP * steps.min(axis=0, where=steps > 0, initial=np.inf), _COARSEST * extent)
    return np.fmax(
        np.fmax.reduce([_OF_RANGE * extent, _OF_LEVEL * np.fmax.reduce(np.abs(mean)), converter]), 1e-12
    )


def _moved_edges(mean: np.ndarray, residuals: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How much each bin would change if the mean came early or late.

    A sharp edge gives a few runs no scatter at all just beyond the latest of them. Each run's delay in a segment
    is its residual's regression on the mean's slope.
    """
    level, moved = np.where(np.isnan(mean), moments(mean)[1], mean), np.zeros_like(mean)
    slope = np.nan_to_num(np.gradient(mean, axis=0)) if len(mean) > 1 else moved
    for first, end in pairwise(bounds):
        own = slope[first:end]
        delays = np.nansum(residuals[:, first:end] * own, axis=1) / (np.square(own).sum(axis=0) + 1e-300)
        reach = np.round(
            np.minimum(_JITTER_REACH * np.sqrt(np.square(delays).mean(axis=0)), (end - first) / 4)
        )
        for bins in np.unique(reach[reach > 0]).astype(int):
            part, size = level[first:end, reach == bins], 2 * bins + 1
            above, below = maximum_filter1d(part, size, axis=0), minimum_filter1d(part, size, axis=0)
            moved[first:end, reach == bins] = np.maximum(above - part, part - below)
    return np.nan_to_num(moved)
