"""The log formats. To add one, write a function that returns a `Recording`, and list it in `READERS`."""

from collections.abc import Callable
from pathlib import Path

from lumen_id.datasets._logs._formats._arrays import read_hdf5, read_matlab, read_tdms
from lumen_id.datasets._logs._formats._frames import read_netcdf, read_parquet
from lumen_id.datasets._logs._formats._text._delimited import OPENERS, read_text
from lumen_id.datasets._logs._formats._workbook import read_workbook
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._run import printable
from lumen_id.datasets._settings import Settings

READERS: dict[str, Callable[[Path, Settings], Recording]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat", ".log", ".lvm", ".asc", *OPENERS), read_text),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), read_hdf5),
    **dict.fromkeys((".nc", ".nc4", ".cdf"), read_netcdf),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    ".mat": read_matlab,
    ".tdms": read_tdms,
}


def read_log(path: Path, settings: Settings) -> Recording:
    """Read a file by its extension. One with an unknown extension is taken for text."""
    recording = READERS.get(path.suffix.lower(), read_text)(path, settings)
    recording.name = printable(Path(path.stem).stem if path.suffix.lower() in OPENERS else path.stem)
    return recording
