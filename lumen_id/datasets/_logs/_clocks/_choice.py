"""The one place that decides a log's time axis. The evidence ranks in this order:

1. What the user says: the time column, its unit, or the rate at which the log was recorded.
2. What the format declares.
3. A column that behaves like time, or such a vector of the same length elsewhere in the file.
4. A sample rate that the file spells out in a remark or a free attribute.
5. The rate that was asked for, which is then taken for the log's own.

A symbol such as ``fs`` or ``dt`` and LabVIEW's placeholder decide nothing.
"""

from dataclasses import replace

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._clocks._columns import (
    agree,
    as_reference,
    candidates,
    holds_stamps,
    is_clock,
    likeliest_clock,
    rises,
    split_at_clocks,
    timed_by_column,
)
from lumen_id.datasets._logs._clocks._names import says_time
from lumen_id.datasets._recording import Axis, Column, Table
from lumen_id.datasets._resampling._stamps import to_seconds, typical_step
from lumen_id.datasets._run import matching, pick
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import SECONDS, normalise, split_header

_SAME_RATE = 0.01  # relative; stamps are rounded and crystals drift
_ALIKE = 0.9  # arrays of at least this share of the longest were recorded with it
_SIGNAL = 0.1  # and those of less than this share are settings, not signals


def set_clocks(tables: list[Table], settings: Settings, notes: list[str]) -> list[Table]:
    """The tables that have channels and a time, with that time and its source set."""
    named = {id(table): _named_column(table, settings) for table in tables}
    if settings.time and not any(named.values()):
        if not any(map(_is_declared, tables)):
            pick(split_header(settings.time)[0], [c.name for t in tables for c in t.columns], "it", "column")
        notes.append(f"has no column '{settings.time}', so the time is the one that its format declares")
    told = {len(table) for table in tables if named[id(table)]}
    sure = {id(table): len(table) for table in tables if len(tables) > 1 and _has_sure_clock(table)}
    overruled = _overruled(tables, settings)
    unnamed, found = replace(settings, time=None), []
    for table in tables:
        parts = [table] if _is_declared(table) else split_at_clocks(table)
        if (column := named[id(table)]) and len(parts) == 1:
            found.append(_by_named_column(table, column, settings, notes))
        elif len(table) in overruled:
            found += [_by_recorded_rate(part, unnamed, notes) for part in parts]
        elif len(table) in told and table.axis and not table.axis.stamps and len(parts) == 1:
            found.append(replace(table, axis=None))  # it joins the table that has the named column
        elif len(table) in sure.values() and id(table) not in sure:
            found.append(table)  # a doubtful clock yields to a sure one of its length
        else:
            found += [_by_own_evidence(part, unnamed, notes) for part in parts]
    timed = _with_the_rest(found, settings, notes)
    if not any(table.columns for table in timed):
        raise LumenError("It has a time column but no channel. Check its separator and its export.")
    return [table for table in timed if table.columns]


def _is_declared(table: Table) -> bool:
    return table.axis is not None and table.axis.standing == "declared"


def _has_sure_clock(table: Table) -> bool:
    return _is_declared(table) or any(is_clock(column) or column.name == "t" for column in candidates(table))


def _named_column(table: Table, settings: Settings) -> Column | None:
    columns = [*([table.axis.stamps] if table.axis and table.axis.stamps else []), *table.columns]
    names = [column.name for column in columns]
    for name in (settings.time, split_header(settings.time)[0]) if settings.time else ():
        if matching(name, names):
            return columns[names.index(pick(name, list(dict.fromkeys(names)), "it", "column"))]
    return None


def _by_named_column(table: Table, column: Column, settings: Settings, notes: list[str]) -> Table:
    if table.axis and table.axis.stamps:
        if column is table.axis.stamps:
            return _by_axis(table, table.axis, settings)
        notes.append(f"left out the second clock '{table.axis.stamps.name}'")
    return timed_by_column(table, column, settings, notes)


def _overruled(tables: list[Table], settings: Settings) -> set[int]:
    """The lengths of the tables whose own clocks yield to the recorded rate: none, if others need it."""
    if not settings.recorded_rate or settings.time:
        return set()
    lengths = {len(table) for table in tables}
    clocked = {len(table) for table in tables if _is_declared(table) or candidates(table)}
    if clocked and any(length > _SIGNAL * max(lengths) for length in lengths - clocked):
        return set()
    return {length for length in lengths if length > _ALIKE * max(lengths)}


def _by_recorded_rate(table: Table, settings: Settings, notes: list[str]) -> Table:
    """The table with its own clock if that runs at the recorded rate, since it also shows gaps. Or with none."""
    remarks: list[str] = []
    try:
        own = _by_own_evidence(table, settings, remarks)
    except LumenError:
        own = table
    if own.time is not None and _runs_at(typical_step(own.time), settings.recorded_rate):
        notes += remarks
        return own
    clocks = list(filter(is_clock, table.columns))
    notes += [f"left out the clock '{column.name}', since the recorded rate is given" for column in clocks]
    if table.axis and _is_declared(table):
        notes.append(f"did not use {table.axis.source}, since the recorded rate is given")
    axis = table.axis and replace(table.axis, standing="placeholder")
    return replace(table, columns=[column for column in table.columns if column not in clocks], axis=axis)


def _runs_at(step: float, rate: float | None) -> bool:
    return rate is not None and abs(step * rate - 1) < _SAME_RATE


def _by_own_evidence(table: Table, settings: Settings, notes: list[str]) -> Table:
    if table.axis is None or not _is_declared(table):
        return timed_by_column(table, None, settings, notes)
    timed, kept = _by_axis(table, table.axis, settings), []
    for column in table.columns:
        if column.declared_role or not (holds_stamps(column) or (says_time(column.name) and rises(column))):
            kept.append(column)
            continue
        if not table.axis.stamps and _contradicts(column, timed.time, settings):
            rate = 1 / typical_step(timed.time)
            raise LumenError(
                f"By {table.axis.source} it was recorded at {rate:.9g} Hz, but the channel '{column.name}' "
                f"disagrees. Choose with --recorded-rate {rate:.9g} or --time '{column.name}'."
            )
        if holds_stamps(column) or column.name == "time":
            notes.append(f"left out the second clock '{column.name}'")
        else:
            kept.append(as_reference(column))
    return replace(timed, columns=kept)


def _contradicts(column: Column, time: np.ndarray, settings: Settings) -> bool:
    """Whether a channel runs like a clock, but agrees with this time in no unit that it may have."""
    if not holds_stamps(column):
        scales = [SECONDS[column.unit]] if column.unit in SECONDS else SECONDS.values()
        return not any(agree(time, column.values * scale) for scale in scales)
    seconds = to_seconds(column, settings)[0]
    return bool(np.isfinite(typical_step(seconds))) and not agree(time, seconds)


def _by_axis(table: Table, axis: Axis, settings: Settings) -> Table:
    if axis.stamps:
        time, origin = to_seconds(axis.stamps, settings)
        if len(time) > 1 and not np.fmax.reduce(time) > np.fmin.reduce(time):
            raise LumenError(f"Its time, {axis.source}, stands still. Export a recording or a transient.")
        origin = axis.origin if origin is None else origin
        return replace(table, time=time, origin=origin, time_source=axis.source)
    unit = normalise(settings.time_unit or axis.unit)
    if unit not in SECONDS:
        raise LumenError(
            f"Its x axis is in {unit}, so it is not a recording over time. If it is one, name the true unit "
            "with --time-unit."
        )
    if not 0 < axis.step < np.inf:
        raise LumenError(
            f"It has a step of {axis.step} in {axis.source}. Give its rate with --recorded-rate HZ."
        )
    time = axis.first * SECONDS[unit] + axis.step * SECONDS[unit] * np.arange(len(table))
    return replace(table, time=time, origin=axis.origin, time_source=f"{axis.source}, {axis.step:.9g} {unit}")


def _with_the_rest(tables: list[Table], settings: Settings, notes: list[str]) -> list[Table]:
    """Give those without a clock the only one of their length, a stated step, or the given rate."""
    timed = [table for table in tables if table.time is not None]
    rest = []
    for table in sorted((t for t in tables if t.time is None and t.columns), key=len, reverse=True):
        partners = [other for other in timed if len(other) == len(table)]
        clear = partners and all(np.array_equal(p.time, partners[0].time, equal_nan=True) for p in partners)
        stated = _stated(table.axis, settings)
        if clear and not (stated and partners[0].columns):
            partners[0].columns = partners[0].columns + table.columns
        elif stated:
            timed.append(_by_axis(table, stated, settings))
            if stated.step == 1 and not settings.time_unit:
                notes.append(
                    f"took the step of 1 s from {stated.source}; if that is only a default, pass --recorded-rate"
                )
        else:
            rest.append(table)
    rate = settings.recorded_rate or (None if timed else settings.rate)
    if rest and not (rate or timed):
        raise _no_clock(rest[0])
    for table in rest:
        if rate and len(table) > _ALIKE * len(rest[0]):
            timed.append(_by_rate(table, rate, settings, notes))
        else:
            notes.append(
                f"left out {', '.join(repr(column.name) for column in table.columns)}: no time is known"
            )
    return timed


def _stated(axis: Axis | None, settings: Settings) -> Axis | None:
    """The step that the file spells out, unless the user says otherwise. Nobody resamples 1 Hz upwards."""
    if axis is None or axis.standing != "stated" or settings.recorded_rate:
        return None
    return None if axis.step == 1 and (settings.rate or 0) > 1 else axis


def _by_rate(table: Table, rate: float, settings: Settings, notes: list[str]) -> Table:
    axis = table.axis
    if axis and axis.standing == "symbol" and not settings.recorded_rate and not _runs_at(axis.step, rate):
        raise LumenError(
            f"It was recorded at {rate:g} Hz, or by {axis.source} at {1 / axis.step:.9g} Hz. Say which, with "
            f"--recorded-rate {rate:g} or --recorded-rate {1 / axis.step:.9g}."
        )
    starts = np.zeros(len(table), int)
    breaks = [row for row in table.breaks if row < len(table)]
    starts[breaks] = breaks
    notes.append(f"no time column: sampled at {rate:g} Hz, as stated")
    time = (np.arange(len(table)) - np.maximum.accumulate(starts)) / rate
    origin = axis.origin if axis else None
    return replace(table, time=time, origin=origin, time_source=f"the rate of {rate:g} Hz, as stated")


def _no_clock(table: Table) -> LumenError:
    rising = likeliest_clock(table)
    advice = "Give its sample rate with --rate HZ"
    advice += f", or pass --time '{rising.name}' if that rising column is the time." if rising else "."
    if table.axis is None:
        return LumenError(f"It has no time column. {advice}")
    if table.axis.standing == "placeholder":
        return LumenError(
            f"It has no time column, and the 1 in {table.axis.source} is what LabVIEW writes when it knows no "
            f"rate. {advice}"
        )
    return LumenError(
        f"It has no time column. If {table.axis.source} tells its sample rate, pass --recorded-rate "
        f"{1 / table.axis.step:.9g}. If not, pass the true rate with that option."
    )
