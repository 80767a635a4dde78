"""The compiled filter step and its bank of fault hypotheses.

``f`` is the handle of a `Core` and ``b`` that of a `Bank`; those classes describe the fields.

The filter assumes that nothing has happened. Each column of the bank follows one event that began at one
sample: its signature is the filter's estimation error per unit size of that event. Matching signatures to
the innovations gives each event's likelihood and size (Willsky and Jones's generalised likelihood ratio).
The weighted signatures are the ``shift`` from the filter's mean to the best estimate. The model is
linearised at that best estimate, so the leading hypothesis is followed as its own extended filter would.
"""

from typing import Any

import numpy as np

from lumen_id._jit import jit
from lumen_id.estimators._product import product
from lumen_id.models._kernel import evaluate

# A model fitted on slowly changing health may let it reach outputs at once that really take time. In a
# MUFFLED jump that direct effect is cancelled at first, and then fades in.
JUMP, MUFFLED, RAMP, GAIN, BIAS, DRIFT, STUCK, SLOW = range(8)
FADE = 0.97
SLOTS = 7  # onsets followed per hypothesis
SLOW_LAG = 0.15  # share of the remaining way that a slow valve covers per sample
WILD = 100.0  # a reading this many scales from its prediction is not a measurement
SPIKE = 8.0  # a lone innovation of this many standard deviations is believed only when it repeats
FLOOR = 1e-12  # variance added at each step, in squared scales, to keep the covariance definite


@jit
def transition(f: Any, forward: np.ndarray, rows: np.ndarray, scratch: np.ndarray) -> None:
    """Multiply ``rows`` from the left by the state transition matrix, in place."""
    product(scratch, forward, rows, 0.0, 0.0)
    targets, decay, width = f.targets, f.decay, rows.shape[1]
    for r in range(len(targets)):
        target = targets[r]
        for c in range(width):
            rows[target, c] = scratch[r, c]
    for i in range(f.rates - f.offsets, len(decay)):
        factor, rate = i - (f.rates - f.offsets), f.offsets + i
        for c in range(width):
            rows[factor, c] += rows[rate, c]
    for i in range(len(decay)):
        row, kept = f.offsets + i, rows.dtype.type(decay[i])
        for c in range(width):
            rows[row, c] *= kept


@jit
def observation(f: Any, direct: np.ndarray, rows: np.ndarray, seen: np.ndarray) -> None:
    """Fill ``seen`` with the observation matrix times ``rows``."""
    product(seen, direct, rows, 0.0, 0.0)
    taps, offsets = f.taps, f.offsets
    for j in range(len(taps)):
        tap, offset = taps[j], offsets + j
        if tap < 0:
            for c in range(rows.shape[1]):
                seen[j, c] += rows[offset, c]
        else:
            for c in range(rows.shape[1]):
                seen[j, c] = rows[offset, c] + rows[tap, c]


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
    forward, direct, sources, taps, columns = f.forward, f.direct, f.sources, f.taps, f.columns
    for r in range(len(sources)):
        for c in range(len(columns)):
            forward[r, c] = jacobian[sources[r], columns[c]]
    for j in range(len(taps)):
        if taps[j] < 0:
            for c in range(len(columns)):
                direct[j, c] = jacobian[n + j, columns[c]]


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
    stir, moves, previous, sample = f.stir, f.moves, f.previous, f.flags[0] - 1
    if sample % 4 == 0:
        f.doubt[0] = novelty(f)
    stir[0, 0] = f.doubt[0] * f.doubt[1]
    for i in range(len(previous)):
        now = f.z[f.order + i]
        # A move is measured from the recent mean, so that a long ramp counts as well as a step.
        move = now - previous[i] if sample else 0.0
        moves[i], previous[i] = 0.3 * f.stir_scale[i] * move * move, now - (1.0 - SLOW_LAG) * move
        stir[0, 1 + i] = stir[0, 0] * moves[i]


@jit
def _predict(f: Any) -> None:
    mean, covariance, spare, targets, sources = f.mean, f.covariance, f.spare, f.targets, f.sources
    value, decay, size, first = f.value, f.decay, len(mean), f.n_factors
    for r in range(len(targets)):
        mean[targets[r]] = value[sources[r]]
    for i in range(f.rates - f.offsets, len(decay)):
        mean[i - (f.rates - f.offsets)] += mean[f.offsets + i]
    for i in range(len(decay)):
        mean[f.offsets + i] *= decay[i]
    transition(f, f.forward, covariance, f.moved)
    for i in range(size):
        for j in range(i):
            covariance[i, j], covariance[j, i] = covariance[j, i], covariance[i, j]
    transition(f, f.forward, covariance, f.moved)
    process, stir, walk = f.process, f.stir, f.walk
    product(spare, stir, process, 0.0, 0.0)
    block = f.rates - first
    for i in range(block):
        row = covariance[first + i, first:]
        added = spare[0, i * block :]
        for j in range(block):
            row[j] += added[j]
    for i in range(size):
        covariance[i, i] += walk[i]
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
    covariance, column, size = f.covariance, f.column, len(f.mean)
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
    cross, turned = f.cross, f.turned
    observation(f, f.direct, f.covariance, cross)
    for j in range(n_outputs):
        for i in range(len(turned)):
            turned[i, j] = cross[j, i]
    observation(f, f.direct, turned, spread)
    unrest, usable = f.unrest, f.usable
    for j in range(n_outputs):
        move = (outputs[j] - motion[j]) ** 2 if f.flags[0] else 0.0
        if taps[j] >= 0 and f.lines[j + 1] - f.lines[j] > 1:
            following = taps[j] + 1 if taps[j] + 1 < f.lines[j + 1] else f.lines[j]
            move += (mean[following] + f.shift[following] - mean[taps[j]] - f.shift[taps[j]]) ** 2
        unrest[j] = 0.5 * (unrest[j] + move) + 1e-100
        for i in range(n_outputs):
            spread[j, i] += sensor[j, i]
        spread[j, j] += f.sensor_relative[j] * outputs[j] ** 2 + f.sensor_motion[j] * unrest[j]
        innovations[j] = readings[j] - outputs[j]
        f.deviations[j] = np.sqrt(spread[j, j])
        used[j] = usable[j] and abs(innovations[j]) < WILD * (f.output_scale[j] + f.deviations[j])


@jit
def _correct(f: Any, readings: np.ndarray) -> None:
    """Update with the sensors in use. The others get a zero row in the whitening matrix."""
    root, whitener, used, whitened, expected = f.spread, f.whitener, f.used, f.whitened, f.expected
    n_outputs = len(readings)
    for j in range(n_outputs):
        for i in range(j + 1):
            total = root[j, i]
            for k in range(i):
                total -= root[j, k] * root[i, k]
            if i < j:
                root[j, i] = total * whitener[i, i]
            else:
                whitener[j, j] = 1.0 / np.sqrt(total) if used[j] and total > 0.0 else 0.0
        total = 0.0
        for i in range(j + 1):
            if i < j:
                entry = 0.0
                for k in range(i, j):
                    entry -= root[j, k] * whitener[k, i]
                whitener[j, i] = entry * whitener[j, j]
            if used[i]:
                total += whitener[j, i] * (readings[i] - expected[i])
        whitened[j] = total
    gain, mean = f.gain, f.mean
    product(gain, whitener, f.cross, 0.0, 0.0)
    product(f.covariance, gain, gain, 1.0, -1.0)
    for j in range(n_outputs):
        for i in range(len(mean)):
            mean[i] += gain[j, i] * whitened[j]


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
    age, fit, tier, signatures, kinds, indices = b.age, b.fit, b.tier, b.signatures, b.kinds, b.indices
    seen, victims = b.seen, b.victims
    for h in range(len(kinds)):
        # Old onsets are kept more sparsely: of two in one tier of age, the better fit stays.
        victim = -1
        for t in range(SLOTS):
            seen[t] = -1
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            age[c] += 1
            t = tier[min(age[c], len(tier) - 1)]
            if age[c] >= len(tier) and b.evidence[h] < b.bars[h]:
                victim = c
                break
            if seen[t] >= 0:
                victim = c if fit[c] <= fit[seen[t]] else seen[t]
            seen[t] = c
        victims[h], i = victim, indices[h]
        age[victim], fit[victim], b.match[victim], b.information[victim], b.excess[victim] = 0, 0, 0, 0, 0
        if kinds[h] >= STUCK:
            b.anchor[victim] = b.position[i] if kinds[h] == STUCK else b.sluggish[i]
    for r in range(len(signatures)):
        for h in range(len(kinds)):
            signatures[r, victims[h]] = 0.0
    for h in range(len(kinds)):
        if kinds[h] <= RAMP:
            signatures[indices[h] + (f.rates if kinds[h] == RAMP else 0), victims[h]] = 1.0
        if kinds[h] == MUFFLED:
            b.muffling[victims[h]] = 1.0
            for j in range(len(f.taps)):
                signatures[f.offsets + j, victims[h]] = -f.direct[j, indices[h]]


@jit
def _drive(f: Any, b: Any) -> None:
    """How far each valve hypothesis puts its valve from where the filter has it."""
    for h in range(b.first_valve, len(b.kinds)):
        i = b.indices[h]
        asked = f.past[i, f.delays[i]]
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            if np.isfinite(f.held[i]):  # for a valve that is held, the event is its release
                b.drive[c] = asked - f.held[i] if b.kinds[h] == STUCK else 0.0
            else:
                b.drive[c] = b.anchor[c] - asked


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
            if b.kinds[h] >= STUCK:
                f.input_shift[b.indices[h]] += weight * b.drive[c]


@jit
def _rounded(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    for i in range(len(source)):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]
    return target


@jit
def _propagate(f: Any, b: Any) -> None:
    signatures, jacobian, targets, sources = b.signatures, f.jacobian, f.targets, f.sources
    _drive(f, b)
    transition(f, _rounded(f.forward, b.forward), signatures, b.moved)
    muffling, direct = b.muffling, f.direct
    for h in range(len(b.kinds)):
        for c in range(h * SLOTS, (h + 1) * SLOTS if b.kinds[h] == MUFFLED else 0):
            for j in range(len(direct)):
                signatures[f.offsets + j, c] += muffling[c] * (f.decay[j] - FADE) * direct[j, b.indices[h]]
            muffling[c] *= FADE
    for c in range(b.first_valve * SLOTS, len(b.age)):
        column, drive = f.order + b.indices[c // SLOTS], b.drive[c]
        for r in range(len(targets)):
            signatures[targets[r], c] += jacobian[sources[r], column] * drive


@jit
def _match(f: Any, b: Any, readings: np.ndarray) -> None:
    """Add this sample's innovations to every column's likelihood."""
    raw, white, kinds, indices, age = b.raw, b.white, b.kinds, b.indices, b.age
    observation(f, _rounded(f.direct, b.direct), b.signatures, raw)
    for h in range(len(kinds)):
        kind, i = kinds[h], indices[h]
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            if kind >= STUCK:
                for j in range(len(readings)):
                    if f.taps[j] < 0:
                        raw[j, c] += f.jacobian[f.order + j, f.order + i] * b.drive[c]
            elif kind >= GAIN:
                raw[i, c] += f.outputs[i] if kind == GAIN else 1.0 if kind == BIAS else age[c] + 1.0
    product(white, _rounded(f.whitener, b.whitener), raw, 0.0, 0.0)
    product(b.signatures, _rounded(f.gain, b.gain), white, 1.0, -1.0)
    match, information, excess, surplus = b.match, b.information, b.excess, 0.0
    for j in range(len(readings)):
        innovation = f.whitened[j]
        surplus += innovation * innovation - f.used[j]
        for c in range(len(age)):
            match[c] += white[j, c] * innovation
            information[c] += white[j, c] * white[j, c]
    for c in range(len(age)):
        excess[c] += surplus
    for h in range(b.first_valve, len(kinds)):
        i = indices[h]
        sensor, asked = b.position_sensor[i], f.past[i, f.delays[i]]
        measured = sensor >= 0 and f.used[sensor]
        if kinds[h] == SLOW:
            b.sluggish[i] = f.applied[i]
        else:
            b.position[i] = b.to_command[i, 0] + b.to_command[i, 1] * readings[sensor] if measured else asked
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            if kinds[h] == STUCK and measured:
                b.observed[c] = b.position[i]
            else:
                b.observed[c] = asked if kinds[h] == SLOW else b.anchor[c]


@jit
def _follow(b: Any) -> None:
    """Move each valve column's assumed position: to the mean reading if stuck, after the command if slow."""
    for c in range(b.first_valve * SLOTS, len(b.age)):
        share = SLOW_LAG if b.kinds[c // SLOTS] == SLOW else 1.0 / (b.age[c] + 1.0)
        b.anchor[c] += share * (b.observed[c] - b.anchor[c])


@jit
def _judge(f: Any, b: Any) -> None:
    """Each hypothesis's best onset, size and log Bayes factor, and its share of the belief."""
    match, information, fit, evidence, shares = b.match, b.information, b.fit, b.evidence, b.shares
    precisions, centres, sizes, bars = b.precisions, b.centres, b.sizes, b.bars
    top, ratio = -np.inf, 0.0
    for h in range(len(evidence)):
        precision, pull, largest, best = precisions[h], precisions[h] * centres[h], b.largest[h], h * SLOTS
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            shown, weight = match[c] + pull, information[c] + precision
            size = min(max(shown / weight, -largest), largest)
            fit[c] = size * (2.0 * shown - weight * size) - pull * centres[h]
            if fit[c] >= fit[best]:
                best, sizes[h] = c, size
        b.best[h] = best
        evidence[h] = 0.5 * (fit[best] - np.log(1.0 + information[best] / precision))
        if b.signs[h] * sizes[h] < 0.0:
            evidence[h] -= 0.1 * abs(evidence[h]) + 3.0
        top, ratio = max(top, evidence[h]), max(ratio, evidence[h] / bars[h])
    b.status[0], b.status[1] = ratio, min(max(2.5 * (ratio - 0.6), 0.0), 1.0)
    b.status[2] = b.status[2] + 1.0 if ratio > 1.0 else 0.0
    if ratio > 0.6:
        # The model is not exact, so small differences between large likelihoods decide nothing.
        total, temperature = 0.0, b.temperature[0] + b.temperature[1] * top
        for h in range(len(evidence)):
            gap = (evidence[h] - top) / temperature
            shares[h] = np.exp(gap) if gap > -20.0 else 0.0
            total += shares[h]
        for h in range(len(evidence)):
            shares[h] /= total


@jit
def publish(f: Any, b: Any) -> None:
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
    n_health, covariance, signatures = f.n_health, f.covariance, b.signatures
    square = report[k + 2 * n_health :]
    for i in range(n_factors):
        for j in range(n_factors):
            square[i * n_factors + j] = covariance[i, j] - shift[i] * shift[j]
    for h in range(len(b.kinds) if f.flags[1] else 0):
        c = b.best[h]
        weight = b.status[1] * b.shares[h] * (b.sizes[h] ** 2 + 1.0 / (b.information[c] + b.precisions[h]))
        for i in range(n_factors if weight > 0.0 else 0):
            for j in range(n_factors):
                square[i * n_factors + j] += weight * signatures[i, c] * signatures[j, c]
    for i in range(n_health):
        report[k + i] = mean[i] + shift[i] if n_factors else past[len(past) - n_health + i, 0]
        report[k + n_health + i] = np.sqrt(max(square[i * n_factors + i], 0.0)) if n_factors else 0.0


@jit
def step(f: Any, b: Any) -> int:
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
            _follow(b)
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
        _match(f, b, readings)
        _judge(f, b)
    if watching or flags[1]:
        _mix(f, b)
    publish(f, b)
    flags[0] += 1
    total = 0.0
    for value in f.value:
        total += value
    return int(b.status[2] >= b.patience) if np.isfinite(total) else -1


@jit
def run(f: Any, b: Any, commands: np.ndarray, readings: np.ndarray, reports: np.ndarray, start: int) -> Any:
    """Step from sample ``start`` until `step` asks for attention. Return that sample and the request."""
    given, measured, report = f.commands, f.readings, f.report
    for k in range(start, len(reports)):
        for i in range(commands.shape[1]):
            given[i] = commands[k, i]
        for j in range(len(measured)):
            measured[j] = readings[k, j]
        request = step(f, b)
        for i in range(reports.shape[1]):
            reports[k, i] = report[i]
        if request:
            return k, request
    return len(reports), 0
