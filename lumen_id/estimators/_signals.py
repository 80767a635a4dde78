"""What an estimator may see of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import Data, channel_matrix, describe, read
from lumen_id.models import Model
from lumen_id.models._series import input_matrix, output_matrix


def one_run(data: Data, verb: str) -> xr.Dataset:
    """The only run in ``data``."""
    runs = read(data)
    if len(runs) != 1:
        raise LumenError(
            f"{verb} takes one run, but the data hold {len(runs)}. Call it for each run of "
            "lumen_id.read(...)."
        )
    return runs[0]


@contextmanager
def naming(run: xr.Dataset) -> Iterator[None]:
    """Add the run's name to an error of a filter, which does not know it."""
    try:
        yield
    except LumenError as error:
        raise type(error)(f"In {describe(run)}: {error}") from error


def signals(model: Model, run: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """A run's commands and readings. Nothing else in the run is looked at. A missing command is held."""
    ports = model.ports
    return input_matrix(ports, run, health=False)[:, : len(ports.commands)], output_matrix(ports, run)


def command_gaps(model: Model, run: xr.Dataset) -> tuple[np.ndarray, int]:
    """Where each command is missing, and the first sample by which all have been seen.

    `signals` fills the samples before that one from later ones, so no causal result may be given for them.
    """
    missing = ~np.isfinite(channel_matrix(run, model.ports.commands.names))
    return missing, int(missing.argmin(axis=0).max(initial=0))
