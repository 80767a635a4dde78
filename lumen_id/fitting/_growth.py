"""A network as the optimiser sees it, and the ways in which it grows without changing what it predicts."""

from dataclasses import dataclass, replace

import numpy as np

from lumen_id.fitting._optimiser import Estimate, Structure
from lumen_id.fitting._passes import Derivatives
from lumen_id.fitting._training import Training
from lumen_id.models._kernel import Kernel, rollout
from lumen_id.models._network import Weights, network_kernel

# Standard deviations of the prior on each block of weights. That of wf is per unit of a state's pace.
PRIOR = {"f": 10.0, "wf": 1.5, "vf": 0.5, "h": 10.0, "wh": 1.0, "vh": 0.5}


@dataclass(frozen=True)
class Form:
    """What a network must respect as it is fitted.

    Attributes:
        horizon: The length of a run, in samples. Poles much slower than this need strong evidence.
        indirect: How many leading inputs have no direct path to the outputs. Under feedback, the commands.
        integrators: How many leading states only sum up the others, and drive none of them.
    """

    family: str
    horizon: int
    indirect: int = 0
    integrators: int = 0


class NetworkStructure(Structure):
    """The weights of one size and form. ``paces`` is how far each state typically moves in a step."""

    def __init__(self, shape: Weights, form: Form, paces: np.ndarray) -> None:
        self.shape, self.form, self.paces = shape, form, paces
        n, direct = len(shape.f), slice(len(shape.f), len(shape.f) + form.indirect)
        free = Weights(*(np.ones(block.shape, bool) for block in shape.blocks.values()))
        free.h[:, direct] = free.vh[:, direct] = False
        for block in (free.f, free.vf, free.vh):
            block[:, : form.integrators] = False
        if form.family == "hammerstein":
            free.vf[:, :n] = False
        spread = Weights(*(np.full(block.shape, PRIOR[name]) for name, block in shape.blocks.items()))
        spread.wf[...] *= paces[:, None]
        super().__init__(np.zeros(free.flatten().size), spread.flatten() ** -2.0, free.flatten())

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return network_kernel(self.shape.unflatten(parameters))

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        return Derivatives(parameters.astype(np.float32), self.shape.layout)

    def sample_work(self, n_states: int, predictor: bool) -> float:
        count = len(self.centre)
        carried = count if predictor else self.shape.f.size + self.shape.wf.size + self.shape.vf.size
        return (
            3e-7
            + 3.5e-9 * count
            + 5e-11 * n_states**2 * carried
            + predictor * 1e-9 * count * len(self.shape.h)
        )

    def describe(self) -> str:
        n, _, _, state_units, output_units = self.shape.layout
        return f"order {n}" + f", {state_units} + {output_units} hidden units" * bool(
            state_units + output_units
        )

    def violations(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A barrier that keeps the linear part's poles inside the unit circle.

        The hidden units are bounded, so then no bounded input can make the model diverge.
        """
        (n, width), first = self.shape.f.shape, self.form.integrators
        poles, right = np.linalg.eig(parameters[: n * width].reshape(n, width)[first:, first:n])
        # Beside an integrator, another slow mode would make the model drift from a slightly wrong start.
        gaps = (1 - np.abs(poles)) * self.form.horizon - 2 * first
        near = np.flatnonzero(gaps < 10)
        jacobian = np.zeros((len(near), len(parameters)))
        if (gaps <= 0).any():
            return np.full(len(near), np.inf), jacobian
        left = np.linalg.pinv(right) if len(near) else right
        for row, i in zip(jacobian, near, strict=True):
            slope = np.outer(left[i], right[:, i]) * np.exp(-1j * np.angle(poles[i]))
            row[: n * width].reshape(n, width)[first:, first:n] = (
                slope.real * self.form.horizon / gaps[i] ** 2
            )
        return 1 / gaps[near] - 0.1, jacobian


def structure_of(estimate: Estimate) -> NetworkStructure:
    assert isinstance(estimate.structure, NetworkStructure)
    return estimate.structure


def weights_of(estimate: Estimate) -> Weights:
    return structure_of(estimate).shape.unflatten(estimate.parameters)


def with_weights(estimate: Estimate, weights: Weights, paces: np.ndarray | None = None) -> Estimate:
    old = structure_of(estimate)
    structure = NetworkStructure(weights, old.form, old.paces if paces is None else paces)
    return replace(estimate, structure=structure, parameters=weights.flatten())


def state_moments(estimate: Estimate, training: Training) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and covariance of the state along the data, and the second moment of its steps."""
    weights = weights_of(estimate)
    n, width = weights.f.shape
    observer = network_kernel(replace(weights, h=np.eye(n, width), wh=np.zeros((n, 0)), vh=weights.vh[:0]))
    total, squares, steps, count = np.zeros(n), np.zeros((n, n)), np.zeros((n, n)), 0
    stride = max(1, len(training.records) // 100)
    for start, record in zip(estimate.starts[::stride], training.records[::stride], strict=True):
        inputs = record.inputs[:200_000].astype(np.float64)
        states = np.empty((len(inputs), n))
        rollout(observer, start.copy(), inputs, states)
        moves = np.diff(states, axis=0)
        total, squares, steps = (
            total + states.sum(axis=0),
            squares + states.T @ states,
            steps + moves.T @ moves,
        )
        count += len(states)
    return total / count, squares / count - np.outer(total, total) / count**2, steps / count


def change_basis(estimate: Estimate, basis: np.ndarray, origin: np.ndarray, paces: np.ndarray) -> Estimate:
    """The same model in a new state, where ``old = origin + basis @ new``."""
    weights, inverse = weights_of(estimate), np.linalg.inv(basis)
    n, width = weights.f.shape
    old_of_new = np.eye(width)
    old_of_new[:n, :n], old_of_new[:n, -1] = basis, origin
    f = weights.f @ old_of_new
    f[:, -1] -= origin
    changed = Weights(
        inverse @ f, inverse @ weights.wf, weights.vf @ old_of_new,
        weights.h @ old_of_new, weights.wh, weights.vh @ old_of_new,
    )  # fmt: skip
    gain = inverse @ estimate.gain if len(estimate.gain) else estimate.gain
    return replace(
        with_weights(estimate, changed, paces), gain=gain, starts=(estimate.starts - origin) @ inverse.T
    )


def whiten(estimate: Estimate, training: Training) -> Estimate:
    """The same model, with uncorrelated states of unit variance, ordered from slow to fast."""
    mean, covariance, steps = state_moments(estimate, training)
    if not np.abs(covariance).max() < 1e12:
        return estimate
    first = structure_of(estimate).form.integrators
    basis = np.diag(np.sqrt(covariance.diagonal().clip(1e-12)))
    if first < len(basis):
        spreads, axes = np.linalg.eigh(covariance[first:, first:])
        roots = np.sqrt(np.maximum(spreads, 1e-5 * spreads[-1] + 1e-12))
        turn = np.linalg.eigh((axes / roots).T @ steps[first:, first:] @ (axes / roots))[1]
        basis[first:, first:] = axes * roots @ turn
    inverse = np.linalg.inv(basis)
    return change_basis(estimate, basis, mean, np.sqrt(np.diagonal(inverse @ steps @ inverse.T).clip(1e-8)))


def make_integrator(estimate: Estimate) -> Estimate | None:
    """A linear model with its slowest pole set to 1, if that pole is real and the others are well damped."""
    old, weights = structure_of(estimate), weights_of(estimate)
    n = len(weights.f)
    poles, modes = np.linalg.eig(weights.f[:, :n])
    slowest = np.abs(poles - 1).argmin()
    if poles[slowest].imag:
        return None
    # The other states are those that the outputs do not see, so the integrator is the output itself.
    mode, seen = modes[:, slowest].real, weights.h[np.abs(weights.h[:, :n] @ modes[:, slowest]).argmax(), :n]
    basis = np.column_stack([mode, np.linalg.svd(seen[None])[2][1:].T])
    moved = change_basis(estimate, basis, np.zeros(n), old.paces)
    weights = weights_of(moved)
    weights.f[:, 0] = np.eye(n)[0]
    structure = NetworkStructure(weights, replace(old.form, integrators=1), old.paces)
    allowed = np.isfinite(structure.violations(weights.flatten())[0]).all()
    return replace(moved, structure=structure, parameters=weights.flatten()) if allowed else None


def add_units(
    estimate: Estimate, state_units: int, output_units: int, random: np.random.Generator
) -> Estimate:
    """Add hidden units with zero output weights."""
    weights = weights_of(estimate)
    width = weights.f.shape[1]

    def drawn(count: int) -> np.ndarray:
        fresh = random.normal(size=(count, width)) * 0.6 / np.sqrt(width - 1)
        fresh[:, -1] = random.uniform(-1, 1, count)
        return fresh

    grown = replace(
        weights,
        wf=np.pad(weights.wf, ((0, 0), (0, state_units))),
        vf=np.vstack([weights.vf, drawn(state_units)]),
        wh=np.pad(weights.wh, ((0, 0), (0, output_units))),
        vh=np.vstack([weights.vh, drawn(output_units)]),
    )
    estimate = with_weights(estimate, grown)
    free = grown.unflatten(estimate.structure.free)
    grown.vf[...] *= free.vf
    grown.vh[...] *= free.vh
    return replace(estimate, parameters=grown.flatten(), damping=max(estimate.damping, 1e-3))


def add_state(estimate: Estimate, pole: float, random: np.random.Generator) -> Estimate:
    """Add a state that lags behind a random mixture of the others and the inputs, and drives nothing yet."""
    old, weights = structure_of(estimate), weights_of(estimate)
    n, width = weights.f.shape
    mixture = random.normal(size=width) / np.sqrt(width)
    mixture[: old.form.integrators] = 0.0
    row = np.insert((1 - pole) * mixture, n, pole)
    f, vf, h, vh = (
        np.insert(block, n, 0.0, axis=1) for block in (weights.f, weights.vf, weights.h, weights.vh)
    )
    grown = Weights(np.vstack([f, row]), np.pad(weights.wf, ((0, 1), (0, 0))), vf, h, weights.wh, vh)
    return replace(
        with_weights(estimate, grown, np.r_[old.paces, 1 - pole]),
        gain=np.pad(estimate.gain, ((0, min(1, len(estimate.gain))), (0, 0))),
        starts=np.column_stack([estimate.starts, estimate.starts @ mixture[:n]]),
        damping=max(estimate.damping, 1e-3),
    )
