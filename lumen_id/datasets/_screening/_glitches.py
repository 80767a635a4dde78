"""Glitches in a sensor's readings: additive outliers of a robust ARX model (Fox 1972).

A glitch spoils a few samples, and the signal then goes on as if nothing had happened. A real transient does
not: it builds up or rings down, it has rough neighbours, or it returns whenever a command moves.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import toeplitz
from scipy.ndimage import maximum_filter1d
from scipy.spatial import KDTree

from lumen_id.datasets._run import stretches_of
from lumen_id.datasets._screening._arx import (
    ABRUPT,
    FEW,
    INPUT_LAGS,
    LEFTOVER,
    LONGEST,
    NEIGHBOURS,
    ORDER,
    PAD,
    ROWS,
    THRESHOLD,
    UNRESOLVED,
    Arx,
    Stretches,
    fit_arx,
    robust_std,
)

_WAKE = 48  # samples after a step in which a residual may recur
_ALIKE = 3  # steps that one is compared with. All must show the same


def _expected_residuals(arx: Arx, inputs: np.ndarray) -> np.ndarray:
    """At each sample, the size of residual that recurs at that lag after the inputs' steps.

    It may recur after a quarter of all steps, in proportion to their size, or after the steps that begin or
    end where this one does, as those of an ignition or a shutdown do.
    """
    sizes = np.pad(np.abs(arx.residuals), (0, _WAKE + 2))
    expected = np.zeros(len(sizes))
    # It matters only near a large residual.
    near = maximum_filter1d(sizes > THRESHOLD * arx.deviation, 2 * _WAKE + 1)
    wakes = sliding_window_view(maximum_filter1d(sizes, 5), _WAKE)  # allowing for jitter
    for signal in inputs if near.any() else ():
        steps = np.abs(np.diff(signal, prepend=signal[0]))
        moves = np.flatnonzero(steps > 5 * np.median(steps[:: 1 + len(steps) // ROWS]))
        least = FEW * np.ptp(signal)
        large, moves = moves[steps[moves] > least], moves[near[moves]]
        if len(large) < 2 or not len(moves):
            continue
        some = large[:: 1 + len(large) // 500]
        per_step = np.sort(wakes[some] / steps[some, None], axis=0)[min(3 * len(some) // 4, len(some) - 2)]
        typical = steps[moves, None] * per_step * (np.arange(_WAKE) < INPUT_LAGS)
        own = steps[moves] > least
        for side in (1, 0) if len(large) > _ALIKE else ():
            # Each step is among its own nearest.
            alike = KDTree(inputs[:, large - side].T).query(inputs[:, moves[own] - side].T, _ALIKE + 1)[1]
            typical[own] = np.maximum(typical[own], wakes[large[alike]].min(axis=1))
        for lag in range(_WAKE):
            expected[moves + lag] = np.maximum(expected[moves + lag], typical[:, lag])
    return expected[: len(arx.residuals)] / 3  # such a maximum is a few standard deviations


def sensor_glitches(values: np.ndarray, inputs: np.ndarray, stretches: Stretches) -> np.ndarray:
    """Which of a sensor's ``values`` are glitches. ``inputs`` has a row for each command, without gaps."""
    known = ~np.isnan(values)
    found = np.zeros(len(values), bool)
    if known.sum() < 2 * PAD:
        return found
    if known.mean() < 0.8:  # it is read at a fraction of the rate, so it has a clock of its own
        found[known] = sensor_glitches(values[known], inputs[:, known], stretches.kept(known))
        return found
    rows, extended = stretches.rows, stretches.each_extended(inputs)
    dropouts = _dropouts(values, inputs, stretches)
    for _ in range(3):  # one glitch can hide another
        usable = known & ~found & ~dropouts
        sensor = stretches.extended(np.where(usable, values, np.nan))
        arx = fit_arx(sensor, extended, rows[usable])
        expected = _expected_residuals(arx, extended)
        levels = np.maximum(arx.deviation, expected)
        ends = stretches.ends  # there, only a leap beyond the signal's own fast moves counts
        levels[ends] = np.maximum(levels[ends], np.quantile(np.abs(np.diff(sensor[rows])), 1 - FEW / 2) / 2)
        new = _additive_outliers(sensor, arx, levels, expected > 0, rows)[rows] & usable
        found |= new
        if not new.any():
            break
    return dropouts | found if found.sum() <= FEW * known.sum() else dropouts


def _additive_outliers(
    sensor: np.ndarray, arx: Arx, levels: np.ndarray, after_step: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Samples whose removal explains a large residual, and those that follow it."""
    residuals = arx.residuals
    found = np.zeros(len(residuals), bool)
    # A glitch adds its size to the first residual that it touches.
    onsets = rows[np.abs(residuals[rows]) > THRESHOLD * levels[rows]]
    near = np.arange(NEIGHBOURS)
    sides = (onsets[:, None] - 1 - near, onsets[:, None] + LONGEST + ORDER + near)
    local = np.max([robust_std(residuals[side]) for side in sides], axis=0)
    large = np.abs(residuals[onsets]) > THRESHOLD * local
    onsets, local = onsets[large], np.maximum(local[large], arx.deviation)
    spoiled = np.zeros((len(onsets), LONGEST), bool)
    undecided = np.arange(len(onsets))
    for length in range(1, LONGEST + 1):
        trace = toeplitz(np.r_[arx.denominator, np.zeros(length - 1)], np.eye(length)[0])
        window = onsets[undecided, None] + np.arange(length + ORDER)
        errors = residuals[window]
        sizes = errors @ np.linalg.pinv(trace).T
        leftover = np.linalg.norm(errors - sizes @ trace.T, axis=1)
        noise = np.maximum(local[undecided], levels[window[:, length:]].max(axis=1))
        allowed = np.maximum(3 * np.sqrt(ORDER) * noise, LEFTOVER * np.linalg.norm(errors, axis=1))
        ends = leftover < allowed
        marked = np.abs(sizes) > np.maximum(THRESHOLD * local[undecided], LEFTOVER * leftover)[:, None]
        peak = np.abs(sizes).max(axis=1)
        abrupt = (np.abs(sizes[:, [0, -1]]).min(axis=1) > ABRUPT * peak) | (length <= UNRESOLVED)
        apart = (np.abs(sizes) < 3 * noise[:, None]).any(axis=1) & marked[:, -1]  # two glitches in one window
        # Samples between their neighbours are a fast move that was badly predicted, if an input has just
        # stepped, if the neighbours are far apart, or if the signal stays where these samples took it.
        inside, beside = sensor[window[:, :length]], sensor[window[:, [0, length]] - [1, 0]]
        beyond = np.maximum(inside.max(axis=1) - beside.max(axis=1), beside.min(axis=1) - inside.min(axis=1))
        gap = np.ptp(beside, axis=1)
        shift = (gap > peak) & (np.abs(inside[:, -1] - beside[:, 1]) < ABRUPT * gap)
        moving = (beyond < ABRUPT * peak) & (after_step[window[:, 0]] | (ABRUPT * gap > peak) | shift)
        glitch = ends & marked[:, 0] & (abrupt | apart) & ~moving
        spoiled[undecided, :length] = marked & glitch[:, None]
        undecided = undecided[~ends]
    # Large residuals close together are one event, and the first of them says what it is.
    leading = np.diff(onsets, prepend=-len(residuals)) > ORDER
    events, offsets = np.nonzero(spoiled[leading])
    found[onsets[leading][events] + offsets] = True
    return found


def _dropouts(values: np.ndarray, inputs: np.ndarray, stretches: Stretches) -> np.ndarray:
    """Where a sensor that is never still leaps to one value, holds it exactly, and leaps back, unasked."""
    found = np.zeros(len(values), bool)
    for rows in stretches.split(np.arange(len(values))):
        known = rows[~np.isnan(values[rows])]
        steps = np.abs(np.diff(values[known]))
        plateaus = stretches_of(steps == 0)
        leaps = np.r_[np.inf, steps, np.inf][plateaus + np.array([0, 1])].min(axis=1)
        resolution = steps[steps > 0].min(initial=np.inf)
        sudden = (np.diff(plateaus)[:, 0] >= 2) & (leaps > THRESHOLD * resolution)
        for first, last in plateaus[sudden].tolist():
            before = steps[max(first - 1 - NEIGHBOURS, 0) : first][::-1]
            sides = [side for side in (before, steps[last : last + 1 + NEIGHBOURS]) if len(side)]
            around = np.concatenate([[], *(side[1:] for side in sides)])
            if len(around) < NEIGHBOURS or np.mean(around == 0) > 0.3:
                continue
            if min(side[0] for side in sides) > THRESHOLD * robust_std(around):
                plateau = known[first : last + 1]
                found[plateau] = not _commanded(plateau, values, inputs)
    return found if found.mean() <= 2 * FEW else np.zeros(len(values), bool)


def _commanded(plateau: np.ndarray, values: np.ndarray, inputs: np.ndarray) -> bool:
    """Whether the sensor shows this value just while the inputs have theirs, as that of a shut valve does."""
    middle = plateau[len(plateau) // 2]
    tolerance = FEW * np.ptp(inputs, axis=1, keepdims=True)
    same = (np.abs(inputs - inputs[:, middle, None]) <= tolerance).all(axis=0)
    return bool(min(same[plateau].mean(), np.mean(values[same] == values[middle])) > 0.75)
