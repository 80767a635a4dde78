"""What controllers learn from a plant's logs: a model, a diagnoser and PI gains, each fitted once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lumen_id._files import PathLike, load_arrays, save_arrays
from lumen_id._workers import Workers
from lumen_id.control import (
    Briefing,
    Mpc,
    MpcSettings,
    PIGains,
    Scenario,
    Task,
    TrackingEnv,
    run_episode,
    tune_pi,
)
from lumen_id.control._loop import check_rate
from lumen_id.datasets import Runs
from lumen_id.evaluation._cache import cached, fingerprint
from lumen_id.models import Channels, Model, load_model

if TYPE_CHECKING:
    from lumen_id.diagnosis import Diagnoser

ModelOption: TypeAlias = Model | PathLike | None

# Whatever is learned comes from seeds at and above this one, and whatever is reported from those below.
TRAINING_SEED = 2**40
_SERVICE_EPISODES = 30


def watchable(task: Task, model: Model) -> Task:
    """The task without what ``model`` does not predict. An evaluation still scores every limit."""
    known = model.ports.outputs.names
    limits = tuple(limit for limit in task.limits if limit.name in known)
    return replace(task, limits=limits, minimise=task.minimise if task.minimise in known else None)


class Learned(ABC):
    """The `Knowledge` of one plant. Controllers see it, so it holds the plant's name and never the plant."""

    def __init__(self, model: ModelOption, workers: Workers | None) -> None:
        self._given = model if model is None or isinstance(model, Model) else load_model(model)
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

    @cached_property
    def model(self) -> Model:
        return self._given or cached("model", self.recipe, self._fit, Model.save, load_model)

    @cached_property
    def diagnoser(self) -> "Diagnoser":
        from lumen_id.diagnosis import Diagnoser, fit_diagnoser, load_diagnoser

        def make() -> Diagnoser:
            return fit_diagnoser(self._service_logs(), model=self.model, workers=self._workers)

        return cached("diagnoser", self._recipe_with_model(), make, Diagnoser.save, load_diagnoser)

    @cached_property
    def gains(self) -> PIGains:
        def make() -> PIGains:
            return tune_pi(self.model, self._tuning_scenario(), seed=TRAINING_SEED)

        return cached("gains", self._recipe_with_model(), make, _save_gains, _load_gains)

    def _recipe_with_model(self) -> Any:
        return [self.recipe, self._given and fingerprint(*self._given.pack())]

    def _under_mpc(self, model: Model, env: TrackingEnv, episodes: int) -> Runs:
        controller = Mpc(model, watchable(env.task, model), settings=self.settings)
        return Runs(run_episode(env, controller, seed=TRAINING_SEED + number) for number in range(episodes))

    def briefing(self, env: TrackingEnv) -> Briefing:
        """What a controller of ``env`` is told."""
        if self._given:
            check_rate(self._given, env.dt)
        return Briefing(task=env.task, dt=env.dt, sensors=env.sensors, knowledge=self)


class EngineKnowledge(Learned):
    """The built-in engine's.

    The model comes from a simulator's logs: health is recorded and there is no noise. It is told the sensors'
    nominal delays and noise levels. The diagnoser and the gains come from noisy episodes with DLR's scatter.
    """

    def __init__(self, envelope: str, valves: int, model: ModelOption, workers: Workers | None) -> None:
        super().__init__(model, workers)
        self._engine: dict[str, Any] = {"envelope": envelope, "valves": valves}

    @property
    def recipe(self) -> Any:
        return self._engine

    @property
    def settings(self) -> MpcSettings:
        if self._engine["valves"] == 2:
            return MpcSettings(horizon=1.0, move_weight=0.22, rate=2.5, linearisations=2)
        # The throttles act at once and their gains vary most, so a fast one soon outruns the model.
        rates = {"u_tfv": 2.5, "u_tov": 1.5, "u_fcv": 0.3, "u_xcv": 0.2, "u_ocv": 0.5}
        return MpcSettings(horizon=1.0, move_weight=0.5, rate=rates, weights={"r_of": 0.3}, margin=0.02)

    def _fit(self) -> Model:
        from lumen_id.engine import HEALTH, make_env, simulate

        logs = partial(simulate, "health", noise=0.0, workers=self._workers, **self._engine)
        sound = partial(logs, seed=TRAINING_SEED + 1, health=())
        # The order is fixed, since on noise-free logs the search starts too high and trains poorly.
        if self._engine["valves"] == 2:
            return self._fit_to(logs(runs=30, seed=TRAINING_SEED) + sound(runs=10), order=7, health=HEALTH)
        # With spare valves the MPC goes where no test sequence did, so a first model's episodes are added.
        tests, order = sound(runs=18), 7 + self._engine["valves"]
        first = self._fit_to(tests, order=order, effort="quick")
        episodes = self._under_mpc(first, make_env(2, noise=0.0, **self._engine), 30)
        return self._fit_to(tests + episodes, order=order)

    def _fit_to(self, logs: Runs, *, order: int, health: Sequence[str] = (), effort: str = "normal") -> Model:
        from lumen_id.engine import case_scenario
        from lumen_id.fitting import fit

        scenario = case_scenario(2, **self._engine)
        commands, sensors = scenario.ports.commands, scenario.sensors
        model = fit(
            logs,
            inputs=commands.names,
            outputs=sensors.names,
            health=health,
            order=order,
            effort=effort,
            delays={channel.name: channel.delay * scenario.ports.dt for channel in (*commands, *sensors)},
            feedback=False,
            workers=self._workers,
        )
        pairs = zip(model.ports.outputs, sensors, strict=True)
        outputs = Channels(replace(own, noise=math.hypot(own.noise, sensor.noise)) for own, sensor in pairs)
        model.ports = replace(model.ports, outputs=outputs)
        return model

    def _service_logs(self) -> Runs:
        from lumen_id.engine import make_env

        return self._under_mpc(self.model, make_env(3, **self._engine), _SERVICE_EPISODES)

    def _tuning_scenario(self) -> Scenario:
        from lumen_id.engine import case_scenario

        return replace(case_scenario(3, **self._engine), wear=True)


def engine_briefing(
    *, envelope: str = "full", valves: int = 2, model: ModelOption = None, workers: Workers | None = None
) -> Briefing:
    """What `evaluate` tells a controller of the built-in engine.

    Its model, diagnoser and gains are fitted when first used, and kept in the user's cache folder, or in the
    one that ``LUMEN_ID_CACHE`` names. Given a ``model``, the other two are fitted for it.
    """
    from lumen_id.engine import make_env

    return EngineKnowledge(envelope, valves, model, workers).briefing(
        make_env(envelope=envelope, valves=valves)
    )


def _save_gains(gains: PIGains, path: Path) -> None:
    save_arrays(path, "gains", 1, vars(gains), {})


def _load_gains(path: Path) -> PIGains:
    stored: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in load_arrays(path, "gains", 1)[0].items()
    }
    return PIGains(**stored)
