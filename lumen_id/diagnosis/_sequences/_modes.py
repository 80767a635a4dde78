"""The main modes of the scatter between runs: multiway principal components (Nomikos and MacGregor, 1994)."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

_FOLDS = 20
_MOST_MODES, _RUNS_PER_MODE = 6, 3
_MODE = 2.0  # a mode has this many times the variance of the median direction
_RIDGE = 1e-3


def principal_modes(scaled: np.ndarray) -> tuple[np.ndarray, Iterator[tuple[int, np.ndarray, np.ndarray]]]:
    """The modes of runs by bins by channels, and for each run the mean and the modes of the other folds."""
    table = np.nan_to_num(scaled).reshape(len(scaled), -1)
    products, everyone = table @ table.T, np.arange(len(table))

    def directions(kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = products[np.ix_(kept, kept)]
        variances, weights = np.linalg.eigh(own - own.mean(axis=0) - own.mean(axis=1)[:, None] + own.mean())
        return variances[::-1], weights[:, ::-1]

    variances = directions(everyone)[0]
    strong = np.count_nonzero(variances > max(_MODE * np.median(variances), 1e-9 * variances[0], 1e-9))
    number = min(int(strong), _MOST_MODES, (len(table) - 1) // _RUNS_PER_MODE)

    def fitted(kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = np.zeros((number + 1, len(table)))
        weights[0, kept], weights[1:, kept] = 1 / len(kept), directions(kept)[1][:, :number].T
        weights[1:, kept] -= weights[1:, kept].mean(axis=1, keepdims=True)
        rows = (weights @ table).reshape(number + 1, *scaled.shape[1:])
        return rows[0], rows[1:] / np.sqrt(len(kept))

    def held_out() -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for fold in range(folds := min(len(table), _FOLDS)):
            mean, modes = fitted(everyone[everyone % folds != fold] if folds > 1 else everyone)
            yield from ((run, mean, modes) for run in everyone[fold::folds])

    return fitted(everyone)[1], held_out()


def without_modes(scaled: np.ndarray, modes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """What the modes leave of a run. In each segment their scores come from no later one."""
    left, known = scaled.copy(), np.isfinite(scaled)
    normal, projection = _RIDGE * np.eye(len(modes)), np.zeros(len(modes))
    for first, end in pairwise(bounds) if len(modes) else ():
        seen = modes[:, first:end][:, known[first:end]]
        normal += seen @ seen.T
        projection += seen @ scaled[first:end][known[first:end]]
        left[first:end] -= np.tensordot(np.linalg.solve(normal, projection), modes[:, first:end], 1)
    return left
