"""An FMU as the plant of a closed loop."""

from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.control import RandomReferences, Task
from lumen_id.control.internal import stream
from lumen_id.fmi._recipe import Recipe
from lumen_id.fmi._simulator import Simulator, SimulatorError
from lumen_id.fmi._trial import Trial
from lumen_id.models import Channel, Channels

_HOLD, _RAMP = np.array([1 / 6, 1 / 3]), np.array([1 / 30, 1 / 6])  # of the set points, in episodes


class FmuEnv:
    """What `run_episode` needs of a `TrackingEnv`. Health is nominal but for the recipe's ageing and faults.

    If the simulator fails during an episode, that episode ends as a shutdown.
    """

    def __init__(self, recipe: Recipe) -> None:
        if not recipe.track:
            raise LumenError(
                "The recipe says nothing to track. Add a table [track] with the range of each set point, "
                f"as in: {recipe.outputs[0].name} = [lowest, highest]"
            )
        low, high = zip(*recipe.track.values(), strict=True)
        hold, ramp = (tuple(recipe.duration * shares) for shares in (_HOLD, _RAMP))
        self.task = Task(
            commands=recipe.commands,
            tracked=tuple(variable.name for variable in recipe.track),
            references=RandomReferences(low, high, hold=hold, ramp=ramp),
            limits=recipe.limits,
            duration=recipe.duration,
        )
        self.dt, self.sensors = recipe.dt, Channels(Channel(name=v.name, unit=v.unit) for v in recipe.outputs)
        self.observation_names = [*self.sensors.names, *self.task.reference_names]
        self._recipe, self._simulator = recipe, Simulator(recipe.fmu, recipe.timeout)

    def reset(self, *, seed: int, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self._name, self._failed = f"the episode of seed {seed} on {self._recipe.fmu.name}", False
        self._setpoints = self.task.references.draw(stream(seed, "references"), self._recipe.time)
        self._trial = Trial(self._recipe, self._simulator, seed)
        return self._observation(), {"commands": self._recipe.resting}

    def step(self, commands: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not np.isfinite(commands).all():
            raise LumenError("A command is NaN or infinite, and was not applied. Check the controller.")
        applied = np.clip(commands, self.task.low, self.task.high)
        try:
            self._trial.advance(applied[None])
        except SimulatorError as error:
            log.warning(f"A shutdown ends {self._name} at {self._trial.sample * self.dt:g} s. {error}")
            self._trial.repeat()
            self._failed = True
        ended = self._trial.sample == len(self._setpoints) - 1
        return self._observation(), 0.0, self._failed, ended, {"commands": applied}

    def to_run(self) -> xr.Dataset:
        setpoints = dict(zip(self._recipe.track, self._setpoints.T, strict=True))
        return self._trial.to_run("episode", setpoints).assign_attrs(shutdown=self._failed)

    def _observation(self) -> np.ndarray:
        return np.concatenate([self._trial.readings[self._trial.sample], self._setpoints[self._trial.sample]])
