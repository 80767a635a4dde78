"""Regressions as candidates: in state-space form, with no more states than their free run needs."""

from dataclasses import replace

import numpy as np

from lumen_id.fitting._data._training import TEST
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._linear import linear_form
from lumen_id.fitting._networks._reduction import reduction
from lumen_id.fitting._networks._structure import NetworkStructure, linear_weights
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import jackknife, posterior_draws
from lumen_id.fitting._search._regressions import Regression, arx_models, impulse_response, without_dead_times
from lumen_id.fitting._search._score import CrossValidation, mean_squares
from lumen_id.fitting._search._search import CandidateKind, Search, as_given
from lumen_id.models.internal import Weights, spectral_radius

_REALISED, _TRIED = 3, 8  # of the best regressions
_MAX_ORDER = 64
_UNSTABLE_ORDER = 4  # the highest of a model for an unstable plant
_UNSTABLE_ERRORS = 3.0  # standard errors by which its pole must lie outside the unit circle
_CATCH_UP = 0.2  # of the score: a regression that is further behind is realised only if it is the best


def _companion(model: Regression, coefficients: np.ndarray) -> Weights:
    """The states are the past outputs and inputs."""
    p, own = coefficients.shape[1], model.own * coefficients.shape[1]
    m = (len(coefficients) - own - 1) // (model.lags + 1)
    n = own + model.lags * m
    h, f = coefficients[np.r_[:own, own + m : n + m, own : own + m, -1]].T, np.zeros((n, n + m + 1))
    f[: min(p, own)] = h[:own]
    f[np.r_[p:own, own:n], np.r_[: max(own - p, 0), n : n + m, own : n - m]] = 1.0
    return linear_weights(f, h)


def _radius(model: Regression, coefficients: np.ndarray) -> float:
    """That of the largest pole."""
    n = model.own * coefficients.shape[1]
    return spectral_radius(_companion(model, coefficients).f[:n, :n]) if n else 0.0


def _plainly_unstable(model: Regression) -> bool:
    """Whether a pole grows within a run, beyond what the fits without each fold leave in doubt."""
    *others, radius = (_radius(model, coefficients) for coefficients in model.coefficients)
    doubt = _UNSTABLE_ERRORS * np.linalg.norm(jackknife(np.array(others)))
    return bool(radius - doubt > 1 + 1 / model.training.typical_length)


def _realised(search: Search, model: Regression) -> Candidate | None:
    """None unless it is stable."""
    training, full = model.training, _companion(model, model.coefficients[-1])
    p = len(full.h)
    if _radius(model, model.coefficients[-1]) >= 1:
        return None
    starts = [
        np.r_[np.tile(np.nan_to_num(s.outputs[s.first]), model.own), np.tile(s.inputs[0], model.lags)]
        for s in training.segments
    ]
    if (projection := reduction(full, training, np.array(starts), model.score.free_run, _MAX_ORDER)) is None:
        return None
    reduced = projection.of(full)
    noise = np.sqrt(mean_squares(model.errors.one_step[(training.folds >= 0) & (training.folds != TEST)]))
    draws = posterior_draws(model.information, p).transpose(0, 2, 1) * noise
    deviations = [
        projection.of(_companion(model, model.coefficients[-1] + change)).flatten() - reduced.flatten()
        for change in np.concatenate([jackknife(model.coefficients[:-1]), draws])
    ]
    structure = NetworkStructure(reduced, linear_form(search), np.ones(len(reduced.f)))
    structure.free[:] = False  # Training on the free run would make it another candidate.
    placed = with_initial_states(Candidate.start(structure, reduced.flatten(), training))
    validation = CrossValidation(model.errors, model.score, np.array(deviations))
    return Candidate(assess(placed.estimate, training), training, True, validation, model.name, model.size)


def ladder(search: Search) -> list[Regression]:
    return list(arx_models(search.sample, search.indirect, search.trainer.one_step_weight))


def _propose(search: Search) -> list[Candidate]:
    if search.order or search.hidden:
        return []
    sample, weight, found = search.sample, search.trainer.one_step_weight, list[Candidate]()
    leader = min((candidate.score for candidate in search.entered), default=np.inf)
    models = [*search.once(ladder), *impulse_response(sample, search.indirect, weight)]
    if sample.ports.delays.any() and np.isnan(search.stated).all():
        models += arx_models(without_dead_times(sample), search.indirect, weight)
    for model in sorted(models, key=lambda model: model.score.value)[:_TRIED]:
        if not found or (model.score.value < leader + _CATCH_UP and len(found) < _REALISED):
            found += filter(None, [_realised(search, model)])
    return found


def _unstable(search: Search) -> list[Candidate]:
    """ARX models of low order that are unstable, in observer form, to be trained on their innovations.

    Only a controller can hold such a plant still enough to be logged.
    """
    starts, p = [], len(search.sample.ports.outputs)
    for model in search.once(ladder) if search.feedback.found and not search.hidden else ():
        own, n = model.coefficients[-1, : model.own * p], model.own * p
        if model.own > _UNSTABLE_ORDER or search.order not in (None, n) or not _plainly_unstable(model):
            continue
        gain = own.reshape(model.own, p, p).transpose(0, 2, 1).reshape(n, p)
        forced = model.coefficients[-1, n:-1].reshape(model.own + 1, -1, p).transpose(0, 2, 1)
        h = np.column_stack([np.eye(p, n), forced[0], model.coefficients[-1, -1]])
        f = gain @ h + np.column_stack([np.eye(n, k=p), forced[1:].reshape(n, -1), np.zeros(n)])
        weights, form = linear_weights(f, h), replace(linear_form(search), unstable=True)
        structure, training = NetworkStructure(weights, form, np.ones(n)), search.sample.released()
        starts.append(with_initial_states(Candidate.start(structure, weights.flatten(), training, gain=gain)))
    return starts


ARX = CandidateKind(_propose, as_given, lambda search, finalists: _propose(search), always=True, network=True)
UNSTABLE = CandidateKind(_unstable, network=True)
