"""Signals that repeat themselves or are absent, measured against the rate at which each has been coming."""

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import Record, array, finite, inline, jit, variable
from lumen_id.diagnosis._gaps import BRIEF_GAP, GAP_MARGIN, SLOWEST
from lumen_id.estimators.internal import FROZEN, GLITCH, WILD, Ekf

SETTLING = 10  # samples in which the filter finds the state again once the commands are known
_LIVE_REPEATS = 10  # the most that a sensor which was frozen may repeat itself, to seem alive
_INTERVALS = 4  # between readings, from which a sensor's period is taken
# Glitches are rare. A sensor with more outliers than two glitches make, among about so many readings, has a fault.
_MOST_OUTLIERS, _RECENT = 2 * GLITCH, 32


class Streaks(Record):
    """For each sensor, the samples in a row that repeat its last reading, or those that lack one."""

    healthy_limit: np.ndarray
    limit: np.ndarray = array("sensors")  # at the sensor's present rate
    length: np.ndarray = array("sensors")
    usual: np.ndarray = array("sensors")  # the length between two readings at that rate
    past: np.ndarray = array("sensors", _INTERVALS)  # the last few lengths, as a ring
    ended: np.ndarray = array("sensors", dtype=np.int64)  # how many there have been

    def __init__(self, healthy_limit: np.ndarray) -> None:
        super().__init__(sensors=len(healthy_limit))
        self.healthy_limit = np.array(healthy_limit, np.float64)

    def clear(self) -> None:
        super().clear()
        self.limit[:] = np.maximum(self.healthy_limit, SLOWEST)


class SignalCheck(Record):
    healthy_gaps: np.ndarray
    repeats: Streaks
    absences: Streaks
    stale: bool = variable(False)  # whether any streak is over its limit
    empty: bool = variable(False)  # whether the sample has no reading, although one is due
    last: np.ndarray = array("sensors", initial=np.nan)
    fresh: np.ndarray = array("sensors", dtype=np.bool_)  # whether each reading is a new measurement
    on_time: np.ndarray = array("sensors", dtype=np.bool_)  # or at least not overdue, at the sensor's rate
    used: np.ndarray = array("sensors", dtype=np.bool_)
    pending: np.ndarray = array("sensors", dtype=np.bool_)  # whether it is held back, and may prove a glitch
    recent_outliers: np.ndarray = array("sensors")  # a leaky count
    glitch: np.ndarray = array("sensors", dtype=np.bool_)  # whether it is pending, and few others were
    outliers: np.ndarray = array("sensors")  # the normalised innovation squared of a reading that is rejected
    cleaned: np.ndarray = array("sensors")  # readings, or estimates where they were not used
    filled: np.ndarray = array("sensors")  # or only for a possible glitch, and between those of a slow sensor
    # A logger may hold a slow sensor's value. The filter is not given that again.
    holding: bool = variable(False)
    held: np.ndarray = array("sensors", initial=np.nan)  # the value that is expected again next
    withheld: np.ndarray = array("sensors", dtype=np.bool_)  # whether it came
    commands: np.ndarray = array("commands")  # held between the values of one that is logged at a lower rate
    lost: np.ndarray = array("commands", dtype=np.bool_)
    blind: int = variable(0)  # samples for which nothing can be tested

    def __init__(self, n_commands: int, limits: np.ndarray) -> None:
        self.repeats, self.absences = map(Streaks, limits)
        self.healthy_gaps = (self.absences.healthy_limit - BRIEF_GAP) / GAP_MARGIN
        super().__init__(sensors=len(self.healthy_gaps), commands=n_commands)

    def without_held(self, measurements: ArrayLike) -> ArrayLike:
        """The measurements with NaN where a logger only holds a slow sensor's last value."""
        try:
            values = np.array(measurements, np.float64).reshape(self.held.shape)
        except (TypeError, ValueError):
            return measurements  # for the filter to refuse
        self.withheld[:] = values == self.held
        return np.where(self.withheld, np.nan, values)

    def check_unfiltered(self, ekf: Ekf, plausible: np.ndarray, possible: np.ndarray, waited: int) -> None:
        """In place of `check_signals`, while the filter is waiting for its first commands."""
        self.commands[:], self.filled[:], self.used[:] = ekf.sample.commands, ekf.sample.readings, plausible
        self.cleaned[:] = np.where(plausible, self.filled, ekf.report.outputs)
        self.lost[:], self.empty = ~possible & (waited > BRIEF_GAP), not plausible.any()

    def is_alive(self, sensor: int) -> bool:
        """Whether a sensor that was frozen or missing gives readings again, at whatever rate."""
        return all(
            streaks.length[sensor] <= min(max(streaks.usual[sensor], allowed), streaks.limit[sensor])
            for streaks, allowed in ((self.repeats, _LIVE_REPEATS), (self.absences, 0))
        )


@inline
def _count(streaks: Streaks, j: int, ends: bool) -> None:
    """Lengthen a streak or end it. The usual one is the second longest of the last few, so one dropout is no rate."""
    if not ends:
        streaks.length[j] += 1.0
        return
    if streaks.ended[j]:
        streaks.past[j, streaks.ended[j] % _INTERVALS] = streaks.length[j]
        longest, second = 0.0, 0.0
        for k in range(_INTERVALS):
            longest, second = max(longest, streaks.past[j, k]), max(second, min(longest, streaks.past[j, k]))
        streaks.usual[j] = usual = longest if streaks.ended[j] == 1 else second
        streaks.limit[j] = max(streaks.healthy_limit[j], GAP_MARGIN * usual + BRIEF_GAP if usual else 0.0)
    streaks.length[j] = 0.0
    streaks.ended[j] += 1


@inline
def _is_held(repeats: Streaks, j: int) -> bool:
    """Whether a logger will repeat this reading. If it did so in the healthy data, the model allows for that."""
    holds = repeats.length[j] < repeats.usual[j] and finite(repeats.healthy_limit[j])
    for k in range(1, min(repeats.ended[j], _INTERVALS + 1) if holds else 0):
        holds &= repeats.past[j, k % _INTERVALS] >= repeats.usual[j] - 1  # a coarse sensor is irregular
    return holds


@jit
def check_signals(check: SignalCheck, ekf: Ekf) -> None:
    """Take in the sample that the filter has just screened."""
    sample, state, repeats, absences = ekf.sample, ekf.state, check.repeats, check.absences
    check.stale = check.holding = any_present = due = False
    for j in range(ekf.n_sensors):
        withheld, usable = check.withheld[j], ekf.adjustments.usable[j]
        reading = check.last[j] if withheld else sample.readings[j]
        present = sample.verdicts[j] != WILD and finite(reading)
        if present:
            _count(repeats, j, reading != check.last[j])
            check.last[j] = reading
        elif finite(reading):  # a sentinel is no sign of a slow sensor
            absences.limit[j] = absences.healthy_limit[j]
        _count(absences, j, present)
        absent, usual = absences.length[j], absences.usual[j]
        check.fresh[j], check.on_time[j] = present and not withheld, absent <= usual
        check.used[j], check.pending[j] = state.used[j], sample.outliers[j] > 0 and usable
        if check.fresh[j]:
            check.recent_outliers[j] += check.pending[j] - check.recent_outliers[j] / _RECENT
        check.glitch[j] = check.pending[j] and check.recent_outliers[j] <= _MOST_OUTLIERS
        if check.fresh[j] or not usable:  # an outlier stands until its sensor is read again
            rejected = check.pending[j] or sample.verdicts[j] == FROZEN
            check.outliers[j] = (state.innovations[j] / state.innovation_std[j]) ** 2 if rejected else 0.0
        between = withheld or (check.healthy_gaps[j] < usual and 0 < absent <= usual + 1)
        check.filled[j] = state.outputs[j] if between or (present and check.pending[j]) else reading
        check.cleaned[j] = sample.readings[j] if state.used[j] else state.outputs[j]
        check.held[j], check.withheld[j] = check.last[j] if _is_held(repeats, j) else np.nan, False
        check.holding |= finite(check.held[j])
        check.stale |= repeats.length[j] > repeats.limit[j] or absent > absences.limit[j]
        any_present |= present
        due |= absent > max(usual, check.healthy_gaps[j])
    check.empty, check.blind = due and not any_present, max(check.blind - 1, 0)
    for i in range(ekf.n_commands):
        gap, usual_gap = sample.command_gaps[i], sample.usual_gaps[i]
        check.lost[i] = gap > GAP_MARGIN * usual_gap + BRIEF_GAP
        check.commands[i] = sample.inputs[i] if gap <= usual_gap else sample.commands[i]
        if check.lost[i]:  # nothing can be tested until it acts again, and the filter has settled
            check.blind = max(check.blind, ekf.delays[i] + SETTLING)
