"""The controller interface, and all that a controller is told about its plant."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError
from lumen_id.control._task._references import RandomReferences
from lumen_id.control._task._task import Task
from lumen_id.models import Channels, Model

if TYPE_CHECKING:
    from lumen_id.control._mpc._planner import MpcSettings
    from lumen_id.control._pi._pi import PIGains
    from lumen_id.diagnosis import Context, Diagnoser
    from lumen_id.estimators import Noise


class Controller(ABC):
    """Turns measurements, the present set point and the monitor's context into commands.

    Any object with a `step` serves as a controller. Arrays are in the plant's units.

    Attributes:
        sensors: The measurements that `step` takes, in order. None is all that the plant has.
        diagnoser: If set, the loop runs a monitor on it and passes its context. Otherwise that is None.
        degraded: Raised while the set points cannot all be met, and while the controller is blind: it has
            no believable reading of a tracked output, or no believable set point.
    """

    sensors: Sequence[str] | None = None
    diagnoser: "Diagnoser | None" = None
    degraded: bool = False

    def reset(self, commands: ArrayLike) -> None:  # noqa: B027
        """Take charge of a plant to which ``commands`` are being applied."""

    @abstractmethod
    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: "Context | None" = None
    ) -> np.ndarray:
        """The commands until the next sample. A missing measurement is NaN."""


class Knowledge(Protocol):
    """What has been learned from a plant's logs. Each part may be fitted when it is first used."""

    @property
    def model(self) -> Model: ...

    @property
    def diagnoser(self) -> "Diagnoser": ...

    @property
    def gains(self) -> "PIGains": ...

    @property
    def settings(self) -> "MpcSettings": ...

    @property
    def noise(self) -> "Noise | None": ...


@dataclass(frozen=True, kw_only=True)
class Briefing:
    """What a controller is built from. It holds nothing of the true plant.

    Attributes:
        task: Its set points are reduced to their range, since a fixed profile would reveal the future.
        dt: The sample time, in seconds.
        sensors: The plant's measurements.
    """

    task: Task
    dt: float
    sensors: Channels
    knowledge: Knowledge

    def __post_init__(self) -> None:
        box = RandomReferences(tuple(self.task.references.low), tuple(self.task.references.high))
        object.__setattr__(self, "task", replace(self.task, references=box))

    @property
    def model(self) -> Model:
        """A model learned from the plant's logs."""
        return self.knowledge.model

    @property
    def diagnoser(self) -> "Diagnoser":
        """A diagnoser on that model."""
        return self.knowledge.diagnoser

    @property
    def gains(self) -> "PIGains":
        """Tuned gains for `PI`."""
        return self.knowledge.gains

    @property
    def settings(self) -> "MpcSettings":
        """The settings that every MPC shares on this plant."""
        return self.knowledge.settings

    @property
    def noise(self) -> "Noise | None":
        """Tuned noise levels for the filter of `Mpc`, or None for its default."""
        return self.knowledge.noise


def take_vector(target: np.ndarray, values: ArrayLike, what: str, names: Sequence[str]) -> None:
    """Copy one number per name into ``target``."""
    try:
        if (values.size if type(values) is np.ndarray else np.size(values)) == len(target):
            target[:] = values
            return
    except (TypeError, ValueError, OverflowError):
        pass
    raise LumenError(f"The {what} must be one number each for {', '.join(names)}, not {values!r:.200}.")
