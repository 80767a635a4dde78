"""Set points over time: fixed profiles, and random steps and ramps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lumen_id._arguments import listed, number, store
from lumen_id._compiled import inline
from lumen_id._errors import LumenError

_ALONG = np.linspace(0, 1, 33)[:, None]  # the shares of a ramp at which it must be inside the region


class References(Protocol):
    """A source of set points, which lie between ``low`` and ``high``."""

    @property
    def low(self) -> Sequence[float]: ...

    @property
    def high(self) -> Sequence[float]: ...

    def draw(self, rng: np.random.Generator, time: np.ndarray) -> np.ndarray:
        """The set points at each time, samples by tracked outputs."""
        ...


@dataclass(frozen=True)
class Profile:
    """Set points that run straight from one row of ``values`` to the next. A repeated time is a step."""

    times: Sequence[float]
    values: Sequence[Sequence[float]]

    def __post_init__(self) -> None:
        rows = [tuple(number("A set point", value) for value in listed(row)) for row in listed(self.values)]
        store(
            self,
            times=tuple(number("A profile's time", time) for time in listed(self.times)),
            values=tuple(rows),
        )
        if len(set(map(len, rows))) != 1 or len(rows) != len(self.times):
            raise LumenError("A profile needs one row of finite set points for each of its times.")
        if not (np.diff(self.times) >= 0).all():
            raise LumenError("A profile's times must not decrease. Repeat a time to make a step.")

    @property
    def low(self) -> Sequence[float]:
        return np.min(self.values, axis=0).tolist()

    @property
    def high(self) -> Sequence[float]:
        return np.max(self.values, axis=0).tolist()

    def draw(self, rng: np.random.Generator, time: np.ndarray) -> np.ndarray:
        return interpolate(time, self.times, self.values)


def interpolate(time: np.ndarray, times: Sequence[float], values: Sequence[Sequence[float]]) -> np.ndarray:
    """Straight lines through the rows of ``values``. A sample that falls on a step takes the new value."""
    late = time + 1e-9
    return np.column_stack([np.interp(late, times, column) for column in zip(*values, strict=True)])


@dataclass(frozen=True, eq=False)
class RandomReferences:
    """Holds, then a step or a ramp to a uniform target. A longer episode continues a shorter one.

    Attributes:
        region: Which cells of an even grid from ``low`` to ``high`` may hold a set point. The default is all.
        hold, ramp: The ranges of their lengths, in seconds.
        step_share: The share of the moves that are steps.
        keep_share: The chance that a move leaves an output's set point as it is.
    """

    low: Sequence[float]
    high: Sequence[float]
    region: np.ndarray | None = None
    hold: tuple[float, float] = (2.5, 6.0)
    ramp: tuple[float, float] = (1.0, 5.0)
    step_share: float = 0.4
    keep_share: float = 0.25

    def __post_init__(self) -> None:
        for name in ("low", "high", "hold", "ramp"):
            values = tuple(
                number(f"The set points' '{name}'", value) for value in listed(getattr(self, name))
            )
            store(self, **{name: values * 2 if name in ("hold", "ramp") and len(values) == 1 else values})
        if len(self.low) != len(self.high) or not np.all(np.less_equal(self.low, self.high)):
            raise LumenError(f"Set points need low <= high for each output, not {self.low} and {self.high}.")
        if self.region is not None and (self.region.ndim != len(self.low) or not self.region.any()):
            raise LumenError("The region of set points needs one axis per output and at least one open cell.")
        if not (
            len(self.hold) == len(self.ramp) == 2
            and 0 < self.hold[0] <= self.hold[1]
            and 0 <= self.ramp[0] <= self.ramp[1]
        ):
            raise LumenError("Holds must be longer than 0 s and ramps at least 0 s, each as (least, most).")

    def draw(self, rng: np.random.Generator, time: np.ndarray) -> np.ndarray:
        times, shares = [0.0], [self._target(rng, None)]
        while times[-1] <= time[-1]:
            hold, kind, ramp = rng.random(3).tolist()
            start = times[-1] + self.hold[0] + hold * (self.hold[1] - self.hold[0])
            length = 0.0 if kind < self.step_share else self.ramp[0] + ramp * (self.ramp[1] - self.ramp[0])
            times += [start, start + length]
            shares += [shares[-1], self._target(rng, shares[-1])]
        return self.low + np.subtract(self.high, self.low) * interpolate(time, times, shares)

    def _target(self, rng: np.random.Generator, present: list[float] | None) -> list[float]:
        """The next set point, as shares of the ranges. The way there stays inside the region."""
        n = len(self.low)
        while True:
            draws = rng.random(2 * n).tolist()
            start = present or draws[:n]
            target = [start[i] if draws[n + i] < self.keep_share else draws[i] for i in range(n)]
            if self.region is None:
                return target
            ends = zip(start, target, self.region.shape, strict=True)
            if self.region[
                tuple(slice(int(min(a, b) * n), int(max(a, b) * n) + 1) for a, b, n in ends)
            ].all():
                return target
            path = np.add(start, _ALONG * np.subtract(target, start))
            if self.region[tuple((path * self.region.shape).astype(np.intp).T)].all():
                return target


@dataclass(frozen=True)
class Narrowed:
    """Set points drawn towards the middle of their range. Of their distance, ``shares`` remain at ``times``."""

    references: References
    shares: Sequence[float]
    times: Sequence[float] = (0.0,)

    low = property(lambda self: self.references.low)
    high = property(lambda self: self.references.high)

    def draw(self, rng: np.random.Generator, time: np.ndarray) -> np.ndarray:
        middle, share = np.add(self.low, self.high) / 2, np.interp(time, self.times, self.shares)
        return middle + share[:, None] * (self.references.draw(rng, time) - middle)


@inline
def ramp_slope(change: float, before: float) -> float:
    """A set point's slope from its last two changes, by the minmod limiter. One alone is a step, and has none."""
    return 0.0 if change * before <= 0.0 else change if abs(change) < abs(before) else before
