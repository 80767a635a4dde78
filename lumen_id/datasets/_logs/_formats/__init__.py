"""The log formats. To add one, write a function that returns a `Recording`, and list it in `READERS`.

A reader gives the channels and what the format declares about them. It decides nothing else.
"""

from collections.abc import Callable
from pathlib import Path

from lumen_id._errors import LumenError
from lumen_id._progress import printable
from lumen_id.datasets._logs._formats._frames import read_parquet
from lumen_id.datasets._logs._formats._hdf5 import read_hdf5
from lumen_id.datasets._logs._formats._matlab import read_matlab
from lumen_id.datasets._logs._formats._mdf import read_mdf
from lumen_id.datasets._logs._formats._modelica import read_modelica
from lumen_id.datasets._logs._formats._netcdf import read_netcdf
from lumen_id.datasets._logs._formats._signatures import COMPRESSED, format_of
from lumen_id.datasets._logs._formats._tdms import read_tdms
from lumen_id.datasets._logs._formats._text import read_text
from lumen_id.datasets._logs._formats._workbook import read_workbook
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._settings import Settings

Reader = Callable[[Path, Settings], Recording]

_TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat", ".log", ".asc", ".lvm", ".rpt", ".jsonl", ".ndjson")
# The reader and the extensions of each format that `format_of` knows by its first bytes.
_BINARY: dict[str, tuple[Reader, list[str]]] = {
    "workbook": (read_workbook, [".xlsx", ".xlsm", ".xls", ".ods"]),
    "HDF5": (read_hdf5, [".h5", ".hdf5", ".hdf"]),
    "netCDF": (read_netcdf, [".nc", ".nc4", ".cdf"]),
    "Parquet": (read_parquet, [".parquet", ".pq"]),
    "MDF": (read_mdf, [".mf4", ".mdf"]),
    "MATLAB": (read_matlab, [".mat"]),
    "Modelica": (read_modelica, []),
    "TDMS": (read_tdms, [".tdms"]),
}
READERS: dict[str, Reader] = {
    **dict.fromkeys((*_TEXT, *COMPRESSED), read_text),
    **{suffix: reader for reader, suffixes in _BINARY.values() for suffix in suffixes},
}


def read_log(path: Path, settings: Settings) -> Recording:
    """Read a file by its content. Where that has no signature, its extension decides, or it is text."""
    suffix = path.suffix.lower()
    if not path.stat().st_size:
        raise LumenError("It is empty. Check that its export finished.")
    if found := format_of(path):
        reader, _ = _BINARY[found]
    elif any(suffix in suffixes for _, suffixes in _BINARY.values()):
        reader = read_text  # such as a table of text that was named .xls
    else:
        reader = READERS.get(suffix, read_text)
    recording = reader(path, settings)
    recording.name = printable(Path(path.stem).stem if suffix in COMPRESSED else path.stem)
    return recording
