"""A tracking task: what may be commanded, what must follow its set point, and within which limits."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from lumen_id._arguments import LARGEST, instance, listed, name_list, number, store
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._task._references import References

MAX_STEPS = 1_000_000  # of an episode


@dataclass(frozen=True)
class Command:
    """An input that a controller sets, and its bounds."""

    name: str
    low: float
    high: float

    def __post_init__(self) -> None:
        low, high = (
            number(f"Each of the bounds of command '{self.name}'", end) for end in (self.low, self.high)
        )
        if not low < high:
            raise LumenError(
                f"Command '{self.name}' needs finite bounds with low < high, not {low} to {high}."
            )


@dataclass(frozen=True)
class Limit:
    """Bounds on an output's true value.

    Each step beyond an ``enforced`` limit costs ``penalty`` in reward. Other limits are only reported.
    None leaves a side open.
    """

    name: str
    low: float = -np.inf
    high: float = np.inf
    penalty: float = 0.5
    enforced: bool = True

    def __post_init__(self) -> None:
        what = f"A limit on '{self.name}'"
        store(self, low=_bound(what, self.low, -1), high=_bound(what, self.high, 1))
        number(f"The penalty on '{self.name}'", self.penalty)
        if not self.low < self.high:
            raise LumenError(f"The limit on '{self.name}' needs low < high, not {self.low} and {self.high}.")

    def margin(self, value: Any) -> Any:
        """The distance to the nearer bound, as a share of that bound. It is negative beyond the limit."""
        return np.minimum((value - self.low) / _size(self.low), (self.high - value) / _size(self.high))


def _bound(what: str, value: Any, sign: int) -> float:
    """A lower (``sign`` -1) or upper bound. None, or a number beyond any other, leaves that side open."""
    if value is None or (issubclass(type(value), Real) and sign * value >= LARGEST):
        return sign * np.inf
    return number(what, value)


def _size(bound: float) -> float:
    return abs(bound) if 0 < abs(bound) < np.inf else 1.0


@dataclass(frozen=True)
class Reward:
    """The reward of one step, on the true outputs. The defaults give DLR's.

    It is the sum of ``exp(-sharpness * |y - ref| / |ref|) - 1`` over the tracked outputs, less the penalty
    of each broken limit. Where an output's set points can reach zero, half their range stands for ``|ref|``.

    Attributes:
        travel: The cost per unit of summed command change. DLR's hardware controller used 5.
        economy: The cost per unit of the output that the task minimises. DLR's study used 0.3.
        shutdown: The cost of a shutdown, so that ending an episode is no way out of it.
    """

    sharpness: float = 12.0
    travel: float = 0.0
    economy: float = 0.0
    shutdown: float = 200.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            number(f"The reward's {name}", value)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a controller is asked to do. It holds nothing of the plant, so any controller may see it.

    Attributes:
        tracked: The outputs that have set points.
        references: How those set points are drawn.
        shutdown: Red lines. Crossing one ends the episode.
        minimise: An output to keep low with whatever freedom the commands leave.
        duration: Of an episode, in seconds.
    """

    commands: tuple[Command, ...]
    tracked: tuple[str, ...]
    references: References
    limits: tuple[Limit, ...] = ()
    shutdown: tuple[Limit, ...] = ()
    minimise: str | None = None
    duration: float = 30.0

    def __post_init__(self) -> None:
        store(self, tracked=tuple(name_list(self.tracked)))
        for name, kind in (("commands", Command), ("limits", Limit), ("shutdown", Limit)):
            parts = tuple(
                instance(f"Each of a task's {name}", part, kind) for part in listed(getattr(self, name))
            )
            store(self, **{name: parts})
        if not (self.commands and self.tracked and hasattr(self.references, "draw")):
            raise LumenError(
                "A task needs commands, tracked outputs, and references such as RandomReferences(low, high)."
            )
        if len(self.references.low) != len(self.tracked):
            raise LumenError(
                f"The task tracks {len(self.tracked)} outputs, but its references have "
                f"{len(self.references.low)}. Give one set point per tracked output."
            )
        if not number("The duration", self.duration) > 0:
            raise LumenError(f"The duration must be a positive number of seconds, not {self.duration}.")

    @property
    def command_names(self) -> list[str]:
        return [command.name for command in self.commands]

    @property
    def reference_names(self) -> list[str]:
        return [f"{name}_ref" for name in self.tracked]

    @property
    def low(self) -> np.ndarray:
        return np.array([command.low for command in self.commands], np.float64)

    @property
    def high(self) -> np.ndarray:
        return np.array([command.high for command in self.commands], np.float64)

    @property
    def enforced(self) -> tuple[Limit, ...]:
        return tuple(limit for limit in self.limits if limit.enforced)

    def tracked_among(self, outputs: list[str], what: str = "model output") -> list[int]:
        """Where each tracked output is among ``outputs``."""
        for name in self.tracked:
            check_choice(what, name, outputs)
        return [outputs.index(name) for name in self.tracked]

    def error_units(self, setpoints: np.ndarray) -> np.ndarray:
        """What an error of 100 % is: the set point, or half its range where that range includes zero."""
        low, high = np.array([self.references.low, self.references.high], np.float64)
        return np.where(low * high > 0, np.abs(setpoints), np.where(high > low, (high - low) / 2, 1.0))

    def sample_times(self, dt: float) -> np.ndarray:
        """The times of an episode's samples, both ends included."""
        steps = round(self.duration / dt)
        if not 1 <= steps <= MAX_STEPS:
            raise LumenError(
                f"An episode of {self.duration:g} s has {steps:.7g} steps. Choose {dt:g} to {MAX_STEPS * dt:g} s."
            )
        return dt * np.arange(steps + 1)

    def watching(self, outputs: Collection[str]) -> Self:
        """This task with only those limits, and that output to minimise, which are among ``outputs``."""
        limits = tuple(limit for limit in self.limits if limit.name in outputs)
        return replace(self, limits=limits, minimise=self.minimise if self.minimise in outputs else None)
