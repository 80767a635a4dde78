"""Stored runs: one netCDF file that holds a contiguous ragged array. docs/logs.md describes the format."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, atomic, check_stamp, reading, stamp
from lumen_id.datasets._limits import check_memory
from lumen_id.datasets._run import decode_labels, describe, encode_labels, is_text, make_run
from lumen_id.datasets._shield import PatientFile, uninterrupted

FORMAT = 1
UNFINISHED = "UNFINISHED"
_BATCH_BYTES = 2**25
_CHUNK = 2**14
_RESERVED = ("time", "sample", "run", "run_name", "run_length", "run_metadata", "run_channels")


@dataclass
class _Column:
    """One variable of the file. Runs share it when name, type and attributes agree."""

    variable: str
    name: str
    dtype: np.dtype
    attributes: dict[str, Any]
    labels: dict[str, int] | None = None
    pieces: list[tuple[int, np.ndarray]] = field(default_factory=list)

    def add(self, start: int, values: np.ndarray) -> None:
        if self.labels is not None:
            codes, texts = encode_labels(values)
            values = np.array([self.labels.setdefault(t, len(self.labels)) for t in texts], np.int32)[codes]
        self.pieces.append((start, values))


class _Writer:
    """Appends runs to an open file, a batch at a time."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.time = _Column("time", "time", np.dtype("f8"), {"units": "s"})
        self.columns: dict[tuple[Any, ...], _Column] = {}
        self.records: list[tuple[str, int, str, str]] = []
        self.written = self.samples = self.waiting = 0
        file.attrs.update({**stamp("runs", FORMAT), "Conventions": "CF-1.8", "id": uuid.uuid4().hex})
        file.dimensions["sample"] = None

    def add(self, run: xr.Dataset) -> None:
        used = []
        self.time.add(self.samples, run.variables["time"].values)
        for name, variable in run.variables.items():
            if name == "time":
                continue
            if variable.dims != ("time",):
                raise LumenError(f"'{name}' in {describe(run)} is not one value per sample. Drop it first.")
            column = self._column(str(name), values := variable.values, variable.attrs)
            column.add(self.samples, values)
            used.append(column.variable)
            self.waiting += values.nbytes
        metadata = json.dumps(run.attrs, default=_plain)
        self.records.append((run.attrs.get("name", "run"), run.sizes["time"], metadata, " ".join(used)))
        self.samples += run.sizes["time"]
        if self.waiting > _BATCH_BYTES:
            self._flush()

    def finish(self) -> None:
        import h5py

        if not self.samples:
            raise LumenError("There are no samples to store. Give at least one run.")
        self._flush()
        for column in self.columns.values():
            attributes = self.file[column.variable].attrs
            attributes["long_name"] = column.name
            attributes["coordinates"] = "time"
            if column.labels is not None:
                attributes["labels"] = json.dumps(list(column.labels))
            if column.dtype.kind == "b":
                attributes["dtype"] = "bool"
        self.file.dimensions["run"] = len(self.records)
        names, lengths, metadata, channels = zip(*self.records, strict=True)
        self.file.create_variable("run_length", ("run",), data=np.array(lengths, "i8"), fletcher32=True)
        self.file["run_length"].attrs["sample_dimension"] = "sample"
        for name, texts in ("run_name", names), ("run_metadata", metadata), ("run_channels", channels):
            self.file.create_variable(name, ("run",), h5py.string_dtype(), np.array(texts, object))

    def _column(self, name: str, values: np.ndarray, attributes: Mapping[str, Any]) -> _Column:
        text = is_text(values)
        key = (name, "text" if text else values.dtype, repr(attributes))
        if key not in self.columns:
            taken = {*_RESERVED, *(column.variable for column in self.columns.values())}
            variable = re.sub(r"^(?![A-Za-z])", "c_", re.sub(r"[^A-Za-z0-9_]", "_", name))[:200]
            while variable in taken:
                variable += "_"
            dtype = np.dtype("i4") if text else values.dtype
            self.columns[key] = _Column(variable, name, dtype, dict(attributes), {} if text else None)
        return self.columns[key]

    def _flush(self) -> None:
        count = self.samples - self.written
        if not count:
            return
        self.file.resize_dimension("sample", self.samples)
        for column in (self.time, *self.columns.values()):
            if column.variable not in self.file.variables:
                self._create(column, min(count, _CHUNK) if count < 128 * _CHUNK else 8 * _CHUNK)
            dtype = self.file[column.variable].dtype
            if len(column.pieces) == 1 and len(column.pieces[0][1]) == count:
                block = column.pieces[0][1].astype(dtype, copy=False)
            else:
                block = np.full(count, np.nan if dtype.kind == "f" else 0, dtype)
                for start, values in column.pieces:
                    block[start - self.written :][: len(values)] = values
            self.file[column.variable][self.written : self.samples] = block
            column.pieces.clear()
        self.written, self.waiting = self.samples, 0

    def _create(self, column: _Column, chunk: int) -> None:
        dtype = np.dtype("i1") if column.dtype.kind == "b" else column.dtype
        fill = np.nan if dtype.kind == "f" else None
        variable = self.file.create_variable(
            column.variable, ("sample",), dtype, fillvalue=fill, chunks=(chunk,), fletcher32=True
        )
        extra = dict(column.attributes)
        variable.attrs.update({key: str(extra.pop(key)) for key in ("units", "role") if key in extra})
        if extra:
            variable.attrs["metadata"] = json.dumps(extra, default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def save_runs(runs: Iterable[xr.Dataset], path: PathLike) -> None:
    """Store runs as one netCDF file. They are written as they come, so they need not fit in memory."""
    import h5netcdf

    with atomic(path) as scratch, PatientFile(scratch) as raw, ExitStack() as closing:
        with uninterrupted():
            file = h5netcdf.File(raw, "w", rdcc_nbytes=0)
            closing.callback(uninterrupted()(file.close))
            writer = _Writer(file)
        for run in runs:
            with uninterrupted():
                writer.add(run)
            if raw.error:
                return
        with uninterrupted():
            writer.finish()


def save_parts(runs: Iterable[xr.Dataset], folder: PathLike, *, part_bytes: int = 2**28) -> None:
    """Store runs as numbered files in a new folder. `read` refuses the folder until all are written."""
    target = Path(folder)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise LumenError(f"{target} exists already. Choose a new or empty folder.")
    stream = iter(runs)
    stream = chain(list(islice(stream, 1)), stream)  # fail before making the folder if nothing can be read
    with atomic(target / UNFINISHED) as scratch:
        scratch.write_text("This folder is being written, or writing it was interrupted.\n")

    def part(run: xr.Dataset | None) -> Iterator[xr.Dataset]:
        size = 0
        while run is not None:
            yield run
            size += run.nbytes
            run = next(stream, None) if size < part_bytes else None

    for number, first in enumerate(stream):
        save_runs(part(first), target / f"part-{number:05d}.nc")
    (target / UNFINISHED).unlink()


class _StoredFile:
    """The index of a stored file, and its samples too if they fit in ``memory`` bytes."""

    def __init__(self, path: Path, file: Any, memory: int) -> None:
        check_stamp(path, _attributes(file), "runs", FORMAT)
        self.path, self.identity = path.resolve(), _attributes(file)["id"]
        self.names, self.metadata, self.channels = (
            file[name].asstr()[...].tolist() for name in ("run_name", "run_metadata", "run_channels")
        )
        self.edges = np.r_[0, np.cumsum(file["run_length"][...])]
        variables = {name for channels in set(self.channels) for name in channels.split()}
        self.attributes = {name: _attributes(file[name]) for name in variables}
        self.labels = {n: json.loads(a["labels"]) for n, a in self.attributes.items() if "labels" in a}
        fits = sum(file[name].nbytes for name in variables) <= memory
        self.arrays = {name: file[name][...] for name in ("time", *variables)} if fits else None

    def samples(self, index: int, variables: list[str]) -> list[np.ndarray]:
        start, end = self.edges[index : index + 2]
        if self.arrays is not None:
            return [self.arrays[name][start:end] for name in variables]
        window = 2 * _CHUNK
        if end - start > window:
            return self.read(start, end, tuple(variables))
        first = start // window * window
        last = self.edges[min(np.searchsorted(self.edges, first + window), len(self.edges) - 1)]
        arrays = _read_ahead(self, first, min(last, first + 2 * window), tuple(variables))
        return [array[start - first : end - first].copy() for array in arrays]

    def read(self, start: int, end: int, variables: tuple[str, ...]) -> list[np.ndarray]:
        import h5py

        with reading(self.path, "runs"), h5py.File(self.path, "r", rdcc_nbytes=0) as file:
            if _attributes(file).get("id") != self.identity:
                raise LumenError(f"{self.path} was replaced after it was opened. Read it again.")
            return [file[name][start:end] for name in variables]


# Short runs that stay on disk are read along with their neighbours, which are usually wanted next.
_read_ahead = lru_cache(maxsize=1)(_StoredFile.read)


def _attributes(node: Any) -> dict[str, Any]:
    keys = (
        "lumen_id_kind",
        "lumen_id_format",
        "id",
        "long_name",
        "units",
        "role",
        "labels",
        "dtype",
        "metadata",
    )
    found = {key: node.attrs[key] for key in keys if key in node.attrs}
    return {key: _scalar(value) for key, value in found.items()}


def _scalar(value: Any) -> Any:
    if getattr(value, "shape", ()) is None:
        return ""
    value = value.item() if hasattr(value, "item") else value
    return value.decode() if isinstance(value, bytes) else value


class StoredRun:
    """A run in a stored file. It is kept once built, unless its file is too large to keep in memory."""

    def __init__(self, file: _StoredFile, index: int) -> None:
        self.name: str = file.names[index]
        self._file, self._index = file, index
        self._run: xr.Dataset | None = None

    @property
    def samples(self) -> int:
        return int(self._file.edges[self._index + 1] - self._file.edges[self._index])

    def renamed(self, name: str) -> "StoredRun":
        other = StoredRun(self._file, self._index)
        other.name = name
        return other

    def load(self) -> xr.Dataset:
        if self._run is not None:
            return self._run
        file = self._file
        variables = file.channels[self._index].split()
        check_memory(8 * self.samples * (len(variables) + 1), f"Loading run '{self.name}' ({file.path.name})")
        time, *columns = file.samples(self._index, ["time", *variables])
        channels, details = {}, {}
        for variable, values in zip(variables, columns, strict=True):
            stored = file.attributes[variable]
            if variable in file.labels:
                values = decode_labels(values, file.labels[variable])
            channels[stored["long_name"]] = values.astype(bool) if "dtype" in stored else values
            details[stored["long_name"]] = stored
        with reading(file.path, "runs"):
            run = make_run(
                time,
                channels,
                name=self.name,
                units={name: stored.get("units", "") for name, stored in details.items()},
                roles={name: stored.get("role", "") for name, stored in details.items()},
                metadata=json.loads(file.metadata[self._index]) | {"name": self.name},
            )
            for name, stored in details.items():
                if "metadata" in stored:
                    run.variables[name].attrs.update(json.loads(stored["metadata"]))
        if file.arrays is not None:
            self._run = run
        return run


def stored_kind(path: Path) -> str | None:
    """What lumen_id stored in this file, if it wrote it. A damaged netCDF file is an error."""
    with path.open("rb") as raw:
        if raw.read(4) != b"\x89HDF":
            return None
    import h5py

    with reading(path, "runs"), h5py.File(path, "r") as file:
        return _attributes(file).get("lumen_id_kind")


def open_runs(path: Path, *, memory: int) -> list[StoredRun]:
    """Open a stored file. Its samples stay on disk if they take more than ``memory`` bytes."""
    import h5py

    with reading(path, "runs"), h5py.File(path, "r") as file:
        stored = _StoredFile(path, file, memory)
    return [StoredRun(stored, index) for index in range(len(stored.names))]
