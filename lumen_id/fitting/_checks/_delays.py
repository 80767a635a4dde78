"""Dead times, from the first lag at which each command helps to predict each output."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from lumen_id._errors import LumenError
from lumen_id.datasets.internal import robust_std
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, gram, interpolated, windows
from lumen_id.models import Ports
from lumen_id.models.internal import MAX_DELAY

_SAMPLES = 150_000  # that the search looks at
_WINDOWS = 12_000  # rows of its regression
_SIGNIFICANT = 5.0  # standard deviations of a cross-correlation that make its lag worth a regression
_LAGS, _REGRESSORS, _OWN_LAGS = 200, 300, 16  # the most: of one command, of all, and of the output itself
_LENGTH_PER_LAG, _SAMPLES_PER_LAG = 6, 12  # samples that a lag needs, of a run and in all
_LATE, _TOO_LATE = 0.7, 0.8  # of the lags: a later peak moves them, and a later onset is not trusted
# Evidence, in units of the Bayesian information criterion's penalty for one parameter: for moving the lags, for a
# response to stand clear, what the lags before it may explain, and for a sharp start.
_MOVE_EVIDENCE, _CLEAR_EVIDENCE, _QUIET_EVIDENCE, _SHARP_EVIDENCE = 10, 3, 2, 12
_LONG = 10  # samples: a dead time from here on needs a sharp start, within two samples and a tenth of itself
_RISE, _ONSET_PER_RISE = 3, 4  # A response must stand clear within these samples and a quarter of its onset.
_WIDTHS, _REACH_PER_WIDTH = (1, 4, 16, 64), 8  # samples over which a cross-correlation is averaged


def first_responses(training: Training, *, feedback: bool = False) -> np.ndarray:
    """The lag in samples at which each output (row) first responds to each command; NaN if it is unclear.

    A regression on the commands' recent past finds the onsets. Where a cross-correlation points to a later
    response, that command's lags are moved there, if the regression then explains the output better.
    """
    training, n_commands = training.subset(_SAMPLES), len(training.ports.commands)
    by_data = training.typical_length // _LENGTH_PER_LAG, training.samples // (_SAMPLES_PER_LAG * n_commands)
    lags = max(2, min(_LAGS, _REGRESSORS // n_commands, *by_data))
    outputs, unmoved = np.arange(len(training.ports.outputs)), np.zeros(n_commands, int)
    onsets, clear, variances = _onsets(training, lags, int(feedback), unmoved, outputs)
    found, peaks = np.where(clear, onsets, np.nan), _strongest_lags(training)
    rows = min(training.samples, _WINDOWS)
    for j in outputs:
        shifts, least = unmoved, variances[j]
        for i in np.flatnonzero(peaks[j] > _LATE * lags):
            trial = np.where(np.arange(n_commands) == i, peaks[j] - lags // 2, shifts)
            onsets, clear, (variance,) = _onsets(training, lags, int(feedback), trial, outputs[j : j + 1])
            # Chance alone moves this likelihood ratio by about the number of lags.
            if rows * np.log(least / variance) > 2 * lags + _MOVE_EVIDENCE * np.log(rows):
                shifts, least = trial, variance
                found[j] = np.where(clear[0] | (trial > 0), onsets[0], np.nan)
    return found


def _onsets(
    training: Training, lags: int, first: int, shifts: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the ``chosen`` outputs: the onset of each command's response, whether it is clear, and the variance.

    Each output is regressed on its own past, and on ``lags`` of each command from ``first + shifts`` on. A
    command's shortest lags are then dropped for as long as the Bayesian information criterion allows.
    Under feedback, lag 0 is the controller's, so ``first`` is 1.
    """
    n_commands, own = len(shifts), min(lags - 1, _OWN_LAGS)
    moved = training.with_delays(np.r_[shifts, np.zeros(len(training.ports.delays) - n_commands, int)])
    inputs, outputs = windows(moved, lags + first, _WINDOWS, shifted=True, recent=own + 1)
    found, sure = np.full((len(chosen), n_commands), np.nan), np.zeros((len(chosen), n_commands), bool)
    variances = np.full(len(chosen), np.nan)
    if len(inputs) < 2 * (lags * n_commands + own):
        return found, sure, variances
    commands = inputs[:, :lags, :n_commands].transpose(0, 2, 1)
    fixed = columns(commands, inputs[:, -1, n_commands:], np.ones(len(inputs)))
    shared, penalty = gram(fixed), np.log(len(inputs))
    for row, j in enumerate(chosen):
        past = columns(outputs[..., j])
        cross = fixed.T @ past
        whole = np.block([[shared, cross], [cross.T, gram(past)]])
        for i in range(n_commands):
            tested = np.arange(i * lags, (i + 1) * lags)
            order = np.r_[np.delete(np.arange(len(whole) - 1), tested), tested, len(whole) - 1]
            last = np.linalg.cholesky(whole[np.ix_(order, order)])[-1]
            # What each lag explains beyond all longer ones, in units of the residual variance.
            gains = (last[-2 : -lags - 2 : -1] / last[-1]) ** 2 * (len(inputs) - len(whole))
            onset, sure[row, i] = _onset(gains, penalty)
            found[row, i], variances[row] = first + shifts[i] + onset, last[-1] ** 2
    return found, sure, variances


def _onset(gains: np.ndarray, penalty: float) -> tuple[int, bool]:
    """The first lag that matters, and whether that is clear. A lag without effect has a chi-squared gain."""
    onset = int(np.argmin(np.r_[0.0, np.cumsum(gains - penalty)]))
    if not len(clear := np.flatnonzero(np.cumsum(gains[onset:] - 1) > _CLEAR_EVIDENCE * penalty)):
        return 0, False
    quiet = gains[:onset].sum() < onset + _SIGNIFICANT * np.sqrt(2 * onset) + _QUIET_EVIDENCE * penalty
    # A slow output's tail can pass for a long dead time, but it has no sharp start.
    sharp = onset < _LONG or gains[onset : onset + 2 + onset // _LONG].sum() > _SHARP_EVIDENCE * penalty
    prompt = clear[0] <= _RISE + onset // _ONSET_PER_RISE and onset < _TOO_LATE * len(gains)
    # A response that is slow to stand clear of the noise began before it showed.
    return max(onset - clear[0], 0), quiet and sharp and prompt


def _strongest_lags(training: Training) -> np.ndarray:
    """For each output (row) and command, the lag of their largest cross-correlation, or 0 if none stands out.

    The command's steps are correlated with the output's, after those are averaged over ever more samples,
    since a slow response is lost in the noise of single steps. Lags reach to half of a typical run.
    """
    ports = training.ports
    n_commands, reach = len(ports.commands), min(MAX_DELAY, training.typical_length // 2)
    sums = np.zeros((reach, len(ports.outputs), n_commands))
    for segment in training.segments:
        size = fft.next_fast_len(len(segment) + reach, real=True)
        commands, outputs = (
            fft.rfft(np.diff(values, axis=0), size, axis=0)
            for values in (segment.inputs[:, :n_commands], interpolated(segment.outputs))
        )
        for i in range(n_commands):
            product = np.nan_to_num(outputs) * commands[:, i, None].conj()
            sums[..., i] += fft.irfft(product, size, axis=0)[:reach]
    peaks, best = np.zeros(sums.shape[1:], int), np.full(sums.shape[1:], _SIGNIFICANT)
    for width in (w for w in _WIDTHS if _REACH_PER_WIDTH * w <= reach):
        size = np.abs(uniform_filter1d(sums, width, axis=0, mode="constant"))
        scores = size.max(axis=0) / (robust_std(np.moveaxis(size, 0, -1)) + 1e-30)
        peaks, best = np.where(scores > best, size.argmax(axis=0), peaks), np.maximum(scores, best)
    return peaks


def find_delays(
    training: Training, *, feedback: bool = False, declared: Mapping[str, float] | None = None
) -> np.ndarray:
    """Whole-sample dead times of the inputs, then the outputs, for a model that responds a step later.

    Data cannot tell a valve's delay from a sensor's. The part common to all outputs goes to the inputs,
    except for what ``declared`` (seconds, by channel) assigns.
    """
    total = first_responses(training, feedback=feedback) - 1
    return shared_delays(training.ports, total, declared_delays(training, declared))


def shared_delays(ports: Ports, total: np.ndarray, stated: np.ndarray) -> np.ndarray:
    """The channels' dead times that come nearest below each pair's ``total``, where they are not ``stated``."""
    total = np.clip(total, 0, MAX_DELAY)
    commands, outputs = stated[: len(ports.commands)], stated[len(ports.inputs) :]
    common = np.fmin.reduce(total - np.nan_to_num(outputs)[:, None], axis=0)
    commands = np.where(np.isnan(commands), np.nan_to_num(common).clip(0), commands)
    rest = np.fmin.reduce(total - commands, axis=1)
    outputs = np.where(np.isnan(outputs), np.nan_to_num(rest).clip(0), outputs)
    return np.r_[commands, np.zeros(len(ports.health)), outputs].astype(np.int64)


def declared_delays(training: Training, declared: Mapping[str, float] | None) -> np.ndarray:
    """The user's dead times in samples, for the inputs and then the outputs, with NaN where none is given."""
    ports = training.ports
    names = [name.casefold() for name in (*ports.inputs.names, *ports.outputs.names)]
    stated = np.full(len(names), np.nan)
    if not isinstance(declared, Mapping | None):
        raise LumenError(
            f"Give dead times by channel, as in {{'{ports.inputs[0].name}': 0.1}}, not {declared!r:.60}."
        )
    for name, seconds in (declared or {}).items():
        if name.casefold() not in names or name.casefold() in map(str.casefold, ports.health.names):
            raise LumenError(f"A dead time is given for '{name}', which is not among the inputs or outputs.")
        if not isinstance(seconds, Real) or not 0 <= float(seconds) < training.typical_length * ports.dt / 2:
            raise LumenError(f"The dead time of '{name}' is {seconds} s. Give 0 to half the length of a run.")
        stated[names.index(name.casefold())] = np.floor(seconds / ports.dt + 1e-6)
    return stated
