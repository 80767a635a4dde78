"""One compiled step of a filter with its gate and its bank of GLR tests, and a run of such steps."""

import numpy as np

from lumen_id._compiled import combine, finite, jit, pasted
from lumen_id.estimators._filter import _ekf, _gate, _glr
from lumen_id.estimators._filter._bank import Bank
from lumen_id.estimators._filter._ekf import copy
from lumen_id.estimators._filter._gate import GLITCH, Gate
from lumen_id.estimators._filter._records import Ekf

# What a step may ask of its caller: to adopt an event, or to start again since the first readings were bad.
NOTHING, DIVERGED, EVENT, FALSE_START = range(4)
_EARLY = 10 * GLITCH  # samples, by which bad first readings have shown
_CONDITION_PERIOD = 64  # samples


@jit
def run(
    ekf: Ekf, gate: Gate, bank: Bank, commands: np.ndarray, readings: np.ndarray, out: np.ndarray, start: int
) -> tuple[int, int]:
    """Step from sample ``start``, with reports to ``out``, until there is a request. Return its sample and it."""
    for k in range(start, len(out)):
        copy(ekf.sample.commands[: commands.shape[1]], commands[k])
        copy(ekf.sample.readings[: readings.shape[1]], readings[k])
        request = _step(ekf, gate, bank)
        copy(out[k], ekf.report.values)
        if request != NOTHING:
            return k, request
    return len(out), NOTHING


@pasted  # compiling it apart from `run` would take seconds more
def _step(ekf: Ekf, gate: Gate, bank: Bank) -> int:
    """Take in ``ekf.sample``, after any samples that were wrongly held back."""
    _gate.screen_commands(gate, ekf)
    row = rows = 0  # of the kept samples, while they are replayed
    while True:
        _time_update(ekf, bank)
        if not rows:
            lasting = _gate.screen_readings(gate, ekf, bank.state.score)
            if _gate.keep_sample(gate, ekf):
                copy(ekf.checkpoint, ekf.state.memory)
                copy(bank.checkpoint, bank.state.memory)
            rows = _gate.release(gate, ekf) if lasting else 0
            if rows:
                if ekf.state.samples + 1 - rows <= GLITCH and not gate.state.restarted:
                    ekf.state.samples += 1
                    return FALSE_START
                copy(ekf.state.memory, ekf.checkpoint)
                copy(bank.state.memory, bank.checkpoint)
                _gate.load_sample(gate, ekf, row)
        _measurement_update(ekf, gate, bank)
        row += 1
        if row >= rows:
            return _request(ekf, gate, bank)
        _gate.load_sample(gate, ekf, row)


@pasted
def _time_update(ekf: Ekf, bank: Bank) -> None:
    """Predict the filter and the bank to this sample, and form the innovations."""
    state, testing = ekf.state, len(bank.events) > 0
    if state.samples:
        if ekf.feedback and _take_inputs(ekf):  # they are those that have acted since the last sample
            _ekf.linearize(ekf)
            _ekf.extrapolate(ekf)
        if testing:
            _glr.propagate(bank, ekf)
        _ekf.predict(ekf)
        if state.samples % _CONDITION_PERIOD == 0:
            _ekf.condition(ekf)
    _take_inputs(ekf)
    if testing and state.samples:
        _glr.move_valves(bank, ekf)
        _glr.mix(bank, ekf)
    _ekf.linearize(ekf)
    _ekf.innovate(ekf)


@jit
def _take_inputs(ekf: Ekf) -> bool:
    """Make the sample's inputs the newest, and say whether that changes one which has no dead time."""
    state, sample, changed = ekf.state, ekf.sample, False
    for i in range(len(state.past)):
        changed |= ekf.delays[i] == 0 and state.past[i, 0] != sample.inputs[i]
        state.past[i, 0], state.past_variance[i, 0] = sample.inputs[i], sample.input_variances[i]
    return changed


@pasted
def _measurement_update(ekf: Ekf, gate: Gate, bank: Bank) -> None:
    testing = len(bank.events) > 0
    _gate.admit(gate, ekf)
    _ekf.correct(ekf)
    if testing:
        _glr.renew(bank)
        _glr.move_valves(bank, ekf)
        _glr.correlate(bank, ekf)
        _glr.recall(bank, ekf)
        _glr.weigh(bank)
    if testing or ekf.state.corrected:
        _glr.mix(bank, ekf)
    _ekf.expect(ekf)
    _report_plant(ekf)
    _report_health(ekf, bank)
    ekf.state.samples += 1


@jit
def _report_plant(ekf: Ekf) -> None:
    """Report the model's delay-augmented state, and all that there is on each signal."""
    state, report, lines, held = ekf.state, ekf.report, ekf.lines, ekf.adjustments.held
    mean, correction, augmented, k = state.mean, state.correction, report.state, ekf.order
    combine(augmented[:k], 1.0, mean[ekf.n_factors :], 1.0, correction[ekf.n_factors :])
    for i in range(len(held)):
        for lag in range(1, ekf.delays[i] + 1):
            augmented[k] = held[i] if finite(held[i]) else state.past[i, lag]
            k += 1
    for j in range(ekf.n_sensors):
        tap = state.taps[j]
        for _ in range(lines[j + 1] - lines[j]):
            tap = tap - 1 if tap > lines[j] else lines[j + 1] - 1
            augmented[k] = mean[tap] + correction[tap]
            k += 1
        report.offsets[j] = mean[ekf.offsets + j] + correction[ekf.offsets + j]
        report.outputs[j], report.innovations[j] = state.outputs[j], state.innovations[j]
        report.whitened[j] = state.whitened[j] if state.used[j] else np.nan
        report.verdicts[j] = ekf.sample.verdicts[j]
    copy(report.command_gaps, ekf.sample.command_gaps)


@jit
def _report_health(ekf: Ekf, bank: Bank) -> None:
    """Report the factors. Their covariance is that of the mixture of the filter and the suspected events."""
    state, tests, report, p = ekf.state, bank.state, ekf.report, ekf.n_factors
    covariance, correction, signature = report.health_covariance, state.correction, ekf.scratch.per_state
    for i in range(p):
        combine(covariance[i], 1.0, state.covariance[i], -correction[i], correction)
    for h in range(len(bank.events) if state.corrected else 0):
        c = tests.best[h]
        mean_square = tests.sizes[h] ** 2 + 1.0 / (tests.information[c] + bank.precisions[c])
        weight = tests.belief * tests.probabilities[h] * mean_square
        if weight > 0.0:
            copy(signature[:p], tests.signatures[:, c])
            for i in range(p):
                combine(covariance[i], 1.0, covariance[i], weight * signature[i], signature)
    for i in range(len(report.health)):
        report.health[i] = state.mean[i] + correction[i] if p else state.past[ekf.n_commands + i, 0]
        report.health_std[i] = np.sqrt(max(covariance[i, i], 0.0))


@jit
def _request(ekf: Ekf, gate: Gate, bank: Bank) -> int:
    tests, samples = bank.state, ekf.state.samples
    if tests.standing and gate.glitches and not gate.state.restarted and samples <= _EARLY:
        onset = samples - 1 - tests.age[tests.best[tests.probabilities.argmax()]]
        if onset <= GLITCH:  # the event is only the end of a glitch in the first readings
            return FALSE_START
    if not finite(ekf.state.value.sum()):
        return DIVERGED
    return EVENT if tests.standing >= bank.patience else NOTHING
