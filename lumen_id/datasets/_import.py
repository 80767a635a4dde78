"""Storing logs as runs, one log at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, as_path
from lumen_id.datasets._logs._sources import Data, sources
from lumen_id.datasets._read import stream
from lumen_id.datasets._recording import unused
from lumen_id.datasets._settings import ChannelMap, load_settings
from lumen_id.datasets._storage._open import stored_kind
from lumen_id.datasets._storage._write import save_parts
from lumen_id.datasets._tables import write_table


@dataclass(frozen=True)
class Imported:
    """The names of the stored runs, and the messages of the logs that could not be read."""

    names: list[str]
    skipped: list[str]


def import_logs(
    data: Data, out: PathLike, *, channel_map: ChannelMap | None = None, skip_bad: bool = False
) -> Imported:
    """Read logs as `read` does and store them, with only one log in memory at a time.

    ``out`` is a ``.nc`` file, a ``.csv`` file, or a new folder for a campaign in parts.
    """
    settings = load_settings(channel_map)
    target, found = as_path(out), list(sources(data))
    if any(isinstance(s, Path) and s.resolve() == target.resolve() and not stored_kind(s) for s in found):
        raise LumenError(f"{out} is one of the logs, and would be replaced. Choose another name.")
    names: dict[str, None] = {}
    skipped: list[str] = []

    def runs() -> Iterator[xr.Dataset]:
        for part in stream(found, settings, skipped, skip_bad):
            for run in part:
                names[name := unused(run.attrs["name"], names)] = None
                yield run.assign_attrs(name=name)

    if not target.suffix or os.fspath(out).endswith(("/", os.sep)):
        save_parts(runs(), target)
    else:
        write_table(runs(), target, units=True)
    return Imported(list(names), skipped)
