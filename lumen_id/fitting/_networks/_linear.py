"""Linear state-space models of rising order, from subspace identification. The other networks are built on them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._growth import make_integrator
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._process import process_models
from lumen_id.fitting._networks._structure import Form, NetworkStructure
from lumen_id.fitting._networks._subspace import HORIZON, Subspace
from lumen_id.fitting._optimiser._estimate import BOX_JENKINS, FREE_RUN, assess
from lumen_id.fitting._optimiser._optimiser import LOOSE, MODERATE
from lumen_id.fitting._search._candidates import Candidate, best_of, ranked
from lumen_id.fitting._search._search import Search

_ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32, 40)
_HORIZONS = (HORIZON, 8)  # samples
# A linear fit's error is mostly the plant's curvature, which hides the states that many sensors show.
_STATES_PER_OUTPUT, _MOST_ASSUMED = 0.6, 8  # the least order of a nonlinear model, and a bound on that
_SURE_ORDER = 6  # up to which the orders rise in any case
_PROGRESS = 0.02  # of the score: the least gain for which higher orders are tried
_SHARE = 0.15  # of the budget
_DEARER = 2.5  # the cost of two orders over that of the two before
_DECAY = 0.1  # see `Form`
_STIFFNESS = 0.05  # per root of the number of measurements
_LEAST_RADIUS = 0.5
_MOST_CUT = 3  # samples, since each takes a further state


def least_order(search: Search) -> float:
    """The least order on which a network is built."""
    return min(_STATES_PER_OUTPUT * len(search.sample.ports.outputs), _MOST_ASSUMED)


def linear_models(search: Search) -> list[Candidate]:
    """Each order, trained by each criterion, and the best ones with an integrator. The best come first."""
    sample, process = search.sample, search.once(process_models)
    models = _rising_orders(search, sample, [search.order] if search.order else _ORDERS)
    # A process model finds dead times where the first response is too faint to show.
    leader = best_of([*process, *models])
    if not np.array_equal(leader.training.ports.delays, sample.ports.delays):
        models += _rising_orders(search, leader.training, _ORDERS)
    # A slow response looks later than it is, so the first estimate errs on the long side.
    best = best_of(models)
    if (training := shortened(search, best.training)) and not search.order:
        trial = _rising_orders(search, training, [best.estimate.order, best.estimate.order + 1])
        if best.behind(best_of(trial), 1.0):
            models += trial + _rising_orders(
                search, training, [n for n in _ORDERS if n - best.estimate.order not in (0, 1)]
            )
    starts = []
    best, *others = ranked(models)
    simpler = [
        m for m in others if m.estimate.order < best.estimate.order and not m.behind(best, 1.0, _PROGRESS)
    ]
    for model in [best, *others[:1], *sorted(simpler, key=lambda m: m.estimate.order)[:1]]:
        if estimate := make_integrator(model.estimate):
            starts.append(with_initial_states(Candidate(estimate, model.training.released())))
    models += search.trainer.train(starts, search.trainer.effort.iterations // 2, MODERATE)
    log.info("Best linear state-space model: %s", best_of(models).describe())
    return [model for model in ranked(models) if np.isfinite(model.score)]


def shortened(search: Search, training: Training) -> Training | None:
    """With a quarter taken off the dead times that may move: the inputs', or else the outputs'."""
    ports = training.ports
    shorter = np.isnan(search.stated) & (ports.delays > 0)
    shorter[len(ports.inputs) :] &= not shorter[: len(ports.inputs)].any()
    cut = np.minimum(np.ceil(ports.delays / 4), _MOST_CUT).astype(int)
    return training.with_delays(ports.delays - shorter * cut) if shorter.any() else None


def _rising_orders(search: Search, training: Training, orders: Sequence[int]) -> list[Candidate]:
    """Two orders at a time, until that no longer pays, or the budget is spent."""
    trainer, iterations = search.trainer, search.trainer.effort.iterations // 2
    limit = trainer.spent + _SHARE * trainer.effort.work
    subspaces, models = [Subspace(training, horizon) for horizon in _HORIZONS], list[Candidate]()
    highest = max(subspace.rank for subspace in subspaces)
    orders = sorted({min(order, highest) for order in orders})
    sure = max(_SURE_ORDER, least_order(search) + 2)
    for pair in (orders[i : i + 2] for i in range(0, len(orders), 2)):
        free, predictors, spent = [], [], trainer.spent
        for order in pair:
            options = [linear_start(search, training, subspace, order) for subspace in subspaces]
            predictors.append(_nearest(options))
            free.append(_nearest([replace(o, estimate=o.estimate.with_criterion(FREE_RUN)) for o in options]))
        trained = trainer.train([*free, *predictors], iterations, LOOSE, share=_SHARE)
        bases = [best_of(trained[i :: len(pair)]) for i in range(len(pair))]
        starts = [replace(base, estimate=base.estimate.with_criterion(BOX_JENKINS)) for base in bases]
        trained += trainer.train(starts, iterations, LOOSE, share=_SHARE)
        # An innovation form also gains from states that only model the noise, and those are not worth much time.
        costly = trainer.spent + _DEARER * (trainer.spent - spent) > limit
        new, old = (
            min((m.score for m in group if not (costly and m.estimate.one_step)), default=np.inf)
            for group in (trained, models)
        )
        models += trained
        idle = new > old - _PROGRESS
        if (idle and pair[-1] >= sure) or (trainer.spent > limit and pair[-1] >= least_order(search)):
            break
    return models


def _nearest(starts: list[Candidate]) -> Candidate:
    starts = [with_initial_states(start) for start in starts]
    return min(starts, key=lambda start: assess(start.estimate, start.training).log_error(TRAIN))


def linear_form(search: Search, decay: float = _DECAY) -> Form:
    sample = search.sample
    stiffness = _STIFFNESS * np.sqrt(sample.samples * len(sample.ports.outputs))
    return Form("linear", sample.typical_length, decay, stiffness, len(sample.ports.health), search.indirect)


def linear_start(
    search: Search, training: Training, subspace: Subspace, order: int, decay: float = _DECAY
) -> Candidate:
    """The subspace model of this order with its predictor's gain, untrained."""
    form = linear_form(search, decay)
    weights, gain = subspace.model(order, max(1 - (decay + 1) / form.horizon, _LEAST_RADIUS), search.indirect)
    return Candidate.start(
        NetworkStructure(weights, form, np.ones(len(gain))), weights.flatten(), training, gain=gain
    )
