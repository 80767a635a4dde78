"""From evidence to faults: suspecting one, confirming it, working around it, and seeing it go."""

import numpy as np

from lumen_id.diagnosis._classifier._examples import Namer
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._diagnoser._fault_kinds import (
    BIAS,
    FROZEN,
    HEALTH_RAMP,
    MISSING,
    FaultKind,
    SensorFault,
    ValveFault,
)
from lumen_id.diagnosis._diagnoser._limits import DISTANCE
from lumen_id.diagnosis._monitor._case import Case
from lumen_id.diagnosis._monitor._refutation import return_to_shadow, went_far, would_show
from lumen_id.diagnosis._monitor._shadows import AGEING_RATE, AGEING_STEP
from lumen_id.diagnosis._monitor._streaks import ABSENCES, REPEATS
from lumen_id.diagnosis._monitor._watch import Watch
from lumen_id.estimators import Filter
from lumen_id.estimators.internal import GLITCH

CONFIRM, CONFIRM_LATEST, CLEAR = 30, 150, 20  # samples
STRONG = 1.5  # a fault is confirmed only this far above the alarm level
CAUTION = 4.0  # a faulty plant is modelled less well, so a further fault needs this much more evidence
FLAGGED = 0.3  # the share of the usual evidence that suffices under an external flag
# Factors on the process noise after a fault that the model can, or cannot, describe.
FAULTY, ROUGH = 3.0, 20.0
MODEL_ERRORS = 4.0  # a gradual sensor error counts from this many times the model's slow error
ABRUPT = 10  # samples
_DOUBTED = 3.0  # standard deviations at which a reading that the filter leaves out explains an alarm
# The share of a fault's effect that its hypothesis may leave unexplained. A sensor's needs no model.
MISFIT, SENSOR_MISFIT = 0.12, 0.015
_REFUTED = 3.0  # times the misfit that is allowed


class Casebook:
    """The faults of one run. It changes the filter so that it goes on tracking the faulty plant."""

    def __init__(self, diagnoser: MonitorDesign, tracker: Filter, watch: Watch) -> None:
        self.core, self.bank, self.watch = tracker.core, tracker.bank, watch
        self._diagnoser, self._labels = diagnoser, diagnoser.labels
        self._candidates, places = diagnoser.candidates, {name: i for i, name in enumerate(self._labels)}
        self._label_of = np.array([places[candidate.name] for candidate in self._candidates])
        self._health_scale = tracker.model.ports.health.array("scale")
        noise, nominal = tracker.noise, tracker.model.ports.outputs.array("nominal")
        white = np.diag(noise.sensor) + noise.sensor_relative * nominal**2
        self._model_error = (
            np.diag(diagnoser.limits.residual_covariance) - white if diagnoser.valves else 0 * white
        )
        self._members = np.arange(len(self._labels))[:, None] == self._label_of
        self._unknown = self._by_label = np.eye(len(self._labels))[-1]
        self._namer = Namer(diagnoser.examples, self._labels) if diagnoser.examples else None
        self.reset()

    def reset(self) -> None:
        self.confirmed: list[Case] = []
        self.suspect: Case | None = None
        self.strength, self._standing, self._flagged = 0.0, 0, False
        self._departure, self._refuted = 0.0, 0
        if self._namer:
            self._namer.reset()
        self._set_bars()

    def review(self, flag: bool) -> None:
        """Take in the latest sample."""
        if flag != self._flagged:
            self._flagged = flag
            self._set_bars()
        for case in self.confirmed:
            self._follow(case)
        for case in [case for case in self.confirmed if case.calm >= CLEAR]:
            self._close(case)
        if self.watch.stale[0]:
            self._check_streaks()
        self._refute()
        self._suspect(flag)
        # The residuals show all faults at once, so the examples can name only the first.
        if self._namer and not self.suspect:
            if not self.confirmed:
                self._namer.reset()
            elif len(self.confirmed) == 1 and (case := self.confirmed[0]).kind not in (FROZEN, MISSING):
                case.named = self._namer.name(self.watch.features, case.explanation)

    def pause(self) -> None:
        """Nothing can be tested at this sample. Confirmed faults stand, and all else is forgotten."""
        self.bank.adopt(np.zeros(len(self.bank.kinds)))
        self.watch.forget()
        self.suspect, self.strength, self._standing, self._refuted = None, 0.0, 0, 0

    @property
    def _sample(self) -> int:
        return int(self.core.flags[0]) - 1

    def _set_bars(self) -> None:
        factor = CAUTION if self.confirmed else FLAGGED if self._flagged else 1.0
        # Generic factors and unknown faults leave effects that the model cannot follow.
        generic = self._diagnoser.tracked is not self._diagnoser.model
        self._rough = any(
            not case.modelled or (generic and case.before is not None) for case in self.confirmed
        )
        factor *= CAUTION if self._rough else 1.0
        parts = any(case.sensor < 0 for case in self.confirmed)
        self.core.doubt[1] = ROUGH if self._rough else FAULTY if parts else 1.0
        self.bank.bars[:] = factor * self._diagnoser.limits.hypotheses
        for valve in np.flatnonzero(self.core.slowness):  # its position is no longer well predicted
            self.bank.bars[self.bank.on_sensor(self.bank.position_sensor[valve])] *= CAUTION**2

    def _refute(self) -> None:
        """Drop the cases that rest on the filter, once the healthy model has explained the readings for a while."""
        inferred = [c for c in self.confirmed if c.kind not in (FROZEN, MISSING) or self._is_alive(c.sensor)]
        exposed = all([would_show(case, self.core, self.bank) for case in inferred])  # noqa: C419
        cases = [*inferred, self.suspect] if self.suspect else inferred
        if not (cases and went_far(cases) and self._residuals_are_back()):
            self._refuted = 0
        elif exposed and self.watch.counted.any() and not (self.suspect and self.suspect.valve >= 0):
            self._refuted += 1
        if self._refuted >= CLEAR:
            for case in inferred:
                self._close(case)
            return_to_shadow(self.core, self.bank, self.watch)
            self.pause()

    def _suspect(self, flag: bool) -> None:
        bank = self.bank
        ratio, belief, standing = bank.status.tolist()
        leader = -1
        if belief:
            self._by_label = np.bincount(self._label_of, bank.shares, len(self._labels))
            leader = int((bank.shares * self._members[self._by_label.argmax()]).argmax())
        self.watch.only_ageing[0] = False
        if leader >= 0 and self._is_no_fault(leader):
            self.watch.only_ageing[0] = not self.confirmed
            if standing >= (CONFIRM if bank.on_health[leader] else 3):
                self._absorb(leader)
            ratio, leader = min(ratio, 0.99), -1
        elif leader >= 0 and self._is_model_error(leader):
            ratio = min(ratio, 0.99)
        general = 0.0 if self.confirmed else float(self.watch.score[0])
        self.strength = max(ratio, general)
        if self.strength <= 1 and not (flag and not self.confirmed):
            self.suspect, self._standing = None, 0
            return
        if not self._standing:
            self._worst, self._departure = np.zeros(len(self._labels)), 0.0
        self._standing, self._departure = self._standing + 1, max(self._departure, self.watch.peak.item(0))
        case = self._explain(leader) if leader >= 0 else self._unexplained()
        case.departure = self._departure
        gradual = self._sample - case.onset - standing > ABRUPT
        if self.confirmed and (
            (case.explanation[-1] > 0.5 and ratio < 10 * CAUTION) or (self._rough and gradual)
        ):
            # This is the model's error on the faulty plant, and no new fault.
            if standing >= CLEAR:
                self._loosen()
            self.suspect, self._standing, self.strength = None, 0, 0.0
            return
        # A sensor that an unknown fault had already disturbed is more of that fault.
        if case.sensor >= 0 and any(case.sensor == known.disturbed for known in self.confirmed):
            if standing >= ABRUPT:
                self._loosen()
            self.suspect, self._standing = None, 0
            return
        if self.confirmed and self.strength < STRONG:
            self.suspect = None
            return
        if self._namer and not self.confirmed:
            case.named = self._namer.name(self.watch.features, case.explanation)
            if case.named.argmax() != case.explanation.argmax() and max(case.sensor, case.valve) >= 0:
                case.kind, case.size, case.sensor, case.valve = None, np.nan, -1, -1
        self.suspect = case
        undecided = self.core.gate.outliers.any() or (self._refuted and case.valve < 0)
        if self._standing >= CONFIRM and self.strength >= STRONG and not undecided:
            only_health = bank.shares[bank.on_health].sum() > 0.99
            if only_health or case.explanation.max() > 0.99 or self._standing >= CONFIRM_LATEST:
                self._confirm(case)

    def _is_no_fault(self, h: int) -> bool:
        """Whether hypothesis ``h`` is only ageing, or the release of a stuck valve."""
        _, kind, hypothesis = self._candidates[h]
        if self.bank.on_health[h]:
            least = AGEING_RATE if kind is HEALTH_RAMP else AGEING_STEP
            return abs(self.bank.sizes[h]) < least * self._health_scale[hypothesis.index]
        return kind.holds and np.isfinite(self.core.held[hypothesis.index])

    def _is_model_error(self, h: int) -> bool:
        """Whether hypothesis ``h`` is a gradual sensor error that is no larger than the model's."""
        bank, core, (_, kind, hypothesis) = self.bank, self.core, self._candidates[h]
        j, column = hypothesis.index, bank.best[h]
        if not isinstance(kind, SensorFault) or bank.age[column] - self._standing <= ABRUPT:
            return False
        error = bank.sizes[h] * kind.effect(core.outputs[j], float(bank.age[column]), bank.recalled[column])
        return error**2 < MODEL_ERRORS**2 * self._model_error[j] * core.stir[0]

    def _absorb(self, h: int) -> None:
        bank, (_, kind, hypothesis) = self.bank, self._candidates[h]
        if kind.holds:
            self._close(
                next(case for case in self.confirmed if case.holds and case.valve == hypothesis.index)
            )
        self._adopt(bank.on_health if bank.on_health[h] else np.arange(len(bank.kinds)) == h)

    def _adopt(self, allowed: np.ndarray) -> None:
        shares = self.bank.shares * allowed
        self.bank.adopt(shares / max(shares.sum(), 1e-300))

    def _explain(self, h: int) -> Case:
        bank, core, (_, kind, hypothesis) = self.bank, self.core, self._candidates[h]
        column, on_sensor = bank.best[h], isinstance(kind, SensorFault)
        age, fit = int(bank.age[column]), max(float(bank.fit[column]), 0.0)
        # What the hypothesis leaves of the innovations, against chance and the model's own error.
        allowed = SENSOR_MISFIT if on_sensor else MISFIT
        terms = (age + 1) * len(core.readings)
        misfit = (float(bank.excess[column]) - fit) / (
            5 * (2 * terms) ** 0.5 + 0.15 * terms + 30 + allowed * fit
        )
        # The filter soon absorbs what a sensor fault cannot explain, so its worst misfit is remembered.
        label = self._label_of[h]
        if on_sensor and age >= ABRUPT / 2:
            misfit = self._worst[label] = max(misfit, self._worst[label])
        if on_sensor and not self.confirmed and self._blames_wrongly(hypothesis.index):
            misfit = self._worst[label] = max(misfit, _REFUTED)
        doubt = max(misfit, 0.0) ** 6
        explanation = self._by_label / (1 + doubt)
        explanation[-1] = doubt / (1 + doubt)
        case = Case(explanation, self._sample - age, h)
        if doubt < 1:
            case.kind, case.size = kind, kind.size(float(bank.sizes[h]), age, float(bank.recalled[column]))
            if on_sensor:
                case.sensor = hypothesis.index
            elif isinstance(kind, ValveFault):
                case.valve = hypothesis.index
        return case

    def _blames_wrongly(self, sensor: int) -> bool:
        """A filter that follows a failing plant may see fault with the one sensor that stays right."""
        watch = self.watch
        return bool(watch.values[DISTANCE] > watch.bars[DISTANCE]) and watch.points_elsewhere(sensor)

    def _unexplained(self) -> Case:
        onset = self._sample - self._standing + 1
        doubted = np.flatnonzero(self.watch.outliers > _DOUBTED**2).tolist()
        if len(doubted) != 1:
            return Case(self._unknown, onset)
        if self.watch.streaks[REPEATS, doubted[0]] > GLITCH and self.watch.fresh[doubted[0]]:
            return self._sensor_case(
                doubted[0], FROZEN, self._sample - int(self.watch.streaks[REPEATS, doubted[0]])
            )
        case = self._sensor_case(doubted[0], BIAS, onset)
        case.size = float(self.core.innovations[case.sensor])
        return case

    def _sensor_case(self, sensor: int, kind: FaultKind, onset: int) -> Case:
        explanation = np.zeros(len(self._labels))
        explanation[self._labels.index(kind.prefix + self.core.model.ports.outputs[sensor].name)] = 1.0
        return Case(explanation, onset, kind=kind, sensor=sensor)

    def _check_streaks(self) -> None:
        streaks, bank = self.watch.streaks, self.bank
        rows, sensors = ((streaks > self.watch.streak_limits) & self.core.usable).nonzero()
        for row, sensor in zip(rows.tolist(), sensors.tolist(), strict=True):
            glitch = row == REPEATS and self.watch.pending[sensor] and streaks[row, sensor] < GLITCH
            if glitch or not self.core.usable[sensor]:
                continue
            own = bank.on_sensor(sensor)
            if bank.status[1] and bank.shares[own].sum() > 0.5:
                self._adopt(own)
            bank.clear()
            onset = self._sample - int(streaks[row, sensor]) + 1
            self.core.usable[sensor] = False
            self.confirmed.append(case := self._sensor_case(sensor, (FROZEN, MISSING)[row], onset))
            case.departure = np.inf
            self._set_bars()

    def _confirm(self, case: Case) -> None:
        bank, core = self.bank, self.core
        for h in np.argsort(-bank.evidence)[:8]:
            name, kind, _ = self._candidates[h]
            case.evidence.setdefault(f"{name} ({kind.mode})", float(bank.evidence[h]))
        if case.kind is None:
            case.modelled = False
            m = len(core.readings)
            case.disturbed = int(np.abs(self.watch.features[m : 2 * m]).argmax())
            self._loosen()
        elif case.hypothesis < 0:
            bank.clear()
        elif not bank.on_health[case.hypothesis]:
            self._adopt(self._members[self._label_of[case.hypothesis]])
        else:
            self._adopt(bank.on_health)
            share = case.explanation[self._label_of[case.hypothesis]]
            case.before = float(core.mean[bank.indices[case.hypothesis]] - case.size * share)
        if case.sensor >= 0:
            core.usable[case.sensor] = False
            if self.watch.fresh[case.sensor]:
                case.error = float(core.readings[case.sensor] - core.outputs[case.sensor])
            if self.watch.streaks[0, case.sensor] >= CONFIRM:
                case.kind, case.size = FROZEN, np.nan
        elif isinstance(case.kind, ValveFault):
            case.modelled = case.kind.work_around(core, case.valve, case.size)
        self.suspect, self._standing = None, 0
        self._file(case)
        self._set_bars()

    def _file(self, case: Case) -> None:
        """Add a case, unless it is more of a fault that is known."""
        for known in self.confirmed:
            if known.explanation @ case.explanation > 0.25 and (known.sensor, known.valve) == (
                case.sensor,
                case.valve,
            ):
                known.calm = 0
                return
        self.confirmed.append(case)

    def _loosen(self) -> None:
        """Follow a change that no hypothesis explains: with the health factors, and with looser offsets."""
        core, bank = self.core, self.bank
        health = bank.on_health & (bank.status[1] > 0)
        bank.adopt(bank.shares * health)
        rows = np.arange(core.offsets, core.rates)
        core.covariance[rows, rows] += (
            np.minimum(np.abs(np.where(self.watch.fresh, core.innovations, 0.0)), core.output_scale) ** 2
        )

    def _follow(self, case: Case) -> None:
        """Update a confirmed fault's size, and count the samples for which it has seemed gone."""
        if isinstance(case.kind, ValveFault):
            case.kind.keep_up(self.core, case.valve)
        if case.sensor >= 0:
            if self._between_readings(case.sensor):
                case.calm += bool(case.calm)
                return
            gone = self._follow_sensor(case)
        elif case.before is not None:
            gone = self._follow_health(case, case.before)
        else:
            gone = not case.modelled and self._residuals_are_back() and self.watch.score[0] < 1
        case.calm = case.calm + 1 if gone else 0

    def _is_alive(self, sensor: int) -> bool:
        """Whether a sensor that was frozen or missing gives readings again, at whatever rate."""
        streaks, usual, limits = (
            a[:, sensor] for a in (self.watch.streaks, self.watch.usual, self.watch.streak_limits)
        )
        return bool((streaks <= np.minimum(np.maximum(usual, (CLEAR / 2, 0)), limits)).all())

    def _between_readings(self, sensor: int) -> bool:
        watch = self.watch
        return not watch.fresh[sensor] and watch.streaks[ABSENCES, sensor] <= watch.usual[ABSENCES, sensor]

    def _follow_sensor(self, case: Case) -> bool:
        core, j = self.core, case.sensor
        error, spread = core.readings.item(j) - core.outputs.item(j), core.deviations.item(j)
        if valid := bool(self.watch.fresh[j]):
            case.error += 0.2 * (error - case.error)
            case.peak = max(case.peak, abs(case.error))
            if isinstance(case.kind, SensorFault) and case.kind.sized_by_error:
                case.size = case.error
        if isinstance(case.kind, SensorFault):
            return valid and abs(case.error) < min(0.25 * case.peak, 3 * spread)
        return self._is_alive(j) and abs(case.error) < 3 * spread

    def _follow_health(self, case: Case, before: float) -> bool:
        index = self._candidates[case.hypothesis].hypothesis.index
        change = self.core.mean.item(index) - before
        if case.kind is HEALTH_RAMP:
            case.size = change
        case.peak = max(case.peak, abs(change))
        return abs(change) < 0.25 * case.peak and self._residuals_are_back()

    def _residuals_are_back(self) -> bool:
        return self.watch.is_back(self._diagnoser.limits.distance)

    def _close(self, case: Case) -> None:
        if case.sensor >= 0:
            self.core.usable[case.sensor] = True
            row = {FROZEN: REPEATS, MISSING: ABSENCES}.get(case.kind)  # type: ignore[arg-type]
            case.withdrawn = row is not None and bool(self.watch.usual[row, case.sensor])
        elif case.holds:
            self.core.held[case.valve] = np.nan
        self.confirmed = [other for other in self.confirmed if other is not case]
        if not self.confirmed:
            self.watch.forget()
        self._set_bars()
