"""Where an episode starts: at rest, on its first set point, and inside the limits."""

from itertools import product
from typing import NamedTuple

import numpy as np

from lumen_id.control import Task
from lumen_id.control.internal import trim
from lumen_id.engine._plant._engine import Engine
from lumen_id.engine._plant._operating_map import Grid
from lumen_id.models.internal import rollout

_CLEARANCE = 0.01  # the share of each limit by which a start stays inside it
_SETPOINT_STEP, _OPENING_STEP, _MOST_STEPS = 0.02, 0.08, 30  # of the search, as shares


class _Rest(NamedTuple):
    setpoint: np.ndarray
    state: np.ndarray
    commands: np.ndarray


def start_at_rest(
    engine: Engine, task: Task, grid: Grid, setpoint: np.ndarray, conditions: np.ndarray, *, search: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The undelayed state and the commands.

    An engine off the nominal may break a limit where the nominal one does not. With ``search`` its further
    valves, or without any its set point, then move in small steps until the limits hold.
    """
    valves, names = len(task.commands), engine.ports.outputs.names
    spare = valves - len(setpoint)

    def rest(target: np.ndarray, state: np.ndarray, openings: np.ndarray) -> _Rest:
        guess = engine.with_openings(state, openings)
        inputs = np.concatenate([openings, conditions])
        return _Rest(target, *trim(engine, task, target, inputs, guess, len(target)))

    def shortfall(point: _Rest) -> float:
        outputs = np.empty((1, len(names)))
        rollout(
            engine.kernel, point.state.copy(), np.concatenate([point.commands, conditions])[None], outputs
        )
        values, total = dict(zip(names, outputs[0].tolist(), strict=True)), 0.0
        for limit in task.enforced:
            value = values[limit.name]
            total += max(
                (1 + _CLEARANCE) * limit.low / value - 1, 1 - (1 - _CLEARANCE) * limit.high / value, 0.0
            )
        return total

    def neighbours(point: _Rest, together: int) -> list[_Rest]:
        """The points at which ``together`` of the things that may move have moved a step."""
        moves = [
            np.array(move)
            for move in product((-1, 0, 1), repeat=spare or valves)
            if np.count_nonzero(move) == together
        ]
        if not spare:
            targets = (point.setpoint * (1 + _SETPOINT_STEP * move) for move in moves)
            return [rest(target, point.state, point.commands) for target in targets]
        openings = (point.commands * np.r_[1, 1, 1 + _OPENING_STEP * move] for move in moves)
        return [rest(setpoint, point.state, opening.clip(task.low, task.high)) for opening in openings]

    nominal = grid.lookup(grid.states, setpoint)
    best = rest(setpoint, nominal, nominal[-valves:])  # the state ends with the last commands
    for together in (1, 2) if search else ():
        for _ in range(_MOST_STEPS):
            if not (present := shortfall(best)):
                return best.state, best.commands
            if shortfall(better := min(neighbours(best, together), key=shortfall)) >= present:
                break
            best = better
    return best.state, best.commands
