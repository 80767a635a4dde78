"""Spreadsheets, with what their cells' formats declare: durations, percentages and merged headers."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import MAX_CELL_BYTES, check_size
from lumen_id.datasets._logs._clocks._names import is_time_name
from lumen_id.datasets._logs._formats._percent import Cells, in_ods, in_xls, in_xlsx
from lumen_id.datasets._logs._formats._text._delimited import is_sideways, read_rows, read_sideways
from lumen_id.datasets._logs._formats._text._header import HEAD_ROWS, Header, Rows, find_header, is_value
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._run import pick
from lumen_id.datasets._settings import Settings

_IN_PERCENT = re.compile(r"(?i)%|pct|percent|prozent")
_FIRST_YEAR = 1904  # a workbook counts its days from 1900 or 1904


class _Seconds(str):
    """A duration, in seconds whatever its column's header says."""


class _Fraction(str):
    """A number that the sheet shows times 100, with a percent sign."""


def _percent_finder(path: Path) -> Callable[[Path, str], Cells]:
    """The finder for this kind of workbook, once it is known to fit in memory."""
    if not zipfile.is_zipfile(path):
        return in_xls
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_CELL_BYTES:
            raise LumenError(f"It unpacks to over {MAX_CELL_BYTES >> 20} MB. Save it as CSV.")
        if "xl/workbook.bin" in archive.namelist():
            raise LumenError("It is a binary Excel workbook (.xlsb). Save it as .xlsx or CSV.")
        return in_ods if "content.xml" in archive.namelist() else in_xlsx


def read_workbook(path: Path, settings: Settings) -> Recording:
    """Read the sheet that holds a log. Several with the same columns are a run each."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    percentages = _percent_finder(path)
    merges = percentages is not in_ods
    sheets, errors = {}, {}
    with path.open("rb") as raw, CalamineWorkbook.from_filelike(raw) as book:
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        names = [pick(settings.sheet, names, "it", "sheet")] if settings.sheet else names
        for name in names:
            try:
                cells = book.get_sheet_by_name(name, load_merged_cells=merges)
                rows = _rows(cells, percentages(path, name), merges)
                if is_sideways(rows[:HEAD_ROWS], settings):
                    sheets[name] = read_sideways(rows, settings, _read_formatted)
                else:
                    sheets[name] = _read_formatted(rows, find_header(rows[:HEAD_ROWS]), settings)
            except LumenError as error:
                errors[name] = error
    if not sheets:
        raise next(iter(errors.values()))
    logs = {name: sheet for name, sheet in sheets.items() if any(map(is_time_name, sheet.names))} or sheets
    longest = max(len(sheet.tables[0]) for sheet in logs.values())
    logs = {name: sheet for name, sheet in logs.items() if len(sheet.tables[0]) >= min(longest, 5)}
    if len({frozenset(sheet.names) for sheet in logs.values()}) > 1:
        raise LumenError(
            f"Its sheets {' and '.join(map(repr, logs))} all hold data. Choose one with --sheet."
        )
    tables = [replace(sheet.tables[0], run=name if len(logs) > 1 else "") for name, sheet in logs.items()]
    notes = [note for sheet in logs.values() for note in sheet.notes]
    notes += [
        f"left out sheet '{name}' ({errors.get(name, 'not a log')})" for name in names if name not in logs
    ]
    return Recording(tables, notes=notes)


def _rows(sheet: Any, percentages: Cells, merges: bool) -> Rows:
    """The cells as text. The text of merged cells stands in each of them."""
    check_size(sheet.height * sheet.width)
    rows = [list(map(_spell, row)) for row in sheet.to_python()]
    if not rows:
        return rows
    top, left = sheet.start

    def text_at(row: int, column: int) -> str | None:
        inside = 0 <= row - top < len(rows) and 0 <= column - left < len(rows[0])
        return rows[row - top][column - left] if inside else None

    for row, column in percentages:
        if (text := text_at(row, column)) and re.fullmatch(r"[-+.\de]+", text) and is_value(text):
            rows[row - top][column - left] = _Fraction(text)
    for (first_row, first_column), (last_row, last_column) in sheet.merged_cell_ranges if merges else ():
        if (text := text_at(first_row, first_column)) is not None and not is_value(text):
            span = slice(first_column - left, last_column - left + 1)
            for line in rows[first_row - top : last_row - top + 1]:
                line[span] = [text] * len(line[span])
    return rows


def _read_formatted(rows: Rows, header: Header, settings: Settings) -> Recording:
    """Read a table in which the formats of the cells and the units of the header agree."""
    body = rows[header.start :]
    for index, (name, cells) in enumerate(zip(header.names, zip(*body, strict=True), strict=False)):
        kinds = set(map(type, cells))
        if _Seconds in kinds:
            header.units[index] = "s"
        elif _Fraction in kinds and _IN_PERCENT.search(header.units[index] or name):
            header.units[index] = "%"
            for row in body:
                if isinstance(row[index], _Fraction):
                    row[index] = _spell(float(Decimal(row[index]) * 100))
        elif _Fraction in kinds and not header.units[index]:
            header.units[index] = "1"
            header.notes.append(f"read the percentages of '{name}' as fractions of 1")
    return read_rows(rows, header, settings)


def _spell(cell: Any) -> str:
    """A cell as text. A number is spelled so that its decimal point cannot be mistaken."""
    if isinstance(cell, bool):
        return str(int(cell))
    if isinstance(cell, timedelta):
        return _Seconds(_spell(cell.total_seconds()))
    if isinstance(cell, date) and cell.year <= _FIRST_YEAR:  # a time of day that has run past midnight
        return str(cell).partition(" ")[2] or "00:00:00"
    if isinstance(cell, float):
        text = repr(cell)
        return text[:-2] if text.endswith(".0") else text + "0" * (text[-4:-3] == "." and "e" not in text)
    return str(cell)
