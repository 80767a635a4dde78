"""The capability monitor's compiled step. Fitting runs the same code, and reads what each stage leaves.

Signals are the commands, the measurements and the references, in that order, standardised. A cascade of
filters remembers their past. Two regressions on that memory predict each measurement: one from all signals,
which is quick to show a change, and one from the commands alone, which does not adapt to it.
"""

from typing import Any, NamedTuple

import numpy as np

from lumen_id._compiled import finite, inline, jit

# The gain of each stage of the cascade: three pure delays, then ever slower smoothing.
MEMORY = (1.0, 1.0, 1.0, 0.5, 0.25, 0.1, 0.03, 0.01)
SMOOTHED_STAGE = 4
# The stages whose range is watched: a quick one, and one that shows only what is sustained.
RANGE_STAGES = (SMOOTHED_STAGE, 6)
# The smoothing of the residuals: two of the one-step kind, two of the free-run kind, and last the free-run
# kind less its own mean so far. That one shows a change within a run, however much runs differ.
RESPONSE = (0.4, 0.06, 0.3, 0.05, 0.15)
_BASELINE = 0.002
NOISE = (0.08, 0.015)
VARIANCE_TERMS = 5
# Tests in the order in which they are blamed. The first two have fixed thresholds: gaps, and the hard bounds.
# The rest are calibrated. The commands' ranges come early among them, and the measurements' ranges late.
TESTS = ("missing", *["range"] * 3, *["noise"] * 3, *["response"] * len(RESPONSE), "range", "range", "region")
FIXED = 2
COMMAND_RANGE, _NOISE, _RESPONSE, _MEASURED_RANGE, _REGION = 2, 4, 7, 12, 14
FEATURES, RESIDUALS, SMOOTHED, STATISTICS = range(4)
# The rows of `State.signals`.
_KNOWN, _GAP, _COUNT, _GIVEN, _LEAPS, _LAST_ERROR, _SHAKEN, _AVERAGED = range(8)
# In a signal's standard deviations: beyond its usual extremes by the first, it is no measurement at all. A leap
# that large, to that far beyond them, may be a glitch.
_WILD, _LEAP = 100.0, 1.0
_FAR = 8.0  # standard deviations of the residual, from which such a leap is flagged
_SHAKEN_FOR = 150  # samples after a leap or an unusual gap in a command, which the mean so far leaves out
_GLITCH = 5  # samples: a leap that lasts longer is real


class Parameters(NamedTuple):
    """What the fit finds.

    Attributes:
        channels: A column per signal. The rows are its centre, scale, longest gap, and hard bounds:
            the range of a reference, or that of the model's training data.
        edges: For each of `RANGE_STAGES`, rows of the lower edge, the width of the tail below it, and the
            same two above.
        hidden: Random projections of the memory, with a last column of biases.
        weights: From features to the one-step, then the free-run, predictions.
        variance: The weight of each variance term, for each prediction.
        precision: The inverse covariance of each smoothed residual.
        jitter: The usual squared change of each one-step residual.
        prototypes: Smoothed signals that cover the training data, a column each.
        levels: The usual value of each test's statistic, and its distance from there to the threshold.
    """

    channels: np.ndarray
    edges: np.ndarray
    hidden: np.ndarray
    weights: np.ndarray
    variance: np.ndarray
    precision: np.ndarray
    jitter: np.ndarray
    prototypes: np.ndarray
    levels: np.ndarray


class State(NamedTuple):
    """What a monitor carries from sample to sample, and what the last sample left.

    Attributes:
        features: The memory by stage and signal, a constant 1, and the hidden units.
        signals: Rows of the value to remember, the length of the present gap, the number of values believed,
            the value as given, for how many samples that has not been believed, a measurement's last
            free-run residual, for how many samples the memory may still be wrong, and how many residuals
            make the mean so far.
        residuals: A row per prediction: its error, then its variance terms.
        smoothed: The rows of `RESPONSE`, of `NOISE`, the free-run residual's mean so far, and the last
            one-step residual and its squared change.
        statistics: Rows of each test's statistic, and of the signal that it blames.
    """

    features: np.ndarray
    signals: np.ndarray
    residuals: np.ndarray
    smoothed: np.ndarray
    statistics: np.ndarray


def new_state(parameters: Parameters) -> State:
    predictions, features = parameters.weights.shape
    smoothed = np.zeros((len(RESPONSE) + len(NOISE) + 3, predictions // 2))
    smoothed[len(RESPONSE) : -3] = 1.0
    return State(
        np.zeros(features),
        np.zeros((8, parameters.channels.shape[1])),
        np.zeros((predictions, 1 + VARIANCE_TERMS)),
        smoothed,
        np.zeros((2, len(TESTS))),
    )


def consistent(parameters: Parameters, n: int, p: int) -> bool:
    """Whether the arrays fit ``n`` signals and ``p`` measurements. The compiled code checks no index."""
    units, memory = len(parameters.hidden), len(MEMORY) * n + 1
    expected = (
        (5, n),
        (len(RANGE_STAGES), 4, n),
        (units, memory),
        (2 * p, memory + units),
        (2 * p, VARIANCE_TERMS),
        (len(RESPONSE), p, p),
        (p,),
        (n, max(parameters.prototypes.shape[-1], 1)),
        (2, len(TESTS)),
    )
    return tuple(array.shape for array in parameters) == expected


@inline
def _dot(matrix: np.ndarray, row: int, vector: np.ndarray) -> float:
    total = 0.0
    for i in range(matrix.shape[1]):
        total += matrix[row, i] * vector[i]
    return total


@inline
def _remember(features: np.ndarray, signals: np.ndarray, first: int, last: int) -> None:
    n = signals.shape[1]
    for stage in range(len(MEMORY) - 1, -1, -1):
        for i in range(first, last):
            source = features[(stage - 1) * n + i] if stage else signals[_KNOWN, i]
            features[stage * n + i] += MEMORY[stage] * (source - features[stage * n + i])


@inline
def _raise(statistics: np.ndarray, test: int, value: float, signal: int) -> None:
    if value > statistics[0, test]:
        statistics[0, test], statistics[1, test] = value, signal


@inline
def _beyond(edges: np.ndarray, i: int, value: float) -> float:
    """How far a value lies outside all that the signal did in training."""
    return max(edges[0, 0, i] - edges[0, 1, i] - value, value - edges[0, 2, i] - edges[0, 3, i])


@inline
def _take(features: np.ndarray, signals: np.ndarray, i: int, value: float, beyond: float) -> None:
    """Take in a standardised value. A possible glitch is kept out of the long memory."""
    leaps = beyond > _LEAP and (abs(value - signals[_KNOWN, i]) > _LEAP or not signals[_COUNT, i])
    signals[_GAP, i], signals[_GIVEN, i] = 0, value
    if beyond > _WILD or (leaps and signals[_LEAPS, i] < _GLITCH):
        signals[_LEAPS, i] += 1
        return
    signals[_KNOWN, i], signals[_LEAPS, i] = value, 0
    signals[_COUNT, i] += 1
    if signals[_COUNT, i] == 1:
        for stage in range(len(MEMORY)):
            features[stage * signals.shape[1] + i] = value


@jit
def step(
    commands: np.ndarray,
    measurements: np.ndarray,
    references: np.ndarray,
    feedback: bool,
    depth: int,
    channels: np.ndarray,
    edges: np.ndarray,
    hidden: np.ndarray,
    weights: np.ndarray,
    variance: np.ndarray,
    precision: np.ndarray,
    jitter: np.ndarray,
    prototypes: np.ndarray,
    levels: np.ndarray,
    features: np.ndarray,
    signals: np.ndarray,
    residuals: np.ndarray,
    smoothed: np.ndarray,
    statistics: np.ndarray,
) -> float:
    """Take one sample as far as the stage ``depth``, and return its score.

    The memory is brought up to date at the start of the next call, so `State.features` is what predicted
    this sample. With ``feedback`` the commands are those of the last sample, and enter the memory at once.
    """
    m, p, n = len(commands), len(measurements), channels.shape[1]
    _remember(features, signals, m if feedback else 0, n)
    for i in range(n):
        value = commands[i] if i < m else measurements[i - m] if i < m + p else references[i - m - p]
        signals[_GAP, i] += 1
        if finite(value):
            value = min(max((value - channels[0, i]) / channels[1, i], -1e6), 1e6)
            _take(features, signals, i, value, _beyond(edges, i, value) if depth == STATISTICS else 0.0)
        if signals[_LEAPS, i] or (i < m and signals[_GAP, i] > channels[2, i]):
            for shaken in range(m if i < m else i, m + p if i < m else i + 1):
                signals[_SHAKEN, shaken] = _SHAKEN_FOR
        signals[_SHAKEN, i] = max(signals[_SHAKEN, i] - 1, 0)
    if feedback:
        _remember(features, signals, 0, m)
    features[len(MEMORY) * n] = 1.0
    for unit in range(len(hidden)):
        total = _dot(hidden, unit, features)
        features[len(MEMORY) * n + 1 + unit] = total / np.sqrt(1.0 + total * total)
    if depth == FEATURES:
        return 0.0

    activity = 0.0
    for i in range(m):
        activity += (features[n + i] - features[SMOOTHED_STAGE * n + i]) ** 2
    for row in range(2 * p):
        i, predicted = m + row % p, _dot(weights, row, features)
        level = predicted + channels[0, i] / channels[1, i]
        residuals[row, 0] = np.nan if signals[_GAP, i] else signals[_GIVEN, i] - predicted
        residuals[row, 1] = 1.0
        residuals[row, 2] = level * level
        residuals[row, 3] = (features[n + i] - features[SMOOTHED_STAGE * n + i]) ** 2
        residuals[row, 4] = activity
        residuals[row, 5] = 1.0 / max(signals[_COUNT, i], 1.0)
        if row >= p and (signals[_LEAPS, i] or signals[_GAP, i] > channels[2, i]):
            signals[_KNOWN, i] = predicted + signals[_LAST_ERROR, i]
        elif row >= p and not signals[_GAP, i]:
            signals[_LAST_ERROR, i] = residuals[row, 0]
    if depth == RESIDUALS:
        return 0.0

    far, far_signal = 0.0, 0
    for row in range(2 * p):
        j, spread = row % p, 0.0
        if signals[_GAP, m + j]:
            continue
        for term in range(VARIANCE_TERMS):
            spread += variance[row, term] * residuals[row, 1 + term]
        residual = residuals[row, 0] / np.sqrt(spread)
        if signals[_LEAPS, m + j]:  # it counts now if it is far off, and leaves no trace
            if row < p and abs(residual) > max(far, _FAR):
                far, far_signal = abs(residual), m + j
            continue
        bounded = min(max(residual, -50.0), 50.0)
        for r in range(2 * (row // p), 2 * (row // p) + 2):
            smoothed[r, j] += RESPONSE[r] * (bounded - smoothed[r, j])
        if row < p:
            # Changes of the residual measure noise whatever its mean does. The cap discounts single spikes.
            smoothed[-1, j], smoothed[-2, j] = (residual - smoothed[-2, j]) ** 2, residual
            for r in range(len(NOISE)):
                power = min(smoothed[-1, j] / jitter[j], 12.0)
                smoothed[len(RESPONSE) + r, j] += NOISE[r] * (power - smoothed[len(RESPONSE) + r, j])
        else:
            change = min(max(residual - smoothed[-3, j] / np.sqrt(spread), -50.0), 50.0)
            smoothed[4, j] += RESPONSE[4] * (change * (signals[_AVERAGED, m + j] > 0) - smoothed[4, j])
            if not signals[_SHAKEN, m + j]:
                signals[_AVERAGED, m + j] += 1
                smoothed[-3, j] += max(1 / signals[_AVERAGED, m + j], _BASELINE) * change * np.sqrt(spread)
    if depth == SMOOTHED:
        return 0.0

    for test in range(statistics.shape[1]):
        statistics[0, test] = 0.0
    _raise(statistics, 1, far / _FAR * levels[1, 1], far_signal)
    for i in range(n):
        _raise(statistics, 0, signals[_GAP, i] / (channels[2, i] + 0.5), i)
        if signals[_LEAPS, i] and _beyond(edges, i, signals[_GIVEN, i]) > _WILD:
            _raise(statistics, 1, _beyond(edges, i, signals[_GIVEN, i]), i)
        value = features[SMOOTHED_STAGE * n + i] if m <= i < m + p else signals[_GIVEN, i]
        if finite(channels[4, i] - channels[3, i]):
            beyond = max(channels[3, i] - value, value - channels[4, i])
            _raise(statistics, 1, beyond / max(channels[4, i] - channels[3, i], 1.0), i)
    for r in range(len(RANGE_STAGES)):
        for i in range(m + p):
            value = features[RANGE_STAGES[r] * n + i]
            beyond = max((edges[r, 0, i] - value) / edges[r, 1, i], (value - edges[r, 2, i]) / edges[r, 3, i])
            _raise(statistics, r + (COMMAND_RANGE if i < m else _MEASURED_RANGE), beyond, i)
    for j in range(p):
        for r in range(len(NOISE)):
            _raise(statistics, _NOISE + r, smoothed[len(RESPONSE) + r, j], m + j)
        statistics[0, _NOISE + 2] += smoothed[len(RESPONSE), j] / p
    statistics[1, _NOISE + 2] = statistics[1, _NOISE]
    for r in range(len(RESPONSE)):
        total = 0.0
        for j in range(p):
            pull = _dot(precision[r], j, smoothed[r])
            total += pull * smoothed[r, j]
            _raise(statistics, _RESPONSE + r, pull * pull / precision[r, j, j], m + j)
        statistics[0, _RESPONSE + r] = np.sqrt(max(total, 0.0))
    distances, nearest = np.zeros(prototypes.shape[1]), 0
    for i in range(n):
        value = features[SMOOTHED_STAGE * n + i]
        for k in range(len(distances)):
            distances[k] += (value - prototypes[i, k]) ** 2
    for k in range(len(distances)):
        if distances[k] < distances[nearest]:
            nearest = k
    for i in range(n):
        _raise(statistics, _REGION, abs(features[SMOOTHED_STAGE * n + i] - prototypes[i, nearest]), i)
    statistics[0, _REGION] = np.sqrt(distances[nearest])
    score = 0.0
    for test in range(statistics.shape[1]):
        score = max(score, (statistics[0, test] - levels[0, test]) / levels[1, test])
    return score


@jit
def sweep(
    commands: np.ndarray,
    measurements: np.ndarray,
    references: np.ndarray,
    scores: np.ndarray,
    watched: np.ndarray,
    sampled: np.ndarray,
    trace: np.ndarray,
    *arguments: Any,
) -> None:
    """`step` through many samples. ``watched``, a view of the state, is traced where ``sampled``."""
    row = 0
    for k in range(len(scores)):
        scores[k] = step(commands[k], measurements[k], references[k], *arguments)
        if sampled[k]:
            for i in range(len(watched)):
                trace[row, i] = watched[i]
            row += 1
