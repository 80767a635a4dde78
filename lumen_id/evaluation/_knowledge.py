"""What controllers learn from a plant's logs. Each is made by `design`, once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lumen_id import diagnosis
from lumen_id._files import Packed, PathLike
from lumen_id._workers import Workers
from lumen_id.control import (
    Briefing,
    Controller,
    DesignedController,
    MpcSettings,
    TrackingEnv,
    design,
    load_controller,
    run_episode,
)
from lumen_id.control.internal import check_rate
from lumen_id.datasets import Runs, channels_with_role
from lumen_id.estimators import Noise, tune_noise
from lumen_id.evaluation._cache import cached, cached_arrays, fingerprint
from lumen_id.models import Model
from lumen_id.models.internal import as_model

ModelOption: TypeAlias = Model | PathLike | None

# Whatever is learned comes from seeds at and above this one, and whatever is reported from those below.
TRAINING_SEED = 2**40
_FIRST = "mpc"  # the design that fits the model
_SERVICE, _SERVICE_EPISODES = (
    12_000,
    (3, 300),
)  # the samples for a diagnoser, and the fewest and most episodes


def training_episodes(env: TrackingEnv, controller: Controller, episodes: int) -> Runs:
    return Runs(run_episode(env, controller, seed=TRAINING_SEED + number) for number in range(episodes))


class Dithered(Controller):
    """Holds for ``quiet`` samples. Then it adds random steps of the share ``size`` to each command.

    Without them, the valves would move together, and no fit could tell their effects apart.
    """

    _CHANCE, _SMOOTHING = 0.08, 0.4  # per sample

    def __init__(self, controller: Controller, *, size: float, quiet: int) -> None:
        self._size, self._quiet = size, quiet
        self._controller, self.sensors = controller, controller.sensors
        self._random = np.random.default_rng(0)

    def reset(self, commands: ArrayLike) -> None:
        self._controller.reset(commands)
        self._start, self._sample = np.array(commands), 0
        self._level = self._shift = np.zeros(len(self._start))

    def step(self, measurements: ArrayLike, setpoint: ArrayLike, context: Any = None) -> np.ndarray:
        self._sample += 1
        if self._sample <= self._quiet:
            return self._start
        count = len(self._start)
        due = self._random.random(count) < self._CHANCE
        self._level = np.where(due, self._random.normal(0, self._size, count), self._level)
        self._shift = self._shift + self._SMOOTHING * (self._level - self._shift)
        return self._controller.step(measurements, setpoint, context) * np.exp(self._shift)


def as_logged(runs: Iterable[xr.Dataset]) -> Runs:
    """What a test stand would have of simulated runs: the commands and the noisy readings."""
    return Runs(
        run[[*channels_with_role(run, "command"), *channels_with_role(run, "sensor")]] for run in runs
    )


class Learned(ABC):
    """A briefing's knowledge of one plant. Controllers see it, so it holds the plant's name and never the plant.

    Attributes:
        oracle_settings: For the oracle, which alone is not designed from logs.
    """

    oracle_settings = MpcSettings()

    def __init__(self, model: ModelOption, workers: Workers | None) -> None:
        self._given = None if model is None else as_model(model)
        self._workers, self._designs = workers, dict[str, DesignedController]()

    @property
    @abstractmethod
    def recipe(self) -> Any:
        """JSON values that tell this plant from any other."""

    @abstractmethod
    def make_env(self) -> Any:
        """The plant as it is in service, without faults."""

    @abstractmethod
    def open_loop_logs(self) -> Runs:
        """Noisy runs of test sequences."""

    def logs(self) -> Runs:
        """All that the controllers are designed from."""
        return self.open_loop_logs()

    def designed(self, kind: str) -> DesignedController:
        """The first design fits the model, and the others share it."""
        if kind not in self._designs:

            def make() -> DesignedController:
                if self._given is None and kind == _FIRST:
                    return self._design(self.logs(), controller=kind)
                return self._design(self.open_loop_logs(), controller=kind, model=self.model)

            self._designs[kind] = cached(
                kind, self._recipe_with_model(), make, DesignedController.save, load_controller
            )
        return self._designs[kind]

    def _design(self, logs: Runs, **options: Any) -> DesignedController:
        """A given model may lack outputs that have limits. An evaluation still scores them all."""
        task = self.make_env().task
        task = task.watching(self._given.ports.outputs.names) if self._given else task
        return design(logs, task, predict=False, workers=self._workers, **options)

    def _with_dithered(self, logs: Runs, env: TrackingEnv, episodes: int, *, size: float, quiet: int) -> Runs:
        """``logs``, and episodes under a first design from those, which go where test sequences seldom do."""
        first = self._design(logs, controller=_FIRST, effort="quick")
        return logs + as_logged(training_episodes(env, Dithered(first, size=size, quiet=quiet), episodes))

    @cached_property
    def model(self) -> Model:
        return self._given or self.designed(_FIRST).model

    @cached_property
    def diagnoser(self) -> "diagnosis.Diagnoser":
        def make() -> "diagnosis.Diagnoser":
            return diagnosis.fit_diagnoser(self._service_logs(), model=self.model, workers=self._workers)

        return cached(
            "diagnoser", self._recipe_with_model(), make, diagnosis.Diagnoser.save, diagnosis.load_diagnoser
        )

    @cached_property
    def noise(self) -> Noise:
        def make() -> Packed:
            tuned = tune_noise(self.model, self._service_logs(), factors="none", workers=self._workers)
            return {}, replace(tuned, offset_decay=np.ones_like(tuned.offset_decay)).pack("")

        return Noise.unpack(cached_arrays("noise", self._recipe_with_model(), make)[1], "")

    def _recipe_with_model(self) -> Any:
        return [self.recipe, self._given and fingerprint(*self._given.pack())]

    def _service_logs(self) -> Runs:
        env = self.make_env()
        episodes = int(np.clip(_SERVICE * env.dt / env.task.duration, *_SERVICE_EPISODES))
        return training_episodes(env, copy(self.designed(_FIRST)), episodes)

    def briefing(self, env: TrackingEnv) -> Briefing:
        """What a controller of ``env`` is told."""
        if self._given:
            check_rate(self._given, env.dt)
        return Briefing(task=env.task, dt=env.dt, sensors=env.sensors, knowledge=self)
