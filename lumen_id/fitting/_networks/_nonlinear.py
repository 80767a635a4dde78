"""Networks with hidden units: starts on the linear models, thinned round by round, and the winner grown."""

from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._growth import add_state, add_units, anchor, whiten
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._linear import least_order, linear_models, linear_start, shortened
from lumen_id.fitting._networks._structure import (
    HEALTH_SHARE,
    structure_of,
    weights_of,
    with_form,
    with_weights,
)
from lumen_id.fitting._networks._subspace import HORIZON, Subspace
from lumen_id.fitting._optimiser._estimate import BOX_JENKINS, FREE_RUN, Estimate, assess
from lumen_id.fitting._search._candidates import Candidate, by_promise
from lumen_id.fitting._search._search import Search, refit_all
from lumen_id.fitting._search._trainer import ROUND_SHARE

# Hidden units in the state and in the output equation, per unit of size.
_UNITS = {"wiener": (0.0, 1.0), "hammerstein": (1.0, 0.0), "neural": (1.0, 0.5)}
_ROOT_SAMPLES_PER_UNIT, _BASE_SIZE, _LARGEST_START = 8, 5, 16  # bounds on the first size
_FITTED, _SUBSPACE, _REGRESSION = "fitted", "subspace", "regression"  # what a start is built on
_SMALL, _REGRESSION_SIZE = 0.7, 1.5  # times the first size


class _Start(NamedTuple):
    """``above`` counts the orders from the least adequate one. Under feedback the criteria change places."""

    above: int
    origin: str
    criterion: str = FREE_RUN
    family: str = "neural"
    size: float = 1.0


_STARTS = (
    _Start(2, _SUBSPACE),
    _Start(1, _FITTED),
    _Start(1, _REGRESSION, size=_REGRESSION_SIZE),
    _Start(2, _FITTED, BOX_JENKINS),
    _Start(0, _FITTED, family="wiener", size=_SMALL),
    _Start(0, _FITTED, BOX_JENKINS, "hammerstein", _SMALL),
    _Start(3, _SUBSPACE),
    _Start(0, _FITTED),
)
_ADEQUATE = 0.06  # of the score: orders within it are equally good to build a network on
_DECAY = 2.0  # see `Form`
_GROWTH, _LEAST_GROWTH = 0.35, 2  # of the size in a round
_MAX_PARAMETERS = 4000
_LAGS_PER_RUN, _FASTEST_LAG, _SLOWEST_LAG = 10, 2, 100  # bounds on an added state's time constant
_REGRESSION_HORIZONS, _REGRESSION_PRIOR = (4, HORIZON), 0.16  # the latter is a hidden weight's spread
_BLENDS = (1.0, 0.9, 0.7, 0.4, 0.0)  # shares of the regression's nonlinear part that are tried in a free run
_SHARE = 0.8  # of the budget, whatever the linear models took
_RIVALS, _RIVALRY = 2, 0.3  # starts that go on to the next round, if they lie within this of the best


def _units(estimate: Estimate, size: float) -> list[int]:
    return [int(np.ceil(share * size)) for share in _UNITS[structure_of(estimate).form.family]]


def widen(search: Search, candidate: Candidate, size: float) -> Candidate:
    """The same model with further hidden units."""
    estimate = whiten(assess(candidate.estimate, candidate.training), candidate.training)
    estimate = add_units(estimate, _units(estimate, size), search.trainer.random)
    return Candidate(anchor(estimate, candidate.training), candidate.training)


def _usable_linear(search: Search) -> list[Candidate]:
    """The linear models with the dead times of the best, which comes first."""
    linear = [model for model in search.once(linear_models) if model.stable] or search.once(linear_models)
    return [m for m in linear if np.array_equal(m.training.ports.delays, linear[0].training.ports.delays)]


def _integrator_choices(search: Search) -> list[bool]:
    """Whether to build on an integrator: either way that no linear model rules out.

    A slow mode rules out an integrator only by far, and any model that settles does so by any lead. Inputs without
    slow content leave an integrator idle, and a network would make it sum up rectified signals.
    """
    linear = _usable_linear(search)
    summing = next((model for model in linear if model.estimate.structure.integrates), None)
    others = [model for model in linear if not model.estimate.structure.integrates]
    if summing is None or not others:
        return [summing is not None] * bool(linear)
    if others[0].behind(summing, 1.0, _ADEQUATE):
        return [True]
    ruled_out = any(summing.behind(model, 0.0, _RIVALRY * model.lingers) for model in others)
    return [False] if ruled_out else [True, False]


def linear_bases(search: Search, criterion: str, integrating: bool) -> list[Candidate]:
    """A linear model of the least adequate order and of each higher one, trained by ``criterion`` if one is."""
    linear = [m for m in _usable_linear(search) if m.estimate.structure.integrates == integrating]
    linear = [model for model in linear if model.estimate.order >= least_order(search)] or linear
    first = min(model.estimate.order for model in linear if model.score <= linear[0].score + _ADEQUATE)
    by_order = {
        m.estimate.order: m
        for m in sorted(linear, key=lambda m: (m.estimate.criterion == criterion, -m.score))
    }
    return [by_order[order] for order in sorted(by_order) if order >= min(first, sorted(by_order)[-2:][0])]


def first_size(sample: Training) -> float:
    size = np.sqrt(sample.samples) / _ROOT_SAMPLES_PER_UNIT
    return min(size, _BASE_SIZE + len(sample.ports.delays) / 2, _LARGEST_START)


def as_family(base: Candidate, family: str) -> Candidate:
    """A linear model, ready to get the hidden units of ``family``."""
    decay = max(structure_of(base.estimate).form.decay, _DECAY)
    return Candidate(with_form(base.estimate, family=family, decay=decay), base.training)


def network_starts(search: Search) -> list[Candidate]:
    trainer, effort, starts = search.trainer, search.trainer.effort, list[Candidate]()
    if not (choices := _integrator_choices(search)):
        return []
    sample = _usable_linear(search)[0].training
    subspaces = [Subspace(sample, horizon) for horizon in _REGRESSION_HORIZONS]
    for i, (above, origin, criterion, family, size) in zip(range(effort.starts), cycle(_STARTS)):
        criterion = _other(criterion) if search.feedback.found else criterion
        family = (
            family if search.family is None else "neural" if search.family == "ensemble" else search.family
        )
        bases = linear_bases(search, criterion, choices[(i + i // 2) % len(choices)])
        base, units = bases[min(above, len(bases) - 1)], search.hidden or size * first_size(sample)
        if base.estimate.structure.integrates:
            start = widen(search, as_family(base, family), units)
        elif origin == _REGRESSION:
            start = _regression_start(search, sample, subspaces[0], base.estimate.order, family, units)
        else:
            base = (
                base if origin == _FITTED else _untrained(search, sample, subspaces[1], base.estimate.order)
            )
            start = widen(search, as_family(base, family), units)
        starts.append(replace(start, estimate=start.estimate.with_criterion(criterion)))
        if len(starts) > 2 and trainer.affordable(starts, effort.iterations) < effort.iterations / 2:
            break
    return starts


def _other(criterion: str) -> str:
    return BOX_JENKINS if criterion == FREE_RUN else FREE_RUN


def _untrained(search: Search, training: Training, subspace: Subspace, order: int) -> Candidate:
    """Fitting bends a linear model's states to mimic the curvature. The subspace ones stay physical."""
    start = linear_start(search, training, subspace, order, _DECAY)
    return with_initial_states(replace(start, estimate=start.estimate.with_criterion(FREE_RUN)))


def regression_starts(search: Search, training: Training, order: int) -> list[Candidate]:
    """Neural models of about this order and a higher one, straight from the subspace states."""
    size, least = (
        search.hidden or _REGRESSION_SIZE * first_size(training),
        max(order, int(least_order(search))),
    )
    return [
        _regression_start(
            search, training, Subspace(training, horizon), search.order or least + more, "neural", size
        )
        for more, horizon in enumerate(_REGRESSION_HORIZONS)
    ]


def _regression_start(
    search: Search, training: Training, subspace: Subspace, order: int, family: str, size: float
) -> Candidate:
    """A network fitted to the subspace states one step at a time, which is far easier than in a free run.

    One-step errors can add up in a free run. So the state's hidden units act only as far as that helps.
    """
    linear = as_family(_untrained(search, training, subspace, order), family).estimate
    start = add_units(linear, _units(linear, size), search.trainer.random)
    plain = weights_of(start)
    spread = np.full(plain.f.shape[1], _REGRESSION_PRIOR)
    spread[-1 - structure_of(start).form.health : -1] *= HEALTH_SHARE
    bent = subspace.network(plain, spread)
    blends = (replace(bent, f=plain.f + share * (bent.f - plain.f), wf=share * bent.wf) for share in _BLENDS)
    best = min((assess(with_weights(start, w), training) for w in blends), key=lambda e: e.log_error(TRAIN))
    return Candidate(anchor(whiten(best, training), training), training)


def pays(search: Search, networks: list[Candidate]) -> bool:
    """Whether hidden units explain more than chance would, beside any linear models in the race."""
    linear = [c for c in search.entered if c.model.family in ("linear", "process") and c.validation]
    best = min(network.potential for network in networks)
    return not linear or best < min(c.potential for c in linear) - search.trainer.effort.worthwhile / 4


def _without_imitations(networks: list[Candidate]) -> list[Candidate]:
    """Beside true integrators, a mode that does not settle only imitates one, and learns the run's path by heart."""
    if not any(network.estimate.structure.integrates and network.stable for network in networks):
        return networks
    return [network for network in networks if network.estimate.structure.integrates or not network.lingers]


def train_networks(search: Search, starts: list[Candidate]) -> list[Candidate]:
    """Drop the starts that fall behind after each round, and grow the winner. All that were scored take part."""
    trainer, iterations, dropped = (
        search.trainer.share(_SHARE),
        search.trainer.effort.iterations,
        list[Candidate](),
    )
    for length in (2 * iterations // 3, iterations) if starts else ():
        starts = by_promise(
            _without_imitations([*trainer.train(starts, length, share=ROUND_SHARE), *dropped])
        )
        log.info("Best of %d networks: %s", len(starts), starts[0].describe())
        kept = 1 + sum(start.promise < starts[0].promise + _RIVALRY for start in starts[1:_RIVALS])
        starts, dropped = starts[:kept], starts[kept:]
        if not pays(search, starts):
            return starts + dropped
    if not starts or not np.isfinite(starts[0].score):
        return []
    best = trainer.grow(starts[0], partial(_changes, search), iterations, ROUND_SHARE)
    turned = replace(best, estimate=best.estimate.with_criterion(_other(best.estimate.criterion)))
    return [
        *trainer.train([turned], iterations // 3, share=ROUND_SHARE),
        *[best] * (best is not starts[0]),
        *starts,
        *dropped,
    ]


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
    return refit_all(
        search, [Candidate(anchor(estimate, training), training) for estimate, training in whitened]
    )
