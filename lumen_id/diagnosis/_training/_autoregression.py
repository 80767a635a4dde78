"""A model for a plant without known inputs: a vector autoregression, in state-space form."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id.datasets import channel_matrix, check_sample_time, sample_time
from lumen_id.estimators import Noise, default_noise
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models.internal import Weights, spectral_radius

_MAX_STATES, _MAX_ORDER = 110, 6
_SAMPLES_PER_REGRESSOR = 3  # at least
_RADIUS = 0.999  # the largest pole, so that the model has a state of rest
# In standardised units: the ridge penalty, and the least variance of an error.
_RIDGE, _FLOOR = 0.01, 1e-8
_EM_ROUNDS = 4
_MOST_LEVERAGE, _MOST_ABSENT = 0.95, 0.999  # so that the corrections for these stay finite


def fit_autoregression(stretches: Sequence[xr.Dataset], names: list[str]) -> tuple[Network, Noise]:
    """The model whose state is the last few readings, and the noise that drives it."""
    dt, units = sample_time(stretches[0]), [stretches[0][name].attrs["units"] for name in names]
    for stretch in stretches:
        check_sample_time(stretch, dt)
    series = [channel_matrix(stretch, names, units) for stretch in stretches]
    pooled, m = np.concatenate(series), len(names)
    mean, scale = np.nanmean(pooled, axis=0), np.nanstd(pooled, axis=0)
    standard = [(values - mean) / scale for values in series]
    longest = int(np.clip(min(_MAX_STATES, len(pooled) // _SAMPLES_PER_REGRESSOR) // m, 1, _MAX_ORDER))
    fits = [_regress(standard, order, longest) for order in range(1, longest + 1)]
    _, coefficients, covariance = min(fits, key=lambda fit: fit[0])
    n = coefficients.shape[1]
    companion = np.r_[coefficients, np.eye(n - m, n)]
    companion *= _RADIUS / max(spectral_radius(companion), _RADIUS)
    ranges = np.transpose([mean, scale, np.nanmin(pooled, axis=0), np.nanmax(pooled, axis=0)]).tolist()
    channels = Channels(
        Channel(name=name, unit=unit, nominal=centre, scale=deviation, low=low, high=high)
        for name, unit, (centre, deviation, low, high) in zip(names, units, ranges, strict=True)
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


def _regress(series: Sequence[np.ndarray], order: int, skipped: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Akaike's criterion, the coefficients, and the covariance of their leave-one-out errors."""
    m = series[0].shape[1]
    filled = np.concatenate([pd.DataFrame(values).ffill().fillna(0.0) for values in series])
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
            precision = np.linalg.inv(_covariance(errors))
            share = missing / np.maximum(missing.sum(axis=1, keepdims=True), 1) ** 0.5
            filled[rows] -= share * (errors @ precision) / np.diag(precision)
    criterion = np.linalg.slogdet(_covariance(errors)).logabsdet + 2 * coefficients.size / len(errors)
    leverage = np.minimum(np.sum(past @ inverse * past, axis=1, keepdims=True), _MOST_LEVERAGE)
    covariance, absent = _covariance(errors / (1 - leverage)), np.minimum(missing.mean(axis=0), _MOST_ABSENT)
    # A value that was filled in lacks the part of the error that is its sensor's own.
    covariance += np.diag(absent / (1 - absent) / np.diag(np.linalg.inv(covariance)))
    return float(criterion), coefficients.T, covariance


def _covariance(errors: np.ndarray) -> np.ndarray:
    return errors.T @ errors / len(errors) + _FLOOR * np.eye(errors.shape[1])
