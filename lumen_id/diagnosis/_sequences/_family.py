"""A family of runs of one sequence, and how far another run lies from it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.ndimage import binary_erosion

from lumen_id._files import Packed
from lumen_id.diagnosis._sequences._alignment import Aligned, Timeline
from lumen_id.diagnosis._sequences._balance import balance
from lumen_id.diagnosis._sequences._gross import Responses
from lumen_id.diagnosis._sequences._modes import without_modes
from lumen_id.diagnosis._sequences._samples import Samples
from lumen_id.diagnosis._sequences._statistics import Test, Windows, extent_of, moments

_NEAR_COMMAND = 0.3  # of its range: with a command further from the family's, nothing can be told


class Comparison(NamedTuple):
    """One run against the family.

    Attributes:
        residual: Its departure from the family's mean, bins by channels.
        left: What the modes of scatter leave of that.
        statistics: Windows by channels, in the family's standard deviations. 0 where there is no value.
        gross: Level windows by channels: above 1 where the response is grossly wrong.
        differs: The bin from which a command differs from the family's, or the number of bins. Only ``gross``
            goes on from there.
        command: That command's column, or -1.
    """

    aligned: Aligned
    residual: np.ndarray
    left: np.ndarray
    statistics: np.ndarray
    gross: np.ndarray
    differs: int
    command: int


@dataclass(frozen=True)
class Family:
    """What runs of one sequence have in common, and how they scatter. Arrays are bins or windows by channels.

    Attributes:
        runs: How many there are.
        repeats: Whether they do repeat one sequence.
        tested: Each channel but the commands that a sequencer sets. Those must keep within ``tolerance``.
        mean, low, high: The runs' mean, and the band that holds them all.
        scale: The standard deviation of a bin.
        modes: The main modes of scatter, in units of ``scale``.
        covariances: Between the channels' means over whole segments.
        offset: What is added to a variance before its logarithm is taken.
        centre, spread: The mean of each statistic, and its standard deviation for a new run.
        limits, doubts: For each group of statistics and channel, in such deviations.
        rest: Each channel's level before the first event.
        weakest, strongest: The limits of a response that is not grossly wrong.
    """

    timeline: Timeline
    runs: int
    repeats: bool
    tested: np.ndarray
    tolerance: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray
    modes: np.ndarray
    covariances: np.ndarray
    offset: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    limits: np.ndarray
    doubts: np.ndarray
    rest: np.ndarray
    weakest: np.ndarray
    strongest: np.ndarray

    @cached_property
    def windows(self) -> Windows:
        return Windows.of(self.timeline.bounds)

    def compare(self, run: Samples) -> Comparison:
        aligned = self.timeline.align(run)
        residual = aligned.mean - self.mean
        differs, command = first_difference(residual, self.tolerance)
        far, _ = first_difference(residual, np.maximum(self.tolerance, _NEAR_COMMAND * extent_of(self.mean)))
        residual = np.sign(residual) * np.maximum(np.abs(residual) - self._allowance(aligned), 0)
        response, alike = (
            self.mean + residual - rest_of(aligned.mean, self.timeline, self.rest),
            residual.copy(),
        )
        response[far:] = alike[differs:] = np.nan
        gross = Responses(self.weakest, self.strongest).excess(self.windows.means(response, Test.LEVEL))
        left = self.scale * without_modes(alike / self.scale, self.modes, self.timeline.bounds)
        balanced = balance(self.windows.means(alike, Test.BALANCE), self.covariances)
        values = self.windows.statistics(alike, left, balanced, aligned.variance, self.offset)
        statistics = self.windows.one_sided((values - self.centre) / self.spread) * self.tested
        return Comparison(aligned, residual, left, statistics, gross * self.tested, differs, command)

    def scores(self, statistics: np.ndarray) -> np.ndarray:
        """Each statistic as a share of its limit."""
        return np.abs(statistics) / self.limits[self.windows.group]

    def _allowance(self, aligned: Aligned) -> np.ndarray:
        """How far a drifting channel may stray because a segment was longer or shorter than in any other run."""
        timeline, allowance = self.timeline, np.zeros_like(self.mean)
        widths = np.diff(timeline.knots) / timeline.counts
        usual = np.clip(aligned.lengths, timeline.shortest, timeline.longest)
        surplus = np.nan_to_num(aligned.lengths - usual) / widths
        for k, (first, end) in enumerate(pairwise(timeline.bounds)):
            end -= int(timeline.tail * (end - first))
            if 0 < k < len(widths) - 1 and abs(surplus[k]) > 0.5 and end - first > 3:
                mean, bins = np.nan_to_num(self.mean[first:end]), np.arange(end - first)
                slope = np.polyfit(bins[len(bins) // 2 :], mean[len(bins) // 2 :], 1)[0]
                elapsed = np.nan_to_num(aligned.times[first:end, 0] - aligned.times[first, 0]) / widths[k]
                within = np.minimum(np.round(elapsed), bins[-1]).astype(int)
                allowance[first:end] += np.abs(mean[within] + np.outer(elapsed - within, slope) - mean)
                allowance[end:] += np.abs(slope * surplus[k])
        return allowance * self.tested

    def pack(self) -> Packed:
        arrays = {
            name: value.astype(float) for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return {"timeline": self.timeline.to_json(), "runs": self.runs, "repeats": self.repeats}, arrays

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        stored: dict[str, Any] = arrays | {"tested": arrays["tested"] > 0}
        return cls(Timeline.from_json(header["timeline"]), header["runs"], header["repeats"], **stored)


def first_difference(residual: np.ndarray, tolerance: np.ndarray) -> tuple[int, int]:
    """The first bin, and the column, in which a command is beyond its tolerance for more than a moment."""
    watched = np.flatnonzero(np.isfinite(tolerance).any(axis=0))
    beyond = np.abs(residual[:, watched]) > tolerance[:, watched]
    if not (beyond.any() and (lasting := binary_erosion(beyond, np.ones((3, 1)))).any()):
        return len(residual), -1
    middle, column = np.unravel_index(lasting.argmax(), lasting.shape)
    return int(middle) - 1, int(watched[column])


def rest_of(mean: np.ndarray, timeline: Timeline, usual: np.ndarray | float = np.nan) -> np.ndarray:
    """Each channel's level before the first event, or else the ``usual`` one. Without events it is zero."""
    own = moments(mean[: timeline.counts[0]])[1] if timeline.events else np.zeros(mean.shape[1])
    return np.where(np.isnan(own), usual, own)
