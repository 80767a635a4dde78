"""The logs from which controllers learn the built-in engine."""

from dataclasses import replace
from typing import Any

from lumen_id._arguments import whole_number
from lumen_id._workers import Workers, as_workers
from lumen_id.control import Briefing, MpcSettings, RandomReferences, TrackingEnv
from lumen_id.datasets import Runs
from lumen_id.engine import case_scenario, make_env, simulate
from lumen_id.evaluation._knowledge import TRAINING_SEED, Learned, ModelOption, as_logged

MINUTES, _DITHERED_EPISODES = 30, 50
_DITHER, _QUIET = (
    0.04,
    11,
)  # of an opening, and the samples for which it holds so that a fit may start at rest
_VALVE_SPEED = 2.5  # per second. The oracle's Jacobians leave it out, so its plan has to keep it


class EngineKnowledge(Learned):
    """From noisy test sequences on the nominal engine, without health."""

    def __init__(self, envelope: str, valves: int, model: ModelOption, workers: Workers | None) -> None:
        super().__init__(model, workers)
        self._engine: dict[str, Any] = {"envelope": envelope, "valves": valves}
        horizon, weight = (1.0, 0.5) if valves > 2 else (0.8, 0.14) if envelope == "public" else (1.1, 0.3)
        self.oracle_settings = MpcSettings(
            horizon=horizon, move_weight=weight, rate=_VALVE_SPEED, weights={"r_of": 0.4}, linearisations=2
        )

    @property
    def recipe(self) -> Any:
        return self._engine

    def make_env(self) -> TrackingEnv:
        return make_env(3, **self._engine)

    def open_loop_logs(self) -> Runs:
        options = {"seed": TRAINING_SEED, "duration": 60.0, "workers": self._workers}
        return as_logged(simulate("excitation", runs=MINUTES, **options, **self._engine))  # type: ignore[arg-type]

    def logs(self) -> Runs:
        """With spare valves, episodes are added. They have many steps, since a model knows least about those."""
        if self._engine["valves"] <= 4:
            return self.open_loop_logs()
        usual = case_scenario(2, **self._engine).task.references
        assert isinstance(usual, RandomReferences)
        env = make_env(
            2, references=replace(usual, hold=(1.5, 5.0), step_share=0.8, keep_share=0.1), **self._engine
        )
        return self._with_dithered(self.open_loop_logs(), env, _DITHERED_EPISODES, size=_DITHER, quiet=_QUIET)


def engine_briefing(
    *,
    envelope: str = "full",
    valves: int = 2,
    model: ModelOption = None,
    workers: Workers | int | None = None,
) -> Briefing:
    """What `evaluate` tells a controller of the built-in engine.

    Its parts are made when first used, and kept in the user's cache folder, or in the one that
    ``LUMEN_ID_CACHE`` names. Given a ``model``, the others are made for it.
    """
    valves = whole_number("valves", valves, 2, 6)
    return EngineKnowledge(envelope, valves, model, as_workers(workers)).briefing(
        make_env(envelope=envelope, valves=valves)
    )
