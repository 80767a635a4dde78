"""MATLAB files of every version, and the structures with time that Simulink saves in them."""

import struct
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lumen_id.datasets._limits import check_size
from lumen_id.datasets._logs._formats._groups import Array, Group, from_groups
from lumen_id.datasets._logs._formats._hdf5 import own_datasets
from lumen_id.datasets._recording import Axis, Column, Recording
from lumen_id.datasets._run import attribute_value
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._storage._hdf5 import open_hdf5

_HEADER_BYTES = 128
_COMPRESSED = 15  # miCOMPRESSED
_NUMERIC_CLASSES = range(6, 16)  # from double to uint64


def read_matlab(path: Path, settings: Settings) -> Recording:
    import h5py

    notes: list[str] = []
    if h5py.is_hdf5(path):
        with open_hdf5(path) as file:
            readable = {dataset.id for dataset in own_datasets(file, notes).values()}
            content = _decoded(file, readable)
    else:
        import scipy.io

        with path.open("rb") as raw, warnings.catch_warnings(action="ignore"):
            check_size(_unpacked_values(raw))
            content = scipy.io.loadmat(raw, simplify_cells=True)
    return from_groups(list(_groups((), content, notes)), notes)


def _unpacked_values(file: Any) -> float:
    """About how many values a file of version 4 or 5 holds. A compressed variable starts with its size."""
    header, total = file.read(_HEADER_BYTES), 0.0
    if header[-2:] not in (b"IM", b"MI"):
        return file.seek(0, 2) / 8
    order = "<" if header.endswith(b"IM") else ">"
    while len(tag := file.read(8)) == 8:
        kind, size = struct.unpack(f"{order}II", tag)
        end, start = file.tell() + size, file.read(1024)
        matrix = zlib.decompressobj().decompress(start, 40) if kind == _COMPRESSED else tag + start[:32]
        size, flags, rows, columns = struct.unpack(f"{order}4xI8xI12xii", matrix.ljust(40, b"\0"))
        total += max(size / 8, rows * columns if flags & 0xFF in _NUMERIC_CLASSES else 0)
        file.seek(end)
    return total


def _decoded(node: Any, readable: set[Any]) -> Any:
    """A variable of version 7.3, which is HDF5, as scipy gives those of version 5. An object is None."""
    import h5py

    kind = attribute_value(node.attrs.get("MATLAB_class", ""))
    if "MATLAB_object_decode" in node.attrs or "MATLAB_sparse" in node.attrs:
        return None
    if isinstance(node, h5py.Group):
        names = [n for n in node if n[0] != "#" and isinstance(node.get(n, getlink=True), h5py.HardLink)]
        fields = {name: _decoded(node[name], readable) for name in names}
        # In an array of structs, each field is a list of references that has no class.
        if names and all(isinstance(fields[n], list) and "MATLAB_class" not in node[n].attrs for n in names):
            return [dict(zip(names, item, strict=True)) for item in zip(*fields.values(), strict=True)]
        return fields
    if node.id not in readable:
        return None
    if "MATLAB_empty" in node.attrs:
        return "" if kind == "char" else np.empty(0)
    values = node[...].T  # MATLAB stores columns first
    if h5py.check_ref_dtype(node.dtype):
        return [_decoded(node.file[reference], readable) for reference in values.ravel()]
    if kind == "char":
        rows = [row.astype("<u2").tobytes().decode("utf-16-le", "replace") for row in np.atleast_2d(values)]
        return rows[0] if len(rows) == 1 else np.array(rows)
    if values.dtype.names == ("real", "imag"):
        values = values["real"] + 1j * values["imag"]
    return values.item() if values.size == 1 else np.squeeze(values)


def _groups(path: tuple[str, ...], content: Mapping[str, Any], notes: list[str]) -> Iterator[Group]:
    yield (group := Group(path))
    content = dict(content)
    if path and (signals := _simulink_signals(path[-1], content)):
        group.arrays += signals
        del content["time"], content["signals"]
    for name, value in content.items():
        is_cell_array = isinstance(value, list) or getattr(value, "dtype", None) == np.dtype("O")
        cells = list(value) if is_cell_array else []
        if name.startswith("__"):
            continue
        if isinstance(value, dict):
            yield from _groups((*path, name), value, notes)
        elif cells and all(isinstance(cell, dict) for cell in cells):
            for number, cell in enumerate(cells, 1):
                yield from _groups((*path, f"{name}_{number}"), cell, notes)
        elif isinstance(value, str | int | float):
            group.attributes[name] = value
        elif cells and all(isinstance(cell, str) for cell in cells):
            group.arrays.append(Array(name, np.array(cells, object)))
        elif is_cell_array:
            notes.append(f"left out the cell array '{name}'")
        elif type(value) is np.ndarray:
            group.arrays.append(Array(name, value))
        else:
            what = "MATLAB objects" if name == "None" else f"the MATLAB object '{name}'"
            notes.append(f"left out {what}: only MATLAB reads tables, time series and categorical arrays")
    _use_tout(group)


def _use_tout(group: Group) -> None:
    """Simulink's format "Array" has the solver's time in ``tout``, and a row for each time in other variables."""
    for time in [array for array in group.arrays if array.name == "tout" and array.values.ndim == 1]:
        others = [array for array in group.arrays if array is not time]
        stamps = Column("tout", time.values.astype(np.float64), "s")
        axis = Axis("Simulink's 'tout'", stamps=stamps, solver=True)
        for array in others:
            if array.axis is None and array.values.shape[:1] == time.values.shape:
                array.axis, group.arrays = axis, others


def _simulink_signals(variable: str, content: Mapping[str, Any]) -> list[Array]:
    """The signals of a "Structure with time". A plain "Structure" has an empty time."""
    signals, time = content.get("signals"), content.get("time")
    signals = [signals] if isinstance(signals, dict) else signals if isinstance(signals, list) else []
    if type(time) is not np.ndarray or not all(isinstance(s, dict) and "values" in s for s in signals):
        return []
    stamps = Column("time", time.astype(np.float64).ravel(), "s")
    axis = Axis(f"Simulink's '{variable}.time'", stamps=stamps, solver=True) if time.size else None
    arrays = []
    for number, signal in enumerate(signals, 1):
        titles = [signal.get(key) for key in ("label", "title", "blockName")]
        label, title, block = (text if isinstance(text, str) else "" for text in titles)
        unnamed = variable if len(signals) == 1 else f"{variable}_{number}"
        values = np.asarray(signal["values"])
        if values.ndim > 2:  # a matrix signal has time as its last axis
            values = values.reshape(-1, values.shape[-1], order="F").T
        fits = axis is not None and time.size in values.shape
        name = label or title or block.rpartition("/")[2] or unnamed
        units = {key: signal[key] for key in ("unit", "units") if isinstance(signal.get(key), str)}
        arrays.append(Array(name, values, units, axis if fits else None))
    return arrays
