"""Delimited text: finding its separator, and parsing its blocks."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise, zip_longest
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.csv

from lumen_id._errors import LumenError
from lumen_id._workers import Workers
from lumen_id.datasets._limits import MAX_CELL_BYTES
from lumen_id.datasets._logs._clocks._names import is_time_name
from lumen_id.datasets._logs._formats._text._cells import TableBuilder
from lumen_id.datasets._logs._formats._text._decoding import BLOCK, Text
from lumen_id.datasets._logs._formats._text._header import HEAD_ROWS, Header, Rows, find_header, is_value
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import split_header

# A cell between spaces, with its unit if one follows in brackets.
_WORD = re.compile(r'"[^"]*"|[\[(]\S*|\S+(?: [\[(][^\])]*[\])])?')
DELIMITERS = {"\t": 0.3, ";": 0.3, "|": 0.2, ",": 0.1, " ": 0.0}  # each with its preference


def _squeeze(text: str) -> str:
    """Text whose cells are set apart by any white space, with one space between them."""
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


def _split(text: str, delimiter: str) -> Rows:
    return list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))


def split_lines(lines: list[str], delimiter: str) -> Rows:
    """A row for each line, even where a quote is left open."""
    if delimiter == " ":
        return [[cell.strip('"') for cell in _WORD.findall(line.lstrip("#% "))] for line in lines]
    return [_split(line, delimiter)[0] if '"' in line else line.split(delimiter) for line in lines]


def _find_delimiter(lines: list[str]) -> str:
    """The separator that turns the most cells into numbers, in rows of one length."""
    sample = [line[:2000] for line in lines if line.strip()][-12:]

    def merit(delimiter: str) -> float:
        rows = [row for row in split_lines(sample, delimiter) if len(row) > 1]
        cells = [cell for row in rows for cell in row[:50] if cell.strip()]
        values = sum(map(is_value, cells))
        return values / len(cells) + DELIMITERS[delimiter] if values and 3 * len(rows) > len(sample) else 0

    best = max(DELIMITERS, key=merit)
    return best if merit(best) else ";"


def top_rows(text: Text, separator: str | None = None) -> tuple[Rows, str]:
    """The first rows as cells, and their separator."""
    lines = text.head.split("\n", HEAD_ROWS)[:HEAD_ROWS]
    delimiter = separator or _find_delimiter(lines)
    return split_lines(lines, delimiter), delimiter


def read_delimited(text: Text, settings: Settings) -> Recording:
    head, delimiter = top_rows(text)
    if not is_sideways(head, settings):
        return read_body(text, find_header(head, commas=delimiter == ","), head, delimiter, settings)
    rows: Rows = []
    for count, block in enumerate(chain([text.head], text.rest)):
        if max(text.size, count * BLOCK) > MAX_CELL_BYTES // 2:
            raise LumenError("It is too large for a line per channel. Export it with a row per sample.")
        rows += split_lines(block.split("\n"), delimiter)
    return read_sideways(rows, settings, read_rows)


def read_rows(rows: Rows, header: Header, settings: Settings) -> Recording:
    """The table under a header, from rows that are in memory."""
    builder = TableBuilder(header, rows[:HEAD_ROWS], settings)
    builder.add_rows(rows[header.start :])
    return builder.finish()


def read_body(text: Text, header: Header, head: Rows, delimiter: str, settings: Settings) -> Recording:
    """The table under a header, a block at a time."""
    first, blocks = text.head, text.rest
    builder = TableBuilder(header, head, settings)
    builder.expect(round(text.size / len(first) * first.count("\n")))

    def bodies() -> Iterator[str]:
        for block, following in pairwise(chain([first.split("\n", header.start)[-1]], blocks, [""])):
            open_ended = not following and not block.endswith("\n")
            yield _checked_end(block, delimiter, builder) if open_ended else block

    parse = partial(_parse, builder=builder, delimiter=delimiter)
    several = text.size > 16 * BLOCK
    for columns, rows in Workers().map(parse, bodies(), compiled=True) if several else map(parse, bodies()):
        if columns:
            builder.add_columns(columns)
        else:
            builder.add_rows(rows)
    return builder.finish()


def _parse(block: str, builder: TableBuilder, delimiter: str) -> tuple[list[Any], Rows]:
    """A block as Arrow columns, of numbers where that is possible. An untidy one comes back as rows."""
    block = _squeeze(block) if delimiter == " " else block
    quoted = '"' in block
    if quoted and _has_open_quote(block, delimiter):
        return [], split_lines(block.split("\n"), delimiter)
    names = [str(index) for index in range(len(builder.columns))]
    content = block.encode()
    comma = builder.columns[0].mark == "comma"
    plain = [column.plain and (column.mark == "comma") == comma for column in builder.columns]
    for numeric in (plain, [False] * len(names)):
        types = {name: pa.float64() if n else pa.string() for name, n in zip(names, numeric, strict=True)}
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**30),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=quoted),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                    decimal_point="," if comma else ".",
                ),
            )
            return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns], []
    return [], _split(block, delimiter)


def _has_open_quote(block: str, delimiter: str) -> bool:
    """Whether a stray quote would swallow rows of data as if they were one cell."""
    parts = block.split('"')
    return len(parts) % 2 == 0 or any(0 < cell.count("\n") < cell.count(delimiter) for cell in parts[1::2])


def _checked_end(block: str, delimiter: str, builder: TableBuilder) -> str:
    """The block without its last line, which has no line end, if that is cut off."""
    rows = split_lines(block.rsplit("\n", 60)[-60:], delimiter)
    if is_cut_off(rows):
        builder.malformed += 1
        return block.rpartition("\n")[0]
    lengths = [len(row[-1]) for row in rows if row]
    if rows[-1] and is_value(rows[-1][-1]) and lengths[-1] < median(lengths):
        builder.notes.append(
            f"kept the last value, {rows[-1][-1]}, which may lack digits: its line has no end"
        )
    return block


def is_cut_off(rows: Rows) -> bool:
    """Whether a last line without a line end stops short of what the lines before it hold."""
    *before, last = rows
    before = [row for row in before[1:] if any(map(is_value, row))]
    if len(before) < 3 or not any(map(str.strip, last)):
        return False
    if len(last) < min(map(len, before)):
        return True
    cell, cells = last[-1].strip(), [row[len(last) - 1].strip() for row in before if len(row) >= len(last)]
    if cell in cells or not cells or len(cell) >= len(cells[-1]):
        return False
    try:
        *values, value = (float(text.replace(",", ".")) for text in (*cells, cell))
    except ValueError:
        return cells[-1].startswith(cell) or all(map(is_value, cells))
    jump = abs(value - values[-1]) > 3 * max((abs(b - a) for a, b in pairwise(values)), default=0)
    digits = [len(text.lstrip("+-")) for text in (*cells, cell)]
    if len(set(values)) < 5:  # a switch may change in the last row
        return cell.endswith((".", ",")) or cells[-1].startswith(cell)
    return jump or digits[-1] < min(digits[:-1])


def is_sideways(head: Rows, settings: Settings) -> bool:
    """Whether a table has a row per channel. Such a table has time in a row, or is wide and lacks names."""
    if settings.layout:
        return settings.layout == "rows"
    rows = [row for row in head if any(map(str.strip, row))]
    if not rows or len(head) >= HEAD_ROWS:
        return False
    width = Counter(map(len, rows)).most_common(1)[0][0]
    wide = [row for row in rows if 2 * len(row) > width]
    named = width > 5 and all(not is_value(row[0]) and all(map(is_value, row[2:6])) for row in wide)
    if named and any(is_time_name(split_header(row[0])[0]) for row in wide):
        return True
    return width > max(64, len(rows)) and all(2 * sum(map(is_value, row[:60])) > 60 for row in wide)


def read_sideways(
    rows: Rows, settings: Settings, read: Callable[[Rows, Header, Settings], Recording]
) -> Recording:
    """Read a row per channel. Unless that layout was asked for, the first row must be a clock."""
    rows = [row for row in rows if any(map(is_value, row[:10]))]
    turned = [list(cells) for cells in zip_longest(*rows, fillvalue="")]
    header = find_header(turned[:HEAD_ROWS])
    recording = read(turned, header, settings)
    first = recording.tables[0].columns[0]
    values = first.values
    rises = not first.text and values[0] < values[-1] and (values[1:] >= values[:-1]).all()
    if not rises and not header.cells and settings.layout is None:
        raise LumenError(
            f"It could hold {len(rows)} channels of {len(turned)} samples, or {len(turned)} channels of "
            f"{len(rows)} samples. Pass --layout rows for the first, or --layout columns."
        )
    if rises and not header.cells and settings.time is None:
        first.name = "time"
    recording.notes.append("read a channel from each row")
    return recording
