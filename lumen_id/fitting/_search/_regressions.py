"""ARX models and regularised impulse responses.

Least squares gives each in one step, and its cross-validation exactly.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve

from lumen_id._compiled import jit
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import RACE_FOLDS, TEST, UNSCORED, Training
from lumen_id.fitting._data._windows import COMPLETE, interpolated, shifted_rows
from lumen_id.fitting._search._score import HeldOutErrors, Score

_ORDERS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 28, 40)
_REGRESSORS, _LONGEST = 260, 120  # the most in all, and the most lags of an impulse response
_ROWS, _ROWS_PER_REGRESSOR = 30_000, 2  # of a regression: the most, and the fewest
_RIDGE = 1e-11
# The tuned/correlated kernel of Chen, Ohlsson and Ljung (2012): decay times as shares of the lags, and weights.
_MEMORIES, _PENALTIES = (0.04, 0.1, 0.25), (0.1, 3.0, 100.0, 3000.0)


@dataclass(frozen=True)
class Regression:
    """``y[k] = [y[k-1] … y[k-own], u[k] … u[k-lags], 1] @ coefficients``.

    ``coefficients`` has a matrix for the fit without each fold, and last that with all. ``information`` is the
    latter's matrix of normal equations.
    """

    training: Training
    own: int
    lags: int
    coefficients: np.ndarray
    information: np.ndarray
    size: float
    errors: HeldOutErrors
    score: Score

    @property
    def name(self) -> str:
        return f"ARX model of order {self.own}" if self.own else "regularised impulse response"


@jit
def _simulate(
    coefficients: np.ndarray,
    own: int,
    lags: int,
    u: np.ndarray,
    y: np.ndarray,
    missing: np.ndarray,
    folds: np.ndarray,
) -> np.ndarray:
    """A segment's free run through each block from the measurements before it, and its one-step predictions.

    ``y`` has its gaps bridged. Where it is ``missing``, the prediction takes its place.
    """
    (length, p), m, y = y.shape, u.shape[1], y.copy()
    result, begun = np.full((2, length, p), np.nan), 0
    for k in range(length):
        begun = k if k and folds[k] != folds[k - 1] else begun
        for j in range(p if folds[k] >= 0 else 0):
            weights = coefficients[folds[k], j]
            forced, far, near = weights[-1], 0.0, 0.0
            for lag in range(lags + 1):
                for i in range(m):
                    forced += weights[own * p + lag * m + i] * u[max(k - lag, 0), i]
            for lag in range(own):
                past = max(k - 1 - lag, 0)
                run = result[0, past] if begun <= past < k else y[past]
                for i in range(p):
                    near += weights[lag * p + i] * y[past, i]
                    far += weights[lag * p + i] * run[i]
            result[0, k, j], result[1, k, j] = min(max(forced + far, -1e9), 1e9), forced + near
            if missing[k, j]:
                y[k, j] = min(max(forced + near, -1e9), 1e9)
    return result


def _usable_rows(trained: np.ndarray, missing: np.ndarray, own: int) -> np.ndarray:
    """The samples that have their outputs and the ``own`` before them. If few do, gaps are let into the past."""
    present = trained & ~missing
    complete = present & (np.convolve(missing, np.ones(own + 1))[: len(missing)] == 0)
    return np.flatnonzero(complete if complete.sum() >= COMPLETE * present.sum() else present)


class Regressions:
    """The moments of the lagged signals in each fold, from which each model is one solve away."""

    def __init__(
        self, training: Training, indirect: tuple[int, ...], own: int, lags: int, weight: float
    ) -> None:
        self.training, self.own, self.lags, self.weight = training, own, lags, weight
        ports, stride = training.ports, -(-training.samples // _ROWS)
        self.p, self.m, self.signals, tables, marks = len(ports.outputs), len(ports.inputs), [], [], []
        for segment in training.segments:
            samples, beyond = np.arange(len(segment)), ((0, ports.outputs.delays.max()), (0, 0))
            u = shifted_rows(segment.inputs, samples, -ports.inputs.delays).astype(np.float64)
            padded = np.pad(segment.outputs.astype(np.float64), beyond, constant_values=np.nan)
            y = shifted_rows(padded, samples, ports.outputs.delays)
            self.signals.append((u, known := np.nan_to_num(interpolated(y)), missing := np.isnan(y)))
            rows = _usable_rows(segment.part == TRAIN, missing.any(axis=1), own)[::stride]
            past = np.maximum(rows[:, None] - np.arange(max(own, lags) + 1), 0)
            blocks = (
                known[past[:, 1 : own + 1]],
                u[past[:, : lags + 1]],
                np.ones((len(rows), 1, 1)),
                y[rows, None],
            )
            tables.append(
                np.hstack([block.reshape(len(rows), block.shape[1] * block.shape[2]) for block in blocks])
            )
            marks.append(np.column_stack([segment.fold[rows], rows + own * segment.at_rest]))
        table, (folds, places) = np.vstack(tables), np.vstack(marks).T
        # The first rows of a run in motion serve only the orders whose past they hold.
        self.rows, early = len(table), (places < own) & (folds == UNSCORED)
        self.early, self.places = table[early], places[early]
        parts = (table[(folds == fold) & ~early] for fold in (*range(RACE_FOLDS), UNSCORED))
        self.moments = np.array([part.T @ part for part in parts])
        self.barred = np.zeros((lags + 1, self.m), bool)
        self.barred[0, list(indirect)] = self.barred[1:, len(ports.commands) :] = True

    def columns(self, own: int, lags: int) -> tuple[np.ndarray, np.ndarray]:
        """The regressors of such a model, and which of them it may use."""
        first = self.own * self.p
        columns = np.r_[: own * self.p, first : first + (lags + 1) * self.m, first + self.barred.size]
        return columns, np.r_[np.ones(own * self.p, bool), ~self.barred[: lags + 1].ravel(), True]

    def solve(
        self, own: int, lags: int, penalty: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, float, float]:
        """The coefficients, their information and effective number, and the held-out one-step error."""
        columns, used = self.columns(own, lags)
        both, count = np.r_[columns[used], -self.p : 0], used.sum()
        moments, early = self.moments[:, both[:, None], both], self.early[self.places >= own][:, both]
        total = moments.sum(axis=0) + early.T @ early
        prior = _RIDGE * self.rows * np.eye(count) + (0.0 if penalty is None else penalty[np.ix_(used, used)])
        coefficients, squares = np.zeros((RACE_FOLDS + 1, len(columns), self.p)), np.zeros(self.p)
        for fold in range(RACE_FOLDS + 1):
            kept = total - moments[fold] * (fold < RACE_FOLDS)
            factor = cho_factor(kept[:count, :count] + prior, check_finite=False)
            coefficients[fold, used] = solved = cho_solve(factor, kept[:count, count:], check_finite=False)
            miss = np.vstack([solved, -np.eye(self.p)])
            squares += (fold < RACE_FOLDS) * np.sum(miss * (moments[fold] @ miss), axis=0)
        size = count if penalty is None else count - np.trace(cho_solve(factor, prior, check_finite=False))
        information = np.eye(len(columns)) / _RIDGE**2
        information[np.ix_(used, used)] = total[:count, :count] + prior
        return coefficients, information, self.p * size, np.log(np.abs(squares) + 1e-12).sum()

    def errors(self, own: int, lags: int, coefficients: np.ndarray, folds: list[np.ndarray]) -> HeldOutErrors:
        """With the coefficients of each sample's fold, and a free run through each block of them."""
        assert TEST == RACE_FOLDS  # so that the last coefficients serve the test
        weights, parts = np.ascontiguousarray(coefficients.transpose(0, 2, 1)), []
        for segment, fold, (u, y, missing) in zip(self.training.segments, folds, self.signals, strict=True):
            predicted = _simulate(weights, own, lags, u, y, missing, fold)
            errors = np.full(predicted.shape, np.nan)
            for j, delay in enumerate(self.training.ports.outputs.delays):
                errors[:, delay:, j] = segment.outputs[delay:, j] - predicted[:, : max(len(y) - delay, 0), j]
            parts.append(errors)
        return HeldOutErrors(*np.concatenate(parts, axis=1))

    def scored(
        self, own: int, lags: int, coefficients: np.ndarray, information: np.ndarray, size: float
    ) -> Regression:
        found = self.errors(own, lags, coefficients, [segment.fold for segment in self.training.segments])
        score = Score.of(found, self.training.folds, self.weight)
        return Regression(self.training, own, lags, coefficients, information, size, found, score)


def arx_models(training: Training, indirect: tuple[int, ...], weight: float) -> Iterator[Regression]:
    """Least-squares ARX of rising order. The past that one starts from must fit into a warm-up."""
    channels = len(training.ports.delays)
    warm_up = max(segment.warm_up for segment in training.segments)
    longest = min(_REGRESSORS // channels, warm_up, training.samples // (2 * _ROWS_PER_REGRESSOR * channels))
    orders = [order for order in _ORDERS if order <= max(longest, 1)]
    table = Regressions(training, indirect, orders[-1], orders[-1], weight)
    for order in orders:
        if table.rows > _ROWS_PER_REGRESSOR * (order + 1) * channels:
            yield table.scored(order, order, *table.solve(order, order)[:3])


def without_dead_times(training: Training) -> Training:
    return training.with_delays(0 * training.ports.delays)


def plain_arx(training: Training) -> HeldOutErrors | None:
    """The baseline's errors over whole runs: ARX without dead times, of the order that is best on the folds."""
    plain = without_dead_times(training)
    if not (best := min(arx_models(plain, (), 0.0), key=lambda model: model.score.value, default=None)):
        return None
    runs = [np.where(np.arange(len(s)) < s.lead_in, UNSCORED, TEST).astype(np.int8) for s in plain.segments]
    return Regressions(plain, (), best.own, best.lags, 0.0).errors(
        best.own, best.lags, best.coefficients, runs
    )


def impulse_response(training: Training, indirect: tuple[int, ...], weight: float) -> Iterator[Regression]:
    """The impulse response under the smoothness prior that predicts the folds best."""
    m = len(training.ports.inputs)
    lags = min(_LONGEST, _REGRESSORS // m, training.typical_length // 3)
    table = Regressions(training, indirect, 0, lags, weight)
    if table.rows <= lags or lags < 2:
        return
    # Under this kernel the differences of the response are independent, and their variance decays.
    differences, options = np.eye(lags + 1) - np.eye(lags + 1, k=1), []
    for memory in _MEMORIES:
        precision = differences.T * np.exp(np.arange(lags + 1) / (memory * lags)).clip(max=1e9) @ differences
        penalty = block_diag(np.kron(precision, np.eye(m)), 0.0)
        options += [table.solve(0, lags, strength * penalty) for strength in _PENALTIES]
    yield table.scored(0, lags, *min(options, key=lambda option: option[3])[:3])
