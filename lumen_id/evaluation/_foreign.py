"""Plants other than the built-in engine, by their Gymnasium id."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import gymnasium
import numpy as np
import xarray as xr
from gymnasium.envs.registration import load_env_creator

from lumen_id._arguments import name_list
from lumen_id._errors import LumenError
from lumen_id._progress import with_progress
from lumen_id._workers import Workers, as_workers
from lumen_id.control import Command, RandomReferences, Recorder, Task, TrackingEnv
from lumen_id.control.internal import Naming
from lumen_id.datasets import Runs, channel_matrix
from lumen_id.evaluation._cache import fingerprint
from lumen_id.evaluation._knowledge import TRAINING_SEED, Learned, ModelOption, as_logged
from lumen_id.evaluation._troubles import Troubles
from lumen_id.models import Channel, Channels

_LONGEST = 5000  # steps of an episode that does not end by itself
_SURVEY = 5  # episodes from which the length and the range of the set points are read
_EXCITATION, _MOST_EPISODES = 12_000, 300  # the first in samples


class ForeignPlant:
    """How to make the environment, and what its observations mean where it does not say.

    It holds the code that the id stands for, since a worker does not know what its caller has registered.
    """

    def __init__(self, name: str, observations: str | Sequence[str] | None, dt: float | None) -> None:
        if not isinstance(name, str):
            raise LumenError(
                f"Give the environment by its id, not as a {type(name).__name__}: every worker makes its own. "
                'gymnasium.register("Plant-v0", Plant) gives it one.'
            )
        self.id, self.observations, self.dt = name, name_list(observations), dt
        self.survey: tuple[np.ndarray, float, int] | None = None  # what the first `Adapter` found
        try:
            with gymnasium.make(name) as env:
                assert env.unwrapped.spec is not None
                spec = gymnasium.spec(env.unwrapped.spec.id)
        except (gymnasium.error.Error, ImportError) as error:
            raise LumenError(
                f"Cannot make the environment '{name}': {error} If a module registers it, write module:ID."
            ) from error
        creator: Any = (
            load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        )
        self._spec = replace(spec, entry_point=creator, additional_wrappers=())
        self._wrappers = [(load_env_creator(w.entry_point), w.kwargs or {}) for w in spec.additional_wrappers]

    def make(self, case: int | None = None) -> Any:
        """A `TrackingEnv` in the plant's units, or an `Adapter` that behaves like one, with a case's troubles."""
        env: Any = gymnasium.make(self._spec)
        for wrapper, options in self._wrappers:
            env = wrapper(env=env, **options)
        if isinstance(env.unwrapped, TrackingEnv):
            if case is not None:
                raise LumenError(
                    f"'{self.id}' takes its troubles from its own scenario. Leave out the cases."
                )
            return TrackingEnv(env.unwrapped.scenario)
        return Adapter(env, self, case)


class Adapter:
    """Any Gymnasium plant with a box of actions, whose observation ``X_ref`` is the set point of ``X``.

    Errors are taken on ``info["X_true"]`` where there is one, and otherwise on the observation.
    """

    def __init__(self, env: gymnasium.Env, plant: ForeignPlant, case: int | None) -> None:
        space = env.action_space
        if not (isinstance(space, gymnasium.spaces.Box) and space.is_bounded()):
            raise LumenError(f"'{plant.id}' needs a bounded Box of actions, not {space}.")
        self._env, self._space = env, space
        self._given_dt = plant.dt
        parts = env.observation_space
        keys = list(parts.keys()) if isinstance(parts, gymnasium.spaces.Dict) else []
        names = list(plant.observations or getattr(env.unwrapped, "observation_names", keys))
        tracked = tuple(name for name in names if f"{name}_ref" in names)
        if not tracked or len(names) != gymnasium.spaces.flatdim(parts):
            raise LumenError(
                f"Name the {gymnasium.spaces.flatdim(parts)} observations of '{plant.id}' in order, with "
                "--observations. The set point of X is called X_ref, as in: level,inflow,level_ref."
            )
        self.observation_names, self._naming = names, Naming("observation", "y", names)
        self._flat_env = gymnasium.wrappers.TransformObservation(env, self._flat, None)
        self.sensors = Channels(Channel(name=name) for name in names if not name.endswith("_ref"))
        bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
        commands = tuple(Command(f"u_{i}", low, high) for i, (low, high) in enumerate(bounds))
        self._actions = [command.name for command in commands]
        self._middle = np.array([(command.low + command.high) / 2 for command in commands])
        self._troubles: Troubles | None = None
        if plant.survey is None:
            plant.survey = self._surveyed(tracked)
        setpoints, self.dt, self._steps = plant.survey
        duration = self._steps * self.dt
        references = RandomReferences(
            setpoints.min(axis=0).tolist(),
            setpoints.max(axis=0).tolist(),
            hold=(duration / 6, duration / 3),
            ramp=(duration / 30, duration / 6),
        )
        self.task = Task(commands=commands, tracked=tracked, references=references, duration=duration)
        if case is not None:
            self._troubles = Troubles(self._flat_env, case, self.task, names, self.dt)
            self.observation_names = [*names, *["fault_flag"] * self._troubles.flagged]

    def _surveyed(self, tracked: Sequence[str]) -> tuple[np.ndarray, float, int]:
        """The set points of a few episodes, the sample time, and the steps of an episode."""
        time_limit = self._env.spec and self._env.spec.max_episode_steps
        self._steps, self._timed_out = time_limit or _LONGEST, False
        surveys = [self._survey(TRAINING_SEED + number, tracked) for number in range(_SURVEY)]
        # The time limit counts the inner environment's steps, of which a wrapper may take several for one.
        steps = max(map(len, surveys)) - 1 if self._timed_out or not time_limit else self._steps
        return np.concatenate(surveys), float(self._recorder.sample_time), steps

    def _survey(self, seed: int, tracked: Sequence[str]) -> np.ndarray:
        self.reset(seed=seed)
        while not any(self.step(self._middle)[2:4]):
            pass
        self._timed_out |= not self._terminated
        return channel_matrix(self.to_run(), [f"{name}_ref" for name in tracked])

    def _flat(self, observation: Any) -> np.ndarray:
        if isinstance(observation, Mapping):  # `flatten` would sort its keys
            return np.array(list(self._naming(observation).values()), np.float64)
        return np.asarray(gymnasium.spaces.flatten(self._env.observation_space, observation), np.float64)

    def reset(self, *, seed: int, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self._recorder = Recorder(
            self._troubles or self._flat_env,
            dt=self._given_dt,
            observations=self.observation_names,
            actions=self._actions,
        )
        self._taken, self._terminated = 0, False
        return self._recorder.reset(seed=seed, options=options)[0], {"commands": self._middle.copy()}

    def step(self, commands: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        space = self._space
        if not np.isfinite(commands).all():
            raise LumenError("An action is NaN or infinite, and was not applied. Check the controller.")
        action = np.clip(commands.reshape(space.shape), space.low, space.high).astype(space.dtype)
        observation, reward, terminated, truncated, _ = self._recorder.step(action)
        self._taken += 1
        ended = truncated or self._taken >= self._steps
        self._terminated = bool(terminated and not ended)
        return observation, reward, self._terminated, ended, {"commands": action.ravel().astype(np.float64)}

    def to_run(self) -> xr.Dataset:
        faults = {"faults": list(map(asdict, self._troubles.faults))} if self._troubles else {}
        return self._recorder.runs[0].assign_attrs(shutdown=self._terminated, **faults)


class ForeignKnowledge(Learned):
    """From the plant's answer to random steps."""

    def __init__(self, plant: ForeignPlant, model: ModelOption, workers: Workers | None) -> None:
        super().__init__(model, workers)
        self._plant = plant

    @cached_property
    def recipe(self) -> Any:
        """The logs themselves, since the plant's code may change under its id."""
        logs, env = self.open_loop_logs(), self._plant.make()
        names = [*env.task.command_names, *env.sensors.names]
        return fingerprint(
            [names, env.dt, repr(env.task)], {run.attrs["name"]: channel_matrix(run, names) for run in logs}
        )

    def open_loop_logs(self) -> Runs:
        return self._logs

    @cached_property
    def _logs(self) -> Runs:
        """A simulator may be slow, so its runs are shared among the workers, and made once."""
        env, runs = self._plant.make(), list[xr.Dataset]()
        samples, steps = 0, round(env.task.duration / env.dt)
        while samples < _EXCITATION and len(runs) < _MOST_EPISODES:  # an episode may end early
            numbers = range(len(runs), min(len(runs) - (samples - _EXCITATION) // steps, _MOST_EPISODES))
            made = as_workers(self._workers).map(partial(_excited, self._plant), numbers)
            runs += with_progress("Recording", made, len(numbers))
            samples = sum(run.sizes["time"] for run in runs)
        return as_logged(runs)

    def make_env(self) -> Any:
        return self._plant.make()


def _excited(plant: ForeignPlant, number: int) -> xr.Dataset:
    """An episode of steps to random levels, with short and long holds."""
    env, rng = plant.make(), np.random.default_rng(number)
    task, longest = env.task, max(4.0, env.task.duration / env.dt / 5)
    commands, ended = env.reset(seed=TRAINING_SEED + number)[1]["commands"].copy(), False
    start, reach, waits = commands.copy(), rng.uniform(0.2, 1.0), np.full(len(commands), 2.0)
    while not ended:
        due, waits = waits <= 0, waits - 1
        levels = start + reach * (rng.uniform(task.low, task.high) - start)
        commands[due], waits[due] = levels[due], longest ** rng.random(due.sum())
        ended = any(env.step(commands)[2:4])
    return env.to_run().assign_attrs(name=f"excitation_{number}")
