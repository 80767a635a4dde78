"""The open-loop predictor, whose residuals last.

The filter follows a faulty plant, so its innovations fade. Residuals that last come from a free run of the model,
from an estimate that is older than the fault. Two runs are restarted in turn, the older one is used, and neither
is restarted while an alarm is up. Where the filter's estimates make a worse start than none, as on a rough burn,
they are restarted only at the beginning of a run.
"""

import numpy as np

from lumen_id._compiled import Record, array, inline, jit, variable
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._monitor._signal_check import SETTLING, SignalCheck
from lumen_id.estimators.internal import Ekf, copy
from lumen_id.models.internal import advance

AGEING_STEP, AGEING_RATE = 0.25, 0.01  # in a factor's scales, and those per step: anything less is ageing
START_UP = 16  # steps in which the filter finds the state of a run that begins in motion
_RESTART = 64  # steps between restarts. Before the first such, there is one at each power of two
_FIRST_LOOK = 3.0  # standard deviations by which health may move while the filter first learns it
_LEEWAY_DECAY = 0.95  # per step, of what was not used of that
_RUNS = 2


class OpenLoop(Record):
    restarts: bool
    ages: bool
    pace: int
    first_look: float
    delays: np.ndarray
    older: int = variable(0)
    guided: int = variable(0)  # samples for which the runs take the filter's state
    awaited: np.ndarray = array("sensors", dtype=np.bool_)  # and they do until these have then been read
    states: np.ndarray = array(_RUNS, "length")
    offsets: np.ndarray = array(_RUNS, "sensors")
    inputs: np.ndarray = array(_RUNS, "inputs")
    leeway: np.ndarray = array(_RUNS, "health")  # how far each run's health may follow the filter's
    least_std: np.ndarray = array("health")  # of the filter's health so far
    expected: np.ndarray = array("sensors")  # the older run's readings
    scratch_state: np.ndarray = array("length")
    scratch_outputs: np.ndarray = array(1, "sensors")

    def __init__(self, design: MonitorDesign) -> None:
        ports, limits = design.tracked.ports, design.limits
        sizes = {"sensors": len(ports.outputs), "inputs": len(ports.inputs), "health": len(ports.health)}
        super().__init__(length=design.tracked.delay_lines[-1], **sizes)
        self.restarts, self.ages, self.delays = limits.restarts, limits.ages, ports.delays
        self.pace = limits.pace
        # A worn unit is expected where the model knows wear. Generic factors would only hide a failed start.
        self.first_look = _FIRST_LOOK if design.model.ports.health else 0.0

    def estimate(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The older run's health, state and offsets."""
        inputs = self.inputs[self.older]
        return inputs[len(inputs) - len(self.least_std) :], self.states[self.older], self.offsets[self.older]


@inline
def _follow_ageing(loop: OpenLoop, ekf: Ekf, alarmed: bool, only_ageing: bool) -> None:
    """Let the runs' health follow the filter's as far as ageing, or a first look at the unit, explains."""
    for i in range(len(loop.least_std)):
        column, deviation = ekf.n_commands + i, ekf.report.health_std[i]
        health = ekf.report.health[i] if only_ageing else ekf.state.mean[i]  # without any suspected jump
        learned = loop.first_look * max(loop.least_std[i] - deviation, 0.0)
        loop.least_std[i] = min(loop.least_std[i], deviation) if ekf.state.samples > 1 else deviation
        for run in range(_RUNS):
            most, leeway = AGEING_STEP * ekf.input_scale[column], loop.leeway[run, i]
            if leeway > most:
                leeway -= (1.0 - _LEEWAY_DECAY) * (leeway - most) / loop.pace
            elif not alarmed:
                leeway = min(leeway + AGEING_RATE * ekf.input_scale[column] / loop.pace, most)
            if not alarmed or only_ageing:
                leeway += learned
                move = min(max(health - loop.inputs[run, column], -leeway), leeway)
                loop.inputs[run, column] += move
                leeway -= abs(move)
            loop.leeway[run, i] = leeway


@jit
def predict_open_loop(
    loop: OpenLoop, ekf: Ekf, signals: SignalCheck, alarmed: bool, only_ageing: bool
) -> None:
    """Move both runs to the filter's last sample, restart one if that is due, and fill in ``expected``."""
    states, inputs, offsets, outputs = loop.states, loop.inputs, loop.offsets, loop.scratch_outputs
    report, commands, now, n_commands = ekf.report, ekf.sample.inputs, ekf.state.samples - 1, ekf.n_commands
    for run in range(_RUNS if now else 0):
        if ekf.feedback:
            copy(inputs[run, :n_commands], commands)
        advance(ekf.kernel, loop.delays, states[run], inputs[run : run + 1], outputs)
        for j in range(ekf.n_sensors):
            offsets[run, j] *= ekf.noise.decay[j]
    # A free run cannot know what an unknown command did to the state. The filter can, from the next readings.
    loop.guided = max(loop.guided - 1, 0)
    for i in range(n_commands):
        if ekf.state.past_variance[i, ekf.delays[i]] > 0.0:
            loop.guided = SETTLING
    guided, blind = False, signals.blind > 0
    for j in range(ekf.n_sensors):
        guided |= loop.guided > 0 or loop.awaited[j]
        between = signals.on_time[j] and not signals.fresh[j]
        loop.awaited[j] = (loop.guided > 0 or loop.awaited[j]) and between
    period = _RESTART * loop.pace
    due = now % period == 0 or (now < period and now & (now - 1) == 0)
    due = due and (loop.restarts or now <= START_UP * loop.pace) and not (alarmed or blind)
    for run in range(_RUNS):
        anew = now == 0 or (due and run == loop.older)
        if anew or (guided and not alarmed):
            copy(states[run], report.state)
        if anew:
            copy(offsets[run], report.offsets)
            copy(inputs[run, n_commands:], report.health)
        # Meanwhile the filter may have blamed health for it. What the filter takes back, so does the run.
        for i in range(len(report.health) if guided and not alarmed else 0):
            ends = ekf.noise.health_mean[i], inputs[run, n_commands + i]
            inputs[run, n_commands + i] = min(max(report.health[i], min(ends)), max(ends))
        copy(inputs[run, :n_commands], commands)
    run = loop.older = (loop.older + due) % _RUNS
    if loop.ages and not blind:
        _follow_ageing(loop, ekf, alarmed, only_ageing)
    copy(loop.scratch_state, states[run])
    advance(ekf.kernel, loop.delays, loop.scratch_state, inputs[run : run + 1], outputs)
    for j in range(ekf.n_sensors):
        loop.expected[j] = outputs[0, j] + offsets[run, j]
