"""Each family's equations, written once for every array library.

They use only what torch and CasADi share: arithmetic, ``@``, and picking columns. Values are rows, and
constants are matrices that the library has converted.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.models._ensemble import Ensemble
from lumen_id.models._model import Model
from lumen_id.models._narx import Narx
from lumen_id.models._network import Network, Weights

Join = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Equations:
    """A model's step. ``constants`` holds float matrices, and integer vectors that pick columns."""

    core: Callable[[Mapping[str, Any], Any, Join], Any]
    constants: dict[str, np.ndarray]

    def step(self, constants: Mapping[str, Any], state: Any, inputs: Any, join: Join) -> tuple[Any, Any]:
        """The next state and the measured outputs, given the library's ``constants`` and column ``join``."""
        point = join([state, inputs])
        z = (point[:, constants["taken"]] - constants["z_offset"]) / constants["z_scale"]
        out = self.core(constants, z, join) * constants["out_scale"] + constants["out_offset"]
        whole = join([point, out])
        return whole[:, constants["following"]], whole[:, constants["measured"]]


def _network(constants: Mapping[str, Any], z: Any, join: Join) -> Any:
    out = z @ constants["linear"] + constants["linear_bias"]
    if "hidden" not in constants:
        return out
    s = z @ constants["hidden"] + constants["hidden_bias"]
    return out + (s / (1 + s * s) ** 0.5) @ constants["mixing"]


def _network_constants(members: Sequence[Weights]) -> dict[str, np.ndarray]:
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
    return constants | (
        {"hidden": hidden[:-1], "hidden_bias": hidden[-1:], "mixing": mixing} if units else {}
    )


def _narx(constants: Mapping[str, Any], z: Any, join: Join) -> Any:
    known = join([z, 0 * z[:, :1] + 1])
    products = math.prod(
        known[:, columns] for name, columns in constants.items() if name.startswith("factor")
    )
    outputs = products @ constants["coefficients"]
    return join([join([known, outputs])[:, constants["sources"]], outputs])


def _narx_constants(model: Narx) -> dict[str, np.ndarray]:
    factors, sources = model.terms.indices
    coefficients = model.coefficients[:, None] * np.eye(model.terms.n_outputs)[list(model.terms.outputs)]
    columns = {f"factor_{place}": column for place, column in enumerate(factors.T)}
    return columns | {"coefficients": coefficients, "sources": sources}


def equations(model: Model) -> Equations:
    """The equations of ``model``, with its scaling and dead times."""
    if isinstance(model, Network | Ensemble):
        core = _network
        constants = _network_constants(model.weights if isinstance(model, Ensemble) else [model.weights])
    elif isinstance(model, Narx):
        core, constants = _narx, _narx_constants(model)
    else:
        raise LumenError(
            f"The {model.family} family cannot be exported, since its equations are code. "
            "Simulate it, fit a neural model to those runs, and export that."
        )
    for name, channels in (("z", model.ports.inputs), ("out", model.ports.outputs)):
        constants[f"{name}_offset"] = np.r_[np.zeros(model.order), channels.array("nominal")][None]
        constants[f"{name}_scale"] = np.r_[np.ones(model.order), channels.array("scale")][None]
    (taken, kept), size = model.wiring, model.delay_lines[-1]
    return Equations(core, constants | {"taken": taken, "following": kept[:size], "measured": kept[size:]})
