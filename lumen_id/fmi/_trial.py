"""One run of an FMU, with its health, its faults and its sensors. Campaigns and closed loops both step it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
import xarray as xr

from lumen_id.control import Fault
from lumen_id.control.internal import SENSOR_MODES, draw_faults, stream
from lumen_id.datasets import make_run
from lumen_id.datasets.internal import HEALTHY
from lumen_id.fmi._description import Variable
from lumen_id.fmi._recipe import LABEL, SENSOR, STUCK, Recipe
from lumen_id.fmi._simulator import Simulator

_KNOTS = 4  # of a health factor's course through a run
_WANDER = 0.25  # of its range: the standard deviation from one knot to the next


class Trial:
    """A run that has settled, and stands at its first sample.

    Row ``k`` holds the readings at time ``k``, and the commands and conditions that act until ``k + 1``.

    Args:
        levels: Where each health factor begins, as a share of its range. Without them health is nominal.

    Attributes:
        sample: The row of the latest readings.
    """

    def __init__(self, recipe: Recipe, simulator: Simulator, seed: int, levels: Sequence[float] = ()) -> None:
        self._recipe, self._simulator, self._time, self.sample = recipe, simulator, recipe.time, 0
        count, inputs, outputs = len(self._time), list(recipe.inputs), recipe.outputs
        scatter = stream(seed, "parameters")
        self._parameters = {variable: scatter.uniform(*ends) for variable, ends in recipe.parameters.items()}
        self._courses = self._health(stream(seed, "health"), levels)
        self._stuck_from = np.full(len(inputs), count)
        self._gains, self._offsets = np.ones((count, len(outputs))), np.zeros((count, len(outputs)))
        self._pushes = np.zeros((count, len(inputs)))
        self._faults = [
            self._inflict(fault)
            for fault in draw_faults(
                recipe.faults, stream(seed, "faults"), recipe.duration, recipe.fault_share
            )
        ]
        for change in draw_faults(recipe.ageing, stream(seed, "ageing"), recipe.duration):
            self._inflict(change)
        deviations = [recipe.noise.get(variable, 0.0) for variable in outputs]
        self._noise = stream(seed, "noise").normal(0, deviations, (count, len(outputs)))
        self._commands, self._positions = np.tile(recipe.resting, (count, 1)), recipe.resting
        self._true, self.readings = np.full((2, count, len(outputs)), np.nan)

        tuned = {variable: course for variable, course in self._courses.items() if variable.tunable}
        self._tuned = np.reshape([*tuned.values()], (-1, count)).T
        starts = self._parameters | {variable: course[0] for variable, course in self._courses.items()}
        starts |= dict(zip(inputs, recipe.resting, strict=True))
        first = simulator.start(recipe.dt, starts, [*inputs, *tuned], outputs)
        rest = np.tile(np.r_[recipe.resting, self._tuned[0]], (round(recipe.settle / recipe.dt), 1))
        self._true[0] = np.vstack([first, simulator.advance(rest)])[-1]
        self._sense(range(1))

    def advance(self, commands: np.ndarray) -> None:
        """Take a step under each row of commands."""
        rows = range(self.sample, self.sample + len(commands))
        commands = np.where([variable.whole for variable in self._recipe.inputs], commands.round(), commands)
        self._commands[rows], self._commands[rows.stop] = commands, commands[-1]
        positions = commands + self._pushes[rows]
        for column, stuck in enumerate(np.maximum(self._stuck_from - rows.start, 0)):
            if stuck < len(rows):
                positions[stuck:, column] = positions[stuck - 1, column] if stuck else self._positions[column]
        self._positions, after = positions[-1], range(rows.start + 1, rows.stop + 1)
        self._true[after] = self._simulator.advance(np.column_stack([positions, self._tuned[rows]]))
        self._sense(after)
        self.sample = rows.stop

    def repeat(self) -> None:
        """Add a row like the last one, in place of a step that failed."""
        self.sample += 1
        for table in self._true, self.readings:
            table[self.sample] = table[self.sample - 1]

    def to_run(self, name: str, setpoints: Mapping[Variable, np.ndarray] | None = None) -> xr.Dataset:
        recipe, count = self._recipe, self.sample + 1
        groups = [
            ("{}", "command", zip(recipe.inputs, self._commands.T, strict=True)),
            ("{}", "sensor", zip(recipe.outputs, self.readings.T, strict=True)),
            ("{}_ref", "reference", (setpoints or {}).items()),
            ("{}_true", "truth", zip(recipe.outputs, self._true.T, strict=True)),
            ("{}", "truth", [pair for pair in self._conditions().items() if pair[0] not in recipe.outputs]),
        ]
        channels, units, roles = {}, {}, {}
        for pattern, role, columns in groups:
            for variable, values in columns:
                channel = pattern.format(variable.name)
                channels[channel], units[channel], roles[channel] = values[:count], variable.unit, role
        channels[LABEL] = np.full(count, HEALTHY, object)
        for fault in sorted(self._faults, key=lambda fault: fault.onset):
            channels[LABEL][fault.first_sample(recipe.dt) :] = fault.name
        parameters = {variable.name: value for variable, value in self._parameters.items()}
        metadata = {
            "source": recipe.fmu.name,
            "faults": list(map(asdict, self._faults)),
            "parameters": parameters,
        }
        run = make_run(self._time[:count], channels, name=name, units=units, roles=roles, metadata=metadata)
        for variable in self._conditions().keys() - recipe.outputs:
            run.variables[variable.name].attrs["nominal"] = self._nominal(variable)
        return run

    def _nominal(self, variable: Variable) -> float:
        return self._parameters.get(variable, variable.start or 0.0)

    def _conditions(self) -> dict[Variable, np.ndarray]:
        """The course of each variable that health or a fault may change, so that all runs have the same channels."""
        recipe = self._recipe
        targets = [recipe.target(name) for fault in (*recipe.faults, *recipe.ageing) for name in fault.names]
        changed = [variable for prefix, variable in targets if not prefix and variable not in recipe.inputs]
        return {variable: self._course(variable) for variable in (*recipe.health, *changed)}

    def _course(self, variable: Variable) -> np.ndarray:
        return self._courses.get(variable, np.full(len(self._time), self._nominal(variable)))

    def _health(self, random: np.random.Generator, levels: Sequence[float]) -> dict[Variable, np.ndarray]:
        """Random walks that are reflected into their ranges. A fixed parameter stays at its level."""
        courses = {}
        for (variable, (low, high)), level in zip(self._recipe.health.items(), levels, strict=False):
            walk = level + np.cumsum(np.r_[0, random.normal(0, _WANDER * variable.tunable, _KNOTS - 1)])
            knots = low + (high - low) * np.abs((walk + 1) % 2 - 1)
            courses[variable] = np.interp(self._time, np.linspace(0, self._time[-1], _KNOTS), knots)
        return courses

    def _inflict(self, fault: Fault) -> Fault:
        """Add a fault to the conditions, and return it with the onset that it really has."""
        recipe = self._recipe
        prefix, variable = recipe.target(fault.name)
        if not prefix and not variable.tunable:
            fault = replace(fault, onset=0.0)
        first = fault.first_sample(recipe.dt)
        size, age = fault.course(self._time[first:])
        if prefix == STUCK:
            column = list(recipe.inputs).index(variable)
            self._stuck_from[column] = min(first, self._stuck_from[column])
        elif prefix == SENSOR:
            (gain, offset), column = SENSOR_MODES[fault.mode](size, age), recipe.outputs.index(variable)
            self._gains[first:, column] *= gain
            self._offsets[first:, column] += offset
        elif variable in recipe.inputs:
            self._pushes[first:, list(recipe.inputs).index(variable)] += size
        else:
            self._courses[variable] = course = self._course(variable)
            course[first:] += size
        return fault

    def _sense(self, rows: range) -> None:
        """A sensor's bias is in shares of its first value. A gain of NaN repeats its last reading."""
        readings = (
            self._gains[rows] * self._true[rows] + self._offsets[rows] * self._true[0] + self._noise[rows]
        )
        self.readings[rows] = readings
        for place, column in np.argwhere(np.isnan(readings)):
            row = rows[place]
            self.readings[row, column] = self.readings[row - 1, column] if row else self._true[0, column]
