"""Bringing channels with any clocks onto one uniform grid."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lumen_id.datasets._limits import check_size
from lumen_id.datasets._notes import count_note, counted
from lumen_id.datasets._recording import Column, Recording, Table
from lumen_id.datasets._resampling._anti_alias import CUTOFF, DELAY, NOTE, ORDER
from lumen_id.datasets._resampling._stamps import typical_step
from lumen_id.datasets._run import constant_stretches
from lumen_id.datasets._settings import Settings

_EXACT = 2e-3  # of a step: stamps this close to a grid are on it
_HELD = ("command", "reference", "label")  # the roles whose values last until the next one
_SOLVER_POINTS = 100  # the most grid points for each of a variable-step solver's own, unless a rate is given

_WIDEST_SPIKE, _CALM = 3, 8  # a log's own samples: in a spike, and before it to tell it by
_LEAP = 10.0  # a spike is this many times the steps before it, the resolution, and its distance on return


def is_uniform(time: np.ndarray) -> bool:
    """Whether stamps lie on one grid with none missing."""
    if len(time) < 2:
        return bool(np.isfinite(time).all())
    error = np.linspace(time[0], time[-1], len(time))
    error -= time
    return bool(
        time[-1] > time[0]
        and max(error.max(), -error.min()) <= _EXACT * (time[-1] - time[0]) / (len(time) - 1)
    )


@dataclass(frozen=True)
class Pace:
    """How a clock runs.

    Attributes:
        time: Its stamps, with repeated ones spread out.
        step: The usual seconds between samples.
        anchor: A point of the grid that takes each sample at or just after its stamp.
        regular: Whether the samples keep to that grid, but for jitter and missing rows.
    """

    time: np.ndarray
    step: float
    anchor: float
    regular: bool


def pace(time: np.ndarray) -> Pace:
    if time[-1] == time[0]:
        return Pace(time, np.inf, time[0], False)
    if is_uniform(time):
        return Pace(time, (time[-1] - time[0]) / (len(time) - 1), time[0], True)
    spread = _spread(time)
    # A few repeated rows do not change the rate. Many mean that the stamps are coarser than the samples.
    stamps = np.unique(time)
    stamps = stamps if len(stamps) > 0.8 * len(time) else spread
    steps = np.diff(stamps)
    usual = steps[steps < 50 * np.median(steps)]
    for step in _step_candidates(stamps, steps):
        turns = (stamps - stamps[0]) / step
        phase = np.angle(np.exp(2j * np.pi * turns).mean()) / (2 * np.pi)
        late = (turns - phase + 0.5) % 1 - 0.5
        if np.mean(abs(late) < 0.4) > 0.99 and np.mean(np.diff(np.round(turns - phase)) == 0) < 0.01:
            shift = phase + late[late < 0.45].max()
            return Pace(spread, step, stamps[0] + (shift * step if abs(shift) > _EXACT else 0), True)
    return Pace(spread, _rounded(usual.mean(), 0.01), time[0], False)


def _table_pace(table: Table) -> Pace:
    time, found = table.time, pace(table.time)
    # A stiff solver takes most of its steps in an instant, and those say nothing about the rest of the run.
    finest = (time[-1] - time[0]) / (_SOLVER_POINTS * len(time)) if table.from_solver else 0
    return found if found.step >= finest else Pace(found.time, _rounded(finest, 0.25), time[0], False)


def _step_candidates(stamps: np.ndarray, steps: np.ndarray) -> list[float]:
    """Steps that a regular clock with these stamps may have, round ones first."""
    rough = np.median(steps)
    rough = steps[steps < 1.7 * rough].mean()
    fitted = (stamps[-1] - stamps[0]) / max(1, np.round(steps / rough).sum())
    return list(
        dict.fromkeys([_rounded(rough, 0.02), _rounded(rough, 0.002), _rounded(fitted, 1e-4), fitted])
    )


def _rounded(step: float, tolerance: float) -> float:
    """The nearby step, or step of a nearby rate, with the fewest digits."""
    for digits in range(1, 7):
        of_rate, of_step = 1 / float(f"{1 / step:.{digits}g}"), float(f"{step:.{digits}g}")
        near = min(of_rate, of_step, key=lambda other: abs(other - step))
        if abs(near / step - 1) <= tolerance:
            return near
    return step


def _spread(time: np.ndarray) -> np.ndarray:
    """Move samples that share a stamp apart, towards the next stamp and never earlier."""
    starts, counts = constant_stretches(time)
    if len(starts) == len(time):
        return time
    room = np.minimum(np.r_[np.diff(time[starts]), np.inf], typical_step(time))
    return time + (np.arange(len(time)) - np.repeat(starts, counts)) * np.repeat(room / counts, counts)


def gap_limit(time: np.ndarray) -> float:
    """The longest step between these stamps that is not a gap."""
    steps = np.diff(time[: 2**20])
    return 3.5 * float(np.percentile(steps[steps > 0], 90, method="lower")) if steps.any() else 0.0


def resample(
    recording: Recording, settings: Settings
) -> tuple[np.ndarray, list[Column], dict[str, np.ndarray]]:
    """One grid, every column on it, and the sensors that were filtered as they would be without that.

    A uniform table at the right rate is returned as it is.
    """
    paces = list(map(_table_pace, recording.tables))
    main = max(paces, key=lambda found: len(found.time))
    step = 1 / settings.rate if settings.rate and abs(settings.rate * main.step - 1) > 1e-5 else main.step
    same = all(np.array_equal(table.time, main.time) for table in recording.tables)
    if same and (len(main.time) == 1 or (step == main.step and is_uniform(main.time))):
        return main.time, [column for _, column in recording.columns()], {}

    first = np.ceil((min(found.time[0] for found in paces) - main.anchor) / step - _EXACT)
    end = max(found.time[-1] for found in paces)
    for found in paces if main.regular else ():
        if found.regular and abs(found.step / main.step - 1) < _EXACT:
            # Its last sample belongs to the grid point at or after it.
            point = np.ceil((found.time[-1] - main.anchor) / main.step - _EXACT)
            end = max(end, main.anchor + main.step * point)
    last = max(first, np.floor((end - main.anchor) / step + _EXACT))
    check_size(
        (last - first + 1) * (len(recording.names) + 1), "Choose a lower --rate, or check the time column."
    )
    # A simulator takes long steps where nothing happens, and they are no gaps.
    solved = [np.diff(table.time).max(initial=0) for table in recording.tables if table.from_solver]
    max_gap = settings.max_gap or 1.01 * float(max(solved, default=0))
    grid = _Grid(main.anchor + np.arange(first, last + 1) / (1 / step), step, max_gap, settings.causal)
    alive = np.zeros(len(grid.time), bool)
    for found in paces:
        alive |= grid.latest(found.time, max(max_gap, gap_limit(found.time), step))[1]
    columns, own_grid = [], main.regular and step == main.step
    for table, found in zip(recording.tables, paces, strict=True):
        columns += grid.place(table, found, alive, direct=found is main and own_grid)
    recording.notes += grid.notes(recording.tables)
    return grid.time, columns, grid.unfiltered


def _is_held(column: Column) -> bool:
    """Commands, references and labels are held, and so are switches: whole numbers with a few levels."""
    if column.role in _HELD:
        return True
    known = column.values[np.isfinite(column.values)]
    return bool(
        len(known) and np.ptp(known) <= 20 and np.all(known % 1 == 0) and np.mean(np.diff(known) != 0) < 0.02
    )


def _spikes(values: np.ndarray, width: int) -> np.ndarray:
    """How far lone leaps of up to ``width`` samples stand out. A filter would smear them into transients."""
    steps, spikes = np.abs(np.diff(values)), np.zeros(len(values))
    resolution = np.minimum.accumulate(np.where(steps > 0, steps, np.inf))  # so far, which keeps it causal
    before = np.flatnonzero((steps > _LEAP * resolution)[_CALM : max(len(steps) - width, 0)]) + _CALM
    for lag in range(1, _CALM + 1):
        before = before[steps[before] > _LEAP * steps[before - lag]]
    for k in before:
        away = values[k + 1 : k + width + 2] - values[k]
        length = np.argmax(_LEAP * np.abs(away) < steps[k])
        spikes[k + 1 : k + 1 + length] = away[:length]
    return spikes


@dataclass
class _Grid:
    time: np.ndarray
    step: float
    max_gap: float  # seconds, or 0 to tell it from each clock
    causal: bool
    unfiltered: dict[str, np.ndarray] = field(default_factory=dict)

    def gap(self, stamps: np.ndarray) -> float:
        return self.max_gap or gap_limit(stamps)

    def notes(self, tables: list[Table]) -> list[str]:
        rows = counted(max(map(len, tables)), "row")
        manner = "causally" if self.causal else "without delay, so not causally"
        repeated = sum((np.diff(table.time) == 0).sum() for table in tables)
        gaps = sum((np.diff(table.time) > self.gap(table.time)).sum() for table in tables)
        delay = f", which delays them by {DELAY * self.step:.3g} s" if self.causal else ""
        return [
            f"resampled {rows} to {len(self.time):,} at {1 / self.step:.6g} Hz, {manner}",
            *count_note(repeated, "repeated time stamp", "spread out {}"),
            *count_note(gaps, "gap", "left {} unfilled"),
            *count_note(len(self.unfiltered), "sensor", f"filtered {{}} {NOTE}{delay}"),
        ]

    def latest(self, stamps: np.ndarray, age: float) -> tuple[np.ndarray, np.ndarray]:
        """For each grid point, the last sample at or before it, and whether that is at most ``age`` old."""
        slack = _EXACT * min(self.step, age or self.step) / 2
        rows = np.searchsorted(stamps, self.time + slack, "right") - 1
        return rows, (rows >= 0) & (self.time - stamps[rows] <= age + slack)

    def place(self, table: Table, found: Pace, alive: np.ndarray, *, direct: bool) -> list[Column]:
        """The table's columns on the grid. With ``direct``, each row has a grid point of its own."""
        rows, fresh = self.latest(found.time, max(self.max_gap, 0.95 * self.step))
        columns = []
        for column in table.columns:
            values = column.values
            if column.text:
                placed = np.where((rows >= 0) & alive, values[rows], "")
            elif not (known := np.isfinite(values)).any():
                placed = np.full(len(self.time), np.nan)
            elif direct and column.role not in _HELD:
                placed = np.where(fresh, values[rows], np.nan)
            elif _is_held(column):
                stamps = found.time[known]
                last, recent = self.latest(stamps, np.inf)
                if column.role == "sensor":
                    recent &= self.latest(stamps, self.gap(stamps))[1]
                placed = np.where(recent & alive, values[known][last], np.nan)
            else:
                placed = self._sensor(column.name, found.time[known], values[known])
            columns.append(Column(column.name, placed, column.unit, column.role))
        return columns

    def _sensor(self, name: str, stamps: np.ndarray, values: np.ndarray) -> np.ndarray:
        limit, steps = self.gap(stamps), np.diff(stamps)
        own = steps[steps <= gap_limit(stamps)].mean() if limit and steps.any() else np.inf
        faster = own < 0.75 * self.step
        limit = max(limit, 0.999 * self.step) if faster else limit
        rows, known = self.latest(stamps, limit)
        if not self.causal:
            known = (rows >= 0) & (np.r_[steps, np.inf][rows] <= limit)
            known |= self.latest(stamps, min(own, self.step) / 2)[1]

        def sampled(signal: np.ndarray) -> np.ndarray:
            return np.where(
                known, signal[rows] if self.causal else np.interp(self.time, stamps, signal), np.nan
            )

        if not faster:
            return sampled(values)
        self.unfiltered[name] = sampled(values)
        return sampled(self._low_pass(values, own, np.flatnonzero(steps > limit) + 1))

    def _low_pass(self, values: np.ndarray, own_step: float, gaps: np.ndarray) -> np.ndarray:
        """Filter each stretch between gaps by itself, starting as if at rest."""
        from scipy.signal import butter, sosfilt, sosfiltfilt

        sections = butter(ORDER, CUTOFF / self.step, fs=1 / own_step, output="sos")
        result, width = np.empty(len(values)), min(round(self.step / own_step), _WIDEST_SPIKE)
        for start, end in pairwise([0, *gaps, len(values)]):
            spikes = _spikes(values[start:end], width)
            change = values[start:end] - spikes - values[start]
            if self.causal:  # a spike acts until it is known for one, which is for one new sample at most
                result[start:end] = sosfilt(sections, change)
                if spikes.any():
                    response = sosfilt(sections, np.eye(1, width)[0])
                    result[start:end] += np.convolve(spikes, response)[: end - start]
            else:
                padding = min(end - start - 1, round(6 * self.step / own_step))
                result[start:end] = sosfiltfilt(sections, change, padtype="even", padlen=padding)
            result[start:end] += values[start]
        return result
