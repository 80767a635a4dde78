"""A model from a user's own step function, with named and bounded parameters."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Self

import numba
import numpy as np
from numba.core.errors import NumbaError
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError, check_choice
from lumen_id._jit import OPTIONS
from lumen_id.models._kernel import SIGNATURE, Kernel
from lumen_id.models._model import Model
from lumen_id.models._ports import Channel, Channels, Ports

Step = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Any, Any]]


@dataclass(frozen=True)
class Parameter:
    """A first guess, and the bounds that a fit must keep. Equal bounds fix the parameter."""

    value: float
    low: float = -np.inf
    high: float = np.inf


@cache
def _compile(function: Step) -> Any:
    """``function`` behind the kernel's calling convention, with Jacobians by central differences."""
    user = numba.njit(getattr(function, "py_func", function), error_model="numpy")

    def step(
        parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
    ) -> None:
        n, m, rows = layout[0], layout[1], layout[2]
        point, values = numba.carray(work, m), numba.carray(parameters, m + layout[3])
        for trial in range(2 * m if differentiate else 0, -1, -1):
            column, move = (trial - 1) // 2, 0.0
            for i in range(m):
                point[i] = z[i]
            if trial:
                move = (1e-6 if trial % 2 else -1e-6) * values[column]
                point[column] += move
            following, outputs = user(point[:n], point[n:], values[m:])
            for r in range(rows):
                out[r] = following[r] if r < n else outputs[r - n]
                if trial:
                    jacobian[r * m + column] = out[r] / (2 * move) + (
                        jacobian[r * m + column] if move > 0 else 0.0
                    )

    try:
        return numba.cfunc(SIGNATURE, error_model=OPTIONS["error_model"])(step)
    except NumbaError as error:
        raise LumenError(
            f"The step function {function.__name__} does not compile. Use only arithmetic, math and numpy, and "
            f"return two arrays or tuples of floats. numba says: {error}"
        ) from error


class GreyBox(Model):
    """Your own equations: ``function(x, u, p)`` returns the next state and the present outputs.

    All are in the plant's units, and ``p`` follows the order of ``parameters``. numba compiles the function.

    Args:
        dt: The sample time in seconds.
        inputs, outputs: Channel names, or `Channel` objects to give units and dead times as well.
        state: A typical state. The search for equilibria starts there.
        state_scale: A typical deviation from it. The default is its magnitude, or 1 for a zero.
        health: Further inputs, after the commands, that a filter estimates.
    """

    family = "greybox"

    def __init__(
        self,
        function: Step,
        *,
        dt: float,
        inputs: Sequence[str | Channel],
        outputs: Sequence[str | Channel],
        parameters: Mapping[str, Parameter],
        state: ArrayLike,
        state_scale: ArrayLike | None = None,
        health: Sequence[Channel] = (),
    ) -> None:
        commands, sensors = (
            Channels(Channel(name=c) if isinstance(c, str) else c for c in g) for g in (inputs, outputs)
        )
        scale = np.where(np.equal(state, 0), 1.0, np.abs(state)) if state_scale is None else state_scale
        super().__init__(
            Ports(dt=dt, commands=commands, outputs=sensors, health=Channels(health)), state, scale
        )
        self.function, self._declared = function, dict(parameters)
        for name, parameter in self._declared.items():
            if not parameter.low <= parameter.value <= parameter.high:
                raise LumenError(
                    f"Parameter '{name}' starts outside its bounds. Move the value or the bounds."
                )
        sizes = [
            len(part)
            for part in function(self.state_nominal.copy(), self.complete_inputs(None), self._values)
        ]
        if sizes != [self.order, len(sensors)]:
            raise LumenError(
                f"The step function returns lengths {sizes}. It must return the next state ({self.order} values) "
                f"and the outputs ({len(sensors)})."
            )

    @property
    def parameters(self) -> dict[str, float]:
        return {name: parameter.value for name, parameter in self._declared.items()}

    @property
    def parameter_bounds(self) -> dict[str, tuple[float, float]]:
        return {name: (parameter.low, parameter.high) for name, parameter in self._declared.items()}

    @property
    def _values(self) -> np.ndarray:
        return np.array(list(self.parameters.values()), np.float64)

    def with_parameters(self, values: Mapping[str, float]) -> Self:
        """A copy with some parameters changed."""
        for name in values:
            check_choice("parameter", name, self._declared)
        changed = copy.copy(self)
        changed.summary, changed.extras = {}, {}
        changed._declared = self._declared | {
            n: replace(self._declared[n], value=float(v)) for n, v in values.items()
        }
        return changed

    def make_kernel(self) -> Kernel:
        n, n_inputs, n_outputs = self.order, len(self.ports.inputs), len(self.ports.outputs)
        layout = np.array([n, n + n_inputs, n + n_outputs, len(self._declared)], np.int64)
        parameters = np.concatenate([self.state_scale, self.ports.inputs.array("scale"), self._values])
        return Kernel(
            _compile(self.function).address, parameters, layout, n, n_inputs, n_outputs, n + n_inputs
        )

    def _fingerprint(self) -> np.ndarray:
        """What the function returns at fixed points. Unlike its source, that survives reformatting."""
        centre = np.r_[self.state_nominal, self.complete_inputs(None)]
        spread = np.r_[self.state_scale, self.ports.inputs.array("scale")]
        points = centre + spread * np.sin(np.arange(16 * len(centre)) ** 2).reshape(16, -1)
        n, values = self.order, self._values
        with np.errstate(all="ignore"):
            return np.array([np.concatenate(self.function(z[:n], z[n:], values)) for z in points])

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "name": self.function.__name__,
            "parameters": {n: asdict(p) for n, p in self._declared.items()},
        }
        return settings, {
            "state": self.state_nominal,
            "scale": self.state_scale,
            "fingerprint": self._fingerprint(),
        }

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        remedy = f"Open it in Python with load_model(path, function={settings['name']}), passing the same function."
        if "function" not in settings:
            raise LumenError(f"This grey-box file holds no code. {remedy}")
        model = cls(
            settings["function"],
            dt=ports.dt,
            inputs=ports.commands,
            outputs=ports.outputs,
            health=ports.health,
            parameters={name: Parameter(**stored) for name, stored in settings["parameters"].items()},
            state=arrays["state"],
            state_scale=arrays["scale"],
        )
        if not np.allclose(
            model._fingerprint(), arrays["fingerprint"], rtol=1e-9, atol=1e-12, equal_nan=True
        ):
            raise LumenError(
                f"This grey box was saved with a function that computes something else. {remedy}"
            )
        return model
