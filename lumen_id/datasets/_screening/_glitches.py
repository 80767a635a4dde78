"""Glitches in sampled signals: additive outliers of a robust ARX model (Fox 1972).

A glitch spoils a few samples, and the signal then goes on as if nothing had happened. A real transient does
not: it builds up or rings down, it has rough neighbours, or it returns whenever a command moves.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import toeplitz
from scipy.ndimage import maximum_filter1d, median_filter
from scipy.spatial import KDTree

from lumen_id.datasets._run import stretches_of

THRESHOLD = 7.0  # standard deviations; smaller errors hardly move a least-squares fit
LONGEST = 12  # samples in one glitch, unless they all hold one value
_ORDER = 4  # of the autoregression
_INPUT_LAGS, _INPUT_TERMS = 24, 96  # the most lags of one input, and of all together
_WAKE = 48  # samples after a step in which a residual may recur
_ALIKE = 3  # steps that one is compared with. All must show the same
_ROWS = 4000  # that the regression is fitted on
_NEIGHBOURS = 20  # residuals on each side of a glitch that give the local noise level
_PAD = max(_INPUT_LAGS, _NEIGHBOURS + LONGEST + _ORDER)  # samples that extend each end of a stretch
_FLOOR = 1e-3  # of a signal's range: the least noise level, for logs without noise
_ABRUPT = 0.2  # of its peak: a glitch is at least this large at both its ends,
_UNRESOLVED = 3  # unless it has so few samples that no shape shows
_LEFTOVER = 0.1  # of the residuals that a glitch explains: how much may remain after it
_FEW = 0.05  # of the samples: more pulses than this are what the signal is like
_FAR = 5.0  # times its usual range: an input that is further off is suspect, whatever its shape
_MAD = 1.4826  # standard deviations per median absolute deviation


@dataclass(frozen=True)
class Stretches:
    """Stretches laid end to end, each extended at both ends so that no lag reaches into another."""

    lengths: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        """Where the real samples lie."""
        shifts = _PAD * (1 + 2 * np.arange(len(self.lengths)))
        return np.arange(self.lengths.sum()) + np.repeat(shifts, self.lengths)

    @property
    def ends(self) -> np.ndarray:
        """The real samples so near an end of their stretch that the motion beyond it matters."""
        place = np.arange(self.lengths.sum()) - np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)
        return self.rows[np.minimum(place, np.repeat(self.lengths, self.lengths) - 1 - place) < 2 * _ORDER]

    def kept(self, chosen: np.ndarray) -> "Stretches":
        counts = np.array([part.sum() for part in np.split(chosen, self.lengths.cumsum()[:-1])])
        return Stretches(counts[counts > 0])

    def extended(self, values: np.ndarray) -> np.ndarray:
        """``values`` with each gap bridged, and each stretch at rest before and after."""
        parts = []
        for part in np.split(values, self.lengths.cumsum()[:-1]):
            known = np.flatnonzero(~np.isnan(part))
            if len(known) < len(part):
                part = (
                    np.interp(np.arange(len(part)), known, part[known]) if len(known) else np.zeros(len(part))
                )
            first, last = (np.full(_PAD, np.sort(end)[len(end) // 2]) for end in (part[:7], part[-7:]))
            parts += [first, part, last]
        return np.concatenate(parts)


@dataclass(frozen=True)
class Arx:
    """One sensor's residuals under ``denominator(q) y = numerators(q) u + residual``, on extended stretches."""

    denominator: np.ndarray
    numerators: np.ndarray
    residuals: np.ndarray
    deviation: float


def _spread(values: np.ndarray) -> float:
    """The range of a signal, apart from its rarest values."""
    return float(np.ptp(np.quantile(values[:: 1 + len(values) // _ROWS], [_FEW / 2, 1 - _FEW / 2])))


def fit_arx(sensor: np.ndarray, inputs: np.ndarray, rows: np.ndarray) -> Arx:
    """Least squares on ``rows``, repeated without those that a large residual touches."""
    lags = max(1, min(_INPUT_LAGS, min(_INPUT_TERMS, len(rows) // 10) // max(len(inputs), 1)))
    some = rows[:: 1 + len(rows) // _ROWS]
    level, scale = np.median(sensor[some]), _spread(sensor[rows]) or 1.0
    sensor = (sensor - level) / scale
    lagged = inputs[:, some[:, None] - np.arange(lags)].transpose(1, 0, 2).reshape(len(some), -1)
    table = np.column_stack([lagged, sensor[some[:, None] - np.arange(_ORDER, -1, -1)]])
    # Values far outside the bulk would decide the first fit alone.
    used = (np.abs(table[:, -_ORDER - 1 :]) < 3).all(axis=1)
    steps = np.abs(np.diff(sensor[rows[: 5 * _ROWS]]))
    floor = max(_FLOOR, 0.5 * min(steps[steps > 0].min(initial=1.0), 0.1))  # a converter's step is no glitch
    for _ in range(3):
        chosen = table[used] if used.sum() > 2 * table.shape[1] else table
        mean = chosen.mean(axis=0)
        moments = (chosen - mean).T @ (chosen - mean)
        moments += 1e-8 * np.diag(moments.diagonal() + len(chosen))
        law = np.linalg.solve(moments[:-1, :-1], moments[:-1, -1])
        denominator, numerators = np.r_[1.0, -law[: -_ORDER - 1 : -1]], law[:-_ORDER].reshape(-1, lags)
        residuals = np.convolve(sensor, denominator)[: len(sensor)]
        for signal, numerator in zip(inputs, numerators, strict=True):
            residuals -= np.convolve(signal, numerator)[: len(sensor)]
        residuals -= np.median(residuals[some])
        deviation = max(_MAD * float(np.median(np.abs(residuals[some]))), floor)
        used = (np.abs(residuals[some[:, None] - np.arange(_ORDER + 1)]) < THRESHOLD * deviation).all(axis=1)
        if used.all():
            break
    return Arx(denominator, scale * numerators, scale * residuals, scale * deviation)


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
        moves = np.flatnonzero(steps > 5 * np.median(steps[:: 1 + len(steps) // _ROWS]))
        least = _FEW * np.ptp(signal)
        large, moves = moves[steps[moves] > least], moves[near[moves]]
        if len(large) < 2 or not len(moves):
            continue
        some = large[:: 1 + len(large) // 500]
        per_step = np.sort(wakes[some] / steps[some, None], axis=0)[min(3 * len(some) // 4, len(some) - 2)]
        typical = steps[moves, None] * per_step * (np.arange(_WAKE) < _INPUT_LAGS)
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
    if known.sum() < 2 * _PAD:
        return found
    if known.mean() < 0.8:  # it is read at a fraction of the rate, so it has a clock of its own
        found[known] = sensor_glitches(values[known], inputs[:, known], stretches.kept(known))
        return found
    rows = stretches.rows
    extended = np.array([stretches.extended(signal) for signal in inputs]).reshape(-1, rows[-1] + 1 + _PAD)
    dropouts = _dropouts(values, inputs, stretches)
    for _ in range(3):  # one glitch can hide another
        usable = known & ~found & ~dropouts
        sensor = stretches.extended(np.where(usable, values, np.nan))
        arx = fit_arx(sensor, extended, rows[usable])
        expected = _expected_residuals(arx, extended)
        levels = np.maximum(arx.deviation, expected)
        ends = stretches.ends  # there, only a leap beyond the signal's own fast moves counts
        levels[ends] = np.maximum(levels[ends], np.quantile(np.abs(np.diff(sensor[rows])), 1 - _FEW / 2) / 2)
        new = _additive_outliers(sensor, arx, levels, expected > 0, rows)[rows] & usable
        found |= new
        if not new.any():
            break
    return dropouts | found if found.sum() <= _FEW * known.sum() else dropouts


def _additive_outliers(
    sensor: np.ndarray, arx: Arx, levels: np.ndarray, after_step: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Samples whose removal explains a large residual, and those that follow it."""
    residuals = arx.residuals
    found = np.zeros(len(residuals), bool)
    # A glitch adds its size to the first residual that it touches.
    onsets = rows[np.abs(residuals[rows]) > THRESHOLD * levels[rows]]
    near = np.arange(_NEIGHBOURS)
    sides = (onsets[:, None] - 1 - near, onsets[:, None] + LONGEST + _ORDER + near)
    local = np.max([_MAD * np.median(np.abs(residuals[side]), axis=1) for side in sides], axis=0)
    large = np.abs(residuals[onsets]) > THRESHOLD * local
    onsets, local = onsets[large], np.maximum(local[large], arx.deviation)
    spoiled = np.zeros((len(onsets), LONGEST), bool)
    undecided = np.arange(len(onsets))
    for length in range(1, LONGEST + 1):
        trace = toeplitz(np.r_[arx.denominator, np.zeros(length - 1)], np.eye(length)[0])
        window = onsets[undecided, None] + np.arange(length + _ORDER)
        errors = residuals[window]
        sizes = errors @ np.linalg.pinv(trace).T
        leftover = np.linalg.norm(errors - sizes @ trace.T, axis=1)
        noise = np.maximum(local[undecided], levels[window[:, length:]].max(axis=1))
        allowed = np.maximum(3 * np.sqrt(_ORDER) * noise, _LEFTOVER * np.linalg.norm(errors, axis=1))
        ends = leftover < allowed
        marked = np.abs(sizes) > np.maximum(THRESHOLD * local[undecided], _LEFTOVER * leftover)[:, None]
        peak = np.abs(sizes).max(axis=1)
        abrupt = (np.abs(sizes[:, [0, -1]]).min(axis=1) > _ABRUPT * peak) | (length <= _UNRESOLVED)
        apart = (np.abs(sizes) < 3 * noise[:, None]).any(axis=1) & marked[:, -1]  # two glitches in one window
        # Samples between their neighbours are a fast move that was badly predicted, if an input has just
        # stepped, if the neighbours are far apart, or if the signal stays where these samples took it.
        inside, beside = sensor[window[:, :length]], sensor[window[:, [0, length]] - [1, 0]]
        beyond = np.maximum(inside.max(axis=1) - beside.max(axis=1), beside.min(axis=1) - inside.min(axis=1))
        gap = np.ptp(beside, axis=1)
        shift = (gap > peak) & (np.abs(inside[:, -1] - beside[:, 1]) < _ABRUPT * gap)
        moving = (beyond < _ABRUPT * peak) & (after_step[window[:, 0]] | (_ABRUPT * gap > peak) | shift)
        glitch = ends & marked[:, 0] & (abrupt | apart) & ~moving
        spoiled[undecided, :length] = marked & glitch[:, None]
        undecided = undecided[~ends]
    # Large residuals close together are one event, and the first of them says what it is.
    leading = np.diff(onsets, prepend=-len(residuals)) > _ORDER
    events, offsets = np.nonzero(spoiled[leading])
    found[onsets[leading][events] + offsets] = True
    return found


def _dropouts(values: np.ndarray, inputs: np.ndarray, stretches: Stretches) -> np.ndarray:
    """Where a sensor that is never still leaps to one value, holds it exactly, and leaps back, unasked."""
    found = np.zeros(len(values), bool)
    for rows in np.split(np.arange(len(values)), stretches.lengths.cumsum()[:-1]):
        known = rows[~np.isnan(values[rows])]
        steps = np.abs(np.diff(values[known]))
        plateaus = stretches_of(steps == 0)
        leaps = np.r_[np.inf, steps, np.inf][plateaus + np.array([0, 1])].min(axis=1)
        resolution = steps[steps > 0].min(initial=np.inf)
        for first, last in plateaus[
            (np.diff(plateaus)[:, 0] >= 2) & (leaps > THRESHOLD * resolution)
        ].tolist():
            before = steps[max(first - 1 - _NEIGHBOURS, 0) : first][::-1]
            sides = [side for side in (before, steps[last : last + 1 + _NEIGHBOURS]) if len(side)]
            around = np.concatenate([[], *(side[1:] for side in sides)])
            if len(around) < _NEIGHBOURS or np.mean(around == 0) > 0.3:
                continue
            if min(side[0] for side in sides) > THRESHOLD * _MAD * np.median(around):
                plateau = known[first : last + 1]
                found[plateau] = not _commanded(plateau, values, inputs)
    return found if found.mean() <= 2 * _FEW else np.zeros(len(values), bool)


def _commanded(plateau: np.ndarray, values: np.ndarray, inputs: np.ndarray) -> bool:
    """Whether the sensor shows this value just while the inputs have theirs, as that of a shut valve does."""
    middle = plateau[len(plateau) // 2]
    same = (np.abs(inputs - inputs[:, middle, None]) <= _FEW * np.ptp(inputs, axis=1, keepdims=True)).all(
        axis=0
    )
    return bool(min(same[plateau].mean(), np.mean(values[same] == values[middle])) > 0.75)


def input_glitches(inputs: np.ndarray, sensors: list[np.ndarray], stretches: Stretches) -> np.ndarray:
    """Which values of ``inputs`` are brief excursions that the sensors show to have never reached the plant."""
    rows, found = stretches.rows, np.zeros(inputs.shape, bool)
    extended = np.array([stretches.extended(signal) for signal in inputs])
    excursions = np.array([_excursions(signal, rows) for signal in extended])
    suspect = np.count_nonzero(excursions, axis=0) > 0
    if not suspect.any():
        return found
    smooth = extended - excursions
    after = np.convolve(suspect, np.ones(_INPUT_LAGS))[: len(suspect)] > 0
    fits = []
    for values in sensors:
        usable = ~np.isnan(values) & ~after[rows]
        usable = usable if usable.sum() >= 2 * _PAD else ~np.isnan(values)
        if usable.sum() >= 2 * _PAD:
            fits.append(fit_arx(stretches.extended(values), smooth, rows[usable]))
    real, at_end = (np.isin(np.arange(len(suspect)), some) for some in (rows, stretches.ends))
    for i, excursion in enumerate(excursions):
        low, high = smooth[i].min(), smooth[i].max()
        beyond = np.abs(extended[i] - (low + high) / 2) - (high - low) / 2
        marks = np.zeros(len(excursion), bool)
        moves = float(np.sum(np.diff(smooth[i])[rows] ** 2)) * min(1.0, _ROWS / len(rows))
        for first, end in stretches_of((excursion != 0) & real):
            steps = np.abs(np.diff(extended[i, first - 4 : end + 4]))
            far = beyond[first:end].max() > _FAR * (high - low) > 0
            if not far and min(steps[3], steps[-4]) < 3 * max(np.median(steps[:3]), np.median(steps[-3:])):
                continue  # it is reached and left at the input's own pace
            unusual = beyond[first:end] > _ABRUPT * (high - low)
            # A plant that saturates answers a real pulse only in part, so a usual value needs no answer at all.
            share = 0.5 if unusual.any() else 0.0 if at_end[first:end].any() else _LEFTOVER
            quiet = all(
                np.mean(a.residuals[first : end + _INPUT_LAGS] ** 2) < 4 * a.deviation**2 for a in fits
            )
            if (far and fits and quiet) or _unanswered(fits, i, first, excursion[first:end], share, moves):
                marks[first:end] = unusual if unusual.any() else True
        found[i] = marks[rows]
    return found


def _unanswered(
    fits: list[Arx], i: int, first: int, excursion: np.ndarray, share: float, moves: float
) -> bool:
    """Whether input ``i``'s excursion calls for a clear response, of which less than ``share`` came.

    ``moves`` is the sum of the input's other squared steps. If those are small, the fits show nothing of it.
    """
    came = predicted = seen = 0.0
    for arx in fits:
        response = np.convolve(excursion, arx.numerators[i]) / arx.deviation
        residuals = arx.residuals[first : first + len(response)] / arx.deviation
        came += float(response @ residuals)
        predicted += float(response @ response)
        seen += float(residuals @ residuals) - 2 * len(residuals)
    by_chance = 2 * _INPUT_LAGS * len(fits) * float(excursion @ excursion) / (moves + 1e-300)
    return predicted > max(THRESHOLD**2, seen, 5 * by_chance) and abs(came) < share * predicted


def _excursions(signal: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How far an input leaps from its running median where that is rare for it, and elsewhere 0."""
    away = signal - median_filter(signal, 2 * _UNRESOLVED + 1, mode="nearest")
    size = max(THRESHOLD * _MAD * np.median(np.abs(away[rows])), _FEW * _spread(signal[rows]))
    rare = np.abs(away) > size
    away *= rare if rare[rows].mean() <= _FEW else False
    # A longer leap counts only if it also leaves the range that the input otherwise keeps to.
    usual = median_filter(signal, 2 * LONGEST + 1, mode="nearest")
    beyond = np.abs(signal - (usual.min() + usual.max()) / 2) > (0.5 + _ABRUPT) * np.ptp(usual)
    away = np.where(beyond, signal - usual, away) if beyond[rows].mean() <= _FEW else away
    # And one of any length, if it is far from nearly all other values.
    offset, spread = signal - np.median(signal[rows]), _spread(signal[rows])
    return np.where(np.abs(offset - away) > _FAR * spread, offset, away) if spread else away
