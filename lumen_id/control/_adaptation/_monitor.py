"""The monitor of a designed controller.

A diagnoser asks whether a plant differs from its logs. In service it always does, and a controller has to follow
that. So this monitor takes every change for the plant's own, but for the two that no feedback can mend: a sensor
that jumps alone, and a valve that no longer acts.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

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

_BIAS, _STUCK, _LATE = KINDS["bias"], KINDS["stuck"], KINDS["slightly slow"]
_EVIDENCE = 15.0  # the log Bayes factor from which there is an event
_CORROBORATED = 0.5  # the share of it that suffices under a flag, or if a valve's position agrees
_CONFIRM = 2 * GLITCH  # samples for which the evidence must stand. The estimate allows for it meanwhile
_MEMORY, _LEAST_MEMORY = 6, 60  # paces and samples, after which an onset without evidence is forgotten
_STUCK_PACES = 1  # for which the evidence for a stuck valve must stand beyond that, since it may only be late
# Under a constant set point a command creeps to make up for ageing, and the plant stays, as if the valve were stuck.
# So unless its position is read, a command must have gone this share of its spread from a stuck valve.
_LEAST_AWAY = 0.35
_RELEASE = 0.25  # the share of its evidence by which another event must beat a held valve's release
_RIVALS = {Event.SENSOR: 5.0, Event.VALVE: 1.5}  # the evidence by which a rival must beat the fault
# A wrong gain or dead time may put an output off by this share of its move in so many paces.
_GAIN_ERROR, _MOVE_PACES = 0.5, 3
# A mean of innovations over so many paces, or samples, shows a drift beyond so many of its standard deviations.
_DRIFT_PACES, _DRIFT_SAMPLES, _DRIFT = 3, 25, 1.5
_TREND, _TREND_MEMORY = 0.5, 20  # the gain with which a drift is learned, and the spans that it holds
_EXPLAINED = 0.5  # of the innovations' excess: the share for which a faulty sensor must account
# A smaller error of a sensor is not told from the model's. It is a share of its value, within these of its spread.
_LEAST_ERROR, _LEAST_SPREADS = 0.025, (0.1, 0.5)
_LEAST_NOISE = 1.8  # deviations of its noise, within which a jump is not told from a drift
_TOGETHER_PACES = 2  # between the onsets of two jumps that have one cause
_AGREEMENT, _AGREEMENT_SAMPLES = 0.5, 20  # a sensor is used again within this share of that, averaged so long
# A wrong gain or dead time looks like one change after another, and following each would make the loop swing.
# So a change multiplies the evidence that the next one needs. That factor halves in so many paces.
_CAUTION, _CAUTION_PACES = 3.0, 10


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
        speed, rejection: Of the filter, as `service_noise` explains.
        adapts: Without this it estimates only the state and the offsets, and looks for no fault.

    Attributes:
        disturbances: The measured disturbances that act just now. Its owner keeps them up to date.
    """

    def __init__(self, model: Adaptable, task: Task, speed: float, rejection: float, *, adapts: bool) -> None:
        ports, point = model.ports, middle_point(model, task)
        self.model, self.pace, self._adapts = model, pace(model, task, point), adapts
        watched = list(dict.fromkeys([*task.tracked, *(limit.name for limit in task.enforced)]))
        # A valve whose effect weakens still moves as commanded, so the filter does without its position.
        self._positions = position_sensors(model, point, watched, self.pace)
        self._ignored = self._positions.sensors[self._positions.sensors >= 0]
        self._watched = [ports.outputs.names.index(name) for name in watched]
        noise = service_noise(model, self.pace, speed, rejection, adapts=adapts)
        self._filter = ReconfigurableFilter(model, factors="health", noise=noise, jumps=False, feedback=True)
        unmeasured = np.full(len(ports.commands), -1), np.zeros((len(ports.commands), 2))
        memory = max(_MEMORY * self.pace, _LEAST_MEMORY)
        self._filter.test(self._hypotheses(watched) if adapts else [], memory, unmeasured, 1)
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
        self._past = np.zeros((memory, len(size)))  # a ring of outputs
        self._asked = np.zeros((memory, len(ports.commands)))  # and one of commands
        self._least = np.clip(_LEAST_ERROR * size, *np.outer(_LEAST_SPREADS, spread))
        self._least = np.maximum(self._least, _LEAST_NOISE * ports.outputs.array("noise"))
        self.disturbances, self._readings = model.disturbances.array("nominal"), np.empty(len(size))
        entry_point(watch_positions, self._positions, self._readings, self._readings)
        self.reset()

    def _hypotheses(self, watched: list[str]) -> list[Hypothesis]:
        """A part's first hypothesis is its fault. Any others are what a sound plant does that looks like it.

        Those are a gradual change for a ``watched`` output, and another gain or a lag for a valve.
        """
        ports = self.model.ports
        found = [h for h in health_hypotheses(ports, 0) if h.event is Event.JUMP][: self.model.estimated]
        for j, channel in enumerate(ports.outputs):
            effects = [_BIAS.effect, *[_quick_rise, _slow_rise] * (channel.name in watched)]
            if j not in self._ignored:
                found += [Hypothesis(Event.SENSOR, j, _BIAS.prior(channel).std, effect=e) for e in effects]
        for i, channel in enumerate(ports.commands):
            stuck, late = (
                Hypothesis(Event.VALVE, i, *kind.prior(channel), np.inf, kind.effect, kind.recall, kind.holds)
                for kind in (_STUCK, _LATE)
            )
            found += [stuck, replace(stuck, mean=0.0, std=_GAIN_ERROR, holds=False), late]
        return found

    @property
    def covariance(self) -> np.ndarray:
        """Of the estimates of the factors, the model's state and the offsets, in that order."""
        ekf = self._filter.ekf
        return ekf.state.covariance[: ekf.rates, : ekf.rates]

    @property
    def walk(self) -> np.ndarray:
        """The covariance by which those move in one sample."""
        noise = self._filter.noise
        return block_diag(np.diag(noise.health_walk), noise.process)

    def reset(self) -> None:
        self._filter.reset()
        self._positions.clear()
        self._faults: dict[str, _Fault] = {}
        self._errors: dict[int, float] = {}  # of the sensors that were dropped
        self._stuck_at = np.full(len(self._valves), np.nan)
        self._trends = np.zeros(len(self._readings))  # of the offsets, per sample
        self._drifts = dict.fromkeys(self._watched, 0.0)
        self._caution, self._flagged = 1.0, False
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
        return Context(*plant, *health, cleaned, self._caution == 1, score, usable, *self._verdict)

    def _review(self, score: float) -> None:
        tracker = self._filter
        self._past[tracker.now % len(self._past)] = tracker.ekf.report.outputs
        self._asked[tracker.now % len(self._past)] = tracker.ekf.sample.inputs[: len(self._valves)]
        if not tracker.bank.state.belief:
            self._follow_drift()
        if self._errors:
            self._follow_dropped_sensors()
        if self._caution > 1 and tracker.now % self.pace == 0:
            self._caution = max(self._caution * 0.5 ** (1 / _CAUTION_PACES), 1.0)
            self._set_thresholds()
        if tracker.now < self.pace + _CONFIRM:  # how the plant is at first, it is taken to be
            if tracker.bank.state.belief:
                self._follow_change()
        elif score > 1:
            self._decide()

    def _follow_drift(self) -> None:
        """Give the offset of a watched output room and a trend, if its innovations keep to one side (an EWMA chart).

        Ageing may break the relations between sensors, and then an output's own must have the last word.
        """
        state, rate = self._filter.ekf.state, 1 / max(_DRIFT_PACES * self.pace, _DRIFT_SAMPLES)
        for j, mean in self._drifts.items():
            if state.used[j]:
                deviation = state.innovation_std.item(j)
                self._drifts[j] = mean = mean + rate * (state.innovations.item(j) / deviation - mean)
                if (excess := mean**2 - _DRIFT**2 * rate / 2) > 0:
                    errors, size = np.zeros(len(self._readings)), deviation * min(excess, 1.0) ** 0.5
                    errors[j] = rate**0.5 * size
                    self._filter.inflate_offsets(errors)
                    self._trends[j] += _TREND * rate**2 * size * np.sign(mean)
        if self._trends.any():
            self._filter.shift_offsets(self._trends * state.used)
            self._trends *= 1 - rate / _TREND_MEMORY

    def _follow_dropped_sensors(self) -> None:
        for j, error in list(self._errors.items()):
            if np.isfinite(now := self._readings[j] - self._filter.ekf.report.outputs[j]):
                self._errors[j] = error = error + (now - error) / _AGREEMENT_SAMPLES
            if abs(error) < _AGREEMENT * self._least[j]:
                self._restore(j)

    def _restore(self, sensor: int) -> None:
        self._filter.restore_sensor(sensor)
        del self._errors[sensor], self._faults[self._sensors[sensor]]
        self._take_stock()

    def _takes_back_sensors(self, onset: float) -> bool:
        """Two sensors do not fail together. If another jumps just after one was dropped, the plant has changed."""
        since = onset - _TOGETHER_PACES * self.pace * self.model.ports.dt
        for j in (recent := [j for j in self._errors if self._faults[self._sensors[j]].onset > since]):
            self._filter.inflate_offsets(self._errors[j] * (np.arange(len(self._readings)) == j))
            self._restore(j)
        return bool(recent)

    def _decide(self) -> None:
        """Act on the leading hypothesis, once it has stood for long enough."""
        tracker, bank, tests = self._filter, self._filter.bank, self._filter.bank.state
        evidence = np.where(np.isfinite(bank.thresholds), tests.evidence, -np.inf)
        # A held valve that follows its command again looks like any other change, and is the likeliest one.
        freed = bank.holds.astype(bool) & np.isin(bank.indices, np.flatnonzero(np.isfinite(self._stuck_at)))
        leader = int((evidence + freed * (_RELEASE * evidence.clip(0))).argmax())
        event, index = bank.hypotheses[leader].event, bank.hypotheses[leader].index
        fault = int(((bank.events == event.value) & (bank.indices == index)).argmax())
        leader = fault if evidence[leader] - evidence[fault] <= _RIVALS.get(event, 0.0) else leader
        column, size, alone = tests.best[leader], tests.sizes.item(leader), np.arange(len(evidence)) == leader
        age, ripe = tests.age.item(column), tests.standing >= _CONFIRM
        onset = max(tracker.now - age, 0) * self.model.ports.dt
        is_fault = leader == fault and tests.statistic[column] > _EXPLAINED * tests.excess[column]
        if event is Event.SENSOR:
            large = abs(size) > max(self._least[index], _GAIN_ERROR * self._latest_move(index, age))
            if ripe and is_fault and large and self._takes_back_sensors(onset):
                is_fault = False
            if not (is_fault and large):
                self._follow_change()
                self._be_wary()
                if large:
                    self._report(UNKNOWN, _Fault("", np.nan, onset))
            elif ripe:
                tracker.adopt_one_of(alone)
                tracker.drop_sensor(index)
                self._errors[index] = size
                self._report(self._sensors[index], _Fault(_BIAS.mode, size, onset))
        elif ripe and event is not Event.VALVE:
            tracker.adopt_one_of(bank.on_health)
            self._be_wary()
            self._report(self.model.ports.health[index].name, _Fault("jump", size, onset))
        elif ripe and not is_fault:
            tracker.forget_evidence()
            self._be_wary()
        elif ripe and tests.standing >= _CONFIRM + _STUCK_PACES * self.pace:
            place = tests.recalled.item(column) if np.isnan(self._stuck_at[index]) else np.nan
            if self._only_crept(index, place, age):
                self._follow_change()
                return
            tracker.adopt_one_of(alone)
            tracker.hold_actuator(index, place)
            self._stuck_at[index] = place
            self._report(
                self._valves[index], _Fault(_STUCK.mode, place, onset) if np.isfinite(place) else None
            )

    def _recent(self, samples: int) -> np.ndarray:
        """The rings' rows for so many last samples, as far as they reach."""
        now, size = self._filter.now, len(self._past)
        return (now - np.arange(min(samples, size, now + 1))) % size

    def _latest_move(self, output: int, age: int) -> float:
        """The range of an output's estimate, from somewhat before an onset of this age."""
        return np.ptp(self._past[self._recent(age + _MOVE_PACES * self.pace), output])

    def _only_crept(self, valve: int, place: float, age: int) -> bool:
        """Whether nothing but a small drift of its command says that a valve has been at ``place`` for so long."""
        away = np.abs(self._asked[self._recent(age + 1), valve] - place).max()
        near = away < _LEAST_AWAY * self.model.ports.commands[valve].scale
        return bool(near and self._positions.verdicts[valve] != STANDS)

    def _follow_change(self) -> None:
        """The plant has changed in a way that no hypothesis explains. Let the filter learn it afresh."""
        tracker = self._filter
        tracker.forget_evidence()
        tracker.inflate_offsets(np.where(tracker.ekf.state.used, tracker.ekf.report.innovations, 0.0))
        tracker.inflate_factors(tracker.noise.health_start)

    def _be_wary(self) -> None:
        self._caution *= _CAUTION
        self._set_thresholds()

    def _report(self, name: str, fault: _Fault | None) -> None:
        self._faults.pop(name, None)
        if fault:
            self._faults[name] = fault
        self._take_stock()

    def _set_thresholds(self) -> None:
        """A valve's position, where it is read, has to agree that the valve has stuck or come free."""
        bank, verdicts = self._filter.bank, self._positions.verdicts
        share = _CORROBORATED if self._flagged and not self._faults else 1.0
        thresholds = np.full(len(bank.events), _EVIDENCE * share * self._caution)
        for h in np.flatnonzero(bank.holds).tolist():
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
