"""A network as the optimiser sees it, and the ways in which it grows without changing what it predicts."""

from dataclasses import replace

import numpy as np

from lumen_id.fitting._optimiser import Estimate, Structure
from lumen_id.fitting._passes import Derivatives
from lumen_id.fitting._training import Training
from lumen_id.models._kernel import Kernel, rollout
from lumen_id.models._network import Weights, network_kernel
import os
# Standard deviations of the prior on each block of weights.
PRIOR = {"f": 10.0, "wf": float(os.environ.get('WF',.3)), "vf": float(os.environ.get('VF',.7)), "h": 10.0, "wh": float(os.environ.get('WH',1)), "vh": float(os.environ.get('VF',.7))}
STAB=float(os.environ.get('STAB',1))

class NetworkStructure(Structure):
    """The weights of one size and family. Under feedback, outputs have no direct path from the commands."""

    def __init__(self, shape: Weights, family: str, blind_to: int = 0) -> None:
        self.shape, self.family, self.blind_to = shape, family, blind_to
        n = len(shape.f)
        free = Weights(*(np.ones(block.shape, bool) for block in shape.blocks.values()))
        free.h[:, n : n + blind_to] = free.vh[:, n : n + blind_to] = False
        if family == "hammerstein":
            free.vf[:, :n] = False
        precision = np.concatenate([np.full(block.size, PRIOR[name] ** -2) for name, block in shape.blocks.items()])
        super().__init__(np.zeros(len(precision)), precision, free.flatten())

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return network_kernel(self.shape.unflatten(parameters))

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        return Derivatives(parameters.astype(np.float32), self.shape.layout, np.empty((0, 0)), np.empty(0))

    def violations(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far the linear part's poles lie outside the unit circle.

        The hidden units are bounded, so with these poles inside, no bounded input can make the model diverge.
        """
        n, width = self.shape.f.shape
        poles, right = np.linalg.eig(parameters[: n * width].reshape(n, width)[:, :n])
        outside = np.flatnonzero(np.abs(poles) > 1 - 1e-5 if STAB else [])
        jacobian = np.zeros((len(outside), len(parameters)))
        for row, i in zip(jacobian, outside, strict=True):
            slope = np.outer(np.linalg.pinv(right)[i], right[:, i]) * np.conj(poles[i]) / abs(poles[i])
            row[: n * width].reshape(n, width)[:, :n] = slope.real
        return 3e3 * (np.abs(poles[outside]) - 1 + 1e-5), 3e3 * jacobian


def weights_of(estimate: Estimate) -> Weights:
    assert isinstance(estimate.structure, NetworkStructure)
    return estimate.structure.shape.unflatten(estimate.parameters)


def with_weights(estimate: Estimate, weights: Weights, family: str | None = None) -> Estimate:
    old = estimate.structure
    assert isinstance(old, NetworkStructure)
    structure = NetworkStructure(weights, family or old.family, old.blind_to)
    return replace(estimate, structure=structure, parameters=weights.flatten() * structure.free)


def visited(estimate: Estimate, training: Training) -> np.ndarray:
    """A sample of the points ``z = [x, u, 1]`` that the model passes through."""
    weights = weights_of(estimate)
    n, width = weights.f.shape
    observer = network_kernel(replace(weights, h=np.eye(n, width), wh=np.zeros((n, 0)), vh=weights.vh[:0]))
    points, stride = [], max(1, training.samples // 3000)
    for start, record in zip(estimate.starts, training.records, strict=True):
        inputs, states = record.inputs.astype(np.float64), np.empty((len(record), n))
        rollout(observer, start.copy(), inputs, states)
        points.append(np.column_stack([states, inputs, np.ones(len(record))])[::stride])
    return np.concatenate(points)


def whiten(estimate: Estimate, training: Training) -> Estimate:
    """The same model, with a state of zero mean and unit covariance on the data."""
    weights = weights_of(estimate)
    n, width = weights.f.shape
    states = visited(estimate, training)[:, :n]
    if not np.abs(states).max() < 1e6:
        return estimate
    spreads, axes = np.linalg.eigh(np.atleast_2d(np.cov(states.T)))
    root = axes * np.sqrt(np.maximum(spreads, 1e-4 * spreads[-1] + 1e-12)) @ axes.T
    inverse, mean = np.linalg.inv(root), states.mean(axis=0)
    old_of_new = np.eye(width)
    old_of_new[:n, :n], old_of_new[:n, -1] = root, mean
    f = weights.f @ old_of_new
    f[:, -1] -= mean
    changed = Weights(
        inverse @ f, inverse @ weights.wf, weights.vf @ old_of_new,
        weights.h @ old_of_new, weights.wh, weights.vh @ old_of_new,
    )  # fmt: skip
    gain = inverse @ estimate.gain if len(estimate.gain) else estimate.gain
    return replace(with_weights(estimate, changed), gain=gain, starts=(estimate.starts - mean) @ inverse.T)


def add_units(estimate: Estimate, state_units: int, output_units: int, random: np.random.Generator) -> Estimate:
    """Add hidden units with zero output weights."""
    weights = weights_of(estimate)
    width = weights.f.shape[1]

    def drawn(count: int) -> np.ndarray:
        fresh = random.normal(size=(count, width)) * float(os.environ.get('INIT',.7)) / np.sqrt(width - 1)
        fresh[:, -1] = random.uniform(-1, 1, count)
        return fresh

    grown = replace(
        weights,
        wf=np.pad(weights.wf, ((0, 0), (0, state_units))),
        vf=np.vstack([weights.vf, drawn(state_units)]),
        wh=np.pad(weights.wh, ((0, 0), (0, output_units))),
        vh=np.vstack([weights.vh, drawn(output_units)]),
    )
    return replace(with_weights(estimate, grown), damping=max(estimate.damping, 1e-3))


def add_state(estimate: Estimate, pole: float, random: np.random.Generator) -> Estimate:
    """Add a state that lags behind a random mixture of the others and the inputs, and drives nothing yet."""
    weights = weights_of(estimate)
    n, width = weights.f.shape
    mixture = random.normal(size=width) / np.sqrt(width)
    row = np.insert((1 - pole) * mixture, n, pole)
    f, vf, h, vh = (np.insert(block, n, 0.0, axis=1) for block in (weights.f, weights.vf, weights.h, weights.vh))
    grown = Weights(np.vstack([f, row]), np.pad(weights.wf, ((0, 1), (0, 0))), vf, h, weights.wh, vh)
    gain = np.pad(estimate.gain, ((0, min(1, len(estimate.gain))), (0, 0)))
    starts = np.column_stack([estimate.starts, estimate.starts @ mixture[:n]])
    return replace(with_weights(estimate, grown), gain=gain, starts=starts, damping=max(estimate.damping, 1e-3))
