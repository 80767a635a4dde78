"""What a diagnoser knows of healthy data."""

from dataclasses import dataclass
from typing import Self

import numpy as np

TESTS = ("instant", "shift", "slow shift", "scatter", "one sensor's scatter", "distance")
DISTANCE = TESTS.index("distance")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What healthy data reach.

    Attributes:
        tests, hypotheses: The value of each test, and the evidence for each hypothesis, that is an alarm.
        streaks: For each sensor, how many samples it may repeat itself (first row) or be missing (second).
        residual_covariance: Of the shadow's residuals.
        distance: The distance test's level on healthy data.
        horizon: For how many samples evidence accumulates. The held-out data must be longer.
        transform: For each sensor, the origin (first row) and the bend (second) with which the distance test
            has it `stabilised`. A bend of 0 leaves it as it is.
        distance_covariance: Of the residuals after that.
        restarts: Whether the shadows are restarted throughout a run.
        ages: Whether their health follows slow ageing.
    """

    tests: np.ndarray
    hypotheses: np.ndarray
    streaks: np.ndarray
    residual_covariance: np.ndarray
    distance: np.ndarray
    horizon: np.ndarray
    transform: np.ndarray
    distance_covariance: np.ndarray
    restarts: np.ndarray
    ages: np.ndarray

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray]) -> Self:
        """From a file. One of format 1 lacks the last four, and gets those that it was calibrated with."""
        covariance = arrays["residual_covariance"]
        first_format = {
            "transform": np.zeros((2, len(covariance))),
            "distance_covariance": covariance,
            "restarts": np.ones(1),
            "ages": np.zeros(1),
        }
        return cls(**first_format | arrays)

    def suit(self, sensors: int, hypotheses: int) -> bool:
        """Whether the arrays have the shapes for so many. The compiled code checks no index."""
        one, rows, square = (1,), (2, sensors), (sensors, sensors)
        shapes = [(len(TESTS),), (hypotheses,), rows, square, one, one, rows, square, one, one]
        return [array.shape for array in vars(self).values()] == shapes
