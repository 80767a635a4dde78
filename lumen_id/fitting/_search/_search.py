"""The search over order, size, dead times and starting points for the network families.

It starts from linear models, races several random networks built on them, and grows the winner for as long
as the held-out error falls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import typical_length
from lumen_id.fitting._optimiser._optimiser import Estimate, assess
from lumen_id.fitting._optimiser._passes import TRAIN
from lumen_id.fitting._search._candidates import Candidate, Trials, best_of, release_moving
from lumen_id.fitting._search._growth import (
    HEALTH_SHARE,
    Form,
    NetworkStructure,
    add_state,
    add_units,
    anchor,
    make_integrator,
    structure_of,
    weights_of,
    whiten,
    with_weights,
)
from lumen_id.fitting._search._initial import Subspace

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32, 40)
MAX_PARAMETERS = 4000
SHORT = (
    3000  # samples: a record up to this long gets a committee, and a longer one may start from a regression
)
_MANY_SENSORS = 5
_REGRESSION_PRIOR = 0.16
# Hidden units in the state and in the output equation, per unit of size.
SHARES = {"linear": (0.0, 0.0), "wiener": (0.0, 1.0), "hammerstein": (1.0, 0.0), "neural": (1.0, 0.5)}


@dataclass(frozen=True)
class Search:
    """One search. ``order`` and ``hidden`` fix the size; ``movable`` marks the dead times that may change."""

    family: str
    trials: Trials
    feedback: bool
    order: int | None
    hidden: int | None
    movable: np.ndarray
    device: str

    def linear_models(self, training: Training) -> list[Candidate]:
        """The smallest linear model that is about as good as any, and then some larger ones."""
        effort, subspaces = self.trials.effort, [Subspace(training)]
        if effort.starts > 2 and training.samples < 20_000:
            subspaces.append(Subspace(training, 8))
        # A linear fit's error is mostly the plant's curvature, which hides the states that many sensors show.
        least = 0 if self.family == "linear" else min(0.6 * len(training.ports.outputs), 8)
        orders = [self.order] if self.order else [n for n in ORDERS if n >= least]
        margin = effort.worthwhile if self.family == "linear" else 0.06
        ladder: list[Candidate] = []
        while orders:
            batch, orders = orders[:2], orders[2:]
            starts = [self._linear_start(subspace, n, training) for n in batch for subspace in subspaces]
            dear = self.trials.affordable(starts, effort.iterations, 0.15) < effort.iterations // 2
            if dear and self.family != "linear" and len(ladder) > 2:
                break  # The budget is better spent on the networks.
            fitted = self.trials.train(starts, effort.iterations // 2, 1e-3)
            before = min((candidate.score for candidate in ladder), default=np.inf)
            ladder += [best_of(fitted[i : i + len(subspaces)]) for i in range(0, len(fitted), len(subspaces))]
            if self._blind(ladder) and batch[-1] < 6:
                continue
            if best_of(ladder).score > before - 0.6 * margin or self.trials.spent > 0.15 * effort.work:
                break
        ladder = [candidate for candidate in ladder if np.isfinite(candidate.score)]
        if not ladder:
            raise LumenError("No stable model follows these runs. Check that the inputs drive the outputs.")
        ladder = self._integrating(ladder)
        if self._blind(ladder):
            ladder = ladder[-4:]
        best = best_of(ladder)
        margin += best.doubt
        ladder = ladder[next(i for i, c in enumerate(ladder) if c.score <= best.score + margin) :][:4]
        log.info("Linear model: %s", ladder[0].describe())
        return ladder

    def _blind(self, ladder: Sequence[Candidate]) -> bool:
        """Whether linear models explain too little to judge the order, as with a rectified output."""
        return self.family != "linear" and best_of(ladder).estimate.score() > np.log(0.9)

    def run(self, linear: Sequence[Candidate]) -> Candidate:
        """The best candidate on the held-out data."""
        if self.family == "linear":
            return self._grow(linear[0])
        best, plain = self._grow(self._race(linear[:3])), best_of(linear)
        if self.hidden or best.score < plain.score - 0.002:
            return best
        log.info("Hidden units bring nothing on held-out data, so the model stays linear.")
        return plain

    def _units(self, size: float) -> tuple[int, int]:
        state_units, output_units = (int(np.ceil(share * size)) for share in SHARES[self.family])
        return state_units, output_units

    def widen(self, candidate: Candidate, size: float) -> Candidate:
        estimate = whiten(assess(candidate.estimate, candidate.training), candidate.training)
        estimate = add_units(estimate, *self._units(size), self.trials.random)
        return replace(candidate, estimate=anchor(estimate, candidate.training))

    def _deepen(self, candidate: Candidate) -> Candidate:
        slowest = np.clip(typical_length(candidate.training) / 10, 2, 100)
        pole = np.exp(-1 / slowest ** self.trials.random.uniform())
        return replace(candidate, estimate=add_state(candidate.estimate, pole, self.trials.random))

    def _linear_start(self, subspace: Subspace, order: int, training: Training) -> Candidate:
        ports = training.ports
        form = Form(
            self.family,
            typical_length(training),
            decay=0.1 if self.family == "linear" else 2.0,
            stiffness=0.05 * np.sqrt(training.samples * len(ports.outputs)),
            health=len(ports.health),
            indirect=len(ports.commands) * self.feedback,
        )
        radius = max(1 - (form.decay + 1) / form.horizon, 0.5)
        weights, gain = subspace.model(order, radius, feedthrough=not self.feedback)
        structure = NetworkStructure(weights, form, np.ones(len(gain)))
        starts = np.zeros((len(training.records), len(gain)))
        return Candidate(
            Estimate(structure, weights.flatten(), gain if self.feedback else gain[:0], starts), training
        )

    def _integrating(self, ladder: list[Candidate]) -> list[Candidate]:
        """The same models with a pure integrator, if the data cannot tell their slowest pole from one."""
        best = best_of(ladder)
        training, weights = best.training, weights_of(best.estimate)
        slowest = np.abs(np.linalg.eigvals(weights.f[:, : len(weights.f)]) - 1).min()
        resting = [record.inputs[0] for record in training.records if record.at_rest]
        if len(resting) > 1 and np.ptp(resting, axis=0).max() > 0.5:
            return ladder  # An integrator rests under one input only.
        if slowest * typical_length(training) > 10:
            return ladder
        training = replace(training, records=tuple(record.released() for record in training.records))
        starts = [Candidate(e, training) for c in ladder if (e := make_integrator(c.estimate)) is not None]
        fitted = self.trials.train(starts, self.trials.effort.iterations, 1e-4)
        if not fitted or best_of(fitted).score > min(best.score + 0.02 + 2 * best.doubt, np.log(0.3)):
            return ladder
        log.info("The plant integrates its inputs.")
        return fitted

    def _race(self, linear: Sequence[Candidate]) -> Candidate:
        """Train several networks, and drop the worse ones after each round."""
        trials, effort, training = self.trials, self.trials.effort, linear[0].training
        channels = len(training.ports.inputs) + len(training.ports.outputs)
        size = self.hidden or min(np.sqrt(training.samples) / 8, 5 + channels / 2, 16)
        bases = [linear[i % len(linear)] for i in (1, 0, 2, 1, 0, 2)]
        if not structure_of(linear[0].estimate).form.integrators:
            # Fitting bends a linear model's states to mimic the curvature. The subspace ones stay physical.
            subspace = Subspace(training)
            for i in (0, 2, 4):
                bases[i] = self._linear_start(subspace, bases[i].estimate.starts.shape[1], training)
        field = [self.widen(bases[i % len(bases)], size) for i in range(effort.starts)]
        while len(field) > 2 and trials.affordable(field, effort.iterations, 0.2) < effort.iterations / 2:
            field = field[:-2]
        if self._shows_state(linear[0]):
            # These begin so far ahead that one ordinary start is enough, in case they all fail.
            field = field[: len(field) > 2] + self._regressed(linear, min(len(field), 3), size)
        while len(field) > 1:
            iterations = trials.affordable(field, effort.iterations * (2 if len(field) > 2 else 3) // 3, 0.2)
            field = sorted(trials.train(field, iterations), key=lambda candidate: candidate.score)
            log.info("Best of %d starts: %s", len(field), field[0].describe())
            field = field[: 1 if len(field) == 2 else max(2, len(field) // 4 * 2)]
        return release_moving(field[0])

    def _shows_state(self, linear: Candidate) -> bool:
        """Whether there are sensors enough to read a nonlinear plant's state from its recent past."""
        training, form = linear.training, structure_of(linear.estimate).form
        many = len(training.ports.outputs) >= _MANY_SENSORS and training.samples >= SHORT
        return many and not self.feedback and not form.integrators

    def _regressed(self, linear: Sequence[Candidate], count: int, size: float) -> list[Candidate]:
        """Networks fitted to the subspace states one step at a time, which is far easier than in a free run."""
        training, random, tasks = linear[0].training, self.trials.random, []
        seen = training.without_held_out()
        subspaces = [Subspace(seen, horizon) for horizon in (4, 30)]
        orders = [candidate.estimate.starts.shape[1] for candidate in linear]
        orders.sort(key=lambda order: abs(order - len(training.ports.outputs)))
        for i in range(count):
            start = self._linear_start(subspaces[i % 2], orders[i // 2 % len(orders)], training).estimate
            tasks.append(
                (subspaces[i % 2], add_units(start, *self._units(self.hidden or 1.5 * size), random))
            )
        return list(self.trials.workers.map(partial(_regress, training), tasks, compiled=True))

    def _grow(self, best: Candidate) -> Candidate:
        return self.trials.grow(best, self._changes, self.trials.effort.iterations, 0.2)

    def _changes(self, best: Candidate, failures: int) -> list[Candidate]:
        weights = weights_of(best.estimate)
        size = 0 if self.hidden else max(2, 0.35 * max(len(weights.vf), len(weights.vh)))
        changes = [self.widen(best, size), self.widen(best if self.order else self._deepen(best), size / 2)]
        delays, n_inputs = best.training.ports.delays, len(best.training.ports.inputs)
        shorter = self.movable & (delays > 0)
        if failures and shorter.any():
            # A slow response looks later than it is, so the first estimate errs on the long side.
            shorter[n_inputs:] &= not shorter[:n_inputs].any()
            training = best.training.with_delays(delays - shorter * np.ceil(delays / 4).astype(int))
            changes[1] = replace(changes[1], training=training)
        return [change for change in changes if len(change.estimate.parameters) <= MAX_PARAMETERS]


def _regress(training: Training, task: tuple[Subspace, Estimate]) -> Candidate:
    """One-step errors can add up in a free run. So the state's hidden units act only as far as that helps."""
    subspace, start = task
    plain = weights_of(start)
    spread = np.full(plain.f.shape[1], _REGRESSION_PRIOR)
    spread[-1 - structure_of(start).form.health : -1] *= HEALTH_SHARE
    bent = subspace.network(plain, spread)
    blends = (
        replace(bent, f=plain.f + share * (bent.f - plain.f), wf=share * bent.wf)
        for share in (1.0, 0.9, 0.7, 0.4, 0.0)
    )
    best = min((assess(with_weights(start, w), training) for w in blends), key=lambda e: e.score(TRAIN))
    return Candidate(anchor(whiten(best, training), training), training)
