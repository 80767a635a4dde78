"""The gas-generator engine's campaigns: whole firings, and start-ups under random valve commands."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from lumen_id._arguments import number
from lumen_id._errors import check_choice
from lumen_id.control import Command, Episode, Profile
from lumen_id.control.internal import Simulator, step_plant, stream
from lumen_id.engine._gas_generator import _sequence
from lumen_id.engine._gas_generator._scenario import START_FAULTS, GasGeneratorScenario
from lumen_id.engine._gas_generator._signals import DT, NOISE_FLOOR, PORTS, RELATIVE_NOISE, SEQUENCED
from lumen_id.engine._gas_generator._start_up import (
    DURATION,
    HIGH_SETPOINT,
    LOW_SETPOINT,
    start_up_task,
    trim_openings,
)

KINDS = ("firings", "faults", "excitation")
_IDLE, _BURN, _SHORTEST_BURN, _THROTTLING, _COAST = 2.0, 20.0, 12.0, 2.0, 5.0  # seconds
_VISIBLE = 4.0  # standard deviations of a sensor's noise

# Standard deviations of the logarithm of an opening: VGO and VGH together, then each of the three alone.
_TOGETHER, _ALONE = 0.35, (0.15, 0.15, 0.15)
_LONGEST_HOLD = 1.2  # seconds


@dataclass(frozen=True)
class Firings:
    """The runs of one campaign. Run i of a seed is the same firing in ``firings`` and ``faults``."""

    kind: str
    seed: int
    scenario: GasGeneratorScenario

    @classmethod
    def of(cls, kind: str, seed: int, duration: float | None, fault_share: float, **options: Any) -> Self:
        """``options`` are fields of the scenario. ``fault_share`` is for the usual faults of the start."""
        check_choice("campaign of the gas-generator engine", kind, KINDS)
        if kind == "faults" and options["faults"] is None:
            options |= {"faults": START_FAULTS, "fault_share": fault_share}
        if kind == "excitation":
            task = start_up_task(duration=DURATION if duration is None else duration)
            return cls(kind, seed, GasGeneratorScenario(task=task, begins=_sequence.HAND_OVER, **options))
        burn = number(
            "A firing's duration, in seconds,", _BURN if duration is None else duration, _SHORTEST_BURN
        )
        throttles = _IDLE + burn / 2
        task = replace(
            start_up_task(duration=_IDLE + burn + _COAST),
            commands=tuple(Command(name, 0.0, 1.0) for name in PORTS.commands.names),
            references=Profile((throttles, throttles + _THROTTLING), (HIGH_SETPOINT, LOW_SETPOINT)),
            shutdown=(),
        )
        return cls(kind, seed, GasGeneratorScenario(task=task, begins=-_IDLE, cut_off=burn, **options))

    @property
    def samples_per_run(self) -> int:
        return len(self.scenario.task.sample_times(DT))

    def make(self, indices: range) -> list[xr.Dataset]:
        """The runs with these numbers."""
        simulator = Simulator(self.scenario, 2)  # a firing, and the same without its faults
        return [self._run(simulator, index) for index in indices]

    def _run(self, simulator: Simulator, index: int) -> xr.Dataset:
        whole, scenario = self.kind != "excitation", self.scenario
        seed = int(stream(self.seed, f"{'firing' if whole else self.kind} {index}").integers(2**53))
        episode = scenario.draw(seed)
        plan = self._sequence(simulator.time) if whole else _random_steps(episode, stream(seed, "excitation"))
        last = _fire(simulator, 0, episode, plan)
        run = simulator.to_run(0, last, name=f"{self.kind}_{self.seed}_{index:04d}", references=False)
        if episode.faults:
            shared = min(last, _fire(simulator, 1, scenario.draw(seed, ()), plan)) + 1
            run.attrs |= _first_effect(simulator, shared)
        if not whole:
            return run
        commands = {name: run[name].assign_attrs(role="command") for name in SEQUENCED}
        return run.assign(
            commands | {"phase": ("time", self._phases(simulator.time), {"units": "", "role": "label"})}
        )

    def _sequence(self, time: np.ndarray) -> np.ndarray:
        """The control valves' commands: open-loop, at the nominal engine's openings for both holds."""
        holds, cut_off = self.scenario.task.references, self.scenario.cut_off
        assert isinstance(holds, Profile)
        openings = Profile(holds.times, [trim_openings(tuple(setpoint)) for setpoint in holds.values])
        return _sequence.valve_commands(time - _IDLE, cut_off, openings.draw(np.random.default_rng(0), time))

    def _phases(self, time: np.ndarray) -> np.ndarray:
        burn = self.scenario.cut_off
        edges = [0.0, _sequence.STARTED, burn / 2, burn / 2 + _THROTTLING, burn]
        names = np.array(["idle", "start", "hold", "ramp", "hold", "shutdown"])
        return names[np.searchsorted(edges, time - _IDLE + DT / 2)]


def _fire(simulator: Simulator, place: int, episode: Episode, plan: np.ndarray) -> int:
    """Run the episode under these commands. Returns its last sample, which is early at a red line."""
    simulator.load(place, episode)
    steps = range(len(plan) - 1)
    return 1 + next((k for k in steps if step_plant(simulator.plant, place, k, plan[k])), steps[-1])


def _first_effect(simulator: Simulator, samples: int) -> dict[str, Any]:
    """When and where a reading first leaves that of the same firing without faults. Both have one noise."""
    faulty, sound = simulator.plant.readings[:samples].swapaxes(0, 1)
    noise = np.hypot(sound * RELATIVE_NOISE, NOISE_FLOOR * PORTS.outputs.array("nominal"))
    excess = np.abs(faulty - sound) / noise
    if not len(visible := np.flatnonzero(excess.max(axis=1) > _VISIBLE)):
        return {}
    channel = PORTS.outputs[int(excess[visible[0]].argmax())].name
    return {"first_effect": round(DT * int(visible[0]), 9), "first_effect_channel": channel}


def _random_steps(episode: Episode, rng: np.random.Generator) -> np.ndarray:
    """Steps about the set point's openings. VGO and VGH move mostly together, to spare the turbines."""
    samples, levels = len(episode.references), []
    for deviation in (_TOGETHER, *_ALONE):
        holds = np.round((_LONGEST_HOLD / DT) ** rng.random(samples)).astype(int)
        levels.append(np.repeat(rng.normal(0, deviation, samples), holds)[:samples])
    together, alone = levels[0], np.column_stack(levels[1:])
    share = np.interp(episode.references[0, 0], (LOW_SETPOINT[0], HIGH_SETPOINT[0]), (0, 1))
    middle = np.average([trim_openings(LOW_SETPOINT), trim_openings(HIGH_SETPOINT)], 0, (1 - share, share))
    plan = np.minimum(middle * np.exp(np.outer(together, (1, 1, 0))), 1.0) * np.exp(alone)
    return np.vstack([episode.commands, plan[1:]])  # so that the log shows the openings at the hand-over
