"""Faults of any plant: what goes wrong, when, and by how much."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lumen_id._arguments import name_list, number, store
from lumen_id._errors import LumenError, check_choice

# A faulty sensor reads ``gain * value + offset * nominal``. Each mode gives that gain and offset from the
# fault's present size and its age in seconds. A gain of NaN repeats the last reading.
SENSOR_MODES: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray | float, np.ndarray | float]]] = {
    "gain": lambda size, age: (1.0 + size, 0.0),
    "bias": lambda size, age: (1.0, size),
    "drift": lambda size, age: (1.0, size * age / 10.0),
    "frozen": lambda size, age: (np.nan, 0.0),
}
_LATEST = 1e9  # seconds, or 30 years: a time whose sample is still a 64-bit number


@dataclass(frozen=True)
class Fault:
    """One fault. It starts at ``onset`` and reaches ``size`` ``ramp`` seconds later.

    ``name`` is also its label, and is one of:

    - a health input of the model, which becomes ``nominal + size``;
    - ``stuck_NAME``: the command ``u_NAME`` or ``NAME`` no longer has any effect;
    - ``sensor_CHANNEL``, in one ``mode``: ``gain`` (times ``1 + size``), ``bias`` (plus ``size`` times the
      channel's nominal value), ``drift`` (that bias anew every 10 s) or ``frozen``.
    """

    name: str
    size: float = 0.0
    onset: float = 0.0
    ramp: float = 0.0
    mode: str = "gain"

    def __post_init__(self) -> None:
        check_choice("sensor fault mode", self.mode, SENSOR_MODES)
        number(f"The size of fault '{self.name}'", self.size)
        for name in ("onset", "ramp"):
            number(f"The {name} of fault '{self.name}', in seconds,", getattr(self, name), 0, _LATEST)

    @property
    def names(self) -> Sequence[str]:
        """As for a `FaultRange`."""
        return (self.name,)

    def first_sample(self, dt: float) -> int:
        return int(np.ceil(self.onset / dt - 1e-6))

    def course(self, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its size and its age at each time from the onset on."""
        age = np.maximum(time - self.onset, 0.0)
        return self.size * (np.minimum(age / self.ramp, 1.0) if self.ramp else np.ones(len(age))), age


@dataclass(frozen=True)
class FaultRange:
    """A kind of random fault: any of ``names``, sized ``low`` to ``high``, of either sign if ``signed``."""

    names: Sequence[str]
    low: float = 0.0
    high: float = 0.0
    mode: str = "gain"
    signed: bool = False
    ramp: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.names, str):
            store(self, names=(self.names,))
        for end in (self.low, self.high):
            number("The size of a random fault", end)
        if not name_list(self.names):
            raise LumenError(f"A fault range takes a list of fault names, not {self.names!r}.")


def draw_faults(
    faults: Sequence[Fault | FaultRange], rng: np.random.Generator, duration: float, share: float = 1.0
) -> tuple[Fault, ...]:
    """The given faults and, with chance ``share``, one from the ranges that starts in the middle third."""
    fixed = tuple(fault for fault in faults if isinstance(fault, Fault))
    kinds = [fault for fault in faults if isinstance(fault, FaultRange)]
    happens, pick, where, size, sign, onset = rng.random(6).tolist()
    if not kinds or happens >= share:
        return fixed
    kind = kinds[int(pick * len(kinds))]
    size = (kind.low + size * (kind.high - kind.low)) * (-1 if kind.signed and sign < 0.5 else 1)
    name = kind.names[int(where * len(kind.names))]
    return (*fixed, Fault(name, size, duration * (1 + onset) / 3, kind.ramp, kind.mode))
