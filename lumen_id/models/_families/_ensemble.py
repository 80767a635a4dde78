"""A probabilistic ensemble: several neural state-space models, each with its own account of the noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numba
import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import finite, jit
from lumen_id._errors import LumenError
from lumen_id.models._families._network import (
    INPUTS,
    OUTPUTS,
    SLOTS,
    STATES,
    Network,
    Weights,
    network_kernel,
    portable_network,
)
from lumen_id.models._kernel import Kernel, StepFunction, _shift, buffers, call_step
from lumen_id.models._model import Model, PortableStep
from lumen_id.models._ports import Channels, Ports

# After a member's own layout: the address of its step, the number of members, and of each one's parameters.
_ADDRESS, _MEMBERS, _SIZE = range(SLOTS, SLOTS + 3)


@dataclass(frozen=True)
class MemberNoise:
    """The members' noise models, on standardised signals. The first axis of each array is the member::

    x' = (the member's own x') + gain (measured - predicted), wherever a measurement is given
    [log of the one-step variance, log of what a long free run adds to it] = level + mixing act(hidden z)
    """

    gain: np.ndarray
    level: np.ndarray
    mixing: np.ndarray
    hidden: np.ndarray


@dataclass(frozen=True)
class Forecast:
    """An ensemble's free run, samples by outputs.

    Attributes:
        mean: The members' mean.
        noise: How far they expect a measurement to lie from their own run, as a standard deviation.
        disagreement: The standard deviation among them. It grows where training data was scarce.
    """

    mean: np.ndarray
    noise: np.ndarray
    disagreement: np.ndarray


@StepFunction
def _step(
    parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
) -> None:
    n, m, p, members, size = layout[STATES], layout[INPUTS], layout[OUTPUTS], layout[_MEMBERS], layout[_SIZE]
    states, width = members * n, members * n + m
    own_out, own_jacobian = n + m, 2 * n + m + p
    own_work = own_jacobian + (n + p) * (n + m)
    weights, scratch = numba.carray(parameters, members * size), numba.carray(work, own_work + 1)
    for j in range(p):
        out[states + j] = 0.0
    if differentiate:
        for i in range((states + p) * width):
            jacobian[i] = 0.0
    for i in range(m):
        work[n + i] = z[states + i]
    for member in range(members):
        for i in range(n):
            work[i] = z[member * n + i]
        call_step(
            layout[_ADDRESS],
            weights[member * size :],
            numba.carray(layout, SLOTS),
            scratch,
            scratch[own_out:],
            scratch[own_jacobian:],
            scratch[own_work:],
            differentiate,
        )
        for r in range(n + p):
            if r < n:
                row, share = member * n + r, 1.0
                out[row] = work[own_out + r]
            else:
                row, share = states + r - n, 1.0 / members
                out[row] += share * work[own_out + r]
            if differentiate:
                for i in range(n + m):
                    column = member * n + i if i < n else states + i - n
                    jacobian[row * width + column] += share * work[own_jacobian + r * (n + m) + i]


@jit
def _filter(
    kernel: Kernel,
    parameters: np.ndarray,
    gain: np.ndarray,
    delays: np.ndarray,
    states: np.ndarray,
    inputs: np.ndarray,
    measured: np.ndarray,
    visited: np.ndarray,
) -> np.ndarray:
    """By sample and member: the predicted outputs, then both variances. ``visited``, unless empty, gets x."""
    z, out, jacobian, work = buffers(kernel)
    n, m, p = kernel.n_states, kernel.n_inputs, measured.shape[1]
    result = np.empty((len(inputs), len(states), 3 * p))
    for k in range(len(inputs)):
        for member in range(len(states)):
            state, line = states[member], n
            for i in range(n):
                z[i] = state[i]
                if len(visited):
                    visited[k, member, i] = state[i]
            for i in range(m):
                z[n + i] = _shift(state, line, delays[i], inputs[k, i])
                line += delays[i]
            call_step(kernel.address, parameters[member], kernel.layout, z, out, jacobian, work, 0)
            for i in range(n):
                state[i] = out[i]
            for j in range(p):
                result[k, member, j] = _shift(state, line, delays[m + j], out[n + j])
                line += delays[m + j]
                if finite(measured[k, j]):
                    for i in range(n):
                        state[i] += gain[member, i, j] * (measured[k, j] - result[k, member, j])
            for j in range(p, 3 * p):
                result[k, member, j] = np.exp(out[n + j])
    return result


class Ensemble(Model):
    """Members that run side by side. The state joins theirs, and the output is their mean.

    `forecast` adds noise and disagreement to a free run. `one_step` predicts each next measurement.
    """

    family = "ensemble"

    def __init__(self, ports: Ports, weights: Sequence[Weights], noise: MemberNoise) -> None:
        self.weights, self.noise, self.members = list(weights), noise, len(weights)
        self._order = len(weights[0].f)
        super().__init__(ports, np.zeros(self.members * self._order), np.ones(self.members * self._order))

    def member(self, index: int) -> Network:
        """One member as a model of its own, for a scenario or a domain-randomised environment."""
        return Network(self.ports, self.weights[index])

    def member_states(self, inputs: ArrayLike | None = None) -> np.ndarray:
        """Each member's delay-augmented state at rest, a row each, for `one_step`."""
        return self.divide(self.rest_state(inputs), inputs)

    def one_step(
        self, inputs: ArrayLike, measured: ArrayLike, states: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each member's Gaussian prediction of every measurement, from the earlier ones only.

        Args:
            inputs, measured: Samples by channels. NaN in ``measured`` is skipped.
            states: From `member_states`; it is advanced in place. The default starts at rest.

        Returns:
            The mean and the variance, each by sample, member and output.
        """
        result, p = self._run(inputs, measured, states), len(self.ports.outputs)
        return result[..., :p], result[..., p : 2 * p]

    def filtered_states(self, inputs: np.ndarray, measured: np.ndarray, states: np.ndarray) -> np.ndarray:
        """The ``x`` from which `one_step` makes each prediction, by sample and member."""
        visited = np.empty((len(inputs), self.members, self._order))
        self._run(inputs, measured, states, visited)
        return visited

    def free_runs(self, inputs: np.ndarray, states: np.ndarray) -> list[np.ndarray]:
        """Each member's outputs, its one-step variance, and the variance that running freely adds."""
        unmeasured = np.full((len(inputs), len(self.ports.outputs)), np.nan)
        return np.split(self._run(inputs, unmeasured, states), 3, axis=2)

    def forecast(self, inputs: ArrayLike, state: ArrayLike | None = None) -> Forecast:
        """`simulate`, with its uncertainty."""
        series = self.complete_inputs(np.reshape(inputs, (len(np.asarray(inputs)), -1)))
        start = self.rest_state(series[0]) if state is None else self._own_state(state)
        runs, near, far = self.free_runs(series, self.divide(start, series[0]))
        return Forecast(runs.mean(axis=1), np.sqrt((near + far).mean(axis=1)), runs.std(axis=1, ddof=1))

    def divide(self, state: np.ndarray, inputs: ArrayLike | None) -> np.ndarray:
        """``state`` as a row per member. Their outputs in transit differ as their present ones do."""
        xs = state[: self.order].reshape(self.members, -1)
        rows = np.array([member.augment(x, inputs) for member, x in zip(self._members, xs, strict=True)])
        rows[:, self._order :] += state[self.order :] - rows[:, self._order :].mean(axis=0)
        return rows

    def _run(
        self,
        inputs: ArrayLike,
        measured: ArrayLike,
        states: np.ndarray | None,
        visited: np.ndarray | None = None,
    ) -> np.ndarray:
        series, readings = self.complete_inputs(inputs), np.array(measured, np.float64, order="C")
        if series.ndim != 2 or readings.shape != (len(series), len(self.ports.outputs)):
            raise LumenError(
                f"The inputs have shape {series.shape} and the measurements {readings.shape}. "
                f"Give both a row per sample, and measure {', '.join(self.ports.outputs.names)}."
            )
        if states is None:
            states = self.member_states(series[0])
        if states.shape != (self.members, self._members[0].delay_lines[-1]) or states.dtype != np.float64:
            raise LumenError("These are not this ensemble's states. Start from model.member_states().")
        visited = np.empty((0, 0, 0)) if visited is None else visited
        return _filter(*self._with_noise, self.ports.delays, states, series, readings, visited)

    @cached_property
    def _members(self) -> list[Network]:
        return [self.member(index) for index in range(self.members)]

    @cached_property
    def _with_noise(self) -> tuple[Kernel, np.ndarray, np.ndarray]:
        """The members as networks that also put out their log variances: a kernel, parameters and gains."""
        outputs, noise = self.ports.outputs, self.noise
        logs = [replace(channel, nominal=2 * np.log(channel.scale), scale=1.0) for channel in outputs]
        ports = replace(self.ports, outputs=Channels([*outputs, *logs, *logs]))
        kernels = []
        for own, level, mixing, hidden in zip(
            self.weights, noise.level, noise.mixing, noise.hidden, strict=True
        ):
            h = np.vstack([own.h, np.pad(level[:, None], ((0, 0), (own.h.shape[1] - 1, 0)))])
            wh = np.vstack(
                [np.pad(own.wh, ((0, 0), (0, len(hidden)))), np.pad(mixing, ((0, 0), (len(own.vh), 0)))]
            )
            kernels.append(network_kernel(replace(own, h=h, wh=wh, vh=np.vstack([own.vh, hidden])), ports))
        gain = np.ascontiguousarray(noise.gain / outputs.array("scale"))
        return kernels[0], np.array([kernel.parameters for kernel in kernels]), gain

    def make_kernel(self) -> Kernel:
        kernels = [network_kernel(weights, self.ports) for weights in self.weights]
        one = kernels[0]
        layout = np.r_[one.layout, one.address, self.members, len(one.parameters)]
        columns, rows = one.n_states + one.n_inputs, one.n_states + one.n_outputs
        return one._replace(
            address=_step.address,
            parameters=np.concatenate([kernel.parameters for kernel in kernels]),
            layout=layout,
            n_states=self.order,
            work_size=columns + rows + rows * columns + one.work_size,
        )

    def portable_step(self) -> tuple[PortableStep, dict[str, np.ndarray]]:
        return portable_network(self.weights)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        blocks = [weights.blocks for weights in self.weights]
        return {}, {name: np.array([own[name] for own in blocks]) for name in blocks[0]} | vars(self.noise)

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        blocks = {name: array.astype(np.float64) for name, array in arrays.items()}
        noise = MemberNoise(*(blocks.pop(name) for name in ("gain", "level", "mixing", "hidden")))
        weights = [
            Network.from_stored(ports, {}, {name: array[index] for name, array in blocks.items()}).weights
            for index in range(len(noise.gain))
        ]
        (n, width), p, units = weights[0].f.shape, len(ports.outputs), noise.hidden.shape[1]
        shapes = [(len(weights), *shape) for shape in ((n, p), (2 * p,), (2 * p, units), (units, width))]
        if [array.shape for array in vars(noise).values()] != shapes:
            raise ValueError("its noise model does not match its channels")
        return cls(ports, weights, noise)
