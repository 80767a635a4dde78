"""Alarm limits from healthy data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lumen_id._workers import Workers
from lumen_id.datasets._run import stretches_of
from lumen_id.diagnosis._diagnose import monitors, workers_for
from lumen_id.diagnosis._diagnoser import Diagnoser, Limits, tracked_model
from lumen_id.diagnosis._fault_kinds import KINDS
from lumen_id.diagnosis._hypotheses import list_candidates
from lumen_id.diagnosis._monitor import Monitor
from lumen_id.diagnosis._valves import Valve
from lumen_id.diagnosis._watch import BRIEF_GAP, DISTANCE, TESTS
from lumen_id.estimators import Noise
from lumen_id.estimators._bank import HORIZON
from lumen_id.estimators._tuning import Series
from lumen_id.models import Model

_LEVEL = 1e-3  # every test is first scaled by the value that it exceeds this often
_LEAST = 4.0  # about that value for ideal innovations
_TAIL, _LEAST_TAIL = 0.01, 30  # the share and the least number of samples from which a tail is extrapolated
_HEAVY, _EVENTS, _EVENT_LENGTH = (
    0.25,
    20,
    100,
)  # a tail's assumed slope over its start, and its weight in events
_RESIDUAL_SAMPLES, _PARTS = 10_000, 4


@dataclass(frozen=True)
class Observed:
    """Per healthy sample: every test and hypothesis's value, and the shadow's residuals."""

    statistics: np.ndarray
    residuals: np.ndarray


def uncalibrated(
    model: Model,
    valves: tuple[Valve, ...],
    noise: Noise,
    training: Sequence[Series],
    unseen: Sequence[Series],
    workers: Workers | None,
) -> Diagnoser:
    """A diagnoser that never alarms, with the residuals' covariance taken from ``training``."""
    ports = tracked_model(model, valves).ports
    m, count = len(ports.outputs), len(list_candidates(ports, valves, list(KINDS)))
    scale = ports.outputs.array("scale")
    limits = Limits(
        tests=np.full(len(TESTS), np.inf),
        hypotheses=np.full(count, np.inf),
        streaks=np.full((2, m), np.inf),
        residual_covariance=np.diag(scale**2),
        distance=np.zeros(1),
        horizon=np.array([min(HORIZON, max(len(readings) for _, readings in unseen) // 2)]),
    )
    diagnoser = Diagnoser(model=model, valves=valves, noise=noise, limits=limits)
    each = max(_RESIDUAL_SAMPLES // len(training), 600)
    some = [(u[:each], y[:each]) for u, y in training[: _RESIDUAL_SAMPLES // 300]]
    residuals = observe_healthy(diagnoser, some, workers).residuals
    seen = np.abs(residuals) < 100 * scale
    filled = np.where(seen, residuals, 0.0) / np.sqrt(np.maximum(seen.sum(axis=0), 1))
    covariance = filled.T @ filled + np.diag((1e-4 * scale) ** 2)
    return replace(diagnoser, limits=replace(limits, residual_covariance=covariance))


def observe_healthy(diagnoser: Diagnoser, series: Sequence[Series], workers: Workers | None) -> Observed:
    chosen = workers_for(workers, sum(len(readings) for _, readings in series))
    parts = list(chosen.map(partial(_observe, monitors(diagnoser)), series))
    return Observed(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _observe(fresh: Callable[[], Monitor], series: Series) -> tuple[np.ndarray, np.ndarray]:
    commands, readings = series
    monitor = fresh()
    watch, bank = monitor.watch, monitor.filter.bank
    statistics = np.empty((len(readings), len(TESTS) + len(bank.kinds)), np.float32)
    residuals = np.empty(readings.shape)
    for k in range(len(readings)):
        monitor.step(commands[k], readings[k])
        statistics[k, : len(TESTS)], statistics[k, len(TESTS) :] = watch.values, bank.evidence
        residuals[k] = watch.residuals
    return statistics, residuals


def calibrate(
    diagnoser: Diagnoser, familiar: np.ndarray, held_out: np.ndarray, series: Sequence[Series], rate: float
) -> Limits:
    """Limits that the ``held_out`` statistics exceed at ``rate``. ``familiar`` helps to balance the tests."""
    levels = _levels(np.concatenate([familiar, held_out]))
    # Each part is scored against levels that it had no say in.
    parts = np.array_split(held_out, _PARTS)
    scaled = np.concatenate(
        [
            part / _levels(np.concatenate([familiar, *parts[:i], *parts[i + 1 :]]))
            for i, part in enumerate(parts)
        ]
    )
    distance = levels[DISTANCE : DISTANCE + 1].copy()
    if diagnoser.tracked.ports.health:  # an ageing plant leaves its shadow without any fault
        levels[DISTANCE], scaled[:, DISTANCE] = np.inf, 0.0
    bars = levels.copy()
    for family in (slice(len(TESTS)), slice(len(TESTS), None)):
        # The statistics are squares. An exponential tail for their root allows for heavy-tailed model errors.
        roots = np.sqrt(np.maximum(scaled[:, family].max(axis=1), 1e-3))
        bars[family] *= _exceeded(roots, rate / 2, _HEAVY) ** 2
    return replace(
        diagnoser.limits,
        tests=bars[: len(TESTS)],
        hypotheses=bars[len(TESTS) :],
        streaks=_streak_limits([readings for _, readings in series], rate),
        distance=distance,
    )


def _levels(statistics: np.ndarray) -> np.ndarray:
    return np.maximum([_exceeded(column, _LEVEL) for column in statistics.T], _LEAST)


def _exceeded(values: np.ndarray, rate: float, heavy: float = 0.0) -> float:
    """The value that is exceeded at ``rate``. Beyond the data, their tail is continued as an exponential."""
    count = min(max(int(_TAIL * len(values)), _LEAST_TAIL), len(values) // 2)
    if rate * len(values) >= count:
        return float(np.quantile(values, 1 - rate))
    rows = np.argpartition(values, -count - 1)[-count - 1 :]
    start = float(values[rows[0]])
    slope = float(np.mean(values[rows[1:]])) - start
    if slope < heavy * start:
        # Neighbouring samples are one event, and a few events show little of a tail.
        slope += (heavy * start - slope) * _EVENTS / (_EVENTS + len(np.unique(rows // _EVENT_LENGTH)))
    return start + slope * float(np.log(count / (rate * len(values))))


def _streak_limits(series: Sequence[np.ndarray], rate: float) -> np.ndarray:
    """How long each sensor may repeat itself, and how long it may be missing."""
    limits = np.empty((2, series[0].shape[1]))
    for j in range(limits.shape[1]):
        columns = [readings[:, j] for readings in series]
        repeats = [np.diff(column[np.isfinite(column)]) == 0 for column in columns]
        chance = (sum(map(np.sum, repeats)) + 1) / (sum(map(len, repeats)) + 2)
        # A sensor that mostly repeats itself is quiet or coarse. Only the hypotheses can tell that it froze.
        by_chance = np.log(1e-4 * rate) / np.log(chance) if chance < 0.3 else np.inf
        limits[0, j] = max(by_chance, 2 * max(map(_longest, repeats)) + 1)
        # A sensor that a run lacks throughout sets no precedent.
        gaps = [_longest(~known) for known in map(np.isfinite, columns) if known.any()]
        limits[1, j] = 3 * max(gaps, default=0) + BRIEF_GAP
    return limits


def _longest(flags: np.ndarray) -> int:
    return int(np.max(np.diff(stretches_of(flags)), initial=0))
