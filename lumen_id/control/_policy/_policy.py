"""A trained policy, and the controller that runs it with neither torch nor stable-baselines3."""

import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, embed, save_arrays
from lumen_id.control._interface._controller import Controller, is_blind
from lumen_id.control._interface._screen import Screen
from lumen_id.control._pi._pi import PI, PIGains
from lumen_id.control._policy._observation import Interface, PolicyDesign
from lumen_id.control._policy._supervisor import Supervisor
from lumen_id.control._task._task import Task
from lumen_id.diagnosis import Capability, Context, Diagnoser
from lumen_id.diagnosis.internal import CAPABILITY_FORMAT, DIAGNOSER_FORMAT, LoopMonitor
from lumen_id.estimators.internal import with_factors
from lumen_id.models import Channels, Model
from lumen_id.models.internal import MODEL_FORMAT

POLICY_FORMAT = 2
PART_FORMATS = {"model": MODEL_FORMAT, "diagnoser": DIAGNOSER_FORMAT, "capability": CAPABILITY_FORMAT}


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
    diagnoser: Diagnoser | None = None
    gains: PIGains | None = None
    capability: Capability | None = None
    summary: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def tracked_model(self) -> Model | None:
        """The model with the health inputs that the context holds."""
        if self.diagnoser is not None:
            return self.diagnoser.tracked
        if self.model is None or self.model.ports.health:
            return self.model
        return with_factors(self.model, "effectiveness")

    @property
    def context_source(self) -> Diagnoser | Model | None:
        """What its monitor runs on, if its design has a context."""
        return (self.diagnoser or self.tracked_model) if self.design.context else None

    def controller(self, *, supervised: bool = True) -> Controller:
        """The policy as a controller. If ``supervised``, the PI takes over beyond the policy's capability."""
        if supervised and self.capability is not None:
            return Supervisor(PolicyController(self), self.pi(), self.capability, monitor=self.context_source)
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
        task, actor = self.task, self.actor
        header: dict[str, Any] = {
            "design": asdict(self.design),
            "dt": self.dt,
            "sensors": [asdict(channel) for channel in self.sensors],
            "commands": [asdict(command) for command in task.commands],
            "tracked": task.tracked,
            "setpoints": np.array([task.references.low, task.references.high], np.float64).tolist(),
            "limits": [asdict(limit) for limit in task.limits],
            "actor": {"layers": len(actor.layers), "activation": actor.activation, "squash": actor.squash},
            "gains": self.gains and asdict(self.gains),
            "summary": self.summary,
        }
        arrays = {f"layer_{index}": layer for index, layer in enumerate(actor.layers)}
        for name in ("diagnoser" if self.diagnoser else "model", "capability"):
            if (part := getattr(self, name)) is not None:
                embed((header, arrays), name, PART_FORMATS[name], part.pack())
        save_arrays(path, "policy", POLICY_FORMAT, header, arrays)

    def __repr__(self) -> str:
        signals = f"{', '.join(self.task.command_names)} -> {', '.join(self.task.tracked)}"
        return f"<{self.summary.get('algorithm', 'trained')} policy: {signals}; {self.design.action} actions>"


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
        self._monitor = LoopMonitor(source) if (source := policy.context_source) else None

    def reset(self, commands: ArrayLike) -> None:
        self._interface.reset(self.screen.commands(commands))
        self.screen.reset()
        self.degraded = False
        if self._monitor is not None:
            self._monitor.reset()

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: Context | None = None
    ) -> np.ndarray:
        interface, screen, commands = self._interface, self.screen, self._interface.past.commands
        screen.step(measurements, setpoint)
        self.degraded, readings = screen.degraded, screen.readings
        if screen.retracted:
            interface.reset(commands)
        if self._monitor is not None:
            context = self._monitor.step(commands, readings, restart=screen.misled, given=context)
            readings, self.degraded = screen.trusted_readings(context), self.degraded or is_blind(context)
        elif screen.degraded and screen.lost():
            return self._hold()
        interface.observe(readings, screen.setpoint, context, self._observation)
        action = self.policy.actor(self._observation).astype(np.float64)
        return interface.act(action).copy() if math.isfinite(action.sum()) else self._hold()

    def _hold(self) -> np.ndarray:
        commands, self.degraded = self._interface.past.commands.copy(), True
        self._interface.reset(commands)
        return commands
