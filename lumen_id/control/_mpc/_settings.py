"""What stays fixed while an MPC runs: the user's settings, and the knots, cost and limits that follow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lumen_id._arguments import instance, listed, number, store, whole_number
from lumen_id._compiled import Record
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._task._response import rise_samples, training_samples
from lumen_id.control._task._task import Task
from lumen_id.models import Model

_MIN_HORIZON, _MAX_HORIZON, _DEFAULT_HORIZONS = 3, 2000, (10, 120)  # samples
TARGET_WEIGHT = 1e4  # of set points and limits in the target's cost, so that they outrank the rest
YIELD = 2e-3  # the weight of a set point that has to give way, relative to its own
_ECONOMY = 2e-3  # the weight of the output to minimise, per share of its reach
_PULL = 3e-3  # per sample, towards the target's commands, where they are more than the set points need
_MOST_BACK_OFF = 0.4  # of the room between two bounds on one output
_CHECKS = 6  # samples of the horizon at which limits are checked


@dataclass(frozen=True, kw_only=True)
class MpcSettings:
    """How an MPC weighs and constrains. The defaults adapt to the model's gains and speed.

    Attributes:
        horizon: Seconds to look ahead, beyond the dead time. The default is twice the rise time.
        move_weight: The cost of moving a command, relative to the error that the move would cause in one
            sample once it has acted. Raise it for calmer commands, or for a poor model.
        weights: A factor on the squared error of any tracked output, measured in its set points' range. If
            one of them is constant, all are measured in their spread in the training data.
        rate: The fastest that a command may move, in its unit per second: one number, or some by name.
        margin: The share of each limit by which the plan stays clear of it.
        priority: The set points to keep when not all can be met. The default is those that have a limit.
        tolerance: The relative error beyond which a set point counts as lost.
        linearisations: How often the model is linearised along the horizon. A large move adds more.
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
        store(self, linearisations=whole_number("linearisations", self.linearisations, 1, _MAX_HORIZON))
        if isinstance(self.priority, str):
            store(self, priority=(self.priority,))


def _spread(first: int, last: int, count: int) -> np.ndarray:
    """Up to ``count`` samples from ``first`` to ``last``, closer together at the start."""
    return np.unique(np.round(first + (last - first) * np.linspace(0, 1, count) ** 1.7).astype(np.int64))


def _horizon(model: Model, task: Task, point: np.ndarray, seconds: float | None) -> int:
    if seconds is None:
        return int(np.clip(2 * rise_samples(model, task, point), *_DEFAULT_HORIZONS))
    dt = model.ports.dt
    if not _MIN_HORIZON <= (horizon := round(seconds / dt)) <= _MAX_HORIZON:
        raise LumenError(
            f"A horizon of {seconds:g} s has {horizon:.7g} samples. "
            f"Choose {_MIN_HORIZON * dt:g} to {_MAX_HORIZON * dt:g} s."
        )
    return horizon


class Moves(Record):
    """How the commands may move. A plan runs straight between knots that double their spacing."""

    low: np.ndarray
    high: np.ndarray
    span: np.ndarray
    rate: np.ndarray  # the largest move per sample, as a share of the span
    delays: np.ndarray
    delay_lines: np.ndarray  # where each command's starts in the model's state
    knots: np.ndarray  # samples from now
    gaps: np.ndarray  # samples from the knot before, or from the last commands
    left: np.ndarray  # for each predicted sample, the knot before it,
    share: np.ndarray  # and how far it is to the next
    linearised: np.ndarray  # for each predicted sample, whether it takes a new Jacobian
    weight: float  # of a squared move
    pull: np.ndarray  # for each knot, the weight of its squared distance from the target's commands
    hessian: np.ndarray  # of those two terms

    def __init__(self, model: Model, task: Task, settings: MpcSettings, point: np.ndarray) -> None:
        ports, names = model.ports, task.command_names
        horizon = _horizon(model, task, point, settings.horizon)
        self.low, self.high, self.span = task.low, task.high, task.high - task.low
        rates = settings.rate if isinstance(settings.rate, Mapping) else dict.fromkeys(names, settings.rate)
        for name in rates:
            check_choice("command", name, names)
        self.rate = np.minimum([(rates.get(name) or np.inf) * ports.dt for name in names] / self.span, 1.0)
        self.delays, self.delay_lines = ports.commands.delays, model.delay_lines.astype(np.int64)
        self.horizon, self.steps = horizon, horizon + int(self.delays.max()) + 1
        doubling = 2 ** np.arange(_MAX_HORIZON.bit_length())
        self.knots = np.r_[0, doubling[doubling < 0.6 * horizon], horizon - 1].astype(np.int64)
        self.gaps = np.diff(self.knots, prepend=-1)
        position = np.interp(np.arange(self.steps), self.knots, np.arange(len(self.knots)))
        self.left = np.minimum(position.astype(np.int64), len(self.knots) - 2)
        self.share, self.weight = position - self.left, float(settings.move_weight)
        self.linearised = np.isin(range(self.steps), _spread(0, self.steps, settings.linearisations + 1)[:-1])
        self.pull = _PULL * np.gradient(self.knots) * (len(names) > len(task.tracked))
        gaps, pull = np.repeat([self.gaps, self.pull], len(names), axis=1)
        self.differences = np.eye(len(gaps)) - np.eye(len(gaps), k=-len(names))  # from a plan to its moves
        self.hessian = self.weight * (self.differences.T / gaps) @ self.differences + np.diag(pull)


class Objective(Record):
    """The cost of the outputs. An output's ``reach`` is how far the commands can move it in the horizon."""

    watched: np.ndarray  # the outputs to predict: tracked ones, those with limits, and last any to minimise
    low: np.ndarray  # of the set points
    high: np.ndarray
    weights: np.ndarray  # of the squared errors, scaled so that a command's whole range is worth about 1
    target_weights: np.ndarray
    yielding: np.ndarray  # whether a set point gives way when not all can be met
    units: np.ndarray  # of a relative error, or 0 for the set point itself
    tolerance: float
    economy: float  # the weight of the output to minimise
    training_outputs: np.ndarray  # tracked outputs by training samples, if there are spare commands
    training_commands: np.ndarray
    bandwidth: np.ndarray  # of the kernel that weighs those samples

    def __init__(self, model: Model, task: Task, settings: MpcSettings, reach: np.ndarray) -> None:
        outputs, limited = model.ports.outputs, [limit.name for limit in task.enforced]
        minimised = [task.minimise] if task.minimise else []
        for name in (*limited, *minimised):
            if name not in outputs.names:
                raise LumenError(
                    f"The task watches '{name}', which the model does not predict. Fit the model with that "
                    "output, or take it out of the task."
                )
        for name in (*settings.weights, *(settings.priority or ())):
            check_choice("tracked output", name, task.tracked)
        economical = bool(minimised) and len(task.commands) > len(task.tracked)
        self.names = [*dict.fromkeys([*task.tracked, *limited]), *minimised * economical]
        self.watched = np.array([outputs.names.index(name) for name in self.names], np.int64)
        self.economy = float(_ECONOMY / reach[self.watched[-1]] * economical)
        self.low, self.high = np.array([task.references.low, task.references.high], np.float64)
        tracked, ranges = task.tracked_among(outputs.names), self.high - self.low
        reach, factors = reach[tracked], [settings.weights.get(name, 1.0) for name in task.tracked]
        fitted = np.isfinite(outputs.array("high") - outputs.array("low"))[tracked].all()
        spreads = outputs.array("scale")[tracked] if fitted else reach
        weights = factors / (ranges if ranges.all() else spreads) ** 2
        self.weights = weights / np.exp(np.mean(np.log(weights * reach**2)))
        kept = np.isin(task.tracked, limited if settings.priority is None else settings.priority)
        self.yielding = ~kept & kept.any()
        self.target_weights = TARGET_WEIGHT * np.where(self.yielding, YIELD, 1.0) / reach**2
        self.units, self.tolerance = task.error_units(np.zeros(len(ranges))), float(settings.tolerance)
        training = training_samples(model, task)
        self.training_outputs, self.training_commands = training[: len(tracked)], training[len(tracked) :]
        self.bandwidth = outputs.array("scale")[tracked] / 2


class OutputBounds(Record):
    """Each finite side of the enforced limits, less the margin, as ``scale * (value - output) >= 0``."""

    places: np.ndarray  # among the watched outputs
    values: np.ndarray
    scales: np.ndarray  # one over the output's reach, and negative for a lower bound
    checks: np.ndarray  # the predicted samples at which they are checked

    def __init__(self, task: Task, margin: float, moves: Moves, names: list[str], reach: np.ndarray) -> None:
        sides = [
            (names.index(limit.name), bound, min(margin * abs(bound), (limit.high - limit.low) / 10), sign)
            for limit in task.enforced
            for bound, sign in ((limit.low, -1), (limit.high, 1))
            if np.isfinite(bound)
        ]
        places, bounds, margins, signs = np.reshape(sides, (-1, 4)).T
        self.places, self.values = places.astype(np.int64), bounds - signs * margins
        self._own, self._signs = self.values.copy(), signs
        same = self.places[:, None] == self.places
        widths = np.abs(self.values[:, None] - self.values).max(axis=1, initial=0.0, where=same)
        self._furthest = np.where(widths > 0, _MOST_BACK_OFF * widths, np.inf)
        self.scales = signs / reach[self.places]
        self.checks = _spread(int(moves.delays.min()) + 2, moves.steps - 1, _CHECKS)

    def back_off(self, distances: np.ndarray) -> None:
        """Stay further from each bound, by the distance of its watched output."""
        self.values[:] = self._own - self._signs * np.minimum(distances[self.places], self._furthest)
