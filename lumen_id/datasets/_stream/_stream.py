"""Lines of delimited text, as they arrive."""

import math
from collections.abc import Sequence

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.datasets._logs._formats._text._delimited import DELIMITERS, split_lines
from lumen_id.datasets._logs._formats._text._header import is_units, is_value, is_word
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._stream._grid import Grid, Placed
from lumen_id.datasets._stream._layout import Layout, Wanted

LONGEST_LINE = 100_000  # characters
_NO_HEADER = "The stream must begin with a header that names its columns, as in: time,valve,pressure"


class Stream:
    """Turns lines into samples of the wanted channels, ``dt`` seconds apart."""

    def __init__(self, wanted: Sequence[Wanted], dt: float, settings: Settings) -> None:
        if settings.burn or settings.merge or not settings.causal or settings.layout == "rows":
            log.warning(
                "A stream is read causally, row by row. The map's burn, merge and layout do not apply."
            )
        self.grid = Grid(wanted, dt, settings.max_gap)
        self._wanted, self._settings = wanted, settings
        self._row_step = 1 / (settings.recorded_rate or settings.rate or 1 / dt)  # where rows have no stamps
        self._layout: Layout | None = None
        self._delimiter, self._header, self._rows = ",", list[str](), 0
        self._under_header = False  # whether the last line was a header
        self._first_row = True  # whether no row has come since
        self._problem = LumenError(_NO_HEADER)

    def take(self, line: str) -> Placed | None:
        """What this line adds, or None if it is no row: a header, a row of units, a comment or an empty line."""
        if len(line) >= LONGEST_LINE:
            return self._damaged(f"The line has over {LONGEST_LINE:,} characters.")
        if not (line := line.replace("\0", "").replace("\r", "").lstrip("\ufeff").rstrip("\n")).strip():
            return None
        cells, under_header = split_lines([line], self._delimiter)[0], self._under_header
        self._under_header = False
        if under_header and is_units(cells) and all(cell.strip() == "1" for cell in filter(is_value, cells)):
            self._adopt(self._header, cells)
            return None
        plain_row = self._layout is not None and any(map(is_value, cells)) and cells != self._header
        if not plain_row and self._is_heading(line):
            return None
        comment = line.startswith("#") and not (plain_row and len(cells) == len(self._header))  # not #N/A
        if comment or (self._layout is None and not line.strip(self._delimiter)):
            return None
        self.check_header()
        assert self._layout is not None
        layout, count = self._layout, len(self._layout.cells)
        if len(cells) != count and any(map(str.strip, (*cells[count:], *layout.cells[len(cells) :]))):
            return self._damaged(f"The row has {len(cells)} cells, and the header {count}.")
        values = layout.values(cells)
        if layout.clock is None:
            return self._counted(values)
        if math.isnan(time := layout.time(cells)):
            return self._damaged(f"The stamp {cells[layout.clock]!r:.40} cannot be read. See --time-format.")
        after_header, self._first_row = self._first_row, False
        return self.grid.place(time + self._settings.clock_offset, values, after_header=after_header)

    def check_header(self) -> None:
        """Raise what was wrong with the header, unless one has been understood."""
        if self._layout is None:
            raise self._problem

    def _counted(self, values: np.ndarray) -> Placed:
        if not self._rows:
            log.info(f"The rows are taken to be {self._row_step:g} s apart. --time names a column of stamps.")
        self._rows += 1
        return self.grid.place((self._rows - 1) * self._row_step + self._settings.clock_offset, values)

    def _damaged(self, note: str) -> Placed:
        """Without stamps, a damaged row still takes up its sample."""
        self.check_header()
        if self._layout is not None and self._layout.clock is None:
            return self._counted(np.full(len(self._wanted), np.nan))._replace(status="damaged", note=note)
        return Placed(math.nan, "damaged", note=note)

    def _is_heading(self, line: str) -> bool:
        """Take in a header. Above the first one, any line but one of numbers is a title."""
        splits = {delimiter: split_lines([line], delimiter)[0] for delimiter in DELIMITERS}
        # Names and decimals may hold commas and spaces, so those separate cells only if nothing else does.
        delimiter = max(splits, key=lambda mark: (len(splits[mark]) > 1, DELIMITERS[mark], len(splits[mark])))
        cells = splits[delimiter]
        if sum(map(is_value, cells)) > (words := sum(map(is_word, cells))) or not words:
            return False
        if cells != self._header:
            if self._layout is not None and not self._is_new_header(cells):
                return False
            self._adopt(cells, [])
        self._header, self._delimiter = cells, delimiter
        self._under_header = self._first_row = True
        return True

    def _is_new_header(self, header: list[str]) -> bool:
        """Whether a line in the midst of the rows is a new header, and not a damaged row."""
        try:
            Layout(header, [], self._wanted, self._settings)
        except LumenError:  # if its columns have moved, the rows must not be read by the old one
            pairs = zip(header, self._header, strict=False)
            return len(header) == len(self._header) and any(
                new != old and new in self._header for new, old in pairs
            )
        return True

    def _adopt(self, header: list[str], units: list[str]) -> None:
        """An error waits for the first row, since a later line may be the true header, or give its units."""
        try:
            self._layout = Layout(header, units, self._wanted, self._settings)
        except LumenError as error:
            self._layout, self._problem = None, LumenError(f"Cannot use the header: {error}")
