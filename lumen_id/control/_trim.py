"""The commands that hold a model at rest on a set point."""

import numpy as np

from lumen_id.control._task import Task
from lumen_id.models import Model
from lumen_id.models._kernel import differentiate


def trim(
    model: Model,
    task: Task,
    setpoint: np.ndarray,
    inputs: np.ndarray,
    state: np.ndarray | None = None,
    free: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The undelayed state and the commands at rest, by Newton's method from ``inputs`` and ``state``.

    Only the first ``free`` commands move. If the set point is out of reach within the task's bounds, the
    model rests where the search ended.
    """
    n, count = model.order, len(task.commands)
    free = count if free is None else free
    point = np.concatenate([model.rest_state(inputs)[:n] if state is None else state, inputs])[None]
    rows = [*range(n), *(n + model.ports.outputs.names.index(name) for name in task.tracked)]
    low, high = task.low[:free], task.high[:free]
    scale = np.concatenate([model.state_scale, (high - low) / 4])
    unknown, commands = point[0, : n + free], point[0, n : n + free]
    for _ in range(30):
        values, jacobians = differentiate(model.kernel, point)
        miss = np.concatenate([unknown[:n], setpoint]) - values[0, rows]
        matrix = jacobians[0, rows, : n + free]
        matrix.flat[: n * (n + free) : n + free + 1] -= 1.0
        if not np.isfinite(matrix.sum() + miss.sum()):
            break
        move = _solve(matrix * scale, miss)
        size, move = np.abs(move).max(), move * scale
        room = np.where(move[n:] > 0, high - commands, commands - low) / (np.abs(move[n:]) + 1e-300)
        share = min(1 / max(size, 1.0), room.min())
        if share < 1e-9:
            break
        unknown += share * move
        if size < 1e-4:
            if np.abs(miss[:n] / scale[:n]).max(initial=0.0) < 1e-3:
                return unknown[:n], point[0, n : n + count]
            break
    return model.rest_state(point[0, n:])[:n], point[0, n : n + count]


def _solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The exact solution if there is one only, and otherwise the shortest of the best."""
    try:
        return np.linalg.solve(matrix, vector)
    except np.linalg.LinAlgError:
        return np.linalg.lstsq(matrix, vector)[0]
