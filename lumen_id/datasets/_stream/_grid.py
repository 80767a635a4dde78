"""From rows with time stamps to samples on a uniform grid, with no knowledge of later rows."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from lumen_id.datasets._resampling._anti_alias import CUTOFF, ORDER
from lumen_id.datasets._stream._layout import Wanted

Status = Literal["ok", "held", "restart", "late", "jump", "damaged"]

_FASTER = 0.75  # of the grid's step: a source with a shorter one has rows between the samples
_SLOWER = 1.5  # and one with a step so many times as long leaves a third of them without readings
_GAP = 3.5  # steps of the source, after which its last commands are no longer known
_ON_TIME = 1e-3  # of a step
_STEPS_KEPT = 31  # from which the source's own step is told
_DRIFT_GAIN = 0.02  # the share of each row's lateness by which the grid follows the source's clock
_JUMP = 20  # steps: a stamp that is further from the last is believed only once the next row follows it
_LONGEST_GAP = 2000  # samples that are filled in as missing. After a longer gap a new run begins


class Placed(NamedTuple):
    """What a row adds: the ``samples`` that are due with it, which after a ``restart`` begin a new run."""

    time: float
    status: Status
    samples: Sequence[np.ndarray] = ()
    note: str = ""


class Grid:
    """A source at about the grid's rate gives a sample with each row, whatever its jitter and drift.

    A faster one gives each sample its last row. Where rows are missing, so are the readings.

    Attributes:
        start: The time of the run's first sample.
    """

    def __init__(self, wanted: Sequence[Wanted], dt: float, max_gap: float | None) -> None:
        self.start, self._dt, self._max_gap = math.nan, dt, max_gap or 0.0
        self._held = np.array([channel.held for channel in wanted], bool)
        self._smoother = _Smoother(wanted, dt)
        self._steps: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._step = dt
        self._suspect: tuple[float, np.ndarray] | None = None

    def place(self, time: float, values: np.ndarray, *, after_header: bool = False) -> Placed:
        """A jump of the clock is believed at once ``after_header``, as where one log follows another."""
        if math.isnan(self.start):
            return Placed(time, "ok", self._begin(time, values))
        suspect, self._suspect = self._suspect, None
        ahead, reach = time - self._time, _JUMP * max(self._dt, self._step)
        if 0 < ahead <= reach:
            samples = self._take(time, values)
            slower = self._step > _SLOWER * self._dt and len(self._steps) == _STEPS_KEPT
            note = "The source is slower than the model, so results are less sure. Fit at its rate." * slower
            return Placed(time, "ok" if samples else "held", samples, note)
        if abs(ahead) <= reach:
            note = (
                "The stamp is not after the last one. For a clock that is too coarse, give --recorded-rate."
            )
            return Placed(time, "late", note=note)
        followed = suspect is not None and 0 < time - suspect[0] <= reach
        if not (followed or after_header):
            self._suspect = time, values
            note = "The stamp is far from the last one. If all are, give --time-unit or --recorded-rate."
            return Placed(time, "jump", note=note)
        first, *later = [suspect, (time, values)] if suspect and followed else [(time, values)]
        gap = 0 < ahead <= _LONGEST_GAP * self._dt
        samples = (self._take if gap else self._begin)(*first)
        for row in later:
            samples += self._take(*row)
        if gap:
            return Placed(time, "ok", samples)
        return Placed(time, "restart", samples, "The clock has jumped, so a new run begins.")

    def _begin(self, time: float, values: np.ndarray) -> list[np.ndarray]:
        self._smoother.reset(time, values)
        self.start, self._time, self._values, self._used, self._due = time, time, values, True, 1
        return [values]

    def _take(self, time: float, values: np.ndarray) -> list[np.ndarray]:
        self._steps.append(time - self._time)
        self._step = median(self._steps)
        faster, position = self._step < _FASTER * self._dt, (time - self.start) / self._dt
        values = self._smoother.step(time, values, self._step, faster)
        if faster:
            newest = math.floor(position + _ON_TIME)
            own = position - newest <= _ON_TIME
        else:
            # The first stamps have jitter too, so at first the grid is less sure and follows more readily.
            near = abs(position - self._due) < 0.5 + 0.25 / self._due
            newest, own = self._due if near else round(position), True
            if abs(position - newest) > _ON_TIME:
                self.start += max(1 / (self._due + 1), _DRIFT_GAIN) * (position - newest) * self._dt
        samples = [
            values if own and k == newest else self._carried(k, values) for k in range(self._due, newest + 1)
        ]
        self._time, self._values, self._used = time, values, own and bool(samples)
        self._due += len(samples)
        return samples

    def _carried(self, sample: int, following: np.ndarray) -> np.ndarray:
        """A sample that has no row of its own. If a command has changed meanwhile, nothing says when it did."""
        age = self.start + sample * self._dt - self._time
        if age <= self._max_gap or (age < self._dt and not self._used):
            return self._values
        known = self._held & (following == self._values) & (age <= max(_GAP * self._step, self._dt))
        return np.where(known, self._values, np.nan)


class _Smoother:
    """The filter against aliasing of `read`, for uneven steps, on the channels that a model learned through it.

    It is the analogue Butterworth filter as a sum of modes, exact for a signal that runs straight between rows.
    """

    def __init__(self, wanted: Sequence[Wanted], dt: float) -> None:
        self._dt = dt
        self._always = np.array([channel.filtering == "causal" for channel in wanted], bool)
        self._if_faster = self._always | [not (channel.filtering or channel.held) for channel in wanted]
        self._filters = bool(self._if_faster.any())
        cutoff = 2 * np.pi * CUTOFF / dt
        poles = cutoff * np.exp(1j * np.pi * (2 * np.arange(ORDER) + ORDER + 1) / (2 * ORDER))
        self._residues = cutoff**ORDER / np.prod(poles[:, None] - poles + np.eye(ORDER), axis=1)
        self._poles = poles[:, None]

    def reset(self, time: float, values: np.ndarray) -> None:
        self._last, self._seen = values.copy(), np.where(np.isnan(values), -np.inf, time)
        self._modes = np.zeros((ORDER, len(values)), complex)

    def step(self, time: float, values: np.ndarray, own_step: float, faster: bool) -> np.ndarray:
        """The filtered row. In a faster source, a value that the row lacks may be one sample old."""
        known, elapsed = ~np.isnan(values), time - self._seen
        if self._filters:
            steps = np.minimum(elapsed, longest := 1.5 * max(self._dt, own_step))
            decay = np.exp(self._poles * steps)
            with np.errstate(all="ignore"):
                modes = decay * self._modes + (values - self._last) / steps * (decay - 1) / self._poles**2
            self._modes[:, known] = np.where((elapsed <= longest) & np.isfinite(modes), modes, 0)[:, known]
        self._last[known], self._seen[known] = values[known], time
        if faster:
            values = np.where(known | (elapsed < self._dt), self._last, np.nan)
        if self._filters:
            values = (
                values + (self._if_faster if faster else self._always) * (self._residues @ self._modes).real
            )
        return values
