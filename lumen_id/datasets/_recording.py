"""Data as recorded: what a format's reader returns, and what is made of it before resampling."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from lumen_id.datasets._run import attribute_value, default_role, encode_labels, is_text

_SWITCH = {"false": 0.0, "true": 1.0}
UNNAMED_STAMP = "stamp"  # for a time that was put before each line, as a serial monitor does
LABEL_NAME = re.compile(r"fault|label|class|mode|state|status|phase|event|comment|note|^run$", re.IGNORECASE)
# The headers of a column that says which channel a row belongs to, without their spaces and capitals.
KEY_NAME = re.compile(
    r"(tag|channel|chan|signal|sensor|variable|var|parameter|param|metric|point|item|field|topic|measurement"
    r"|series|quantity|node|mnemonic|address|register|kanal|messstelle)(name|id|path|key)?|name|key|id"
)


@dataclass(eq=False)
class Column:
    """Numbers (float64, NaN where missing), datetime64, or text.

    A reader may give text as an Arrow array. Once the clock is found, all text is in NumPy arrays.

    Attributes:
        words: For numbers that were read from text, the cells that held something else, as an Arrow array.
        unapplied: A scale that the file declares and that could not be applied, so that the values are raw.
    """

    name: str
    values: Any
    unit: str = ""
    declared_role: str = ""
    words: Any = None
    unapplied: str = ""

    @property
    def text(self) -> bool:
        return not isinstance(self.values, np.ndarray) or is_text(self.values)

    @property
    def role(self) -> str:
        return self.declared_role or default_role(self.name, text=self.text)

    def take(self, rows: slice | np.ndarray) -> "Column":
        words = None if self.words is None else self.words.take(np.arange(len(self.values))[rows])
        return replace(self, values=self.values[rows], words=words)


@dataclass(frozen=True)
class Axis:
    """What a file says about its time: a stamp for each row, or the first time and a step.

    Attributes:
        source: Where it says so, in words.
        origin: The Unix time of second zero, if it gives one.
        standing: ``declared`` by the format itself; ``stated`` in a remark or a free attribute; suggested by a
            ``symbol`` such as ``fs``; or a ``placeholder`` that a program writes when it knows no rate.
        solver: The steps are a simulator's. A long one is no gap, and a repeated stamp is an event.
    """

    source: str
    stamps: Column | None = None
    step: float = 0.0
    first: float = 0.0
    unit: str = "s"
    origin: float | None = None
    standing: Literal["declared", "stated", "symbol", "placeholder"] = "declared"
    solver: bool = False


@dataclass
class Table:
    """Columns of one length.

    Attributes:
        axis: What the file says about their time.
        messages: Each row is a message, which may hold only some of the channels.
        time: Seconds, once the clock is decided. A reader leaves this and ``time_source`` unset.
        origin: The Unix time of second zero, if the clock is absolute.
        run: Tables with different values here belong to different runs.
        breaks: Rows at which the header returned.
        dropped: How many more rows the log has, whose stamps are corrupt.
    """

    columns: list[Column]
    time: Any = None
    origin: float | None = None
    run: str = ""
    breaks: list[int] = field(default_factory=list)
    dropped: int = 0
    axis: Axis | None = None
    messages: bool = False
    time_source: str = ""

    def __len__(self) -> int:
        return len(self.time) if self.time is not None else len(self.columns[0].values)

    @property
    def from_solver(self) -> bool:
        return self.axis is not None and self.axis.solver

    def take(self, rows: slice | np.ndarray) -> "Table":
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, time=self.time[rows], breaks=[])


@dataclass
class Recording:
    """A log, or one run of it. ``notes`` says what was dropped, repaired or assumed."""

    tables: list[Table]
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    name: str = "run"

    def columns(self) -> Iterator[tuple[Table, Column]]:
        return ((table, column) for table in self.tables for column in table.columns)

    @property
    def names(self) -> list[str]:
        return [column.name for _, column in self.columns()]

    @property
    def time_source(self) -> str:
        """Where the time axis came from. A run that is read again keeps its first answer."""
        sources = list(dict.fromkeys(table.time_source for table in self.tables))
        found = "; ".join(sources[:3]) + f"; and {len(sources) - 3} more" * (len(sources) > 3)
        return str(self.metadata.get("time_source", found))


def tidy(text: str) -> str:
    """Text without control characters, outer spaces or the mark that keeps it from being a formula."""
    text = re.sub(r"\x1b\[[\d;]*m", "", unicodedata.normalize("NFC", text))
    return re.sub(r"^'(?=[=+@-])", "", re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text).strip())


def unused(name: str, taken: Collection[str]) -> str:
    """``name``, or ``name_2``, ``name_3`` and so on if it is taken."""
    number, candidate = 1, name
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def encode_text(text: Any) -> tuple[np.ndarray, list[str]]:
    """`encode_labels` for the text of a column, which may be an Arrow array. A null has the code -1."""
    if isinstance(text, np.ndarray):
        return encode_labels(text)
    coded = text.combine_chunks().dictionary_encode()
    return coded.indices.fill_null(-1).to_numpy(), coded.dictionary.to_pylist()


def rows_by_code(codes: np.ndarray) -> list[np.ndarray]:
    """The rows that have each code, from 0 up. There are at most `MAX_CHANNELS` codes, so 16 bits sort them."""
    return np.split(np.argsort(codes.astype(np.int16), kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def numbers_or_text(values: np.ndarray, *, label: bool = False) -> np.ndarray:
    """Cells of any type as numbers if most are, and otherwise as text. Each distinct one is looked at once."""
    codes, distinct = pd.factorize(values.astype(object, copy=False))
    words = np.array([*(str(attribute_value(cell)) for cell in distinct), ""], object)
    switches = [_SWITCH.get(word.casefold(), word) for word in words]
    numbers = pd.to_numeric(pd.Series(switches, dtype=object), errors="coerce").to_numpy(np.float64)[codes]
    return words[codes] if label or 2 * np.isfinite(numbers).sum() < (words != "")[codes].sum() else numbers
