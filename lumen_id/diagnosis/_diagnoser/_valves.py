"""A plant's valves, and the sensors of their positions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lumen_id._arguments import listed, name_list
from lumen_id._errors import LumenError
from lumen_id.datasets.internal import matching
from lumen_id.estimators.internal import position_sensors
from lumen_id.models import Model, Ports

Pairings = Mapping[str, tuple[str, str | None]]  # the command and the position sensor of each valve


@dataclass(frozen=True)
class Valve:
    """An actuator: its ``command``, and the sensor of its ``position`` if it has one."""

    name: str
    command: str
    position: str | None = None


def find_valves(ports: Ports, declared: Pairings | None) -> tuple[Valve, ...]:
    """One valve per command. ``u_NAME`` pairs with ``x_NAME`` unless ``declared`` says otherwise."""
    if not isinstance(declared, Mapping | None):
        raise LumenError(f'Give valves as {{"main": ("u_main", "x_main")}}, not {declared!r:.60}.')
    commands, positions = ports.commands.names, position_sensors(ports)
    valves = {u: Valve(re.sub("(?i)^u_", "", u), u, positions.get(u)) for u in commands}
    for name, given in (declared or {}).items():
        names = name_list([part for part in listed(given) if part])  # a lone name is a command
        if len(names) not in (1, 2):
            raise LumenError(
                f"Valve '{name}' needs a command and at most one position sensor, not {given!r:.60}."
            )
        command = _spelled(names[0], commands, f"command of valve '{name}'", "inputs")
        sensor = [
            _spelled(x, ports.outputs.names, f"position of valve '{name}'", "outputs") for x in names[1:]
        ]
        valves[command] = Valve(str(name), command, *sensor)
    return tuple(valves.values())


def _spelled(name: str, names: list[str], what: str, group: str) -> str:
    if found := matching(name, names):
        return found[0]
    raise LumenError(
        f"The {what}, '{name}', is not among the {group}: {', '.join(names) or 'there are none'}."
    )


def position_maps(model: Model, valves: tuple[Valve, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each valve's position sensor or -1, and the line from its reading to the matching command."""
    sensors, lines = np.full(len(valves), -1), np.zeros((len(valves), 2))
    commands, outputs = model.ports.commands, model.ports.outputs.names
    for index, valve in enumerate(valves):
        if valve.position is not None:
            sensors[index] = outputs.index(valve.position)
            points = np.tile(commands.array("nominal"), (2, 1))
            points[:, index] += np.array([-1, 1]) * commands[index].scale
            readings = [model.simulate(point[None])[0, sensors[index]] for point in points]
            if readings[0] == readings[1]:
                raise LumenError(
                    f"In the model, '{valve.position}' does not follow '{valve.command}'. "
                    f"Check the pairing of valve '{valve.name}'."
                )
            slope = (points[1, index] - points[0, index]) / (readings[1] - readings[0])
            lines[index] = points[0, index] - slope * readings[0], slope
    return sensors, lines
