"""The compiled parts of the extended Kalman filter. ``f`` is the handle of a `Core`, which describes the fields."""

from typing import Any

import numpy as np

from lumen_id._compiled import (
    BLOCK,
    accumulate,
    combine,
    finite,
    jit,
    multiply,
    multiply_lower,
    transpose,
    transpose_in_place,
)
from lumen_id.models.internal import evaluate

SLOW_LAG = 0.15  # share of the remaining way that a slow valve covers per sample
SLOPE_ERROR = 0.3  # the relative error of the model's slopes, over the range that an unknown command may have
FLOOR = 1e-12  # variance added at each step, in squared scales, to keep the covariance definite


@jit
def transition(f: Any, forward: np.ndarray, rows: np.ndarray, scratch: np.ndarray) -> None:
    """Multiply ``rows`` from the left by the state transition matrix, in place."""
    multiply(scratch, forward, rows, f.every[: len(f.columns)])
    for r in range(len(f.targets)):
        combine(rows[f.targets[r]], 1.0, scratch[r], 0.0, scratch[r])
    for i in range(f.lines[0] - f.rates):
        combine(rows[i], 1.0, rows[i], 1.0, rows[f.rates + i])
    for i in range(len(f.decay)):
        row = rows[f.offsets + i]
        combine(row, f.decay[i], row, 0.0, row)


@jit
def observation(f: Any, direct: np.ndarray, rows: np.ndarray, seen: np.ndarray) -> None:
    """Fill ``seen`` with the observation matrix times ``rows``."""
    r = len(f.prompt)
    multiply(seen[:r], direct, rows, f.shared[: f.counts[0]])
    for k in range(f.counts[1]):
        i, c = f.lone[k, 0], f.lone[k, 1]
        combine(seen[i], 1.0, seen[i], direct[i, c], rows[c])
    for j in range(len(f.taps) - 1, -1, -1):
        r -= f.taps[j] < 0
        combine(seen[j], 1.0, rows[f.offsets + j], 1.0, seen[r] if f.taps[j] < 0 else rows[f.taps[j]])


@jit
def linearize(f: Any) -> None:
    """Evaluate the model at the best estimate, and fill in the transition and observation matrices."""
    z, jacobian, mean, shift, past, delays = f.z, f.jacobian, f.mean, f.shift, f.past, f.delays
    n, n_factors, n_known = f.order, f.n_factors, len(past)
    for i in range(n):
        z[i] = mean[n_factors + i] + shift[n_factors + i]
    for i in range(n_known):
        asked = past[i, delays[i]]
        applied = f.held[i] if finite(f.held[i]) else asked + f.slowness[i] * (f.lagged[i] - asked)
        f.applied[i], z[n + i] = applied, applied + f.input_shift[i]
    for i in range(n_factors):
        z[n + n_known + i] = mean[i] + shift[i]
    evaluate(f.kernel, z, f.out, jacobian, f.work, True)
    n_shared = n_lone = 0
    for c in range(len(f.columns)):
        slopes, count, last = jacobian[:, f.columns[c]], 0, 0
        for r in range(len(f.sources)):
            f.forward[r, c] = slopes[f.sources[r]]
        for r in range(len(f.prompt)):
            f.direct[r, c] = slope = slopes[n + f.prompt[r]]
            if slope != 0.0:
                count, last = count + 1, r
        f.shared[n_shared], f.lone[n_lone, 0], f.lone[n_lone, 1] = c, last, c
        n_shared, n_lone = n_shared + (count > 1), n_lone + (count == 1)
    f.counts[0], f.counts[1] = n_shared, n_lone


@jit
def extrapolate(f: Any) -> None:
    """The model's next state and outputs at the filter's mean, from its linearisation."""
    z, away, jacobian, value, mean, columns = f.z, f.away, f.jacobian, f.value, f.mean, f.columns
    out, applied = f.out, f.applied
    for c in range(len(columns)):
        away[columns[c]] = mean[c] - z[columns[c]]
    for i in range(len(applied)):
        away[f.order + i] = applied[i] - z[f.order + i]
    for r in range(len(value)):
        total = out[r]
        for c in range(len(away)):
            total += jacobian[r, c] * away[c]
        value[r] = total


@jit
def novelty(f: Any) -> float:
    """How many times its usual variance the model's error has at the point of its last evaluation."""
    familiar, distances, count = f.familiar, f.distances, len(f.distances)
    for p in range(count):
        distances[p] = 0.0
    for j in range(len(familiar) if count else 0):
        here = f.out[f.order + j] / familiar[j, count]
        for p in range(count):
            distances[p] += (familiar[j, p] - here) ** 2
    nearest = 16.0 if count else 0.0
    for p in range(count):
        nearest = min(nearest, distances[p])
    return max(nearest * np.sqrt(nearest), 1.0)


@jit
def agitate(f: Any) -> None:
    """Weigh the process noise by how new this operating point is and how much the commands move."""
    stir, previous, sample = f.stir, f.previous, f.flags[0] - 1
    if sample % 4 == 0:
        f.doubt[0] = novelty(f)
    stir[0] = f.doubt[0] * f.doubt[1]
    for i in range(len(previous)):
        now = f.z[f.order + i]
        # A move is measured from the recent mean, so that a long ramp counts as well as a step.
        move = now - previous[i] if sample else 0.0
        unknown = min(f.past_variance[i, f.delays[i]], 1.0 / f.stir_scale[i])
        previous[i] = now - (1.0 - SLOW_LAG) * move
        stir[1 + i] = 0.3 * stir[0] * f.stir_scale[i] * (move * move + unknown)


@jit
def allow_for_commands(
    f: Any, covariance: np.ndarray, rows: np.ndarray, slopes: np.ndarray, first: int
) -> None:
    """Add the effect of unknown commands to ``rows``, whose rows in the Jacobian are ``first + slopes``."""
    for i in range(len(f.past)):
        variance, column = f.past_variance[i, f.delays[i]], f.order + i
        for r in range(len(rows) if variance > 0.0 and not finite(f.held[i]) else 0):
            effect = variance * f.jacobian[first + slopes[r], column]
            for c in range(len(rows)):
                share = 1.0 + SLOPE_ERROR**2 * (r == c)
                covariance[rows[r], rows[c]] += share * effect * f.jacobian[first + slopes[c], column]


@jit
def predict(f: Any) -> None:
    mean, covariance, targets, first = f.mean, f.padded_covariance, f.targets, f.n_factors
    for r in range(len(targets)):
        mean[targets[r]] = f.value[f.sources[r]]
    for i in range(f.lines[0] - f.rates):
        mean[i] += mean[f.rates + i]
    for i in range(len(f.decay)):
        mean[f.offsets + i] *= f.decay[i]
    transition(f, f.forward, covariance, f.moved)
    transpose_in_place(covariance)
    transition(f, f.forward, covariance, f.moved)
    for k in range(len(f.weights)):
        f.weights[k] = 0.0
    for k in range(len(f.stir)):
        f.weights[min(k, len(f.weights) - 1)] += f.stir[k]
    multiply(f.spare, f.weights, f.process, f.every[: len(f.weights)])
    block = f.rates - first
    for i in range(block):
        row = covariance[first + i, first : f.rates]
        combine(row, 1.0, row, 1.0, f.spare[i * block :])
    for i in range(len(mean)):
        covariance[i, i] += f.walk[i]
    allow_for_commands(f, covariance, targets, f.sources, 0)
    # Each delay line is a ring: its tap is read, overwritten, and moved on.
    taps, lines, r = f.taps, f.lines, f.order
    for j in range(len(taps)):
        if taps[j] >= 0:
            taps[j] = taps[j] + 1 if taps[j] + 1 < lines[j + 1] else lines[j]
            targets[r] = taps[j]
            r += 1


@jit
def maintain(f: Any) -> None:
    """Remove rounding's asymmetry, and bound the variance of factors that the data do not show."""
    covariance, column, size = f.padded_covariance, f.column, len(f.mean)
    for i in range(size):
        for j in range(i):
            covariance[i, j] = covariance[j, i] = 0.5 * (covariance[i, j] + covariance[j, i])
    for k in range(f.n_factors):
        variance = covariance[k, k]
        if variance > f.ceiling[k]:
            share = (variance - f.ceiling[k]) / (variance * variance)
            for i in range(size):
                column[i] = covariance[k, i]
            for i in range(size):
                for j in range(size):
                    covariance[i, j] -= share * column[i] * column[j]


@jit
def expect(f: Any) -> None:
    """What each sensor should read at the filter's mean, and at the best estimate."""
    extrapolate(f)
    mean, taps, expected, value, outputs = f.mean, f.taps, f.expected, f.value, f.outputs
    for j in range(len(taps)):
        expected[j] = (value[f.order + j] if taps[j] < 0 else mean[taps[j]]) + mean[f.offsets + j]
        outputs[j] = expected[j]
    if f.flags[1]:
        shifted, input_shift, jacobian = f.shifted, f.input_shift, f.jacobian
        observation(f, f.direct, f.shift_column, shifted)
        for j in range(len(taps)):
            outputs[j] += shifted[j, 0]
            for i in range(len(input_shift) if taps[j] < 0 else 0):
                outputs[j] += jacobian[f.order + j, f.order + i] * input_shift[i]


@jit
def weigh(f: Any, readings: np.ndarray) -> None:
    """The innovations and their covariance."""
    outputs, motion, spread, taps, mean = f.outputs, f.motion, f.spread, f.taps, f.mean
    sensor, innovations, n_outputs = f.sensor, f.innovations, len(readings)
    for j in range(n_outputs):
        motion[j] = outputs[j]
    expect(f)
    observation(f, f.direct, f.padded_covariance, f.cross)
    transpose(f.turned, f.cross)
    observation(f, f.direct, f.turned, spread)
    allow_for_commands(f, spread, f.prompt, f.prompt, f.order)
    unrest = f.unrest
    for j in range(n_outputs):
        move = (outputs[j] - motion[j]) ** 2 if f.flags[0] else 0.0
        if taps[j] >= 0 and f.lines[j + 1] - f.lines[j] > 1:
            following = taps[j] + 1 if taps[j] + 1 < f.lines[j + 1] else f.lines[j]
            move += (mean[following] + f.shift[following] - mean[taps[j]] - f.shift[taps[j]]) ** 2
        unrest[j] = 0.5 * (unrest[j] + move) + 1e-100
        combine(spread[j, :n_outputs], 1.0, spread[j], 1.0, sensor[j])
        spread[j, j] += f.sensor_relative[j] * outputs[j] ** 2 + f.sensor_motion[j] * unrest[j]
        innovations[j] = readings[j] - outputs[j]
        f.deviations[j] = np.sqrt(spread[j, j])


@jit
def whiten(f: Any, readings: np.ndarray) -> None:
    """Factor ``spread`` in place, and make ``readings`` less ``expected`` independent and of unit variance.

    A sensor that is not ``used`` gets a zero row in the whitening matrix.
    """
    root, whitener = f.spread, f.whitener
    for j in range(len(readings)):
        first, earlier, row = j - j % BLOCK, f.every[:j], whitener[j]
        for i in range(len(row)):
            row[i] = i == j
        accumulate(root[j, first:], -1.0, root[:, j], root[:, first:], earlier)
        accumulate(row[: first + BLOCK], -1.0, root[:, j], whitener, earlier)
        pivot = 1.0 / np.sqrt(root[j, j]) if f.used[j] and root[j, j] > 0.0 else 0.0
        combine(root[j], pivot, root[j], 0.0, row)
        combine(row, pivot, row, 0.0, row)
        f.misses[j], total = readings[j] - f.expected[j] if f.used[j] else 0.0, 0.0
        for i in range(j + 1):
            total += row[i] * f.misses[i]
        f.whitened[j] = total


@jit
def correct(f: Any, readings: np.ndarray) -> None:
    """Update with the sensors in use."""
    whiten(f, readings)
    sensors = f.every[: len(readings)]
    multiply_lower(f.gain, f.whitener, f.cross, sensors)
    accumulate(f.padded_covariance[: len(f.mean)], -1.0, f.gain.T, f.gain, sensors)
    accumulate(f.mean, 1.0, f.whitened, f.gain, sensors)
