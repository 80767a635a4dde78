"""The CSV files of oscilloscopes, which keep their settings beside the names or beside the samples."""

import re
from collections import Counter
from dataclasses import replace

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._formats._text._decoding import Text
from lumen_id.datasets._logs._formats._text._delimited import read_body, top_rows
from lumen_id.datasets._logs._formats._text._header import HEAD_ROWS, Header, Rows, is_value
from lumen_id.datasets._recording import Axis, Column, Recording, Table, tidy
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import normalise, split_header

_INCREMENT = re.compile(r"(?i)([,;\t]) *(?:increment\b|tinc *=)")
_TIME, _VALUE = 3, 4  # columns after that of Tektronix's settings


def _number(cell: str) -> float:
    if not is_value(cell):
        raise LumenError(
            f"It is an oscilloscope's file with {cell!r:.40} for its start or increment. Save it again."
        )
    return float(cell.replace(",", "."))


def _header(names: dict[int, tuple[str, str]], rows: Rows, start: int) -> Header:
    """The names and units at these columns, for rows as wide as the data's."""
    width = Counter(len(row) for row in rows[start:] if any(row)).most_common(1)
    named = [names.get(index, ("", "")) for index in range(max([max(names) + 1, *dict(width)]))]
    return Header([], [name for name, _ in named], [unit for _, unit in named], start, [])


def read_start_and_increment(text: Text, settings: Settings) -> Recording:
    """Rigol's form: ``X,CH1,Start,Increment`` over ``Sequence,Volt,-1e-3,5e-5``, or ``CH1V,t0=-1e-3,tInc=5e-5``."""
    rows, delimiter = top_rows(text, separator=_INCREMENT.findall(text.head)[0])
    top = next(index for index, row in enumerate(rows) if _INCREMENT.search(delimiter.join(row)))
    cells, below = [tidy(cell) for cell in rows[top]], [*rows[top + 1 :], []][0]
    inline = {key.strip().casefold(): value for key, is_, value in (c.partition("=") for c in cells) if is_}
    if "tinc" in inline:
        first, step = (
            _number(inline.get("t0", "0").strip().rstrip("s")),
            _number(inline["tinc"].strip().rstrip("s")),
        )
        matches = [re.fullmatch(r"(CH\d+)([AVW])", cell) for cell in cells]
        names = [(m[1], m[2]) if m else split_header(cell) for m, cell in zip(matches, cells, strict=True)]
        names = [name for name, cell in zip(names, cells, strict=True) if cell and "=" not in cell]
    else:
        count = [cell.casefold() for cell in cells].index("start")
        below += [""] * len(cells)
        first, step = map(_number, below[count : count + 2])
        names = [
            (name, unit or normalise(low))
            for (name, unit), low in zip(map(split_header, cells[:count]), below, strict=False)
        ]
    header = _header(dict(enumerate(names)), rows, top + (1 if "tinc" in inline else 2))
    recording = read_body(text, header, rows, delimiter, settings)
    table, source = recording.tables[0], "the oscilloscope's start and increment"
    table.axis = Axis(source, step=step, first=first)
    if names[0][0].casefold() == "x" or names[0][1] == "Sequence":  # each sample's number
        table.axis = Axis(source, stamps=Column("X", first + step * table.columns.pop(0).values, "s"))
    return recording


def read_side_header(text: Text, settings: Settings) -> Recording:
    """Tektronix's form: three columns of settings, then time and value, and all that again for each channel."""
    rows, delimiter = top_rows(text, separator=re.findall(r'Sample Interval"?([,;\t])', text.head)[0])
    starts = sorted(
        {index for row in rows for index, cell in enumerate(row) if cell.strip() == "Sample Interval"}
    )
    names = {}
    for number, start in enumerate(starts, 1):
        details = {row[start].strip(): tidy(row[start + 1]) for row in rows if len(row) > start + 1}
        names[start + _TIME] = "time", normalise(details.get("Horizontal Units") or "s")
        names[start + _VALUE] = (
            details.get("Source") or f"CH{number}",
            normalise(details.get("Vertical Units", "")),
        )
    rows = [[cell if index in names else "" for index, cell in enumerate(row)] for row in rows]
    head = "\n".join([*map(delimiter.join, rows), *text.head.split("\n", HEAD_ROWS)[HEAD_ROWS:]])
    recording = read_body(replace(text, head=head), _header(names, rows, 0), rows, delimiter, settings)
    columns = recording.tables[0].columns
    recording.tables = [
        Table([channel], axis=Axis("the oscilloscope's time column", stamps=time))
        for time, channel in zip(columns[::2], columns[1::2], strict=False)
    ]
    return recording
