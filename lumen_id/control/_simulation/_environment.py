"""Gymnasium environments over any model, single and vectorised."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import xarray as xr
from gymnasium.vector.utils import batch_space

from lumen_id._arguments import as_seed, name_list, whole_number
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._simulation._episode import NEVER, Episode, Scenario, check_scenario
from lumen_id.control._simulation._simulator import Simulator
from lumen_id.control._simulation._stepping import Outcomes, step_batch
from lumen_id.control._task._task import Reward, Task
from lumen_id.models import Channels

Info: TypeAlias = dict[str, Any]
RewardOption: TypeAlias = Reward | Callable[[Info], Any]

_LARGE = 1e35  # the bound of the observation space, which single precision can hold


class EpisodeBatch:
    """Episodes that step together, and what an agent sees of them."""

    def __init__(
        self,
        scenario: Scenario,
        size: int,
        observation: Sequence[str] | None,
        reward: RewardOption,
        normalise: bool,
    ) -> None:
        self.simulator, self.normalise = Simulator(scenario, size), normalise
        task, ports, sensors = scenario.task, scenario.ports, scenario.sensors
        self.dt, self.steps = ports.dt, len(self.simulator.time) - 1
        self.low, self.span = task.low, task.high - task.low
        self.custom = None if isinstance(reward, Reward) else reward
        self.outcomes = Outcomes(scenario, reward if isinstance(reward, Reward) else Reward(), size)
        self.flag_from, self._labels = np.full(size, NEVER), dict[int, tuple[list[int], list[str]]]()
        self.tracked, self.truth_names = task.tracked, ports.outputs.names + ports.health.names
        self.limit_names = [ports.outputs[j].name for j in self.outcomes.limited]
        edges = np.cumsum([0, len(sensors), len(task.tracked), len(task.commands)]).tolist()
        self.readings, self.setpoint, self.commands = map(slice, edges, edges[1:])  # of the outcomes' signals
        self._choose_observation(scenario, observation)

    def _choose_observation(self, scenario: Scenario, names: Sequence[str] | None) -> None:
        """Each entry is one of the outcomes' signals, less another for an error. The flag stands apart."""
        task, sensors = scenario.task, scenario.sensors
        known: dict[str, tuple[int, int | None, float, float]]
        known = {c.name: (j, None, c.nominal, c.scale) for j, c in enumerate(sensors)}
        for j, name in enumerate(task.tracked):
            column, _, nominal, scale = known[name]
            known[f"{name}_ref"] = (self.setpoint.start + j, None, nominal, scale)
            known[f"{name}_error"] = (self.setpoint.start + j, column, 0.0, scale / 4)
        for i, name in enumerate(task.command_names):
            known[name] = (self.commands.start + i, None, self.low[i] + self.span[i] / 2, self.span[i] / 2)
        flag = ["fault_flag"] if scenario.flag else []
        self.names = [*sensors.names, *task.reference_names, *flag] if names is None else name_list(names)
        self.matrix, self.shift = np.zeros((self.commands.stop, len(self.names))), np.zeros(len(self.names))
        for i, name in enumerate(self.names):
            check_choice("observation", name, [*known, *flag])
            if name not in flag:
                plus, minus, nominal, scale = known[name]
                weight = 1 / scale if self.normalise else 1.0
                self.matrix[plus, i], self.shift[i] = weight, nominal * weight * self.normalise
                if minus is not None:
                    self.matrix[minus, i] = -weight
        self.flags = [i for i, name in enumerate(self.names) if name in flag]

    def spaces(self) -> tuple[gymnasium.spaces.Box, gymnasium.spaces.Box]:
        """The observation and action spaces of one environment."""
        kind: Any = np.float32 if self.normalise else np.float64
        observations = gymnasium.spaces.Box(-_LARGE, _LARGE, (len(self.names),), kind)
        if self.normalise:
            return observations, gymnasium.spaces.Box(-1.0, 1.0, self.low.shape, kind)
        return observations, gymnasium.spaces.Box(self.low, self.low + self.span, dtype=kind)

    def start(self, place: int, seed: int, options: dict[str, Any] | None) -> None:
        for name in options or ():
            check_choice("reset option", name, ["faults"])
        episode = self.simulator.scenario.draw(seed, (options or {}).get("faults"))
        self.simulator.load(place, episode)
        self.outcomes.samples[place], self._labels[place] = 0, episode.labels()
        self.flag_from[place] = min((fault.first_sample(self.dt) for fault in episode.faults), default=NEVER)

    def step(self, moving: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Step the ``moving`` episodes, and return every observation."""
        if self.normalise:
            actions = self.low + 0.5 * self.span * (actions + 1.0)
        if not step_batch(self.simulator.plant, self.outcomes, moving, actions):
            raise LumenError("An action is NaN or infinite, and was not applied. Check the controller.")
        observations = self.outcomes.signals @ self.matrix
        for column in self.flags:
            observations[:, column] = self.outcomes.samples >= self.flag_from
        return (observations - self.shift).astype(np.float32) if self.normalise else observations

    def actions(self, action: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            actions = np.array(action, np.float64, order="C")
        except (TypeError, ValueError) as error:
            raise LumenError(f"The action must be a number per command, not {action!r:.60}.") from error
        if actions.shape != shape:
            raise LumenError(f"The action has shape {actions.shape}. It needs {shape}: a value per command.")
        return actions

    def label(self, place: int) -> tuple[str, int]:
        """An episode's present label, and the sample at which that next changes."""
        starts, labels = self._labels[place]
        following = bisect_right(starts, self.outcomes.samples[place])
        return labels[following - 1], starts[following] if following < len(starts) else NEVER

    def info(self, setpoint: Any, truth: Any, broken: Any, **rest: Any) -> Info:
        """The first three have an entry per name: a number for one episode, or an array for all."""
        return {
            "setpoint": dict(zip(self.tracked, setpoint, strict=True)),
            "truth": dict(zip(self.truth_names, truth, strict=True)),
            "violations": dict(zip(self.limit_names, broken, strict=True)),
            **rest,
        }


class _Tracking:
    """What the single and the vector environment share."""

    def _build(self, scenario: Scenario, size: int, options: tuple[Any, ...]) -> None:
        self.scenario = check_scenario(scenario)
        self._options: tuple[Any, ...] = (size, *options)
        self._batch = EpisodeBatch(scenario, *self._options)

    def _follow_scenario(self) -> None:
        """Take up a scenario that was replaced since the last reset."""
        if self.scenario is not self._batch.simulator.scenario:
            batch = EpisodeBatch(self.scenario, *self._options)
            if batch.names != self._batch.names or batch.spaces() != self._batch.spaces():
                raise LumenError(
                    "The new scenario has other observations or actions. Make a new environment."
                )
            self._batch = batch

    @property
    def task(self) -> Task:
        return self.scenario.task

    @property
    def sensors(self) -> Channels:
        return self.scenario.sensors

    @property
    def dt(self) -> float:
        return self._batch.dt

    @property
    def observation_names(self) -> list[str]:
        return list(self._batch.names)


class TrackingEnv(_Tracking, gymnasium.Env[np.ndarray, np.ndarray]):
    """A tracking task on the plants of a scenario. docs/cases.md describes it in full.

    An episode is truncated after the task's duration, and terminates on a shutdown. Its noise, set points
    and faults depend on the seed alone. ``options={"faults": [...]}`` replaces its faults.

    Args:
        observation: Names from the sensors, ``X_ref``, ``X_error``, the last commands and ``fault_flag``.
            The default is the sensors, the set points, and the flag if the scenario has one.
        reward: A `Reward`, or a function of ``info``.
        normalise: Standardise observations, and take actions from -1 to 1 in place of the plant's units.
    """

    def __init__(
        self,
        scenario: Scenario,
        *,
        observation: Sequence[str] | None = None,
        reward: RewardOption = Reward(),  # noqa: B008
        normalise: bool = False,
    ) -> None:
        self._build(scenario, 1, (observation, reward, normalise))
        self.observation_space, self.action_space = self._batch.spaces()
        self._moving, self._running = np.ones(1, bool), False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        seed = None if seed is None else as_seed(seed)
        super().reset(seed=seed)
        self._follow_scenario()
        self._batch.start(0, _next_seed(self.np_random) if seed is None else seed, options)
        observations = self._batch.step(~self._moving, self._batch.low[None])
        self._running = True
        return observations[0], self._info()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        if not self._running:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset() first.")
        batch = self._batch
        observations = batch.step(self._moving, batch.actions(action, batch.low.shape)[None])
        info, truncated = self._info(), self.sample == batch.steps
        self._running = not (truncated or info["shutdown"])
        reward = batch.outcomes.rewards.item() if batch.custom is None else float(batch.custom(info))
        return observations[0], reward, info["shutdown"], truncated, info

    def _info(self) -> Info:
        batch, outcomes = self._batch, self._batch.outcomes
        signals, (truth,), (broken,) = outcomes.signals[0], outcomes.truth.tolist(), outcomes.broken.tolist()
        named, commands = (signals[batch.setpoint].tolist(), truth, broken), signals[batch.commands].copy()
        time, shutdown = self.sample * batch.dt, batch.simulator.plant.tripped.item()
        fault, _ = batch.label(0)
        return batch.info(*named, time=time, commands=commands, fault=fault, shutdown=shutdown)

    @property
    def sample(self) -> int:
        """How many steps this episode has had."""
        return self._batch.outcomes.samples.item()

    @property
    def episode(self) -> Episode:
        """The true plant and its future. Only an oracle may look."""
        if not self._batch.simulator.episodes:
            raise gymnasium.error.ResetNeeded("There is no episode yet. Call reset() first.")
        return self._batch.simulator.episodes[0]

    @property
    def state(self) -> np.ndarray:
        """The delay-augmented state of ``episode.model``. Only an oracle may look."""
        return self._batch.simulator.state(0, self.sample)

    def to_run(self, name: str | None = None) -> xr.Dataset:
        """The episode so far: commands, sensors, set points, true values, health and the ``fault`` label."""
        return self._batch.simulator.to_run(
            0, self.sample, name=name or f"seed_{self.episode.metadata['seed']}"
        )


class TrackingVectorEnv(_Tracking, gymnasium.vector.VectorEnv):
    """``num_envs`` of `TrackingEnv`, stepped in one compiled call. Each entry of ``info`` holds all of them.

    After ``reset(seed=s)``, environment i runs the episodes that a single one would after ``seed=s + i``.
    The step after an episode's end only resets it: leave that transition out of training data.
    """

    def __init__(
        self,
        scenario: Scenario,
        num_envs: int,
        *,
        observation: Sequence[str] | None = None,
        reward: RewardOption = Reward(),  # noqa: B008
        normalise: bool = False,
    ) -> None:
        num_envs = whole_number("num_envs", num_envs, 1, 2**32)
        self._build(scenario, num_envs, (observation, reward, normalise))
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = self._batch.spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generators: list[np.random.Generator] = []
        self._ended = np.zeros(num_envs, bool)
        self._faults = np.empty(num_envs, object)
        self._changes = np.zeros(num_envs, np.int64)  # the sample at which each label next changes

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        self._follow_scenario()
        seeds: list[int | None]
        if isinstance(seed, Sequence | np.ndarray):
            seeds = [None if own is None else as_seed(own) for own in seed]
        else:
            seeds = [None if seed is None else as_seed(seed) + i for i in range(self.num_envs)]
        if len(seeds) != self.num_envs:
            raise LumenError(
                f"There are {len(seeds)} seeds for {self.num_envs} environments. Give one, or one each."
            )
        super().reset(seed=seeds[0])
        if seed is not None or not self._generators:
            self._generators = [np.random.default_rng(own) for own in seeds]
        for place, own in enumerate(seeds):
            self._start(place, own, options)
        self._ended[:] = False
        return self._batch.step(self._ended, np.tile(self._batch.low, (self.num_envs, 1))), self._info()

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        if not self._batch.simulator.episodes:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset() first.")
        batch, moving = self._batch, ~self._ended
        commands = batch.actions(actions, (self.num_envs, len(batch.low)))
        for place in np.flatnonzero(self._ended).tolist():
            self._start(place, None, None)
        observations = batch.step(moving, commands)
        info = self._info()
        rewards = batch.outcomes.rewards if batch.custom is None else batch.custom(info)
        terminated, truncated = info["shutdown"] & moving, batch.outcomes.samples == batch.steps
        self._ended = terminated | truncated
        return observations, np.where(moving, rewards, 0.0), terminated, truncated, info

    def _start(self, place: int, seed: int | None, options: Info | None) -> None:
        self._batch.start(place, _next_seed(self._generators[place]) if seed is None else seed, options)
        self._changes[place] = 0

    def _info(self) -> Info:
        batch, outcomes, samples = self._batch, self._batch.outcomes, self._batch.outcomes.samples
        for place in np.flatnonzero(samples >= self._changes).tolist():
            self._faults[place], self._changes[place] = batch.label(place)
        signals, shutdown = outcomes.signals.copy(), batch.simulator.plant.tripped.copy()
        named = signals[:, batch.setpoint].T, outcomes.truth.copy().T, outcomes.broken.copy().T
        commands, fault = signals[:, batch.commands], self._faults.copy()
        return batch.info(*named, time=samples * batch.dt, commands=commands, fault=fault, shutdown=shutdown)


def _next_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**53))
