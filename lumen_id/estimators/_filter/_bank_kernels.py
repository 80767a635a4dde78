"""The compiled tests of fault hypotheses. ``f`` is the handle of a `Core`, and ``b`` that of a `Bank`.

The filter assumes that nothing has happened. Each column of the bank follows one event that began at one
sample: its signature is the filter's estimation error per unit size of that event. Matching signatures to
the innovations gives each event's likelihood and size (Willsky and Jones's generalised likelihood ratio).
The weighted signatures are the ``shift`` from the filter's mean to the best estimate. The model is
linearised at that best estimate, so the leading hypothesis is followed as its own extended filter would.
"""

from typing import Any

import numpy as np

from lumen_id._compiled import accumulate, add_moments, call, finite, inline, jit, multiply_lower
from lumen_id.estimators._filter._kernels import observation, transition

# Where an event enters. The first three change a health factor. A `Hypothesis` says what the others do.
# A model fitted on slowly changing health may let it reach outputs at once that really take time. In a
# MUFFLED jump that direct effect is cancelled at first, and then fades in.
JUMP, MUFFLED, RAMP, SENSOR, VALVE = range(5)
FADE = 0.97
SLOTS = 7  # onsets followed per hypothesis
PANEL = 16  # hypotheses that are updated together, so that their columns stay in the processor's cache


@jit
def restart(f: Any, b: Any) -> None:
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
def drive(f: Any, b: Any) -> None:
    """How far each valve hypothesis puts its valve from where the filter has it."""
    for h in range(b.first_valve, len(b.kinds)):
        i = b.indices[h]
        asked = f.past[i, f.delays[i]]
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            if finite(f.held[i]):  # for a valve that is held, the only event is its release
                b.drive[c] = asked - f.held[i] if b.holds[h] else 0.0
            else:
                b.drive[c] = call(b.effects[h], (asked, float(b.age[c]), b.recalled[c]))


@jit
def mix(f: Any, b: Any) -> None:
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
def propagate(f: Any, b: Any) -> None:
    signatures, muffling = b.signatures, b.muffling
    drive(f, b)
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
def match(f: Any, b: Any) -> None:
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
def recall(f: Any, b: Any) -> None:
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
def judge(f: Any, b: Any) -> None:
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
