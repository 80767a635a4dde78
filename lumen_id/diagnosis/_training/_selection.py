"""Which channels and samples a diagnoser learns from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lumen_id._arguments import name_list
from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.datasets import (
    Runs,
    channel_matrix,
    channel_name,
    channels_with_role,
    check_sample_time,
    cut_idle,
    drop_outliers,
    sample_time,
)
from lumen_id.datasets.internal import HEALTHY, stretches_of
from lumen_id.diagnosis._averaging import averaged, samples_in
from lumen_id.diagnosis._diagnoser._constants import Constant
from lumen_id.diagnosis._labels import run_labels
from lumen_id.diagnosis._training._time_step import find_stride
from lumen_id.models import Model

SHORTEST, _LEAST_SAMPLES = 20, 200  # samples: in a stretch that is worth filtering, and in all
_COPY = 1 - 1e-9  # the correlation of a channel with its rounded copy

Names = Sequence[str] | None  # None leaves the choice to the model, or to the channels' roles


@dataclass(frozen=True)
class HealthyData:
    """What a diagnoser learns from.

    Attributes:
        inputs: The commands and the ``conditions``.
        constants: Those that are left out of them.
        stride: The log's samples that were averaged into each sample here.
        pace: The samples here in a step of the plant's own time scale. It is 1 unless the user chose a finer one.
        logged: The healthy stretches as they were logged.
        stretches: The same without bad samples and long idling.
        runs, outliers: All runs without bad samples, and the account of those.
    """

    inputs: list[str]
    conditions: list[str]
    outputs: list[str]
    constants: tuple[Constant, ...]
    stride: int
    pace: int
    logged: list[xr.Dataset]
    stretches: list[xr.Dataset]
    runs: Runs
    outliers: dict[str, Any]


class Request(NamedTuple):
    """The channels that the user named."""

    inputs: Names
    conditions: Names
    outputs: Names
    label: str | None


def prepare(runs: Runs, request: Request, model: Model | None, time_step: float | None) -> HealthyData:
    """The step is ``time_step``, or else the model's, or else the one that the plant's time scale allows."""
    logged, label = _healthy_stretches(runs, request.label), request.label
    (commands, conditions, outputs), constants = _choose_channels(logged, request, model)
    inputs, dt = model.ports.commands.names if model else [*commands, *conditions], sample_time(logged[0])
    log.info(f"Inputs: {', '.join(inputs) or 'none'}. Outputs: {', '.join(outputs)}.")
    if model and time_step is not None and samples_in(time_step, model.ports.dt) > 1:
        raise LumenError(
            f"The time step is the model's, {model.ports.dt:g} s. Leave out the one or the other."
        )
    if model:  # one that is no multiple of the log's is refused later, with the remedy
        stride = max(round(model.ports.dt / dt), 1)
    elif time_step is None:
        stride = find_stride([channel_matrix(stretch, outputs) for stretch in logged], dt)
    else:
        stride = samples_in(time_step, dt)
    if stride > 1:
        log.info(f"Working in steps of {stride * dt:g} s, each the mean of {stride} samples")
        for run in runs:
            check_sample_time(run, dt)
        runs = Runs([averaged(run, stride) for run in runs if run.sizes["time"] >= 2 * stride])
        logged = _healthy_stretches(runs, label)
    pace = find_stride([channel_matrix(stretch, outputs) for stretch in logged], stride * dt)
    runs, outliers = drop_outliers(runs, inputs, outputs)
    stretches = list(cut_idle(Runs(_healthy_stretches(runs, label)), inputs, outputs))
    return HealthyData(
        inputs, conditions, outputs, constants, stride, pace, logged, stretches, runs, outliers
    )


def _healthy_stretches(runs: Runs, label: str | None) -> list[xr.Dataset]:
    """Every unbroken stretch of healthy samples that is long enough to filter."""
    stretches = []
    for run in runs:
        healthy = run_labels(run, label) == HEALTHY if label else np.ones(run.sizes["time"], bool)
        edges = stretches_of(healthy)
        stretches += [run.isel(time=slice(first, end)) for first, end in edges if end - first >= SHORTEST]
    count = sum(stretch.sizes["time"] for stretch in stretches)
    if count < _LEAST_SAMPLES:
        where = f" whose '{label}' is '{HEALTHY}'" if label else ""
        raise LumenError(
            f"A diagnoser needs at least {_LEAST_SAMPLES} healthy samples, in stretches of {SHORTEST} or "
            f"more, but the data hold {count}{where}. Add healthy runs."
        )
    return stretches


def _choose_channels(
    stretches: list[xr.Dataset], request: Request, model: Model | None
) -> tuple[list[list[str]], tuple[Constant, ...]]:
    """The commands, conditions and sensors. Constant ones are left out, as are sensors that copy an input."""
    first, label = stretches[0], request.label
    given = [None if names is None else name_list(names) for names in request[:3]]
    if model is not None:
        return _of_model(model, *given), ()
    named = [[channel_name(first, name) for name in names or ()] for names in given]
    taken = [name for names in named for name in names] + ([channel_name(first, label)] if label else [])
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise LumenError(
            f"Channel '{twice[0]}' is named twice. Give each as an input, a condition, an output or the label."
        )
    chosen: list[list[str]] = []
    columns: list[np.ndarray] = []
    constants: list[Constant] = []
    for asked, names, role in zip(given, named, ("command", "", "sensor"), strict=True):
        if asked is None and role:
            names = [name for name in channels_with_role(first, role) if name not in taken]
        values = np.concatenate([channel_matrix(stretch, names) for stretch in stretches]).T
        varies = np.ma.masked_invalid(values).ptp(axis=1).filled(0) > 0
        if constant := [name for name, moves in zip(names, varies, strict=True) if not moves]:
            log.info(f"Left out, as constant or empty in the healthy data: {', '.join(constant)}.")
        for name, column in zip(names, values, strict=True):
            if name in constant and role != "sensor" and (known := column[np.isfinite(column)]).size:
                constants.append(
                    Constant(name, first[name].attrs.get("units", ""), float(known[0]), not role)
                )
        copies = [
            name for name, y in zip(names, values, strict=True) if role == "sensor" and _copies(y, columns)
        ]
        if copies:
            log.info(f"Left out, as they only repeat an input: {', '.join(copies)}.")
        chosen.append([name for name in names if name not in (*constant, *copies)])
        columns += list(values[varies])
    if not chosen[-1]:
        raise LumenError("The data hold no sensor that varies by itself. Name the sensors as outputs.")
    return chosen, tuple(constants)


def _copies(sensor: np.ndarray, inputs: list[np.ndarray]) -> bool:
    """Whether it is one of the inputs again, in whatever unit."""
    pairs = (np.array([sensor, u])[:, np.isfinite(sensor + u)] for u in inputs)
    return any(
        pair.size and np.ptp(pair, axis=1).all() and abs(np.corrcoef(pair)[0, 1]) > _COPY for pair in pairs
    )


def _of_model(model: Model, inputs: Names, conditions: Names, outputs: Names) -> list[list[str]]:
    own = model.ports.commands.names, model.ports.outputs.names
    lower = {name.lower() for name in conditions or ()}
    if absent := lower - {name.lower() for name in own[0]}:
        raise LumenError(
            f"The model has no input '{min(absent)}'. Fit it with the conditions among its inputs."
        )
    inputs = None if inputs is None else [*inputs, *(conditions or ())]
    for what, given, names in zip(("inputs", "outputs"), (inputs, outputs), own, strict=True):
        if given is not None and {name.lower() for name in given} != {name.lower() for name in names}:
            raise LumenError(
                f"The model's {what} are {', '.join(names)}, not {', '.join(given)}. "
                f"Leave out the {what}, or fit a model with these."
            )
    return [*([name for name in own[0] if (name.lower() in lower) == side] for side in (False, True)), own[1]]
