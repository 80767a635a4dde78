"""All that a controller is told about its plant, and the built-in controllers made from that."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from lumen_id import diagnosis
from lumen_id._arguments import store
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.control._design._controller import DesignedController, load_controller
from lumen_id.control._mpc._settings import MpcSettings
from lumen_id.control._pi._pi import PIGains
from lumen_id.control._task._references import RandomReferences
from lumen_id.control._task._task import Task
from lumen_id.estimators import Noise
from lumen_id.models import Channels, Model


@dataclass(frozen=True, kw_only=True)
class Briefing:
    """What a controller is built from. It holds nothing of the true plant.

    Attributes:
        task: Its set points are reduced to their range, since a fixed profile would reveal the future.
        dt: The sample time, in seconds.
        sensors: The plant's measurements.
        knowledge: What was learned from its logs: the properties below, each perhaps fitted on first use.
    """

    task: Task
    dt: float
    sensors: Channels
    knowledge: Any

    def __post_init__(self) -> None:
        box = RandomReferences(tuple(self.task.references.low), tuple(self.task.references.high))
        store(self, task=replace(self.task, references=box))

    @property
    def model(self) -> Model:
        """A model learned from the plant's logs."""
        return self.knowledge.model

    @property
    def diagnoser(self) -> "diagnosis.Diagnoser":
        """A diagnoser on that model."""
        return self.knowledge.diagnoser

    def controller(self, kind: str = "adaptive-mpc") -> DesignedController:
        """A new controller, as `design` makes it from those logs."""
        return copy(self.knowledge.designed(kind))

    @property
    def gains(self) -> PIGains:
        """Those of the designed PI."""
        return self.knowledge.designed("pi").blueprint.gains

    @property
    def settings(self) -> MpcSettings:
        """Those of the designed MPC."""
        return self.knowledge.designed("mpc").blueprint.settings

    @property
    def noise(self) -> Noise:
        """Tuned noise levels for the filter of `Mpc`."""
        return self.knowledge.noise

    def check_suits(self, made: str, task: Task, dt: float, sensors: Channels, *, bounds: bool) -> None:
        """Refuse a stored controller that was ``made`` for another plant. Perhaps its ``bounds`` must agree too."""
        units = dict(zip(self.sensors.names, self.sensors.units, strict=True))
        checks = (
            ("the commands", *(own.commands if bounds else own.command_names for own in (task, self.task))),
            ("set points for", task.tracked, self.task.tracked),
            ("a sample time of", f"{dt:.6g} s", f"{self.dt:.6g} s"),
            *((f"the sensor {c.name} in", c.unit, units.get(c.name) or c.unit) for c in sensors if c.unit),
        )
        for what, own, found in checks:
            if own != found:
                raise LumenError(
                    f"{made} with {what} {own}, but this plant has {found}. Make it for this task and envelope."
                )


def stored_controller(path: PathLike, told: Briefing) -> DesignedController:
    """The controller of a file, checked against the plant that it is to run on."""
    own = load_controller(path)
    told.check_suits(f"The controller {path} was designed", own.task, own.dt, own.channels, bounds=False)
    return own


def pi(told: Briefing) -> DesignedController:
    return told.controller("pi")


def mpc(told: Briefing) -> DesignedController:
    return told.controller("mpc")


def adaptive_mpc(told: Briefing) -> DesignedController:
    return told.controller("adaptive-mpc")


def scenario_mpc(told: Briefing) -> DesignedController:
    return told.controller("scenario-mpc")
