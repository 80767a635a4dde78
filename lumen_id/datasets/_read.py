"""The front door: anything that holds test data, as runs on a uniform grid."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._progress import log, printable
from lumen_id.datasets._limits import STORED_IN_MEMORY, check_size
from lumen_id.datasets._logs._maps import derive, is_kept
from lumen_id.datasets._logs._sources import Data, Source, as_stored, groups, naming, recordings, title
from lumen_id.datasets._notes import counted
from lumen_id.datasets._recording import Column, Recording
from lumen_id.datasets._resampling._resample import is_uniform, resample
from lumen_id.datasets._resampling._stamps import TIME_OF_DAY
from lumen_id.datasets._run import REMOVED, REMOVED_BY, default_role, is_text, make_run
from lumen_id.datasets._runs import Runs
from lumen_id.datasets._screening._burn import cut_to_burns
from lumen_id.datasets._screening._checks import mask_no_reading
from lumen_id.datasets._settings import ChannelMap, Settings, load_settings

Result = TypeVar("Result")


def read(
    data: Data,
    *,
    channel_map: ChannelMap | None = None,
    rate: float | None = None,
    time: str | None = None,
    time_unit: str | None = None,
    causal: bool | None = None,
    burn: bool | str | None = None,
    merge: bool | None = None,
    skip_bad: bool = False,
) -> Runs:
    """Read test data as runs on a uniform grid. A clean, uniform log comes back exactly as it was saved.

    Each run's ``processing`` attribute lists what was dropped, repaired or assumed.

    Args:
        data: A log, a folder, stored runs, a Dataset, a DataFrame, arrays by name, or a list of them.
        channel_map: A TOML file, or a dictionary with the same keys. It can also hold these options.
        rate: Samples per second to resample to. For a log without a time column, the rate it was recorded at.
        time: The time column, where it cannot be told.
        time_unit: Its unit, whatever the log says: ``s``, ``ms``, ``us``, ``ns``, ``min``, ``h`` or ``d``.
        causal: By default no resampled value depends on a later sample. ``False`` interpolates and filters
            without delay, which is for offline study only.
        burn: Cut each run to its burns: ``True``, or the name of the channel that shows them.
        merge: Join all the logs into one run, as the files of several loggers.
        skip_bad: Go on without logs that cannot be read, and list them in the result's ``skipped``.
            By default every such log is named in one error.

    Example:
        >>> import lumen_id
        >>> from pathlib import Path
        >>> _ = Path("firing.csv").write_text("time [ms],p_cc [bar]\\n0,1.0\\n100,20.5\\n200,40.1\\n")
        >>> [run] = lumen_id.read("firing.csv")
        >>> run["time"].values, run["p_cc"].attrs["units"]
        (array([0. , 0.1, 0.2]), 'bar')
    """
    settings = load_settings(
        channel_map, rate=rate, time=time, time_unit=time_unit, causal=causal, burn=burn, merge=merge
    )
    if isinstance(data, Runs) and data and not _changes_runs(settings):
        return data
    skipped: list[str] = []
    parts, values = [], 0
    for part in stream(data, settings, skipped, skip_bad):
        values += part.values_in_memory
        check_size(
            values, "Store the logs with `lumen-id import` first: stored runs are read as they are needed."
        )
        parts.append(part)
    runs = Runs.join(parts)
    runs.skipped = tuple(skipped)
    return runs


def each_source(
    data: Data, settings: Settings, skipped: list[str], skip_bad: bool, work: Callable[[list[Source]], Result]
) -> Iterator[Result]:
    """Do ``work`` on each source. One that fails adds its message to ``skipped``, and the rest go on.

    At the end, raise one error for those that failed, or with ``skip_bad`` only report them.
    """
    any_read = False
    for group in groups(data, settings):
        try:
            with naming(title(group[0]) if len(group) == 1 else "the logs to merge"):
                result = work(group)
        except LumenError as error:
            skipped.append(printable(str(error)))
        else:
            any_read |= bool(result)
            yield result
            del result
    if not any_read and len(skipped) < 2:
        raise LumenError(skipped[0] if skipped else "No data was given. Pass at least one log or run.")
    if skipped and not (skip_bad and any_read):
        advice = f"Mend or leave out {counted(len(skipped), 'log')}, named above."
        raise LumenError("\n".join([*skipped, advice]))
    for message in skipped:
        log.warning("Skipped: %s", message)


def stream(data: Data, settings: Settings, skipped: list[str], skip_bad: bool) -> Iterator[Runs]:
    """The runs of each source in turn, so that only one log is in memory at a time."""
    memory = STORED_IN_MEMORY

    def work(group: list[Source]) -> Runs:
        nonlocal memory
        source = group[0]
        if not _changes_runs(settings):
            if (stored := as_stored(source, memory)) is not None:
                memory -= source.stat().st_size if isinstance(source, Path) else 0
                return stored
            if isinstance(source, xr.Dataset) and (ready := _ready(source)) is not None:
                return Runs([ready])
        runs, values = [], 0
        for recording in recordings(group, settings):
            runs += (new := _finish(recording, settings))
            check_size(values := values + Runs(new).values_in_memory)
        return Runs(runs)

    return each_source(data, settings, skipped, skip_bad, work)


def _changes_runs(settings: Settings) -> bool:
    """Whether the settings would change a run that is already on a grid."""
    return bool(
        settings.rate or settings.channels or settings.burn or settings.merge or settings.clock_offset
    )


def _ready(dataset: xr.Dataset) -> xr.Dataset | None:
    """The Dataset with any missing attributes added, if it is a run already."""
    time = dataset.variables.get("time")
    if time is None or time.dims != ("time",) or time.dtype != "f8" or time.attrs.get("units", "s") != "s":
        return None
    channels = [dataset.variables[name] for name in dataset.data_vars]
    if not time.size or any(channel.dims != ("time",) for channel in channels) or not is_uniform(time.values):
        return None
    described = all({"units", "role"} <= channel.attrs.keys() for channel in channels)
    if described and {"name", "source"} <= dataset.attrs.keys():
        return dataset
    run = dataset.copy()
    run.attrs = {"name": "run", "source": "", **dataset.attrs}
    for name in run.data_vars:
        channel = run.variables[name]
        role = default_role(str(name), text=is_text(channel.values))
        channel.attrs = {"units": channel.attrs.get("unit", ""), "role": role, **channel.attrs}
    return run


def _finish(recording: Recording, settings: Settings) -> list[xr.Dataset]:
    notes = recording.notes
    for table in recording.tables:
        table.columns = [mask_no_reading(column, notes) for column in table.columns]
    time, columns, unfiltered = resample(recording, settings)
    columns = _derived(columns, unfiltered, settings, notes)
    earlier = list(recording.metadata.get("processing", ()))
    metadata = {**recording.metadata, **clock_start(recording), "processing": earlier + notes}
    metadata["time_source"] = recording.time_source
    run = make_run(
        time,
        {column.name: column.values for column in columns},
        name=recording.name,
        units={column.name: column.unit for column in columns},
        roles={column.name: column.role for column in columns},
        metadata=metadata,
    )
    runs = cut_to_burns(run, settings) if settings.burn else [run]
    for piece in runs:
        if done := piece.attrs["processing"][len(earlier) :]:
            log.info("%s: %s", piece.attrs["name"], "; ".join(done))
    return runs


def _derived(
    columns: list[Column], unfiltered: dict[str, np.ndarray], settings: Settings, notes: list[str]
) -> list[Column]:
    """The channels to keep, derived ones included, and what the filter against aliasing removed from each."""
    recorded = [column for column in columns if not column.name.endswith(REMOVED)]
    if len(recorded) < len(columns) and (unfiltered or settings.channels):
        columns, unfiltered = recorded, {}  # what an earlier filter removed no longer fits the channels
    kept = [column for column in derive(columns, settings, notes) if is_kept(column, settings)]
    if not unfiltered:
        return kept
    plain = [replace(column, values=unfiltered.get(column.name, column.values)) for column in columns]
    sampled = {column.name: column.values for column in derive(plain, settings, [])}
    suffix = REMOVED_BY["causal" if settings.causal else "centred"]
    return kept + [
        Column(column.name + suffix, sampled[column.name] - column.values, column.unit, "truth")
        for column in kept
        if not column.text and not np.array_equal(sampled[column.name], column.values, equal_nan=True)
    ]


def clock_start(recording: Recording) -> dict[str, str]:
    """The wall-clock time of second zero, where the log tells it."""
    origin = next((table.origin for table in recording.tables if table.origin is not None), None)
    if origin is None or not 0 <= origin < 1e11:
        return {}
    start = datetime.fromtimestamp(origin, UTC).replace(tzinfo=None)
    return {"start": (start if origin > TIME_OF_DAY else start.time()).isoformat()}
