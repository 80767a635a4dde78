"""Turn the episodes of any Gymnasium environment into runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.control._environment import TrackingEnv
from lumen_id.control._episode import MAX_STEPS
from lumen_id.datasets import Runs, make_run


class Recorder(gymnasium.Wrapper):
    """Logs every episode that passes through it. A row holds an observation and the action that answered it.

    Actions are commands, observations are sensors (or set points, if named ``*_ref``), and the reward and
    the numbers in ``info`` are truth. Text in ``info`` becomes labels.

    Args:
        dt: Seconds per step. The default is the environment's ``dt``.
        observations, actions: A name for each entry. The defaults are a dictionary's keys, or else
            ``y_0, y_1, ...`` and ``u_0, u_1, ...``.
        units: By channel name.

    A `TrackingEnv` keeps its own log, in the plant's units, and needs none of these.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        dt: float | None = None,
        observations: Sequence[str] | None = None,
        actions: Sequence[str] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise LumenError("The recorder takes a single Gymnasium environment, not a vector of them.")
        super().__init__(env)
        self._dt = dt or getattr(env.unwrapped, "dt", 0.0)
        if not self._dt > 0:
            raise LumenError("The environment does not state its sample time. Pass dt, in seconds.")
        self._own = env.unwrapped if isinstance(env.unwrapped, TrackingEnv) else None
        self._observations, self._actions, self._units = observations, actions, units
        self._finished: list[xr.Dataset] = []
        self._rows: list[dict[str, Any]] = []
        self._roles: dict[str, str] = {}

    @property
    def runs(self) -> Runs:
        """The episodes so far, the present one included."""
        return Runs([*self._finished, *self._present()])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._finished += self._present()
        self._rows = []
        observation, info = self.env.reset(seed=seed, options=options)
        self._add(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        commands = {} if self._own else _named(action, "u", self._actions)
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._roles |= dict.fromkeys(commands, "command")
        self._rows[-1] |= commands
        self._add(observation, {"reward": reward, **info})
        self._rows[-1] |= commands
        return observation, reward, terminated, truncated, info

    def _add(self, observation: Any, info: Mapping[str, Any]) -> None:
        row = {} if self._own else _named(observation, "y", self._observations)
        self._roles |= {name: "reference" if name.endswith("_ref") else "sensor" for name in row}
        for name, value in () if self._own else _entries(info, ""):
            seen = name == "time" or self._roles.get(name) in ("sensor", "reference", "command")
            key = f"{name}_info" if seen or name in (self._actions or ()) else name
            row[key], self._roles[key] = value, "label" if isinstance(value, str) else "truth"
        self._rows.append(row)

    def _present(self) -> list[xr.Dataset]:
        name = f"episode_{len(self._finished):04d}"
        if len(self._rows) < 2:
            return []
        if self._own:
            return [self._own.to_run(name)]
        channels = {
            key: [row.get(key, "" if self._roles[key] == "label" else np.nan) for row in self._rows]
            for key in dict.fromkeys(key for row in self._rows for key in row)
        }
        time = self._dt * np.arange(len(self._rows))
        return [make_run(time, channels, name=name, units=self._units, roles=self._roles)]


def _entries(value: Any, name: str) -> Iterator[tuple[str, float | str]]:
    """Each number or text in a nest of dictionaries, tuples and arrays, with its path as its name."""
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries(part, f"{name}_{key}" if name else str(key))
    elif isinstance(value, str):
        yield name, value
    elif (array := np.asarray(value, None if not isinstance(value, list) else object)).size:
        for i, entry in enumerate(array.ravel().tolist()):
            if isinstance(entry, int | float):
                yield f"{name}_{i}" if array.ndim else name, float(entry)


def _named(value: Any, prefix: str, names: Sequence[str] | None) -> dict[str, float | str]:
    entries = dict(_entries(value, "" if isinstance(value, Mapping) else prefix))
    if names is not None and len(set(names)) != len(entries):
        what = "action" if prefix == "u" else "observation"
        raise LumenError(f"The {what} has {len(entries)} entries. Give that many different names for it.")
    named = entries if names is None else dict(zip(names, entries.values(), strict=True))
    return {"time_observed" if name == "time" else name: entry for name, entry in named.items()}


def record(
    env: gymnasium.Env,
    policy: Callable[[Any], Any] | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    steps: int = MAX_STEPS,
    dt: float | None = None,
    observations: Sequence[str] | None = None,
    actions: Sequence[str] | None = None,
    units: Mapping[str, str] | None = None,
) -> Runs:
    """Run ``policy(observation)``, or random actions, for episodes of seeds ``seed, seed + 1, ...``.

    An episode is cut after ``steps``. The other options are those of `Recorder`.
    """
    recorder = Recorder(env, dt=dt, observations=observations, actions=actions, units=units)
    for episode in range(seed, seed + episodes):
        observation, _ = recorder.reset(seed=episode)
        env.action_space.seed(episode)
        for _ in range(steps):
            action = env.action_space.sample() if policy is None else policy(observation)
            observation, _, terminated, truncated, _ = recorder.step(action)
            if terminated or truncated:
                break
    return recorder.runs
