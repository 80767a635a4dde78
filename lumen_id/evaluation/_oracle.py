"""The oracle: the same MPC, told everything about the plant except its future set points.

It marks what is attainable.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import instance
from lumen_id.control import MpcSettings, Task, TrackingEnv
from lumen_id.control.internal import Planner, PlanningController
from lumen_id.engine import PARAMETERS, Engine
from lumen_id.models import Kernel, Model


class OracleMpc(PlanningController):
    """MPC with the true model and state, and the coming disturbances and faults."""

    def __init__(self, env: TrackingEnv, task: Task, *, settings: MpcSettings | None = None) -> None:
        self.task, self.sensors = instance("The task", task, Task), ()
        self._env, self._settings = (
            instance("The oracle's plant", getattr(env, "unwrapped", env), TrackingEnv),
            settings or MpcSettings(),
        )

    def reset(self, commands: ArrayLike) -> None:
        episode = self._env.episode
        model = episode.model
        planner = Planner(model, self.task, self._settings, preview=True, slopes=_without_valve_limits(model))
        super().__init__(planner, self.task, measured=False)
        self._conditions = np.pad(episode.conditions, ((0, len(self.planner.predicted)), (0, 0)), "edge")
        self._stuck = episode.stuck.copy()
        super().reset(commands)

    def inform(self, measurements: ArrayLike, context: Any) -> None:
        planner, now = self.planner, self._env.sample
        planner.state[:] = self._env.state
        planner.health[0] = self._conditions[now : now + len(planner.predicted)]
        planner.free_for[:] = self._stuck - now
        np.copyto(planner.stuck_at, planner.last, where=self._stuck == now)


def _without_valve_limits(model: Model) -> Kernel | None:
    """A valve at its speed limit has no slope by its command, which would blind a Gauss-Newton step."""
    if not isinstance(model, Engine):
        return None
    parameters = model.kernel.parameters.copy()
    for name in ("valve_speed", "valve_acceleration"):
        parameters[list(PARAMETERS).index(name)] *= 1e4
    return model.kernel._replace(parameters=parameters)
