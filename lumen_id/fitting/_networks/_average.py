"""The weighted mean of several candidates.

Where the folds cannot say which model is better, each errs in its own way, and their mean is steadier than any of
them. It is itself a network: their states side by side, and then reduced to those that its response needs.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._networks._initial_states import with_initial_states
from lumen_id.fitting._networks._reduction import Projection, reduction
from lumen_id.fitting._networks._structure import Form, NetworkStructure
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate, ranked
from lumen_id.fitting._search._cross_validation import DEVIATIONS
from lumen_id.fitting._search._score import CrossValidation, HeldOutErrors, Score
from lumen_id.models import Network
from lumen_id.models.internal import Weights

MAX_ORDER = 32  # of the mean
_MOST_MEMBERS, _MOST_DELAY = 8, 40  # the latter in samples of all channels, by which two members may differ
# A member's share of an output is proportional to exp(-score / temperature). New data differ from the folds by more
# than chance, so the highest temperature is taken that costs no more than these standard errors and this score.
_TEMPERATURES, _ALIKE, _MOST_FORGONE = 0.15 / 2.0 ** np.arange(8), 2.0, 0.1
# Scores differ only by the errors that are not sensor noise. Where those are under this share, the temperature falls.
_MOSTLY_OWN = 0.5
_LEAST_SHARE = 0.03
_STEP = 1e-3  # of a deviation, for a finite difference


def _weights(member: Candidate) -> Weights:
    assert isinstance(member.model, Network)
    return member.model.weights


def _known(member: Candidate) -> CrossValidation:
    assert member.validation is not None
    return member.validation


def _validation(members: Sequence[Candidate], shares: np.ndarray) -> CrossValidation:
    known = list(map(_known, members))
    own = np.nan_to_num(
        [one.errors for one in known], nan=np.nan
    )  # finite, so that no share hides a divergence
    errors = HeldOutErrors(*np.einsum("mj,mktj->ktj", shares, own))
    score = Score.of(errors, members[0].training.folds, known[0].score.weight)
    excess, fitted, hedge = (
        sum(share * getattr(one, name) for share, one in zip(shares, known, strict=True))
        for name in ("excess", "fitted", "hedge")
    )
    return CrossValidation(errors, score, None, excess, fitted, float(np.mean(hedge)))


@np.errstate(all="ignore")
def averaged(field: Sequence[Candidate]) -> Candidate | None:
    """The mean of the stable networks by their scores, unless one takes all. It has the score of the best mean."""
    usable = [c for c in ranked(field) if c.stable and np.isfinite(c.score) and isinstance(c.model, Network)]
    usable = [c for c in usable[: 2 * _MOST_MEMBERS] if c.unsettled is None]
    delays = [c.training.ports.delays for c in usable]
    usable = [
        c for c, own in zip(usable, delays, strict=True) if np.abs(own - delays[0]).sum() <= _MOST_DELAY
    ]
    return _tempered(usable[:_MOST_MEMBERS])


def _tempered(usable: list[Candidate]) -> Candidate | None:
    if len(usable) < 2:
        return None
    scores, options = np.array([_known(c).score.typical + _known(c).hedge for c in usable]), []
    for temperature in np.outer(
        _TEMPERATURES, np.minimum(_known(usable[0]).score.own_share / _MOSTLY_OWN, 1)
    ):
        shares = np.exp((scores.min(axis=0) - scores) / temperature)
        kept = (shares / shares.sum(axis=0)).max(axis=1) >= _LEAST_SHARE
        members, shares = [c for c, keep in zip(usable, kept, strict=True) if keep], shares[kept]
        options.append((members, shares := shares / shares.sum(axis=0), _validation(members, shares)))
    best = min((known for _, _, known in options), key=lambda known: known.value)
    members, shares, known = next(
        (members, shares, known)
        for members, shares, known in options
        if known.value <= best.value + min(_ALIKE * known.score.standard_error(best.score), _MOST_FORGONE)
    )
    if len(members) < 2:
        return None
    mean = mean_of(members, shares, replace(known, hedge=best.value - known.score.value))
    # With too many states, the best linear models cost least, since a reduction all but merges them.
    curved = [member for member in members[1:] if member.model.family not in ("linear", "process")]
    return mean or _tempered([member for member in members if member is not (curved or members)[-1]])


def _delayed(weights: Weights, delays: np.ndarray) -> Weights:
    """The same network with further dead times, of its inputs and then its outputs, held in further states."""
    if not delays.any():
        return weights
    (n, width), total = weights.f.shape, len(weights.f) + delays.sum()
    m, ends, late = width - n - 1, n + delays.cumsum(), np.arange(n, total)
    z = np.eye(total + m + 1)  # the old z, as rows of the new
    z = z[np.r_[:n, np.where(delays[:m], ends[:m] - 1, total + np.arange(m)), -1]]
    f, h, vh = np.vstack([weights.f @ z, np.eye(total + m + 1)[late - 1]]), weights.h @ z, weights.vh @ z
    wf, wh = block_diag(weights.wf, np.zeros((len(late), len(vh)))), weights.wh.copy()
    for channel in np.flatnonzero(delays):
        head, j = ends[channel] - delays[channel], channel - m
        if j < 0:
            f[head] = np.eye(total + m + 1)[total + channel]
        else:
            f[head], wf[head, len(weights.vf) :] = h[j], wh[j]
            h[j], wh[j] = np.eye(total + m + 1)[ends[channel] - 1], 0.0
    units = len(weights.vf) + len(vh) * delays[m:].any()
    return Weights(f, wf[:, :units], np.vstack([weights.vf @ z, vh])[:units], h, wh, vh)


def _side_by_side(parts: Sequence[Weights], shares: np.ndarray) -> Weights:
    def stacked(name: str) -> np.ndarray:
        """Rows that read each member's own state, and the inputs that all share."""
        own, shared = zip(*(np.hsplit(part.blocks[name], [len(part.f)]) for part in parts), strict=True)
        return np.hstack([block_diag(*own), np.vstack(shared)])

    return Weights(
        f=stacked("f"),
        wf=block_diag(*(part.wf for part in parts)),
        vf=stacked("vf"),
        h=np.sum(np.split(stacked("h"), len(parts)) * shares[..., None], axis=0),
        wh=np.hstack([share[:, None] * part.wh for part, share in zip(parts, shares, strict=True)]),
        vh=stacked("vh"),
    )


def _shared_training(members: Sequence[Candidate]) -> Training:
    """The members' data with the shortest of their dead times. A run is at rest only if it is so for all."""
    first = members[0].training.with_delays(np.min([m.training.ports.delays for m in members], axis=0))
    return first.with_segments(
        own[0] if all(s.at_rest for s in own) else own[0].starting_at(max(s.first for s in own))
        for own in zip(*(member.training.segments for member in members), strict=True)
    )


def _placed(projection: Projection, whole: Weights, states: np.ndarray, training: Training) -> Candidate:
    weights = projection.of(whole)
    structure = NetworkStructure(weights, Form("neural", training.typical_length), np.ones(len(weights.f)))
    return Candidate.start(structure, weights.flatten(), training, initial_states=projection.states(states))


def mean_of(members: Sequence[Candidate], shares: np.ndarray, known: CrossValidation) -> Candidate | None:
    """The mean with these ``shares`` of each output, and this cross-validation. None if it needs too many states.

    Its uncertainty is the members' own plus their disagreement (Buckland, Burnham and Augustin 1997).
    """
    training, parts = _shared_training(members), list(map(_weights, members))
    further = [member.training.ports.delays - training.ports.delays for member in members]

    def joined(parts: Sequence[Weights], shares: np.ndarray) -> Weights:
        return _side_by_side(list(map(_delayed, parts, further)), shares)

    pairs = zip(members, further, strict=True)
    states = np.hstack([np.pad(m.estimate.initial_states, ((0, 0), (0, more.sum()))) for m, more in pairs])
    whole, own = joined(parts, shares), known.score.free_run * np.sqrt(known.score.own_share)
    n, projection = len(whole.f), reduction(whole, training, states, own, MAX_ORDER)
    if projection is None or _placed(projection, whole, states, training).unsettled is not None:
        if n > MAX_ORDER:
            return None
        projection = Projection(np.eye(n), np.eye(n), np.zeros(n))
    weights, deviations = projection.of(whole), []
    for row, draw in enumerate(np.random.default_rng(0).normal(size=(DEVIATIONS, len(parts), 1))):
        moved = [
            part.unflatten(part.flatten() + _STEP * m.validation.deviations[row])
            if m.validation and m.validation.deviations is not None
            else part
            for part, m in zip(parts, members, strict=True)
        ]
        drawn = shares + _STEP * draw * np.sqrt(shares / DEVIATIONS)
        deviations.append(
            projection.of(joined(moved, drawn / drawn.sum(axis=0))).flatten() - weights.flatten()
        )
    mean = _placed(projection, whole, states, training)
    options = (assess(one.estimate, training) for one in (mean, with_initial_states(mean)))
    single = [part for member in members for part in member.members or [member]]
    kinds = Counter(part.name.partition(" model")[0] or part.model.family for part in single)
    return replace(
        mean,
        estimate=min(options, key=lambda estimate: estimate.log_error(TRAIN)),
        validation=replace(known, deviations=np.array(deviations) / _STEP),
        name=f"mean of {len(single)} models ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})",
        size=sum(member.complexity for member in members),
        members=tuple(members),
        shares=shares,
    )
