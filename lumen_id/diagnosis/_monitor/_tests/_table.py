"""The residual tests, and running those of a diagnoser.

To add one, subclass `ResidualTest` in a file of this folder and give it a row in `TESTS`. Diagnosers that are
fitted from then on calibrate and store its threshold. Stored ones keep the tests that they were calibrated for.
"""

from collections.abc import Callable
from functools import partial
from operator import truediv
from typing import Any, cast

from lumen_id._compiled import entry_point
from lumen_id._errors import LumenError
from lumen_id.diagnosis._diagnoser._limits import DISTANCE, Limits
from lumen_id.diagnosis._monitor._residuals import Residuals
from lumen_id.diagnosis._monitor._tests._base import ResidualTest
from lumen_id.diagnosis._monitor._tests._distance import Distance
from lumen_id.diagnosis._monitor._tests._innovations import (
    ChiSquare,
    JointVariance,
    MeanShift,
    SensorVariance,
)

TESTS: dict[str, Callable[[Limits], ResidualTest]] = {  # by the name that a file stores
    "chi-square": ChiSquare,
    "mean shift": partial(MeanShift, weight=0.2),
    "slow mean shift": partial(MeanShift, weight=0.04),
    "variance": partial(JointVariance, weight=0.05),
    "sensor variance": partial(SensorVariance, weight=0.1),
    DISTANCE: Distance,
}


class Battery:
    """The tests that ``limits`` has thresholds for. ``score`` is the largest of their ``values`` over those."""

    def __init__(self, limits: Limits, residuals: Residuals) -> None:
        if newer := [name for name in limits.tests if name not in TESTS]:
            raise LumenError(
                f"The diagnoser uses a '{newer[0]}' test, which this release lacks. Upgrade lumen_id."
            )
        self._tests = {name: TESTS[name](limits) for name in limits.tests}
        self._residuals, self._thresholds = residuals, list(limits.tests.values())
        self.distance = cast(Distance, self._tests[DISTANCE])
        self._load()
        self.reset()

    def update(self) -> float:
        self.values = [update() for update in self._updates]
        self.score = max(0.0, *map(truediv, self.values, self._thresholds))
        return self.score

    def restart(self) -> None:
        self.values, self.score = [0.0] * len(self._tests), 0.0
        for test in self._tests.values():
            test.restart()

    def reset(self) -> None:
        self.restart()
        for test in self._tests.values():
            test.clear()

    def _load(self) -> None:
        calls = [(type(test).update, test, self._residuals) for test in self._tests.values()]
        self._updates = [partial(entry_point(update, *records), *records) for update, *records in calls]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_updates": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()
