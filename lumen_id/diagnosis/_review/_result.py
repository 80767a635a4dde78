"""What a review returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from lumen_id._display import Displayed
from lumen_id.datasets import Phase

Verdict = Literal["normal", "abnormal", "undecided"]


@dataclass(frozen=True)
class ReviewFinding:
    """Something that was not as it should be.

    Attributes:
        kind: ``family``, ``roughness``, ``sequence``, ``red line``, ``prediction``, ``excursion`` or ``sensor``.
        text: A sentence with values and units.
        decisive: Whether it makes the firing abnormal. If not, it only keeps it from being normal.
        size: Orders the findings that begin together, largest first.
    """

    kind: str
    channel: str
    start_s: float
    end_s: float
    text: str
    decisive: bool = True
    size: float = field(default=0.0, repr=False)


class Metric(NamedTuple):
    """A number that describes a phase, or the whole ``firing``. Its ``name`` may begin with a channel's."""

    phase: str
    name: str
    value: float
    unit: str

    @property
    def key(self) -> str:
        return f"{self.phase}.{self.name}"


class Envelope(NamedTuple):
    """Where a channel was expected, on the firing's clock: by the ``family``, the ``prediction`` or the ``model``."""

    source: str
    channel: str
    time: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Assessment(NamedTuple):
    """What one reference says of a firing.

    Attributes:
        passed: What the firing is within, if there is no finding, such as "the red lines".
        doubts: Why it cannot be called normal.
    """

    findings: Sequence[ReviewFinding] = ()
    passed: str = ""
    doubts: Sequence[str] = ()
    notes: Sequence[str] = ()
    envelopes: Sequence[Envelope] = ()


@dataclass(frozen=True)
class RunReview:
    """One firing's review. Times are on its log's clock.

    Attributes:
        reason: The verdict's grounds, in a sentence.
        findings: In the order in which they began.
        sensors: For each sensor, ``ok`` or what is wrong with it.
        events: When each event that the user named took place. NaN if it did not.
        notes: What is worth knowing but bears on no verdict.
        envelopes, red_lines, run: For plots.
    """

    name: str
    verdict: Verdict
    reason: str
    phases: list[Phase]
    metrics: list[Metric]
    findings: list[ReviewFinding]
    sensors: dict[str, str]
    events: dict[str, float]
    notes: list[str]
    envelopes: list[Envelope] = field(repr=False)
    red_lines: list[tuple[str, float, slice]] = field(repr=False)
    run: xr.Dataset = field(repr=False)

    def metric(self, key: str) -> float:
        """The value of a metric such as ``start.rise_time`` or ``hold_1.p_cc.mean``. NaN if there is none."""
        return next((metric.value for metric in self.metrics if metric.key == key), np.nan)

    def to_json(self) -> dict[str, Any]:
        metrics: dict[str, dict[str, float]] = {}
        for metric in self.metrics:
            metrics.setdefault(metric.phase, {})[metric.name] = metric.value
        shown = "kind", "channel", "start_s", "end_s", "text", "decisive"
        return {
            "name": self.name,
            "verdict": self.verdict,
            "reason": self.reason,
            "phases": [
                {key: getattr(p, key) for key in ("name", "kind", "start_s", "end_s")} for p in self.phases
            ],
            "metrics": metrics,
            "units": {metric.name: metric.unit for metric in self.metrics},
            "findings": [{key: getattr(finding, key) for key in shown} for finding in self.findings],
            "sensors": self.sensors,
            "events": {name: time if np.isfinite(time) else None for name, time in self.events.items()},
            "notes": self.notes,
        }


@dataclass(frozen=True)
class Trend:
    """A metric's ``drift`` over a campaign, or its ``change`` at one ``firing``, counted from 1.

    Attributes:
        before, after: Its fitted values at the first and the last firing.
        chance: That scatter alone gives any metric so clear a trend.
    """

    metric: str
    kind: Literal["drift", "change"]
    firing: int
    before: float
    after: float
    chance: float
    text: str


@dataclass(frozen=True)
class Review(Displayed):
    """The review of each of the ``runs``, and the ``trends`` over them and their baseline.

    Attributes:
        history: Each metric against the firing's number, as a run. `lumen_id.life` takes it.
        order: What the order of those firings rests on.
    """

    runs: list[RunReview]
    trends: list[Trend]
    history: xr.Dataset = field(repr=False)
    order: str

    def to_json(self) -> dict[str, Any]:
        campaign = {"firings": self.history["firing"].values.tolist(), "order": self.order}
        return {
            "runs": [run.to_json() for run in self.runs],
            "trends": list(map(vars, self.trends)),
        } | campaign
