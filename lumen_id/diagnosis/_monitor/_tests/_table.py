"""The residual tests, and running those of a diagnoser.

To add one, subclass `ResidualTest` in a file of this folder and give it a row in `TESTS`. Diagnosers that are
fitted from then on calibrate and store its threshold. Stored ones keep the tests that they were calibrated for.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

from lumen_id._compiled import Record, array, call, jit, variable
from lumen_id._errors import LumenError
from lumen_id.diagnosis._diagnoser._limits import DISTANCE, Limits
from lumen_id.diagnosis._monitor._residuals import Residuals
from lumen_id.diagnosis._monitor._tests import _innovations
from lumen_id.diagnosis._monitor._tests._base import ResidualTest
from lumen_id.diagnosis._monitor._tests._distance import Distance

TESTS: dict[str, Callable[[Limits], ResidualTest]] = {  # by the name that a file stores
    "chi-square": _innovations.ChiSquare,
    "mean shift": partial(_innovations.MeanShift, weight=0.2),
    "slow mean shift": partial(_innovations.MeanShift, weight=0.04),
    "variance": partial(_innovations.JointVariance, weight=0.05),
    "sensor variance": partial(_innovations.SensorVariance, weight=0.1),
    DISTANCE: Distance,
}


class Battery(Record):
    """The tests that ``limits`` has thresholds for."""

    _local = ("code", "records")

    code: np.ndarray
    records: np.ndarray
    thresholds: np.ndarray
    residuals: Residuals
    values: np.ndarray = array("tests")
    score: float = variable(0.0)  # the largest value over its threshold

    def __init__(self, limits: Limits, residuals: Residuals) -> None:
        if newer := [name for name in limits.tests if name not in TESTS]:
            raise LumenError(f"This release lacks the diagnoser's '{newer[0]}' test. Upgrade lumen_id.")
        super().__init__(tests=len(limits.tests))
        self._tests = {name: TESTS[name](limits) for name in limits.tests}
        self.residuals, self.thresholds = residuals, np.array(list(limits.tests.values()))
        self.distance = cast(Distance, self._tests[DISTANCE])

    def _bind(self) -> None:
        self.code, self.records = np.array([t.addresses(self.residuals) for t in self._tests.values()]).T

    def restart(self) -> None:
        self.clear()
        for test in self._tests.values():
            test.restart()

    def reset(self) -> None:
        for record in (self, *self._tests.values()):
            record.clear()


@jit
def run_tests(battery: Battery) -> float:
    battery.score = 0.0
    for t in range(len(battery.values)):
        battery.values[t] = call(battery.code[t], (battery.records[t], battery.residuals))
        battery.score = max(battery.score, battery.values[t] / battery.thresholds[t])
    return battery.score
