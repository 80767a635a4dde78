"""Fitting the capability monitor. Every stage is judged on data that its own fit did not see."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from lumen_id.diagnosis._capability import _kernel as kernel
from lumen_id.diagnosis._capability._kernel import (
    FIXED,
    MEMORY,
    RANGE_STAGES,
    RESPONSE,
    SMOOTHED_STAGE,
    TESTS,
    Parameters,
)
from lumen_id.diagnosis._gaps import bridged

_FOLDS = 5
# The most rows, and the most values, in the table of features.
_ROWS, _VALUES = 30_000, 20_000_000
_HIDDEN = 48
_PROTOTYPES = 128
_RIDGES = 10.0 ** np.arange(-8, 2)
# Leaving a range by this share of its width is never an alarm.
_RANGE_MARGIN = 0.02


class _Piece(NamedTuple):
    """Consecutive samples of one run that share a fold. Only those ``sampled`` enter the regressions."""

    fold: int
    starts_run: bool
    groups: list[np.ndarray]
    sampled: np.ndarray


def fit_parameters(
    runs: Sequence[np.ndarray],
    sizes: tuple[int, int],
    limits: np.ndarray,
    gaps: np.ndarray,
    false_alarm_rate: float,
    seed: int,
) -> Parameters:
    """``runs`` hold the signals, ``sizes`` count commands and measurements, ``limits`` are the model's.

    ``gaps`` are those that are usual for each signal.
    """
    (m, p), n, random = sizes, runs[0].shape[1], np.random.default_rng(seed)
    blank = _blank(runs, m, p, limits, gaps, random)
    share = min(1.0, min(_ROWS, _VALUES / blank.weights.shape[1]) / sum(map(len, runs)))
    pieces = _pieces(runs, m, p, share, random)
    folds = np.concatenate([np.full(piece.sampled.sum(), piece.fold) for piece in pieces])
    # One set of parameters for each fold, fitted without it, and last the final set, fitted on everything.
    training = [folds != fold for fold in range(_FOLDS + 1)]

    # Until there are predictions to go on from, a line must do across the gaps that bad samples have left.
    filled = [
        piece._replace(groups=[piece.groups[0], bridged(piece.groups[1], gaps[m : m + p]), piece.groups[2]])
        for piece in pieces
    ]
    features = _trace(filled, [blank] * _FOLDS, kernel.FEATURES)
    measured = np.concatenate([piece.groups[1][piece.sampled] for piece in filled])
    targets = (measured - blank.channels[0, m : m + p]) / blank.channels[1, m : m + p]
    signal = np.r_[np.tile(np.arange(n), len(MEMORY)), -1, np.repeat([m - 1, m + p - 1], _HIDDEN)]
    weights = [_regress(features, targets, folds, signal < known) for known in (m + p, m)]
    memory = features[:, : len(MEMORY) * n].reshape(len(folds), len(MEMORY), n)
    fits = [
        blank._replace(
            weights=np.vstack([weights[0][fold], weights[1][fold]]),
            edges=_edges(memory[rows]),
            prototypes=_prototypes(memory[rows, SMOOTHED_STAGE]),
        )
        for fold, rows in enumerate(training)
    ]

    residuals = _trace(pieces, fits, kernel.RESIDUALS).reshape(len(folds), 2 * p, -1)
    variance = np.array([_variance_terms(residuals[:, row]) for row in range(2 * p)])
    fits = [fit._replace(variance=variance) for fit in fits]

    smoothed = _trace(pieces, fits, kernel.SMOOTHED).reshape(len(folds), -1, p)
    jitter = np.maximum(np.minimum(smoothed[:, -1], 24).mean(axis=0), 0.1)
    fits = [
        fit._replace(precision=_precisions(smoothed[rows], share), jitter=jitter)
        for fit, rows in zip(fits, training, strict=True)
    ]
    whole = [piece._replace(sampled=np.ones_like(piece.sampled)) for piece in pieces]
    statistics = _trace(whole, fits, kernel.STATISTICS)
    return fits[-1]._replace(levels=_levels(statistics[:, FIXED:], false_alarm_rate))


def _pieces(
    runs: Sequence[np.ndarray], m: int, p: int, share: float, random: np.random.Generator
) -> list[_Piece]:
    """Whole runs are held out where there are enough of them, and otherwise stretches."""
    total, pieces = sum(map(len, runs)), list[_Piece]()
    for run in runs:
        count = 1 if len(runs) >= _FOLDS else int(np.ceil(_FOLDS * len(run) / total))
        for place, rows in enumerate(np.array_split(run, count)):
            groups = [np.ascontiguousarray(group) for group in np.split(rows, [m, m + p], axis=1)]
            pieces.append(_Piece(len(pieces) % _FOLDS, place == 0, groups, random.random(len(rows)) < share))
    return pieces


def _trace(pieces: list[_Piece], fits: list[Parameters], depth: int) -> np.ndarray:
    """What the stage ``depth`` leaves, each piece being seen by the fit that held it out."""
    traces = []
    for piece in pieces:
        if piece.starts_run:
            state = kernel.new_state(fits[0])
        watched = (state.features, state.residuals, state.smoothed, state.statistics[0])[depth].reshape(-1)
        scores = np.empty(len(piece.groups[0]))
        traces.append(np.empty((piece.sampled.sum(), len(watched))))
        commands, measurements, references = piece.groups
        arguments = (False, depth, *fits[piece.fold], *state)
        kernel.sweep(
            commands, measurements, references, scores, watched, piece.sampled, traces[-1], *arguments
        )
    return np.concatenate(traces)


def _blank(
    runs: Sequence[np.ndarray],
    m: int,
    p: int,
    limits: np.ndarray,
    gaps: np.ndarray,
    random: np.random.Generator,
) -> Parameters:
    """The scaling and the random hidden units, with nothing learned yet."""
    rows = np.concatenate(runs)
    n, centre = rows.shape[1], np.nanmean(rows, axis=0)
    scale = np.maximum(np.nanstd(rows, axis=0), 1e-6 * np.abs(centre) + 1e-100)
    bounds = np.hstack(
        [limits[:, : m + p], [np.fmin.reduce(rows[:, m + p :]), np.fmax.reduce(rows[:, m + p :])]]
    )
    channels = np.vstack([centre, scale, gaps, (bounds - centre) / scale])

    hidden = np.zeros((2, _HIDDEN, len(MEMORY), n))
    for units, seen in zip(hidden, (m, m + p), strict=True):
        # Each unit looks at two stages of the memory, so that it can mix a fast change with a slow level.
        for stages in random.integers(len(MEMORY), size=(2, _HIDDEN)):
            draws = random.standard_normal((_HIDDEN, seen))
            units[np.arange(_HIDDEN), stages, :seen] += 0.45 * draws / np.sqrt(max(seen, 1))
    biases = random.uniform(-1.2, 1.2, 2 * _HIDDEN)
    return Parameters(
        channels=channels,
        edges=np.ones((len(RANGE_STAGES), 4, n)),
        hidden=np.column_stack([hidden.reshape(2 * _HIDDEN, -1), biases]),
        weights=np.zeros((2 * p, len(MEMORY) * n + 1 + 2 * _HIDDEN)),
        variance=np.ones((2 * p, kernel.VARIANCE_TERMS)),
        precision=np.zeros((len(RESPONSE), p, p)),
        jitter=np.ones(p),
        prototypes=np.zeros((n, 1)),
        levels=np.ones((2, len(TESTS))),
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


def _edges(memory: np.ndarray) -> np.ndarray:
    """A signal that stops at a sharp edge is watched more closely than one that now and then overshoots."""
    levels = np.quantile(memory[:, RANGE_STAGES], [0, 0.05, 0.95, 1], axis=0)
    floor = _RANGE_MARGIN * np.maximum(levels[3] - levels[0], 1)
    return np.stack(
        [levels[1], levels[1] - levels[0] + floor, levels[2], levels[3] - levels[2] + floor], axis=1
    )


def _prototypes(points: np.ndarray) -> np.ndarray:
    """Points chosen one by one, each as far as possible from the earlier ones."""
    points = points[:: -(-len(points) // 6000)]
    squares, chosen, distances = (points**2).sum(axis=1), [0], np.full(len(points), np.inf)
    for _ in range(_PROTOTYPES - 1):
        distances = np.minimum(distances, squares - 2 * points @ points[chosen[-1]] + squares[chosen[-1]])
        chosen.append(int(distances.argmax()))
    return np.ascontiguousarray(points[chosen].T)


def _variance_terms(residuals: np.ndarray) -> np.ndarray:
    """Weights, none negative, under which the terms predict the squared error with the highest likelihood."""
    known = residuals[np.isfinite(residuals[:, 0])]
    squares, terms = known[:, 0] ** 2 + 1e-10, known[:, 1:]
    spread = np.full(len(squares), squares.mean())
    floor = max(0.05 * np.median(squares), 1e-8)
    for _ in range(4):
        weights = nnls(terms / spread[:, None], squares / spread)[0]
        weights[0] = max(weights[0], floor)
        spread = terms @ weights
    return weights


def _precisions(smoothed: np.ndarray, share: float) -> np.ndarray:
    """Inverse covariances, shrunk towards the diagonal where there are few independent samples."""
    count, _, p = smoothed.shape
    result = []
    for row, gain in enumerate(RESPONSE):
        covariance = smoothed[:, row].T @ smoothed[:, row] / count
        shrink = p / (p + count * min(1.0, gain / share))
        result.append(np.linalg.inv(covariance + np.diag(shrink * np.diag(covariance) + 1e-3 * gain)))
    return np.array(result)


def _levels(statistics: np.ndarray, false_alarm_rate: float) -> np.ndarray:
    """Give each test a like share of the false alarms, then scale them together to the stated rate."""
    usual = np.median(statistics, axis=0)
    spans = np.array([_upper(column, false_alarm_rate / 4) for column in statistics.T]) - usual
    spans = np.maximum(spans, 0.25 * usual + 0.1)
    spans *= max(_upper(((statistics - usual) / spans).max(axis=1), false_alarm_rate), 0.5)
    return np.array([np.r_[0, 0, usual], np.r_[1, _RANGE_MARGIN, spans]])


def _upper(values: np.ndarray, share: float) -> float:
    """The level that this share of new values will exceed.

    Smoothed statistics exceed a level in long bursts, so the data shows only shares of many samples. Beyond
    those the tail is taken to be a power law, since a few transients make most of it.
    """
    shown = min(max(share, 200 / len(values)), max(share, 0.1))
    near, far = np.quantile(values, [1 - min(5 * shown, 0.5), 1 - shown])
    growth = min((far + 1e-9) / (max(near, 0) + 1e-9), 1.6) ** (np.log(shown / share) / np.log(5))
    return float(max(far * growth, np.quantile(values, 1 - share)))
