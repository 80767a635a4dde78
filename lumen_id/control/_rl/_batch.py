"""Many episodes as a policy sees them, stepped together and restarted as they end."""

from typing import NamedTuple

import numpy as np

from lumen_id.control._policy._policy import Policy
from lumen_id.control._rl._episodes import SETPOINTS
from lumen_id.control._simulation._environment import EpisodeBatch
from lumen_id.control._simulation._episode import NEVER, Scenario, stream
from lumen_id.control._task._task import Reward
from lumen_id.diagnosis.internal import LoopMonitor

_FLAGGED = 0.5  # the share of episodes whose monitor is told that there is a fault


class Transitions(NamedTuple):
    """One step of every episode. ``reached`` is what it saw, even where ``observations`` starts a new one."""

    observations: np.ndarray
    reached: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Snapshot(NamedTuple):
    """The present sample of every episode. ``errors`` are true and relative."""

    samples: np.ndarray
    commands: np.ndarray
    readings: np.ndarray
    setpoints: np.ndarray
    errors: np.ndarray


class TrainingBatch:
    """``size`` episodes of a scenario, each with its own interface and monitor, as ``policy`` has them.

    Args:
        smoothness: The cost of moving a command by its whole range.

    Attributes:
        steps: How many steps of the plant have been taken in all.
    """

    def __init__(
        self,
        scenario: Scenario,
        size: int,
        policy: Policy,
        *,
        reward: Reward = Reward(),  # noqa: B008
        smoothness: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.scenario, self.size, self.steps = scenario, size, 0
        self._batch, self._rng = EpisodeBatch(scenario, size, None, reward, False), stream(seed, "training")
        self._interfaces = [policy.interface() for _ in range(size)]
        source = policy.context_source
        self._monitors = [LoopMonitor(source) for _ in range(size)] if source else []
        self._travel = smoothness / self._batch.span
        self._setpoints = np.zeros((size, self._batch.steps + 1, len(scenario.task.tracked)))
        self._ends, self._flag_from = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self._commands = np.zeros((size, len(scenario.task.commands)))
        self._trusted = np.zeros((size, len(scenario.sensors)))
        self._observations = np.zeros((size, self._interfaces[0].width), np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        """The lengths of an observation and of an action."""
        return self._observations.shape[1], self._commands.shape[1]

    def snapshot(self) -> Snapshot:
        batch, outcomes = self._batch, self._batch.outcomes
        setpoints, signals = self._setpoints[np.arange(self.size), outcomes.samples], outcomes.signals.copy()
        errors = np.abs(outcomes.truth[:, outcomes.tracked] - signals[:, batch.setpoint])
        errors /= self.scenario.task.error_units(setpoints)
        commands, readings = signals[:, batch.commands], self._trusted.copy()
        return Snapshot(outcomes.samples.copy(), commands, readings, setpoints, errors)

    def reset(self, *, stagger: bool = True) -> np.ndarray:
        """Start all episodes. ``stagger`` cuts them short at random, so that they do not end together."""
        self._start(list(range(self.size)))
        if stagger:
            self._ends[:] = self._rng.integers(1, self._batch.steps + 1, self.size)
        return self._observations.copy()

    def step(self, actions: np.ndarray) -> Transitions:
        batch, before = self._batch, self._commands.copy()
        for place, action in enumerate(np.ascontiguousarray(actions, np.float64)):
            self._commands[place] = self._interfaces[place].act(action)
        batch.step(np.ones(self.size, bool), self._commands)
        self.steps += self.size
        rewards = batch.outcomes.rewards - np.abs(self._commands - before) @ self._travel
        terminated = batch.simulator.plant.tripped.copy()
        truncated = (batch.outcomes.samples >= self._ends) & ~terminated
        self._observe(np.flatnonzero(~terminated).tolist())
        reached = self._observations.copy()
        if ended := np.flatnonzero(terminated | truncated).tolist():
            self._start(ended)
        return Transitions(self._observations.copy(), reached, rewards, terminated, truncated)

    def _start(self, places: list[int]) -> None:
        batch = self._batch
        for place in places:
            batch.start(place, int(self._rng.integers(2**32, 2**62)), None)
            episode = batch.simulator.episodes[place]
            self._setpoints[place] = episode.metadata.get(SETPOINTS, episode.references)
            self._commands[place], self._ends[place] = episode.commands, batch.steps
            self._flag_from[place] = batch.flag_from[place] if self._rng.random() < _FLAGGED else NEVER
            self._interfaces[place].reset(episode.commands)
            if self._monitors:
                self._monitors[place].reset()
        batch.step(np.zeros(self.size, bool), self._commands)
        self._observe(places)

    def _observe(self, places: list[int]) -> None:
        batch, context = self._batch, None
        readings = batch.outcomes.signals[:, batch.readings].copy()
        setpoints = self._setpoints[np.arange(self.size), batch.outcomes.samples]
        flags = (batch.outcomes.samples >= self._flag_from).tolist()
        for place in places:
            interface, measured = self._interfaces[place], readings[place]
            if self._monitors:
                context = self._monitors[place].step(self._commands[place], measured, flag=flags[place])
            self._trusted[place] = measured if context is None else context.measurements
            interface.observe(self._trusted[place], setpoints[place], context, self._observations[place])
        np.nan_to_num(self._observations, copy=False)
