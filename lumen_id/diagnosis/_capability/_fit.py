"""Fitting the capability monitor. Every stage is judged on data that its own fit did not see."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from lumen_id.datasets.internal import folds as cross_validation
from lumen_id.diagnosis._capability import _kernel as kernel
from lumen_id.diagnosis._capability._kernel import MEMORY, QUICK_STAGE, RANGE_STAGES, RESPONSE, Parameters
from lumen_id.diagnosis._gaps import bridged
from lumen_id.diagnosis._prototypes import farthest_points
from lumen_id.diagnosis._threshold import power_law_threshold

_FOLDS = 5
_ROWS, _VALUES = 30_000, 20_000_000  # the most in the table of features
_HIDDEN = 48  # random units for each predictor
_HIDDEN_GAIN, _HIDDEN_BIAS = 0.45, 1.2  # their sizes, at which the units bend within the data's range
_RIDGES = 10.0 ** np.arange(-8, 2)
_PROTOTYPES = 128
_TAIL = 0.05  # the share of a signal's values beyond each edge
_RANGE_MARGIN = 0.02  # leaving a range by this share of its width is never an alarm
_REWEIGHTINGS = 4
_TEST_SHARE = 0.25  # of the false-alarm rate. The tests are correlated, so each gets more than an equal share
# Floors, for data that are constant or free of noise.
_LEAST_SCALE = 1e-6  # of a signal's mean
_LEAST_SQUARE, _LEAST_VARIANCE = 1e-10, 1e-8  # of a standardised signal's error
_CONSTANT_TERM = 0.05  # of the median squared error
_LEAST_JITTER, _LEAST_AVERAGE_VARIANCE = 0.1, 1e-3  # of a standardised residual
_LEAST_SPAN, _SPAN_SHARE = (
    0.1,
    0.25,
)  # a test's span is at least the first, and this share of its usual value more
_LEAST_FACTOR = 0.5  # on all spans together


class _Piece(NamedTuple):
    """Consecutive samples of one run that share a fold. Only those ``sampled`` enter the regressions."""

    fold: int
    starts_run: bool
    signals: np.ndarray
    sampled: np.ndarray


def fit_parameters(
    runs: Sequence[np.ndarray], m: int, p: int, limits: np.ndarray, gaps: np.ndarray, rate: float, seed: int
) -> Parameters:
    """Fit to ``runs`` of ``m`` commands, ``p`` measurements and any references, for a false-alarm ``rate``.

    ``limits`` are the model's, and ``gaps`` those that are usual for each signal.
    """
    n, own, random = len(gaps), slice(m, m + p), np.random.default_rng(seed)
    blank = _blank(np.concatenate(runs), m, p, limits, gaps, random)
    share = min(1.0, min(_ROWS, _VALUES / blank.weights.shape[1]) / sum(map(len, runs)))
    splits = enumerate(cross_validation([len(run) for run in runs], _FOLDS))
    pieces = [
        _Piece(fold, rows.start == 0, runs[run][rows], random.random(rows.stop - rows.start) < share)
        for run, fold, rows in sorted((run, i, rows) for i, split in splits for run, rows in split.held_out)
    ]
    folds = np.concatenate([np.full(piece.sampled.sum(), piece.fold) for piece in pieces])
    # One set of parameters for each fold, fitted without it, and last the final set, fitted on everything.
    training = [folds != fold for fold in range(_FOLDS + 1)]

    # Until there are predictions to go on from, a line must do across the gaps that bad samples have left.
    bridges = np.r_[np.full(m, np.inf), gaps[own], np.full(n - m - p, np.inf)]
    filled = [piece._replace(signals=bridged(piece.signals, bridges)) for piece in pieces]
    features = _trace(filled, [blank] * _FOLDS, kernel.FEATURES)
    measured = np.concatenate([piece.signals[piece.sampled, own] for piece in filled])
    targets = (measured - blank.centre[own]) / blank.scale[own]
    last_signal = np.r_[np.tile(np.arange(n), len(MEMORY)), -1, np.repeat([m - 1, m + p - 1], _HIDDEN)]
    weights = np.hstack([_regress(features, targets, folds, last_signal < known) for known in (m + p, m)])
    memory = features[:, : len(MEMORY) * n].reshape(len(folds), len(MEMORY), n)
    fits = [
        replace(blank, weights=fitted, **_extent(memory[rows]))
        for fitted, rows in zip(weights, training, strict=True)
    ]

    residuals = _trace(pieces, fits, kernel.RESIDUALS)
    variance = np.array([_variance_terms(residuals[:, row]) for row in range(2 * p)])
    fits = [replace(fit, variance=variance) for fit in fits]

    smoothed = _trace(pieces, fits, kernel.SMOOTHED)
    steps = np.minimum(smoothed[:, kernel.SQUARED_STEP], 2 * kernel.NOISE_CLIP)  # white noise has a mean of 2
    jitter = np.maximum(steps.mean(axis=0), _LEAST_JITTER)
    fits = [
        replace(fit, precision=_precisions(smoothed[rows], share), jitter=jitter)
        for fit, rows in zip(fits, training, strict=True)
    ]

    whole = [piece._replace(sampled=np.ones_like(piece.sampled)) for piece in pieces]
    statistics = _trace(whole, fits, kernel.STATISTICS)[:, kernel.VALUE, kernel.COMMAND_TESTS :]
    usual, span = _levels(statistics, rate)
    return replace(fits[-1], usual=np.r_[0, 0, usual], span=np.r_[1, _RANGE_MARGIN, span])


def _trace(pieces: list[_Piece], fits: list[Parameters], stage: int) -> np.ndarray:
    """What ``stage`` leaves. The monitor runs on through a run's pieces, each with the fit that held it out."""
    state, traces = kernel.State(fits[0], stage=stage), []
    for fold, starts_run, signals, sampled in pieces:
        if starts_run:
            state.clear()
        traces.append(kernel.sweep(fits[fold], state, signals, sampled)[1])
    return np.concatenate(traces)


def _blank(
    rows: np.ndarray, m: int, p: int, limits: np.ndarray, gaps: np.ndarray, random: np.random.Generator
) -> Parameters:
    """The scaling and the random hidden units, with nothing learned yet."""
    n, centre, references = rows.shape[1], np.nanmean(rows, axis=0), rows[:, m + p :]
    scale = np.maximum(np.nanstd(rows, axis=0), _LEAST_SCALE * np.abs(centre) + 1e-100)
    low, high = np.hstack([limits[:, : m + p], [np.fmin.reduce(references), np.fmax.reduce(references)]])
    hidden = np.zeros((2, _HIDDEN, len(MEMORY), n))
    for units, seen in zip(hidden, (m, m + p), strict=True):
        # Each unit looks at two stages of the memory, so that it can mix a fast change with a slow level.
        for chosen in random.integers(len(MEMORY), size=(2, _HIDDEN)):
            draws = random.standard_normal((_HIDDEN, seen))
            units[np.arange(_HIDDEN), chosen, :seen] += _HIDDEN_GAIN * draws / np.sqrt(max(seen, 1))
    biases = random.uniform(-_HIDDEN_BIAS, _HIDDEN_BIAS, 2 * _HIDDEN)
    return Parameters(
        commands=m,
        centre=centre,
        scale=scale,
        longest_gap=gaps,
        low=(low - centre) / scale,
        high=(high - centre) / scale,
        **_extent(np.zeros((1, len(MEMORY), n))),
        hidden=np.column_stack([hidden.reshape(2 * _HIDDEN, -1), biases]),
        weights=np.zeros((2 * p, len(MEMORY) * n + 1 + 2 * _HIDDEN)),
        variance=np.ones((2 * p, kernel.VARIANCE_TERMS)),
        precision=np.zeros((len(RESPONSE), p, p)),
        jitter=np.ones(p),
        usual=np.ones(len(kernel.TESTS)),
        span=np.ones(len(kernel.TESTS)),
    )


def _regress(features: np.ndarray, targets: np.ndarray, folds: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Ridge weights by fit, target and feature. Each target takes the penalty that predicts best."""
    weights = np.zeros((_FOLDS + 1, targets.shape[1], len(used)))
    known, design = np.isfinite(targets), features[:, used]
    alike: dict[bytes, list[int]] = {}
    for column in range(targets.shape[1]):
        alike.setdefault(known[:, column].tobytes(), []).append(column)
    for columns in alike.values():
        parts = [known[:, columns[0]] & (folds == fold) for fold in range(_FOLDS + 1)]
        grams = np.array([(block := design[rows]).T @ block for rows in parts])
        moments = np.array([design[rows].T @ targets[rows][:, columns] for rows in parts])
        solutions, errors = [], np.zeros((len(_RIDGES), len(columns)))
        for gram, moment in zip(grams, moments, strict=True):
            values, vectors = np.linalg.eigh(grams.sum(axis=0) - gram)
            shrunk = np.maximum(values, 0) + _RIDGES[:, None] * len(design)
            solutions.append(vectors @ (vectors.T @ (moments.sum(axis=0) - moment) / shrunk[..., None]))
            errors += (solutions[-1] * (gram @ solutions[-1] - 2 * moment)).sum(axis=1)
        for place, column in enumerate(columns):
            weights[:, column, used] = np.array(solutions)[:, errors[:, place].argmin(), :, place]
    return weights


def _extent(memory: np.ndarray) -> dict[str, Any]:
    """A signal that stops at a sharp edge is watched more closely than one that now and then overshoots."""
    least, lower, upper, most = np.quantile(memory[:, RANGE_STAGES], [0, _TAIL, 1 - _TAIL, 1], axis=0)
    floor = _RANGE_MARGIN * np.maximum(most - least, 1)
    tails = {"lower_tail": lower - least + floor, "upper_tail": most - upper + floor}
    prototypes = farthest_points(memory[:, QUICK_STAGE], _PROTOTYPES)
    return tails | {"lower": lower, "upper": upper, "prototypes": prototypes}


def _variance_terms(residuals: np.ndarray) -> np.ndarray:
    """The likeliest weights, none negative, for the terms of the variance: iteratively reweighted least squares."""
    known = residuals[np.isfinite(residuals[:, kernel.ERROR])]
    squares, terms = known[:, kernel.ERROR] ** 2 + _LEAST_SQUARE, known[:, kernel.TERMS :]
    variance, floors = np.full(len(squares), squares.mean()), np.zeros(kernel.VARIANCE_TERMS)
    floors[0] = max(_CONSTANT_TERM * np.median(squares), _LEAST_VARIANCE)
    for _ in range(_REWEIGHTINGS):
        weights = np.maximum(nnls(terms / variance[:, None], squares / variance)[0], floors)
        variance = terms @ weights
    return weights


def _precisions(smoothed: np.ndarray, share: float) -> np.ndarray:
    """Inverse covariances, shrunk towards the diagonal where there are few independent samples."""
    count, _, p = smoothed.shape
    result = []
    for row, gain in enumerate(RESPONSE):
        covariance = smoothed[:, row].T @ smoothed[:, row] / count
        shrink = p / (p + count * min(1.0, gain / share))
        result.append(covariance + np.diag(shrink * np.diag(covariance) + _LEAST_AVERAGE_VARIANCE * gain))
    return np.linalg.inv(result)


def _levels(statistics: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Each test's usual value and span. All get a like share of false alarms, and are then scaled to ``rate``."""
    usual = np.median(statistics, axis=0)
    thresholds = [power_law_threshold(column, _TEST_SHARE * rate) for column in statistics.T]
    spans = np.maximum(thresholds - usual, _SPAN_SHARE * usual + _LEAST_SPAN)
    factor = power_law_threshold(((statistics - usual) / spans).max(axis=1), rate)
    return usual, spans * max(factor, _LEAST_FACTOR)
