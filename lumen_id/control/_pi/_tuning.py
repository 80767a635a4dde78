"""PI gains by optimisation on simulated episodes."""

from typing import Any

import numpy as np

from lumen_id._arguments import as_seed, whole_number
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id.control._pi._pi import Loops, PIGains, Schedule, rule_of_thumb
from lumen_id.control._simulation._environment import TrackingVectorEnv
from lumen_id.control._simulation._episode import MAX_EPISODES, Scenario, check_scenario
from lumen_id.control._task._task import Reward
from lumen_id.models import Model
from lumen_id.models.internal import as_model

# What is as bad as a mean error of 100 %, per sample: a command's whole range of travel, and a broken limit.
TRAVEL, VIOLATION = 0.1, 0.05
_TRIALS = 250  # evaluations of the cost. The search is on the gains' logarithms, from the rule of thumb


def tune_pi(
    model: Model | PathLike, scenario: Scenario, *, episodes: int = 10, seed: int = 1_000_000
) -> PIGains:
    """The gains of ``PI(model, scenario.task)`` with the least mean relative error on some episodes.

    Travel and broken limits cost a little. The episodes have the seeds from ``seed`` on, so report on others.
    """
    from scipy.optimize import minimize

    model, task, seed = as_model(model), check_scenario(scenario).task, as_seed(seed)
    episodes = whole_number("episodes", episodes, 1, MAX_EPISODES)
    schedule, first = Schedule(model, task), rule_of_thumb(model, task)
    observed, rows = [*task.tracked, *task.reference_names], range(len(task.tracked))
    env = TrackingVectorEnv(scenario, episodes, observation=observed, reward=Reward(sharpness=0, shutdown=0))
    start = np.hstack(list(vars(first).values()))

    def gains_at(point: np.ndarray) -> PIGains:
        values = iter((start * np.exp(point)).tolist())
        fields: dict[str, Any] = {
            name: tuple(next(values) for _ in like) if isinstance(like, tuple) else next(values)
            for name, like in vars(first).items()
        }
        return PIGains(**fields)

    log.info(f"Tuning the PI on {episodes} episodes")
    options = {"maxfev": _TRIALS, "initial_tr_radius": 0.7, "final_tr_radius": 0.02}
    best = minimize(
        lambda point: np.log(_cost(env, Loops(schedule, gains_at(point), episodes, rows), seed)),
        np.zeros(len(start)),
        method="COBYQA",
        bounds=[(-5, 4)] * len(start),
        options=options,
    )
    return gains_at(best.x)


def _cost(env: TrackingVectorEnv, loops: Loops, seed: int) -> float:
    task, tracked = env.task, len(env.task.tracked)
    observations, info = env.reset(seed=seed)
    loops.reset(info["commands"])
    commands, setpoints, truths, penalties, stops = [], [], [], [], []
    for _ in range(round(task.duration / env.dt)):
        observations, rewards, stopped, _, info = env.step(loops.step(observations))
        commands.append(info["commands"])
        setpoints.append(observations[:, tracked:])
        truths.append([info["truth"][name] for name in task.tracked])
        penalties.append(rewards < 0)
        stops.append(stopped)
    errors = np.abs(np.swapaxes(truths, 1, 2) - setpoints) / task.error_units(np.array(setpoints))
    errors[np.cumsum(stops, axis=0) > 0] = 1.0
    travel = np.abs(np.diff(commands, axis=0)) / (task.high - task.low)
    return float(errors.mean() + TRAVEL * travel.mean() + VIOLATION * np.mean(penalties) + 1e-12)
