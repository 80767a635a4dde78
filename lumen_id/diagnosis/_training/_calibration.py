"""Alarm limits from healthy data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._workers import Workers
from lumen_id.datasets.internal import stretches_of
from lumen_id.diagnosis._detectors._free_run import FreeRun
from lumen_id.diagnosis._diagnoser._fault_kinds import HEALTH_JUMP
from lumen_id.diagnosis._diagnoser._limits import DISTANCE, Limits
from lumen_id.diagnosis._gaps import BRIEF_GAP, GAP_MARGIN
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnose import trace_runs
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.diagnosis._threshold import alarm_threshold, heavy_tailed_threshold
from lumen_id.estimators.internal import Series

_LEVEL_RATE = 1e-3  # each statistic is first scaled by its level, the value that it exceeds this often
_LEAST_LEVEL = 4.0  # about that value for white Gaussian innovations
_LEAST_RATIO = 1e-3  # of a statistic to its level. A threshold stays above 0
_DIVERGED = 1e9  # what a statistic counts at the most, and if the filter has made it NaN
_INSIDE = 0.5  # of the held-out samples: with fewer inside, they all count
_PARTS = 4  # of the held-out data, each scaled by the levels of the others
_LIFT = 1.0  # takes the distance, whose healthy mean is 0, away from where its root is steep
_REPEAT_SHARE = 1e-4  # of the false-alarm rate, for a sensor that repeats a reading by chance
_COARSE = 0.3  # the chance of a repeat from which a sensor is quiet or coarse


@dataclass(frozen=True)
class Trial:
    """A diagnoser that never alarms, and what it showed on each healthy stretch.

    Attributes:
        statistics: A row for each sample, of every test's statistic and then every hypothesis's evidence.
        residuals, free: The residuals from its open-loop predictor, and from a free run of its model.
        held: Which samples it was not tuned on.
    """

    diagnoser: Diagnoser
    statistics: list[np.ndarray]
    residuals: list[np.ndarray]
    free: list[np.ndarray]
    held: list[np.ndarray]

    def ratios(self, limits: Limits) -> list[np.ndarray]:
        """Each sample's largest statistic over its threshold."""
        thresholds = np.r_[list(limits.tests.values()), limits.hypotheses]
        return [(own / thresholds).max(axis=1) for own in self.statistics]


def healthy_statistics(
    diagnoser: Diagnoser, series: Sequence[Series], workers: Workers | None
) -> tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]:
    """`Trial.statistics`, `Trial.residuals` and `Trial.free`. Only a model of the commands alone runs freely."""
    statistics, residuals = [], []
    for *tables, own in trace_runs(diagnoser, _statistics, series, workers):
        statistics.append(np.fmin(np.hstack(tables), _DIVERGED).astype(np.float32))
        residuals.append(own)
    ports = diagnoser.model.ports
    if ports.health or not ports.commands:
        return statistics, residuals, residuals
    return statistics, residuals, FreeRun(diagnoser.model).residuals([np.hstack(pair) for pair in series])


def _statistics(monitor: Monitor, _: object) -> tuple[ArrayLike, ...]:
    pipeline = monitor.pipeline
    return pipeline.tests.values, pipeline.filter.bank.state.evidence, pipeline.residuals.open_loop


def widened(limits: Limits, factor: float, distance_factor: float) -> Limits:
    """With all thresholds times ``factor``, and that of the distance times both."""
    tests = {name: factor * threshold for name, threshold in limits.tests.items()}
    tests[DISTANCE] *= distance_factor
    return replace(limits, tests=tests, hypotheses=factor * limits.hypotheses)


def calibrate(
    trial: Trial, series: Sequence[Series], inside: np.ndarray, gaps: np.ndarray, rate: float
) -> Limits:
    """Limits that the held-out statistics exceed at ``rate``. The fitted ones help to balance the tests.

    The distance, the other tests, the jumps of health and the other hypotheses each have their own share of the
    rate (Bonferroni), so that the tail of one does not blunt the others. Samples that are not ``inside`` the
    conditions of the other runs would be undecided, and do not count.
    """
    statistics, held = np.concatenate(trial.statistics), np.concatenate(trial.held)
    counted = held & inside if (held & inside).sum() >= _INSIDE * held.sum() else held
    fitted, held_out = statistics[~held], statistics[counted]
    levels, parts = _levels(fitted, held_out), np.array_split(held_out, _PARTS)
    ratios = np.concatenate(
        [part / _levels(fitted, *parts[:i], *parts[i + 1 :]) for i, part in enumerate(parts)]
    )
    thresholds, tests = levels.copy(), list(trial.diagnoser.limits.tests)
    distance, jumps = (
        tests.index(DISTANCE),
        np.array([c.kind is HEALTH_JUMP for c in trial.diagnoser.candidates]),
    )
    hypotheses = [len(tests) + np.flatnonzero(own) for own in (jumps, ~jumps) if own.any()]
    families = [np.delete(range(len(tests)), distance), *hypotheses]
    share = rate / (1 + len(families))
    for family in families:
        largest = ratios[:, family].max(axis=1, initial=_LEAST_RATIO)
        thresholds[family] *= heavy_tailed_threshold(largest, share)
    # Even on an exact model, a Bayes factor exceeds a level with a probability of up to one over that level.
    thresholds[len(tests) :] = np.maximum(thresholds[len(tests) :], -np.log(rate))
    lifted = heavy_tailed_threshold(held_out[:, distance] + _LIFT, share)
    thresholds[distance] = max(lifted - _LIFT, _LEAST_LEVEL * min(_LEVEL_RATE / rate, 1.0))
    repeats = [_repeat_limit(columns, rate) for columns in zip(*(y.T for _, y in series), strict=True)]
    return replace(
        trial.diagnoser.limits,
        tests=dict(zip(tests, thresholds.tolist(), strict=False)),
        hypotheses=thresholds[len(tests) :],
        streaks=np.array([repeats, GAP_MARGIN * gaps + BRIEF_GAP]),
        distance=float(levels[distance]),
    )


def _levels(*statistics: np.ndarray) -> np.ndarray:
    columns = np.concatenate(statistics).T
    return np.maximum([alarm_threshold(column, _LEVEL_RATE) for column in columns], _LEAST_LEVEL)


def _repeat_limit(runs: Sequence[np.ndarray], rate: float) -> float:
    """How long a sensor may repeat itself: twice as long as it ever did, and longer than chance explains."""
    repeats = [np.diff(readings[np.isfinite(readings)]) == 0 for readings in runs]
    chance = (sum(map(np.sum, repeats)) + 1) / (sum(map(len, repeats)) + 2)  # Laplace's rule of succession
    if chance >= _COARSE:
        return np.inf  # only the hypotheses can tell that it froze
    longest = max(np.diff(stretches_of(flags)).max(initial=0) for flags in repeats)
    return max(np.log(_REPEAT_SHARE * rate) / np.log(chance), 2 * longest + 1)
