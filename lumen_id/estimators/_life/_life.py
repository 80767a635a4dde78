"""Health over a series of firings, and the life that remains."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, opened
from lumen_id._display import Displayed
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id.datasets import Data, channels_with_role, make_run, read
from lumen_id.datasets.internal import pick
from lumen_id.estimators._filter._filter import with_factors
from lumen_id.estimators._filter._noise import default_noise
from lumen_id.estimators._life._fleet import Fleet, load_fleet
from lumen_id.estimators._life._metrics import metric_history
from lumen_id.estimators._life._order import ORDERS, Order, firing_order
from lumen_id.estimators._life._remaining import Limits, RemainingLife, as_limits, one_history
from lumen_id.estimators._life._trend import remaining_life
from lumen_id.estimators._tracking._separability import unobserved
from lumen_id.estimators._tracking._track import Tracker
from lumen_id.models import Channel, Model
from lumen_id.models.internal import as_model

CLOCKS = ("seconds", "firings")
# Samples between the points of a history. The tracker's estimates are near copies over shorter spans.
_SPACING = 100
_FEWEST_POINTS = 12
# How far a factor may move while the plant is off, as a share of its typical deviation.
_BETWEEN_FIRINGS = 0.2
# A limit may lie this many times as far from nominal as the training data went on that side.
_FURTHEST_LIMIT = 5.0
_LOPSIDED = 3.0  # a factor that went this many times as far to the other side only wears that way
_UNDECLARED = 4.0  # scales that stand for that distance where a model declares no range
RISK = 0.05  # a chance that is worth a warning


@dataclass(frozen=True)
class Life(Displayed):
    """A unit's health ``history``, as `health_history` gives it, and its ``remaining`` life on that clock."""

    history: xr.Dataset
    limits: dict[str, float]
    remaining: RemainingLife

    @property
    def clock(self) -> str:
        return self.history.attrs["clock"]

    @property
    def firings(self) -> list[dict[str, Any]]:
        """Each firing's ``name``, ``duration_s``, last ``health`` and ``health_std``, and what `track` found."""
        return json.loads(self.history.attrs["firings"])

    @property
    def skipped(self) -> list[str]:
        """A message for each firing that could not be tracked."""
        return json.loads(self.history.attrs["skipped"])

    @property
    def unread(self) -> list[str]:
        """A message for each log that could not be read."""
        return json.loads(self.history.attrs["unread"])

    @property
    def model_problems(self) -> list[str]:
        """What the fit found wrong with the model."""
        return json.loads(self.history.attrs["model_problems"])

    @property
    def order(self) -> dict[str, Any]:
        """The names of the ``firings`` in the order used, and the ``basis`` for it in words."""
        return json.loads(self.history.attrs["order"])

    @property
    def not_assessed(self) -> str:
        """Why the unit's present health is not known, or an empty text."""
        last = self.firings[-1]
        if last["name"] != self.order["firings"][-1]:
            return f"The last firing could not be tracked. {self.skipped[-1]}"
        if last["not_assessed"]:
            return f"The last firing, {last['name']}, does not show the unit's health. {last['not_assessed']}"
        return f"A log that may be the latest could not be read. {self.unread[0]}" if self.unread else ""

    @property
    def status(self) -> str:
        """``worn out``, ``at risk`` within the next firing, ``not assessed``, or ``good``."""
        reached, doubtful = self.remaining.probability_within(0), self.not_assessed
        if self.firings[-1]["extrapolated"] or (doubtful and reached < 1 - RISK):
            return "not assessed"
        if self.remaining.median == 0:
            return "worn out"
        return "good" if self.remaining.probability_within(self.firing_length) < RISK else "at risk"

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
            "status": self.status,
            "not_assessed": self.not_assessed,
            "model_problems": self.model_problems,
            "order": self.order,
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
            "unread": self.unread,
        }


def life(
    model: Model | PathLike | None,
    data: Data,
    *,
    limits: Limits | None = None,
    fleet: Fleet | PathLike | None = None,
    clock: str = "seconds",
    factors: str = "auto",
    order: str = "auto",
    seed: int = 0,
) -> Life:
    """Track one unit's health through its firings, and predict when it reaches a limit.

    Args:
        model: With None, ``data`` is the ``history`` of a `review`, and its metrics stand for the health factors.
        limits: The value of each health factor at which life ends. The default is the fleet's.
        fleet: Like units' histories, on the same clock. Without it the unit's own trend is extended.
        clock, factors, order: As for `health_history`.
        seed: For the drawn futures.
    """
    seed, fleet = as_seed(seed), None if fleet is None else opened(fleet, Fleet, load_fleet, "fleet")
    if model is None:
        table = one_history(data)
        known, where = channels_with_role(table, "sensor"), "the review's metrics"
    else:
        channels = with_factors(model := as_model(model), factors).ports.health
        known, where = channels.names, "the tracked health factors"
    own, fleets = (
        {pick(name, known, where): float(value) for name, value in group.items()}
        for group in (as_limits(limits), fleet.limits if fleet else {})
    )
    if fleet and own and own != fleets:
        raise LumenError(f"The fleet was fitted with the limits {fleets}, not {own}. Fit it with these.")
    if not (own or fleet):
        raise LumenError(f"Life needs a limit on one of {', '.join(known)}, or a fleet.")
    chosen = own or fleets
    if model is None:
        history = metric_history(table, list(chosen) or known)
    else:
        for name, limit in chosen.items():
            _check_limit(channels[known.index(name)], limit)
        history = health_history(model, data, clock=clock, factors=factors, order=order)
    if hidden := [name for name in chosen if name in json.loads(history.attrs["unobserved"])]:
        raise LumenError(
            f"These firings do not show {', '.join(hidden)}, so its life cannot be told. Limit another "
            "factor, or use a model with a sensor that it affects."
        )
    remaining = fleet.remaining_life(history) if fleet else remaining_life(history, limits=chosen, seed=seed)
    return Life(history, chosen, remaining)


def _check_limit(factor: Channel, limit: float) -> None:
    """Refuse a limit that the factor cannot reach, such as a percentage or one on the wrong side of nominal."""
    end = factor.low if limit < factor.nominal else factor.high
    reach = abs(end - factor.nominal) if np.isfinite(end) else _UNDECLARED * factor.scale
    if _LOPSIDED * reach < factor.high - factor.low - reach < np.inf:
        reach = 0.0
    other_sign = limit <= 0 < factor.low or factor.high < 0 <= limit
    if other_sign or not 0 < abs(limit - factor.nominal) <= _FURTHEST_LIMIT * reach:
        seen = f", and the model knows it from {factor.low:.4g} to {factor.high:.4g}" * bool(np.isfinite(end))
        raise LumenError(
            f"A limit of {limit:g} makes no sense for '{factor.name}': its healthy value is {factor.nominal:.4g}"
            f"{seen}. Give the value, in those units, at which the part is worn out."
        )


def health_history(
    model: Model | PathLike,
    data: Data,
    *,
    clock: str = "seconds",
    factors: str = "auto",
    order: str = "auto",
    name: str = "history",
) -> xr.Dataset:
    """One unit's health through its firings. Each firing starts from the last one's estimate.

    A firing that cannot be tracked is reported, and counts towards the age with its health missing.

    Args:
        clock: What wears the unit. With ``"seconds"``, ``time`` is the firing time so far, and there is a
            point every 100 samples. With ``"firings"`` it counts firings, with a point at the end of each.
        factors: What to track, as for `track`.
        order: With ``"auto"``, firings are ordered by their recorded times, else by the dates or numbers in
            their file names, else as given. With ``"given"``, they are oldest first already.
        name: The unit's name.

    Returns:
        A run with ``FACTOR`` and ``FACTOR_std`` for each factor, and the name of the ``firing``.
    """
    check_choice("clock", clock, CLOCKS)
    check_choice("order", order, ORDERS)
    model, given = as_model(model), read(data)
    tracked, attributes = with_factors(model, factors), [run.attrs for run in given.lazily()]
    positions, basis = (
        firing_order(attributes) if order == "auto" else Order(list(range(len(given))), "the order given")
    )
    names = np.array(given.names)[positions]
    channels, dt = tracked.ports.health, model.ports.dt
    columns = [channel.name + suffix for suffix in ("", "_std") for channel in channels]
    lengths = [max(1, round(_duration(given[position]) / dt)) for position in positions]
    ends = np.cumsum(lengths)
    spacing = int(np.clip(ends[-1] // _FEWEST_POINTS, 1, _SPACING))
    points = ends - 1 if clock == "firings" else np.arange((ends[-1] - 1) % spacing, ends[-1], spacing)
    owner = np.searchsorted(ends, points, side="right")

    values = np.full((len(points), len(columns)), np.nan)
    track, firings, skipped, carried = Tracker(model, factors=factors), [], [], None
    for number, position in enumerate(positions):
        run = given[position]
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
            }
            | {
                key: json.loads(health.attrs[key])
                for key in ("jumps", "gaps", "outliers", "extrapolated", "not_assessed")
            }
        )
    if not firings:
        raise LumenError(skipped[0])
    for message in skipped:
        log.warning(f"Not tracked: {message}")

    best = np.min([list(firing["health_std"].values()) for firing in firings], axis=0)
    hidden = unobserved(channels.names, best, np.sqrt(default_noise(tracked).health_start))
    found: dict[str, Any] = {"firings": firings, "skipped": skipped, "unobserved": hidden}
    found |= {
        "model_problems": model.summary.get("problems", []),
        "unread": given.skipped,
        "order": {"basis": basis, "firings": names.tolist()},
    }
    history = make_run(
        owner + 1 if clock == "firings" else np.round((points + 1) * dt, 9),
        dict(zip(columns, values.T, strict=True)) | {"firing": names[owner]},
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
