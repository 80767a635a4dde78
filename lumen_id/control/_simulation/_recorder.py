"""Turn the episodes of any Gymnasium environment into runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, number, whole_number
from lumen_id._errors import LumenError
from lumen_id.control._simulation._entries import Entries, Names, Naming, entries, unused
from lumen_id.control._simulation._environment import TrackingEnv
from lumen_id.control._simulation._episode import MAX_EPISODES, stream
from lumen_id.control._task._task import MAX_STEPS
from lumen_id.datasets import Runs, make_run

# The parts of a row. Where names clash, the earlier part keeps its own, and the later gets its suffix.
_SUFFIXES = {"action": "_command", "observation": "_observed", "reward": "_received", "info": "_info"}
_FINAL = ("final_obs", "final_observation")  # where a wrapper that resets at once puts the last observation


@dataclass
class _Calls:
    """What one step of the wrappers did to the environment inside them."""

    steps: int = 0  # before any reset
    reset: bool = False


class Recorder(gymnasium.Wrapper):
    """Logs every episode that passes through it. A row holds an observation and the action that answered it.

    Actions are commands, observations are sensors (or set points, if named ``*_ref``), and the reward and
    the numbers in ``info`` are truth. Text in ``info`` becomes labels. An observation that has the name of
    an action gets the suffix ``_observed``, and an entry of ``info`` whose name is taken gets ``_info``.

    Args:
        dt: Seconds per step of ``env``. The default is the innermost environment's ``dt``, times the number
            of its steps that the wrappers take for one.
        observations, actions: A name for each entry, or for each key of a dictionary. The defaults are a
            dictionary's keys, or else ``y_0, y_1, ...`` and ``u_0, u_1, ...``.
        units: By channel name.

    A `TrackingEnv` keeps its own log, in the plant's units, and needs none of these.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        *,
        dt: float | None = None,
        observations: Names = None,
        actions: Names = None,
        units: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise LumenError(
                f"The recorder takes a single Gymnasium environment, not a {type(env).__name__}. "
                "Make one with gymnasium.make."
            )
        super().__init__(env)
        if not (stated := dt or getattr(env.unwrapped, "dt", None)):
            raise LumenError("The environment does not state its sample time. Pass dt, in seconds.")
        self._dt, self._repeats, self._counting = number("The sample time", stated, 1e-12), 1, not dt
        self._own = env.unwrapped if isinstance(env.unwrapped, TrackingEnv) else None
        self._observed = Naming("observation", "y", observations)
        self._commanded = Naming("action", "u", actions)
        self._units, self._cut_short = units, False
        self._finished: list[xr.Dataset] = []
        self._rows: list[dict[str, Entries]] = []
        self._channels: dict[tuple[str, str], str] = {}

    @property
    def runs(self) -> Runs:
        """The episodes so far, the present one included."""
        return Runs([*self._finished, *self._present()])

    @property
    def sample_time(self) -> float:
        """Seconds between rows."""
        return self._dt * self._repeats

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._finish()
        observation, info = self.env.reset(seed=seed, options=options)
        self._add(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        commands = {} if self._own else self._commanded(action)
        with self._watching() as calls:
            observation, reward, terminated, truncated, info = self.env.step(action)
        if not calls.reset:
            self._advance(commands, calls.steps, observation, reward, info)
        else:
            if calls.steps and self._rows:
                final = next((info[key] for key in _FINAL if key in info), None)
                self._advance(commands, calls.steps, final, reward, info.get("final_info", {}))
            self._finish()
            self._add(observation, {key: info[key] for key in info if key not in (*_FINAL, "final_info")})
        return observation, reward, terminated, truncated, info

    @contextmanager
    def _watching(self) -> Iterator[_Calls]:
        """Wrappers may repeat an action or start a new episode without saying so. Only the inside can tell."""
        inner, calls = self.env.unwrapped, _Calls()
        step, reset, before = inner.step, inner.reset, dict(vars(inner))

        def counted_step(*arguments: Any, **options: Any) -> Any:
            calls.steps += not calls.reset
            return step(*arguments, **options)

        def noted_reset(*arguments: Any, **options: Any) -> Any:
            if self._own:  # its log is about to be cleared
                self._finish()
            calls.reset = True
            return reset(*arguments, **options)

        spies = {} if inner is self.env else {"step": counted_step, "reset": noted_reset}
        vars(inner).update(spies)
        try:
            yield calls
        finally:
            for name in spies:
                del vars(inner)[name]
            vars(inner).update({name: before[name] for name in spies if name in before})

    def _advance(self, commands: Entries, steps: int, observation: Any, reward: Any, info: Any) -> None:
        if self._own or not self._rows:
            return
        if self._counting and steps:
            if self._cut_short or (steps > self._repeats and len(self._rows) > 1):
                raise LumenError(
                    "A wrapper repeats actions a varying number of times, so the rows would not be evenly "
                    "spaced. Put the Recorder inside that wrapper."
                )
            self._cut_short, self._repeats = steps < self._repeats, max(steps, self._repeats)
        self._rows[-1]["action"] = commands
        # An episode that ends amid the repeats of an action has no observation on the grid of the others.
        if observation is not None and not self._cut_short:
            self._add(observation, info)
            self._rows[-1] |= {"action": commands, "reward": entries(reward, "reward")}

    def _add(self, observation: Any, info: Mapping[str, Any]) -> None:
        self._rows.append(
            {} if self._own else {"observation": self._observed(observation), "info": entries(info)}
        )

    def _finish(self) -> None:
        self._finished += self._present()
        self._rows, self._cut_short = [], False

    def _present(self) -> list[xr.Dataset]:
        name, rows = f"episode_{len(self._finished):04d}", self._rows
        if self._own:
            return [self._own.to_run(name)] if rows and self._own.sample else []
        if len(rows) < 2:
            return []
        channels, roles = {}, {}
        for part in _SUFFIXES:
            for key in dict.fromkeys(key for row in rows for key in row.get(part, ())):
                values = [row.get(part, {}).get(key) for row in rows]
                text, channel = any(isinstance(value, str) for value in values), self._channel(part, key)
                channels[channel] = [("" if text else np.nan) if value is None else value for value in values]
                sensed = "reference" if key.endswith("_ref") else "sensor"
                roles[channel] = (
                    "label" if text else {"action": "command", "observation": sensed}.get(part, "truth")
                )
        time = self.sample_time * np.arange(len(rows))
        return [make_run(time, channels, name=name, units=self._units, roles=roles)]

    def _channel(self, part: str, key: str) -> str:
        """A name of its own for this entry, which is the same in every episode."""
        if (part, key) not in self._channels:
            self._channels[part, key] = unused(key, _SUFFIXES[part], ("time", *self._channels.values()))
        return self._channels[part, key]


def record(
    env: gymnasium.Env,
    policy: Callable[[Any], Any] | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    steps: int = MAX_STEPS,
    dt: float | None = None,
    observations: Names = None,
    actions: Names = None,
    units: Mapping[str, str] | None = None,
) -> Runs:
    """Run ``policy(observation)``, or random actions, for episodes of seeds ``seed, seed + 1, ...``.

    An episode is cut after ``steps``. The other options are those of `Recorder`.
    """
    recorder = Recorder(env, dt=dt, observations=observations, actions=actions, units=units)
    seed, steps = as_seed(seed), whole_number("steps", steps, 1, MAX_STEPS)
    if not (policy is None or callable(policy)):
        raise LumenError(
            f"The policy is a function from an observation to an action, not a {type(policy).__name__}. "
            "run_episode records a controller."
        )
    for episode in range(seed, seed + whole_number("episodes", episodes, 1, MAX_EPISODES)):
        observation, _ = recorder.reset(seed=episode)
        # The episode's own seed would give the actions the very numbers that make the plant's noise.
        env.action_space.seed(int(stream(episode, "actions").integers(2**31)))
        for _ in range(steps):
            action = env.action_space.sample() if policy is None else policy(observation)
            observation, _, terminated, truncated, _ = recorder.step(action)
            if terminated or truncated:
                break
    return recorder.runs
