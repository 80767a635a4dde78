"""The logs from which controllers learn the gas-generator engine's start-up."""

from typing import Any

from lumen_id._workers import Workers, as_workers
from lumen_id.control import Briefing, MpcSettings, TrackingEnv
from lumen_id.datasets import Runs
from lumen_id.engine import GasGeneratorEngine, make_start_up_env, simulate
from lumen_id.evaluation._knowledge import TRAINING_SEED, Learned, ModelOption, as_logged

OPEN_LOOP, CLOSED_LOOP = 80, 80  # start-ups
_DITHER = 0.06  # of an opening


class StartUpKnowledge(Learned):
    """From noisy start-ups of worn engines."""

    def __init__(self, model: ModelOption, workers: Workers | None) -> None:
        super().__init__(model, workers)
        self.oracle_settings = MpcSettings(
            move_weight=1.0, rate=GasGeneratorEngine().parameters["valve_speed"]
        )

    @property
    def recipe(self) -> Any:
        return "gas-generator"

    def make_env(self) -> TrackingEnv:
        return make_start_up_env()

    def open_loop_logs(self) -> Runs:
        options: dict[str, Any] = {"plant": "gas-generator", "scatter": True, "workers": self._workers}
        return as_logged(simulate("excitation", runs=OPEN_LOOP, seed=TRAINING_SEED, **options))

    def logs(self) -> Runs:
        return self._with_dithered(self.open_loop_logs(), self.make_env(), CLOSED_LOOP, size=_DITHER, quiet=1)


def start_up_briefing(*, model: ModelOption = None, workers: Workers | int | None = None) -> Briefing:
    """What `evaluate` tells a controller of the gas-generator engine. It is cached as `engine_briefing` is."""
    return StartUpKnowledge(model, as_workers(workers)).briefing(make_start_up_env())
