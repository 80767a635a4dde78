"""Which channels and samples a diagnoser learns from, and which it holds out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import name_list
from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.datasets import Runs, channel_matrix, channel_name, channels_with_role, cut_idle, drop_outliers
from lumen_id.datasets.internal import HEALTHY, Span, folds, stretches_of
from lumen_id.diagnosis._labels import run_labels
from lumen_id.models import Model

_SHORTEST, _LEAST_SAMPLES = 20, 200  # samples: in a stretch that is worth filtering, and in all

Names = Sequence[str] | None  # None leaves the choice to the model, or to the channels' roles


@dataclass(frozen=True)
class HealthyData:
    """What a diagnoser learns from.

    Attributes:
        logged: The healthy stretches as they were logged.
        stretches: The same without bad samples and long idling.
        runs, outliers: All runs without bad samples, and the account of those.
    """

    inputs: list[str]
    outputs: list[str]
    logged: list[xr.Dataset]
    stretches: list[xr.Dataset]
    runs: Runs
    outliers: dict[str, Any]


def prepare(runs: Runs, inputs: Names, outputs: Names, label: str | None, model: Model | None) -> HealthyData:
    logged = _healthy_stretches(runs, label)
    inputs, outputs = _choose_channels(logged, inputs, outputs, label, model)
    log.info(f"Inputs: {', '.join(inputs) or 'none'}. Outputs: {', '.join(outputs)}.")
    runs, outliers = drop_outliers(runs, inputs, outputs)
    stretches = list(cut_idle(Runs(_healthy_stretches(runs, label)), inputs, outputs))
    return HealthyData(inputs, outputs, logged, stretches, runs, outliers)


def _healthy_stretches(runs: Runs, label: str | None) -> list[xr.Dataset]:
    """Every unbroken stretch of healthy samples that is long enough to filter."""
    stretches = []
    for run in runs:
        healthy = run_labels(run, label) == HEALTHY if label else np.ones(run.sizes["time"], bool)
        edges = stretches_of(healthy)
        stretches += [run.isel(time=slice(first, end)) for first, end in edges if end - first >= _SHORTEST]
    count = sum(stretch.sizes["time"] for stretch in stretches)
    if count < _LEAST_SAMPLES:
        where = f" whose '{label}' is '{HEALTHY}'" if label else ""
        raise LumenError(
            f"A diagnoser needs at least {_LEAST_SAMPLES} healthy samples, in stretches of {_SHORTEST} or "
            f"more, but the data hold {count}{where}. Add healthy runs."
        )
    return stretches


def _choose_channels(
    stretches: list[xr.Dataset], inputs: Names, outputs: Names, label: str | None, model: Model | None
) -> tuple[list[str], list[str]]:
    """The commands and sensors. A constant one is left out, or refused if it was named."""
    first = stretches[0]
    inputs, outputs = (None if given is None else name_list(given) for given in (inputs, outputs))
    if model is not None:
        own = model.ports.commands.names, model.ports.outputs.names
        for what, given, names in zip(("inputs", "outputs"), (inputs, outputs), own, strict=True):
            if given is not None and {name.lower() for name in given} != {name.lower() for name in names}:
                raise LumenError(
                    f"The model's {what} are {', '.join(names)}, not {', '.join(given)}. "
                    f"Leave out the {what}, or fit a model with these."
                )
        return own
    named = [[channel_name(first, name) for name in given or ()] for given in (inputs, outputs)]
    taken = [*named[0], *named[1], *([channel_name(first, label)] if label else [])]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise LumenError(
            f"Channel '{twice[0]}' is named twice. Give each as an input, an output or the label."
        )
    chosen = []
    for given, names, role in zip((inputs, outputs), named, ("command", "sensor"), strict=True):
        if given is None:
            names = [name for name in channels_with_role(first, role) if name not in taken]
        values = np.concatenate([channel_matrix(stretch, names) for stretch in stretches])
        varies = np.ma.masked_invalid(values).ptp(axis=0).filled(0) > 0
        constant = [name for name, moves in zip(names, varies, strict=True) if not moves]
        if constant and given is not None:
            raise LumenError(
                f"Channel '{constant[0]}' is constant or empty in the healthy data. Leave it out."
            )
        if constant:
            log.info(f"Left out, as constant or empty in the healthy data: {', '.join(constant)}.")
        chosen.append([name for name in names if name not in constant])
    if not chosen[1]:
        raise LumenError("The data hold no sensor that varies. Name the sensors as outputs.")
    return chosen[0], chosen[1]


def split_folds(
    stretches: Iterable[xr.Dataset], count: int
) -> list[tuple[list[xr.Dataset], list[xr.Dataset]]]:
    """Training and held-out parts, ``count`` times. The stretches of one run count as one."""
    ordered = sorted(stretches, key=lambda stretch: stretch.attrs["name"])
    lengths, names = zip(
        *((stretch.sizes["time"], stretch.attrs["name"]) for stretch in ordered), strict=True
    )

    def cut(spans: Iterable[Span], shortest: int) -> list[xr.Dataset]:
        return [ordered[run].isel(time=rows) for run, rows in spans if rows.stop - rows.start >= shortest]

    return [
        (cut(s.training, _SHORTEST // 2), cut(s.held_out, 1)) for s in folds(lengths, count, groups=names)
    ]
