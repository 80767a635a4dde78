"""Signals that repeat themselves or are absent, measured against the rate at which each has been coming.

``w`` is the handle of a `Watch`, and ``f`` and ``g`` are those of a `Core` and its `Gate`.
"""

from typing import Any

import numpy as np

from lumen_id._compiled import finite, inline, jit
from lumen_id.diagnosis._gaps import BRIEF_GAP, GAP_MARGIN
from lumen_id.diagnosis._monitor._shadows import SETTLING
from lumen_id.estimators.internal import WILD

REPEATS, ABSENCES = 0, 1  # the rows of a watch's streaks
INTERVALS = 4  # between readings, from which a sensor's period is taken


@inline
def _count(w: Any, row: int, j: int, ended: bool) -> None:
    """Lengthen a streak or end it. The usual one is the second longest of the last few, so one dropout is no rate."""
    if not ended:
        w.streaks[row, j] += 1.0
        return
    if w.counts[row, j]:
        w.past_streaks[row, j, w.counts[row, j] % INTERVALS] = w.streaks[row, j]
        longest, second = 0.0, 0.0
        for k in range(INTERVALS):
            streak = w.past_streaks[row, j, k]
            longest, second = max(longest, streak), max(second, min(longest, streak))
        w.usual[row, j] = usual = longest if w.counts[row, j] == 1 else second
        w.streak_limits[row, j] = max(
            w.healthy_limits[row, j], GAP_MARGIN * usual + BRIEF_GAP if usual else 0.0
        )
    w.streaks[row, j] = 0.0
    w.counts[row, j] += 1


@jit
def count_readings(w: Any, f: Any) -> bool:
    """Update the sensors' streaks, and say whether the sample lacks every reading although one is due."""
    streaks, limits, usual = w.streaks, w.streak_limits, w.usual
    w.stale[0], w.holding[0], any_present, due = False, False, False, False
    for j in range(len(f.readings)):
        reading = w.last[j] if w.withheld[j] else f.readings[j]
        present = f.verdicts[j] != WILD and finite(reading)
        if present:
            _count(w, REPEATS, j, reading != w.last[j])
            w.last[j] = reading
        elif finite(reading):  # a sentinel is no sign of a slow sensor
            limits[ABSENCES, j] = w.healthy_limits[ABSENCES, j]
        _count(w, ABSENCES, j, present)
        w.fresh[j], absent = present and not w.withheld[j], streaks[ABSENCES, j]
        waiting = w.healthy_gaps[j] < usual[ABSENCES, j] and 0 < absent <= usual[ABSENCES, j] + 1
        w.filled[j] = f.outputs[j] if waiting or w.withheld[j] or (present and w.pending[j]) else reading
        # A logger may hold a slow sensor's value. If it did so in the healthy data, the model allows for that.
        holds = streaks[REPEATS, j] < usual[REPEATS, j] and finite(w.healthy_limits[REPEATS, j])
        for k in range(1, min(w.counts[REPEATS, j], INTERVALS + 1) if holds else 0):
            holds &= (
                w.past_streaks[REPEATS, j, k % INTERVALS] >= usual[REPEATS, j] - 1
            )  # a coarse one is irregular
        w.held[j], w.withheld[j] = w.last[j] if holds else np.nan, False
        w.holding[0] |= holds
        w.stale[0] |= streaks[REPEATS, j] > limits[REPEATS, j] or absent > limits[ABSENCES, j]
        any_present |= present
        due |= absent > max(usual[ABSENCES, j], w.healthy_gaps[j])
    return due and not any_present


@jit
def count_commands(w: Any, f: Any, g: Any) -> None:
    """Mark the commands that are lost. Nothing can be tested until they act again, and the filter has settled."""
    w.blind[0] = max(w.blind[0] - 1, 0)
    for i in range(len(w.lost)):
        gap, usual = f.command_gaps[i], g.usual_gaps[i]
        w.lost[i] = gap > GAP_MARGIN * usual + BRIEF_GAP
        w.commands[i] = g.commands[i] if gap <= usual else f.commands[i]
        if w.lost[i]:
            w.blind[0] = max(w.blind[0], f.delays[i] + SETTLING)
