"""The logs from which controllers learn the built-in engine, and the MPC's settings on it."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lumen_id import estimators, fitting
from lumen_id._arguments import whole_number
from lumen_id._files import Packed
from lumen_id._workers import Workers, as_workers
from lumen_id.control import Briefing, MpcSettings, RandomReferences, Scenario, TrackingEnv
from lumen_id.datasets import Runs
from lumen_id.engine import HEALTH, case_scenario, make_env, simulate
from lumen_id.estimators import Noise
from lumen_id.evaluation._cache import cached_arrays
from lumen_id.evaluation._knowledge import TRAINING_SEED, Dithered, Learned, ModelOption, training_episodes
from lumen_id.models import Channels, Model

_SERVICE_EPISODES = 30
_QUIET = 11  # samples for which a dithered episode holds, so that a fit may start at rest
# The throttles act at once and their gains vary most, so a fast one soon outruns the model.
_RATES = {"u_tfv": 2.5, "u_tov": 2.25, "u_fcv": 0.45, "u_xcv": 0.2, "u_ocv": 0.75, "u_bpv": 0.5}


class EngineKnowledge(Learned):
    """The built-in engine's.

    The model comes from a simulator's logs: health is recorded and there is no noise. It is told the sensors'
    nominal delays and noise levels. Everything else comes from noisy episodes with DLR's scatter.
    """

    def __init__(self, envelope: str, valves: int, model: ModelOption, workers: Workers | None) -> None:
        super().__init__(model, workers)
        self._engine: dict[str, Any] = {"envelope": envelope, "valves": valves}

    @property
    def recipe(self) -> Any:
        return self._engine

    @property
    def settings(self) -> MpcSettings:
        if (valves := self._engine["valves"]) == 2:
            horizon, weight = (0.8, 0.14) if self._engine["envelope"] == "public" else (1.1, 0.3)
            return MpcSettings(
                horizon=horizon, move_weight=weight, rate=2.5, weights={"r_of": 0.4}, linearisations=2
            )
        rates = dict(list(_RATES.items())[:valves])
        return MpcSettings(horizon=1.0, move_weight=0.5, rate=rates, weights={"r_of": 0.3}, margin=0.04)

    @cached_property
    def noise(self) -> Noise:
        def make() -> Packed:
            logs = self._under_mpc(TrackingEnv(self._tuning_scenario()), _SERVICE_EPISODES // 2)
            tuned = estimators.tune_noise(self.model, logs, factors="none", workers=self._workers)
            return {}, replace(tuned, offset_decay=np.ones_like(tuned.offset_decay)).pack("")

        _, arrays = cached_arrays("noise", self._recipe_with_model(), make)
        return Noise.unpack(arrays, "")

    def _fit(self) -> Model:
        logs = partial(simulate, "health", noise=0.0, workers=self._workers, **self._engine)
        sound = partial(logs, seed=TRAINING_SEED + 1, health=())
        if self._engine["valves"] == 2:
            short = logs(runs=90, duration=30.0, seed=TRAINING_SEED) + sound(runs=24, duration=30.0)
            return self._fit_to(short, order=10, hidden=36, health=HEALTH)
        # With spare valves the MPC goes where no test sequence did, so a first model's episodes are added.
        # They have more steps than the task, since a model knows least about what follows a large one.
        usual = case_scenario(2, **self._engine).task.references
        assert isinstance(usual, RandomReferences)
        steps = replace(usual, hold=(1.5, 5.0), step_share=0.8, keep_share=0.1)
        env = make_env(2, references=steps, noise=0.0, **self._engine)
        tests, order = sound(runs=18), 7 + self._engine["valves"]
        first = self._plain_mpc(self._fit_to(tests, order=order, effort="quick"), env)
        return self._fit_to(
            tests[:6] + training_episodes(env, Dithered(first, size=0.04, quiet=_QUIET), 50), order=order
        )

    def _fit_to(self, logs: Runs, **form: Any) -> Model:
        """A model that is told the engine's delays and noise levels. ``form`` holds options of `fit`."""
        scenario = case_scenario(2, **self._engine)
        commands, sensors = scenario.ports.commands, scenario.sensors
        model = fitting.fit(
            logs,
            inputs=commands.names,
            outputs=sensors.names,
            delays={channel.name: channel.delay * scenario.ports.dt for channel in (*commands, *sensors)},
            feedback=False,
            workers=self._workers,
            **form,
        )
        pairs = zip(model.ports.outputs, sensors, strict=True)
        outputs = Channels(replace(own, noise=math.hypot(own.noise, sensor.noise)) for own, sensor in pairs)
        return model.replace(ports=replace(model.ports, outputs=outputs))

    def _service_logs(self) -> Runs:
        return self._under_mpc(make_env(3, **self._engine), _SERVICE_EPISODES)

    def _tuning_scenario(self) -> Scenario:
        return replace(case_scenario(3, **self._engine), wear=True)


def engine_briefing(
    *,
    envelope: str = "full",
    valves: int = 2,
    model: ModelOption = None,
    workers: Workers | int | None = None,
) -> Briefing:
    """What `evaluate` tells a controller of the built-in engine.

    Its model, diagnoser, gains and noise levels are fitted when first used, and kept in the user's cache
    folder, or in the one that ``LUMEN_ID_CACHE`` names. Given a ``model``, the others are fitted for it.
    """
    valves = whole_number("valves", valves, 2, 6)
    return EngineKnowledge(envelope, valves, model, as_workers(workers)).briefing(
        make_env(envelope=envelope, valves=valves)
    )
