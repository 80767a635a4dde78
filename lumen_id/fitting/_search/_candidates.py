"""Candidate models: how they are scored on held-out data, and trained within a budget.

Effort is counted in estimated operations, never by the clock, so a seed gives the same model on a busy machine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lumen_id._arguments import as_seed
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._optimiser import Estimate, assess, improve, rest_start
from lumen_id.fitting._optimiser._passes import HELD_OUT, TRAIN
from lumen_id.models.internal import differentiate

NUDGE = 0.02  # of a state's scale


@dataclass(frozen=True)
class Effort:
    """How hard to search.

    Attributes:
        starts: Networks in the first race.
        iterations: Optimiser steps in each round.
        patience: Rounds of growth in a row that may fail.
        worthwhile: The least relative fall of the error that justifies a larger model.
        work: The budget, in about a second of one core.
        samples: The most samples to search on. The last round uses all.
    """

    starts: int
    iterations: int
    patience: int
    worthwhile: float
    work: float
    samples: int


EFFORTS = {
    "quick": Effort(starts=2, iterations=15, patience=1, worthwhile=0.1, work=8.0, samples=20_000),
    "normal": Effort(starts=6, iterations=30, patience=2, worthwhile=0.005, work=60.0, samples=70_000),
    "thorough": Effort(starts=12, iterations=80, patience=3, worthwhile=0.002, work=200.0, samples=150_000),
}


@dataclass(frozen=True)
class Candidate:
    """An estimate with the data it was fitted on, whose ports carry its dead times."""

    estimate: Estimate
    training: Training
    stable: bool = True

    @property
    def score(self) -> float:
        """The logarithm of the error to expect on new data.

        Little held-out data is a noisy judge. So it is averaged with the training error plus a charge for each
        parameter, after Akaike. A training error below half of the held-out one is learned by heart, and earns
        nothing more.
        """
        estimate = self.estimate
        if not np.isfinite(estimate.score()):
            return np.inf
        charge = 0.5 * estimate.structure.free.sum() * estimate.redundancy / estimate.sums[TRAIN, :, 0].sum()
        trained = max(estimate.score(TRAIN), estimate.score() - np.log(2))
        return 0.5 * (estimate.score() + trained + charge) + (0.0 if self.stable else 1.0)

    @property
    def doubt(self) -> float:
        """How much of a difference in `score` chance alone could make."""
        return 0.25 * np.sqrt(self.estimate.redundancy / max(self.estimate.sums[HELD_OUT, :, 0].sum(), 1))

    @property
    def step_work(self) -> float:
        """The cost of one optimiser step, in about a second of one core."""
        count = len(self.estimate.parameters) + self.estimate.gain.size
        per_sample = self.estimate.structure.sample_work(
            self.estimate.starts.shape[1], len(self.estimate.gain) > 0
        )
        return (
            1e-3 + 1e-4 * len(self.training.records) + self.training.samples * per_sample + 1.2e-10 * count**3
        )

    def unsettled(self) -> np.ndarray | None:
        """Inputs of the training data, or their mean, under which the model has no stable equilibrium."""
        ports, records = self.training.ports, self.training.records
        model = self.estimate.structure.model(self.estimate.parameters, ports)
        inputs = np.concatenate(
            [r.inputs[:: 1 + self.training.samples // 5000] for r in records], dtype=np.float64
        )
        extremes = np.r_[inputs.argmin(axis=0), inputs.argmax(axis=0)]
        points = np.vstack([np.zeros(inputs.shape[1]), inputs[extremes], inputs[:: 1 + len(inputs) // 8]])
        low, high, nominal, scale = map(ports.inputs.array, ("low", "high", "nominal", "scale"))
        points = np.clip(nominal + scale * np.unique(points, axis=0), low, high)
        return next((point for point in points if not model.settles(point)), None)

    def describe(self) -> str:
        error = 100 * np.exp(self.estimate.score())
        return f"{self.estimate.structure.describe()}; held-out error {error:.3g} % of the outputs' spread"


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.score)


def is_stable(estimate: Estimate, training: Training) -> bool:
    """Whether a nudge to the initial state dies out along the data, and the model's rest is stable.

    A pole too slow for the longest run to tell from an integrator counts as stable.
    """
    if not np.isfinite(estimate.sums).all():
        return False
    some = range(0, len(training.records), max(1, len(training.records) // 8))
    probe = replace(training, records=tuple(replace(training.records[i], at_rest=False) for i in some))
    plain, nudged = (assess(replace(estimate, starts=estimate.starts[some] + d), probe) for d in (0, NUDGE))
    if not (nudged.variances() < 4 * plain.variances() + (4 * NUDGE) ** 2).all():
        return False
    kernel, longest = estimate.structure.kernel(estimate.parameters), max(map(len, training.records))
    n = kernel.n_states
    for record in training.records[:: max(1, len(training.records) // 4)]:
        for k in np.linspace(0, len(record) - 1, 4).astype(int):
            state = rest_start(kernel, replace(record, inputs=record.inputs[k:]))
            if state is not None:
                transition = differentiate(kernel, np.r_[state, record.inputs[k]][None])[1][0, :n, :n]
                if np.abs(np.linalg.eigvals(transition)).max() > 1 + 1 / longest:
                    return False
    return True


def _train(task: tuple[Candidate, int, float, int], workers: Workers | None = None) -> Candidate:
    candidate, iterations, tolerance, seed = task
    estimate = improve(
        candidate.estimate, candidate.training, iterations, seed=seed, tolerance=tolerance, workers=workers
    )
    return Candidate(estimate, candidate.training, is_stable(estimate, candidate.training))


class Trials:
    """One fit's random numbers, workers and budget."""

    def __init__(self, effort: Effort, seed: int, workers: Workers) -> None:
        self.effort, self.workers = effort, workers
        self.random, self.spent = np.random.default_rng(as_seed(seed)), 0.0

    def train(
        self,
        candidates: Sequence[Candidate],
        iterations: int,
        tolerance: float = 2e-5,
        *,
        in_turn: bool = False,
    ) -> list[Candidate]:
        """Train side by side, or ``in_turn`` with all the workers on each."""
        self.spent += iterations * sum(candidate.step_work for candidate in candidates)
        tasks = [(c, iterations, tolerance, int(self.random.integers(2**30))) for c in candidates]
        if in_turn:
            return [_train(task, self.workers) for task in tasks]
        return list(self.workers.map(_train, tasks, compiled=True))

    def affordable(self, candidates: Sequence[Candidate], iterations: int, share: float) -> int:
        """``iterations``, cut to what ``share`` of the budget buys."""
        work = sum(candidate.step_work for candidate in candidates)
        return int(min(max(share * self.effort.work / work, 4), iterations))

    def grow(
        self,
        best: Candidate,
        changes: Callable[[Candidate, int], Sequence[Candidate]],
        iterations: int,
        share: float,
    ) -> Candidate:
        """Train ``changes(best, rounds that failed)``, and keep the winner, for as long as that pays."""
        effort, failures = self.effort, 0
        while failures < effort.patience and self.spent < 0.7 * effort.work:
            if not (field := changes(best, failures)):
                break
            # A few steps on each of several would show nothing.
            if alone := self.affordable(field, iterations, share) < iterations / 4:
                field = field[:1]
            winner = best_of(self.train(field, self.affordable(field, iterations, share), in_turn=alone))
            gain, needed = best.score - winner.score, max(effort.worthwhile, best.doubt)
            failures = 0 if gain > needed else failures + 1
            if gain > needed / 2:
                best = winner
                log.info("Improved: %s", best.describe())
        return best

    def finish(self, best: Candidate, training: Training) -> Candidate:
        """Refine the winner on all of ``training``, unless that makes it unstable."""
        whole = on_all(best, training)
        iterations = self.affordable([whole], 2 * self.effort.iterations, 0.3)
        estimate = improve(whole.estimate, whole.training, iterations, workers=self.workers)
        if is_stable(estimate, whole.training):
            return Candidate(estimate, whole.training)
        return replace(whole, estimate=assess(whole.estimate, whole.training))


def on_all(candidate: Candidate, training: Training) -> Candidate:
    """The candidate on ``training``, of which its own data was a part, with nothing held out."""
    records, starts = (
        list(training.records),
        np.zeros((len(training.records), candidate.estimate.starts.shape[1])),
    )
    place = {record.index: i for i, record in enumerate(records)}
    for record, start in zip(candidate.training.records, candidate.estimate.starts, strict=True):
        if not record.offset:
            i = place[record.index]
            records[i], starts[i] = replace(records[i], at_rest=record.at_rest), start
    whole = replace(candidate.training, records=tuple(records)).with_known_past()
    return Candidate(replace(candidate.estimate, starts=starts), whole, candidate.stable)


def release_moving(candidate: Candidate) -> Candidate:
    """Free the initial state of runs that were taken to be at rest, but begin far from the model's rest."""
    residuals: list[np.ndarray] = []
    typical = assess(candidate.estimate, candidate.training, residuals).variances()
    records = [
        record.released() if (np.nan_to_num(errors[:20] ** 2).mean(axis=0) > 12 * typical).any() else record
        for record, errors in zip(candidate.training.records, residuals, strict=True)
    ]
    return replace(candidate, training=replace(candidate.training, records=tuple(records)))
