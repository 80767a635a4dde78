"""Identify and control target-gym's pH plant. It runs in that package's environment, and prints JSON."""

import json
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import gymnasium
import jax
import numpy as np
from scipy.optimize import minimize
from target_gym import PHNeutralization

from lumen_id._workers import Workers
from lumen_id.control import Command, Mpc, MpcSettings, RandomReferences, Task, record
from lumen_id.estimators import default_noise
from lumen_id.fitting import fit
from lumen_id.models import Model

REPORTED, TUNING, IDENTIFICATION = range(50), range(1000, 1012), range(2000, 2020)
STEPS, DT = 300, 5.0
TASK = Task(commands=(Command("base", -1, 1),), tracked=("ph",), references=RandomReferences([6.5], [8.0]))
Agent = Callable[[np.ndarray], Any]


class Plant(gymnasium.Env):
    """The package's plant, compiled, with nothing but its observation and reward showing."""

    action_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    source = PHNeutralization()
    _reset, _step = staticmethod(jax.jit(source.reset_env)), staticmethod(jax.jit(source.step_env))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self._key, self._steps = jax.random.PRNGKey(seed), 0
        observation, self._state = self._reset(self._key)
        return np.asarray(observation), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        result = self._step(self._key, self._state, np.asarray(action, np.float32).reshape(1))
        self._state, self._steps = result[1], self._steps + 1
        return np.asarray(result[0]), float(result[2]), bool(result[3]), self._steps == STEPS, {}


def command_of(observation: np.ndarray) -> float:
    """The valve is observed in percent, and commanded from -1 to 1."""
    return observation[1] / 50 - 1


def identify() -> list[Model]:
    """From random steps about the valve's first position: of the order that `fit` finds, and of order 1."""
    rng, runs = np.random.default_rng(0), []
    for seed in IDENTIFICATION:
        holds = np.r_[3, rng.integers(1, 15, STEPS)]
        moves = iter(np.repeat(np.r_[0, rng.uniform(-0.45, 0.45, STEPS)], holds))
        first = command_of(Plant().reset(seed=seed)[0])
        names = {"observations": ["ph", "valve", "ph_ref"], "actions": ["base"]}
        run = record(
            Plant(), lambda _, first=first, moves=moves: [first + next(moves)], seed=seed, dt=DT, **names
        )
        runs.append(run[0].assign_attrs(name=f"steps_{seed}"))
    return [
        fit(runs, inputs=["base"], outputs=["ph"], family="wiener", order=order, workers=Workers(1))
        for order in (None, 1)
    ]


def with_mpc(model: Model, settings: MpcSettings, quick: bool = False) -> Callable[[np.ndarray], Agent]:
    """The MPC's own filter is slow on purpose. A probe without noise allows the ``quick`` one."""
    noise = default_noise(model, offset_drift=0.01) if quick else None
    controller = Mpc(model, TASK, settings=settings, noise=noise)

    def start(first: np.ndarray) -> Agent:
        controller.reset([command_of(first)])
        return lambda observation: controller.step(observation[:1], observation[2:])

    return start


def with_pid(gains: Sequence[float] | None = None) -> Callable[[np.ndarray], Agent]:
    def start(first: np.ndarray) -> Agent:
        pid = Plant.source.make_pid()
        if gains is not None:
            pid.Kp, pid.Ki, pid.Kd = gains
            pid.integral = command_of(first) / pid.Ki
        return pid

    return start


def play(start: Callable[[np.ndarray], Agent], seeds: Sequence[int]) -> np.ndarray:
    """Each episode's return, mean absolute error and valve travel."""
    plant, results = Plant(), []
    for seed in seeds:
        observation, _ = plant.reset(seed=seed)
        agent, total, seen, ended = start(observation), 0.0, [observation], False
        while not ended:
            observation, reward, terminated, truncated, _ = plant.step(agent(observation))
            total, ended = total + reward, terminated or truncated
            seen.append(observation)
        ph, valve, target = np.transpose(seen)
        results.append((total, np.abs(ph - target)[1:].mean(), np.abs(np.diff(valve)).sum() / 100))
    return np.array(results, np.float64)


def main() -> None:
    models, shipped = identify(), Plant.source.make_pid()
    grid = [MpcSettings(horizon=15.0, move_weight=weight) for weight in (0.01, 0.03, 0.1)]
    choices = product(models, grid, (False, True))
    model, settings, quick = max(choices, key=lambda choice: play(with_mpc(*choice), TUNING)[:, 0].mean())

    def gains_at(point: np.ndarray) -> list[float]:
        return [shipped.Kp * np.exp(point[0]), shipped.Ki * np.exp(point[1]), point[2]]

    best = minimize(
        lambda point: -play(with_pid(gains_at(point)), TUNING)[:, 0].mean(),
        np.zeros(3),
        method="COBYQA",
        options={"maxfev": 40},
    )
    controllers = {
        "shipped": with_pid(),
        "retuned": with_pid(gains_at(best.x)),
        "default": with_mpc(models[0], MpcSettings()),
        "tuned": with_mpc(model, settings, quick),
    }
    results = {name: play(start, REPORTED).tolist() for name, start in controllers.items()}
    chosen = {"horizon": settings.horizon, "move_weight": settings.move_weight, "gains": gains_at(best.x)}
    print(
        json.dumps({"results": results, "quick": quick, "orders": [models[0].order, model.order], **chosen})
    )


if __name__ == "__main__":
    main()
