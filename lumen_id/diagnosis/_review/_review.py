"""`review`: was each firing normal, and if not, when and where did it first go wrong?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from lumen_id import models
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id.datasets import Data, channel_name, describe, read
from lumen_id.diagnosis._review._baseline import Baseline
from lumen_id.diagnosis._review._firing import LoggedFiring
from lumen_id.diagnosis._review._limits import Limits
from lumen_id.diagnosis._review._metrics import metrics_of
from lumen_id.diagnosis._review._prediction import against_model, against_prediction
from lumen_id.diagnosis._review._red_lines import check_red_lines
from lumen_id.diagnosis._review._result import Assessment, Review, ReviewFinding, RunReview, Verdict
from lumen_id.diagnosis._review._sensors import sensor_health
from lumen_id.diagnosis._review._trends import find_trends, history_of
from lumen_id.estimators.internal import ORDERS, Order, firing_order
from lumen_id.models.internal import as_model

_FEWEST_SAMPLES = 5


def review(
    data: Data,
    *,
    baseline: Data | None = None,
    limits: PathLike | Mapping[str, Any] | None = None,
    prediction: Data | None = None,
    model: "models.Model | PathLike | None" = None,
    lead: str | None = None,
    order: str = "auto",
) -> Review:
    """Review whole firings: their phases, metrics and sensors, and what was out of family or past a limit.

    Args:
        data: The firings to review.
        baseline: Earlier firings of the same sequence that went well. A firing is never compared with itself.
        limits: A TOML file, or a dictionary with the same tables: red lines, and your own events and phases.
        prediction: What was expected before the test: one run, or one for each firing. Channels ``NAME_low``
            and ``NAME_high`` give its band.
        model: A fitted model, which predicts each firing from its commands.
        lead: The channel that shows the burn. By default it is the chamber pressure, or else the thrust.
        order: For the trends. With ``"auto"``, by recorded times or file names. With ``"given"``, the baseline
            and then ``data`` are oldest first already.

    Example:
        >>> import lumen_id
        >>> from lumen_id.engine import simulate
        >>> *earlier, latest = simulate("firings", plant="gas-generator", runs=9)
        >>> lumen_id.review(latest, baseline=earlier).runs[0].verdict
        'normal'
    """
    check_choice("order", order, ORDERS)
    rules, runs = Limits.load(limits), list(read(data))
    earlier = [] if baseline is None else list(read(baseline))
    predictions = _predictions(prediction, len(runs))
    units = {str(name): runs[0].variables[name].attrs.get("units", "") for name in runs[0].data_vars}

    def logged(run: xr.Dataset) -> LoggedFiring:
        if run.sizes["time"] < _FEWEST_SAMPLES:
            raise LumenError(
                f"There are only {run.sizes['time']} samples in {describe(run)}. Use a whole firing."
            )
        return LoggedFiring(run, rules.names, units, None if lead is None else channel_name(run, lead))

    family = Baseline([logged(run) for run in earlier])
    firings = [next((f for f in family.firings if _same(f.run, run)), None) or logged(run) for run in runs]
    campaign = list({id(firing): firing for firing in [*family.firings, *firings]}.values())
    rules.check_phases({phase.name for firing in campaign for phase in firing.phases})
    references = _References(family, rules, None if model is None else as_model(model))
    reviews = [references.review(*case) for case in zip(firings, runs, predictions, strict=True)]

    positions, basis = Order(list(range(len(campaign))), "the order given")
    if order == "auto":
        positions, basis = firing_order([firing.run.attrs for firing in campaign])
    campaign = [campaign[position] for position in positions]
    history = history_of([f.name for f in campaign], list(map(metrics_of, campaign)))
    return Review(reviews, find_trends(history, firings[0].dt), history, basis)


def _predictions(prediction: Data | None, count: int) -> Sequence[xr.Dataset | None]:
    runs: list[xr.Dataset | None] = [None] if prediction is None else list(read(prediction))
    if len(runs) not in (1, count):
        raise LumenError(f"There are {len(runs)} predictions for {count} firings. Give one, or one for each.")
    return runs * (count // len(runs))


def _same(one: xr.Dataset, other: xr.Dataset) -> bool:
    return (
        one.sizes == other.sizes
        and one.variables.keys() == other.variables.keys()
        and all(variable.equals(other.variables[name]) for name, variable in one.variables.items())
    )


@dataclass(frozen=True)
class _References:
    """All that a firing is judged by."""

    baseline: Baseline
    limits: Limits
    model: "models.Model | None"

    def review(self, firing: LoggedFiring, run: xr.Dataset, prediction: xr.Dataset | None) -> RunReview:
        sensors, health = sensor_health(firing, self.baseline.beside(firing))
        levels, red_lines = check_red_lines(firing, self.limits.red_lines)
        tolerances = {channel_name(run, name): value for name, value in self.limits.tolerances.items()}
        parts = [health, red_lines, self.baseline.assess(firing)]
        parts += [against_prediction(firing, prediction, tolerances)] if prediction is not None else []
        parts += [against_model(firing, self.model, tolerances)] if self.model is not None else []
        events = self.limits.names.event_times(run)
        missed = [f"The event {name} did not take place." for name, at in events.items() if np.isnan(at)]
        parts.append(Assessment(doubts=missed))
        findings = _in_order(parts)
        verdict, reason = _verdict(findings, parts)
        doubts = [doubt for part in parts for doubt in part.doubts if doubt not in reason]
        return RunReview(
            name=str(run.attrs["name"]),
            verdict=verdict,
            reason=reason,
            phases=firing.phases,
            metrics=metrics_of(firing),
            findings=findings,
            sensors=sensors,
            events=events,
            notes=doubts + [note for part in parts for note in part.notes],
            envelopes=[envelope for part in parts for envelope in part.envelopes],
            red_lines=levels,
            run=run.rename_vars({own: name for name, own in firing.spellings.items()}),
        )


def _in_order(parts: Sequence[Assessment]) -> list[ReviewFinding]:
    """The findings as they began. A failed sensor explains its own departures, and a prediction its excursions."""
    findings = [finding for part in parts for finding in part.findings]
    failed = {one.channel: one.start_s for one in findings if one.kind == "sensor" and one.decisive}
    predicted = {
        envelope.channel for part in parts for envelope in part.envelopes if envelope.source != "family"
    }
    findings = [
        one
        for one in findings
        if one.kind in ("sensor", "red line") or one.start_s < failed.get(one.channel, np.inf)
        if one.kind != "excursion" or one.channel not in predicted
    ]
    return sorted(findings, key=lambda finding: (finding.start_s, -finding.size))


def _verdict(findings: Sequence[ReviewFinding], parts: Sequence[Assessment]) -> tuple[Verdict, str]:
    if decisive := [finding for finding in findings if finding.decisive]:
        return "abnormal", decisive[0].text
    doubts = [doubt for part in parts for doubt in part.doubts]
    if not (passed := [part.passed for part in parts if part.passed]) and not doubts:
        doubts = ["There is no baseline, red line or prediction to judge it by."]
    if findings or doubts:
        return "undecided", " ".join([finding.text for finding in findings[:1]] + doubts[:1])
    return "normal", f"It is within {' and '.join(passed)}."
