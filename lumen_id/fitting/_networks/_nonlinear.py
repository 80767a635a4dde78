"""Networks with hidden units: starts on the linear models, thinned round by round, and the winner grown."""

from dataclasses import replace
from functools import partial

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._growth import add_state, add_units, anchor, whiten
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._linear import least_order, linear_models, linear_start, shortened
from lumen_id.fitting._networks._structure import HEALTH_SHARE, structure_of, weights_of, with_form, with_weights
from lumen_id.fitting._networks._subspace import HORIZON, Subspace
from lumen_id.fitting._optimiser._estimate import BOX_JENKINS, FREE_RUN, Estimate, assess
from lumen_id.fitting._search._candidates import Candidate, best_of, ranked
from lumen_id.fitting._search._search import Search, refit_all
from lumen_id.fitting._search._trainer import ROUND_SHARE

# Hidden units in the state and in the output equation, per unit of size.
_UNITS = {"wiener": (0.0, 1.0), "hammerstein": (1.0, 0.0), "neural": (1.0, 0.5)}
_ROOT_SAMPLES_PER_UNIT, _BASE_SIZE, _LARGEST_START = 8, 5, 16  # bounds on the first size
# Each start: how many orders above the least adequate one, its family, its share of that size, and how it begins.
_FITTED, _SUBSPACE, _REGRESSION = range(3)
_REGRESSION_SIZE = 1.5
_STARTS = (
    (1, "neural", 1.0, _SUBSPACE),
    (0, "neural", 1.0, _FITTED),
    (2, "neural", _REGRESSION_SIZE, _REGRESSION),
    (0, "wiener", 0.7, _FITTED),
    (0, "hammerstein", 0.7, _FITTED),
    (3, "neural", 1.0, _SUBSPACE),
    (1, "neural", _REGRESSION_SIZE, _REGRESSION),
    (2, "neural", 1.0, _FITTED),
)
_ADEQUATE = 0.06  # of the score: orders within it are equally good to build a network on
_DECAY = 2.0  # see `Form`
_GROWTH, _LEAST_GROWTH = 0.35, 2  # of the size in a round
_MAX_PARAMETERS = 4000
_LAGS_PER_RUN, _FASTEST_LAG, _SLOWEST_LAG = 10, 2, 100  # bounds on an added state's time constant
_REGRESSION_HORIZONS, _REGRESSION_PRIOR = (4, HORIZON), 0.16  # the latter is a hidden weight's spread
_BLENDS = (1.0, 0.9, 0.7, 0.4, 0.0)  # shares of the regression's nonlinear part that are tried in a free run
_CATCH_UP = 0.1  # of the score: what a start may still gain on the others in the next round


def _units(estimate: Estimate, size: float) -> list[int]:
    return [int(np.ceil(share * size)) for share in _UNITS[structure_of(estimate).form.family]]


def widen(search: Search, candidate: Candidate, size: float) -> Candidate:
    """The same model with further hidden units."""
    estimate = whiten(assess(candidate.estimate, candidate.training), candidate.training)
    estimate = add_units(estimate, _units(estimate, size), search.trainer.random)
    return Candidate(anchor(estimate, candidate.training), candidate.training)


def linear_bases(search: Search) -> list[Candidate]:
    """The best linear model of the least adequate order, and of each higher one."""
    linear = [model for model in search.once(linear_models) if model.stable] or search.once(linear_models)
    if not linear:
        return []
    linear = [m for m in linear if np.array_equal(m.training.ports.delays, linear[0].training.ports.delays)]
    linear = [model for model in linear if model.estimate.order >= least_order(search)] or linear
    first = min(m.estimate.order for m in linear if not m.behind(linear[0], 1.0, _ADEQUATE))
    by_order = {model.estimate.order: model for model in linear[::-1]}
    return [by_order[order] for order in sorted(by_order) if order >= min(first, sorted(by_order)[-2:][0])]


def first_size(sample: Training) -> float:
    size = np.sqrt(sample.samples) / _ROOT_SAMPLES_PER_UNIT
    return min(size, _BASE_SIZE + len(sample.ports.delays) / 2, _LARGEST_START)


def as_family(base: Candidate, family: str) -> Candidate:
    """A linear model, ready to get the hidden units of ``family``."""
    decay = max(structure_of(base.estimate).form.decay, _DECAY)
    return Candidate(with_form(base.estimate, family=family, decay=decay), base.training)


def network_starts(search: Search) -> list[Candidate]:
    trainer, effort, bases, starts = search.trainer, search.trainer.effort, linear_bases(search), list[Candidate]()
    if not bases:
        return []
    sample, criterion = bases[0].training, best_of(bases).estimate.criterion
    subspaces = [Subspace(sample, horizon) for horizon in _REGRESSION_HORIZONS]
    for i in range(effort.starts):
        above, family, share, origin = _STARTS[i % len(_STARTS)]
        family = family if search.family is None else "neural" if search.family == "ensemble" else search.family
        base, units = bases[min(above, len(bases) - 1)], search.hidden or share * first_size(sample)
        subspace, integrating = subspaces[i // 4 % 2 if origin == _REGRESSION else -1], base.estimate.structure.integrates
        if origin != _FITTED and not integrating:
            # Fitting bends a linear model's states to mimic the curvature. The subspace ones stay physical.
            base = linear_start(search, base.training, subspace, base.estimate.order, _DECAY)
            base = with_initial_states(replace(base, estimate=base.estimate.with_criterion(FREE_RUN)))
        base = as_family(base, family)
        if origin == _REGRESSION and not integrating:
            idle = add_units(base.estimate, _units(base.estimate, units), trainer.random)
            start = _regress(base.training, subspace, idle)
        else:
            start = widen(search, base, units)
        wanted = start.estimate.criterion if integrating else criterion if i % 2 else FREE_RUN
        starts.append(replace(start, estimate=start.estimate.with_criterion(wanted)))
        if len(starts) > 2 and trainer.affordable(starts, effort.iterations) < effort.iterations / 3:
            break
    return starts


def regression_starts(search: Search, training: Training, order: int) -> list[Candidate]:
    """Neural models of about this order and a higher one, straight from the subspace states."""
    starts, size = [], search.hidden or _REGRESSION_SIZE * first_size(training)
    for more, horizon in enumerate(_REGRESSION_HORIZONS):
        subspace, wanted = Subspace(training, horizon), search.order or max(order, int(least_order(search))) + 2 * more
        base = linear_start(search, training, subspace, wanted, _DECAY)
        base = as_family(with_initial_states(replace(base, estimate=base.estimate.with_criterion(FREE_RUN))), "neural")
        idle = add_units(base.estimate, _units(base.estimate, size), search.trainer.random)
        starts.append(_regress(training, subspace, idle))
    return starts


def _regress(training: Training, subspace: Subspace, start: Estimate) -> Candidate:
    """A network fitted to the subspace states one step at a time, which is far easier than in a free run.

    One-step errors can add up in a free run. So the state's hidden units act only as far as that helps.
    """
    plain = weights_of(start)
    spread = np.full(plain.f.shape[1], _REGRESSION_PRIOR)
    spread[-1 - structure_of(start).form.health : -1] *= HEALTH_SHARE
    bent = subspace.network(plain, spread)
    blends = (replace(bent, f=plain.f + share * (bent.f - plain.f), wf=share * bent.wf) for share in _BLENDS)
    best = min((assess(with_weights(start, w), training) for w in blends), key=lambda e: e.log_error(TRAIN))
    return Candidate(anchor(whiten(best, training), training), training)


def train_networks(search: Search, starts: list[Candidate]) -> list[Candidate]:
    """Drop the starts that fall behind after each round, and grow the winner. All that were scored take part."""
    trainer, iterations, dropped = search.trainer, search.trainer.effort.iterations, []
    for length in (iterations // 2, iterations) if starts else ():
        starts = ranked(trainer.train(starts, length, share=ROUND_SHARE))
        log.info("Best of %d networks: %s", len(starts), starts[0].describe())
        kept = [s for s in starts[:2] if not s.behind(starts[0], 1.0, 3 * _CATCH_UP)] or starts[:1]
        kept += [s for s in starts[2:] if not s.behind(starts[0], 1.0) and not search.hopeless(s, 0.0)]
        dropped += [start for start in starts if not any(start is other for other in kept)]
        starts = kept
        if search.hopeless(starts[0], _CATCH_UP):
            return starts + dropped
    if not starts or not np.isfinite(starts[0].score):
        return []
    first = starts[0]
    best = trainer.grow(first, partial(_changes, search), iterations, ROUND_SHARE)
    other = FREE_RUN if best.estimate.criterion != FREE_RUN else BOX_JENKINS
    turned = trainer.train([replace(best, estimate=best.estimate.with_criterion(other))], iterations // 3, share=ROUND_SHARE)
    return [*turned, *[best] * (best is not first), *starts, *dropped]


def _changes(search: Search, best: Candidate, failures: int) -> list[Candidate]:
    weights, random = weights_of(best.estimate), search.trainer.random
    size = 0 if search.hidden else max(_LEAST_GROWTH, _GROWTH * max(len(weights.vf), len(weights.vh)))
    wider, deeper = widen(search, best, size), best
    if not search.order:
        slowest = np.clip(best.training.typical_length / _LAGS_PER_RUN, _FASTEST_LAG, _SLOWEST_LAG)
        pole = np.exp(-1 / slowest ** random.uniform())
        deeper = replace(best, estimate=add_state(best.estimate, pole, random))
    deeper = widen(search, deeper, size / 2)
    if failures and (training := shortened(search, best.training)):
        deeper = replace(deeper, training=training)
    return [change for change in (wider, deeper) if len(change.estimate.parameters) <= _MAX_PARAMETERS]


def refit_networks(search: Search, finalists: list[Candidate]) -> list[Candidate]:
    whitened = [(whiten(one.estimate, one.training), one.training) for one in finalists]
    return refit_all(search, [Candidate(anchor(estimate, training), training) for estimate, training in whitened])
