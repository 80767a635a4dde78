"""Each sensor predicted from the other signals: analytical redundancy, learned by regression.

Forward selection picks a few regressors from the memory of the other signals, and never from the sensor's own, so
that a residual lasts as long as its fault. The nonlinear form works on logarithms, and adds random hidden units.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from lumen_id._compiled import Record, array, jit
from lumen_id.diagnosis._detector import Signals, Stream
from lumen_id.diagnosis._detectors._memory import (
    STAGES,
    FromMemory,
    Memory,
    MemoryStream,
    fit_scaling,
    remember,
    training_table,
)

_REGRESSORS = 12  # at most
_SIZES = (0, 1, 2, 3, 5, 8, 12)  # the numbers of them that are tried
_HIDDEN, _HIDDEN_INPUTS = 40, 5  # units, and how many of the first regressors they see
_HIDDEN_BIAS = 1.5  # at which the units bend within the data's range
_RIDGES = (1e-2, 1e-3, 1e-4, 1e-5)  # on the hidden units' weights, per sample
_LINEAR_RIDGE = 1e-7
_BLOCKS = 4  # of consecutive samples, held out in turn to choose among those
_BETTER = 0.97  # of the held-out error, for a larger model to be taken
_HUBER = 2.0  # mean absolute errors, beyond which a sample counts less
_COLLINEAR = 1e-6  # the share of a regressor's variance that must be its own


@dataclass(frozen=True, eq=False)
class Regression(FromMemory):
    """Arrays have a row for each sensor. ``weights`` are of the constant, the regressors and the hidden units."""

    regressors: np.ndarray
    hidden: np.ndarray  # of the first regressors, and last the bias
    weights: np.ndarray
    nonlinear: ClassVar[bool] = False
    from_sensors: ClassVar[bool] = True

    @classmethod
    def fit(cls, runs: Sequence[np.ndarray], signals: Signals, seed: int) -> Self | None:
        p, m = len(signals.inputs), len(signals.outputs)
        if (cls.from_sensors and m == 1) or not (cls.from_sensors or p):
            return None
        scaling = fit_scaling(runs, p, logarithmic=cls.nonlinear and cls.from_sensors)
        table, present = training_table(runs, scaling, seed)
        random, source = np.random.default_rng(seed), np.tile(np.arange(p + m), STAGES)
        # The first regressors explain the most, so the units lean on those.
        hidden = random.standard_normal((_HIDDEN * cls.nonlinear, _HIDDEN_INPUTS + 1))
        hidden *= np.r_[1 / np.arange(1, _HIDDEN_INPUTS + 1) ** 0.5, _HIDDEN_BIAS]
        centred, fits = table - table.mean(axis=0), []
        covariance = centred.T @ centred
        for j in range(p, p + m):
            read = np.isfinite(present[:, j])
            chosen = _select(covariance, j, source != j if cls.from_sensors else source < p)
            fits.append((chosen, *_regress(table[:, chosen][read], present[read, j], hidden)))
        return cls(scaling, np.arange(m), *map(np.array, zip(*fits, strict=True)))

    def shapes(self, signals: int) -> dict[str, tuple[int, ...]]:
        m, units = len(self.sensors), self.hidden.shape[1]
        if not ((self.regressors >= 0) & (self.regressors < STAGES * signals)).all():
            raise ValueError("a regressor is none of the signals")
        own = {"regressors": (m, _REGRESSORS), "hidden": (m, units, _HIDDEN_INPUTS + 1)}
        return super().shapes(signals) | own | {"weights": (m, 1 + _REGRESSORS + units)}

    def stream(self) -> Stream:
        return MemoryStream(self, _advance, _Weights(self))


class NonlinearRegression(Regression):
    nonlinear = True


class InputRegression(Regression):
    """From the commands and conditions alone. It sees a fault that moves all the sensors together."""

    nonlinear, from_sensors = True, False


def _select(covariance: np.ndarray, target: int, allowed: np.ndarray) -> np.ndarray:
    """Orthogonal least squares: each column in turn explains the most of what is left of the ``target``."""
    own, shared = np.diag(covariance).copy(), covariance[target].copy()
    least, chosen, basis = _COLLINEAR * own + np.finfo(float).tiny, [], np.zeros((_REGRESSORS, len(own)))
    for row in basis:
        gains = np.where(allowed & (own > least), shared**2 / np.maximum(own, least), allowed - 2.0)
        chosen.append(best := int(gains.argmax()))
        if gains[best] >= 0:
            row[:] = (covariance[best] - basis[:, best] @ basis) / np.sqrt(own[best])
            own, shared = own - row**2, shared - row * row[target]
    return np.array(chosen)


def _regress(regressors: np.ndarray, target: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden units and the weights of the model with the least absolute error on held-out blocks."""
    weights, count = np.zeros(1 + _REGRESSORS + len(hidden)), len(target)
    if count < _BLOCKS * _REGRESSORS:
        return hidden, weights
    design, importance = np.c_[np.ones(count), regressors], np.ones(count)
    for _ in range(2):  # the second time, with Huber's weights
        options = [np.r_[0.0, np.full(size, _LINEAR_RIDGE)] for size in _SIZES]
        penalty, errors = _best_penalty(design, target, importance, options)
        usual = _HUBER * np.abs(errors).mean() + np.finfo(float).tiny
        importance = usual / np.maximum(np.abs(errors), usual)
    size, used = len(penalty) - 1, np.arange(len(penalty))
    if len(hidden) and size:
        hidden = hidden * np.r_[np.arange(_HIDDEN_INPUTS) < size, True]
        sums = regressors[:, :_HIDDEN_INPUTS] @ hidden[:, :-1].T + hidden[:, -1]
        design = np.c_[design[:, used], sums / np.sqrt(1 + sums**2)]
        options = [penalty, *(np.r_[penalty, np.full(len(hidden), ridge)] for ridge in _RIDGES)]
        penalty, _ = _best_penalty(design, target, importance, options)
        used = np.r_[used, 1 + _REGRESSORS + np.arange(len(hidden))][: len(penalty)]
    design = design[:, : len(penalty)]
    weighted = design.T * importance
    weights[used] = np.linalg.solve(weighted @ design + np.diag(count * penalty), weighted @ target)
    return hidden, weights


def _best_penalty(
    design: np.ndarray, target: np.ndarray, importance: np.ndarray, options: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The best ridge penalty, and its held-out errors. Each is for the first columns, and the plainest is first."""
    edges = np.linspace(0, len(target), _BLOCKS + 1).astype(int)
    blocks, weighted = list(map(slice, edges[:-1], edges[1:])), design.T * importance
    grams = np.array([weighted[:, rows] @ design[rows] for rows in blocks])
    moments = np.array([weighted[:, rows] @ target[rows] for rows in blocks])
    grams, moments, best = grams.sum(axis=0) - grams, moments.sum(axis=0) - moments, (options[0], target)
    least = np.inf
    for penalty in options:
        n = len(penalty)
        fits = np.linalg.solve(grams[:, :n, :n] + np.diag(len(target) * penalty), moments[:, :n, None])
        errors = target - np.concatenate([design[r, :n] @ w[:, 0] for r, w in zip(blocks, fits, strict=True)])
        if (error := np.abs(errors).mean()) < _BETTER * least:
            least, best = error, (penalty, errors)
    return best


class _Weights(Record):
    regressors: np.ndarray
    hidden: np.ndarray
    weights: np.ndarray
    values: np.ndarray = array(_REGRESSORS)

    def __init__(self, fit: Regression) -> None:
        super().__init__()
        self.regressors = np.array(fit.regressors, np.int64, order="C")
        self.hidden = np.array(fit.hidden.mT, np.float64, order="C")
        self.weights = np.array(fit.weights, np.float64, order="C")


@jit
def _advance(fit: _Weights, memory: Memory, rows: np.ndarray, residuals: np.ndarray) -> None:
    values, hidden, m = fit.values, fit.hidden, len(fit.weights)
    for k in range(len(rows)):
        remember(memory, rows[k])
        for j in range(m):
            total = fit.weights[j, 0]
            for i in range(_REGRESSORS):
                values[i] = memory.stages[fit.regressors[j, i]]
                total += fit.weights[j, 1 + i] * values[i]
            for unit in range(hidden.shape[2]):
                inner = hidden[j, _HIDDEN_INPUTS, unit]
                for i in range(_HIDDEN_INPUTS):
                    inner += hidden[j, i, unit] * values[i]
                total += fit.weights[j, 1 + _REGRESSORS + unit] * inner / np.sqrt(1.0 + inner * inner)
            residuals[k, j] = memory.present[rows.shape[1] - m + j] - total
