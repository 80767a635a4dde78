"""What must be settled before a long training: the surrogate and its task."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lumen_id._arguments import ranges
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike, kind_of
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.control._design._model import fit_model, spelled_as_in
from lumen_id.control._design._specification import Specification, TaskOption
from lumen_id.control._task._references import RandomReferences
from lumen_id.control._task._response import check_task, middle_point, rise_samples
from lumen_id.control._task._task import Command, Limit, Task
from lumen_id.datasets import Data, read
from lumen_id.diagnosis import Diagnoser, load_diagnoser
from lumen_id.models import Model
from lumen_id.models.internal import as_model

Ranges = Mapping[str, tuple[float, float]]

_LEAST_TIME_SCALE = 15  # samples. The time scale of a task is otherwise the model's dead time and rise time


def model_task(
    model: Model | PathLike,
    setpoints: Mapping[str, float | tuple[float, float]],
    *,
    limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    commands: Ranges | None = None,
) -> Task:
    """A tracking task for any model, with random steps and ramps at the model's own pace.

    Args:
        setpoints: The range of the set points of each tracked output, or its one set point.
        limits: The bounds of any outputs. None leaves a side open.
        commands: The bounds of any commands. The default is the range of the training data.
    """
    model, spans = as_model(model), ranges("set points", setpoints, single=True)
    ports, bounds, limited = model.ports, ranges("bounds", commands), ranges("limits", limits)
    for name in bounds:
        check_choice("command", name, ports.commands.names)
    for name in (*spans, *limited):
        check_choice("model output", name, ports.outputs.names)
    if not spans or any(end in (None, -np.inf, np.inf) for span in spans.values() for end in span):
        raise LumenError("Name at least one output to track, with a finite range of set points.")
    low, high = zip(*spans.values(), strict=True)
    task = Task(
        commands=tuple(Command(c.name, *bounds.get(c.name, (c.low, c.high))) for c in ports.commands),
        tracked=tuple(spans),
        references=RandomReferences(low, high),
        limits=tuple(Limit(name, *ends) for name, ends in limited.items()),
    )
    return _paced(model, task)


def _paced(model: Model, task: Task) -> Task:
    """With holds, ramps and episodes whose lengths suit the model."""
    ports, low, high = model.ports, task.references.low, task.references.high
    rise = rise_samples(model, task, middle_point(model, task))
    scale = ports.dt * max(rise + ports.commands.delays.max(), _LEAST_TIME_SCALE)
    references = RandomReferences(low, high, hold=(3 * scale, 8 * scale), ramp=(scale, 6 * scale))
    return replace(task, references=references, duration=40 * scale)


def _modelled_part(task: Task, model: Model) -> Task:
    """The task without the limits on outputs that the model lacks."""
    check_task(model.ports, task)
    names = model.ports.outputs.names
    if unseen := [limit.name for limit in task.enforced if limit.name not in names]:
        log.warning(f"The model has no {', '.join(unseen)}, so the policy cannot learn to keep those limits.")
    return task.watching(names)


def surrogate_and_task(
    source: Model | Diagnoser | Data, task: TaskOption, effort: str, seed: int, workers: Workers | int | None
) -> tuple[Model | Diagnoser, Task]:
    """From logs, the model that `design` would fit. A task's file gets set points at that model's pace."""
    asked = None if isinstance(task, Task) else Specification.load(task)
    if asked and (asked.rates or asked.disturbances):
        raise LumenError(
            "A policy takes neither [rates] nor measured disturbances. Leave them out of the task, and limit its "
            "moves with the design's bound."
        )
    if isinstance(source, str | os.PathLike):
        # With a `Task`, a file that is not plainly logs is taken for a surrogate, whose loader says what is wrong.
        logs = Path(source).is_dir() or kind_of(source) == "runs"
        fitted = kind_of(source) in ("model", "diagnoser") or (asked is None and not logs)
    else:
        fitted = isinstance(source, Model | Diagnoser)
    if fitted:
        surrogate = as_surrogate(source)  # type: ignore[arg-type]
        model = surrogate.model if isinstance(surrogate, Diagnoser) else surrogate
        spelled = asked and spelled_as_in(model, asked)
    else:
        spelled, model, _ = fit_model(read(source), Specification.load(task), effort, seed, workers)
        surrogate = model
    if isinstance(task, Task):
        return surrogate, _modelled_part(task, model)
    assert spelled is not None
    return surrogate, _paced(model, _modelled_part(spelled.task, model))


def as_surrogate(source: Model | Diagnoser | PathLike) -> Model | Diagnoser:
    """A model or a diagnoser, or the one in that file."""
    if isinstance(source, str | os.PathLike) and kind_of(source) == "diagnoser":
        return load_diagnoser(source)
    return source if isinstance(source, Diagnoser) else as_model(source)
