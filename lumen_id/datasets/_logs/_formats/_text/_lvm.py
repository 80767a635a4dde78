"""LabVIEW's measurement files: a header, then segments that may each have a header of their own."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pandas as pd

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_channels
from lumen_id.datasets._logs._formats._axes import real_start, waveform_axis
from lumen_id.datasets._logs._formats._groups import as_column
from lumen_id.datasets._logs._formats._text._decoding import Text
from lumen_id.datasets._logs._formats._text._delimited import is_cut_off
from lumen_id.datasets._recording import Axis, Column, Recording, Table, tidy
from lumen_id.datasets._resampling._stamps import YEAR_1904
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import normalise

_END = "***End_of_Header***"
_SPECIAL = re.compile(r"\*{3}Start_Special\*{3}.*?\*{3}End_Special\*{3}[^\n]*", re.DOTALL)
_TAGGED = re.compile(r"\n(?!NaN|Inf)([A-Za-z*][^\n]*)")  # a line of data starts with a number or a separator


def _unescaped(cell: str) -> str:
    r"""Separators and line ends within text are written as a backslash and two hex digits, such as \2C."""
    return tidy(re.sub(r"\\(0[9AD]|2C|3B|5C)", lambda code: chr(int(code[1], 16)), cell, flags=re.IGNORECASE))


@dataclass
class _Segment:
    """The cells of each line of its header by tag, and its lines of data."""

    tags: dict[str, list[str]]
    data: str

    def cell(self, tag: str, column: int) -> str:
        """A tag's entry for the channel in this column. It stands in the channel's own column."""
        steps = self.tags.get("Delta_X", [])
        if len(steps) > 2 and steps[2].strip() and self.tags["X_Value"].count("X_Value") > 1:
            column = (column + 1) // 2  # some writers leave no gap over the x columns
        cells = self.tags.get(tag, [])
        return _unescaped(cells[column]) if column < len(cells) else ""

    def number(self, tag: str, column: int) -> float:
        return float(self.cell(tag, column).replace(",", ".") or "nan")


def _start(date: str, time: str) -> float | None:
    try:
        hours, minutes, seconds = time.replace(",", ".").split(":")
        midnight = datetime.strptime(date, "%Y/%m/%d").replace(tzinfo=UTC).timestamp()
        return midnight + 3600 * int(hours) + 60 * int(minutes) + float(seconds)
    except ValueError:
        return None


def _segments(body: str, separator: str) -> Iterator[_Segment]:
    lines, tags = list(_TAGGED.finditer(body)), {}
    blank = re.compile(rf"\n[{separator} ]*(?=\n|\Z)")
    for line, end in zip(lines, [*(line.start() for line in lines[1:]), len(body)], strict=False):
        cells = line[1].split(separator)
        tags[cells[0]] = cells
        if (data := blank.sub("", body[line.end() : end])) and "X_Value" in tags:
            yield _Segment(dict(tags), data)


def read_lvm(text: Text, settings: Settings) -> Recording:
    content, notes = text.whole(), []
    if "***Start_Special***" in content:
        content = _SPECIAL.sub("", content)
        notes.append("left out its special blocks")
    top, _, body = content.partition(_END)
    separator = found[1] if (found := re.search(r"^Separator(.)", top, re.MULTILINE)) else "\t"
    pairs = (line.partition(separator) for line in top.split("\n")[1:] if line)
    details = {tag: _unescaped(value.strip(separator)) for tag, _, value in pairs}
    last_rows = [line.split(separator) for line in body.rsplit("\n", 60)[1:] if not line[:1].isalpha()]
    if last_rows and not body.endswith("\n") and is_cut_off(last_rows):
        body = body.rpartition("\n")[0]
        notes.append("dropped 1 row that is cut off")
    layouts: dict[tuple[tuple[str, ...], ...], list[_Segment]] = {}
    for segment in _segments(body, separator):
        key = tuple(tuple(segment.tags.get(tag, ())) for tag in ("X_Value", "Y_Unit_Label"))
        layouts.setdefault(key, []).append(segment)
    if not layouts:
        raise LumenError("It is a LabVIEW measurement file without samples. Check that its export finished.")
    tables = [table for segments in layouts.values() for table in _tables(segments, details, separator)]
    return Recording(tables, {"file_attributes": details}, notes)


def _cells(segments: list[_Segment], width: int, details: dict[str, str], separator: str) -> pd.DataFrame:
    """The numbers, and after them the comments. Only rows that have a comment have a cell for it."""
    # Before version 2 the decimal mark is not declared.
    comma = separator != "," and "," in segments[0].data[:200] + details.get("Time", "")
    cells = pd.read_csv(
        io.BytesIO("".join(segment.data for segment in segments).encode()),
        sep=separator,
        decimal=details.get("Decimal_Separator") or ("," if comma else "."),
        names=range(width + 2),
        dtype=dict.fromkeys(range(width), np.float64) | {width: "category", width + 1: "category"},
        quoting=csv.QUOTE_NONE,
    )
    if cells[width + 1].notna().any() or not cells.index.equals(pd.RangeIndex(len(cells))):
        raise LumenError(
            f"Its rows have more cells than the {width} columns that its header names. Name every column."
        )
    return cells


def _tables(segments: list[_Segment], details: dict[str, str], separator: str) -> Iterator[Table]:
    """The channels of segments with the same names, as a table for each x axis."""
    first = segments[0]
    names = list(map(_unescaped, first.tags["X_Value"]))
    while names[-1] in ("", "Comment"):
        names.pop()
    check_channels(width := len(names))
    frame, x_for_each = _cells(segments, width, details, separator), names.count("X_Value") > 1
    axes: dict[object, list[int]] = {}
    for column in (index for index, name in enumerate(names) if name != "X_Value"):
        own = tuple(segment.cell(tag, column) for segment in segments for tag in ("Samples", "X0", "Delta_X"))
        axes.setdefault(column if x_for_each else own, []).append(column)
    longest = max(axes.values(), key=lambda columns: np.nan_to_num(first.number("Samples", columns[0])))
    for columns in axes.values():
        own_x = columns[0] - 1 if x_for_each else 0
        # A single x column is that of the channel with the most samples.
        stated = details.get("X_Columns") != "No" and (x_for_each or columns is longest)
        x = frame[own_x].to_numpy() if stated and frame[own_x].notna().any() else None
        rows = np.isfinite(x) if x is not None else _rows_with_samples(segments, columns[0], longest[0])
        table = Table([], axis=_axis(segments, columns[0], x, rows, details))
        for column in columns:
            name, label = names[column] or f"column_{column}", first.cell("Y_Unit_Label", column)
            table.columns.append(as_column(name, frame[column].to_numpy()[rows], {"units": label}))
        if columns is longest and len(comments := frame[width].cat.categories):
            labels = np.array([*map(_unescaped, map(str, comments)), ""], object)
            codes = frame[width].cat.codes.to_numpy()[rows]
            table.columns.append(Column("Comment", labels[codes], "", "label"))
        if rows.any():
            yield table


def _rows_with_samples(segments: list[_Segment], column: int, longest: int) -> np.ndarray:
    """Each block that was written has as many rows as its longest channel has samples."""
    rows = []
    for segment in segments:
        own, block = segment.number("Samples", column), segment.number("Samples", longest)
        count = segment.data.count("\n")
        rows.append(np.arange(count) % block < own if own < block else np.ones(count, bool))
    return np.concatenate(rows)


def _axis(
    segments: list[_Segment], column: int, x: np.ndarray | None, rows: np.ndarray, details: dict[str, str]
) -> Axis | None:
    first = segments[0]
    if (dimension := first.cell("X_Dimension", column) or "Time") != "Time":
        raise LumenError(f"Its x axis is {dimension.lower()}, and not time. Export the recorded waveforms.")
    unit, step = normalise(first.cell("X_Unit_Label", column)) or "s", first.number("Delta_X", column)
    starts = [_start(segment.cell("Date", column), segment.cell("Time", column)) for segment in segments]
    start = starts[0] or _start(details.get("Date", ""), details.get("Time", ""))
    edges = np.cumsum([segment.data.count("\n") for segment in segments])[:-1]
    if x is not None:
        parts = [part[kept] for part, kept in zip(np.split(x, edges), np.split(rows, edges), strict=True)]
    elif np.isnan(step):
        return None
    else:
        parts = [
            np.nan_to_num(segment.number("X0", column))
            + segment.number("Delta_X", column) * np.arange(kept.sum())
            for segment, kept in zip(segments, np.split(rows, edges), strict=True)
        ]
    time = _joined(parts, starts) if unit == "s" else np.concatenate(parts)
    offset = float(time[0]) if len(time) else 0.0
    if details.get("Time_Pref") == "Absolute" and real_start(offset + YEAR_1904):
        start, time, offset = offset + YEAR_1904, np.round(time - offset, 6), 0.0
    if (x is None and len(segments) == 1) or (step == 1 and np.isin(np.diff(time), (0, 1)).all()):
        return waveform_axis("LabVIEW's Delta_X", step, offset, unit, start, first.number("Samples", column))
    source = "LabVIEW's X_Value" if x is not None else "LabVIEW's X0 and Delta_X"
    return Axis(source, stamps=Column("X_Value", time, unit), origin=real_start(start))


def _joined(parts: list[np.ndarray], starts: list[float | None]) -> np.ndarray:
    """The segments' times on one axis. One that counts anew counts from the date and time in its own header."""
    joined: list[np.ndarray] = []
    for part, start in zip(parts, starts, strict=True):
        if len(part) and joined and part[0] <= joined[-1][-1] and start and starts[0]:
            part = part - part[0] + joined[0][0] + round(start - starts[0], 6)
        joined += [part] * bool(len(part))
    return np.concatenate(joined or parts)
