"""Committees: the mean of many small networks, each trained without one fold.

A network that is far better on its training samples than on new ones is one draw of many, and its cross-validation
to first order is a poor guide. A committee is steadier, and its members are really fitted without the fold that
scores them.
"""

from dataclasses import replace

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import HELD_OUT, TRAIN
from lumen_id.fitting._data._training import RACE_FOLDS, Training
from lumen_id.fitting._networks._average import mean_of
from lumen_id.fitting._networks._growth import whiten
from lumen_id.fitting._networks._nonlinear import (
    as_family,
    first_size,
    linear_bases,
    pays,
    refit_networks,
    widen,
)
from lumen_id.fitting._networks._structure import structure_of
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import fitted_disturbance, fold_errors, validation
from lumen_id.fitting._search._score import mean_squares
from lumen_id.fitting._search._search import Search
from lumen_id.fitting._search._trainer import OVERFIT
from lumen_id.models.internal import rollout

_OPTIMISM = 0.2  # of the best networks: with less, a mean has nothing to gain
_RECIPES = 3  # the best networks of the heats, whose orders, families and criteria the members take
_MAX_ORDER, _SHARE = 24, 0.6  # of the committee, and of a short record's budget
_SIZES = (1.0, 1.5)  # times that of a start
_FIT_WEIGHT = 4  # of a network's training error, against its disagreement with the others
_LEAST_LEFT = 0.35  # of the variance of a few members' errors, in that of the committee
# Members that overfit are on the steep part of their learning curve, and gain most from the fold that they lacked.
_LEARNING, _MOST_LEARNED = (
    0.6,
    1.2,
)  # the share of their optimism beyond `OVERFIT`, and the most of that to count
_QUORUM = 4  # members, with fewer of which a mean is no steadier than a network


def with_committee(search: Search, finalists: list[Candidate]) -> list[Candidate]:
    """The finalists, trained again. A committee stands in for those that overfit, if the budget buys one."""
    committee = None if search.order else _committee(search)
    if committee is None:
        return refit_networks(search, finalists)
    limit = OVERFIT if len(committee.members) >= _QUORUM else np.inf
    steady = [one for one in finalists if one.validation and one.validation.optimism < limit]
    return [*(refit_networks(search, steady[:2]) if steady else []), committee]


def _without(training: Training, fold: int) -> Training:
    return training.with_parts(
        np.where(s.fold == fold, HELD_OUT, s.part).astype(np.int8) for s in training.segments
    )


def _committee(search: Search) -> Candidate | None:
    assert search.heats is not None
    heats, trainer = search.heats, search.trainer
    networks = [
        (c, c.validation)
        for c in heats.entered
        if c.validation and not c.name and c.model.family in ("wiener", "hammerstein", "neural")
    ]
    networks = sorted(networks, key=lambda pair: pair[0].promise)[:_RECIPES]
    if (
        not networks
        or networks[0][1].optimism < _OPTIMISM
        or _QUORUM * networks[0][0].estimate.order > _MAX_ORDER
    ):
        return None
    if not pays(heats, [network for network, _ in networks]):
        return None
    iterations = 3 * trainer.effort.iterations // 2
    share = _SHARE * trainer.effort.least_work / trainer.effort.work
    count = RACE_FOLDS * max(1, trainer.effort.starts // 4)
    starts = [_member(search, [network for network, _ in networks], i) for i in range(count)]
    if trainer.affordable(starts, iterations, share) < iterations // 2:
        return None
    trained = trainer.train(starts, iterations, share=share, scored=False)
    with np.errstate(all="ignore"):
        return _assembled(search, trained, np.arange(len(trained)) % RACE_FOLDS)


def _member(search: Search, recipes: list[Candidate], i: int) -> Candidate:
    assert search.heats is not None
    like = recipes[(i + i // RACE_FOLDS) % len(recipes)].estimate
    base = min(
        linear_bases(search.heats, like.criterion, like.structure.integrates),
        key=lambda base: abs(base.estimate.order - like.order),
    )
    size = search.hidden or _SIZES[i // len(recipes) % len(_SIZES)] * first_size(search.sample)
    start = widen(search, as_family(base.on_all(search.sample), structure_of(like).form.family), size)
    return Candidate(start.estimate.with_criterion(like.criterion), _without(start.training, i % RACE_FOLDS))


def _sound(network: Candidate) -> bool:
    return bool(network.stable) and network.unsettled is None


def _assembled(search: Search, trained: list[Candidate], folds: np.ndarray) -> Candidate | None:
    """Each fold is scored by the members that left it out.

    They are chosen without a look at it: by their training error, and by how far they stray from the others.
    """
    if len(sound := [i for i, one in enumerate(trained) if _sound(one)]) < 2:
        return None
    fits = {i: fitted_disturbance(trained[i].estimate, trained[i].training) for i in sound}
    seen = {i: np.concatenate([s.part == TRAIN for s in trained[i].training.segments]) for i in sound}
    responses = _responses([trained[i] for i in sound])
    strays = np.mean((responses - np.median(responses, axis=0)) ** 2, axis=1)
    variances = np.array([mean_squares(fits[i][1][seen[i]]) for i in sound])
    order = [sound[i] for i in np.argsort(np.log(_FIT_WEIGHT * variances + strays).mean(axis=1))]
    room = sum(np.cumsum([trained[i].estimate.order for i in order]) <= _MAX_ORDER)
    chosen = order[: np.clip(room, 2, 1 + len(order) // 2)]
    training = replace(trained[chosen[0]].training, segments=search.sample.segments).with_known_past()
    errors = np.full((3, *fits[chosen[0]][1].shape), np.nan)
    marks = np.concatenate([segment.fold for segment in training.segments])
    scatter = np.zeros(len(marks))
    for fold in range(RACE_FOLDS):
        own = [i for i in chosen if folds[i] == fold] or [i for i in order if folds[i] == fold][:1]
        if not own:
            own = [i for i in np.flatnonzero(folds == fold) if not trained[i].estimate.diverged][:1]
            fits |= {i: fitted_disturbance(trained[i].estimate, trained[i].training) for i in own}
        if not own:
            return None
        found = [fold_errors(trained[i].estimate, trained[i].training, fold, fits[i][0]) for i in own]
        errors[:, marks == fold] = np.mean(found, axis=0)
        scatter[marks == fold] = 1 / len(own) - 1 / len(chosen)
    # The mean of all members has less of their scatter than that of the few which score a fold.
    removed = scatter[marks >= 0].mean() * responses[np.isin(sound, chosen)].var(axis=0).mean(axis=0)
    errors[[0, 2]] *= np.sqrt(np.clip(1 - removed / (mean_squares(errors[0]) + 1e-12), _LEAST_LEFT, 1))
    members = [Candidate(whiten(trained[i].estimate, training), training) for i in chosen]
    refits = search.trainer.train(members, search.trainer.effort.iterations // 3, scored=False)
    members = [new if _sound(new) else old for old, new in zip(members, refits, strict=True)]
    fitted, weight = np.mean([fits[i][1] for i in chosen], axis=0), search.trainer.one_step_weight
    known = validation(errors, fitted, training, weight, None)
    beyond = float(np.clip(known.optimism - OVERFIT, 0.0, _MOST_LEARNED))
    gain = _LEARNING * (1 - weight) * beyond * (len(members) >= _QUORUM)
    shares = np.full((len(members), len(training.ports.outputs)), 1 / len(members))
    if committee := mean_of(members, shares, replace(known, hedge=-gain)):
        log.info("Committee: %s", committee.describe())
    return committee


def _responses(networks: list[Candidate]) -> np.ndarray:
    """Each network's free run on inputs that are like those of the data, but new."""
    training, estimates = networks[0].training, [network.estimate for network in networks]
    inputs = np.concatenate([segment.inputs for segment in training.segments], dtype=np.float64)
    inputs = np.concatenate([inputs[::-1], np.roll(inputs, len(inputs) // 3, axis=0)])
    responses = np.empty((len(networks), len(inputs), len(training.ports.outputs)))
    for estimate, response in zip(estimates, responses, strict=True):
        rollout(estimate.kernel, estimate.initial_states[0].copy(), inputs, response)
    return responses
