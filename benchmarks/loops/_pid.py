"""The classical baseline of the start-up: three PID loops, tuned on the engine itself with no limit on steps."""

from itertools import permutations
from typing import Any

import numpy as np
from scipy.optimize import differential_evolution

from lumen_id.control import Controller, Reward, Task
from lumen_id.control._pi._tuning import _TRAVEL, _VIOLATION
from lumen_id.engine import make_start_up_vector_env, start_up_task
from lumen_id.engine._gas_generator._signals import DT
from lumen_id.evaluation._knowledge import TRAINING_SEED

_EPISODES, _GENERATIONS = 12, 150
# For each loop: the logarithms of its three gains and its derivative's lag, its bias, and that bias's slope.
_BOUNDS = [(-2.0, 1.7), (-2.0, 2.0), (-3.0, 0.5), (-2.0, 0.0), (0.0, 1.2), (-0.1, 0.4)]
# The sign of each valve's effect (VGO, VGH, VGC) on each of p_cc, r_of and r_gg.
_SIGNS = np.array([[1, 1, 1], [1, 1, -1], [1, 1, 1]])


class Pid(Controller):
    """A loop per valve on a relative error, with a filtered derivative and conditional integration.

    Args:
        pairing: The tracked output of each valve.
        settings: A row per valve, as in `_BOUNDS`. Leading axes step many controllers at once.
    """

    def __init__(self, task: Task, pairing: tuple[int, ...], settings: np.ndarray) -> None:
        self.sensors, self.task, self.pairing = task.tracked, task, list(pairing)
        *logarithms, self.bias, self.slope = np.moveaxis(settings, -1, 0)
        self.proportional, self.integral, self.derivative, self.lag = 10.0 ** np.array(logarithms)

    def reset(self, commands: object) -> None:
        self.summed, self.smoothed = 0.0, None

    def step(self, measurements: Any, setpoint: Any, context: Any = None) -> np.ndarray:
        low, high = self.task.references.low[0], self.task.references.high[0]
        error = (1 - measurements / setpoint)[..., self.pairing] * _SIGNS[range(3), self.pairing]
        slope = 0.0 if self.smoothed is None else (error - self.smoothed) / (DT + self.lag)
        self.smoothed = error - self.lag * slope
        bias = self.bias + self.slope * ((setpoint[..., :1] - low) / (high - low) - 0.5)
        growth = self.integral * error * DT
        wanted = bias + self.proportional * error + self.derivative * slope + self.summed + growth
        commands = wanted.clip(self.task.low, self.task.high)
        self.summed = self.summed + growth * ((wanted - commands) * growth <= 0)
        return commands


def _costs(pairing: tuple[int, ...], population: np.ndarray) -> np.ndarray:
    """The cost of `tune_pi` for each column of ``population``, on the same episodes."""
    task, count = start_up_task(), population.shape[1]
    env = make_start_up_vector_env(
        count * _EPISODES, observation=[*task.tracked, *task.reference_names], reward=Reward(0, shutdown=0)
    )
    seen, info = env.reset(seed=[TRAINING_SEED + i for i in range(_EPISODES)] * count)
    pid = Pid(task, pairing, np.repeat(population.T.reshape(count, 3, -1), _EPISODES, axis=0))
    pid.reset(last := info["commands"])
    total, stopped, steps = np.zeros(len(seen)), np.zeros(len(seen), bool), round(task.duration / DT)
    for _ in range(steps):
        seen, rewards, ended, _, info = env.step(commands := pid.step(seen[:, :3], seen[:, 3:]))
        truth, stopped = np.column_stack([info["truth"][name] for name in task.tracked]), stopped | ended
        cost = np.abs(truth / seen[:, 3:] - 1) + _TRAVEL * np.abs(commands - last) / (task.high - task.low)
        total += np.where(stopped, 1.0, cost.mean(axis=1) + _VIOLATION * (rewards < 0))
        last = commands
    return total.reshape(count, -1).mean(axis=1) / steps


def tune() -> tuple[tuple[int, ...], np.ndarray]:
    """The best pairing and its settings, by differential evolution. The two best of six get the full search."""

    def search(pairing: tuple[int, ...], generations: int) -> tuple[float, tuple[int, ...], np.ndarray]:
        found = differential_evolution(
            lambda population: _costs(pairing, population),
            _BOUNDS * 3,
            maxiter=generations,
            popsize=3,
            tol=1e-3,
            recombination=0.9,
            mutation=(0.4, 0.9),
            strategy="currenttobest1bin",
            seed=0,
            polish=False,
            vectorized=True,
            updating="deferred",
        )
        print(f"PID on outputs {pairing}, {generations} generations: cost {found.fun:.5f}", flush=True)
        return found.fun, pairing, found.x.reshape(3, -1)

    trials = sorted(search(pairing, _GENERATIONS // 6) for pairing in permutations(range(3)))
    return min(search(pairing, _GENERATIONS) for _, pairing, _ in trials[:2])[1:]
