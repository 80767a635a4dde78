"""The front door: anything that holds test data, as runs."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.datasets._run import make_run
from lumen_id.datasets._runs import Runs
from lumen_id.datasets._storage import open_runs

Data: TypeAlias = PathLike | xr.Dataset | pd.DataFrame | Runs | Iterable[Any]


def read(data: Data) -> Runs:
    """Read logs, folders of logs, stored runs, Datasets or DataFrames."""
    if isinstance(data, Runs):
        return data
    if isinstance(data, xr.Dataset):
        return Runs([data])
    if isinstance(data, pd.DataFrame):
        return Runs([_from_frame(data, "run", "")])
    if not isinstance(data, str | os.PathLike):
        return Runs(entry for item in data for entry in read(item)._entries)
    path = Path(data)
    if path.is_dir():
        return read(sorted(path.iterdir()))
    if not path.exists():
        raise LumenError(f"There is no file at {path}. Check the path.")
    if path.suffix == ".nc":
        return Runs(open_runs(path, memory=2**29))
    return Runs([_from_frame(pd.read_csv(path), path.name.split(".")[0], str(path))])


def _from_frame(frame: pd.DataFrame, name: str, source: str) -> xr.Dataset:
    channels = {
        str(c): frame[c].to_numpy(float if frame[c].dtype.kind in "fiub" else str)
        for c in frame
        if c != "time"
    }
    return make_run(frame["time"], channels, name=name, metadata={"source": source})
