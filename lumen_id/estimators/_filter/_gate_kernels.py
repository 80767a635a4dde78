"""Which commands and readings a filter believes. ``f`` is the handle of a `Core`, and ``g`` that of its `Gate`.

A glitch and a true jump begin alike. So a reading outside the validation gate is held back, and the filter
coasts. If the sensor returns within `GLITCH` readings, nothing has happened. If it does not, the filter is
rewound and takes in the samples that it held back, so that the jump costs a delay and no information.
"""

import math
from typing import Any

import numpy as np

from lumen_id._compiled import finite, inline, jit

# The verdicts on a reading: taken in; NaN; no measurement at all; held back as an outlier; the last value
# again where a live sensor would give another, as a logger holds a slow one; the same for longer than this sensor
# usually takes; from a sensor that is not `usable`.
USED, MISSING, WILD, HELD, REPEATED, FROZEN, DROPPED = range(7)

GLITCH = 5  # readings: a departure that lasts longer is real
GATE = 8.0  # standard deviations of the innovation. A model's errors have heavy tails, so it is wide
_RETURN = 4.0  # and how near a sensor that is being held back must come again
WILD_READING = 100.0  # scales from both the prediction and the training data
_MISFIT_GATE = 5.0  # the gate is at least this many recent innovations wide, which lets a gradual change pass
_MISFIT_RATE = 0.5  # the weight of the latest one among them
# Page's cumulative sum, in standard deviations, of how far the prediction has moved away from a repeated
# reading: what each sample is forgiven, and the limit for a live sensor.
_SLACK, _LEFT_BEHIND = 0.25, 3.0
_STAIRS = (
    4  # a sensor whose readings come equally often this many times is a slow one, which the logger holds
)
_SUSPICIOUS = 0.2  # a gain in the evidence for a jump, as a share of what confirms one
# Noise shows as changes that zigzag, by this many of its standard deviations. White noise does so in 0.4 of
# all samples, and a smooth signal never.
_LEAST_ZIGZAG, _LARGEST_ZIGZAG, _JITTER_RATE, _NOISY = 0.1, 8.0, 1 / 32, 0.02
# The chances, for a live sensor, of one repeat and of a streak that are not used, and of a streak that is a fault.
_RARE, _UNLIKELY, _INCREDIBLE = 0.1, 1e-3, 1e-9
# An unknown command's error lasts, so that n samples of it add up as n² would of white noise: the n-th counts
# 2 n - 1 times. From this many times on, the readings alone place the state.
_LASTING = 50.0
_LONG_GAP = 25  # samples: a longer gap in a signal is no lower rate of logging


@inline
def _within(ends: np.ndarray, index: int, value: float) -> bool:
    return ends[0, index] <= value <= ends[1, index]


@inline
def unknown_variance(scale: float, samples: int) -> float:
    """The white noise that stands for a command which has been unknown for so many samples."""
    return 2.0 * scale * scale * min(2.0 * samples - 1.0, _LASTING)


@jit
def screen_commands(f: Any, g: Any) -> None:
    """Fill in ``g.commands`` and ``g.variances``. A command that is not believed keeps its last value."""
    gaps = f.command_gaps
    for i in range(len(gaps)):
        given, scale = f.commands[i], g.command_scale[i]
        possible, move = _within(g.possible_commands, i, given), abs(given - g.commands[i])
        unusual = possible and not (f.feedback or _within(g.usual_commands, i, given))  # a loop knows its own
        leap = unusual and move > scale
        g.leaps[i] = g.leaps[i] + 1 if leap else 0
        if 0 < g.leaps[i] <= GLITCH:
            gaps[i] += 1
            g.variances[i] = unknown_variance(min(move, GATE * scale), gaps[i])
        elif possible:
            # If it moved during a gap, it is not known when.
            g.variances[i] = (gaps[i] * move) ** 2 if gaps[i] <= g.usual_gaps[i] else 0.0
            if unusual and given == 0.0:  # shut, or a logger that has dropped out: the readings must tell
                g.variances[i] = _LASTING * g.usual_commands[0, i] ** 2 + unknown_variance(scale, _LONG_GAP)
            g.usual_gaps[i] = gaps[i] if gaps[i] <= _LONG_GAP else 0
            g.commands[i], gaps[i] = given, 0
        else:
            gaps[i] += 1
            g.variances[i] = unknown_variance(scale, gaps[i]) if gaps[i] > g.usual_gaps[i] else 0.0


@inline
def leaps_out(f: Any, g: Any, j: int, innovation: float) -> bool:
    """Whether a reading leaps out of the training range. That shows even while the prediction is vague."""
    reading, scale = f.readings[j], f.output_scale[j]
    return (
        g.glitches
        and abs(innovation) > scale
        and not _within(g.usual_readings, j, reading)
        and not abs(reading - g.believed[j]) <= scale
    )


@inline
def _note(g: Any, j: int, reading: float, distance: float) -> None:
    """Follow a sensor's repeats, resolution and jitter."""
    change = reading - g.last[j]
    g.last[j] = reading
    if change == 0.0:
        g.repeats[j] += 1
        g.closest[j] = min(g.closest[j], distance)
        return
    regular = 0 < g.repeats[j] <= _LONG_GAP and abs(g.repeats[j] - g.usual_repeats[j]) <= 1
    g.stairs[j] = g.stairs[j] + 1 if regular else 0
    g.usual_repeats[j], g.repeats[j], g.closest[j], g.stale[j] = g.repeats[j], 0, distance, False
    if finite(change):
        size, previous, earlier = abs(change), g.changes[j, 0], g.changes[j, 1]
        zigzag = (change * previous < 0.0) & (previous * earlier < 0.0)
        zigzag &= (size > _LEAST_ZIGZAG * g.noise[j]) & (size < _LARGEST_ZIGZAG * g.noise[j])
        g.jitter[j] += _JITTER_RATE * (zigzag - g.jitter[j])
        g.changes[j, 0], g.changes[j, 1] = change, previous
        g.resolution[j] = min(g.resolution[j], size) if g.resolution[j] else size


@inline
def _clipped(g: Any, j: int) -> bool:
    """Whether a sensor is at an end of its training range, as a flow meter at rest is."""
    return min(abs(g.last[j] - g.ends[0, j]), abs(g.last[j] - g.ends[1, j])) < _RETURN * g.noise[j]


@inline
def _chance_of_a_repeat(g: Any, j: int) -> float:
    """That of a live sensor where it is highest: in the middle of a step, or always if it is quiet or clipped."""
    step = g.resolution[j]
    dither = g.noise[j] ** 2 - step * step / 12.0  # the variance before rounding
    if g.jitter[j] > _NOISY and dither > 0.0 and not _clipped(g, j):
        return math.erf(step / math.sqrt(8.0 * dither))
    return 1.0


@inline
def _left_behind(f: Any, g: Any, j: int, evidence: float) -> bool:
    """Whether the prediction has moved away from a repeated reading, or is being dragged back to it as a jump."""
    deviation = f.deviations[j]
    further = (abs(f.innovations[j]) - g.closest[j]) / deviation
    beyond = further - 0.5 * g.resolution[j] / deviation
    g.lag[j] = max(g.lag[j] * (g.repeats[j] > 1) + beyond - _SLACK, 0.0)
    misleads = evidence > g.evidence[j] + _SUSPICIOUS and further > _SLACK and g.closest[j] < GATE * deviation
    return g.lag[j] > _LEFT_BEHIND or misleads


@jit
def _judge_repeat(f: Any, g: Any, j: int, far: bool, evidence: float) -> int:
    """The verdict on a reading that equals the last. A coarse, quiet or noise-free sensor rightly gives those."""
    chance, repeats, usual = _chance_of_a_repeat(g, j), g.repeats[j], g.usual_repeats[j]
    streak_chance = math.exp(repeats * math.log(chance))
    suspect = g.jitter[j] > _NOISY or not _within(g.usual_readings, j, f.readings[j])
    g.stale[j] |= far and g.outliers[j] > 0 and suspect  # it has dropped out to a constant
    g.stale[j] |= chance < _RARE or streak_chance < _INCREDIBLE
    g.stale[j] |= g.questions_repeats and _left_behind(f, g, j, evidence)
    if g.stale[j] and _clipped(g, j):  # the model may only have been late in getting there
        g.stale[j] = abs(f.innovations[j]) > _RETURN * g.noise[j]
    if g.stale[j]:
        return FROZEN if repeats > 2 * usual + GLITCH else REPEATED
    if streak_chance < _UNLIKELY or (g.stairs[j] >= _STAIRS and repeats <= usual + 1):
        return REPEATED
    return HELD if far else USED


@jit
def screen_readings(f: Any, g: Any, evidence: float) -> bool:
    """Fill in ``f.verdicts``, and say whether some sensor has been held back for longer than a glitch lasts.

    ``evidence`` is that for a jump so far, over the level at which one is believed.
    """
    lasting = False
    for j in range(len(f.readings)):
        reading, distance, deviation = f.readings[j], abs(f.innovations[j]), f.deviations[j]
        reach = WILD_READING * f.output_scale[j]
        if not (distance < reach + WILD_READING * deviation or abs(reading - g.nominal[j]) < reach):
            f.verdicts[j] = MISSING if np.isnan(reading) else WILD
            continue
        _note(g, j, reading, distance)
        g.evidence[j] = g.evidence[j] if g.repeats[j] else evidence
        width = max(_RETURN if g.outliers[j] else GATE, _MISFIT_GATE * math.sqrt(f.misfit[j]))
        far = distance > width * deviation or leaps_out(f, g, j, distance)
        if not f.usable[j]:
            verdict = DROPPED
        elif not g.glitches:
            verdict = USED
        elif g.repeats[j]:
            verdict = _judge_repeat(f, g, j, far, evidence)
        else:
            verdict = HELD if far else USED
        f.verdicts[j] = verdict
        if verdict != REPEATED:
            g.outliers[j] = g.outliers[j] + 1 if verdict == HELD else 0
        lasting |= g.outliers[j] > GLITCH
    return lasting


@jit
def keep_sample(f: Any, g: Any) -> bool:
    """Keep this sample if a reading is being held back, and say whether it is the first that is kept."""
    row, holding, fresh = g.kept[0], False, False
    for j in range(len(f.readings)):
        holding |= g.outliers[j] > 0
        fresh |= g.outliers[j] == 1 and f.verdicts[j] == HELD
    if not holding or row == len(g.kept_readings) or not (row or fresh):
        g.kept[0] = 0
        return False
    for i in range(len(g.commands)):
        g.kept_commands[row, i], g.kept_variances[row, i] = g.commands[i], g.variances[i]
    for j in range(len(f.readings)):
        g.kept_readings[row, j], g.kept_verdicts[row, j] = f.readings[j], f.verdicts[j]
    g.kept[0] = row + 1
    return row == 0


@jit
def release(f: Any, g: Any) -> None:
    """Believe the sensors that are being held back, from where each departed."""
    for j in range(len(f.readings)):
        for row in range(g.kept[0] - 1, -1, -1):
            if g.kept_verdicts[row, j] == HELD and g.outliers[j]:
                g.kept_verdicts[row, j] = USED
                g.outliers[j] -= 1
        if f.verdicts[j] == HELD:
            f.verdicts[j], g.believed[j] = USED, f.readings[j]
        g.outliers[j] = 0


@jit
def load_sample(f: Any, g: Any, row: int) -> None:
    for i in range(len(g.commands)):
        g.commands[i], g.variances[i] = g.kept_commands[row, i], g.kept_variances[row, i]
    for j in range(len(f.readings)):
        f.readings[j], f.verdicts[j] = g.kept_readings[row, j], g.kept_verdicts[row, j]


@jit
def admit(f: Any, g: Any) -> None:
    """Mark the readings that the update uses."""
    for j in range(len(f.readings)):
        f.used[j] = f.verdicts[j] == USED
        if f.used[j]:
            g.believed[j] = f.readings[j]
            f.misfit[j] += _MISFIT_RATE * ((f.innovations[j] / f.deviations[j]) ** 2 - f.misfit[j]) + 1e-100
