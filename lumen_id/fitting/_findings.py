"""What a fit leaves in a model besides its parameters: errors, noise levels and the region it covered."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lumen_id._progress import log
from lumen_id.fitting._candidates import Candidate
from lumen_id.fitting._optimiser import assess
from lumen_id.fitting._passes import HELD_OUT
from lumen_id.models import Channels, Model
from lumen_id.models._kernel import rollout

_SAMPLES = 300_000
_POINTS = 1000


def finished_model(final: Candidate, tested: Candidate) -> Model:
    """``final`` as a model, with its findings. ``tested`` is its last version with data held out."""
    model = final.estimate.structure.model(final.estimate.parameters, final.training.ports)
    training = final.training.subset(_SAMPLES)
    place = {record.index: i for i, record in enumerate(final.training.records)}
    starts = final.estimate.starts[[place[record.index] for record in training.records]]
    residuals: list[np.ndarray] = []
    estimate = assess(
        replace(final.estimate, gain=final.estimate.gain[:0], starts=starts), training, residuals
    )
    held = assess(replace(tested.estimate, gain=tested.estimate.gain[:0]), tested.training)
    variances = np.where(held.sums[HELD_OUT, :, 0] > 0, held.variances(HELD_OUT), np.nan)
    _record_noise(model, residuals, np.nan_to_num(variances))
    _record_region(model, Candidate(estimate, training))
    ports = final.training.ports
    errors = (np.sqrt(variances) * ports.outputs.array("scale")).tolist()
    model.summary = {
        "held_out": dict(zip(ports.outputs.names, errors, strict=True)),
        "feedback": bool(len(final.estimate.gain)),
        "runs": len(final.training.records),
        "samples": final.training.samples,
    }
    for name, variance in zip(ports.outputs.names, variances, strict=True):
        if variance > 0.8:
            log.warning("The inputs explain little of '%s' on held-out data. Is an input missing?", name)
    return model


def _record_region(model: Model, fitted: Candidate) -> None:
    """Keep a sample of the states and delayed inputs that the model passes through."""
    estimate, ports, points = fitted.estimate, fitted.training.ports, []
    kernel, stride = estimate.structure.kernel(estimate.parameters), -(-fitted.training.samples // _POINTS)
    scratch, first = np.empty((stride, kernel.n_outputs)), 0
    for start, record in zip(estimate.starts, fitted.training.records, strict=True):
        state, done, inputs = start.copy(), 0, record.delayed_inputs(ports)
        for k in range(first, len(record), stride):
            rollout(kernel, state, inputs[done:k], scratch)
            points.append(np.r_[state, inputs[k]])
            done = k
        first = (first - len(record)) % stride
    scale = np.r_[model.state_scale, ports.inputs.array("scale")]
    model.extras["visited"] = (
        np.array(points) * scale + np.r_[model.state_nominal, ports.inputs.array("nominal")]
    )


def _record_noise(model: Model, residuals: Sequence[np.ndarray], held_out: np.ndarray) -> None:
    """Split standardised ``residuals`` into white sensor noise and slow model error, and store both.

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
    model.extras["error_covariance"] = correlation * np.outer(spread, spread)
    levels = zip(
        outputs,
        (scale * np.sqrt(white)).tolist(),
        (scale * np.sqrt(slow)).tolist(),
        times.tolist(),
        strict=True,
    )
    model.ports = replace(
        model.ports, outputs=Channels(replace(c, noise=n, error=e, error_time=t) for c, n, e, t in levels)
    )
