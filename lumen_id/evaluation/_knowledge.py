"""What controllers learn from a plant's logs: a model, a diagnoser and PI gains, each fitted once."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from lumen_id import diagnosis
from lumen_id._files import Packed, PathLike
from lumen_id._workers import Workers
from lumen_id.control import (
    Briefing,
    Controller,
    Mpc,
    MpcSettings,
    PIGains,
    Scenario,
    TrackingEnv,
    run_episode,
    tune_pi,
)
from lumen_id.control.internal import check_rate
from lumen_id.datasets import Runs
from lumen_id.estimators import Noise
from lumen_id.evaluation._cache import cached, cached_arrays, fingerprint
from lumen_id.models import Model, load_model
from lumen_id.models.internal import as_model

ModelOption: TypeAlias = Model | PathLike | None

# Whatever is learned comes from seeds at and above this one, and whatever is reported from those below.
TRAINING_SEED = 2**40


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


class Learned(ABC):
    """A briefing's knowledge of one plant. Controllers see it, so it holds the plant's name and never the plant."""

    def __init__(self, model: ModelOption, workers: Workers | None) -> None:
        self._given = None if model is None else as_model(model)
        self._workers = workers

    @property
    @abstractmethod
    def recipe(self) -> Any:
        """JSON values that tell this plant from any other."""

    @abstractmethod
    def _fit(self) -> Model: ...

    @abstractmethod
    def _service_logs(self) -> Runs:
        """Healthy closed-loop runs, to calibrate the diagnoser on."""

    @abstractmethod
    def _tuning_scenario(self) -> Scenario: ...

    @property
    def settings(self) -> MpcSettings:
        return MpcSettings()

    @property
    def noise(self) -> Noise | None:
        return None

    @cached_property
    def model(self) -> Model:
        return self._given or cached("model", self.recipe, self._fit, Model.save, load_model)

    @cached_property
    def diagnoser(self) -> "diagnosis.Diagnoser":
        def make() -> "diagnosis.Diagnoser":
            return diagnosis.fit_diagnoser(self._service_logs(), model=self.model, workers=self._workers)

        return cached(
            "diagnoser", self._recipe_with_model(), make, diagnosis.Diagnoser.save, diagnosis.load_diagnoser
        )

    @cached_property
    def gains(self) -> PIGains:
        def make() -> Packed:
            return vars(tune_pi(self.model, self._tuning_scenario(), seed=TRAINING_SEED)), {}

        header, _ = cached_arrays("gains", self._recipe_with_model(), make)
        return PIGains.from_json(header)

    def _recipe_with_model(self) -> Any:
        return [self.recipe, self._given and fingerprint(*self._given.pack())]

    def _under_mpc(self, env: TrackingEnv, episodes: int) -> Runs:
        return training_episodes(env, self._plain_mpc(self.model, env), episodes)

    def _plain_mpc(self, model: Model, env: TrackingEnv) -> Mpc:
        return Mpc(model, env.task.watching(model.ports.outputs.names), settings=self.settings)

    def briefing(self, env: TrackingEnv) -> Briefing:
        """What a controller of ``env`` is told."""
        if self._given:
            check_rate(self._given, env.dt)
        return Briefing(task=env.task, dt=env.dt, sensors=env.sensors, knowledge=self)
