"""Tables that already have typed columns: DataFrames and Parquet."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_size
from lumen_id.datasets._logs._formats._groups import as_column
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
