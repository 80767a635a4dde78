"""The monitor of a designed controller.

A diagnoser asks whether a plant differs from its logs. In service it always does, and a controller has to follow
that. So this monitor takes every change for the plant's own, but for the two that no feedback can mend: a sensor
that jumps alone, and a valve that no longer acts.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from lumen_id._compiled import entry_point
from lumen_id.control._adaptation._adaptable import Adaptable
from lumen_id.control._adaptation._noise import service_noise
from lumen_id.control._adaptation._positions import FOLLOWS, STANDS, position_sensors, watch_positions
from lumen_id.control._task._response import middle_point, pace
from lumen_id.control._task._task import Task
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis import Context
from lumen_id.diagnosis.internal import KINDS, UNKNOWN
from lumen_id.estimators.internal import GLITCH, Event, Hypothesis, ReconfigurableFilter, health_hypotheses

_BIAS, _STUCK = KINDS["bias"], KINDS["stuck"]
_EVIDENCE = 15.0  # the log Bayes factor from which there is an event
_CORROBORATED = 0.5  # the share of it that suffices under a flag, or if a valve's position agrees
_CONFIRM = 2 * GLITCH  # samples for which the evidence must stand. The estimate allows for it meanwhile
_MEMORY, _LEAST_MEMORY = 6, 60  # paces and samples, after which an onset without evidence is forgotten
_UNDECIDED, _SURE = 4, 0.99  # paces after which a valve is stuck, unless it reaches this probability sooner
_GRADUAL = 5.0  # the evidence by which a gradual change must beat a jump, since noise blurs any jump
_EXPLAINED = 0.5  # of the innovations' excess: the share for which a faulty sensor must account
# A smaller error of a sensor is not told from the model's. It is a share of its value, within these of its spread.
_LEAST_ERROR, _LEAST_SPREADS = 0.025, (0.1, 0.5)
_AGREEMENT, _AGREEMENT_SAMPLES = 0.5, 20  # a sensor is used again within this share of that, averaged so long
# The process noise grows while the normalised innovations squared are above the first of these, and shrinks below.
_CONSISTENT, _OUTLYING = 1.2, 5.0
_SURPRISED, _MOST_INFLATION = 3.0, 30.0  # the factor on it for an unexplained change, and its largest


def _quick_rise(signal: float, age: float, memory: float) -> float:
    return 1.0 - np.exp(-(age + 1.0) / 4.0)


def _slow_rise(signal: float, age: float, memory: float) -> float:
    return 1.0 - np.exp(-(age + 1.0) / 20.0)


class _Fault(NamedTuple):
    mode: str
    size: float
    onset: float


class ControlMonitor:
    """Gives a context at every sample, from the previous commands and the present readings.

    Args:
        speed: A factor on the standard deviations of the process noise.
        adapts: Without this it estimates only the state and the offsets, and looks for no fault.

    Attributes:
        disturbances: The measured disturbances that act just now. Its owner keeps them up to date.
    """

    def __init__(self, model: Adaptable, task: Task, speed: float = 1.0, *, adapts: bool = True) -> None:
        ports, point = model.ports, middle_point(model, task)
        self.model, self._pace, self._adapts = model, pace(model, task, point), adapts
        watched = [*task.tracked, *(limit.name for limit in task.enforced)]
        # A valve whose effect weakens still moves as commanded, so the filter does without its position.
        self._positions = position_sensors(model, point, watched)
        self._ignored = self._positions.sensors[self._positions.sensors >= 0]
        noise = service_noise(model, self._pace, speed, adapts=adapts)
        self._filter = ReconfigurableFilter(model, factors="health", noise=noise, jumps=False, feedback=True)
        unmeasured = np.full(len(ports.commands), -1), np.zeros((len(ports.commands), 2))
        memory = max(_MEMORY * self._pace, _LEAST_MEMORY)
        self._filter.test(self._hypotheses(watched) if adapts else [], memory, unmeasured)
        self._valves = [f"stuck_{re.sub('(?i)^u_', '', name)}" for name in ports.commands.names]
        self._sensors = [f"sensor_{name}" for name in ports.outputs.names]
        self.labels = [
            HEALTHY,
            *ports.health.names[: model.estimated],
            *self._sensors,
            *self._valves,
            UNKNOWN,
        ]
        size, spread = np.abs(ports.outputs.array("nominal")), ports.outputs.array("scale")
        self._least = np.clip(_LEAST_ERROR * size, *np.outer(_LEAST_SPREADS, spread))
        self.disturbances, self._readings = model.disturbances.array("nominal"), np.empty(len(size))
        entry_point(watch_positions, self._positions, self._readings, self._readings)
        self.reset()

    def _hypotheses(self, watched: list[str]) -> list[Hypothesis]:
        """A plant takes time to move an output. So a gradual error competes with each ``watched`` sensor's jump."""
        ports = self.model.ports
        found = [h for h in health_hypotheses(ports, 0) if h.event is Event.JUMP][: self.model.estimated]
        for j, channel in enumerate(ports.outputs):
            effects = [_BIAS.effect, *[_quick_rise, _slow_rise] * (channel.name in watched)]
            if j not in self._ignored:
                found += [Hypothesis(Event.SENSOR, j, _BIAS.prior(channel).std, effect=e) for e in effects]
        for i, channel in enumerate(ports.commands):
            found.append(
                Hypothesis(Event.VALVE, i, *_STUCK.prior(channel), np.inf, _STUCK.effect, _STUCK.recall, True)
            )
        return found

    def reset(self) -> None:
        self._filter.reset()
        self._positions.clear()
        self._faults: dict[str, _Fault] = {}
        self._errors: dict[int, float] = {}  # of the sensors that were dropped
        self._stuck_at = np.full(len(self._valves), np.nan)
        self._inflation, self._flagged = 1.0, False
        self._take_stock()

    def step(self, commands: np.ndarray, measurements: np.ndarray, *, flag: bool = False) -> Context:
        """Take in one sample. ``flag`` says that something outside has seen a fault."""
        tracker, readings, report = self._filter, self._readings, self._filter.ekf.report
        readings[:] = measurements
        if watch_positions(self._positions, commands, readings) or flag != self._flagged:
            self._flagged = flag
            self._set_thresholds()
        readings[self._ignored] = np.nan
        if len(self.disturbances):
            tracker.tell_factors(self.disturbances)
        tracker.step(commands, readings)
        score = tracker.bank.state.score
        if self._adapts:
            self._review(score)
        outputs, usable = report.outputs.copy(), tracker.ekf.adjustments.usable.copy()
        plant = report.state.copy(), report.offsets.copy(), outputs
        health = report.health.copy(), report.health_std.copy(), report.health_covariance.copy()
        cleaned = np.where(usable & np.isfinite(measurements), measurements, outputs)
        return Context(*plant, *health, cleaned, self._inflation < _SURPRISED, score, usable, *self._verdict)

    def _review(self, score: float) -> None:
        tracker, state = self._filter, self._filter.ekf.state
        if self._errors:
            self._follow_dropped_sensors()
        if not tracker.bank.state.belief:
            nis = min(state.whitened @ state.whitened / max(np.count_nonzero(state.used), 1), _OUTLYING)
            self._inflate(1 + (nis - _CONSISTENT) / self._pace)
        if tracker.now < self._pace + _CONFIRM:  # how the plant is at first, it is taken to be
            if tracker.bank.state.belief:
                self._follow_change()
        elif score > 1:
            self._decide()

    def _inflate(self, factor: float) -> None:
        self._inflation = min(max(self._inflation * factor, 1.0), _MOST_INFLATION)
        self._filter.inflate_process_noise(self._inflation)

    def _follow_dropped_sensors(self) -> None:
        for j, error in list(self._errors.items()):
            if np.isfinite(now := self._readings[j] - self._filter.ekf.report.outputs[j]):
                self._errors[j] = error = error + (now - error) / _AGREEMENT_SAMPLES
            if abs(error) < _AGREEMENT * self._least[j]:
                self._filter.restore_sensor(j)
                del self._errors[j], self._faults[self._sensors[j]]
                self._take_stock()

    def _decide(self) -> None:
        """Act on the leading hypothesis, once it has stood for long enough."""
        tracker, bank, tests = self._filter, self._filter.bank, self._filter.bank.state
        leader = int(np.where(np.isfinite(bank.thresholds), tests.evidence, -np.inf).argmax())
        event, index = bank.hypotheses[leader].event, bank.hypotheses[leader].index
        if event is Event.SENSOR:
            jump = int(bank.on_sensor(index).argmax())
            leader = jump if tests.evidence[leader] - tests.evidence[jump] < _GRADUAL else leader
        column, size, alone = (
            tests.best[leader],
            tests.sizes.item(leader),
            np.arange(len(bank.events)) == leader,
        )
        onset = max(tracker.now - tests.age.item(column), 0) * self.model.ports.dt
        if event is Event.SENSOR:
            large, explains = (
                abs(size) > self._least[index],
                tests.statistic[column] > _EXPLAINED * tests.excess[column],
            )
            if not (leader == jump and large and explains):
                self._follow_change()
                if large:
                    self._report(UNKNOWN, _Fault("", np.nan, onset))
            elif tests.standing >= _CONFIRM:
                tracker.adopt_one_of(alone)
                tracker.drop_sensor(index)
                self._errors[index] = size
                self._report(self._sensors[index], _Fault(_BIAS.mode, size, onset))
        elif tests.standing < _CONFIRM:
            return
        elif event is not Event.VALVE:
            tracker.adopt_one_of(bank.on_health)
            self._report(self.model.ports.health[index].name, _Fault("jump", size, onset))
        elif tests.probabilities[leader] > _SURE or tests.standing > _UNDECIDED * self._pace:
            place = tests.recalled.item(column) if np.isnan(self._stuck_at[index]) else np.nan
            tracker.adopt_one_of(alone)
            tracker.hold_actuator(index, place)
            self._stuck_at[index] = place
            self._report(
                self._valves[index], _Fault(_STUCK.mode, place, onset) if np.isfinite(place) else None
            )

    def _follow_change(self) -> None:
        """The plant has changed in a way that no hypothesis explains. Let the filter learn it afresh."""
        tracker = self._filter
        tracker.forget_evidence()
        tracker.inflate_offsets(np.where(tracker.ekf.state.used, tracker.ekf.report.innovations, 0.0))
        tracker.inflate_factors(tracker.noise.health_start)
        self._inflate(_SURPRISED)

    def _report(self, name: str, fault: _Fault | None) -> None:
        self._faults.pop(name, None)
        if fault:
            self._faults[name] = fault
        self._take_stock()

    def _set_thresholds(self) -> None:
        """A valve's position, where it is read, has to agree that the valve has stuck or come free."""
        bank, verdicts = self._filter.bank, self._positions.verdicts
        thresholds = np.full(
            len(bank.events), _EVIDENCE * (_CORROBORATED if self._flagged and not self._faults else 1)
        )
        for h in range(bank.first_valve, len(thresholds)):
            if (verdict := verdicts[bank.indices[h]]) in (FOLLOWS, STANDS):
                agrees = (verdict == STANDS) == np.isnan(self._stuck_at[bank.indices[h]])
                thresholds[h] = _CORROBORATED * _EVIDENCE if agrees else np.inf
        self._filter.set_thresholds(thresholds)

    def _take_stock(self) -> None:
        """Work out what follows from the faults: the thresholds, and a context's fields from ``alarm`` on."""
        self._set_thresholds()
        # A later change without a name does not displace a fault that has one.
        name = next(
            (name for name in reversed(self._faults) if name != UNKNOWN), next(iter(self._faults), HEALTHY)
        )
        fault = self._faults.get(name)
        described = (*fault, (name,)) if fault else ("", np.nan, np.nan, ())
        shared = np.equal(self.labels, name).astype(float), np.isnan(self._stuck_at), self._stuck_at.copy()
        for values in shared:
            values.flags.writeable = False
        self._verdict: tuple[Any, ...] = (
            bool(fault),
            name,
            shared[0],
            *described,
            tuple(self._faults),
            *shared[1:],
        )
