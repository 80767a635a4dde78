"""A recipe: what to do with an FMU's variables. docs/simulators.md lists its keys."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from lumen_id._arguments import instance, listed, name_list, number, ranges
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike, as_path
from lumen_id.control import Command, Fault, FaultRange, Limit
from lumen_id.datasets import excite
from lumen_id.fmi._description import Fmu, Variable, open_fmu

RecipeOption: TypeAlias = PathLike | Mapping[str, Any]
Ranges: TypeAlias = dict[Variable, tuple[float, float]]

LABEL = "fault"
STUCK, SENSOR = "stuck_", "sensor_"
_MAX_STEPS = 1_000_000  # of a run, and of its settling
_SETTLE = 0.25  # of the duration
_TIMEOUT = 60.0  # seconds
_FAULT_SHARE = 0.8  # the other runs are healthy, which a diagnoser needs too


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A checked recipe, with its FMU. Times are in seconds, and values in the FMU's units."""

    fmu: Fmu
    dt: float
    duration: float
    settle: float
    timeout: float
    inputs: Ranges
    outputs: list[Variable]
    noise: dict[Variable, float]
    excitation: dict[str, Any]
    parameters: Ranges
    health: Ranges
    faults: tuple[Fault | FaultRange, ...]
    ageing: tuple[Fault | FaultRange, ...]
    fault_share: float
    track: Ranges
    limits: tuple[Limit, ...]

    @property
    def time(self) -> np.ndarray:
        return self.dt * np.arange(round(self.duration / self.dt) + 1)

    @property
    def commands(self) -> tuple[Command, ...]:
        return tuple(Command(variable.name, *ends) for variable, ends in self.inputs.items())

    @property
    def resting(self) -> np.ndarray:
        """The commands under which a run settles: the FMU's start values, or mid-range for one out of bounds."""
        starts = ((variable.start, *ends) for variable, ends in self.inputs.items())
        return np.array(
            [s if s is not None and low < s < high else (low + high) / 2 for s, low, high in starts]
        )

    def sequence(self, seed: int) -> xr.Dataset:
        """The commands of one run."""
        bounds = {variable.name: ends for variable, ends in self.inputs.items()}
        start = dict(zip(bounds, self.resting, strict=True))
        options: dict[str, Any] = {
            "duration": len(self.time) * self.dt,
            "rate": 1 / self.dt,
            "start": start,
            "seed": seed,
        }
        return excite(bounds, **options | self.excitation)

    def target(self, fault: str) -> tuple[str, Variable]:
        """What a fault of this name acts on: a stuck input, a sensor, or (with no prefix) a variable."""
        for prefix, among in (STUCK, self.inputs), (SENSOR, self.outputs):
            if fault.startswith(prefix) and fault not in self.fmu.variables:
                known = {variable.name: variable for variable in among}
                check_choice(
                    "input" if prefix == STUCK else "output", name := fault.removeprefix(prefix), known
                )
                return prefix, known[name]
        return "", self.fmu.settable(fault)


def load_recipe(fmu: PathLike, recipe: RecipeOption, *, duration: float | None = None) -> Recipe:
    """Read a recipe, and check all of it against the FMU before anything runs."""
    opened = open_fmu(fmu)
    try:
        given = (
            recipe if isinstance(recipe, Mapping) else tomllib.loads(as_path(recipe).read_text("utf-8-sig"))
        )
        return _checked(_built(opened, {**given} | ({} if duration is None else {"duration": duration})))
    except (OSError, ValueError) as error:
        where = "" if isinstance(recipe, Mapping) else f" {recipe}"
        raise LumenError(f"Cannot use the recipe{where}: {error}") from error


def _built(fmu: Fmu, given: dict[str, Any]) -> Recipe:
    for key in given:
        check_choice("key", key, [field.name for field in fields(Recipe) if field.name != "fmu"])
    given = {"dt": fmu.step} | given
    if missing := [
        key for key in ("dt", "duration", "outputs", "inputs") if given.get(key) in (None, [], {})
    ]:
        raise LumenError(f"It needs {' and '.join(map(repr, missing))}. docs/simulators.md has an example.")

    def spans(key: str, *, single: bool = False) -> Ranges:
        found = {}
        for name, ends in ranges(key, _flat(given.get(key)), single=single).items():
            low, high = (float(number(f"Each bound of '{name}' in [{key}]", end)) for end in ends)
            if low > high or (low == high and not single):
                raise LumenError(
                    f"Give the range of '{name}' in [{key}] as [lowest, highest], not {list(ends)}."
                )
            found[fmu.variable(name) if key in ("track", "noise") else fmu.settable(name)] = low, high
        return found

    dt = number("'dt'", given["dt"], 1e-9)
    duration = number("'duration'", given["duration"], dt, _MAX_STEPS * dt)
    excitation = dict(instance("[excitation]", given.get("excitation", {}), dict))
    for key in excitation:
        check_choice("key in [excitation]:", key, ("signal", "band", "max_rate", "rest"))
    noise = _flat(instance("[noise]", given.get("noise", {}), dict))
    limits = ranges("limits", _flat(given.get("limits")))
    return Recipe(
        fmu=fmu,
        dt=dt,
        duration=duration,
        settle=number("'settle'", given.get("settle", _SETTLE * duration), 0, _MAX_STEPS * dt),
        timeout=number("'timeout'", given.get("timeout", _TIMEOUT), 1, 1e6),
        inputs=spans("inputs"),
        outputs=[fmu.variable(name) for name in name_list(given["outputs"])],
        noise={fmu.variable(name): number(f"The noise of '{name}'", size, 0) for name, size in noise.items()},
        excitation={key: _flat(value) for key, value in excitation.items()},
        parameters=spans("parameters", single=True),
        health=spans("health"),
        faults=_faults("faults", given),
        ageing=_faults("ageing", given),
        fault_share=number("'fault_share'", given.get("fault_share", _FAULT_SHARE), 0, 1),
        track=spans("track", single=True),
        limits=tuple(Limit(fmu.variable(name).name, *ends) for name, ends in limits.items()),
    )


def _flat(table: Any) -> Any:
    """A table with dotted keys in place of nested tables, as which TOML reads ``tank.level = 1``."""
    if not isinstance(table, Mapping):
        return table
    flat: dict[str, Any] = {}
    for key, value in table.items():
        nested = isinstance(value, Mapping)
        flat |= {f"{key}.{inner}": part for inner, part in _flat(value).items()} if nested else {key: value}
    return flat


def _faults(key: str, given: dict[str, Any]) -> tuple[Fault | FaultRange, ...]:
    try:
        faults = tuple(
            entry
            if isinstance(entry, Fault | FaultRange)
            else (FaultRange if "names" in entry else Fault)(**entry)
            for entry in listed(given.get(key))
        )
    except TypeError as error:
        raise LumenError(
            f"Each of [[{key}]] takes name, size, onset, ramp and mode, or else names, low, high, signed, ramp "
            f"and mode ({error})."
        ) from error
    for fault in faults:  # a range checks its mode and its ramp only when a fault is drawn
        Fault(name_list(fault.names)[0], ramp=fault.ramp, mode=fault.mode)
    return faults


def _checked(recipe: Recipe) -> Recipe:
    fmu = recipe.fmu.name
    names = [
        v.name for group in (recipe.inputs, recipe.outputs, recipe.health, recipe.parameters) for v in group
    ]
    names += [
        "time",
        LABEL,
        *(f"{v.name}_true" for v in recipe.outputs),
        *(f"{v.name}_ref" for v in recipe.track),
    ]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise LumenError(f"A run would have two channels '{twice}'. Use each variable in one place.")
    for variable in recipe.inputs:
        if not variable.tunable:
            raise LumenError(f"{fmu} lets '{variable.name}' be set only before a run, so it is no input.")
    for name in (*(v.name for v in (*recipe.noise, *recipe.track)), *(limit.name for limit in recipe.limits)):
        check_choice("output", name, [variable.name for variable in recipe.outputs])
    for fault in (*recipe.faults, *recipe.ageing):
        for prefix, variable in map(recipe.target, fault.names):
            if not prefix and not variable.tunable and (fault.ramp or getattr(fault, "onset", 0)):
                raise LumenError(
                    f"{fmu} lets '{variable.name}' be set only before a run, so its fault can have no onset and "
                    "no ramp. Leave those out, or make it an input of the simulator."
                )
    recipe.sequence(0)
    return recipe
