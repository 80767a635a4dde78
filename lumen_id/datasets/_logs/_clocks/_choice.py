"""Finding a table's clock among its columns."""

import re
from dataclasses import dataclass, replace

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._recording import Column, Table
from lumen_id.datasets._run import pick
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._stamps import to_seconds, typical_step
from lumen_id.datasets._units import SECONDS, split_header

_UNIT = r"s|secs?|seconds|ms|msec|millis|milliseconds|[uμµ]s|micros|microseconds|ns"
_TIME = (
    r"(elapsed|rel|relative|abs|absolute|unix|epoch|test|sim)?(times?|timestamps?|datetime|zeit|temps|tiempo)"
)
_STRONG = re.compile(rf"{_TIME}({_UNIT}|min|h|utc)?\d*|xvalue|tout")
_WEAK = re.compile(
    rf"t({_UNIT})?|elapsed({_UNIT})?|epoch({_UNIT})?|secs?|seconds|ms|millis|micros|utc|date|uhrzeit"
)
_STAMP = re.compile(r"\d:\d\d|^\d{1,4}[-/.]\d\d?[-/.]\d{2,4}$")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_time_name(name: str) -> bool:
    return bool(_STRONG.fullmatch(_plain(name)) or _WEAK.fullmatch(_plain(name)))


@dataclass(frozen=True)
class _Clock:
    column: Column
    seconds: np.ndarray
    origin: float | None

    @property
    def unevenness(self) -> float:
        return round(
            float(np.nanmean(np.minimum(abs(np.diff(self.seconds) / typical_step(self.seconds) - 1), 1))), 3
        )


def _rises(values: np.ndarray, *, steadily: bool = False) -> bool:
    """Whether numbers behave like a clock, perhaps one that repeats stamps or restarts."""
    known = values[: 2**16][np.isfinite(values[: 2**16])]
    steps = np.diff(known)
    forward = steps[steps > 0]
    if not len(forward) or 2 * len(known) < min(len(values), 2**16) or (steps < 0).sum() > 0.1 * len(forward):
        return False
    alike = np.mean(abs(forward / np.median(forward) - 1) < 0.25)
    return bool(
        alike > 0.95 and len(forward) > 0.95 * len(steps) if steadily else len(forward) > 0.3 * len(steps)
    )


def _first_text(column: Column) -> list[str]:
    cells = column.values[:50]
    return [cell for cell in (cells.tolist() if isinstance(cells, np.ndarray) else cells.to_pylist()) if cell]


def _holds_stamps(column: Column) -> bool:
    if not column.text:
        return column.values.dtype.kind == "M"
    cells = _first_text(column)
    return 2 * sum(len(cell) < 50 and bool(_STAMP.search(cell)) for cell in cells) > len(cells)


def _may_be_clock(column: Column) -> bool:
    if _holds_stamps(column):
        return True
    timed = column.unit.partition(" since ")[0] in SECONDS
    if column.text or column.declared_role or not (timed or column.unit in ("", "1")):
        return False
    if _STRONG.fullmatch(_plain(column.name)):
        return bool(np.isfinite(column.values).any())
    if timed or _WEAK.fullmatch(_plain(column.name)):
        return _rises(column.values)
    return "time" in column.name.casefold() and _rises(column.values, steadily=True)


def with_clocks(table: Table, settings: Settings, notes: list[str]) -> list[Table]:
    """The table with its time set, or unchanged if it has no clock. A clock for each channel splits it."""
    if table.time is not None:
        return [table]
    candidates = [column for column in table.columns if _may_be_clock(column)]
    starts = [i for i, column in enumerate(table.columns) if any(column is other for other in candidates)]
    stems = {_plain(column.name).rstrip("0123456789") for column in candidates}
    ends = [*starts[1:], len(table.columns)]
    if len(starts) > 1 and len(stems) == 1 and starts[0] == 0 and min(np.subtract(ends, starts)) > 1:
        parts = [replace(table, columns=table.columns[a:b]) for a, b in zip(starts, ends, strict=True)]
        return [timed for part in parts for timed in with_clocks(part, replace(settings, time=None), notes)]
    dates = _date_column(candidates)
    clocks = [column for column in candidates if column is not dates]
    if settings.time:
        name = settings.time if settings.time in (names := [c.name for c in table.columns]) else None
        name = name or pick(split_header(settings.time)[0], names, "it", "column")
        clocks = [table.columns[names.index(name)]]
    elif not clocks and (first := _unnamed_clock(table)):
        notes.append(f"took '{first.name}' for the time in seconds")
        clocks = [first]
    if not clocks:
        return [table]
    clock = _choose(clocks, dates, settings)
    if clock is None:
        return [table]
    bare = not (clock.column.unit or clock.column.text or settings.time_unit) and clock.origin is None
    if bare and (step := typical_step(clock.seconds[:100])) >= 2:
        notes.append(f"took '{clock.column.name}', which has no unit, for seconds: a sample every {step:g} s")
    others = [column for column in candidates if column is not clock.column]
    notes += [f"left out the second clock '{column.name}'" for column in others if column is not dates]
    kept = [
        column for column in table.columns if not any(column is other for other in (clock.column, *others))
    ]
    return [replace(table, columns=kept, time=clock.seconds, origin=clock.origin)]


def _date_column(candidates: list[Column]) -> Column | None:
    """A column of dates that stands beside one with the time of day."""
    texts = [(column, _first_text(column)[0]) for column in candidates if column.text]
    if any(re.match(r"\d+:", cell) for _, cell in texts):
        return next((column for column, cell in texts if ":" not in cell), None)
    return None


def _unnamed_clock(table: Table) -> Column | None:
    """A first column that rises in even steps of less than one, which no sample counter does."""
    first = table.columns[0]
    plain = not (first.text or first.unit or first.declared_role) and first.role == "sensor"
    if plain and len(table) > 9 and _rises(first.values, steadily=True) and typical_step(first.values) < 0.99:
        return first if len(table.columns) > 1 else None
    return None


def _choose(columns: list[Column], dates: Column | None, settings: Settings) -> _Clock | None:
    """The most even of several clocks, if they agree."""
    clocks, errors = [], []
    for column in columns:
        try:
            clocks.append(_Clock(column, *to_seconds(column, settings, dates)))
        except LumenError as error:
            errors.append(error)
    running = [
        c for c in clocks if np.isfinite(typical_step(c.seconds)) or np.isfinite(typical_step(-c.seconds))
    ]
    if len(running) > 1:
        running = [clock for clock in running if _rises(clock.seconds) or clock.origin is not None] or running
    if not running:
        if errors:
            raise errors[0]
        if settings.time or (len(clocks[0].seconds) > 1 and not (settings.rate or settings.recorded_rate)):
            raise LumenError(
                f"The time column '{columns[0].name}' cannot be read, or stands still. "
                "Name another with --time, its form with --time-format, or the sample rate with --rate."
            )
        return clocks[0] if len(clocks[0].seconds) == 1 else None
    best = min(running, key=lambda clock: clock.unevenness) if len(running) > 1 else running[0]
    for other in running:
        if other is not best and not _agree(best.seconds, other.seconds):
            one, two = (f"--time '{clock.column.name}'" for clock in (best, other))
            raise LumenError(f"It has two clocks that disagree. Choose one with {one} or {two}.")
    absolute = next((clock for clock in running if clock.origin is not None), best)
    if best.origin is None and absolute.origin is not None:
        return replace(best, origin=absolute.origin + float(np.nanmedian(absolute.seconds - best.seconds)))
    return best


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two clocks keep the same distance, but for the rounding of the coarser one and slight drift."""
    apart = (one - other)[np.isfinite(one - other)]
    if not len(apart):
        return False
    low, high = np.percentile(apart, [1, 99])
    span = np.subtract(*np.nanpercentile(one, [99, 1]))
    return bool(high - low <= min(2 * max(typical_step(one), typical_step(other)), 0.6 * span) + 1e-3 * span)


def no_clock(table: Table) -> LumenError:
    """The error for a table that needs a sample rate."""
    numeric = (column for column in table.columns if not column.text and column.values.dtype.kind == "f")
    rising = next((column.name for column in numeric if _rises(column.values)), None)
    other = f", or pass --time '{rising}' if that rising column is the time" if rising else ""
    return LumenError(f"It has no time column. Give its sample rate with --rate HZ{other}.")
