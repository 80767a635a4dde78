"""The check that every reading, set point and starting command passes before a controller acts on it.

It has the usual tests of sensor validation: range, rate of change, and a flat line. A value that fails is
treated as missing. One that persists is believed after all, so that a real excursion is acted on.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import Record, entry_point, finite, inline, jit
from lumen_id._progress import log
from lumen_id.control._interface._controller import take_vector
from lumen_id.control._task._response import middle_setpoint, rest_point, step_responses
from lumen_id.control._task._task import Task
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

    _local = ("_judge", "readings", "setpoint", "_given")

    sensors: int  # how many of the signals are readings. The set points follow them
    tracked: np.ndarray
    # What is known of each signal.
    working: np.ndarray  # the range of the training data and the set points: rows of low and high
    plausible: np.ndarray  # that, and as much again on each side
    absurd: np.ndarray
    drift: np.ndarray  # the most that noise and disturbances move it in a sample
    reach: np.ndarray  # the same with the commands
    zero_allowed: np.ndarray
    # What it has done since the reset.
    given: np.ndarray
    passed: np.ndarray
    previous: np.ndarray  # the last finite value given
    believed: np.ndarray  # the last one believed
    change: np.ndarray  # between the last two different values that were believed
    waited: np.ndarray  # samples since one was believed
    persisted: np.ndarray
    repeats: np.ndarray
    longest: np.ndarray  # run of repeats that ended
    reversals: np.ndarray  # of direction, in a row
    zigzags: np.ndarray
    doubtful: np.ndarray

    def __init__(self, task: Task, outputs: Channels, model: Model | None, *, measured: bool = True) -> None:
        self.task, self.names = task, outputs.names * measured
        self.sensors, rows = len(self.names), [outputs.names.index(name) for name in task.tracked]
        self.tracked = np.array(rows * measured, np.int64)
        self._idle, low, high, fastest = _behaviour(task, outputs, model)
        scale = outputs.array("scale")
        low[rows] = np.minimum(low[rows], task.references.low - scale[rows])
        high[rows] = np.maximum(high[rows], task.references.high + scale[rows])
        width = np.maximum(high - low, 2 * scale)
        drift = width / 4 + _NOISE_MARGIN * outputs.array("noise")
        # A quantity that has always had one sign, such as a pressure or a speed, does not jump to the other.
        plausible = np.array([low - width, high + width]).clip(
            np.where(low >= 0, 0.0, -np.inf), np.where(high <= 0, 0.0, np.inf)
        )
        signals = [*range(self.sensors), *rows]
        self.working, self.plausible = np.array([low, high]).take(signals, 1), plausible.take(signals, 1)
        self.absurd = _ABSURD * np.max([-low, high, width], axis=0)[signals]
        self.drift, self.reach = drift[signals], (drift + _MODEL_MARGIN * fastest)[signals]
        self.zero_allowed = np.multiply(task.references.low, task.references.high) <= 0
        self.allocate(
            {
                np.float64: {"given passed previous believed change longest": len(signals)},
                np.int64: {"waited persisted repeats reversals zigzags": len(signals)},
                np.bool_: {"doubtful": len(signals)},
            }
        )
        self.reset()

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
    def _judge(self) -> Callable[[], tuple[bool, ...]]:
        return partial(entry_point(_judge, self.handle), self.handle)

    def reset(self) -> None:
        self.memory.fill(0)
        self.passed[:] = self.previous[:] = self.believed[:] = np.nan
        self.incomplete = self.degraded = self.provisional = self.retracted = self.misled = False

    def commands(self, commands: ArrayLike, otherwise: np.ndarray | None = None) -> np.ndarray:
        """Applied commands that a controller can continue from, within their bounds.

        One that is not a number, or is further out than its range is wide, tells nothing of the actuator.
        It is taken from ``otherwise``, or else from the trim for the middle of the set points.
        """
        low, high, names = self.task.low, self.task.high, self.task.command_names
        applied = np.empty(len(names))
        take_vector(applied, commands, "commands", names)
        usable = (applied >= low - (high - low)) & (applied <= high + (high - low))
        start = np.where(usable, applied, self._idle if otherwise is None else otherwise).clip(low, high)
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
        self.incomplete, self.degraded, self.provisional, self.retracted, self.misled = self._judge()

    def lost(self) -> bool:
        """Whether a tracked output has had no believable reading yet, or none for more than a brief gap."""
        return any(self.waited[j] > BRIEF_GAP or np.isnan(self.believed[j]) for j in self.tracked)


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
        point, n = rest_point(model, task, middle_setpoint(task)), model.order
        commands, centre = point[n : n + len(span)], differentiate(model.kernel, point[None])[0][0, n:]
        responses = step_responses(model, point, PERSISTENCE)
        fastest = (np.abs(np.diff(responses, axis=0, prepend=0)) @ span).max(axis=0)
        if not known.all():
            moves = np.abs(step_responses(model, point)) @ span
            travel = np.maximum(travel, np.fmin(moves.max(axis=0), len(moves) * fastest) / 2)
    travel = np.maximum(travel, np.abs(centre) / 2)
    return commands, np.where(known, low, centre - travel), np.where(known, high, centre + travel), fastest


@inline
def _is_plausible(s: Any, j: int, value: float) -> bool:
    return s.plausible[0, j] <= value <= s.plausible[1, j]


@inline
def _follows(s: Any, j: int, value: float) -> bool:
    """Whether one sample can lead here from the last belief. Dropouts read zero, so that must be closer."""
    limit = s.drift[j] if value == 0.0 or s.believed[j] == 0.0 else s.reach[j]
    return abs(value - s.believed[j]) <= limit


@inline
def _is_error_code(s: Any, j: int, value: float) -> bool:
    """Whether a value that came by a jump is no excursion, however long it lasts."""
    low, high = s.working[0, j], s.working[1, j]
    if j >= s.sensors:  # set points stand still by nature, but are not far out and of the wrong sign too
        return (low >= 0.0 and value < min(2.0 * low - high, 0.0)) or (
            high <= 0.0 and value > max(2.0 * high - low, 0.0)
        )
    unstarted = value == 0.0 and not finite(s.believed[j])  # a plant at a standstill may well read zero
    return value == s.previous[j] and not (_is_plausible(s, j, value) or unstarted)


@inline
def _has_lasted(s: Any, j: int, value: float, possible: bool) -> bool:
    steady = possible and abs(value) < s.absurd[j] and abs(value - s.previous[j]) <= s.reach[j]
    s.persisted[j] = s.persisted[j] + 1 if steady else 0
    return s.persisted[j] >= PERSISTENCE


@inline
def _is_frozen(s: Any, j: int, value: float) -> bool:
    """Whether a noisy sensor repeats itself. At zero, or beyond the working range, it may be saturated."""
    change = value - s.believed[j]
    if change == 0.0:
        s.repeats[j] += 1
        noisy = s.zigzags[j] >= _ZIGZAGS and abs(s.change[j]) > _ROUNDING * abs(value)
        inside = value != 0.0 and s.working[0, j] < value < s.working[1, j]
        return noisy and inside and s.repeats[j] >= max(BRIEF_GAP, _REPEAT_MARGIN * s.longest[j])
    if finite(change):
        # A coarse sensor repeats by nature. Yet a long freeze that ends must not excuse every later one.
        s.longest[j] = max(s.longest[j], min(s.repeats[j], max(BRIEF_GAP, 2.0 * s.longest[j])))
        s.reversals[j] = s.reversals[j] + 1 if change * s.change[j] < 0.0 else 0
        s.zigzags[j] += s.reversals[j] >= 2
        s.change[j], s.repeats[j] = change, 0
    return False


@jit
def _judge(s: Any) -> tuple[bool, bool, bool, bool, bool]:
    """Fill ``passed`` from ``given``, and return the flags of a `Screen`, in the order of its docstring."""
    incomplete = degraded = provisional = retracted = misled = False
    for j in range(len(s.given)):
        value, reading, accepted = s.given[j], j < s.sensors, False
        s.waited[j] += 1
        if finite(value):
            plausible, follows, fresh = (
                _is_plausible(s, j, value),
                _follows(s, j, value),
                value != s.previous[j],
            )
            ordinary = plausible and (value != 0.0 or (not reading and s.zero_allowed[j - s.sensors]))
            unknown = not finite(s.believed[j])
            if follows:
                accepted = True
            elif ordinary and (s.doubtful[j] or unknown or not reading):
                accepted = True
                retracted |= s.doubtful[j]
                misled |= s.doubtful[j] and reading
            elif ordinary and fresh and abs(value - s.believed[j]) <= s.reach[j] * s.waited[j]:
                accepted = True
            else:
                accepted = _has_lasted(s, j, value, not _is_error_code(s, j, value))
                s.doubtful[j] |= accepted
            s.previous[j] = value
            if accepted:
                s.doubtful[j] &= not ordinary
                accepted = not (reading and _is_frozen(s, j, value))
                s.believed[j], s.persisted[j] = value, 0
        if accepted:
            s.waited[j] = 0
        s.passed[j] = s.believed[j] if accepted or not reading else np.nan
        incomplete |= reading and not accepted
        degraded |= not reading and (s.doubtful[j] or not accepted)
        provisional |= s.doubtful[j]
    for j in s.tracked:
        degraded |= s.waited[j] > 0 or s.doubtful[j]
    return incomplete, degraded, provisional, retracted, misled
