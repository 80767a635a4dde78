"""Short records: the mean of several small networks.

A thousand samples cannot say which of two networks is better, and each extrapolates in its own way. Their
mean is steadier than any of them, and is itself a network, with their states side by side.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from lumen_id._progress import log
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._optimiser import assess
from lumen_id.fitting._optimiser._passes import TRAIN
from lumen_id.fitting._search._candidates import Candidate, best_of, on_all
from lumen_id.fitting._search._growth import weights_of, whiten, with_weights
from lumen_id.fitting._search._search import Search
from lumen_id.models.internal import Weights, rollout

MAX_ORDER = 24


def fit_committee(
    search: Search, linear: Sequence[Candidate], training: Training
) -> tuple[Candidate, Candidate]:
    """The best single network on the held-out data, and the committee trained on all of ``training``."""
    trials, iterations = search.trials, 2 * search.trials.effort.iterations
    scouts = [search.widen(start, search.hidden or size) for start in linear for size in (4, 7)]
    scouts = trials.train(scouts, trials.affordable(scouts, iterations, 0.2))
    promise = [scouts[2 * i].score + scouts[2 * i + 1].score for i in range(len(linear))]
    starts = [on_all(linear[i], training) for i in np.argsort(promise)[:3]]
    starts = trials.train(starts, iterations // 4, 1e-3)
    field = [
        search.widen(starts[i % len(starts)], search.hidden or 4 + i % 4)
        for i in range(4 * trials.effort.starts)
    ]
    field = trials.train(field, trials.affordable(field, iterations, 0.5))
    field = [member for member in field if member.stable] or [best_of(field)]
    field = [member for member in field if member.unsettled() is None] or field

    members: list[Candidate] = []
    order = 0
    for i in np.argsort(_risks(field))[: trials.effort.starts]:
        order += field[i].estimate.starts.shape[1]
        if not members or order <= MAX_ORDER:
            members.append(field[i])
    log.info("The record is short, so the model is the mean of %d networks.", len(members))
    return best_of(scouts), _merge(members)


def _risks(field: Sequence[Candidate]) -> np.ndarray:
    """Each network's training error, joined with how far it strays from the others on inputs that are new."""
    inputs = np.concatenate([record.inputs for record in field[0].training.records], dtype=np.float64)
    inputs = np.concatenate([inputs[::-1], np.roll(inputs, len(inputs) // 3, axis=0)])
    responses = np.empty((len(field), len(inputs), len(field[0].training.ports.outputs)))
    for member, response in zip(field, responses, strict=True):
        estimate = member.estimate
        rollout(estimate.structure.kernel(estimate.parameters), estimate.starts[0].copy(), inputs, response)
    strays = np.mean((responses - np.median(responses, axis=0)) ** 2, axis=1)
    return np.log(4 * np.array([member.estimate.variances(TRAIN) for member in field]) + strays).mean(axis=1)


def _merge(members: Sequence[Candidate]) -> Candidate:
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
    merged = replace(merged, starts=np.hstack([estimate.starts for estimate in estimates]))
    return Candidate(assess(merged, members[0].training), members[0].training)
