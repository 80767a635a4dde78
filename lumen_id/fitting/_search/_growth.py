"""A network as the optimiser sees it, and the ways in which it grows without changing what it predicts."""

from dataclasses import dataclass, replace

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._optimiser import Estimate, Structure
from lumen_id.fitting._optimiser._passes import Derivatives
from lumen_id.models import Kernel, Network, Ports
from lumen_id.models.internal import Weights, network_kernel, rollout

# Standard deviations of the prior on each block of weights. That of wf is per unit of a state's pace.
PRIOR = {"f": 10.0, "wf": 1.5, "vf": 0.5, "h": 10.0, "wh": 1.0, "vh": 0.5}
HEALTH_SHARE = 0.2


@dataclass(frozen=True)
class Form:
    """What a network must respect as it is fitted.

    Attributes:
        horizon: The length of a run, in samples.
        decay: How many time constants of the slowest mode that length must hold. A mode that
            outlasts the runs would only give each run an offset of its own, and then mislead on new ones.
        stiffness: The weight of the penalty that keeps it so.
        health: How many trailing inputs are health factors. They bend the response far less than commands.
        indirect: How many leading inputs have no direct path to the outputs. Under feedback, the commands.
        integrators: How many leading states only sum up the others, and drive none of them.
    """

    family: str
    horizon: int
    decay: float = 0.1
    stiffness: float = 100.0
    health: int = 0
    indirect: int = 0
    integrators: int = 0


class NetworkStructure(Structure):
    """The weights of one size and form. ``paces`` is how far each state typically moves in a step, and
    ``rests`` are points ``z`` near which the model must come to a well-damped rest.
    """

    def __init__(
        self, shape: Weights, form: Form, paces: np.ndarray, rests: np.ndarray | None = None
    ) -> None:
        self.shape, self.form, self.paces = shape, form, paces
        self.rests = np.empty((0, shape.f.shape[1])) if rests is None else rests
        n, direct = len(shape.f), slice(len(shape.f), len(shape.f) + form.indirect)
        free = Weights(*(np.ones(block.shape, bool) for block in shape.blocks.values()))
        free.h[:, direct] = free.vh[:, direct] = False
        for block in (free.f, free.vf, free.vh):
            block[:, : form.integrators] = False
        if form.family == "hammerstein":
            free.vf[:, :n] = False
        spread = Weights(*(np.full(block.shape, PRIOR[name]) for name, block in shape.blocks.items()))
        spread.wf[...] *= paces[:, None]
        for block in (spread.vf, spread.vh):
            block[:, -1 - form.health : -1] *= HEALTH_SHARE
        super().__init__(np.zeros(free.flatten().size), spread.flatten() ** -2.0, free.flatten())

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return network_kernel(self.shape.unflatten(parameters))

    def model(self, parameters: np.ndarray, ports: Ports) -> Network:
        return Network(ports, self.shape.unflatten(parameters))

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
        """A penalty on modes that are too slow, at ``rests`` and where every hidden unit is saturated.

        An unstable pole in the second case is refused. The units are bounded, so no bounded input can then
        make the model diverge.
        """
        weights, form = self.shape.unflatten(parameters), self.form
        own, sums = slice(form.integrators, len(self.paces)), self.rests @ weights.vf.T
        slopes = np.vstack([np.zeros(len(weights.vf)), (1 + sums**2) ** -1.5])
        poles, right = np.linalg.eig(
            weights.f[own, own] + weights.wf[own] * slopes[:, None] @ weights.vf[:, own]
        )
        if (np.abs(poles[0]) >= 1).any():
            return np.full(1, np.inf), np.zeros((1, len(parameters)))
        shortfall = form.decay - (1 - np.abs(poles)) * form.horizon
        points, modes = np.nonzero(shortfall > 0)
        jacobian = np.zeros((len(points), len(parameters)))
        for row, k, i in zip(jacobian, points, modes, strict=True):
            left, mode = np.linalg.pinv(right[k])[i] * np.exp(-1j * np.angle(poles[k, i])), right[k, :, i]
            slope, into, out = weights.unflatten(row), weights.vf[:, own] @ mode, left @ weights.wf[own]
            slope.f[own, own] = np.outer(left, mode).real
            if k:
                bends = -3 * sums[k - 1] * (1 + sums[k - 1] ** 2) ** -2.5
                slope.wf[own] = np.outer(left, slopes[k] * into).real
                slope.vf[...] = np.outer((out * into).real * bends, self.rests[k - 1])
                slope.vf[:, own] += np.outer(out * slopes[k], mode).real
        return form.stiffness * shortfall[points, modes], form.stiffness * form.horizon * jacobian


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
    """A linear model with its slowest pole set to 1, if that pole is real and the others are stable."""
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
    # Beside an integrator, another slow mode would make the model drift from a slightly wrong start.
    structure = NetworkStructure(weights, replace(old.form, integrators=1, decay=20.0), old.paces)
    allowed = np.isfinite(structure.violations(weights.flatten())[0]).all()
    return replace(moved, structure=structure, parameters=weights.flatten()) if allowed else None


def add_units(
    estimate: Estimate, state_units: int, output_units: int, random: np.random.Generator
) -> Estimate:
    """Add hidden units with zero output weights."""
    weights = weights_of(estimate)
    width, health = weights.f.shape[1], structure_of(estimate).form.health

    def drawn(count: int) -> np.ndarray:
        fresh = random.normal(size=(count, width)) * 0.6 / np.sqrt(width - 1 - health)
        fresh[:, -1 - health : -1] *= HEALTH_SHARE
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


def anchor(estimate: Estimate, training: Training) -> Estimate:
    """The same model, held to be well damped at the equilibria that its runs start from.

    Near a mode that is not, the equilibrium leaps with the weights, and the optimiser stalls.
    """
    old, pairs = structure_of(estimate), zip(estimate.starts, training.records, strict=True)
    rests = [np.r_[start, record.inputs[0], 1.0] for start, record in pairs if record.at_rest]
    if not rests:
        return estimate
    some = np.array(rests[:: -(-len(rests) // 48)])
    return replace(estimate, structure=NetworkStructure(old.shape, old.form, old.paces, some))
