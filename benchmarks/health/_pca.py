"""The simple baseline for diagnosis: principal components of all signals, with Hotelling's T² and Q."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from lumen_id.datasets import channel_matrix, channels_with_role

_EXPLAINED = 0.9


class Pca:
    """It keeps 90 % of the variance. Each statistic's limit is its largest value on the healthy runs."""

    def __init__(self, healthy: Sequence[xr.Dataset]) -> None:
        self._names = [
            name for role in ("command", "sensor") for name in channels_with_role(healthy[0], role)
        ]
        rows = np.concatenate([channel_matrix(run, self._names) for run in healthy])
        self._mean, self._scale = rows.mean(axis=0), rows.std(axis=0)
        variances, axes = np.linalg.eigh(np.corrcoef(rows.T))
        self._kept = np.cumsum(variances) > (1 - _EXPLAINED) * variances.sum()
        self._variances, self._axes = variances, axes
        self._limits = np.concatenate([self._statistics(run) for run in healthy]).max(axis=0)

    def alarms(self, run: xr.Dataset) -> np.ndarray:
        return (self._statistics(run) > self._limits).any(axis=1)

    def _statistics(self, run: xr.Dataset) -> np.ndarray:
        squares = ((channel_matrix(run, self._names) - self._mean) / self._scale @ self._axes) ** 2
        return np.c_[
            squares[:, self._kept] @ (1 / self._variances[self._kept]), squares[:, ~self._kept].sum(axis=1)
        ]
