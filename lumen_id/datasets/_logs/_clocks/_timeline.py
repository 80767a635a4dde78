"""From a log as read to its runs as recorded: each with clocks that only go forward."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._clocks._choice import no_clock, with_clocks
from lumen_id.datasets._recording import Column, Recording, Table, counted, tidy, unused
from lumen_id.datasets._run import decode_labels, encode_labels
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._stamps import typical_step

_STRAY = 3  # at most this many rows in a row are taken for corrupt stamps


def split_runs(log: Recording, settings: Settings) -> list[Recording]:
    """Find the clocks, drop rows with corrupt stamps, and start a run wherever the clock restarts."""
    runs = []
    notes = list(log.notes)
    for key in dict.fromkeys(table.run for table in log.tables):
        tables = _timed([table for table in log.tables if table.run == key], settings, notes)
        _finish_columns(tables, notes)
        name = f"{log.name}_{key}" if key else log.name
        parts = _by_run_column(tables[0]) if len(tables) == 1 else None
        for part_name, part in parts or [(name, tables)]:
            pieces = [_forward(table, notes) for table in part]
            if len({len(found) for found in pieces}) > 1:
                raise LumenError("Only some of its clocks restart. Split the log there, or export it again.")
            for number, together in enumerate(zip(*pieces, strict=True), 1):
                label = f"{part_name}_{number}" if len(pieces[0]) > 1 else part_name
                runs.append(Recording(common_origin(list(together)), dict(log.metadata), name=label))
    for run in runs:
        run.notes = list(dict.fromkeys(notes))
    return runs


def common_origin(tables: list[Table]) -> list[Table]:
    """The tables, with all absolute clocks counting from the earliest origin."""
    origin = min((table.origin for table in tables if table.origin is not None), default=None)
    return [
        table
        if table.origin is None or origin is None or table.origin == origin
        else replace(table, time=table.time + round(table.origin - origin, 6), origin=origin)
        for table in tables
    ]


def _timed(tables: list[Table], settings: Settings, notes: list[str]) -> list[Table]:
    """Give every table a clock: its own, the only one of its length, or one from the stated rate."""
    wanted = (settings.time or "").casefold()
    holders = [table for table in tables if any(column.name.casefold() == wanted for column in table.columns)]
    unnamed = replace(settings, time=None)
    found = [
        part
        for table in tables
        for part in with_clocks(
            table, settings if not holders or any(table is t for t in holders) else unnamed, notes
        )
    ]
    timed = [table for table in found if table.time is not None]
    untimed = sorted((table for table in found if table.time is None), key=len, reverse=True)
    rate = settings.recorded_rate or (None if timed else settings.rate)
    for table in untimed:
        partners = [other for other in timed if len(other) == len(table)]
        if partners and all(
            np.array_equal(other.time, partners[0].time, equal_nan=True) for other in partners
        ):
            partners[0].columns = partners[0].columns + table.columns
        elif rate and len(table) > 0.9 * len(untimed[0]):
            starts = np.zeros(len(table), int)
            breaks = [row for row in table.breaks if row < len(table)]
            starts[breaks] = breaks
            timed.append(replace(table, time=(np.arange(len(table)) - np.maximum.accumulate(starts)) / rate))
            notes.append(f"no time column: sampled at {rate:g} Hz, as stated")
        elif not timed:
            raise no_clock(table)
        else:
            notes.append(
                f"left out {', '.join(repr(column.name) for column in table.columns)}: no time is known"
            )
    timed = [table for table in timed if table.columns]
    if not timed:
        raise LumenError("It has a time column but no channel. Check its separator and its export.")
    return timed


def _finish_columns(tables: list[Table], notes: list[str]) -> None:
    """Make names unique, text plain, and every unusable number NaN."""
    taken = {"time"}
    for table in tables:
        table.columns = [replace(column) for column in table.columns]
        for column in table.columns:
            if (name := unused(column.name, taken)) != column.name:
                notes.append(f"renamed another '{column.name}' to '{name}'")
            column.name = name
            taken.add(name)
            if column.text or column.values.dtype.kind == "M":
                column.values = _labels(column)
            elif count := int(np.isinf(column.values).sum()):
                notes.append(f"{counted(count, 'infinite value')} of '{name}' read as missing")
                column.values = np.where(np.isinf(column.values), np.nan, column.values)


def _labels(column: Column) -> np.ndarray:
    if isinstance(column.values, np.ndarray):
        codes, labels = encode_labels(column.values)
    else:
        coded = column.values.combine_chunks().dictionary_encode()
        codes, labels = coded.indices.fill_null(-1).to_numpy(), coded.dictionary.to_pylist()
    return decode_labels(codes, [tidy(label) for label in labels])


def _by_run_column(table: Table) -> list[tuple[str, list[Table]]] | None:
    """The runs that a ``run`` column names, if each value makes one stretch of rows."""
    column = next((c for c in table.columns if c.name.casefold() == "run" and not c.declared_role), None)
    if column is None:
        return None
    codes, labels = encode_labels(column.values)
    starts = np.flatnonzero(np.diff(codes)) + 1
    restarts = len(starts) and (table.time[starts] <= table.time[starts - 1]).all()
    if len(starts) + 1 != len(labels) or not (column.text or restarts) or len(table.columns) == 1:
        return None
    names = labels if column.text else [f"run_{float(label):g}" for label in labels]
    rest = replace(table, columns=[other for other in table.columns if other is not column])
    edges = pairwise([0, *starts, len(table)])
    return [(name, [rest.take(slice(*rows))]) for name, rows in zip(names, edges, strict=True)]


def _forward(table: Table, notes: list[str]) -> list[Table]:
    """The stretches of a table in which time never goes back."""
    if unreadable := int((~np.isfinite(table.time)).sum()):
        table = table.take(np.isfinite(table.time))
        notes.append(f"dropped {counted(unreadable, 'row')} without a readable time")
    if not len(table):
        raise LumenError("None of its time stamps can be read. Name the time column with --time.")
    steps = np.diff(table.time)
    if (steps < 0).sum() > 4 * (steps > 0).sum():
        table = table.take(slice(None, None, -1))
        notes.append("reversed the rows, which ran from last to first")
    step = typical_step(table.time)
    corrupt = _corrupt(table.time, step)
    table = table.take(~corrupt) if corrupt.any() else table
    steps = np.diff(table.time)
    # A step back by a few samples is a late row, unless it goes back to where the clock started.
    restart = (steps < -5 * step) | ((steps < -1.5 * step) & (table.time[1:] <= table.time[0]))
    pause = steps > step * max(10 * len(table), 1000)
    if restart.sum() > max(3, len(table) / 5):
        raise LumenError(
            "Its time column keeps going back. Sort the rows, or name another column with --time."
        )
    pieces = [
        table.take(slice(*rows)) for rows in pairwise([0, *np.flatnonzero(restart | pause) + 1, len(table)])
    ]
    kept = [piece for piece in pieces if len(piece) > _STRAY] or [max(pieces, key=len)]
    if dropped := int(corrupt.sum()) + len(table) - sum(map(len, kept)):
        notes.append(f"dropped {counted(dropped, 'row')} with a corrupt time stamp")
    if len(kept) > 1:
        notes.append(f"split into {len(kept)} runs where the clock restarts or pauses for long")
    if late := sum(int((np.diff(piece.time) < 0).sum()) for piece in kept):
        notes.append(f"sorted {counted(late, 'row')} that came out of order")
        kept = [piece.take(np.argsort(piece.time, kind="stable")) for piece in kept]
    kept[0].dropped = dropped
    return kept


def _corrupt(time: np.ndarray, step: float) -> np.ndarray:
    """The rows whose stamps jump away, where the clock carries on right after them."""
    corrupt = np.zeros(len(time), bool)
    for row in np.flatnonzero(np.diff(time) < -5 * step):
        for count in range(1, _STRAY + 1):
            if row + count + 1 < len(time) and time[row + count + 1] >= time[row]:
                corrupt[row + 1 : row + count + 1] = True
                break
            if row >= count and time[row - count] <= time[row + 1]:
                corrupt[row - count + 1 : row + 1] = True
                break
    return corrupt
