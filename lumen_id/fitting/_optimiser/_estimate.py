"""What the optimiser works on: a model structure, a point in its parameters, and the errors there."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from lumen_id.datasets.internal import HELD_OUT, TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._disturbance import Disturbance, fit_disturbance
from lumen_id.fitting._optimiser._passes import PARTS, Derivatives, ErrorSums, Predictor, measure
from lumen_id.models import Kernel, Model, Ports
from lumen_id.models.internal import linearised, settle, spectral_radius

FREE_RUN, BOX_JENKINS, INNOVATIONS = "free run", "Box-Jenkins", "innovation form"
FIRST_DAMPING = 1e-2
_FIRST_DISTURBANCE = 0.9  # its decay and its gain, until they are fitted
_NOISE_FLOOR = 1e-8  # the smallest variance that weights an output
_DIFFERENCE = 1e-6  # the step of a finite difference
_OVERHEAD, _PER_COLUMN, _PER_PRODUCT = 4e-7, 2e-9, 8e-11  # seconds per sample, for `sample_work`


class Structure(ABC):
    """A family of models, as a function of a vector of parameters. Signals and states have unit scale.

    Attributes:
        free: Which parameters are fitted.
        centre, precision: Their Gaussian prior.
        low, high: Their bounds.
        unstable: Whether it is meant for an unstable plant, which only a predictor with a gain can follow.
        integrates: Whether it has a pure integrator.
        curvature: The least damping at which a Gauss-Newton step stays near enough to be trusted.
    """

    unstable = integrates = False
    curvature = 0.0

    def __init__(self, centre: np.ndarray, precision: np.ndarray, free: np.ndarray | None = None) -> None:
        self.centre, self.precision = centre, precision
        self.free = np.ones(len(centre), bool) if free is None else free
        self.low, self.high = np.full(len(centre), -np.inf), np.full(len(centre), np.inf)

    @abstractmethod
    def kernel(self, parameters: np.ndarray) -> Kernel: ...

    @abstractmethod
    def model(self, parameters: np.ndarray, ports: Ports) -> Model:
        """The same in the plant's units."""

    def with_prior(self, centre: np.ndarray, precision: np.ndarray) -> Self:
        other = copy.copy(self)
        other.centre, other.precision = centre, precision
        return other

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        """Finite differences, unless a family knows better."""
        steps = np.where(parameters + _DIFFERENCE > self.high, -_DIFFERENCE, _DIFFERENCE)
        variants = [self.kernel(moved).parameters for moved in parameters + np.diag(steps)]
        return Derivatives(variants=np.array(variants), steps=steps)

    def sample_work(self, order: int, one_step: bool) -> float:
        """The cost of differentiating one sample, in about a second of one core."""
        count = len(self.centre)
        return _OVERHEAD + count * (_PER_COLUMN * (count + order) + _PER_PRODUCT * order**2)

    @property
    def complexity(self) -> float:
        """The number of independent parameters, by which one model is simpler than another."""
        return int(self.free.sum())

    def model_change(self, parameters: np.ndarray, change: np.ndarray) -> np.ndarray | None:
        """A small ``change`` of the parameters as `Model.shifted` takes it, or None if the model has none."""
        return None

    def describe(self) -> str:
        return f"{self.free.sum()} parameters"

    def violations(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Penalties, as further residuals that should be zero, and their Jacobian. An infinite one forbids."""
        return np.empty(0), np.empty((0, len(parameters)))

    def allows(self, parameters: np.ndarray) -> bool:
        return bool(np.isfinite(self.violations(parameters)[0]).all())


def no_errors(outputs: int) -> ErrorSums:
    return ErrorSums(*np.zeros((PARTS, outputs, len(ErrorSums._fields))).transpose(2, 0, 1))


@dataclass(frozen=True)
class Estimate:
    """A point of the search.

    Attributes:
        gain: The predictor's gain, states by outputs. It has no rows in a free-run fit.
        initial_states: One for each segment. For a segment at rest, its equilibrium.
        disturbance: The noise model of a Box-Jenkins fit.
        errors: Over all segments, once `assess` has measured them.
    """

    structure: Structure
    parameters: np.ndarray
    gain: np.ndarray
    initial_states: np.ndarray
    errors: ErrorSums = no_errors(0)  # noqa: RUF009
    damping: float = FIRST_DAMPING
    disturbance: Disturbance = Disturbance.none()  # noqa: RUF009

    @cached_property
    def kernel(self) -> Kernel:
        return self.structure.kernel(self.parameters)

    def __getstate__(self) -> dict[str, Any]:
        """Without the kernel, which is valid in this process only."""
        return {name: value for name, value in vars(self).items() if name != "kernel"}

    @cached_property
    def violations(self) -> tuple[np.ndarray, np.ndarray]:
        return self.structure.violations(self.parameters)

    @property
    def order(self) -> int:
        return self.initial_states.shape[1]

    @property
    def one_step(self) -> bool:
        """Whether the errors are one-step prediction errors, rather than those of a free run."""
        return len(self.gain) > 0

    @property
    def criterion(self) -> str:
        """Which errors are minimised."""
        return INNOVATIONS if self.one_step else BOX_JENKINS if len(self.disturbance.decay) else FREE_RUN

    def with_criterion(self, criterion: str) -> Self:
        """The same model, to be trained in that way."""
        outputs = self.gain.shape[1]
        if criterion == self.criterion:
            return self
        first = Disturbance(*np.full((2, outputs), _FIRST_DISTURBANCE))
        gain = np.zeros((self.order * (criterion == INNOVATIONS), outputs))
        return replace(self, gain=gain, disturbance=first if criterion == BOX_JENKINS else Disturbance.none())

    def predictor(self, training: Training, *, blind: bool = False) -> Predictor:
        return Predictor.of(self.kernel, training.ports.delays, self.gain, self.disturbance, blind=blind)

    @property
    def unknowns(self) -> int:
        return len(self.parameters) + self.gain.size

    @property
    def diverged(self) -> bool:
        return not np.isfinite(self.errors).all()

    def variances(self, part: int = TRAIN) -> np.ndarray:
        return self.errors.squares[part] / np.maximum(self.errors.counts[part], 1) + _NOISE_FLOOR

    def log_error(self, part: int = HELD_OUT) -> float:
        """The mean logarithm of the outputs' RMS errors, so that 0.01 less is 1 % better."""
        seen = self.errors.counts[part] > 0
        value = 0.5 * np.log(self.variances(part)[seen]).mean() if seen.any() else self.log_error(TRAIN)
        return np.inf if self.diverged else float(value)

    @cached_property
    def autocorrelation_time(self) -> float:
        """The errors' integrated autocorrelation time in samples, by the method of batch means."""
        if self.diverged:
            return 1.0
        ratios = self.errors.batch_squares[TRAIN] / (self.errors.squares[TRAIN] + _NOISE_FLOOR)
        return float(np.exp(np.log(ratios.clip(1)).mean()))


def rest_state(kernel: Kernel, inputs: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """The equilibrium under ``inputs``, as a prediction would find it, or ``otherwise`` if there is none."""
    state = np.zeros(kernel.n_states)
    return state if settle(kernel, state, np.ones(len(state)), inputs.astype(np.float64)) else otherwise


def radius_at_rest(kernel: Kernel, inputs: np.ndarray) -> float:
    """The largest pole radius at the equilibrium under ``inputs``, or 0 if there is none."""
    state = rest_state(kernel, inputs, otherwise=np.empty(0))
    return spectral_radius(linearised(kernel, state, inputs).a) if len(state) else 0.0


def assess(
    estimate: Estimate, training: Training, residuals: list[np.ndarray] | None = None, *, blind: bool = False
) -> Estimate:
    """The estimate with its errors measured. Each segment's residuals are appended to ``residuals``."""
    kernel = (predictor := estimate.predictor(training, blind=blind)).kernel
    errors, states = no_errors(kernel.n_outputs), estimate.initial_states.copy()
    for state, segment in zip(states, training.segments, strict=True):
        if segment.at_rest:
            state[:] = rest_state(kernel, segment.inputs[0], state)
        kept = np.empty((0, 0)) if residuals is None else np.full(segment.outputs.shape, np.nan)
        measure(predictor, segment.signals(), state.copy(), errors, kept)
        if residuals is not None:
            residuals.append(kept)
    return replace(estimate, initial_states=states, errors=errors)


def training_disturbance(residuals: list[np.ndarray], training: Training) -> Disturbance:
    """The disturbance in the training samples' ``residuals``."""
    pairs = [(errors, s.part == TRAIN) for errors, s in zip(residuals, training.segments, strict=True)]
    return fit_disturbance([np.where(seen[:, None], errors, np.nan) for errors, seen in pairs if seen.any()])[
        0
    ]
