"""The mean of several candidates.

Where the folds cannot say which model is better, each errs in its own way, and their mean is steadier than any of
them. It is itself a network, with their states side by side.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from lumen_id.fitting._networks._structure import Form, NetworkStructure
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate, ranked
from lumen_id.fitting._search._cross_validation import DEVIATIONS
from lumen_id.fitting._search._score import CrossValidation, HeldOutErrors, Score
from lumen_id.models import Network
from lumen_id.models.internal import Weights

MAX_ORDER = 32  # of the mean
_NEAR, _MARGIN = 1.0, 0.05  # standard errors, and a further share of the score, that a member may lie behind
_MOST_MEMBERS, _TRIED = 8, 16


def _validation(members: Sequence[Candidate]) -> CrossValidation:
    known = [member.validation for member in members if member.validation]
    errors = HeldOutErrors(*np.mean([one.errors for one in known], axis=0))
    score = Score.of(errors, members[0].training.folds, known[0].score.weight)
    means = (sum(getattr(one, name) for one in known) / len(known) for name in ("excess", "fitted", "hedge"))
    return CrossValidation(errors, score, None, *means)


def weights_of_model(member: Candidate) -> Weights:
    assert isinstance(member.model, Network)
    return member.model.weights


def averaged(field: Sequence[Candidate]) -> Candidate | None:
    """The best network and those that improve on it as they join in the order of their scores, if any do."""
    usable = [c for c in ranked(field) if c.stable and np.isfinite(c.score) and isinstance(c.model, Network)]
    usable = [c for c in usable[:_TRIED] if c.unsettled is None and not c.behind(usable[0], _NEAR, _MARGIN)]
    if not usable:
        return None
    members, best = usable[:1], _validation(usable[:1])
    for other in usable[1:]:
        alike = np.array_equal(other.training.ports.delays, members[0].training.ports.delays)
        fits = alike and sum(member.estimate.order for member in [*members, other]) <= MAX_ORDER
        if (
            fits
            and (joined := _validation([*members, other])).score.value + joined.hedge
            < best.score.value + best.hedge
        ):
            members, best = [*members, other], joined
        if len(members) == _MOST_MEMBERS:
            break
    return (
        replace(mean_of(members), validation=replace(best, deviations=_deviations(members)))
        if members[1:]
        else None
    )


def side_by_side(parts: Sequence[Weights], shares: np.ndarray) -> Weights:
    def stacked(name: str) -> np.ndarray:
        """Rows that read each member's own state, and the inputs that all share."""
        own, shared = zip(*(np.hsplit(part.blocks[name], [len(part.f)]) for part in parts), strict=True)
        return np.hstack([block_diag(*own), np.vstack(shared)])

    return Weights(
        f=stacked("f"),
        wf=block_diag(*(part.wf for part in parts)),
        vf=stacked("vf"),
        h=np.average(np.split(stacked("h"), len(parts)), axis=0, weights=shares),
        wh=np.hstack([share * part.wh for part, share in zip(parts, shares / shares.sum(), strict=True)]),
        vh=stacked("vh"),
    )


def _deviations(members: Sequence[Candidate]) -> np.ndarray:
    parts, even = list(map(weights_of_model, members)), np.ones(len(members))
    own = np.hstack([member.validation.deviations for member in members if member.validation])  # type: ignore[misc]
    ends = np.cumsum([part.flatten().size for part in parts])
    rows = [
        [part.unflatten(change) for part, change in zip(parts, np.split(row, ends), strict=False)]
        for row in own
    ]
    return np.array([side_by_side(row, even).flatten() for row in rows]) + disagreement(members, 1.0)


def disagreement(members: Sequence[Candidate], spread: float) -> np.ndarray:
    """Deviations of the members' shares in their mean, which move it by ``spread`` of their standard error."""
    parts, even = list(map(weights_of_model, members)), np.ones(len(members))
    draws = spread * np.random.default_rng(0).normal(size=(DEVIATIONS, len(parts))) / np.sqrt(DEVIATIONS)
    moved = [side_by_side(parts, even + draw - draw.mean()).flatten() for draw in draws]
    return np.array(moved) - side_by_side(parts, even).flatten()


def mean_of(members: Sequence[Candidate]) -> Candidate:
    weights, training = (
        side_by_side(list(map(weights_of_model, members)), np.ones(len(members))),
        members[0].training,
    )
    structure = NetworkStructure(weights, Form("neural", training.typical_length), np.ones(len(weights.f)))
    states = np.hstack([member.estimate.initial_states for member in members])
    training = training.with_segments(replace(segment, at_rest=False) for segment in training.segments)
    start = Candidate.start(structure, weights.flatten(), training, initial_states=states)
    single = [part for member in members for part in member.members or [member]]
    kinds = Counter(part.name.partition(" model")[0] or part.model.family for part in single)
    name = f"mean of {len(single)} models ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})"
    size = sum(member.complexity for member in members)
    return Candidate(assess(start.estimate, training), training, name=name, size=size, members=tuple(members))
