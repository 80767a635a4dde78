"""The check that every reading, set point and starting command passes before a controller acts on it.

It has the usual tests of sensor validation: range, rate of change, and a flat line. A value that fails is
treated as missing. One that persists is believed after all, so that a real excursion is acted on.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import Record, array, entry_point, finite, inline, jit, variable
from lumen_id._progress import log
from lumen_id.control._interface._controller import take_vector
from lumen_id.control._task._response import middle_point, step_responses
from lumen_id.control._task._task import Task
from lumen_id.diagnosis import Context
from lumen_id.models import Channels, Model
from lumen_id.models.internal import differentiate

# Glitches come from the acquisition and not from the plant, so these two count samples.
PERSISTENCE = 20  # for which an implausible value has to last before it is believed
BRIEF_GAP = 5  # for which a reading may be absent, or repeat, before its sensor counts as failed
_ABSURD = 10.0  # times the largest known magnitude. No jump ends there, but percent for a fraction does
_MODEL_MARGIN = 2.0  # on the model's fastest move, since gains vary with the operating point
_NOISE_MARGIN = 10.0  # standard deviations of the noise, which are 7 of the difference of two readings
_ZIGZAGS = 3  # double reversals that show a sensor to be noisy. White noise has one in 2.4 samples
_REPEAT_MARGIN = 4.0  # times the longest run of equal readings from which a sensor came back
_ROUNDING = 2e-6  # of a value. A change below this is a noise-free signal that settles in single precision


class SignalRanges(Record):
    """What is known beforehand of each reading, and then of each set point."""

    low: np.ndarray  # the working range: that of the training data and the set points
    high: np.ndarray
    plausible_low: np.ndarray  # that, and as much again on each side
    plausible_high: np.ndarray
    absurd: np.ndarray
    drift: np.ndarray  # the most that noise and disturbances move it in a sample
    reach: np.ndarray  # the same with the commands
    zero_allowed: np.ndarray

    def __init__(self, task: Task, outputs: Channels, model: Model | None, sensors: int) -> None:
        self.idle_commands, low, high, fastest = _behaviour(task, outputs, model)
        scale, rows = outputs.array("scale"), task.tracked_among(outputs.names)
        low[rows] = np.minimum(low[rows], task.references.low - scale[rows])
        high[rows] = np.maximum(high[rows], task.references.high + scale[rows])
        table = np.array([low, high, fastest, scale, outputs.array("noise")])
        low, high, fastest, scale, noise = table.take([*range(sensors), *rows], axis=1)
        self.low, self.high, width = low, high, np.maximum(high - low, 2 * scale)
        # A quantity that has always had one sign, such as a pressure or a speed, does not jump to the other.
        self.plausible_low = np.maximum(low - width, np.where(low >= 0, 0.0, -np.inf))
        self.plausible_high = np.minimum(high + width, np.where(high <= 0, 0.0, np.inf))
        self.absurd = _ABSURD * np.max([-low, high, width], axis=0)
        self.drift = width / 4 + _NOISE_MARGIN * noise
        self.reach = self.drift + _MODEL_MARGIN * fastest
        self.zero_allowed = np.pad(np.multiply(task.references.low, task.references.high) <= 0, (sensors, 0))


class SignalHistory(Record):
    """What each signal has done since the reset."""

    previous: np.ndarray = array("signals", initial=np.nan)  # the last finite value given
    believed: np.ndarray = array("signals", initial=np.nan)  # the last one believed
    change: np.ndarray = array("signals")  # between the last two different values that were believed
    waited: np.ndarray = array("signals", dtype=np.int64)  # samples since one was believed
    persisted: np.ndarray = array("signals", dtype=np.int64)  # samples that an implausible value has lasted
    repeats: np.ndarray = array("signals", dtype=np.int64)
    longest: np.ndarray = array("signals")  # run of repeats that ended
    reversals: np.ndarray = array("signals", dtype=np.int64)  # of direction, in a row
    zigzags: np.ndarray = array("signals", dtype=np.int64)
    doubtful: np.ndarray = array("signals", dtype=np.bool_)


class Screen(Record):
    """Decides which readings and set points a controller may act on.

    Args:
        outputs: The channels that the task tracks, and any others that are measured.
        model: Tells how fast they can move, and where they lie if the channels state no range.
        measured: Whether the controller takes readings of them.

    Attributes:
        readings: The last readings, with NaN for each that is not believed.
        setpoint: The last set points that were believed, or NaN.
        incomplete: Whether any reading is not believed.
        degraded: Whether a set point, or the reading of a tracked output, is not believed or is doubtful.
        provisional: Whether some value is doubtful: believed only because it has lasted.
        retracted: Whether such a value has just jumped back, which shows that it was wrong.
        misled: Whether that was a reading.
    """

    _local = ("readings", "setpoint", "_given", "_judge")

    sensors: int  # how many of the signals are readings. The set points follow them
    tracked: np.ndarray  # the readings of the tracked outputs
    ranges: SignalRanges
    history: SignalHistory
    given: np.ndarray = array("signals")
    passed: np.ndarray = array("signals", initial=np.nan)
    incomplete: bool = variable(False)
    degraded: bool = variable(False)
    provisional: bool = variable(False)
    retracted: bool = variable(False)
    misled: bool = variable(False)

    def __init__(self, task: Task, outputs: Channels, model: Model | None, *, measured: bool = True) -> None:
        self.task, self.names, self.sensors = task, outputs.names * measured, len(outputs) * measured
        self.tracked = np.array(task.tracked_among(outputs.names) * measured, np.int64)
        self.ranges = SignalRanges(task, outputs, model, self.sensors)
        self.history = SignalHistory(signals=len(self.ranges.low))
        super().__init__(signals=len(self.ranges.low))

    @cached_property
    def readings(self) -> np.ndarray:
        return self.passed[: self.sensors]

    @cached_property
    def setpoint(self) -> np.ndarray:
        return self.passed[self.sensors :]

    @cached_property
    def _given(self) -> tuple[np.ndarray, np.ndarray]:
        return self.given[: self.sensors], self.given[self.sensors :]

    @cached_property
    def _judge(self) -> Callable[..., None]:
        return entry_point(_judge, self)

    def reset(self) -> None:
        self.clear()
        self.history.clear()

    def commands(self, commands: ArrayLike, otherwise: np.ndarray | None = None) -> np.ndarray:
        """Applied commands that a controller can continue from, within their bounds.

        One that is not a number, or is further out than its range is wide, tells nothing of the actuator.
        It is taken from ``otherwise``, or else from the trim for the middle of the set points.
        """
        low, high, names = self.task.low, self.task.high, self.task.command_names
        applied = np.empty(len(names))
        take_vector(applied, commands, "commands", names)
        usable = (applied >= low - (high - low)) & (applied <= high + (high - low))
        instead = self.ranges.idle_commands if otherwise is None else otherwise
        start = np.where(usable, applied, instead).clip(low, high)
        for i in np.flatnonzero(~usable):
            log.warning(
                f"The command '{names[i]}' cannot be {applied[i]:g}, since its bounds are {low[i]:g} and "
                f"{high[i]:g}. The controller continues from {start[i]:g}."
            )
        return start

    def step(self, measurements: ArrayLike, setpoint: ArrayLike) -> None:
        """Take in one sample."""
        readings, targets = self._given
        if self.sensors:
            take_vector(readings, measurements, "measurements", self.names)
        take_vector(targets, setpoint, "set point", self.task.tracked)
        self._judge(self)

    def trusted_readings(self, context: Context) -> np.ndarray:
        """The context's measurements, with its estimate also in place of any reading that did not pass."""
        if not self.incomplete:
            return context.measurements
        return np.where(np.isnan(self.readings), context.outputs, context.measurements)

    def lost(self) -> bool:
        """Whether a tracked output has had no believable reading yet, or none for more than a brief gap."""
        past = self.history
        return any(past.waited[j] > BRIEF_GAP or np.isnan(past.believed[j]) for j in self.tracked)

    def standing_still(self) -> bool:
        """Whether a tracked output's reading repeats itself, even if that does not yet prove it frozen."""
        return self.history.repeats[self.tracked].max() >= BRIEF_GAP


def screen_like(*controllers: Any) -> Screen | None:
    """A screen of the same make as that of the first controller that has one."""
    screens = (getattr(controller, "screen", None) for controller in controllers)
    screen = deepcopy(next((screen for screen in screens if isinstance(screen, Screen)), None))
    if screen is not None:
        screen.reset()
    return screen


def _behaviour(task: Task, outputs: Channels, model: Model | None) -> tuple[np.ndarray, ...]:
    """The commands at rest, and each output's lowest and highest value and fastest move per sample."""
    low, high, span = outputs.array("low"), outputs.array("high"), task.high - task.low
    commands, centre, fastest = task.low + span / 2, outputs.array("nominal"), np.zeros(len(outputs))
    known, travel = np.isfinite(low) & np.isfinite(high), 3 * outputs.array("scale")
    if model is not None:
        point, n = middle_point(model, task), model.order
        commands, centre = point[n : n + len(span)], differentiate(model.kernel, point[None])[0][0, n:]
        responses = step_responses(model, point, PERSISTENCE)
        fastest = (np.abs(np.diff(responses, axis=0, prepend=0)) @ span).max(axis=0)
        if not known.all():
            moves = np.abs(step_responses(model, point)) @ span
            travel = np.maximum(travel, np.fmin(moves.max(axis=0), len(moves) * fastest) / 2)
    travel = np.maximum(travel, np.abs(centre) / 2)
    return commands, np.where(known, low, centre - travel), np.where(known, high, centre + travel), fastest


@inline
def _is_error_code(screen: Screen, j: int, value: float, plausible: bool) -> bool:
    """Whether a value that came by a jump is no excursion, however long it lasts."""
    low, high = screen.ranges.low[j], screen.ranges.high[j]
    if j >= screen.sensors:  # set points stand still by nature, but are not far out and of the wrong sign too
        below, above = value < min(2.0 * low - high, 0.0), value > max(2.0 * high - low, 0.0)
        return (low >= 0.0 and below) or (high <= 0.0 and above)
    unstarted = value == 0.0 and not finite(screen.history.believed[j])  # a plant at rest may well read zero
    return value == screen.history.previous[j] and not (plausible or unstarted)


@inline
def _is_frozen(ranges: SignalRanges, past: SignalHistory, j: int, value: float) -> bool:
    """Whether a noisy sensor repeats itself. At zero, or beyond the working range, it may be saturated."""
    change = value - past.believed[j]
    if change == 0.0:
        past.repeats[j] += 1
        noisy = past.zigzags[j] >= _ZIGZAGS and abs(past.change[j]) > _ROUNDING * abs(value)
        inside = value != 0.0 and ranges.low[j] < value < ranges.high[j]
        return noisy and inside and past.repeats[j] >= max(BRIEF_GAP, _REPEAT_MARGIN * past.longest[j])
    if finite(change):
        # A coarse sensor repeats by nature. Yet a long freeze that ends must not excuse every later one.
        past.longest[j] = max(past.longest[j], min(past.repeats[j], max(BRIEF_GAP, 2.0 * past.longest[j])))
        past.reversals[j] = past.reversals[j] + 1 if change * past.change[j] < 0.0 else 0
        past.zigzags[j] += past.reversals[j] >= 2
        past.change[j], past.repeats[j] = change, 0
    return False


@inline
def _accept(screen: Screen, j: int, value: float) -> bool:
    """Put a finite value to the tests of rate, range, persistence and a flat line."""
    ranges, past, reading = screen.ranges, screen.history, j < screen.sensors
    plausible = ranges.plausible_low[j] <= value <= ranges.plausible_high[j]
    ordinary, jump = plausible and (value != 0.0 or ranges.zero_allowed[j]), abs(value - past.believed[j])
    # Dropouts read zero, so a move to or from there must be smaller.
    if jump <= (ranges.drift[j] if value == 0.0 or past.believed[j] == 0.0 else ranges.reach[j]):
        accepted = True
    elif ordinary and (past.doubtful[j] or not finite(past.believed[j]) or not reading):
        accepted = True
        screen.retracted |= past.doubtful[j]
        screen.misled |= past.doubtful[j] and reading
    elif ordinary and value != past.previous[j] and jump <= ranges.reach[j] * past.waited[j]:
        accepted = True
    else:
        possible = abs(value) < ranges.absurd[j] and not _is_error_code(screen, j, value, plausible)
        steady = possible and abs(value - past.previous[j]) <= ranges.reach[j]
        past.persisted[j] = past.persisted[j] + 1 if steady else 0
        accepted = past.persisted[j] >= PERSISTENCE
        past.doubtful[j] |= accepted
    past.previous[j] = value
    if accepted:
        past.doubtful[j] &= not ordinary
        accepted = not (reading and _is_frozen(ranges, past, j, value))
        past.believed[j], past.persisted[j] = value, 0
    return accepted


@jit
def _judge(screen: Screen) -> None:
    """Fill ``passed`` from ``given``, and set the flags."""
    past = screen.history
    screen.incomplete = screen.degraded = screen.provisional = screen.retracted = screen.misled = False
    for j, value in enumerate(screen.given):
        past.waited[j] += 1
        reading, accepted = j < screen.sensors, finite(value) and _accept(screen, j, value)
        if accepted:
            past.waited[j] = 0
        screen.passed[j] = past.believed[j] if accepted or not reading else np.nan
        screen.incomplete |= reading and not accepted
        screen.degraded |= not reading and (past.doubtful[j] or not accepted)
        screen.provisional |= past.doubtful[j]
    for j in screen.tracked:
        screen.degraded |= past.waited[j] > 0 or past.doubtful[j]
