"""Storing runs: one netCDF file that holds a contiguous ragged array. docs/logs.md describes the format."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lumen_id._arguments import whole_number
from lumen_id._errors import LumenError
from lumen_id._files import PathLike, as_path, atomic, stamp
from lumen_id._progress import printable
from lumen_id.datasets._run import as_run, describe, encode_labels, is_text, time_of
from lumen_id.datasets._storage._shield import PatientFile, uninterrupted

FORMAT = 1
UNFINISHED = "UNFINISHED"
_BATCH_BYTES = 2**25
CHUNK = 2**14
RESERVED = ("time", "sample", "run", "run_name", "run_start", "run_length", "run_metadata", "run_channels")


class PlainRun(NamedTuple):
    """What is stored of a run. It passes between processes several times as fast as a Dataset."""

    time: np.ndarray
    channels: Mapping[str, tuple[np.ndarray, Mapping[str, Any]]]
    attributes: Mapping[str, Any]


def each_run(runs: Any) -> Iterable[Any]:
    """Runs as they come, whether they are given as one or as several."""
    single = isinstance(runs, str | Mapping) or hasattr(runs, "shape") or not isinstance(runs, Iterable)
    return [runs] if single else runs


def variable_name(channel: str) -> str:
    """A name that netCDF allows. Underscores are added to it where it is taken."""
    return re.sub(r"^(?![A-Za-z])", "c_", re.sub(r"[^A-Za-z0-9_]", "_", channel))[:200]


def plain_run(run: xr.Dataset) -> PlainRun:
    time, channels = time_of(run), {}
    for name, variable in run.variables.items():
        if variable.dims != ("time",):
            raise LumenError(f"'{name}' in {describe(run)} is not one value per sample. Drop it first.")
        if name != "time":
            channels[str(name)] = variable.values, variable.attrs
    return PlainRun(time, channels, run.attrs)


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

    def add(self, run: PlainRun) -> None:
        name, used = printable(str(run.attributes.get("name", "run"))), []
        if (run.time[1:] < run.time[:-1]).any():
            raise LumenError(f"The time of run '{name}' goes back. Pass it through read() before storing it.")
        self.time.add(self.samples, run.time)
        for channel, (values, attributes) in run.channels.items():
            column = self._column(channel, values, attributes)
            column.add(self.samples, values)
            used.append(column.variable)
            self.waiting += values.nbytes
        metadata = json.dumps(run.attributes, default=_plain)
        self.records.append((name, len(run.time), metadata, " ".join(used)))
        self.samples += len(run.time)
        if self.waiting > _BATCH_BYTES:
            self._flush()

    def finish(self) -> None:
        import h5py

        if not self.samples:
            raise LumenError("There are no samples to store. Give at least one run.")
        self._flush(last=True)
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
        # With these, runs that someone selects or reorders in xarray still find their own samples.
        starts = np.cumsum([0, *lengths[:-1]], dtype="i8")
        self.file.create_variable("run_start", ("run",), data=starts, fletcher32=True)
        self.file.attrs["samples"] = self.samples
        for name, texts in ("run_name", names), ("run_metadata", metadata), ("run_channels", channels):
            self.file.create_variable(name, ("run",), h5py.string_dtype(), np.array(texts, object))

    def _column(self, name: str, values: np.ndarray, attributes: Mapping[str, Any]) -> _Column:
        text = is_text(values)
        key = (name, "text" if text else values.dtype, repr(attributes))
        if key not in self.columns:
            taken = {*RESERVED, *(column.variable for column in self.columns.values())}
            variable = variable_name(name)
            while variable in taken:
                variable += "_"
            dtype = np.dtype("i4") if text else values.dtype
            self.columns[key] = _Column(variable, name, dtype, dict(attributes), {} if text else None)
        return self.columns[key]

    def _flush(self, *, last: bool = False) -> None:
        count = self.samples - self.written
        if not count:
            return
        if not self.written:
            # On an unlimited dimension, h5netcdf opens all earlier variables to create each one.
            self.file.dimensions["sample"] = self.samples if last else None
        if self.written or not last:
            self.file.resize_dimension("sample", self.samples)
        for column in (self.time, *self.columns.values()):
            if column.variable not in self.file.variables:
                self._create(column, min(count, CHUNK) if count < 128 * CHUNK else 8 * CHUNK)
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


def save_runs(runs: Iterable[xr.Dataset | PlainRun], path: PathLike) -> None:
    """Store runs as one netCDF file. They are written as they come, so they need not fit in memory."""
    import h5netcdf

    with atomic(path) as scratch, PatientFile(scratch) as raw, ExitStack() as closing:
        with uninterrupted():
            file = h5netcdf.File(raw, "w", rdcc_nbytes=0)
            closing.callback(uninterrupted()(file.close))
            writer = _Writer(file)
        for run in each_run(runs):
            plain = run if isinstance(run, PlainRun) else plain_run(as_run(run))
            with uninterrupted():
                writer.add(plain)
            if raw.error:
                return
        with uninterrupted():
            writer.finish()


def save_parts(runs: Iterable[xr.Dataset], folder: PathLike, *, part_bytes: int = 2**28) -> None:
    """Store runs as numbered files in a new folder. `read` refuses the folder until all are written."""
    target, part_bytes = as_path(folder), whole_number("part_bytes", part_bytes, 1)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise LumenError(f"{target} exists already. Choose a new or empty folder.")
    stream: Iterator[xr.Dataset] = map(as_run, each_run(runs))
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
