"""Taking further runs into a diagnoser."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._workers import Workers
from lumen_id.datasets import Data, Runs, make_run, read
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._diagnoser._archive import LABEL
from lumen_id.diagnosis._diagnoser._constants import Constant, logged_constants
from lumen_id.diagnosis._labels import run_labels
from lumen_id.diagnosis._offline._diagnose import in_steps
from lumen_id.diagnosis._offline._diagnoser import Diagnoser, as_diagnoser
from lumen_id.diagnosis._training._training import fit_diagnoser
from lumen_id.estimators.internal import logged_signals


def update_diagnoser(
    diagnoser: Diagnoser | PathLike,
    data: Data,
    *,
    label: str | None = None,
    classifier: Any = None,
    workers: Workers | None = None,
) -> Diagnoser:
    """A diagnoser that has also learned from these runs, such as one whose alarm was false.

    The earlier logs are not needed, since a diagnoser keeps its runs, up to 500,000 values at its own time step.
    The channels, the step and the false-alarm rate stay, and so does a model that was given.

    Args:
        label: The channel that names each sample's fault, or says ``healthy``. Without, all data is healthy.
        classifier: As for `fit_diagnoser`.
    """
    old = as_diagnoser(diagnoser)
    if old.archive is None:
        raise LumenError(
            "This diagnoser holds none of its runs. Fit it again, from the earlier logs and these."
        )
    ports, options = old.model.ports, old.archive.options
    runs = [_with_constants(run, old.constants, run) for run in old.archive.runs(ports)]
    runs += [_like_archived(old, run, label) for run in read(data)]
    conditions = [*old.conditions, *(constant.name for constant in old.constants if constant.is_condition)]
    new = fit_diagnoser(
        Runs.join(Runs([run]) for run in runs),
        inputs=[name for name in (*old.inputs, *(c.name for c in old.constants)) if name not in conditions],
        conditions=conditions,
        outputs=ports.outputs.names,
        label=LABEL if label or old.archive.labels != [HEALTHY] else None,
        model=None if options["own_model"] else old.model,
        valves={valve.name: (valve.command, valve.position) for valve in old.valves},
        false_alarm_rate=old.summary["false_alarm_rate"],
        time_step=ports.dt,
        classifier=classifier,
        seed=options["seed"],
        workers=workers,
    )
    return replace(new, stride=old.stride)


def _like_archived(diagnoser: Diagnoser, run: xr.Dataset, label: str | None) -> xr.Dataset:
    steps, _ = in_steps(diagnoser, run)
    ports, values = diagnoser.model.ports, np.hstack(logged_signals(diagnoser.model, steps))
    channels = [*ports.commands, *ports.outputs]
    labels = run_labels(steps, label).astype(str) if label else np.full(len(values), HEALTHY)
    like = make_run(
        ports.dt * np.arange(len(values)),
        {channel.name: column for channel, column in zip(channels, values.T, strict=True)} | {LABEL: labels},
        name=run.attrs["name"],
        units={channel.name: channel.unit for channel in channels},
    )
    return _with_constants(like, diagnoser.constants, steps)


def _with_constants(run: xr.Dataset, constants: Sequence[Constant], source: xr.Dataset) -> xr.Dataset:
    """As ``source`` logs them, or else as they were. One that has moved becomes an input."""
    columns = zip(constants, logged_constants(constants, source).T, strict=True)
    return run.assign(
        {c.name: ("time", np.where(np.isnan(own), c.value, own), {"units": c.unit}) for c, own in columns}
    )
