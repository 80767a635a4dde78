"""Simulated episodes of a model that is made to differ from itself, as its plant will."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy.signal import lfilter

from lumen_id.control._adaptation._adaptable import Adaptable
from lumen_id.control._design._controller import Blueprint, DesignedController
from lumen_id.control._simulation._episode import Episode, ModelScenario, stream
from lumen_id.control._simulation._faults import Fault
from lumen_id.control._simulation._simulator import Simulator
from lumen_id.control._simulation._stepping import step_plant
from lumen_id.control._task._references import Profile, RandomReferences
from lumen_id.control._task._response import middle_point, pace
from lumen_id.control._task._task import Task
from lumen_id.models import Channels
from lumen_id.models.internal import NoiseModel

# Times are in multiples of the loop's time scale: its pace and its dead time.
_DURATION, _HOLD, _RAMP, _SETTLING = 40, (4, 9), (1.5, 7), 16
_SHORTEST, _LONGEST = 8, 80  # samples of that time scale
_SCATTER, _AGEING = 0.07, (-0.12, -0.06)  # of effectiveness: from plant to plant, and over an episode
_KICK = 0.02  # of an output's spread: a step in its readings, which stirs a loop at a constant set point
_QUIET = 1e-3  # of the sensors' noise in those trials: readings still change, but hide no oscillation
_STILL, _DECAY = 0.004, 0.6  # a swing has died below this share of a command's range, or dies by this factor
_PER_SEED = 1000  # episodes
_DIVERGED = 1.0  # the relative error that an episode counts with once it has left all bounds


@dataclass(frozen=True)
class Outcome:
    """One episode. Tables have a row per sample, and ``truth`` a column per output of the model."""

    references: np.ndarray
    truth: np.ndarray
    commands: np.ndarray
    errors: np.ndarray  # relative, and without their sign
    over: np.ndarray  # whether a limit is broken
    found: list[str]  # the monitor's verdict
    works_around: bool  # whether it has given up a tracked sensor or a valve at the end


class Trials:
    """The episodes on which the controllers of one model and task are tuned and judged.

    It is the `Scenario` of the tuning, too. Stability is tried at corners of this ``share`` of the set points' range.
    """

    flag = False
    ports = property(lambda self: self._plant.ports)
    sensors = property(lambda self: self._plant.ports.outputs)

    def __init__(self, blueprint: Blueprint, seed: int, share: float = 1.0) -> None:
        self.share = share
        self._seed, self._asked = seed, blueprint.asked
        self._plant = Adaptable(blueprint.model, blueprint.asked.task.command_names, disturbed=True)
        plant, task, dt = blueprint.plant, blueprint.asked.task, blueprint.model.ports.dt
        self._middle, ports = middle_point(plant, blueprint.supported_task), plant.ports
        self.pace = pace(plant, task, self._middle)
        delay = (
            ports.commands.delays.max() + ports.outputs.delays[task.tracked_among(ports.outputs.names)].max()
        )
        self.extra_delay = int(np.ceil(self._asked.dead_time / dt - 1e-6))  # samples
        self._scale = dt * int(np.clip(self.pace + delay + self.extra_delay, _SHORTEST, _LONGEST))
        hold, ramp = (tuple(self._scale * np.array(span)) for span in (_HOLD, _RAMP))
        references = RandomReferences(task.references.low, task.references.high, hold=hold, ramp=ramp)
        self.task = replace(blueprint.supported_task, references=references, duration=_DURATION * self._scale)
        self._whole = replace(self.task, commands=task.commands)
        self._drawn: dict[int, Episode] = {}

    def episode(
        self, number: int, *, scatter: bool = False, ages: bool = False, faults: Sequence[Fault] = ()
    ) -> Episode:
        """With ``scatter``, the plant has other gains, and every other one more dead time."""
        seed, plant = self._seed * _PER_SEED + number, self._plant
        factors = plant.ports.health.names[: len(plant.origins)]
        scenario = ModelScenario(
            _later(
                plant.drawn(stream(seed, "fit")), (self.extra_delay + 1) // 2 * (scatter and number % 2 == 0)
            ),
            self.task,
            health=dict.fromkeys(factors * scatter, (1 - _SCATTER, 1 + _SCATTER)),
            ageing=dict.fromkeys(factors * ages, _AGEING),
            faults=[replace(fault, onset=self.onset) for fault in faults],
        )
        episode = scenario.draw(seed)
        errors = _slow_errors(plant.noise_model, stream(seed, "errors"), len(episode.conditions))
        episode.conditions[:, -errors.shape[1] :] += errors
        return episode

    def draw(self, seed: int, faults: Any = None) -> Episode:
        """In turn a plant with scatter, one that also ages, and one whose command loses effectiveness at once."""
        if seed not in self._drawn:
            factor = self._plant.ports.health[seed // 3 % len(self._plant.origins)]
            loss = [Fault(factor.name, _AGEING[0])] * (seed % 3 == 2)
            self._drawn[seed] = self.episode(seed, scatter=True, ages=seed % 3 == 1, faults=loss)
        return self._drawn[seed]

    @property
    def onset(self) -> float:
        """Of a fault, in seconds."""
        return 0.4 * self.task.duration

    def run(self, controller: DesignedController, episode: Episode, task: Task | None = None) -> Outcome:
        task, plant = task or self._whole, self._plant
        simulator = Simulator(ModelScenario(episode.model, task), 1)
        simulator.load(0, episode)
        running, references, found = simulator.plant, episode.references, []
        disturbances = plant.disturbances.array("nominal")
        controller.reset(episode.commands)
        for k in range(len(references) - 1):
            readings = running.readings[k, 0]
            commands = controller.step(
                np.r_[readings, disturbances] if len(disturbances) else readings, references[k]
            )
            found.append(controller.context.fault if controller.context else "")
            if step_plant(running, 0, k, commands):
                break
        truth, names, context = running.truth[:-1, 0], plant.ports.outputs.names, controller.context
        rows = task.tracked_among(names)
        errors = np.abs(truth[:, rows] - references[:-1]) / task.error_units(references[:-1])
        over = np.zeros(len(truth), bool)
        for limit in task.enforced:
            over |= limit.margin(truth[:, names.index(limit.name)]) < 0
        errors[len(found) :], over[len(found) :] = _DIVERGED, True
        given_up = context is not None and not (
            context.usable_sensors[rows].all() and context.usable_valves.all()
        )
        return Outcome(references[:-1], truth, running.applied[:-1, 0], errors, over, found, given_up)

    @cached_property
    def _tour(self) -> Task:
        """Steps from the middle of the set points to corners, each held for long enough to settle."""
        low, high = np.array([self.task.references.low, self.task.references.high])
        signs = np.array(list(product((-1, 1), repeat=min(len(low), 2))))
        points = (low + high) / 2 + self.share * np.resize(signs.T, (len(low), len(signs))).T * (
            high - low
        ) / 2
        times = self._scale * (1 + _SETTLING * np.arange(len(points) + 1))
        values = np.repeat([(low + high) / 2, *points], 2, axis=0)[1:-1]
        profile = Profile(np.repeat(times[:-1], 2).tolist(), values.tolist())
        return replace(self._whole, references=profile, duration=times[-1])

    def stability(self, controller: DesignedController, gain: float, delay: int) -> tuple[bool, bool]:
        """Whether the loop settles with more gain and dead time, and whether it does so on all sensors and valves."""
        plant, task = _later(self._plant, delay), self._tour
        centre = self._middle[plant.order :][: len(task.commands)]
        more: Any = dict.fromkeys(plant.ports.health.names[: len(centre)], gain)
        episode = ModelScenario(plant.replace(origins=centre), task, health=more, noise=_QUIET).draw(
            self._seed
        )
        episode.offset[len(episode.offset) // (2 * _SETTLING) :] += _KICK * plant.ports.outputs.array("scale")
        outcome, span = self.run(controller, episode, task), self.task.high - self.task.low
        hold = _SETTLING * round(self._scale / plant.ports.dt)
        settles = len(outcome.found) == len(outcome.commands)
        for end in range(len(outcome.commands), hold - 1, -hold):
            third, last = np.split(outcome.commands[end - hold // 2 : end] / span, 2)
            settles &= bool((_swing(last) < np.maximum(_STILL, _DECAY * _swing(third))).all())
        return settles, settles and not outcome.works_around


def _slow_errors(noise: NoiseModel, random: np.random.Generator, samples: int) -> np.ndarray:
    """What the fit left unexplained in each output beyond its white noise, from zero on.

    A disturbance has passed through the plant, so it is smooth: here white noise through two equal lags.
    """
    shocks = random.multivariate_normal(0 * noise.decay, noise.slow_covariance, samples, check_valid="ignore")
    poles = noise.decay**2
    shocks *= np.sqrt((1 - poles**2) ** 3 / (1 + poles**2))
    return np.transpose(
        [lfilter([0, 1], np.poly([p, p]), own) for p, own in zip(poles, shocks.T, strict=True)]
    )


def _later(plant: Adaptable, samples: int) -> Adaptable:
    commands = Channels(replace(channel, delay=channel.delay + samples) for channel in plant.ports.commands)
    return plant.replace(ports=replace(plant.ports, commands=commands))


def _swing(commands: np.ndarray) -> np.ndarray:
    """How far each command travels back and forth."""
    return np.abs(np.diff(commands, axis=0)).sum(axis=0) - np.abs(commands[-1] - commands[0])
