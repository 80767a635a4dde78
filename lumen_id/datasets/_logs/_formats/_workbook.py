"""Spreadsheets."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import MAX_CELL_BYTES
from lumen_id.datasets._logs._clocks._choice import is_time_name
from lumen_id.datasets._logs._formats._text._cells import TableBuilder
from lumen_id.datasets._logs._formats._text._delimited import is_sideways, read_sideways
from lumen_id.datasets._logs._formats._text._header import HEAD_ROWS, find_header
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._run import pick
from lumen_id.datasets._settings import Settings


def read_workbook(path: Path, settings: Settings) -> Recording:
    """Read the sheet that holds a log. Several with the same columns are a run each."""
    from python_calamine import CalamineWorkbook

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_CELL_BYTES:
                raise LumenError(f"It unpacks to over {MAX_CELL_BYTES >> 20} MB. Save it as CSV.")
    sheets, errors = {}, {}
    with path.open("rb") as raw, CalamineWorkbook.from_filelike(raw) as book:
        names = (
            [pick(settings.sheet, book.sheet_names, "it", "sheet")] if settings.sheet else book.sheet_names
        )
        for name in names:
            try:
                sheets[name] = _read_sheet(
                    book.get_sheet_by_name(name, load_merged_cells=False).to_python(), settings
                )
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


def _read_sheet(cells: list[list[Any]], settings: Settings) -> Recording:
    rows = [list(map(_spell, row)) for row in cells]
    head = rows[:HEAD_ROWS]
    if settings.layout == "rows" or (settings.layout is None and is_sideways(head)):
        return read_sideways(rows, settings)
    header = find_header(head)
    builder = TableBuilder(header, head, settings)
    builder.add_rows(rows[header.start :])
    return builder.finish()


def _spell(cell: Any) -> str:
    """A cell as text. A number is spelled so that its decimal point cannot be mistaken."""
    if isinstance(cell, bool):
        return str(int(cell))
    if hasattr(cell, "total_seconds"):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        text = repr(cell)
        return text[:-2] if text.endswith(".0") else text + "0" * (text[-4:-3] == "." and "e" not in text)
    return str(cell)
