"""The validation gate: which commands and readings a filter accepts.

A glitch and a true jump begin alike. So a reading outside the gate is held back, and the filter coasts. If the
sensor returns within `GLITCH` readings, nothing has happened. If it does not, the filter is rewound and takes in
the samples that it held back, so that the jump costs a delay and no information.
"""

import math

import numpy as np

from lumen_id._compiled import Record, array, finite, inline, jit, variable
from lumen_id.estimators._filter._ekf import TINY, copy
from lumen_id.estimators._filter._records import Ekf
from lumen_id.models import Channels

# The verdicts on a reading: taken in; NaN; no measurement at all; held back as an outlier; the last value
# again where a live sensor would give another, as a logger holds a slow one; the same for longer than this sensor
# usually takes; from a sensor that was dropped.
USED, MISSING, WILD, HELD, REPEATED, FROZEN, DROPPED = range(7)

GLITCH = 5  # readings: a departure that lasts longer is real
_REPLAY = 10 * (GLITCH + 1)  # samples that are kept, which suffices for a sensor at a tenth of the rate
_GATE = 8.0  # standard deviations of the innovation. A model's errors have heavy tails, so it is wide
_RETURN = 4.0  # and how near a sensor that is being held back must come again
_RECENT_GATE = 5.0  # the gate is at least this many recent innovations wide, which lets a gradual change pass
_RECENT_WEIGHT = 0.5  # of the latest one among them
WILD_READING = 100.0  # scales from both the prediction and the training data
_WILD_COMMAND = 10.0  # training ranges beyond that range. A percentage given for a fraction is further
_UNDECLARED = 10.0  # scales: the width of a range that is not declared, for that purpose
_COMMAND_MARGIN, _READING_MARGIN = 0.25, 0.5  # scales beyond the training range, for an ordinary value
_QUIETEST = 1e-4  # the least noise of a sensor, in scales
# Page's cumulative sum, in standard deviations, of how far the prediction has moved away from a repeated
# reading: what each sample is forgiven, and the limit for a live sensor.
_SLACK, _LEFT_BEHIND = 0.25, 3.0
_STAIRS = 4  # a sensor whose readings come equally often this many times is a slow one that the logger holds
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


class GateState(Record):
    leaps: np.ndarray = array("inputs", dtype=np.int64)  # samples in a row at an unusual command
    accepted: np.ndarray = array("sensors", initial=np.nan)  # the last reading that was used
    last: np.ndarray = array("sensors", initial=np.nan)  # the last reading, used or not
    repeats: np.ndarray = array("sensors", dtype=np.int64)  # how often it has come again
    usual_repeats: np.ndarray = array("sensors", dtype=np.int64)  # how often the one before did
    stairs: np.ndarray = array("sensors", dtype=np.int64)  # readings in a row that came about equally often
    closest: np.ndarray = array("sensors")  # its least distance from the prediction
    cusum: np.ndarray = array("sensors")  # of how much further it has been, in standard deviations
    evidence: np.ndarray = array("sensors")  # for a jump, when the reading last changed
    change: np.ndarray = array("sensors")  # its last change
    earlier_change: np.ndarray = array("sensors")
    resolution: np.ndarray = array("sensors")  # the least change, or 0 before the first
    jitter: np.ndarray = array("sensors")  # the recent share of changes that zigzag as noise does
    stale: np.ndarray = array("sensors", dtype=np.bool_)  # whether its repeats are left out until it changes
    restarted: bool = variable(False)  # whether the filter has started again after bad first readings
    # The samples since a reading was first held back.
    kept: int = variable(0)
    kept_inputs: np.ndarray = array(_REPLAY, "inputs")
    kept_variances: np.ndarray = array(_REPLAY, "inputs")
    kept_readings: np.ndarray = array(_REPLAY, "sensors")
    kept_verdicts: np.ndarray = array(_REPLAY, "sensors", dtype=np.int64)


class Range(Record):
    low: np.ndarray
    high: np.ndarray

    def __init__(self, low: np.ndarray, high: np.ndarray, margin: np.ndarray | float = 0.0) -> None:
        self.low, self.high = low - margin, high + margin

    def contains(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.low) & (values <= self.high)


class Gate(Record):
    """The gate's settings, and its state."""

    glitches: bool  # whether outliers and repeats are left out at all
    questions_repeats: bool  # whether a repeated reading that the prediction leaves behind counts as frozen
    usual_commands: Range
    possible_commands: Range  # any other is wild
    trained_readings: Range  # at whose ends a sensor may clip
    usual_readings: Range
    nominal: np.ndarray  # of the readings
    noise: np.ndarray
    state: GateState

    def __init__(self, ekf: Ekf, *, glitches: bool, questions_repeats: bool) -> None:
        self.glitches, self.questions_repeats = bool(glitches), bool(questions_repeats)
        inputs, outputs = Channels(ekf.model.ports.inputs[: len(ekf.delays)]), ekf.model.ports.outputs
        low, high, scale, nominal = map(inputs.array, ("low", "high", "scale", "nominal"))
        usual = self.usual_commands = Range(low, high, _COMMAND_MARGIN * scale)
        declared = np.isfinite(usual.high - usual.low)
        width = np.where(declared, usual.high - usual.low, _UNDECLARED * scale)
        low, high = np.where(declared, [usual.low, usual.high], nominal)
        self.possible_commands = Range(low, high, _WILD_COMMAND * width + np.abs(nominal))
        low, high, scale, self.nominal = map(outputs.array, ("low", "high", "scale", "nominal"))
        self.trained_readings = Range(low, high)
        self.usual_readings = Range(low, high, _READING_MARGIN * scale)
        self.noise = np.maximum(outputs.array("noise"), _QUIETEST * scale)
        self.state = GateState(inputs=len(inputs), sensors=len(outputs))


@inline
def _within(span: Range, index: int, value: float) -> bool:
    return span.low[index] <= value <= span.high[index]


@inline
def unknown_variance(scale: float, samples: int) -> float:
    """The white noise that stands for a command which has been unknown for so many samples."""
    return 2.0 * scale * scale * min(2.0 * samples - 1.0, _LASTING)


@jit
def screen_commands(gate: Gate, ekf: Ekf) -> None:
    """Fill in the sample's inputs and their variances. A command that is not accepted keeps its last value."""
    sample, leaps, usual = ekf.sample, gate.state.leaps, gate.usual_commands
    gaps, variances = sample.command_gaps, sample.input_variances
    for i in range(len(gaps)):
        given, scale = sample.commands[i], ekf.input_scale[i]
        possible, move = _within(gate.possible_commands, i, given), abs(given - sample.inputs[i])
        unusual = possible and not (ekf.feedback or _within(usual, i, given))  # a loop knows its own
        leaps[i] = leaps[i] + 1 if unusual and move > scale else 0
        if 0 < leaps[i] <= GLITCH:
            gaps[i] += 1
            variances[i] = unknown_variance(min(move, _GATE * scale), gaps[i])
        elif possible:
            # If it moved during a gap, it is not known when.
            variances[i] = (gaps[i] * move) ** 2 if gaps[i] <= sample.usual_gaps[i] else 0.0
            if unusual and given == 0.0:  # shut, or a logger that has dropped out: the readings must tell
                variances[i] = _LASTING * usual.low[i] ** 2 + unknown_variance(scale, _LONG_GAP)
            sample.usual_gaps[i] = gaps[i] if gaps[i] <= _LONG_GAP else 0
            sample.inputs[i], gaps[i] = given, 0
        else:
            gaps[i] += 1
            variances[i] = unknown_variance(scale, gaps[i]) if gaps[i] > sample.usual_gaps[i] else 0.0


@inline
def leaps_out(gate: Gate, ekf: Ekf, j: int, distance: float) -> bool:
    """Whether a reading leaps out of the training range. That shows even while the prediction is vague."""
    reading, scale = ekf.sample.readings[j], ekf.output_scale[j]
    leaps = distance > scale and not abs(reading - gate.state.accepted[j]) <= scale
    return gate.glitches and leaps and not _within(gate.usual_readings, j, reading)


@inline
def _note(gate: Gate, j: int, reading: float, distance: float) -> None:
    """Follow a sensor's repeats, resolution and jitter."""
    state, repeats, change = gate.state, gate.state.repeats[j], reading - gate.state.last[j]
    state.last[j] = reading
    if change == 0.0:
        state.repeats[j], state.closest[j] = repeats + 1, min(state.closest[j], distance)
        return
    regular = 0 < repeats <= _LONG_GAP and abs(repeats - state.usual_repeats[j]) <= 1
    state.stairs[j] = state.stairs[j] + 1 if regular else 0
    state.usual_repeats[j], state.repeats[j], state.closest[j], state.stale[j] = repeats, 0, distance, False
    if finite(change):
        size, previous = abs(change), state.change[j]
        zigzag = (change * previous < 0.0) & (previous * state.earlier_change[j] < 0.0)
        zigzag &= (size > _LEAST_ZIGZAG * gate.noise[j]) & (size < _LARGEST_ZIGZAG * gate.noise[j])
        state.jitter[j] += _JITTER_RATE * (zigzag - state.jitter[j])
        state.change[j], state.earlier_change[j] = change, previous
        state.resolution[j] = min(state.resolution[j], size) if state.resolution[j] else size


@inline
def _left_behind(state: GateState, j: int, distance: float, deviation: float, evidence: float) -> bool:
    """Whether the prediction has moved away from a repeated reading, or is being dragged back to it as a jump."""
    further = (distance - state.closest[j]) / deviation
    beyond = further - 0.5 * state.resolution[j] / deviation
    state.cusum[j] = max(state.cusum[j] * (state.repeats[j] > 1) + beyond - _SLACK, 0.0)
    misleads = evidence > state.evidence[j] + _SUSPICIOUS and state.closest[j] < _GATE * deviation
    return state.cusum[j] > _LEFT_BEHIND or (misleads and further > _SLACK)


@jit
def _judge_repeat(gate: Gate, ekf: Ekf, j: int, far: bool, evidence: float) -> int:
    """The verdict on a reading that equals the last. A coarse, quiet or noise-free sensor rightly gives those."""
    state, ends, reading, noise = gate.state, gate.trained_readings, ekf.sample.readings[j], gate.noise[j]
    repeats, usual, step = state.repeats[j], state.usual_repeats[j], state.resolution[j]
    distance, noisy = abs(ekf.state.innovations[j]), state.jitter[j] > _NOISY
    unusual = not _within(gate.usual_readings, j, reading)
    clipped = min(abs(reading - ends.low[j]), abs(reading - ends.high[j])) < _RETURN * noise  # as at no flow
    dither = noise**2 - step * step / 12.0  # the variance before rounding (Sheppard's correction)
    # A live sensor's chance of a repeat where it is highest: in the middle of a step.
    chance = math.erf(step / math.sqrt(8.0 * dither)) if noisy and dither > 0.0 and not clipped else 1.0
    streak_chance = math.exp(repeats * math.log(chance))
    dropped_out = far and ekf.sample.outliers[j] > 0 and (noisy or unusual)
    state.stale[j] |= dropped_out or chance < _RARE or streak_chance < _INCREDIBLE
    if gate.questions_repeats:
        state.stale[j] |= _left_behind(state, j, distance, ekf.state.innovation_std[j], evidence)
    if state.stale[j] and clipped:  # the model may only have been late in getting there
        state.stale[j] = distance > _RETURN * noise
    if state.stale[j]:
        return FROZEN if repeats > 2 * usual + GLITCH else REPEATED
    if streak_chance < _UNLIKELY or (state.stairs[j] >= _STAIRS and repeats <= usual + 1):
        return REPEATED
    return HELD if far else USED


@jit
def screen_readings(gate: Gate, ekf: Ekf, evidence: float) -> bool:
    """Fill in the sample's verdicts, and say whether a sensor has been held back for longer than a glitch lasts.

    ``evidence`` is that for a jump so far, over its threshold.
    """
    state, sample, outliers, lasting = gate.state, ekf.sample, ekf.sample.outliers, False
    for j in range(ekf.n_sensors):
        reading, distance = sample.readings[j], abs(ekf.state.innovations[j])
        deviation, reach = ekf.state.innovation_std[j], WILD_READING * ekf.output_scale[j]
        if not (distance < reach + WILD_READING * deviation or abs(reading - gate.nominal[j]) < reach):
            sample.verdicts[j] = MISSING if np.isnan(reading) else WILD
            continue
        _note(gate, j, reading, distance)
        state.evidence[j] = state.evidence[j] if state.repeats[j] else evidence
        width = max(_RETURN if outliers[j] else _GATE, _RECENT_GATE * math.sqrt(ekf.state.recent_nis[j]))
        far = distance > width * deviation or leaps_out(gate, ekf, j, distance)
        if not ekf.adjustments.usable[j]:
            verdict = DROPPED
        elif not gate.glitches:
            verdict = USED
        elif state.repeats[j]:
            verdict = _judge_repeat(gate, ekf, j, far, evidence)
        else:
            verdict = HELD if far else USED
        sample.verdicts[j] = verdict
        if verdict != REPEATED:
            outliers[j] = outliers[j] + 1 if verdict == HELD else 0
        lasting |= outliers[j] > GLITCH
    return lasting


@jit
def keep_sample(gate: Gate, ekf: Ekf) -> bool:
    """Keep this sample if a reading is being held back, and say whether it is the first that is kept."""
    state, sample, row, holding, fresh = gate.state, ekf.sample, gate.state.kept, False, False
    for j in range(ekf.n_sensors):
        holding |= sample.outliers[j] > 0
        fresh |= sample.outliers[j] == 1 and sample.verdicts[j] == HELD
    if not holding or row == _REPLAY or not (row or fresh):
        state.kept = 0
        return False
    copy(state.kept_inputs[row], sample.inputs)
    copy(state.kept_variances[row], sample.input_variances)
    copy(state.kept_readings[row], sample.readings)
    copy(state.kept_verdicts[row], sample.verdicts)
    state.kept = row + 1
    return row == 0


@jit
def load_sample(gate: Gate, ekf: Ekf, row: int) -> None:
    state, sample = gate.state, ekf.sample
    copy(sample.inputs, state.kept_inputs[row])
    copy(sample.input_variances, state.kept_variances[row])
    copy(sample.readings, state.kept_readings[row])
    copy(sample.verdicts, state.kept_verdicts[row])


@jit
def release(gate: Gate, ekf: Ekf) -> int:
    """Accept the readings that are being held back, from where each departed. Return how many samples to replay."""
    state, sample, kept = gate.state, ekf.sample, gate.state.kept
    for j in range(ekf.n_sensors):
        for row in range(kept - 1, -1, -1):
            if state.kept_verdicts[row, j] == HELD and sample.outliers[j]:
                state.kept_verdicts[row, j] = USED
                sample.outliers[j] -= 1
        if sample.verdicts[j] == HELD:
            sample.verdicts[j], state.accepted[j] = USED, sample.readings[j]
        sample.outliers[j] = 0
    state.kept = 0
    return kept


@jit
def admit(gate: Gate, ekf: Ekf) -> None:
    """Mark the readings that the update uses."""
    state = ekf.state
    for j in range(ekf.n_sensors):
        state.used[j] = ekf.sample.verdicts[j] == USED
        if state.used[j]:
            gate.state.accepted[j] = ekf.sample.readings[j]
            nis = (state.innovations[j] / state.innovation_std[j]) ** 2
            state.recent_nis[j] += _RECENT_WEIGHT * (nis - state.recent_nis[j]) + TINY
