"""Finding the names, the units and the first row of data among the top rows of a table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, zip_longest

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_channels
from lumen_id.datasets._logs._clocks._names import is_time_name
from lumen_id.datasets._logs._formats._axes import remark_axis
from lumen_id.datasets._notes import count_note
from lumen_id.datasets._recording import UNNAMED_STAMP, Axis, tidy
from lumen_id.datasets._units import looks_like_unit, normalise, split_header, split_headers

Rows = list[list[str]]
HEAD_ROWS = 400
MISSING = frozenset(("", "nan", "na", "n/a", "#n/a", "null", "-", "--", "inf", "-inf", "infinity"))
_NUMBER = r"[+\-−]?(\d{1,3}([ \xa0\u202f'.,]\d{3})+([.,]\d*)?|\d+[.,]?\d*|[.,]\d+)([eEdD][+-]?\d+)?"
_DATE = r"\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4}"
_CLOCK = r"\d+:\d\d(:\d\d)?([.,:]\d+)? ?([AaPp][Mm])? ?(Z|UTC|GMT|[+-]\d\d:?\d*)?"
_VALUE = re.compile(rf"{_NUMBER}|({_DATE})(,?[ T_]{_CLOCK})?|{_CLOCK}")

_COUNTER = re.compile(r"(?i)[inkx#]|no|nr|id|idx|index|sample|step|count|counter|row|line|seq\w*|tick\w*")
_UNITS_LINE = re.compile(r"(?i)(vertical |y[ _])?units?:?")


@dataclass(frozen=True)
class Header:
    """The names and units of a table's columns.

    Attributes:
        cells: The row of names as written.
        start: The index of the first row of data.
        axis: What the lines above the table say about its time.
        commas: Whether commas separate the cells.
    """

    cells: list[str]
    names: list[str]
    units: list[str]
    start: int
    notes: list[str]
    axis: Axis | None = None
    commas: bool = False


@lru_cache(4096)
def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or a time of day."""
    return len(cell) < 64 and _VALUE.fullmatch(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return cell.strip().casefold() not in MISSING and not is_value(cell)


def remedy_for_extra_cells(commas: bool) -> str:
    mixed = " If commas separate both cells and decimals, export it again with semicolons."
    return "Name every column." + mixed * commas


def find_header(rows: Rows, *, commas: bool = False) -> Header:
    """Tell title rows, names, units and data apart by what the rows further down look like."""
    body = [row for row in rows if any(map(is_value, row))][-20:]
    if not body:
        raise LumenError(
            "It appears to be text with no rows of numbers. Check that it is a log, and that its export finished."
        )
    width = Counter(map(len, body)).most_common(1)[0][0]
    check_channels(width)
    columns = list(zip(*(row for row in body if len(row) == width), strict=True))
    numeric = [i for i, cells in enumerate(columns) if sum(map(is_value, cells)) > sum(map(is_word, cells))]
    if not numeric:
        raise LumenError("It has no column of numbers. Check that it is a log, with a column per channel.")

    def balance(row: list[str]) -> int:
        return sum(is_value(row[i]) - is_word(row[i]) for i in numeric if i < len(row))

    def is_data(row: list[str]) -> bool:
        return balance(row) > 0 and len(row) > numeric[0] and not is_word(row[numeric[0]])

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
    # Under merged cells, the names may stand over only a few of the columns.
    named += [i + 1 for i in named[-1:] if i + 1 in above and balance(rows[i + 1]) < -1]
    named = named or [i for i in above[-1:] if _has_time(rows[i]) and not any(map(is_value, rows[i]))]
    unit_rows = [i for i in above[-6:] if is_units(rows[i]) and named != [i]]
    lines = [";".join(rows[i]) for i in above]
    axis = remark_axis(lines)
    remarks = [i for i, line in zip(above, lines, strict=True) if remark_axis([line])]
    named = [i for i in named if i not in unit_rows and i not in remarks]
    if not named:
        names = [f"column_{n + 1}" for n in range(width)]
        notes = count_note(len(above), "row", "skipped {} above the data")
        return Header([], names, [""] * width, filled[first], notes, axis, commas)

    def merit(index: int) -> tuple[bool, bool, int]:
        cells = set(map(str.strip, rows[index])) - {""}
        # No channel is named after a time of day.
        title = any(":" in cell and is_value(cell) for cell in cells)
        return len(cells) >= len(numeric) and not title, _has_time(rows[index]), index

    # A merged cell has its text in its first cell only. Under a row of such groups, the names may have gaps.
    rows = list(rows)
    for upper, lower in pairwise(named):
        if lower == upper + 1 and not merit(upper)[0] and _has_time(rows[upper]):
            rows[lower] = [
                low if low.strip() else up for up, low in zip_longest(rows[upper], rows[lower], fillvalue="")
            ]
    top = max(named, key=merit)
    titled = [i for i in above if i != top and _UNITS_LINE.fullmatch(rows[i][0].strip())]
    titled = titled if _has_time(rows[top][:1]) else []
    unit_rows = [i for i in unit_rows if i >= top - 1][-1:] or titled[-1:]
    # Rows of numbers right under the header are data, even if a cell of theirs is damaged.
    start = filled[first]
    for index in reversed(above):
        if index <= max([top, *unit_rows]) or balance(rows[index]) < 0 or not any(map(is_value, rows[index])):
            break
        start = index
    cells, notes = [cell.strip() for cell in rows[top]], []
    units = [cell * (not _UNITS_LINE.fullmatch(cell.strip())) for i in unit_rows for cell in rows[i]]
    while len(cells) > width and not cells[-1]:
        cells.pop()
    if len(cells) < width and any(cell.strip() for column in columns[len(cells) :] for cell in column):
        if len(cells) != width - 1 or not _lacks_the_first_name(cells, columns[0]):
            raise LumenError(
                f"Its rows have more cells ({width}) than its header has names ({len(cells)}). "
                + remedy_for_extra_cells(commas)
            )
        first_name = "" if _counts_rows(columns[0]) else UNNAMED_STAMP
        cells, units = [first_name, *cells], ["", *units] if len(units) < width else units
        notes.append(
            "its header has one name too few: took the first column, which rises, for the unnamed one"
        )
    cells += [""] * (width - len(cells))
    names, units = names_and_units(cells, units)
    if top - 1 in named:
        names, units = _with_groups(names, units, rows[top - 1])
    skipped = sum(index < start for index in above) - 1 - len(unit_rows)
    notes += count_note(skipped, "row", "skipped {} above the data")
    return Header(cells, names, units, start, notes, axis, commas)


def _lacks_the_first_name(names: list[str], first: tuple[str, ...]) -> bool:
    """Whether the first column is a stamp that was put before each line, as a serial monitor does."""
    if _has_time(names) or _COUNTER.fullmatch(names[0]) or not all(map(is_value, first)):
        return False
    try:
        return all(a < b for a, b in pairwise(float(cell.replace(",", ".")) for cell in first))
    except ValueError:  # dates or times of day
        return True


def _counts_rows(cells: tuple[str, ...]) -> bool:
    return all(map(str.isdigit, cells)) and int(cells[-1]) - int(cells[0]) == len(cells) - 1


def _with_groups(names: list[str], units: list[str], above: list[str]) -> tuple[list[str], list[str]]:
    """A group that spans columns gives them its unit, and goes in front of a name that returns."""
    cells = [*map(tidy, above), *[""] * len(names)]
    spanning: Iterable[str] = accumulate(cells, lambda last, cell: cell or last)
    groups, uses = list(map(split_header, spanning)), Counter(names)
    whole = [
        f"{group}.{name}"
        if uses[name] > 1 and name and group not in ("", name) and not is_time_name(name)
        else name
        for name, (group, _) in zip(names, groups, strict=False)
    ]
    # Text does not tell how far a group reaches, so only a cell right above a name gives its unit.
    over = [split_header(cell)[1] for cell in cells]
    return whole, [unit or shared for unit, shared in zip(units, over, strict=False)]


def _opens_data(rows: Rows, is_data: Callable[[list[str]], bool]) -> bool:
    """Whether the first row is data, and not a number among the details above the header."""
    named = any(_has_time(row) and not any(map(is_value, row)) for row in rows[1:3])
    return is_data(rows[0]) and not named and 2 * sum(map(is_data, rows)) >= len(rows)


def _has_time(row: list[str]) -> bool:
    return any(is_time_name(re.split(r"[\[(]", cell)[0]) for cell in row)


def is_units(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip() and not is_value(cell)]
    others = [cell for cell in cells if not looks_like_unit(cell)]
    return bool(cells) and 2 * len(others) <= len(cells) and not any(map(is_time_name, others))


def names_and_units(cells: list[str], unit_row: list[str]) -> tuple[list[str], list[str]]:
    names, units = [], []
    headers = [tidy(cell.lstrip("#%") if index == 0 else cell) for index, cell in enumerate(cells)]
    for index, (name, unit) in enumerate(split_headers(headers)):
        names.append(name)
        units.append(unit or (normalise(tidy(unit_row[index])) if index < len(unit_row) else ""))
    return names, units
