"""Which cells of a sheet are shown as percentages. They hold fractions, and calamine gives no formats."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import fromstring, iterparse

Cells = Iterator[tuple[int, int]]
_BUILT_IN = {"9": "0%", "10": "0.00%"}  # the number formats of xlsx that are not spelled out
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


def _scales(number_format: str | None) -> bool:
    """Whether a number format multiplies by 100. A percent sign in quotes or after a backslash is only text."""
    return "%" in re.sub(r'"[^"]*"|[\\_*].', "", number_format or "")


def in_xlsx(path: Path, sheet: str) -> Cells:
    """Rows and columns from 0. The sheet is parsed only if the workbook has a style with a percent sign."""
    with zipfile.ZipFile(path) as archive:
        if "xl/styles.xml" not in archive.namelist():
            return
        styles = fromstring(archive.read("xl/styles.xml"))
        formats = _BUILT_IN | {
            f.get("numFmtId"): f.get("formatCode") for f in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        listed = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        scaling = {str(number) for number, style in listed if _scales(formats.get(style.get("numFmtId", "")))}
        if not scaling:
            return
        with archive.open(_part_of(archive, sheet)) as content:
            row = 0
            for _, element in iterparse(content):
                if element.tag.rpartition("}")[2] == "row":
                    row, column = int(element.get("r", row + 1)), 0
                    for cell in element:
                        column = _column_number(cell.get("r", "")) or column + 1
                        if cell.get("s", "0") in scaling:
                            yield row - 1, column - 1
                    element.clear()


def _part_of(archive: zipfile.ZipFile, sheet: str) -> str:
    """The member of the archive that holds a sheet."""
    sheets = fromstring(archive.read("xl/workbook.xml")).iterfind("*/{*}sheet")
    entry = next(entry for entry in sheets if entry.get("name") == sheet)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    relations = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(relation.attrib["Target"] for relation in relations if relation.get("Id") == link)
    return "xl/" + target.removeprefix("/").removeprefix("xl/")


def _column_number(reference: str) -> int:
    """28 for AB7, and 0 for no reference."""
    number = 0
    for letter in reference.rstrip("0123456789"):
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def in_xls(path: Path, sheet: str) -> Cells:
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
                        yield from product(range(row, row + rows), range(column, column + columns))
                    column += columns
                row += rows
                element.clear()
