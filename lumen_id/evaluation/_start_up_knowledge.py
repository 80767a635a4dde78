"""The logs from which controllers learn the gas-generator engine's start-up."""

from typing import Any

from lumen_id import fitting
from lumen_id._workers import Workers, as_workers
from lumen_id.control import Briefing, Scenario
from lumen_id.datasets import Runs
from lumen_id.engine import make_start_up_env, simulate, start_up_scenario, start_up_task
from lumen_id.evaluation._knowledge import TRAINING_SEED, Learned, ModelOption
from lumen_id.models import Model

_START_UPS, _SERVICE_EPISODES = 120, 30
_OUTPUTS = ("p_cc", "r_of", "r_gg", "p_gg", "t_gg", "n_otp", "n_ftp")


class StartUpKnowledge(Learned):
    """From noisy start-ups of worn engines under random valve commands. Nothing else is told to the fit."""

    @property
    def recipe(self) -> Any:
        return "gas-generator"

    def _fit(self) -> Model:
        logs = simulate(
            "excitation",
            plant="gas-generator",
            runs=_START_UPS,
            seed=TRAINING_SEED,
            scatter=True,
            workers=self._workers,
        )
        return fitting.fit(
            logs, inputs=start_up_task().command_names, outputs=_OUTPUTS, workers=self._workers
        )

    def _service_logs(self) -> Runs:
        return self._under_mpc(make_start_up_env(), _SERVICE_EPISODES)

    def _tuning_scenario(self) -> Scenario:
        return start_up_scenario()


def start_up_briefing(*, model: ModelOption = None, workers: Workers | int | None = None) -> Briefing:
    """What `evaluate` tells a controller of the gas-generator engine. It is cached as `engine_briefing` is."""
    return StartUpKnowledge(model, as_workers(workers)).briefing(make_start_up_env())
