"""What a race is given, and a row of the tables that say which candidates take part."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from lumen_id.fitting._checks._feedback import Feedback
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._search._candidates import Candidate, best_of
from lumen_id.fitting._search._trainer import FINAL_SHARE, ROUND_SHARE, Trainer
from lumen_id.models import Model

Result = TypeVar("Result")


@dataclass(frozen=True)
class Search:
    """The prepared data, and the user's options.

    Attributes:
        sample: A bounded part of the data, with dead times, test samples and folds marked.
        stated: The dead times that the user has given, in samples, and NaN for the others.
        family, order, hidden: What the user has fixed, or None.
        auxiliary: The other sensors, on the same segments.
        heats: In the final, the search that came before it.
        entered: The scored candidates of the kinds that have had their turn.
    """

    sample: Training
    feedback: Feedback
    stated: np.ndarray
    trainer: Trainer
    family: str | None
    order: int | None
    hidden: int | None
    device: str
    auxiliary: Training | None = None
    heats: "Search | None" = None
    entered: list[Candidate] = field(default_factory=list, init=False)
    _results: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    def once(self, work: Callable[["Search"], Result]) -> Result:
        """``work(self)``, which several kinds of candidate need, and only the first pays for."""
        if work not in self._results:
            self._results[work] = work(self)
        return self._results[work]

    @property
    def indirect(self) -> tuple[int, ...]:
        """The commands that can have no feedthrough."""
        return tuple(np.flatnonzero(self.feedback.instant).tolist())

    def hopeless(self, candidate: Candidate, margin: float) -> bool:
        """Whether the leader is beyond its reach, if it could still gain ``margin`` on errors without noise."""
        known = best_of(self.entered).validation if self.entered else None
        return known is not None and candidate.score > known.value + margin * known.score.own_share.mean()


def train_all(search: Search, starts: list[Candidate]) -> list[Candidate]:
    return search.trainer.train(starts, 2 * search.trainer.effort.iterations, share=ROUND_SHARE)


def refit_all(search: Search, finalists: list[Candidate]) -> list[Candidate]:
    starts = [finalist.on_all(search.sample) for finalist in finalists]
    trainer = search.trainer
    trained = trainer.train(starts, trainer.effort.iterations, share=FINAL_SHARE)
    # Where more training tips a model into instability, or it no longer settles, it is also scored as it was.
    tipped = [
        start
        for start, end in zip(starts, trained, strict=True)
        if start.stable and (not end.stable or (end.lingers and not start.lingers))
    ]
    return trained + trainer.train(tipped, 0)


@dataclass(frozen=True)
class CandidateKind:
    """One kind of candidate model.

    Attributes:
        propose: Gives starting points on ``search.sample``.
        train: Trains and scores them there. It may drop some and grow others.
        refit: Trains and scores its finalists again, once the test samples have joined ``search.sample``.
        finish: Makes the result from the winner and its model, if the winner is of this kind.
        always: Whether it is in the final however it did before.
        network: Whether its models are networks with free output weights, so that further outputs can be added.
    """

    propose: Callable[[Search], list[Candidate]]
    train: Callable[[Search, list[Candidate]], list[Candidate]] = train_all
    refit: Callable[[Search, list[Candidate]], list[Candidate]] = refit_all
    finish: Callable[[Search, Candidate, Model], Model] = lambda search, winner, model: model
    always: bool = False
    network: bool = False


def as_given(search: Search, candidates: list[Candidate]) -> list[Candidate]:
    """The ``train`` of a kind whose proposals are already scored."""
    return candidates
