"""How a plant's measurements scatter about a model's free run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from lumen_id.models._ports import Ports

_LEAST = 1e-4  # of an output's scale: the least of either level, since no filter can take a reading as exact
_SHORTEST = 2  # samples: the least correlation time. An error that is briefer cannot be told from white noise
_MOST_WIDENING = 1.2  # of the whole standard deviation, for the uncertainty of a held-out error


@dataclass(frozen=True)
class NoiseModel:
    """``measurement = output + slow error + white noise``. The slow error is a first-order Gauss-Markov process.

    Arrays are by output, in the outputs' units.

    Attributes:
        white, slow: The standard deviations of the two parts.
        slow_covariance: Between the outputs' slow errors.
        decay: The slow error's correlation over one sample.
        free_run: The standard deviation of the measurements about a free run on new data.
    """

    white: np.ndarray
    slow: np.ndarray
    slow_covariance: np.ndarray
    decay: np.ndarray
    free_run: np.ndarray

    @classmethod
    def of(cls, ports: Ports, covariance: np.ndarray | None, held_out: Mapping[str, float] | None) -> Self:
        """From the levels that the output channels state, and a fit's error covariance and held-out RMS errors."""
        outputs = ports.outputs
        white, slow = outputs.array("noise"), outputs.array("error")
        total = np.hypot(white, slow)
        if held_out:
            # Little data is held out, and new runs reach further. So the model's part of the variance is doubled.
            total = np.fmax(total, np.array([held_out.get(name) for name in outputs.names], np.float64))
            total = np.minimum(np.sqrt(2 * total**2 - white**2), _MOST_WIDENING * total)
        white, slow = np.maximum([white, slow], _LEAST * outputs.array("scale"))
        decay = np.exp(-ports.dt / np.maximum(outputs.array("error_time"), _SHORTEST * ports.dt))
        return cls(white, slow, np.diag(slow**2) if covariance is None else covariance, decay, total)
