"""What controllers learn of an FMU."""

import hashlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lumen_id import fitting
from lumen_id._workers import Workers, as_workers
from lumen_id.control import ModelScenario, Scenario
from lumen_id.datasets import Runs
from lumen_id.evaluation._knowledge import TRAINING_SEED, Learned, ModelOption
from lumen_id.fmi.internal import FmuEnv, Recipe, campaign_runs
from lumen_id.models import Model

_EXCITATION, _SERVICE = 12_000, 9_000  # samples, for the model and for the diagnoser
_FEWEST_RUNS, _RUNS_PER_FACTOR, _MOST_RUNS = 4, 6, 300


class FmuKnowledge(Learned):
    """From the recipe's campaign without its faults. The PI is tuned on the model."""

    def __init__(self, plant: Recipe, model: ModelOption, workers: Workers) -> None:
        super().__init__(model, workers)
        self._plant = replace(plant, faults=(), ageing=())

    @cached_property
    def recipe(self) -> Any:
        return [hashlib.sha256(self._plant.fmu.content).hexdigest(), repr(self._plant)]

    def _runs_for(self, samples: int) -> int:
        fewest = max(_FEWEST_RUNS, _RUNS_PER_FACTOR * len(self._plant.health))
        return min(max(samples // len(self._plant.time), fewest), _MOST_RUNS)

    def _fit(self) -> Model:
        plant, workers = self._plant, as_workers(self._workers)
        logs = Runs(campaign_runs(plant, None, self._runs_for(_EXCITATION), TRAINING_SEED, workers, []))
        inputs, health = ([variable.name for variable in group] for group in (plant.inputs, plant.health))
        moving = [v.name for v in plant.outputs if any(np.ptp(run[v.name].values) for run in logs)]
        return fitting.fit(
            logs, inputs=inputs, outputs=moving, health=health, feedback=False, workers=workers
        )

    def _service_logs(self) -> Runs:
        env: Any = FmuEnv(self._plant)
        return self._under_mpc(env, self._runs_for(_SERVICE))

    def _tuning_scenario(self) -> Scenario:
        return ModelScenario(self.model, FmuEnv(self._plant).task.watching(self.model.ports.outputs.names))
