"""The noise model of a fit: white noise plus a first-order Gauss-Markov disturbance on each output.

It is the model's `NoiseModel` in the terms of its Kalman filter. Fitted with the plant, it makes a Box-Jenkins model.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import fft

from lumen_id._compiled import finite, inline, jit

_SAMPLES = 20_000  # that a disturbance is fitted to
_GRID = 7  # values of each of the two parameters, in each of the rounds
_ROUNDS = 3
_LOGIT = 4.6  # the bound on the logit of the Kalman gain, which is then 0.01 to 0.99
# A smooth error looks like a random walk from one sample to the next. So its time constant may be at most
# this multiple of the lag at which its autocorrelation falls to 1/e.
_SLACK = 2.0
_PRODUCTS = 16  # variances that are multiplied before a logarithm is taken


class Disturbance(NamedTuple):
    """By output: the ``decay`` per sample, and the steady Kalman ``gain``. The innovations have unit variance."""

    decay: np.ndarray
    gain: np.ndarray

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0), np.empty(0))


@inline
def stationary_variance(decay: float, gain: float) -> float:
    return gain * (1.0 - decay * decay * (1.0 - gain)) / (1.0 - decay * decay)


@inline
def next_variance(variance: float, decay: float, gain: float) -> float:
    """The disturbance's variance one sample after it was ``variance``."""
    return decay * decay * (variance - gain * (1.0 - gain)) + gain


@jit
def _deviances(
    errors: np.ndarray, starts: np.ndarray, decay: np.ndarray, gain: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of ``decay`` and ``gain``: the innovations' variance, and twice the negative log-likelihood."""
    size, count = len(decay), 0
    level, variance, squares, logs, product = np.zeros((5, size))
    product[:] = 1.0
    for k in range(len(errors)):
        for i in range(size if starts[k] else 0):
            level[i], variance[i] = 0.0, stationary_variance(decay[i], gain[i])
        if finite(errors[k]):
            count += 1
            for i in range(size):
                total = variance[i] + 1.0 - gain[i]
                innovation, inverse = errors[k] - level[i], 1.0 / total
                squares[i] += innovation * innovation * inverse
                product[i] *= total
                level[i] += variance[i] * inverse * innovation
                variance[i] *= (1.0 - gain[i]) * inverse
        for i in range(size):
            level[i] *= decay[i]
            variance[i] = next_variance(variance[i], decay[i], gain[i])
        for i in range(size if k % _PRODUCTS == 0 or k == len(errors) - 1 else 0):
            logs[i], product[i] = logs[i] + np.log(product[i]), 1.0
    for i in range(size):
        squares[i] = squares[i] / max(count, 1) + 1e-30
        logs[i] += count * np.log(squares[i])
    return squares, logs


def _correlation_times(errors: np.ndarray) -> np.ndarray:
    """For each column, the first lag at which the autocorrelation is below 1/e. Missing errors count as 0."""
    known, size = np.isfinite(errors), fft.next_fast_len(2 * len(errors), real=True)
    sums, pairs = (
        fft.irfft(np.abs(fft.rfft(values, size, axis=0)) ** 2, size, axis=0)[: len(errors) // 2 + 2]
        for values in (np.where(known, errors, 0.0), known.astype(np.float64))
    )
    faded = (pairs > 0.5) & (sums * pairs[0] < pairs * sums[0] / np.e)
    return np.where(faded.any(axis=0), faded.argmax(axis=0), len(faded))


def fit_disturbance(residuals: Sequence[np.ndarray]) -> tuple[Disturbance, np.ndarray]:
    """The most likely disturbance in each segment's free-run errors, and the variances of its innovations."""
    share = min(1.0, _SAMPLES / sum(map(len, residuals)))
    pieces = [errors[: int(np.ceil(share * len(errors)))] for errors in residuals]
    errors = np.concatenate(pieces).clip(-1e6, 1e6)
    starts = np.zeros(len(errors), np.bool_)
    starts[np.cumsum([0, *map(len, pieces[:-1])])] = True
    found = np.empty((3, errors.shape[1]))
    for j, longest in enumerate(_SLACK * _correlation_times(errors)):
        bounds = np.array(
            [[0.0, -_LOGIT], [np.log(longest), _LOGIT]]
        )  # of the log time constant and the logit
        low, high = bounds
        for _ in range(_ROUNDS):
            times, logits = np.linspace(low, high, _GRID).T
            times, logits = times.repeat(_GRID), np.tile(logits, _GRID)
            decay, gain = np.exp(-np.exp(-times)), 1 / (1 + np.exp(-logits))
            variances, deviances = _deviances(errors[:, j].copy(), starts, decay, gain)
            best, spacing = deviances.argmin(), (high - low) / (_GRID - 1)
            low, high = np.clip(np.outer([-1, 1], spacing) + np.array([times[best], logits[best]]), *bounds)
        found[:, j] = decay[best], gain[best], variances[best]
    return Disturbance(found[0], found[1]), found[2]


@jit
def forecast_errors(
    errors: np.ndarray, blind: np.ndarray, disturbance: Disturbance
) -> tuple[np.ndarray, np.ndarray]:
    """What is left of a segment's free-run ``errors`` once the disturbance is predicted.

    The first result predicts it through each ``blind`` stretch from what came before, as `predict` does after
    a warm-up. The second predicts it one sample ahead.
    """
    far, near = errors.copy(), errors.copy()
    for j in range(errors.shape[1]):
        decay, gain = disturbance.decay[j], disturbance.gain[j]
        level, carried, variance = 0.0, 0.0, stationary_variance(decay, gain)
        for k in range(len(errors)):
            carried = carried if blind[k] else level
            far[k, j] -= carried
            near[k, j] -= level
            if finite(errors[k, j]):
                share = variance / (variance + 1.0 - gain)
                level, variance = level + share * near[k, j], variance * (1.0 - share)
            level, variance = decay * level, next_variance(variance, decay, gain)
            carried = decay * carried if blind[k] else level
    return far, near
