"""The Mahalanobis distance of the open-loop residuals. Unlike the innovations, it lasts as long as a fault does."""

from typing import Any

import numpy as np

from lumen_id._compiled import array, finite, jit, variable
from lumen_id.diagnosis._diagnoser._limits import DISTANCE, Limits
from lumen_id.diagnosis._monitor._residuals import LARGEST, Residuals
from lumen_id.diagnosis._monitor._tests._base import ResidualTest

_WEIGHT = 0.2  # of a new sample in the moving average
_CLIP = 10.0  # standard deviations. No residual counts for more, unless one sensor alone could then raise no alarm
_PEAK_DECAY = 0.95  # per sample
_SWEEPS = 4  # of Gauss-Seidel, for the residuals of sensors that were not read
_RIDGE = 1e-9  # keeps the correlation matrix definite


@jit
def stabilised(value: float | np.ndarray, origin: float, bend: float) -> Any:
    """The inverse hyperbolic sine, under which errors that grow with the distance from ``origin`` are alike."""
    return np.arcsinh((value - origin) * bend) / bend


class Distance(ResidualTest):
    threshold: float
    level: float  # on healthy data
    largest: float  # the most that one squared error counts
    origins: np.ndarray
    bends: np.ndarray
    scale: np.ndarray
    whitener: np.ndarray
    value: float = variable(0.0)
    peak: float = variable(0.0)  # the largest recent error
    counted: np.ndarray = array("sensors", dtype=np.bool_)
    errors: np.ndarray = array("sensors")  # the stabilised residuals over their scale
    last_errors: np.ndarray = array("sensors")  # at each sensor's last reading, counted or not
    white: np.ndarray = array("sensors")

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits, threshold=limits.tests[DISTANCE], level=limits.distance)
        self.origins, self.bends = np.array([limits.origins, limits.bends], np.float64)
        self.scale, m = np.sqrt(np.diag(limits.distance_covariance)), len(self.bends)
        correlation = limits.distance_covariance / np.outer(self.scale, self.scale) + _RIDGE * np.eye(m)
        self.whitener = np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(correlation)))
        self.largest = max(_CLIP**2, 2 * float(np.nan_to_num(self.threshold, posinf=0.0) * np.sqrt(2 * m)))

    def restart(self) -> None:
        self.value = self.peak = 0.0

    def is_back(self, on_time: np.ndarray) -> bool:
        """Whether it is at its healthy level, and so is each sensor that it leaves out but which is ``on_time``."""
        if not self.value < self.level:
            return False
        m = len(on_time)
        return bool((self.last_errors[on_time & ~self.counted] ** 2 < m + self.level * (2 * m) ** 0.5).all())

    def points_away_from(self, sensor: int) -> bool:
        """Whether the residuals of the other sensors make most of an alarm, and one by themselves."""
        if not self.value > self.threshold:
            return False
        column, total = self.whitener[:, sensor], float(self.white @ self.white)
        others, m = total - float(column @ self.white) ** 2 / float(column @ column), len(column)
        return bool(others > total / 2 and (others - m) / (2 * m) ** 0.5 > self.threshold)

    @staticmethod
    def update(test: "Distance", residuals: Residuals) -> float:
        whitener, errors, white, counted = test.whitener, test.errors, test.white, test.counted
        m, count, test.peak = len(errors), 0, test.peak * _PEAK_DECAY
        for j in range(m):
            error, origin, bend = residuals.open_loop[j], test.origins[j], test.bends[j]
            counted[j] = finite(error) and not residuals.signals.glitch[j]
            if finite(error):
                if bend:
                    error = stabilised(residuals.readings[j], origin, bend)
                    error -= stabilised(residuals.predictor.expected[j], origin, bend)
                error = min(max(error / test.scale[j], -LARGEST), LARGEST)
                test.peak, test.last_errors[j] = max(test.peak, abs(error)), error
                errors[j] = error if counted[j] else errors[j]
            count += counted[j]
        if not count:
            return test.value
        for j in range(m):
            total = 0.0
            for i in range(j + 1):
                total += whitener[j, i] * errors[i]
            white[j] = total
        # A sensor that was not read gets the residual that the others make likeliest.
        for _ in range(_SWEEPS if count < m else 0):
            for i in range(m):
                if not counted[i]:
                    pull, weight = 0.0, 0.0
                    for j in range(i, m):
                        pull, weight = pull + whitener[j, i] * white[j], weight + whitener[j, i] ** 2
                    errors[i] -= pull / weight
                    for j in range(i, m):
                        white[j] -= whitener[j, i] * pull / weight
        total = 0.0
        for j in range(m):
            total += min(white[j] ** 2, test.largest)
        test.value += _WEIGHT * ((total - count) / np.sqrt(2.0 * m) - test.value)
        return test.value
