"""What `read` is given, as a list of single sources, and each source as recordings."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._progress import log, printable
from lumen_id.datasets._logs._clocks._merge import merge, shifted
from lumen_id.datasets._logs._clocks._timeline import split_runs
from lumen_id.datasets._logs._formats import READERS, read_log
from lumen_id.datasets._logs._formats._frames import from_frame
from lumen_id.datasets._logs._formats._netcdf import from_dataset
from lumen_id.datasets._logs._maps import apply_map
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._run import describe
from lumen_id.datasets._runs import Runs
from lumen_id.datasets._settings import Settings, names_file
from lumen_id.datasets._storage._open import open_runs, stored_kind
from lumen_id.datasets._storage._write import UNFINISHED

Data: TypeAlias = PathLike | xr.Dataset | pd.DataFrame | np.ndarray | Mapping[str, Any] | Runs | Iterable[Any]
Source: TypeAlias = Path | xr.Dataset | pd.DataFrame | Runs

_NOT_LOGS = re.compile(r"readme|licen[cs]e|notes?|changelog", re.IGNORECASE)


def sources(data: Data) -> Iterator[Source]:
    if isinstance(data, Runs | xr.Dataset | pd.DataFrame):
        yield data
    elif isinstance(data, str | os.PathLike):
        yield from _folder(Path(data)) if Path(data).is_dir() else [Path(data)]
    elif isinstance(data, Mapping | np.ndarray):
        with naming("the arrays"):
            frame = pd.DataFrame(data)
        yield frame.rename(columns=lambda name: f"column_{name + 1}" if isinstance(name, int) else name)
    elif isinstance(data, Iterable) and not isinstance(data, bytes | xr.DataArray | pd.Series):
        for item in data:
            yield from sources(item)
    else:
        raise LumenError(
            f"Cannot read a {type(data).__name__}. Pass paths, Datasets, DataFrames or arrays by name."
        )


def _folder(folder: Path) -> list[Path]:
    """The logs in a folder, with ``run_2`` before ``run_10``."""
    if (folder / UNFINISHED).exists():
        raise LumenError(f"Writing {folder} has not finished. Let the command that makes it run to its end.")
    with naming(str(folder)):
        entries = [path for path in folder.iterdir() if not path.name.startswith((".", "~$"))]
    logs = [
        p
        for p in entries
        if p.suffix.lower() in READERS and not p.is_dir() and not _NOT_LOGS.fullmatch(p.stem)
    ]
    if not logs:
        raise LumenError(
            f"There are no logs in {folder}. Their names must end in one of: {' '.join(READERS)}"
        )
    if others := sorted(path.name for path in set(entries) - set(logs)):
        log.info("%s: not read as logs: %s", folder, ", ".join(others))
    return sorted(logs, key=lambda path: (re.sub(r"\d+", lambda m: m[0].zfill(20), path.name), path.name))


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Turn whatever reading raises into one error that names the source."""
    try:
        yield
    except LumenError as error:
        if what in str(error):
            raise
        raise LumenError(f"Cannot read {what}. {error}") from error
    except OSError as error:
        reason = (
            os.strerror(error.errno) if error.errno else f"It is damaged, or not of this format ({error})"
        )
        raise LumenError(f"Cannot read {what}. {reason}. Check the path and the file.") from error
    except Exception as error:  # each format's library has errors of its own
        raise LumenError(
            f"Cannot read {what}. It is damaged, or not of the format that its name says "
            f"({type(error).__name__}: {error}). Export it again."
        ) from error


def title(source: Source) -> str:
    if isinstance(source, xr.Dataset):
        return describe(source)
    return str(source) if isinstance(source, Path) else f"the {type(source).__name__}"


def as_stored(source: Source, memory: int) -> Runs | None:
    """The runs of a source that needs no reading as a log."""
    if isinstance(source, Path) and stored_kind(source):
        return Runs(open_runs(source, memory=memory))
    return source if isinstance(source, Runs) else None


def _sha256(path: Path, cancelled: Event) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while not cancelled.is_set() and (block := file.read(2**22)):
            digest.update(block)
    return digest.hexdigest()


def _unmapped(source: Source, settings: Settings) -> Iterator[Recording]:
    if (stored := as_stored(source, 0)) is not None:
        for run in stored:
            yield from _unmapped(run, settings)
        return
    if isinstance(source, Path):
        settings = settings.for_file(source)
        cancelled = Event()
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(_sha256, source, cancelled)
            try:
                found = read_log(source, settings)
                found.metadata.update(source=printable(str(source)), source_sha256=digest.result())
            finally:
                cancelled.set()
    elif isinstance(source, xr.Dataset):
        found = from_dataset(source)
        if "time" in source.coords and "source" in source.attrs:
            settings = Settings(rate=settings.rate)
    else:
        found = from_frame(source)
    for recording in split_runs(found, settings):
        yield shifted(recording, settings.clock_offset)


def recordings(group: list[Source], settings: Settings) -> Iterator[Recording]:
    """The runs of one source, or the merged run of several, as recorded and with the map applied."""
    found: Iterable[Recording] = _unmapped(group[0], settings)
    if settings.merge:
        logs: list[Recording] = []
        for source in group:
            with naming(title(source)):
                first, *more = _unmapped(source, settings)
                if more:
                    raise LumenError(f"It holds {len(more) + 1} runs, and only single runs can be merged.")
            logs.append(first)
        found = [merge(logs, settings.align)]
    for recording in found:
        apply_map(recording, settings)
        yield recording


def groups(data: Data, settings: Settings) -> Iterable[list[Source]]:
    """The sources, each by itself or all together for merging."""
    if not settings.merge:
        if settings.align:
            raise LumenError("Aligning clocks is a step of merging. Add --merge.")
        return ([source] for source in sources(data))
    group = list(sources(data))
    for pattern, changes in settings.files.items():
        named = any(isinstance(source, Path) and names_file(pattern, source) for source in group)
        if "clock_offset" in changes and not named:
            raise LumenError(
                f"A clock offset is given for '{pattern}', but no log has that name. Check its spelling."
            )
    return [group] if group else []
