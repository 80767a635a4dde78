"""The state of a model, estimated from the first samples of a run.

The unknowns are the state and the inputs from before the log began, which the dead times still hold. They
are fitted by Levenberg-Marquardt under the model's own account of its errors: white noise plus a slow
error. Priors range from "at rest" to "anywhere near the training data", and the data's evidence picks one.
"""

from dataclasses import dataclass

import numpy as np

from lumen_id._compiled import finite, jit
from lumen_id.models import Kernel, Model
from lumen_id.models.internal import buffers, evaluate

WINDOW = 500
_PAST_MODES = 32
_CANDIDATES = 200
_STARTS = 4


@jit
def _misfit(
    kernel: Kernel,
    start: np.ndarray,
    early: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
    errors: np.ndarray,
    unknowns: np.ndarray,
    differentiate: bool,
) -> np.ndarray:
    """Whitened residuals in the last column, and their derivatives by ``unknowns`` before it.

    ``start`` maps ``[unknowns, 1]`` to the first state, and ``early`` maps ``unknowns`` to changes of the
    first inputs. A row of ``errors`` holds an output's noise variance, its slow error's variance, and
    that error's correlation over one sample. A scalar Kalman filter per output does the whitening.
    """
    z, out, jacobian, work = buffers(kernel)
    n, m, p = kernel.n_states, kernel.n_inputs, len(unknowns)
    rows = np.zeros((targets.size, p + 1))
    dz, dout = np.zeros((n + m, p + 1)), np.zeros((len(out), p + 1))
    slow, variance = np.zeros((kernel.n_outputs, p + 1)), np.zeros(kernel.n_outputs)
    for j in range(kernel.n_outputs):
        variance[j] = errors[j, 1]
    for i in range(n):
        out[i] = start[i, p]
        for c in range(p):
            out[i] += start[i, c] * unknowns[c]
            dout[i, c] = start[i, c]
    first = 0 if differentiate else p
    for k in range(len(inputs)):
        for i in range(n):
            z[i] = out[i]
            for c in range(first, p):
                dz[i, c] = dout[i, c]
        for i in range(m):
            z[n + i] = inputs[k, i]
            if k <= len(early):
                for c in range(p):
                    dz[n + i, c] = early[k, i, c] if k < len(early) else 0.0
                    z[n + i] += dz[n + i, c] * unknowns[c]
        evaluate(kernel, z, out, jacobian, work, differentiate)
        if differentiate:
            for r in range(len(out)):
                for c in range(p):
                    dout[r, c] = 0.0
                for i in range(n + m):
                    for c in range(p):
                        dout[r, c] += jacobian[r, i] * dz[i, c]
        for j in range(kernel.n_outputs):
            keep = errors[j, 2]
            if finite(targets[k, j]):
                dout[n + j, p] = out[n + j] - targets[k, j]
                total = variance[j] + errors[j, 0]
                gain, weight = variance[j] / total, 1.0 / np.sqrt(total)
                for c in range(first, p + 1):
                    innovation = dout[n + j, c] - slow[j, c]
                    rows[k * kernel.n_outputs + j, c] = innovation * weight
                    slow[j, c] += gain * innovation
                variance[j] *= 1.0 - gain
            for c in range(first, p + 1):
                slow[j, c] *= keep
            variance[j] = keep * keep * variance[j] + (1.0 - keep * keep) * errors[j, 1]
    return rows


@dataclass(frozen=True)
class _Prior:
    """A Gaussian on the state, the freedom of the past inputs, and ``examples`` to try as starting points."""

    centre: np.ndarray
    root: np.ndarray
    past: float
    examples: np.ndarray | None = None


@dataclass(frozen=True)
class _Problem:
    """One window under one prior, on which the unknowns are standard normal. Dead times are applied."""

    kernel: Kernel
    start: np.ndarray
    early: np.ndarray
    inputs: np.ndarray
    targets: np.ndarray
    errors: np.ndarray
    count: int

    def evaluate(self, unknowns: np.ndarray, differentiate: bool) -> tuple[float, np.ndarray, float]:
        """Twice the negative log posterior, the rows of `_misfit`, and their weight.

        A misfit above the stated errors scales them up, so understated noise does not overrule the prior.
        """
        rows = _misfit(
            self.kernel,
            self.start,
            self.early,
            self.inputs,
            self.targets,
            self.errors,
            unknowns,
            differentiate,
        )
        misfit = rows[:, -1] @ rows[:, -1] / self.count
        cost = self.count * (misfit if misfit < 1 else 1 + np.log(misfit)) + unknowns @ unknowns
        return (cost if np.isfinite(cost) else np.inf), rows, 1 / max(misfit, 1.0)

    def solve(self, unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        """The nearest optimum, after its negative log evidence (doubled, by Laplace's method)."""
        damping, volume = 1e-3, np.inf
        for _ in range(60):
            cost, rows, weight = self.evaluate(unknowns, True)
            normal = weight * (rows.T @ rows)
            if not np.isfinite(normal).all():
                return np.inf, unknowns
            curvature, axes = np.linalg.eigh(normal[:-1, :-1])
            curvature = np.maximum(curvature, 0.0) + 1.0
            slope, volume = axes.T @ (normal[:-1, -1] + unknowns), np.log(curvature).sum()
            if slope @ (slope / curvature) < 1e-4:
                break
            for _ in range(20):
                trial = unknowns - axes @ (slope / (curvature + damping))
                if (lowered := self.evaluate(trial, False)[0]) < cost:
                    break
                damping = max(8 * damping, 1.0)
            else:
                break
            unknowns, cost, damping = trial, lowered, damping / 8
        return cost + volume, unknowns


def _spread(model: Model, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of ``states``, and a square root of their covariance."""
    mean = states.mean(axis=0)
    centred = (states - mean) / model.state_scale
    root = np.linalg.cholesky(centred.T @ centred / len(states) + 1e-4 * np.eye(model.order))
    return mean, model.state_scale[:, None] * root


def _priors(model: Model, rest: np.ndarray, inputs: np.ndarray, measured: np.ndarray) -> list[_Prior]:
    """At rest, near it, as in training under like inputs and outputs, anywhere in training, and beyond."""
    n, ports, region = model.order, model.ports, model.region
    if not len(region.states):
        draws = np.random.default_rng(0).standard_normal((_CANDIDATES, n))
        states, alike = model.state_nominal + model.state_scale * draws, []
    else:
        earliest = measured[np.isfinite(measured).argmax(axis=0), np.arange(len(ports.outputs))]
        gaps = np.column_stack([region.inputs - inputs, region.outputs - earliest])
        scale = np.r_[ports.inputs.array("scale"), ports.outputs.array("scale")]
        nearest = np.argsort(np.nansum((gaps / scale) ** 2, axis=1), kind="stable")[: max(20, 4 * n)]
        states, alike = region.states, [_Prior(*_spread(model, region.states[nearest]), 1.0)]
    mean, root = _spread(model, states)
    return [
        _Prior(rest, 1e-3 * root, 1e-3),
        _Prior(rest, 0.15 * root, 0.15),
        *alike,
        _Prior(mean, root, 1.0, states[:: -(-len(states) // _CANDIDATES)]),
        _Prior(mean, 6 * root, 1.0),
    ]


def _past_modes(series: np.ndarray, scale: float, length: int) -> np.ndarray:
    """The main ways in which ``length`` earlier values, oldest first, may differ from ``series[0]``."""
    roughness = (np.diff(series) ** 2).sum() / len(series) / scale**2
    keep, ago = max(0.0, 0.995 - roughness / 2), np.arange(length, 0, -1)
    covariance = keep ** np.abs(ago[:, None] - ago) - keep ** ago[:, None] - keep**ago + 1
    values, vectors = np.linalg.eigh(covariance)
    return scale * (vectors * np.sqrt(np.maximum(values, 0.0)))[:, -_PAST_MODES:]


def estimate_state(
    model: Model, inputs: np.ndarray, measured: np.ndarray, expected: np.ndarray | None = None
) -> np.ndarray:
    """The delay-augmented state at the first sample that best explains ``measured``.

    Args:
        inputs, measured: The window, samples by channels. NaN in ``measured`` is skipped.
        expected: The state that a free run arrived at, if the window is not the start of the run.
    """
    ports, n, samples = model.ports, model.order, len(measured)
    first = model.rest_state(inputs[0]) if expected is None else expected
    count = int(np.isfinite(measured).sum())
    if not count or not len(first):
        return first

    # At the start of a run, begin early enough that the first measurement of a late sensor counts too.
    lead = int(ports.outputs.delays.max()) if expected is None else 0
    lines, unknown = model.delay_lines, (lead + ports.inputs.delays) * (expected is None)
    delayed, modes = np.empty((lead + samples, len(ports.inputs))), []
    for i, channel in enumerate(ports.inputs):
        past = np.r_[np.full(lead, inputs[0, i]), first[lines[i] : lines[i + 1]][::-1]]
        delayed[:, i] = np.r_[past, inputs[:samples, i]][: len(delayed)]
        modes.append(_past_modes(inputs[:samples, i], channel.scale, unknown[i]))
    columns = n + np.cumsum([0, *(block.shape[1] for block in modes)])
    early = np.zeros((unknown.max(initial=0), len(ports.inputs), columns[-1]))
    for i, block in enumerate(modes):
        early[: len(block), i, columns[i] : columns[i + 1]] = block
    targets = np.full((len(delayed), len(ports.outputs)), np.nan)
    for j, delay in enumerate(ports.outputs.delays):
        known = measured[max(delay - lead, 0) :, j]
        targets[max(lead - delay, 0) :][: len(known), j] = known

    noise, zeros = model.noise_model, np.zeros(columns[-1])
    errors = np.column_stack([noise.white**2, noise.slow**2, noise.decay])
    best, x, changes = np.inf, first[:n], early @ zeros
    for prior in _priors(model, x, delayed[0], measured):
        start = np.column_stack([prior.root, np.zeros((n, columns[-1] - n)), prior.centre])
        problem = _Problem(model.kernel, start, prior.past * early, delayed, targets, errors, count)
        guesses = np.array([x]) if prior.examples is None or model.family == "linear" else prior.examples
        draws = np.pad(
            np.linalg.solve(prior.root, (guesses - prior.centre).T).T, ((0, 0), (0, columns[-1] - n))
        )
        with np.errstate(all="ignore"):
            starts = sorted([zeros, *draws], key=lambda draw: problem.evaluate(draw, False)[0])
            starts = starts[: 1 if prior.examples is None else _STARTS]
            for score, found in map(problem.solve, starts):
                if score < best:
                    best, x, changes = score, start @ np.r_[found, 1.0], problem.early @ found

    state = np.r_[x, first[n:]]
    if expected is not None:
        return state
    before = np.tile(inputs[0], (lead, 1))
    for i, delay in enumerate(ports.inputs.delays):
        state[lines[i] : lines[i + 1]] += changes[:delay, i][::-1]
        before[:, i] += changes[delay : delay + lead, i]
    for row in before:
        state = model.step(state, row)[0]
    return state
