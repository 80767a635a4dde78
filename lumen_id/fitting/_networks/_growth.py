"""Changes to a network that leave its predictions as they are: a new basis, further units, a further state."""

from dataclasses import replace

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks import _structure as network
from lumen_id.fitting._networks._reduction import Projection, states_along
from lumen_id.fitting._networks._structure import NetworkStructure, structure_of, weights_of, with_weights
from lumen_id.fitting._optimiser._estimate import Estimate
from lumen_id.models.internal import Weights

_SEGMENTS, _SAMPLES = 100, 200_000  # that the state's moments are taken over, and samples in each
_DIVERGED = 1e12  # a state's variance
_WEAKEST = 1e-5  # of the largest variance: weaker directions of the state are not scaled up further
_INTEGRATOR_DECAY = 20.0  # Beside an integrator, a slow mode makes a slightly wrong start drift.
_FIRST_WEIGHTS = 0.6  # the standard deviation of what a new unit takes in
_GROWN_DAMPING = 1e-3  # the least, since new weights are far from their optimum
_ANCHORS = 48  # the most equilibria that are kept well damped


def _state_moments(estimate: Estimate, training: Training) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and covariance of the state along the data, and the second moment of its steps."""
    weights, stride = weights_of(estimate), max(1, len(training.segments) // _SEGMENTS)
    n = estimate.order
    total, squares, steps, count = np.zeros(n), np.zeros((n, n)), np.zeros((n, n)), 0
    for state, segment in zip(estimate.initial_states[::stride], training.segments[::stride], strict=True):
        inputs = segment.inputs[segment.first :][:_SAMPLES].astype(np.float64)
        states = states_along(weights, inputs, state)
        moves = np.diff(states, axis=0)
        total, count = total + states.sum(axis=0), count + len(states)
        squares, steps = squares + states.T @ states, steps + moves.T @ moves
    return total / count, squares / count - np.outer(total, total) / count**2, steps / count


def _in_basis(estimate: Estimate, basis: np.ndarray, origin: np.ndarray, increments: np.ndarray) -> Estimate:
    """The same model in a new state, where ``old = origin + basis @ new``."""
    change = Projection(np.linalg.inv(basis), basis, origin)
    gain = change.into @ estimate.gain if estimate.one_step else estimate.gain
    moved = with_weights(estimate, change.of(weights_of(estimate)), increments)
    return replace(moved, gain=gain, initial_states=change.states(estimate.initial_states))


def whiten(estimate: Estimate, training: Training) -> Estimate:
    """The same model, with uncorrelated states of unit variance from slow to fast: slow feature analysis."""
    mean, covariance, steps = _state_moments(estimate, training)
    if not np.abs(covariance).max() < _DIVERGED:
        return estimate
    first, basis = structure_of(estimate).form.integrators, np.diag(covariance.diagonal().clip(1e-12) ** 0.5)
    if first < len(basis):
        spreads, axes = np.linalg.eigh(covariance[first:, first:])
        roots = np.sqrt(np.maximum(spreads, _WEAKEST * spreads[-1] + 1e-12))
        turn = np.linalg.eigh((axes / roots).T @ steps[first:, first:] @ (axes / roots)).eigenvectors
        basis[first:, first:] = axes * roots @ turn
    inverse = np.linalg.inv(basis)
    increments = np.sqrt(np.diagonal(inverse @ steps @ inverse.T).clip(network.LEAST_INCREMENT**2))
    return _in_basis(estimate, basis, mean, increments)


def make_integrator(estimate: Estimate) -> Estimate | None:
    """A linear model with its slowest pole set to 1, if that pole is real and the others are stable."""
    old, weights, n = structure_of(estimate), weights_of(estimate), estimate.order
    poles, modes = np.linalg.eig(weights.f[:, :n])
    if poles[slowest := np.abs(poles - 1).argmin()].imag:
        return None
    # The other states are those that the outputs do not see, so the integrator is the output itself.
    mode, seen = modes[:, slowest].real, weights.h[np.abs(weights.h[:, :n] @ modes[:, slowest]).argmax(), :n]
    basis = np.column_stack([mode, np.linalg.svd(seen[None]).Vh[1:].T])
    weights = weights_of(moved := _in_basis(estimate, basis, np.zeros(n), old.increments))
    weights.f[:, 0] = np.eye(n)[0]
    form = replace(old.form, integrators=1, decay=_INTEGRATOR_DECAY)
    structure = NetworkStructure(weights, form, old.increments)
    allowed = structure.allows(weights.flatten())
    return replace(moved, structure=structure, parameters=weights.flatten()) if allowed else None


def add_units(estimate: Estimate, units: list[int], random: np.random.Generator) -> Estimate:
    """Add so many hidden ``units`` to the state equation and to the output equation, with zero output weights."""
    old, (in_state, in_output) = weights_of(estimate), units
    width, health = old.f.shape[1], structure_of(estimate).form.health

    def extended(mixing: np.ndarray, hidden: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        fresh = random.normal(size=(count, width)) * _FIRST_WEIGHTS / np.sqrt(width - 1 - health)
        fresh[:, -1 - health : -1] *= network.HEALTH_SHARE
        fresh[:, -1] = random.uniform(-1, 1, count)
        return np.pad(mixing, ((0, 0), (0, count))), np.vstack([hidden, fresh])

    new = Weights(old.f, *extended(old.wf, old.vf, in_state), old.h, *extended(old.wh, old.vh, in_output))
    estimate = with_weights(estimate, new)
    free = new.unflatten(estimate.structure.free)
    parameters = replace(new, vf=new.vf * free.vf, vh=new.vh * free.vh).flatten()
    return replace(estimate, parameters=parameters, damping=max(estimate.damping, _GROWN_DAMPING))


def add_state(estimate: Estimate, pole: float, random: np.random.Generator) -> Estimate:
    """Add a state that lags behind a random mixture of the others and the inputs, and drives nothing yet."""
    structure, old, states = structure_of(estimate), weights_of(estimate), estimate.initial_states
    n, width = old.f.shape
    mixture = random.normal(size=width) / np.sqrt(width)
    mixture[: structure.form.integrators] = 0.0
    row = np.insert((1 - pole) * mixture, n, pole)
    f, vf, h, vh = (np.insert(block, n, 0.0, axis=1) for block in (old.f, old.vf, old.h, old.vh))
    new = Weights(np.vstack([f, row]), np.pad(old.wf, ((0, 1), (0, 0))), vf, h, old.wh, vh)
    return replace(
        with_weights(estimate, new, np.r_[structure.increments, 1 - pole]),
        gain=np.pad(estimate.gain, ((0, int(estimate.one_step)), (0, 0))),
        initial_states=np.column_stack([states, states @ mixture[:n]]),
        damping=max(estimate.damping, _GROWN_DAMPING),
    )


def anchor(estimate: Estimate, training: Training) -> Estimate:
    """The same model, held to be well damped at the equilibria that its runs start from.

    Near a mode that is not, the equilibrium leaps with the weights, and the optimiser stalls.
    """
    old, pairs = structure_of(estimate), zip(estimate.initial_states, training.segments, strict=True)
    rests = [np.r_[state, segment.inputs[0], 1.0] for state, segment in pairs if segment.at_rest]
    some = rests[:: max(1, -(-len(rests) // _ANCHORS))]
    return replace(estimate, structure=NetworkStructure(old.shape, old.form, old.increments, some))
