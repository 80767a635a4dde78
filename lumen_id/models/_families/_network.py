"""Linear, Wiener, Hammerstein and neural state-space models, which share one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from lumen_id._compiled import add_combination, chain_rule
from lumen_id.models._kernel import Kernel, StepFunction
from lumen_id.models._model import Join, Model, PortableStep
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


_LANES = 8  # numbers that are processed together
STATES, INPUTS, OUTPUTS, _STATE_UNITS, _OUTPUT_UNITS, SLOTS = range(6)  # a kernel's layout, and its length


@StepFunction
def _step(
    parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
) -> None:
    n, state_units = layout[STATES], layout[_STATE_UNITS]
    m, rows, units = n + layout[INPUTS], n + layout[OUTPUTS], state_units + layout[_OUTPUT_UNITS]
    padded_m, padded_rows, padded_units = -(-m & -_LANES), -(-rows & -_LANES), -(-units & -_LANES)
    # The blocks of `parameters` are in the order in which `network_kernel` lists them.
    hidden = m
    readout = hidden + (m + 1) * padded_units
    linear = readout + (m + 1 + units) * padded_rows
    slanted = linear + rows * padded_m
    values = m + 1
    slopes = values + padded_units
    total = slopes + padded_units
    for i in range(values, total + padded_rows):
        work[i] = 0.0
    for i in range(m):
        work[i] = z[i] - parameters[i]
    work[m] = 1.0
    for a in range(0, padded_units, _LANES):
        add_combination(_LANES, work, values + a, work, 0, m + 1, parameters, hidden + a, padded_units)
    for a in range(units):
        root = 1.0 / np.sqrt(1.0 + work[values + a] ** 2)
        work[values + a] *= root
        work[slopes + a] = root * root * root
    for r in range(0, padded_rows, _LANES):
        add_combination(_LANES, work, total + r, work, 0, m + 1 + units, parameters, readout + r, padded_rows)
    for r in range(rows):
        out[r] = work[total + r]
    if not differentiate:
        return
    for equation in range(2):  # the state's, and then the outputs'
        top, first = equation * n, equation * state_units
        shape = (rows - n, m, units - first) if equation else (n, m, state_units)
        starts = (
            linear + top * padded_m,
            readout + (m + 1 + first) * padded_rows + top,
            slanted + first * padded_m,
        )
        chain_rule(
            jacobian,
            top * m,
            shape,
            parameters,
            starts,
            (padded_m, padded_rows, padded_m),
            work,
            slopes + first,
        )


def _padded(matrix: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(matrix), -(-matrix.shape[1] // _LANES) * _LANES))
    padded[:, : matrix.shape[1]] = matrix
    return padded


def network_kernel(weights: Weights, ports: Ports | None = None) -> Kernel:
    """The kernel of ``weights``: in the units of ``ports``, or on standardised signals without them."""
    n, n_inputs, n_outputs, state_units, output_units = weights.layout.tolist()
    m, units = n + n_inputs, state_units + output_units
    centre, hidden = np.zeros(m), np.vstack([weights.vf, weights.vh])
    readout = np.zeros((n + n_outputs, m + 1 + units))
    readout[:n, : m + 1], readout[:n, m + 1 : m + 1 + state_units] = weights.f, weights.wf
    readout[n:, : m + 1], readout[n:, m + 1 + state_units :] = weights.h, weights.wh
    if ports is not None:
        centre[n:] = ports.inputs.array("nominal")
        hidden[:, n:m] /= ports.inputs.array("scale")
        readout[:, n:m] /= ports.inputs.array("scale")
        readout[n:] *= ports.outputs.array("scale")[:, None]
        readout[n:, m] += ports.outputs.array("nominal")
    blocks = [_padded(block) for block in (hidden.T, readout.T, readout[:, :m], hidden[:, :m])]
    padded_units, padded_rows = (block.shape[1] for block in blocks[:2])
    parameters = np.concatenate([centre, *(block.ravel() for block in blocks)])
    work_size = m + 1 + 2 * padded_units + padded_rows
    return Kernel(_step.address, parameters, weights.layout, n, n_inputs, n_outputs, work_size)


def _portable_step(constants: Mapping[str, Any], z: Any, join: Join) -> Any:
    out = z @ constants["linear"] + constants["linear_bias"]
    if "hidden" not in constants:
        return out
    s = z @ constants["hidden"] + constants["hidden_bias"]
    return out + (s / (1 + s * s) ** 0.5) @ constants["mixing"]


def portable_network(members: Sequence[Weights]) -> tuple[PortableStep, dict[str, np.ndarray]]:
    """One network that steps every member's state and averages their outputs."""
    count, (n, m, p, state_units, output_units) = len(members), members[0].layout
    states, units = count * n, state_units + output_units
    linear, hidden = np.zeros((states + m + 1, states + p)), np.zeros((states + m + 1, count * units))
    mixing = np.zeros((count * units, states + p))
    for index, own in enumerate(members):
        x, first = slice(index * n, (index + 1) * n), index * units
        z = np.r_[x, states : states + m + 1]
        linear[z, x] = own.f.T
        linear[z, states:] += own.h.T / count
        hidden[z, first : first + units] = np.vstack([own.vf, own.vh]).T
        mixing[first : first + state_units, x] = own.wf.T
        mixing[first + state_units : first + units, states:] = own.wh.T / count
    constants = {"linear": linear[:-1], "linear_bias": linear[-1:]}
    return _portable_step, constants | (
        {"hidden": hidden[:-1], "hidden_bias": hidden[-1:], "mixing": mixing} if units else {}
    )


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

    def shifted(self, change: np.ndarray) -> Self:
        return self.replace(weights=self.weights.unflatten(self.weights.flatten() + change))

    def portable_step(self) -> tuple[PortableStep, dict[str, np.ndarray]]:
        return portable_network([self.weights])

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


class ProcessModel(Network):
    """A linear model with a gain, one or two poles and a dead time for each pair of input and output."""

    def __init__(self, ports: Ports, weights: Weights) -> None:
        super().__init__(ports, weights)
        vars(self)["family"] = "process"
