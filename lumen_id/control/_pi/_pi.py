"""A decoupled, gain-scheduled PI controller with trim feed-forward and anti-windup."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import LARGEST, instance
from lumen_id._compiled import Record, finite, inline, jit
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.control._interface._controller import Controller
from lumen_id.control._interface._screen import Screen
from lumen_id.control._task._response import (
    check_task,
    middle_setpoint,
    rest_point,
    rise_samples,
    step_responses,
)
from lumen_id.control._task._task import Task
from lumen_id.models import Model
from lumen_id.models.internal import as_model, differentiate

if TYPE_CHECKING:
    from lumen_id.diagnosis import Context

_POINTS = 25  # about how many set points the schedule holds


@dataclass(frozen=True, kw_only=True)
class PIGains:
    """The gains of the decoupled loops, whose plants have a gain of 1. The first three have one per loop.

    Attributes:
        integral: Per second.
        smoothing: The time constant of each measurement's low-pass filter, in seconds.
        feedforward: The share of each change of trim that is fed forward.
        lead, lead_time: For each command, a factor on that at first, and the seconds in which it fades to 1.
        reference_lag: The time constant by which the feedback's set point trails, to let feed-forward act.
        decoupling_time: The loops are decoupled for the step response after this many seconds.
    """

    proportional: tuple[float, ...]
    integral: tuple[float, ...]
    smoothing: tuple[float, ...]
    feedforward: float
    lead: tuple[float, ...]
    lead_time: tuple[float, ...]
    reference_lag: float
    decoupling_time: float

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """From the fields by name, with lists in place of tuples."""
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        return cls(**values)


def rule_of_thumb(model: Model, task: Task) -> PIGains:
    """Skogestad's rule, for a closed loop about as fast as the plant."""
    check_task(model, task)
    ports = model.ports
    rise = ports.dt * rise_samples(model, task, rest_point(model, task, middle_setpoint(task)))
    lags = ports.outputs.delays[[ports.outputs.names.index(name) for name in task.tracked]]
    dead = ports.dt * (1 + ports.commands.delays.max() + lags)
    integral = 1 / (np.maximum(rise, dead) + dead)
    return PIGains(
        proportional=tuple((rise * integral).tolist()),
        integral=tuple(integral.tolist()),
        smoothing=(rise / 8,) * len(lags),
        feedforward=1.0,
        lead=(1.0,) * len(task.commands),
        lead_time=(rise / 2,) * len(task.commands),
        reference_lag=rise,
        decoupling_time=3 * rise,
    )


class Schedule:
    """A model's trim and step responses at set points spread over the task's range."""

    def __init__(self, model: Model, task: Task) -> None:
        check_task(model, task)
        self.task, self.dt, n = task, model.ports.dt, model.order
        self.rows = [model.ports.outputs.names.index(name) for name in task.tracked]
        dimensions, ranges = len(self.rows), np.subtract(task.references.high, task.references.low)
        side = round(_POINTS ** (1 / dimensions))
        if dimensions <= 3:
            shares = np.indices((side,) * dimensions).reshape(dimensions, -1).T / (side - 1)
        else:
            shares = np.random.default_rng(0).random((_POINTS, dimensions))
        points = np.array([rest_point(model, task, task.references.low + ranges * share) for share in shares])
        self.setpoints = differentiate(model.kernel, points)[0][:, n:][:, self.rows]
        self.commands = points[:, n : n + len(task.commands)]
        self.responses = np.array([step_responses(model, point)[:, self.rows] for point in points])
        self.scales = np.where(ranges > 0, ranges, model.ports.outputs.array("scale")[self.rows])
        self.sharpness = 2.0 * max(side - 1, 1) / self.scales

    def inverses(self, time: float) -> np.ndarray:
        """At each point, the least move of the commands that changes one output alone after ``time``."""
        position = np.clip(time / self.dt, 1, self.responses.shape[1] - 1.001)
        before, after = self.responses[:, int(position)], self.responses[:, int(position) + 1]
        span = self.task.high - self.task.low
        scaled = (before + position % 1 * (after - before)) * span / self.scales[:, None]
        return span[:, None] * np.linalg.pinv(scaled, rcond=0.01) / self.scales


class Loops(Record):
    """The PI loops of ``size`` plants that share a schedule and gains."""

    setpoints: np.ndarray
    trims: np.ndarray
    slopes: np.ndarray
    decouplers: np.ndarray
    sharpness: np.ndarray
    gains: np.ndarray  # per sample: proportional, integral, and the two filters' shares
    feedforward: float
    lead: np.ndarray  # the factor, and the share by which it fades per sample
    bounds: np.ndarray
    weights: np.ndarray
    # One row per plant.
    measurements: np.ndarray
    setpoint: np.ndarray
    filtered: np.ndarray  # the measurements, then the set point
    trailing: np.ndarray  # the trim, low-passed
    integral: np.ndarray
    commands: np.ndarray
    restart: np.ndarray

    def __init__(self, schedule: Schedule, gains: PIGains, size: int) -> None:
        task, dt, tracked = schedule.task, schedule.dt, len(schedule.rows)
        loops = (gains.proportional, gains.integral, gains.smoothing, (gains.reference_lag,) * tracked)
        leads, values = (gains.lead, gains.lead_time), np.hstack(list(vars(gains).values()))
        if [*map(len, loops + leads)] != [tracked] * 4 + [len(task.low)] * 2 or not all(
            0 <= v < LARGEST for v in values
        ):
            raise LumenError(
                f"The PI needs finite gains of 0 or more, for the loops of {', '.join(task.tracked)} and the "
                f"commands {', '.join(task.command_names)}. Tune them for this task."
            )
        self.setpoints, self.trims = (
            np.array(schedule.setpoints, order="C"),
            np.array(schedule.commands, order="C"),
        )
        self.slopes, self.decouplers = (
            np.array(schedule.inverses(t), order="C") for t in (np.inf, gains.decoupling_time)
        )
        self.sharpness, self.weights = schedule.sharpness, np.zeros(len(self.trims))
        self.gains, self.feedforward = np.array(loops, np.float64), float(gains.feedforward)
        self.gains[1] *= dt
        self.gains[2:] = dt / (dt + self.gains[2:])
        self.lead = np.array([gains.lead, dt / (dt + np.array(gains.lead_time))])
        self.bounds = np.array([task.low, task.high])
        shapes = {
            "measurements setpoint": (size, tracked),
            "filtered": (size, 3, tracked),
            "trailing integral commands": (size, len(task.low)),
        }
        self.allocate({np.float64: shapes, np.bool_: {"restart": size}})

    def reset(self, commands: np.ndarray) -> None:
        self.commands[:], self.filtered[:], self.restart[:] = commands, np.nan, True

    def step(self) -> None:
        """Turn ``measurements`` and ``setpoint`` into ``commands``."""
        _step(self.handle)


@inline
def _smoothed(old: float, new: float, share: float) -> float:
    return old + share * (new - old) if finite(old) else new


@jit
def _step(p: Any) -> None:
    setpoints, weights, gains, filtered = p.setpoints, p.weights, p.gains, p.filtered
    points, tracked = setpoints.shape
    for b in range(len(p.commands)):
        # The rows of `filtered` are the measurement, the trailing set point and the set point itself.
        for j in range(tracked):
            measured, trailed, wanted = p.measurements[b, j], filtered[b, 1, j], p.setpoint[b, j]
            if finite(wanted):
                filtered[b, 1, j], filtered[b, 2, j] = _smoothed(trailed, wanted, gains[3, j]), wanted
            if finite(measured):
                filtered[b, 0, j] = _smoothed(filtered[b, 0, j], measured, gains[2, j])
            elif finite(trailed):  # the error is held, so that only the feed-forward answers the set point
                filtered[b, 0, j] += filtered[b, 1, j] - trailed
        total = 0.0
        for k in range(points):
            distance = 0.0
            for j in range(tracked):
                distance += ((filtered[b, 2, j] - setpoints[k, j]) * p.sharpness[j]) ** 2
            weights[k] = 1.0 / (1.0 + distance / 8.0) ** 8
            total += weights[k]
        if not total > 0.0:
            continue
        for i in range(p.commands.shape[1]):
            direct = growth = ahead = 0.0
            for k in range(points):
                trim, share = p.trims[k, i], weights[k] / total
                for j in range(tracked):
                    trim += p.slopes[k, i, j] * (filtered[b, 2, j] - setpoints[k, j])
                    error = filtered[b, 1, j] - filtered[b, 0, j]
                    if finite(error):
                        push = share * p.decouplers[k, i, j] * error
                        direct += gains[0, j] * push
                        growth += gains[1, j] * push * finite(p.measurements[b, j])
                ahead += share * p.feedforward * trim
            trailing = ahead if p.restart[b] else p.trailing[b, i]
            direct += trailing + p.lead[0, i] * (ahead - trailing)
            p.trailing[b, i] = trailing + p.lead[1, i] * (ahead - trailing)
            if p.restart[b]:
                p.integral[b, i] = p.commands[b, i] - direct
            wanted = direct + p.integral[b, i] + growth
            p.commands[b, i] = min(max(wanted, p.bounds[0, i]), p.bounds[1, i])
            # Anti-windup: the integral never grows further into a bound.
            if (wanted - p.commands[b, i]) * growth <= 0.0:
                p.integral[b, i] += growth
        p.restart[b] = False


@jit
def _step_screened(p: Any, screen: Any) -> None:
    """Step one plant on what a `Screen` has passed."""
    for j, row in enumerate(screen.tracked):
        p.measurements[0, j], p.setpoint[0, j] = screen.passed[row], screen.passed[screen.sensors + j]
    _step(p)


class PI(Controller):
    """One PI loop per tracked output, behind a decoupler and on top of the trim, both scheduled by set point.

    A loop whose measurement is missing or not believed holds its error and stops integrating.

    Args:
        gains: From `tune_pi`. The default is a rule of thumb.
    """

    def __init__(self, model: Model | PathLike, task: Task, *, gains: PIGains | None = None) -> None:
        model, gains = as_model(model), gains and instance("The PI's gains", gains, PIGains)
        self.model, self.task, self.gains = model, task, gains or rule_of_thumb(model, task)
        schedule = Schedule(model, task)
        self.sensors, self.screen = model.ports.outputs.names, Screen(task, model.ports.outputs, model)
        self._loops = Loops(schedule, self.gains, 1)
        self.reset(schedule.commands.mean(axis=0))

    def reset(self, commands: ArrayLike) -> None:
        self._loops.reset(self.screen.commands(commands))
        self.screen.reset()
        self.degraded = False
        self._before: np.ndarray | None = None  # the loops' state before they acted on a doubtful value

    def follow(self, commands: ArrayLike) -> None:
        """Say that ``commands`` were applied in place of the last result. The next continues from them."""
        applied = self.screen.commands(commands, self._loops.commands[0])
        self._loops.integral += applied - self._loops.commands
        self._loops.commands[:] = applied

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: "Context | None" = None
    ) -> np.ndarray:
        loops, screen = self._loops, self.screen
        screen.step(measurements, setpoint)
        if screen.retracted and self._before is not None:
            loops.memory[:] = self._before
        if not screen.provisional:
            self._before = None
        elif self._before is None:
            self._before = loops.memory.copy()
        _step_screened(loops.handle, screen.handle)
        self.degraded = screen.degraded
        return loops.commands[0].copy()
