"""The test cases' troubles for any plant. They act on its commands and readings, not on its inside."""

from typing import Any

import gymnasium
import numpy as np

from lumen_id.control import Fault, FaultRange, Task
from lumen_id.control.internal import draw_faults, stream

# By case: the largest relative error of a command's gain, and the longest further lag in samples.
_SCATTER = {3: (0.05, 1.0), 4: (0.1, 2.0)}
_AGEING = (-0.12, -0.06)  # of a command's gain, over an episode of case 5
_LOSS, _SENSOR_ERROR = (-0.2, -0.05), (0.05, 0.2)  # of a gain, and of a reading, in cases 6 and 7


class Troubles(gymnasium.Wrapper):
    """For an environment whose flat observations have these ``names``. A gain acts from a command's lower bound.

    Attributes:
        flagged: Whether observations end with a flag, which is up from a fault's onset.
        faults: Those of the present episode.
    """

    def __init__(self, env: gymnasium.Env, case: int, task: Task, names: list[str], dt: float) -> None:
        super().__init__(env)
        self._case, self._task, self._names, self._dt, self.flagged = case, task, names, dt, case == 6
        self._kinds = (
            FaultRange([f"effectiveness_{name}" for name in task.command_names], *_LOSS),
            FaultRange([f"stuck_{name.removeprefix('u_')}" for name in task.command_names]),
            FaultRange(
                [f"sensor_{name}" for name in names if not name.endswith("_ref")], *_SENSOR_ERROR, signed=True
            ),
        )
        self.faults: tuple[Fault, ...] = ()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        count, random = len(self._task.commands), stream(seed or 0, "troubles")
        error, lag = _SCATTER.get(self._case, (0.0, 0.0))
        self._gains, self._lags = 1 + random.uniform(-error, error, count), random.uniform(0, lag, count)
        self._ageing = random.uniform(*_AGEING, count) * (self._case == 5)
        self.faults = draw_faults(self._kinds if self._case >= 6 else (), random, self._task.duration)
        self._time, self._positions = 0.0, np.empty(0)
        return self._read(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        task, asked = self._task, np.ravel(action)
        positions = self._positions if len(self._positions) else asked
        moving = np.isnan(self._sizes(self._kinds[1].names))
        self._positions = positions + moving * (asked - positions) / (1 + self._lags)
        gains = self._gains + self._ageing * self._time / task.duration
        gains += np.nan_to_num(self._sizes(self._kinds[0].names))
        applied = np.clip(task.low + gains * (self._positions - task.low), task.low, task.high)
        observation, *ends, info = self.env.step(applied.reshape(np.shape(action)).astype(action.dtype))
        self._time += self._dt
        observation, info = self._read(observation, info)
        return observation, *ends, info  # type: ignore[return-value]

    def _sizes(self, names: Any) -> np.ndarray:
        """The size of each of these faults, or NaN if it is not there by now."""
        present = {fault.name: fault.size for fault in self.faults if fault.onset <= self._time}
        return np.array([present.get(name, np.nan) for name in names])

    def _read(self, observation: np.ndarray, info: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        """Errors are scored on the readings as they were, unless the plant gives true values."""
        truths = {f"{name}_true": observation[self._names.index(name)] for name in self._task.tracked}
        readings = observation * (1 + np.nan_to_num(self._sizes(f"sensor_{name}" for name in self._names)))
        flag = [any(fault.onset <= self._time for fault in self.faults)] * self.flagged
        return np.r_[readings, flag], truths | info
