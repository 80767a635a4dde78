"""A collection of runs of any lengths."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import xarray as xr

from lumen_id._arguments import whole_number
from lumen_id._display import Displayed
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.datasets._recording import unused
from lumen_id.datasets._run import as_run
from lumen_id.datasets._storage._open import StoredRun
from lumen_id.datasets._storage._write import each_run, save_parts, save_runs


class Runs(Sequence[xr.Dataset], Displayed):
    """Runs in order. Index by position, slice, name or a list. A stored run is built only when it is asked for.

    Attributes:
        skipped: The messages of the logs that ``read(..., skip_bad=True)`` left out.
    """

    skipped: tuple[str, ...] = ()

    def __init__(self, runs: Iterable[xr.Dataset | StoredRun] = ()) -> None:
        given = runs._entries if isinstance(runs, Runs) else each_run(runs)
        self._entries: list[xr.Dataset | StoredRun] = [
            run if isinstance(run, StoredRun) else as_run(run) for run in given
        ]

    @classmethod
    def join(cls, parts: Iterable["Runs"]) -> "Runs":
        """All the runs of ``parts``. A name that returns gets a number: ``run``, ``run_2``, ``run_3``."""
        joined = cls(entry for part in parts for entry in Runs(part)._entries)
        names = joined.names
        taken, uses = set(names), Counter[str]()
        for index, (name, entry) in enumerate(zip(names, joined._entries, strict=True)):
            uses[name] += 1
            if uses[name] > 1:
                taken.add(new := unused(f"{name}_{uses[name]}", taken))
                joined._entries[index] = (
                    replace(entry, name=new) if isinstance(entry, StoredRun) else entry.assign_attrs(name=new)
                )
        return joined

    @property
    def values_in_memory(self) -> int:
        """Samples times channels, over the runs that are not in a stored file."""
        return sum(e.sizes["time"] * len(e.variables) for e in self._entries if isinstance(e, xr.Dataset))

    @property
    def names(self) -> list[str]:
        return [e.name if isinstance(e, StoredRun) else e.attrs.get("name", "run") for e in self._entries]

    @property
    def lengths(self) -> list[int]:
        """The samples in each run. Stored runs are not loaded for this."""
        return [e.samples if isinstance(e, StoredRun) else e.sizes["time"] for e in self._entries]

    def lazily(self) -> Iterator[xr.Dataset]:
        """Each run in turn, read-only. A long one that is on disk loads only the parts that are asked for."""
        return (e.load(lazy=True) if isinstance(e, StoredRun) else e for e in self._entries)

    def save(self, path: PathLike) -> None:
        """Store all runs as one netCDF file, which `read` and plain xarray open."""
        save_runs(self, path)

    def save_parts(self, folder: PathLike) -> None:
        """Store the runs as a new folder of files, which `read` opens lazily."""
        save_parts(self, folder)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[xr.Dataset]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int | str) -> xr.Dataset: ...
    @overload
    def __getitem__(self, index: slice) -> "Runs": ...
    def __getitem__(self, index: int | str | slice) -> "xr.Dataset | Runs":
        if isinstance(index, slice):
            return Runs(self._entries[index])
        if isinstance(index, list | np.ndarray):
            index = np.arange(len(self))[index] if np.asarray(index).dtype == bool else index
            return Runs(self[position] for position in index)
        if isinstance(index, str):
            if index not in (names := self.names):
                raise LumenError(f"There is no run '{index}'. The first names are: {', '.join(names[:10])}.")
            index = names.index(index)
        entry = self._entries[whole_number("index", index, -(2**63))]
        return entry.load() if isinstance(entry, StoredRun) else entry

    def __add__(self, other: Iterable[xr.Dataset]) -> "Runs":
        return Runs.join([self, Runs(other)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, (list(self),)

    def __repr__(self) -> str:
        return f"<Runs: {len(self)} ({', '.join(self.names[:5])}{', ...' if len(self) > 5 else ''})>"
