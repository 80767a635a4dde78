"""A model's whole step, with its scaling and dead times, written once for every array library."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lumen_id.models._model import Join, Model, PortableStep


@dataclass(frozen=True)
class Equations:
    """A model's step. ``constants`` holds float matrices, and integer vectors that pick columns."""

    core: PortableStep
    constants: dict[str, np.ndarray]

    def step(self, constants: Mapping[str, Any], state: Any, inputs: Any, join: Join) -> tuple[Any, Any]:
        """The next state and the measured outputs, given the library's ``constants`` and column ``join``."""
        point = join([state, inputs])
        whole = join([point, self.undelayed(constants, point[:, constants["taken"]], join)])
        return whole[:, constants["following"]], whole[:, constants["measured"]]

    def undelayed(self, constants: Mapping[str, Any], z: Any, join: Join) -> Any:
        """The next ``x`` and the outputs from ``x`` and the inputs, in the plant's units and without dead times."""
        standardised = (z - constants["z_offset"]) / constants["z_scale"]
        return self.core(constants, standardised, join) * constants["out_scale"] + constants["out_offset"]


def equations(model: Model) -> Equations:
    """The equations of ``model``, with its scaling and dead times."""
    core, constants = model.portable_step()
    for name, channels in (("z", model.ports.inputs), ("out", model.ports.outputs)):
        constants[f"{name}_offset"] = np.r_[np.zeros(model.order), channels.array("nominal")][None]
        constants[f"{name}_scale"] = np.r_[np.ones(model.order), channels.array("scale")][None]
    (taken, kept), size = model.wiring, model.delay_lines[-1]
    return Equations(core, constants | {"taken": taken, "following": kept[:size], "measured": kept[size:]})
