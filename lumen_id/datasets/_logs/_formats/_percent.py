"""Which cells of a sheet are shown as percentages. They hold fractions, and calamine gives no formats."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import iterparse

from lumen_id.datasets._logs._formats._text._header import HEAD_ROWS

Cells = Iterator[tuple[int, int]]
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


def _scales(number_format: str | None) -> bool:
    """Whether a number format multiplies by 100. A percent sign in quotes or after a backslash is only text."""
    return "%" in re.sub(r'"[^"]*"|[\\_*].', "", number_format or "")


def in_xlsx(path: Path, sheet: str) -> Cells:
    """Rows and columns from 0. openpyxl is slow, so it stops if the top of the sheet has no such cell."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        found = False
        cells = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)[sheet]
        cells.reset_dimensions()  # some programs write wrong ones
        for row, line in enumerate(cells.iter_rows()):
            if row > HEAD_ROWS and not found:
                return
            for column, cell in enumerate(line):
                if cell.value is not None and _scales(cell.number_format):
                    found = True
                    yield row, column


def in_xls(path: Path, sheet: str) -> Cells:
    import io

    import xlrd

    book = xlrd.open_workbook(
        file_contents=path.read_bytes(), formatting_info=True, on_demand=True, logfile=io.StringIO()
    )
    styles = {
        n for n, style in enumerate(book.xf_list) if _scales(book.format_map[style.format_key].format_str)
    }
    cells = book.sheet_by_name(sheet)
    for row in range(cells.nrows if styles else 0):
        yield from ((row, column) for column, cell in enumerate(cells.row(row)) if cell.xf_index in styles)


def in_ods(path: Path, sheet: str) -> Cells:
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        row, inside = 0, False
        for event, element in iterparse(content, ("start", "end")):
            if element.tag == f"{_TABLE}table":
                inside = element.get(f"{_TABLE}name") == sheet
            elif event == "end" and element.tag == f"{_TABLE}table-row":
                rows, column = int(element.get(f"{_TABLE}number-rows-repeated", 1)) * inside, 0
                for cell in element:
                    columns = int(cell.get(f"{_TABLE}number-columns-repeated", 1))
                    if cell.get(_VALUE_TYPE) == "percentage":
                        yield from (
                            (row + down, column + right) for down in range(rows) for right in range(columns)
                        )
                    column += columns
                row += rows
                element.clear()
