"""Which of many sensors stand for the others in a race."""

import numpy as np
from scipy.signal import lfilter

from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import least_squares

# An optimiser step's cost grows with the cube of the number of outputs. Beyond the first number, the budget no longer
# buys the steps that a network needs, so only the second number of them race.
MOST_RACED, _REPRESENTATIVES = 48, 16
_LAGS, _ROWS = 8, 20_000  # first-order lags of each input, and the most samples that are regressed on them
_LEAST_NOISE = 1e-4  # of a sensor's variance


def representatives(sample: Training) -> np.ndarray:
    """The few outputs whose readings say most about how all of them respond to the inputs.

    Each is chosen in turn to lower the variance of all responses most, as in sensor placement for Gaussian
    processes. So neither a second sensor of the same thing nor one that is mostly noise is taken early.
    """
    poles, stride = (
        np.exp(-1 / np.geomspace(1, sample.typical_length / 3, _LAGS)),
        1 + sample.samples // _ROWS,
    )
    causes, readings = [], []
    for segment in sample.segments:
        first, rows = segment.inputs[0], np.flatnonzero(segment.part == TRAIN)[::stride]
        lagged = [first + lfilter([1 - a], [1, -a], segment.inputs - first, axis=0) for a in (0.0, *poles)]
        causes.append(np.hstack(lagged)[rows])
        readings.append(segment.outputs[rows])
    known, measured = np.vstack(causes), np.vstack(readings).astype(np.float64)
    known, missing = known - known.mean(axis=0), np.isnan(measured)
    measured[missing] = 0.0  # the mean, so that a sensor with gaps counts as a noisy one
    response = known @ least_squares(known, measured).T
    covariance, noise = response.T @ response / len(known), (measured - response).var(axis=0) + _LEAST_NOISE
    chosen: list[int] = []
    for _ in range(_REPRESENTATIVES):
        variances = covariance.diagonal() + noise + missing.mean(axis=0)
        gains = np.sum(covariance**2, axis=0) / variances
        gains[chosen] = -1.0
        chosen.append(best := int(gains.argmax()))
        covariance = covariance - np.outer(covariance[best], covariance[best]) / variances[best]
    return np.sort(chosen)
