"""From evidence to faults: suspecting one, confirming it, reconfiguring the filter for it, and closing it."""

from enum import Enum, auto

import numpy as np

from lumen_id.diagnosis._classifier._examples import Namer
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._diagnoser._fault_kinds import FROZEN, MISSING, ValveFault
from lumen_id.diagnosis._monitor._isolation import ABRUPT, Case, Isolator
from lumen_id.diagnosis._monitor._lasting import LastingEffects
from lumen_id.diagnosis._monitor._open_loop import AGEING_STEP
from lumen_id.diagnosis._monitor._recovery import CLEAR, FAR, follow, would_show
from lumen_id.diagnosis._monitor._residuals import Residuals
from lumen_id.diagnosis._monitor._tests._table import Battery
from lumen_id.estimators.internal import GLITCH, ReconfigurableFilter

CONFIRM, _CONFIRM_LATEST = 30, 150  # steps of suspicion: the least, and the most to tell faults apart
_RELEASE = 3  # samples of evidence that a stuck valve has come free
_STRONG = 1.5  # a fault is confirmed only this far above the threshold
_CAUTION = 4.0  # a faulty plant is modelled less well, so a further fault needs this much more evidence
_OVERWHELMING = 40.0  # times the threshold, for a further fault that is unknown
_FLAGGED = 0.3  # the share of the usual evidence that suffices under an external flag
_NO_ALARM = 0.99  # the highest score of evidence that is no fault
_SURE = 0.99  # the probability at which a fault is told apart from the others
_SAME = 0.25  # the probability that two cases have one label, from which they are one fault
_MODELLED, _UNMODELLED = 3.0, 20.0  # factors on the process noise, after a fault of each sort
_LISTED = 8  # hypotheses whose evidence a confirmed case keeps


class Suspicion(Enum):
    """What evidence above a threshold says of a new fault. Only the last two raise an alarm for it."""

    MODEL_ERROR = auto()  # it is the model's error on a plant that is already faulty
    KNOWN_FAULT = auto()  # it is on a sensor that an unknown fault had already disturbed
    WEAK = auto()  # it is too little as yet for a further fault
    SUSPECTED = auto()
    CONFIRMED = auto()


class FaultManager:
    """The faults of one run.

    Attributes:
        strength: The evidence for a new fault, over its threshold.
        only_ageing: Whether ageing explains that evidence.
    """

    def __init__(
        self, design: MonitorDesign, tracker: ReconfigurableFilter, residuals: Residuals, tests: Battery
    ) -> None:
        self._design, self._filter, self._bank, self._tests = design, tracker, tracker.bank, tests
        self._residuals, self._signals = residuals, residuals.signals
        self._pace = design.limits.pace
        self._streaks = {FROZEN.mode: self._signals.repeats, MISSING.mode: self._signals.absences}
        self.isolator = Isolator(design, tracker, self._signals)
        self._effects = LastingEffects(design, residuals) if design.model.ports.health else None
        self._namer = Namer(design.examples, design.labels) if design.examples else None
        self.reset()

    def reset(self) -> None:
        self.confirmed: list[Case] = []
        self.suspect: Case | None = None
        self.strength, self.only_ageing, self._flagged = 0.0, False, False
        self._suspected_for, self._refuted_for, self._departure = 0, 0, 0.0
        self._followed_for = 0  # samples of this suspicion that the lasting effects have seen
        if self._namer:
            self._namer.clear()
        self._retune()

    def review(self, flag: bool) -> None:
        """Take in the latest sample."""
        if flag != self._flagged:
            self._flagged = flag
            self._retune()
        self._follow_confirmed()
        if self._signals.stale:
            self._drop_dead_sensors()
        self._refute()
        self._seek_new_fault()
        # The residuals show all faults at once, so the examples can name only the first.
        if self._namer and not self.suspect:
            if not self.confirmed:
                self._namer.clear()
            elif len(self.confirmed) == 1 and (case := self.confirmed[0]).mode not in self._streaks:
                case.named = self._namer.name(self._residuals.features, case.explanation)

    def pause(self) -> None:
        """Confirmed faults stand, and all other evidence is forgotten."""
        self._filter.adopt(0.0)
        self._tests.restart()
        self.suspect, self.strength, self._suspected_for, self._refuted_for = None, 0.0, 0, 0

    def _follow_confirmed(self) -> None:
        for case in self.confirmed:
            if isinstance(case.kind, ValveFault):
                case.kind.keep_up(self._filter, case.valve)
            follow(case, self._filter, self._signals, self._tests)
        for case in [case for case in self.confirmed if case.gone_for >= CLEAR * self._pace]:
            self._close(case)

    def _drop_dead_sensors(self) -> None:
        """A sensor whose streak is over its limit is confirmed as frozen or missing at once."""
        tracker, tests, usable = self._filter, self._bank.state, self._filter.ekf.adjustments.usable
        for kind in (FROZEN, MISSING):
            streaks = self._streaks[kind.mode]
            for sensor in np.flatnonzero((streaks.length > streaks.limit) & usable).tolist():
                length, own = int(streaks.length[sensor]), self._bank.on_sensor(sensor)
                if kind is FROZEN and self._signals.pending[sensor] and length < GLITCH:
                    continue
                if tests.belief and tests.probabilities[own].sum() > 0.5:
                    tracker.adopt_one_of(own)
                tracker.forget_evidence()
                tracker.drop_sensor(sensor)
                case = self.isolator.on_sensor(sensor, kind, tracker.now - length + 1)
                case.departure = np.inf
                self.confirmed.append(case)
                self._retune()

    def _refute(self) -> None:
        """Close the cases that rest on the filter, once the open-loop predictor has been right for a while."""
        signals, distance = self._signals, self._tests.distance
        inferred = [c for c in self.confirmed if c.mode not in self._streaks or signals.is_alive(c.sensor)]
        exposed = [would_show(case, self._filter) for case in inferred]
        cases = [*inferred, self.suspect] if self.suspect else inferred
        if not (cases and all(case.departure > FAR for case in cases) and distance.is_back(signals.on_time)):
            self._refuted_for = 0
        elif all(exposed) and distance.counted.any() and not (self.suspect and self.suspect.valve >= 0):
            self._refuted_for += 1
        if self._refuted_for >= CLEAR * self._pace:
            for case in inferred:
                self._close(case)
            self._filter.move_to(*self._residuals.predictor.estimate(), AGEING_STEP)  # it may have aged since
            self.pause()

    def _seek_new_fault(self) -> None:
        """Weigh the evidence, isolate a fault, and act on the `Suspicion` that follows."""
        leader, self.suspect = self._weigh_evidence(), None
        if self.strength <= 1 and (self.confirmed or not self._flagged):
            self._suspected_for = 0
            return
        case = self._isolate(leader)
        match suspicion := self._suspicion(case):
            case Suspicion.MODEL_ERROR:
                self.strength = 0.0
                if self._bank.state.standing >= CLEAR * self._pace:
                    self._follow_unexplained()
            case Suspicion.KNOWN_FAULT if self._bank.state.standing >= ABRUPT * self._pace:
                self._follow_unexplained()
            case Suspicion.SUSPECTED:
                self.suspect = case
            case Suspicion.CONFIRMED:
                self._confirm(case)
        if suspicion not in (Suspicion.WEAK, Suspicion.SUSPECTED):
            self._suspected_for = 0

    def _weigh_evidence(self) -> int | None:
        """Set ``strength``, and return the leading hypothesis of a fault. One that is no fault is adopted."""
        bank, leader = self._bank, self.isolator.leader()
        score, self.only_ageing = bank.state.score, False
        if leader is not None and self.isolator.is_no_fault(leader):
            self.only_ageing, hypothesis = not self.confirmed, bank.hypotheses[leader]
            if not hypothesis.holds and bank.state.standing >= CONFIRM * self._pace:
                self._filter.adopt_one_of(bank.on_health)
            elif hypothesis.holds and bank.state.standing >= _RELEASE:
                self._close(next(c for c in self.confirmed if c.holds and c.valve == hypothesis.index))
                self._filter.adopt_one_of(np.arange(len(bank.hypotheses)) == leader)
            score, leader = min(score, _NO_ALARM), None
        elif leader is not None and self.isolator.is_model_error(leader, self._suspected_for):
            score = min(score, _NO_ALARM)
        # The residual tests go on seeing a confirmed fault, so only the hypotheses can find a further one.
        self.strength = score if self.confirmed else max(score, self._tests.score)
        return leader

    def _isolate(self, leader: int | None) -> Case:
        if not self._suspected_for:
            self.isolator.restart()
            self._departure, self._followed_for = 0.0, 0
        self._suspected_for += 1
        if leader is None:
            case = self.isolator.without_hypothesis(self._filter.now - self._suspected_for + 1)
        else:
            distance = None if self.confirmed else self._tests.distance
            case = self.isolator.explain(leader, distance, self._suspected_for)
        if self._effects and not self.confirmed:
            if not self._followed_for:
                self._effects.begin(min(self._filter.now - case.onset, CONFIRM * self._pace))
            self._effects.step()
            self._followed_for += 1
            if self._followed_for >= ABRUPT * self._pace:
                case = self.isolator.reconsider(case, self._effects)
        case.departure = self._departure = max(self._departure, self._tests.distance.peak)
        if self._namer and not self.confirmed:
            case.named = self._namer.name(self._residuals.features, case.explanation)
            if case.named.argmax() != case.explanation.argmax() and max(case.sensor, case.valve) >= 0:
                case.kind, case.size, case.sensor, case.valve = None, np.nan, -1, -1
        return case

    def _suspicion(self, case: Case) -> Suspicion:
        tests = self._bank.state
        if self.confirmed:
            unknown = case.explanation @ self.isolator.unknown > 0.5
            gradual = self._filter.now - case.onset - tests.standing > ABRUPT * self._pace
            if (unknown and self.strength < _OVERWHELMING) or (self._unmodelled and gradual):
                return Suspicion.MODEL_ERROR
            if case.sensor >= 0 and any(case.sensor == known.disturbed for known in self.confirmed):
                return Suspicion.KNOWN_FAULT
            if self.strength < _STRONG:
                return Suspicion.WEAK
        if self._suspected_for < CONFIRM * self._pace or self.strength < _STRONG:
            return Suspicion.SUSPECTED
        refutable = self._filter.ekf.sample.outliers.any() or (self._refuted_for and case.valve < 0)
        isolated = max(tests.probabilities[self._bank.on_health].sum(), case.explanation.max()) > _SURE
        isolated |= case.factor >= 0
        overdue = self._suspected_for >= _CONFIRM_LATEST * self._pace or case.inseparable
        return Suspicion.CONFIRMED if (isolated or overdue) and not refutable else Suspicion.SUSPECTED

    def _confirm(self, case: Case) -> None:
        evidence = self._bank.state.evidence
        for h in np.argsort(-evidence)[:_LISTED]:
            name, kind, _ = self._design.candidates[h]
            case.evidence.setdefault(f"{name} ({kind.mode})", float(evidence[h]))
        self._reconfigure(case)
        for known in self.confirmed:
            same_part = (known.sensor, known.valve) == (case.sensor, case.valve)
            if same_part and known.explanation @ case.explanation > _SAME:
                known.gone_for = 0
                break
        else:
            self.confirmed.append(case)
        self._retune()

    def _reconfigure(self, case: Case) -> None:
        """Correct the filter's estimate for a confirmed fault, and let it allow for that from now on."""
        tracker, ekf, h, label_of = self._filter, self._filter.ekf, case.hypothesis, self.isolator.label_of
        if case.kind is None:
            case.modelled, case.disturbed = False, int(np.abs(self._residuals.steady).argmax())
            self._follow_unexplained()
        elif case.factor >= 0:
            assert self._effects
            health, state, offsets = self._effects.estimate(case.factor)
            tracker.move_to(health, state, offsets, AGEING_STEP)
            case.before = health.item(case.factor) - case.size
        elif h < 0:
            tracker.forget_evidence()
        elif self._bank.on_health[h]:
            tracker.adopt_one_of(self._bank.on_health)
            case.factor = self._bank.hypotheses[h].index
            case.before = float(ekf.state.mean[case.factor] - case.size * case.explanation[label_of[h]])
        else:
            tracker.adopt_one_of(label_of == label_of[h])
        if case.sensor >= 0:
            tracker.drop_sensor(case.sensor)
            if self._signals.fresh[case.sensor]:
                case.error = float(ekf.sample.readings[case.sensor] - ekf.report.outputs[case.sensor])
            if self._signals.repeats.length[case.sensor] >= CONFIRM:
                case.kind, case.size = FROZEN, np.nan
        elif isinstance(case.kind, ValveFault):
            case.modelled = case.kind.work_around(tracker, case.valve, case.size)

    def _follow_unexplained(self) -> None:
        """Follow a change that no hypothesis explains: with the health factors, and with looser offsets."""
        self._filter.adopt(self._bank.on_health & (self._bank.state.belief > 0))
        self._filter.inflate_offsets(np.where(self._signals.fresh, self._filter.ekf.report.innovations, 0.0))

    def _close(self, case: Case) -> None:
        if case.sensor >= 0:
            self._filter.restore_sensor(case.sensor)
            case.withdrawn = case.mode in self._streaks and bool(self._streaks[case.mode].usual[case.sensor])
        elif case.holds:
            self._filter.release_actuator(case.valve)
        self.confirmed.remove(case)
        if not self.confirmed:
            self._tests.restart()
        self._retune()

    def _retune(self) -> None:
        """Set the filter's process noise and thresholds for the faults that are confirmed."""
        # Generic factors and unknown faults leave effects that the model cannot follow.
        tracker, generic = self._filter, not self._design.model.ports.health
        self._unmodelled = any(not case.modelled or (generic and case.factor >= 0) for case in self.confirmed)
        inflation = _MODELLED if any(case.sensor < 0 for case in self.confirmed) else 1.0
        tracker.inflate_process_noise(_UNMODELLED if self._unmodelled else inflation)
        factor = _CAUTION if self.confirmed else _FLAGGED if self._flagged else 1.0
        thresholds = factor * (_CAUTION if self._unmodelled else 1.0) * self._design.limits.hypotheses
        if self.confirmed:  # the hypotheses that were quietest on a healthy plant need not be on a faulty one
            thresholds = np.maximum(thresholds, np.median(thresholds))
        for valve in np.flatnonzero(tracker.ekf.adjustments.slowness):  # its position is not well predicted
            thresholds[self._bank.on_sensor(self._bank.position_sensors[valve])] *= _CAUTION**2
        tracker.set_thresholds(thresholds)
