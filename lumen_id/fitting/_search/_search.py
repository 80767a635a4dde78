"""What a search is given, and a row of the tables that say which candidates it tries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._search._candidates import Candidate, best_of
from lumen_id.fitting._search._report import finished_model
from lumen_id.fitting._search._trainer import ROUND_SHARE, Trainer
from lumen_id.models import Model

Result = TypeVar("Result")


@dataclass(frozen=True)
class Search:
    """The prepared data, and the user's options.

    Attributes:
        training: All the data, for the winner's last round.
        sample: A bounded part of it, with dead times and held-out samples marked, on which candidates compete.
        feedback: Whether the commands react to the outputs. Candidates then minimise the one-step error.
        movable: Which dead times may change.
        order, hidden: The size, where the user has fixed it.
    """

    training: Training
    sample: Training
    feedback: bool
    movable: np.ndarray
    trainer: Trainer
    family: str
    order: int | None
    hidden: int | None
    device: str
    _results: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    def once(self, work: Callable[["Search"], Result]) -> Result:
        """``work(self)``, which several kinds of candidate need, and only the first pays for."""
        if work not in self._results:
            self._results[work] = work(self)
        return self._results[work]


def train_all(search: Search, starts: list[Candidate]) -> list[Candidate]:
    return search.trainer.train(starts, 2 * search.trainer.effort.iterations, share=ROUND_SHARE)


def refit_best(search: Search, trained: list[Candidate]) -> Model:
    return finished_model(search.trainer.refit(best := best_of(trained), search.training), best)


@dataclass(frozen=True)
class CandidateKind:
    """One kind of candidate model.

    Attributes:
        propose: Gives starting points on ``search.sample``.
        train: Trains them there. It may drop some and grow others.
        finish: If one of the trained candidates wins, makes the model from them and all the data.
        applies: Whether it takes part in this search.
    """

    propose: Callable[[Search], list[Candidate]]
    train: Callable[[Search, list[Candidate]], list[Candidate]] = train_all
    finish: Callable[[Search, list[Candidate]], Model] = refit_best
    applies: Callable[[Search], bool] = lambda search: True
