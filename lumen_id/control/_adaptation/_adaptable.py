"""A fitted model in the form that a controller adapts: with a factor on each command's effectiveness."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numba
import numpy as np

from lumen_id._errors import LumenError
from lumen_id.models import Channel, Channels, Kernel, Model, Ports, StepFunction
from lumen_id.models.internal import call_step, rollout

# The layout of the step. It goes on with the inner model's place of each input, and then that model's layout.
_ADDRESS, _STATES, _COMMANDS, _INPUTS, _OUTPUTS, _ADDED, _LENGTH, _HEADER = range(8)
# A factor scales a command's distance from its origin. That is zero, as for a valve, if zero lies within these
# multiples of the logged range below that range. Otherwise a factor would do too much, or nothing.
_ORIGINS = (2.0, 0.1)
_FACTOR_SCALE = 0.25  # a typical change of effectiveness moves a command by this share of its spread
_SHRINKING = (1.0, 0.5, 0.25, 0.1)  # of a draw of the parameters
_POINTS, _HELD = 40, 100  # of the training region, and the samples from each over which a draw is checked


def held(model: Model, samples: int, fitted: Model | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The inputs at some points of the training region of ``fitted``, and the outputs once they have held so long."""
    region = (fitted or model).region
    every = max(1, len(region.inputs) // _POINTS)
    inputs, response = region.inputs[::every], np.empty((samples, len(model.ports.outputs)))
    outputs = np.empty((len(inputs), response.shape[1]))
    for state, row, last in zip(region.states[::every].copy(), inputs, outputs, strict=True):
        rollout(model.kernel, state, np.tile(row, (samples, 1)), response)
        last[:] = response[-1]
    return inputs, outputs


@StepFunction
def _step(
    parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
) -> None:
    n, count, inputs = layout[_STATES], layout[_COMMANDS], layout[_INPUTS]
    columns, rows, width = n + inputs, n + layout[_OUTPUTS], n + inputs + count + layout[_ADDED]
    space, origins = numba.carray(work, columns + rows * columns + 1), numba.carray(parameters, count + 1)
    point, slopes, rest = space[:columns], space[columns:], space[columns + rows * columns :]
    for i in range(n):
        point[i] = z[i]
    for i in range(inputs):
        value = origins[i] + z[n + count + i] * (z[n + i] - origins[i]) if i < count else z[n + count + i]
        point[n + layout[_HEADER + i]] = value
    inner, result = numba.carray(layout, layout[_LENGTH])[_HEADER + inputs :], numba.carray(out, rows)
    call_step(layout[_ADDRESS], origins[count:], inner, point, result, slopes, rest, differentiate)
    for j in range(layout[_ADDED]):
        out[n + j] += z[columns + count + j]
    for r in range(rows if differentiate else 0):
        for j in range(layout[_ADDED]):
            jacobian[r * width + columns + count + j] = 1.0 if r == n + j else 0.0
        for i in range(n):
            jacobian[r * width + i] = slopes[r * columns + i]
        for i in range(inputs):
            slope = slopes[r * columns + n + layout[_HEADER + i]]
            if i < count:
                jacobian[r * width + n + i] = slope * z[n + count + i]
                slope *= z[n + i] - origins[i]
            jacobian[r * width + n + count + i] = slope


class Adaptable(Model):
    """``inner`` with these ``commands``, in this order, and without a second copy of its state.

    Its health inputs are ``effectiveness_COMMAND``, those of ``inner``, and last the measured disturbances.
    One that stands in for a ``disturbed`` plant also has ``added_OUTPUT``, for each output.

    Attributes:
        disturbances: The other commands of ``inner``, with their dead times.
        origins: The value of each command that its effectiveness leaves as it is.
    """

    family = "adaptable"

    def __init__(self, inner: Model, commands: Sequence[str], *, disturbed: bool = False) -> None:
        ports = inner.ports
        own = Channels(ports.commands[ports.commands.names.index(name)] for name in commands)
        disturbances = Channels(channel for channel in ports.commands if channel.name not in commands)
        low, span = own.array("low"), own.array("high") - own.array("low")
        origins = np.clip(0.0, *(low - share * span for share in _ORIGINS))
        scales = _FACTOR_SCALE * own.array("scale") / (own.array("nominal") - origins)
        factors = [
            Channel(name=f"effectiveness_{name}", nominal=1.0, scale=scale, low=0.5, high=1.5)
            for name, scale in zip(commands, scales.tolist(), strict=True)
        ]
        added = [
            Channel(name=f"added_{c.name}", nominal=0.0, scale=c.scale) for c in ports.outputs if disturbed
        ]
        health = Channels((*factors, *ports.health, *(replace(c, delay=0) for c in disturbances), *added))
        super().__init__(replace(ports, commands=own, health=health), inner.state_nominal, inner.state_scale)
        self.inner, self.disturbances, self.origins, self._added = inner, disturbances, origins, len(added)
        self._places = [ports.inputs.names.index(c.name) for c in (*own, *ports.health, *disturbances)]
        self.summary.update(inner.summary)
        region = inner.region
        inputs = np.insert(region.inputs[:, self._places], [len(own)] * len(own), 1.0, axis=1)
        inputs = np.pad(inputs, ((0, 0), (0, len(added))))
        vars(self).update(error_covariance=inner.error_covariance, visited=np.c_[region.states, inputs])

    @property
    def estimated(self) -> int:
        """How many of the health inputs are not measured."""
        return len(self.ports.health) - len(self.disturbances) - self._added

    def drawn(self, random: np.random.Generator) -> "Adaptable":
        """With parameters from the fit's uncertainty, if it states one.

        That is linearised, and a draw can be wild. So it is shrunk until it agrees with the logs as the fit did.
        """
        inner = self.inner
        if inner.deviations is not None and len(inner.deviations):
            change, own = (
                random.standard_normal(len(inner.deviations)) @ inner.deviations,
                held(inner, _HELD)[1],
            )
            for share in _SHRINKING:
                other = inner.shifted(share * change)
                with np.errstate(all="ignore"):  # it may have diverged
                    misses = np.sqrt(np.mean((held(other, _HELD, inner)[1] - own) ** 2, axis=0))
                if (misses <= inner.noise_model.free_run).all() and other.settles() >= inner.settles():
                    inner = other
                    break
        return Adaptable(inner, self.ports.commands.names, disturbed=bool(self._added))

    def make_kernel(self) -> Kernel:
        inner = self.inner.kernel
        n, m, inputs = inner.n_states, inner.n_outputs, inner.n_inputs
        header = [
            inner.address,
            n,
            len(self.origins),
            inputs,
            m,
            self._added,
            _HEADER + inputs + len(inner.layout),
        ]
        layout = np.array([*header, *self._places, *inner.layout], np.int64)
        parameters = np.concatenate([self.origins, inner.parameters, [0.0]])
        work_size = (n + inputs) * (n + m + 1) + 1 + inner.work_size
        return Kernel(_step.address, parameters, layout, n, len(self.ports.inputs), m, work_size)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        raise LumenError("A controller adds these factors when it is made. Save the model that they wrap.")

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        raise LumenError("A controller adds these factors when it is made. Load the model that they wrap.")
