"""Choosing among the detectors and the model's filter, and calibrating those that are kept as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lumen_id.diagnosis._detectors._free_run import FREE_RUN, FreeRun
from lumen_id.diagnosis._detectors._memory import SCALE, fit_scaling
from lumen_id.diagnosis._panel._charts import scores
from lumen_id.diagnosis._panel._envelope import SPARSITY
from lumen_id.diagnosis._panel._panel import Panel
from lumen_id.diagnosis._panel._watch import PanelWatch
from lumen_id.diagnosis._race._cross_fit import HeldOut
from lumen_id.diagnosis._race._days import describe_drift
from lumen_id.diagnosis._race._injection import Injected, inject
from lumen_id.diagnosis._race._limits import Allowances, Levels, find_levels, rate_interval, student
from lumen_id.diagnosis._threshold import alarm_threshold
from lumen_id.models import Model

_BETTER = 0.9  # a detector is kept if it finds some fault at this share of the size that the others need
# The filter also names, sizes and dates a fault, so it may need this many times the detectors' size of a lasting
# one, on the geometric mean. With a poorer model, its alarms are more often the model's errors than faults.
_HANDICAP = 1.5
_COLD_STARTS, _COLD_STEPS, _COLD_MARGIN = 24, 200, 2.0
_USUAL_SCORE = 0.8  # that any healthy sample may have
_INTERPOLATION = 0.1  # of a sensor's standard deviation, per scale of distance from where the plant dwelt
_DISTANCE_CHART = 1  # the chart whose window is that of the filter's distance test


class FilterEntry(NamedTuple):
    """By held-out run: the filter's largest statistic over its threshold, and its open-loop and free residuals."""

    model: Model
    ratios: Sequence[np.ndarray]
    residuals: Sequence[np.ndarray]
    free: Sequence[np.ndarray]


@dataclass(frozen=True)
class Outcome:
    """What the race decided.

    Attributes:
        held: The held-out residuals of the detectors that were kept.
        filter_leads: Whether the filter may raise an alarm by itself.
        factor, distance_factor: On all the filter's thresholds, and further on that of its distance.
        interval: Of the false-alarm rate.
        smallest: By sensor, the least bias (first row) and the least noise that the detectors find, in its unit.
    """

    panel: Panel
    held: HeldOut
    filter_leads: bool
    factor: float
    distance_factor: float
    interval: tuple[float, float]
    smallest: np.ndarray


def race(held: HeldOut, entry: FilterEntry, rate: float, *, keep_all: bool, seed: int) -> Outcome:
    """``keep_all`` keeps every detector, as for a classifier that reads their residuals."""
    m, inside, drifts = len(held.signals.outputs), np.concatenate(held.inside), describe_drift(held)
    levels, injected, sizes = _tried(held, drifts, rate, seed)
    model = find_levels(entry.residuals, held.terms, inside, np.zeros(m, int), rate)
    # Without inputs a model has no free run, so its residuals cannot bear out a fault that its filter confirms.
    driven = bool(held.signals.inputs)
    leads = not held.detectors or (driven and _handicap(model, held, injected, sizes) <= _HANDICAP)
    if leads and held.detectors:
        held = held.led_by(FREE_RUN, FreeRun(entry.model), entry.free)
        levels, injected, sizes = _tried(held, drifts, rate, seed)
    if not keep_all and not (kept := _needed(sizes)).all():
        injected, held = injected.only(kept[held.owners]), held.only(kept)
        levels = _levels(held, rate)

    # The filter's statistics are squares, and the charts' are not.
    own = leads * np.sqrt(np.maximum(np.concatenate(entry.ratios)[inside], 0.0))
    factor = max(alarm_threshold(np.maximum(levels.largest, own), rate), 1.0) if held.detectors else 1.0
    limits = levels.widened(factor, injected.allowances)
    # Held-out samples seldom lie between the operating points of the others, so they cannot show the errors there.
    spread = limits.spread.copy()
    per_deviation = np.abs(injected.shifts).max(axis=0) / held.mean_weights(spread)
    spread[:, SPARSITY] += _INTERPOLATION * per_deviation
    limits = replace(limits, spread=spread)
    charts = [
        (levels, limits),
        *[(model, model.widened(factor, Allowances(np.zeros(m), np.zeros((0, m)), 0.0)))] * leads,
    ]
    least = injected.smallest(limits).min(axis=0, initial=np.inf)
    causes = np.tile(np.r_[np.arange(m), np.full(len(injected.directions) - m, -1)], 2)  # at two sizes
    units = np.r_[injected.deviations, 1.0][causes]
    panel = Panel(
        signals=held.signals,
        envelope=held.envelope,
        detectors=held.detectors,
        limits=limits,
        signatures=np.r_[injected.shifts, injected.large_shifts] / units[:, None],
        causes=causes,
        cold_start=np.empty(0),
        drifts=drifts,
        sensitivities=per_deviation,
        scaling=fit_scaling(held.runs, len(held.signals.inputs), logarithmic=False)[: SCALE + 1],
    )
    return Outcome(
        replace(panel, cold_start=_cold_start(panel, held.runs)),
        held,
        leads,
        factor**2,
        float(np.median(student(model.degrees[_DISTANCE_CHART])) ** 2) if leads else 1.0,
        rate_interval(
            scores(limits, *held.fitted)[inside] > 1,
            np.maximum(scores(limits, held.residuals, held.terms)[inside], own / factor) > 1,
            charts,
        ),
        np.array([least[:m], least[-m:]]) * injected.deviations,
    )


def _cold_start(panel: Panel, runs: list[np.ndarray]) -> np.ndarray:
    """`Panel.cold_start`, from starts at many points of the healthy runs. It never rises."""
    most, watch = np.zeros(_COLD_STEPS), PanelWatch(panel)
    for number in range(_COLD_STARTS if panel.detectors else 0):
        run = runs[number % len(runs)]
        watch.reset()
        first = (1 + number) * len(run) // (2 * _COLD_STARTS)
        own = [watch.step(row, described=False) for row in run[first : first + _COLD_STEPS]]
        most[: len(own)] = np.maximum(most[: len(own)], own)
    return _COLD_MARGIN * np.maximum.accumulate(np.where(most > _USUAL_SCORE, most, 0.0)[::-1])[::-1]


def _tried(held: HeldOut, drifts: np.ndarray, rate: float, seed: int) -> tuple[Levels, Injected, np.ndarray]:
    """With the smallest size of each injected fault that each detector finds."""
    levels = _levels(held, rate)
    injected = inject(held, levels.limits.spread, drifts, seed)
    return levels, injected, injected.smallest(levels.widened(1.0, injected.allowances))


def _levels(held: HeldOut, rate: float) -> Levels:
    return find_levels(
        held.residuals, held.terms, np.concatenate(held.inside), held.owners, rate, held.fitted
    )


def _needed(sizes: np.ndarray) -> np.ndarray:
    """Backward elimination, from the last detector."""
    kept = np.ones(len(sizes), bool)
    for d in reversed(range(len(sizes))):
        kept[d] = False
        kept[d] = (sizes[d] < _BETTER * sizes[kept].min(axis=0, initial=np.inf)).any()
    return kept


def _handicap(model: Levels, held: HeldOut, injected: Injected, sizes: np.ndarray) -> float:
    """How many times larger a lasting fault must be to show in the model's residuals, on the same charts."""
    shifts = injected.directions * injected.deviations * held.mean_weights(model.limits.spread)
    m = shifts.shape[1]
    own = replace(injected, shifts=shifts, large_shifts=shifts, scatter=np.empty((0, m)), drift=np.zeros(m))
    needed = own.smallest(model.widened(1.0, own.allowances))[0]
    return float(np.exp(np.mean(np.log(needed / sizes.min(axis=0)[: len(needed)]))))
