"""Errors of predictions that start from a filtered state and look some samples ahead."""

import numpy as np
import xarray as xr

from lumen_id.estimators import Filter
from lumen_id.models import Model

_ORIGINS = 4000  # the most samples that predictions start from
_STEPS = np.outer([1, 10, 100, 1000, 10_000], [1, 2, 5]).ravel()


class HorizonErrors:
    """Squared errors by horizon, pooled over the runs that are added, ``samples`` in all."""

    def __init__(self, model: Model, longest: int, samples: int) -> None:
        self._model, self._filter = model, Filter(model, factors="none", jumps=False)
        self._horizons = np.r_[_STEPS[longest > _STEPS], max(longest, 1)]
        self._stride = -(-samples // _ORIGINS)
        self._counts, self._squares = np.zeros((2, len(self._horizons), len(model.ports.outputs)))

    def add(self, inputs: np.ndarray, measured: np.ndarray, skip: int) -> np.ndarray:
        """Predict from samples after the first ``skip``, and return the one-step errors of the whole run."""
        self._filter.reset()
        trace, horizons = self._filter.run(inputs, measured), self._horizons
        fading = self._filter.noise.offset_decay ** horizons[:, None]
        for origin in range(skip, len(inputs) - 1, self._stride):
            outputs = self._model.simulate(inputs[origin : origin + horizons[-1] + 1], trace.state[origin])
            reached = horizons[horizons < len(outputs)]
            truth = measured[origin + reached]
            error = truth - outputs[reached] - trace.offsets[origin] * fading[: len(reached)]
            self._counts[: len(reached)] += np.isfinite(truth)
            self._squares[: len(reached)] += np.where(np.isfinite(truth), error, 0.0) ** 2
        return trace.innovations

    def result(self) -> xr.DataArray:
        """The RMS error by horizon and output."""
        rmse = np.sqrt(self._squares / np.where(self._counts, self._counts, np.nan))
        return xr.DataArray(rmse, {"horizon": self._horizons, "output": self._model.ports.outputs.names})
