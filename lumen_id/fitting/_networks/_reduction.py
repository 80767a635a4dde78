"""Fewer states for the same response: balanced truncation, with the controllability that the training inputs show."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import delayed_inputs
from lumen_id.fitting._optimiser._estimate import rest_state
from lumen_id.models.internal import Weights, linearised, network_kernel, rollout, spectral_radius

_SAMPLES = 2500  # of the inputs on which a reduction is judged, which then also run backwards
_POINTS = 8  # at which a network's observability is taken
_LOST = 0.01  # of the variance of the model's errors: what a reduction should add to it at the most
_MOST_LOST = 0.2  # likewise, where no order achieves that
_RETRIES = 3  # further orders, if the one that was found is unstable


class Projection(NamedTuple):
    """``x = origin + back @ new``, and ``new = into @ (x - origin)``."""

    into: np.ndarray
    back: np.ndarray
    origin: np.ndarray

    def of(self, old: Weights) -> Weights:
        """The network in the new state. The result is affine in the weights."""
        n = len(self.origin)
        f, vf, h, vh = (
            np.column_stack([w[:, :n] @ self.back, w[:, n:-1], w[:, -1] + w[:, :n] @ self.origin])
            for w in (old.f, old.vf, old.h, old.vh)
        )
        f[:, -1] -= self.origin
        return Weights(self.into @ f, self.into @ old.wf, vf, h, old.wh, vh)

    def states(self, old: np.ndarray) -> np.ndarray:
        return (old - self.origin) @ self.into.T


def free_run(weights: Weights, inputs: np.ndarray, state: np.ndarray) -> np.ndarray:
    outputs = np.empty((len(inputs), len(weights.h)))
    rollout(network_kernel(weights), state.copy(), np.ascontiguousarray(inputs), outputs)
    return outputs


def activation(sums: np.ndarray) -> np.ndarray:
    return sums / np.sqrt(1 + sums**2)


def outputs_at(weights: Weights, points: np.ndarray) -> np.ndarray:
    """The output equation at rows of ``z``."""
    return points @ weights.h.T + activation(points @ weights.vh.T) @ weights.wh.T


def state_readout(weights: Weights) -> Weights:
    """The same network, with its state for outputs."""
    n, width = weights.f.shape
    return replace(weights, h=np.eye(n, width), wh=np.zeros((n, 0)), vh=weights.vh[:0])


def states_along(weights: Weights, inputs: np.ndarray, state: np.ndarray) -> np.ndarray:
    return free_run(state_readout(weights), inputs, state)


def _observability(weights: Weights, points: np.ndarray, errors: np.ndarray, horizon: int) -> np.ndarray:
    """The sum of the Gramians over ``horizon`` samples at those ``points`` where they stay finite, by doubling."""
    kernel, n = network_kernel(weights), len(weights.f)
    total = np.zeros((n, n))
    for point in points:
        local = linearised(kernel, point[:n], point[n:])
        power, seen = local.a, local.c / errors[:, None]
        gramian = seen.T @ seen
        for _ in range(int(np.ceil(np.log2(horizon)))):
            gramian, power = gramian + power.T @ gramian @ power, power @ power
        if len(points) == 1 or np.abs(power).max() < n:
            total += gramian / gramian.trace()
    return total


def _courses(weights: Weights, training: Training, states: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The inputs and first states on which a reduction is judged.

    One course starts at rest. The others start from the fitted ``states`` of runs in motion, once the warm-up has
    let the fast modes decay. Only those show a slow mode that the inputs hardly excite.
    """
    inputs = delayed_inputs(training.subset(_SAMPLES)).astype(np.float64)
    rest = rest_state(network_kernel(weights), training.segments[0].inputs[0], states[0])
    courses = [(np.vstack([inputs, inputs[::-1]]), rest)]
    moving = [pair for pair in zip(training.segments, states, strict=True) if not pair[0].at_rest]
    for segment, state in (some := moving[:: 1 + len(moving) // _POINTS]):
        head = segment.piece(slice(0, segment.lead_in + _SAMPLES // len(some)))
        inputs = delayed_inputs(training.with_segments([head]))[segment.first :].astype(np.float64)
        courses.append((inputs[segment.warm_up :], states_along(weights, inputs, state)[segment.warm_up]))
    return courses


@np.errstate(all="ignore")
def reduction(
    weights: Weights, training: Training, initial_states: np.ndarray, errors: np.ndarray, most: int
) -> Projection | None:
    """The fewest states, up to ``most``, with which the outputs change by little beside their RMS ``errors``."""
    courses, errors = _courses(weights, training, initial_states), errors.clip(1e-4)
    inputs = np.vstack([inputs for inputs, _ in courses])
    states = np.vstack([states_along(weights, *course) for course in courses])
    points, origin = np.column_stack([states, inputs, np.ones(len(inputs))]), states.mean(axis=0)
    outputs = outputs_at(weights, points)
    count = _POINTS if len(weights.vf) + len(weights.vh) else 1
    seen = _observability(weights, points[:: -(-len(points) // count), :-1], errors, training.typical_length)
    if not (np.isfinite(states).all() and np.isfinite(seen).all() and seen.any()):
        return None
    spreads, axes = np.linalg.eigh((states - origin).T @ (states - origin) / len(states))
    root = axes * np.sqrt(np.maximum(spreads, 1e-13 * spreads[-1]))
    hankel, turn = (part[..., ::-1] for part in np.linalg.eigh(root.T @ seen @ root))
    back, into = root @ turn, (root @ turn).T @ seen / np.maximum(hankel, 1e-300)[:, None]

    def truncated(order: int) -> Projection:
        return Projection(into[:order], back[:, :order], origin)

    @cache
    def lost(order: int) -> float:
        reduced = (projection := truncated(order)).of(weights)
        runs = [free_run(reduced, inputs, projection.states(state)) for inputs, state in courses]
        misses = np.vstack(runs) - outputs
        return float(np.nan_to_num(np.mean((misses / errors) ** 2), nan=np.inf))

    orders = range(1, min(most, np.sum(hankel > 1e-12 * hankel[0])) + 1)
    first = bisect_left(orders, True, key=lambda order: lost(order) < _LOST)
    tried = orders[first : first + 1 + _RETRIES] or sorted(orders[-1 - _RETRIES :], key=lost)
    return next(
        (
            truncated(order)
            for order in tried
            if lost(order) < _MOST_LOST and spectral_radius(truncated(order).of(weights).f[:, :order]) < 1
        ),
        None,
    )
