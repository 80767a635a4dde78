"""The tests that assume nothing about a fault, and the residuals of a healthy model.

The filter follows a faulty plant, so its innovations fade. Residuals that last come from a *shadow*: a free
run of the model from an estimate that is older than the fault. Two shadows are restarted in turn, the older
one is used, and neither is restarted while an alarm is up.
"""

from typing import Any

import numpy as np

from lumen_id._jit import finite, jit
from lumen_id.estimators._core import Core
from lumen_id.estimators._gate_kernels import HELD, WILD
from lumen_id.estimators._record import Record
from lumen_id.models._kernel import advance

TESTS = ("instant", "shift", "slow shift", "scatter", "one sensor's scatter", "distance")
DISTANCE = TESTS.index("distance")
# The weight of a new sample in each cumulative test.
_SHIFT, _SLOW_SHIFT, _SCATTER, _SENSOR_SCATTER, _DISTANCE = 0.2, 0.04, 0.05, 0.1, 0.2
_QUICK, _STEADY = 0.3, 0.06  # the same for the residual features
_CLIP = 6.0  # cumulative tests count no innovation for more, so that they forget an outlier soon
_RESTART, _EARLY = 64, 12  # samples
BRIEF_GAP = 5  # samples for which any signal may be missing without an alarm


def feature_names(outputs: list[str]) -> list[str]:
    groups = [f"{group}_{name}" for group in ("quick", "steady", "early") for name in outputs]
    return [*groups, "log_size"]


class Watch(Record):
    values: np.ndarray  # of the tests
    bars: np.ndarray
    score: np.ndarray  # the largest value over its bar
    alarmed: np.ndarray
    alarm_age: np.ndarray
    averages: np.ndarray
    # Readings that repeat, and readings that are absent.
    last: np.ndarray
    streaks: np.ndarray
    streak_limits: np.ndarray
    stale: np.ndarray  # whether any streak is over its limit
    # The shadows.
    delays: np.ndarray
    states: np.ndarray
    offsets: np.ndarray
    inputs: np.ndarray
    older: np.ndarray
    trial: np.ndarray
    predicted: np.ndarray
    residuals: np.ndarray
    residual_scale: np.ndarray
    residual_whitener: np.ndarray
    smoothed: np.ndarray
    features: np.ndarray
    cleaned: np.ndarray  # readings, or estimates where they were not used

    def __init__(
        self, core: Core, bars: np.ndarray, streak_limits: np.ndarray, residual_covariance: np.ndarray
    ) -> None:
        ports, length = core.model.ports, core.parts["state"].stop
        m = len(ports.outputs)
        self.bars, self.streak_limits = np.array(bars, np.float64), np.array(streak_limits, np.float64)
        self.residual_scale = np.sqrt(np.diag(residual_covariance))
        correlation = residual_covariance / np.outer(self.residual_scale, self.residual_scale)
        self.residual_whitener = np.ascontiguousarray(
            np.linalg.inv(np.linalg.cholesky(correlation + 1e-9 * np.eye(m)))
        )
        self.delays = ports.delays
        reals = {
            "values": len(TESTS),
            "score": 1,
            "averages": (3, m),
            "streaks offsets smoothed": (2, m),
            "last residuals cleaned": m,
            "states": (2, length),
            "trial": length,
            "inputs": (2, len(ports.inputs)),
            "predicted": (1, m),
            "features": 3 * m + 1,
        }
        self.allocate({np.float64: reals, np.int64: {"older alarm_age": 1}, np.bool_: {"alarmed stale": 1}})

    def reset(self) -> None:
        self.memory.fill(0)
        self.last.fill(np.nan)

    def forget(self) -> None:
        """Start the cumulative tests afresh."""
        for array in (self.values, self.averages, self.score):
            array.fill(0.0)


@jit
def _test_innovations(w: Any, f: Any, spike: float) -> None:
    whitened, used, averages, values = f.whitened, f.used, w.averages, w.values
    count, instant, clipped, shift, slow_shift, worst = 0, 0.0, 0.0, 0.0, 0.0, 0.0
    for j in range(len(used)):
        value = min(max(whitened[j], -_CLIP), _CLIP)
        averages[0, j] += _SHIFT * (value - averages[0, j])
        averages[1, j] += _SLOW_SHIFT * (value - averages[1, j])
        averages[2, j] += _SENSOR_SCATTER * (value * value - used[j] - averages[2, j])
        if used[j]:
            count += 1
            instant += whitened[j] ** 2 - 1.0
            clipped += value * value - 1.0
            shift += averages[0, j] ** 2 * (2.0 - _SHIFT) / _SHIFT - 1.0
            slow_shift += averages[1, j] ** 2 * (2.0 - _SLOW_SHIFT) / _SLOW_SHIFT - 1.0
            worst = max(worst, averages[2, j])
    unit = 1.0 / np.sqrt(2.0 * max(count, 1))
    values[0], values[1], values[2] = (instant + spike * spike) * unit, shift * unit, slow_shift * unit
    values[3] += _SCATTER * (clipped * unit / np.sqrt(_SCATTER / (2.0 - _SCATTER)) - values[3])
    values[4] = worst / np.sqrt(2.0 * _SENSOR_SCATTER / (2.0 - _SENSOR_SCATTER))


@jit
def _run_shadows(w: Any, f: Any) -> None:
    states, inputs, offsets, report, trial = w.states, w.inputs, w.offsets, f.report, w.trial
    sample, n_commands, m, length = f.flags[0] - 1, len(f.previous), len(f.readings), len(trial)
    for s in range(2 if sample else 0):
        for i in range(n_commands if f.feedback else 0):
            inputs[s, i] = f.past[i, 0]
        advance(f.kernel, w.delays, states[s], inputs[s : s + 1], w.predicted)
        for j in range(m):
            offsets[s, j] *= f.decay[j]
    due = sample % _RESTART == 0 or (sample < _RESTART and sample & (sample - 1) == 0)
    for s in range(2):
        if sample == 0 or (due and not w.alarmed[0] and s == w.older[0]):
            for i in range(length):
                states[s, i] = report[i]
            for j in range(m):
                offsets[s, j] = report[length + j]
            for i in range(f.n_health):
                inputs[s, n_commands + i] = report[length + 4 * m + i]
        for i in range(n_commands):
            inputs[s, i] = f.past[i, 0]
    if due and not w.alarmed[0]:
        w.older[0] = 1 - w.older[0]
    s = w.older[0]
    for i in range(length):
        trial[i] = states[s, i]
    advance(f.kernel, w.delays, trial, inputs[s : s + 1], w.predicted)
    for j in range(m):
        w.residuals[j] = f.readings[j] - w.predicted[0, j] - offsets[s, j]


@jit
def _describe_residuals(w: Any, f: Any) -> None:
    residuals, scale, smoothed, features, whitener = (
        w.residuals,
        w.residual_scale,
        w.smoothed,
        w.features,
        w.residual_whitener,
    )
    m, scaled = len(residuals), w.predicted[0]
    for j in range(m):
        seen = abs(residuals[j]) < 1e4 * scale[j]
        scaled[j] = residuals[j] / scale[j] if seen else smoothed[0, j]
        smoothed[0, j] += _QUICK * (scaled[j] - smoothed[0, j])
        smoothed[1, j] += _STEADY * (scaled[j] - smoothed[1, j])
    distance = 0.0
    for j in range(m):
        total = 0.0
        for i in range(j + 1):
            total += whitener[j, i] * scaled[i]
        distance += min(total * total, 100.0) - 1.0
    w.values[DISTANCE] += _DISTANCE * (distance / np.sqrt(2.0 * m) - w.values[DISTANCE])
    # A fault's direction says what it is, whatever its size.
    for row in range(2):
        size = 1e-12
        for j in range(m):
            size += smoothed[row, j] ** 2
        size = np.sqrt(size)
        for j in range(m):
            features[row * m + j] = smoothed[row, j] / size
        features[3 * m] = np.log(size)
    # Faults that end alike often begin differently, so the first direction is kept.
    w.alarm_age[0] = w.alarm_age[0] + 1 if w.alarmed[0] else 0
    for j in range(m if w.alarm_age[0] <= _EARLY else 0):
        features[2 * m + j] = features[m + j]


@jit
def observe(w: Any, f: Any, witness: Any, b: Any) -> int:
    """Update everything after a step of the filter ``f``, testing the innovations of ``witness``.

    Return 1 if anything needs attention.
    """
    readings, used, streaks, limits, last = f.readings, f.used, w.streaks, w.streak_limits, w.last
    spike = 0.0
    for j in range(len(readings)):
        spike += (f.innovations[j] / f.deviations[j]) ** 2 if f.verdicts[j] == HELD else 0.0
    _test_innovations(w, witness, np.sqrt(spike))
    _run_shadows(w, f)
    _describe_residuals(w, f)
    stale, any_used = False, False
    for j in range(len(readings)):
        present = finite(readings[j]) and (f.verdicts[j] != WILD or not f.usable[j])
        if present:
            streaks[0, j] = streaks[0, j] + 1.0 if readings[j] == last[j] else 0.0
            last[j] = readings[j]
        streaks[1, j] = 0.0 if present else streaks[1, j] + 1.0
        stale |= streaks[0, j] > limits[0, j] or streaks[1, j] > limits[1, j]
        any_used |= present
        w.cleaned[j] = readings[j] if used[j] else f.outputs[j]
    score = 0.0
    for t in range(len(w.values)):
        score = max(score, w.values[t] / w.bars[t])
    w.score[0], w.stale[0] = score, stale
    return int(score > 1.0 or b.status[0] > 1.0 or stale or not any_used)
