"""Health over a series of firings, and the life that remains."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError, check_choice
from lumen_id._progress import log
from lumen_id.datasets import Data, make_run, read
from lumen_id.datasets._run import pick
from lumen_id.estimators._filter import with_factors
from lumen_id.estimators._life_fleet import Fleet
from lumen_id.estimators._life_remaining import RemainingLife
from lumen_id.estimators._life_trend import remaining_life
from lumen_id.estimators._noise import default_noise
from lumen_id.estimators._separability import unobserved
from lumen_id.estimators._track import Tracker
from lumen_id.models import Model

CLOCKS = ("seconds", "firings")
# Samples between the points of a history. The tracker's estimates are near copies over shorter spans.
_SPACING = 100
_FEWEST_POINTS = 12
# How far a factor may move while the plant is off, as a share of its typical deviation.
_BETWEEN_FIRINGS = 0.2


@dataclass(frozen=True)
class Life:
    """A unit's health ``history``, as `health_history` gives it, and its ``remaining`` life on that clock."""

    history: xr.Dataset
    limits: dict[str, float]
    remaining: RemainingLife

    @property
    def clock(self) -> str:
        return self.history.attrs["clock"]

    @property
    def firings(self) -> list[dict[str, Any]]:
        """Each firing's ``name``, ``duration_s``, ``jumps``, and its last ``health`` and ``health_std``."""
        return json.loads(self.history.attrs["firings"])

    @property
    def skipped(self) -> list[str]:
        """A message for each firing that could not be tracked."""
        return json.loads(self.history.attrs["skipped"])

    @property
    def firing_length(self) -> float:
        """The mean length of a firing, on the history's clock."""
        return (
            1.0 if self.clock == "firings" else self.remaining.age / (len(self.firings) + len(self.skipped))
        )

    @property
    def inseparable(self) -> list[list[str]]:
        """The groups, with a limited factor in them, that the last firing could not tell apart."""
        groups = json.loads(self.history.attrs["inseparable"])
        return [group for group in groups if self.limits.keys() & group]

    def to_json(self) -> dict[str, Any]:
        last, remaining = self.firings[-1], self.remaining
        in_firings = RemainingLife(len(self.firings), remaining.samples / self.firing_length)
        return {
            "clock": self.clock,
            "age": remaining.age,
            "remaining": remaining.to_json(),
            "remaining_firings": in_firings.to_json(),
            "limits": {
                name: {"limit": limit, "health": last["health"][name], "health_std": last["health_std"][name]}
                | ({"remaining": remaining.by_limit[name].to_json()} if remaining.by_limit else {})
                for name, limit in self.limits.items()
            },
            "inseparable": self.inseparable,
            "firings": self.firings,
            "skipped": self.skipped,
        }


def life(
    model: Model,
    data: Data,
    *,
    limits: Mapping[str, float] | None = None,
    fleet: Fleet | None = None,
    clock: str = "seconds",
    factors: str = "auto",
    seed: int = 0,
) -> Life:
    """Track one unit's health through its firings, oldest first, and predict when it reaches a limit.

    Args:
        limits: The value of each health factor at which life ends. The default is the fleet's.
        fleet: Like units' histories, on the same clock. Without it the unit's own trend is extended.
        clock, factors: As for `health_history`.
        seed: For the drawn futures.
    """
    known = with_factors(model, factors).ports.health.names
    own, fleets = (
        {pick(name, known, "the tracked health factors"): float(value) for name, value in group.items()}
        for group in (limits or {}, fleet.limits if fleet else {})
    )
    if fleet and own and own != fleets:
        raise LumenError(f"The fleet was fitted with the limits {fleets}, not {own}. Fit it with these.")
    if not (own or fleet):
        raise LumenError(f"Life needs a limit on one of {', '.join(known)}, or a fleet.")
    history, chosen = health_history(model, data, clock=clock, factors=factors), own or fleets
    if hidden := [name for name in chosen if name in json.loads(history.attrs["unobserved"])]:
        raise LumenError(
            f"These firings do not show {', '.join(hidden)}, so its life cannot be told. Limit another "
            "factor, or use a model with a sensor that it affects."
        )
    remaining = fleet.remaining_life(history) if fleet else remaining_life(history, limits=chosen, seed=seed)
    return Life(history, chosen, remaining)


def health_history(
    model: Model, data: Data, *, clock: str = "seconds", factors: str = "auto", name: str = "history"
) -> xr.Dataset:
    """One unit's health through its firings, oldest first. Each firing starts from the last one's estimate.

    A firing that cannot be tracked is reported, and counts towards the age with its health missing.

    Args:
        clock: What wears the unit. With ``"seconds"``, ``time`` is the firing time so far, and there is a
            point every 100 samples. With ``"firings"`` it counts firings, with a point at the end of each.
        factors: What to track, as for `track`.
        name: The unit's name.

    Returns:
        A run with ``FACTOR`` and ``FACTOR_std`` for each factor, and the name of the ``firing``.
    """
    check_choice("clock", clock, CLOCKS)
    tracked, runs = with_factors(model, factors), read(data)
    channels, dt = tracked.ports.health, model.ports.dt
    columns = [channel.name + suffix for suffix in ("", "_std") for channel in channels]
    lengths = [max(1, round(_duration(run) / dt)) for run in runs]
    ends = np.cumsum(lengths)
    spacing = int(np.clip(ends[-1] // _FEWEST_POINTS, 1, _SPACING))
    points = ends - 1 if clock == "firings" else np.arange((ends[-1] - 1) % spacing, ends[-1], spacing)
    owner = np.searchsorted(ends, points, side="right")

    values = np.full((len(points), len(columns)), np.nan)
    track, firings, skipped, carried = Tracker(model, factors=factors), [], [], None
    for number, run in enumerate(runs):
        try:
            health = track(run, carried)
        except LumenError as error:
            skipped.append(str(error))
            continue
        table = np.column_stack([health.variables[column].values for column in columns])
        rows = slice(*np.searchsorted(owner, [number, number + 1]))
        # The tracker takes a while to settle, so a point at the start of a firing is read a little later.
        samples = np.maximum(points[rows] - ends[number] + lengths[number], spacing - 1)
        values[rows] = table[np.minimum(samples, len(table) - 1)]
        mean, deviation = table[-1].reshape(2, -1)
        allowance = np.hypot(deviation, _BETWEEN_FIRINGS * channels.array("scale"))
        carried = dict(zip(channels.names, zip(mean, allowance, strict=True), strict=True))
        inseparable = health.attrs["inseparable"]
        firings.append(
            {
                "name": run.attrs["name"],
                "duration_s": round(lengths[number] * dt, 9),
                "health": dict(zip(channels.names, mean.tolist(), strict=True)),
                "health_std": dict(zip(channels.names, deviation.tolist(), strict=True)),
                "jumps": json.loads(health.attrs["jumps"]),
            }
        )
    if not firings:
        raise LumenError(skipped[0])
    for message in skipped:
        log.warning(f"Not tracked: {message}")

    best = np.min([list(firing["health_std"].values()) for firing in firings], axis=0)
    hidden = unobserved(channels.names, best, np.sqrt(default_noise(tracked).health_start))
    found = {"firings": firings, "skipped": skipped, "unobserved": hidden}
    history = make_run(
        owner + 1 if clock == "firings" else np.round((points + 1) * dt, 9),
        dict(zip(columns, values.T, strict=True)) | {"firing": np.array(runs.names)[owner]},
        name=name,
        units=dict(zip(columns, 2 * channels.units, strict=True)),
        metadata={"clock": clock, "inseparable": inseparable} | {k: json.dumps(v) for k, v in found.items()},
    )
    for channel in channels:
        history[channel.name].attrs["nominal"] = channel.nominal
    return history


def _duration(run: xr.Dataset) -> float:
    time = run.variables["time"].values
    return float(time[-1] - time[0]) * len(time) / max(len(time) - 1, 1)
