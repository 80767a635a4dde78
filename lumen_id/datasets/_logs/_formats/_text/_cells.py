"""Turning cells of text into columns of numbers or labels, a block of rows at a time."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_size
from lumen_id.datasets._logs._formats._text._header import (
    MISSING,
    Header,
    Rows,
    is_value,
    remedy_for_extra_cells,
)
from lumen_id.datasets._notes import count_note
from lumen_id.datasets._recording import LABEL_NAME, Column, Recording, Table
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import looks_like_unit, normalise

_EXPONENT = r"([eE][+-]?\d+)?"
_EITHER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # a decimal mark, or one between thousands
POINT = rf"[+-]?(\d+\.?\d*|\.\d+|[1-9]\d{{0,2}}(,\d{{3}})+(\.\d*)?){_EXPONENT}"
COMMA = rf"[+-]?(\d+,?\d*|,\d+|[1-9]\d{{0,2}}(\.\d{{3}})+(,\d+)?){_EXPONENT}"
_WITH_UNIT = r"^(?P<number>[+-]?\d[\d.,]*)(?P<unit> ?[%°][CF]?| [A-Za-zμ][\w/]*|[A-Za-zμ][A-Za-z/]+)$"


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def decimal_mark(cells: Sequence[str]) -> str | None:
    """The mark that these cells show, if any can be read in only one way."""
    marked = [cell.strip() for cell in cells if "," in cell or "." in cell]
    votes = sum(bool(re.fullmatch(POINT, cell)) - bool(re.fullmatch(COMMA, cell)) for cell in marked)
    return None if not votes else "point" if votes > 0 else "comma"


class _Cells:
    """One column as it is read: each cell's number, and the cells that hold something else."""

    def __init__(self, name: str, unit: str, mark: str | None) -> None:
        self.name, self.unit, self.mark = name, unit, mark
        self.numbers, self.count = np.empty(0), 0
        self.words: list[Any] = []
        self.plain = True

    def quick(self, cells: Any) -> np.ndarray | None:
        """The numbers, if every cell is a plain one."""
        if cells.type == pa.float64():
            return cells.to_numpy(zero_copy_only=False)
        if not self.plain:
            return None
        if self.mark == "comma":
            if pc.any(pc.match_substring(cells, ".")).as_py():
                return None
            cells = pc.replace_substring(cells, ",", ".")
        try:
            return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None

    def add(self, cells: Any, numbers: np.ndarray | None) -> None:
        words = None
        if numbers is None:
            numbers, words = self._sort(cells)
        self.plain = words is None or words.null_count == len(words)
        self.words.append(len(cells) if self.plain else words)
        end = self.count + len(cells)
        if end > len(self.numbers):
            self.reserve(end + self.count // 2)
        self.numbers[self.count : end] = numbers
        self.count = end

    def reserve(self, rows: int) -> None:
        """Make room. Rows that stay unused take no memory, since they are never touched."""
        numbers = np.empty(rows)
        numbers[: self.count] = self.numbers[: self.count]
        self.numbers = numbers

    def _sort(self, cells: Any) -> tuple[np.ndarray, Any]:
        """Numbers in any spelling, and the remaining words. Each distinct cell is looked at once."""
        coded = cells.dictionary_encode()
        text = pc.utf8_trim_whitespace(coded.dictionary)
        digits = text
        if not pc.all(pc.string_is_ascii(text)).as_py():
            digits = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")
        digits = self._without_unit(digits)
        # Spreadsheets may show a negative number as (5.7) or 5.7-.
        digits = pc.replace_substring_regex(digits, r"^(?:\((\d[\d.,]*)\)|(\d[\d.,]*)-)$", r"-\1\2")
        if pc.any(spaced := _matches(digits, r"[+-]?\d{1,3}([ ']\d{3})+([.,]\d*)?")).as_py():
            digits = pc.if_else(spaced, pc.replace_substring_regex(digits, "[ ']", ""), digits)
        point, comma = _matches(digits, POINT), _matches(digits, COMMA)
        if self.mark is None and len(open_ := digits.filter(_matches(digits, _EITHER.replace("[.,]", ",")))):
            self.mark = decimal_mark(digits[:5000].to_pylist())
            if self.mark is None:
                cell = open_[0].as_py()
                raise LumenError(
                    f"'{cell}' in column '{self.name}' could be {cell.replace(',', '.')} or "
                    f"{cell.replace(',', '')}. Pass --decimal comma for the first, or --decimal point."
                )
        use_comma = comma if self.mark == "comma" else pc.and_not(comma, point)
        spelled = pc.if_else(
            use_comma,
            pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", "."),
            pc.replace_substring(digits, ",", ""),
        )
        numeric = pc.or_(point, comma)
        numbers = pc.if_else(numeric, spelled, None).cast(pa.float64())
        words = pc.if_else(pc.or_(numeric, pc.equal(text, "")), None, text)
        return numbers.take(coded.indices).to_numpy(zero_copy_only=False), words.take(coded.indices)

    def _without_unit(self, cells: Any) -> Any:
        """Cells such as "40%" or "1.5 bar" without their unit, if it is this column's only one."""
        units = pc.struct_field(pc.extract_regex(cells, _WITH_UNIT), "unit")
        found = pc.unique(units).drop_null().to_pylist()
        if len(found) != 1 or not looks_like_unit(found[0]) or self.unit not in ("", normalise(found[0])):
            return cells
        self.unit = normalise(found[0])
        return pc.replace_substring_regex(cells, _WITH_UNIT, r"\1")

    def finish(self, label: bool) -> Column:
        numbers = self.numbers[: self.count]
        if all(isinstance(words, int) for words in self.words):
            return Column(self.name, numbers, self.unit)
        words = pa.chunked_array([pa.nulls(w, pa.string()) if isinstance(w, int) else w for w in self.words])
        blank = pc.is_in(pc.utf8_lower(words), pa.array(MISSING))
        real = words.filter(pc.invert(blank)).drop_null()
        known = np.isfinite(numbers)
        if not len(real) and not label:
            return Column(self.name, numbers, self.unit)
        if known.any() and not label and self._is_numeric(numbers[known], real):
            return Column(self.name, numbers, self.unit, words=pc.if_else(blank, None, words))
        flags = pc.index_in(pc.utf8_lower(words), pa.array(["false", "true"]))
        switch = len(flags) - flags.null_count == len(real) and not known.any()
        if switch and not (label or LABEL_NAME.search(self.name)):
            return Column(self.name, flags.cast(pa.float64()).to_numpy().copy())
        if known.any():
            words = pc.coalesce(words, pa.array(numbers, mask=~known).cast(pa.string()))
        return Column(self.name, words)

    def _is_numeric(self, numbers: np.ndarray, words: Any) -> bool:
        """Whether a column of numbers and words is a measurement, and not a label."""
        if len(words) > len(numbers) and is_value(words[0].as_py()):
            return False
        if self.unit not in ("", "1") or (numbers != np.round(numbers)).any():
            return True
        varied = len(np.unique(numbers)) > 4 * len(pc.unique(words))
        return not LABEL_NAME.search(self.name) and (varied or len(numbers) > len(words))


class TableBuilder:
    """Collects the rows under a header, and counts those that it leaves out."""

    def __init__(self, header: Header, head: Rows, settings: Settings) -> None:
        self.header, self.settings = header, settings
        sample = head[header.start :]
        columns = list(zip_longest(*sample[:: max(1, len(sample) // 40)], fillvalue=""))
        marks = [decimal_mark(cells) for cells in columns] + [None] * len(header.names)
        shared = max(("point", "comma"), key=marks.count) if any(marks) else None
        self.columns = [
            _Cells(name, unit, settings.decimal or own or shared)
            for name, unit, own in zip(header.names, header.units, marks, strict=False)
        ]
        self.rows = self.malformed = 0
        self.breaks: list[int] = []
        self.notes = list(header.notes)

    def expect(self, rows: int) -> None:
        """Prepare for about this many rows, or refuse them at once."""
        check_size(rows * len(self.columns) / 1.2)
        for column in self.columns:
            column.reserve(rows + rows // 20)

    def add_rows(self, rows: Rows) -> None:
        """Add rows of any lengths. A short row is cut off, unless the log often omits empty last cells."""
        width = len(self.columns)
        rows = [row for row in rows if any(map(str.strip, row))]
        fitting = [row for row in rows if len(row) <= width or not any(map(str.strip, row[width:]))]
        if len(rows) - len(fitting) > max(3, len(rows) // 10):
            row = next(row for row in rows if any(map(str.strip, row[width:])))
            raise LumenError(
                f"Many rows have more cells than the {width} in its header, such as {row[: width + 2]}. "
                + remedy_for_extra_cells(self.header.commas)
            )
        if sum(len(row) < width for row in fitting) <= max(3, len(rows) // 20):
            fitting = [row for row in fitting if len(row) >= width]
        self.malformed += len(rows) - len(fitting)
        if fitting:
            columns = zip(*((row + [""] * width)[:width] for row in fitting), strict=True)
            self.add_columns([pa.array([cell or None for cell in cells], pa.string()) for cells in columns])

    def add_columns(self, cells: list[Any]) -> None:
        """Add an Arrow array of text or numbers for each column, with nulls for empty cells."""
        if all(column.null_count for column in cells):
            filled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in cells], axis=0)
            cells = [column.filter(filled) for column in cells]
        if not len(cells[0]):
            return
        numbers = [column.quick(block) for column, block in zip(self.columns, cells, strict=True)]
        wordy = 2 * sum(block is None for block in numbers) >= len(cells)
        if wordy and (kept := self._not_headers(cells)) is not None:
            cells = [column.filter(kept) for column in cells]
            numbers = [column.quick(block) for column, block in zip(self.columns, cells, strict=True)]
        self.rows += len(cells[0])
        check_size(self.rows * len(cells))
        for column, block, values in zip(self.columns, cells, numbers, strict=True):
            if len(block):
                column.add(block, values)

    def _not_headers(self, cells: list[Any]) -> Any:
        """Which rows to keep, if the header returns among them."""
        texts = [column for column in cells if column.type == pa.string()]
        names = pa.array([cell for cell in self.header.cells if cell and not is_value(cell)], pa.string())
        hits = sum(pc.is_in(pc.utf8_trim_whitespace(c), names).to_numpy(zero_copy_only=False) for c in texts)
        again = 2 * hits > len(names)
        for count, row in enumerate(np.flatnonzero(again)):
            found = [(column[row].cast(pa.string()).as_py() or "").strip() for column in cells]
            if found != self.header.cells:
                raise LumenError(f"Its header returns with other columns, {found}. Split the file there.")
            self.breaks.append(self.rows + int(row) - count)
        return pa.array(~again) if np.any(again) else None

    def finish(self) -> Recording:
        self.notes += count_note(
            self.malformed, "row", "dropped {} cut off or with the wrong number of cells"
        )
        self.notes += count_note(len(self.breaks), "repeated header row", "dropped {}")
        if not self.rows:
            raise LumenError("It has no complete row of data. Check that its export finished.")
        columns = []
        for index, cells in enumerate(self.columns):
            column = cells.finish(self.settings.is_label(cells.name))
            unnamed = not column.name or column.name == f"column_{len(self.columns)}"
            if unnamed and not column.text and np.isnan(column.values).all():
                continue
            if index == 0 and not column.name and np.array_equal(column.values, np.arange(self.rows)):
                self.notes.append("left out an unnamed column of row numbers")
                continue
            column.name = column.name or f"column_{index + 1}"
            columns.append(column)
        return Recording([Table(columns, breaks=self.breaks, axis=self.header.axis)], notes=self.notes)
