"""The PI of a designed controller."""

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.control._interface._controller import take_vector
from lumen_id.control._pi._pi import PI, PIGains
from lumen_id.control._task._task import Task
from lumen_id.diagnosis import Context
from lumen_id.models import Model

_AWAY = 5.0  # standard deviations of a reading, from which a plant is not on its set point


class DesignedPI(PI):
    """It keeps the commands' ``rates``, and takes a first set point that is away from the plant as a step.

    A bumpless start would leave that whole way to the integral, whose gain is tuned to work beside feed-forward.
    """

    def __init__(self, model: Model, task: Task, gains: PIGains | None, rates: dict[str, float]) -> None:
        super().__init__(model, task, gains=gains)
        self._reach = model.ports.dt * np.array([rates.get(name, np.inf) for name in task.command_names])
        self._rows, self._limited = task.tracked_among(model.ports.outputs.names), bool(rates)
        self._away = _AWAY * model.noise_model.free_run[self._rows]

    def reset(self, commands: ArrayLike) -> None:
        self._last, self._started = self.screen.commands(commands), False
        super().reset(self._last)

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: Context | None = None
    ) -> np.ndarray:
        if not self._started:
            self._started, now, wanted = True, np.asarray(measurements)[self._rows], np.empty(len(self._rows))
            take_vector(wanted, setpoint, "set point", self.task.tracked)
            if (away := np.abs(now - wanted) > self._away).any():
                super().step(measurements, np.where(away, now, wanted))
                self.screen.reset()
        commands = super().step(measurements, setpoint)
        if self._limited:
            self._last = np.clip(commands, self._last - self._reach, self._last + self._reach)
            self.follow(commands := self._last.copy())
        return commands
