"""The search over order, size, dead times and starting points for the network families.

It starts from linear models, races several random networks built on them, and grows the winner for as long
as the held-out error falls. Effort is counted in estimated operations, never by the clock, so that a
seed gives the same model on a busy machine.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.fitting._growth import NetworkStructure, add_state, add_units, weights_of, whiten
from lumen_id.fitting._initial import Subspace
from lumen_id.fitting._optimiser import SKETCH_ROWS, Estimate, assess, improve, rest_start
from lumen_id.fitting._passes import TRAIN
from lumen_id.fitting._training import Training
from lumen_id.models._kernel import differentiate

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32)
MAX_PARAMETERS = 4000
# Hidden units in the state and in the output equation, per unit of size.
SHARES = {"linear": (0.0, 0.0), "wiener": (0.0, 1.0), "hammerstein": (1.0, 0.0), "neural": (1.0, 0.5)}


@dataclass(frozen=True)
class Effort:
    """How hard to search.

    Attributes:
        starts: Networks in the first race.
        iterations: Optimiser steps in each round.
        patience: Rounds of growth in a row that may fail.
        worthwhile: The least relative fall of the held-out error that justifies a larger model.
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
    "normal": Effort(starts=6, iterations=30, patience=2, worthwhile=0.005, work=60.0, samples=60_000),
    "thorough": Effort(starts=12, iterations=80, patience=4, worthwhile=0.002, work=250.0, samples=150_000),
}


@dataclass(frozen=True)
class Candidate:
    """An estimate with the data it was fitted on, whose ports carry its dead times."""

    estimate: Estimate
    training: Training
    stable: bool = True

    @property
    def score(self) -> float:
        """The held-out error, with a little of the training error to steady it."""
        return 0.75 * self.estimate.score() + 0.25 * self.estimate.score(TRAIN) + (0.0 if self.stable else 1.0)

    @property
    def step_work(self) -> float:
        """The cost of one optimiser step, in about a second of one core."""
        weights, count = weights_of(self.estimate), len(self.estimate.parameters)
        n, carried = len(weights.f), weights.f.size + weights.wf.size + weights.vf.size
        per_sample = 4e-7 + 5e-9 * count + 6e-11 * n * n * (count if len(self.estimate.gain) else carried)
        return 1e-3 + self.training.samples * per_sample + 3.5e-11 * SKETCH_ROWS * count**3

    def describe(self) -> str:
        n, _, _, state_units, output_units = weights_of(self.estimate).layout
        error = 100 * np.exp(self.estimate.score())
        return f"order {n}, {state_units} + {output_units} hidden units: held-out error {error:.3g} % of the signal"


def is_stable(estimate: Estimate, training: Training) -> bool:
    """Whether the model comes to a stable rest under commands taken from across the data.

    A pole too slow for the longest run to tell from an integrator counts as stable.
    """
    kernel, longest = estimate.structure.kernel(estimate.parameters), max(map(len, training.records))
    n = kernel.n_states
    for record in training.records[:: max(1, len(training.records) // 4)]:
        for k in np.linspace(0, len(record) - 1, 4).astype(int):
            state = rest_start(kernel, replace(record, inputs=record.inputs[k:]), np.zeros(n))
            if state is not None:
                transition = differentiate(kernel, np.r_[state, record.inputs[k]][None])[1][0, :n, :n]
                if np.abs(np.linalg.eigvals(transition)).max() > 1 + 1 / longest:
                    return False
    return True


def _train(task: tuple[Candidate, int, float, int]) -> Candidate:
    candidate, iterations, tolerance, seed = task
    estimate = improve(candidate.estimate, candidate.training, iterations, seed=seed, tolerance=tolerance)
    if not np.isfinite(estimate.score()):
        return Candidate(estimate, candidate.training, False)
    return Candidate(estimate, candidate.training, is_stable(estimate, candidate.training))


class Search:
    """One search. ``order`` and ``hidden`` fix the size; ``movable`` marks the dead times that may change."""

    def __init__(
        self,
        family: str,
        effort: Effort,
        *,
        seed: int,
        feedback: bool,
        order: int | None,
        hidden: int | None,
        movable: np.ndarray,
        workers: Workers,
    ) -> None:
        self.family, self.effort, self.feedback = family, effort, feedback
        self.order, self.hidden, self.movable, self.workers = order, hidden, movable, workers
        self.random, self.spent = np.random.default_rng(seed), 0.0

    def run(self, training: Training) -> Candidate:
        """The best candidate on the held-out part of ``training``."""
        ladder = self._linear_models(training)
        least = min(candidate.score for candidate in ladder)
        margin = self.effort.worthwhile if self.family == "linear" else 0.02
        first = next(i for i, candidate in enumerate(ladder) if candidate.score <= least + margin)
        log.info("Linear model, %s", ladder[first].describe())
        if self.family == "linear":
            return self._grow(ladder[first])
        return self._grow(self._race(ladder[first:][:3]))

    def _round(self, candidates: Sequence[Candidate], iterations: int, tolerance: float = 2e-5) -> list[Candidate]:
        self.spent += iterations * sum(candidate.step_work for candidate in candidates)
        tasks = [(c, iterations, tolerance, int(self.random.integers(2**30))) for c in candidates]
        return list(self.workers.map(_train, tasks, compiled=True))

    def _affordable(self, candidates: Sequence[Candidate], iterations: int, share: float) -> int:
        """``iterations``, cut to what ``share`` of the budget buys."""
        work = sum(candidate.step_work for candidate in candidates)
        return int(np.clip(share * self.effort.work / work, 5, iterations))

    def _linear_models(self, training: Training) -> list[Candidate]:
        """Linear models of rising order, until two more bring nothing."""
        subspaces = [Subspace(training)]
        if self.effort.starts > 2 and training.samples < 20_000:
            subspaces.append(Subspace(training, 8))
        orders = [self.order] if self.order else list(ORDERS)
        ladder: list[Candidate] = []
        while orders:
            batch, orders = orders[:2], orders[2:]
            starts = [self._linear_start(subspace, n, training) for n in batch for subspace in subspaces]
            fitted = self._round(starts, self.effort.iterations // 2, 1e-3)
            before = min((candidate.score for candidate in ladder), default=np.inf)
            ladder += [_best(fitted[i : i + len(subspaces)]) for i in range(0, len(fitted), len(subspaces))]
            if _best(ladder).score > before - 0.02 or self.spent > 0.15 * self.effort.work:
                break
        ladder = [candidate for candidate in ladder if np.isfinite(candidate.score)]
        if not ladder:
            raise LumenError("No stable model follows these runs. Check that the inputs drive the outputs.")
        return ladder

    def _linear_start(self, subspace: Subspace, order: int, training: Training) -> Candidate:
        weights, gain = subspace.model(order, feedthrough=not self.feedback)
        structure = NetworkStructure(weights, self.family, len(training.ports.commands) * self.feedback)
        starts = np.zeros((len(training.records), len(weights.f)))
        return Candidate(Estimate(structure, weights.flatten(), gain if self.feedback else gain[:0], starts), training)

    def _widen(self, candidate: Candidate, size: float) -> Candidate:
        state_units, output_units = (int(np.ceil(share * size)) for share in SHARES[self.family])
        estimate = whiten(candidate.estimate, candidate.training)
        return replace(candidate, estimate=add_units(estimate, state_units, output_units, self.random))

    def _deepen(self, candidate: Candidate) -> Candidate:
        longest = max(map(len, candidate.training.records))
        pole = np.exp(-1 / np.exp(self.random.uniform(0, np.log(min(max(longest / 10, 2), 100)))))
        return replace(candidate, estimate=add_state(candidate.estimate, pole, self.random))

    def _race(self, linear: Sequence[Candidate]) -> Candidate:
        """Train several networks, and drop the worse half after each round."""
        training = linear[0].training
        channels = len(training.ports.inputs) + len(training.ports.outputs)
        size = self.hidden or np.clip(np.sqrt(training.samples) / 8, 3, 5 + channels / 2)
        field = [self._widen(linear[(i + 1) % len(linear)], size) for i in range(self.effort.starts)]
        while len(field) > 2 and self._affordable(field, self.effort.iterations, 0.2) < self.effort.iterations / 2:
            field = field[:-2]
        while len(field) > 1:
            iterations = self._affordable(field, self.effort.iterations * (2 if len(field) > 2 else 3) // 3, 0.2)
            field = sorted(self._round(field, iterations), key=lambda candidate: candidate.score)
            log.info("Best of %d starts, %s", len(field), field[0].describe())
            field = field[: 1 if len(field) == 2 else max(2, len(field) // 4 * 2)]
        return _release(field[0])

    def _grow(self, best: Candidate) -> Candidate:
        """Try two changes a round, and keep one if it pays."""
        failures = 0
        while failures < self.effort.patience and self.spent < 0.7 * self.effort.work:
            trials = self._changes(best, failures)
            if not trials:
                break
            winner = _best(self._round(trials, self._affordable(trials, self.effort.iterations, 0.2)))
            gain = best.score - winner.score
            failures = 0 if gain > self.effort.worthwhile else failures + 1
            if gain > self.effort.worthwhile / 2:
                best = winner
                log.info("Improved to %s", best.describe())
        return best

    def _changes(self, best: Candidate, failures: int) -> list[Candidate]:
        weights = weights_of(best.estimate)
        size = 0 if self.hidden else max(2, 0.35 * max(len(weights.vf), len(weights.vh)))
        wider = self._widen(best, size)
        trials = [wider if self.family != "linear" else best]
        if not self.order:
            trials.append(self._widen(self._deepen(best), size / 2))
        delays = best.training.ports.delays
        if failures and (delays * self.movable).any():
            n_inputs = len(best.training.ports.inputs)
            shorter = self.movable & (delays > 0)
            if shorter[:n_inputs].any():
                shorter[n_inputs:] = False
            training = best.training.with_delays(delays - shorter * np.ceil(delays / 4).astype(int))
            trials[-1] = replace(trials[-1], training=training)
        return [trial for trial in trials if len(trial.estimate.parameters) <= MAX_PARAMETERS]

    def finish(self, best: Candidate, training: Training) -> Candidate:
        """Refine the winner on all of ``training``, unless that makes it unstable."""
        known = {id(r.inputs.base if r.inputs.base is not None else r.inputs): i for i, r in enumerate(best.training.records)}
        records, starts = list(training.records), np.zeros((len(training.records), best.estimate.starts.shape[1]))
        for i, record in enumerate(records):
            if (old := known.get(id(record.inputs))) is not None:
                records[i], starts[i] = replace(record, at_rest=best.training.records[old].at_rest), best.estimate.starts[old]
        training = replace(best.training, records=tuple(records))
        whole = Candidate(replace(best.estimate, starts=starts), training)
        iterations = self._affordable([whole], 2 * self.effort.iterations, 0.3)
        estimate = improve(whole.estimate, training, iterations, workers=self.workers)
        if best.stable and not is_stable(estimate, training):
            estimate = assess(whole.estimate, training)
        return Candidate(whiten(estimate, training), training, best.stable)


def _best(candidates: Sequence[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.score)


def _release(candidate: Candidate) -> Candidate:
    """Free the initial state of runs that were taken to be at rest, but begin far from the model's rest."""
    residuals: list[np.ndarray] = []
    typical = assess(candidate.estimate, candidate.training, residuals).variances()
    records = []
    for record, errors in zip(candidate.training.records, residuals, strict=True):
        if record.at_rest and (np.nan_to_num(errors[:20] ** 2).mean(axis=0) > 12 * typical).any():
            part = record.part.copy()
            part[: min(len(record) // 5, 50)] = TRAIN
            record = replace(record, at_rest=False, part=part)
        records.append(record)
    return replace(candidate, training=replace(candidate.training, records=tuple(records)))
