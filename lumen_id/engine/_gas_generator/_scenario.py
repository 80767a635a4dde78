"""Episodes of the gas-generator engine: its scatter between firings, its wear, its faults and its sensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lumen_id._arguments import listed, number, store
from lumen_id._errors import LumenError
from lumen_id.control import Episode, Fault, FaultRange, Task
from lumen_id.control.internal import NEVER, check_faults, delay_taps, draw_faults, stream
from lumen_id.engine._gas_generator import _sequence
from lumen_id.engine._gas_generator._engine import GasGeneratorEngine
from lumen_id.engine._gas_generator._physics import X
from lumen_id.engine._gas_generator._signals import (
    CONTROL_VALVES,
    DT,
    NOISE_FLOOR,
    PORTS,
    RELATIVE_NOISE,
    SEQUENCED,
    VALVES,
)
from lumen_id.models import Channels, Ports
from lumen_id.models.internal import advance

# The faults of the start, as three kinds. Sizes are seconds for an ignition, and otherwise lost shares.
START_FAULTS = (
    FaultRange(("late_ignition_cc", "late_ignition_gg"), 0.1, 0.5),
    FaultRange(tuple(f"slow_{valve}" for valve in VALVES), 0.4, 0.8),
    FaultRange(("weak_starter",), 0.15, 0.4),
)
# Each is there from the outset, and begins to act when this part is first commanded.
_FAULTY_PART = {
    "late_ignition_cc": "igniter_cc",
    "late_ignition_gg": "igniter_gg",
    "weak_starter": "starter",
    **{f"slow_{valve}": valve for valve in VALVES},
}

# Standard deviations between firings of one engine.
SCATTER = {
    "late_ignition_cc": 0.015,
    "late_ignition_gg": 0.015,
    "weak_starter": 0.03,
    **{f"slow_{valve}": 0.03 for valve in VALVES},
    "eta_ft": 0.005,
    "eta_ot": 0.005,
    "eta_cc": 0.002,
    "feed_lox": 0.015,
    "feed_lh2": 0.015,
    **{f"area_{valve}": 0.005 for valve in CONTROL_VALVES},
}
_TEMPERATURE_SCATTER = 6.0  # K, of the metal before the firing
_CALIBRATION, _ZERO = 0.001, 0.0005  # of a sensor's gain, and of its zero as a share of its value at 100 bar
_FEED_INTERVAL, _FEED_WANDER = 2.0, 0.005  # seconds between independent values, and their deviation
_MOST_WEAR = 0.06  # of each turbine's torque
_UNSIGNED = ("r_of", "r_gg", "n_otp", "n_ftp", "m_lox", "m_lh2")  # counted pulses, and their ratios


@dataclass(frozen=True, kw_only=True)
class GasGeneratorScenario:
    """A distribution over firings. Each runs from cold, and an episode is the part of it from ``begins`` on.

    Attributes:
        begins, cut_off: The episode's first sample and the shutdown, in seconds from the sequence's start.
        wear: Whether each turbine has lost up to 6 % of its torque, as well as the scatter between firings.
        parameters: Values that replace the nominal ones.
        faults: Each `Fault` acts in every episode. A share ``fault_share`` draws one more from the ranges.
            Onsets count from the episode's first sample. Health before it is the same as at it.
        ageing: Like faults, but without a label.
        noise: A factor on the sensors' noise and errors.
    """

    task: Task
    begins: float
    cut_off: float = np.inf
    wear: bool = False
    parameters: Mapping[str, float] = field(default_factory=dict)
    faults: Sequence[Fault | FaultRange] = ()
    fault_share: float = 1.0
    ageing: Sequence[Fault] = ()
    noise: float = 1.0
    flag = False

    def __post_init__(self) -> None:
        store(self, faults=listed(self.faults), ageing=listed(self.ageing))
        _check((*self.faults, *self.ageing))
        if not all(isinstance(change, Fault) for change in self.ageing):
            raise LumenError("Ageing is not drawn at random. Give each change as a Fault, with a ramp.")
        number("The noise factor", self.noise, 0)
        self.engine  # noqa: B018  (it checks the parameters)

    @cached_property
    def engine(self) -> GasGeneratorEngine:
        return GasGeneratorEngine(self.parameters)

    @property
    def ports(self) -> Ports:
        return PORTS

    @property
    def sensors(self) -> Channels:
        return PORTS.outputs

    def draw(self, seed: int, faults: Sequence[Fault | FaultRange] | None = None) -> Episode:
        if faults is not None:
            _check(faults := listed(faults))
        time, delays = self.task.sample_times(DT), self.sensors.delays
        gain, offset = self._sensor_errors(seed, len(time))
        episode = Episode(
            model=self.engine,
            state=self.engine.cold_state,
            commands=np.zeros(len(CONTROL_VALVES)),
            references=self.task.references.draw(stream(seed, "references"), time),
            conditions=self._conditions(seed, time),
            taps=delay_taps(delays, delays.max() + 1),
            gain=gain,
            offset=offset,
            stuck=np.full(len(CONTROL_VALVES), NEVER),
            readout=self.engine.readout_layout(),
            metadata={"seed": seed, "plant": "gas-generator", "parameters": dict(self.parameters)},
        )
        warmer = stream(seed, "weather").normal(0, _TEMPERATURE_SCATTER)
        episode.state[[X.t_fuel, X.t_manifold, X.t_gg]] += warmer
        episode.add_faults(self.ageing, self.sensors, labelled=False)
        episode.add_faults(self._faults(seed, self.faults if faults is None else faults), self.sensors)
        if self.begins > 0:
            self._run_up(episode)
        return episode

    def _conditions(self, seed: int, time: np.ndarray) -> np.ndarray:
        place = PORTS.health.names.index
        conditions = np.tile(PORTS.health.array("nominal"), (len(time), 1))
        conditions[:, : len(SEQUENCED)] = _sequence.sequenced(time + self.begins, self.cut_off)
        conditions[:, list(map(place, SCATTER))] += stream(seed, "scatter").normal(0, list(SCATTER.values()))
        if self.wear:
            conditions[:, [place("eta_ft"), place("eta_ot")]] -= stream(seed, "wear").uniform(
                0, _MOST_WEAR, 2
            )
        knots = stream(seed, "feed").normal(0, _FEED_WANDER, (int(time[-1] / _FEED_INTERVAL) + 2, 2))
        for name, values in zip(("feed_lox", "feed_lh2"), knots.T, strict=True):
            conditions[:, place(name)] += np.interp(time / _FEED_INTERVAL, range(len(knots)), values)
        return conditions

    def _sensor_errors(self, seed: int, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """The gain and offset of each reading: this firing's calibration, and white noise."""
        count, rng = len(self.sensors), stream(seed, "noise")
        calibration, zero = rng.standard_normal((2, count))
        relative, floor = rng.standard_normal((samples, 2, count)).swapaxes(0, 1)
        size = self.sensors.array("nominal") * ~np.isin(self.sensors.names, _UNSIGNED)
        gain = 1 + self.noise * (_CALIBRATION * calibration + relative * RELATIVE_NOISE)
        return gain, self.noise * size * (_ZERO * zero + NOISE_FLOOR * floor)

    def _faults(self, seed: int, kinds: Sequence[Fault | FaultRange]) -> list[Fault]:
        """Those of this seed. A fault of the start begins no earlier than its part's first command."""
        faults = list(draw_faults(kinds, stream(seed, "faults"), self.task.duration, self.fault_share))
        for i, fault in enumerate(faults):
            if part := _FAULTY_PART.get(fault.name):
                earliest = fault.onset if fault in kinds else 0.0
                faults[i] = replace(fault, onset=max(_sequence.FIRST_COMMAND[part] - self.begins, earliest))
        return faults

    def _run_up(self, episode: Episode) -> None:
        """Take the episode's state from cold to its first sample, under the sequencer."""
        time, engine = DT * np.arange(round(self.begins / DT)), self.engine
        conditions = np.tile(episode.conditions[0], (len(time), 1))
        conditions[:, : len(SEQUENCED)] = _sequence.sequenced(time, self.cut_off)
        commands = _sequence.valve_commands(time, self.cut_off, PORTS.commands.array("nominal"))
        state = engine.augment(episode.state, episode.commands)
        advance(
            engine.kernel,
            PORTS.delays,
            state,
            np.hstack([commands, conditions]),
            np.empty((len(time), len(self.sensors))),
        )
        episode.state, episode.commands = state[: engine.order], commands[-1]


def _check(faults: Sequence[Fault | FaultRange]) -> None:
    check_faults(faults, PORTS, PORTS.outputs)
    for fault in faults:
        sizes = [fault.size] if isinstance(fault, Fault) else [fault.low, fault.high]
        for channel in PORTS.health:
            least, most = channel.low - channel.nominal, channel.high - channel.nominal
            if channel.name in fault.names and not least <= min(sizes) <= max(sizes) <= most:
                raise LumenError(f"Keep the size of '{channel.name}' from {least:g} to {most:g}.")
