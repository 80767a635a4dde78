"""Alarm limits from healthy data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._workers import Workers
from lumen_id.datasets.internal import stretches_of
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
_PARTS = 4  # of the held-out data, each scaled by the levels of the others
_FAMILIES = 3  # the distance, the other tests and the hypotheses, which share the false-alarm rate
_LIFT = 1.0  # takes the distance, whose healthy mean is 0, away from where its root is steep
_REPEAT_SHARE = 1e-4  # of the false-alarm rate, for a sensor that repeats a reading by chance
_COARSE = 0.3  # the chance of a repeat from which a sensor is quiet or coarse


@dataclass(frozen=True)
class Trial:
    """A diagnoser that never alarms, and its statistics on samples that it was ``fitted`` to and on others."""

    diagnoser: Diagnoser
    fitted: np.ndarray
    held_out: np.ndarray


def healthy_statistics(diagnoser: Diagnoser, series: Sequence[Series], workers: Workers | None) -> np.ndarray:
    """A row for each sample, of every test's statistic and then every hypothesis's evidence."""
    runs = trace_runs(diagnoser, _statistics, series, workers)
    return np.concatenate([np.hstack(tables, dtype=np.float32) for tables in runs])


def _statistics(monitor: Monitor, _: object) -> tuple[ArrayLike, ...]:
    return monitor.pipeline.tests.values, monitor.pipeline.filter.bank.state.evidence


def calibrate(trial: Trial, series: Sequence[Series], gaps: np.ndarray, rate: float) -> Limits:
    """Limits that the held-out statistics exceed at ``rate``. The fitted ones help to balance the tests.

    Each family of tests has its own share of the rate (Bonferroni), so that the tail of one does not blunt the
    others.
    """
    levels, parts = _levels(trial.fitted, trial.held_out), np.array_split(trial.held_out, _PARTS)
    ratios = np.concatenate(
        [part / _levels(trial.fitted, *parts[:i], *parts[i + 1 :]) for i, part in enumerate(parts)]
    )
    thresholds, tests, share = levels.copy(), list(trial.diagnoser.limits.tests), rate / _FAMILIES
    distance = tests.index(DISTANCE)
    for family in (np.delete(range(len(tests)), distance), np.arange(len(tests), len(levels))):
        largest = ratios[:, family].max(axis=1, initial=_LEAST_RATIO)
        thresholds[family] *= heavy_tailed_threshold(largest, share)
    lifted = heavy_tailed_threshold(trial.held_out[:, distance] + _LIFT, share)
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
