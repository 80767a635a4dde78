"""Which of the scored candidates wins."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.fitting._networks._average import averaged
from lumen_id.fitting._optimiser._estimate import BOX_JENKINS
from lumen_id.fitting._search._candidates import Candidate, best_of, ranked
from lumen_id.fitting._search._search import CandidateKind, Search

_ALIKE, _CLEAR, _DECISIVE = 0.5, 1.0, 2.0  # standard errors of a lead
_MOST_FORGONE = 0.02  # of the score, for the sake of a simpler model
_FOR_EQUILIBRIUM = 0.5  # likewise, for a model that has an equilibrium, without which the verdict is poor
# Kinds of model that the others must beat decisively, and by a margin.
_PLAINER: tuple[tuple[Callable[[Candidate], bool], float], ...] = (
    (lambda c: not c.lingers, _MOST_FORGONE),
    (lambda c: not c.lingers or c.estimate.structure.integrates, _MOST_FORGONE),
    (lambda c: c.estimate.structure.integrates or c.unsettled is None, _FOR_EQUILIBRIUM),
)


class Entry(NamedTuple):
    kind: CandidateKind
    candidate: Candidate


class Standing(NamedTuple):
    """The winner and its kind, the best of the others, all that were scored, and if the winner is `_sufficient`."""

    kind: CandidateKind | None
    winner: Candidate
    runner_up: Candidate | None
    entries: list[Entry]
    sufficient: bool


def _sufficient(field: list[Candidate], best: Candidate | None) -> Candidate | None:
    """The simplest model whose own noise model explains its errors as well as any candidate can, if there is one.

    A better free run than this model's comes from a disturbance that happens to follow the inputs, unless ``best``
    has a clear lead.
    """
    scores = {id(c): c.validation.score.one_step for c in field if c.validation and c.stable}
    likeliest = min(scores.values(), key=lambda score: score.value, default=None)

    def suffices(candidate: Candidate) -> bool:
        own, known = scores.get(id(candidate)), candidate.validation
        if not (likeliest and own and known and _linear(candidate)) or candidate.name:
            return False
        if not (unstable := candidate.estimate.structure.unstable) and candidate.estimate.one_step:
            return False
        chance = min(_DECISIVE * own.standard_error(likeliest), _MOST_FORGONE)
        beaten = best is not None and candidate.behind(best, _CLEAR, known.hedge + _MOST_FORGONE)
        return (
            own.value <= likeliest.value + chance
            and not beaten
            and (unstable or known.white(candidate.training.folds))
        )

    return min(filter(suffices, field), key=lambda c: (c.complexity, scores[id(c)].value), default=None)


def _curved(candidate: Candidate) -> bool:
    return candidate.model.family in ("wiener", "hammerstein", "neural", "narx")


def _linear(candidate: Candidate) -> bool:
    return candidate.model.family in ("linear", "process")


def standing(search: Search, entries: list[Entry], heat: Standing | None = None) -> Standing:
    """Among the candidates that the folds cannot tell from the best, the simplest wins.

    One that does not settle within the data must lead decisively, and so must a slow mode to beat an integrator.
    """
    if not (entries := [entry for entry in entries if np.isfinite(entry.candidate.score)]):
        raise LumenError("No stable model follows these runs. Check that the inputs drive the outputs.")
    field = eligible = [entry.candidate for entry in entries]
    for plainer, margin in _PLAINER:
        rival = next(filter(plainer, ranked(eligible)), None)
        if rival and not any(rival.behind(c, _DECISIVE, margin) for c in eligible):
            eligible = list(filter(plainer, eligible))
    single = search.order or search.hidden or search.family == "ensemble"
    mean = None if single or best_of(eligible).estimate.structure.integrates else averaged(field)
    if mean and search.family in (None, mean.model.family):
        field, eligible = [*field, mean], [*eligible, mean]
    best = best_of(eligible)
    alike = [c for c in eligible if not c.behind(best, _ALIKE) and c.score <= best.score + _MOST_FORGONE]
    winner = min(alike, key=lambda candidate: (_curved(candidate), candidate.complexity, candidate.score))
    # No lead counts under feedback, where the disturbance does follow the inputs, or if the ``heat`` did not show it.
    leader = None if search.feedback.found or (heat and heat.sufficient) else best
    simple = _sufficient([*eligible, *(c for c in field if c.estimate.structure.unstable)], leader)
    if simple and (
        simple.complexity <= winner.complexity or simple.estimate.structure.unstable or _curved(winner)
    ):
        winner = simple
    others = [c for c in ranked(field) if c.title() != winner.title()]
    kind = next((entry.kind for entry in entries if entry.candidate is winner), None)
    return Standing(kind, winner, next(iter(others), None), entries, winner is simple)


def plainest(heat: Standing) -> list[Candidate]:
    """The simplest Box-Jenkins model that may yet prove `_sufficient`."""
    pairs = [(c, c.validation.score.one_step.value) for _, c in heat.entries if c.validation]
    least = min(value for _, value in pairs)
    near = [
        c
        for c, value in pairs
        if c.estimate.criterion == BOX_JENKINS and _linear(c) and value < least + 2 * _MOST_FORGONE
    ]
    return sorted(near, key=lambda candidate: candidate.complexity)[:1]
