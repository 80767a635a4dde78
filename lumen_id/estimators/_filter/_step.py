"""One compiled step of a filter ``f`` with its gate ``g`` and its bank ``b``, and a run of such steps."""

from typing import Any

import numpy as np

from lumen_id._compiled import combine, finite, jit, pasted
from lumen_id.estimators._filter._bank_kernels import drive, judge, match, mix, propagate, recall, restart
from lumen_id.estimators._filter._gate_kernels import (
    GLITCH,
    admit,
    keep_sample,
    load_sample,
    release,
    screen_commands,
    screen_readings,
)
from lumen_id.estimators._filter._kernels import (
    SLOW_LAG,
    agitate,
    correct,
    expect,
    extrapolate,
    linearize,
    maintain,
    predict,
    weigh,
)

# What a step may ask of its caller: to adopt an event, or to start again since the first readings were bad.
DIVERGED, EVENT, FALSE_START = -1, 1, 2
_EARLY = 10 * GLITCH  # samples, by which bad first readings have shown


@jit
def _publish(f: Any, b: Any) -> None:
    """Write the best estimate to ``report``, in the order of `Core.parts`."""
    expect(f)
    report, mean, shift, past, delays, taps, lines = (
        f.report,
        f.mean,
        f.shift,
        f.past,
        f.delays,
        f.taps,
        f.lines,
    )
    n_factors, n_outputs, k = f.n_factors, len(taps), f.order
    for i in range(k):
        report[i] = mean[n_factors + i] + shift[n_factors + i]
    for i in range(len(past)):
        for lag in range(1, delays[i] + 1):
            report[k] = f.held[i] if finite(f.held[i]) else past[i, lag]
            k += 1
    for j in range(n_outputs):
        tap = taps[j]
        for _ in range(lines[j + 1] - lines[j]):
            tap = tap - 1 if tap > lines[j] else lines[j + 1] - 1
            report[k] = mean[tap] + shift[tap]
            k += 1
    outputs, innovations, whitened, used = f.outputs, f.innovations, f.whitened, f.used
    for j in range(n_outputs):
        report[k + j] = mean[f.offsets + j] + shift[f.offsets + j]
        report[k + n_outputs + j] = outputs[j]
        report[k + 2 * n_outputs + j] = innovations[j]
        report[k + 3 * n_outputs + j] = whitened[j] if used[j] else np.nan
    k += 4 * n_outputs
    n_health, covariance, signatures = f.n_health, f.padded_covariance, b.signatures
    screened = report[k + 2 * n_health :]
    for j in range(n_outputs):
        screened[j] = f.verdicts[j]
    for i in range(len(f.previous)):
        screened[n_outputs + i] = f.command_gaps[i]
    square = screened[n_outputs + len(f.previous) :]
    for i in range(n_factors):
        combine(square[i * n_factors : (i + 1) * n_factors], 1.0, covariance[i], -shift[i], shift)
    for h in range(len(b.kinds) if f.flags[1] else 0):
        c = b.best[h]
        weight = b.status[1] * b.shares[h] * (b.sizes[h] ** 2 + 1.0 / (b.information[c] + b.precisions[c]))
        if weight > 0.0:
            for i in range(n_factors):
                f.column[i] = signatures[i, c]
            for i in range(n_factors):
                row = square[i * n_factors : (i + 1) * n_factors]
                combine(row, 1.0, row, weight * f.column[i], f.column)
    for i in range(n_health):
        report[k + i] = mean[i] + shift[i] if n_factors else past[len(past) - n_health + i, 0]
        report[k + n_health + i] = np.sqrt(max(square[i * n_factors + i], 0.0)) if n_factors else 0.0


@jit
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@pasted
def _forecast(f: Any, g: Any, b: Any) -> None:
    """The time update, and the innovations of ``f.readings``."""
    past, variance, commands, watching = f.past, f.past_variance, g.commands, len(b.kinds) > 0
    if f.flags[0]:
        if f.feedback:
            stale = False
            for i in range(len(past)):
                stale |= f.delays[i] == 0 and past[i, 0] != commands[i]
                past[i, 0], variance[i, 0] = commands[i], g.variances[i]
            if stale:
                linearize(f)
                extrapolate(f)
        if watching:
            propagate(f, b)
        agitate(f)
        predict(f)
        for i in range(len(past)):
            f.lagged[i] += SLOW_LAG * (past[i, f.delays[i]] - f.lagged[i])
            for lag in range(f.delays[i], 0, -1):
                past[i, lag], variance[i, lag] = past[i, lag - 1], variance[i, lag - 1]
            past[i, 0], variance[i, 0] = commands[i], g.variances[i]
        if f.flags[0] % 64 == 0:
            maintain(f)
        if watching:
            drive(f, b)
            mix(f, b)
    else:
        for i in range(len(past)):
            variance[i, 0] = g.variances[i]
    linearize(f)
    weigh(f, f.readings)


@pasted
def _update(f: Any, g: Any, b: Any) -> None:
    """The measurement update, of the filter and of the bank."""
    watching = len(b.kinds) > 0
    admit(f, g)
    if watching:
        restart(f, b)
        drive(f, b)
    correct(f, f.readings)
    if watching:
        match(f, b)
        recall(f, b)
        judge(f, b)
    if watching or f.flags[1]:
        mix(f, b)
    _publish(f, b)
    f.flags[0] += 1


@jit
def _began_with_the_run(f: Any, b: Any) -> bool:
    """Whether the likeliest event, early in a run, is no more than the end of a glitch in the first readings."""
    leader = 0
    for h in range(len(b.kinds)):
        leader = h if b.shares[h] > b.shares[leader] else leader
    return f.flags[0] <= _EARLY and f.flags[0] - 1 - b.age[b.best[leader]] <= GLITCH


@pasted  # compiling it apart from `run` would take seconds more
def _step(f: Any, g: Any, b: Any) -> int:
    """Take in ``f.commands`` and ``f.readings``, after any samples that were wrongly held back."""
    screen_commands(f, g)
    row = rows = 0  # of the kept samples, while they are replayed
    while True:
        _forecast(f, g, b)
        if not rows:
            lasting = screen_readings(f, g, b.status[0])
            if keep_sample(f, g):
                _copy(f.checkpoint, f.estimate)
                _copy(b.checkpoint, b.estimate)
            if lasting:
                release(f, g)
                rows, g.kept[0] = g.kept[0], 0
            if rows:
                if f.flags[0] + 1 - rows <= GLITCH and not g.restarted[0]:
                    f.flags[0] += 1
                    return FALSE_START
                _copy(f.estimate, f.checkpoint)
                _copy(b.estimate, b.checkpoint)
                load_sample(f, g, row)
        _update(f, g, b)
        row += 1
        if row >= rows:
            break
        load_sample(f, g, row)
    if b.status[2] and g.glitches and not g.restarted[0] and _began_with_the_run(f, b):
        return FALSE_START
    total = 0.0
    for value in f.value:
        total += value
    return EVENT * (b.status[2] >= b.patience) if finite(total) else DIVERGED


@jit
def run(
    f: Any, g: Any, b: Any, commands: np.ndarray, readings: np.ndarray, reports: np.ndarray, start: int
) -> Any:
    """Step from sample ``start`` until `_step` asks for attention. Return that sample and the request."""
    given, measured, report = f.commands, f.readings, f.report
    for k in range(start, len(reports)):
        for i in range(commands.shape[1]):
            given[i] = commands[k, i]
        for j in range(len(measured)):
            measured[j] = readings[k, j]
        request = _step(f, g, b)
        for i in range(reports.shape[1]):
            reports[k, i] = report[i]
        if request:
            return k, request
    return len(reports), 0
