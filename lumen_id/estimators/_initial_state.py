"""The state of a model, estimated from the first samples of a run.

The unknowns are the state and the inputs from before the log began, which the dead times still hold. They
are fitted by Levenberg-Marquardt under the model's own account of its errors: white noise plus a slow
error. Priors range from "at rest" to "anywhere near the training data", and the data's evidence picks one.
"""

from typing import NamedTuple

import numpy as np

from lumen_id._compiled import finite, jit
from lumen_id._levenberg_marquardt import Attempt, damped_step, marquardt
from lumen_id.models import Kernel, Model
from lumen_id.models.internal import buffers, evaluate

_AT_REST, _NEAR_REST, _BEYOND = 1e-3, 0.15, 6  # the priors' widths, as multiples of the spread in training
_LEAST_VARIANCE = 1e-4  # of a prior in any direction, in squared state scales
_NEIGHBOURS, _NEIGHBOURS_PER_STATE = 20, 4  # the fewest training points that stand for like conditions
_EXAMPLES, _STARTS = 200, 4  # training states that are tried, and those of them that are refined
_PAST_MODES, _PAST_CORRELATION = 32, 0.995  # the most for an input's past; the latter is over one sample
_ITERATIONS, _CONVERGED = 60, 1e-4  # the latter is the squared Newton decrement
_FIRST_DAMPING, _RULE = 1e-3, marquardt(factor=8, attempts=20, least_raised=1.0)


class _Prior(NamedTuple):
    """A Gaussian on the state, the freedom of the past inputs, and ``examples`` to try as starting points."""

    centre: np.ndarray
    root: np.ndarray
    past: float = 1.0
    examples: np.ndarray | None = None


class _Window(NamedTuple):
    """The samples under one prior, on which the unknowns are standard normal. Dead times are applied.

    ``start`` maps ``[unknowns, 1]`` to the first state, and ``early`` maps ``unknowns`` to changes of the
    first inputs. The last three are the outputs' `NoiseModel`.
    """

    kernel: Kernel
    start: np.ndarray
    early: np.ndarray
    inputs: np.ndarray
    targets: np.ndarray
    measurements: int
    white_variance: np.ndarray
    slow_variance: np.ndarray
    decay: np.ndarray


@jit
def _misfit(window: _Window, unknowns: np.ndarray, differentiate: bool) -> np.ndarray:
    """Residuals in the last column, and their derivatives before it, whitened by a Kalman filter per output."""
    kernel, start, early, inputs, targets, _, white_variance, slow_variance, decay = window
    z, out, jacobian, work = buffers(kernel)
    n, m, p = kernel.n_states, kernel.n_inputs, len(unknowns)
    rows = np.zeros((targets.size, p + 1))
    dz, dout = np.zeros((n + m, p + 1)), np.zeros((len(out), p + 1))
    slow, variance = np.zeros((kernel.n_outputs, p + 1)), slow_variance.copy()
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
            if finite(targets[k, j]):
                dout[n + j, p] = out[n + j] - targets[k, j]
                total = variance[j] + white_variance[j]
                gain, weight = variance[j] / total, 1.0 / np.sqrt(total)
                for c in range(first, p + 1):
                    innovation = dout[n + j, c] - slow[j, c]
                    rows[k * kernel.n_outputs + j, c] = innovation * weight
                    slow[j, c] += gain * innovation
                variance[j] *= 1.0 - gain
            for c in range(first, p + 1):
                slow[j, c] *= decay[j]
            variance[j] = decay[j] * decay[j] * variance[j] + (1.0 - decay[j] * decay[j]) * slow_variance[j]
    return rows


def _cost(window: _Window, unknowns: np.ndarray, slopes: bool = False) -> tuple[float, np.ndarray, float]:
    """Twice the negative log posterior, the rows of `_misfit`, and their weight.

    A misfit above the stated errors scales them up, so understated noise does not overrule the prior.
    """
    rows, count = _misfit(window, unknowns, slopes), window.measurements
    misfit = rows[:, -1] @ rows[:, -1] / count
    cost = count * (misfit if misfit < 1 else 1 + np.log(misfit)) + unknowns @ unknowns
    return (cost if np.isfinite(cost) else np.inf), rows, 1 / max(misfit, 1.0)


def _solve(window: _Window, unknowns: np.ndarray) -> tuple[float, np.ndarray]:
    """The nearest optimum, after its negative log evidence (doubled, by Laplace's method)."""

    def attempt(damping: float) -> Attempt[np.ndarray]:
        moved = unknowns - axes @ (slope / (curvature + damping))
        return Attempt(moved, _cost(window, moved)[0])

    damping = _FIRST_DAMPING
    for _ in range(_ITERATIONS):
        cost, rows, weight = _cost(window, unknowns, True)
        if not np.isfinite(normal := weight * (rows.T @ rows)).all():
            return np.inf, unknowns
        curvature, axes = np.linalg.eigh(normal[:-1, :-1])
        curvature, slope = np.maximum(curvature, 0.0) + 1.0, axes.T @ (normal[:-1, -1] + unknowns)
        if slope @ (slope / curvature) < _CONVERGED:
            break
        step, damping = damped_step(attempt, cost, damping, _RULE)
        if step is None:
            break
        unknowns, cost = step.point, step.cost
    return cost + np.log(curvature).sum(), unknowns


def _spread(model: Model, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of ``states``, and a square root of their covariance."""
    mean = states.mean(axis=0)
    centred = (states - mean) / model.state_scale
    root = np.linalg.cholesky(centred.T @ centred / len(states) + _LEAST_VARIANCE * np.eye(model.order))
    return mean, model.state_scale[:, None] * root


def alike_points(model: Model, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The rows of the training region that lie nearest to these leading inputs and outputs. NaN is skipped."""
    ports, region, count = model.ports, model.region, len(inputs)
    gaps = np.column_stack([region.inputs[:, :count] - inputs, region.outputs - outputs])
    scale = np.r_[ports.inputs.array("scale")[:count], ports.outputs.array("scale")]
    nearest = np.argsort(np.nansum((gaps / scale) ** 2, axis=1), kind="stable")
    return nearest[: max(_NEIGHBOURS, _NEIGHBOURS_PER_STATE * model.order)]


def _priors(model: Model, rest: np.ndarray, inputs: np.ndarray, measured: np.ndarray) -> list[_Prior]:
    """At rest, near it, as in training under like inputs and outputs, anywhere in training, and beyond."""
    n, ports, region = model.order, model.ports, model.region
    if not len(region.states):
        draws = np.random.default_rng(0).standard_normal((_EXAMPLES, n))
        states, alike = model.state_nominal + model.state_scale * draws, []
    else:
        earliest = measured[np.isfinite(measured).argmax(axis=0), np.arange(len(ports.outputs))]
        nearest = alike_points(model, inputs, earliest)
        states, alike = region.states, [_Prior(*_spread(model, region.states[nearest]))]
    mean, root = _spread(model, states)
    resting = [_Prior(rest, width * root, width) for width in (_AT_REST, _NEAR_REST)]
    anywhere = _Prior(mean, root, examples=states[:: -(-len(states) // _EXAMPLES)])
    return [*resting, *alike, anywhere, _Prior(mean, _BEYOND * root)]


def _past_modes(series: np.ndarray, scale: float, length: int) -> np.ndarray:
    """The main ways in which ``length`` earlier values, oldest first, may differ from ``series[0]``.

    They are the Karhunen-Loève modes of a first-order Gauss-Markov process that is as rough as ``series``.
    """
    roughness = (np.diff(series) ** 2).sum() / len(series) / scale**2
    keep, ago = max(0.0, _PAST_CORRELATION - roughness / 2), np.arange(length, 0, -1)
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
    if not (count := int(np.isfinite(measured).sum())) or not len(first):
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

    levels = model.noise_model
    noise = levels.white**2, levels.slow**2, levels.decay
    zeros, extra = np.zeros(columns[-1]), columns[-1] - n
    best, x, changes = np.inf, first[:n], early @ zeros
    for prior in _priors(model, x, delayed[0], measured):
        start, moves = np.column_stack([prior.root, np.zeros((n, extra)), prior.centre]), prior.past * early
        window = _Window(model.kernel, start, moves, delayed, targets, count, *noise)
        guesses = (
            np.array([x])
            if prior.examples is None or model.family in ("linear", "process")
            else prior.examples
        )
        draws = np.pad(np.linalg.solve(prior.root, (guesses - prior.centre).T).T, ((0, 0), (0, extra)))
        with np.errstate(all="ignore"):
            starts = sorted([zeros, *draws], key=lambda draw: _cost(window, draw)[0])
            for draw in starts[: 1 if prior.examples is None else _STARTS]:
                score, found = _solve(window, draw)
                if score < best:
                    best, x, changes = score, start @ np.r_[found, 1.0], moves @ found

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
