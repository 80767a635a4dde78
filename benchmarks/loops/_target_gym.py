"""`design` on four plants of target-gym, beside its PIDs. It runs in that package's environment, and prints JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from scipy.optimize import differential_evolution
from target_gym.registry import REGISTRY

from benchmarks.loops._designing import designed
from benchmarks.loops.outside_plants import KINDS, RECORDED, REPORTED, SAMPLES, TUNING
from lumen_id.control import DesignedController
from lumen_id.datasets import Runs, make_run

_FIRST_LOGGED = 2000
_SHORTEST_HOLD, _LONGEST_HOLD = 2, 0.2  # of a step in the logs: in samples, and as a share of an episode
_RATE = 0.25  # the most that a command moves in one sample of the logs, since actuators have a speed limit
_RETUNING, _GENERATIONS = 100.0, 15  # the factor by which a gain may differ from the shipped one
Agent = Callable[[np.ndarray], np.ndarray]  # from a row of observations per episode to a row of actions


@dataclass(frozen=True, eq=False)
class Plant:
    """One of the package's plants, with nothing but its observation and reward showing.

    Attributes:
        observations: The first is tracked, and the last is its set point.
        tables: Of its task file, but for the commands. The limits are those at which the package ends an episode.
        applied: The commands that act at first, from the first observations.
        reach: Of the steps in its logs, for commands that run from -1 to 1.
        guided: Whether those are added to the shipped PID's actions, and not to the first commands.
    """

    name: str
    commands: Sequence[str]
    observations: Sequence[str]
    tables: Mapping[str, Any]
    applied: Callable[[np.ndarray], np.ndarray]
    reach: float
    guided: bool = False

    @cached_property
    def _compiled(self) -> tuple[Callable, Callable, int, float]:
        spec = REGISTRY[self.name]
        env, settings = spec.make_env(), spec.make_test_params()
        period = getattr(env, "control_period", 1)
        reset = jax.jit(jax.vmap(lambda key: env.reset_env(key, settings)))
        step = jax.jit(jax.vmap(lambda *arguments: env.step_env(*arguments, settings)[:4]))
        return reset, step, settings.max_steps_in_episode // period, settings.delta_t * period

    @cache  # noqa: B019  (the kiln takes long to find its rest)
    def _start(self, seeds: tuple[int, ...]) -> tuple[Any, Any]:
        keys = jax.vmap(jax.random.PRNGKey)(np.array(seeds))
        return keys, self._compiled[0](keys)

    def play(
        self, start: Callable[[np.ndarray], Agent], seeds: Sequence[int], copies: int = 1
    ) -> list[np.ndarray]:
        """The observations, actions, rewards and whether it still runs: each by sample and episode."""
        _, step, steps, _ = self._compiled
        keys, (seen, state) = jax.tree.map(lambda x: np.concatenate([x] * copies), self._start(tuple(seeds)))
        agent, rows, running = start(seen := np.asarray(seen, float)), [], np.ones(len(keys), bool)
        for _ in range(steps):
            actions = np.reshape(agent(seen), (len(keys), -1)).astype(np.float32)
            following, state, rewards, ended = step(keys, state, actions)
            rows.append((seen, actions, np.where(running, rewards, 0.0), running))
            seen, running = np.asarray(following, float), running & ~np.asarray(ended)
        return list(map(np.array, zip(*rows, strict=True)))

    def shipped(self, _: np.ndarray) -> Any:
        return REGISTRY[self.name].make_pid()

    def logs(self) -> Runs:
        """Of random steps."""
        _, _, steps, dt = self._compiled
        count, random = -(-SAMPLES // steps), np.random.default_rng(0)
        ends = np.log([_SHORTEST_HOLD, _LONGEST_HOLD * steps])
        holds = np.exp(random.uniform(*ends, (count * len(self.commands), steps))).astype(int)
        dither = [np.repeat(self.reach * random.uniform(-1, 1, steps), own)[:steps] for own in holds]
        levels = np.transpose(dither).reshape(steps, count, -1)
        moves = accumulate(
            levels, lambda last, level: level.clip(last - _RATE, last + _RATE), initial=0 * levels[0]
        )

        def start(first: np.ndarray) -> Agent:
            base = self.shipped(first) if self.guided else lambda _: self.applied(first)
            return lambda seen: (np.reshape(base(seen), (count, -1)) + next(moves)).clip(-1, 1)

        seen, actions, _, running = self.play(start, range(_FIRST_LOGGED, _FIRST_LOGGED + count))
        tables = [np.c_[actions[own, k], seen[own, k]] for k, own in enumerate(running.T)]
        names = [*self.commands, *self.observations]
        return Runs(
            make_run(dt * np.arange(len(table)), dict(zip(names, table.T, strict=True)), name=f"run_{k}")
            for k, table in enumerate(tables)
        )

    @property
    def task(self) -> dict[str, Any]:
        return {"commands": {name: [-1, 1] for name in self.commands}, **self.tables}

    def under(self, controller: DesignedController) -> Callable[[np.ndarray], Agent]:
        places = [self.observations.index(name) for name in controller.sensors]

        def start(first: np.ndarray) -> Agent:
            copies = [copy(controller) for _ in first]
            for own, commands in zip(copies, self.applied(first), strict=True):
                own.reset(commands)
            return lambda seen: np.array(
                [own.step(row[places], row[-1:]) for own, row in zip(copies, seen, strict=True)]
            )

        return start

    def retuned(self) -> Callable[[np.ndarray], Agent]:
        """The shipped PID, started without a bump, with the gains of the best return by differential evolution."""
        shipped = self.shipped(np.empty(0))
        names = [name for name in vars(shipped) if name[:2] in ("Kp", "Ki", "Kd")]

        def with_gains(points: np.ndarray) -> Callable[[np.ndarray], Agent]:
            def start(first: np.ndarray) -> Agent:
                pid = copy(shipped)
                for name, share in zip(
                    names, np.repeat(points, len(first) // points.shape[1], 1), strict=True
                ):
                    # The last of a plain PID's is a derivative time, in samples.
                    gain = pid.Kp * pid.dt * share * abs(share) * 10 if name == "Kd" else None
                    setattr(pid, name, getattr(shipped, name) * _RETUNING**share if gain is None else gain)
                if hasattr(pid, "integral"):  # the kiln's cascade starts from the right commands anyway
                    pid.integral = self.applied(first)[:, 0] / pid.Ki
                return pid

            return start

        def costs(points: np.ndarray) -> np.ndarray:
            rewards = self.play(with_gains(points), TUNING, points.shape[1])[2]
            return -rewards.sum(axis=0).reshape(points.shape[1], -1).mean(axis=1)

        options = {"maxiter": _GENERATIONS, "popsize": 8, "tol": 1e-4, "x0": np.zeros(len(names)), "seed": 0}
        best = differential_evolution(
            costs, [(-1, 1)] * len(names), polish=False, vectorized=True, updating="deferred", **options
        )
        return with_gains(best.x[:, None])

    def scores(
        self, start: Callable[[np.ndarray], Agent], seeds: Sequence[int] = REPORTED
    ) -> list[list[float]]:
        """Each episode's return, mean absolute error, and travel in strokes."""
        seen, actions, rewards, running = self.play(start, seeds)
        errors = np.mean(np.abs(seen[..., 0] - seen[..., -1]), axis=0, where=running)
        return np.c_[
            rewards.sum(axis=0), errors, np.abs(np.diff(actions, axis=0)).sum(axis=(0, 2)) / 2
        ].tolist()


PLANTS = (
    Plant(
        "ph_neutralization",
        ["base"],
        ["ph", "valve", "ph_ref"],
        {"track": {"ph": [6.5, 8.0]}, "limits": {"ph": [2, 12]}},
        lambda first: first[:, 1:2] / 50 - 1,
        0.3,
    ),
    Plant(
        "cement_kiln",
        ["fuel", "speed"],
        ["lime", "burning_zone", "exhaust", "back_end", "feed", "fuel_read", "speed_read", "lime_ref"],
        {
            "track": {"lime": [0.8, 1.8]},
            "limits": {"burning_zone": [1620, 1900]},
            "signals": {"disturbances": ["feed"]},
        },
        lambda first: first[:, 5:7] / 50 - 1,
        0.25,
        guided=True,
    ),
    Plant(
        "glass_furnace",
        ["fuel"],
        ["crown", "preheat", "fuel_read", "reversal", "crown_ref"],
        {
            "track": {"crown": [1565, 1610]},
            "limits": {"crown": [1427, 1677]},
        },
        lambda first: np.zeros((len(first), 1)),
        1.0,
    ),
    Plant(
        "reactor",
        ["rods"],
        ["power", "coolant", "rods_read", "power_ref"],
        {"track": {"power": [0.3, 1.0]}, "limits": {"power": [0.01, 1.5], "coolant": [500, 620]}},
        lambda first: first[:, 2:3],
        1.0,
    ),
)


def study(plant: Plant) -> dict[str, Any]:
    logs, starts, model = plant.logs(), {"shipped": plant.shipped, "retuned": plant.retuned()}, None
    for kind in KINDS:
        try:
            controller = designed(logs, plant.task, kind, model)
        except RuntimeError as error:
            if "too poor to control with" not in str(error):
                raise
            break
        starts[kind], model = plant.under(controller), controller.model
    results = {name: plant.scores(start) for name, start in starts.items()}
    recorded = json.loads((files("target_gym") / "data/baseline_returns.json").read_text())[plant.name]
    # Its own records serve only if they are of the same episodes, which the PID's returns show.
    if np.allclose(np.array(results["shipped"])[RECORDED, 0], recorded["pid_returns"], rtol=1e-3):
        results["oracle"] = [[value] for value in recorded["mpc_returns"]]
    return results


if __name__ == "__main__":
    print(json.dumps({plant.name: study(plant) for plant in PLANTS}))
