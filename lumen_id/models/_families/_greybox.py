"""A model from a user's own step function, with named and bounded parameters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError, check_choice
from lumen_id.models._families._user_step import Step, UserStep, numbers_of
from lumen_id.models._kernel import Kernel, differentiate
from lumen_id.models._model import Model
from lumen_id.models._ports import Channel, Channels, Ports

Names = str | Channel | Sequence[str | Channel]

_PROBES = 16  # points in a fingerprint
_LARGEST = 1e100  # of a parameter or a state: the squares of larger ones soon overflow


@dataclass(frozen=True)
class Parameter:
    """A first guess, and the bounds that a fit must keep. Equal bounds fix the parameter."""

    value: float
    low: float = -np.inf
    high: float = np.inf


def _checked(name: str, given: Parameter | float) -> Parameter:
    """A plain number is a first guess without bounds, and ``None`` is an open bound."""
    value, low, high = asdict(given).values() if isinstance(given, Parameter) else (given, None, None)
    numbers = value, -np.inf if low is None else low, np.inf if high is None else high
    if not all(isinstance(number, Real) for number in numbers) or not abs(value) < _LARGEST:
        raise LumenError(
            f"Parameter '{name}' is {given!r:.60}. Give a finite number, or Parameter(value, low, high)."
        )
    parameter = Parameter(*map(float, numbers))
    if not parameter.low <= parameter.value <= parameter.high:
        raise LumenError(f"Parameter '{name}' starts outside its bounds. Move the value or the bounds.")
    return parameter


def _channels(option: str, given: Names) -> Channels:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(channel, str | Channel) for channel in listed):
        raise LumenError(f"Give the {option} as names or Channel objects, not as {given!r:.60}.")
    return Channels(Channel(name=c) if isinstance(c, str) else c for c in listed)


def _state_and_scale(state: ArrayLike, scale: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    remedy = "Give a grey box's state as finite numbers, and its state_scale as one positive number for each."
    try:
        typical = np.array(state, np.float64).ravel()
        given = np.where(typical, np.abs(typical), 1.0) if scale is None else np.array(scale, np.float64)
        spread = np.broadcast_to(given, typical.shape)
    except (TypeError, ValueError) as error:
        raise LumenError(remedy) from error
    if not ((np.abs(typical) < _LARGEST) & (spread > 0) & (spread < _LARGEST)).all():
        raise LumenError(remedy)
    return typical, spread


class GreyBox(Model):
    """Your own equations: ``function(x, u, p)`` returns the next state and the present outputs.

    All are in the plant's units, and ``p`` follows the order of ``parameters``. numba compiles the function,
    with the values that its globals and closures have when the model is made.

    Args:
        dt: The sample time in seconds.
        inputs, outputs: Channel names, or `Channel` objects to give units and dead times as well.
        state: A typical state. The search for equilibria starts there.
        state_scale: A typical deviation from it. The default is its magnitude, or 1 for a zero.
        health: Further inputs, after the commands, that a filter estimates.
    """

    family = "greybox"
    _step: UserStep
    _declared: dict[str, Parameter]

    def __init__(
        self,
        function: Step,
        *,
        dt: float,
        inputs: Names,
        outputs: Names,
        parameters: Mapping[str, Parameter | float],
        state: ArrayLike,
        state_scale: ArrayLike | None = None,
        health: Names = (),
    ) -> None:
        if not (isinstance(dt, Real) and 0 < float(dt) < _LARGEST):
            raise LumenError(f"The sample time dt must be a positive number of seconds, not {dt!r:.60}.")
        if not isinstance(parameters, Mapping):
            raise LumenError("Give the parameters by name, as in parameters={'drain': Parameter(0.3, 0, 1)}.")
        commands, sensors = _channels("inputs", inputs), _channels("outputs", outputs)
        ports = Ports(
            dt=float(dt), commands=commands, outputs=sensors, health=_channels("health inputs", health)
        )
        super().__init__(ports, *_state_and_scale(state, state_scale))
        self.function, self._step = function, UserStep(function)
        self._declared = {name: _checked(name, given) for name, given in parameters.items()}
        sizes = [
            len(part) for part in self._step(self.state_nominal, self.complete_inputs(None), self._values)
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
        """A copy with some parameters changed. Their bounds widen to hold them."""
        for name in values:
            check_choice("parameter", name, self._declared)
        declared = dict(self._declared)
        for name, given in values.items():
            value, old = _checked(name, given).value, self._declared[name]
            declared[name] = Parameter(value, min(old.low, value), max(old.high, value))
        return self.replace(_declared=declared, summary={}, error_covariance=None, visited=None)

    def make_kernel(self) -> Kernel:
        n, n_inputs, n_outputs = self.order, len(self.ports.inputs), len(self.ports.outputs)
        m, rows, count = n + n_inputs, n + n_outputs, len(self._declared)
        parameters = np.r_[self.state_scale, self.ports.inputs.array("scale"), self._values, np.zeros(1 + m)]
        layout = np.array([n, m, rows, count], np.int64)
        return Kernel(self._step.address, parameters, layout, n, n_inputs, n_outputs, m + count + rows)

    def step(self, state: ArrayLike, inputs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        self._failure[:] = 0.0
        following, outputs = super().step(state, inputs)
        self._raise_failure(np.r_[following, outputs])
        return following, outputs

    def simulate(self, inputs: ArrayLike, state: ArrayLike | None = None) -> np.ndarray:
        self._failure[:] = 0.0
        outputs = super().simulate(inputs, state)
        self._raise_failure(outputs)
        return outputs

    @property
    def _failure(self) -> np.ndarray:
        """Whether the function has raised, and at which state and inputs."""
        return self.kernel.parameters[-1 - self.order - len(self.ports.inputs) :]

    def _raise_failure(self, results: np.ndarray) -> None:
        """Compiled callers get NaN where the function raises. Calling it there again brings the error out."""
        raised, x, u = np.split(self._failure, [1, 1 + self.order])
        if raised.any() and np.isnan(results).any():
            self._step(x, u, self._values)

    def _fingerprint(self) -> np.ndarray:
        """What the compiled function returns at fixed points. Unlike its source, that survives reformatting."""
        centre = np.r_[self.state_nominal, self.complete_inputs(None)]
        spread = np.r_[self.state_scale, self.ports.inputs.array("scale")]
        points = centre + spread * np.sin(np.arange(_PROBES * len(centre)) ** 2).reshape(_PROBES, -1)
        return differentiate(self.kernel, points)[0]

    def _constants(self) -> dict[str, list[float]]:
        """Two sums over each constant. One such as a tank's brim may act at none of the fingerprint's points."""
        sums = {}
        for name, constant in self._step.constants.items():
            numbers = numbers_of(constant)
            numbers = numbers[np.abs(numbers) < _LARGEST]
            sums[name] = [float(numbers.sum()), float(np.abs(numbers) @ np.arange(len(numbers)))]
        return sums

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "name": self._step.name,
            "constants": self._constants(),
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
        constants = model._constants()
        for name, sums in settings.get("constants", {}).items():
            if not np.allclose(constants.get(name, sums), sums, rtol=1e-9, atol=0):
                raise LumenError(
                    f"This grey box was saved with another value of '{name}'. Restore it, or make a new GreyBox."
                )
        found, stored = model._fingerprint(), arrays["fingerprint"]
        # Off the function's domain, Python, which made the fingerprints of some files, differs on what is NaN.
        same = np.isclose(found, stored, rtol=1e-9, atol=1e-12, equal_nan=True)
        if not (same | np.isnan(found) | np.isnan(stored)).all() or same.mean() < 0.5:
            raise LumenError(
                f"This grey box was saved with a function that computes something else. {remedy}"
            )
        return model
