"""Levenberg-Marquardt on the free-run error, or on the one-step prediction error.

Correlated errors carry less information than their number suggests. So the priors are weighted up by the errors'
integrated autocorrelation time.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrs

from lumen_id._compiled import padded
from lumen_id._levenberg_marquardt import Attempt, damped_step
from lumen_id._workers import Workers
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Segment, Training
from lumen_id.fitting._optimiser._estimate import (
    BOX_JENKINS,
    FIRST_DAMPING,
    Estimate,
    assess,
    training_disturbance,
)
from lumen_id.fitting._optimiser._passes import LANES, Sketch, Trajectory, accumulate
from lumen_id.models.internal import linearised

TIGHT, MODERATE, LOOSE = 2e-5, 1e-4, 1e-3  # tolerances: the relative fall of the error in a step
SKETCH_ROWS, _LARGE = 8, 1000  # per unknown; past _LARGE unknowns half, as damping holds most of them
_FEWEST_ROWS, _STATE_ROWS = 2000, 8  # of the whole sketch, and for each entry of a free initial state
_GROUPS_PER_ROW = 1.5  # so that every row of the sketch gets a group, though some samples are not trained on
# Past so many unknowns, or under a damping that hides the rounding, the matrix is summed in single precision.
_EXACT_BELOW, _HIDING_DAMPING = 500, 1e-5
_TASK_SAMPLES, _MOST_HALVINGS = 8000, 5  # The segments are shared among 2 to 32 tasks of at least this size.
_SEED_STRIDE = 1_000_003  # a prime beyond any number of segments, so that each has signs of its own
_STATE_PRECISION = 0.25  # of the prior on a free initial state, which has unit scale
_NOISE_STEPS = 4  # between fits of a disturbance
_RECENT = 4  # steps over which convergence is judged
_NEGLIGIBLE = 0.25  # a fall of the cost in a step, of which chance alone gives 1 for each parameter


@dataclass(frozen=True)
class Curvature:
    """The Gauss-Newton system. Each ``moving`` segment has a block for its initial state, and a coupling."""

    matrix: np.ndarray
    gradient: np.ndarray
    moving: np.ndarray
    blocks: np.ndarray
    couplings: np.ndarray
    block_gradients: np.ndarray

    def reduced(self, damping: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The Schur complement without the initial states, its gradient, and two terms that recover their steps."""
        if not len(self.moving):
            return self.matrix.copy(), self.gradient, self.block_gradients, self.couplings
        inverses = np.linalg.inv(self.blocks * (1 + damping * np.eye(self.blocks.shape[1])))
        own, shared = (inverses @ self.block_gradients[..., None])[..., 0], inverses @ self.couplings
        flat = self.couplings.reshape(-1, len(self.gradient)).T
        matrix = self.matrix - flat @ shared.reshape(len(flat.T), -1)
        return matrix, self.gradient - flat @ own.ravel(), own, shared


class _Share(NamedTuple):
    """A segment's samples up to the last that is trained on, and its `Sketch.groups` and rows of the sketch."""

    length: int
    groups: int
    rows: int


def _sketch_share(segment: Segment, per_sample: float, order: int) -> _Share:
    trained, outputs = np.flatnonzero(segment.part == TRAIN), segment.outputs.shape[1]
    # Only the first few samples show a free initial state's fast modes. With their outputs summed, the state's block
    # would lack rank, and its steps would overshoot until the damping stalled the whole fit.
    groups = min(math.ceil(_GROUPS_PER_ROW * per_sample), outputs) if segment.at_rest else outputs
    rows = max(math.ceil(per_sample * len(trained)), 1 if segment.at_rest else _STATE_ROWS * order)
    return _Share(int(trained[-1]) + 1 if len(trained) else 0, groups, min(len(trained) * groups, rows))


def _sum_segments(estimate: Estimate, seed: int, damping: float, task: tuple[Training, range]) -> Curvature:
    """The Gauss-Newton sums over some segments, whose indices among all segments are given."""
    (training, indices), n, count = task, estimate.order, estimate.unknowns
    predictor = estimate.predictor(training)
    derivatives, weight = estimate.structure.derivatives(estimate.parameters), estimate.variances() ** -0.5
    wanted = max(SKETCH_ROWS * count / (1 + (count > _LARGE)), _FEWEST_ROWS)
    per_sample, columns = wanted / estimate.errors.counts[TRAIN].max(), padded(n + count, LANES)
    shares = [_sketch_share(segment, per_sample, n) for segment in training.segments]
    ends = np.cumsum([share.rows for share in shares])
    sketch, gradient = np.zeros((ends[-1], columns), np.float32), np.zeros(count)
    moving, products, slopes = [], [], []
    for index, segment, share, rows in zip(
        indices, training.segments, shares, np.split(sketch, ends[:-1]), strict=True
    ):
        if not share.length:
            continue
        state = estimate.initial_states[index].copy()
        if segment.at_rest:
            transition = linearised(predictor.kernel, state, segment.inputs[0]).a
            rest = np.linalg.inv((1 + 1e-9) * np.eye(n) - transition).astype(np.float32)
            trajectory = Trajectory(state, np.zeros(n * columns, np.float32), rest)
        else:
            trajectory = Trajectory(state, np.eye(n, columns, dtype=np.float32).ravel())
        sums = Sketch(np.zeros(columns), rows.ravel(), weight, share.groups, seed * _SEED_STRIDE + index)
        accumulate(predictor, derivatives, segment.signals(share.length), trajectory, sums)
        gradient += sums.gradient[n : n + count]
        if not segment.at_rest:
            moving.append(index)
            products.append(rows[:, :n].T.astype(np.float64) @ rows[:, : n + count])
            slopes.append(sums.gradient[:n])
    exact = count < _EXACT_BELOW and damping < _HIDING_DAMPING
    shared: np.ndarray = sketch[:, n : n + count].astype("f8" if exact else "f4", copy=False)
    matrix = (shared.T @ shared).astype(np.float64, copy=False)
    blocks, couplings = np.split(np.reshape(products, (-1, n, n + count)), [n], axis=2)
    return Curvature(matrix, gradient, np.array(moving, int), blocks, couplings, np.reshape(slopes, (-1, n)))


def curvature(
    estimate: Estimate, training: Training, seed: int, workers: Workers | None = None, damping: float = 0.0
) -> Curvature:
    """The Gauss-Newton system of the data alone. The segments are grouped the same way for any ``workers``."""
    segments, halvings = training.segments, np.log2(training.samples / _TASK_SAMPLES).clip(1, _MOST_HALVINGS)
    n = min(len(segments), 1 if workers is None else 2 ** int(halvings))
    tasks = [(training.with_segments(segments[i::n]), range(i, len(segments), n)) for i in range(n)]
    function = partial(_sum_segments, estimate, seed, damping)
    parts = list(workers.map(function, tasks, compiled=True) if workers else map(function, tasks))
    joined = ("moving", "blocks", "couplings", "block_gradients")
    return Curvature(
        sum((part.matrix for part in parts[1:]), parts[0].matrix),
        np.sum([part.gradient for part in parts], axis=0),
        *(np.concatenate([getattr(part, name) for part in parts]) for name in joined),
    )


def posterior(estimate: Estimate, data: Training, seed: int = 0, workers: Workers | None = None) -> Curvature:
    """The Gauss-Newton system of the data, the priors and the penalties."""
    return with_priors(curvature(estimate, data, seed, workers), estimate)


def with_priors(system: Curvature, estimate: Estimate) -> Curvature:
    """Add the priors and the penalties to ``system``, in place."""
    structure, weight, count = estimate.structure, estimate.autocorrelation_time, len(estimate.parameters)
    violations, jacobian = estimate.violations
    if len(violations):
        system.matrix[:count, :count] += jacobian.T @ jacobian
        system.gradient[:count] -= violations @ jacobian
    system.matrix[np.diag_indices(count)] += weight * structure.precision
    system.gradient[:count] -= weight * structure.precision * (estimate.parameters - structure.centre)
    system.blocks[...] += weight * _STATE_PRECISION * np.eye(estimate.order)
    system.block_gradients[...] -= weight * _STATE_PRECISION * estimate.initial_states[system.moving]
    return system


def _cost(estimate: Estimate, training: Training, prior_weight: float) -> float:
    """Twice the negative log-posterior, with each output's variance set to its best value."""
    structure, moving = estimate.structure, [not segment.at_rest for segment in training.segments]
    prior = structure.precision @ (estimate.parameters - structure.centre) ** 2
    prior += _STATE_PRECISION * np.sum(estimate.initial_states[moving] ** 2)
    violations, _ = estimate.violations
    misfit = estimate.errors.counts[TRAIN] @ np.log(estimate.variances())
    return misfit + prior_weight * prior + violations @ violations


def damping_scale(diagonal: np.ndarray) -> np.ndarray:
    """Halfway between Levenberg's and Marquardt's scaling, which needs far fewer steps than either."""
    return np.sqrt(diagonal * np.sort(diagonal)[len(diagonal) // 2])


def damped_move(estimate: Estimate, system: Curvature, damping: float) -> tuple[Estimate, float]:
    """The damped step's end, and the fall in cost that the quadratic model promises."""
    structure, parameters, count = estimate.structure, estimate.parameters, len(estimate.parameters)
    matrix, gradient, own, shared = system.reduced(damping)
    blocked = np.where(gradient[:count] > 0, parameters >= structure.high, parameters <= structure.low)
    free = np.flatnonzero(np.r_[structure.free & ~blocked, np.ones(estimate.gain.size, bool)])
    if not len(free):
        free = np.flatnonzero(structure.free)  # Every parameter presses on a bound, which will clip it.
    if len(free) < len(matrix):
        matrix = matrix[np.ix_(free, free)]
    scaling = damping * damping_scale(system.matrix.diagonal()[free] + 1e-12)
    matrix[np.diag_indices(len(free))] += scaling
    step = np.zeros(len(gradient))
    step[free] = dpotrs(np.linalg.cholesky(matrix).T, gradient[free])[0]
    initial_states, moves = estimate.initial_states.copy(), own - shared @ step
    initial_states[system.moving] += moves
    promised = step @ system.gradient + scaling @ step[free] ** 2 + np.sum(moves * system.block_gradients)
    parameters = np.clip(parameters + step[:count], structure.low, structure.high)
    gain = estimate.gain + step[count:].reshape(estimate.gain.shape)
    return replace(estimate, parameters=parameters, gain=gain, initial_states=initial_states), promised


def _attempt(estimate: Estimate, training: Training, system: Curvature, damping: float) -> Attempt[Estimate]:
    try:
        moved, promised = damped_move(estimate, system, damping)
        moved = assess(moved, training)
        cost = np.inf if moved.diverged else _cost(moved, training, estimate.autocorrelation_time)
    except np.linalg.LinAlgError:
        return Attempt(estimate, np.inf)
    return Attempt(moved, cost, promised)


@np.errstate(all="ignore")
def improve(
    estimate: Estimate,
    training: Training,
    iterations: int,
    tolerance: float = TIGHT,
    *,
    seed: int = 0,
    workers: Workers | None = None,
) -> Estimate:
    """Take up to ``iterations`` steps, and stop early once the error falls by less than ``tolerance`` a step."""
    estimate, falls = assess(estimate, training), list[float]()
    for iteration in range(0 if estimate.diverged else iterations):
        if estimate.criterion == BOX_JENKINS and iteration % _NOISE_STEPS == _NOISE_STEPS - 1:
            assess(estimate, training, residuals := list[np.ndarray]())
            estimate = assess(
                replace(estimate, disturbance=training_disturbance(residuals, training)), training
            )
        system = with_priors(
            curvature(estimate, training, seed + iteration, workers, estimate.damping), estimate
        )
        cost = _cost(estimate, training, estimate.autocorrelation_time)
        step, damping = damped_step(partial(_attempt, estimate, training, system), cost, estimate.damping)
        if step is None:
            return replace(estimate, damping=FIRST_DAMPING)
        estimate = replace(step.point, damping=damping)
        falls.append(cost - step.cost)
        enough = max(2 * tolerance * estimate.errors.counts[TRAIN].sum(), _NEGLIGIBLE)
        if len(falls) >= _RECENT and np.mean(falls[-_RECENT:]) < enough:
            break
    return estimate
