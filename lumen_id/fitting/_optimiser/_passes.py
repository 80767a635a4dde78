"""The optimiser's two compiled passes over one record: its errors, and their derivatives."""

from typing import Any, NamedTuple

import numpy as np

from lumen_id._compiled import add_combination, inline, jit
from lumen_id.models import Kernel
from lumen_id.models.internal import call_step

LANES = 32
TRAIN, HELD_OUT, GAP = 0, 1, 2


class Signals(NamedTuple):
    """One record, samples by channels. ``part`` marks each sample TRAIN, HELD_OUT or GAP."""

    inputs: np.ndarray
    outputs: np.ndarray
    part: np.ndarray


class Derivatives(NamedTuple):
    """How a kernel depends on the parameters that are fitted.

    A network gives its ``weights`` and ``layout``. A model that is linear in its parameters leaves their
    derivatives at the end of its work array, and gives the ``rows`` of ``out`` that each one adds to. Any other
    gives ``variants``: the kernel's parameters again for each fitted one, with that one moved by ``steps``.
    """

    weights: np.ndarray = np.empty(0, np.float32)
    layout: np.ndarray = np.zeros(5, np.int64)
    rows: np.ndarray = np.empty((0, 0), np.int64)
    variants: np.ndarray = np.empty((0, 0))
    steps: np.ndarray = np.empty(0)


@inline
def _gather(z: np.ndarray, state: np.ndarray, inputs: np.ndarray, delays: np.ndarray, k: int) -> None:
    n = len(state)
    for i in range(n):
        z[i] = state[i]
    for i in range(inputs.shape[1]):
        z[n + i] = inputs[max(k - delays[i], 0), i]


@jit
def measure(
    kernel: Kernel,
    delays: np.ndarray,
    gain: np.ndarray,
    signals: Signals,
    state: np.ndarray,
    sums: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Simulate, and add to ``sums[part, output]`` the count, the squared errors and their squared block sums.

    ``gain`` (states by outputs, or empty) feeds errors back, which makes them one-step prediction errors.
    ``residuals`` is filled unless it is empty.
    """
    address, parameters, layout, n, n_inputs, n_outputs, work_size = kernel
    inputs, outputs, part = signals
    z, out, work = np.zeros(n + n_inputs), np.zeros(n + n_outputs), np.zeros(work_size)
    blocks = np.zeros((3, n_outputs))
    length = len(part)
    block = min(max(length // 25, 32), 1000)
    for k in range(length):
        _gather(z, state, inputs, delays, k)
        call_step(address, parameters, layout, z, out, work, work, 0)
        for i in range(n):
            state[i] = out[i]
        for j in range(n_outputs):
            at = k + delays[n_inputs + j]
            if at >= length or np.isnan(outputs[at, j]):
                continue
            error, where = outputs[at, j] - out[n + j], part[at]
            sums[where, j, 0] += 1.0
            sums[where, j, 1] += error * error
            blocks[where, j] += error
            if len(residuals):
                residuals[at, j] = error
            for i in range(len(gain)):
                state[i] += gain[i, j] * error
        if k % block == block - 1 or k == length - 1:
            for where in range(3):
                for j in range(n_outputs):
                    sums[where, j, 2] += blocks[where, j] ** 2
                    blocks[where, j] = 0.0


@inline
def _hidden_terms(
    weights: np.ndarray, start: int, units: int, z: np.ndarray, values: np.ndarray, outer: np.ndarray
) -> None:
    """Each hidden unit's value, and its derivative by each of its own weights."""
    width = len(z)
    for a in range(units):
        s = np.float32(0.0)
        for i in range(width):
            s += weights[np.uint64(start + a * width + i)] * z[i]
        root = np.float32(1.0) / np.sqrt(np.float32(1.0) + s * s)
        values[a], slope = s * root, root * root * root
        for i in range(width):
            outer[np.uint64(a * width + i)] = slope * z[i]


@inline
def _add_scaled(target: np.ndarray, at: int, factor: Any, source: np.ndarray, start: int, count: int) -> None:
    for i in range(count):
        target[np.uint64(at + i)] += factor * source[np.uint64(start + i)]


@jit
def accumulate(
    kernel: Kernel,
    derivatives: Derivatives,
    delays: np.ndarray,
    gain: np.ndarray,
    signals: Signals,
    precision: np.ndarray,
    state: np.ndarray,
    sensitivity: np.ndarray,
    rest: np.ndarray,
    sketch: np.ndarray,
    groups: int,
    seed: int,
    gradient: np.ndarray,
) -> None:
    """Carry the state's sensitivities through a record, summing the gradient and a sketch of the Jacobian.

    Columns are the initial state, the parameters, then ``gain``, padded to a multiple of LANES.
    ``gradient`` is exact. Each sample's weighted Jacobian rows are summed with random signs into ``groups``
    rows, which are dealt in turn onto the rows of ``sketch``. So ``sketch.T @ sketch`` is an unbiased
    estimate of the Gauss-Newton matrix, and is exact when there is a row for every measurement.
    ``rest`` is ``inv(I - A)`` if the state starts at equilibrium, and empty otherwise.
    """
    address, parameters, layout, n, n_inputs, n_outputs, work_size = kernel
    inputs, outputs, part = signals
    weights, shape, entered, variants, steps = derivatives
    m, columns, length = n + n_inputs, len(gradient), len(part)
    width, state_units, output_units = m + 1, shape[3], shape[4]
    network, predictor = len(weights) > 0, len(gain) > 0
    state_mixing = n * width
    state_hidden = state_mixing + n * state_units
    output_linear = state_hidden + state_units * width
    output_mixing = output_linear + n_outputs * width
    output_hidden = output_mixing + n_outputs * output_units
    count = len(weights) + len(entered) + len(steps)
    carried = n + output_linear if network and not predictor else columns

    z, out, moved = np.zeros(m), np.zeros(n + n_outputs), np.zeros(n + n_outputs)
    jacobian, work = np.zeros((n + n_outputs, m)), np.zeros(work_size)
    single = np.float32
    point, errors, weighting = np.ones(width, single), np.zeros(n_outputs), np.zeros(n_outputs)
    state_values, state_outer = np.zeros(state_units, single), np.zeros(state_units * width, single)
    output_values, output_outer = np.zeros(output_units, single), np.zeros(output_units * width, single)
    mix, factors = np.zeros(n_outputs, single), np.zeros(n + n_outputs, single)
    differences = np.zeros((n + n_outputs) * (count - len(weights)), single)
    spread = np.zeros(n * state_units * width, single)
    for i in range(n * state_units):
        for c in range(width):
            spread[i * width + c] = weights[state_mixing + i]
    # Two copies of the sensitivities, each followed by the outputs' rows, and last a partial gradient.
    size = (n + n_outputs) * columns
    rows = np.zeros(2 * size + columns, single)
    now, then, partial = 0, size, 2 * size
    for i in range(n * columns):
        rows[i] = sensitivity[i]
    random, dealt = np.uint64(2 * seed + 1), 0

    for k in range(-1 if len(rest) else 0, length):
        _gather(z, state, inputs, delays, k)
        call_step(address, parameters, layout, z, out, jacobian, work, 1)
        if network:
            for i in range(m):
                point[i] = z[i]
            _hidden_terms(weights, state_hidden, state_units, point, state_values, state_outer)
            _hidden_terms(weights, output_hidden, output_units, point, output_values, output_outer)
        for p in range(len(entered)):
            for i in range(entered.shape[1]):
                differences[entered[p, i] * count + p] = work[work_size - count + p]
        for p in range(len(steps)):
            call_step(address, variants[p], layout, z, moved, work, work, 0)
            for i in range(n + n_outputs):
                differences[i * count + p] = (moved[i] - out[i]) / steps[p]

        counted = False
        for j in range(n_outputs):
            at = k + delays[n_inputs + j]
            seen = k >= 0 and at < length and not np.isnan(outputs[at, j])
            errors[j] = outputs[at, j] - out[n + j] if seen else np.nan
            weighting[j] = precision[j] if seen and part[at] == TRAIN else 0.0
            counted |= weighting[j] > 0.0

        # Each task adds one combination of the outputs' rows: to the gradient, the sketch, or a plain row.
        for task in range(0 if counted else 1 + groups, 1 + groups + (n_outputs if predictor else 0)):
            target, at = rows, partial
            if task == 0:
                for j in range(n_outputs):
                    mix[j] = weighting[j] ** 2 * errors[j] if weighting[j] > 0.0 else 0.0
            elif task <= groups:
                for j in range(n_outputs):
                    mix[j] = 0.0
                for j in range(task - 1, n_outputs, groups):
                    random = random * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                    mix[j] = weighting[j] * (1.0 - 2.0 * (random >> np.uint64(63)))
                target, at = sketch, dealt
                dealt = dealt + columns if dealt + columns < len(sketch) else 0
            else:
                for j in range(n_outputs):
                    mix[j] = j == task - 1 - groups
                at = now + (n + task - 1 - groups) * columns
                for c in range(columns):
                    rows[np.uint64(at + c)] = 0.0
            for i in range(n):
                factors[i] = 0.0
            for j in range(n_outputs):
                if mix[j] == 0.0:
                    continue
                for i in range(n):
                    factors[i] += mix[j] * jacobian[n + j, i]
                if network:
                    _add_scaled(target, at + n + output_linear + j * width, mix[j], point, 0, width)
                    _add_scaled(
                        target,
                        at + n + output_mixing + j * output_units,
                        mix[j],
                        output_values,
                        0,
                        output_units,
                    )
                else:
                    _add_scaled(target, at + n, mix[j], differences, (n + j) * count, count)
            for a in range(output_units):
                s = single(0.0)
                for j in range(n_outputs):
                    s += mix[j] * weights[np.uint64(output_mixing + j * output_units + a)]
                _add_scaled(target, at + n + output_hidden + a * width, s, output_outer, a * width, width)
            for c in range(0, carried, LANES):
                add_combination(LANES, target, at + c, factors, 0, n, rows, now + c, columns)
        if k % 32 == 0 or k == length - 1:
            for c in range(columns):
                gradient[c] += rows[partial + c]
                rows[partial + c] = 0.0

        for i in range(n):
            at, terms = then + i * columns, n
            # Not zero, so that decaying sensitivities never become denormal numbers, which are slow.
            for c in range(min(carried + LANES, columns)):
                rows[np.uint64(at + c)] = 1e-15
            for c in range(n):
                factors[c] = jacobian[i, c]
            if network:
                _add_scaled(rows, at + n + i * width, single(1.0), point, 0, width)
                _add_scaled(
                    rows, at + n + state_mixing + i * state_units, single(1.0), state_values, 0, state_units
                )
                for c in range(state_units * width):
                    rows[np.uint64(at + n + state_hidden + c)] = (
                        spread[np.uint64(i * state_units * width + c)] * state_outer[c]
                    )
            else:
                _add_scaled(rows, at + n, single(1.0), differences, i * count, count)
            if k >= 0:
                state[i] = out[i]
            if predictor:
                terms += n_outputs
                for j in range(n_outputs):
                    factors[n + j] = 0.0
                    if not np.isnan(errors[j]):
                        factors[n + j] = -gain[i, j]
                        rows[at + n + count + i * n_outputs + j] = errors[j]
                        state[i] += gain[i, j] * errors[j]
            for c in range(0, carried, LANES):
                add_combination(LANES, rows, at + c, factors, 0, terms, rows, now + c, columns)
        if k >= 0:
            now, then = then, now
        else:
            for i in range(n):
                for c in range(0, carried, LANES):
                    add_combination(
                        LANES, rows, now + i * columns + c, rest, i * n, n, rows, then + c, columns
                    )
    for i in range(n * columns):
        sensitivity[i] = rows[now + i]
