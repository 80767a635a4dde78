"""The optimiser that every MPC shares: a steady-state target, then one Gauss-Newton step on the plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import daqp
import numpy as np

from lumen_id._arguments import instance, listed, number, store, whole_number
from lumen_id._compiled import Record, entry_point, padded
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._mpc._planner_kernels import (
    LANES,
    UNBOUNDED,
    YIELD,
    accept_plan,
    pose_plan,
    pose_target,
)
from lumen_id.control._task._response import (
    check_task,
    error_units,
    middle_setpoint,
    rest_point,
    rise_samples,
    step_responses,
    training_samples,
)
from lumen_id.control._task._task import Task
from lumen_id.models import Kernel, Model

MAX_HORIZON = 2000
_CHECKS = 6  # samples of the horizon at which limits are checked
_LIMIT_WEIGHT = 2.0  # per sample of the horizon, and per share of an output's reach
_PULL = 3e-3  # towards the target's commands, where they are more than the set points need
_TARGET_WEIGHT, _ECONOMY = 1e4, 2e-3  # of set points and limits, and of the output to minimise
_CAUTION = 5e-5  # per squared standard deviation from the training data's commands
_PATIENCE = 3  # failed solves in a row for which the last plan is followed


@dataclass(frozen=True, kw_only=True)
class MpcSettings:
    """How an MPC weighs and constrains. The defaults adapt to the model's gains and speed.

    Attributes:
        horizon: Seconds to look ahead, beyond the dead time. The default is twice the rise time.
        move_weight: The cost of moving a command, relative to the error that the move would cause in one
            sample once it has acted. Raise it for calmer commands, or for a poor model.
        weights: A factor on the squared error of any tracked output, measured in its set points' range.
        rate: The fastest that a command may move, in its unit per second: one number, or some by name.
        margin: The share of each limit by which the plan stays clear of it.
        priority: The set points to keep when not all can be met. The default is those that have a limit.
        tolerance: The relative error beyond which a set point counts as lost.
        linearisations: How often the model is linearised along the horizon.
    """

    horizon: float | None = None
    move_weight: float = 0.3
    weights: Mapping[str, float] = field(default_factory=dict)
    rate: float | Mapping[str, float] | None = None
    margin: float = 0.005
    priority: Sequence[str] | None = None
    tolerance: float = 0.01
    linearisations: int = 3

    def __post_init__(self) -> None:
        rates = self.rate.values() if isinstance(self.rate, Mapping) else [self.rate]
        positive: dict[str, Any] = {
            "horizon": listed(self.horizon),
            "move_weight": [self.move_weight],
            "weights": instance("The MPC's weights", self.weights, Mapping).values(),  # type: ignore[type-abstract]
            "rate": [rate for rate in rates if rate is not None],
            "tolerance": [self.tolerance],
        }
        for name, values in positive.items():
            if not all(number(f"The MPC's {name}", value) > 0 for value in values):
                raise LumenError(f"The MPC's {name} must be positive and finite, not {getattr(self, name)}.")
        if not 0 <= number("The MPC's margin", self.margin) < 0.5:
            raise LumenError(f"The MPC's margin is a share from 0 to 0.5, not {self.margin}.")
        store(self, linearisations=whole_number("linearisations", self.linearisations, 1, MAX_HORIZON))
        if isinstance(self.priority, str):
            store(self, priority=(self.priority,))


class _Problem(NamedTuple):
    """A quadratic program as DAQP takes it. The bounds start with those of the variables."""

    hessian: np.ndarray
    gradient: np.ndarray
    matrix: np.ndarray
    upper: np.ndarray
    lower: np.ndarray


def _soft_problem(size: int, slacks: int, rows: int, weight: float) -> _Problem:
    """Room for ``size`` variables, then slacks that cost ``weight``, and ``rows`` constraints."""
    total = size + slacks
    hessian, gradient = np.zeros((total, total)), np.zeros(total)
    hessian[size:, size:], gradient[size:] = 10 * weight * np.eye(slacks), weight
    lower = np.full(total + rows, -UNBOUNDED)
    lower[size:total] = 0.0
    return _Problem(hessian, gradient, np.zeros((rows, total)), np.full(total + rows, UNBOUNDED), lower)


def _spread(first: int, last: int, count: int) -> np.ndarray:
    """Up to ``count`` samples from ``first`` to ``last``, closer together at the start."""
    return np.unique(np.round(first + (last - first) * np.linspace(0, 1, count) ** 1.7).astype(np.int64))


class Planner(Record):
    """Plans the commands from a state, offsets and health that its owner writes into its arrays.

    The plan runs straight between knots that double their spacing. Its cost is the mean over ``samples``
    predictions, one per row of ``health``, and its limits hold for the worst of them.

    Args:
        preview: Whether ``health`` has a row for each sample of the horizon.
        slopes: A smoother stand-in for the model's kernel, to take Jacobians from.
    """

    _local = ("kernel", "slope_kernel", "_steps")

    kernel: Kernel
    slope_kernel: Kernel
    # What the owner writes.
    state: np.ndarray  # delay-augmented
    offsets: np.ndarray
    health: np.ndarray  # samples, times, health inputs
    stuck_at: np.ndarray  # NaN for a command that acts
    free_for: np.ndarray  # how many more of each command's values will act
    setpoint: np.ndarray
    # The commands.
    last: np.ndarray
    low: np.ndarray
    high: np.ndarray
    span: np.ndarray
    rate: np.ndarray  # per sample, as a share of the span
    delays: np.ndarray
    lines: np.ndarray
    knots: np.ndarray
    plan: np.ndarray  # knots by commands
    left: np.ndarray  # for each sample, the knot before it,
    share: np.ndarray  # and how far it is to the next
    move_weight: float
    pull: np.ndarray
    penalty: np.ndarray  # the Hessian of the two
    # The outputs. `watched` lists the tracked ones, those with limits, and last any to minimise.
    watched: np.ndarray
    weights: np.ndarray
    present_weights: np.ndarray
    target_weights: np.ndarray
    yielding: np.ndarray
    units: np.ndarray  # of a relative error, or 0 for the set point itself
    tolerance: float
    economy: float
    familiar: np.ndarray  # tracked outputs and then commands, by training samples
    sharpness: np.ndarray
    caution: float
    box: np.ndarray
    history: np.ndarray  # the last two set points
    references: np.ndarray
    bounded: np.ndarray  # for each bound, its place in `watched`
    bounds: np.ndarray
    bound_scales: np.ndarray  # negative for a lower bound
    checks: np.ndarray
    # The results.
    counts: np.ndarray  # samples taken
    rest: np.ndarray  # the target's state and commands
    shortfall: np.ndarray  # each error at the end of the horizon
    loss: np.ndarray  # the error that will remain, in tolerances
    predicted: np.ndarray
    target_problem: tuple
    plan_problem: tuple
    # Scratch space.
    anchors: np.ndarray
    state_scale: np.ndarray
    z: np.ndarray
    out: np.ndarray
    jacobian: np.ndarray
    work: np.ndarray
    square: np.ndarray
    column: np.ndarray
    rest_slopes: np.ndarray
    moved: np.ndarray
    following: np.ndarray
    sensitivity: np.ndarray
    curvature: np.ndarray
    factors: np.ndarray
    closeness: np.ndarray

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: MpcSettings,
        *,
        samples: int = 1,
        preview: bool = False,
        slopes: Kernel | None = None,
    ) -> None:
        check_task(model, task)
        instance("The MPC's settings", settings, MpcSettings)
        self.model, self._slopes, ports = model, slopes, model.ports
        point = rest_point(model, task, middle_setpoint(task))
        if settings.horizon is None:
            horizon = int(np.clip(2 * rise_samples(model, task, point), 10, 120))
        else:
            horizon = round(settings.horizon / ports.dt)
        if not 3 <= horizon <= MAX_HORIZON:
            raise LumenError(
                f"A horizon of {settings.horizon:g} s has {horizon:.7g} samples. "
                f"Choose {3 * ports.dt:g} to {MAX_HORIZON * ports.dt:g} s."
            )
        steps = horizon + int(ports.commands.delays.max()) + 1
        self._lay_out_commands(task, settings, horizon, steps)
        reach = np.linalg.norm(step_responses(model, point, horizon) * self.span, axis=2).max(axis=0)
        reach = np.maximum(reach, 1e-3 * ports.outputs.array("scale"))
        self._weigh_setpoints(task, settings, reach)
        self._watch_limits(task, settings, reach)
        self.familiar, self.caution = training_samples(model, task), _CAUTION
        self.sharpness = 2.0 / ports.outputs.array("scale")[self.watched[: len(task.tracked)]]
        self._allocate(samples, steps, preview)
        self.anchors[_spread(0, steps, settings.linearisations + 1)[:-1]] = True
        self._pose_constants(horizon, steps, limited=settings.rate is not None)
        self.reset(point[model.order :][: len(self.span)])

    def _lay_out_commands(self, task: Task, settings: MpcSettings, horizon: int, steps: int) -> None:
        ports, names = self.model.ports, task.command_names
        self.low, self.high, self.span = task.low, task.high, task.high - task.low
        rates = settings.rate if isinstance(settings.rate, Mapping) else dict.fromkeys(names, settings.rate)
        for name in rates:
            check_choice("command", name, names)
        self.rate = np.minimum([(rates.get(name) or np.inf) * ports.dt for name in names] / self.span, 1.0)
        self.delays, self.lines = ports.commands.delays, self.model.delay_lines.astype(np.int64)
        doubling = 2 ** np.arange(12)
        self.knots = np.r_[0, doubling[doubling < 0.6 * horizon], horizon - 1].astype(np.int64)
        position = np.interp(np.arange(steps), self.knots, np.arange(len(self.knots)))
        self.left = np.minimum(position.astype(np.int64), len(self.knots) - 2)
        self.share = position - self.left
        self.move_weight = float(settings.move_weight)
        self.pull = _PULL * np.gradient(self.knots) * (len(names) > len(task.tracked))

    def _weigh_setpoints(self, task: Task, settings: MpcSettings, reach: np.ndarray) -> None:
        """Weights are scaled so that a command's whole range is worth an error of about 1."""
        for name in (*settings.weights, *(settings.priority or ())):
            check_choice("tracked output", name, task.tracked)
        reach = reach[[self.model.ports.outputs.names.index(name) for name in task.tracked]]
        self.box = np.array([task.references.low, task.references.high], np.float64)
        ranges = self.box[1] - self.box[0]
        weights = [settings.weights.get(name, 1.0) for name in task.tracked] / (
            ranges if ranges.all() else reach
        ) ** 2
        self.weights = weights / np.exp(np.mean(np.log(weights * reach**2)))
        kept = [limit.name for limit in task.enforced] if settings.priority is None else settings.priority
        self.yielding = ~np.isin(task.tracked, kept) & np.isin(task.tracked, kept).any()
        self.target_weights = _TARGET_WEIGHT * np.where(self.yielding, YIELD, 1.0) / reach**2
        self.units, self.tolerance = error_units(task, np.zeros(len(ranges))), float(settings.tolerance)

    def _watch_limits(self, task: Task, settings: MpcSettings, reach: np.ndarray) -> None:
        outputs = self.model.ports.outputs.names
        minimised = [task.minimise] if task.minimise else []
        limits = task.enforced
        for name in (*(limit.name for limit in limits), *minimised):
            if name not in outputs:
                raise LumenError(
                    f"The task watches '{name}', which the model does not predict. Fit the model with that "
                    "output, or take it out of the task."
                )
        names = list(dict.fromkeys([*task.tracked, *(limit.name for limit in limits)]))
        sides = [
            (
                names.index(limit.name),
                bound - sign * min(settings.margin * abs(bound), (limit.high - limit.low) / 10),
                sign,
            )
            for limit in limits
            for bound, sign in ((limit.low, -1), (limit.high, 1))
            if np.isfinite(bound)
        ]
        economical = bool(minimised) and len(self.span) > len(task.tracked)
        self.watched = np.array([outputs.index(name) for name in names + minimised * economical], np.int64)
        self.economy = float(_ECONOMY / reach[self.watched[-1]] * economical)
        places, bounds, signs = np.reshape(sides, (-1, 3)).T
        self.bounded, self.bounds = places.astype(np.int64), np.array(bounds, np.float64)
        self.bound_scales = signs / reach[self.watched[self.bounded]]

    def _allocate(self, samples: int, steps: int, preview: bool) -> None:
        model, ports = self.model, self.model.ports
        n, m, count, watched = model.order, len(ports.outputs), len(self.span), len(self.watched)
        size = len(self.knots) * count
        width = padded(size, LANES)
        shapes: dict[str, Any] = {
            "state": model.delay_lines[-1],
            "offsets": m,
            "health": (samples, steps if preview else 1, len(ports.health)),
            "last stuck_at": count,
            "setpoint present_weights shortfall": len(self.weights),
            "history": (2, len(self.weights)),
            "references": (steps, len(self.weights)),
            "plan": (len(self.knots), count),
            "rest": n + count,
            "loss": 1,
            "predicted": (steps, watched),
            "z": n + len(ports.inputs),
            "out": n + m,
            "jacobian": (n + m, n + len(ports.inputs)),
            "work": model.kernel.work_size,
            "square": (n, n),
            "column": n,
            "rest_slopes": (count + 1, n + watched),
            "moved": (n + count, width),
            "following": (n, width),
            "sensitivity": (steps * watched, width),
            "curvature": (size, width),
            "factors": steps,
            "closeness": self.familiar.shape[1],
        }
        for names, shape in shapes.items():
            for name in names.split():
                setattr(self, name, np.zeros(shape))
        self.free_for, self.counts = np.zeros(count, np.int64), np.zeros(1, np.int64)
        self.anchors, self.state_scale = np.zeros(steps, bool), model.state_scale.copy()
        self.health[:] = ports.health.array("nominal")

    def _pose_constants(self, horizon: int, steps: int, *, limited: bool) -> None:
        count, size, slacks = len(self.span), self.plan.size, len(self.bounds)
        self.checks = _spread(int(self.delays.min()) + 2, steps - 1, _CHECKS)
        moves = np.eye(size) - np.eye(size, k=-count)
        gaps = np.repeat(np.diff(self.knots, prepend=-1), count)
        self.penalty = self.move_weight * (moves.T / gaps) @ moves + np.diag(np.repeat(self.pull, count))
        target = _soft_problem(count, slacks, slacks, _TARGET_WEIGHT)
        target.matrix[:, count:] = -np.eye(slacks)
        rows = slacks * len(self.checks)
        plan = _soft_problem(size, slacks, rows + size * limited, _LIMIT_WEIGHT * horizon)
        # Early samples are softer, so that a breach that is too near to prevent does not excuse later ones.
        softness = horizon / (self.checks - self.delays.min())
        plan.matrix[:rows, size:] = -np.kron(np.eye(slacks), softness[:, None])
        plan.matrix[rows:, :size] = moves[: size * limited]
        self.target_problem, self.plan_problem = tuple(target), tuple(plan)

    def _bind(self) -> None:
        self.kernel, self.slope_kernel = self.model.kernel, self._slopes or self.model.kernel

    @cached_property
    def _steps(self) -> tuple[Callable[..., Any], ...]:
        return (
            entry_point(pose_target, self.handle),
            entry_point(pose_plan, self.handle, self.last),
            entry_point(accept_plan, self.handle, self.last),
        )

    def reset(self, commands: np.ndarray) -> None:
        """Start from holding ``commands``."""
        self.plan[:] = self.last[:] = np.clip(commands, self.low, self.high)
        self.stuck_at[:], self.free_for[:] = np.nan, len(self.predicted)
        self.counts[:], self.shortfall[:], self.loss[:], self.history[:] = 0, 0.0, 0.0, self.box.mean(axis=0)
        self.failures = self._failing = 0

    def solve(self) -> bool:
        """Put the next commands in `last`, and say whether they come from a successful solve."""
        handle, (target, plan, accept) = self.handle, self._steps
        if not self.counts[0] or self._failing:
            self.rest[:] = np.concatenate([self.state[: self.model.order], self.last])
        target(handle)
        move = _solution(self.target_problem)
        change = self._improve() if plan(handle, np.zeros(len(self.last)) if move is None else move) else None
        if change is None:
            self.fall_back()
            return False
        self._failing = 0
        accept(handle, change)
        return True

    def _improve(self) -> np.ndarray | None:
        return _solution(self.plan_problem)

    def fall_back(self) -> None:
        """Follow the last good plan for a few samples, and then hold."""
        self.failures += 1
        self._failing += 1
        self.shortfall[:] = self.loss[:] = 0.0
        if self._failing > _PATIENCE:
            self.plan[:] = self.last
        accept_plan(self.handle, np.zeros(self.plan.size))


def _solution(problem: tuple) -> np.ndarray | None:
    """DAQP reports success for NaN input, so the cost is checked as well."""
    solution, cost, status, _ = daqp.solve(*problem)
    return solution if status > 0 and abs(cost) < UNBOUNDED else None
