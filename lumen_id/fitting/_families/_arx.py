"""Regressions as candidates: in state-space form, with no more states than their free run needs."""

from dataclasses import replace

import numpy as np

from lumen_id.fitting._data._training import TEST
from lumen_id.fitting._data._windows import delayed_inputs
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._linear import linear_form
from lumen_id.fitting._networks._structure import NetworkStructure, linear_weights
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import jackknife, posterior_draws
from lumen_id.fitting._search._regressions import Regression, arx_models, impulse_response, without_dead_times
from lumen_id.fitting._search._score import CrossValidation, mean_squares
from lumen_id.fitting._search._search import CandidateKind, Search, as_given
from lumen_id.models.internal import Weights, network_kernel, rollout, spectral_radius

_REALISED, _TRIED = 3, 8  # of the best regressions
_MAX_ORDER = 64
_SAMPLES = 6000  # on which a reduction is judged
_LOST, _MOST_LOST = 0.01, 0.2  # what it may add to the held-out error's variance: if it can, and at the most
_UNSTABLE_ORDER = 4  # the highest of a model for an unstable plant
_CATCH_UP = 0.2  # of the score: a regression that is further behind is realised only if it is the best


def _companion(model: Regression, coefficients: np.ndarray, *, shifts: bool = True) -> Weights:
    """The states are the past outputs and inputs. Without ``shifts``, it is linear in the coefficients."""
    p, own = coefficients.shape[1], model.own * coefficients.shape[1]
    m = (len(coefficients) - own - 1) // (model.lags + 1)
    n = own + model.lags * m
    h, f = coefficients[np.r_[:own, own + m : n + m, own : own + m, -1]].T, np.zeros((n, n + m + 1))
    f[: min(p, own)] = h[:own]
    if shifts:
        f[np.r_[p:own, own:n], np.r_[: max(own - p, 0), n : n + m, own : n - m]] = 1.0
    return linear_weights(f, h)


def _free_run(weights: Weights, inputs: np.ndarray, state: np.ndarray) -> np.ndarray:
    rollout(network_kernel(weights), state.copy(), inputs, outputs := np.empty((len(inputs), len(weights.h))))
    return outputs


def _projected(
    weights: Weights, into: np.ndarray, back: np.ndarray, origin: np.ndarray, own: bool = True
) -> Weights:
    """With ``x = origin + back @ reduced`` and ``reduced = into @ (x - origin)``."""
    n = len(origin)
    f, h = (
        np.column_stack([w[:, :n] @ back, w[:, n:-1], w[:, -1] + w[:, :n] @ origin])
        for w in (weights.f, weights.h)
    )
    f[:, -1] -= own * origin
    return linear_weights(into @ f, h)


def _realised(search: Search, model: Regression) -> Candidate | None:
    """By balanced truncation, with the controllability that the training inputs show. None unless it is stable."""
    training, full = model.training, _companion(model, model.coefficients[-1])
    n, (p, inputs) = len(full.f), (len(full.h), delayed_inputs(training)[:_SAMPLES].astype(np.float64))
    power, seen = full.f[:, :n], full.h[:, :n] / model.score.free_run[:, None].clip(1e-4)
    observability = seen.T @ seen
    if model.own and spectral_radius(power[: model.own * p, : model.own * p]) >= 1:
        return None
    for _ in range(int(np.ceil(np.log2(training.typical_length if model.own else model.lags + 1)))):
        observability, power = observability + power.T @ observability @ power, power @ power
    first = np.nan_to_num(training.segments[0].outputs[0])
    start = np.r_[np.tile(first, model.own), np.tile(inputs[0], model.lags)]
    outputs = _free_run(full, inputs, start)
    past = np.maximum(np.arange(len(inputs))[:, None] - np.arange(1, max(model.own, model.lags) + 1), 0)
    states = np.hstack(
        [
            signal[past[:, :lags]].reshape(len(past), -1)
            for signal, lags in ((outputs, model.own), (inputs, model.lags))
        ]
    )
    origin = states.mean(axis=0)
    spreads, axes = np.linalg.eigh((states - origin).T @ (states - origin) / len(states))
    root = axes * np.sqrt(np.maximum(spreads, 1e-13 * spreads[-1]))
    hankel, turn = (part[..., ::-1] for part in np.linalg.eigh(root.T @ observability @ root))
    back, into = root @ turn, (root @ turn).T @ observability / np.maximum(hankel, 1e-300)[:, None]
    best, least = None, _MOST_LOST
    for order in sorted(
        {min(round(size), np.sum(hankel > 1e-12 * hankel[0])) for size in np.geomspace(1, _MAX_ORDER, 20)}
        - {0}
    ):
        bases = into[:order], back[:, :order], origin
        if spectral_radius((reduced := _projected(full, *bases)).f[:, :order]) < 1:
            misses = _free_run(reduced, inputs, into[:order] @ (start - origin)) - outputs
            if (lost := np.mean(misses**2 / (model.score.free_run**2 + 1e-8))) < least:
                best, least = (reduced, bases), lost
            if lost < _LOST:
                break
    if best is None:
        return None
    reduced, bases = best
    noise = np.sqrt(mean_squares(model.errors.one_step[(training.folds >= 0) & (training.folds != TEST)]))
    draws = posterior_draws(model.information, p).transpose(0, 2, 1) * noise
    changes = np.concatenate([jackknife(model.coefficients[:-1]), draws])
    deviations = [
        _projected(_companion(model, row, shifts=False), *bases, own=False).flatten() for row in changes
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
        if model.own > _UNSTABLE_ORDER or search.order not in (None, n):
            continue
        gain = own.reshape(model.own, p, p).transpose(0, 2, 1).reshape(n, p)
        forced = model.coefficients[-1, n:-1].reshape(model.own + 1, -1, p).transpose(0, 2, 1)
        h = np.column_stack([np.eye(p, n), forced[0], model.coefficients[-1, -1]])
        f = gain @ h + np.column_stack([np.eye(n, k=p), forced[1:].reshape(n, -1), np.zeros(n)])
        if spectral_radius(f[:, :n]) > 1 + 1 / search.sample.typical_length:
            weights, form = linear_weights(f, h), replace(linear_form(search), unstable=True)
            training = search.sample.released()
            start = Candidate.start(
                NetworkStructure(weights, form, np.ones(n)), weights.flatten(), training, gain=gain
            )
            starts.append(with_initial_states(start))
    return starts


ARX = CandidateKind(_propose, as_given, lambda search, finalists: _propose(search), always=True)
UNSTABLE = CandidateKind(_unstable)
