"""Episodes of the physical engine: its scatter, ageing, faults, disturbances and sensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from lumen_id._arguments import listed, number, store
from lumen_id._errors import LumenError, check_choice
from lumen_id.control import Episode, Fault, FaultRange, RandomReferences, Task
from lumen_id.control.internal import NEVER, check_faults, delay_taps, draw_faults, stream
from lumen_id.engine._cases._start import start_at_rest
from lumen_id.engine._plant._conditions import CONDITIONS, FAULT_KINDS, HEALTH
from lumen_id.engine._plant._engine import Engine
from lumen_id.engine._plant._operating_map import output_names, setpoint_grid
from lumen_id.engine._plant._parameters import PARAMETERS
from lumen_id.engine._plant._signals import DT, SIGNALS, VALVES, commanded, sensor_names
from lumen_id.models import Channels, Ports

# DLR's randomisation, as the least and greatest relative change. An area moves half as much as its loss.
_SCATTER = {
    **{f"{valve}_area": (-0.05, 0.05) for valve in VALVES},
    "valve_acceleration": (-0.06, 0.06),
    "valve_speed": (-0.08, 0.08),
    "wall_heat_flow": (-0.04, 0.04),
    "channel_area": (-0.025, 0.025),
    "chamber_gain": (-0.014, 0.014),
    "lox_injector_area": (-0.015, 0.015),
    "fuel_injector_area": (-0.015, 0.015),
    "ftp_efficiency": (-0.03, 0.03),
    "otp_efficiency": (-0.04, 0.04),
    "lox_feed_pressure": (-0.1, 0.0),
    "lng_feed_pressure": (-0.1, 0.0),
    "lng_feed_temperature": (-0.03, 0.03),
}
_LAGS = {
    "published": {"dead_time": (0.03, 0.08), "pressure_window": (0.05, 0.15), "flow_delay": (0.10, 0.25)},
    "wide": {"dead_time": (0.07, 0.10), "pressure_window": (0.12, 0.20), "flow_delay": (0.22, 0.30)},
}
_WEAR = {"eta_ft": (-0.12, -0.06), "eta_ot": (-0.12, -0.06), "wall_heat": (0.0, 0.08)}

# Wandering health takes at most about this share of a shaft's drive. With more, the limits cannot be kept.
_MOST_LOSS = 0.3
_SHAFT_LOSSES = [
    {kind.names[side]: kind.shaft_loss for kind in FAULT_KINDS if kind.shaft_loss} for side in (0, 1)
]

# Each feed pressure runs straight between independent Gaussian values, this far apart and of this deviation.
_FEED_INTERVAL, _FEED_DEVIATION = 5.0, 0.03
_TAPS, _WITHIN_WINDOW = 14, (np.arange(32) + 0.5) / 32


@dataclass(frozen=True, kw_only=True)
class EngineScenario:
    """A distribution over episodes of the engine. `case_scenario` makes those of the seven cases.

    Attributes:
        scatter: ``none``, ``published`` (DLR's ranges) or ``wide`` (case 4's).
        parameters: Values that replace the nominal or scattered ones.
        wear: Whether both turbines weaken and wall heat grows over the episode.
        wander: Health inputs that step and ramp at random.
        faults: Each `Fault` acts in every episode. A share ``fault_share`` draws one more from the ranges.
        ageing: Like faults, but without a label.
        flag: Whether observations carry ``fault_flag``.
        noise, disturbance: Factors on the sensor noise and on the wander of the feed pressures.
    """

    task: Task
    envelope: str = "full"
    scatter: str = "none"
    parameters: Mapping[str, float] = field(default_factory=dict)
    wear: bool = False
    wander: Sequence[str] = ()
    faults: Sequence[Fault | FaultRange] = ()
    fault_share: float = 1.0
    ageing: Sequence[Fault] = ()
    flag: bool = False
    noise: float = 1.0
    disturbance: float = 1.0

    def __post_init__(self) -> None:
        check_choice("scatter", self.scatter, ("none", *_LAGS))
        store(self, wander=listed(self.wander), faults=listed(self.faults), ageing=listed(self.ageing))
        for name in self.wander:
            check_choice("health factor", name, HEALTH)
        self._check_faults((*self.faults, *self.ageing))
        if not all(isinstance(change, Fault) for change in self.ageing):
            raise LumenError("Ageing is not drawn at random. Give each change as a Fault, with a ramp.")
        number("The noise factor", self.noise, 0)
        number("The disturbance factor", self.disturbance, 0)

    def _check_faults(self, faults: Sequence[Fault | FaultRange]) -> None:
        check_faults(faults, self.ports, self.sensors)
        for fault in faults:
            sizes = [fault.size] if isinstance(fault, Fault) else [fault.low, fault.high]
            for name in CONDITIONS.keys() & fault.names:
                least = -1.0 if CONDITIONS[name].nominal else 0.0
                if not least <= min(sizes) <= max(sizes) <= 1:
                    raise LumenError(
                        f"The size of '{name}' is a share, such as 0.1. Keep it from {least:g} to 1."
                    )

    @property
    def valves(self) -> int:
        return len(self.task.commands)

    @cached_property
    def nominal(self) -> Engine:
        """The engine without scatter, with every input and output that an episode uses."""
        fixed = set(VALVES) - set(commanded(self.valves))
        health = [name for name in CONDITIONS if name.removeprefix("slow_") not in fixed]
        outputs = output_names(self.valves)
        return Engine(
            self.parameters, envelope=self.envelope, valves=self.valves, health=health, outputs=outputs
        )

    @property
    def ports(self) -> Ports:
        return self.nominal.ports

    @cached_property
    def sensors(self) -> Channels:
        return Channels(self.ports.outputs[: len(sensor_names(self.valves))])

    def engine_parameters(self, seed: int) -> dict[str, float]:
        """Where the engine of this seed differs from the nominal one."""
        if self.scatter == "none":
            return dict(self.parameters)
        shares = iter(stream(seed, "scatter").random(len(_SCATTER) + 7).tolist())
        width = 2 if self.scatter == "wide" else 1
        changes = {
            name: width * (low + (high - low) * next(shares)) for name, (low, high) in _SCATTER.items()
        }
        lags = {name: low + (high - low) * next(shares) for name, (low, high) in _LAGS[self.scatter].items()}
        for name in ("ftp_drive", "otp_drive") if self.scatter == "wide" else ():
            changes[name] = (0.04 + 0.04 * next(shares)) * (1 if next(shares) < 0.5 else -1)
        scattered = {name: PARAMETERS[name].value * (1 + change) for name, change in changes.items()}
        return scattered | lags | dict(self.parameters)

    def draw(self, seed: int, faults: Sequence[Fault | FaultRange] | None = None) -> Episode:
        if faults is not None:
            self._check_faults(faults := listed(faults))
        task, parameters = self.task, self.engine_parameters(seed)
        engine = self.nominal if self.scatter == "none" else self.nominal.with_parameters(parameters)
        time = task.sample_times(DT)
        references = task.references.draw(stream(seed, "references"), time)
        conditions = self._conditions(seed, time)
        grid, changed = setpoint_grid(self.envelope, self.valves), bool(parameters)
        state, commands = start_at_rest(engine, task, grid, references[0], conditions[0], search=changed)
        gain = stream(seed, "noise").standard_normal((len(time), len(self.sensors)))
        gain *= [self.noise * SIGNALS[name].noise for name in self.sensors.names]
        gain += 1.0
        episode = Episode(
            model=engine,
            state=state,
            commands=commands,
            references=references,
            conditions=conditions,
            taps=_taps(self.valves, engine.parameters["pressure_window"], engine.parameters["flow_delay"]),
            gain=gain,
            offset=np.zeros(gain.shape),
            stuck=np.full(self.valves, NEVER),
            readout=engine.readout_layout(),
            metadata={"seed": seed, "envelope": self.envelope, "parameters": parameters},
        )
        wear = zip(_WEAR.items(), stream(seed, "wear").random(3), strict=True) if self.wear else ()
        worn = [
            Fault(name, low + (high - low) * share, ramp=task.duration) for (name, (low, high)), share in wear
        ]
        episode.add_faults([*worn, *self.ageing], self.sensors, labelled=False)
        if kinds := self.faults if faults is None else faults:
            episode.add_faults(
                draw_faults(kinds, stream(seed, "faults"), task.duration, self.fault_share), self.sensors
            )
        return episode

    def _conditions(self, seed: int, time: np.ndarray) -> np.ndarray:
        names = self.ports.health.names
        conditions = np.empty((len(time), len(names)))
        conditions[:] = self.ports.health.array("nominal")
        knots = stream(seed, "feed").standard_normal((int(time[-1] / _FEED_INTERVAL) + 2, 2))
        times = _FEED_INTERVAL * np.arange(len(knots))
        for name, values in zip(("feed_lox", "feed_lng"), knots.T, strict=True):
            conditions[:, names.index(name)] += np.interp(
                time, times, self.disturbance * _FEED_DEVIATION * values
            )
        for name in self.wander:
            # A factor that is zero on a sound engine stays so for most of the time.
            channel = CONDITIONS[name]
            low = channel.low if channel.nominal else -2.5 * channel.high
            course = RandomReferences([low], [channel.high], hold=(2, 12), ramp=(1, 10), keep_share=0)
            conditions[:, names.index(name)] = course.draw(stream(seed, name), time)[:, 0].clip(channel.low)
        for losses in _SHAFT_LOSSES if self.wander else ():
            columns = [names.index(name) for name in losses]
            change = conditions[:, columns] - (nominal := self.ports.health.array("nominal")[columns])
            total = np.maximum(change @ list(losses.values()), _MOST_LOSS)
            conditions[:, columns] = nominal + change * (_MOST_LOSS / total)[:, None]
        return conditions


@lru_cache(16)
def _taps(valves: int, window: float, delay: float) -> np.ndarray:
    """Each sensor's moving average or delay, of a signal that runs straight between samples."""
    ages = np.concatenate([(0.0, round(delay / DT, 9)), window / DT * _WITHIN_WINDOW])
    undelayed, delayed, *within = delay_taps(ages, _TAPS)
    weights = {"": undelayed, "flow_delay": delayed, "pressure_window": np.mean(within, axis=0)}
    return np.array([weights[SIGNALS[name].lag] for name in sensor_names(valves)])
