"""Networks that first learn all logged sensors, which pin the states, and are then tuned to the named ones."""

import copy
from dataclasses import replace

import numpy as np

from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._checks._delays import first_responses, shared_delays
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._growth import anchor
from lumen_id.fitting._networks._nonlinear import regression_starts
from lumen_id.fitting._networks._structure import weights_of, with_weights
from lumen_id.fitting._optimiser._disturbance import Disturbance
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate, best_of
from lumen_id.fitting._search._search import CandidateKind, Search
from lumen_id.fitting._search._trainer import ROUND_SHARE
from lumen_id.models import Channels

_SHARE, _TRAINING = 0.15, 0.3  # of the budget, and of that for the heats


def _joint(search: Search) -> Search:
    """The same search on the named outputs and then the auxiliary ones."""
    assert search.auxiliary is not None
    pairs = zip(search.sample.segments, search.auxiliary.segments, strict=True)
    segments = tuple(
        replace(named, outputs=np.hstack([named.outputs, other.outputs])) for named, other in pairs
    )
    ports, others = search.sample.ports, search.auxiliary.ports.outputs
    sample = Training(replace(ports, outputs=Channels((*ports.outputs, *others))), segments)
    return replace(search, sample=sample, stated=np.r_[search.stated, np.full(len(others), np.nan)])


def _named(search: Search, joint: Candidate) -> list[Candidate]:
    """The candidate without its auxiliary outputs: free to leave its weights, and with its states as they are."""
    count, estimate, weights = len(search.sample.ports.outputs), joint.estimate, weights_of(joint.estimate)
    pairs = zip(search.sample.segments, joint.training.segments, strict=True)
    training = search.sample.with_segments(replace(s, outputs=own.outputs) for own, s in pairs)
    delays, commands = joint.training.ports.delays[: len(search.stated)].copy(), len(training.ports.commands)
    if np.isnan(search.stated).all():  # As for any other candidate, the inputs take what the outputs share.
        delays[:commands] += (shared := delays[-count:].min())
        delays[-count:] -= shared
    training = training.with_delays(delays)
    plain = replace(estimate, gain=np.empty((0, count)), disturbance=Disturbance.none())
    named = with_weights(plain, replace(weights, h=weights.h[:count], wh=weights.wh[:count]))
    named = anchor(assess(named, training), training)
    structure = named.structure.with_prior(named.parameters, named.structure.precision)
    name = f"{structure.describe()}, started from {len(weights.h) - count} more sensors"
    pinned = copy.copy(structure)
    pinned.free = structure.free & (
        np.arange(len(structure.free)) >= weights.f.size + weights.wf.size + weights.vf.size
    )
    return [Candidate(replace(named, structure=one), training, name=name) for one in (structure, pinned)]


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
    trainer, iterations = search.trainer.share(_SHARE), search.trainer.effort.iterations
    starts = trainer.train(starts, iterations // 5, scored=False)
    best = min(starts, key=lambda start: start.estimate.log_error(TRAIN) + (not start.stable))
    [joint] = trainer.train([best], iterations, share=_TRAINING, scored=False, in_turn=True)
    return [] if joint.estimate.diverged else _tuned(search, _named(search, joint))


def _tuned(search: Search, starts: list[Candidate]) -> list[Candidate]:
    trained = search.trainer.train(starts, search.trainer.effort.iterations // 2, share=ROUND_SHARE)
    return [replace(new, name=old.name) for old, new in zip(starts, trained, strict=True)]


AUXILIARY = CandidateKind(
    _propose,
    _train,
    lambda search, finalists: _tuned(search, [one.on_all(search.sample) for one in finalists]),
)
