"""What controllers learn of an FMU."""

import hashlib
from dataclasses import replace
from functools import cached_property
from typing import Any

from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Runs
from lumen_id.evaluation._knowledge import TRAINING_SEED, Learned, ModelOption
from lumen_id.fmi.internal import FmuEnv, Recipe, campaign_runs

_EXCITATION = 12_000  # samples
_FEWEST_RUNS, _RUNS_PER_FACTOR, _MOST_RUNS = 4, 6, 300


class FmuKnowledge(Learned):
    """From the recipe's campaign without its faults."""

    def __init__(self, plant: Recipe, model: ModelOption, workers: Workers) -> None:
        super().__init__(model, workers)
        self._plant = replace(plant, faults=(), ageing=())

    @cached_property
    def recipe(self) -> Any:
        return [hashlib.sha256(self._plant.fmu.content).hexdigest(), repr(self._plant)]

    def make_env(self) -> FmuEnv:
        return FmuEnv(self._plant)

    def open_loop_logs(self) -> Runs:
        plant, fewest = self._plant, max(_FEWEST_RUNS, _RUNS_PER_FACTOR * len(self._plant.health))
        count = min(max(_EXCITATION // len(plant.time), fewest), _MOST_RUNS)
        return Runs(campaign_runs(plant, None, count, TRAINING_SEED, as_workers(self._workers), []))
