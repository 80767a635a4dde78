"""The filter's prior before its first sample: around the equilibrium that fits the first readings.

``slopes`` says how the model's state and outputs follow each factor at equilibrium, and then each entry of the
state. All is taken as linear in these. ``spread`` is the state's standard deviation about it, in its scales.
"""

import numpy as np

from lumen_id._compiled import combine, finite, jit, solve
from lumen_id.estimators._filter._ekf import copy, deviance, novelty, whiten
from lumen_id.estimators._filter._gate import WILD_READING, Gate, leaps_out, unknown_variance
from lumen_id.estimators._filter._records import FLOOR, Ekf
from lumen_id.estimators._initial_state import alike_points
from lumen_id.models.internal import evaluate, settle

_SPREADS = (0.01, 0.06, 0.3, 1.0, 5.0)  # the likelihood of the first sample chooses among them
# One sample cannot tell a plant in motion from one with other health. So a filter with factors allows for
# any state that is usual.
_IN_MOTION = 1.0
_ITERATIONS = 2  # of Gauss-Newton on the factors, as in an iterated Kalman filter
_REACH = 3.0  # standard deviations by which those may move a factor
_LEAK = 1e-9  # keeps I - A regular for a plant that integrates
_LINE_SPREAD = 0.3  # of the state's spread: how much the entries of a delay line differ
_FAR, _NEARER = 1.0, 0.5  # a root mean square in the outputs' scales, and a share of that
_LEAST_SPREAD = 0.01  # of a prior from training points, in the state's scales


@jit
def start(ekf: Ekf, gate: Gate) -> None:
    """Set the prior from the sample's inputs and readings. An input that is NaN is taken as nominal."""
    state, inputs, n, p, m = ekf.state, ekf.sample.inputs, ekf.order, ekf.n_factors, ekf.n_sensors
    copy(state.z, ekf.nominal)
    copy(state.z[n + len(inputs) :], ekf.noise.health_mean)
    for i in range(len(inputs)):
        state.z[n + i] = state.lagged[i] = inputs[i] = inputs[i] if finite(inputs[i]) else state.z[n + i]
        state.past[i].fill(inputs[i])
    slopes, at_rest, per_spread = np.zeros((n + m, p + n)), np.zeros((m, m)), np.zeros((m, m))
    spread = inflation = 1.0
    for remaining in range(_ITERATIONS if p else 0, -1, -1):
        resting = _find_equilibrium(ekf, slopes)
        inflation = novelty(ekf)
        seen = _expect(ekf, gate, slopes, inflation, at_rest, per_spread)
        spread, least = min(_SPREADS), np.inf
        for candidate in _SPREADS:
            cost = _deviance(ekf, at_rest, per_spread, candidate)
            if cost < least and (candidate >= _IN_MOTION or not p):
                spread, least = candidate, cost
        if remaining:
            _deviance(ekf, at_rest, per_spread, spread)
            _move_factors(ekf, slopes)
        spread = spread if resting and seen else max(spread, _IN_MOTION)
    _set_prior(ekf, slopes, inflation, spread)
    for i in range(ekf.n_commands):  # the commands that are under way in a dead time
        for lag in range(1, ekf.delays[i] + 1):
            scale = min(spread, _IN_MOTION) * ekf.input_scale[i]
            state.past_variance[i, lag] = unknown_variance(scale, ekf.delays[i] + 1 - lag)


def follow_transient(ekf: Ekf) -> None:
    """If the first readings are far from rest, move the prior to the training points that are like them.

    Linearised at an equilibrium so far away, a filter would need many samples to find the state.
    """
    model, state = ekf.model, ekf.state
    readings, region = np.where(state.used, ekf.sample.readings, np.nan), model.region

    def distance(outputs: np.ndarray) -> float:
        return np.sqrt(np.nansum(((readings - outputs) / ekf.output_scale) ** 2) / len(readings))

    if (from_rest := distance(state.expected)) < _FAR or not len(region.states):
        return
    alike = alike_points(model, ekf.sample.inputs[: ekf.n_commands], readings)
    if distance(region.outputs[alike].mean(axis=0)) > _NEARER * from_rest:
        return
    states = np.tile(region.states[alike], ekf.order // region.states.shape[1])  # a model may hold two copies
    points = np.hstack([states, np.repeat(region.outputs[alike], np.diff(ekf.lines), axis=1)])
    places = np.r_[ekf.n_factors : ekf.offsets, ekf.lines[0] : ekf.lines[-1]]
    least = np.diag((_LEAST_SPREAD * ekf.scale[places]) ** 2)
    state.mean[places], state.correction[:] = points.mean(axis=0), 0.0
    state.covariance[places] = state.covariance[:, places] = 0.0
    state.covariance[np.ix_(places, places)] = np.cov(points.T, bias=True) + least


@jit
def _find_equilibrium(ekf: Ekf, slopes: np.ndarray) -> bool:
    """Bring the state in ``z`` to rest, fill ``slopes`` there, and say whether there is a rest."""
    n, p, z, jacobian = ekf.order, ekf.n_factors, ekf.state.z, ekf.state.jacobian
    resting = settle(ekf.kernel, z[:n], ekf.scale[p : p + n], z[n:])
    if not resting:
        copy(z[:n], ekf.nominal)
    evaluate(ekf.kernel, z, ekf.state.out, jacobian, ekf.scratch.model, True)
    matrix, move = np.zeros((n, n)), ekf.scratch.per_state[:n]
    for k in range(p + n):
        for i in range(n):
            move[i] = i == k - p if k >= p or not resting else jacobian[i, ekf.columns[k]]
            for j in range(n if k < p else 0):
                matrix[i, j] = (1 + _LEAK) * (i == j) - jacobian[i, j]
        if k < p:  # the static gain (I - A)⁻¹ B
            solve(matrix, move)
        copy(slopes[:n, k], move)
        for r in range(n, len(slopes)):
            slopes[r, k] = jacobian[r, ekf.columns[k]]
            for i in range(n if k < p else 0):
                slopes[r, k] += jacobian[r, i] * move[i]
    return resting


@jit
def _expect(
    ekf: Ekf, gate: Gate, slopes: np.ndarray, inflation: float, at_rest: np.ndarray, per_spread: np.ndarray
) -> bool:
    """The readings at the factors' means, and their covariance in two parts. Say whether any is usable."""
    state, noise, n, p, seen = ekf.state, ekf.noise, ekf.order, ekf.n_factors, False
    for j in range(ekf.n_sensors):
        state.outputs[j] = state.expected[j] = state.out[n + j]
        for k in range(p):
            state.expected[j] += slopes[n + j, k] * (noise.health_mean[k] - state.z[ekf.columns[k]])
        distance = abs(ekf.sample.readings[j] - state.expected[j])
        plausible = distance < WILD_READING * ekf.output_scale[j] and not leaps_out(gate, ekf, j, distance)
        state.used[j] = ekf.adjustments.usable[j] and plausible
        seen |= state.used[j]
        for i in range(ekf.n_sensors):
            at_rest[j, i], per_spread[j, i] = inflation * noise.offset_start[j, i] + noise.sensor[j, i], 0.0
            for k in range(p):
                at_rest[j, i] += slopes[n + j, k] * slopes[n + i, k] * noise.health_start[k]
            for k in range(p, p + n):
                per_spread[j, i] += slopes[n + j, k] * slopes[n + i, k] * ekf.scale[k] ** 2
        at_rest[j, j] += noise.sensor_relative[j] * state.outputs[j] ** 2
    return seen


@jit
def _deviance(ekf: Ekf, at_rest: np.ndarray, per_spread: np.ndarray, spread: float) -> float:
    """Whiten the first readings under this spread, and return their `deviance`."""
    for j in range(ekf.n_sensors):
        combine(ekf.state.innovation_covariance[j, : len(at_rest)], 1.0, at_rest[j], spread**2, per_spread[j])
    whiten(ekf)
    return deviance(ekf)


@jit
def _move_factors(ekf: Ekf, slopes: np.ndarray) -> None:
    """Put the factors in ``z`` where a Kalman update on the whitened readings puts them."""
    state, noise, m = ekf.state, ekf.noise, ekf.n_sensors
    for k in range(ekf.n_factors):
        move, reach = 0.0, _REACH * np.sqrt(noise.health_start[k])
        for i in range(m):
            for j in range(i + 1):
                move += slopes[ekf.order + j, k] * state.whitener[i, j] * state.whitened[i]
        state.z[ekf.columns[k]] = noise.health_mean[k] + min(max(noise.health_start[k] * move, -reach), reach)


@jit
def _set_prior(ekf: Ekf, slopes: np.ndarray, inflation: float, spread: float) -> None:
    """The mean is at the factors' prior. The correction leads from it to ``z``, where the model is linearised."""
    state, noise, n, p, m = ekf.state, ekf.noise, ekf.order, ekf.n_factors, ekf.n_sensors
    mean, covariance, correction, size = state.mean, state.covariance, state.correction, len(state.mean)
    basis, variance = np.zeros((size, p + n)), ekf.scratch.per_state
    for k in range(p + n):
        variance[k] = noise.health_start[k] if k < p else (spread * ekf.scale[k]) ** 2
        mean[k], basis[k, k] = state.z[ekf.columns[k]], 1.0
        copy(basis[p : p + n, k], slopes[:, k])
        for j in range(m):
            for i in range(ekf.lines[j], ekf.lines[j + 1]):
                mean[i], basis[i, k] = state.out[n + j], slopes[n + j, k]
    for i in range(size):
        for j in range(i + 1):
            for k in range(p + n):
                covariance[i, j] += basis[i, k] * variance[k] * basis[j, k]
            covariance[j, i] = covariance[i, j]
        correction[i], in_line = 0.0, i >= ekf.rates + ekf.n_rates
        for k in range(p):
            correction[i] += basis[i, k] * (state.z[ekf.columns[k]] - noise.health_mean[k])
        mean[i] -= correction[i]
        covariance[i, i] += (FLOOR + (_LINE_SPREAD * spread) ** 2 * in_line) * ekf.scale[i] ** 2
    for j in range(m):
        for i in range(m):
            covariance[ekf.offsets + j, ekf.offsets + i] += inflation * noise.offset_start[j, i]
    for k in range(ekf.n_rates):
        covariance[ekf.rates + k, ekf.rates + k] += noise.rate_start[k]
    state.corrected = True
