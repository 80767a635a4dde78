"""The filter's estimate before its first sample: around the rest state that fits the first readings.

``f``, ``g`` and ``b`` are the handles of a `Core`, its `Gate` and a `Bank`. ``slopes`` says how the model's
state and outputs follow each factor at rest, and then each entry of the state. All is taken as linear in these.
"""

from typing import Any

import numpy as np

from lumen_id._compiled import finite, jit, solve
from lumen_id.estimators._filter._bank_kernels import SLOTS
from lumen_id.estimators._filter._gate_kernels import WILD_READING, leaps_out, unknown_variance
from lumen_id.estimators._filter._kernels import FLOOR, novelty, whiten
from lumen_id.models.internal import evaluate, settle

# How far from rest a run may start, in state scales. The first sample chooses.
_SPREADS = (0.01, 0.06, 0.3, 1.0, 5.0)
# One sample cannot tell a plant in motion from one with other health. So a filter with factors allows for
# any state that is usual.
_IN_MOTION = 1.0


@jit
def start(f: Any, g: Any, b: Any) -> None:
    """Set the prior from the first ``commands`` and ``readings``."""
    n, p, m, z = f.order, f.n_factors, len(f.readings), f.z
    for i in range(len(z)):
        z[i] = f.nominal[i]
    for i in range(len(f.past)):
        z[n + i] = f.lagged[i] = g.commands[i] = f.commands[i] if finite(f.commands[i]) else z[n + i]
        for lag in range(f.past.shape[1]):
            f.past[i, lag] = z[n + i]
    slopes, parts = np.zeros((n + m, p + n)), np.zeros((2 * m, m))
    spread = doubt = 1.0
    for remaining in range(2 if p else 0, -1, -1):
        resting = _rest(f, slopes)
        doubt = novelty(f)
        _expect(f, g, slopes, doubt, parts)
        spread, least = _SPREADS[0], np.inf
        for candidate in _SPREADS:
            surprise = _surprise(f, parts, candidate)
            if surprise < least and (candidate >= _IN_MOTION or not p):
                spread, least = candidate, surprise
        if remaining:
            _surprise(f, parts, spread)
            _move_factors(f, slopes)
        seen = 0
        for j in range(m):
            seen += f.used[j]
        spread = spread if resting and seen else max(spread, _IN_MOTION)
    _set_prior(f, slopes, doubt, spread)
    for i in range(len(f.previous)):  # the commands that are under way in a dead time
        for lag in range(1, f.delays[i] + 1):
            scale = min(spread, _IN_MOTION) * g.command_scale[i]
            f.past_variance[i, lag] = unknown_variance(scale, f.delays[i] + 1 - lag)
    forget(f, b)


@jit
def _rest(f: Any, slopes: np.ndarray) -> bool:
    """Bring the state in ``z`` to rest, fill ``slopes`` there, and say whether there is a rest."""
    n, p, z, jacobian = f.order, f.n_factors, f.z, f.jacobian
    resting = settle(f.kernel, z[:n], f.scale[p : p + n], z[n:])
    for i in range(0 if resting else n):
        z[i] = f.nominal[i]
    evaluate(f.kernel, z, f.out, jacobian, f.work, True)
    matrix, move = np.zeros((n, n)), f.column[:n]
    for k in range(p + n):
        for i in range(n):
            move[i] = i == k - p if k >= p or not resting else jacobian[i, f.columns[k]]
            for j in range(n if k < p else 0):
                matrix[i, j] = (1 + 1e-9) * (i == j) - jacobian[i, j]
        if k < p:
            solve(matrix, move)
        for i in range(n):
            slopes[i, k] = move[i]
        for r in range(n, len(slopes)):
            slopes[r, k] = jacobian[r, f.columns[k]]
            for i in range(n if k < p else 0):
                slopes[r, k] += jacobian[r, i] * move[i]
    return resting


@jit
def _expect(f: Any, g: Any, slopes: np.ndarray, doubt: float, parts: np.ndarray) -> None:
    """The readings at the factors' means. ``parts`` gets their covariance at rest, then per squared spread."""
    n, p, m = f.order, f.n_factors, len(f.readings)
    for j in range(m):
        f.outputs[j] = f.expected[j] = f.out[n + j]
        for k in range(p):
            f.expected[j] += slopes[n + j, k] * (f.nominal[f.columns[k]] - f.z[f.columns[k]])
        miss = abs(f.readings[j] - f.expected[j])
        f.used[j] = f.usable[j] and miss < WILD_READING * f.output_scale[j] and not leaps_out(f, g, j, miss)
        for i in range(m):
            at_rest, loose = doubt * f.offset_start[j, i] + f.sensor[j, i], 0.0
            for k in range(p):
                at_rest += slopes[n + j, k] * slopes[n + i, k] * f.health_start[k]
            for k in range(p, p + n):
                loose += slopes[n + j, k] * slopes[n + i, k] * f.scale[k] ** 2
            parts[j, i], parts[m + j, i] = at_rest, loose
        parts[j, j] += f.sensor_relative[j] * f.outputs[j] ** 2


@jit
def _surprise(f: Any, parts: np.ndarray, spread: float) -> float:
    """Twice the negative log likelihood of the first readings, under this distance from rest."""
    m, total = len(f.readings), 0.0
    for j in range(m):
        for i in range(m):
            f.spread[j, i] = parts[j, i] + spread * spread * parts[m + j, i]
    whiten(f, f.readings)
    for j in range(m):
        total += f.whitened[j] ** 2 - 2.0 * np.log(f.whitener[j, j]) if f.used[j] else 0.0
    return total


@jit
def _move_factors(f: Any, slopes: np.ndarray) -> None:
    """Put the factors in ``z`` where the readings say, at most three standard deviations from their means."""
    m, weights = len(f.readings), f.misses
    for j in range(m):
        weights[j] = 0.0
        for i in range(j, m):
            weights[j] += f.whitener[i, j] * f.whitened[i]
    for k in range(f.n_factors):
        move, reach = 0.0, 3.0 * np.sqrt(f.health_start[k])
        for j in range(m):
            move += f.health_start[k] * slopes[f.order + j, k] * weights[j]
        f.z[f.columns[k]] = f.nominal[f.columns[k]] + min(max(move, -reach), reach)


@jit
def _set_prior(f: Any, slopes: np.ndarray, doubt: float, spread: float) -> None:
    n, p, m, size, covariance = f.order, f.n_factors, len(f.readings), len(f.mean), f.padded_covariance
    basis, variance = np.zeros((size, p + n)), f.column
    for k in range(p + n):
        variance[k] = f.health_start[k] if k < p else (spread * f.scale[k]) ** 2
        f.mean[k], basis[k, k] = f.z[f.columns[k]], 1.0
        for i in range(n):
            basis[p + i, k] = slopes[i, k]
        for j in range(m):
            for i in range(f.lines[j], f.lines[j + 1]):
                f.mean[i], basis[i, k] = f.out[n + j], slopes[n + j, k]
    for i in range(size):
        for j in range(i + 1):
            total = 0.0
            for k in range(p + n):
                total += basis[i, k] * variance[k] * basis[j, k]
            covariance[i, j] = covariance[j, i] = total
        f.shift[i] = 0.0
        for k in range(p):
            f.shift[i] += basis[i, k] * (f.z[f.columns[k]] - f.nominal[f.columns[k]])
        f.mean[i] -= f.shift[i]
        covariance[i, i] += (FLOOR + (0.3 * spread) ** 2 * (i >= f.lines[0])) * f.scale[i] ** 2
    for j in range(m):
        for i in range(m):
            covariance[f.offsets + j, f.offsets + i] += doubt * f.offset_start[j, i]
    for i in range(f.rates, f.lines[0]):
        covariance[i, i] += f.rate_start[i - f.rates]
    f.flags[1] = 1


@jit
def forget(f: Any, b: Any) -> None:
    """Clear the bank's evidence."""
    b.status[0] = b.status[1] = b.status[2] = 0.0
    for r in range(len(b.signatures)):
        for c in range(b.signatures.shape[1]):
            b.signatures[r, c] = 0.0
    for h in range(len(b.kinds)):
        i, b.evidence[h] = b.indices[h], 0.0
        if h >= b.first_sensor:
            b.seeds[h] = f.outputs[i] if h < b.first_valve else f.past[i, f.delays[i]]
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            b.match[c] = b.information[c] = b.excess[c] = b.fit[c] = b.muffling[c] = 0.0
            b.age[c], b.recalled[c], b.upcoming[c] = 0, b.seeds[h], b.seeds[h]
