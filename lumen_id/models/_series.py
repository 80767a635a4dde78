"""A run's channels as the arrays that a model takes, in the model's units."""

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import channel_matrix, check_sample_time, describe, has_channel
from lumen_id.datasets.internal import check_memory, refiltered
from lumen_id.models._ports import Channels, Ports


def held(values: np.ndarray) -> np.ndarray:
    """Samples by channels, with each NaN filled by its channel's last value, or at the start by its first."""
    return pd.DataFrame(values).ffill().bfill().to_numpy(np.float64, copy=True)


def hold_gaps(values: np.ndarray, names: list[str], run: xr.Dataset) -> np.ndarray:
    """`held` in place, for a run's inputs. An infinity is missing too, and an input without any value is refused."""
    for column in np.flatnonzero(~np.isfinite(values).all(axis=0)):
        known = np.isfinite(values[:, column])
        if not known.any():
            raise LumenError(f"Input '{names[column]}' has no values in {describe(run)}. Leave that run out.")
        values[:, column] = held(np.where(known, values[:, column], np.nan)).ravel()
    return values


def check_room(ports: Ports, run: xr.Dataset, copies: float, work: str) -> None:
    """Refuse a run whose channels do not fit in memory as many times over as ``work`` needs them."""
    values = run.sizes["time"] * (len(ports.inputs) + len(ports.outputs))
    check_memory(8 * values * copies, f"{work} {describe(run)}")


def input_matrix(ports: Ports, run: xr.Dataset, *, health: bool = True) -> np.ndarray:
    """Commands and health inputs, samples by channels.

    Health is nominal where the run lacks it, and everywhere with ``health=False``.
    """
    check_sample_time(run, ports.dt)
    logged = [c in ports.commands or (health and has_channel(run, c.name)) for c in ports.inputs]
    names, units = (np.array(field)[logged].tolist() for field in (ports.inputs.names, ports.inputs.units))
    values = np.tile(ports.inputs.array("nominal"), (run.sizes["time"], 1))
    if names:
        values[:, logged] = hold_gaps(
            channel_matrix(like_training(ports.commands, run), names, units), names, run
        )
    return values


def like_training(channels: Channels, run: xr.Dataset) -> xr.Dataset:
    """The run with these channels filtered as resampling had filtered those of the training logs."""
    for channel in channels:
        run = refiltered(run, channel.name, channel.filtering)
    return run


def output_matrix(ports: Ports, run: xr.Dataset) -> np.ndarray:
    """The measured outputs, samples by channels, with NaN where missing."""
    check_sample_time(run, ports.dt)
    return channel_matrix(like_training(ports.outputs, run), ports.outputs.names, ports.outputs.units)
