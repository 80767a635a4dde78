"""Learning a family from its runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from lumen_id.datasets.internal import noise_of, robust_std
from lumen_id.diagnosis._sequences._alignment import Aligned, Timeline
from lumen_id.diagnosis._sequences._balance import fit_balance
from lumen_id.diagnosis._sequences._family import Family, first_difference, rest_of
from lumen_id.diagnosis._sequences._gross import Responses
from lumen_id.diagnosis._sequences._limits import PRESENT, RUN_RATE, calibrated_limits, standardised
from lumen_id.diagnosis._sequences._modes import principal_modes, without_modes
from lumen_id.diagnosis._sequences._samples import Samples
from lumen_id.diagnosis._sequences._scatter import LARGE, Scatter, steps_beside
from lumen_id.diagnosis._sequences._statistics import Group, Test, Windows, extent_of, median_of, moments

FEWEST_CHECKED = 4  # runs, among which one can be told to be a stray
_STRAYS = 0.25  # of the runs may be left out as strays,
_ODD = 2.5  # if one lies this many times as far from their median as is usual
_STRAY = 3.0  # and then proves grossly wrong, or so many times the others' limit on large departures away
_BETTER = 0.9  # the share of the variance that another alignment must leave to be chosen
_REPEATED = 0.7  # of a channel's variation within a run: what the family's mean explains if it repeats
_FIRST_LOOK = 16  # runs
_MOST, _LIKE_LENGTH = 0.8, 1.5  # of runs without events must be within this factor of the usual length
_SET = 1e-3  # of its range: a command with less noise is set by a sequencer
_SAME_COMMAND = 0.02  # of its range,
_COMMAND_DEVIATIONS = 5.0  # or so many deviations where the runs differ: how far a command may differ


class FittedFamily(NamedTuple):
    """A family, and how each of its ``members``, by their places among the given runs, compares with the others.

    ``statistics`` are those of a `Comparison`, a row for each member.
    """

    family: Family
    members: list[int]
    statistics: np.ndarray


def fit_family(
    runs: Sequence[Samples], commands: int, lead: int | None = None, rate: float = RUN_RATE
) -> FittedFamily:
    """The family of runs whose first columns are ``commands``, and whose burn shows in the column ``lead``.

    A run that is plainly no member would hide every fault like its own, so it is left out.
    """
    fitted, oddest = _fit(runs, list(range(len(runs))), commands, lead, rate)
    while oddest is not None and len(fitted.members) >= max(FEWEST_CHECKED, (1 - _STRAYS) * len(runs) + 1):
        others, next_oddest = _fit(runs, [k for k in fitted.members if k != oddest], commands, lead, rate)
        comparison = others.family.compare(runs[oddest])
        large = others.family.scores(comparison.statistics)[others.family.windows.group == Group.LARGE]
        if comparison.gross.max() <= 1 and large.max() <= _STRAY:
            break
        fitted, oddest = others, next_oddest
    return fitted


def _fit(
    given: Sequence[Samples], members: list[int], commands: int, lead: int | None, rate: float
) -> tuple[FittedFamily, int | None]:
    """The family of the ``members``, and the one that may be a stray."""
    runs = [given[k] for k in members]
    timeline, aligned = _best_alignment(runs, commands, lead)
    bounds, windows = timeline.bounds, Windows.of(timeline.bounds)
    levels, variances = np.array([own.mean for own in aligned]), np.array([own.variance for own in aligned])
    repeated, usual, repeats = (
        _repeated(levels),
        median_of(levels),
        _is_sequence(runs, timeline, levels, commands),
    )
    tested, tolerance = _command_tolerances(
        runs[0], levels[:, :, :commands] - usual[:, :commands], usual, repeated
    )
    for own in levels:
        own[first_difference(own - usual, tolerance)[0] :] = np.nan
    count, mean, _ = moments(levels)
    mean[count < PRESENT * len(runs)] = np.nan
    residuals, within = levels - mean, np.nan_to_num(moments(variances)[1])
    scatter = Scatter.of(runs, mean, residuals, bounds)
    scale, offset = scatter.scale, scatter.offset(windows, within)

    floor = scatter.floor(windows, len(runs))
    means = np.array([windows.means(own, Test.BALANCE) for own in residuals]) * tested
    covariances, balances = fit_balance(means, floor[windows.test == Test.BALANCE])
    modes, held_out = principal_modes(residuals / scale * tested)
    values = np.empty((len(runs), len(windows.test), len(tested)))
    for k, others, own_modes in held_out:
        left = scale * without_modes(residuals[k] / scale - others, own_modes, bounds)
        values[k] = windows.statistics(residuals[k], left, balances[k], variances[k], offset)
    centre, spread = standardised(values, floor, windows.sliding)
    for own in values:
        own[:] = windows.one_sided(own) * tested
    limits, doubts = calibrated_limits(values, windows.group, rate)

    rest = moments(np.array([rest_of(own, timeline) for own in levels]))[1]
    rises = [
        mean + own - rest_of(level, timeline, rest) for own, level in zip(residuals, levels, strict=True)
    ]
    responses = np.array([windows.means(rise, Test.LEVEL) for rise in rises])
    errors = floor[windows.test == Test.LEVEL]
    steps = np.diff(levels[:, : timeline.counts[0]], axis=1, prepend=np.nan).reshape(-1, len(tested))
    at_rest = np.fmax(median_of(np.abs(steps)), scatter.least)  # about the deviation of white noise
    weakest, strongest = Responses.of(responses, windows, errors, at_rest)
    family = Family(
        timeline=timeline,
        runs=len(runs),
        repeats=repeats,
        tested=tested,
        tolerance=tolerance,
        mean=mean,
        low=mean + np.fmin.reduce(residuals) - 2 * np.sqrt(within),
        high=mean + np.fmax.reduce(residuals) + 2 * np.sqrt(within),
        scale=scale,
        modes=modes,
        covariances=covariances,
        offset=offset,
        centre=centre,
        spread=spread,
        limits=limits,
        doubts=doubts,
        rest=rest,
        weakest=weakest,
        strongest=strongest,
    )
    distances = np.sqrt(moments(np.square(levels - usual).swapaxes(0, 1))[1]) * tested
    oddness = np.nan_to_num(
        distances / (median_of(distances) + LARGE * scatter.extent / 4 + scatter.least)
    ).max(axis=1)
    return FittedFamily(family, members, values), members[oddness.argmax()] if oddness.max() > _ODD else None


def _best_alignment(
    runs: Sequence[Samples], commands: int, lead: int | None
) -> tuple[Timeline, list[Aligned]]:
    """By the commands and the user's phases. Failing those, by whichever leaves the least scatter."""
    found = [Timeline.of(runs, "commands", range(commands))]
    if not found[0]:
        found = [None if lead is None else Timeline.of(runs, "burn", [lead]), Timeline.of(runs, "clock")]
    timelines = [timeline for timeline in found if timeline]
    timelines += [
        replace(timeline, rigid=False) for timeline in timelines if timeline.varied and len(runs) > 2
    ]
    best, least = None, np.inf
    for timeline in timelines:
        aligned = [timeline.align(run) for run in runs]
        count, _, squares = moments(_courses(np.array([own.mean[:, commands:] for own in aligned])))
        variance = moments(squares / np.where(count > 1, count - 1, np.nan))[1]
        scatter = np.log(variance[variance > 0]).mean() if (variance > 0).any() else 0.0
        if scatter < least + np.log(_BETTER):
            best, least = (timeline, aligned), scatter
    assert best is not None
    return best


def repeat_one_sequence(runs: Sequence[Samples], commands: int, lead: int | None) -> bool:
    """A first look, at a few of the runs."""
    runs = runs[:: 1 + len(runs) // _FIRST_LOOK]
    timeline, aligned = _best_alignment(runs, commands, lead)
    return _is_sequence(runs, timeline, np.array([own.mean for own in aligned]), commands)


def _is_sequence(runs: Sequence[Samples], timeline: Timeline, levels: np.ndarray, commands: int) -> bool:
    """Whether some command repeats, or without one that moves, some sensor in runs of much the same length."""
    repeated, moving = _repeated(levels), extent_of(moments(levels[:, :, :commands])[1]) > 0
    ratios = np.array([run.duration for run in runs]) / timeline.knots[-1]
    alike = timeline.events or np.mean(np.maximum(ratios, 1 / ratios) <= _LIKE_LENGTH) >= _MOST
    return bool(alike and (repeated[:commands] if moving.any() else repeated).any())


def _courses(levels: np.ndarray) -> np.ndarray:
    """Runs by bins by channels, each less its own offset from the others, and less their common level."""
    mean = moments(levels)[1]
    return levels - moments((levels - mean).swapaxes(0, 1))[1][:, None] - moments(mean)[1]


def _repeated(levels: np.ndarray) -> np.ndarray:
    """Whether each channel takes much the same course in all runs."""
    count, mean, squares = moments(_courses(levels))
    scatter = np.sum(squares / np.maximum(count - 1, 1), axis=0)
    shared = np.nansum(np.square(mean), axis=0) - scatter / len(levels)
    return shared > _REPEATED * (shared + scatter)


def _command_tolerances(
    run: Samples, differences: np.ndarray, usual: np.ndarray, repeated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which channels are tested, and how far each of the others may differ from the ``usual``.

    A noisy command is a controller's output or a reading, which a fault may change, so it is tested.
    """
    tested, tolerance = np.ones(usual.shape[1], bool), np.full(usual.shape, np.inf)
    for j in range(differences.shape[2]):
        size = (extent := extent_of(usual[:, j])) or np.fmax.reduce(np.abs(usual[:, j]))
        if noise_of(run.values[:, j]) <= _SET * size and (repeated[j] or not extent):
            scatter = _COMMAND_DEVIATIONS * robust_std(np.nan_to_num(differences[:, :, j]).T)
            slip = maximum_filter1d(steps_beside(usual[:, j]), 3)
            tolerance[:, j], tested[j] = np.maximum(_SAME_COMMAND * size, scatter) + slip, False
    return tested, tolerance
