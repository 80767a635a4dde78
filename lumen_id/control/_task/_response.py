"""How a model answers its commands, from which controllers take their scales and time spans."""

import numpy as np

from lumen_id._arguments import instance
from lumen_id._errors import LumenError
from lumen_id.control._task._task import Task
from lumen_id.control._task._trim import trim
from lumen_id.estimators.internal import alike_points
from lumen_id.models import Model, Ports
from lumen_id.models.internal import differentiate, linearised, rollout, spectral_radius

_SHORTEST, _LONGEST = 20, 400  # samples of a step response
_UNSETTLED, _UNSTABLE = 0.05, 2.0  # what is left of a model's slowest mode after a training run
_ITERATIONS = 6
_QUICKEST = 5  # samples: a loop around a quicker plant is no quicker
_RISEN = 0.63  # the share of its step that a first-order lag covers in one time constant


def check_task(ports: Ports, task: Task) -> None:
    """Refuse a model that lacks the task's commands or tracked outputs."""
    if instance("The task", task, Task).command_names != ports.commands.names:
        raise LumenError(
            f"The task commands {', '.join(task.command_names)}, but the model takes "
            f"{', '.join(ports.commands.names)}. Give both the same commands, in the same order."
        )
    task.tracked_among(ports.outputs.names)


def _known_samples(model: Model) -> int:
    """How much of a response to look at. A fitted model knows nothing of times longer than its runs."""
    runs, samples = model.summary.get("runs"), model.summary.get("samples")
    return int(np.clip(samples / runs, _SHORTEST, _LONGEST)) if runs and samples else _LONGEST


def rest_point(
    model: Model, task: Task, setpoint: np.ndarray, health: np.ndarray | None = None
) -> np.ndarray:
    """The undelayed state and the inputs at rest, as near ``setpoint`` as it gets. Health defaults to nominal.

    A model of short runs may have modes that are slower than those, and that stand for what differed
    between the runs. Its equilibrium then lies where no data was, so the end of a run takes its place.
    """
    commands = np.clip(model.ports.commands.array("nominal"), task.low, task.high)
    health = model.ports.health.array("nominal") if health is None else health
    state, commands = trim(model, task, setpoint, np.concatenate([commands, health]))
    inputs = np.concatenate([commands, health])
    if (samples := _known_samples(model)) < _LONGEST and len(model.region.states):
        slowest = spectral_radius(linearised(model.kernel, state, inputs).a)
        unsettled = _UNSETTLED ** (1 / samples) < slowest < _UNSTABLE ** (1 / samples)
        if unsettled and (point := _end_of_run(model, task, setpoint, health, samples)) is not None:
            return point
    return np.concatenate([state, inputs])


def _end_of_run(
    model: Model, task: Task, setpoint: np.ndarray, health: np.ndarray, samples: int
) -> np.ndarray | None:
    """From the training points near ``setpoint``, Newton's method finds constant commands that end on it.

    It is None if the model diverges on the way.
    """
    region, count, span = model.region, len(task.commands), task.high - task.low
    rows, wanted = task.tracked_among(model.ports.outputs.names), np.full(len(model.ports.outputs), np.nan)
    wanted[rows] = setpoint
    alike, outputs = alike_points(model, np.empty(0), wanted), np.empty((samples, len(wanted)))
    commands = region.inputs[alike, :count].mean(axis=0)
    for _ in range(_ITERATIONS):
        state = region.states[alike].mean(axis=0)
        inputs = np.r_[commands.clip(task.low, task.high), health]
        rollout(model.kernel, state, np.tile(inputs, (samples, 1)), outputs)
        point = np.concatenate([state, inputs])
        gain = step_responses(model, point)[-1, rows] * span
        if not np.isfinite(gain.sum() + outputs[-1].sum()):
            return None
        commands = inputs[:count] + span * np.linalg.lstsq(gain, setpoint - outputs[-1, rows])[0]
    return point


def middle_point(model: Model, task: Task) -> np.ndarray:
    """The `rest_point` in the middle of the set points' range."""
    check_task(model.ports, task)
    return rest_point(model, task, np.add(task.references.low, task.references.high) / 2)


def step_responses(model: Model, point: np.ndarray, samples: int | None = None) -> np.ndarray:
    """The linear step responses at ``point``, without dead times: samples by outputs by commands."""
    n, count = model.order, len(model.ports.commands)
    jacobian = differentiate(model.kernel, point[None])[1][0, :, : n + count]
    moved = np.vstack([np.zeros((n, count)), np.eye(count)])
    responses = np.empty(((samples or _known_samples(model)) + 1, len(jacobian) - n, count))
    for response in responses:
        following = jacobian @ moved
        moved[:n], response[:] = following[:n], following[n:]
    return responses


def rise_samples(model: Model, task: Task, point: np.ndarray) -> int:
    """The longest of the `rise_times`."""
    return int(rise_times(model, task, point).max())


def pace(model: Model, task: Task, point: np.ndarray) -> int:
    """The plant's time scale for feedback, in samples: the shortest of the `rise_times`."""
    return max(int(rise_times(model, task, point).min()), _QUICKEST)


def rise_times(model: Model, task: Task, point: np.ndarray) -> np.ndarray:
    """The samples that each tracked output takes to cover 63 % of its largest response."""
    rows = task.tracked_among(model.ports.outputs.names)
    sizes = np.linalg.norm(step_responses(model, point)[:, rows] * (task.high - task.low), axis=2)
    for name, size in zip(task.tracked, sizes.T, strict=True):
        if not size.max() > 0:
            raise LumenError(f"In this model no command moves '{name}'. Fit it on runs that excite it.")
    return np.maximum((sizes >= _RISEN * sizes.max(axis=0)).argmax(axis=0), 1)


def training_samples(model: Model, task: Task) -> np.ndarray:
    """Tracked outputs and commands that the model was fitted on, as columns, if there are spare commands."""
    region, count = model.region, len(task.commands)
    if count <= len(task.tracked):
        return np.empty((len(task.tracked) + count, 0))
    rows = task.tracked_among(model.ports.outputs.names)
    return np.ascontiguousarray(np.hstack([region.outputs[:, rows], region.inputs[:, :count]]).T)
