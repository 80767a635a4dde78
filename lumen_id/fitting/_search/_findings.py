"""What a fit leaves in a model besides its parameters: errors, noise levels and the region it covered."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lumen_id._progress import log
from lumen_id.fitting._optimiser._optimiser import assess
from lumen_id.fitting._optimiser._passes import GAP, HELD_OUT
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.models import Channels, Model
from lumen_id.models.internal import rollout

_SAMPLES = 300_000  # whose residuals give the noise levels
_BLOCK = 30_000  # samples that are simulated at a time
_POINTS = 1000  # that stand for the training region
_UNEXPLAINED = 0.8  # of an output's variance: with more error than this, the model explains next to nothing
_LOST = 1000.0  # standard deviations of an output: a free run that is further off has diverged


def finished_model(final: Candidate, tested: Candidate) -> Model:
    """``final`` as a model, with its findings. ``tested`` is its last version with data held out."""
    ports = final.training.ports
    model = final.estimate.structure.model(final.estimate.parameters, ports)
    residuals, points, lost = _free_run(final)
    held = assess(replace(tested.estimate, gain=tested.estimate.gain[:0]), tested.training)
    variances = np.where(held.sums[HELD_OUT, :, 0] > 0, held.variances(HELD_OUT), np.nan)
    model = _with_noise_model(model, residuals, np.nan_to_num(variances).clip(max=_LOST**2))
    scale = np.r_[model.state_scale, ports.inputs.array("scale")]
    visited = points * scale + np.r_[model.state_nominal, ports.inputs.array("nominal")]
    errors = (np.sqrt(variances) * ports.outputs.array("scale")).tolist()
    problems = _problems(final, lost, residuals, variances)
    summary = {
        "problems": problems,
        "held_out": dict(zip(ports.outputs.names, errors, strict=True)),
        "feedback": bool(len(final.estimate.gain)),
        "runs": len(final.training.records),
        "samples": final.training.samples,
        "outliers": final.training.outliers,
    }
    for problem in problems:
        log.warning("%s", problem)
    return model.replace(summary=summary, visited=visited)


def _free_run(final: Candidate) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Simulate all the training data, block by block.

    Returns the residuals of blocks spread evenly over it, a sample of the states and delayed inputs that
    the model passes through, and which outputs diverged.
    """
    estimate, ports, samples = final.estimate, final.training.ports, final.training.samples
    kernel, stride = estimate.structure.kernel(estimate.parameters), -(-samples // _POINTS)
    residuals, points, lost = [], [], np.zeros(kernel.n_outputs, bool)
    first = passed = kept = 0
    for start, record in zip(estimate.starts, final.training.records, strict=True):
        state = start.copy()
        for begin in range(0, len(record), _BLOCK):
            inputs = record.delayed_inputs(ports, begin, min(begin + _BLOCK, len(record)))
            predicted, done = np.empty((len(inputs), kernel.n_outputs)), 0
            for k in range(first, len(inputs), stride):
                rollout(kernel, state, inputs[done:k], predicted[done:k])
                points.append(np.r_[state, inputs[k]])
                done = k
            rollout(kernel, state, inputs[done:], predicted[done:])
            first, passed = (first - len(inputs)) % stride, passed + len(inputs)
            astray = ~(np.abs(predicted) < _LOST)
            lost |= astray.any(axis=0)
            if kept * samples < passed * _SAMPLES:
                kept += len(inputs)
                predicted[astray], errors = _LOST, np.full(predicted.shape, np.nan)
                for j, delay in enumerate(ports.outputs.delays):
                    rows = slice(begin + delay, begin + len(inputs))
                    error = record.outputs[rows, j] - predicted[: max(len(inputs) - delay, 0), j]
                    errors[delay:, j] = np.where(record.part[rows] == GAP, np.nan, error)
                residuals.append(errors)
    visited = np.array(points)
    return residuals, visited[(np.abs(visited) < _LOST**2).all(axis=1)], lost


def _problems(
    final: Candidate, lost: np.ndarray, residuals: list[np.ndarray], held_out: np.ndarray
) -> list[str]:
    """Reasons not to use the model at all, gravest first."""
    ports, problems = final.training.ports, []
    errors = np.concatenate(residuals)
    trained = np.nansum(errors**2, axis=0) / np.maximum(np.isfinite(errors).sum(axis=0), 1)
    for name, diverged, *variances in zip(ports.outputs.names, lost, trained, held_out, strict=True):
        if diverged:
            problems.append(
                f"The model diverges on its own training log, in '{name}'. Is the plant unstable without its "
                "controller? Otherwise try another family."
            )
        elif np.fmax(*variances) > _UNEXPLAINED:
            where = "its training log" if variances[0] > _UNEXPLAINED else "held-out data"
            problems.append(f"The inputs explain little of '{name}' on {where}. Is an input missing?")
    if (inputs := final.unsettled()) is not None:
        problems.append(
            f"The model has no stable equilibrium at {ports.describe(inputs)}. Unless the plant integrates or "
            "is unstable, record for longer there, so that it settles."
        )
    return problems


def _with_noise_model(model: Model, residuals: Sequence[np.ndarray], held_out: np.ndarray) -> Model:
    """Split standardised ``residuals`` into white sensor noise and slow model error: see `NoiseModel`.

    The lag-one covariance is the slow part's variance, since white noise adds nothing to it. Training
    residuals flatter a model, so the slow part is raised halfway to the ``held_out`` variances: those come
    from the model before its last round, which had seen less data.
    """
    outputs, dt = model.ports.outputs, model.ports.dt
    lags = np.unique(np.geomspace(1, max(2, min(max(map(len, residuals)) // 3, 2000)), 16).astype(int))
    sums, counts = np.zeros((2, len(lags) + 1, len(outputs)))
    products, pairs = np.zeros((2, len(outputs), len(outputs)))
    for errors in residuals:
        seen = np.isfinite(errors).astype(np.float64)
        known = np.where(seen, errors, 0.0)
        for row, lag in enumerate((0, *lags[lags < len(errors)])):
            sums[row] += np.einsum("kj,kj->j", known[lag:], known[: len(known) - lag])
            counts[row] += np.einsum("kj,kj->j", seen[lag:], seen[: len(seen) - lag])
        products += known[1:].T @ known[:-1]
        pairs += seen[1:].T @ seen[:-1]
    covariances = sums / np.maximum(counts, 1)
    total = covariances[0] + 1e-12
    nearest = covariances[1:][(counts[1:] > 0.1 * counts[0]).argmax(axis=0), np.arange(len(outputs))]
    slow = np.clip(nearest, total / np.sqrt(np.maximum(counts[0], 4)), 0.9999 * total)
    white = total - slow
    faded = (covariances[1:] < slow / np.e) & (counts[1:] > 0.1 * counts[0])
    times = dt * np.where(faded.any(axis=0), lags[faded.argmax(axis=0)], lags[-1])

    correlation = (products + products.T) / (2 * np.maximum(pairs, 1) * np.sqrt(np.outer(slow, slow)))
    np.fill_diagonal(correlation, 1.0)
    values, vectors = np.linalg.eigh(correlation)
    correlation = vectors * values.clip(0.01) @ vectors.T
    slow = np.sqrt(slow * np.maximum(slow, held_out - white))
    scale = outputs.array("scale")
    spread = scale * np.sqrt(slow / correlation.diagonal())
    levels = zip(
        outputs,
        (scale * np.sqrt(white)).tolist(),
        (scale * np.sqrt(slow)).tolist(),
        times.tolist(),
        strict=True,
    )
    outputs = Channels(replace(c, noise=n, error=e, error_time=t) for c, n, e, t in levels)
    covariance = correlation * np.outer(spread, spread)
    return model.replace(ports=replace(model.ports, outputs=outputs), error_covariance=covariance)
