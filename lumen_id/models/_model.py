"""The interface that every model offers, learned or physical."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._display import Displayed
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike, save_arrays
from lumen_id.models._kernel import Kernel, advance, differentiate, rollout, settle
from lumen_id.models._noise_model import NoiseModel
from lumen_id.models._ports import Ports
from lumen_id.models._region import TrainingRegion

MODEL_FORMAT = 1
# What a fit leaves in a model. A file has them as extra_NAME.
FIT_ARRAYS = ("error_covariance", "visited", "deviations")

Join = Callable[[Sequence[Any]], Any]
PortableStep = Callable[[Mapping[str, Any], Any, Join], Any]


@dataclass(frozen=True)
class Equilibrium:
    """A model at rest: its delay-augmented ``state``, its ``inputs`` and its ``outputs``."""

    state: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray


@dataclass(frozen=True)
class Linearization:
    """Deviations obey ``s' = a s + b u`` and ``y = c s + d u``, with ``s`` the delay-augmented state."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray

    def static_gain(self) -> np.ndarray:
        """The settled change of each output (row) per unit of each input (column)."""
        return self.c @ np.linalg.solve(np.eye(len(self.a)) - self.a, self.b) + self.d


def linearised(kernel: Kernel, state: np.ndarray, inputs: np.ndarray) -> Linearization:
    """The Jacobians of one step, without dead times."""
    jacobian, n = differentiate(kernel, np.r_[state, inputs][None])[1][0], len(state)
    return Linearization(jacobian[:n, :n], jacobian[:n, n:], jacobian[n:, :n], jacobian[n:, n:])


def spectral_radius(matrix: np.ndarray) -> float:
    return np.abs(np.linalg.eigvals(matrix)).max(initial=0.0)


class Model(Displayed, ABC):
    """A discrete-time state-space system with named signals and a dead time per channel::

        x[k+1]      = f(x[k], u[k - input delay])
        y[k + delay] = h(x[k], u[k - input delay])

    Methods take and return the *delay-augmented* state: ``x``, then each input's past values, then each
    output's, newest first. ``inputs`` are the commands followed by the health inputs; given the commands
    alone, health is nominal.

    A model is immutable, so whatever is compiled or cached for it stays valid. `replace` gives a changed copy.
    A family defines `family`, `make_kernel`, `to_stored` and `from_stored`, and for export `portable_step`.

    Attributes:
        ports: Names, units, dead times, ranges and noise levels.
        state_nominal, state_scale: A typical ``x``, and a typical deviation from it.
        summary: What the fit found, as JSON values.
        error_covariance, visited: What the fit found for `noise_model` and `region`, or None.
        deviations: Rows of changes to the parameters, for `shifted`, whose outer products add up to the
            parameters' covariance. None if the fit gave none.
    """

    family: str

    def __init__(self, ports: Ports, state_nominal: ArrayLike, state_scale: ArrayLike) -> None:
        self.ports = ports
        self.state_nominal = np.array(state_nominal, np.float64)
        self.state_scale = np.array(state_scale, np.float64)
        self.summary: dict[str, Any] = {}
        self.error_covariance: np.ndarray | None = None
        self.visited: np.ndarray | None = None
        self.deviations: np.ndarray | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"A model cannot be changed. Make another with model.replace({name}=...).")
        vars(self)[name] = _read_only(value)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for these attributes."""
        other = copy.copy(self)
        for name, value in changes.items():
            check_choice("attribute of this model", name, vars(other))
            vars(other)[name] = _read_only(value)
        return other

    @abstractmethod
    def make_kernel(self) -> Kernel:
        """The compiled form of ``f`` and ``h``."""

    @abstractmethod
    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The family's own settings, as JSON values, and its arrays."""

    @classmethod
    @abstractmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Undo `to_stored`."""

    def shifted(self, change: np.ndarray) -> Self:
        """A copy with ``change`` added to its parameters. A family that has `deviations` defines it."""
        raise NotImplementedError

    def portable_step(self) -> tuple[PortableStep, dict[str, np.ndarray]]:
        """``step(constants, z, join)``, which gives the next ``x`` and the outputs, and those constants.

        Signals are standardised rows. It may use only what torch and CasADi share: arithmetic, ``@``,
        picking columns by an integer vector, and ``join``, which sets columns side by side.
        """
        raise LumenError(
            f"The {self.family} family cannot be exported, since its equations are code. "
            "Simulate it, fit a neural model to those runs, and export that."
        )

    @cached_property
    def kernel(self) -> Kernel:
        return self.make_kernel()

    @property
    def noise_model(self) -> NoiseModel:
        return NoiseModel.of(self.ports, self.error_covariance, self.summary.get("held_out"))

    @cached_property
    def region(self) -> TrainingRegion:
        return TrainingRegion(self.ports, self.kernel, self.visited)

    @property
    def order(self) -> int:
        """The length of ``x``."""
        return len(self.state_nominal)

    @cached_property
    def delay_lines(self) -> np.ndarray:
        """Where each delay line starts in the augmented state, and last, that state's length."""
        return self.order + np.concatenate([[0], np.cumsum(self.ports.delays)])

    def complete_inputs(self, inputs: ArrayLike | None) -> np.ndarray:
        """``inputs`` as a new array, with nominal values for whatever was left out."""
        nominal = self.ports.inputs.array("nominal")
        try:
            given = nominal if inputs is None else np.atleast_1d(np.asarray(inputs, np.float64))
        except (TypeError, ValueError):
            names = ", ".join(self.ports.inputs.names)
            raise LumenError(
                f"Give the inputs as numbers in the order {names}, not {inputs!r:.60}."
            ) from None
        if given.shape[-1] not in (len(self.ports.commands), len(nominal)):
            raise LumenError(
                f"The model takes {', '.join(self.ports.inputs.names)} along the last axis, "
                f"but the inputs have shape {given.shape}."
            )
        complete = np.empty((*given.shape[:-1], len(nominal)))
        complete[...] = nominal
        complete[..., : given.shape[-1]] = given
        return complete

    def augment(self, x: ArrayLike, inputs: ArrayLike | None = None) -> np.ndarray:
        """The augmented state at ``x``, as if inputs and outputs had been constant until now."""
        held = self.complete_inputs(inputs)
        outputs = np.empty((1, len(self.ports.outputs)))
        rollout(self.kernel, np.array(x, np.float64), held[None], outputs)
        return np.concatenate([np.asarray(x), np.repeat(np.r_[held, outputs[0]], self.ports.delays)])

    def _rest(self, inputs: np.ndarray) -> np.ndarray | None:
        """The ``x`` of the equilibrium under ``inputs``, if there is one."""
        x = self.state_nominal.copy()
        return x if settle(self.kernel, x, self.state_scale.copy(), inputs) else None

    def rest_state(self, inputs: ArrayLike | None = None) -> np.ndarray:
        """The augmented state to start from: the equilibrium, or the nominal ``x`` if there is none."""
        x = self._rest(self.complete_inputs(inputs))
        return self.augment(self.state_nominal if x is None else x, inputs)

    def equilibrium(self, inputs: ArrayLike | None = None) -> Equilibrium:
        """Where the model comes to rest under constant ``inputs``."""
        if (x := self._rest(held := self.complete_inputs(inputs))) is None:
            raise LumenError(
                f"The model has no equilibrium at {self.ports.describe(held)}. Try inputs nearer its training data."
            )
        state = self.augment(x, held)
        return Equilibrium(state, held, self.step(state, held)[1])

    def settles(self, inputs: ArrayLike | None = None) -> bool:
        """Whether the model has a stable equilibrium under constant ``inputs``."""
        if (x := self._rest(held := self.complete_inputs(inputs))) is None:
            return False
        return bool(spectral_radius(linearised(self.kernel, x, held).a) < 1 - 1e-9)

    def step(self, state: ArrayLike, inputs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The next state, and the outputs that are measured now."""
        following, outputs = self._own_state(state), np.empty((1, len(self.ports.outputs)))
        advance(self.kernel, self.ports.delays, following, self.complete_inputs(inputs)[None], outputs)
        return following, outputs[0]

    def simulate(self, inputs: ArrayLike, state: ArrayLike | None = None) -> np.ndarray:
        """The free run over ``inputs`` (samples by channels), from rest unless ``state`` is given."""
        series = self.complete_inputs(np.reshape(inputs, (len(np.asarray(inputs)), -1)))
        start = self.rest_state(series[0]) if state is None else self._own_state(state)
        outputs = np.empty((len(series), len(self.ports.outputs)))
        advance(self.kernel, self.ports.delays, start, series, outputs)
        return outputs

    def linearize(self, state: ArrayLike | None = None, inputs: ArrayLike | None = None) -> Linearization:
        """The Jacobians of `step`, at rest unless ``state`` is given."""
        held = self.complete_inputs(inputs)
        point = np.r_[self.rest_state(held) if state is None else self._own_state(state), held]
        taken, kept = self.wiring
        _, jacobians = differentiate(self.kernel, point[taken][None])
        identity = np.eye(len(point))
        whole = np.vstack([identity, jacobians[0] @ identity[taken]])[kept]
        n = self.delay_lines[-1]
        return Linearization(whole[:n, :n], whole[:n, n:], whole[n:, :n], whole[n:, n:])

    @cached_property
    def wiring(self) -> tuple[np.ndarray, np.ndarray]:
        """The dead times as two index lists, ``taken`` and ``kept``, for use in any array library::

        point = concatenate([state, inputs])
        out = core(point[taken])                    # the next x, then the undelayed outputs
        following = concatenate([point, out])[kept]  # the next state, then the measured outputs
        """
        n, n_inputs, lines = self.order, len(self.ports.inputs), self.delay_lines
        out = lines[-1] + n_inputs
        sources = [*range(lines[-1], out), *range(out + n, out + n + len(self.ports.outputs))]
        chains = [[source, *range(lines[i], lines[i + 1])] for i, source in enumerate(sources)]
        taken = [*range(n), *(chain[-1] for chain in chains[:n_inputs])]
        shifted = [index for chain in chains for index in chain[:-1]]
        kept = [*range(out, out + n), *shifted, *(chain[-1] for chain in chains[n_inputs:])]
        return np.array(taken, np.int64), np.array(kept, np.int64)

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Everything that a file needs to hold this model; `unpack_model` undoes it."""
        settings, arrays = self.to_stored()
        header = {
            "family": self.family,
            "ports": self.ports.to_json(),
            "settings": settings,
            "summary": self.summary,
        }
        found = {f"extra_{name}": getattr(self, name) for name in FIT_ARRAYS}
        return header, arrays | {name: array for name, array in found.items() if array is not None}

    def save(self, path: PathLike) -> None:
        """Write a self-contained model file, atomically."""
        save_arrays(path, "model", MODEL_FORMAT, *self.pack())

    def _own_state(self, state: ArrayLike) -> np.ndarray:
        copy = np.array(state, np.float64)
        if copy.shape != (self.delay_lines[-1],):
            raise LumenError(
                f"The state has shape {copy.shape}, but this model's has {self.delay_lines[-1]} entries. "
                "Start from model.rest_state()."
            )
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out whatever is cached."""
        kind = type(self)
        return {
            n: v for n, v in vars(self).items() if not isinstance(getattr(kind, n, None), cached_property)
        }

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(group.names) for group in (self.ports.inputs, self.ports.outputs))
        text = f"<{self.family} model: {inputs} -> {outputs}; order {self.order}, dt {self.ports.dt:g} s>"
        notes = [f"Problem: {problem}" for problem in self.summary.get("problems", ())]
        notes += ["The plant is unstable without its controller, and so is the model."] * self.summary.get(
            "unstable", 0
        )
        notes += ["The model integrates its inputs, so it has no equilibrium."] * self.summary.get(
            "integrating", 0
        )
        return "\n".join([*notes, text])


def _read_only(value: Any) -> Any:
    """A copy of an array, or of a list or dataclass of them, that cannot be written to. Else the value itself."""
    if isinstance(value, np.ndarray):
        value = value.copy()
        value.flags.writeable = False
    elif isinstance(value, list):
        return list(map(_read_only, value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        arrays = {
            f.name: v
            for f in dataclasses.fields(value)
            if isinstance(v := getattr(value, f.name), np.ndarray)
        }
        return (
            dataclasses.replace(value, **{n: _read_only(v) for n, v in arrays.items()}) if arrays else value
        )
    return value
