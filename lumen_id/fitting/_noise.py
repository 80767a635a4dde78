"""Noise levels for the filter and for prediction intervals, from a model's free-run residuals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lumen_id.models import Channels, Model


def record_noise(model: Model, residuals: Sequence[np.ndarray], held_out: np.ndarray | None = None) -> None:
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
    if held_out is not None:
        slow = np.sqrt(slow * np.maximum(slow, held_out - white))
    scale = outputs.array("scale")
    spread = scale * np.sqrt(slow / correlation.diagonal())
    model.extras["error_covariance"] = correlation * np.outer(spread, spread)
    levels = zip(outputs, (scale * np.sqrt(white)).tolist(), (scale * np.sqrt(slow)).tolist(), times.tolist(), strict=True)
    model.ports = replace(
        model.ports, outputs=Channels(replace(c, noise=n, error=e, error_time=t) for c, n, e, t in levels)
    )
