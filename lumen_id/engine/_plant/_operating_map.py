"""The healthy engine at rest over a grid of set points: its openings, and where its limits hold."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import xarray as xr

from lumen_id._arguments import whole_number
from lumen_id.control import Command, RandomReferences, Task
from lumen_id.control.internal import trim
from lumen_id.engine._plant._engine import Engine
from lumen_id.engine._plant._envelopes import (
    HOT_FIRE,
    MIXTURE_RATIOS,
    SCHEDULE_PRESSURES,
    SCHEDULE_RATIOS,
    find_envelope,
    task_limits,
)
from lumen_id.engine._plant._parameters import CALIBRATION
from lumen_id.engine._plant._signals import COMPUTED, sensor_names

TRACKED = ("p_cc", "r_of")


@dataclass(frozen=True, eq=False)
class Grid:
    """Tables by pressure and mixture ratio. ``margins`` has one entry per limit, NaN where out of reach."""

    pressures: np.ndarray
    ratios: np.ndarray
    states: np.ndarray
    commands: np.ndarray
    outputs: np.ndarray
    margins: np.ndarray

    def lookup(self, table: np.ndarray, setpoints: np.ndarray) -> np.ndarray:
        """One of the tables at any set points."""
        return _bilinear(self.pressures, self.ratios, table, setpoints)


def _bilinear(rows: np.ndarray, columns: np.ndarray, table: np.ndarray, points: np.ndarray) -> np.ndarray:
    a = np.interp(points[..., 0], rows, np.arange(len(rows)) * (1 - 1e-12))
    b = np.interp(points[..., 1], columns, np.arange(len(columns)) * (1 - 1e-12))
    i, j = a.astype(np.intp), b.astype(np.intp)
    a, b = (a - i)[..., None], (b - j)[..., None]
    return (1 - a) * ((1 - b) * table[i, j] + b * table[i, j + 1]) + a * (
        (1 - b) * table[i + 1, j] + b * table[i + 1, j + 1]
    )


def engine_commands(envelope: str, valves: int) -> tuple[Command, ...]:
    return tuple(
        Command(c.name, c.low, c.high) for c in Engine(envelope=envelope, valves=valves).ports.commands
    )


def tracked_names(valves: int) -> tuple[str, ...]:
    return tuple(HOT_FIRE) if valves == 4 else TRACKED


def scheduled(setpoints: np.ndarray) -> np.ndarray:
    """Set points that begin with ``p_cc``, with the others that a hot fire has at that pressure added."""
    low, high = np.transpose(list(HOT_FIRE.values()))
    whole = low + (setpoints[..., :1] - low[0]) / (high[0] - low[0]) * (high - low)
    whole[..., : setpoints.shape[-1]] = setpoints
    return whole


def output_names(valves: int) -> tuple[str, ...]:
    """The sensors, and the limited outputs that are only reported."""
    return tuple(dict.fromkeys((*sensor_names(valves), *COMPUTED)))


def _solve_grid(envelope: str, valves: int, pressures: np.ndarray, ratios: np.ndarray) -> Grid:
    """As many valves as there are set points meet those. Any others follow the calibration's schedule."""
    names, tracked = output_names(valves), tracked_names(valves)
    engine = Engine(envelope=envelope, valves=valves, health=(), outputs=names)
    setpoints = scheduled(np.stack(np.meshgrid(pressures, ratios, indexing="ij"), axis=-1))[
        ..., : len(tracked)
    ]
    references = RandomReferences(setpoints[0, 0].tolist(), setpoints[-1, -1].tolist())
    task = Task(commands=engine_commands(envelope, valves), tracked=tracked, references=references)
    commands = np.tile(engine.ports.commands.array("nominal"), (*setpoints.shape[:2], 1))
    if spare := valves > len(tracked):
        schedule = np.array(CALIBRATION["schedules"][str(valves)])
        commands = _bilinear(np.array(SCHEDULE_PRESSURES), np.array(SCHEDULE_RATIOS), schedule, setpoints)
    states, outputs = (np.empty((*setpoints.shape[:2], width)) for width in (engine.order, len(names)))
    for i, j in np.ndindex(setpoints.shape[:2]):
        near = (i - 1, j) if i else (0, j - 1)
        if not spare and (i or j):
            commands[i, j] = commands[near]
        guess = engine.with_openings(states[near], commands[i, j]) if i or j else None
        states[i, j], commands[i, j] = trim(
            engine, task, setpoints[i, j], commands[i, j], guess, len(tracked)
        )
        outputs[i, j] = engine.step(engine.augment(states[i, j], commands[i, j]), commands[i, j])[1]
    margins = np.stack(
        [limit.margin(outputs[..., names.index(limit.name)]) for limit in task_limits(valves)], -1
    )
    margins[np.abs(outputs[..., task.tracked_among(list(names))] / setpoints - 1).max(axis=-1) > 1e-4] = (
        np.nan
    )
    return Grid(pressures, ratios, states, commands, outputs, margins)


@cache
def setpoint_grid(envelope: str, valves: int) -> Grid:
    """The grid over the envelope's set points."""
    low, high = find_envelope(envelope, valves).pressures
    return _solve_grid(envelope, valves, np.linspace(low, high, 16), np.linspace(*MIXTURE_RATIOS, 9))


@cache
def setpoint_region(envelope: str, valves: int) -> np.ndarray:
    """The cells of that grid in which the enforced limits hold, with the envelope's reserve."""
    enforced = [limit.enforced for limit in task_limits(valves)]
    margins = setpoint_grid(envelope, valves).margins[..., enforced]
    clear = margins.min(axis=-1) >= find_envelope(envelope, valves).reserve
    return clear[:-1, :-1] & clear[1:, :-1] & clear[:-1, 1:] & clear[1:, 1:]


def operating_map(*, envelope: str = "full", valves: int = 2) -> xr.Dataset:
    """The healthy engine at rest from 30 to 85 bar and a mixture ratio of 2.6 to 4.0.

    It has every output, ``margin`` by limit (as a share of that limit), ``reached``, and ``feasible``:
    reached with the enforced limits held. Values are NaN where the valves cannot reach the set point.
    """
    valves = whole_number("valves", valves, 2, 6)
    grid = _solve_grid(envelope, valves, np.linspace(30, 85, 56), np.linspace(2.6, 4.0, 29))
    limits, axes, reached = task_limits(valves), TRACKED, np.isfinite(grid.margins[..., 0])
    outputs = Engine(envelope=envelope, valves=valves, outputs=output_names(valves)).ports.outputs
    variables: dict[str, tuple] = {
        channel.name: (axes, np.where(reached, grid.outputs[..., j], np.nan), {"units": channel.unit})
        for j, channel in enumerate(outputs)
        if channel.name not in axes
    }
    enforced = [limit.enforced for limit in limits]
    variables["margin"] = ((*axes, "limit"), grid.margins)
    variables["reached"] = (axes, reached)
    variables["feasible"] = (axes, (grid.margins[..., enforced] > -1e-6).all(axis=-1))
    coordinates = {
        **{"p_cc": grid.pressures, "r_of": grid.ratios},
        **{"limit": [limit.name for limit in limits], "enforced": ("limit", enforced)},
    }
    box = [*find_envelope(envelope, valves).pressures, *MIXTURE_RATIOS]
    return xr.Dataset(variables, coordinates, {"envelope": envelope, "valves": valves, "setpoints": box})
