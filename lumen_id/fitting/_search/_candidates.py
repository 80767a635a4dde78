"""Candidate models: how they rank, and whether they are stable."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._disturbance import Disturbance
from lumen_id.fitting._optimiser._estimate import FREE_RUN, Estimate, Structure, assess, radius_at_rest
from lumen_id.fitting._search._score import CrossValidation, mean_squares
from lumen_id.models import Model

_UNSTABLE = 1.0  # added to the score of an unstable model
_PER_STEP, _PER_SEGMENT, _PER_CUBED_UNKNOWN = 1e-3, 1e-4, 1.2e-10  # seconds, for `step_work`
_NUDGE, _AMPLIFICATION = 0.02, 4  # a change of the initial state, and how much a stable model may make of it
_PROBES, _REST_PROBES = 8, 4  # segments or operating points that a test of stability looks at
_TIME_CONSTANTS = 1.5  # that a run must hold for a mode to be seen to settle
_TRAINING_SHARE = 0.9  # of the free run's optimism, which `promise` takes off
_INPUT_POINTS = 5000  # among which the extreme inputs are sought
_OPENING, _IN_MOTION = 20, 8  # samples, and the ratio of error variances that shows a start in motion


@dataclass(frozen=True)
class Candidate:
    """An estimate with the data it is fitted on, whose ports carry its dead times.

    Attributes:
        validation: Its cross-validation, once it has been scored.
        name: What it is, where its structure does not say.
        size: Likewise, its number of independent parameters.
        members, shares: The candidates that it is the mean of, and the share of each in each output.
    """

    estimate: Estimate
    training: Training
    stable: bool = True
    validation: CrossValidation | None = None
    name: str = ""
    size: float = 0.0
    members: tuple["Candidate", ...] = ()
    shares: np.ndarray | None = None

    @classmethod
    def start(cls, structure: Structure, parameters: np.ndarray, training: Training, **given: Any) -> Self:
        """An untrained candidate. Unless other fields of `Estimate` are ``given``, a free run from state zero."""
        kernel = structure.kernel(parameters)
        gain, states = np.empty((0, kernel.n_outputs)), np.zeros((len(training.segments), kernel.n_states))
        return cls(replace(Estimate(structure, parameters, gain, states), **given), training)

    @property
    def score(self) -> float:
        """The logarithm of the error to expect on new data."""
        known = self.validation
        return np.inf if known is None else known.value + _UNSTABLE * (not self.stable)

    @property
    def promise(self) -> float:
        """The score, moved towards that in training. It steers a search more steadily than the score itself."""
        known = self.validation
        return self.score - (
            known.hedge + _TRAINING_SHARE * (1 - known.score.weight) * known.optimism if known else 0.0
        )

    @property
    def potential(self) -> float:
        """The score that its kind of model would have on ample data: halfway between held out and in training."""
        known = self.validation
        return self.score - (known.hedge + (1 - known.score.weight) * known.optimism / 2 if known else 0.0)

    def standard_error(self, other: "Candidate") -> float:
        """How much of the difference between their scores chance alone could make."""
        if self.validation is None or other.validation is None:
            return 0.0
        return self.validation.score.standard_error(other.validation.score)

    def behind(self, other: "Candidate", errors: float, margin: float = 0.0) -> bool:
        """Whether it scores worse than ``other`` by more than so many standard ``errors`` and a ``margin``."""
        return not self.score <= other.score + errors * self.standard_error(other) + margin

    @property
    def complexity(self) -> float:
        return self.size or self.estimate.structure.complexity

    @cached_property
    def model(self) -> Model:
        return self.estimate.structure.model(self.estimate.parameters, self.training.ports)

    @property
    def step_work(self) -> float:
        """The cost of one optimiser step, in about a second of one core."""
        estimate, overhead = self.estimate, _PER_STEP + _PER_SEGMENT * len(self.training.segments)
        passes = self.training.samples * estimate.structure.sample_work(
            estimate.order, estimate.criterion != FREE_RUN
        )
        return overhead + passes + _PER_CUBED_UNKNOWN * estimate.unknowns**3

    @cached_property
    def unsettled(self) -> np.ndarray | None:
        """Inputs of the training data, or their mean, under which the model has no stable equilibrium."""
        ports, stride = self.training.ports, 1 + self.training.samples // _INPUT_POINTS
        inputs = np.concatenate([s.inputs[::stride] for s in self.training.segments], dtype=np.float64)
        extremes = inputs[np.r_[inputs.argmin(axis=0), inputs.argmax(axis=0)]]
        points = np.vstack([np.zeros(inputs.shape[1]), extremes, inputs[:: 1 + len(inputs) // _PROBES]])
        low, high, nominal, scale = map(ports.inputs.array, ("low", "high", "nominal", "scale"))
        points = np.clip(nominal + scale * np.unique(points, axis=0), low, high)
        return next((point for point in points if not self.model.settles(point)), None)

    @cached_property
    def lingers(self) -> bool:
        """Whether it has no equilibrium, or a mode that outlasts half a run.

        With its initial state such a mode can follow any drift through the training data, and fail on new runs.
        """
        radius = radius_at_rest(self.estimate.kernel, np.zeros(len(self.training.ports.inputs)))
        return radius > 1 - _TIME_CONSTANTS / self.training.typical_length or self.unsettled is not None

    def on_all(self, training: Training) -> Self:
        """The candidate on ``training``, of which its own data was a part, with nothing held out."""
        segments, states = list(training.segments), np.zeros((len(training.segments), self.estimate.order))
        place = {(segment.index, segment.offset): i for i, segment in enumerate(segments)}
        for segment, state in zip(self.training.segments, self.estimate.initial_states, strict=True):
            if (i := place.get((segment.index, segment.offset))) is not None:
                segments[i], states[i] = (
                    replace(segments[i], at_rest=segment.at_rest, first=segment.first),
                    state,
                )
        whole = self.training.with_segments(segments).with_known_past()
        return replace(self, estimate=replace(self.estimate, initial_states=states), training=whole)

    def release_moving(self) -> Self:
        """Free the initial state of runs that were taken to be at rest, but begin far from the model's rest."""
        if not any(segment.at_rest for segment in self.training.segments):
            return self
        assess(self.estimate, self.training, residuals := list[np.ndarray]())
        limits = _IN_MOTION * mean_squares(np.concatenate([errors[_OPENING:] for errors in residuals])) + 1e-8
        moving = [
            segment.at_rest and bool((mean_squares(errors[:_OPENING]) > limits).any())
            for segment, errors in zip(self.training.segments, residuals, strict=True)
        ]
        return replace(self, training=self.training.with_known_past(moving)) if any(moving) else self

    def title(self) -> str:
        return self.name or f"{self.estimate.structure.describe()} ({self.estimate.criterion})"

    def describe(self) -> str:
        known = self.validation
        error = self.estimate.log_error() if known is None else np.log(known.score.free_run + 1e-12).mean()
        return f"{self.title()}; held-out error {100 * np.exp(error):.3g} % of the outputs' spread"


def ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.score)


def by_promise(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.promise)


def best_of(candidates: Iterable[Candidate]) -> Candidate:
    return ranked(candidates)[0]


def is_stable(estimate: Estimate, training: Training) -> bool:
    """Whether a nudge to the initial state dies out along the data, and the model's equilibria are stable.

    A pole too slow for the longest run to tell from an integrator counts as stable. So does any pole of a
    structure that is meant for an unstable plant.
    """
    if estimate.diverged:
        return False
    estimate = replace(estimate, disturbance=Disturbance.none())
    segments, stride = training.segments, max(1, len(training.segments) // _PROBES)
    probe = training.with_segments(replace(segment, at_rest=False) for segment in segments[::stride])
    states, kernel = estimate.initial_states[::stride], estimate.kernel
    plain, nudged = (assess(replace(estimate, initial_states=states + d), probe) for d in (0, _NUDGE))
    if not (nudged.variances() < _AMPLIFICATION * plain.variances() + (_AMPLIFICATION * _NUDGE) ** 2).all():
        return False
    if estimate.structure.unstable:
        return True
    some = segments[:: max(1, len(segments) // _REST_PROBES)]
    points = np.vstack([s.inputs[np.linspace(0, len(s) - 1, _REST_PROBES).astype(int)] for s in some])
    return max(radius_at_rest(kernel, inputs) for inputs in points) <= 1 + 1 / max(map(len, segments))
