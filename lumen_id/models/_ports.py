"""What a model knows about its signals: names, units, dead times, ranges and noise."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from lumen_id._errors import LumenError

MAX_DELAY = 2000  # samples
_MARGIN = 0.05  # of a training range: how far beyond it a model is still trusted
_BESIDE = (
    "filtering",
    "offset",
)  # stored beside the channels, where a release that does not know them passes over


@dataclass(frozen=True, kw_only=True)
class Channel:
    """One input or output. Values are in ``unit``.

    Attributes:
        delay: Dead time, in whole samples.
        nominal: A typical value. For a health input, that of the healthy plant.
        scale: A typical deviation from it: the standard deviation of the training data.
        low, high: The range that the training data covered.
        noise: For an output, the standard deviation of the sensor's white noise.
        error: For an output, the standard deviation of the model's own, slowly varying error.
        error_time: The correlation time of that error, in seconds.
        offset: For an output, the standard deviation of an error that lasts for a whole run.
        filtering: How resampling had filtered the training logs: ``causal``, ``centred`` or
            ``none``. Other logs are made like them, unless this is empty.
    """

    name: str
    unit: str = ""
    delay: int = 0
    nominal: float = 0.0
    scale: float = 1.0
    low: float = -np.inf
    high: float = np.inf
    noise: float = 0.0
    error: float = 0.0
    error_time: float = 0.0
    offset: float = 0.0
    filtering: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.delay <= MAX_DELAY:
            raise LumenError(
                f"The dead time of '{self.name}' must be 0 to {MAX_DELAY} samples, not {self.delay}."
            )


class Channels(tuple[Channel, ...]):
    """A tuple of channels, with their fields as lists and arrays."""

    @property
    def names(self) -> list[str]:
        return [channel.name for channel in self]

    @property
    def units(self) -> list[str]:
        return [channel.unit for channel in self]

    @property
    def delays(self) -> np.ndarray:
        return np.array([channel.delay for channel in self], np.int64)

    def array(self, field: str) -> np.ndarray:
        """One numeric field of every channel, such as ``"nominal"``."""
        return np.array([getattr(channel, field) for channel in self], np.float64)

    def excess(self, values: np.ndarray) -> np.ndarray:
        """How far values lie beyond their training range and a margin, in standard deviations. Negative inside."""
        low, high = self.array("low"), self.array("high")
        margin = _MARGIN * np.where(np.isfinite(high - low), high - low, 0.0)
        return np.maximum(low - margin - values, values - high - margin) / self.array("scale")


@dataclass(frozen=True, kw_only=True)
class Ports:
    """A model's signals and sample time ``dt``, in seconds.

    Health inputs are known in simulation and estimated in service. They have no dead time.
    """

    dt: float
    commands: Channels
    outputs: Channels
    health: Channels = Channels()  # noqa: RUF009

    @cached_property
    def inputs(self) -> Channels:
        """The commands, then the health inputs."""
        return Channels((*self.commands, *self.health))

    @cached_property
    def delays(self) -> np.ndarray:
        """The dead times of the inputs, then of the outputs."""
        return np.concatenate([self.inputs.delays, self.outputs.delays])

    def describe(self, inputs: np.ndarray) -> str:
        """An operating point, for messages."""
        return ", ".join(f"{name}={value:g}" for name, value in zip(self.inputs.names, inputs, strict=True))

    def to_json(self) -> dict[str, Any]:
        groups = {"commands": self.commands, "outputs": self.outputs, "health": self.health}
        stored = {name: [asdict(c) for c in group] for name, group in groups.items()}
        channels = [c for group in stored.values() for c in group]
        beside = {field: {c["name"]: value for c in channels if (value := c.pop(field))} for field in _BESIDE}
        return {"dt": self.dt, **stored, **beside}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        def channel(own: dict[str, Any]) -> Channel:
            name = own["name"]
            return Channel(**own, **{f: stored[f][name] for f in _BESIDE if name in stored.get(f, {})})

        groups = {group: Channels(map(channel, stored[group])) for group in ("commands", "outputs", "health")}
        return cls(dt=stored["dt"], **groups)
