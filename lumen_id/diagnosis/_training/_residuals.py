"""What the shadow's residuals look like on healthy data."""

from dataclasses import replace

import numpy as np

from lumen_id.diagnosis._diagnoser._limits import Limits
from lumen_id.diagnosis._monitor._shadows import stabilised

_KNEES = (1.0, 0.5, 0.25, 0.12, 0.06)  # shares of a sensor's range, within which its errors do not grow
# How much lower a logarithmic variance must be to speak for the less plain of two choices.
CLEARLY = 0.1
_LOST = 100.0  # scales: a shadow that is further off has diverged


def describe_healthy(
    limits: Limits, readings: np.ndarray, expected: np.ndarray, scale: np.ndarray
) -> tuple[Limits, float]:
    """``limits`` with the residuals' covariance and transform, and the mean of their logarithmic variances.

    A model's errors often grow with the signal, as from rest to a burn. Transforming both the readings and what
    was ``expected`` evens them out. Each sensor gets the transform under which its residuals are likeliest.
    """
    reach = _LOST * scale
    seen = np.isfinite(readings)
    residuals = np.where(seen, np.clip(np.nan_to_num(readings - expected, nan=np.inf), -reach, reach), 0.0)
    transform, errors, costs = np.zeros((2, len(scale))), residuals.copy(), np.zeros(len(scale))
    for j in np.flatnonzero(seen.any(axis=0)):
        values, floor = readings[seen[:, j], j], (1e-4 * scale[j]) ** 2
        predicted = values - residuals[seen[:, j], j]
        origin, width = float(np.clip(0, values.min(), values.max())), float(np.ptp(values)) or scale[j]
        costs[j] = np.log(np.mean((values - predicted) ** 2) + floor)
        for bend in 1 / (width * np.array(_KNEES)):
            bent = stabilised(values, origin, bend) - stabilised(predicted, origin, bend)
            jacobian = np.log1p(((values - origin) * bend) ** 2).mean()
            if (cost := np.log(np.mean(bent**2) + floor) + jacobian + CLEARLY) < costs[j]:
                costs[j], transform[:, j], errors[seen[:, j], j] = cost, (origin, bend), bent
    plain, even = (_covariance(columns, seen, scale) for columns in (residuals, errors))
    described = replace(limits, residual_covariance=plain, transform=transform, distance_covariance=even)
    return described, float(costs.mean())


def _covariance(errors: np.ndarray, seen: np.ndarray, scale: np.ndarray) -> np.ndarray:
    weighted = errors / np.sqrt(np.maximum(seen.sum(axis=0), 1))
    return weighted.T @ weighted + np.diag((1e-4 * scale) ** 2)
