"""The compiled filter step and its bank of fault hypotheses.

``f`` is the handle of a `Core` and ``b`` that of a `Bank`; those classes describe the fields.

The filter assumes that nothing has happened. Each column of the bank follows one event that began at one
sample: its signature is the filter's estimation error per unit size of that event. Matching signatures to
the innovations gives each event's likelihood and size (Willsky and Jones's generalised likelihood ratio).
The weighted signatures are the ``shift`` from the filter's mean to the best estimate. The model is
linearised at that best estimate, so the leading hypothesis is followed as its own extended filter would.
"""

from typing import Any

import numba
import numpy as np

from lumen_id._jit import inline, jit
from lumen_id.estimators._callbacks import call
from lumen_id.estimators._matrices import (
    BLOCK,
    accumulate,
    add_moments,
    combine,
    multiply,
    multiply_lower,
    transpose,
    transpose_in_place,
)
from lumen_id.models._kernel import evaluate

# Where an event enters. The first three change a health factor. A `Hypothesis` says what the others do.
# A model fitted on slowly changing health may let it reach outputs at once that really take time. In a
# MUFFLED jump that direct effect is cancelled at first, and then fades in.
JUMP, MUFFLED, RAMP, SENSOR, VALVE = range(5)
FADE = 0.97
SLOTS = 7  # onsets followed per hypothesis
PANEL = 16  # hypotheses that are updated together, so that their columns stay in the processor's cache
SLOW_LAG = 0.15  # share of the remaining way that a slow valve covers per sample
WILD = 100.0  # a reading this many scales from its prediction is not a measurement
SPIKE = 8.0  # a lone innovation of this many standard deviations is believed only when it repeats
FLOOR = 1e-12  # variance added at each step, in squared scales, to keep the covariance definite


@jit
def transition(f: Any, forward: np.ndarray, rows: np.ndarray, scratch: np.ndarray) -> None:
    """Multiply ``rows`` from the left by the state transition matrix, in place."""
    multiply(scratch, forward, rows, f.every[: len(f.columns)])
    for r in range(len(f.targets)):
        combine(rows[f.targets[r]], 1.0, scratch[r], 0.0, scratch[r])
    for i in range(f.lines[0] - f.rates):
        combine(rows[i], 1.0, rows[i], 1.0, rows[f.rates + i])
    for i in range(len(f.decay)):
        row = rows[f.offsets + i]
        combine(row, f.decay[i], row, 0.0, row)


@jit
def observation(f: Any, direct: np.ndarray, rows: np.ndarray, seen: np.ndarray) -> None:
    """Fill ``seen`` with the observation matrix times ``rows``."""
    r = len(f.prompt)
    multiply(seen[:r], direct, rows, f.shared[: f.counts[0]])
    for k in range(f.counts[1]):
        i, c = f.lone[k, 0], f.lone[k, 1]
        combine(seen[i], 1.0, seen[i], direct[i, c], rows[c])
    for j in range(len(f.taps) - 1, -1, -1):
        r -= f.taps[j] < 0
        combine(seen[j], 1.0, rows[f.offsets + j], 1.0, seen[r] if f.taps[j] < 0 else rows[f.taps[j]])


@jit
def _linearize(f: Any) -> None:
    """Evaluate the model at the best estimate, and fill in the transition and observation matrices."""
    z, jacobian, mean, shift, past, delays = f.z, f.jacobian, f.mean, f.shift, f.past, f.delays
    n, n_factors, n_known = f.order, f.n_factors, len(past)
    for i in range(n):
        z[i] = mean[n_factors + i] + shift[n_factors + i]
    for i in range(n_known):
        asked = past[i, delays[i]]
        applied = f.held[i] if np.isfinite(f.held[i]) else asked + f.slowness[i] * (f.lagged[i] - asked)
        f.applied[i], z[n + i] = applied, applied + f.input_shift[i]
    for i in range(n_factors):
        z[n + n_known + i] = mean[i] + shift[i]
    evaluate(f.kernel, z, f.out, jacobian, f.work, True)
    n_shared = n_lone = 0
    for c in range(len(f.columns)):
        slopes, count, last = jacobian[:, f.columns[c]], 0, 0
        for r in range(len(f.sources)):
            f.forward[r, c] = slopes[f.sources[r]]
        for r in range(len(f.prompt)):
            f.direct[r, c] = slope = slopes[n + f.prompt[r]]
            if slope != 0.0:
                count, last = count + 1, r
        f.shared[n_shared], f.lone[n_lone, 0], f.lone[n_lone, 1] = c, last, c
        n_shared, n_lone = n_shared + (count > 1), n_lone + (count == 1)
    f.counts[0], f.counts[1] = n_shared, n_lone


@jit
def extrapolate(f: Any) -> None:
    """The model's next state and outputs at the filter's mean, from its linearisation."""
    z, away, jacobian, value, mean, columns = f.z, f.away, f.jacobian, f.value, f.mean, f.columns
    out, applied = f.out, f.applied
    for c in range(len(columns)):
        away[columns[c]] = mean[c] - z[columns[c]]
    for i in range(len(applied)):
        away[f.order + i] = applied[i] - z[f.order + i]
    for r in range(len(value)):
        total = out[r]
        for c in range(len(away)):
            total += jacobian[r, c] * away[c]
        value[r] = total


@jit
def novelty(f: Any) -> float:
    """How many times its usual variance the model's error has at the point of its last evaluation."""
    familiar, distances, count = f.familiar, f.distances, len(f.distances)
    for p in range(count):
        distances[p] = 0.0
    for j in range(len(familiar) if count else 0):
        here = f.out[f.order + j] / familiar[j, count]
        for p in range(count):
            distances[p] += (familiar[j, p] - here) ** 2
    nearest = 16.0 if count else 0.0
    for p in range(count):
        nearest = min(nearest, distances[p])
    return max(nearest * np.sqrt(nearest), 1.0)


@jit
def _agitate(f: Any) -> None:
    """Weigh the process noise by how new this operating point is and how much the commands move."""
    stir, previous, sample = f.stir, f.previous, f.flags[0] - 1
    if sample % 4 == 0:
        f.doubt[0] = novelty(f)
    stir[0] = f.doubt[0] * f.doubt[1]
    for i in range(len(previous)):
        now = f.z[f.order + i]
        # A move is measured from the recent mean, so that a long ramp counts as well as a step.
        move = now - previous[i] if sample else 0.0
        previous[i] = now - (1.0 - SLOW_LAG) * move
        stir[1 + i] = 0.3 * stir[0] * f.stir_scale[i] * move * move


@jit
def _predict(f: Any) -> None:
    mean, covariance, targets, first = f.mean, f.padded_covariance, f.targets, f.n_factors
    for r in range(len(targets)):
        mean[targets[r]] = f.value[f.sources[r]]
    for i in range(f.lines[0] - f.rates):
        mean[i] += mean[f.rates + i]
    for i in range(len(f.decay)):
        mean[f.offsets + i] *= f.decay[i]
    transition(f, f.forward, covariance, f.moved)
    transpose_in_place(covariance)
    transition(f, f.forward, covariance, f.moved)
    for k in range(len(f.weights)):
        f.weights[k] = 0.0
    for k in range(len(f.stir)):
        f.weights[min(k, len(f.weights) - 1)] += f.stir[k]
    multiply(f.spare, f.weights, f.process, f.every[: len(f.weights)])
    block = f.rates - first
    for i in range(block):
        row = covariance[first + i, first : f.rates]
        combine(row, 1.0, row, 1.0, f.spare[i * block :])
    for i in range(len(mean)):
        covariance[i, i] += f.walk[i]
    # Each delay line is a ring: its tap is read, overwritten, and moved on.
    taps, lines, r = f.taps, f.lines, f.order
    for j in range(len(taps)):
        if taps[j] >= 0:
            taps[j] = taps[j] + 1 if taps[j] + 1 < lines[j + 1] else lines[j]
            targets[r] = taps[j]
            r += 1


@jit
def _maintain(f: Any) -> None:
    """Remove rounding's asymmetry, and bound the variance of factors that the data do not show."""
    covariance, column, size = f.padded_covariance, f.column, len(f.mean)
    for i in range(size):
        for j in range(i):
            covariance[i, j] = covariance[j, i] = 0.5 * (covariance[i, j] + covariance[j, i])
    for k in range(f.n_factors):
        variance = covariance[k, k]
        if variance > f.ceiling[k]:
            share = (variance - f.ceiling[k]) / (variance * variance)
            for i in range(size):
                column[i] = covariance[k, i]
            for i in range(size):
                for j in range(size):
                    covariance[i, j] -= share * column[i] * column[j]


@jit
def _expect(f: Any) -> None:
    """What each sensor should read at the filter's mean, and at the best estimate."""
    extrapolate(f)
    mean, taps, expected, value, outputs = f.mean, f.taps, f.expected, f.value, f.outputs
    for j in range(len(taps)):
        expected[j] = (value[f.order + j] if taps[j] < 0 else mean[taps[j]]) + mean[f.offsets + j]
        outputs[j] = expected[j]
    if f.flags[1]:
        shifted, input_shift, jacobian = f.shifted, f.input_shift, f.jacobian
        observation(f, f.direct, f.shift_column, shifted)
        for j in range(len(taps)):
            outputs[j] += shifted[j, 0]
            for i in range(len(input_shift) if taps[j] < 0 else 0):
                outputs[j] += jacobian[f.order + j, f.order + i] * input_shift[i]


@jit
def _weigh(f: Any, readings: np.ndarray) -> None:
    """The innovations and their covariance."""
    outputs, motion, spread, used, taps, mean = f.outputs, f.motion, f.spread, f.used, f.taps, f.mean
    sensor, innovations, n_outputs = f.sensor, f.innovations, len(readings)
    for j in range(n_outputs):
        motion[j] = outputs[j]
    _expect(f)
    observation(f, f.direct, f.padded_covariance, f.cross)
    transpose(f.turned, f.cross)
    observation(f, f.direct, f.turned, spread)
    unrest, usable = f.unrest, f.usable
    for j in range(n_outputs):
        move = (outputs[j] - motion[j]) ** 2 if f.flags[0] else 0.0
        if taps[j] >= 0 and f.lines[j + 1] - f.lines[j] > 1:
            following = taps[j] + 1 if taps[j] + 1 < f.lines[j + 1] else f.lines[j]
            move += (mean[following] + f.shift[following] - mean[taps[j]] - f.shift[taps[j]]) ** 2
        unrest[j] = 0.5 * (unrest[j] + move) + 1e-100
        combine(spread[j, :n_outputs], 1.0, spread[j], 1.0, sensor[j])
        spread[j, j] += f.sensor_relative[j] * outputs[j] ** 2 + f.sensor_motion[j] * unrest[j]
        innovations[j] = readings[j] - outputs[j]
        f.deviations[j] = np.sqrt(spread[j, j])
        used[j] = usable[j] and abs(innovations[j]) < WILD * (f.output_scale[j] + f.deviations[j])


@jit
def whiten(f: Any, readings: np.ndarray) -> None:
    """Factor ``spread`` in place, and make ``readings`` less ``expected`` independent and of unit variance.

    A sensor that is not ``used`` gets a zero row in the whitening matrix.
    """
    root, whitener = f.spread, f.whitener
    for j in range(len(readings)):
        first, earlier, row = j - j % BLOCK, f.every[:j], whitener[j]
        for i in range(len(row)):
            row[i] = i == j
        accumulate(root[j, first:], -1.0, root[:, j], root[:, first:], earlier)
        accumulate(row[: first + BLOCK], -1.0, root[:, j], whitener, earlier)
        pivot = 1.0 / np.sqrt(root[j, j]) if f.used[j] and root[j, j] > 0.0 else 0.0
        combine(root[j], pivot, root[j], 0.0, row)
        combine(row, pivot, row, 0.0, row)
        f.misses[j], total = readings[j] - f.expected[j] if f.used[j] else 0.0, 0.0
        for i in range(j + 1):
            total += row[i] * f.misses[i]
        f.whitened[j] = total


@jit
def _correct(f: Any, readings: np.ndarray) -> None:
    """Update with the sensors in use."""
    whiten(f, readings)
    sensors = f.every[: len(readings)]
    multiply_lower(f.gain, f.whitener, f.cross, sensors)
    accumulate(f.padded_covariance[: len(f.mean)], -1.0, f.gain.T, f.gain, sensors)
    accumulate(f.mean, 1.0, f.whitened, f.gain, sensors)


@jit
def _skip_spike(f: Any, b: Any) -> None:
    used, innovations, deviations = f.used, f.innovations, f.deviations
    count, found = 0, -1
    for j in range(len(used)):
        if used[j] and abs(innovations[j]) > SPIKE * deviations[j]:
            count, found = count + 1, j
    b.spike[0] = found if count == 1 and not b.spike[1] else -1
    b.spike[1] = count
    if b.spike[0] >= 0:
        used[found] = False


@jit
def _restart(f: Any, b: Any) -> None:
    """Give each hypothesis a column for an onset at this sample, in place of its least useful one."""
    age, fit, tier = b.age, b.fit, b.tier
    for h in range(len(b.kinds)):
        # Old onsets are kept more sparsely: of two in one tier of age, the better fit stays.
        # `seen` has a byte per tier, which holds its last slot plus one.
        seen, victim, rival = 0, 0, 0
        for slot in range(SLOTS):
            c = h * SLOTS + slot
            age[c] += 1
            if age[c] >= len(tier) and b.evidence[h] < b.bars[h]:
                victim = rival = c
                break
            place = 8 * tier[min(age[c], len(tier) - 1)]
            other = (seen >> place) & 255
            victim, rival = c if other else victim, h * SLOTS + other - 1 if other else rival
            seen += (slot + 1 - other) << place
        victim = victim if fit[victim] <= fit[rival] else rival
        b.victims[h] = victim
        age[victim], fit[victim], b.match[victim], b.information[victim], b.excess[victim] = 0, 0, 0, 0, 0
        b.recalled[victim] = b.seeds[h]


@jit
def _seed(f: Any, b: Any, first: int, last: int) -> None:
    """The signatures of the new columns of these hypotheses."""
    signatures, victims = b.signatures, b.victims[first:last]
    for r in range(len(signatures)):
        for c in victims:
            signatures[r, np.uint64(c)] = 0.0
    for h in range(first, min(last, b.first_sensor)):
        i, c = b.indices[h], b.victims[h]
        signatures[i + (f.rates if b.kinds[h] == RAMP else 0), c] = 1.0
        if b.kinds[h] == MUFFLED:
            b.muffling[c] = 1.0
            for r in range(len(f.prompt)):
                signatures[f.offsets + f.prompt[r], c] = -f.direct[r, i]


@jit
def _drive(f: Any, b: Any) -> None:
    """How far each valve hypothesis puts its valve from where the filter has it."""
    for h in range(b.first_valve, len(b.kinds)):
        i = b.indices[h]
        asked = f.past[i, f.delays[i]]
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            if np.isfinite(f.held[i]):  # for a valve that is held, the only event is its release
                b.drive[c] = asked - f.held[i] if b.holds[h] else 0.0
            else:
                b.drive[c] = call(b.effects[h], (asked, float(b.age[c]), b.recalled[c]))


@jit
def _mix(f: Any, b: Any) -> None:
    """The shift from the filter's mean to the best estimate."""
    shift, signatures = f.shift, b.signatures
    for i in range(len(shift)):
        shift[i] = 0.0
    for i in range(len(f.applied)):
        f.input_shift[i] = 0.0
    f.flags[1] = b.status[1] > 0.0
    for h in range(len(b.kinds) if f.flags[1] else 0):
        weight, c = b.status[1] * b.shares[h] * b.sizes[h], b.best[h]
        if weight != 0.0:
            for i in range(len(shift)):
                shift[i] += weight * signatures[i, c]
            if h >= b.first_valve:
                f.input_shift[b.indices[h]] += weight * b.drive[c]


@inline
def _rounded(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    precise, single = source.ravel(), target.ravel()
    for i in range(len(precise)):
        single[i] = precise[i]
    return target


@inline
def _add_slots(h: int, row: np.ndarray, weight: float, values: np.ndarray) -> None:
    """Add ``weight`` times ``values`` to ``row``, in the columns of hypothesis ``h``."""
    if weight != 0.0:
        for slot in range(SLOTS):
            c = np.uint64(h * SLOTS + slot)  # an unsigned index needs no test for its sign
            row[c] += weight * values[c]


@jit
def _propagate(f: Any, b: Any) -> None:
    signatures, muffling = b.signatures, b.muffling
    _drive(f, b)
    transition(f, _rounded(f.forward, b.forward), signatures, b.moved)
    for h in range(b.first_sensor):
        for r in range(len(f.prompt) if b.kinds[h] == MUFFLED else 0):
            j, slope = f.prompt[r], f.direct[r, b.indices[h]]
            _add_slots(h, signatures[f.offsets + j], (f.decay[j] - FADE) * slope, muffling)
    for c in range(b.first_sensor * SLOTS):
        muffling[c] *= FADE
    for h in range(b.first_valve, len(b.kinds)):
        for r in range(len(f.targets)):
            slope = f.jacobian[f.sources[r], f.order + b.indices[h]]
            _add_slots(h, signatures[f.targets[r]], slope, b.drive)
    for c in range(b.first_sensor * SLOTS, len(b.age)):
        b.recalled[c] = b.upcoming[c]


@jit
def _match(f: Any, b: Any) -> None:
    """Add this sample's innovations to every column's likelihood."""
    sensors, surplus = f.every[: len(f.readings)], 0.0
    direct, whitener, gain = (
        _rounded(f.direct, b.direct),
        _rounded(f.whitener, b.whitener),
        _rounded(f.gain, b.gain),
    )
    for first in range(0, len(b.kinds), PANEL):
        last, start = min(first + PANEL, len(b.kinds)), first * SLOTS
        _seed(f, b, first, last)
        signatures, end = b.signatures[:, start : start + PANEL * SLOTS], last * SLOTS
        raw, white = b.raw[:, : signatures.shape[1]], b.white[:, : signatures.shape[1]]
        observation(f, direct, signatures, raw)
        for h in range(max(first, b.first_sensor), min(last, b.first_valve)):
            j = b.indices[h]
            for c in range(h * SLOTS, (h + 1) * SLOTS):
                raw[j, c - start] += call(b.effects[h], (f.outputs[j], float(b.age[c]), b.recalled[c]))
        for h in range(max(first, b.first_valve), last):
            for j in f.prompt:
                slope = f.jacobian[f.order + j, f.order + b.indices[h]]
                _add_slots(h - first, b.raw[j], slope, b.drive[start:])
        multiply_lower(white, whitener, raw, sensors)
        accumulate(signatures, -1.0, gain.T, white, sensors)
        add_moments(b.match[start:end], b.information[start:end], f.whitened, white)
    for j in sensors:
        surplus += f.whitened[j] ** 2 - f.used[j]
    for c in range(len(b.excess)):
        b.excess[c] += surplus


@jit
def _recall(f: Any, b: Any) -> None:
    """What each column of a fault with a memory will remember at the next sample, and what a new one will."""
    for h in range(b.first_sensor, len(b.kinds)):
        if not b.recalls[h]:
            continue
        i = b.indices[h]
        if h < b.first_valve:
            signal, actual, measured = f.outputs[i], f.outputs[i], f.readings[i] if f.used[i] else np.nan
        else:
            signal, actual, measured, j = f.past[i, f.delays[i]], f.applied[i], np.nan, b.position_sensor[i]
            if j >= 0 and f.used[j]:
                measured = b.to_command[i, 0] + b.to_command[i, 1] * f.readings[j]
        b.seeds[h] = call(b.recalls[h], (actual, measured, 0.0, actual))
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            b.upcoming[c] = call(b.recalls[h], (signal, measured, float(b.age[c]), b.recalled[c]))


@jit
def _judge(f: Any, b: Any) -> None:
    """Each hypothesis's best onset, size and log Bayes factor, and its share of the belief."""
    information, fit, evidence, shares, sizes, bars = (
        b.information,
        b.fit,
        b.evidence,
        b.shares,
        b.sizes,
        b.bars,
    )
    for c in range(len(fit)):
        pull = b.precisions[c] * b.centres[c]
        shown, weight = b.match[c] + pull, information[c] + b.precisions[c]
        b.estimates[c] = size = min(max(shown / weight, -b.largest[c]), b.largest[c])
        fit[c] = size * (2.0 * shown - weight * size) - pull * b.centres[c]
    top, ratio = -np.inf, 0.0
    for h in range(len(evidence)):
        best, highest = h * SLOTS, -np.inf
        for slot in range(SLOTS):
            here = fit[np.uint64(h * SLOTS + slot)]
            best, highest = h * SLOTS + slot if here >= highest else best, max(highest, here)
        b.best[h], sizes[h] = best, b.estimates[best]
        evidence[h] = 0.5 * (fit[best] - np.log(1.0 + information[best] / b.precisions[best]))
        if b.signs[h] * sizes[h] < 0.0:
            evidence[h] -= 0.1 * abs(evidence[h]) + 3.0
        top, ratio = max(top, evidence[h]), max(ratio, evidence[h] / bars[h])
    b.status[0], b.status[1] = ratio, min(max(2.5 * (ratio - 0.6), 0.0), 1.0)
    b.status[2] = b.status[2] + 1.0 if ratio > 1.0 else 0.0
    if ratio > 0.6:
        # The model is not exact, so small differences between large likelihoods decide nothing.
        total, temperature = 0.0, 1.5 + 0.004 * top
        for h in range(len(evidence)):
            gap = (evidence[h] - top) / temperature
            shares[h] = np.exp(gap) if gap > -20.0 else 0.0
            total += shares[h]
        for h in range(len(evidence)):
            shares[h] /= total


@jit
def _publish(f: Any, b: Any) -> None:
    """Write the best estimate to ``report``, in the order of `Core.parts`."""
    _expect(f)
    report, mean, shift, past, delays, taps, lines = (
        f.report,
        f.mean,
        f.shift,
        f.past,
        f.delays,
        f.taps,
        f.lines,
    )
    n_factors, n_outputs, k = f.n_factors, len(taps), f.order
    for i in range(k):
        report[i] = mean[n_factors + i] + shift[n_factors + i]
    for i in range(len(past)):
        for lag in range(1, delays[i] + 1):
            report[k] = f.held[i] if np.isfinite(f.held[i]) else past[i, lag]
            k += 1
    for j in range(n_outputs):
        tap = taps[j]
        for _ in range(lines[j + 1] - lines[j]):
            tap = tap - 1 if tap > lines[j] else lines[j + 1] - 1
            report[k] = mean[tap] + shift[tap]
            k += 1
    outputs, innovations, whitened, used = f.outputs, f.innovations, f.whitened, f.used
    for j in range(n_outputs):
        report[k + j] = mean[f.offsets + j] + shift[f.offsets + j]
        report[k + n_outputs + j] = outputs[j]
        report[k + 2 * n_outputs + j] = innovations[j]
        report[k + 3 * n_outputs + j] = whitened[j] if used[j] else np.nan
    k += 4 * n_outputs
    n_health, covariance, signatures = f.n_health, f.padded_covariance, b.signatures
    square = report[k + 2 * n_health :]
    for i in range(n_factors):
        combine(square[i * n_factors : (i + 1) * n_factors], 1.0, covariance[i], -shift[i], shift)
    for h in range(len(b.kinds) if f.flags[1] else 0):
        c = b.best[h]
        weight = b.status[1] * b.shares[h] * (b.sizes[h] ** 2 + 1.0 / (b.information[c] + b.precisions[c]))
        if weight > 0.0:
            for i in range(n_factors):
                f.column[i] = signatures[i, c]
            for i in range(n_factors):
                row = square[i * n_factors : (i + 1) * n_factors]
                combine(row, 1.0, row, weight * f.column[i], f.column)
    for i in range(n_health):
        report[k + i] = mean[i] + shift[i] if n_factors else past[len(past) - n_health + i, 0]
        report[k + n_health + i] = np.sqrt(max(square[i * n_factors + i], 0.0)) if n_factors else 0.0


@numba.njit(inline="always")  # compiling it apart from `run` would take seconds more
def _step(f: Any, b: Any) -> int:
    """Take in ``f.commands`` and ``f.readings``. Return 1 if an event is due, and -1 on divergence."""
    past, commands, readings, flags = f.past, f.commands, f.readings, f.flags
    watching = len(b.kinds) > 0
    if flags[0]:
        if f.feedback:
            stale = False
            for i in range(len(past)):
                if np.isfinite(commands[i]):
                    stale |= f.delays[i] == 0 and past[i, 0] != commands[i]
                    past[i, 0] = commands[i]
            if stale:
                _linearize(f)
                extrapolate(f)
        if watching:
            _propagate(f, b)
        _agitate(f)
        _predict(f)
        for i in range(len(past)):
            f.lagged[i] += SLOW_LAG * (past[i, f.delays[i]] - f.lagged[i])
            for lag in range(f.delays[i], 0, -1):
                past[i, lag] = past[i, lag - 1]
            if np.isfinite(commands[i]):
                past[i, 0] = commands[i]
        if flags[0] % 64 == 0:
            _maintain(f)
        if watching:
            _drive(f, b)
            _mix(f, b)
    _linearize(f)
    _weigh(f, readings)
    if watching:
        _restart(f, b)
        _drive(f, b)
        _skip_spike(f, b)
    _correct(f, readings)
    if watching:
        _match(f, b)
        _recall(f, b)
        _judge(f, b)
    if watching or flags[1]:
        _mix(f, b)
    _publish(f, b)
    flags[0] += 1
    total = 0.0
    for value in f.value:
        total += value
    return int(b.status[2] >= b.patience) if np.isfinite(total) else -1


@jit
def run(f: Any, b: Any, commands: np.ndarray, readings: np.ndarray, reports: np.ndarray, start: int) -> Any:
    """Step from sample ``start`` until `_step` asks for attention. Return that sample and the request."""
    given, measured, report = f.commands, f.readings, f.report
    for k in range(start, len(reports)):
        for i in range(commands.shape[1]):
            given[i] = commands[k, i]
        for j in range(len(measured)):
            measured[j] = readings[k, j]
        request = _step(f, b)
        for i in range(reports.shape[1]):
            reports[k, i] = report[i]
        if request:
            return k, request
    return len(reports), 0
