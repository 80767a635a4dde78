"""The CSV files of oscilloscopes, which keep their settings beside the names or beside the samples."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import zip_longest

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._formats._text._decoding import Text
from lumen_id.datasets._logs._formats._text._delimited import read_body, top_rows
from lumen_id.datasets._logs._formats._text._header import HEAD_ROWS, Header, Rows, is_value
from lumen_id.datasets._recording import Axis, Column, Recording, Table, tidy
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import SECONDS, normalise, split_header

_INCREMENT = re.compile(r"(?i)([,;\t]) *(?:increment\b|tinc *=)")
_START_AND_INCREMENT = r"(?i)^(?=.*[,;\t] *start\b).*[,;\t] *increment\b.*\n[a-z]|[,;\t] *tinc *="
_X_AXIS = r"^x-axis([,;\t]).*\nsecond\1"
_TIME, _VALUE = 3, 4  # columns after that of Tektronix's settings


def _seconds(cell: str, unit: str = "") -> float:
    """A start or an increment, in the unit that follows it, or else in that of its header."""
    number = cell.strip().rstrip("mnuµμs ")
    unit = normalise(cell.strip()[len(number) :]) or unit or "s"
    if not is_value(number) or unit not in SECONDS:
        raise LumenError(
            f"It is an oscilloscope's file with {cell!r:.40} {unit} for its start or increment. Save it again."
        )
    return float(number.replace(",", ".")) * SECONDS[unit]


def _header(names: dict[int, tuple[str, str]], rows: Rows, start: int) -> Header:
    """The names and units at these columns, for rows as wide as the data's."""
    width = Counter(len(row) for row in rows[start:] if any(row)).most_common(1)
    named = [names.get(index, ("", "")) for index in range(max([max(names) + 1, *dict(width)]))]
    return Header([], [name for name, _ in named], [unit for _, unit in named], start, [])


def _read_start_and_increment(text: Text, settings: Settings) -> Recording:
    """Rigol's form: ``X,CH1,Start,Increment`` over ``Sequence,Volt,-1e-3,5e-5``, or ``CH1V,t0=-1e-3,tInc=5e-5``."""
    rows, delimiter = top_rows(text, separator=_INCREMENT.findall(text.head)[0])
    top = next(index for index, row in enumerate(rows) if _INCREMENT.search(delimiter.join(row)))
    cells, below = [tidy(cell) for cell in rows[top]], [*rows[top + 1 :], []][0]
    inline = {key.strip().casefold(): value for key, is_, value in (c.partition("=") for c in cells) if is_}
    if "tinc" in inline:
        first, step = _seconds(inline.get("t0", "0")), _seconds(inline["tinc"])
        matches = [re.fullmatch(r"(CH\d+)([AVW])", cell) for cell in cells]
        names = [(m[1], m[2]) if m else split_header(cell) for m, cell in zip(matches, cells, strict=True)]
        names = [name for name, cell in zip(names, cells, strict=True) if cell and "=" not in cell]
    else:
        headers = zip(map(split_header, cells), [*below, *[""] * len(cells)], strict=False)
        entries = [(name, unit, low) for (name, unit), low in headers]
        keys = [name.casefold() for name, _, _ in entries]
        places = keys.index("start"), keys.index("increment")
        first, step = (_seconds(entries[place][2], entries[place][1]) for place in places)
        names = [(name, unit or normalise(low)) for name, unit, low in entries[: min(places)]]
    header = _header(dict(enumerate(names)), rows, top + (1 if "tinc" in inline else 2))
    recording = read_body(text, header, rows, delimiter, settings)
    table, source = recording.tables[0], "the oscilloscope's start and increment"
    table.axis = Axis(source, step=step, first=first)
    if names[0][0].casefold() == "x" or names[0][1] == "Sequence":
        x = table.columns.pop(0).values  # each sample's number, or else its time
        table.axis = Axis(source, stamps=Column("X", x if (x % 1 > 0).any() else first + step * x, "s"))
    return recording


def _read_x_axis(text: Text, settings: Settings) -> Recording:
    """Keysight's form, in which channels are numbers: ``x-axis,1,2`` over ``second,Volt,Volt``."""
    rows, delimiter = top_rows(text, separator=re.findall(_X_AXIS, text.head, re.MULTILINE)[0])
    top = next(index for index, row in enumerate(rows) if row[0] == "x-axis")
    names = ["time", *("CH" * cell.isdigit() + cell for cell in map(tidy, rows[top][1:]))]
    named = zip_longest(names, map(normalise, rows[top + 1]), fillvalue="")
    return read_body(text, _header(dict(enumerate(named)), rows, top + 2), rows, delimiter, settings)


def _read_tagged_header(text: Text, settings: Settings) -> Recording:
    """Yokogawa's form: a tag such as ``HResolution`` before each row of settings, and none before the samples."""
    rows, delimiter = top_rows(text, separator=",")
    tagged = {index: list(map(tidy, row)) for index, row in enumerate(rows) if row[0][:1].isalpha()}
    tags = defaultdict(lambda: [""], {row[0]: ["", *row[1:]] for row in tagged.values()})
    first, step, unit = ({*tags[tag]} - {""} for tag in ("HOffset", "HResolution", "HUnit"))
    if len(step) != 1 or len(first) > 1:
        raise LumenError("Its traces have different time axes. Save each in a file of its own.")
    named = zip_longest(tags["TraceName"], map(normalise, tags["VUnit"]), fillvalue="")
    header = _header(dict(enumerate(named)), rows, max(tagged) + 1)
    recording = read_body(text, header, rows, delimiter, settings)
    first_s, step_s = (
        _seconds(min(cells, default="0"), normalise(min(unit, default=""))) for cells in (first, step)
    )
    recording.tables[0].axis = Axis("the oscilloscope's HResolution", step=step_s, first=first_s)
    return recording


def _read_side_header(text: Text, settings: Settings) -> Recording:
    """Tektronix's form: three columns of settings, then time and value, and all that again for each channel."""
    rows, delimiter = top_rows(text, separator=re.findall(r'Sample Interval"?([,;\t])', text.head)[0])
    starts = sorted(
        {index for row in rows for index, cell in enumerate(row) if cell.strip() == "Sample Interval"}
    )
    names = {}
    for number, start in enumerate(starts, 1):
        details = {row[start].strip(): tidy(row[start + 1]) for row in rows if len(row) > start + 1}
        names[start + _TIME] = "time", normalise(details.get("Horizontal Units") or "s")
        unit = normalise(details.get("Vertical Units", ""))
        names[start + _VALUE] = details.get("Source") or f"CH{number}", unit
    rows = [[cell if index in names else "" for index, cell in enumerate(row)] for row in rows]
    head = "\n".join([*map(delimiter.join, rows), *text.head.split("\n", HEAD_ROWS)[HEAD_ROWS:]])
    recording = read_body(replace(text, head=head), _header(names, rows, 0), rows, delimiter, settings)
    columns = recording.tables[0].columns
    recording.tables = [
        Table([channel], axis=Axis("the oscilloscope's time column", stamps=time))
        for time, channel in zip(columns[::2], columns[1::2], strict=False)
    ]
    return recording


SCOPE_READERS = {  # by what their first lines show
    _START_AND_INCREMENT: _read_start_and_increment,
    _X_AXIS: _read_x_axis,
    r'^"?HResolution *"?,(.*\n)+?,': _read_tagged_header,
    r'^"?Sample Interval"?([,;\t])[^,;\t\n]*\1[^,;\t\d\n]*\1 *[-+.\d][^,;\t\n]*\1 *[-+.\d]': _read_side_header,
}
