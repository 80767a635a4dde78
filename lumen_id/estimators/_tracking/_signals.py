"""What an estimator may see of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import Data, channel_matrix, describe, read
from lumen_id.models import Model
from lumen_id.models.internal import input_matrix, output_matrix


def one_run(data: Data, verb: str, remedy: str = "Call it for each run of lumen_id.read(...).") -> xr.Dataset:
    """The only run in ``data``."""
    runs = read(data)
    if len(runs) != 1:
        raise LumenError(f"{verb} takes one run, but the data hold {len(runs)}. {remedy}")
    return runs[0]


@contextmanager
def naming(run: xr.Dataset) -> Iterator[None]:
    """Add the run's name to an error of a filter, which does not know it."""
    try:
        yield
    except LumenError as error:
        raise type(error)(f"In {describe(run)}: {error}") from error


def logged_signals(model: Model, run: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """A run's commands and readings, with their gaps left open. Nothing else in the run is looked at."""
    ports = model.ports
    commands = input_matrix(ports, run, health=False)[:, : len(ports.commands)]
    commands[~np.isfinite(channel_matrix(run, ports.commands.names))] = np.nan
    return commands, output_matrix(ports, run)
