"""Sensors of a valve's position, which confirm or refute that it is stuck."""

from collections.abc import Collection

import numpy as np

from lumen_id._compiled import Record, array, finite, jit
from lumen_id.control._adaptation._adaptable import Adaptable, held
from lumen_id.control._task._response import step_responses

FOLLOWS, UNSEEN, STANDS = range(3)

_LINEAR = 0.05  # of its spread: the most by which a position at rest departs from a line in its command
_POINTS, _HELD_PACES = 40, 2  # the fewest of the training region at which that is checked, and after how long
_NOISE, _LEAST_BAND = 5.0, 0.01  # a valve stands still within so many deviations, or this share of its range
_LATENESS = 4  # samples by which a sound valve may be later than in the logs
_COVERED = 0.5  # of a step: a sound valve has long left its band by the time that it covers this much


def position_sensors(model: Adaptable, point: np.ndarray, watched: Collection[str], pace: int) -> "Positions":
    """The outputs that settle on a line in one command, and do so before any ``watched`` output does.

    The commands are held only briefly, from logged states, since a model's equilibria may lie far from its data.
    """
    outputs, count = model.ports.outputs, len(model.ports.commands)
    inputs, rests = held(model, _HELD_PACES * pace)
    sensors, lines, waits = np.full(count, -1), np.zeros((count, 2)), np.zeros(count, np.int64)
    steps, rows = np.abs(step_responses(model, point)), [outputs.names.index(name) for name in watched]
    times = (steps >= _COVERED * steps.max(axis=0)).argmax(axis=0)
    for i in range(count if len(inputs) >= _POINTS and np.isfinite(rests).all() else 0):
        regressors = np.c_[np.ones(len(inputs)), inputs[:, i]]
        fitted = np.linalg.lstsq(regressors, rests)[0]
        misses = (rests - regressors @ fitted).std(axis=0) / outputs.array("scale")
        misses[rows] = misses[times[:, i] > times[rows, i].max()] = np.inf
        misses[rests.std(axis=0) < _LINEAR * outputs.array("scale")] = np.inf
        if len(alike := np.flatnonzero(misses < _LINEAR)):
            j = sensors[i] = alike[times[alike, i].argmin()]
            lines[i] = -fitted[0, j] / fitted[1, j], 1 / fitted[1, j]
            waits[i] = times[j, i] + model.ports.commands[i].delay + outputs[j].delay
    return Positions(model, sensors, lines, waits)


class Positions(Record):
    """Whether each valve stands still while its command is away. The `verdicts` are `FOLLOWS` and so on."""

    sensors: np.ndarray  # for each command, or -1
    lines: np.ndarray  # the intercept and slope from a reading to the command
    patience: np.ndarray  # samples for which a sound valve may stand still after a move of its command
    band: np.ndarray
    place: np.ndarray = array("commands", initial=np.nan)  # where it has stood, as a command
    samples: np.ndarray = array("commands")  # for how long
    command: np.ndarray = array("commands")  # when it got there
    waited: np.ndarray = array("commands", dtype=np.int64)  # samples for which the command has been away
    verdicts: np.ndarray = array("commands", dtype=np.int64, initial=UNSEEN)

    def __init__(self, model: Adaptable, sensors: np.ndarray, lines: np.ndarray, waits: np.ndarray) -> None:
        commands, noise = model.ports.commands, model.ports.outputs.array("noise")[sensors]
        span = commands.array("high") - commands.array("low")
        self.sensors, self.lines, self.patience = sensors, lines, waits + _LATENESS
        self.band = np.maximum(_NOISE * noise * np.abs(lines[:, 1]), _LEAST_BAND * span)
        super().__init__(commands=len(sensors))


@jit
def watch_positions(valves: Positions, commands: np.ndarray, readings: np.ndarray) -> bool:
    """Take in one sample, and say whether a verdict has changed."""
    changed = False
    for i, j in enumerate(valves.sensors):
        verdict = UNSEEN
        if j >= 0 and finite(readings[j]):
            place, band = valves.lines[i, 0] + valves.lines[i, 1] * readings[j], valves.band[i]
            if not finite(valves.place[i]) or abs(place - valves.place[i]) > band:
                valves.place[i], valves.samples[i], valves.command[i] = place, 0, commands[i]
            valves.samples[i] += 1
            valves.place[i] += (place - valves.place[i]) / valves.samples[i]
            # A sensor that reads wrong is always away from the command. So that must have moved as well.
            away = min(abs(commands[i] - valves.command[i]), abs(commands[i] - valves.place[i])) > band
            valves.waited[i] = valves.waited[i] + 1 if away else 0
            verdict = STANDS if valves.waited[i] > valves.patience[i] else FOLLOWS
        changed |= verdict != valves.verdicts[i]
        valves.verdicts[i] = verdict
    return changed
