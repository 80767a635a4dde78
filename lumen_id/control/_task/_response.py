"""How a model answers its commands, from which controllers take their scales and time spans."""

import numpy as np

from lumen_id._arguments import instance
from lumen_id._errors import LumenError
from lumen_id.control._task._task import Task
from lumen_id.control._task._trim import trim
from lumen_id.models import Model, Ports
from lumen_id.models.internal import differentiate

_LONGEST = 400  # samples of a step response
_RISEN = 0.63  # the share of its step that a first-order lag covers in one time constant


def check_task(ports: Ports, task: Task) -> None:
    """Refuse a model that lacks the task's commands or tracked outputs."""
    if instance("The task", task, Task).command_names != ports.commands.names:
        raise LumenError(
            f"The task commands {', '.join(task.command_names)}, but the model takes "
            f"{', '.join(ports.commands.names)}. Give both the same commands, in the same order."
        )
    task.tracked_among(ports.outputs.names)


def rest_point(model: Model, task: Task, setpoint: np.ndarray) -> np.ndarray:
    """The undelayed state and the inputs of the healthy model at rest, as near ``setpoint`` as it gets."""
    commands = np.clip(model.ports.commands.array("nominal"), task.low, task.high)
    state, commands = trim(model, task, setpoint, model.complete_inputs(commands))
    return np.concatenate([state, model.complete_inputs(commands)])


def middle_point(model: Model, task: Task) -> np.ndarray:
    """The `rest_point` in the middle of the set points' range."""
    check_task(model.ports, task)
    return rest_point(model, task, np.add(task.references.low, task.references.high) / 2)


def step_responses(model: Model, point: np.ndarray, samples: int = _LONGEST) -> np.ndarray:
    """The linear step responses at ``point``, without dead times: samples by outputs by commands."""
    n, count = model.order, len(model.ports.commands)
    jacobian = differentiate(model.kernel, point[None])[1][0, :, : n + count]
    moved = np.vstack([np.zeros((n, count)), np.eye(count)])
    responses = np.empty((samples + 1, len(jacobian) - n, count))
    for response in responses:
        following = jacobian @ moved
        moved[:n], response[:] = following[:n], following[n:]
    return responses


def rise_samples(model: Model, task: Task, point: np.ndarray) -> int:
    """The samples that the slowest tracked output takes to cover 63 % of its largest response."""
    rows = task.tracked_among(model.ports.outputs.names)
    sizes = np.linalg.norm(step_responses(model, point)[:, rows] * (task.high - task.low), axis=2)
    for name, size in zip(task.tracked, sizes.T, strict=True):
        if not size.max() > 0:
            raise LumenError(f"In this model no command moves '{name}'. Fit it on runs that excite it.")
    return max(1, int((sizes >= _RISEN * sizes.max(axis=0)).argmax(axis=0).max()))


def training_samples(model: Model, task: Task) -> np.ndarray:
    """Tracked outputs and commands that the model was fitted on, as columns, if there are spare commands."""
    region, count = model.region, len(task.commands)
    if count <= len(task.tracked):
        return np.empty((len(task.tracked) + count, 0))
    rows = task.tracked_among(model.ports.outputs.names)
    return np.ascontiguousarray(np.hstack([region.outputs[:, rows], region.inputs[:, :count]]).T)
