"""What a stream's header says: which cell is the time, and how the others become the wanted channels.

It applies the channel map of `read` to one row, with all of its rules at once.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._logs._clocks._names import is_symbol, is_time_name, says_time
from lumen_id.datasets._logs._formats._text._cells import COMMA, POINT, decimal_mark
from lumen_id.datasets._logs._formats._text._header import names_and_units
from lumen_id.datasets._logs._maps import apply_map, derive, is_kept, rules_by_column
from lumen_id.datasets._recording import Column, Recording, Table
from lumen_id.datasets._resampling._stamps import stated_scale, unix_scale
from lumen_id.datasets._run import matching, pick
from lumen_id.datasets._screening._checks import is_no_reading
from lumen_id.datasets._settings import ChannelRule, Settings
from lumen_id.datasets._units import conversion, normalise, split_header

_SWITCH = {"false": 0.0, "true": 1.0}
_MARKERS_BELOW = -273.0  # where all of the loggers' markers for "no reading" lie


@dataclass(frozen=True)
class Wanted:
    """A channel that a stream is to deliver.

    Attributes:
        held: Whether a value lasts until the next one, as a command's does.
        filtering: How the logs that a model learned from had been filtered, as in its `Channel`.
        optional: Whether it is NaN, and no error, if the stream lacks it.
    """

    name: str
    unit: str = ""
    held: bool = False
    filtering: str = "none"
    optional: bool = False


class Layout:
    """Turns the cells of a row into its time and the wanted channels, in their units."""

    def __init__(
        self, cells: list[str], units: list[str], wanted: Sequence[Wanted], settings: Settings
    ) -> None:
        names, units = names_and_units([cell.strip() for cell in cells], units)
        self.cells, self._settings, self._decimal = cells, settings, settings.decimal
        self._numbers_only = replace(
            settings,
            channels={
                n: replace(r, role=None) if r.role == "label" else r for n, r in settings.channels.items()
            },
        )
        self.clock = _clock(names, wanted, settings)
        columns = [Column(name, np.empty(0), unit) for name, unit in zip(names, units, strict=True)]
        self._time_scale = None if self.clock is None else stated_scale(columns[self.clock], settings)
        places = [place for place, name in enumerate(names) if name and place != self.clock]
        recording = Recording([Table([columns[place] for place in places])])
        rules = rules_by_column(recording.names, settings)
        routes = [(p, rule or ChannelRule()) for p in places for _, rule in rules.get(names[p], [("", None)])]
        apply_map(recording, self._numbers_only)
        self._mapped = recording.tables[0].columns
        self._compile(routes, units)

        channels = derive(self._mapped, self._numbers_only, [])
        self._derives = len(channels) > len(self._mapped)
        kept = [column.name for column in channels if is_kept(column, settings)]
        self._picks, changes = np.full(len(wanted), -1), np.tile([1.0, 0.0], (len(wanted), 1))
        for index, channel in enumerate(wanted):
            if not channel.optional or matching(channel.name, kept):
                if kept.count(name := pick(channel.name, kept, "the stream", "column")) > 1:
                    raise LumenError(f"The stream has two columns '{name}'. Rename one.")
                self._picks[index] = place = [column.name for column in channels].index(name)
                changes[index] = conversion(channels[place].unit, channel.unit, f"The column '{name}'")
        self._final_scale, self._final_offset = changes.T

    def _compile(self, routes: list[tuple[int, ChannelRule]], units: list[str]) -> None:
        """The rules of the recorded channels as arrays."""
        rules = [rule for _, rule in routes]
        self._sources = [place for place, _ in routes]
        self._missing = np.full(
            (max((len(rule.missing or ()) for rule in rules), default=0), len(rules)), np.nan
        )
        for index, rule in enumerate(rules):
            self._missing[: len(rule.missing or ()), index] = rule.missing or ()
        rows = [
            (
                r.scale,
                r.offset,
                *conversion(normalise(units[p] if r.unit is None else r.unit), r.to or "", ""),
            )
            for p, r in routes
        ]
        self._scale, self._offset, self._to_scale, self._to_offset = np.reshape(rows, (-1, 4)).T
        self._low, self._high = np.reshape([rule.valid or (-np.inf, np.inf) for rule in rules], (-1, 2)).T
        self._sensors = np.array([column.role == "sensor" for column in self._mapped], bool)

    def values(self, cells: list[str]) -> np.ndarray:
        """The wanted channels. A cell that holds no usable number is NaN."""
        self._decimal = self._decimal or decimal_mark([_plain(cells[place]) for place in self._sources])
        raw = np.array([self._number(cells[place]) for place in self._sources])
        with np.errstate(all="ignore"):
            values = (raw * self._scale + self._offset) * self._to_scale + self._to_offset
            values[(raw == self._missing).any(axis=0) | (values < self._low) | (values > self._high)] = np.nan
            if (values < _MARKERS_BELOW).any():
                values[self._sensors & is_no_reading(values)] = np.nan
            if self._derives:
                pairs = zip(self._mapped, values[:, None], strict=True)
                channels = derive(
                    [Column(c.name, value, c.unit) for c, value in pairs], self._numbers_only, []
                )
                values = np.concatenate([column.values for column in channels])
            values = np.concatenate((values, (np.nan,)))[self._picks] * self._final_scale + self._final_offset
        values[np.isinf(values)] = np.nan
        return values

    def time(self, cells: list[str]) -> float:
        """The row's stamp in seconds, or NaN. A date becomes Unix time."""
        assert self.clock is not None
        text, form = cells[self.clock].strip(), self._settings.time_format
        if not form and math.isfinite(count := self._number(text)):
            scale = self._time_scale or unix_scale(count) or 1.0
            return count / round(1 / scale) if scale < 1 else count * scale
        try:
            dated = f"1970-01-01 {text}" if text[2:3] == ":" else text
            stamp = datetime.strptime(text, form) if form else datetime.fromisoformat(dated)
        except ValueError:
            return math.nan
        return stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp()

    def _number(self, cell: str) -> float:
        if "," in cell or (self._decimal == "comma" and "." in cell):
            point, comma = (re.fullmatch(pattern, _plain(cell)) for pattern in (POINT, COMMA))
            if comma and (self._decimal == "comma" or not point):
                cell = cell.replace(".", "").replace(",", ".")
            elif point and (self._decimal or not comma):  # 1,234 is missing until a row has shown the mark
                cell = cell.replace(",", "")
        try:
            return float(cell)
        except ValueError:
            plain = _plain(cell)
            return (
                float(plain)
                if "," not in plain and re.fullmatch(POINT, plain)
                else _SWITCH.get(plain.casefold(), math.nan)
            )


def _plain(cell: str) -> str:
    """Without spaces around it or between its thousands."""
    return re.sub(r"(?<=\d)[\s'](?=\d{3}(?!\d))", "", cell.strip())


def _clock(names: list[str], wanted: Sequence[Wanted], settings: Settings) -> int | None:
    """The place of the time column. Only its name can tell, since no row has been seen."""
    if settings.time:
        name = settings.time if matching(settings.time, names) else split_header(settings.time)[0]
        return names.index(pick(name, names, "the stream", "column"))
    channels = [channel.name for channel in wanted]
    free = [] if settings.recorded_rate else [name for name in names if not matching(name, channels)]
    likely = [name for name in free if is_time_name(name) and (name == "t" or not is_symbol(name))]
    found = [name for name in likely if says_time(name)] or likely
    return names.index(found[0]) if found else None
