"""Remaining life as a distribution, and the limits that end a life."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import Data, channel_matrix, channel_name, describe
from lumen_id.estimators._tracking._signals import one_run

DRAWS = 4000
_REMOTE = 1e6  # a limit this many times a history's largest value away is in other units

Limits = Mapping[str, float | tuple[float | None, float | None] | None]


@dataclass(frozen=True)
class RemainingLife:
    """How much longer one unit lasts, on the clock of its history's ``time``.

    Attributes:
        age: The time at the end of the history.
        samples: Equally likely remaining lives, sorted. Infinity means that the limit is not in sight.
        by_limit: The distribution for each limit taken alone. Empty for a fleet's prediction.
        forecast: Each limited factor's ``quantile`` by future ``time``. None for a fleet's.
    """

    age: float
    samples: np.ndarray = field(repr=False)
    by_limit: Mapping[str, "RemainingLife"] = field(default_factory=dict, repr=False)
    forecast: xr.Dataset | None = field(default=None, repr=False)

    @property
    def median(self) -> float:
        return self.quantile(0.5)

    def quantile(self, share: float) -> float:
        """The remaining life that this share of the outcomes falls short of."""
        if not (isinstance(share, Real) and 0 <= float(share) <= 1):
            raise LumenError(f"A quantile lies between 0 and 1, not at {share}.")
        return float(np.quantile(self.samples, share, method="inverted_cdf"))

    def interval(self, level: float = 0.9) -> tuple[float, float]:
        """The central interval that holds the remaining life with probability ``level``."""
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise LumenError(f"The level of an interval lies between 0 and 1, such as 0.9, not at {level}.")
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def mean(self, *, cap: float | None = np.inf) -> float:
        """The expected remaining life, counting any longer life as ``cap``."""
        return float(np.minimum(self.samples, np.inf if cap is None else cap).mean())

    def probability_within(self, time: float) -> float:
        """The probability that life ends within this much further ``time``."""
        return float((self.samples <= time).mean())

    def to_json(self) -> dict[str, Any]:
        low, high = self.interval()
        return {
            "median": self.median,
            "low": low,
            "high": high,
            "probability_reached": self.probability_within(0),
            "probability_not_in_sight": float(np.isinf(self.samples).mean()),
        }


class Margin(NamedTuple):
    """One factor's distance from its limit, positive on the healthy side: ``sign * (factor - limit)``."""

    ages: np.ndarray
    values: np.ndarray
    deviations: np.ndarray | None
    sign: float


def as_limits(limits: Limits | None) -> dict[str, float]:
    """The value at which life ends, by factor. ``None`` is no limit, and a range may have one closed end."""
    if not isinstance(limits, Mapping | None):
        raise LumenError(f"Give limits by factor, as in limits={{'eta': 0.85}}, not as {limits!r:.60}.")
    values: dict[str, float] = {}
    for name, limit in (limits or {}).items():
        ends = limit if isinstance(limit, tuple | list) else [limit]
        closed = [
            end for end in ends if end is not None and not (len(ends) == 2 and end in (-np.inf, np.inf))
        ]
        if len(closed) > 1 or not all(isinstance(end, Real) and np.isfinite(float(end)) for end in closed):
            raise LumenError(
                f"The limit of '{name}' is {limit!r:.60}. Give the one value at which the part is worn out."
            )
        values |= {str(name): float(end) for end in closed}
    return values


def margin(history: xr.Dataset, factor: str, limit: float) -> Margin:
    """The healthy side is that of the factor's ``nominal`` attribute, or else that of its first value."""
    name = channel_name(history, factor)
    values = channel_matrix(history, [name])[:, 0]
    known = np.isfinite(values)
    if not known.any():
        raise LumenError(f"'{name}' has no values in {describe(history)}. Use a history that records it.")
    healthy = history[name].attrs.get("nominal", values[known][0])
    if not 0 < abs(limit - healthy) < _REMOTE * (np.abs(values[known]).max() or np.inf):
        raise LumenError(
            f"The limit of '{name}' is {limit:g}, and its healthy value {healthy:g}. "
            "Give the value at which the part is worn out."
        )
    deviations = channel_matrix(history, [f"{name}_std"])[known, 0] if f"{name}_std" in history else None
    if deviations is not None and not (deviations > 0).all():
        deviations = None
    sign = float(np.sign(healthy - limit))
    return Margin(history["time"].values[known], sign * (values[known] - limit), deviations, sign)


def one_history(data: Data) -> xr.Dataset:
    return one_run(
        data, "Remaining life", "Give one unit's history, or join its firings with health_history."
    )
