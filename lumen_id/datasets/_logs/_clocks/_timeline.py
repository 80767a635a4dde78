"""From a log as read to its runs as recorded: each with clocks that only go forward."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._clocks._choice import set_clocks
from lumen_id.datasets._logs._clocks._long import by_channel
from lumen_id.datasets._notes import as_missing, count_note, counted
from lumen_id.datasets._recording import Recording, Table, encode_text, tidy, unused
from lumen_id.datasets._resampling._resample import is_uniform
from lumen_id.datasets._resampling._stamps import typical_step
from lumen_id.datasets._run import decode_labels, encode_labels
from lumen_id.datasets._settings import Settings

_STRAY = 3  # at most this many rows in a row are taken for corrupt stamps


def split_runs(log: Recording, settings: Settings) -> list[Recording]:
    """Find the clocks, drop rows with corrupt stamps, and start a run wherever the clock restarts."""
    runs = []
    notes = list(log.notes)
    for key in dict.fromkeys(table.run for table in log.tables):
        timed = set_clocks([table for table in log.tables if table.run == key], settings, notes)
        tables = list(map(_with_plain_text, timed))
        name = f"{log.name}_{key}" if key else log.name
        parts = _by_run_column(tables[0]) if len(tables) == 1 else None
        for part_name, part in parts or [(name, tables)]:
            part = _joined([found for table in part for found in by_channel(table, notes)])
            _finish_columns(part, notes)
            stretches = _stretches(part, notes)
            for number, together in enumerate(stretches, 1):
                label = f"{part_name}_{number}" if len(stretches) > 1 else part_name
                runs.append(Recording(common_origin(together), dict(log.metadata), name=label))
    for run in runs:
        run.notes = list(dict.fromkeys(notes))
    return runs


def _stretches(tables: list[Table], notes: list[str]) -> list[list[Table]]:
    """The tables of each run. A pause that only some of them make is a gap in those."""
    for pauses in (True, False):
        remarks: list[str] = []
        pieces = [_forward(table, remarks, pauses=pauses) for table in tables]
        if len({len(found) for found in pieces}) == 1:
            notes += remarks
            return [list(together) for together in zip(*pieces, strict=True)]
    raise LumenError("Only some of its clocks restart. Split the log there, or export it again.")


def _joined(tables: list[Table]) -> list[Table]:
    """One table for those that have the same clock."""
    alike: dict[tuple[Any, ...], list[Table]] = {}
    joined = []
    for table in tables:
        others = alike.setdefault((len(table), table.origin, table.time[[0, -1]].tobytes()), [])
        for other in others:
            if np.array_equal(other.time, table.time, equal_nan=True):
                other.columns = other.columns + table.columns
                break
        else:
            others.append(table)
            joined.append(table)
    return joined


def common_origin(tables: list[Table]) -> list[Table]:
    """The tables, with all absolute clocks counting from the earliest origin."""
    origin = min((table.origin for table in tables if table.origin is not None), default=None)
    return [
        table
        if table.origin is None or origin is None or table.origin == origin
        else replace(table, time=table.time + round(table.origin - origin, 6), origin=origin)
        for table in tables
    ]


def _with_plain_text(table: Table) -> Table:
    """The table with its text, and any dates that are not its clock, as arrays of shared strings."""
    columns = list(table.columns)
    for index, column in enumerate(columns):
        if column.text or column.values.dtype.kind == "M":
            codes, labels = encode_text(column.values)
            columns[index] = replace(column, values=np.array([*map(tidy, labels), ""], object)[codes])
    return replace(table, columns=columns)


def _finish_columns(tables: list[Table], notes: list[str]) -> None:
    """Make names unique, and every unusable number NaN."""
    taken = {"time"}
    for table in tables:
        table.columns = [replace(column) for column in table.columns]
        for column in table.columns:
            if (name := unused(column.name, taken)) != column.name:
                notes.append(f"renamed another '{column.name}' to '{name}'")
            column.name = name
            taken.add(name)
            words = [] if column.words is None else column.words.filter(np.isnan(column.values)).drop_null()
            if len(words):
                what = f"'{name}' with text such as {words[0].as_py()[:30]!r}"
                notes.append(f"{counted(len(words), 'cell')} of {what} read as missing")
            column.words, values = None, column.values
            if column.text:
                column.values = decode_labels(*encode_labels(values))
            else:
                column.values = as_missing(values, np.isinf(values), "infinite value", f"'{name}'", notes)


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


def _forward(table: Table, notes: list[str], *, pauses: bool) -> list[Table]:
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
    if table.from_solver:
        table = _after_events(table, notes)
    step = typical_step(table.time)
    corrupt = _corrupt(table.time, step)
    table = table.take(~corrupt) if corrupt.any() else table
    steps = np.diff(table.time)
    # A step back by a few samples is a late row, unless it goes back to where the clock started.
    restart = (steps < -5 * step) | ((steps < -1.5 * step) & (table.time[1:] <= table.time[0]))
    pause = (steps > step * max(10 * len(table), 1000)) & (pauses and not table.from_solver)
    if restart.sum() > max(3, len(table) / 5):
        raise LumenError(
            "Its time column keeps going back. Sort the rows, or name another column with --time."
        )
    edges = [0, *np.flatnonzero(restart | pause) + 1, len(table)]
    pieces = [table.take(slice(*rows)) for rows in pairwise(edges)]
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


def _after_events(table: Table, notes: list[str]) -> Table:
    """A simulator's output without its extra rows: those before an event, and events between even outputs."""
    kept = np.r_[np.diff(table.time) != 0, True]
    if kept.all():
        return table
    events = np.r_[False, ~kept[:-1]] & kept
    time = table.time[kept]
    steps, usual = np.diff(time), typical_step(time)
    if len(even := steps[abs(steps / usual - 1) < 0.01]):
        turns = (table.time - time[0]) / even.mean()
        regular = kept & ~(events & (abs(turns - np.round(turns)) > 0.01))
        kept = regular if is_uniform(table.time[regular]) else kept
    notes += count_note((~kept).sum(), "extra row", "dropped {} at events, and kept the values after them")
    return table.take(kept)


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
