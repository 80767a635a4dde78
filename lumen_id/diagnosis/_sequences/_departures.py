"""From a comparison's statistics to the channels that left the family, and when."""

from typing import NamedTuple

import numpy as np

from lumen_id.diagnosis._sequences._family import Comparison, Family
from lumen_id.diagnosis._sequences._statistics import Group, Test, roughness

_PLAIN = 3.0  # standard deviations at which a single bin has left the family
_MINOR = 0.25  # of a departure: a smaller offset before it is no part of it, however unusual
_APART, _EPISODES = 0.1, 3  # of the sequence lies between two departures of a channel, and their most
_GROSS_RANK = 1e3  # puts a gross failure before any other
_SMEARED = 0.8  # of the largest statistic that only the relations show: smaller ones may be its echo


class Departure(NamedTuple):
    """A stretch in which one channel is out of family.

    Attributes:
        first, end: The bins in which it is.
        window: The statistic that shows its beginning best, and ``test`` is that statistic's.
        doubtful: Whether only a larger family could tell that it is no scatter.
        size: How far out it is. It ranks the departures of one run.
    """

    column: int
    first: int
    end: int
    window: int
    test: Test
    doubtful: bool
    size: float


def departures(family: Family, comparison: Comparison) -> list[Departure]:
    """A fault distorts the scores of the modes, and through them every channel's relations to the others.

    So those count only where no level or roughness tells, and doubts only where nothing else does.
    """
    windows, scores = family.windows, family.scores(comparison.statistics)
    gross = np.pad(comparison.gross, ((0, len(scores) - len(comparison.gross)), (0, 0)))
    direct = np.isin(windows.test, [Test.LEVEL, Test.ROUGHNESS])[:, None]
    plain = np.where(gross > 1, _GROSS_RANK * gross, scores * direct)
    sizes = np.abs(comparison.statistics) * (scores > 1)
    indirect = sizes * (sizes.max(axis=0) >= _SMEARED * sizes.max())
    doubts = np.abs(comparison.statistics) / family.doubts[windows.group] * direct
    for table in plain, indirect, doubts:
        if len(columns := np.flatnonzero(table.max(axis=0) > 1)):
            return [
                Departure(int(j), first, end, row, Test(windows.test[row]), table is doubts, size)
                for j in columns
                for first, end, row, size in _episodes(family, comparison, j, table[:, j])
            ]
    return []


def measured_and_expected(family: Family, comparison: Comparison, found: Departure) -> tuple[float, float]:
    """The channel's mean over the window, and a healthy run's. For a variance, its worst bin stands in."""
    row, j = found.window, found.column
    bins = np.arange(family.windows.first[row], family.windows.end[row])
    bins = bins[np.isfinite(comparison.residual[bins, j])]
    if found.test >= Test.ENERGY:
        bins = bins[np.abs(comparison.residual[bins, j]).argmax(keepdims=True)]
    measured = float(comparison.aligned.mean[bins, j].mean())
    if found.test in (Test.RELATION, Test.BALANCE):
        return measured, measured - float(
            family.centre[row, j] + comparison.statistics[row, j] * family.spread[row, j]
        )
    return measured, float(family.mean[bins, j].mean())


def rms_and_usual(family: Family, comparison: Comparison, window: int, column: int) -> np.ndarray:
    """The root of a window's variance, and of the family's."""
    excess = comparison.statistics[window, column] * family.spread[window, column]
    offset = family.offset[window - np.sum(family.windows.test < Test.ENERGY), column]
    return np.sqrt(np.maximum(np.exp(family.centre[window, column] + np.array([excess, 0])) - offset, 0))


def _episodes(
    family: Family, comparison: Comparison, column: int, scores: np.ndarray
) -> list[tuple[int, int, int, float]]:
    """The first and end bin of each stretch in which a channel is out, the window that tells it, and its size."""
    windows, beyond = family.windows, np.flatnonzero(scores > 1)
    # A window that ends early and is short says most about the beginning.
    beyond = beyond[np.lexsort((windows.widths[beyond], windows.end[beyond]))]
    episodes: list[tuple[int, int, int, float]] = []
    if windows.test[beyond[0]] == Test.LEVEL and np.isclose(comparison.aligned.dt, family.timeline.dt):
        beyond = np.r_[_forerunner(family, comparison, column, windows.first[beyond[0]]), beyond]
    while len(beyond):
        row = beyond[0]
        first = _change_point(family, comparison, column, row, backwards=True)
        end = max(_change_point(family, comparison, column, row, backwards=False), windows.end[row])
        within = beyond[windows.end[beyond] <= end]
        signs = np.sign(comparison.statistics[within, column])
        alike = within[(windows.test[within] == windows.test[row]) & (signs == signs[0])]
        size = float(scores[beyond[windows.first[beyond] < end]].max())
        if episodes and (first - episodes[-1][1] < _APART * len(family.mean) or len(episodes) == _EPISODES):
            episodes[-1] = (episodes[-1][0], end, episodes[-1][2], max(size, episodes[-1][3]))
        else:
            episodes.append((first, end, int(alike[scores[alike].argmax()]), size))
        beyond = beyond[windows.first[beyond] >= end]
    return episodes


def _forerunner(family: Family, comparison: Comparison, column: int, end: int) -> np.ndarray:
    """The first bin before ``end`` that is far out in a channel which is out of family anyway, if there is one.

    It need not stand out among all channels, so at the family's own rate it gets no allowance for timing.
    A bin's number is also its row among the windows.
    """
    deviations = np.abs(comparison.residual[:end, column]) / family.scale[:end, column]
    return np.flatnonzero(deviations > family.limits[Group.SHORT, column])[:1]


def _change_point(
    family: Family, comparison: Comparison, column: int, window: int, *, backwards: bool
) -> int:
    """Where the departure that a window shows began or ended, by Page's cumulative sum."""
    test, first, end = (int(part[window]) for part in family.windows[:3])
    if test == Test.BALANCE:
        return first if backwards else end
    residual = (comparison.left if test in (Test.RELATION, Test.ENERGY) else comparison.residual)[:, column]
    if test >= Test.ENERGY:  # half way between the usual variance and the window's
        own, usual = np.square(rms_and_usual(family, comparison, window, column))
        variance = comparison.aligned.variance[:, column]
        squares = np.square(residual) if test == Test.ENERGY else roughness(residual, variance)
        evidence = np.clip(np.nan_to_num(squares) - (own + usual) / 2, usual - own, own - usual)
    else:
        residual = np.nan_to_num(residual) * np.sign(np.nansum(residual[first:end]))
        deviations = residual / np.maximum(
            family.scale[:, column], _MINOR * residual[first:end].mean() / _PLAIN
        )
        # A bin that is far out counts no more than a plain one, lest it join stretches with nothing in common.
        # An offset that was there before the first event, and no fault then, is none until it grows.
        before = family.timeline.counts[0]
        if backwards and first >= before and (offset := np.median(deviations[:before])) > _PLAIN / 2:
            deviations -= min(offset, deviations[first:end].mean() / 2)
        evidence = np.clip(deviations - min(_PLAIN, deviations[first:end].mean() / 2), -2 * _PLAIN, _PLAIN)
    if backwards:
        return end - 1 - int(evidence[:end][::-1].cumsum().argmax())
    return first + 1 + int(evidence[first:].cumsum().argmax())
