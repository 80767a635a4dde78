"""Training candidates within a budget.

Effort is counted in estimated operations, never by the clock, so a seed gives the same model on a busy machine.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from lumen_id._arguments import as_seed
from lumen_id._errors import check_choice
from lumen_id._progress import advance, log, progress_bar
from lumen_id._workers import Workers, as_workers
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._optimiser._optimiser import TIGHT, improve
from lumen_id.fitting._search._candidates import Candidate, by_promise, is_stable
from lumen_id.fitting._search._cross_validation import cross_validate
from lumen_id.fitting._search._score import OPEN_LOOP_WEIGHT

ROUND_SHARE, FINAL_SHARE = 0.2, 0.3  # of the budget: for a round of the search, and for the fit on all data
OVERFIT = 0.4  # the optimism from which a model's own cross-validation says little
_CHANCE = 0.2  # standard errors of the score that growth must bring
_RACE_WORK = 1.2  # about as many budgets as the stages of a race take together
_FEWEST_ITERATIONS = 4
_FULL_BUDGET = 30_000  # measurements

Changes = Callable[[Candidate, int], list[Candidate]]


@dataclass(frozen=True)
class Effort:
    """How hard to search.

    Attributes:
        starts: Random starting points.
        iterations: Optimiser steps in each round.
        patience: Rounds of growth in a row that may fail.
        worthwhile: The least relative fall of the error that justifies a larger model.
        work: The budget, in about a second of one core.
        least_work: That of the shortest record.
        samples: The most samples to search on. The last round uses all.
    """

    starts: int
    iterations: int
    patience: int
    worthwhile: float
    work: float
    least_work: float
    samples: int


EFFORTS = {
    "quick": Effort(
        starts=3, iterations=15, patience=1, worthwhile=0.1, work=8.0, least_work=1.5, samples=20_000
    ),
    "normal": Effort(
        starts=8, iterations=30, patience=2, worthwhile=0.008, work=60.0, least_work=4.0, samples=70_000
    ),
    "thorough": Effort(
        starts=16, iterations=80, patience=3, worthwhile=0.005, work=200.0, least_work=20.0, samples=150_000
    ),
}


class Trainer:
    """One fit's effort, random numbers and workers, and the work that it has ``spent``."""

    def __init__(self, effort: str, seed: int, workers: Workers | int | None) -> None:
        self.one_step_weight = OPEN_LOOP_WEIGHT
        check_choice("effort", effort, EFFORTS)
        self.level, self.effort, self.workers = effort, EFFORTS[effort], as_workers(workers)
        self.random, self.spent = np.random.default_rng(as_seed(seed)), 0.0

    def scale_to(self, measurements: int) -> None:
        """A short record gets a part of the budget, since more search would only fit its noise."""
        work = max(self.effort.work * min(measurements / _FULL_BUDGET, 1.0), self.effort.least_work)
        self.effort = replace(self.effort, work=work)

    def progress_bar(self) -> AbstractContextManager[None]:
        """For a whole race. It ends early where the networks do not pay."""
        return progress_bar("Fitting", _RACE_WORK * self.effort.work)

    def share(self, share: float) -> "Trainer":
        """A trainer with this share of the budget, all of it unspent."""
        other = copy.copy(self)
        other.effort, other.spent = replace(self.effort, work=share * self.effort.work), 0.0
        return other

    def new_seed(self) -> int:
        return int(self.random.integers(2**30))

    def charge(self, candidates: Sequence[Candidate], iterations: int) -> None:
        self.spent += (work := iterations * sum(candidate.step_work for candidate in candidates))
        advance(work)

    def affordable(self, candidates: Sequence[Candidate], iterations: int, share: float = ROUND_SHARE) -> int:
        """``iterations``, cut to what ``share`` of the budget buys."""
        work = sum(candidate.step_work for candidate in candidates)
        return int(min(max(share * self.effort.work / work, _FEWEST_ITERATIONS), iterations))

    def train(
        self,
        candidates: Sequence[Candidate],
        iterations: int,
        tolerance: float = TIGHT,
        *,
        share: float | None = None,
        in_turn: bool = False,
        scored: bool = True,
    ) -> list[Candidate]:
        """Train side by side, or ``in_turn`` with all the workers on each, for at most ``share`` of the budget.

        The results are cross-validated if their data have folds, unless they are not to be ``scored``.
        """
        iterations = self.affordable(candidates, iterations, share) if share else iterations
        self.charge(candidates, iterations)
        weight = self.one_step_weight if scored else None
        tasks = [(candidate, iterations, tolerance, self.new_seed(), weight) for candidate in candidates]
        if in_turn:
            return [_train(task, self.workers) for task in tasks]
        return list(self.workers.map(_train, tasks, compiled=True))

    def grow(self, best: Candidate, changes: Changes, iterations: int, share: float) -> Candidate:
        """Train ``changes(best, rounds that failed)``, and keep the winner, for as long as that pays."""
        effort, failures = self.effort, 0
        while failures < effort.patience and self.spent < (1 - FINAL_SHARE) * effort.work:
            if best.validation and best.validation.optimism > OVERFIT:
                break
            if not (larger := changes(best, failures)):
                break
            # A few steps on each of several would show nothing.
            if alone := self.affordable(larger, iterations, share) < iterations / 4:
                larger = larger[:1]
            winner = by_promise(self.train(larger, iterations, share=share, in_turn=alone))[0]
            gain, needed = (
                best.promise - winner.promise,
                max(effort.worthwhile, _CHANCE * winner.standard_error(best)),
            )
            # Errors that are already white leave little to hope for from another try.
            spent = best.validation is not None and best.validation.explained
            failures = 0 if gain > needed else effort.patience if spent else failures + 1
            if gain > needed / 2:
                best = winner
                log.info("Improved: %s", best.describe())
        return best

    def refit(self, best: Candidate, training: Training) -> Candidate:
        """Refine the winner on all of ``training``, unless that makes it unstable."""
        whole = best.on_all(training)
        iterations = self.affordable([whole], 2 * self.effort.iterations, FINAL_SHARE)
        final = _train((whole, iterations, TIGHT, 0, None), self.workers)
        return final if final.stable else replace(whole, estimate=assess(whole.estimate, whole.training))


def _train(
    task: tuple[Candidate, int, float, int, float | None], workers: Workers | None = None
) -> Candidate:
    (start, iterations, tolerance, seed, weight), training = task, task[0].training
    estimate = improve(start.estimate, training, iterations, tolerance, seed=seed, workers=workers)
    if (released := Candidate(estimate, training).release_moving()).training is not training:
        training = released.training
        estimate = improve(estimate, training, iterations, tolerance, seed=seed, workers=workers)
    if weight is None or not len(training.segments[0].fold):
        return Candidate(estimate, training, is_stable(estimate, training))
    validation = cross_validate(estimate, training, weight, workers)
    return Candidate(estimate, training, is_stable(estimate, training), validation)
