"""The controller that `design` makes, and its file."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._display import Displayed
from lumen_id._files import (
    NewerPartError,
    Packed,
    PathLike,
    embed,
    embedded,
    load_arrays,
    reading,
    save_arrays,
)
from lumen_id.control._adaptation._adaptable import Adaptable
from lumen_id.control._adaptation._mpc import MonitoredMpc, supported_bounds
from lumen_id.control._design._pi import DesignedPI
from lumen_id.control._design._specification import Specification
from lumen_id.control._interface._controller import Controller, take_vector
from lumen_id.control._mpc._settings import MpcSettings
from lumen_id.control._pi._pi import PIGains
from lumen_id.control._task._task import Command, Task
from lumen_id.diagnosis import Context
from lumen_id.models import Channels, Model
from lumen_id.models.internal import MODEL_FORMAT, unpack_model

CONTROLLER_FORMAT = 1
KINDS = ("pi", "mpc", "adaptive-mpc", "scenario-mpc")
_PREFERENCE = 10.0  # the most by which relative errors may outweigh those in the set points' ranges, squared


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What `design` searches for. `MpcSettings` explains the first three, and `ControlMonitor` the others."""

    horizon: float
    move_weight: float
    margin: float
    speed: float
    rejection: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Blueprint:
    """All that a controller is made from."""

    kind: str
    asked: Specification
    model: Model
    tuning: Tuning | None = None
    gains: PIGains | None = None

    @cached_property
    def plant(self) -> Adaptable:
        return Adaptable(self.model, self.asked.task.command_names)

    @cached_property
    def supported_task(self) -> Task:
        """The task, with its commands where the logs support the model unless it says otherwise."""
        task = self.asked.task
        if self.asked.extrapolate:
            return task
        ends = np.transpose(supported_bounds(self.plant, task)).tolist()
        return replace(
            task, commands=tuple(Command(n, *own) for n, own in zip(task.command_names, ends, strict=True))
        )

    @property
    def probability(self) -> float | None:
        """With which the limits are kept, where that takes the place of a margin."""
        return self.asked.probability if self.kind == "scenario-mpc" else None

    @property
    def settings(self) -> MpcSettings:
        """Errors are weighed in percent of the set point, as they are scored."""
        assert self.tuning is not None
        task, tuning = self.asked.task, self.tuning
        low, high = np.array([task.references.low, task.references.high])
        spreads = self.model.ports.outputs.array("scale")[task.tracked_among(self.model.ports.outputs.names)]
        weights = ((high - low if (high > low).all() else spreads) / task.error_units((low + high) / 2)) ** 2
        weights = np.maximum(weights / weights.max(), 1 / _PREFERENCE)
        return MpcSettings(
            horizon=tuning.horizon,
            move_weight=tuning.move_weight,
            margin=0.0 if self.probability else tuning.margin,
            weights=dict(zip(task.tracked, weights.tolist(), strict=True)),
            rate=self.asked.rates or None,
            priority=self.asked.priority,
        )

    def law(self) -> DesignedPI | MonitoredMpc:
        if self.kind == "pi":
            return DesignedPI(self.plant, self.supported_task, self.gains, self.asked.rates)
        assert self.tuning is not None
        return MonitoredMpc(
            self.plant,
            self.asked.task,
            self.settings,
            speed=self.tuning.speed,
            rejection=self.tuning.rejection,
            adapts=self.kind != "mpc",
            probability=self.probability,
            extrapolate=self.asked.extrapolate,
        )


class DesignedController(Controller, Displayed):
    """A tuned controller with its monitor. `design` makes one, and `load_controller` opens its file.

    Attributes:
        sensors: The measurements that `step` takes, in order. Any measured disturbances come last.
        commands, tracked: The names of what `step` returns, and of its set points.
        dt: The seconds between two calls of `step`.
        context: What the monitor made of the last step. It is None before the first, and for a PI.
        summary: What the design found and predicted, as JSON values.
    """

    informed = True

    def __init__(self, blueprint: Blueprint, summary: dict[str, Any] | None = None) -> None:
        self.blueprint, self.summary, self._law = blueprint, summary or {}, blueprint.law()
        self.kind, self.model, self.task = blueprint.kind, blueprint.model, blueprint.asked.task
        self.channels = Channels((*self.model.ports.outputs, *blueprint.plant.disturbances))
        self.sensors: list[str] = self.channels.names
        self.commands, self.tracked = self.task.command_names, list(self.task.tracked)
        self.dt, self._measured = self.model.ports.dt, np.empty(len(self.channels))
        self._outputs, self._disturbances = np.split(self._measured, [len(self.model.ports.outputs)])
        # A trial step loads all compiled code, so that the first real one does not have to wait for it.
        self.reset(idle := self._law.screen.ranges.idle_commands)
        self.step(self.channels.array("nominal"), self.task.references.low)
        self.reset(idle)

    @property
    def context(self) -> Context | None:
        return getattr(self._law, "context", None)

    def reset(self, commands: ArrayLike) -> None:
        """Begin an episode, in which ``commands`` are being applied."""
        self._law.reset(commands)
        self.degraded = False

    def step(
        self,
        measurements: ArrayLike,
        setpoint: ArrayLike,
        context: Context | None = None,
        *,
        flag: bool = False,
        future: ArrayLike | None = None,
    ) -> np.ndarray:
        """The commands until the next sample. A missing measurement is NaN.

        Args:
            context: Not used, since it has its own monitor.
            flag: Whether something outside has seen a fault.
            future: The set points of the next samples, as rows, if they are known. A PI does without.
        """
        law = self._law
        take_vector(self._measured, measurements, "measurements", self.sensors)
        if isinstance(law, MonitoredMpc):
            law.inform(self._disturbances, bool(flag), future)
        commands = law.step(self._outputs, setpoint)
        self.degraded = law.degraded
        return commands

    def pack(self) -> Packed:
        """JSON values and arrays; `unpack_controller` undoes it."""
        plan = self.blueprint
        header = {"kind": plan.kind, "task": plan.asked.tables(), "summary": self.summary}
        header |= {name: (part := getattr(plan, name)) and asdict(part) for name in ("tuning", "gains")}
        embed(packed := (header, dict[str, np.ndarray]()), "model", MODEL_FORMAT, self.model.pack())
        return packed

    def save(self, path: PathLike) -> None:
        """Write a self-contained controller file, atomically."""
        save_arrays(path, "controller", CONTROLLER_FORMAT, *self.pack())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new controller of the same design, and needs a `reset`."""
        return type(self), (self.blueprint, self.summary)

    def __repr__(self) -> str:
        commands, tracked = ", ".join(self.commands), ", ".join(self.tracked)
        return f"<{self.kind} controller: {commands} -> {tracked}; {len(self.sensors)} sensors, dt {self.dt:g} s>"


def load_controller(path: PathLike, *, function: Any = None) -> DesignedController:
    """Open a controller file. One on a grey box of your own needs its step ``function`` again."""
    packed = header, _ = load_arrays(path, "controller", CONTROLLER_FORMAT)
    with reading(path, "controller"):
        if header["kind"] not in KINDS:
            raise NewerPartError(f"It holds a '{header['kind']}', which this one lacks. Upgrade lumen_id.")
        blueprint = Blueprint(
            kind=header["kind"],
            asked=Specification.load(header["task"]),
            model=unpack_model(*embedded(packed, "model", MODEL_FORMAT), function=function),
            tuning=header["tuning"] and Tuning(**header["tuning"]),
            gains=header["gains"] and PIGains.from_json(header["gains"]),
        )
        return DesignedController(blueprint, header["summary"])
