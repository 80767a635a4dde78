"""Linear models of rising order, from subspace identification. The other networks are built on them."""

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.fitting._networks import _rules as rules
from lumen_id.fitting._networks._growth import make_integrator
from lumen_id.fitting._networks._structure import Form, NetworkStructure
from lumen_id.fitting._networks._subspace import Subspace
from lumen_id.fitting._optimiser._optimiser import LOOSE, MODERATE
from lumen_id.fitting._search._candidates import Candidate, best_of
from lumen_id.fitting._search._search import Search

_ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32, 40)
_SECOND_HORIZON = 8  # samples
# A linear fit's error is mostly the plant's curvature, which hides the states that many sensors show.
_STATES_PER_OUTPUT, _MOST_ASSUMED = 0.6, 8  # the least order of a nonlinear model, and a bound on that
_BLIND_ORDER = 6  # up to which the search goes on where linear models explain nothing
_MARGIN = 0.06  # of the score: orders within it are equally good to build a network on
_PROGRESS = 0.6  # of the margin: the least gain for which higher orders are tried
_SHARE = 0.15  # of the budget
_KEPT = 4  # orders
_LINEAR_DECAY, _NONLINEAR_DECAY = 0.1, 2.0  # see `Form`
_STIFFNESS = 0.05  # per root of the number of measurements
_LEAST_RADIUS = 0.5


def linear_models(search: Search) -> list[Candidate]:
    """The smallest linear model that is about as good as any, and then some larger ones."""
    margin = search.trainer.effort.worthwhile if search.family == "linear" else _MARGIN
    models = [model for model in _rising_orders(search, margin) if np.isfinite(model.score)]
    if not models:
        raise LumenError("No stable model follows these runs. Check that the inputs drive the outputs.")
    if rules.may_integrate(best := best_of(models)):
        training = best.training.with_segments(segment.released() for segment in best.training.segments)
        starts = [Candidate(e, training) for model in models if (e := make_integrator(model.estimate))]
        integrating = search.trainer.train(starts, search.trainer.effort.iterations, MODERATE)
        if integrating and rules.takes_integrator(best_of(integrating), best):
            log.info("The plant integrates its inputs.")
            models = integrating
    if rules.takes_largest_orders(search, best_of(models)):
        models = models[-_KEPT:]
    enough = (best := best_of(models)).score + (margin + best.standard_error)
    first = next(i for i, model in enumerate(models) if model.score <= enough)
    log.info("Linear model: %s", models[first].describe())
    return models[first : first + _KEPT]


def _rising_orders(search: Search, margin: float) -> list[Candidate]:
    """The best trained model of each order, two orders at a time, until that no longer pays."""
    trainer, effort, nonlinear = search.trainer, search.trainer.effort, search.family != "linear"
    subspaces, models = [Subspace(search.sample)], list[Candidate]()
    if rules.takes_second_horizon(search):
        subspaces.append(Subspace(search.sample, _SECOND_HORIZON))
    least = nonlinear * min(_STATES_PER_OUTPUT * len(search.sample.ports.outputs), _MOST_ASSUMED)
    orders = [search.order] if search.order else [order for order in _ORDERS if order >= least]
    for pair in (orders[i : i + 2] for i in range(0, len(orders), 2)):
        starts = [linear_start(search, subspace, order) for order in pair for subspace in subspaces]
        dear = trainer.affordable(starts, effort.iterations, _SHARE) < effort.iterations // 2
        if dear and nonlinear and len(models) > 2:
            break  # The budget is better spent on the networks.
        trained = trainer.train(starts, effort.iterations // 2, LOOSE)
        before = min((model.score for model in models), default=np.inf)
        models += [best_of(trained[i : i + len(subspaces)]) for i in range(0, len(trained), len(subspaces))]
        if rules.takes_largest_orders(search, best_of(models)) and pair[-1] < _BLIND_ORDER:
            continue
        if best_of(models).score > before - _PROGRESS * margin or trainer.spent > _SHARE * effort.work:
            break
    return models


def linear_start(search: Search, subspace: Subspace, order: int) -> Candidate:
    """The subspace model of this order, untrained."""
    training = search.sample
    form = Form(
        search.family,
        training.typical_length,
        decay=_LINEAR_DECAY if search.family == "linear" else _NONLINEAR_DECAY,
        stiffness=_STIFFNESS * np.sqrt(training.samples * len(training.ports.outputs)),
        health=len(training.ports.health),
        indirect=len(training.ports.commands) * search.feedback,
    )
    radius = max(1 - (form.decay + 1) / form.horizon, _LEAST_RADIUS)
    weights, gain = subspace.model(order, radius, feedthrough=not search.feedback)
    structure = NetworkStructure(weights, form, np.ones(len(gain)))
    return Candidate.start(structure, weights.flatten(), training, gain=gain if search.feedback else gain[:0])
