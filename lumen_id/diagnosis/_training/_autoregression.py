"""A model for a plant without known inputs: a vector autoregression, in state-space form."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lumen_id.estimators import Noise, default_noise
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models.internal import Weights

_MAX_STATES, _MAX_ORDER = 110, 6
_RIDGE = 0.01
_EM_ROUNDS = 4


def fit_autoregression(
    series: Sequence[np.ndarray], names: list[str], units: list[str], dt: float
) -> tuple[Network, Noise]:
    """The model whose state is the last few readings, and the noise that drives it."""
    pooled, m = np.concatenate(series), len(names)
    mean, scale = np.nanmean(pooled, axis=0), np.nanstd(pooled, axis=0)
    standard = [(values - mean) / scale for values in series]
    longest = int(np.clip(min(_MAX_STATES // m, len(pooled) // (3 * m)), 1, _MAX_ORDER))
    fits = [_regress(standard, order, longest) for order in range(1, longest + 1)]
    coefficients, covariance, _ = min(fits, key=lambda fit: fit[2])
    n = coefficients.shape[1]
    companion = np.r_[coefficients, np.eye(n - m, n)]
    companion *= min(1.0, 0.999 / max(np.abs(np.linalg.eigvals(companion)).max(), 1e-9))
    channels = Channels(
        Channel(name=name, unit=unit, nominal=centre, scale=spread, low=low, high=high)
        for name, unit, centre, spread, low, high in zip(
            names,
            units,
            *(v.tolist() for v in (mean, scale, np.nanmin(pooled, axis=0), np.nanmax(pooled, axis=0))),
            strict=True,
        )
    )
    none = np.zeros((0, n + 1))
    weights = Weights(
        np.c_[companion, np.zeros(n)], np.zeros((n, 0)), none, np.eye(m, n + 1), np.zeros((m, 0)), none
    )
    model = Network(Ports(dt=dt, commands=Channels(), outputs=channels), weights)
    noise = default_noise(model)
    process = noise.process.copy()
    process[:m, :m] += covariance
    return model, replace(noise, process=process, sensor_motion=np.zeros(m))


def _regress(series: Sequence[np.ndarray], order: int, skipped: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The coefficients, the covariance of their errors on unseen samples, and Akaike's criterion."""
    m = series[0].shape[1]
    filled = np.concatenate([_held(y) for y in series])
    starts = np.cumsum([0, *map(len, series)])
    rows = np.concatenate([np.arange(first + skipped, end) for first, end in pairwise(starts)])
    missing = ~np.isfinite(np.concatenate(series)[rows])
    # Expectation-maximisation: a missing value is what the model and the other sensors make of it.
    for remaining in range(_EM_ROUNDS if missing.any() else 0, -1, -1):
        past, present = np.hstack([filled[rows - lag] for lag in range(1, order + 1)]), filled[rows]
        inverse = np.linalg.inv(past.T @ past + _RIDGE * np.eye(order * m))
        coefficients = inverse @ past.T @ present
        errors = present - past @ coefficients
        if remaining:
            precision = np.linalg.inv(errors.T @ errors / len(errors) + 1e-8 * np.eye(m))
            share = missing / np.maximum(missing.sum(axis=1, keepdims=True), 1) ** 0.5
            filled[rows] -= share * (errors @ precision) / np.diag(precision)
    criterion = np.linalg.slogdet(errors.T @ errors / len(errors) + 1e-8 * np.eye(m))[
        1
    ] + 2 * order * m * m / len(errors)
    errors /= np.maximum(1 - np.sum(past @ inverse * past, axis=1), 0.05)[:, None]
    covariance, absent = errors.T @ errors / len(errors) + 1e-8 * np.eye(m), missing.mean(axis=0)
    # A value that was filled in lacks the part of the error that is its sensor's own.
    covariance += np.diag(absent / np.maximum(1 - absent, 1e-3) / np.diag(np.linalg.inv(covariance)))
    return coefficients.T, covariance, float(criterion)


def _held(values: np.ndarray) -> np.ndarray:
    """Missing values take the last reading, or before the first one the mean."""
    last = np.maximum.accumulate(np.where(np.isfinite(values), np.arange(len(values))[:, None], 0), axis=0)
    return np.nan_to_num(np.take_along_axis(values, last, axis=0), posinf=0.0, neginf=0.0)
