"""A trained policy, and the controller that runs it with neither torch nor stable-baselines3."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.control._interface._controller import Briefing, Controller
from lumen_id.control._interface._monitoring import is_blind, screened_context, trusted_readings
from lumen_id.control._interface._screen import Screen
from lumen_id.control._pi._pi import PI, PIGains
from lumen_id.control._policy._observation import Interface, PolicyDesign
from lumen_id.control._policy._supervisor import Supervisor
from lumen_id.control._task._task import Task
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis import Context
from lumen_id.estimators import Filter
from lumen_id.estimators.internal import with_factors
from lumen_id.models import Channels, Model

if TYPE_CHECKING:
    from lumen_id.diagnosis import Capability, Diagnoser


@dataclass(frozen=True, eq=False)
class Actor:
    """A network from observations to actions. Each layer is a matrix whose last row is its bias.

    Attributes:
        activation: Of the hidden layers, ``tanh`` or ``relu``.
        squash: Whether the actions pass through tanh. Otherwise they are clipped to -1 and 1.
    """

    layers: tuple[np.ndarray, ...]
    activation: str
    squash: bool

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        values = observations
        for layer in self.layers[:-1]:
            values = values @ layer[:-1] + layer[-1]
            values = np.tanh(values) if self.activation == "tanh" else np.maximum(values, 0.0)
        values = values @ self.layers[-1][:-1] + self.layers[-1][-1]
        return np.tanh(values) if self.squash else np.minimum(np.maximum(values, -1.0), 1.0)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Policy:
    """A trained network with all that it needs to run. `train_policy` makes one, and `load_policy` opens one.

    Attributes:
        dt: The sample time, in seconds.
        model: The surrogate. The context and the PI come from it.
        diagnoser: If set, its monitor gives the context. Otherwise a filter on the model does.
        gains: Of the PI that the policy corrects, or that takes over from it.
        capability: What its training episodes covered.
        summary: How it was trained, as JSON values.
    """

    actor: Actor
    design: PolicyDesign
    task: Task
    sensors: Channels
    dt: float
    model: Model | None = None
    diagnoser: "Diagnoser | None" = None
    gains: PIGains | None = None
    capability: "Capability | None" = None
    summary: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def tracked_model(self) -> Model | None:
        """The model with the health inputs that the context holds."""
        if self.diagnoser is not None:
            return self.diagnoser.tracked
        if self.model is None or self.model.ports.health:
            return self.model
        return with_factors(self.model, "effectiveness")

    def controller(self, *, supervised: bool = True) -> Controller:
        """The policy as a controller. If ``supervised``, the PI takes over beyond the policy's capability."""
        if supervised and self.capability is not None:
            monitor = make_monitor(self) if self.design.context else None
            return Supervisor(PolicyController(self), self.pi(), self.capability, monitor=monitor)
        return PolicyController(self)

    def pi(self) -> PI:
        """The PI controller that goes with this policy."""
        if self.model is None:
            raise LumenError("This policy was trained without a model, so it has no PI.")
        return PI(self.model, self.task, gains=self.gains)

    def interface(self) -> Interface:
        """The policy's memory for one episode."""
        pi = self.pi() if self.design.action == "correction" else None
        return Interface(self.design, self.task, self.sensors, self.tracked_model, pi)

    def save(self, path: PathLike) -> None:
        """Write a self-contained policy file, atomically."""
        from lumen_id.control._policy._file import save_policy

        save_policy(self, path)

    def __repr__(self) -> str:
        signals = f"{', '.join(self.task.command_names)} -> {', '.join(self.task.tracked)}"
        return f"<{self.summary.get('algorithm', 'trained')} policy: {signals}; {self.design.action} actions>"


class FilterMonitor:
    """Contexts from a filter alone: state and health, but no diagnosis."""

    def __init__(self, model: Model) -> None:
        self.model, self._filter = model, Filter(model, factors="health", feedback=True)
        count = len(model.ports.commands)
        valves = np.ones(count, bool), np.full(count, np.nan)
        self._verdict: Any = (False, HEALTHY, np.ones(1), "", np.nan, np.nan, (), (), *valves)

    def reset(self) -> None:
        self._filter.reset()

    def step(self, commands: ArrayLike, measurements: ArrayLike, *, flag: bool = False) -> Context:
        tracker = self._filter
        tracker.step(commands, measurements)
        plant = tracker.state, tracker.offsets, (outputs := tracker.outputs)
        health = tracker.health, tracker.health_std, tracker.health_covariance
        readings = np.where(np.isnan(tracker.whitened), outputs, measurements)
        usable = np.full(len(outputs), not tracker.waiting)
        return Context(*plant, *health, readings, True, 0.0, usable, *self._verdict)


class PolicyController(Controller):
    """Runs a policy. Given no context, it makes its own from the measurements and its own commands.

    It holds its commands while it has nothing to act on: no set point, no estimate or, in a design without a
    context, no reading of a tracked output.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy, self._interface = policy, policy.interface()
        self.sensors, self.screen = policy.sensors.names, Screen(policy.task, policy.sensors, policy.model)
        self.diagnoser = policy.diagnoser if policy.design.context else None
        self._observation = np.zeros(self._interface.width, np.float32)
        self._monitor: Any = None

    def reset(self, commands: ArrayLike) -> None:
        self._interface.reset(self.screen.commands(commands))
        self.screen.reset()
        self.degraded = False
        if self._monitor is not None:
            self._monitor.reset()

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: Context | None = None
    ) -> np.ndarray:
        policy, interface, screen = self.policy, self._interface, self.screen
        screen.step(measurements, setpoint)
        self.degraded, readings = screen.degraded, screen.readings
        if screen.retracted:
            interface.reset(interface.commands.copy())
        if policy.design.context:
            if context is None:
                self._monitor = self._monitor or make_monitor(policy)
                context = screened_context(self._monitor, interface.commands, screen)
            interface.check(context)
            readings, self.degraded = trusted_readings(context, screen), screen.degraded or is_blind(context)
        elif screen.degraded and screen.lost():
            return self._hold()
        interface.observe(readings, screen.setpoint, context, self._observation)
        action = policy.actor(self._observation).astype(np.float64)
        return interface.act(action).copy() if math.isfinite(action.sum()) else self._hold()

    def _hold(self) -> np.ndarray:
        commands, self.degraded = self._interface.commands.copy(), True
        self._interface.reset(commands)
        return commands


def make_monitor(policy: Policy) -> Any:
    """A source of the contexts that this policy takes."""
    from lumen_id.diagnosis import Monitor

    assert policy.tracked_model is not None
    return (
        Monitor(policy.diagnoser, feedback=True) if policy.diagnoser else FilterMonitor(policy.tracked_model)
    )


def policy_controller(path: PathLike, briefing: Briefing) -> Controller:
    """The supervised controller of a policy file, checked against the plant that it is to run on."""
    file = Path(path).resolve()
    policy = _load_once(file, file.stat().st_mtime_ns)
    units = dict(zip(briefing.sensors.names, briefing.sensors.units, strict=True))
    checks = (
        ("the commands", policy.task.commands, briefing.task.commands),
        ("set points for", policy.task.tracked, briefing.task.tracked),
        ("a sample time of", f"{policy.dt:.6g} s", f"{briefing.dt:.6g} s"),
        *(
            (f"the sensor {c.name} in", c.unit, units[c.name])
            for c in policy.sensors
            if c.unit and units.get(c.name)
        ),
    )
    for what, own, found in checks:
        if own != found:
            raise LumenError(
                f"The policy {path} was trained with {what} {own}, but this plant has {found}. "
                "Train it for this task and envelope."
            )
    return policy.controller()


@lru_cache(8)
def _load_once(path: Path, changed: int) -> Policy:
    from lumen_id.control._policy._file import load_policy

    return load_policy(path)
