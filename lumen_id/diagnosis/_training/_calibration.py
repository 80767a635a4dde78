"""Alarm limits from healthy data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lumen_id._workers import Workers
from lumen_id.datasets.internal import stretches_of
from lumen_id.diagnosis._diagnoser._diagnoser import Diagnoser, tracked_model
from lumen_id.diagnosis._diagnoser._fault_kinds import KINDS
from lumen_id.diagnosis._diagnoser._hypotheses import list_candidates
from lumen_id.diagnosis._diagnoser._limits import DISTANCE, TESTS, Limits
from lumen_id.diagnosis._diagnoser._valves import Valve
from lumen_id.diagnosis._gaps import BRIEF_GAP, GAP_MARGIN
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnose import monitors, workers_for
from lumen_id.diagnosis._training._residuals import CLEARLY, describe_healthy
from lumen_id.estimators import Noise
from lumen_id.estimators.internal import HORIZON, Series
from lumen_id.models import Model

_LEVEL = 1e-3  # every test is first scaled by the value that it exceeds this often
_LEAST = 4.0  # about that value for ideal innovations
_TAIL, _LEAST_TAIL = 0.01, 30  # the share and the least number of samples from which a tail is extrapolated
_HEAVY, _EVENTS, _EVENT_LENGTH = (
    0.25,
    20,
    100,
)  # a tail's assumed slope over its start, and its weight in events
_LIFT = 1.0  # takes the distance, whose healthy mean is 0, away from where its root is steep
_RESIDUAL_SAMPLES, _PARTS = 10_000, 4


@dataclass(frozen=True)
class Observed:
    """Per healthy sample: every test and hypothesis's value, the readings believed, and the shadow's for them."""

    statistics: np.ndarray
    readings: np.ndarray
    expected: np.ndarray


def uncalibrated(
    model: Model,
    valves: tuple[Valve, ...],
    noise: Noise,
    series: Sequence[Series],
    unseen: Sequence[Series],
    workers: Workers | None,
) -> list[Diagnoser]:
    """Diagnosers that never alarm, one for each way to run the shadows. The best on ``series`` is first."""
    ports = tracked_model(model, valves).ports
    m, count = len(ports.outputs), len(list_candidates(ports, valves, list(KINDS)))
    scale = ports.outputs.array("scale")
    each = max(_RESIDUAL_SAMPLES // len(series), 600)
    chosen = np.unique(np.linspace(0, len(series) - 1, _RESIDUAL_SAMPLES // 300).round().astype(int))
    some, ranked = [_liveliest(series[index], each) for index in chosen], []
    for restarts in (True, False) if valves else (True,):  # without commands, a free run is a constant
        limits = Limits(
            tests=np.full(len(TESTS), np.inf),
            hypotheses=np.full(count, np.inf),
            streaks=np.full((2, m), np.inf),
            residual_covariance=np.diag(scale**2),
            distance=np.zeros(1),
            horizon=np.array([min(HORIZON, max(len(readings) for _, readings in unseen) // 2)]),
            transform=np.zeros((2, m)),
            distance_covariance=np.diag(scale**2),
            restarts=np.array([float(restarts)]),
            ages=np.ones(1),
        )
        diagnoser = Diagnoser(model=model, valves=valves, noise=noise, limits=limits)
        observed = observe_healthy(diagnoser, some, workers)
        limits, cost = describe_healthy(limits, observed.readings, observed.expected, scale)
        ranked.append((cost + CLEARLY * (not restarts), replace(diagnoser, limits=limits)))
    return [diagnoser for _, diagnoser in sorted(ranked, key=lambda pair: pair[0])]


def _liveliest(series: Series, length: int) -> Series:
    """The part of this length in which the commands travel furthest, or the first."""
    commands, readings = series
    if len(readings) <= length:
        return series
    moves = np.nan_to_num(np.abs(np.diff(commands, axis=0, prepend=commands[:1])))
    travel = (moves / np.maximum(moves.sum(axis=0), 1e-300)).sum(axis=1).cumsum()
    # The window is taken so that the moves fall after its first tenth, in which the filter starts.
    first = int((travel[length - 1 :] - travel[length // 10 :][: len(travel) - length + 1]).argmax())
    return commands[first : first + length], readings[first : first + length]


def observe_healthy(diagnoser: Diagnoser, series: Sequence[Series], workers: Workers | None) -> Observed:
    chosen = workers_for(workers, sum(len(readings) for _, readings in series))
    parts = list(chosen.map(partial(_observe, monitors(diagnoser)), series))
    return Observed(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _observe(fresh: Callable[[], Monitor], series: Series) -> tuple[np.ndarray, ...]:
    commands, readings = series
    monitor = fresh()
    watch, bank = monitor.watch, monitor.filter.bank
    statistics = np.empty((len(readings), len(TESTS) + len(bank.kinds)), np.float32)
    believed, expected = np.empty((2, *readings.shape))
    for k in range(len(readings)):
        monitor.step(commands[k], readings[k])
        statistics[k, : len(TESTS)], statistics[k, len(TESTS) :] = watch.values, bank.evidence
        believed[k], expected[k] = np.where(watch.blind, False, watch.fresh), watch.expected
    return statistics, np.where(believed, readings, np.nan), expected


def calibrate(
    diagnoser: Diagnoser,
    familiar: np.ndarray,
    held_out: np.ndarray,
    series: Sequence[Series],
    gaps: np.ndarray,
    rate: float,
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
    bars = levels.copy()
    # The innovations' tests, the hypotheses and the distance each have a share of the rate, so that the tail of
    # one does not blunt the others. All are squares. An exponential tail for their root allows for heavy-tailed
    # model errors.
    for family in (slice(DISTANCE), slice(len(TESTS), None)):
        roots = np.sqrt(np.maximum(scaled[:, family].max(axis=1), 1e-3))
        bars[family] *= _exceeded(roots, rate / 3, _HEAVY) ** 2
    roots = np.sqrt(np.maximum(held_out[:, DISTANCE] + _LIFT, 0.0))
    bars[DISTANCE] = max(_exceeded(roots, rate / 3, _HEAVY) ** 2 - _LIFT, _LEAST * min(_LEVEL / rate, 1.0))
    return replace(
        diagnoser.limits,
        tests=bars[: len(TESTS)],
        hypotheses=bars[len(TESTS) :],
        streaks=np.array([_repeat_limits([y for _, y in series], rate), GAP_MARGIN * gaps + BRIEF_GAP]),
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


def _repeat_limits(series: Sequence[np.ndarray], rate: float) -> np.ndarray:
    """How long each sensor may repeat itself."""
    limits = np.empty(series[0].shape[1])
    for j in range(len(limits)):
        columns = [readings[:, j] for readings in series]
        repeats = [np.diff(column[np.isfinite(column)]) == 0 for column in columns]
        chance = (sum(map(np.sum, repeats)) + 1) / (sum(map(len, repeats)) + 2)
        # A sensor that mostly repeats itself is quiet or coarse. Only the hypotheses can tell that it froze.
        by_chance = np.log(1e-4 * rate) / np.log(chance) if chance < 0.3 else np.inf
        limits[j] = max(by_chance, 2 * max(map(_longest, repeats)) + 1)
    return limits


def _longest(flags: np.ndarray) -> int:
    return int(np.max(np.diff(stretches_of(flags)), initial=0))
