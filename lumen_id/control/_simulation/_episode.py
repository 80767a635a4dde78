"""An episode: a plant and everything that will happen to it, fixed by a seed before the first action."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

import numpy as np

from lumen_id._arguments import instance, listed, number, ranges, store, whole_number
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._simulation._faults import SENSOR_MODES, Fault, FaultRange, draw_faults
from lumen_id.control._simulation._starts import Starts, as_starts
from lumen_id.control._task._response import rest_point
from lumen_id.control._task._task import MAX_STEPS, Task
from lumen_id.datasets import Data
from lumen_id.datasets.internal import HEALTHY
from lumen_id.models import Channels, Model, Ports
from lumen_id.models.internal import as_model

MAX_EPISODES = 100_000
NEVER = 2 * MAX_STEPS  # a sample that no episode reaches


@dataclass(kw_only=True, eq=False)
class Episode:
    """What an oracle may know. Tables have a row per sample.

    Attributes:
        model: The true plant.
        state, commands: Its undelayed state ``x`` at the first sample, and the commands until then.
        references: The set points.
        conditions: The model's health inputs: ageing, faults and disturbances.
        taps: For each sensor, the weight of its output's present and past true values.
        gain, offset: A sensor reads ``gain * weighted value + offset``, noise included. NaN freezes it.
        stuck: For each command, the sample from which it is held.
        faults: The labelled faults.
        readout: A kernel layout that gives the model's outputs for less than a whole step.
        metadata: What a run of this episode says about itself.
    """

    model: Model
    state: np.ndarray
    commands: np.ndarray
    references: np.ndarray
    conditions: np.ndarray
    taps: np.ndarray
    gain: np.ndarray
    offset: np.ndarray
    stuck: np.ndarray
    faults: tuple[Fault, ...] = ()
    readout: np.ndarray | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def add_faults(self, faults: Sequence[Fault], sensors: Channels, *, labelled: bool = True) -> None:
        """Write faults into the tables. Unlabelled ones count as ageing."""
        ports = self.model.ports
        for fault in faults:
            check_choice("fault", fault.name, known := fault_names(ports, sensors))
            place, first = known[fault.name], fault.first_sample(ports.dt)
            size, age = fault.course(ports.dt * np.arange(first, len(self.gain)))
            if fault.name in ports.health.names:
                self.conditions[first:, place] += size
            elif fault.name.startswith("stuck_"):
                self.stuck[place] = min(self.stuck[place], first)
            else:
                gain, offset = SENSOR_MODES[fault.mode](size, age)
                self.gain[first:, place] *= gain
                self.offset[first:, place] += offset * (sensors[place].nominal or sensors[place].scale)
        if labelled:
            self.faults = tuple(sorted((*self.faults, *faults), key=lambda fault: fault.onset))

    def labels(self) -> tuple[list[int], list[str]]:
        """The samples at which the label changes, and the label from each on."""
        names = [fault.name for fault in self.faults]
        starts = [0, *(fault.first_sample(self.model.ports.dt) for fault in self.faults)]
        return starts, ["+".join(dict.fromkeys(names[:count])) or HEALTHY for count in range(len(starts))]


def delay_taps(delays: np.ndarray, count: int) -> np.ndarray:
    """For each delay in samples, the weights of the last ``count`` values that interpolate it linearly."""
    return np.maximum(1 - np.abs(np.arange(count) - delays[:, None]), 0.0)


def fault_names(ports: Ports, sensors: Channels) -> dict[str, int]:
    """Every fault that this plant can have, and the index of its command, sensor or health input."""
    return {
        **{f"stuck_{name.removeprefix('u_')}": i for i, name in enumerate(ports.commands.names)},
        **{f"sensor_{name}": i for i, name in enumerate(sensors.names)},
        **{name: i for i, name in enumerate(ports.health.names)},
    }


def check_faults(faults: Sequence[Fault | FaultRange], ports: Ports, sensors: Channels) -> None:
    """Refuse faults that this plant cannot have, before any is drawn."""
    for fault in faults:
        if not isinstance(fault, Fault | FaultRange):
            raise LumenError(f"{fault!r} is not a fault. Give a Fault(name, size, onset) or a FaultRange.")
        for name in fault.names:
            check_choice("fault", name, fault_names(ports, sensors))


class Scenario(Protocol):
    """A distribution over episodes. Their models differ at most in parameter values and dead times."""

    @property
    def task(self) -> Task: ...

    @property
    def ports(self) -> Ports:
        """Those of the nominal model."""

    @property
    def sensors(self) -> Channels:
        """The outputs that are measured. They come first among the model's."""

    @property
    def flag(self) -> bool:
        """Whether the plant signals that it has a fault."""

    def draw(self, seed: int, faults: Sequence[Fault | FaultRange] | None = None) -> Episode:
        """The episode of this seed, with ``faults`` in place of its own if they are given."""


def check_scenario(scenario: Any) -> Scenario:
    if not hasattr(scenario, "draw"):
        raise LumenError(
            f"A scenario is needed here, not a {type(scenario).__name__}. ModelScenario(model, task) makes one."
        )
    return scenario


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Random numbers for one purpose, so that no other draw can shift them."""
    return np.random.default_rng([int.from_bytes(purpose.encode()), whole_number("seed", seed, 0)])


@dataclass(frozen=True)
class ModelScenario:
    """Episodes of any model, each from rest at its first set point unless there are ``starts``.

    Attributes:
        health: For some health inputs, a constant value, or the range from which each episode draws one.
        ageing: Likewise, the range of their steady change over the episode.
        faults: Each `Fault` acts in every episode.
        random_faults: The kinds from which a share ``fault_share`` of the episodes draws one more.
        flag: Whether observations carry ``fault_flag``.
        noise: A factor on the sensor noise that the model's ports state.
        starts: Logged runs, such as start-ups. Each episode begins in the state in which one of them began.
    """

    model: Model
    task: Task
    _: KW_ONLY
    health: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    ageing: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    faults: Sequence[Fault | FaultRange] = ()
    random_faults: Sequence[FaultRange] = ()
    fault_share: float = 1.0
    flag: bool = False
    noise: float = 1.0
    starts: Data | Starts | None = None

    def __post_init__(self) -> None:
        store(self, model=as_model(self.model), task=instance("The task", self.task, Task))
        store(self, faults=listed(self.faults), random_faults=listed(self.random_faults))
        for what in ("health", "ageing"):
            spans = ranges(what, getattr(self, what), single=True)
            for name, (low, high) in spans.items():
                check_choice("health input", name, self.ports.health.names)
                spans[name] = number(f"The {what} of '{name}'", low), number(f"The {what} of '{name}'", high)
            store(self, **{what: spans})
        check_faults((*self.faults, *self.random_faults), self.ports, self.sensors)
        number("The noise factor", self.noise, 0)
        if self.starts is not None:
            store(self, starts=as_starts(self.model, self.starts))

    @property
    def ports(self) -> Ports:
        return self.model.ports

    @property
    def sensors(self) -> Channels:
        return self.model.ports.outputs

    def _start(self, seed: int, setpoint: np.ndarray, health: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The undelayed state and the commands."""
        task = self.task
        if isinstance(self.starts, Starts):
            run = stream(seed, "start").integers(len(self.starts.states))
            # A model with generic factors may hold two copies of the state.
            state = np.resize(self.starts.states[run], self.model.order)
            return state, self.starts.commands[run].clip(task.low, task.high)
        point, n = rest_point(self.model, task, setpoint, health), self.model.order
        return point[:n], point[n : n + len(task.commands)]

    def draw(self, seed: int, faults: Sequence[Fault | FaultRange] | None = None) -> Episode:
        ports, task = self.ports, self.task
        time = task.sample_times(ports.dt)
        references = task.references.draw(stream(seed, "references"), time)
        starts, changes = stream(seed, "health").random((2, len(ports.health)))
        health, ageing = ports.health.array("nominal"), []
        for i, name in enumerate(ports.health.names):
            if name in self.health:
                health[i] = np.interp(starts[i], (0, 1), self.health[name])
            if name in self.ageing:
                ageing.append(
                    Fault(name, np.interp(changes[i], (0, 1), self.ageing[name]), ramp=task.duration)
                )
        state, commands = self._start(seed, references[0], health)
        noise = stream(seed, "noise").standard_normal((len(time), len(self.sensors)))
        episode = Episode(
            model=self.model,
            state=state,
            commands=commands,
            references=references,
            conditions=np.tile(health, (len(time), 1)),
            taps=delay_taps(self.sensors.delays, self.sensors.delays.max() + 1),
            gain=np.ones_like(noise),
            offset=self.noise * self.sensors.array("noise") * noise,
            stuck=np.full(len(commands), NEVER),
            metadata={"seed": seed},
        )
        episode.add_faults(ageing, self.sensors, labelled=False)
        kinds = (*self.faults, *self.random_faults) if faults is None else listed(faults)
        check_faults(() if faults is None else kinds, ports, self.sensors)
        drawn = draw_faults(kinds, stream(seed, "faults"), task.duration, self.fault_share)
        episode.add_faults(drawn, self.sensors)
        return episode
