"""Candidate models: how they are scored on held-out data, and whether they are stable."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lumen_id.datasets.internal import HELD_OUT, TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._estimate import Estimate, Structure, assess, radius_at_rest

_OVERFIT = 2  # A training error this many times below the held-out one is learned by heart.
_UNSTABLE = 1.0  # added to the score of an unstable model
_CHANCE = 0.25  # of a score, per root of the number of independent held-out errors
_PER_STEP, _PER_SEGMENT, _PER_CUBED_UNKNOWN = 1e-3, 1e-4, 1.2e-10  # seconds, for `step_work`
_NUDGE, _AMPLIFICATION = 0.02, 4  # a change of the initial state, and how much a stable model may make of it
_PROBES, _REST_PROBES = 8, 4  # segments or operating points that a test of stability looks at
_INPUT_POINTS = 5000  # among which the extreme inputs are sought
_OPENING, _IN_MOTION = 20, 12  # samples, and the ratio of error variances that shows a start in motion


@dataclass(frozen=True)
class Candidate:
    """An estimate with the data it is fitted on, whose ports carry its dead times."""

    estimate: Estimate
    training: Training
    stable: bool = True

    @classmethod
    def start(cls, structure: Structure, parameters: np.ndarray, training: Training, **given: Any) -> Self:
        """An untrained candidate. Unless other fields of `Estimate` are ``given``, a free run from state zero."""
        kernel = structure.kernel(parameters)
        gain, states = np.empty((0, kernel.n_outputs)), np.zeros((len(training.segments), kernel.n_states))
        return cls(replace(Estimate(structure, parameters, gain, states), **given), training)

    @property
    def score(self) -> float:
        """The logarithm of the error to expect on new data.

        Little held-out data is a noisy judge. So it is averaged with the training error plus a charge for each
        parameter, as in Akaike's final prediction error.
        """
        estimate, held_out = self.estimate, self.estimate.log_error(HELD_OUT)
        if not np.isfinite(held_out):
            return np.inf
        parameters, samples = estimate.structure.free.sum(), estimate.errors.counts[TRAIN].sum()
        charge = 0.5 * parameters * estimate.autocorrelation_time / samples
        trained = max(estimate.log_error(TRAIN), held_out - np.log(_OVERFIT))
        return 0.5 * (held_out + trained + charge) + (0.0 if self.stable else _UNSTABLE)

    @property
    def standard_error(self) -> float:
        """How much of a difference in `score` chance alone could make."""
        samples = max(self.estimate.errors.counts[HELD_OUT].sum(), 1)
        return _CHANCE * np.sqrt(self.estimate.autocorrelation_time / samples)

    @property
    def step_work(self) -> float:
        """The cost of one optimiser step, in about a second of one core."""
        estimate, overhead = self.estimate, _PER_STEP + _PER_SEGMENT * len(self.training.segments)
        passes = self.training.samples * estimate.structure.sample_work(estimate.order, estimate.one_step)
        return overhead + passes + _PER_CUBED_UNKNOWN * estimate.unknowns**3

    def unsettled(self) -> np.ndarray | None:
        """Inputs of the training data, or their mean, under which the model has no stable equilibrium."""
        ports, stride = self.training.ports, 1 + self.training.samples // _INPUT_POINTS
        model = self.estimate.structure.model(self.estimate.parameters, ports)
        inputs = np.concatenate([s.inputs[::stride] for s in self.training.segments], dtype=np.float64)
        extremes = inputs[np.r_[inputs.argmin(axis=0), inputs.argmax(axis=0)]]
        points = np.vstack([np.zeros(inputs.shape[1]), extremes, inputs[:: 1 + len(inputs) // _PROBES]])
        low, high, nominal, scale = map(ports.inputs.array, ("low", "high", "nominal", "scale"))
        points = np.clip(nominal + scale * np.unique(points, axis=0), low, high)
        return next((point for point in points if not model.settles(point)), None)

    def on_all(self, training: Training) -> Self:
        """The candidate on ``training``, of which its own data was a part, with nothing held out."""
        segments, states = list(training.segments), np.zeros((len(training.segments), self.estimate.order))
        place = {segment.index: i for i, segment in enumerate(segments)}
        for segment, state in zip(self.training.segments, self.estimate.initial_states, strict=True):
            if not segment.offset:
                i = place[segment.index]
                segments[i], states[i] = replace(segments[i], at_rest=segment.at_rest), state
        whole = self.training.with_segments(segments).with_known_past()
        return replace(self, estimate=replace(self.estimate, initial_states=states), training=whole)

    def release_moving(self) -> Self:
        """Free the initial state of runs that were taken to be at rest, but begin far from the model's rest."""
        residuals: list[np.ndarray] = []
        limits = _IN_MOTION * assess(self.estimate, self.training, residuals).variances()
        training = self.training.with_segments(
            s.released() if (np.nan_to_num(errors[:_OPENING] ** 2).mean(axis=0) > limits).any() else s
            for s, errors in zip(self.training.segments, residuals, strict=True)
        )
        return replace(self, training=training)

    def describe(self) -> str:
        error = 100 * np.exp(self.estimate.log_error())
        return f"{self.estimate.structure.describe()}; held-out error {error:.3g} % of the outputs' spread"


def ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.score)


def best_of(candidates: Iterable[Candidate]) -> Candidate:
    return ranked(candidates)[0]


def is_stable(estimate: Estimate, training: Training) -> bool:
    """Whether a nudge to the initial state dies out along the data, and the model's equilibria are stable.

    A pole too slow for the longest run to tell from an integrator counts as stable.
    """
    if estimate.diverged:
        return False
    segments, stride = training.segments, max(1, len(training.segments) // _PROBES)
    probe = training.with_segments(replace(segment, at_rest=False) for segment in segments[::stride])
    states, kernel = estimate.initial_states[::stride], estimate.kernel
    plain, nudged = (assess(replace(estimate, initial_states=states + d), probe) for d in (0, _NUDGE))
    if not (nudged.variances() < _AMPLIFICATION * plain.variances() + (_AMPLIFICATION * _NUDGE) ** 2).all():
        return False
    some = segments[:: max(1, len(segments) // _REST_PROBES)]
    points = np.vstack([s.inputs[np.linspace(0, len(s) - 1, _REST_PROBES).astype(int)] for s in some])
    return max(radius_at_rest(kernel, inputs) for inputs in points) <= 1 + 1 / max(map(len, segments))
