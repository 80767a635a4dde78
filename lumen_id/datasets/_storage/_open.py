"""Opening stored runs. Their samples stay on disk if there are many."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from lumen_id._errors import LumenError
from lumen_id._files import check_stamp, reading, stamp
from lumen_id.datasets._limits import check_memory
from lumen_id.datasets._run import attribute_value, decode_labels, make_run
from lumen_id.datasets._storage._hdf5 import PACKING, open_hdf5, unpack
from lumen_id.datasets._storage._write import CHUNK, FORMAT, RESERVED, variable_name

_WINDOW = 2 * CHUNK  # samples; a run of up to this many is short
_FILE_KEYS = (*stamp("runs", FORMAT), "id", "samples")
_VARIABLE_KEYS = ("long_name", "units", "role", "labels", "dtype", "metadata", *PACKING)
_AFTER_EDITING = "To store a part, select it from read(path), and save that with save_runs."


class _StoredFile:
    """The index of a stored file, and its samples too if they fit in ``memory`` bytes.

    xarray keeps our attributes when someone edits the file and saves it, so nothing is taken on trust.
    """

    def __init__(self, path: Path, file: Any, memory: int) -> None:
        check_stamp(path, _attributes(file), "runs", FORMAT)
        self.path, self.identity = path.resolve(), _identity(path, file)
        if lost := [name for name in ("time", "run_name", "run_length", "run_channels") if name not in file]:
            raise LumenError(f"{path} was edited, and has lost '{lost[0]}'. {_AFTER_EDITING}")
        self.names, self.metadata, listed = (
            np.ravel(file[name].asstr()[...]).tolist()
            for name in ("run_name", "run_metadata", "run_channels")
        )
        self.starts, self.ends = _spans(path, file)
        written = {name for text in set(listed) for name in text.split()}
        variables = [name for name in file if name not in RESERVED or name in written]
        if odd := [name for name in variables if getattr(file[name], "shape", ()) != file["time"].shape]:
            raise LumenError(f"{path} was edited: '{odd[0]}' is not one value per sample. Drop it.")
        self.attributes = {name: _attributes(file[name], _VARIABLE_KEYS) for name in ("time", *variables)}
        if (unit := self.attributes["time"].get("units", "s")) not in ("s", "seconds"):
            raise LumenError(f"{path} was edited: its time is in {unit}. Store it in seconds.")
        added = [name for name in variables if not _is_ours(name, self.attributes[name])]
        for name in added:
            self.attributes[name]["long_name"] = name
        channels = {text: [*dict.fromkeys(text.split() + added)] for text in set(listed)}
        channels = {text: [n for n in names if n in self.attributes] for text, names in channels.items()}
        self.channels = [channels[text] for text in listed]
        self.labels = {n: json.loads(a["labels"]) for n, a in self.attributes.items() if "labels" in a}
        fits = sum(file[name].nbytes for name in variables) <= memory
        self.arrays = {name: file[name][...] for name in self.attributes} if fits else None

    def samples(self, index: int, variables: list[str]) -> list[np.ndarray]:
        start, end = self.starts[index], self.ends[index]
        if self.arrays is not None:
            return [self.arrays[name][start:end] for name in variables]
        if end - start > _WINDOW:
            return self.read(start, end, tuple(variables))
        first = start // _WINDOW * _WINDOW
        last = self.ends[self.starts < first + _WINDOW].max()
        arrays = _read_ahead(self, first, min(last, first + 2 * _WINDOW), tuple(variables))
        return [array[start - first : end - first].copy() for array in arrays]

    def decoded(self, variable: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind in "OS":
            return np.char.decode(values.astype(bytes), errors="replace")
        values = unpack(values, self.attributes[variable])
        if variable in self.labels:
            codes = np.nan_to_num(values, nan=-1).astype(int) if values.dtype.kind == "f" else values
            return decode_labels(codes, self.labels[variable])
        return values.astype(bool) if "dtype" in self.attributes[variable] else values

    def read(self, start: int, end: int, variables: tuple[str, ...]) -> list[np.ndarray]:
        with _opened(self.path) as file:
            if _identity(self.path, file) != self.identity:
                raise LumenError(f"{self.path} was replaced after it was opened. Read it again.")
            return [file[name][start:end] for name in variables]


def _spans(path: Path, file: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where each run starts and ends among the samples."""
    lengths, samples = np.ravel(file["run_length"][...]).astype(np.int64), file["time"].size
    if "run_start" in file and _attributes(file).get("samples") == samples:
        starts = np.ravel(file["run_start"][...]).astype(np.int64)
    elif lengths.sum() == samples:
        starts = np.cumsum(lengths) - lengths
    else:
        raise LumenError(
            f"{path} was edited: its runs have {lengths.sum():,} samples, but it holds {samples:,}. "
            + _AFTER_EDITING
        )
    return starts, starts + lengths


def _is_ours(variable: str, attributes: dict[str, Any]) -> bool:
    """Whether we wrote a variable. One that was renamed or derived in xarray keeps another's long name."""
    stem = variable_name(str(attributes.get("long_name", "")))
    return "long_name" in attributes and variable.startswith(stem) and not variable[len(stem) :].strip("_")


def _identity(path: Path, file: Any) -> tuple[Any, int, int]:
    status = path.stat()
    return _attributes(file).get("id"), status.st_size, status.st_mtime_ns


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with reading(path, "runs"), open_hdf5(path, rdcc_nbytes=0) as file:
        yield file


# Short runs that stay on disk are read along with their neighbours, which are usually wanted next.
_read_ahead = lru_cache(maxsize=1)(_StoredFile.read)


def _attributes(node: Any, keys: tuple[str, ...] = _FILE_KEYS) -> dict[str, Any]:
    return {key: attribute_value(node.attrs[key]) for key in keys if key in node.attrs}


class _OnDisk(xr.backends.BackendArray):
    """One channel of a run. Whatever part is asked for is read then, and not kept."""

    def __init__(self, file: _StoredFile, index: int, variable: str) -> None:
        self._file, self._variable = file, variable
        self._rows = range(file.starts[index], file.ends[index])
        self.shape = (len(self._rows),)
        self.dtype = np.dtype(object) if variable in file.labels else self._read((slice(1),)).dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any]) -> np.ndarray:
        if isinstance(rows := self._rows[key[0]], int):
            return self._read((slice(key[0], key[0] + 1),))[0]
        values = self._file.read(rows.start, rows.stop, (self._variable,))[0]
        return self._file.decoded(self._variable, values[:: rows.step])


@dataclass(eq=False)
class StoredRun:
    """A run in a stored file. It is kept once built, unless its file is too large to keep in memory."""

    name: str
    _file: _StoredFile
    _index: int
    _run: xr.Dataset | None = field(default=None, init=False)

    @property
    def samples(self) -> int:
        return int(self._file.ends[self._index] - self._file.starts[self._index])

    def load(self, *, lazy: bool = False) -> xr.Dataset:
        """With ``lazy``, a long run that is on disk stays there, but for its time."""
        if self._run is not None:
            return self._run
        file = self._file
        variables = file.channels[self._index]
        loaded = [] if lazy and file.arrays is None and self.samples > _WINDOW else variables
        check_memory(8 * self.samples * (len(loaded) + 1), f"Loading run '{self.name}' ({file.path.name})")
        time, *columns = file.samples(self._index, ["time", *loaded])
        time = file.decoded("time", time)
        if (time[1:] < time[:-1]).any():
            raise LumenError(
                f"The time of run '{self.name}' in {file.path} goes back, so its samples may be another's. "
                + _AFTER_EDITING
            )
        details = {file.attributes[name]["long_name"]: file.attributes[name] for name in variables}
        placeholders = [np.broadcast_to(0.0, len(time))] * len(variables)
        values = list(map(file.decoded, loaded, columns)) or placeholders
        with reading(file.path, "runs"):
            run = make_run(
                time,
                dict(zip(details, values, strict=True)),
                name=self.name,
                units={name: stored.get("units", "") for name, stored in details.items()},
                roles={name: stored.get("role", "") for name, stored in details.items()},
                metadata=json.loads(file.metadata[self._index]) | {"name": self.name},
            )
            for name, stored in details.items():
                if "metadata" in stored:
                    run.variables[name].attrs.update(json.loads(stored["metadata"]))
        for name, variable in () if loaded else zip(details, variables, strict=True):
            run.variables[name].data = indexing.LazilyIndexedArray(_OnDisk(file, self._index, variable))
        if file.arrays is not None:
            self._run = run
        return run


def stored_kind(path: Path) -> str | None:
    """What lumen_id stored in this file, if it wrote it. A damaged netCDF file is an error."""
    with path.open("rb") as raw:
        if raw.read(4) != b"\x89HDF":
            return None
    with _opened(path) as file:
        return _attributes(file).get("lumen_id_kind")


def open_runs(path: Path, *, memory: int) -> list[StoredRun]:
    """Open a stored file. Its samples stay on disk if they take more than ``memory`` bytes."""
    with _opened(path) as file:
        stored = _StoredFile(path, file, memory)
    return [StoredRun(name, stored, index) for index, name in enumerate(stored.names)]
