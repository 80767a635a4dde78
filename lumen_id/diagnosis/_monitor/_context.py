"""What the monitor reports."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault.

    Attributes:
        name: A label, ``sensor_CHANNEL``, ``stuck_VALVE``, ``slow_VALVE``, a health factor, or ``unknown``.
        mode: How it acts: ``jump`` or ``ramp`` for a factor; ``gain``, ``bias``, ``drift``, ``frozen`` or
            ``missing`` for a sensor; ``stuck`` or ``slow`` for a valve. Empty if no hypothesis fits.
        size: The change of a factor; a sensor's relative error for ``gain``, or else its error in its unit;
            the command at which a valve is stuck; or how slow a valve is, with 1 a lag of six samples.
        onset: Seconds from the first sample.
        group: The faults that the data cannot yet tell apart, likeliest first.
    """

    name: str
    probability: float
    mode: str
    size: float
    onset: float
    group: tuple[str, ...]


class Contribution(NamedTuple):
    """A sensor that contributes to an alarm: what it reads, and what a healthy plant would, in its ``unit``."""

    channel: str
    measured: float
    expected: float
    unit: str

    def __str__(self) -> str:
        unit, difference = f" {self.unit}".rstrip(), abs(self.measured - self.expected)
        if not math.isfinite(self.measured):
            return f"{self.channel} has no reading, expected {self.expected:.4g}{unit}"
        ratio = abs(self.measured) / difference if difference > 0 else 1.0
        form = f".{3 + int(math.log10(min(max(ratio, 1.0), 1e6)))}g"  # enough digits to show the difference
        measured, expected = float(format(self.measured, form)), float(format(self.expected, form))
        return f"{self.channel} reads {measured:.10g}{unit}, expected {expected:.10g}{unit}"


class Context(NamedTuple):
    """The monitor's view after one sample. Arrays follow the channels of `Monitor.model`.

    Attributes:
        state: The model's delay-augmented state.
        offsets: What each sensor reads beyond the model's output.
        outputs: The readings without noise or sensor faults.
        measurements: The readings, with the estimate in place of any that is missing or faulty.
        score: Higher is more abnormal. Above 1 is an alarm.
        fault: ``healthy``, the latest fault, or ``command_NAME`` while that command is lost and nothing is tested.
            It is ``undecided``, with no alarm, where the healthy data cannot say.
            ``mode`` to ``group`` describe it as in `Finding`.
        probabilities: For each of `Monitor.labels`. They sum to 1.
        faults: The names of all present faults, oldest first.
        stuck_at: The command at which each valve is stuck, or NaN.
        capable: Whether the plant is within what the healthy data covered.
        why: Under an alarm, the sensors that contribute most.
    """

    state: np.ndarray
    offsets: np.ndarray
    outputs: np.ndarray
    health: np.ndarray
    health_std: np.ndarray
    health_covariance: np.ndarray
    measurements: np.ndarray
    capable: bool
    score: float
    usable_sensors: np.ndarray
    alarm: bool
    fault: str
    probabilities: np.ndarray
    mode: str
    size: float
    onset: float
    group: tuple[str, ...]
    faults: tuple[str, ...]
    usable_valves: np.ndarray
    stuck_at: np.ndarray
    why: tuple[Contribution, ...] = ()

    def vector(self) -> np.ndarray:
        """A flat summary for a policy: health, its deviations, alarm, capable, usable sensors and valves."""
        flags = (self.alarm, self.capable), self.usable_sensors, self.usable_valves
        return np.concatenate([self.health, self.health_std, *flags], dtype=np.float32)
