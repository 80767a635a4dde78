"""JSON lines: an object on each line. A nested key is named by its path, as in ``pump.p``."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import MAX_CHANNELS, check_channels, check_size
from lumen_id.datasets._logs._clocks._names import is_time_name, plain
from lumen_id.datasets._logs._formats._groups import as_column
from lumen_id.datasets._logs._formats._text._decoding import Text
from lumen_id.datasets._notes import count_note
from lumen_id.datasets._recording import KEY_NAME, Column, Recording, Table
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import only_unit

_UNIT_KEYS = ("unit", "units")
_LAST_LINES = 2**20  # characters that hold the last two lines


def read_json_lines(text: Text, settings: Settings) -> Recording:
    content, notes = text.whole(), []
    *before, last = content[-_LAST_LINES:].rsplit("\n", 2)
    if before and last.strip() and _record(last) is None and _record(before[-1]):
        content = content.removesuffix(last)
        notes.append("dropped 1 line that is cut off")
    try:
        table = pyarrow.json.read_json(pa.py_buffer(content.encode()))
    except pa.ArrowInvalid:  # a line that is no object, or a key whose type changes
        table = _line_by_line(content, notes)
    table = _flat(table, notes)
    if table.num_rows < 2:
        raise LumenError(
            "It appears to be one JSON document. Write it with an object for each sample on each line."
        )
    for name in [name for name in table.column_names if name.endswith("stamp.nanosec")]:  # as ROS writes time
        if (seconds := name.removesuffix("nanosec") + "sec") in table.column_names:
            stamps = _values(table[seconds]) + 1e-9 * _values(table[name])
            table = table.drop_columns([seconds, name]).append_column(seconds[:-4], pa.array(stamps))
    check_channels(table.num_columns)
    check_size(table.num_rows * table.num_columns)
    return Recording([Table(list(_columns(table)), messages=True)], notes=notes)


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line.strip().strip("[],"))
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _line_by_line(content: str, notes: list[str]) -> pa.Table:
    parsed = [_record(line) for line in content.split("\n") if line.strip(" \t[]")]
    if content.lstrip().startswith("["):  # one list of all the objects
        with suppress(ValueError):
            parsed = [record if isinstance(record, dict) else None for record in json.loads(content)]
    records = [record for record in parsed if record is not None]
    if 2 * len(records) < len(parsed):
        return pa.table({})
    notes += count_note(len(parsed) - len(records), "line", "skipped {} without a whole JSON object")
    arrays = {}
    for name, cells in pd.json_normalize(records).items():
        try:
            arrays[name] = pa.array(cells, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            arrays[name] = pa.array(cells.map(str, na_action="ignore"), pa.string(), from_pandas=True)
    return pa.table(arrays)


def _flat(table: pa.Table, notes: list[str]) -> pa.Table:
    """A column for each nested key and each entry of a list, or a row for each if the entries are samples."""
    while nested := [field for field in table.schema if pa.types.is_nested(field.type)]:
        if any(pa.types.is_struct(field.type) for field in nested):
            table = table.flatten()
            continue
        name, lists = nested[0].name, table[nested[0].name].combine_chunks()
        table = table.drop_columns(name)
        lengths = pc.unique(pc.list_value_length(lists)).drop_null().to_pylist()
        if _are_samples(lists.type.value_type) and len(nested) == 1:
            table = table.take(pc.list_parent_indices(lists)).append_column(name, lists.flatten())
        elif len(lengths) == 1 and 0 < lengths[0] <= MAX_CHANNELS:
            for index in range(lengths[0]):
                table = table.append_column(f"{name}_{index + 1}", pc.list_element(lists, index))
        else:
            notes.append(f"left out '{name}', whose lists are empty or differ in length")
    return table


def _are_samples(entries: Any) -> bool:
    """Whether a list's entries are objects with a time or a name of their own. Others count by their place."""
    return pa.types.is_struct(entries) and any(
        is_time_name(field.name) or KEY_NAME.fullmatch(plain(field.name)) or pa.types.is_string(field.type)
        for field in entries
    )


def _columns(table: pa.Table) -> Iterator[Column]:
    """``p.value`` beside ``p.unit`` is the channel ``p``, unless a name beside them says whose value it is."""
    keys = defaultdict(set)
    for parent, _, key in (name.rpartition(".") for name in table.column_names):
        keys[parent].add(key)
    for name, cells in zip(table.column_names, table.columns, strict=True):
        parent, _, key = name.rpartition(".")
        unit_key = next((unit for unit in _UNIT_KEYS if parent and keys[parent] == {"value", unit}), None)
        if unit_key is None:
            yield as_column(name, _values(cells), {})
        elif key == "value":
            unit = only_unit(parent, pc.unique(table[f"{parent}.{unit_key}"]).to_pylist())
            yield as_column(parent, _values(cells), {"units": unit})


def _values(cells: Any) -> np.ndarray:
    if pa.types.is_boolean(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.float64())
    return cells.to_numpy()
