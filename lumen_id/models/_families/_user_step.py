"""A user's step function, compiled with the constants that it had when it was given.

numba builds the values of globals and closures into the code when it first compiles a function, and never looks
at them again. So they are read here once, and a copy of the function that holds only those values is compiled.
"""

import copy
import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from numbers import Number
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError

from lumen_id._compiled import OPTIONS, finite
from lumen_id._errors import LumenError
from lumen_id.models._kernel import SIGNATURE

Step = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Any, Any]]

_LIBRARIES = {"numpy", "math", "cmath", "numba", "builtins", "operator", "random"}  # which numba knows itself
_X, _Z, _OUT, _P = range(4)  # a kernel's layout: the lengths of these
_DIFFERENCE = 1e-6  # the step of the Jacobian's differences, in scales
_COMPILED: dict[str, tuple[Any, Any, list[Any]]] = {}


class UserStep:
    """``function`` behind the kernel's calling convention, with Jacobians by central differences.

    Where the function raises or reads past the end of an array, the results are NaN. The first such point is
    noted at the end of the kernel's ``parameters``, after a flag.

    Attributes:
        constants: The numbers and arrays that it and its helpers take from outside, by dotted name.
    """

    def __init__(self, function: Step, constants: dict[str, Any] | None = None) -> None:
        if not isinstance(getattr(function, "py_func", function), FunctionType):
            raise LumenError(f"A grey box needs a plain function of (x, u, p), not {function!r:.60}.")
        self.function, self.name, self.constants = function, function.__name__, dict(constants or {})
        self._parts: list[Any] = []  # all else that the compiled code depends on
        self._frozen = self._freeze(function, "", (), ())

    def _freeze(self, value: Any, path: str, names: tuple[str, ...], callers: tuple[Any, ...]) -> Any:
        """``value`` as the compiled code is to see it. ``names`` are those that its user's code mentions."""
        if _is_constant(value):
            return self.constants.setdefault(path.lstrip("."), copy.deepcopy(value))
        function = getattr(value, "py_func", value)
        if isinstance(function, FunctionType) and _is_own(function.__module__) and function not in callers:
            return self._freeze_function(function, path, (*callers, function))
        if isinstance(value, ModuleType) and _is_own(value.__name__) and value not in callers:
            module = ModuleType(value.__name__)
            for name in sorted(vars(value).keys() & names):
                setattr(
                    module, name, self._freeze(vars(value)[name], f"{path}.{name}", names, (*callers, value))
                )
            return module
        self._parts.append(value)
        return value

    def _freeze_function(self, function: Any, path: str, callers: tuple[Any, ...]) -> Any:
        code, outer = function.__code__, function.__globals__
        names = tuple(sorted(set(_names(code))))
        self._parts.append(code)

        def frozen(name: str, value: Any) -> Any:
            return self._freeze(value, f"{path}.{name}", names, callers)

        scope = {name: frozen(name, outer[name]) for name in names if name in outer}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(CellType(frozen(name, cell.cell_contents)) for name, cell in cells)
        defaults = tuple(frozen(f"default_{i}", value) for i, value in enumerate(function.__defaults__ or ()))
        twin = FunctionType(
            code, scope | {"__name__": function.__module__}, function.__name__, defaults, closure
        )
        return numba.njit(twin, error_model="numpy", boundscheck=True)

    @cached_property
    def _compiled(self) -> tuple[Any, Any, list[Any]]:
        # The entry keeps the parts alive, so that their ids stay their own.
        parts = [hash(part) if isinstance(part, CodeType) else id(part) for part in self._parts]
        key = repr([parts, [(name, _exactly(value)) for name, value in self.constants.items()]])
        if key not in _COMPILED:
            try:
                _COMPILED[key] = self._frozen, _callback(self._frozen), self._parts
            except NumbaError as error:
                raise LumenError(
                    f"The step function {self.name} does not compile. Use only arithmetic, math and numpy, and "
                    f"return two arrays or tuples of floats. numba says: {error}"
                ) from error
        return _COMPILED[key]

    @property
    def address(self) -> int:
        _, callback, _ = self._compiled
        return callback.address

    def __call__(self, x: np.ndarray, u: np.ndarray, p: np.ndarray) -> tuple[Any, Any]:
        """One call of the compiled function, whose errors are raised."""
        compiled, _, _ = self._compiled
        try:
            return compiled(x.copy(), u.copy(), p.copy())
        except Exception as error:  # the user's code may raise anything
            raise LumenError(
                f"The step function {self.name} raises {type(error).__name__} ({error}) at x = {x}, u = {u}, "
                f"with {len(p)} parameters. Check its indices, and make it hold wherever the plant may go."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.constants)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, Number | np.bool_) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _is_own(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _exactly(value: Any) -> Any:
    if isinstance(value, tuple):
        return [getattr(value, "_fields", ()), *map(_exactly, value)]
    array = np.asarray(value)
    return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def numbers_of(constant: Any) -> np.ndarray:
    """All the numbers in one of `UserStep.constants`."""
    if isinstance(constant, tuple):
        return np.concatenate([[], *map(numbers_of, constant)])
    return np.real(np.ravel(constant)).astype(np.float64)


def _callback(user: Any) -> Any:
    # parameters: the scales of z, p, the flag of an error, and its z. work: z, p, and the results above z.
    @numba.njit(boundscheck=True, error_model=OPTIONS["error_model"])
    def evaluate(
        parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, trials: int
    ) -> None:
        n, m, rows, count = layout[_X], layout[_Z], layout[_OUT], layout[_P]
        scratch, upper = numba.carray(work, m + count), m + count
        for i in range(m, m + count):  # the function may write to its arguments
            work[i] = parameters[i]
        for trial in range(-1, trials):  # z itself, then above and below it in each entry
            column, above = trial // 2, trial % 2 == 0
            move = _DIFFERENCE * parameters[column] if trial >= 0 else 0.0
            for i in range(m):
                work[i] = z[i] + (move if above else -move) * (i == column)
            following, outputs = user(scratch[:n], scratch[n:m], scratch[m:])
            for r in range(rows):
                value = following[r] if r < n else outputs[r - n]
                if trial < 0:
                    out[r] = value
                elif above:
                    work[upper + r] = value
                else:  # at the edge of the function's domain, as for an empty tank, one side must do
                    high, low = finite(work[upper + r]), finite(value)
                    rise = (work[upper + r] if high else out[r]) - (value if low else out[r])
                    jacobian[r * m + column] = rise / (move * (high + low))

    def step(
        parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
    ) -> None:
        m, rows, flag = layout[_Z], layout[_OUT], layout[_Z] + layout[_P]
        known, raised = True, False
        for i in range(m):
            known &= finite(z[i])
        if known:
            try:
                evaluate(parameters, layout, z, out, jacobian, work, 2 * m if differentiate else 0)
            except Exception:
                raised = True
        if raised and not parameters[flag]:
            parameters[flag] = 1.0
            for i in range(m):
                parameters[flag + 1 + i] = z[i]
        for r in range(rows if raised or not known else 0):
            out[r] = np.nan
            for i in range(m if differentiate else 0):
                jacobian[r * m + i] = np.nan

    return numba.cfunc(SIGNATURE, error_model=OPTIONS["error_model"])(step)
