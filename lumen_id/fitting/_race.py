"""The race: candidates are scored without the test samples, and the finalists again with them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._choice import Entry, Standing, plainest, standing
from lumen_id.fitting._data._representatives import MOST_RACED, representatives
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._average import mean_of
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._readout import Readout
from lumen_id.fitting._search._candidates import Candidate, best_of, ranked
from lumen_id.fitting._search._report import finished_model
from lumen_id.fitting._search._search import CandidateKind, Search
from lumen_id.models import Model

# What a finalist may lie behind the leader: standard errors, and a further share of the score.
_CONTENDING, _MARGIN = 1.0, 0.1
_OUTSIDER = 0.7  # that share for the best of each kind
_PER_KIND = 3


def _heats(kinds: Sequence[CandidateKind], search: Search) -> Standing:
    """Each kind takes its turn on ``search.sample``, whose test samples none of this looks at."""
    entries = []
    for kind in kinds:
        trained = kind.train(search, starts) if (starts := kind.propose(search)) else []
        search.entered.extend(trained)
        entries += [Entry(kind, candidate) for candidate in trained]
    return standing(search, entries)


def _final(kinds: Sequence[CandidateKind], search: Search, heat: Standing) -> Standing:
    """The candidates that may still win are trained and scored again, with the test samples among the folds."""
    whole = search.sample.with_parts(np.full(len(s), TRAIN, np.int8) for s in search.sample.segments)
    search, entries = replace(search, sample=whole.with_known_past().with_folds(), heats=search), []
    chosen = [heat.winner, *heat.winner.members, *plainest(heat)]
    best = best_of(entry.candidate for entry in heat.entries)
    for kind in kinds:
        own = ranked(entry.candidate for entry in heat.entries if entry.kind is kind)
        near = [c for c in own[:1] if not c.behind(best, _CONTENDING, _OUTSIDER)]
        near += [c for c in own[1:_PER_KIND] if not c.behind(best, _CONTENDING, _MARGIN)]
        finalists = [c for c in own if any(c is other for other in (*chosen, *near))][: _PER_KIND + 1]
        trained = kind.refit(search, finalists) if finalists or kind.always else []
        search.entered.extend(trained)
        entries += [Entry(kind, candidate) for candidate in trained]
    return standing(search, entries, heat)


def race(kinds: Sequence[CandidateKind], search: Search, training: Training) -> Model:
    """The heats give the error figure, and the final gives the model."""
    if model := _race_of_representatives(kinds, search, training):
        return model
    heat, last, winner = _winners(kinds, search, training)
    model = finished_model(winner, heat.winner, last.sufficient, **_notes(search, last))
    return last.kind.finish(search, winner, model) if last.kind else model


def _winners(
    kinds: Sequence[CandidateKind], search: Search, training: Training
) -> tuple[Standing, Standing, Candidate]:
    """The standings of the heats and of the final, and the latter's winner on all of ``training``."""
    heat = _heats(kinds, search)
    last = _final(kinds, search, heat)
    longer = training.samples > search.sample.samples
    return heat, last, _on_all(search, last.winner, training) if longer else last.winner


def _notes(search: Search, last: Standing) -> dict[str, Any]:
    runner_up = last.runner_up.title() if last.runner_up else ""
    return {"feedback": search.feedback.found, "winner": last.winner.title(), "runner_up": runner_up}


def _race_of_representatives(
    kinds: Sequence[CandidateKind], search: Search, training: Training
) -> Model | None:
    """Of many outputs a few race, and the others are regressed on the winner's free run, if it has one."""
    sample, kinds = search.sample, [kind for kind in kinds if kind.network]
    if len(sample.ports.outputs) <= MOST_RACED or not kinds:
        return None
    raced = representatives(sample)
    names = [sample.ports.outputs[j].name for j in raced]
    log.info("Racing on %s. The other outputs are regressed on those.", ", ".join(names))
    stated = search.stated[np.r_[: len(sample.ports.inputs), len(sample.ports.inputs) + raced]]
    few = replace(search, sample=sample.with_outputs(raced), stated=stated, auxiliary=None)
    heat, last, winner = _winners(kinds, few, training.with_outputs(raced))
    if winner.estimate.structure.unstable or heat.winner.estimate.structure.unstable:
        return None
    readout = Readout(replace(training, ports=sample.ports), raced)
    final, tested = (readout.completed(search, one) for one in (winner, heat.winner))
    return finished_model(final, tested, raced=names, **_notes(search, last))


def _on_all(search: Search, winner: Candidate, training: Training) -> Candidate:
    """The winner of a long record's sample, trained on all of it."""
    if winner.shares is not None and winner.validation:
        members = [_on_all(search, member, training) for member in winner.members]
        return mean_of(members, winner.shares, winner.validation) or winner
    if not winner.estimate.structure.free.any():
        return with_initial_states(winner.on_all(training))
    return replace(search.trainer.refit(winner, training), validation=winner.validation)
