"""The figures of a scored campaign."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._display import Displayed
from lumen_id.datasets.internal import HEALTHY

_DETECTABLE = 0.9  # the share of a size's events that must be detected
_CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class FaultEvent:
    """One stretch of a run under one fault label.

    Attributes:
        size: The fault's true magnitude, or NaN where the run does not state it.
        delay: Seconds from onset to the first alarm. It is infinite for a miss, and NaN if the alarm was up
            before the onset, which earns no credit for speed.
        naming_delay: Seconds from onset until the fault was first named rightly.
        verdict: What most of the stretch's alarms named, or ``healthy`` if there were none.
        right: Whether that verdict is the true fault.
    """

    run: str
    fault: str
    onset: float
    size: float
    delay: float
    naming_delay: float
    verdict: str
    right: bool

    @property
    def detected(self) -> bool:
        return self.delay != np.inf


@dataclass(frozen=True)
class FaultFigures:
    """Figures over some fault events. A share of nothing is NaN.

    Attributes:
        detected, named: The shares of the events that raised an alarm, and whose verdict was right.
        median_delay: In seconds, with a miss counted as infinite.
        smallest_detectable_size: The smallest size that was detected, with at least 90 % of all events that
            large or larger. NaN without sizes, and infinite if no size qualifies.
    """

    events: int
    detected: float
    named: float
    median_delay: float
    smallest_detectable_size: float


@dataclass(frozen=True)
class Scores(Displayed):
    """How a diagnoser did on labelled runs. Rates are shares of samples, and NaN where there are none.

    Attributes:
        counts: Sums over the runs, from which the rates follow.
        pairs: The number of samples for each true label and diagnosis.
        events: Every fault that occurred.
        within: The delay, in seconds, up to which a fault counts towards the smallest detectable size.
        skipped: A message for each run that could not be scored.
    """

    counts: Counter[str]
    pairs: Counter[tuple[str, str]] = field(repr=False)
    events: list[FaultEvent] = field(repr=False)
    within: float = np.inf
    skipped: list[str] = field(default_factory=list)

    @property
    def false_alarm_rate(self) -> float:
        """Healthy samples with an alarm."""
        return self._share("false_samples", "healthy_samples")

    @property
    def detection_rate(self) -> float:
        """Faulty samples with an alarm. An undecided one is missed."""
        return self._share("detected_samples", "faulty_samples")

    @property
    def undecided_share(self) -> float:
        """Samples, healthy or faulty, for which the answer was ``undecided``."""
        undecided = self.counts["undecided_healthy"] + self.counts["undecided_faulty"]
        return undecided / ((self.counts["healthy_samples"] + self.counts["faulty_samples"]) or np.nan)

    @property
    def isolation_accuracy(self) -> float:
        """Of the faulty samples with an alarm, those that name the right fault. Zero if there are none."""
        return self._of_detected("named_samples")

    @property
    def group_accuracy(self) -> float:
        """Like `isolation_accuracy`, but the right fault need only be in the reported ambiguous group."""
        return self._of_detected("grouped_samples")

    @property
    def isolation_probability(self) -> float:
        """The mean probability given to the right fault, over the faulty samples with an alarm."""
        return self._of_detected("probability")

    @property
    def total(self) -> float:
        """The mean of one minus the false-alarm rate, the detection rate and the isolation accuracy."""
        return (1 - self.false_alarm_rate + self.detection_rate + self.isolation_accuracy) / 3

    @property
    def dx_total(self) -> float:
        """The DX competition's total: `total`, with `isolation_probability` as the isolation figure."""
        return (1 - self.false_alarm_rate + self.detection_rate + self.isolation_probability) / 3

    @property
    def healthy_hours(self) -> float:
        return self.counts["healthy_seconds"] / 3600

    @property
    def false_alarms_per_hour(self) -> float:
        """Alarms that began while the plant was healthy, per healthy hour."""
        return 3600 * self._share("false_alarms", "healthy_seconds")

    @property
    def false_alarms_per_hour_bound(self) -> float:
        """The 95 % upper confidence bound of that rate, if false alarms are a Poisson process."""
        from scipy.special import gammaincinv

        return float(gammaincinv(self.counts["false_alarms"] + 1, _CONFIDENCE)) / (
            self.healthy_hours or np.nan
        )

    @property
    def overall(self) -> FaultFigures:
        """Figures over all events. Sizes of different faults do not compare, so it has no smallest size."""
        return _figures(self.events, np.nan)

    @property
    def by_fault(self) -> dict[str, FaultFigures]:
        kinds = sorted({event.fault for event in self.events})
        events = {kind: [event for event in self.events if event.fault == kind] for kind in kinds}
        return {kind: _figures(some, _smallest(some, self.within)) for kind, some in events.items()}

    @property
    def confusion(self) -> xr.DataArray:
        """Samples by ``true`` label and ``diagnosed`` label."""
        true = sorted({label for label, _ in self.pairs}, key=lambda label: (label != HEALTHY, label))
        diagnosed = true + sorted({label for _, label in self.pairs} - set(true))
        table = [[self.pairs[row, column] for column in diagnosed] for row in true]
        return xr.DataArray(table, {"true": true, "diagnosed": diagnosed}, ("true", "diagnosed"))

    def to_json(self) -> dict[str, Any]:
        rates = (
            "total dx_total false_alarm_rate detection_rate undecided_share isolation_accuracy group_accuracy "
            "isolation_probability healthy_hours false_alarms_per_hour false_alarms_per_hour_bound"
        )
        return {name: getattr(self, name) for name in rates.split()} | {
            "median_delay": self.overall.median_delay,
            "runs": self.counts["runs"],
            "false_alarms": self.counts["false_alarms"],
            "faults": {kind: asdict(figures) for kind, figures in self.by_fault.items()},
            "confusion": self.confusion.to_series().unstack().to_dict("index"),
            "events": [asdict(event) | {"detected": event.detected} for event in self.events],
            "skipped": self.skipped,
        }

    def _share(self, part: str, whole: str) -> float:
        return self.counts[part] / (self.counts[whole] or np.nan)

    def _of_detected(self, part: str) -> float:
        return self.counts[part] / max(self.counts["detected_samples"], 1) if self.events else np.nan


def _figures(events: Sequence[FaultEvent], smallest: float) -> FaultFigures:
    delays, count = [event.delay for event in events if not np.isnan(event.delay)], len(events) or np.nan
    return FaultFigures(
        len(events),
        sum(event.detected for event in events) / count,
        sum(event.right for event in events) / count,
        float(np.median(delays)) if delays else np.nan,
        smallest,
    )


def _smallest(events: Sequence[FaultEvent], within: float) -> float:
    sized = [event for event in events if event.size > 0 and not np.isnan(event.delay)]
    if not sized:
        return np.nan
    sizes, place = np.unique([event.size for event in sized], return_inverse=True)
    hits = np.bincount(place, [event.detected and event.delay <= within for event in sized])
    counts = np.bincount(place)
    this_or_larger = hits[::-1].cumsum()[::-1] / counts[::-1].cumsum()[::-1]
    return float(sizes[(hits >= _DETECTABLE * counts) & (this_or_larger >= _DETECTABLE)].min(initial=np.inf))
