"""A way out of an alarm that only a bad start has raised.

A monitor whose first samples were bad has no healthy past to compare with, so nothing can refute its cases. But
a fault that was there from the start is also there for a monitor that starts later.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from lumen_id.diagnosis._monitor._casebook import CONFIRM
from lumen_id.diagnosis._monitor._shadows import START_UP

if TYPE_CHECKING:
    from lumen_id.diagnosis._monitor._monitor import Monitor

_QUIET = 2 * CONFIRM  # samples without an alarm that vouch for a start
_BACK_OFF = 1.5  # each try begins this many times as late in the run as the last one failed


class SecondOpinion:
    """Tries later starts while the first is in doubt. ``make`` gives a monitor to try them with."""

    def __init__(self, make: Callable[[], "Monitor"]) -> None:
        self._make = make
        self._other: Monitor | None = None
        self.reset()

    def reset(self) -> None:
        self.needed, self._doubtful = True, False
        self._sample, self._quiet, self._begins = -1, 0, CONFIRM

    def step(self, commands: ArrayLike, readings: ArrayLike, alarm: bool) -> "tuple[Monitor, int] | None":
        """Follow one sample. Return a monitor that has found the plant healthy, and the sample where it began."""
        self._sample, self._quiet = self._sample + 1, 0 if alarm else self._quiet + 1
        self._doubtful |= alarm and self._sample <= START_UP
        self.needed = self._sample <= START_UP or (self._doubtful and self._quiet < _QUIET)
        if not self.needed or self._sample < self._begins:
            return None
        other = self._other = self._other or self._make()
        if self._sample == self._begins:
            other.reset()
        if other.step(commands, readings).alarm:
            self._begins = int(_BACK_OFF * self._sample)
        elif self._sample - self._begins >= _QUIET and alarm:
            self.needed = False
            return other, self._begins
        return None
