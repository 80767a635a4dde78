"""The commands that hold a model at rest on a set point."""

import numpy as np

from lumen_id._compiled import jit, solve
from lumen_id.control._task._task import Task
from lumen_id.models import Kernel, Model
from lumen_id.models.internal import buffers, evaluate

_ITERATIONS, _CONVERGED, _AT_REST = 60, 1e-8, 1e-6  # the last two in scales: of a step, and of the drift
_LONGEST_STEP, _QUICK = 2.0, 0.4  # in scales, and as a share of the step before


def trim(
    model: Model,
    task: Task,
    setpoint: np.ndarray,
    inputs: np.ndarray,
    state: np.ndarray | None = None,
    free: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The undelayed state and the commands at rest, searched for from ``inputs`` and ``state``.

    Only the first ``free`` commands move. If the set point is out of reach within the task's bounds, the
    model rests where the search ended.
    """
    n, names = model.order, model.ports.outputs.names
    point = np.concatenate([model.rest_state(inputs)[:n] if state is None else state, inputs])
    rows = np.array([*range(n), *(n + row for row in task.tracked_among(names))])
    bounds = np.array([(command.low, command.high) for command in task.commands[:free]], np.float64)
    if not _newton(model.kernel, point, model.state_scale, bounds, rows, np.array(setpoint, np.float64)):
        point[:n] = model.rest_state(point[n:])[:n]
    return point[:n], point[n : n + len(task.commands)]


@jit
def _newton(
    kernel: Kernel,
    point: np.ndarray,
    state_scale: np.ndarray,
    bounds: np.ndarray,
    rows: np.ndarray,
    setpoint: np.ndarray,
) -> bool:
    """Move ``point`` by Newton steps of least norm, and say whether it ends at rest.

    A Jacobian is kept for as long as the steps shrink quickly.
    """
    _, out, jacobian, work = buffers(kernel)
    n, size, count = kernel.n_states, kernel.n_states + len(bounds), len(rows)
    scale, move = np.zeros(size), np.zeros(size)
    miss, matrix, square = np.zeros(count), np.zeros((count, size)), np.zeros((count, count))
    for j in range(size):
        scale[j] = state_scale[j] if j < n else (bounds[j - n, 1] - bounds[j - n, 0]) / 4
    renew, previous = True, np.inf
    for _attempt in range(_ITERATIONS):
        evaluate(kernel, point, out, jacobian, work, renew)
        drift = 0.0
        for i in range(count):
            miss[i] = (point[i] if i < n else setpoint[i - n]) - out[rows[i]]
            drift += abs(miss[i]) / scale[i] if i < n else 0.0
            norm = 1e-300
            for j in range(size):
                matrix[i, j] = (jacobian[rows[i], j] - (1.0 if i == j < n else 0.0)) * scale[j]
                norm += matrix[i, j] ** 2
            miss[i] /= np.sqrt(norm)
            for j in range(size):
                matrix[i, j] /= np.sqrt(norm)
            for other in range(i + 1):
                product = 1e-13 if other == i else 0.0
                for j in range(size):
                    product += matrix[i, j] * matrix[other, j]
                square[i, other] = square[other, i] = product
        solve(square, miss)
        length, share = 0.0, 1.0
        for j in range(size):
            move[j] = 0.0
            for i in range(count):
                move[j] += matrix[i, j] * miss[i]
            length += move[j] ** 2
            move[j] *= scale[j]
            if j >= n and move[j] != 0.0:
                share = min(share, (bounds[j - n, int(move[j] > 0.0)] - point[j]) / move[j])
        length = np.sqrt(length)
        if length < _CONVERGED:
            return drift < _AT_REST
        if not (share > 1e-9 and length < np.inf):
            return False
        for j in range(size):
            point[j] += min(share, _LONGEST_STEP / length) * move[j]
        renew, previous = length > _QUICK * previous or length > _LONGEST_STEP, length
    return False
