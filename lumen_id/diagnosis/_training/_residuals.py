"""The statistics of the open-loop residuals on healthy data."""

from dataclasses import replace

import numpy as np

from lumen_id.diagnosis._diagnoser._limits import Limits
from lumen_id.diagnosis._monitor._tests._distance import stabilised

_KNEES = (1.0, 0.5, 0.25, 0.12, 0.06)  # shares of a sensor's range, within which its errors do not grow
PENALTY = 0.1  # on the logarithmic variance of the less plain of two choices
_DIVERGED = 100.0  # output scales: residuals are clipped here
_RESOLUTION = 1e-4  # output scales: the least standard deviation of a residual


def describe_healthy(
    limits: Limits, readings: np.ndarray, expected: np.ndarray, scale: np.ndarray
) -> tuple[Limits, float]:
    """``limits`` with the residuals' covariance and transform, and the mean of their logarithmic variances.

    A model's errors often grow with the signal, as from rest to a burn. Transforming both the readings and what
    was ``expected`` evens them out. As in the Box-Cox method, each sensor gets the transform under which its
    residuals are likeliest.
    """
    reach, floors, seen = _DIVERGED * scale, (_RESOLUTION * scale) ** 2, np.isfinite(readings)
    residuals = np.where(seen, np.clip(np.nan_to_num(readings - expected, nan=np.inf), -reach, reach), 0.0)
    (origins, bends, costs), errors = np.zeros((3, len(scale))), residuals.copy()
    for j in np.flatnonzero(seen.any(axis=0)):
        values = readings[seen[:, j], j]
        predicted = values - residuals[seen[:, j], j]
        origin, width = float(np.clip(0, values.min(), values.max())), float(np.ptp(values)) or scale[j]
        costs[j] = np.log(np.mean((values - predicted) ** 2) + floors[j])
        for bend in 1 / (width * np.array(_KNEES)):
            bent = stabilised(values, origin, bend) - stabilised(predicted, origin, bend)
            jacobian = np.log1p(((values - origin) * bend) ** 2).mean()
            if (cost := np.log(np.mean(bent**2) + floors[j]) + jacobian + PENALTY) < costs[j]:
                costs[j], origins[j], bends[j], errors[seen[:, j], j] = cost, origin, bend, bent
    weighted = np.array([residuals, errors]) / np.sqrt(np.maximum(seen.sum(axis=0), 1))
    plain, even = weighted.mT @ weighted + np.diag(floors)
    limits = replace(
        limits, residual_covariance=plain, origins=origins, bends=bends, distance_covariance=even
    )
    return limits, float(costs.mean())
