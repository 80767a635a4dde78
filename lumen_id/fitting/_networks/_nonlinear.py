"""A single network: random starts on linear models, thinned by successive halving, and the winner grown."""

from dataclasses import replace
from functools import partial

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks import _rules as rules
from lumen_id.fitting._networks._growth import add_state, add_units, anchor, whiten
from lumen_id.fitting._networks._linear import linear_models, linear_start
from lumen_id.fitting._networks._structure import HEALTH_SHARE, structure_of, weights_of, with_weights
from lumen_id.fitting._networks._subspace import HORIZON, Subspace
from lumen_id.fitting._optimiser._estimate import Estimate, assess
from lumen_id.fitting._search._candidates import Candidate, best_of, ranked
from lumen_id.fitting._search._report import finished_model
from lumen_id.fitting._search._search import Search
from lumen_id.fitting._search._trainer import ROUND_SHARE
from lumen_id.models import Model

# Hidden units in the state and in the output equation, per unit of size.
_UNITS = {"linear": (0.0, 0.0), "wiener": (0.0, 1.0), "hammerstein": (1.0, 0.0), "neural": (1.0, 0.5)}
_UNITS["ensemble"] = _UNITS["neural"]
_ROOT_SAMPLES_PER_UNIT, _BASE_SIZE, _LARGEST_START = 8, 5, 16  # bounds on the first size
_BASES = (1, 0, 2, 1, 0, 2)  # the linear model that each start is built on
_GROWTH, _LEAST_GROWTH = 0.35, 2  # of the size in a round
_MAX_PARAMETERS = 4000
_LAGS_PER_RUN, _FASTEST_LAG, _SLOWEST_LAG = 10, 2, 100  # bounds on an added state's time constant
_LINEAR_MARGIN = 0.002  # of the score: what hidden units must bring
_REGRESSIONS, _REGRESSION_HORIZONS = 3, (4, HORIZON)
_REGRESSION_SIZE, _REGRESSION_PRIOR = 1.5, 0.16  # times that of other starts; a hidden weight's spread
_BLENDS = (1.0, 0.9, 0.7, 0.4, 0.0)  # shares of the regression's nonlinear part that are tried in a free run


def _units(search: Search, size: float) -> list[int]:
    return [int(np.ceil(share * size)) for share in _UNITS[search.family]]


def widen(search: Search, candidate: Candidate, size: float) -> Candidate:
    """The same model with further hidden units."""
    estimate = whiten(assess(candidate.estimate, candidate.training), candidate.training)
    estimate = add_units(estimate, _units(search, size), search.trainer.random)
    return replace(candidate, estimate=anchor(estimate, candidate.training))


def network_starts(search: Search) -> list[Candidate]:
    trainer, effort, sample = search.trainer, search.trainer.effort, search.sample
    linear, channels = search.once(linear_models)[: max(_BASES) + 1], len(sample.ports.delays)
    size = min(np.sqrt(sample.samples) / _ROOT_SAMPLES_PER_UNIT, _BASE_SIZE + channels / 2, _LARGEST_START)
    bases = [linear[i % len(linear)] for i in _BASES]
    if not structure_of(linear[0].estimate).form.integrators:
        # Fitting bends a linear model's states to mimic the curvature. The subspace ones stay physical.
        subspace = Subspace(sample)
        bases[::2] = [linear_start(search, subspace, base.estimate.order) for base in bases[::2]]
    starts = [widen(search, bases[i % len(bases)], search.hidden or size) for i in range(effort.starts)]
    while len(starts) > 2 and trainer.affordable(starts, effort.iterations) < effort.iterations / 2:
        starts = starts[:-2]
    if not rules.takes_regression_starts(search, linear[0]):
        return starts
    # These begin so far ahead that one ordinary start is enough, in case they all fail.
    count, size = min(len(starts), _REGRESSIONS), search.hidden or _REGRESSION_SIZE * size
    return starts[: len(starts) > 2] + _regression_starts(search, linear, count, size)


def _regression_starts(search: Search, linear: list[Candidate], count: int, size: float) -> list[Candidate]:
    """Networks fitted to the subspace states one step at a time, which is far easier than in a free run."""
    sample, outputs, tasks = search.sample, len(search.sample.ports.outputs), []
    subspaces = [Subspace(sample.without_held_out(), horizon) for horizon in _REGRESSION_HORIZONS]
    orders = sorted((model.estimate.order for model in linear), key=lambda n: abs(n - outputs))
    for i in range(count):
        start = linear_start(search, subspace := subspaces[i % 2], orders[i // 2 % len(orders)]).estimate
        tasks.append((subspace, add_units(start, _units(search, size), search.trainer.random)))
    return list(search.trainer.workers.map(partial(_regress, sample), tasks, compiled=True))


def _regress(training: Training, task: tuple[Subspace, Estimate]) -> Candidate:
    """One-step errors can add up in a free run. So the state's hidden units act only as far as that helps."""
    subspace, start = task
    plain = weights_of(start)
    spread = np.full(plain.f.shape[1], _REGRESSION_PRIOR)
    spread[-1 - structure_of(start).form.health : -1] *= HEALTH_SHARE
    bent = subspace.network(plain, spread)
    blends = (replace(bent, f=plain.f + share * (bent.f - plain.f), wf=share * bent.wf) for share in _BLENDS)
    best = min((assess(with_weights(start, w), training) for w in blends), key=lambda e: e.log_error(TRAIN))
    return Candidate(anchor(whiten(best, training), training), training)


def train_networks(search: Search, starts: list[Candidate]) -> list[Candidate]:
    """Drop the worse half after each round, and grow the winner. A linear model that is as good replaces it."""
    while len(starts) > 1:
        iterations = search.trainer.effort.iterations * (2 if len(starts) > 2 else 3) // 3
        starts = ranked(search.trainer.train(starts, iterations, share=ROUND_SHARE))
        log.info("Best of %d starts: %s", len(starts), starts[0].describe())
        starts = starts[: 1 if len(starts) == 2 else max(2, len(starts) // 4 * 2)]
    [best], linear = grow(search, [starts[0].release_moving()]), best_of(search.once(linear_models))
    if search.hidden or best.score < linear.score - _LINEAR_MARGIN:
        return [best]
    log.info("Hidden units bring nothing on held-out data, so the model stays linear.")
    return [linear]


def grow(search: Search, models: list[Candidate]) -> list[Candidate]:
    """Add units and states, and shorten dead times, for as long as the score falls."""
    trainer, changes = search.trainer, partial(_changes, search)
    return [trainer.grow(model, changes, trainer.effort.iterations, ROUND_SHARE) for model in models]


def _changes(search: Search, best: Candidate, failures: int) -> list[Candidate]:
    weights, ports, random = weights_of(best.estimate), best.training.ports, search.trainer.random
    size = 0 if search.hidden else max(_LEAST_GROWTH, _GROWTH * max(len(weights.vf), len(weights.vh)))
    wider, deeper = widen(search, best, size), best
    if not search.order:
        slowest = np.clip(best.training.typical_length / _LAGS_PER_RUN, _FASTEST_LAG, _SLOWEST_LAG)
        pole = np.exp(-1 / slowest ** random.uniform())
        deeper = replace(best, estimate=add_state(best.estimate, pole, random))
    deeper, shorter = widen(search, deeper, size / 2), search.movable & (ports.delays > 0)
    if failures and shorter.any():
        # A slow response looks later than it is, so the first estimate errs on the long side: take off a quarter.
        shorter[len(ports.inputs) :] &= not shorter[: len(ports.inputs)].any()
        delays = ports.delays - shorter * np.ceil(ports.delays / 4).astype(int)
        deeper = replace(deeper, training=best.training.with_delays(delays))
    return [change for change in (wider, deeper) if len(change.estimate.parameters) <= _MAX_PARAMETERS]


def refit(search: Search, best: Candidate) -> Candidate:
    final = search.trainer.refit(best, search.training)
    return replace(final, estimate=whiten(final.estimate, final.training))


def finish(search: Search, trained: list[Candidate]) -> Model:
    return finished_model(refit(search, best := best_of(trained)), best)
