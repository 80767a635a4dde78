"""Levenberg-Marquardt on the free-run error, or under feedback on the one-step prediction error."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.linalg import cho_solve

from lumen_id._workers import Workers
from lumen_id.fitting._data._training import Record, Training
from lumen_id.fitting._optimiser._passes import HELD_OUT, LANES, TRAIN, Derivatives, accumulate, measure
from lumen_id.models import Kernel, Model, Ports
from lumen_id.models.internal import differentiate, settle

SKETCH_ROWS, LARGE = 8, 1000  # per parameter; past LARGE parameters half, as damping holds most of them
EXACT_BELOW = 500  # parameters; past this the matrix is summed in single precision, at twice the speed
START_PRECISION = 0.25  # of the prior on a free initial state, which has unit scale
NOISE_FLOOR = 1e-8  # the smallest variance that weights an output
NO_RESIDUALS = np.empty((0, 0))


class Structure(ABC):
    """A family of models, as a function of a vector of parameters. Signals and states have unit scale.

    Attributes:
        free: Which parameters are fitted.
        centre, precision: Their Gaussian prior.
        low, high: Their bounds.
    """

    def __init__(self, centre: np.ndarray, precision: np.ndarray, free: np.ndarray | None = None) -> None:
        self.centre, self.precision = centre, precision
        self.free = np.ones(len(centre), bool) if free is None else free
        self.low, self.high = np.full(len(centre), -np.inf), np.full(len(centre), np.inf)

    @abstractmethod
    def kernel(self, parameters: np.ndarray) -> Kernel: ...

    @abstractmethod
    def model(self, parameters: np.ndarray, ports: Ports) -> Model:
        """The same in the plant's units."""

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        """Finite differences, unless a family knows better."""
        steps = np.where(parameters + 1e-6 > self.high, -1e-6, 1e-6)
        variants = [self.kernel(moved).parameters for moved in parameters + np.diag(steps)]
        return Derivatives(variants=np.array(variants), steps=steps)

    def sample_work(self, n_states: int, predictor: bool) -> float:
        """The cost of differentiating one sample, in about a second of one core."""
        count = len(self.centre)
        return 4e-7 + count * (2e-9 * (count + n_states) + 8e-11 * n_states**2)

    def describe(self) -> str:
        return f"{self.free.sum()} parameters"

    def violations(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Further residuals that should be zero, and their Jacobian."""
        return np.empty(0), np.empty((0, len(parameters)))


@dataclass(frozen=True)
class Estimate:
    """A point of the search.

    Attributes:
        gain: The predictor's gain, states by outputs. It has no rows in a free-run fit.
        starts: Each record's initial state. For one at rest, its equilibrium.
        sums: What `measure` summed over all records.
    """

    structure: Structure
    parameters: np.ndarray
    gain: np.ndarray
    starts: np.ndarray
    sums: np.ndarray = field(default_factory=lambda: np.empty(0))
    damping: float = 1e-2

    def variances(self, part: int = TRAIN) -> np.ndarray:
        return self.sums[part, :, 1] / np.maximum(self.sums[part, :, 0], 1) + NOISE_FLOOR

    def score(self, part: int = HELD_OUT) -> float:
        """The mean logarithm of the outputs' RMS errors, so that 0.01 less is 1 % better."""
        seen = self.sums[part, :, 0] > 0
        value = 0.5 * np.log(self.variances(part)[seen]).mean() if seen.any() else self.score(TRAIN)
        return float(value) if np.isfinite(self.sums).all() else np.inf

    @property
    def redundancy(self) -> float:
        """How many samples carry one sample's worth of information, as the errors are correlated."""
        ratios = self.sums[TRAIN, :, 2] / (self.sums[TRAIN, :, 1] + NOISE_FLOOR)
        return float(np.exp(np.log(ratios.clip(1)).mean()))


@dataclass(frozen=True)
class Curvature:
    """The Gauss-Newton system. Each free initial state has a block, and a coupling to the parameters."""

    matrix: np.ndarray
    gradient: np.ndarray
    records: np.ndarray
    blocks: np.ndarray
    couplings: np.ndarray
    block_gradients: np.ndarray

    def reduced(self, damping: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The system with the initial states eliminated, and the two terms that recover their steps."""
        if not len(self.records):
            return self.matrix.copy(), self.gradient, self.block_gradients, self.couplings
        inverses = np.linalg.inv(self.blocks * (1 + damping * np.eye(self.blocks.shape[1])))
        own, shared = (inverses @ self.block_gradients[..., None])[..., 0], inverses @ self.couplings
        flat = self.couplings.reshape(-1, len(self.gradient)).T
        return (
            self.matrix - flat @ shared.reshape(len(flat.T), -1),
            self.gradient - flat @ own.ravel(),
            own,
            shared,
        )


def rest_start(kernel: Kernel, record: Record) -> np.ndarray | None:
    """The equilibrium at the record's first inputs, as a prediction would find it, if there is one."""
    state = np.zeros(kernel.n_states)
    return state if settle(kernel, state, np.ones(len(state)), record.inputs[0].astype(np.float64)) else None


def assess(estimate: Estimate, training: Training, residuals: list[np.ndarray] | None = None) -> Estimate:
    """The estimate with its errors measured. Each record's residuals are appended to ``residuals``."""
    kernel = estimate.structure.kernel(estimate.parameters)
    sums, starts = np.zeros((3, kernel.n_outputs, 3)), estimate.starts.copy()
    for start, record in zip(starts, training.records, strict=True):
        if record.at_rest and (rest := rest_start(kernel, record)) is not None:
            start[:] = rest
        kept = NO_RESIDUALS if residuals is None else np.full(record.outputs.shape, np.nan)
        measure(kernel, training.ports.delays, estimate.gain, record.signals(), start.copy(), sums, kept)
        if residuals is not None:
            residuals.append(kept)
    return replace(estimate, starts=starts, sums=sums)


def padded_columns(n_states: int, count: int) -> int:
    return -(-(n_states + count) // LANES) * LANES


def _sum_records(
    estimate: Estimate, rows_per_sample: float, task: tuple[int, Training, np.ndarray]
) -> Curvature:
    """The Gauss-Newton sums over some records, whose indices among all records are given."""
    seed, training, indices = task
    kernel = estimate.structure.kernel(estimate.parameters)
    derivatives = estimate.structure.derivatives(estimate.parameters)
    n, count = kernel.n_states, len(estimate.parameters) + estimate.gain.size
    columns, precision = padded_columns(n, count), estimate.variances() ** -0.5
    groups = int(np.clip(np.ceil(1.5 * rows_per_sample), 1, kernel.n_outputs))
    lengths = [
        len(r) - int(np.argmax(r.part[::-1] == TRAIN)) if TRAIN in r.part else 0 for r in training.records
    ]
    heights = [
        min(length * groups, max(int(np.ceil(rows_per_sample * length)), 1 if record.at_rest else 8 * n))
        for length, record in zip(lengths, training.records, strict=True)
    ]
    sketch, ends = np.zeros((sum(heights), columns), np.float32), np.cumsum(heights)
    gradient, moving = np.zeros(count), []
    for index, record, length, height, end in zip(
        indices, training.records, lengths, heights, ends, strict=True
    ):
        if not length:
            continue
        state, own = estimate.starts[index].copy(), np.zeros(columns)
        sensitivity, rest = np.zeros((n, columns), np.float32), np.empty((0, 0), np.float32)
        if record.at_rest:
            transition = differentiate(kernel, np.r_[state, record.inputs[0]][None])[1][0, :n, :n]
            rest = np.linalg.inv((1 + 1e-9) * np.eye(n) - transition).astype(np.float32)
        else:
            sensitivity[:, :n] = np.eye(n)
        rows = sketch[end - height : end]
        accumulate(
            kernel, derivatives, training.ports.delays, estimate.gain, record.signals(length), precision,
            state, sensitivity.ravel(), rest, rows.ravel(), groups, seed * 1_000_003 + int(index), own,
        )  # fmt: skip
        gradient += own[n : n + count]
        if not record.at_rest:
            moving.append((index, rows[:, :n].T.astype(np.float64) @ rows[:, : n + count], own[:n]))
    shared: np.ndarray = sketch[:, n : n + count].astype(
        np.float64 if count < EXACT_BELOW else np.float32, copy=False
    )
    products = np.array([product for _, product, _ in moving]).reshape(-1, n, n + count)
    return Curvature(
        (shared.T @ shared).astype(np.float64, copy=False),
        gradient,
        np.array([index for index, _, _ in moving], int),
        products[:, :, :n],
        products[:, :, n:],
        np.array([own for _, _, own in moving]).reshape(-1, n),
    )


def curvature(estimate: Estimate, training: Training, seed: int, workers: Workers | None = None) -> Curvature:
    """The Gauss-Newton system of the data alone. The records are grouped the same way for any ``workers``."""
    count = len(estimate.parameters) + estimate.gain.size
    rows_per_sample = (
        max(SKETCH_ROWS * count / (1 + (count > LARGE)), 2000) / estimate.sums[TRAIN, :, 0].max()
    )
    pieces = min(
        len(training.records),
        1 if workers is None else 2 ** int(np.log2(max(1, training.samples / 8000)).clip(1, 5)),
    )
    tasks = [
        (
            seed,
            replace(training, records=training.records[i::pieces]),
            np.arange(i, len(training.records), pieces),
        )
        for i in range(pieces)
    ]
    function = partial(_sum_records, estimate, rows_per_sample)
    parts = list(workers.map(function, tasks, compiled=True) if workers else map(function, tasks))
    return Curvature(
        sum((part.matrix for part in parts[1:]), parts[0].matrix),
        np.sum([part.gradient for part in parts], axis=0),
        *(
            np.concatenate([getattr(p, name) for p in parts])
            for name in ("records", "blocks", "couplings", "block_gradients")
        ),
    )


def _cost(estimate: Estimate, moving: np.ndarray, redundancy: float) -> float:
    """Twice the negative log-posterior, with each output's variance set to its best value."""
    structure = estimate.structure
    prior = structure.precision @ (estimate.parameters - structure.centre) ** 2
    prior += START_PRECISION * np.sum(estimate.starts[moving] ** 2)
    violations = structure.violations(estimate.parameters)[0]
    return (
        estimate.sums[TRAIN, :, 0] @ np.log(estimate.variances())
        + redundancy * prior
        + violations @ violations
    )


def add_priors(system: Curvature, estimate: Estimate, redundancy: float) -> None:
    structure, count = estimate.structure, len(estimate.parameters)
    violations, jacobian = structure.violations(estimate.parameters)
    if len(violations):
        system.matrix[:count, :count] += jacobian.T @ jacobian
        system.gradient[:count] -= violations @ jacobian
    system.matrix[np.diag_indices(count)] += redundancy * structure.precision
    system.gradient[:count] -= redundancy * structure.precision * (estimate.parameters - structure.centre)
    system.blocks[...] += redundancy * START_PRECISION * np.eye(estimate.starts.shape[1])
    system.block_gradients[...] -= redundancy * START_PRECISION * estimate.starts[system.records]


def _propose(estimate: Estimate, system: Curvature, damping: float) -> tuple[Estimate, float]:
    """The damped step's end, and the fall in cost that the quadratic model promises."""
    structure, count = estimate.structure, len(estimate.parameters)
    matrix, gradient, own, shared = system.reduced(damping)
    blocked = np.where(
        gradient[:count] > 0, estimate.parameters >= structure.high, estimate.parameters <= structure.low
    )
    free = np.flatnonzero(np.r_[structure.free & ~blocked, np.ones(estimate.gain.size, bool)])
    if not len(free):
        free = np.flatnonzero(structure.free)  # Every parameter presses on a bound, which will clip it.
    if len(free) < len(matrix):
        matrix = matrix[np.ix_(free, free)]
    diagonal = system.matrix.diagonal()[free] + 1e-12
    # Halfway between Levenberg's and Marquardt's scaling needs far fewer steps than either.
    scaling = damping * np.sqrt(diagonal * np.median(diagonal))
    matrix[np.diag_indices(len(free))] += scaling
    step = np.zeros(len(gradient))
    step[free] = cho_solve((np.linalg.cholesky(matrix).T, False), gradient[free], check_finite=False)
    starts, moves = estimate.starts.copy(), own - shared @ step
    starts[system.records] += moves
    promise = step @ system.gradient + scaling @ step[free] ** 2 + np.sum(moves * system.block_gradients)
    parameters = np.clip(estimate.parameters + step[:count], structure.low, structure.high)
    gain = estimate.gain + step[count:].reshape(estimate.gain.shape)
    return replace(estimate, parameters=parameters, gain=gain, starts=starts), promise


def improve(
    estimate: Estimate,
    training: Training,
    iterations: int,
    *,
    seed: int = 0,
    tolerance: float = 2e-5,
    workers: Workers | None = None,
) -> Estimate:
    """Take up to ``iterations`` steps, and stop early once the error falls by less than ``tolerance`` a step."""
    estimate = assess(estimate, training)
    moving = np.flatnonzero([not record.at_rest for record in training.records])
    damping, falls = estimate.damping, []
    for iteration in range(iterations if np.isfinite(estimate.sums).all() else 0):
        redundancy = estimate.redundancy
        system = curvature(estimate, training, seed + iteration, workers)
        add_priors(system, estimate, redundancy)
        cost = _cost(estimate, moving, redundancy)
        for attempt in range(9):
            try:
                trial, promise = _propose(estimate, system, damping)
                trial = assess(trial, training)
                fall = cost - _cost(trial, moving, redundancy) if np.isfinite(trial.sums).all() else -1.0
            except np.linalg.LinAlgError:
                fall = -1.0
            if fall > 0:
                break
            damping *= 2.0 + 2 * attempt
        else:
            return replace(estimate, damping=1e-2)
        estimate = trial
        damping = max(damping * max(0.2, 1 - (2 * min(fall / promise, 1) * 1.15 - 1) ** 3), 1e-12)
        falls.append(fall / (2 * estimate.sums[TRAIN, :, 0].sum()))
        if len(falls) >= 5 and np.mean(falls[-5:]) < tolerance:
            break
    return replace(estimate, damping=damping)
