"""The oracle: the same MPC, told everything about the plant but future set points that others lack too.

It marks what is attainable.
"""

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import instance
from lumen_id.control import MpcSettings, Task, TrackingEnv
from lumen_id.control.internal import Planner, PlanningController
from lumen_id.diagnosis import Context
from lumen_id.engine import PARAMETERS, Engine
from lumen_id.models import Kernel, Model


class OracleMpc(PlanningController):
    """MPC with the true model and state, and the coming disturbances and faults."""

    informed = True

    def __init__(self, env: TrackingEnv, task: Task, *, settings: MpcSettings | None = None) -> None:
        self.task, self.sensors, self._settings = instance("The task", task, Task), (), settings
        self._env = instance("The oracle's plant", getattr(env, "unwrapped", env), TrackingEnv)

    def reset(self, commands: ArrayLike) -> None:
        episode = self._env.episode
        model = episode.model
        planner = Planner(model, self.task, self._settings, preview=True, smooth=_without_valve_limits(model))
        super().__init__(planner, self.task, measured=False)
        self._conditions = np.pad(episode.conditions, ((0, planner.steps), (0, 0)), "edge")
        self._stuck, self._stuck_at = episode.stuck.copy(), np.full(len(episode.stuck), np.nan)
        super().reset(commands)

    def step(
        self,
        measurements: ArrayLike,
        setpoint: ArrayLike,
        context: Context | None = None,
        *,
        flag: bool = False,
        future: np.ndarray | None = None,
    ) -> np.ndarray:
        self.planner.set_future(() if future is None else future)
        return super().step(measurements, setpoint)

    def estimate(self, commands: np.ndarray, context: Context | None) -> bool:
        planner, now = self.planner, self._env.sample
        np.copyto(self._stuck_at, commands, where=(self._stuck <= now) & np.isnan(self._stuck_at))
        planner.set_estimate(self._env.state)
        planner.set_faults(self._conditions[now : now + planner.steps], self._stuck_at, self._stuck - now)
        return False


def _without_valve_limits(model: Model) -> Kernel | None:
    """A valve at its speed limit has no slope by its command, which would blind a Gauss-Newton step."""
    if not isinstance(model, Engine):
        return None
    parameters = model.kernel.parameters.copy()
    for name in ("valve_speed", "valve_acceleration"):
        parameters[list(PARAMETERS).index(name)] *= 1e4
    return model.kernel._replace(parameters=parameters)
