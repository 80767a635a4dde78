"""A network as the optimiser sees it: which weights are free, their prior, and the penalty that keeps it stable."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.fitting._optimiser._estimate import Estimate, Structure
from lumen_id.fitting._optimiser._passes import Derivatives, Equation
from lumen_id.models import Kernel, Network, Ports
from lumen_id.models.internal import Weights, differentiate, network_kernel

# Standard deviations of the prior on each block of weights. That of wf is per unit of a state's increment.
_PRIOR = {"f": 10.0, "wf": 1.5, "vf": 0.5, "h": 10.0, "wh": 1.0, "vh": 0.5}
HEALTH_SHARE = 0.2  # of a command's hidden weights: health factors bend the response far less
LEAST_INCREMENT = 1e-4
_CURVATURE = 2e-5  # with hidden units
_ADAPTED_HORIZON = 20_000  # samples. A model does not store the length of its training runs.
_OVERHEAD, _PER_WEIGHT, _PER_PRODUCT, _PER_FEEDBACK = 3e-7, 3.5e-9, 5e-11, 1e-9  # seconds, for `sample_work`


@dataclass(frozen=True)
class Form:
    """What a network must respect as it is fitted.

    Attributes:
        horizon: The length of a run, in samples.
        decay: How many time constants of the slowest mode that length must hold. A mode that
            outlasts the runs would only give each run an offset of its own, and then mislead on new ones.
        stiffness: The weight of the penalty that keeps it so.
        health: How many trailing inputs are health factors.
        indirect: The inputs without feedthrough: commands that a controller sets from the present outputs.
        integrators: How many leading states only sum up the others, and drive none of them.
        unstable: Whether the poles are free to be unstable.
    """

    family: str
    horizon: int
    decay: float = 0.1
    stiffness: float = 100.0
    health: int = 0
    indirect: tuple[int, ...] = ()
    integrators: int = 0
    unstable: bool = False


class NetworkStructure(Structure):
    """The weights of one size and form. ``increments`` are the states' RMS changes in a step, and ``rests`` are
    points ``z`` near which the model must have a well-damped equilibrium.
    """

    def __init__(self, shape: Weights, form: Form, increments: np.ndarray, rests: ArrayLike = ()) -> None:
        self.shape, self.form, self.increments = shape, form, increments
        self.unstable, self.integrates = form.unstable, bool(form.integrators)
        self.curvature = _CURVATURE * bool(len(shape.vf) + len(shape.vh))
        self.rests = np.reshape(rests, (-1, shape.f.shape[1]))
        n, direct = len(shape.f), [len(shape.f) + i for i in form.indirect]
        free = Weights(*(np.ones(block.shape, bool) for block in shape.blocks.values()))
        free.h[:, direct] = free.vh[:, direct] = False
        for block in (free.f, free.vf, free.vh):
            block[:, : form.integrators] = False
        if form.family == "hammerstein":
            free.vf[:, :n] = False
        spread = Weights(*(np.full(block.shape, _PRIOR[name]) for name, block in shape.blocks.items()))
        spread.wf[...] *= increments[:, None]
        for block in (spread.vf, spread.vh):
            block[:, -1 - form.health : -1] *= HEALTH_SHARE
        super().__init__(np.zeros(free.flatten().size), spread.flatten() ** -2.0, free.flatten())

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return network_kernel(self.shape.unflatten(parameters))

    def model(self, parameters: np.ndarray, ports: Ports) -> Network:
        return Network(ports, self.shape.unflatten(parameters))

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        f, wf, vf, h, wh, vh, _ = accumulate((block.size for block in self.shape.blocks.values()), initial=0)
        state, output = Equation(f, wf, vf, len(self.shape.vf)), Equation(h, wh, vh, len(self.shape.vh))
        return Derivatives(parameters.astype(np.float32), state, output)

    def sample_work(self, order: int, one_step: bool) -> float:
        count, shape = len(self.centre), self.shape
        carried = count if one_step else shape.f.size + shape.wf.size + shape.vf.size
        feedback = one_step * _PER_FEEDBACK * count * len(shape.h)
        return _OVERHEAD + _PER_WEIGHT * count + _PER_PRODUCT * order**2 * carried + feedback

    @property
    def complexity(self) -> float:
        order = len(self.shape.f)  # A change of the state's basis and origin takes up some of the weights.
        return int(self.free.sum()) - order * (order + 1 - self.form.integrators)

    def model_change(self, parameters: np.ndarray, change: np.ndarray) -> np.ndarray:
        return change

    def describe(self) -> str:
        units, form = len(self.shape.vf) + len(self.shape.vh), self.form
        words = [f"{form.family if units else 'linear'} model of order {len(self.shape.f)}"]
        words += [f"{units} hidden units"] * bool(units) + ["integrating"] * form.integrators
        return ", ".join(words + ["unstable"] * form.unstable)

    def violations(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A penalty on poles that are too slow, where every hidden unit is saturated and at ``rests``.

        An unstable pole in the first case is refused. The units are bounded, so no bounded input can then make
        the model diverge. A pole moves by ``left eigenvector @ dA @ right eigenvector``.
        """
        weights, form = self.shape.unflatten(parameters), self.form
        if form.unstable:
            return super().violations(parameters)
        own, sums = slice(form.integrators, len(weights.f)), self.rests @ weights.vf.T
        slopes = np.vstack([np.zeros(len(weights.vf)), (1 + sums**2) ** -1.5])  # of the activation
        transitions = weights.f[own, own] + weights.wf[own] * slopes[:, None] @ weights.vf[:, own]
        poles, right = np.linalg.eig(transitions)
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
                bends = -3 * sums[k - 1] * (1 + sums[k - 1] ** 2) ** -2.5  # the derivative of `slopes`
                slope.wf[own] = np.outer(left, slopes[k] * into).real
                slope.vf[...] = np.outer((out * into).real * bends, self.rests[k - 1])
                slope.vf[:, own] += np.outer(out * slopes[k], mode).real
        return form.stiffness * shortfall[points, modes], form.stiffness * form.horizon * jacobian


def structure_of(estimate: Estimate) -> NetworkStructure:
    assert isinstance(estimate.structure, NetworkStructure)
    return estimate.structure


def weights_of(estimate: Estimate) -> Weights:
    return structure_of(estimate).shape.unflatten(estimate.parameters)


def with_weights(estimate: Estimate, weights: Weights, increments: np.ndarray | None = None) -> Estimate:
    old = structure_of(estimate)
    structure = NetworkStructure(weights, old.form, old.increments if increments is None else increments)
    return replace(estimate, structure=structure, parameters=weights.flatten())


def with_form(estimate: Estimate, **changes: Any) -> Estimate:
    old = structure_of(estimate)
    return replace(
        estimate, structure=NetworkStructure(old.shape, replace(old.form, **changes), old.increments)
    )


def linear_weights(f: np.ndarray, h: np.ndarray) -> Weights:
    none = np.zeros((0, f.shape[1]))
    return Weights(f, np.zeros((len(f), 0)), none, h, np.zeros((len(h), 0)), none)


def network_prior(model: Network, freedom: float, feedback: bool) -> Structure:
    """The structure in which ``model`` is adapted."""
    weights, n = model.weights, model.order
    seen = np.r_[np.ones(n), model.complete_inputs(None)][None] if model.visited is None else model.visited
    moves = differentiate(model.kernel, seen.copy())[0][:, :n] - seen[:, :n]
    increments = np.sqrt(np.mean(moves**2, axis=0)).clip(LEAST_INCREMENT)
    integrators = int(np.allclose(weights.f[:, 0], np.eye(n)[0], rtol=0, atol=1e-9))
    indirect = tuple(range(len(model.ports.commands) * feedback))
    form = Form(model.family, _ADAPTED_HORIZON, indirect=indirect, integrators=integrators)
    form = replace(form, unstable=bool(model.summary.get("unstable")))
    structure = NetworkStructure(weights, form, increments)
    spread = weights.unflatten(structure.precision**-0.5)
    spread.f[...], spread.h[...] = increments[:, None], 1.0
    return structure.with_prior(weights.flatten(), (freedom * spread.flatten()) ** -2)
