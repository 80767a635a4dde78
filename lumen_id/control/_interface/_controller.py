"""The controller interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from lumen_id import diagnosis
from lumen_id._errors import LumenError
from lumen_id.diagnosis import Context


class Controller(ABC):
    """Turns measurements, the present set point and the monitor's context into commands.

    Any object with a `step` serves as a controller. Arrays are in the plant's units.

    Attributes:
        sensors: The measurements that `step` takes, in order. None is all that the plant has.
        diagnoser: If set, the loop runs a monitor on it and passes its context. Otherwise that is None.
        informed: Whether `step` also takes the plant's ``flag`` and the ``future`` set points, by name.
        degraded: Raised while the set points cannot all be met, and while the controller is blind: it has
            no believable reading of a tracked output, or no believable set point.
    """

    sensors: Sequence[str] | None = None
    diagnoser: "diagnosis.Diagnoser | None" = None
    informed: bool = False
    degraded: bool = False

    def reset(self, commands: ArrayLike) -> None:  # noqa: B027
        """Take charge of a plant to which ``commands`` are being applied."""

    @abstractmethod
    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: Context | None = None
    ) -> np.ndarray:
        """The commands until the next sample. A missing measurement is NaN."""


def is_blind(context: Context) -> bool:
    """Whether the context rests on no reading at all."""
    return True not in context.usable_sensors.tolist()


def take_vector(target: np.ndarray, values: ArrayLike, what: str, names: Sequence[str]) -> None:
    """Copy one number per name into ``target``."""
    try:
        if (values.size if type(values) is np.ndarray else np.size(values)) == len(target):
            target[:] = values
            return
    except (TypeError, ValueError, OverflowError):
        pass
    raise LumenError(f"The {what} must be one number each for {', '.join(names)}, not {values!r:.200}.")
