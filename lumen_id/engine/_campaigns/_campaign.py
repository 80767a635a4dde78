"""Test campaigns on both engines: runs for fitting, for tracking health and for diagnosis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, listed, number, store, whole_number
from lumen_id._errors import LumenError, check_choice
from lumen_id._progress import with_progress
from lumen_id._workers import Workers, as_workers
from lumen_id.control import Episode, Fault, FaultRange
from lumen_id.control.internal import Narrowed, Simulator, stream
from lumen_id.datasets import Runs
from lumen_id.engine._campaigns import _hot_fire, _pilot
from lumen_id.engine._cases._cases import CASES, case_scenario, fault_ranges
from lumen_id.engine._cases._scenario import EngineScenario
from lumen_id.engine._gas_generator._firings import Firings
from lumen_id.engine._plant._conditions import HEALTH
from lumen_id.engine._plant._signals import DT

Run = TypeVar("Run")

PLANTS = ("lumen", "gas-generator")
KINDS = ("excitation", "health", "faults")
MAX_SAMPLES_IN_MEMORY, MAX_RUNS = 10_000_000, 10**9
_SAMPLES_PER_TASK = 24_000
_DRAWS = 5  # of an open-loop run, until one keeps the limits
_FAULT_SHARE = 0.8  # of the fault campaign's runs
_HEAD_START = 80  # samples of a start-up in which the governor already acts


@dataclass(frozen=True, kw_only=True)
class Campaign:
    """A recipe for runs of an engine. For the LUMEN-like one, give either ``campaign`` or ``case``.

    Attributes:
        plant: ``lumen``, or ``gas-generator``, whose campaigns are ``firings`` (the default), ``faults`` and
            ``excitation``. It takes no ``case``, ``envelope``, ``valves``, ``health`` or ``style``, and
            docs/gas-generator.md describes it.
        campaign: ``excitation`` is open-loop steps, ramps and dither over the whole envelope, turned back at
            the limits. ``health`` adds wandering health factors. ``faults`` is gentler, and four runs in
            five get one fault of any kind.
        case: Episodes of that case, under a built-in PI loop. Run i has the episode of seed ``seed + i``.
        seed: Open-loop campaigns of different seeds share no run. More runs leave the first as they are.
        duration: Seconds a run, or its main stage. The default is 30 for faults and cases, and 60 otherwise.
        scatter: Draw each run's engine from DLR's parameter ranges.
        health: The factors that wander in the health campaign. The default is all of `HEALTH`.
        faults: In place of the usual ones. Each run gets every `Fault`, and one from the ranges.
        ageing: Changes that carry no label.
        parameters: Of the engine, where they differ from the nominal ones.
        noise: A factor on the sensor noise. An open-loop run is otherwise the same for any value.
        style: ``hot-fire`` adds start-up, shutdown, several sample rates, drop-outs and quantisation.
    """

    plant: str = "lumen"
    campaign: str | None = None
    case: int | None = None
    runs: int = 1
    seed: int = 0
    envelope: str = "full"
    valves: int = 2
    duration: float | None = None
    scatter: bool = False
    health: Sequence[str] | None = None
    faults: Sequence[Fault | FaultRange] | None = None
    ageing: Sequence[Fault] | None = None
    parameters: Mapping[str, float] | None = None
    noise: float = 1.0
    style: str = "clean"

    def __post_init__(self) -> None:
        check_choice("plant", self.plant, PLANTS)
        if number("The number of runs", self.runs) < 1:
            raise LumenError(f"A campaign needs 1 run or more, not {self.runs}.")
        store(self, runs=whole_number("runs", self.runs, 1, MAX_RUNS), seed=as_seed(self.seed))
        if self.plant == "lumen":
            self._check_lumen_options()
        else:
            for name in ("case", "envelope", "valves", "health", "style"):
                if getattr(self, name) != getattr(Campaign, name):
                    raise LumenError(f"The gas-generator engine has no option '{name}'. Leave it out.")
        self.samples_per_run  # noqa: B018  (it checks the remaining options)

    def _check_lumen_options(self) -> None:
        if (self.campaign is None) == (self.case is None):
            raise LumenError(f"Give either a campaign ({', '.join(KINDS)}) or a case (1 to 7).")
        if self.case is None:
            check_choice("campaign", self.campaign, KINDS)
        check_choice("style", self.style, ("clean", "hot-fire") if self.case is None else ("clean",))
        if self.health is not None and self.campaign != "health":
            raise LumenError(
                "Health factors wander only in the health campaign. Choose it, or leave them out."
            )
        if isinstance(self.health, Mapping):
            raise LumenError(
                "Health lists the factors that wander. For fixed values, use ageing=[Fault(name, change)]."
            )
        store(self, valves=whole_number("valves", self.valves, 2, 6))
        if self.case is not None:
            check_choice("case", self.case, CASES)
            store(self, case=int(self.case))
        self.scenario.task.sample_times(DT)

    @cached_property
    def _firings(self) -> Firings | None:
        """What makes the runs, if they are the gas-generator engine's."""
        if self.plant == "lumen":
            return None
        options = {"faults": self.faults, "ageing": self.ageing, "noise": self.noise, "wear": self.scatter}
        kind, parameters = self.campaign or "firings", dict(self.parameters or {})
        return Firings.of(kind, self.seed, self.duration, _FAULT_SHARE, parameters=parameters, **options)

    @cached_property
    def scenario(self) -> EngineScenario:
        default = 60.0 if self.campaign in ("excitation", "health") else 30.0
        faulty = self.campaign == "faults" and self.faults is None
        scenario = case_scenario(
            2 if self.case is None else self.case,
            envelope=self.envelope,
            valves=self.valves,
            duration=default if self.duration is None else self.duration,
            faults=fault_ranges(self.valves, every_kind=True) if faulty else self.faults,
            ageing=self.ageing,
            noise=self.noise,
        )
        task, wandering = scenario.task, HEALTH if self.health is None else listed(self.health)
        scatter = "published" if self.scatter and scenario.scatter == "none" else scenario.scatter
        if self.case is None and (self.campaign == "health" or self.scatter or self.parameters):
            # Set points start near the middle of their range, where even a worn engine keeps its limits.
            task = replace(task, references=Narrowed(task.references, shares=(0.4, 1), times=(1, 6)))
        return replace(
            scenario,
            task=task,
            scatter=scatter,
            parameters=dict(self.parameters or {}),
            wander=wandering if self.campaign == "health" else (),
            fault_share=_FAULT_SHARE if faulty else 1.0,
        )

    @property
    def samples_per_run(self) -> int:
        if self._firings:
            return self._firings.samples_per_run
        extra = _hot_fire.START_UP + _hot_fire.SHUTDOWN if self.style == "hot-fire" else 0.0
        return round((self.scenario.task.duration + extra) / DT) + 1

    @property
    def is_small(self) -> bool:
        """Whether threads serve it better than processes, which scale further but take seconds to start."""
        return self.runs * self.samples_per_run < 500_000

    def make(self, indices: range) -> list[xr.Dataset]:
        """The runs with these numbers."""
        if self._firings:
            return self._firings.make(indices)
        make = self._open_loop_run if self.case is None else self._case_run
        simulator = Simulator(self._test_stand() if self.style == "hot-fire" else self.scenario, 1)
        return [make(simulator, index) for index in indices]

    def stream(self, indices: range, workers: Workers | int | None = None) -> Iterator[xr.Dataset]:
        """The same runs, made in parallel and held a few at a time."""
        return share_out(self, self.make, indices, workers)

    def _case_run(self, simulator: Simulator, index: int) -> xr.Dataset:
        simulator.load(0, self.scenario.draw(self.seed + index))
        return self._log(simulator, index, _pilot.run_under_feedback(simulator))

    def _open_loop_run(self, simulator: Simulator, index: int) -> xr.Dataset:
        """A run that still breaks a limit is drawn again, unless that would favour mild faults."""
        hot_fire, draws = self.style == "hot-fire", 1 if self.scenario.faults else _DRAWS
        for seed in stream(self.seed, f"{self.campaign} {index}").integers(2**53, size=draws).tolist():
            episode = self._whole_firing(seed) if hot_fire else self.scenario.draw(seed)
            plan = self._plan(episode)
            # The limits apply from the first of these samples to the last.
            first, last = _hot_fire.sequence(episode, plan) if hot_fire else (0, len(plan) - 1)
            simulator.load(0, episode)
            reached = _pilot.run_within_limits(simulator, plan, max(first - _HEAD_START, 0), last)
            if reached >= last and simulator.within_limits(0, slice(first, last + 1)):
                break
        run = self._log(simulator, index, reached)
        return _hot_fire.degrade(run, stream(seed, "recording"), first, last) if hot_fire else run

    def _test_stand(self) -> EngineScenario:
        """What a whole firing runs on. TFV and TOV close fully, and there are no red lines."""
        task, duration = self.scenario.task, (self.samples_per_run - 1) * DT
        commands = (*(replace(command, low=0.0) for command in task.commands[:2]), *task.commands[2:])
        return replace(self.scenario, task=replace(task, commands=commands, duration=duration, shutdown=()))

    def _whole_firing(self, seed: int) -> Episode:
        """An episode with time for start-up and shutdown. Faults count theirs from the main stage's start."""
        faults, ageing = (
            [replace(fault, onset=fault.onset + _hot_fire.START_UP) for fault in group]
            for group in (self.scenario.draw(seed).faults, self.scenario.ageing)
        )
        task = replace(self.scenario.task, duration=(self.samples_per_run - 1) * DT)
        return replace(self.scenario, task=task, faults=faults, ageing=ageing).draw(seed)

    def _plan(self, episode: Episode) -> np.ndarray:
        rng = stream(episode.metadata["seed"], "excitation")
        strength = 0.4 if self.campaign == "faults" else 1.0
        return _pilot.excitation_plan(episode, rng, strength=strength, compensate=self.campaign == "health")

    def _log(self, simulator: Simulator, index: int, last: int) -> xr.Dataset:
        scenario = self.scenario
        changed = [name for fault in (*scenario.faults, *scenario.ageing) for name in fault.names]
        plain = self.campaign == "excitation" and not changed
        return simulator.to_run(
            0,
            last,
            name=f"{self.campaign or f'case{self.case}'}_{self.seed}_{index:04d}",
            references=self.case is not None,
            health=[] if plain else [*HEALTH, *changed],
        )


def share_out(
    campaign: Campaign, make: Callable[[range], list[Run]], indices: range, workers: Workers | int | None
) -> Iterator[Run]:
    """What ``make`` gives for these runs of a campaign, a few runs to a task."""
    size = max(1, _SAMPLES_PER_TASK // campaign.samples_per_run)
    tasks = [indices[start : start + size] for start in range(0, len(indices), size)]
    made = as_workers(workers).map(make, tasks, compiled=campaign.is_small)
    for runs in with_progress("Simulating", made, len(tasks)):
        yield from runs


def simulate(
    campaign: str | None = None,
    *,
    plant: str = "lumen",
    case: int | None = None,
    runs: int = 1,
    seed: int = 0,
    envelope: str = "full",
    valves: int = 2,
    duration: float | None = None,
    scatter: bool = False,
    health: Sequence[str] | None = None,
    faults: Sequence[Fault | FaultRange] | None = None,
    ageing: Sequence[Fault] | None = None,
    parameters: Mapping[str, float] | None = None,
    noise: float = 1.0,
    style: str = "clean",
    workers: Workers | int | None = None,
) -> Runs:
    """Runs of an engine, in memory. `Campaign` explains the options. `write_campaign` stores more."""
    recipe = Campaign(
        plant=plant,
        campaign=campaign,
        case=case,
        runs=runs,
        seed=seed,
        envelope=envelope,
        valves=valves,
        duration=duration,
        scatter=scatter,
        health=health,
        faults=faults,
        ageing=ageing,
        parameters=parameters,
        noise=noise,
        style=style,
    )
    if (samples := recipe.runs * recipe.samples_per_run) > MAX_SAMPLES_IN_MEMORY:
        raise LumenError(
            f"This campaign has {samples:,} samples, and simulate holds at most {MAX_SAMPLES_IN_MEMORY:,}. "
            "Store it with write_campaign, and open it with read."
        )
    return Runs(recipe.stream(range(recipe.runs), workers))


def case_logs(
    case: int,
    seed: int,
    *,
    duration: float = 60.0,
    runs: int = 1,
    log_seed: int = 0,
    envelope: str = "full",
    valves: int = 2,
    noise: float = 1.0,
) -> Runs:
    """Excitation logs of the engine that this case draws for this seed: case 4's minute for fine-tuning.

    Another ``log_seed`` gives other logs of the same engine. They do not tell its parameters.
    """
    parameters = case_scenario(case, envelope=envelope, valves=valves).engine_parameters(seed)
    own_seed = int(stream(seed, f"logs {as_seed(log_seed)}").integers(2**31))
    logs = simulate(
        "excitation",
        runs=runs,
        seed=own_seed,
        envelope=envelope,
        valves=valves,
        duration=duration,
        parameters=parameters,
        noise=noise,
    )
    for run in logs:
        del run.attrs["parameters"]
    return logs
