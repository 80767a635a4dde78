"""The recent past of every signal, as a few moving averages, from which the detectors predict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from lumen_id._compiled import Record, array, finite, inline, jit
from lumen_id._files import Packed
from lumen_id.diagnosis._detector import Detector, Signals, Stream

# After the present value, each stage averages the values before it, with this weight on the latest.
_WEIGHTS = (1.0, 1 / 3, 1 / 10, 1 / 40)
STAGES = 1 + len(_WEIGHTS)
_MOST_ROWS = 5000  # that a detector is fitted on
_USUAL_WEIGHT = 0.2  # of a sample at the median, against one a standard deviation away, when rows are chosen
_KNEE = 0.1  # of a signal's root mean square: above this its logarithm is taken
_LEAST_SCALE = 1e-9  # of a signal's size
# How far a regressor is followed beyond its healthy range, as a share of that. One wrong sensor then stays the
# main error of its own residual, and a drifting one spoils few others.
_INPUT_REACH, _SENSOR_REACH = 1.0, 0.5
CENTRE, SCALE, KNEE, LOW, HIGH = range(5)  # the rows of a scaling


def fit_scaling(runs: Sequence[np.ndarray], n_inputs: int, *, logarithmic: bool) -> np.ndarray:
    """How each signal is standardised. With ``logarithmic``, products and ratios of signals become sums."""
    rows = np.ma.masked_invalid(np.concatenate(runs))
    size = np.sqrt((rows**2).mean(axis=0)).filled(0.0) + np.finfo(float).tiny ** 0.25
    knee = _KNEE * size * logarithmic
    rows = np.ma.arcsinh(rows / knee) if logarithmic else rows
    centre = rows.mean(axis=0).filled(0.0)
    scale = np.maximum(rows.std(axis=0).filled(0.0), _LEAST_SCALE * (1.0 if logarithmic else size))
    low, high = ((end.filled(0.0) - centre) / scale for end in (rows.min(axis=0), rows.max(axis=0)))
    reach = np.where(np.arange(len(size)) < n_inputs, _INPUT_REACH, _SENSOR_REACH) * (high - low)
    return np.array([centre, scale, knee, low - reach, high + reach])


class Memory(Record):
    scaling: np.ndarray
    present: np.ndarray = array("signals", initial=np.nan)  # standardised, and neither clipped nor held
    stages: np.ndarray = array("cells")  # by stage and then by signal
    seen: np.ndarray = array("signals", dtype=np.bool_)

    def __init__(self, scaling: np.ndarray) -> None:
        super().__init__(signals=scaling.shape[1], cells=STAGES * scaling.shape[1])
        self.scaling = np.array(scaling, np.float64, order="C")

    def in_units(self, signal: int, standardised: float) -> float:
        centre, scale, knee = self.scaling[: KNEE + 1, signal].tolist()
        value = centre + scale * standardised
        return float(knee * np.sinh(value)) if knee else value


@inline
def remember(memory: Memory, row: np.ndarray) -> None:
    """Take in a sample. A missing value is held, and a signal is taken to have rested at its first."""
    scaling, stages, n = memory.scaling, memory.stages, len(row)
    for i in range(n):
        value = np.arcsinh(row[i] / scaling[KNEE, i]) if scaling[KNEE, i] else row[i]
        value = (value - scaling[CENTRE, i]) / scaling[SCALE, i]
        memory.present[i] = value if finite(value) else np.nan
        for stage in range(1, STAGES):
            stages[stage * n + i] += _WEIGHTS[stage - 1] * (stages[i] - stages[stage * n + i])
        if finite(value):
            for stage in range(1 if memory.seen[i] else STAGES):
                stages[stage * n + i] = min(max(value, scaling[LOW, i]), scaling[HIGH, i])
            memory.seen[i] = True


@jit
def _trace(memory: Memory, rows: np.ndarray, stages: np.ndarray, present: np.ndarray) -> None:
    for k in range(len(rows)):
        remember(memory, rows[k])
        for i in range(len(memory.stages)):
            stages[k, i] = memory.stages[i]
        for i in range(len(memory.present)):
            present[k, i] = memory.present[i]


def training_table(runs: Sequence[np.ndarray], scaling: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    """The memory and the present values at some samples, in order. Long idling does not crowd out the rest."""
    memory, n, parts = Memory(scaling), scaling.shape[1], []
    for run in runs:
        memory.clear()
        parts.append((np.empty((len(run), STAGES * n)), np.empty((len(run), n))))
        _trace(memory, np.ascontiguousarray(run, np.float64), *parts[-1])
    stages, present = map(np.concatenate, zip(*parts, strict=True))
    if len(stages) <= _MOST_ROWS:
        return stages, present
    weights = _USUAL_WEIGHT + np.abs(stages[:, :n] - np.median(stages[:, :n], axis=0)).mean(axis=1)
    rows = np.random.default_rng(seed).choice(len(stages), _MOST_ROWS, False, weights / weights.sum())
    return stages[np.sort(rows)], present[np.sort(rows)]


@dataclass(frozen=True, eq=False)
class FromMemory(Detector):
    """A detector whose fields are arrays, and whose first residuals are those of the sensors, in order."""

    scaling: np.ndarray
    sensors: np.ndarray

    @property
    def first_sensor(self) -> int:
        """Its place among the signals."""
        return self.scaling.shape[1] - int((self.sensors >= 0).sum())

    def shapes(self, signals: int) -> dict[str, tuple[int, ...]]:
        """Of its arrays. Compiled code checks no index."""
        return {"scaling": (HIGH + 1, signals), "sensors": (len(self.sensors),)}

    def pack(self) -> Packed:
        return {}, {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray], signals: Signals) -> Self:
        detector, m = cls(**arrays), len(signals.outputs)
        shapes = detector.shapes(len(signals.inputs) + m)
        in_order = detector.sensors.tolist() == [*range(m), *[-1] * (len(detector.sensors) - m)]
        if not in_order or any(arrays[name].shape != shape for name, shape in shapes.items()):
            raise ValueError("a detector does not match its signals")
        return detector


class MemoryStream(Stream):
    """``kernel(weights, memory, rows, residuals)`` is compiled. It fills in the residuals of the rows."""

    def __init__(self, detector: FromMemory, kernel: Callable[..., None], weights: Record) -> None:
        self._memory, self._last = Memory(detector.scaling), np.full((1, len(detector.sensors)), np.nan)
        self._first_sensor, self._kernel, self._weights = detector.first_sensor, kernel, weights

    def reset(self) -> None:
        self._memory.clear()

    def advance(self, rows: np.ndarray) -> np.ndarray:
        self._last = np.empty((len(rows), self._last.shape[1]))
        self._kernel(self._weights, self._memory, rows, self._last)
        return self._last

    def compared(self, residual: int) -> tuple[float, float]:
        signal = self._first_sensor + residual
        measured = self._memory.present.item(signal)
        expected = measured - self._last.item(-1, residual)
        return self._memory.in_units(signal, measured), self._memory.in_units(signal, expected)
