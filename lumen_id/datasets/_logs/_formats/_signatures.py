"""What a file is, by its first bytes."""

import bz2
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lumen_id._errors import LumenError
from lumen_id.datasets._storage._hdf5 import open_hdf5

COMPRESSED: dict[str, tuple[bytes, Callable[..., Any]]] = {
    ".gz": (b"\x1f\x8b", gzip.open),
    ".bz2": (b"BZh", bz2.open),
    ".xz": (b"\xfd7zXZ\0", lzma.open),
}
_LENGTH = 2052  # bytes; HDF5 may start at 0, 512, 1024 or 2048
# It has no signature, but starts with five small integers and the name of its first matrix.
_MATLAB_4 = rb"[\x00-\x34]\x00{3}.{8}[\x00\x01]\x00{3}[\x02-\x40]\x00{3}[A-Za-z]"
_READ = {
    "Modelica": rb".{20}Aclass\x00",
    "MATLAB": rb"MATLAB \d\.\d MAT-file|.{124}(\x00[\x01\x02]IM|[\x01\x02]\x00MI)|" + _MATLAB_4,
    "HDF5": rb"(.{512}|.{1024}|.{2048})?\x89HDF",
    "netCDF": rb"CDF[\x01\x02]",
    "TDMS": rb"TDSm",
    "Parquet": rb"PAR1[\x00-\x1f](?<![\t\n\r])",
    "MDF": rb"(MDF     |UnFinMF )\d\.\d",
    "workbook": rb"\xd0\xcf\x11\xe0|PK\x03\x04",
}
_UNPACK = "Unpack it first."
_EXPORT = "Export the log from its program as CSV, HDF5 or another format that the manual lists."
_IN_PYTHON = "Load it in Python, and pass the arrays or the DataFrame to read()."
_NOT_READ = {
    rb"TDSh": ("the index of a TDMS file", "Give the .tdms file beside it."),
    rb"CDF\x05": ("a netCDF file of the 64-bit data kind", "Convert it with nccopy -k nc4."),
    rb"\x0e\x03\x13\x01": ("an HDF4 file", "Convert it with h4toh5."),
    rb"7z\xbc\xaf|Rar!|.{257}ustar(\x0000|  \x00)": ("an archive", _UNPACK),
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": ("compressed with Zstandard or LZ4", _UNPACK),
    rb"\x93NUMPY": ("a NumPy array", _IN_PYTHON),
    rb"(ARROW1|FEA1)\x00": ("an Arrow or Feather table", _IN_PYTHON),
    rb"\x80[\x02-\x05][\x95c}\]]": ("a Python pickle, which could run code when it is opened", _EXPORT),
    rb"SQLite format 3": ("an SQLite database", "Export its table as CSV."),
    rb"%PDF-": ("a PDF document", _EXPORT),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*": ("a picture", _EXPORT),
    rb"RIFF.{4}(WAVE|AVI )|\x00...ftyp|OggS\x00|fLaC\x00": ("a sound or video recording", _EXPORT),
    rb"\x7fELF|MZ\x90\x00": ("a program", "Check the path."),
    rb"LOGG.\x00": ("a Vector BLF log of bus frames", "Decode its signals, and export them as MDF or CSV."),
    rb"#ROSBAG|\x89MCAP": ("a ROS recording", _EXPORT),
    rb"ULog\x01": ("a PX4 flight log", "Convert it with ulog2csv."),
    rb"\|CF,\d": ("an imc FAMOS file", _EXPORT),
    rb"(\x0f\x0f|\xf0\xf0):WFM#|:WFMP|.{0,32}WAVEDESC": (
        "an oscilloscope's binary waveform",
        "Save it as CSV.",
    ),
}


def opener_of(path: Path) -> Callable[..., Any]:
    """What opens this file: ``open``, unless it is compressed."""
    with path.open("rb") as file:
        head = file.read(_LENGTH)
    return next((opener for start, opener in COMPRESSED.values() if head.startswith(start)), open)


def format_of(path: Path) -> str | None:
    """The binary format that a file has, or None if it may be text. One that is not read is an error."""
    opener = opener_of(path)
    with opener(path, "rb") as file:
        head = file.read(_LENGTH)
    found = next((name for name, start in _READ.items() if re.match(start, head, re.DOTALL)), None)
    if found and opener is not open:
        raise LumenError(f"It is a compressed {found} file, and only text is read compressed. {_UNPACK}")
    for start, (kind, remedy) in () if found else _NOT_READ.items():
        if re.match(start, head, re.DOTALL):
            raise LumenError(f"It appears to be {kind}. {remedy}")
    if head.startswith(b"PK\3\4"):
        _check_workbook(path)
    return "netCDF" if found == "HDF5" and _is_netcdf(path) else found


def _check_workbook(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if "content.xml" in names or any(name.startswith("xl/workbook.") for name in names):
        return
    if all(name.endswith(".npy") for name in names):
        raise LumenError(f"It appears to be an archive of NumPy arrays. {_IN_PYTHON}")
    if "[Content_Types].xml" in names:
        raise LumenError(f"It appears to be an Office document, but no workbook. {_EXPORT}")
    raise LumenError(f"It appears to be a zip archive, with {', '.join(names[:3])!r:.200}. {_UNPACK}")


def _is_netcdf(path: Path) -> bool:
    with open_hdf5(path) as file:
        marked = file.visititems(lambda _, node: "_Netcdf4Dimid" in node.attrs or None)
        return "_NCProperties" in file.attrs or bool(marked)
