"""The logs from which controllers learn the gas-generator engine's start-up."""

from typing import Any

from lumen_id import fitting
from lumen_id._workers import Workers, as_workers
from lumen_id.control import Briefing, MpcSettings, Scenario
from lumen_id.datasets import Runs
from lumen_id.engine import GasGeneratorEngine, make_start_up_env, simulate, start_up_scenario
from lumen_id.evaluation._knowledge import TRAINING_SEED, Dithered, Learned, ModelOption, training_episodes
from lumen_id.models import Model

OPEN_LOOP, CLOSED_LOOP, _SERVICE_EPISODES = 80, 80, 30  # start-ups
_OUTPUTS = ("p_cc", "r_of", "r_gg", "p_gg", "t_gg", "n_otp", "n_ftp")
_DITHER = 0.06  # of an opening


class StartUpKnowledge(Learned):
    """From noisy start-ups of worn engines. The fit is told the delays, and the MPC the valves' speed."""

    @property
    def recipe(self) -> Any:
        return "gas-generator"

    @property
    def settings(self) -> MpcSettings:
        """Moves are calmer than by default, since a model knows least about the first second."""
        return MpcSettings(move_weight=1.0, rate=GasGeneratorEngine().parameters["valve_speed"])

    def open_loop_logs(self) -> Runs:
        options: dict[str, Any] = {"plant": "gas-generator", "scatter": True, "workers": self._workers}
        return simulate("excitation", runs=OPEN_LOOP, seed=TRAINING_SEED, **options)

    def _fit(self) -> Model:
        """A quick start goes where random commands seldom do, so a first model's episodes are added."""
        env, tests = make_start_up_env(), self.open_loop_logs()
        first = self._plain_mpc(self._fit_to(tests, "quick"), env)
        dithered = Dithered(first, size=_DITHER, quiet=1)
        return self._fit_to(tests + training_episodes(env, dithered, CLOSED_LOOP), "normal")

    def _fit_to(self, logs: Runs, effort: str) -> Model:
        ports = start_up_scenario().ports
        channels = [*ports.commands, *(sensor for sensor in ports.outputs if sensor.name in _OUTPUTS)]
        return fitting.fit(
            logs,
            inputs=ports.commands.names,
            outputs=_OUTPUTS,
            delays={channel.name: channel.delay * ports.dt for channel in channels},
            feedback=False,
            effort=effort,
            workers=self._workers,
        )

    def _service_logs(self) -> Runs:
        return self._under_mpc(make_start_up_env(), _SERVICE_EPISODES)

    def _tuning_scenario(self) -> Scenario:
        return start_up_scenario()


def start_up_briefing(*, model: ModelOption = None, workers: Workers | int | None = None) -> Briefing:
    """What `evaluate` tells a controller of the gas-generator engine. It is cached as `engine_briefing` is."""
    return StartUpKnowledge(model, as_workers(workers)).briefing(make_start_up_env())
