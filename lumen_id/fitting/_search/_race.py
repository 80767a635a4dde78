"""The race: candidates are scored without the test samples, and the finalists again with them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._networks._average import averaged
from lumen_id.fitting._search._candidates import Candidate, best_of, ranked
from lumen_id.fitting._search._search import CandidateKind, Search

_ALIKE = 0.5  # standard errors within which the folds do not tell two candidates apart
_CONTENDING, _MARGIN = 2.0, 0.05  # standard errors, and a further share of the score, that a finalist may lie behind
_FINALISTS, _PER_KIND = 12, 4
DEBUG = []


class Entry(NamedTuple):
    kind: CandidateKind | None
    candidate: Candidate


class Standing(NamedTuple):
    """The winner and its kind, the best of the others, and all that were scored."""

    kind: CandidateKind | None
    winner: Candidate
    runner_up: Candidate | None
    entries: list[Entry]


def _standing(search: Search, entries: list[Entry]) -> Standing:
    """Among the candidates that the folds cannot tell from the best, the simplest wins.

    One that settles under every input counts as simpler than one that does not.
    """
    if not (entries := [entry for entry in entries if np.isfinite(entry.candidate.score)]):
        raise LumenError("No stable model follows these runs. Check that the inputs drive the outputs.")
    field = [entry.candidate for entry in entries]
    mean = None if search.order or search.hidden or search.family == "ensemble" else averaged(field)
    if mean and search.family in (None, mean.model.family):
        field.append(mean)
    best = best_of(field)
    alike = [candidate for candidate in field if not candidate.behind(best, _ALIKE)]
    winner = min(alike, key=lambda c: (c.unsettled is not None, c.complexity, c.score))
    others = [c for c in ranked(field) if c.title() != winner.title()]
    kind = next((entry.kind for entry in entries if entry.candidate is winner), None)
    DEBUG.append((field, winner))
    return Standing(kind, winner, next(iter(others), None), entries)


def heats(kinds: Sequence[CandidateKind], search: Search) -> Standing:
    """Each kind takes its turn on ``search.sample``, whose test samples none of this looks at."""
    entries = []
    for kind in kinds:
        trained = kind.train(search, starts) if (starts := kind.propose(search)) else []
        search.entered.extend(trained)
        entries += [Entry(kind, candidate) for candidate in trained]
    return _standing(search, entries)


def final(kinds: Sequence[CandidateKind], search: Search, heat: Standing) -> Standing:
    """The candidates that may still win are trained and scored again, with the test samples among the folds."""
    whole = search.sample.with_parts(np.full(len(s), TRAIN, np.int8) for s in search.sample.segments)
    search, entries = replace(search, sample=whole.with_known_past().with_folds()), []
    chosen = [heat.winner, *heat.winner.members]
    best = best_of(entry.candidate for entry in heat.entries)
    for kind in kinds:
        own = ranked(entry.candidate for entry in heat.entries if entry.kind is kind)
        near = [c for c in own if not c.behind(best, _CONTENDING, _MARGIN)][:_PER_KIND]
        finalists = [c for c in own if any(c is other for other in (*chosen, *near))]
        trained = kind.refit(search, finalists) if finalists else []
        search.entered.extend(trained)
        entries += [Entry(kind, candidate) for candidate in trained]
    return _standing(search, entries)
