"""Writing runs and per-sample results as CSV or netCDF."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, atomic
from lumen_id.datasets._run import channel_matrix, decode_labels, encode_labels, is_text
from lumen_id.datasets._runs import Runs
from lumen_id.datasets._storage import save_runs

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _as_text(text: str) -> str:
    """Keep a spreadsheet from running a name or label as a formula. `read` removes the mark."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


def write_table(data: xr.Dataset | Iterable[xr.Dataset], path: PathLike, *, units: bool = False) -> None:
    """Write runs to ``.nc``, or a row per sample to ``.csv``, with a ``run`` column for several.

    With ``units``, a CSV header reads ``p [bar]``, and every run is converted to that unit.
    """
    runs = [data] if isinstance(data, xr.Dataset) else data
    suffix = Path(path).suffix.lower()
    if suffix == ".nc":
        save_runs(runs, path)
    elif suffix == ".csv":
        _write_csv(Runs.join([Runs(runs)]), path, units)
    else:
        raise LumenError(f"Cannot tell which format to write to {path}. End its name in .csv or .nc.")


def _write_csv(runs: Runs, path: PathLike, with_units: bool) -> None:
    units = {"time": ""}
    for run in runs:
        for channel in map(str, run.data_vars):
            units[channel] = units.get(channel) or run.variables[channel].attrs.get("units", "") * with_units
    headers = {name: _as_text(f"{name} [{unit}]" if unit else name) for name, unit in units.items()}
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        for index, (run, name) in enumerate(zip(runs, runs.names, strict=True)):
            columns = {"run": _as_text(name)} if len(runs) > 1 else {}
            cells = {headers[channel]: _cells(run, channel, unit) for channel, unit in units.items()}
            pd.DataFrame(columns | cells).to_csv(file, index=False, header=not index, lineterminator="\n")


def _cells(run: xr.Dataset, name: str, unit: str) -> np.ndarray:
    if name not in run.variables:
        return np.full(run.sizes["time"], np.nan)
    values = run.variables[name].values
    if is_text(values):
        codes, labels = encode_labels(values)
        return decode_labels(codes, [_as_text(label) for label in labels])
    if unit:
        return channel_matrix(run, [name], [unit])[:, 0]
    return values.astype(np.int8) if values.dtype.kind == "b" else values
