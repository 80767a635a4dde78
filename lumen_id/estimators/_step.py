"""One compiled step of a filter ``f`` with its bank ``b``, and a run of such steps."""

from typing import Any

import numpy as np

from lumen_id._jit import finite, jit, pasted
from lumen_id.estimators._bank_kernels import drive, judge, match, mix, propagate, recall, restart, skip_spike
from lumen_id.estimators._kernels import (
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
from lumen_id.estimators._matrices import combine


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
    square = report[k + 2 * n_health :]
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


@pasted  # compiling it apart from `run` would take seconds more
def _step(f: Any, b: Any) -> int:
    """Take in ``f.commands`` and ``f.readings``. Return 1 if an event is due, and -1 on divergence."""
    past, commands, readings, flags = f.past, f.commands, f.readings, f.flags
    watching = len(b.kinds) > 0
    if flags[0]:
        if f.feedback:
            stale = False
            for i in range(len(past)):
                if finite(commands[i]):
                    stale |= f.delays[i] == 0 and past[i, 0] != commands[i]
                    past[i, 0] = commands[i]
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
                past[i, lag] = past[i, lag - 1]
            if finite(commands[i]):
                past[i, 0] = commands[i]
        if flags[0] % 64 == 0:
            maintain(f)
        if watching:
            drive(f, b)
            mix(f, b)
    linearize(f)
    weigh(f, readings)
    if watching:
        restart(f, b)
        drive(f, b)
        skip_spike(f, b)
    correct(f, readings)
    if watching:
        match(f, b)
        recall(f, b)
        judge(f, b)
    if watching or flags[1]:
        mix(f, b)
    _publish(f, b)
    flags[0] += 1
    total = 0.0
    for value in f.value:
        total += value
    return int(b.status[2] >= b.patience) if finite(total) else -1


@jit
def run(f: Any, b: Any, commands: np.ndarray, readings: np.ndarray, reports: np.ndarray, start: int) -> Any:
    """Step from sample ``start`` until `_step` asks for attention. Return that sample and the request."""
    given, measured, report = f.commands, f.readings, f.report
    for k in range(start, len(reports)):
        for i in range(commands.shape[1]):
            given[i] = commands[k, i]
        for j in range(len(measured)):
            measured[j] = readings[k, j]
        request = _step(f, b)
        for i in range(reports.shape[1]):
            reports[k, i] = report[i]
        if request:
            return k, request
    return len(reports), 0
