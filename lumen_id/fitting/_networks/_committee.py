"""Short records: the mean of several small networks.

A thousand samples cannot say which of two networks is better, and each extrapolates in its own way. Their
mean is steadier than any of them, and is itself a network, with their states side by side.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from lumen_id._progress import log
from lumen_id.fitting._networks._growth import whiten
from lumen_id.fitting._networks._linear import linear_models
from lumen_id.fitting._networks._nonlinear import widen
from lumen_id.fitting._networks._structure import weights_of, with_weights
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._optimiser._optimiser import LOOSE
from lumen_id.fitting._search._candidates import Candidate, best_of
from lumen_id.fitting._search._report import finished_model
from lumen_id.fitting._search._search import Search
from lumen_id.models import Model
from lumen_id.models.internal import Weights, rollout

_MAX_ORDER = 24  # of the whole committee
_SIZES = (4, 5, 6, 7)  # hidden units of a member
_BASES = 3  # linear models that the members are built on
_TRAINED_PER_MEMBER, _SHARE = 4, 0.5  # networks trained for each one kept, and their share of the budget
_FIT_WEIGHT = 4  # of a network's training error, against its disagreement with the others


def small_networks(search: Search) -> list[Candidate]:
    """A network of the least and of the largest size on each linear model."""
    sizes = (search.hidden or min(_SIZES), search.hidden or max(_SIZES))
    return [widen(search, linear, size) for linear in search.once(linear_models) for size in sizes]


def committee(search: Search, trained: list[Candidate]) -> Model:
    """Members on the orders where `small_networks` did best, trained on all data. It reports the best one's error."""
    trainer, linear = search.trainer, search.once(linear_models)
    promising = np.argsort(np.reshape([network.score for network in trained], (len(linear), -1)).sum(axis=1))
    bases = [linear[i].on_all(search.training) for i in promising[:_BASES]]
    bases = trainer.train(bases, trainer.effort.iterations // 2, LOOSE)
    networks = [
        widen(search, bases[i % len(bases)], search.hidden or _SIZES[i % len(_SIZES)])
        for i in range(_TRAINED_PER_MEMBER * trainer.effort.starts)
    ]
    networks = trainer.train(networks, 2 * trainer.effort.iterations, share=_SHARE)
    networks = [network for network in networks if network.stable] or [best_of(networks)]
    networks = [network for network in networks if network.unsettled() is None] or networks
    members = [networks[i] for i in np.argsort(_risks(networks))[: trainer.effort.starts]]
    members = members[: max(1, sum(np.cumsum([member.estimate.order for member in members]) <= _MAX_ORDER))]
    log.info("The record is short, so the model is the mean of %d networks.", len(members))
    return finished_model(_merge(members), best_of(trained))


def _risks(networks: list[Candidate]) -> np.ndarray:
    """Each network's training error, joined with how far it strays from the others on inputs that are new."""
    training, estimates = networks[0].training, [network.estimate for network in networks]
    inputs = np.concatenate([segment.inputs for segment in training.segments], dtype=np.float64)
    inputs = np.concatenate([inputs[::-1], np.roll(inputs, len(inputs) // 3, axis=0)])
    responses = np.empty((len(networks), len(inputs), len(training.ports.outputs)))
    for estimate, response in zip(estimates, responses, strict=True):
        rollout(estimate.kernel, estimate.initial_states[0].copy(), inputs, response)
    strays = np.mean((responses - np.median(responses, axis=0)) ** 2, axis=1)
    return np.log(_FIT_WEIGHT * np.array([one.variances() for one in estimates]) + strays).mean(axis=1)


def _merge(members: list[Candidate]) -> Candidate:
    estimates = [whiten(member.estimate, member.training) for member in members]
    parts = [weights_of(estimate) for estimate in estimates]

    def stacked(name: str) -> np.ndarray:
        """Rows that read each member's own state, and the inputs that all share."""
        own, shared = zip(*(np.hsplit(part.blocks[name], [len(part.f)]) for part in parts), strict=True)
        return np.hstack([block_diag(*own), np.vstack(shared)])

    weights = Weights(
        f=stacked("f"),
        wf=block_diag(*(part.wf for part in parts)),
        vf=stacked("vf"),
        h=np.mean(np.split(stacked("h"), len(parts)), axis=0),
        wh=np.hstack([part.wh for part in parts]) / len(parts),
        vh=stacked("vh"),
    )
    merged = with_weights(estimates[0], weights, np.ones(len(weights.f)))
    merged = replace(merged, initial_states=np.hstack([estimate.initial_states for estimate in estimates]))
    return Candidate(assess(merged, members[0].training), members[0].training)
