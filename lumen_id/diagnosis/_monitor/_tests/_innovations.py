"""Tests that the whitened innovations have zero mean and unit variance.

The cumulative ones use an exponentially weighted moving average (EWMA), in which a new sample has ``weight``.
"""

import numpy as np

from lumen_id._compiled import array, inline, variable
from lumen_id.diagnosis._monitor._residuals import Residuals
from lumen_id.diagnosis._monitor._tests._base import ResidualTest

_CLIP = 6.0  # standard deviations: an average counts none for more, so that it forgets an outlier soon


@inline
def _clipped(innovation: float) -> float:
    return min(max(innovation, -_CLIP), _CLIP)


@inline
def _ewma_variance(weight: float) -> float:
    """That of the average of white noise with unit variance."""
    return weight / (2.0 - weight)


@inline
def _standardised(chi_square: float, degrees: int) -> float:
    return (chi_square - degrees) / np.sqrt(2.0 * max(degrees, 1))


class ChiSquare(ResidualTest):
    """The normalised innovation squared of one sample. Readings that the gate rejects count too."""

    @staticmethod
    def update(test: "ChiSquare", residuals: Residuals) -> float:
        total, count = 0.0, 0
        for j in range(len(residuals.used)):
            total += residuals.whitened[j] ** 2 + residuals.signals.outliers[j]
            count += residuals.used[j]
        return _standardised(total, count)


class MeanShift(ResidualTest):
    """The chi-square of the innovations' averages: a multivariate EWMA chart."""

    weight: float
    means: np.ndarray = array("sensors")

    @staticmethod
    def update(test: "MeanShift", residuals: Residuals) -> float:
        means, total, count = test.means, 0.0, 0
        for j in range(len(means)):
            if residuals.used[j]:
                means[j] += test.weight * (_clipped(residuals.whitened[j]) - means[j])
            if residuals.live[j]:
                total, count = total + means[j] ** 2, count + 1
        return _standardised(total / _ewma_variance(test.weight), count)


class JointVariance(ResidualTest):
    """The average of the normalised innovation squared."""

    weight: float
    mean: float = variable(0.0)

    @staticmethod
    def update(test: "JointVariance", residuals: Residuals) -> float:
        total, count = 0.0, 0
        for j in range(len(residuals.used)):
            total, count = total + _clipped(residuals.whitened[j]) ** 2, count + residuals.used[j]
        test.mean += test.weight * (_standardised(total, count) - test.mean)
        return test.mean / np.sqrt(_ewma_variance(test.weight))


class SensorVariance(ResidualTest):
    """The same for each sensor alone, and the largest of those."""

    weight: float
    means: np.ndarray = array("sensors")

    @staticmethod
    def update(test: "SensorVariance", residuals: Residuals) -> float:
        means, largest = test.means, 0.0
        for j in range(len(means)):
            if residuals.used[j]:
                means[j] += test.weight * (_standardised(_clipped(residuals.whitened[j]) ** 2, 1) - means[j])
            if residuals.live[j]:
                largest = max(largest, means[j])
        return largest / np.sqrt(_ewma_variance(test.weight))
