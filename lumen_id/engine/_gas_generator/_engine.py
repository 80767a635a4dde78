"""The gas-generator engine behind the model interface."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from lumen_id._arguments import whole_number
from lumen_id.engine._gas_generator import _physics
from lumen_id.engine._gas_generator._parameters import PARAMETERS
from lumen_id.engine._gas_generator._signals import PORTS
from lumen_id.engine._plant._parameters import check_parameters
from lumen_id.models import Kernel, Model, Ports

_SUBSTEPS = 20
_, _COLD, _RUNNING = (np.array(column) for column in zip(*_physics.STATES, strict=True))


class GasGeneratorEngine(Model):
    """A lumped LOX and hydrogen gas-generator engine of about Vulcain 1's size. It is not Vulcain.

    Its commands are the three control valves. The sequencer's commands are among its health inputs, whose
    nominal values are those of a running engine.

    Args:
        parameters: Values to use in place of the nominal ones, which docs/gas-generator.md lists.
        substeps: Integration steps per sample.
    """

    family = "gas-generator"

    def __init__(self, parameters: Mapping[str, float] | None = None, *, substeps: int = _SUBSTEPS) -> None:
        check_parameters(parameters or {}, PARAMETERS)
        self._parameters = {name: p.value for name, p in PARAMETERS.items()} | dict(parameters or {})
        self._substeps = whole_number("substeps", substeps, _SUBSTEPS, 1000)
        super().__init__(PORTS, _RUNNING, np.where(_RUNNING > 0, _RUNNING / 4, 1.0))

    @property
    def parameters(self) -> dict[str, float]:
        return dict(self._parameters)

    @property
    def cold_state(self) -> np.ndarray:
        """The undelayed state before a firing: valves closed, shafts still, and no charge fired."""
        return _COLD.copy()

    def make_kernel(self) -> Kernel:
        return Kernel(
            _physics.step.address,
            np.array(list(self._parameters.values()), np.float64),
            np.array([self._substeps], np.int64),
            self.order,
            len(PORTS.inputs),
            len(PORTS.outputs),
            _physics.WORK_SIZE,
        )

    def readout_layout(self) -> np.ndarray:
        """A kernel layout that gives the outputs without integrating."""
        return np.zeros(1, np.int64)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {
            "parameters": {n: float(v) for n, v in self._parameters.items()},
            "substeps": self._substeps,
        }, {}

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        if ports.inputs.names != PORTS.inputs.names or ports.outputs.names != PORTS.outputs.names:
            raise ValueError("its settings do not match its channels")
        return cls(**settings).replace(ports=ports)
