"""What a fit leaves in a model besides its parameters: errors, problems, a noise model and the training region."""

from dataclasses import replace

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import GAP, HELD_OUT
from lumen_id.fitting._data._windows import shifted_rows
from lumen_id.fitting._optimiser._disturbance import fit_disturbance
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.models import Channels, Model
from lumen_id.models.internal import rollout

REGION_POINTS = 1000  # that stand for the training region
_SAMPLES = 300_000  # whose residuals give the noise levels
_BLOCK = 30_000  # samples that are simulated at a time
_UNEXPLAINED = 0.8  # of an output's variance: with more error than this, the model explains next to nothing
_DIVERGED = 1000.0  # standard deviations of an output: a free run that is further off has diverged
_LEAST_WHITE = 0.25  # of the innovations' variance, since a filter must not take a reading as exact
_MOST_SLOW = 0.9999  # of the variance, so that some white noise is left
_LEAST_EIGENVALUE = 0.01  # of a correlation matrix, which pairwise estimates can leave indefinite


def finished_model(final: Candidate, tested: Candidate) -> Model:
    """``final`` as a model, with its findings. ``tested`` is its last version with data held out."""
    ports = final.training.ports
    model = final.estimate.structure.model(final.estimate.parameters, ports)
    residuals, points, diverged = _free_run(final)
    held = assess(replace(tested.estimate.with_criterion('free run')), tested.training)
    variances = np.where(held.errors.counts[HELD_OUT] > 0, held.variances(HELD_OUT), np.nan)
    if tested.validation is not None: variances = np.nanmean(tested.validation.errors.free_run[tested.training.folds >= 0] ** 2, axis=0)
    model = _with_noise_model(model, residuals, np.nan_to_num(variances).clip(max=_DIVERGED**2))
    scale = np.r_[model.state_scale, ports.inputs.array("scale")]
    visited = points * scale + np.r_[model.state_nominal, ports.inputs.array("nominal")]
    errors = (np.sqrt(variances) * ports.outputs.array("scale")).tolist()
    for problem in (problems := _problems(final, diverged, residuals, variances)):
        log.warning("%s", problem)
    summary = {
        "problems": problems,
        "held_out": dict(zip(ports.outputs.names, errors, strict=True)),
        "feedback": final.estimate.one_step,
        "integrating": bool(getattr(getattr(final.estimate.structure, "form", None), "integrators", 0)),
        "runs": len(final.training.segments),
        "samples": final.training.samples,
        "outliers": final.training.outliers,
    }
    return model.replace(summary=summary, visited=visited)


def _free_run(final: Candidate) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Simulate all the training data, block by block.

    Returns the residuals of blocks spread evenly over it, a sample of the states and delayed inputs that
    the model passes through, and which outputs diverged.
    """
    ports, samples, kernel = final.training.ports, final.training.samples, final.estimate.kernel
    residuals, points, diverged = [], [], np.zeros(kernel.n_outputs, bool)
    stride, passed, kept = -(-samples // REGION_POINTS), 0, 0
    for state, segment in zip(final.estimate.initial_states.copy(), final.training.segments, strict=True):
        for begin in range(0, len(segment), _BLOCK):
            block = np.arange(begin, min(begin + _BLOCK, len(segment)))
            inputs = shifted_rows(segment.inputs, block, -ports.inputs.delays).astype(np.float64)
            predicted, done = np.empty((len(inputs), kernel.n_outputs)), 0
            for k in range(-passed % stride, len(inputs), stride):
                rollout(kernel, state, inputs[done:k], predicted[done:k])
                points.append(np.r_[state, inputs[k]])
                done = k
            rollout(kernel, state, inputs[done:], predicted[done:])
            passed, astray = passed + len(inputs), ~(np.abs(predicted) < _DIVERGED)
            diverged |= astray.any(axis=0)
            if kept * samples < passed * _SAMPLES:
                kept += len(inputs)
                predicted[astray], errors = _DIVERGED, np.full(predicted.shape, np.nan)
                for j, delay in enumerate(ports.outputs.delays):
                    rows = slice(begin + delay, begin + len(inputs))
                    error = segment.outputs[rows, j] - predicted[: max(len(inputs) - delay, 0), j]
                    errors[delay:, j] = np.where(segment.part[rows] == GAP, np.nan, error)
                residuals.append(errors)
    visited = np.array(points)
    return residuals, visited[(np.abs(visited) < _DIVERGED**2).all(axis=1)], diverged


def _problems(final: Candidate, lost: np.ndarray, residuals: list[np.ndarray], held: np.ndarray) -> list[str]:
    """Reasons not to use the model at all, gravest first."""
    ports, errors, problems = final.training.ports, np.concatenate(residuals), []
    variances = np.nansum(errors**2, axis=0) / np.maximum(np.isfinite(errors).sum(axis=0), 1)
    for name, diverged, trained, held_out in zip(ports.outputs.names, lost, variances, held, strict=True):
        if diverged:
            problems.append(
                f"The model diverges on its own training log, in '{name}'. Is the plant unstable without its "
                "controller? Otherwise try another family."
            )
        elif np.fmax(trained, held_out) > _UNEXPLAINED:
            where = "its training log" if trained > _UNEXPLAINED else "held-out data"
            problems.append(f"The inputs explain little of '{name}' on {where}. Is an input missing?")
    if (inputs := final.unsettled) is not None:
        problems.append(
            f"The model has no stable equilibrium at {ports.describe(inputs)}. Unless the plant integrates or "
            "is unstable, record for longer there, so that it settles."
        )
    return problems


def _with_noise_model(model: Model, residuals: list[np.ndarray], held_out: np.ndarray) -> Model:
    """Split standardised ``residuals`` into white sensor noise and slow model error: see `NoiseModel`.

    The white part and the correlation time are those of the Box-Jenkins criterion. Training residuals flatter
    a model, so the slow part is raised halfway to the ``held_out`` variances: those come from the model before
    its last round, which had seen less data.
    """
    outputs, ((decay, gain), innovations) = model.ports.outputs, fit_disturbance(residuals)
    squares, counts = np.zeros((2, len(outputs)))
    products, pairs = np.zeros((2, len(outputs), len(outputs)))
    for errors in residuals:
        seen = np.isfinite(errors).astype(np.float64)
        known = np.where(seen, errors, 0.0)
        squares, counts = squares + np.sum(known**2, axis=0), counts + seen.sum(axis=0)
        products += known[1:].T @ known[:-1]
        pairs += seen[1:].T @ seen[:-1]
    total, scale = squares / np.maximum(counts, 1) + 1e-12, outputs.array("scale")
    scatter = total / np.sqrt(np.maximum(counts, 4))  # A smaller slow part could not be told from none.
    slow = np.clip(total - innovations * np.maximum(1 - gain, _LEAST_WHITE), scatter, _MOST_SLOW * total)
    white, times = total - slow, -model.ports.dt / np.log(decay)

    correlation = (products + products.T) / (2 * np.maximum(pairs, 1) * np.sqrt(np.outer(slow, slow)))
    np.fill_diagonal(correlation, 1.0)
    values, vectors = np.linalg.eigh(correlation)
    correlation = vectors * values.clip(_LEAST_EIGENVALUE) @ vectors.T
    slow = np.sqrt(slow * np.maximum(slow, held_out - white))
    spread = scale * np.sqrt(slow / correlation.diagonal())
    levels = zip(outputs, *(scale * np.sqrt([white, slow])).tolist(), times.tolist(), strict=True)
    outputs = Channels(replace(c, noise=noise, error=error, error_time=t) for c, noise, error, t in levels)
    ports = replace(model.ports, outputs=outputs)
    return model.replace(ports=ports, error_covariance=correlation * np.outer(spread, spread))
