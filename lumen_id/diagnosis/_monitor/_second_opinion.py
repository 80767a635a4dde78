"""A way out of an alarm that only a bad start has raised.

A pipeline whose first samples were bad has no healthy past to compare with, so nothing can refute its cases. But
a fault that was there from the start is also there for a pipeline that starts later.
"""

from collections.abc import Callable

from numpy.typing import ArrayLike

from lumen_id.diagnosis._monitor._fault_manager import CONFIRM
from lumen_id.diagnosis._monitor._open_loop import START_UP
from lumen_id.diagnosis._monitor._pipeline import Pipeline

_QUIET = 2 * CONFIRM  # samples without an alarm that vouch for a start
_BACK_OFF = 1.5  # each try begins this many times as late in the run as the last one failed


class SecondOpinion:
    """Tries later starts while the first is suspect. ``make`` gives a pipeline to try them with."""

    def __init__(self, make: Callable[[], Pipeline]) -> None:
        self._make = make
        self._spare: Pipeline | None = None
        self.reset()

    def reset(self) -> None:
        self.needed, self._suspect = True, False
        self._sample, self._quiet, self._begins = -1, 0, CONFIRM

    def step(self, first: Pipeline, commands: ArrayLike, readings: ArrayLike) -> Pipeline:
        """Follow a sample that ``first`` has taken in, and return the pipeline to go on with."""
        alarm = bool(first.cases)
        self._sample, self._quiet = self._sample + 1, 0 if alarm else self._quiet + 1
        self._suspect |= alarm and self._sample <= START_UP
        self.needed = self._sample <= START_UP or (self._suspect and self._quiet < _QUIET)
        if not self.needed or self._sample < self._begins:
            return first
        later = self._spare = self._spare or self._make()
        if self._sample == self._begins:
            later.reset(self._begins)
        later.step(commands, readings, False)
        if later.cases:
            self._begins = int(_BACK_OFF * self._sample)
        elif self._sample - self._begins >= _QUIET and alarm:
            self.needed, self._spare = False, first
            return later
        return first
