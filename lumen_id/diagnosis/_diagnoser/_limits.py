"""What a diagnoser knows of healthy data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

DISTANCE = "distance"  # the residual test that every diagnoser has


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Alarm thresholds, and the statistics of the open-loop residuals on healthy data.

    Attributes:
        tests, hypotheses: The threshold of each residual test by name, and of each hypothesis's evidence.
        streaks: For each sensor, how many samples it may repeat itself (first row) or be missing (second).
        residual_covariance: Of the open-loop residuals.
        distance: The distance test's level on healthy data.
        horizon: For how many samples evidence accumulates. The held-out data must be longer.
        origins, bends: Of each sensor's variance-stabilising transform in the distance test. A bend of 0 is none.
        distance_covariance: Of the residuals after that transform.
        restarts: Whether the open-loop predictors are restarted from the filter throughout a run.
        ages: Whether their health follows slow ageing.
        pace: The model's samples in a step of the plant's own time scale, in which the filter's times are counted.
    """

    tests: dict[str, float]
    hypotheses: np.ndarray
    streaks: np.ndarray
    residual_covariance: np.ndarray
    distance: float
    horizon: int
    origins: np.ndarray
    bends: np.ndarray
    distance_covariance: np.ndarray
    restarts: bool
    ages: bool
    pace: int = 1

    def pack(self) -> dict[str, np.ndarray]:
        stored = vars(self) | {"tests": list(self.tests.values())}
        stored["transform"] = stored.pop("origins"), stored.pop("bends")
        return {name: np.array(value, np.float64, ndmin=1) for name, value in stored.items()}

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], tests: Sequence[str]) -> Self:
        """A file of format 1 lacks the last six, and one of 2 or 3 the pace. It gets what it was calibrated with."""
        covariance = arrays["residual_covariance"]
        stored: dict[str, Any] = {"transform": np.zeros((2, len(covariance))), "restarts": np.ones(1)}
        stored |= {"distance_covariance": covariance, "ages": np.zeros(1), "pace": np.ones(1)} | arrays
        stored["origins"], stored["bends"] = stored.pop("transform")
        stored["tests"] = dict(zip(tests, stored["tests"].tolist(), strict=True))
        numbers: dict[str, Any] = {f.name: f.type for f in fields(cls) if f.type in (bool, int, float)}
        return cls(**stored | {name: kind(stored[name].item()) for name, kind in numbers.items()})

    def suit(self, sensors: int, hypotheses: int) -> bool:
        """Whether the arrays have the shapes for so many. The compiled code checks no index."""
        return (
            DISTANCE in self.tests
            and self.pace >= 1
            and self.hypotheses.shape == (hypotheses,)
            and self.streaks.shape == (2, sensors)
            and self.origins.shape == self.bends.shape == (sensors,)
            and self.residual_covariance.shape == self.distance_covariance.shape == (sensors, sensors)
        )
