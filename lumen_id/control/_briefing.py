"""All that a controller is told about its plant, and the built-in controllers made from that."""

from dataclasses import dataclass, replace
from typing import Any

from lumen_id import diagnosis
from lumen_id._arguments import store
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.control._design._controller import DesignedController, load_controller
from lumen_id.control._mpc._mpc import AdaptiveMpc, Mpc, ScenarioMpc
from lumen_id.control._mpc._settings import MpcSettings
from lumen_id.control._pi._pi import PI, PIGains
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

    @property
    def gains(self) -> PIGains:
        """Tuned gains for `PI`."""
        return self.knowledge.gains

    @property
    def settings(self) -> MpcSettings:
        """The settings that every MPC shares on this plant."""
        return self.knowledge.settings

    @property
    def noise(self) -> Noise | None:
        """Tuned noise levels for the filter of `Mpc`, or None for its default."""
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


def pi(told: Briefing) -> PI:
    return PI(told.model, told.task, gains=told.gains)


def mpc(told: Briefing) -> Mpc:
    return Mpc(told.model, _predicted(told), settings=told.settings, noise=told.noise)


def adaptive_mpc(told: Briefing) -> AdaptiveMpc:
    return AdaptiveMpc(told.diagnoser, _predicted(told), settings=told.settings)


def scenario_mpc(told: Briefing) -> ScenarioMpc:
    return ScenarioMpc(told.diagnoser, _predicted(told), settings=told.settings)


def _predicted(told: Briefing) -> Task:
    """An MPC keeps only the limits that its model predicts. An evaluation still scores them all."""
    return told.task.watching(told.model.ports.outputs.names)
