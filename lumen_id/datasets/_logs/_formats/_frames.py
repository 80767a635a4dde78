"""Tables that already have typed columns: DataFrames, Datasets, Parquet and netCDF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_size
from lumen_id.datasets._logs._formats._arrays import Group, as_column, from_groups
from lumen_id.datasets._recording import Recording, Table
from lumen_id.datasets._settings import Settings


def from_frame(frame: pd.DataFrame, units: Mapping[str, str] | None = None) -> Recording:
    """The index counts as a column if it is named, or holds times."""
    if frame.empty:
        raise LumenError("It has no rows. Check how it was made.")
    units = units or frame.attrs.get("units")
    series = [(str(name), values) for name, values in frame.items()]
    if frame.index.nlevels > 1:
        series[:0] = [(str(name), values) for name, values in frame.index.to_frame().items()]
    elif frame.index.name not in frame.columns and (frame.index.name or frame.index.dtype.kind in "mMf"):
        series.insert(0, (str(frame.index.name or "time"), frame.index.to_series()))
    known = units if isinstance(units, Mapping) else {}
    columns = [as_column(name, _values(values), {"units": known.get(name, "")}) for name, values in series]
    return Recording([Table(columns)], name=str(frame.attrs.get("name", "run")))


def _values(series: pd.Series) -> np.ndarray:
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    if series.dtype.kind in "fiub":
        return series.to_numpy(np.float64, na_value=np.nan)
    return series.to_numpy()


def from_dataset(dataset: xr.Dataset) -> Recording:
    """Variables along one dimension make a table. A second dimension with names makes a channel of each."""
    if "lumen_id_kind" in dataset.attrs:
        raise LumenError("It is a file of lumen_id's, opened with xarray. Pass its path instead.")
    check_size(sum(variable.size for variable in dataset.variables.values()))
    groups: dict[Any, Group] = {}
    for name, variable in dataset.variables.items():
        if not variable.ndim:
            continue
        along = max(variable.dims, key=lambda dimension: (dimension == "time", dataset.sizes[dimension]))
        attributes = dict(variable.attrs)
        if name == along == "time":
            attributes.setdefault("units", "s")
        if variable.ndim == 2 and (across := next(d for d in variable.dims if d != along)) in dataset.coords:
            attributes["columns"] = [str(label) for label in dataset[across].values]
        group = groups.setdefault(along, Group((), {}, dict(dataset.attrs)))
        group.arrays[str(name)] = (variable.transpose(along, ...).values, attributes)
    recording = from_groups(list(groups.values()))
    recording.name = str(dataset.attrs.get("name", "run"))
    recording.metadata = {key: value for key, value in dataset.attrs.items() if key != "name"}
    return recording


def read_parquet(path: Path, settings: Settings) -> Recording:
    import pyarrow.parquet

    with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw) as file:
        check_size(file.metadata.num_rows * file.metadata.num_columns)
        table = file.read()
    details = {field.name: field.metadata or {} for field in table.schema}
    units = {
        name: (found.get(b"units") or found.get(b"unit", b"")).decode() for name, found in details.items()
    }
    return from_frame(table.to_pandas(), units if any(units.values()) else None)


def read_netcdf(path: Path, settings: Settings) -> Recording:
    import h5py

    engine = "h5netcdf" if h5py.is_hdf5(path) else "scipy"
    with (
        path.open("rb") as raw,
        xr.open_dataset(raw, engine=engine, decode_times=False, decode_timedelta=False) as dataset,
    ):
        return from_dataset(dataset)
