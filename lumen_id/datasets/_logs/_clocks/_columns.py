"""Which columns of a table behave like time, and the best of several."""

import re
from dataclasses import dataclass, replace

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._clocks._names import is_symbol, is_time_name, plain, says_time
from lumen_id.datasets._recording import Column, Table
from lumen_id.datasets._resampling._stamps import YEAR, stated_scale, to_seconds, typical_step, unix_scale
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import SECONDS

_STAMP = re.compile(r"\d:\d\d|^\d{1,4}[-/.]\d\d?[-/.]\d{2,4}$")
_LOOKED_AT = 2**16  # rows
_OFTEN = 0.3  # of the rows; a clock that advances more seldom must do so in even steps


@dataclass(frozen=True, eq=False)
class Clock:
    column: Column
    seconds: np.ndarray
    origin: float | None

    @property
    def unevenness(self) -> float:
        errors = abs(np.diff(self.seconds) / typical_step(self.seconds) - 1)
        return round(float(np.nanmean(np.minimum(errors, 1))), 3)


@dataclass(frozen=True)
class _Course:
    """How numbers run. A clock may repeat stamps, and restart now and then.

    Attributes:
        advancing: The share of rows in which they rise. It is 0 if they often fall.
        even: The share of those rises that are of the usual size.
        from_zero: Whether they count from zero, at first or after a restart.
    """

    advancing: float = 0.0
    even: float = 0.0
    from_zero: bool = False

    @classmethod
    def of(cls, values: np.ndarray) -> "_Course":
        known = values[:_LOOKED_AT][np.isfinite(values[:_LOOKED_AT])]
        steps = np.diff(known)
        forward = steps[steps > 0]
        sparse = 2 * len(known) < min(len(values), _LOOKED_AT)
        if not len(forward) or sparse or (steps < 0).sum() > 0.1 * len(forward):
            return cls()
        usual = np.median(forward)
        even = float(np.mean(abs(forward / usual - 1) < 0.25))
        return cls(len(forward) / len(steps), even, bool(abs(known).min() <= 2 * usual))

    @property
    def rises(self) -> bool:
        return self.advancing > _OFTEN or (self.advancing > 0 and self.even > 0.95)

    @property
    def steady(self) -> bool:
        return self.advancing > 0.95 and self.even > 0.95


def rises(column: Column) -> bool:
    return not column.text and column.values.dtype.kind == "f" and _Course.of(column.values).rises


def likeliest_clock(table: Table) -> Column | None:
    """The first column that rises in many rows, to suggest where no column is a clock for sure."""
    return next((c for c in table.columns if rises(c) and _Course.of(c.values).advancing > _OFTEN), None)


def _first_text(column: Column) -> list[str]:
    cells = column.values[:50]
    return [cell for cell in (cells.tolist() if isinstance(cells, np.ndarray) else cells.to_pylist()) if cell]


def holds_stamps(column: Column) -> bool:
    """Whether a column holds dates or times of day."""
    if not column.text:
        return column.values.dtype.kind == "M"
    cells = _first_text(column)
    return 2 * sum(len(cell) < 50 and bool(_STAMP.search(cell)) for cell in cells) > len(cells)


def _in_time_unit(column: Column) -> bool:
    return column.unit.partition(" since ")[0] in SECONDS


def _could_be_seconds(column: Column) -> bool:
    return not (column.text or column.declared_role) and (_in_time_unit(column) or column.unit in ("", "1"))


def is_clock(column: Column) -> bool:
    """Whether a column is a clock by both its name and its values, or holds dates."""
    if holds_stamps(column):
        return True
    if not _could_be_seconds(column):
        return False
    if says_time(column.name) or " since " in column.unit:  # the timeline refuses one that does not run
        return bool(np.isfinite(column.values[:_LOOKED_AT]).any() or np.isfinite(column.values).any())
    if is_time_name(column.name):
        return (_in_time_unit(column) or not is_symbol(column.name)) and rises(column)
    return "time" in column.name.casefold() and _Course.of(column.values).steady


def _may_be_clock(column: Column, *, first: bool) -> bool:
    """Whether a column could serve for want of a better one: a ``T`` that counts up, or rising seconds."""
    if not _could_be_seconds(column):
        return False
    if _in_time_unit(column):
        return rises(column)
    symbol = column.name.rpartition(".")[2]
    if not is_symbol(symbol) or not (course := _Course.of(column.values)).rises:
        return False
    if _is_unix_time(column.values):
        return True
    if symbol.islower():
        return first or course.from_zero or course.steady
    return course.from_zero and (first or course.steady)  # a temperature that ramps does not start at 0


def _is_unix_time(values: np.ndarray) -> bool:
    known = values[:_LOOKED_AT][np.isfinite(values[:_LOOKED_AT])]
    scale = unix_scale(float(np.median(known))) if len(known) else None
    if scale is None or not _Course.of(values).advancing:
        return False
    return bool(np.subtract(*np.percentile(known, [99, 1])) * scale < YEAR)


def _leading_clock(table: Table) -> Column | None:
    """A first column of Unix time, or of even steps of less than one, which no sample counter has."""
    first = table.columns[0]
    if first.text or first.unit or first.declared_role or first.role != "sensor" or len(table.columns) < 2:
        return None
    course, nameless = _Course.of(first.values), bool(re.fullmatch(r"\w+_1", first.name))
    elapsed = course.steady and (course.from_zero or nameless) and typical_step(first.values) < 0.99
    return first if len(table) > 9 and (elapsed or _is_unix_time(first.values)) else None


def candidates(table: Table) -> list[Column]:
    """The columns that are clocks, or may be."""
    return [
        column
        for index, column in enumerate(table.columns)
        if is_clock(column) or _may_be_clock(column, first=index == 0)
    ]


def split_at_clocks(table: Table) -> list[Table]:
    """A table for each clock, if the columns run ``time, p, time, q``."""
    found = candidates(table)
    starts = [index for index, column in enumerate(table.columns) if column in found]
    ends = [*starts[1:], len(table.columns)]
    alike = len({plain(column.name).rstrip("0123456789") for column in found}) == 1
    if len(starts) < 2 or not alike or starts[0] != 0 or min(np.subtract(ends, starts)) < 2:
        return [table]
    return [replace(table, columns=table.columns[a:b]) for a, b in zip(starts, ends, strict=True)]


def timed_by_column(table: Table, named: Column | None, settings: Settings, notes: list[str]) -> Table:
    """The table with its time from the named or the best column. Without one, it is unchanged."""
    found = candidates(table)
    dates = _date_column(found)
    columns = [named] if named else [column for column in found if column is not dates]
    if not columns and (first := _leading_clock(table)):
        notes.append(f"took '{first.name}' for the time")
        columns = [first]
    clocks = _agreeing(columns, dates, settings) if columns else []
    if not clocks:
        return table
    clock = clocks[0]
    bare = clock.origin is None and not clock.column.text and not stated_scale(clock.column, settings)
    if bare and (step := typical_step(clock.seconds[:100])) >= 2:
        notes.append(f"took '{clock.column.name}', which has no unit, for seconds: a sample every {step:g} s")
    # Seconds under another name, such as those since ignition, stay: they may only happen to agree.
    spent = [
        clock.column,
        *(c.column for c in clocks if is_time_name(c.column.name)),
        *filter(is_clock, found),
    ]
    notes += [
        f"left out the second clock '{column.name}'"
        for column in found
        if column in spent and column not in (clock.column, dates)
    ]
    source = f"the column '{clock.column.name}'"
    source += ", as stated" if named else ", taken for seconds" if bare else ""
    alike = [other.column for other in clocks]
    kept = [
        as_reference(column) if column in alike else column for column in table.columns if column not in spent
    ]
    return replace(table, columns=kept, time=clock.seconds, origin=clock.origin, time_source=source)


def as_reference(column: Column) -> Column:
    """A second clock measures nothing of the plant, so no default may take it for a sensor."""
    return replace(column, declared_role="reference")


def _date_column(columns: list[Column]) -> Column | None:
    """A column of dates that stands beside one with the time of day."""
    texts = [(column, _first_text(column)[0]) for column in columns if column.text]
    if any(re.match(r"\d+:", cell) for _, cell in texts):
        return next((column for column, cell in texts if ":" not in cell), None)
    return None


def _agreeing(columns: list[Column], dates: Column | None, settings: Settings) -> list[Clock]:
    """The clocks that agree, the most even one first. Two sure ones that disagree are an error."""
    clocks, errors = [], {}
    for column in columns:
        try:
            clocks.append(Clock(column, *to_seconds(column, settings, dates)))
        except LumenError as error:
            errors[column] = error
    running = [
        c for c in clocks if np.isfinite(typical_step(c.seconds)) or np.isfinite(typical_step(-c.seconds))
    ]
    if len(running) > 1:
        running = [c for c in running if _Course.of(c.seconds).rises or c.origin is not None] or running
    sure = [clock for clock in running if is_clock(clock.column)]
    if errors and not sure and (not running or any(map(is_clock, errors))):
        raise next(iter(errors.values()))
    if not running:
        if len(clocks[0].seconds) == 1:
            return clocks[:1]
        if settings.time or not (settings.rate or settings.recorded_rate):
            raise LumenError(
                f"The time column '{columns[0].name}' cannot be read, or stands still. "
                "Name another with --time, its form with --time-format, or the sample rate with --rate."
            )
        return []
    if sure:
        running = [clock for clock in running if clock in sure or agree(sure[0].seconds, clock.seconds)]
    if len(running) > 1:
        running.sort(
            key=lambda clock: (
                bool(sure) and not is_time_name(clock.column.name) and clock not in sure,
                clock.unevenness,
            )
        )
    best, *others = running
    for other in others:
        if not agree(best.seconds, other.seconds):
            one, two = (f"--time '{clock.column.name}'" for clock in (best, other))
            raise LumenError(f"It has two clocks that disagree. Choose one with {one} or {two}.")
    absolute = next((clock for clock in running if clock.origin is not None), best)
    if best.origin is None and absolute.origin is not None:
        best = replace(best, origin=absolute.origin + float(np.nanmedian(absolute.seconds - best.seconds)))
    return [best, *others]


def agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two clocks keep the same distance, but for the rounding of the coarser one and slight drift."""
    apart = (one - other)[np.isfinite(one - other)]
    if not len(apart):
        return False
    low, high = np.percentile(apart, [1, 99])
    span = np.subtract(*np.nanpercentile(one, [99, 1]))
    return bool(high - low <= min(2 * max(typical_step(one), typical_step(other)), 0.6 * span) + 1e-3 * span)
