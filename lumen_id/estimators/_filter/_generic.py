"""Generic health factors for a model that has none: each command's effectiveness and each sensor's gain."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numba
import numpy as np

from lumen_id._errors import LumenError
from lumen_id.models import Channel, Channels, Kernel, Model, Ports, StepFunction
from lumen_id.models.internal import NoiseModel, TrainingRegion, call_step

# The layout of the step. It goes on with the copy that gives each output, and then the inner model's own layout.
_ADDRESS, _STATES, _COMMANDS, _HEALTH, _OUTPUTS, _COPIES, _GAINS, _LENGTH, _HEADER = range(9)
_effectiveness = partial(Channel, nominal=1.0, scale=0.06, low=0.5, high=1.5)
_gain = partial(_effectiveness, scale=0.01)


def position_sensors(ports: Ports) -> dict[str, str]:
    """The outputs ``x_NAME`` that measure the valve commanded by ``u_NAME``, by command."""
    outputs = {name.lower(): name for name in ports.outputs.names}
    pairs = {name: f"x_{name[2:].lower()}" for name in ports.commands.names if name.lower().startswith("u_")}
    return {command: outputs[position] for command, position in pairs.items() if position in outputs}


@StepFunction
def _step(
    parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
) -> None:
    n, n_commands, n_health = layout[_STATES], layout[_COMMANDS], layout[_HEALTH]
    n_outputs, copies, n_gains = layout[_OUTPUTS], layout[_COPIES], layout[_GAINS]
    address, inner_layout = layout[_ADDRESS], numba.carray(layout, layout[_LENGTH])[_HEADER + n_outputs :]
    columns, rows, states = n + n_commands + n_health, n + n_outputs, copies * n
    width, factors = states + 2 * n_commands + n_gains, states + n_commands
    space = numba.carray(work, columns + rows + rows * columns + 1)
    point, value, slopes = space[:columns], space[columns:], space[columns + rows :]
    stored, inner_work = numba.carray(parameters, n_health + 1), slopes[rows * columns :]
    for i in range((states + n_outputs) * width if differentiate else 0):
        jacobian[i] = 0.0
    for copy in range(copies):
        for i in range(n):
            point[i] = z[copy * n + i]
        for i in range(n_commands):
            point[n + i] = z[states + i] * (1.0 if copy else z[factors + i])
        for i in range(n_health):
            point[n + n_commands + i] = stored[i]
        call_step(address, stored[n_health:], inner_layout, point, value, slopes, inner_work, differentiate)
        for r in range(rows):
            if r >= n and layout[_HEADER + r - n] != copy:
                continue
            target = copy * n + r if r < n else states + r - n
            gain = z[factors + n_commands + r - n] if r >= n and n_gains else 1.0
            out[target] = gain * value[r]
            if differentiate:
                row = target * width
                for i in range(n):
                    jacobian[row + copy * n + i] = gain * slopes[r * columns + i]
                for i in range(n_commands):
                    slope = gain * slopes[r * columns + n + i]
                    jacobian[row + states + i] = slope * (1.0 if copy else z[factors + i])
                    jacobian[row + factors + i] = 0.0 if copy else slope * z[states + i]
                if r >= n and n_gains:
                    jacobian[row + factors + n_commands + r - n] = value[r]


class GenericFactors(Model):
    """A model whose health inputs are ``effectiveness_COMMAND`` and, with ``gains``, ``gain_OUTPUT``.

    Each multiplies its signal, so 1 is nominal. A valve whose effect weakens still moves as commanded. So
    the outputs named in ``positions`` come from a second copy of the state, fed by the plain commands.
    """

    family = "generic"

    def __init__(self, model: Model, *, gains: bool, positions: Sequence[str]) -> None:
        ports = model.ports
        factors = [_effectiveness(name=f"effectiveness_{name}") for name in ports.commands.names]
        factors += [_gain(name=f"gain_{name}") for name in ports.outputs.names if gains]
        self.copies = 2 if positions else 1
        nominal, scale = np.tile([model.state_nominal, model.state_scale], self.copies)
        super().__init__(replace(ports, health=Channels(factors)), nominal, scale)
        self.inner, self.gains, self.positions = model, gains, tuple(positions)
        self.summary.update(model.summary)

    @property
    def noise_model(self) -> NoiseModel:
        return self.inner.noise_model

    @cached_property
    def region(self) -> TrainingRegion:
        """That of the model that it wraps, with that model's states and inputs."""
        return self.inner.region

    def make_kernel(self) -> Kernel:
        inner, ports = self.inner.kernel, self.inner.ports
        n, m = inner.n_states, inner.n_outputs
        header = [inner.address, n, len(ports.commands), len(ports.health), m, self.copies, m * self.gains]
        sources = [name in self.positions for name in ports.outputs.names]
        layout = np.array([*header, _HEADER + m + len(inner.layout), *sources, *inner.layout], np.int64)
        parameters = np.concatenate([ports.health.array("nominal"), inner.parameters, [0.0]])
        work_size = (n + inner.n_inputs + 1) * (n + m + 1) + inner.work_size
        return Kernel(_step.address, parameters, layout, self.order, len(self.ports.inputs), m, work_size)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        raise LumenError("Generic factors are added when a filter is made. Save the model that they wrap.")

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        raise LumenError("Generic factors are added when a filter is made. Load the model that they wrap.")
