"""The generalised likelihood ratio (GLR) tests of Willsky and Jones, compiled.

The filter assumes that nothing has happened. Each column of the bank follows one event that began at one
sample: its signature is the filter's estimation error per unit size of that event. Correlating signatures with
the innovations gives each event's likelihood and size. The weighted signatures are the ``correction`` from the
filter's mean to the best estimate. The model is linearised there, so the leading hypothesis is followed as its
own extended filter would follow it.
"""

import numpy as np

from lumen_id._compiled import accumulate, add_moments, call, combine, finite, inline, jit, multiply_lower
from lumen_id.estimators._filter._bank import PANEL, SLOTS, Bank, Event
from lumen_id.estimators._filter._ekf import copy, extrapolate, observation, transition
from lumen_id.estimators._filter._records import Ekf

_FADE = 0.97  # per step, of the feedthrough that a lagged jump still cancels
_WRONG_SIGN, _WRONG_SIGN_SHARE = 3.0, 0.1  # the evidence, and the share of it, lost by an implausible sign
_FIRST_BELIEF = 0.6  # the score from which belief in an event rises. It is whole at 1
# The model is not exact, so small differences between large likelihoods decide nothing. They are tempered by
# this much, and by this share of the largest evidence.
_TEMPERATURE, _TEMPERATURE_SHARE = 1.5, 0.004
_NEGLIGIBLE_GAP = 20.0  # of tempered evidence, behind the leader
_NEGLIGIBLE = 1e-6  # the probability of a hypothesis that is not adopted at all
_SIZE_ERROR = 0.05  # relative: a size is known no better than the model holds over so large a change
_RAMP_ERROR = 0.3  # relative: a ramp may end


@jit
def renew(bank: Bank) -> None:
    """Give each hypothesis a column for an onset at this sample, in place of its least useful one."""
    state, tier, age, statistic = bank.state, bank.tier, bank.state.age, bank.state.statistic
    for h in range(len(bank.events)):
        # Old onsets are kept more sparsely: of two in one tier of age, the likelier stays.
        # `seen` has a byte per tier, which holds its last slot plus one.
        seen, victim, rival = 0, 0, 0
        for slot in range(SLOTS):
            c = h * SLOTS + slot
            age[c] += 1
            if age[c] >= len(tier) and state.evidence[h] < bank.thresholds[h]:
                victim = rival = c
                break
            place = 8 * tier[min(age[c], len(tier) - 1)]
            other = (seen >> place) & 255
            victim, rival = c if other else victim, h * SLOTS + other - 1 if other else rival
            seen += (slot + 1 - other) << place
        c = bank.scratch.renewed[h] = victim if statistic[victim] <= statistic[rival] else rival
        statistic[c] = state.correlation[c] = state.information[c] = state.excess[c] = 0.0
        age[c], state.recalled[c] = 0, state.first_recalled[h]


@jit
def forget(bank: Bank, ekf: Ekf) -> None:
    """Clear the evidence, so that only onsets from now on count."""
    state = bank.state
    state.score, state.belief, state.standing = 0.0, 0.0, 0
    state.signatures.fill(0.0)
    for h in range(len(bank.events)):
        i, state.evidence[h] = bank.indices[h], 0.0
        if h >= bank.first_sensor:
            signal = ekf.state.outputs[i] if h < bank.first_valve else ekf.state.past[i, ekf.delays[i]]
            state.first_recalled[h] = signal
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            state.correlation[c] = state.information[c] = state.excess[c] = state.statistic[c] = 0.0
            state.age[c], state.cancelled[c] = 0, 0.0
            state.recalled[c] = state.next_recalled[c] = state.first_recalled[h]


@jit
def _seed(bank: Bank, ekf: Ekf, first: int, last: int) -> None:
    """The signatures of the new columns of these hypotheses."""
    signatures, renewed = bank.state.signatures, bank.scratch.renewed[first:last]
    for r in range(len(signatures)):
        for c in renewed:
            signatures[r, np.uint64(c)] = 0.0
    for h in range(first, min(last, bank.first_sensor)):
        i, c = bank.indices[h], renewed[h - first]
        signatures[i + (ekf.rates if bank.events[h] == Event.RAMP else 0), c] = 1.0
        if bank.events[h] == Event.LAGGED_JUMP:
            bank.state.cancelled[c] = 1.0
            for r in range(len(ekf.prompt)):
                signatures[ekf.offsets + ekf.prompt[r], c] = -ekf.state.direct[r, i]


@jit
def move_valves(bank: Bank, ekf: Ekf) -> None:
    """How far each valve hypothesis puts its valve from where the filter has it."""
    state = bank.state
    for h in range(bank.first_valve, len(bank.events)):
        i = bank.indices[h]
        asked, held = ekf.state.past[i, ekf.delays[i]], ekf.adjustments.held[i]
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            if finite(held):  # for a valve that is held, the only event is its release
                state.valve_error[c] = asked - held if bank.holds[h] else 0.0
            else:
                state.valve_error[c] = call(bank.effects[h], (asked, float(state.age[c]), state.recalled[c]))


@jit
def mix(bank: Bank, ekf: Ekf) -> None:
    """The correction from the filter's mean to the best estimate: each event's effect by its probability."""
    state, correction, signatures = bank.state, ekf.state.correction, bank.state.signatures
    correction.fill(0.0)
    ekf.state.input_correction.fill(0.0)
    ekf.state.corrected = state.belief > 0.0
    for h in range(len(bank.events) if state.belief > 0.0 else 0):
        weight, c = state.belief * state.probabilities[h] * state.sizes[h], state.best[h]
        if weight != 0.0:
            for i in range(len(correction)):
                correction[i] += weight * signatures[i, c]
            if h >= bank.first_valve:
                ekf.state.input_correction[bank.indices[h]] += weight * state.valve_error[c]


@inline
def _rounded(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    copy(target.ravel(), source.ravel())
    return target


@inline
def _add_slots(h: int, row: np.ndarray, weight: float, values: np.ndarray) -> None:
    """Add ``weight`` times ``values`` to ``row``, in the columns of hypothesis ``h``."""
    if weight != 0.0:
        for slot in range(SLOTS):
            c = np.uint64(h * SLOTS + slot)  # an unsigned index needs no test for its sign
            row[c] += weight * values[c]


@jit
def propagate(bank: Bank, ekf: Ekf) -> None:
    """The time update of the signatures."""
    state, model, signatures, cancelled = bank.state, ekf.state, bank.state.signatures, bank.state.cancelled
    fade = _FADE ** (1.0 / bank.pace)
    move_valves(bank, ekf)
    transition(ekf, _rounded(model.forward, bank.scratch.forward), signatures, bank.scratch.stored_rows)
    for h in range(bank.first_sensor):
        for r in range(len(ekf.prompt) if bank.events[h] == Event.LAGGED_JUMP else 0):
            j, slope = ekf.prompt[r], model.direct[r, bank.indices[h]]
            _add_slots(h, signatures[ekf.offsets + j], (ekf.noise.decay[j] - fade) * slope, cancelled)
    for c in range(bank.first_sensor * SLOTS):
        cancelled[c] *= fade
    for h in range(bank.first_valve, len(bank.events)):
        for r in range(len(ekf.sources)):
            slope = model.jacobian[ekf.sources[r], ekf.order + bank.indices[h]]
            _add_slots(h, signatures[model.targets[r]], slope, state.valve_error)
    copy(state.recalled, state.next_recalled)


@jit
def correlate(bank: Bank, ekf: Ekf) -> None:
    """The measurement update of the signatures, and their correlation with this sample's innovations."""
    state, scratch, model, sensors = bank.state, bank.scratch, ekf.state, ekf.every[: ekf.n_sensors]
    direct, gain = _rounded(model.direct, scratch.direct), _rounded(model.gain, scratch.gain)
    whitener, excess, surplus = _rounded(model.whitener, scratch.whitener), state.excess, 0.0
    for first in range(0, len(bank.events), PANEL):
        last, start = min(first + PANEL, len(bank.events)), first * SLOTS
        _seed(bank, ekf, first, last)
        signatures, end = state.signatures[:, start : start + PANEL * SLOTS], last * SLOTS
        raw, white = scratch.raw[:, : signatures.shape[1]], scratch.white[:, : signatures.shape[1]]
        observation(ekf, direct, signatures, raw)
        for h in range(max(first, bank.first_sensor), min(last, bank.first_valve)):
            j, effect = bank.indices[h], bank.effects[h]
            for c in range(h * SLOTS, (h + 1) * SLOTS):
                raw[j, c - start] += call(effect, (model.outputs[j], float(state.age[c]), state.recalled[c]))
        for h in range(max(first, bank.first_valve), last):
            for j in ekf.prompt:
                slope = model.jacobian[ekf.order + j, ekf.order + bank.indices[h]]
                _add_slots(h - first, scratch.raw[j], slope, state.valve_error[start:])
        multiply_lower(white, whitener, raw, sensors)
        accumulate(signatures, -1.0, gain.T, white, sensors)
        add_moments(state.correlation[start:end], state.information[start:end], model.whitened, white)
    for j in sensors:
        surplus += model.whitened[j] ** 2 - model.used[j]
    for c in range(len(excess)):
        excess[c] += surplus


@jit
def recall(bank: Bank, ekf: Ekf) -> None:
    """What each column of a fault with a memory will remember at the next sample, and what a new one will."""
    state, model, readings, age = bank.state, ekf.state, ekf.sample.readings, bank.state.age
    for h in range(bank.first_sensor, len(bank.events)):
        i, function = bank.indices[h], bank.recalls[h]
        if not function:
            continue
        if h < bank.first_valve:
            signal = actual = model.outputs[i]
            measured = readings[i] if model.used[i] else np.nan
        else:
            signal, actual, j = model.past[i, ekf.delays[i]], model.applied[i], bank.position_sensors[i]
            position = readings[j] if j >= 0 and model.used[j] else np.nan
            measured = bank.intercepts[i] + bank.slopes[i] * position
        state.first_recalled[h] = call(function, (actual, measured, 0.0, actual))
        for c in range(h * SLOTS, (h + 1) * SLOTS):
            state.next_recalled[c] = call(function, (signal, measured, float(age[c]), state.recalled[c]))
            if bank.lags[h] and bank.pace > 1:
                state.next_recalled[c] = (
                    state.recalled[c] + (state.next_recalled[c] - state.recalled[c]) / bank.pace
                )


@jit
def weigh(bank: Bank) -> None:
    """Each hypothesis's likeliest onset and size, its log Bayes factor, and its probability."""
    state, sizes, precisions, means = bank.state, bank.scratch.sizes, bank.precisions, bank.means
    information, statistic, evidence = state.information, state.statistic, state.evidence
    correlation, probabilities = state.correlation, state.probabilities
    for c in range(len(statistic)):  # the size with the largest posterior density
        pull = precisions[c] * means[c]
        shown, weight = correlation[c] + pull, information[c] + precisions[c]
        sizes[c] = size = min(max(shown / weight, -bank.largest[c]), bank.largest[c])
        statistic[c] = size * (2.0 * shown - weight * size) - pull * means[c]
    top, score = -np.inf, 0.0
    for h in range(len(evidence)):
        best, highest = h * SLOTS, -np.inf
        for slot in range(SLOTS):
            here = statistic[np.uint64(h * SLOTS + slot)]
            best, highest = h * SLOTS + slot if here >= highest else best, max(highest, here)
        state.best[h], state.sizes[h] = best, sizes[best]
        evidence[h] = 0.5 * (statistic[best] - np.log(1.0 + information[best] / precisions[best]))
        if bank.signs[h] * sizes[best] < 0.0:
            evidence[h] -= _WRONG_SIGN_SHARE * abs(evidence[h]) + _WRONG_SIGN
        top, score = max(top, evidence[h]), max(score, evidence[h] / bank.thresholds[h])
    state.score, state.standing = score, state.standing + 1 if score > 1.0 else 0
    state.belief = min(max((score - _FIRST_BELIEF) / (1.0 - _FIRST_BELIEF), 0.0), 1.0)
    if score > _FIRST_BELIEF:
        total, temperature = 0.0, _TEMPERATURE + _TEMPERATURE_SHARE * top
        for h in range(len(evidence)):
            gap = (top - evidence[h]) / temperature
            probabilities[h] = bank.weights[h] * np.exp(-gap) if gap < _NEGLIGIBLE_GAP else 0.0
            total += probabilities[h]
        combine(probabilities, 1.0 / total, probabilities, 0.0, probabilities)


def adopt(bank: Bank, ekf: Ekf, probabilities: np.ndarray) -> None:
    """Give the filter the mean and covariance of the mixture of these hypotheses, and forget the evidence."""
    state, covariance, chosen = ekf.state, ekf.covariance, np.flatnonzero(probabilities > _NEGLIGIBLE)
    columns, weights, sizes = bank.state.best[chosen], probabilities[chosen], bank.state.sizes[chosen]
    signatures = bank.state.signatures[:, columns].astype(np.float64)
    shift = signatures @ (weights * sizes)
    variances = 1 / (bank.state.information[columns] + bank.precisions[columns]) + (_SIZE_ERROR * sizes) ** 2
    scatter = signatures * sizes - shift[:, None]
    covariance += (signatures * (weights * variances)) @ signatures.T + (scatter * weights) @ scatter.T
    state.mean += shift
    state.correction[:], state.input_correction[:], state.corrected = 0.0, 0.0, False
    for h, weight, size in zip(chosen.tolist(), weights.tolist(), sizes.tolist(), strict=True):
        event, i = bank.hypotheses[h].event, bank.hypotheses[h].index
        if bank.on_health[h]:  # a jump may be one of several
            covariance[i, i] += weight * (_SIZE_ERROR * shift[i]) ** 2
        if event is Event.VALVE:
            state.applied[i] += weight * size * bank.state.valve_error[bank.state.best[h]]
        if event is Event.RAMP:
            covariance[ekf.rates + i, ekf.rates + i] += weight * (_RAMP_ERROR * size) ** 2
    forget(bank, ekf)
    extrapolate(ekf)
