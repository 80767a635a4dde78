"""Finding the names, the units and the first row of data among the top rows of a table."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import MAX_CHANNELS
from lumen_id.datasets._logs._clocks._choice import is_time_name
from lumen_id.datasets._recording import counted, tidy
from lumen_id.datasets._units import looks_like_unit, normalise, split_headers

Rows = list[list[str]]
HEAD_ROWS = 400
MISSING = frozenset(("", "nan", "na", "n/a", "#n/a", "null", "-", "--", "inf", "-inf", "infinity"))
_NUMBER = r"[+\-−]?(\d{1,3}([ \xa0\u202f'.,]\d{3})+([.,]\d*)?|\d+[.,]?\d*|[.,]\d+)([eEdD][+-]?\d+)?"
_DATE = r"\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4}"
_CLOCK = r"\d+:\d\d(:\d\d)?([.,:]\d+)? ?([AaPp][Mm])? ?(Z|UTC|GMT|[+-]\d\d:?\d*)?"
_VALUE = re.compile(rf"{_NUMBER}|({_DATE})(,?[ T_]{_CLOCK})?|{_CLOCK}")


@dataclass(frozen=True)
class Header:
    """``cells`` is the row of names as written, and ``start`` the index of the first row of data."""

    cells: list[str]
    names: list[str]
    units: list[str]
    start: int
    notes: list[str]


@lru_cache(4096)
def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or a time of day."""
    return len(cell) < 64 and _VALUE.fullmatch(cell.strip()) is not None


def _is_word(cell: str) -> bool:
    return cell.strip().casefold() not in MISSING and not is_value(cell)


def find_header(rows: Rows) -> Header:
    """Tell title rows, names, units and data apart by what the rows further down look like."""
    body = [row for row in rows if any(map(is_value, row))][-20:]
    if not body:
        raise LumenError("It holds no rows of numbers. Check that it is a log, and that its export finished.")
    width = Counter(map(len, body)).most_common(1)[0][0]
    if width > MAX_CHANNELS:
        raise LumenError(
            f"It has {width:,} columns, and the limit is {MAX_CHANNELS:,}. Export fewer channels."
        )
    columns = list(zip(*(row for row in body if len(row) == width), strict=True))
    numeric = [i for i, cells in enumerate(columns) if sum(map(is_value, cells)) > sum(map(_is_word, cells))]
    if not numeric:
        raise LumenError("It has no column of numbers. Check that it is a log, with a column per channel.")

    def balance(row: list[str]) -> int:
        return sum(is_value(row[i]) - _is_word(row[i]) for i in numeric if i < len(row))

    def is_data(row: list[str]) -> bool:
        return balance(row) > 0 and len(row) > numeric[0] and not _is_word(row[numeric[0]])

    filled = [index for index, row in enumerate(rows) if any(map(str.strip, row))]
    first = next(
        (n for n in range(len(filled)) if _opens_data([rows[i] for i in filled[n : n + 5]], is_data)), None
    )
    if first is None:
        raise LumenError(
            f"No table of numbers starts in its first {HEAD_ROWS} rows. Remove what is above it."
        )
    above = filled[:first]
    wide = [i for i in above if 2 * sum(bool(cell.strip()) for cell in rows[i]) > len(numeric)]
    named = [i for i in wide if balance(rows[i]) < 0 or _has_time(rows[i])][-6:]
    named = named or [i for i in above[-1:] if _has_time(rows[i]) and not any(map(is_value, rows[i]))]
    unit_rows = [i for i in above[-6:] if _is_units(rows[i]) and named != [i]]
    named = [i for i in named if i not in unit_rows]
    if not named:
        notes = [f"skipped {counted(len(above), 'row')} above the data"] * bool(above)
        return Header([], [f"column_{n + 1}" for n in range(width)], [""] * width, filled[first], notes)

    def merit(index: int) -> tuple[bool, bool, int]:
        count = len(set(map(str.strip, rows[index])) - {""})
        return count >= len(numeric), _has_time(rows[index]), index

    top = max(named, key=merit)
    unit_rows = [i for i in unit_rows if i >= top - 1][-1:]
    # Rows of numbers right under the header are data, even if a cell of theirs is damaged.
    start = filled[first]
    for index in reversed(above):
        if index <= max([top, *unit_rows]) or balance(rows[index]) < 0 or not any(map(is_value, rows[index])):
            break
        start = index
    cells = [cell.strip() for cell in rows[top]]
    while len(cells) > width and not cells[-1]:
        cells.pop()
    if len(cells) < width and any(cell.strip() for column in columns[len(cells) :] for cell in column):
        raise LumenError(
            f"Its rows have more cells ({width}) than its header has names ({len(cells)}). Name every "
            "column. If commas separate both cells and decimals, export it again with semicolons."
        )
    cells += [""] * (width - len(cells))
    names, units = _names(cells, rows[unit_rows[0]] if unit_rows else [])
    skipped = sum(index < start for index in above) - 1 - len(unit_rows)
    return Header(
        cells, names, units, start, [f"skipped {counted(skipped, 'row')} above the data"] * bool(skipped)
    )


def _opens_data(rows: Rows, is_data: Callable[[list[str]], bool]) -> bool:
    """Whether the first row is data, and not a number among the details above the header."""
    named = any(_has_time(row) and not any(map(is_value, row)) for row in rows[1:3])
    return is_data(rows[0]) and not named and 2 * sum(map(is_data, rows)) >= len(rows)


def _has_time(row: list[str]) -> bool:
    return any(is_time_name(re.split(r"[\[(]", cell)[0]) for cell in row)


def _is_units(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip() and not is_value(cell)]
    return bool(cells) and 2 * sum(map(looks_like_unit, cells)) >= len(cells) and not _names_time(cells)


def _names_time(cells: list[str]) -> bool:
    return any(is_time_name(cell) and not looks_like_unit(cell) for cell in cells)


def _names(cells: list[str], unit_row: list[str]) -> tuple[list[str], list[str]]:
    names, units = [], []
    headers = [tidy(cell.lstrip("#%") if index == 0 else cell) for index, cell in enumerate(cells)]
    for index, (name, unit) in enumerate(split_headers(headers)):
        names.append(name)
        units.append(unit or (normalise(tidy(unit_row[index])) if index < len(unit_row) else ""))
    return names, units
