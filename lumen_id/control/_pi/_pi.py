"""A decoupled, gain-scheduled PI controller with trim feed-forward and anti-windup."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import LARGEST, instance
from lumen_id._compiled import Record, array, entry_point, finite, inline, jit
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.control._interface._controller import Controller
from lumen_id.control._interface._screen import Screen
from lumen_id.control._task._response import (
    check_task,
    middle_point,
    rest_point,
    rise_samples,
    step_responses,
)
from lumen_id.control._task._task import Task
from lumen_id.diagnosis import Context
from lumen_id.models import Model
from lumen_id.models.internal import as_model, differentiate

_POINTS = 25  # about how many set points the schedule holds
_WEAKEST = 0.01  # of the largest singular value. The decoupler leaves weaker directions alone
_GAIN_MARGIN, _FREQUENCIES = 2.0, 4096  # the least that the rule of thumb keeps, and where that is checked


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
    """Skogestad's rule, for a closed loop about as fast as the plant, or slower if a resonance demands it."""
    ports = model.ports
    point, rows = middle_point(model, task), task.tracked_among(ports.outputs.names)
    samples, lags = rise_samples(model, task, point), ports.outputs.delays[rows]
    rise = ports.dt * samples
    dead = ports.dt * (1 + ports.commands.delays.max() + lags)
    integral = 1 / (np.maximum(rise, dead) + dead)
    # Each decoupled loop's frequency response, and its gain where its phase crosses -180 degrees.
    steps = step_responses(model, point)[:, rows] * (task.high - task.low)
    own = np.einsum("kij,ji->ki", steps, np.linalg.pinv(steps[min(3 * samples, len(steps) - 1)]))
    s = 2j * np.pi * np.fft.rfftfreq(_FREQUENCIES, ports.dt)[1:, None]
    plant = np.fft.rfft(np.diff(own, axis=0, prepend=0), _FREQUENCIES, axis=0)[1:] * np.exp(
        s * (ports.dt - dead)
    )
    loop = plant * integral * (rise + 1 / s) / (1 + s * rise / 8)
    critical = np.max(-loop.real[1:], axis=0, where=loop.imag[1:] * loop.imag[:-1] <= 0, initial=0)
    integral /= np.maximum(_GAIN_MARGIN * critical, 1)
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
        check_task(model.ports, task)
        self.task, self.dt, n = task, model.ports.dt, model.order
        self.rows = task.tracked_among(model.ports.outputs.names)
        dimensions, ranges = len(self.rows), np.subtract(task.references.high, task.references.low)
        side = round(_POINTS ** (1 / dimensions))
        if dimensions <= 3:
            shares = np.indices((side,) * dimensions).reshape(dimensions, -1).T / (side - 1)
        else:
            shares = np.random.default_rng(0).random((_POINTS, dimensions))
        points = np.array([rest_point(model, task, task.references.low + ranges * share) for share in shares])
        self.setpoints = differentiate(model.kernel, points)[0][:, n:].take(self.rows, axis=1)
        self.commands = points[:, n : n + len(task.commands)].copy()
        self.responses = np.array([step_responses(model, point)[:, self.rows] for point in points])
        self.scales = np.where(ranges > 0, ranges, model.ports.outputs.array("scale")[self.rows])
        self.inverse_bandwidth = 2.0 * max(side - 1, 1) / self.scales

    def inverses(self, time: float) -> np.ndarray:
        """At each point, the least move of the commands that changes one output alone after ``time``."""
        position = np.clip(time / self.dt, 1, self.responses.shape[1] - 1.001)
        before, after = self.responses[:, int(position)], self.responses[:, int(position) + 1]
        span = self.task.high - self.task.low
        scaled = (before + position % 1 * (after - before)) * span / self.scales[:, None]
        return np.ascontiguousarray(span[:, None] * np.linalg.pinv(scaled, rcond=_WEAKEST) / self.scales)


class LoopSettings(Record):
    """A schedule and gains, per sample. A ``share`` is that of the new value in a first-order low-pass."""

    setpoints: np.ndarray  # these four have a row per point of the schedule
    trims: np.ndarray
    slopes: np.ndarray  # of the trim, by set point
    decouplers: np.ndarray
    inverse_bandwidth: np.ndarray  # of the kernel that blends the points
    proportional: np.ndarray
    integral: np.ndarray
    measurement_share: np.ndarray
    reference_share: float
    feedforward: float
    lead: np.ndarray
    lead_share: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __init__(self, schedule: Schedule, gains: PIGains) -> None:
        task, dt = schedule.task, schedule.dt
        groups = gains.proportional, gains.integral, gains.smoothing, gains.lead, gains.lead_time
        fitting = [*map(len, groups)] == [len(task.tracked)] * 3 + [len(task.commands)] * 2
        if not (fitting and all(0 <= value < LARGEST for value in np.hstack(list(vars(gains).values())))):
            raise LumenError(
                f"The PI needs finite gains of 0 or more, for the loops of {', '.join(task.tracked)} and the "
                f"commands {', '.join(task.command_names)}. Tune them for this task."
            )
        self.setpoints, self.trims = schedule.setpoints, schedule.commands
        self.low, self.high = task.low, task.high
        self.slopes, self.decouplers = schedule.inverses(np.inf), schedule.inverses(gains.decoupling_time)
        self.inverse_bandwidth, self.feedforward = schedule.inverse_bandwidth, float(gains.feedforward)
        self.proportional, integral, smoothing, self.lead, lead_time = (np.array(g, float) for g in groups)
        self.integral, self.reference_share = integral * dt, float(dt / (dt + gains.reference_lag))
        self.measurement_share, self.lead_share = dt / (dt + smoothing), dt / (dt + lead_time)


class Loops(Record):
    """The state of the PI loops of ``size`` plants, which share their settings."""

    _local = ("_step",)

    settings: LoopSettings
    rows: np.ndarray  # where the tracked outputs' readings are among a plant's signals
    measured: np.ndarray = array("plants", "tracked", initial=np.nan)  # low-passed
    setpoint: np.ndarray = array("plants", "tracked", initial=np.nan)
    lagged_setpoint: np.ndarray = array("plants", "tracked", initial=np.nan)
    lagged_trim: np.ndarray = array("plants", "commands")
    integral: np.ndarray = array("plants", "commands")
    commands: np.ndarray = array("plants", "commands")
    started: np.ndarray = array("plants", dtype=np.bool_)
    weights: np.ndarray = array("points")  # scratch space

    def __init__(self, schedule: Schedule, gains: PIGains, size: int, rows: ArrayLike) -> None:
        self.settings, self.rows = LoopSettings(schedule, gains), np.array(rows, np.int64)
        points, commands = schedule.commands.shape
        super().__init__(plants=size, tracked=len(self.rows), commands=commands, points=points)

    def reset(self, commands: np.ndarray) -> None:
        self.clear()
        self.commands[:] = commands

    def follow(self, applied: np.ndarray) -> None:
        """Continue without a bump from other commands than the last."""
        self.integral += applied - self.commands
        self.commands[:] = applied

    def step(self, signals: np.ndarray) -> np.ndarray:
        """The next ``commands``. A row of ``signals`` has a plant's readings, and ends with its set points."""
        self._step(self, signals)
        return self.commands

    @cached_property
    def _step(self) -> Callable[..., None]:
        return entry_point(_step, self, self.commands)


@inline
def _smoothed(old: float, new: float, share: float) -> float:
    return old + share * (new - old) if finite(old) else new


@jit
def _step(loops: Loops, signals: np.ndarray) -> None:
    settings, weights, tracked = loops.settings, loops.weights, len(loops.rows)
    for plant in range(len(signals)):
        measured, setpoint = loops.measured[plant], loops.setpoint[plant]
        lagged = loops.lagged_setpoint[plant]
        for j, row in enumerate(loops.rows):
            reading, wanted, before = signals[plant, row], signals[plant, j - tracked], lagged[j]
            if finite(wanted):
                setpoint[j], lagged[j] = wanted, _smoothed(before, wanted, settings.reference_share)
            if finite(reading):
                measured[j] = _smoothed(measured[j], reading, settings.measurement_share[j])
            elif finite(before):  # the error is held, so that only the feed-forward answers the set point
                measured[j] += lagged[j] - before
        total = 0.0
        for k in range(len(weights)):
            distance = 0.0
            for j in range(tracked):
                distance += ((setpoint[j] - settings.setpoints[k, j]) * settings.inverse_bandwidth[j]) ** 2
            weights[k] = 1.0 / (1.0 + distance / 8.0) ** 8  # a rational quadratic kernel, nearly Gaussian
            total += weights[k]
        if not total > 0.0:
            continue
        for i in range(len(settings.low)):
            direct = growth = ahead = 0.0
            for k in range(len(weights)):
                trim, share = settings.trims[k, i], weights[k] / total
                for j, row in enumerate(loops.rows):
                    trim += settings.slopes[k, i, j] * (setpoint[j] - settings.setpoints[k, j])
                    error = lagged[j] - measured[j]
                    if finite(error):
                        push = share * settings.decouplers[k, i, j] * error
                        direct += settings.proportional[j] * push
                        growth += settings.integral[j] * push * finite(signals[plant, row])
                ahead += share * settings.feedforward * trim
            behind = loops.lagged_trim[plant, i] if loops.started[plant] else ahead
            direct += behind + settings.lead[i] * (ahead - behind)
            loops.lagged_trim[plant, i] = behind + settings.lead_share[i] * (ahead - behind)
            if not loops.started[plant]:  # bumpless transfer
                loops.integral[plant, i] = loops.commands[plant, i] - direct
            wanted = direct + loops.integral[plant, i] + growth
            loops.commands[plant, i] = min(max(wanted, settings.low[i]), settings.high[i])
            # Anti-windup by conditional integration: the integral never grows further into a bound.
            if (wanted - loops.commands[plant, i]) * growth <= 0.0:
                loops.integral[plant, i] += growth
        loops.started[plant] = True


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
        self._loops = Loops(schedule, self.gains, 1, schedule.rows)
        self.reset(schedule.commands.mean(axis=0))

    def reset(self, commands: ArrayLike) -> None:
        self._loops.reset(self.screen.commands(commands))
        self.screen.reset()
        self.degraded = False
        self._before: np.ndarray | None = None  # the loops' state before they acted on a doubtful value

    def follow(self, commands: ArrayLike) -> None:
        """Say that ``commands`` were applied in place of the last result. The next continues from them."""
        self._loops.follow(self.screen.commands(commands, self._loops.commands[0]))

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: Context | None = None
    ) -> np.ndarray:
        loops, screen = self._loops, self.screen
        screen.step(measurements, setpoint)
        if self._before is not None and screen.retracted:
            loops.memory[:] = self._before
        if not screen.provisional:
            self._before = None
        elif self._before is None:
            self._before = loops.memory.copy()
        self.degraded = screen.degraded
        return loops.step(screen.passed[None])[0].copy()
