"""Networks that also learn the other logged sensors, which pin the states, and then forget them."""

from dataclasses import replace

import numpy as np

from lumen_id.fitting._checks._delays import first_responses, shared_delays
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._nonlinear import refit_networks, regression_starts
from lumen_id.fitting._networks._structure import weights_of, with_weights
from lumen_id.fitting._optimiser._disturbance import Disturbance
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate, best_of, by_promise
from lumen_id.fitting._search._search import CandidateKind, Search
from lumen_id.models import Channels
from lumen_id.models.internal import Weights

_SHARE, _TRAINING = 0.15, 0.3  # of the budget, and of that for the heats


def _joint(search: Search) -> Search:
    """The same search on the named outputs and then the auxiliary ones, of which only the former are scored."""
    assert search.auxiliary is not None
    pairs = zip(search.sample.segments, search.auxiliary.segments, strict=True)
    segments = tuple(
        replace(named, outputs=np.hstack([named.outputs, other.outputs])) for named, other in pairs
    )
    ports, others = search.sample.ports, search.auxiliary.ports.outputs
    sample = Training(
        replace(ports, outputs=Channels((*ports.outputs, *others))), segments, auxiliary=len(others)
    )
    return replace(search, sample=sample, stated=np.r_[search.stated, np.full(len(others), np.nan)])


def _named(search: Search, joint: Candidate) -> Candidate:
    """The candidate without its auxiliary outputs."""
    count, estimate = len(search.sample.ports.outputs), joint.estimate

    def cut(weights: Weights) -> Weights:
        return replace(weights, h=weights.h[:count], wh=weights.wh[:count])

    pairs = zip(search.sample.segments, joint.training.segments, strict=True)
    training = search.sample.with_segments(replace(s, outputs=own.outputs) for own, s in pairs)
    delays, commands = joint.training.ports.delays[: len(search.stated)].copy(), len(training.ports.commands)
    if np.isnan(search.stated).all():  # As for any other candidate, the inputs take what the outputs share.
        delays[:commands] += (shared := delays[-count:].min())
        delays[-count:] -= shared
    training = training.with_delays(delays)
    plain = replace(estimate, gain=np.empty((0, count)), disturbance=Disturbance.none())
    known, weights = joint.validation, weights_of(estimate)
    if known is not None and known.deviations is not None:
        known = replace(
            known, deviations=np.array([cut(weights.unflatten(row)).flatten() for row in known.deviations])
        )
    name = f"{joint.title()}, fitted with {joint.training.auxiliary} more sensors"
    estimate = assess(with_weights(plain, cut(weights)), training)
    return Candidate(estimate, training, joint.stable, known, name, source=joint)


def _propose(search: Search) -> list[Candidate]:
    """Only where hidden units pay, since a linear model's states need no pinning."""
    if search.auxiliary is None or not search.entered or search.family not in (None, "neural"):
        return []
    if (leader := best_of(search.entered)).model.family in (
        "linear",
        "process",
    ) or leader.estimate.structure.integrates:
        return []
    joint = _joint(search)
    onsets = first_responses(joint.sample, feedback=search.feedback.found) - 1
    sample = joint.sample.with_delays(shared_delays(joint.sample.ports, onsets, joint.stated))
    return regression_starts(joint, sample, leader.estimate.order)


def _train(search: Search, starts: list[Candidate]) -> list[Candidate]:
    joint = replace(_joint(search), trainer=search.trainer.share(_SHARE))
    best = by_promise(joint.trainer.train(starts, search.trainer.effort.iterations // 5))[:1]
    return [
        _named(search, network)
        for network in joint.trainer.train(best, search.trainer.effort.iterations, share=_TRAINING)
    ]


def _refit(search: Search, finalists: list[Candidate]) -> list[Candidate]:
    sources = [finalist.source for finalist in finalists if finalist.source]
    joint = replace(_joint(search), trainer=search.trainer.share(_SHARE))
    return [_named(search, network) for network in refit_networks(joint, sources)]


AUXILIARY = CandidateKind(_propose, _train, _refit)
