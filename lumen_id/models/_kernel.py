"""The compiled side of the model interface.

A family supplies one function, wrapped in `StepFunction`::

    def step(parameters, layout, z, out, jacobian, work, differentiate): ...

The first six arguments are pointers. ``z`` holds the state, the commands and the health inputs, with
dead times already applied. The function writes the next state and then the present outputs to ``out``.
If ``differentiate`` is set it also writes d(out)/dz, row by row, to ``jacobian``. Inputs and outputs are
in the plant's units. Compiled code calls any model through `evaluate`, by address, so it is compiled once
for all families.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lumen_id._compiled import callback, finite, inline, jit, solve

_REALS = types.CPointer(types.float64)
SIGNATURE = types.void(_REALS, types.CPointer(types.int64), _REALS, _REALS, _REALS, _REALS, types.int64)


class StepFunction:
    """A family's step, compiled when its address is first needed."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @cached_property
    def _compiled(self) -> Any:
        return callback(self._function, SIGNATURE)

    @property
    def address(self) -> int:
        return self._compiled.address


class Kernel(NamedTuple):
    """A model without its dead times, as compiled code takes it. It is valid in this process only."""

    address: int
    parameters: np.ndarray
    layout: np.ndarray
    n_states: int
    n_inputs: int
    n_outputs: int
    work_size: int


@intrinsic
def call_step(
    typing: Any,
    address: Any,
    parameters: Any,
    layout: Any,
    z: Any,
    out: Any,
    jacobian: Any,
    work: Any,
    flag: Any,
) -> Any:
    """Call the step function at ``address`` on contiguous arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = [
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip(signature.args[1:-1], values[1:-1], strict=True)
        ]
        kind = ir.FunctionType(ir.VoidType(), [*(p.type for p in pointers), ir.IntType(64)])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [*pointers, values[-1]])
        return context.get_dummy_value()

    if any(array.layout != "C" for array in (parameters, layout, z, out, jacobian, work)):
        return None
    return types.void(types.int64, parameters, layout, z, out, jacobian, work, types.int64), generate


@inline
def evaluate(
    kernel: Kernel,
    z: np.ndarray,
    out: np.ndarray,
    jacobian: np.ndarray,
    work: np.ndarray,
    differentiate: bool,
) -> None:
    """One step of any model. `buffers` makes the four arrays."""
    call_step(kernel.address, kernel.parameters, kernel.layout, z, out, jacobian, work, differentiate)


@jit
def buffers(kernel: Kernel) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Zeroed ``z``, ``out``, ``jacobian`` and ``work`` for `evaluate`."""
    n_in, n_out = kernel.n_states + kernel.n_inputs, kernel.n_states + kernel.n_outputs
    return np.zeros(n_in), np.zeros(n_out), np.zeros((n_out, n_in)), np.zeros(kernel.work_size)


@jit
def rollout(kernel: Kernel, state: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Fill ``outputs`` with the free run over ``inputs``, without dead times, and advance ``state``."""
    z, out, jacobian, work = buffers(kernel)
    n = kernel.n_states
    for k in range(len(inputs)):
        for i in range(n):
            z[i] = state[i]
        for i in range(kernel.n_inputs):
            z[n + i] = inputs[k, i]
        evaluate(kernel, z, out, jacobian, work, False)
        for i in range(n):
            state[i] = out[i]
        for j in range(kernel.n_outputs):
            outputs[k, j] = out[n + j]


@inline
def _shift(state: np.ndarray, start: int, length: int, value: float) -> float:
    """Push ``value`` into a delay line, and return what leaves it."""
    for i in range(start, start + length):
        state[i], value = value, state[i]
    return value


@jit
def advance(
    kernel: Kernel, delays: np.ndarray, state: np.ndarray, inputs: np.ndarray, outputs: np.ndarray
) -> None:
    """Like `rollout`, on the delay-augmented state. ``delays`` lists the inputs' and then the outputs'."""
    z, out, jacobian, work = buffers(kernel)
    n, n_inputs = kernel.n_states, kernel.n_inputs
    for k in range(len(inputs)):
        for i in range(n):
            z[i] = state[i]
        line = n
        for i in range(n_inputs):
            z[n + i] = _shift(state, line, delays[i], inputs[k, i])
            line += delays[i]
        evaluate(kernel, z, out, jacobian, work, False)
        for i in range(n):
            state[i] = out[i]
        for j in range(kernel.n_outputs):
            outputs[k, j] = _shift(state, line, delays[n_inputs + j], out[n + j])
            line += delays[n_inputs + j]


@jit
def differentiate(kernel: Kernel, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``out`` and its Jacobian at each row ``z`` of ``points``."""
    _, out, jacobian, work = buffers(kernel)
    values = np.empty((len(points), len(out)))
    jacobians = np.empty((len(points), *jacobian.shape))
    for k in range(len(points)):
        evaluate(kernel, points[k], values[k], jacobians[k], work, True)
    return values, jacobians


@jit
def settle(kernel: Kernel, state: np.ndarray, scale: np.ndarray, inputs: np.ndarray) -> bool:
    """Move ``state`` to rest under constant ``inputs``, and say whether it got there.

    Implicit steps that grow while the model stays nearly linear follow its own approach to rest, so they
    find the equilibrium that a long simulation would, in a few iterations.
    """
    z, out, jacobian, work = buffers(kernel)
    n = kernel.n_states
    matrix, move = np.empty((n, n)), np.empty(n)
    for i in range(kernel.n_inputs):
        z[n + i] = inputs[i]
    damping = 0.1
    for _ in range(200):
        for i in range(n):
            z[i] = state[i]
        evaluate(kernel, z, out, jacobian, work, True)
        drift = 0.0
        for i in range(n):
            move[i] = out[i] - z[i]
            drift += abs(move[i]) / scale[i]
            for j in range(n):
                matrix[i, j] = -jacobian[i, j]
            matrix[i, i] += 1.0 + damping
        if not finite(drift):
            return False
        if drift < 1e-11:
            return True
        solve(matrix, move)
        size = 0.0
        for i in range(n):
            size = max(size, abs(move[i]) / scale[i])
        for i in range(n):
            state[i] += move[i] / max(size, 1.0)
        damping = damping * 2.0 if size > 1.0 else max(damping * (0.1 if size < 0.3 else 0.5), 1e-12)
    return False
