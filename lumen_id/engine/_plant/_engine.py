"""The physical engine behind the model interface."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np

from lumen_id._arguments import name_list, whole_number
from lumen_id._errors import LumenError, check_choice
from lumen_id.engine._plant import _physics
from lumen_id.engine._plant._conditions import CONDITIONS, HEALTH
from lumen_id.engine._plant._envelopes import Envelope, find_envelope
from lumen_id.engine._plant._parameters import PARAMETERS, check_parameters
from lumen_id.engine._plant._signals import DT, SIGNALS, VALVES, commanded, sensor_names
from lumen_id.models import Channel, Channels, Kernel, Model, Ports

_LEAST_SUBSTEPS = 3
_NOMINAL = {name: parameter.value for name, parameter in PARAMETERS.items()}
_DEFAULTS = [channel.nominal for channel in CONDITIONS.values()]
_, _STATE, _SCALE = zip(*_physics.STATES, strict=True)


class Engine(Model):
    """A lumped expander-bleed engine, calibrated to DLR's published figures for LUMEN. It is not LUMEN.

    Args:
        parameters: Values to use in place of those in `PARAMETERS`.
        envelope: ``full`` or ``public``: where the valves that are not commanded stand.
        valves: 2 commands TFV and TOV, 4 adds FCV and BPV, 5 adds FCV, XCV and OCV, and 6 has all.
        health: The health inputs. Those left out stay nominal.
        outputs: The default is the sensors. They are noise-free here, and delayed by whole samples.
        substeps: Runge-Kutta steps per sample. The default is 3, and 4 with more than two valves.
    """

    family = "engine"

    def __init__(
        self,
        parameters: Mapping[str, float] | None = None,
        *,
        envelope: str = "full",
        valves: int = 2,
        health: Sequence[str] = HEALTH,
        outputs: Sequence[str] | None = None,
        substeps: int | None = None,
    ) -> None:
        self._envelope = find_envelope(envelope, valves)
        if isinstance(health, Mapping):
            raise LumenError(
                "An engine's health lists the names of its health inputs, whose values come with the commands. "
                "For a worn engine, use make_env(ageing=[Fault(name, change)]) or ModelScenario(health=...)."
            )
        valves, health = int(valves), name_list(health)
        check_parameters(parameters or {}, PARAMETERS)
        substeps = _LEAST_SUBSTEPS + (valves > 2) if substeps is None else substeps
        substeps = whole_number("substeps", substeps, _LEAST_SUBSTEPS, 1000)
        self._parameters = _NOMINAL | dict(parameters or {})
        self._settings: dict[str, Any] = {
            "envelope": envelope,
            "valves": valves,
            "health": tuple(health),
            "outputs": sensor_names(valves) if outputs is None else tuple(name_list(outputs)),
            "substeps": substeps,
        }
        ports, self._places = _ports(
            self._envelope,
            self._settings["health"],
            self._settings["outputs"],
            dead_time=int(self._parameters["dead_time"] / DT + 1e-9),
            pressure_window=round(self._parameters["pressure_window"] / 2 / DT),
            flow_delay=round(self._parameters["flow_delay"] / DT),
        )
        openings = ports.commands.array("nominal")
        state = (*_STATE, *openings, *[0.0] * valves, *openings)
        super().__init__(ports, state, (*_SCALE, *[0.15] * valves, *[1.0] * valves, *[0.15] * valves))

    @property
    def parameters(self) -> dict[str, float]:
        return dict(self._parameters)

    @property
    def parameter_bounds(self) -> dict[str, tuple[float, float]]:
        """The bounds of each parameter, in the order in which ``kernel.parameters`` starts."""
        return {name: (parameter.low, parameter.high) for name, parameter in PARAMETERS.items()}

    def with_parameters(self, changes: Mapping[str, float]) -> Self:
        """The same engine with some parameters changed. Nothing is compiled."""
        changed = {name: value for name, value in self._parameters.items() if value != _NOMINAL[name]}
        return type(self)(changed | dict(changes), **self._settings)

    def make_kernel(self) -> Kernel:
        ports = self.ports
        counts = (self._settings["substeps"], len(ports.commands), len(ports.health), len(ports.outputs))
        moved = commanded(len(ports.commands))
        numbers = map(VALVES.index, dict.fromkeys((*moved, *VALVES)))
        return Kernel(
            _physics.step.address,
            np.array([*self._parameters.values(), *_DEFAULTS, *self._envelope.openings], np.float64),
            np.array([*counts, *numbers, *self._places], np.int64),
            self.order,
            len(ports.inputs),
            len(ports.outputs),
            _physics.WORK_SIZE,
        )

    def with_openings(self, x: np.ndarray, openings: np.ndarray) -> np.ndarray:
        """The undelayed state ``x``, but with the commanded valves at rest at ``openings``."""
        return np.concatenate([x[: _physics.N], openings, np.zeros(len(openings)), openings])

    def readout_layout(self) -> np.ndarray:
        """A kernel layout that gives the outputs without integrating."""
        layout = self.kernel.layout.copy()
        layout[_physics.SUBSTEPS] = 0
        return layout

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return self._settings | {"parameters": {n: float(v) for n, v in self._parameters.items()}}, {}

    @classmethod
    def from_stored(cls, ports: Ports, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        engine = cls(**settings)
        own = engine.ports
        if ports.inputs.names != own.inputs.names or ports.outputs.names != own.outputs.names:
            raise ValueError("its settings do not match its channels")
        return engine.replace(ports=ports)


@lru_cache(256)
def _ports(
    envelope: Envelope, health: tuple[str, ...], outputs: tuple[str, ...], dead_time: int, **lags: int
) -> tuple[Ports, tuple[int, ...]]:
    """The ports, and where the kernel keeps each health input and output. Delays are in samples."""
    for name in health:
        check_choice("health input", name, CONDITIONS)
    for name in outputs:
        check_choice("engine output", name, SIGNALS)
    if len(set(outputs)) < len(outputs) or len(set(health)) < len(health):
        raise LumenError("An engine output or health input is listed twice. List each once.")
    openings = dict(zip(VALVES, envelope.openings, strict=True))
    commands = Channels(
        Channel(
            name=f"u_{v}", delay=dead_time, nominal=openings[v], scale=(high - low) / 4, low=low, high=high
        )
        for v, (low, high) in zip(commanded(len(envelope.ranges)), envelope.ranges, strict=True)
    )
    sensors = Channels(
        Channel(
            name=n,
            unit=s.unit,
            delay=lags[s.lag] if s.lag else 0,
            nominal=s.nominal,
            scale=s.scale,
            noise=s.noise * s.nominal,
        )
        for n, s in ((name, SIGNALS[name]) for name in outputs)
    )
    ports = Ports(dt=DT, commands=commands, outputs=sensors, health=Channels(CONDITIONS[n] for n in health))
    return ports, (*(getattr(_physics.C, n) for n in health), *(getattr(_physics.Y, n) for n in outputs))
