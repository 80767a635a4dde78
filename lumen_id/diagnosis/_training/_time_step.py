"""The time step at which a diagnoser works. It follows from the plant, and not from how fast it was logged.

Over lags that are short beside its time constants, a sensor's variogram grows with the square of the lag. Until
that growth slackens, or while it is a negligible part of the sensor's variance, averaging loses nothing but noise.
Every window, onset grid and confirmation time of the monitor is a number of these steps.
"""

from collections.abc import Sequence

import numpy as np

from lumen_id.diagnosis._averaging import WHOLE, block_means

_SMOOTH = (
    3.0  # the growth of the variogram's increments per doubling of the lag: 4 if smooth, 2 for a random walk
)
_MATERIAL = 0.01  # of a sensor's variance
_CHANCE = 3.0  # standard errors of an increment, which noise alone may give
_STEPS_PER_SCALE = 1.5
_LEAST_STRIDE = 4  # less is not worth a model at another sample time than the log's
_LEAST_STEPS, _LEAST_PER_RUN = 1500, 100  # that averaging leaves: in all, and in the median run
_ROUND = (1.0, 2.0, 5.0)  # steps are these times a power of ten, so that logs at different rates get the same
_SPIKES = 0.001  # the share of a sensor's values at either end that is clipped


def find_stride(readings: Sequence[np.ndarray], dt: float) -> int:
    """How many samples of these runs' sensors make one step."""
    lengths = [len(run) for run in readings]
    longest = dt * min(sum(lengths) / _LEAST_STEPS, np.median(lengths) / _LEAST_PER_RUN)
    if longest < _LEAST_STRIDE * dt:
        return 1
    step = min(dt * _time_scale(readings, _STEPS_PER_SCALE * longest / dt) / _STEPS_PER_SCALE, longest)
    decade = 10.0 ** np.floor(np.log10(step) + WHOLE)
    step = max(decade * digit for digit in _ROUND if digit == 1 or decade * digit <= step * (1 + WHOLE))
    return stride if (stride := int(step / dt + WHOLE)) >= _LEAST_STRIDE else 1


def _time_scale(readings: Sequence[np.ndarray], longest: float) -> float:
    """The shortest lag, in samples, at which some sensor has moved materially and no longer moves smoothly."""
    pooled = np.concatenate(readings)
    low, high = np.nanquantile(pooled[:: -(-len(pooled) // 100_000)], [_SPIKES, 1 - _SPIKES], axis=0)
    series, previous = [np.clip(run, low, high) for run in readings], (0.0, np.zeros(len(low)))
    for lag in 2.0 ** np.arange(np.log2(2 * longest)):
        # Neighbouring means of blocks of this length share no noise, so its part cancels in the increments.
        moves = [np.concatenate([run[k:] - run[:-k] for run in series]) for k in (1, 2, 4)]
        if np.isfinite(moves[-1]).sum(axis=0).max() < _LEAST_PER_RUN:
            return longest
        one, two, four = (np.ma.masked_invalid(move**2).mean(axis=0).filled(np.nan) / 2 for move in moves)
        increment = two - one - _CHANCE * one / np.sqrt(len(moves[0]))
        with np.errstate(invalid="ignore", divide="ignore"):
            share = increment / np.nanvar(np.concatenate(series), axis=0)
            margin = np.minimum(share / _MATERIAL, _SMOOTH * (two - one) / np.maximum(four - two, 1e-300))
        margin = np.nan_to_num(margin, posinf=0.0).clip(0)
        if (past := margin >= 1).any():  # where the first crosses, between this lag and the last
            crossing = (1 - previous[1][past]) / (margin - previous[1])[past]
            return float(previous[0] + crossing.min() * (lag - previous[0]))
        series, previous = [block_means(run, 2) for run in series if len(run) > 1], (lag, margin)
    return longest
