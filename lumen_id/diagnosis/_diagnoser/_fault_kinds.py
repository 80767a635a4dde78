"""The kinds of fault that a diagnoser names without examples.

To add one, subclass `SensorFault` or `ValveFault` here and list it in `KINDS`. Every sensor, or every valve,
then gets that hypothesis in diagnosers fitted from now on. Stored ones keep the kinds that they were calibrated
for. A fault of a component needs no code: it is a health input of the model.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lumen_id.estimators.internal import SLOW_LAG, ReconfigurableFilter
from lumen_id.models import Channel

_SHORT_LAG, _LONG_LAG, _LONGEST_LAG = 0.45, 0.055, 0.02  # a grid of rates with `SLOW_LAG`: 2 to 50 steps
_LAG_ERROR = 0.5  # the relative error of how far a slow valve is modelled to be behind its command


class Prior(NamedTuple):
    """A size is normal with this ``mean`` and ``std``. ``sign`` is that of a plausible one, or 0."""

    std: float
    mean: float = 0.0
    sign: int = 0


class FaultKind:
    """One way to fail. A fault is named ``prefix`` and then its part, and reports ``mode``."""

    mode: str
    sentence: str  # see `words`
    prefix = ""
    holds = False  # whether it holds a valve still, at the command that its size gives
    grows = False  # whether its hypothesis estimates a rate per sample

    def __init__(self, **fields: str | bool) -> None:
        vars(self).update(fields)

    def size(self, estimate: float, age: int, memory: float) -> float:
        """The size to report, given the estimate of the hypothesis's own."""
        return estimate * (age + 1) if self.grows else estimate

    def words(self, part: str, size: float, unit: str) -> str:
        """The start of a sentence about the fault: ``sentence``, filled in. ``unit`` is a sensor's."""
        side, error = "high" if size > 0 else "low", f"{abs(size):.3g} {unit}".strip()
        return self.sentence.format(part=part, size=size, side=side, error=error, percent=f"{abs(size):.1%}")


class SignalFault(FaultKind, ABC):
    """An error in one signal, in proportion to an unknown size.

    `effect` and any `recall` are static methods on floats, which numba compiles. ``signal`` is what the sensor
    should read or the valve's command, and ``age`` counts the samples since the onset.

    ``recall(signal, measured, age, memory)`` gives the ``memory`` for the next sample. ``measured`` is the
    reading, or the valve's measured position as a command, and NaN if there is none. The first memory comes
    from one call at age 0, with the last healthy value as both ``signal`` and ``memory``.
    """

    recall: ClassVar[Any] = None
    lags: ClassVar[bool] = (
        False  # whether the memory is a lag, with a rate per step of the plant's time scale
    )

    @abstractmethod
    def prior(self, channel: Channel) -> Prior:
        """The sizes to expect on this output or command."""

    @staticmethod
    @abstractmethod
    def effect(signal: float, age: float, memory: float) -> float:
        """What the fault adds to the signal, per unit of size."""


class SensorFault(SignalFault):
    """A wrong reading. Once it is confirmed, the sensor is dropped until it agrees with its estimate."""

    prefix = "sensor_"
    sized_by_error: ClassVar[bool] = False  # whether its size then follows the reading's present error


class ValveFault(SignalFault):
    """A valve that is not where it was commanded. Unless a subclass has another `effect`, it is at ``memory``."""

    @staticmethod
    def effect(signal: float, age: float, memory: float) -> float:
        return memory - signal

    def work_around(self, tracker: ReconfigurableFilter, valve: int, size: float) -> bool:
        """Make the filter model the confirmed fault, and say whether it does. Otherwise its noise is loosened."""
        return False

    def keep_up(self, tracker: ReconfigurableFilter, valve: int) -> None:
        """Called at each sample after the fault is confirmed."""

    def exposure(self, tracker: ReconfigurableFilter, valve: int) -> float:
        """How far the confirmed fault keeps the valve from its command just now, for a typical size."""
        return tracker.ekf.input_scale.item(valve)


class Gain(SensorFault):
    mode = "gain"
    sentence = "Sensor {part} reads {percent} {side}"

    def prior(self, channel: Channel) -> Prior:
        return Prior(0.15)

    @staticmethod
    def effect(signal: float, age: float, memory: float) -> float:
        return signal


class Bias(SensorFault):
    mode, sized_by_error = "bias", True
    sentence = "Sensor {part} reads {error} {side}"

    def prior(self, channel: Channel) -> Prior:
        return Prior(0.1 * abs(channel.nominal) + channel.scale)

    @staticmethod
    def effect(signal: float, age: float, memory: float) -> float:
        return 1.0


class Drift(SensorFault):
    mode, sized_by_error, grows = "drift", True, True
    sentence = "Sensor {part} drifts, to {error} {side},"

    def prior(self, channel: Channel) -> Prior:
        return Prior(BIAS.prior(channel).std / 100)  # as large as a bias after 100 steps

    @staticmethod
    def effect(signal: float, age: float, memory: float) -> float:
        return age + 1.0


class Stuck(ValveFault):
    """Its memory is the mean position since the onset."""

    mode, prefix, holds = "stuck", "stuck_", True
    sentence = "Valve {part} is stuck at {size:.3g}"

    def prior(self, channel: Channel) -> Prior:
        return Prior(0.02, mean=1.0)

    @staticmethod
    def recall(signal: float, measured: float, age: float, memory: float) -> float:
        return memory if np.isnan(measured) else memory + (measured - memory) / (age + 1.0)

    def size(self, estimate: float, age: int, memory: float) -> float:
        return memory

    def work_around(self, tracker: ReconfigurableFilter, valve: int, size: float) -> bool:
        tracker.hold_actuator(valve, size)
        return True

    def exposure(self, tracker: ReconfigurableFilter, valve: int) -> float:
        return abs(tracker.ekf.adjustments.held[valve] - tracker.asked(valve))


class Slow(ValveFault):
    """Its memory is the command after a lag of this ``rate``. A size of 1 is the mean delay of `SLOW_LAG`."""

    mode, prefix, lags = "slow", "slow_", True
    sentence = "Valve {part} is slow"
    rate = SLOW_LAG

    def prior(self, channel: Channel) -> Prior:
        return Prior(0.4, mean=0.7, sign=1)

    @staticmethod
    def recall(signal: float, measured: float, age: float, memory: float) -> float:
        return memory + SLOW_LAG * (signal - memory)

    def size(self, estimate: float, age: int, memory: float) -> float:
        return estimate * SLOW_LAG / self.rate

    def work_around(self, tracker: ReconfigurableFilter, valve: int, size: float) -> bool:
        tracker.slow_actuator(valve, size * self.rate / SLOW_LAG, self.rate)
        return True

    def exposure(self, tracker: ReconfigurableFilter, valve: int) -> float:
        return abs(tracker.ekf.state.lagged[valve] - tracker.asked(valve))

    def keep_up(self, tracker: ReconfigurableFilter, valve: int) -> None:
        tracker.inflate_state(valve, _LAG_ERROR * self.exposure(tracker, valve))


class SlightlySlow(Slow):
    rate = _SHORT_LAG

    @staticmethod
    def recall(signal: float, measured: float, age: float, memory: float) -> float:
        return memory + _SHORT_LAG * (signal - memory)


class Slower(Slow):
    rate = _LONG_LAG

    @staticmethod
    def recall(signal: float, measured: float, age: float, memory: float) -> float:
        return memory + _LONG_LAG * (signal - memory)


class Slowest(Slow):
    rate = _LONGEST_LAG

    @staticmethod
    def recall(signal: float, measured: float, age: float, memory: float) -> float:
        return memory + _LONGEST_LAG * (signal - memory)


BIAS = Bias()
KINDS: dict[str, SignalFault] = {kind.mode: kind for kind in (Gain(), BIAS, Drift(), Stuck(), Slow())}
KINDS |= {"slightly slow": SlightlySlow(), "slower": Slower(), "slowest": Slowest()}
# The filter has the hypotheses of the next two. The others are found by counting samples.
HEALTH_JUMP = FaultKind(mode="jump", sentence="{part} jumped by {size:+.3g}")
HEALTH_RAMP = FaultKind(mode="ramp", sentence="{part} ramped by {size:+.3g}", grows=True)
FROZEN = FaultKind(mode="frozen", prefix=BIAS.prefix, sentence="Sensor {part} is frozen")
MISSING = FaultKind(mode="missing", prefix=BIAS.prefix, sentence="Sensor {part} gives no valid reading")
# A fault of the log and not of the plant, so it has no label and is never a finding.
LOST_COMMAND = FaultKind(mode="missing", prefix="command_", sentence="Command {part} has no valid value")


def kind_of(mode: str) -> FaultKind | None:
    """The kind that reports this mode."""
    others = (HEALTH_JUMP, HEALTH_RAMP, FROZEN, MISSING)
    return next((kind for kind in (*KINDS.values(), *others) if kind.mode == mode), None)
