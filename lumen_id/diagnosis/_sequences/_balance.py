"""Each channel's mean over a window, less what the other channels' means imply.

Modes of scatter are shared by all channels, and each may take up part of one channel's offset. A regression on the
others does not. All those regressions follow from the inverse of one regularised covariance matrix.
"""

import numpy as np

_RIDGES = np.geomspace(1e-3, 10, 9)  # times a channel's variance
_SPENT = 0.2  # degrees of freedom for each run that a regression may use, so that held-out runs vouch for it
_FEWEST_RUNS = 15  # with fewer, a regression adds more chance than it removes


def fit_balance(means: np.ndarray, least: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A covariance for each window, and each run's held-out residuals, from runs by windows by channels.

    ``least`` is the scatter that noise alone gives each mean.
    """
    runs, windows, channels = means.shape
    covariances, residuals = np.zeros((windows, channels, channels)), np.full(means.shape, np.nan)
    inflation = runs / max(runs - 1, 1)
    for w in range(windows if runs >= _FEWEST_RUNS else 0):
        scale = np.fmax(np.sqrt(np.square(np.nan_to_num(means[:, w])).mean(axis=0)), least[w])
        table, best = np.nan_to_num(means[:, w] / scale), np.inf
        for ridge in _RIDGES:
            scatter = table.T @ table + ridge * runs * np.eye(channels)
            weighted = table @ (precision := np.linalg.inv(scatter))
            if ridge < _RIDGES[-1] and np.sum(weighted * table) > _SPENT * runs:
                continue
            gain = inflation / (
                1 - inflation * np.sum(weighted * table, axis=1, keepdims=True)
            )  # Sherman-Morrison
            held_out = gain * weighted / (precision.diagonal() + gain * np.square(weighted))
            if (error := np.log(np.square(held_out).mean(axis=0) + _RIDGES[0] ** 2).sum()) < best:
                best, covariances[w] = error, scatter * np.outer(scale, scale)
                residuals[:, w] = held_out * scale + 0 * means[:, w]
    return covariances, residuals


def balance(means: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """One run's residuals, windows by channels. A missing channel explains nothing."""
    residuals = np.full(means.shape, np.nan)
    for own, covariance, residual in zip(means, covariances, residuals, strict=True):
        if (known := np.isfinite(own) & (covariance.diagonal() > 0)).any():
            scale = np.sqrt(covariance.diagonal()[known])
            precision = np.linalg.inv(covariance[np.ix_(known, known)] / np.outer(scale, scale))
            residual[known] = scale * (precision @ (own[known] / scale)) / precision.diagonal()
    return residuals
