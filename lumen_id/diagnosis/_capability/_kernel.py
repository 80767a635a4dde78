"""The capability monitor's compiled step. Fitting runs the same code, and reads what each stage leaves.

Signals are the commands, the measurements and the references, in that order, standardised. A cascade of
first-order filters remembers their past. Two regressions on that memory predict each measurement: a one-step
predictor from all signals, which is quick to show a change, and a free-run predictor from the commands alone,
which does not adapt to it. ``m``, ``p`` and ``n`` count the commands, the measurements and all signals.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from lumen_id._compiled import Record, array, finite, inline, jit, pasted
from lumen_id._errors import LumenError

# The gain of each stage of the cascade: three pure delays, then ever slower smoothing.
MEMORY = (1.0, 1.0, 1.0, 0.5, 0.25, 0.1, 0.03, 0.01)
QUICK_STAGE, SLOW_STAGE = RANGE_STAGES = 4, 6  # those whose range is watched
# The gains of the residuals' moving averages: two of the one-step kind, two of the free-run kind, and last the
# free-run kind less its own mean so far. That one shows a change within a run, however much runs differ.
RESPONSE = (0.4, 0.06, 0.3, 0.05, 0.15)
NOISE = (0.08, 0.015)  # the same for the noise power
VARIANCE_TERMS = 5
# Tests in the order in which they are blamed, and where each group starts. Those for gaps and for the hard bounds
# have fixed thresholds. The rest are calibrated.
TESTS = ("missing", *["range"] * 3, *["noise"] * 3, *["response"] * len(RESPONSE), "range", "range", "region")
GAP_TEST, BOUNDS_TEST, COMMAND_TESTS, NOISE_TESTS, TOTAL_NOISE_TEST, RESPONSE_TESTS = 0, 1, 2, 4, 6, 7
MEASUREMENT_TESTS, REGION_TEST = 12, 14
# The fields that a file stacks into one array, and along which axis.
_STACKED = {
    "channels": (("centre", "scale", "longest_gap", "low", "high"), 0),
    "edges": (("lower", "lower_tail", "upper", "upper_tail"), 1),
    "levels": (("usual", "span"), 0),
}

FEATURES, RESIDUALS, SMOOTHED, STATISTICS = range(4)  # the stages of a step
ERROR, TERMS = 0, 1  # the columns of `State.residuals` at which these start
CHANGE, SQUARED_STEP = len(RESPONSE) - 1, len(RESPONSE)  # the last rows of `State.smoothed`
VALUE, BLAMED = 0, 1  # the rows of `State.statistics`
LEAD_IN = 150  # samples for which the memory may be wrong after a start in motion, a glitch or a lost command
FORGOTTEN = round(5 / MEMORY[-1])  # samples after which even the slowest stage has lost such a start
NOISE_CLIP = 12.0  # times the usual noise power, so that single spikes count little
# In a signal's standard deviations: beyond its usual extremes by the first, it is no measurement at all. A leap
# of the second, to that far beyond them, may be a glitch. The third keeps squares finite.
_WILD, _LEAP, _LARGEST = 100.0, 1.0, 1e6
_GLITCH = 5  # samples: a leap that lasts longer is real
_FAR, _CLIP = 8.0, 50.0  # in a residual's deviations: from which a leap is flagged, and the most that counts
_MEAN_GAIN = 0.002  # the least weight of a new residual in the mean so far


@dataclass(eq=False, kw_only=True)
class Parameters(Record):
    """What the fit finds."""

    commands: int  # how many of the signals
    # By signal.
    centre: np.ndarray
    scale: np.ndarray
    longest_gap: np.ndarray  # that is usual, in samples
    low: np.ndarray  # the hard bounds: the range of a reference, or that of the model's training data
    high: np.ndarray
    # By each of RANGE_STAGES and signal: the edges of the bulk of the training data, and how far the rest reached.
    lower: np.ndarray
    lower_tail: np.ndarray
    upper: np.ndarray
    upper_tail: np.ndarray
    hidden: np.ndarray  # random projections of the memory, with a last column of biases
    weights: np.ndarray  # from features to the one-step, then the free-run, predictions
    variance: np.ndarray  # the weight of each variance term, for each prediction
    precision: np.ndarray  # the inverse covariance of each moving average of the residuals
    jitter: np.ndarray  # the usual squared change of each one-step residual
    prototypes: np.ndarray  # smoothed signals that cover the training data, a column each
    # By test: the usual value of its statistic, and the distance from there to the threshold.
    usual: np.ndarray
    span: np.ndarray

    def __post_init__(self) -> None:
        for name in _ARRAYS:  # one type of array, so that the step is compiled once
            setattr(self, name, np.array(getattr(self, name), np.float64, order="C"))

    def pack(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        for key, (names, axis) in _STACKED.items():
            arrays[key] = np.stack([arrays.pop(name) for name in names], axis)
        return arrays

    @classmethod
    def unpack(cls, arrays: dict[str, np.ndarray], commands: int, measurements: int, signals: int) -> Self:
        """Refuses arrays that do not fit so many channels. The compiled code checks no index."""
        units, memory = len(arrays["hidden"]), len(MEMORY) * signals + 1
        shapes = {
            "channels": (5, signals),
            "edges": (len(RANGE_STAGES), 4, signals),
            "hidden": (units, memory),
            "weights": (2 * measurements, memory + units),
            "variance": (2 * measurements, VARIANCE_TERMS),
            "precision": (len(RESPONSE), measurements, measurements),
            "jitter": (measurements,),
            "prototypes": (signals, max(arrays["prototypes"].shape[-1], 1)),
            "levels": (2, len(TESTS)),
        }
        if any(arrays[key].shape != shape for key, shape in shapes.items()):
            raise LumenError("The stored capability is damaged. Restore it from a copy, or fit it again.")
        own = {key: arrays[key] for key in shapes}
        for key, (names, axis) in _STACKED.items():
            own.update(zip(names, np.moveaxis(own.pop(key), axis, 0), strict=True))
        return cls(commands=commands, **own)


_ARRAYS = [field.name for field in fields(Parameters) if field.type is np.ndarray]


class State(Record):
    """What a monitor carries from sample to sample, and what each stage of the last step left."""

    feedback: bool  # whether the commands are those of the last sample, and so enter the memory at once
    stage: int  # at which a step ends
    known: np.ndarray = array("n")  # the value to remember
    given: np.ndarray = array("n")
    gap: np.ndarray = array("n")  # samples since a value was given
    leaps: np.ndarray = array("n")  # samples for which it has not been believed
    believed: np.ndarray = array("n")  # how many values were
    unsettled: np.ndarray = array("n")  # samples that are left of the lead-in
    last_error: np.ndarray = array("p")  # of the free run, to go on from across a gap
    last_residual: np.ndarray = array("p")  # of the one-step predictor, standardised
    mean_error: np.ndarray = array("p")  # of the free run so far,
    averaged: np.ndarray = array("p")  # over this many samples
    noise: np.ndarray = array(len(NOISE), "p", initial=1.0)  # power, relative to the usual
    features: np.ndarray = array("features")  # the memory by stage and signal, a constant 1, the hidden units
    residuals: np.ndarray = array("predictions", 1 + VARIANCE_TERMS)
    smoothed: np.ndarray = array(len(RESPONSE) + 1, "p")
    statistics: np.ndarray = array(2, len(TESTS))
    distances: np.ndarray = array("prototypes")  # scratch space

    def __init__(self, fit: Parameters, *, feedback: bool = False, stage: int = STATISTICS) -> None:
        self.feedback, self.stage = bool(feedback), stage
        (rows, features), (n, points) = fit.weights.shape, fit.prototypes.shape
        super().__init__(n=n, p=len(fit.jitter), features=features, predictions=rows, prototypes=points)


@inline
def _dot(matrix: np.ndarray, row: int, vector: np.ndarray) -> float:
    total = 0.0
    for i in range(matrix.shape[1]):
        total += matrix[row, i] * vector[i]
    return total


@inline
def _remember(state: State, first: int, last: int) -> None:
    features, n = state.features, len(state.known)
    for stage in range(len(MEMORY) - 1, -1, -1):
        for i in range(first, last):
            source = features[(stage - 1) * n + i] if stage else state.known[i]
            features[stage * n + i] += MEMORY[stage] * (source - features[stage * n + i])


@inline
def _raise(statistics: np.ndarray, test: int, value: float, signal: int) -> None:
    if value > statistics[VALUE, test]:
        statistics[VALUE, test], statistics[BLAMED, test] = value, signal


@inline
def _beyond(fit: Parameters, i: int, value: float) -> float:
    """How far a value lies outside all that the signal did in training, at the quickest of `RANGE_STAGES`."""
    return max(fit.lower[0, i] - fit.lower_tail[0, i] - value, value - fit.upper[0, i] - fit.upper_tail[0, i])


@pasted
def _take(state: State, i: int, value: float, beyond: float) -> None:
    """Take in a standardised value. A possible glitch is kept out of the long memory."""
    leaps = beyond > _LEAP and (abs(value - state.known[i]) > _LEAP or not state.believed[i])
    state.gap[i], state.given[i] = 0, value
    if beyond > _WILD or (leaps and state.leaps[i] < _GLITCH):
        state.leaps[i] += 1
    else:
        state.known[i], state.leaps[i] = value, 0
        state.believed[i] += 1
        for stage in range(len(MEMORY) if state.believed[i] == 1 else 0):  # a run begins at rest
            state.features[stage * len(state.known) + i] = value


@pasted
def _predict(fit: Parameters, state: State, m: int) -> None:
    """Each prediction's error, and the terms of its variance. Across a gap, the memory gets the free run."""
    features, p, n, activity = state.features, len(fit.jitter), len(state.known), 0.0
    for i in range(m):
        activity += (features[n + i] - features[QUICK_STAGE * n + i]) ** 2
    for row in range(2 * p):
        i, predicted = m + row % p, _dot(fit.weights, row, features)
        level = predicted + fit.centre[i] / fit.scale[i]
        motion = features[n + i] - features[QUICK_STAGE * n + i]
        state.residuals[row, ERROR] = np.nan if state.gap[i] else state.given[i] - predicted
        terms = 1.0, level * level, motion * motion, activity, 1.0 / max(state.believed[i], 1.0)
        for term in range(VARIANCE_TERMS):
            state.residuals[row, TERMS + term] = terms[term]
        if row >= p and (state.leaps[i] or state.gap[i] > fit.longest_gap[i]):
            state.known[i] = predicted + state.last_error[i - m]
        elif row >= p and not state.gap[i]:
            state.last_error[i - m] = state.residuals[row, ERROR]


@pasted
def _smooth(fit: Parameters, state: State, m: int) -> None:
    """Standardise the residuals, and update their moving averages."""
    smoothed, p = state.smoothed, len(fit.jitter)
    for row in range(2 * p):
        j, free_run, variance = row % p, row // p, 0.0
        if state.gap[m + j]:
            continue
        for term in range(VARIANCE_TERMS):
            variance += fit.variance[row, term] * state.residuals[row, TERMS + term]
        deviation = np.sqrt(variance)
        residual = state.residuals[row, ERROR] / deviation
        if state.leaps[m + j]:  # it counts now if it is far off, and leaves no trace
            if not free_run and abs(residual) > _FAR:
                excess = abs(residual) / _FAR * fit.span[BOUNDS_TEST]
                _raise(state.statistics, BOUNDS_TEST, excess, m + j)
            continue
        for r in range(2 * free_run, 2 * free_run + 2):
            smoothed[r, j] += RESPONSE[r] * (min(max(residual, -_CLIP), _CLIP) - smoothed[r, j])
        if free_run:
            change = min(max(residual - state.mean_error[j] / deviation, -_CLIP), _CLIP)
            smoothed[CHANGE, j] += RESPONSE[CHANGE] * (change * (state.averaged[j] > 0) - smoothed[CHANGE, j])
            if state.believed[m + j] == 1 and abs(residual) > _FAR:  # the run did not begin at rest
                state.unsettled[m + j] = LEAD_IN
            if not state.unsettled[m + j]:
                state.averaged[j] += 1
                state.mean_error[j] += max(1 / state.averaged[j], _MEAN_GAIN) * change * deviation
        else:  # steps of the residual measure noise whatever its mean does
            smoothed[SQUARED_STEP, j] = (residual - state.last_residual[j]) ** 2
            state.last_residual[j] = residual
            power = min(smoothed[SQUARED_STEP, j] / fit.jitter[j], NOISE_CLIP)
            for r in range(len(NOISE)):
                state.noise[r, j] += NOISE[r] * (power - state.noise[r, j])


@pasted
def _test_ranges(fit: Parameters, state: State, m: int) -> None:
    statistics, p, n = state.statistics, len(fit.jitter), len(state.known)
    for i in range(n):
        _raise(statistics, GAP_TEST, state.gap[i] / (fit.longest_gap[i] + 0.5), i)
        if state.leaps[i] and _beyond(fit, i, state.given[i]) > _WILD:
            _raise(statistics, BOUNDS_TEST, _beyond(fit, i, state.given[i]), i)
        value = state.features[QUICK_STAGE * n + i] if m <= i < m + p else state.given[i]
        if finite(fit.high[i] - fit.low[i]):
            beyond = max(fit.low[i] - value, value - fit.high[i])
            _raise(statistics, BOUNDS_TEST, beyond / max(fit.high[i] - fit.low[i], 1.0), i)
    for r in range(len(RANGE_STAGES)):
        for i in range(m + p):
            value = state.features[RANGE_STAGES[r] * n + i]
            below = (fit.lower[r, i] - value) / fit.lower_tail[r, i]
            beyond = max(below, (value - fit.upper[r, i]) / fit.upper_tail[r, i])
            _raise(statistics, r + (COMMAND_TESTS if i < m else MEASUREMENT_TESTS), beyond, i)


@pasted
def _test_residuals(fit: Parameters, state: State, m: int) -> None:
    """The noise power of the worst sensor and of all, and the Mahalanobis distance of each moving average."""
    statistics, p = state.statistics, len(fit.jitter)
    for j in range(p):
        for r in range(len(NOISE)):
            _raise(statistics, NOISE_TESTS + r, state.noise[r, j], m + j)
        statistics[VALUE, TOTAL_NOISE_TEST] += state.noise[0, j] / p
    statistics[BLAMED, TOTAL_NOISE_TEST] = statistics[BLAMED, NOISE_TESTS]
    for r in range(len(RESPONSE)):
        total = 0.0
        for j in range(p):
            pull = _dot(fit.precision[r], j, state.smoothed[r])
            total += pull * state.smoothed[r, j]
            _raise(statistics, RESPONSE_TESTS + r, pull * pull / fit.precision[r, j, j], m + j)
        statistics[VALUE, RESPONSE_TESTS + r] = np.sqrt(max(total, 0.0))


@pasted
def _test_region(fit: Parameters, state: State) -> None:
    """The distance of the smoothed signals from the nearest prototype."""
    distances, prototypes, n, nearest = state.distances, fit.prototypes, len(state.known), 0
    for k in range(len(distances)):
        distances[k] = 0.0
    for i in range(n):
        value = state.features[QUICK_STAGE * n + i]
        for k in range(len(distances)):
            distances[k] += (value - prototypes[i, k]) ** 2
    for k in range(len(distances)):
        if distances[k] < distances[nearest]:
            nearest = k
    for i in range(n):
        distance = abs(state.features[QUICK_STAGE * n + i] - prototypes[i, nearest])
        _raise(state.statistics, REGION_TEST, distance, i)
    state.statistics[VALUE, REGION_TEST] = np.sqrt(distances[nearest])


@jit
def _step(fit: Parameters, state: State, signals: np.ndarray) -> float:
    """Take one sample as far as the state's ``stage``, and after the last stage return its score.

    The memory is brought up to date at the start of the next call, so `State.features` predicted this sample.
    """
    m, p, n, stage, score = fit.commands, len(fit.jitter), len(signals), state.stage, 0.0
    _remember(state, m if state.feedback else 0, n)
    for i in range(n):
        state.gap[i] += 1
        if finite(signals[i]):
            value = min(max((signals[i] - fit.centre[i]) / fit.scale[i], -_LARGEST), _LARGEST)
            _take(state, i, value, _beyond(fit, i, value) if stage == STATISTICS else 0.0)
        if state.leaps[i] or (i < m and state.gap[i] > fit.longest_gap[i]):
            for affected in range(m if i < m else i, m + p if i < m else i + 1):
                state.unsettled[affected] = LEAD_IN
        state.unsettled[i] = max(state.unsettled[i] - 1, 0)
    if state.feedback:
        _remember(state, 0, m)
    state.features[len(MEMORY) * n] = 1.0
    for unit in range(len(fit.hidden)):
        total = _dot(fit.hidden, unit, state.features)
        state.features[len(MEMORY) * n + 1 + unit] = total / np.sqrt(1.0 + total * total)
    for test in range(state.statistics.shape[1]):
        state.statistics[VALUE, test] = 0.0
    if stage >= RESIDUALS:
        _predict(fit, state, m)
    if stage >= SMOOTHED:
        _smooth(fit, state, m)
    if stage == STATISTICS:
        _test_ranges(fit, state, m)
        _test_residuals(fit, state, m)
        _test_region(fit, state)
        for test in range(len(fit.span)):
            score = max(score, (state.statistics[VALUE, test] - fit.usual[test]) / fit.span[test])
    return score


def sweep(fit: Parameters, state: State, rows: np.ndarray, traced: np.ndarray) -> tuple[np.ndarray, ...]:
    """`_step` through ``rows`` of signals: the scores, and what the last stage left at those that are ``traced``."""
    left = (state.features, state.residuals, state.smoothed, state.statistics)[state.stage]
    trace = np.empty((traced.sum(), left.size))
    scores = np.empty(len(rows))
    step_through(fit, state, np.ascontiguousarray(rows), scores, left.ravel(), traced, trace)
    return scores, trace.reshape(-1, *left.shape)


@jit
def step_through(
    fit: Parameters,
    state: State,
    rows: np.ndarray,
    scores: np.ndarray,
    left: np.ndarray,
    traced: np.ndarray,
    trace: np.ndarray,
) -> None:
    """`sweep` in place. A single sample also comes this way, since a second entry would take seconds to compile."""
    row = 0
    for k in range(len(rows)):
        scores[k] = _step(fit, state, rows[k])
        for i in range(len(left) if traced[k] else 0):
            trace[row, i] = left[i]
        row += traced[k]
