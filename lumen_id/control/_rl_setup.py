"""What must be settled before a long training: the surrogate and its task."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike, reading
from lumen_id._progress import log
from lumen_id.control._references import RandomReferences
from lumen_id.control._response import check_task, middle_setpoint, rest_point, rise_samples
from lumen_id.control._task import Command, Limit, Task
from lumen_id.diagnosis import Diagnoser, load_diagnoser
from lumen_id.models import Model, load_model

Ranges = Mapping[str, tuple[float, float]]


def model_task(
    model: Model, setpoints: Ranges, *, limits: Ranges | None = None, commands: Ranges | None = None
) -> Task:
    """A tracking task for any model, with random steps and ramps at the model's own pace.

    Args:
        setpoints: The range of the set points of each tracked output.
        limits: The bounds of any outputs.
        commands: The bounds of any commands. The default is the range of the training data.
    """
    ports = model.ports
    for name in commands or ():
        check_choice("command", name, ports.commands.names)
    for name in (*setpoints, *(limits or ())):
        check_choice("model output", name, ports.outputs.names)
    if not setpoints or not np.isfinite(list(setpoints.values())).all():
        raise LumenError("Name at least one output to track, with a finite range of set points.")
    low, high = zip(*setpoints.values(), strict=True)
    task = Task(
        commands=tuple(
            Command(c.name, *(commands or {}).get(c.name, (c.low, c.high))) for c in ports.commands
        ),
        tracked=tuple(setpoints),
        references=RandomReferences(low, high),
        limits=tuple(Limit(name, *bounds) for name, bounds in (limits or {}).items()),
    )
    rise = rise_samples(model, task, rest_point(model, task, middle_setpoint(task)))
    pace = ports.dt * max(rise + ports.commands.delays.max(), 15)
    references = RandomReferences(low, high, hold=(3 * pace, 8 * pace), ramp=(pace, 6 * pace))
    return replace(task, references=references, duration=40 * pace)


def modelled_part(task: Task, model: Model) -> Task:
    """The task without the limits on outputs that the model lacks."""
    check_task(model, task)
    names = model.ports.outputs.names
    if unseen := [limit.name for limit in task.enforced if limit.name not in names]:
        log.warning(f"The model has no {', '.join(unseen)}, so the policy cannot learn to keep those limits.")
    return task.watching(names)


def load_surrogate(path: PathLike) -> Model | Diagnoser:
    """Open a model file or a diagnoser file."""
    import h5netcdf

    if Path(path).is_file():
        with reading(path, "model"), h5netcdf.File(path, "r") as file:
            kind = file.attrs.get("lumen_id_kind")
        if kind == "diagnoser":
            return load_diagnoser(path)
    return load_model(path)
