"""The equations of the extended Kalman filter, compiled. F is the transition matrix and H the observation matrix."""

import numpy as np

from lumen_id._compiled import (
    BLOCK,
    accumulate,
    combine,
    finite,
    inline,
    jit,
    multiply,
    multiply_lower,
    transpose,
    transpose_in_place,
)
from lumen_id.estimators._filter._records import SLOW_LAG, Ekf
from lumen_id.models.internal import evaluate

TINY = 1e-100  # keeps a decaying average clear of subnormal numbers, which are slow
_SLOPE_ERROR = 0.3  # the relative error of the model's slopes, over the range of an unknown command
_FURTHEST = 4.0  # units of distance from the training region, beyond which the process noise grows no more
_NOVELTY_PERIOD = 4  # samples between two searches of that region, which are costly
_MOVE_WEIGHT = 0.3  # scales a command's squared distance from its moving average to about its squared steps
_RATE_WEIGHT = 0.5  # of the latest sample in an output's squared rate


@inline
def copy(target: np.ndarray, source: np.ndarray) -> None:
    """``target[:] = source[: len(target)]``, which takes numba seconds to compile."""
    for i in range(len(target)):
        target[i] = source[i]


@jit
def transition(ekf: Ekf, forward: np.ndarray, rows: np.ndarray, scratch: np.ndarray) -> None:
    """Multiply ``rows`` from the left by F, in place."""
    targets, decay = ekf.state.targets, ekf.noise.decay
    multiply(scratch, forward, rows, ekf.every[: ekf.offsets])
    for r in range(len(targets)):
        combine(rows[targets[r]], 1.0, scratch[r], 0.0, scratch[r])
    for i in range(ekf.n_rates):
        combine(rows[i], 1.0, rows[i], 1.0, rows[ekf.rates + i])
    for i in range(len(decay)):
        row = rows[ekf.offsets + i]
        combine(row, decay[i], row, 0.0, row)


@jit
def observation(ekf: Ekf, direct: np.ndarray, rows: np.ndarray, seen: np.ndarray) -> None:
    """Fill ``seen`` with H times ``rows``."""
    state, taps, r = ekf.state, ekf.state.taps, len(ekf.prompt)
    multiply(seen[:r], direct, rows, state.shared[: state.n_shared])
    for k in range(state.n_lone):
        i, c = state.lone_rows[k], state.lone_columns[k]
        combine(seen[i], 1.0, seen[i], direct[i, c], rows[c])
    for j in range(len(taps) - 1, -1, -1):
        r -= taps[j] < 0
        combine(seen[j], 1.0, rows[ekf.offsets + j], 1.0, seen[r] if taps[j] < 0 else rows[taps[j]])


@jit
def linearize(ekf: Ekf) -> None:
    """Evaluate the model at the best estimate, and fill in its parts of F and H."""
    state, held, slowness = ekf.state, ekf.adjustments.held, ekf.adjustments.slowness
    z, n, columns, sources, prompt = state.z, ekf.order, ekf.columns, ekf.sources, ekf.prompt
    for c in range(len(columns)):
        z[columns[c]] = state.mean[c] + state.correction[c]
    for i in range(len(held)):
        asked = state.past[i, ekf.delays[i]]
        applied = held[i] if finite(held[i]) else asked + slowness[i] * (state.lagged[i] - asked)
        state.applied[i], z[n + i] = applied, applied + state.input_correction[i]
    evaluate(ekf.kernel, z, state.out, state.jacobian, ekf.scratch.model, True)
    forward, direct, n_shared, n_lone = state.forward, state.direct, 0, 0
    for c in range(len(columns)):
        slopes, count, last = state.jacobian[:, columns[c]], 0, 0
        for r in range(len(sources)):
            forward[r, c] = slopes[sources[r]]
        for r in range(len(prompt)):
            direct[r, c] = slope = slopes[n + prompt[r]]
            if slope != 0.0:
                count, last = count + 1, r
        state.shared[n_shared], state.lone_rows[n_lone], state.lone_columns[n_lone] = c, last, c
        n_shared, n_lone = n_shared + (count > 1), n_lone + (count == 1)
    state.n_shared, state.n_lone = n_shared, n_lone


@jit
def extrapolate(ekf: Ekf) -> None:
    """The model's next state and outputs at the filter's mean, from its linearisation."""
    state, away, columns = ekf.state, ekf.scratch.offset_from_z, ekf.columns
    z, jacobian, value = state.z, state.jacobian, state.value
    for c in range(len(columns)):
        away[columns[c]] = state.mean[c] - z[columns[c]]
    for i in range(len(state.applied)):
        away[ekf.order + i] = state.applied[i] - z[ekf.order + i]
    for r in range(len(value)):
        total = state.out[r]
        for c in range(len(away)):
            total += jacobian[r, c] * away[c]
        value[r] = total


@jit
def novelty(ekf: Ekf) -> float:
    """The factor on the variance of the model's error: the cube of its distance from the training region."""
    region, squares, count = ekf.noise.region, ekf.scratch.distances, len(ekf.scratch.distances)
    squares.fill(0.0)
    for j in range(len(region) if count else 0):
        here = ekf.state.out[ekf.order + j] / region[j, count]
        for p in range(count):
            squares[p] += (region[j, p] - here) ** 2
    nearest = _FURTHEST**2 if count else 0.0
    for p in range(count):
        nearest = min(nearest, squares[p])
    return max(nearest * np.sqrt(nearest), 1.0)


@jit
def _add_process_noise(ekf: Ekf) -> None:
    """Add Q. It is input-dependent: it grows outside the training region, and while the commands move."""
    state, adjustments, scratch, walk = ekf.state, ekf.adjustments, ekf.scratch, ekf.noise.walk
    covariance, weights, sample = state.covariance, scratch.noise_weights, state.samples - 1
    if sample % _NOVELTY_PERIOD == 0:
        adjustments.novelty = novelty(ekf)
    weights.fill(0.0)
    weights[0] = state.noise_level = adjustments.novelty * adjustments.inflation
    for i in range(ekf.n_commands):
        now, unit = state.z[ekf.order + i], ekf.input_scale[i] ** 2
        # A move is measured from the moving average, so that a long ramp counts as well as a step.
        move = now - state.recent_commands[i] if sample else 0.0
        state.recent_commands[i] = now - (1.0 - SLOW_LAG) * move
        unknown = min(state.past_variance[i, ekf.delays[i]], unit)
        state.input_noise[i] = _MOVE_WEIGHT * state.noise_level * (move * move + unknown) / unit
        weights[min(1 + i, len(weights) - 1)] += state.input_noise[i]
    multiply(scratch.process_noise, weights, ekf.noise.process, ekf.every[: len(weights)])
    first, block, jump = ekf.n_factors, ekf.rates - ekf.n_factors, adjustments.jump_variance
    for i in range(block):
        row = covariance[first + i, first : ekf.rates]
        combine(row, 1.0, row, 1.0, scratch.process_noise[i * block :])
    for i in range(len(state.mean)):
        covariance[i, i] += walk[i] + (jump[i] if i < first else 0.0)


@jit
def _add_input_error(ekf: Ekf, target: np.ndarray, rows: np.ndarray, slopes: np.ndarray, first: int) -> None:
    """Add the effect of unknown commands to a covariance's ``rows``. The Jacobian's are ``first + slopes``."""
    jacobian = ekf.state.jacobian
    for i in range(len(ekf.delays)):
        variance, column = ekf.state.past_variance[i, ekf.delays[i]], ekf.order + i
        for r in range(len(rows) if variance > 0.0 and not finite(ekf.adjustments.held[i]) else 0):
            effect = variance * jacobian[first + slopes[r], column]
            for c in range(len(rows)):
                share = 1.0 + _SLOPE_ERROR**2 * (r == c)
                target[rows[r], rows[c]] += share * effect * jacobian[first + slopes[c], column]


@jit
def predict(ekf: Ekf) -> None:
    """The time update: x = f(x, u) and P = F P F' + Q. The delay lines move on."""
    state, decay, lines = ekf.state, ekf.noise.decay, ekf.lines
    mean, covariance, targets, taps = state.mean, state.covariance, state.targets, state.taps
    for r in range(len(targets)):
        mean[targets[r]] = state.value[ekf.sources[r]]
    for i in range(ekf.n_rates):
        mean[i] += mean[ekf.rates + i]
    for i in range(len(decay)):
        mean[ekf.offsets + i] *= decay[i]
    transition(ekf, state.forward, covariance, ekf.scratch.stored_rows)
    transpose_in_place(covariance)
    transition(ekf, state.forward, covariance, ekf.scratch.stored_rows)
    _add_process_noise(ekf)
    _add_input_error(ekf, covariance, targets, ekf.sources, 0)
    r = ekf.order
    for j in range(len(taps)):
        if taps[j] >= 0:
            targets[r] = taps[j] = taps[j] + 1 if taps[j] + 1 < lines[j + 1] else lines[j]
            r += 1
    past, variance = state.past, state.past_variance
    for i in range(len(past)):
        state.lagged[i] += ekf.adjustments.lag_rate[i] * (past[i, ekf.delays[i]] - state.lagged[i])
        for lag in range(ekf.delays[i], 0, -1):
            past[i, lag], variance[i, lag] = past[i, lag - 1], variance[i, lag - 1]


@jit
def condition(ekf: Ekf) -> None:
    """Remove rounding's asymmetry from P, and bound the variance of factors that the data do not show."""
    covariance, column, ceiling = ekf.state.covariance, ekf.scratch.per_state, ekf.noise.ceiling
    for i in range(len(column)):
        for j in range(i):
            covariance[i, j] = covariance[j, i] = 0.5 * (covariance[i, j] + covariance[j, i])
    for k in range(ekf.n_factors):
        variance = covariance[k, k]
        if variance > ceiling[k]:
            share = (variance - ceiling[k]) / (variance * variance)
            copy(column, covariance[k])
            for i in range(len(column)):
                combine(covariance[i, : len(column)], 1.0, covariance[i], -share * column[i], column)


@jit
def expect(ekf: Ekf) -> None:
    """What each sensor should read at the filter's mean, and at the best estimate."""
    extrapolate(ekf)
    state, n, moves = ekf.state, ekf.order, ekf.scratch.output_correction
    mean, taps, outputs = state.mean, state.taps, state.outputs
    for j in range(len(taps)):
        output = state.value[n + j] if taps[j] < 0 else mean[taps[j]]
        outputs[j] = state.expected[j] = output + mean[ekf.offsets + j]
    if state.corrected:
        observation(ekf, state.direct, state.correction.reshape((len(mean), 1)), moves)
        for j in range(len(taps)):
            outputs[j] += moves[j, 0]
            for i in range(len(ekf.delays) if taps[j] < 0 else 0):
                outputs[j] += state.jacobian[n + j, n + i] * state.input_correction[i]


@jit
def innovate(ekf: Ekf) -> None:
    """The innovations, and their covariance S = H P H' + R. R grows with each output's size and rate."""
    state, noise, scratch, lines, m = ekf.state, ekf.noise, ekf.scratch, ekf.lines, ekf.n_sensors
    outputs, previous, covariance = state.outputs, scratch.per_sensor, state.innovation_covariance
    copy(previous, outputs)
    expect(ekf)
    observation(ekf, state.direct, state.covariance, state.cross_covariance)
    transpose(scratch.transposed_cross, state.cross_covariance)
    observation(ekf, state.direct, scratch.transposed_cross, covariance)
    _add_input_error(ekf, covariance, ekf.prompt, ekf.prompt, ekf.order)
    mean, correction, rates = state.mean, state.correction, state.squared_rates
    for j in range(m):
        tap, move = state.taps[j], (outputs[j] - previous[j]) ** 2 if state.samples else 0.0
        if lines[j + 1] - lines[j] > 1:  # the delay line also shows the next move
            following = tap + 1 if tap + 1 < lines[j + 1] else lines[j]
            move += (mean[following] + correction[following] - mean[tap] - correction[tap]) ** 2
        rates[j] = (1.0 - _RATE_WEIGHT) * rates[j] + _RATE_WEIGHT * move + TINY
        combine(covariance[j, :m], 1.0, covariance[j], 1.0, noise.sensor[j])
        covariance[j, j] += noise.sensor_relative[j] * outputs[j] ** 2 + noise.sensor_motion[j] * rates[j]
        state.innovations[j] = ekf.sample.readings[j] - outputs[j]
        state.innovation_std[j] = np.sqrt(covariance[j, j])


@jit
def whiten(ekf: Ekf) -> None:
    """Factor S in place (Cholesky), and make the readings less ``expected`` independent and of unit variance.

    A sensor that is not ``used`` gets a zero row in the whitening matrix.
    """
    state, errors, readings = ekf.state, ekf.scratch.per_sensor, ekf.sample.readings
    root, whitener = state.innovation_covariance, state.whitener
    for j in range(len(readings)):
        first, earlier, row = j - j % BLOCK, ekf.every[:j], whitener[j]
        for i in range(len(row)):
            row[i] = i == j
        accumulate(root[j, first:], -1.0, root[:, j], root[:, first:], earlier)
        accumulate(row[: first + BLOCK], -1.0, root[:, j], whitener, earlier)
        pivot = 1.0 / np.sqrt(root[j, j]) if state.used[j] and root[j, j] > 0.0 else 0.0
        combine(root[j], pivot, root[j], 0.0, row)
        combine(row, pivot, row, 0.0, row)
        errors[j], total = readings[j] - state.expected[j] if state.used[j] else 0.0, 0.0
        for i in range(j + 1):
            total += row[i] * errors[i]
        state.whitened[j] = total


@jit
def deviance(ekf: Ekf) -> float:
    """Twice the negative log likelihood of the readings that were whitened, up to a constant."""
    state, total = ekf.state, 0.0
    for j in range(ekf.n_sensors):
        total += state.whitened[j] ** 2 - 2.0 * np.log(state.whitener[j, j]) if state.used[j] else 0.0
    return total


@jit
def correct(ekf: Ekf) -> None:
    """The measurement update, with the sensors in use: x += K e and P -= K S K'."""
    whiten(ekf)
    state, sensors = ekf.state, ekf.every[: ekf.n_sensors]
    multiply_lower(state.gain, state.whitener, state.cross_covariance, sensors)
    accumulate(state.covariance[: len(state.mean)], -1.0, state.gain.T, state.gain, sensors)
    accumulate(state.mean, 1.0, state.whitened, state.gain, sensors)
