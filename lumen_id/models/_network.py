"""Linear, Wiener, Hammerstein and neural state-space models, which share one form."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from lumen_id.models._kernel import Kernel, StepFunction
from lumen_id.models._model import Model
from lumen_id.models._ports import Ports


@dataclass(frozen=True)
class Weights:
    """With ``z = [x, u, 1]``, standardised signals and ``act(s) = s / sqrt(1 + s²)``::

    x' = f z + wf act(vf z)
    y  = h z + wh act(vh z)
    """

    f: np.ndarray
    wf: np.ndarray
    vf: np.ndarray
    h: np.ndarray
    wh: np.ndarray
    vh: np.ndarray

    @property
    def blocks(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def layout(self) -> np.ndarray:
        """States, inputs, outputs, and the hidden units of each equation."""
        n, width = self.f.shape
        return np.array([n, width - n - 1, len(self.h), len(self.vf), len(self.vh)], np.int64)

    def flatten(self) -> np.ndarray:
        return np.concatenate([block.ravel() for block in self.blocks.values()])

    def unflatten(self, vector: np.ndarray) -> Self:
        """Weights of the same shapes, taken from the start of ``vector``."""
        blocks, start = [], 0
        for block in self.blocks.values():
            blocks.append(vector[start : start + block.size].reshape(block.shape))
            start += block.size
        return type(self)(*blocks)


@StepFunction
def _step(
    parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
) -> None:
    n, n_inputs, n_outputs = layout[0], layout[1], layout[2]
    m = n + n_inputs
    width = m + 1
    # parameters: offset and inverse scale of z, offset and scale of out, then the weights.
    for i in range(m):
        work[i] = (z[i] - parameters[i]) * parameters[m + i]
    work[m] = 1.0
    offset, scale = 2 * m, 2 * m + n + n_outputs
    linear = scale + n + n_outputs
    for equation in range(2):
        first, rows, units = equation * n, layout[2 * equation], layout[3 + equation]
        mixing = linear + rows * width
        hidden = mixing + rows * units
        slopes = width + units
        for a in range(units):
            s = 0.0
            for i in range(width):
                s += parameters[hidden + a * width + i] * work[i]
            root = 1.0 / np.sqrt(1.0 + s * s)
            work[width + a], work[slopes + a] = s * root, root * root * root
        for r in range(rows):
            s = 0.0
            for i in range(width):
                s += parameters[linear + r * width + i] * work[i]
            for a in range(units):
                s += parameters[mixing + r * units + a] * work[width + a]
            out[first + r] = parameters[offset + first + r] + parameters[scale + first + r] * s
            if differentiate:
                row = (first + r) * m
                for i in range(m):
                    s = parameters[linear + r * width + i]
                    for a in range(units):
                        s += (
                            parameters[mixing + r * units + a]
                            * work[slopes + a]
                            * parameters[hidden + a * width + i]
                        )
                    jacobian[row + i] = s * parameters[scale + first + r] * parameters[m + i]
        linear = hidden + units * width


def network_kernel(weights: Weights, ports: Ports | None = None) -> Kernel:
    """The kernel of ``weights``: in the units of ``ports``, or on standardised signals without them."""
    n, n_inputs, n_outputs, state_units, output_units = (int(size) for size in weights.layout)
    zeros, ones = np.zeros(n + n_inputs), np.ones(n + n_inputs)
    offset, scale = np.zeros(n + n_outputs), np.ones(n + n_outputs)
    if ports is not None:
        zeros[n:], ones[n:] = ports.inputs.array("nominal"), 1 / ports.inputs.array("scale")
        offset[n:], scale[n:] = ports.outputs.array("nominal"), ports.outputs.array("scale")
    parameters = np.concatenate([zeros, ones, offset, scale, weights.flatten()])
    work_size = n + n_inputs + 1 + 2 * max(state_units, output_units)
    return Kernel(_step.address, parameters, weights.layout, n, n_inputs, n_outputs, work_size)


class Network(Model):
    """A learned state-space model. Its family says where it has hidden units.

    ``linear`` has none, ``wiener`` has them in the output equation, ``hammerstein`` in the state equation
    and fed by the inputs alone, and ``neural`` in both. A signal is standardised as
    ``(value - nominal) / scale``, and the state has unit scale.
    """

    def __init__(self, ports: Ports, weights: Weights) -> None:
        n = len(weights.f)
        super().__init__(ports, np.zeros(n), np.ones(n))
        self.weights = weights
        if not len(weights.vf):
            self.family = "wiener" if len(weights.vh) else "linear"
        else:
            self.family = "neural" if weights.vf[:, :n].any() or weights.vh[:, :n].any() else "hammerstein"

    def make_kernel(self) -> Kernel:
        return network_kernel(self.weights, self.ports)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {}, self.weights.blocks

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        weights = Weights(**{name: array.astype(np.float64) for name, array in arrays.items()})
        n, _, _, state_units, output_units = weights.layout
        width, m = n + len(ports.inputs) + 1, len(ports.outputs)
        shapes = [(n, width), (n, state_units), (state_units, width)]
        shapes += [(m, width), (m, output_units), (output_units, width)]
        if [block.shape for block in weights.blocks.values()] != shapes:
            raise ValueError("its weights do not match its channels")
        return cls(ports, weights)
