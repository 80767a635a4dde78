"""Residuals that last, and the test of their distance. ``w`` is the handle of a `Watch`, and ``f`` that of a `Core`.

The filter follows a faulty plant, so its innovations fade. Residuals that last come from a *shadow*: a free
run of the model from an estimate that is older than the fault. Two shadows are restarted in turn, the older
one is used, and neither is restarted while an alarm is up. Where the filter's estimates make a worse start than
none, as on a rough burn, they are restarted only at the beginning of a run.
"""

from typing import Any

import numpy as np

from lumen_id._compiled import finite, inline, jit
from lumen_id.models.internal import advance

AGEING_STEP, AGEING_RATE = 0.25, 0.01  # in a factor's scales, and those per sample: anything less is ageing
SETTLING = 10  # samples in which the filter finds the state again once the commands are known
_RESTART, _EARLY = 64, 12  # samples
START_UP = 16  # samples in which the filter finds the state of a run that begins in motion
_QUICK, _STEADY, _DISTANCE = 0.3, 0.06, 0.2  # the weight of a new sample in the features, and in the distance
_DECAY = 0.95  # per sample, of the peak residual and of leeway that was not used
_SWEEPS = 4  # of Gauss-Seidel, for the residuals of sensors that were not read


def feature_names(outputs: list[str]) -> list[str]:
    groups = [f"{group}_{name}" for group in ("quick", "steady", "early") for name in outputs]
    return [*groups, "log_size"]


@inline
def _age(w: Any, f: Any) -> None:
    """Let the shadows' health follow the filter's as far as ageing, or a first look at the unit, explains."""
    n_commands, first = len(f.previous), len(w.trial) + 4 * len(f.readings)
    for i in range(f.n_health):
        deviation, step = f.report[first + f.n_health + i], w.health_scale[i]
        health = (
            f.report[first + i] if w.only_ageing[0] else f.mean[i]
        )  # which has no part of a suspected jump
        learned = w.first_look * max(w.least_deviations[i] - deviation, 0.0)
        w.least_deviations[i] = min(w.least_deviations[i], deviation) if f.flags[0] > 1 else deviation
        for s in range(2):
            most, leeway = AGEING_STEP * step, w.leeway[s, i]
            if leeway > most:
                leeway = most + _DECAY * (leeway - most)
            elif not w.alarmed[0]:
                leeway = min(leeway + AGEING_RATE * step, most)
            if not w.alarmed[0] or w.only_ageing[0]:
                leeway += learned
                move = min(max(health - w.inputs[s, n_commands + i], -leeway), leeway)
                w.inputs[s, n_commands + i] += move
                leeway -= abs(move)
            w.leeway[s, i] = leeway


@jit
def run_shadows(w: Any, f: Any) -> None:
    states, inputs, offsets, report, trial = w.states, w.inputs, w.offsets, f.report, w.trial
    sample, n_commands, m, length = f.flags[0] - 1, len(f.previous), len(f.readings), len(trial)
    for s in range(2 if sample else 0):
        for i in range(n_commands if f.feedback else 0):
            inputs[s, i] = f.past[i, 0]
        advance(f.kernel, w.delays, states[s], inputs[s : s + 1], w.predicted)
        for j in range(m):
            offsets[s, j] *= f.decay[j]
    # A free run cannot know what an unknown command did to the state. The filter can.
    w.guided[0] = max(w.guided[0] - 1, 0)
    for i in range(n_commands):
        if f.past_variance[i, f.delays[i]] > 0.0:
            w.guided[0] = SETTLING
    due = sample % _RESTART == 0 or (sample < _RESTART and sample & (sample - 1) == 0)
    due = due and (w.restarts or sample <= START_UP) and not (w.alarmed[0] or w.blind[0])
    for s in range(2):
        anew = sample == 0 or (due and s == w.older[0])
        for i in range(length if anew or (w.guided[0] and not w.alarmed[0]) else 0):
            states[s, i] = report[i]
        if anew:
            for j in range(m):
                offsets[s, j] = report[length + j]
            for i in range(f.n_health):
                inputs[s, n_commands + i] = report[length + 4 * m + i]
        for i in range(n_commands):
            inputs[s, i] = f.past[i, 0]
    if due:
        w.older[0] = 1 - w.older[0]
    if w.ages and not w.blind[0]:
        _age(w, f)
    s = w.older[0]
    for i in range(length):
        trial[i] = states[s, i]
    advance(f.kernel, w.delays, trial, inputs[s : s + 1], w.predicted)
    for j in range(m):
        w.expected[j] = w.predicted[0, j] + offsets[s, j]
        w.residuals[j] = f.readings[j] - w.expected[j] if w.fresh[j] and not w.blind[0] else np.nan


@jit
def stabilised(value: Any, origin: Any, bend: Any) -> Any:
    """The inverse hyperbolic sine, under which errors that grow with the distance from ``origin`` are alike."""
    return np.arcsinh((value - origin) * bend) / bend


@jit
def distance(w: Any, f: Any, last: float) -> float:
    """The smoothed Mahalanobis distance of the residuals, less its healthy mean. It also updates ``peak``."""
    whitener, errors, white, m, count = w.whitener, w.errors, w.white, len(w.residuals), 0
    w.peak[0] *= _DECAY
    for j in range(m):
        w.counted[j] = finite(w.residuals[j])
        if w.counted[j]:
            error, origin, bend = w.residuals[j], w.transform[0, j], w.transform[1, j]
            if bend:
                error = stabilised(f.readings[j], origin, bend) - stabilised(w.expected[j], origin, bend)
            error = min(max(error / w.error_scale[j], -1e4), 1e4)
            w.peak[0], w.last_errors[j] = max(w.peak[0], abs(error)), error
            w.counted[j] = not w.pending[j]
            errors[j] = error if w.counted[j] else errors[j]
        count += w.counted[j]
    if not count:
        return last
    for j in range(m):
        total = 0.0
        for i in range(j + 1):
            total += whitener[j, i] * errors[i]
        white[j] = total
    # A sensor that was not read gets the residual that the others make likeliest.
    for _ in range(_SWEEPS if count < m else 0):
        for i in range(m):
            if not w.counted[i]:
                pull, weight = 0.0, 0.0
                for j in range(i, m):
                    pull, weight = pull + whitener[j, i] * white[j], weight + whitener[j, i] ** 2
                errors[i] -= pull / weight
                for j in range(i, m):
                    white[j] -= whitener[j, i] * pull / weight
    total = 0.0
    for j in range(m):
        total += min(white[j] ** 2, w.largest)
    return last + _DISTANCE * ((total - count) / np.sqrt(2.0 * m) - last)


@jit
def describe_residuals(w: Any) -> None:
    """The classifier's features."""
    residuals, scale, smoothed, features, m = (
        w.residuals,
        w.residual_scale,
        w.smoothed,
        w.features,
        len(w.residuals),
    )
    for j in range(m):
        scaled = residuals[j] / scale[j] if abs(residuals[j]) < 1e4 * scale[j] else smoothed[0, j]
        smoothed[0, j] += _QUICK * (scaled - smoothed[0, j])
        smoothed[1, j] += _STEADY * (scaled - smoothed[1, j])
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
