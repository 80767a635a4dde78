"""Writing runs and per-sample results as CSV or netCDF."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, as_path, atomic
from lumen_id.datasets._run import channel_matrix, encode_labels, is_text
from lumen_id.datasets._runs import Runs
from lumen_id.datasets._storage._write import each_run, plain_run, save_runs

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_BATCH_CELLS = 2**18
# Joins strings or arrays of them, row by row. The last argument is the separator.
_join = partial(pc.binary_join_element_wise, null_handling="replace")


def _cell(text: str) -> str:
    """Text, quoted if need be, and marked so that no spreadsheet runs it. `read` removes the mark."""
    text = f"'{text}" if text.startswith(_FORMULA_STARTS) else text
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in ',"\n\r') else text


def write_table(data: xr.Dataset | Iterable[xr.Dataset], path: PathLike, *, units: bool = False) -> None:
    """Write runs to ``.nc``, or a row per sample to ``.csv``, with a ``run`` column for several.

    With ``units``, a CSV header reads ``p [bar]``, and every run is converted to that unit.
    """
    suffix, runs = as_path(path).suffix.lower(), each_run(data)
    if suffix == ".nc":
        save_runs(runs, path)
    elif suffix == ".csv":
        _write_csv(Runs.join([Runs(runs)]), path, units)
    else:
        raise LumenError(f"Cannot tell which format to write to {path}. End its name in .csv or .nc.")


def _write_csv(runs: Runs, path: PathLike, with_units: bool) -> None:
    units = {"time": ""}
    for run in runs:
        plain_run(run)  # refuses what is not a run
        for channel in map(str, run.data_vars):
            units[channel] = units.get(channel) or run.variables[channel].attrs.get("units", "") * with_units
    headers = [_cell(f"{name} [{unit}]" if unit else name) for name, unit in units.items()]
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(",".join(["run"] * (len(runs) > 1) + headers).encode() + b"\n")
        for run, name in zip(runs, runs.names, strict=True):
            columns = [_values(run, channel, unit) for channel, unit in units.items()]
            for start in range(0, run.sizes["time"], rows := max(1, _BATCH_CELLS // len(columns))):
                cells = [_cells(column[start : start + rows]) for column in columns]
                file.write(_lines([_cell(name)] * (len(runs) > 1) + cells))


def _values(run: xr.Dataset, name: str, unit: str) -> np.ndarray:
    if name not in run.variables:
        return np.broadcast_to(np.nan, run.sizes["time"])
    values = run.variables[name].values
    if unit and not is_text(values):
        return channel_matrix(run, [name], [unit])[:, 0]
    return values.astype(np.int8) if values.dtype.kind == "b" else values


def _cells(values: np.ndarray) -> Any:
    """The values as Arrow strings. A float takes its shortest exact form, and never looks like an integer."""
    if is_text(values):
        codes, labels = encode_labels(values)
        return pa.array(list(map(_cell, labels)), pa.string()).take(codes)
    cells = pa.array(values, from_pandas=True).cast(pa.string())
    if values.dtype.kind != "f":
        return cells
    return pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-")), _join(cells, ".0", ""), cells)


def _lines(columns: list[Any]) -> Any:
    """The bytes of these rows. Arrow's own CSV writer would put every text in quotes."""
    _, offsets, text = _join(_join(*columns, ","), "\n", "").buffers()
    return text[: int(np.frombuffer(offsets, np.int32)[len(columns[-1])])]
