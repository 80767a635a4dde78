"""The readings less a free run of the filter's model, which is never restarted and so never follows a fault."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lumen_id._files import Packed, embed, embedded
from lumen_id.diagnosis._detector import Detector, Signals, Stream
from lumen_id.models import Model
from lumen_id.models.internal import MODEL_FORMAT, advance, unpack_model

FREE_RUN = "free run"
_DIVERGED = 100.0  # output scales


@dataclass(frozen=True, eq=False)
class FreeRun(Detector):
    model: Model

    def __post_init__(self) -> None:
        object.__setattr__(self, "sensors", np.arange(len(self.model.ports.outputs)))

    @classmethod
    def fit(cls, runs: Sequence[np.ndarray], signals: Signals, seed: int) -> None:
        """It enters the race with the filter, whose models it shares."""

    def stream(self) -> Stream:
        return _FreeRunStream(self.model)

    def pack(self) -> Packed:
        packed: Packed = {}, {}
        embed(packed, "model", MODEL_FORMAT, self.model.pack())
        return packed

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray], signals: Signals) -> Self:
        model = unpack_model(*embedded((header, arrays), "model", MODEL_FORMAT))
        if (model.ports.inputs.names, model.ports.outputs.names) != (signals.inputs, signals.outputs):
            raise ValueError("a detector does not match its signals")
        return cls(model)


class _FreeRunStream(Stream):
    def __init__(self, model: Model) -> None:
        self._model, ports = model, model.ports
        self._delays, self._reach = ports.delays, _DIVERGED * ports.outputs.array("scale")
        self.reset()

    def reset(self) -> None:
        self._state: np.ndarray | None = None
        self._inputs = self._model.ports.inputs.array("nominal")

    def advance(self, rows: np.ndarray) -> np.ndarray:
        inputs, readings = rows[:, : len(self._inputs)].copy(), rows[:, len(self._inputs) :]
        if not math.isfinite(inputs.sum()):  # a missing input is held
            for k in np.flatnonzero(~np.isfinite(inputs).all(axis=1)):
                inputs[k] = np.where(np.isfinite(inputs[k]), inputs[k], inputs[k - 1] if k else self._inputs)
        if self._state is None:
            self._state = np.array(self._model.rest_state(inputs[0]))
        expected = np.empty(readings.shape)
        advance(self._model.kernel, self._delays, self._state, inputs, expected)
        self._inputs, self._last = inputs[-1], (readings[-1].copy(), expected[-1])
        return np.minimum(np.maximum(readings - expected, -self._reach), self._reach)

    def compared(self, residual: int) -> tuple[float, float]:
        return self._last[0].item(residual), self._last[1].item(residual)
