"""Tables whose rows do not hold every channel: a row for each time, name and value, or for each message."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from lumen_id.datasets._limits import check_channels
from lumen_id.datasets._logs._clocks._names import plain
from lumen_id.datasets._notes import count_note, counted
from lumen_id.datasets._recording import KEY_NAME, LABEL_NAME, Column, Table, numbers_or_text, rows_by_code
from lumen_id.datasets._units import only_unit, split_headers

# Keys that also name whole tests. A block of rows for each is then a run for each.
_ALSO_OF_TESTS = re.compile(r"(series|measurement|point|item)?(name|id|key)?")
_OF_THE_KEY = f"({KEY_NAME.pattern})?"  # as in signal_value and signal_unit
_VALUE = re.compile(
    rf"{_OF_THE_KEY}(raw|eng|scaled|numeric|float)?(values?|val)|p?v|y|reading|data|(mess)?wert|column\d+"
)
_UNIT = re.compile(rf"{_OF_THE_KEY}(eng|engineering)?units?|uom|eu|einheit")
_QUALITY = re.compile(r"(opc|data)?(quality|status)(code)?|q|flags?|validity|qualität")
_SHUFFLED = 0.3  # share of rows after which the name changes; a mode or a fault label changes far less often
_ALTERNATING = 0.9  # the same, where no header helps
_ONCE = 0.95  # share of rows whose name and time are those of no other row
_TURNS = 3  # times that each name returns


def _word(column: Column) -> str:
    return plain(column.name.rpartition(".")[2])


def by_channel(table: Table, notes: list[str]) -> list[Table]:
    """A table for each name of a long table, or for each kind of message. Any other table stays as it is."""
    if not table.from_solver and (keys := _keys(table)):
        return _by_name(table, keys, notes)
    return _by_message(table, notes) if table.messages else [table]


def _values(table: Table, keys: list[Column]) -> list[Column]:
    """The columns of measurements: those called "value", or else all with numbers."""
    others = [
        column for column in table.columns if column not in keys and not _QUALITY.fullmatch(_word(column))
    ]
    generic = [column for column in others if _VALUE.fullmatch(_word(column))]
    numeric = [column for column in others if not column.text]
    # "v", "y" and a missing name are too weak to make the other numbers unimportant.
    named = [column for column in generic if not re.fullmatch(r".|column\d+", _word(column))]
    return named or numeric


def _keys(table: Table) -> list[Column]:
    """The columns that say which channel a row belongs to."""
    keys: list[Column] = []
    for column in table.columns:
        named = bool(KEY_NAME.fullmatch(word := _word(column)))
        other_job = _UNIT.fullmatch(word) or _QUALITY.fullmatch(word) or LABEL_NAME.search(word)
        if column.declared_role or other_job or (column.text and column in _values(table, keys)):
            continue
        may_name = column.text or (named and np.all(column.values[:1000] % 1 == 0))  # text or whole numbers
        if may_name and _is_key(table, column, keys, named=named):
            keys.append(column)
    return keys


def _is_key(table: Table, column: Column, keys: list[Column], *, named: bool) -> bool:
    """Whether a column holds the channels' names, by its header, that of the values, and the order of the rows.

    A label beside measurements changes seldom. Names take turns, or else each starts the clock again.
    """
    values = _values(table, [*keys, column])
    generic = all(_VALUE.fullmatch(_word(value)) for value in values)
    if not values or 2 * (count := len(pd.unique(column.values))) > len(table):
        return False
    changes = np.flatnonzero(column.values[1:] != column.values[:-1])
    # Beside other measurements, a channel that happens to be called "value" says little.
    spelled_out = generic and not any(len(_word(value)) == 1 for value in values)
    alone = generic and all(c.text or c in values or _QUALITY.fullmatch(_word(c)) for c in table.columns)
    if not len(changes):
        return named and alone and spelled_out and column.text
    share, steps = len(changes) / (len(table) - 1), np.diff(table.time)[changes]
    taking_turns, stacked = len(changes) >= _TURNS * count, bool(np.mean(steps < 0) > 0.5)
    if not column.text:
        return share > _SHUFFLED or (generic and (taking_turns or stacked))
    if named:
        of_channels = generic or not _ALSO_OF_TESTS.fullmatch(_word(column))
        return (alone and spelled_out) or taking_turns or share > _SHUFFLED or (stacked and of_channels)
    with_units = any(other.text and _UNIT.fullmatch(_word(other)) for other in table.columns)
    if spelled_out and (with_units or (taking_turns and not _word(column).startswith("column"))):
        return True
    if share > _ALTERNATING and (generic or len(values) == 1):
        return True
    return share > _SHUFFLED and np.mean(steps == 0) > _SHUFFLED and _once_at_each_time(table, column)


def _once_at_each_time(table: Table, column: Column) -> bool:
    """Whether a column tells apart the rows that share a stamp."""
    return bool(pd.DataFrame({0: table.time, 1: column.values}).duplicated().mean() < 1 - _ONCE)


def _names(table: Table, keys: list[Column]) -> tuple[np.ndarray, list[str]]:
    """A code for each row, and the name of each code. Only keys that tell channels apart are in the name."""
    codes, names = np.zeros(len(table), np.int64), [""]
    for key in sorted(keys, key=lambda key: not key.text):
        own, labels = pd.factorize(key.values, use_na_sentinel=False)
        joint, pairs = pd.factorize(codes * len(labels) + own)
        if len(pairs) > len(names):
            spelled = [str(label) if key.text else f"{key.name}_{label:.15g}" for label in labels]
            parts = ((names[pair // len(labels)], spelled[pair % len(labels)]) for pair in pairs)
            codes, names = joint, [".".join(filter(None, part)) for part in parts]
            check_channels(len(names))
    return codes, names if names != [""] else [str(keys[-1].values[0])]


def _by_name(table: Table, keys: list[Column], notes: list[str]) -> list[Table]:
    values = _values(table, keys)
    rest = [column for column in table.columns if column not in (*keys, *values) and column.text]
    units = next((column for column in rest if _UNIT.fullmatch(_word(column))), None)
    quality = next((column for column in rest if _QUALITY.fullmatch(_word(column))), None)
    bad = np.zeros(len(table), bool)
    if quality:  # the three grades of OPC are good, uncertain and bad
        grades, words = pd.factorize(quality.values)
        bad = np.array([word.casefold().startswith(("bad", "invalid")) for word in words])[grades]
        notes += count_note(bad.sum(), "value", f"{{}} with a bad '{quality.name}' read as missing")
    codes, names = _names(table, keys)
    tables = []
    for (name, unit), rows in zip(split_headers(names), rows_by_code(codes), strict=True):
        if not name:
            notes.append(f"dropped {counted(len(rows), 'row')} without a name")
            continue
        stated = only_unit(name, pd.unique(units.values[rows])) if units else ""
        parts = [_part(column, rows, bad[rows]) for column in values]
        columns = [part for part in parts if part.text or np.isfinite(part.values).any()] or parts[:1]
        for column in columns:
            lone = len(columns) == 1 and (len(values) == 1 or _VALUE.fullmatch(_word(column)))
            if lone or not _word(column).startswith("raw"):  # the unit is that of the scaled value
                column.unit = stated or unit or column.unit
            column.name = name if lone else f"{name}.{column.name}"
        tables.append(replace(table, columns=columns, time=table.time[rows], breaks=[]))
    notes.append(f"made a channel of each name in {' and '.join(repr(key.name) for key in keys)}")
    if left := [repr(c.name) for c in table.columns if c not in (*keys, *values, units, quality)]:
        notes.append(f"left out {', '.join(left)}, beside the names and values")
    return tables


def _part(column: Column, rows: np.ndarray, bad: np.ndarray) -> Column:
    """One name's values. A column that mixes numbers and words holds measurements and states."""
    values = column.values[rows]
    if column.words is not None and not np.isfinite(values).any():
        values = column.words.take(rows).fill_null("").to_numpy()
    if values.dtype.kind != "f":
        values = numbers_or_text(values)
    if bad.any():
        values = np.where(bad, np.nan if values.dtype.kind == "f" else "", values)
    words = column.words.take(rows) if column.words is not None and values.dtype.kind == "f" else None
    return Column(column.name, values, column.unit, words=words)


def _by_message(table: Table, notes: list[str]) -> list[Table]:
    """Where each row holds only some channels, each channel keeps the times of its own rows."""
    present = {c: c.values != "" if c.text else np.isfinite(c.values) for c in table.columns}
    timed = np.isfinite(table.time)
    untimed = [column for column, rows in present.items() if rows.any() and not (rows & timed).any()]
    if 0 < len(untimed) < len(present):  # such as the details in a first line
        notes.append(f"left out {', '.join(repr(column.name) for column in untimed)}: no time is known")
        present = {column: rows for column, rows in present.items() if column not in untimed}
    if any(rows[timed].all() and not column.text for column, rows in present.items()):
        return [replace(table, columns=list(present))]
    return [
        replace(table, columns=[column]).take(rows if rows.any() else slice(None))
        for column, rows in present.items()
    ]
