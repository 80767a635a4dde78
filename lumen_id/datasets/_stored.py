"""Opening stored runs. Their samples stay on disk if there are many."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from lumen_id._errors import LumenError
from lumen_id._files import check_stamp, reading
from lumen_id.datasets._limits import check_memory
from lumen_id.datasets._run import attribute_value, decode_labels, make_run
from lumen_id.datasets._storage import CHUNK, FORMAT

_WINDOW = 2 * CHUNK  # samples; a run of up to this many is short
_KEYS = (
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
        if end - start > _WINDOW:
            return self.read(start, end, tuple(variables))
        first = start // _WINDOW * _WINDOW
        last = self.edges[min(np.searchsorted(self.edges, first + _WINDOW), len(self.edges) - 1)]
        arrays = _read_ahead(self, first, min(last, first + 2 * _WINDOW), tuple(variables))
        return [array[start - first : end - first].copy() for array in arrays]

    def decoded(self, variable: str, values: np.ndarray) -> np.ndarray:
        if variable in self.labels:
            return decode_labels(values, self.labels[variable])
        return values.astype(bool) if "dtype" in self.attributes[variable] else values

    def read(self, start: int, end: int, variables: tuple[str, ...]) -> list[np.ndarray]:
        import h5py

        with reading(self.path, "runs"), h5py.File(self.path, "r", rdcc_nbytes=0) as file:
            if _attributes(file).get("id") != self.identity:
                raise LumenError(f"{self.path} was replaced after it was opened. Read it again.")
            return [file[name][start:end] for name in variables]


# Short runs that stay on disk are read along with their neighbours, which are usually wanted next.
_read_ahead = lru_cache(maxsize=1)(_StoredFile.read)


def _attributes(node: Any) -> dict[str, Any]:
    return {key: attribute_value(node.attrs[key]) for key in _KEYS if key in node.attrs}


class _OnDisk(xr.backends.BackendArray):
    """One channel of a run. Whatever part is asked for is read then, and not kept."""

    def __init__(self, file: _StoredFile, index: int, variable: str) -> None:
        self._file, self._variable = file, variable
        self._rows = range(*file.edges[index : index + 2])
        self.shape = (len(self._rows),)
        self.dtype = np.dtype(object) if variable in file.labels else self._read((slice(1),)).dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any]) -> np.ndarray:
        if isinstance(rows := self._rows[key[0]], int):
            return self._read((slice(key[0], key[0] + 1),))[0]
        values = self._file.read(rows.start, rows.stop, (self._variable,))[0]
        return self._file.decoded(self._variable, values[:: rows.step])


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

    def load(self, *, lazy: bool = False) -> xr.Dataset:
        """With ``lazy``, a long run that is on disk stays there, but for its time."""
        if self._run is not None:
            return self._run
        file = self._file
        variables = file.channels[self._index].split()
        loaded = [] if lazy and file.arrays is None and self.samples > _WINDOW else variables
        check_memory(8 * self.samples * (len(loaded) + 1), f"Loading run '{self.name}' ({file.path.name})")
        time, *columns = file.samples(self._index, ["time", *loaded])
        details = {
            file.attributes[variable]["long_name"]: file.attributes[variable] for variable in variables
        }
        values = list(map(file.decoded, loaded, columns)) or [np.broadcast_to(0.0, len(time))] * len(
            variables
        )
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
    import h5py

    with reading(path, "runs"), h5py.File(path, "r") as file:
        return _attributes(file).get("lumen_id_kind")


def open_runs(path: Path, *, memory: int) -> list[StoredRun]:
    """Open a stored file. Its samples stay on disk if they take more than ``memory`` bytes."""
    import h5py

    with reading(path, "runs"), h5py.File(path, "r") as file:
        stored = _StoredFile(path, file, memory)
    return [StoredRun(stored, index) for index in range(len(stored.names))]
