"""Blocked cross-validation at the cost of a few optimiser steps.

A model is trained once, on all folds. Without one fold its parameters would be one Gauss-Newton step away, and its
errors on that fold follow to first order. For a model that is linear in its parameters this is exact: it is Allen's
PRESS for blocks.

The same steps are a jackknife of the parameters. A jackknife is noisy and blind to what the data leave open, and
Laplace's covariance trusts the model's form. Neither allows for the choice among models, so the two are added.
"""

from dataclasses import replace
from functools import reduce

import numpy as np
from scipy.linalg import solve_triangular

from lumen_id._workers import Workers
from lumen_id.datasets.internal import GAP, HELD_OUT, TRAIN
from lumen_id.fitting._data._training import RACE_FOLDS, TEST, UNSCORED, Training
from lumen_id.fitting._optimiser._disturbance import Disturbance, forecast_errors
from lumen_id.fitting._optimiser._estimate import FREE_RUN, Estimate, assess, training_disturbance
from lumen_id.fitting._optimiser._optimiser import (
    Curvature,
    curvature,
    damped_move,
    damping_scale,
    with_priors,
)
from lumen_id.fitting._search._score import CrossValidation, HeldOutErrors, Score, mean_squares

_STEP = 1e-6  # of a move, for a finite difference
_DAMPINGS = (1e-8, 1e-6, 1e-4, 1e-2)  # tried in turn, since rounding can leave a matrix indefinite
# One step sees only a part of how a model adapted to a fold. So this share of its optimism is added to its score.
_HEDGE = 0.7
_DRAWS = 12
DEVIATIONS = RACE_FOLDS + _DRAWS
_MOVED = ("parameters", "gain", "initial_states")


def jackknife(moves: np.ndarray) -> np.ndarray:
    """Deviations whose outer products add up to the covariance, from an estimate's ``moves`` without each fold."""
    return np.sqrt(1 - 1 / len(moves)) * (moves - moves.mean(axis=0))


def _only(training: Training, fold: int) -> Training:
    return training.with_parts(
        np.where((s.fold == fold) & (s.part == TRAIN), TRAIN, GAP).astype(np.int8) for s in training.segments
    )


def _total(systems: list[Curvature]) -> Curvature:
    moving, places = np.unique(np.concatenate([s.moving for s in systems]), return_inverse=True)
    sums = []
    for name in ("blocks", "couplings", "block_gradients"):
        joined = np.concatenate([getattr(system, name) for system in systems])
        np.add.at(total := np.zeros((len(moving), *joined.shape[1:])), places, joined)
        sums.append(total)
    matrix, gradient = (
        reduce(np.add, [getattr(s, name) for s in systems]) for name in ("matrix", "gradient")
    )
    return Curvature(matrix, gradient, moving, *sums)


def _less(total: Curvature, part: Curvature) -> Curvature:
    own = []
    for name in ("blocks", "couplings", "block_gradients"):
        own.append(getattr(total, name).copy())
        own[-1][np.searchsorted(total.moving, part.moving)] -= getattr(part, name)
    return Curvature(total.matrix - part.matrix, total.gradient - part.gradient, total.moving, *own)


def posterior_draws(matrix: np.ndarray, columns: int = 1) -> np.ndarray:
    """Deviations whose outer products add up to about the inverse of ``matrix``, for each of some ``columns``."""
    draws = np.random.default_rng(0).normal(size=(len(matrix), columns * _DRAWS)) / np.sqrt(_DRAWS)
    return solve_triangular(np.linalg.cholesky(matrix).T, draws, check_finite=False).T.reshape(
        _DRAWS, columns, -1
    )


def _laplace(estimate: Estimate, system: Curvature, damping: float) -> np.ndarray:
    free = np.flatnonzero(np.r_[estimate.structure.free, np.ones(estimate.gain.size, bool)])
    matrix, draws = system.reduced(damping)[0][np.ix_(free, free)], np.zeros((_DRAWS, estimate.unknowns))
    matrix[np.diag_indices(len(free))] += damping * damping_scale(system.matrix.diagonal()[free] + 1e-12)
    draws[:, free] = posterior_draws(matrix / estimate.autocorrelation_time)[:, 0]
    return draws[:, : len(estimate.parameters)]


def _moves(
    estimate: Estimate, training: Training, workers: Workers | None
) -> tuple[list[Estimate], np.ndarray]:
    """The estimate after a small part of its move without each fold, and the parameters' deviations."""
    parts = [
        curvature(estimate, _only(training, fold), fold + 1, workers) for fold in range(UNSCORED, RACE_FOLDS)
    ]
    total = with_priors(_total(parts), estimate)
    for damping in (max(damping, estimate.structure.curvature) for damping in _DAMPINGS):
        try:
            optimum = damped_move(estimate, total, damping)[0]
            others = [damped_move(estimate, _less(total, part), damping)[0] for part in parts[1:]]
            unseen = _laplace(estimate, total, damping)
            break
        except np.linalg.LinAlgError:
            if damping == _DAMPINGS[-1]:
                raise
    moves = [{n: getattr(other, n) - getattr(optimum, n) for n in _MOVED} for other in others]
    nudged = [
        replace(estimate, **{n: getattr(estimate, n) + _STEP * move[n] for n in _MOVED}) for move in moves
    ]
    return nudged, np.vstack([jackknife(np.array([move["parameters"] for move in moves])), unseen])


def _residuals(estimate: Estimate, training: Training, *, blind: bool = False) -> list[np.ndarray]:
    assess(
        replace(estimate, disturbance=Disturbance.none()), training, found := list[np.ndarray](), blind=blind
    )
    return found


def fold_errors(
    estimate: Estimate,
    training: Training,
    fold: int,
    disturbance: Disturbance,
    nudged: Estimate | None = None,
) -> np.ndarray:
    """On the samples of ``fold``, the errors of `HeldOutErrors`, and then the plain residuals.

    Each block is run freely from what the samples before it tell of the state and the disturbance. With ``nudged``,
    the errors are extrapolated to the end of its move.
    """
    places = [i for i, segment in enumerate(training.segments) if (segment.fold == fold).any()]
    pieces, found = [], [np.empty((3, 0, len(training.ports.outputs)))]
    for segment in (training.segments[i] for i in places):
        piece = segment.piece(slice(0, np.flatnonzero(segment.fold == fold)[-1] + 1))
        pieces.append(replace(piece, part=np.where(piece.fold == fold, HELD_OUT, TRAIN).astype(np.int8)))

    def residuals(blind: bool) -> list[np.ndarray]:
        here, *there = (
            _residuals(
                replace(one, initial_states=one.initial_states[places]),
                training.with_segments(pieces),
                blind=blind,
            )
            for one in (estimate, nudged)
            if one is not None
        )
        return [old + (new - old) / _STEP for old, new in zip(here, *there, strict=True)] if there else here

    plain = residuals(False)
    for piece, errors, far in zip(
        pieces, plain, residuals(True) if estimate.one_step else plain, strict=True
    ):
        rows = piece.part == HELD_OUT
        far, near = (far, errors) if estimate.one_step else forecast_errors(errors, rows, disturbance)
        kinds, measured = np.array([far, near, errors]), ~np.isnan(piece.outputs)
        measured &= np.arange(len(piece))[:, None] >= piece.first + training.ports.outputs.delays
        kinds[np.isnan(kinds) & measured] = np.inf  # The model has diverged, and no reading is missing.
        found.append(kinds[:, rows])
    return np.concatenate(found, axis=1)


def fitted_disturbance(estimate: Estimate, training: Training) -> tuple[Disturbance, np.ndarray]:
    """The disturbance that the training samples show, and the residuals of all samples."""
    residuals = _residuals(estimate, training)
    found = (
        training_disturbance(residuals, training) if estimate.criterion == FREE_RUN else estimate.disturbance
    )
    return found, np.concatenate(residuals)


def validation(
    errors: np.ndarray, fitted: np.ndarray, training: Training, weight: float, deviations: np.ndarray | None
) -> CrossValidation:
    """From every sample's `fold_errors`, and its residual in training."""
    scored, kinds = (training.folds != UNSCORED) & (training.folds != TEST), HeldOutErrors(*errors[:2])
    held_out, trained = mean_squares(errors[2, scored]), mean_squares(fitted[scored])
    return CrossValidation(
        kinds, Score.of(kinds, training.folds, weight), deviations, held_out - trained, trained
    )


@np.errstate(all="ignore")
def cross_validate(
    estimate: Estimate, training: Training, weight: float, workers: Workers | None = None
) -> CrossValidation | None:
    """The errors of each fold, and of the test, under a model that was not fitted to them. None if it diverges."""
    if estimate.diverged:
        return None
    try:
        nudged, deviations = _moves(estimate, training, workers)
    except np.linalg.LinAlgError:
        return None
    disturbance, fitted = fitted_disturbance(estimate, training)
    errors, folds = np.full((3, *fitted.shape), np.nan), np.concatenate([s.fold for s in training.segments])
    for fold, moved in zip((*range(RACE_FOLDS), TEST), (*nudged, None), strict=True):
        errors[:, folds == fold] = fold_errors(estimate, training, fold, disturbance, moved)
    changes = [estimate.structure.model_change(estimate.parameters, row) for row in deviations]
    found = validation(errors, fitted, training, weight, None if changes[0] is None else np.array(changes))
    return replace(found, hedge=_HEDGE * (1 - weight) * found.optimism)
