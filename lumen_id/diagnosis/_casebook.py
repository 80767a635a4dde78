"""From evidence to faults: suspecting one, confirming it, working around it, and seeing it go."""

from dataclasses import dataclass, field

import numpy as np

from lumen_id.diagnosis._diagnoser import Diagnoser
from lumen_id.diagnosis._examples import Namer
from lumen_id.diagnosis._hypotheses import MODES
from lumen_id.diagnosis._watch import DISTANCE, Watch
from lumen_id.estimators import Filter
from lumen_id.estimators._kernels import DRIFT, GAIN, RAMP, SLOW, STUCK

CONFIRM, CONFIRM_LATEST, CLEAR = 30, 150, 20  # samples
STRONG = 1.5  # a fault is confirmed only this far above the alarm level
CAUTION = 4.0  # a faulty plant is modelled less well, so a further fault needs this much more evidence
FLAGGED = 0.3  # the share of the usual evidence that suffices under an external flag
AGEING_STEP, AGEING_RATE = 0.25, 0.01  # in a factor's scales, and those per sample: anything less is ageing
FAULTY, ROUGH = (
    3.0,
    20.0,
)  # factors on the process noise after a fault that the model can, or cannot, describe
MODEL_ERRORS = 4.0  # a gradual sensor error counts from this many times the model's slow error
ABRUPT = 10  # samples
# The share of a fault's effect that its hypothesis may leave unexplained. A sensor's needs no model.
MISFIT, SENSOR_MISFIT = 0.12, 0.015


@dataclass
class Case:
    """A suspected or confirmed fault. ``explanation`` has the hypotheses' probabilities, by label."""

    explanation: np.ndarray
    onset: int
    hypothesis: int = -1
    mode: str = ""
    size: float = np.nan
    sensor: int = -1
    valve: int = -1
    disturbed: int = -1  # the sensor that an unknown fault moves most
    before: np.ndarray | None = None  # health before a change of it
    error: float = 0.0  # a dropped sensor's smoothed error
    peak: float = 0.0
    calm: int = 0
    named: np.ndarray | None = None  # the probabilities once the labelled examples have had their say
    evidence: dict[str, float] = field(default_factory=dict)


class Casebook:
    """The faults of one run. It changes the filter so that it goes on tracking the faulty plant."""

    def __init__(self, diagnoser: Diagnoser, tracker: Filter, watch: Watch) -> None:
        self.core, self.bank, self.watch = tracker.core, tracker.bank, watch
        self._diagnoser, self._labels = diagnoser, diagnoser.labels
        self._label_of = np.array([self._labels.index(name) for name in diagnoser.hypothesis_names])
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
        if any(case.calm >= CLEAR for case in self.confirmed):
            for case in [case for case in self.confirmed if case.calm >= CLEAR]:
                self._close(case)
        self._check_streaks()
        self._suspect(flag)
        # The residuals show all faults at once, so the examples can name only the first.
        if self._namer and not self.suspect:
            if not self.confirmed:
                self._namer.reset()
            elif len(self.confirmed) == 1 and (case := self.confirmed[0]).mode not in ("frozen", "missing"):
                case.named = self._namer.name(self.watch.features, case.explanation)

    @property
    def _sample(self) -> int:
        return int(self.core.flags[0]) - 1

    def _set_bars(self) -> None:
        factor = CAUTION if self.confirmed else FLAGGED if self._flagged else 1.0
        # Generic factors and unknown faults leave effects that the model cannot follow.
        generic = self._diagnoser.tracked is not self._diagnoser.model
        self._rough = any(not case.mode or (generic and case.before is not None) for case in self.confirmed)
        factor *= CAUTION if self._rough else 1.0
        parts = any(case.sensor < 0 for case in self.confirmed)
        self.core.doubt[1] = ROUGH if self._rough else FAULTY if parts else 1.0
        self.bank.bars[:] = factor * self._diagnoser.limits.hypotheses
        for valve in np.flatnonzero(self.core.slowness):  # its position is no longer well predicted
            self.bank.bars[self._on_sensor(self.bank.position_sensor[valve])] *= CAUTION**2

    def _on_sensor(self, sensor: int) -> np.ndarray:
        return (self.bank.kinds >= GAIN) & (self.bank.kinds < STUCK) & (self.bank.indices == sensor)

    def _suspect(self, flag: bool) -> None:
        bank = self.bank
        ratio, belief, standing = bank.status.tolist()
        leader = -1
        if belief:
            self._by_label = np.bincount(self._label_of, bank.shares, len(self._labels))
            leader = int((bank.shares * self._members[self._by_label.argmax()]).argmax())
        if leader >= 0 and self._is_no_fault(leader):
            if standing >= (CONFIRM if bank.kinds[leader] <= RAMP else 3):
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
            self._worst = np.zeros(len(self._labels))
        self._standing += 1
        case = self._explain(leader) if leader >= 0 else self._unexplained()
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
                case.mode, case.size, case.sensor, case.valve = "", np.nan, -1, -1
        self.suspect = case
        if self._standing >= CONFIRM and self.strength >= STRONG and bank.spike[0] < 0:
            only_health = bank.shares[bank.kinds <= RAMP].sum() > 0.99
            if only_health or case.explanation.max() > 0.99 or self._standing >= CONFIRM_LATEST:
                self._confirm(case)

    def _is_no_fault(self, h: int) -> bool:
        """Whether hypothesis ``h`` is only ageing, or the release of a stuck valve."""
        bank = self.bank
        kind, index = bank.kinds[h], bank.indices[h]
        if kind <= RAMP:
            return abs(bank.sizes[h]) < self._health_scale[index] * (
                AGEING_RATE if kind == RAMP else AGEING_STEP
            )
        return kind == STUCK and np.isfinite(self.core.held[index])

    def _is_model_error(self, h: int) -> bool:
        """Whether hypothesis ``h`` is a gradual sensor error that is no larger than the model's."""
        bank, core = self.bank, self.core
        kind, j, age = bank.kinds[h], bank.indices[h], bank.age[bank.best[h]]
        if not GAIN <= kind < STUCK or age - self._standing <= ABRUPT:
            return False
        error = bank.sizes[h] * (core.outputs[j] if kind == GAIN else age + 1 if kind == DRIFT else 1)
        return error**2 < MODEL_ERRORS**2 * self._model_error[j] * core.stir[0, 0]

    def _absorb(self, h: int) -> None:
        bank = self.bank
        if bank.kinds[h] == STUCK:
            self._close(
                next(
                    case for case in self.confirmed if case.mode == "stuck" and case.valve == bank.indices[h]
                )
            )
        self._adopt(bank.kinds <= RAMP if bank.kinds[h] <= RAMP else np.arange(len(bank.kinds)) == h)

    def _adopt(self, allowed: np.ndarray) -> None:
        shares = self.bank.shares * allowed
        self.bank.adopt(self.core, shares / max(shares.sum(), 1e-300))

    def _explain(self, h: int) -> Case:
        bank, core = self.bank, self.core
        kind, index, column = int(bank.kinds[h]), int(bank.indices[h]), bank.best[h]
        age, fit, size = int(bank.age[column]), max(float(bank.fit[column]), 0.0), float(bank.sizes[h])
        # What the hypothesis leaves of the innovations, against chance and the model's own error.
        allowed = SENSOR_MISFIT if GAIN <= kind < STUCK else MISFIT
        terms = (age + 1) * len(core.readings)
        misfit = (float(bank.excess[column]) - fit) / (
            5 * (2 * terms) ** 0.5 + 0.15 * terms + 30 + allowed * fit
        )
        # The filter soon absorbs what a sensor fault cannot explain, so its worst misfit is remembered.
        label = self._label_of[h]
        if GAIN <= kind < STUCK and age >= ABRUPT / 2:
            misfit = self._worst[label] = max(misfit, self._worst[label])
        doubt = max(misfit, 0.0) ** 6
        explanation = self._by_label / (1 + doubt)
        explanation[-1] = doubt / (1 + doubt)
        case = Case(explanation, self._sample - age, h)
        if doubt < 1:
            case.mode = MODES[kind]
            case.size = size * (age + 1) if kind in (RAMP, DRIFT) else size
            if kind >= STUCK:
                case.valve, case.size = index, float(bank.anchor[column]) if kind == STUCK else size
            elif kind >= GAIN:
                case.sensor = index
        return case

    def _unexplained(self) -> Case:
        onset = self._sample - self._standing + 1
        if self.bank.spike[0] >= 0:
            case = self._sensor_case(int(self.bank.spike[0]), "bias", onset)
            case.size = float(self.core.innovations[case.sensor])
            return case
        return Case(self._unknown, onset)

    def _sensor_case(self, sensor: int, mode: str, onset: int) -> Case:
        explanation = np.zeros(len(self._labels))
        explanation[self._labels.index(f"sensor_{self.core.model.ports.outputs[sensor].name}")] = 1.0
        return Case(explanation, onset, mode=mode, sensor=sensor)

    def _check_streaks(self) -> None:
        streaks, bank = self.watch.streaks, self.bank
        over = streaks > self.watch.streak_limits
        if not over.any():
            return
        for row, sensor in np.argwhere(over & self.core.usable).tolist():
            if not self.core.usable[sensor]:
                continue
            own = self._on_sensor(sensor)
            if bank.status[1] and bank.shares[own].sum() > 0.5:
                self._adopt(own)
            bank.clear(self.core)
            onset = self._sample - int(streaks[row, sensor]) + 1
            self.core.usable[sensor] = False
            self.confirmed.append(self._sensor_case(sensor, ("frozen", "missing")[row], onset))
            self._set_bars()

    def _confirm(self, case: Case) -> None:
        bank, core = self.bank, self.core
        best = np.argsort(-bank.evidence)[:8]
        names = self._diagnoser.hypothesis_names
        for h in best:
            case.evidence.setdefault(f"{names[h]} ({MODES[bank.kinds[h]]})", float(bank.evidence[h]))
        if not case.mode:
            m = len(core.readings)
            case.disturbed = int(np.abs(self.watch.features[m : 2 * m]).argmax())
            self._loosen()
        elif bank.kinds[case.hypothesis] > RAMP:
            self._adopt(self._members[self._label_of[case.hypothesis]])
        else:
            case.before = core.mean[: core.n_factors].copy()
            index = bank.indices[case.hypothesis]
            self._adopt(bank.kinds <= RAMP)
            case.before[index] = (
                core.mean[index] - case.size * case.explanation[self._label_of[case.hypothesis]]
            )
        if case.sensor >= 0:
            core.usable[case.sensor] = False
            case.error = float(np.nan_to_num(core.readings[case.sensor] - core.outputs[case.sensor]))
            if self.watch.streaks[0, case.sensor] >= CONFIRM:
                case.mode, case.size = "frozen", np.nan
        elif case.valve >= 0 and bank.kinds[case.hypothesis] == SLOW:
            core.slowness[case.valve] = np.clip(core.slowness[case.valve] + case.size, 0.0, 1.3)
        elif case.valve >= 0:
            core.held[case.valve] = case.size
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
        health = (bank.kinds <= RAMP) & (bank.status[1] > 0)
        bank.adopt(core, bank.shares * health)
        rows = np.arange(core.offsets, core.rates)
        core.covariance[rows, rows] += np.minimum(np.nan_to_num(core.innovations), core.output_scale) ** 2

    def _follow(self, case: Case) -> None:
        """Update a confirmed fault's size, and count the samples for which it has seemed gone."""
        core = self.core
        if case.sensor >= 0:
            j = case.sensor
            error, spread = float(core.readings[j] - core.outputs[j]), float(core.deviations[j])
            alive = (
                not self.watch.streaks[:, j].any()
                if case.mode == "missing"
                else self.watch.streaks[0, j] < CLEAR / 2
            )
            if np.isfinite(error):
                case.error += 0.2 * (error - case.error)
                case.peak = max(case.peak, abs(case.error))
                if case.mode in ("drift", "bias"):
                    case.size = case.error
            if case.mode in ("frozen", "missing"):
                gone = (
                    alive
                    and not (self.watch.streaks[:, j] > self.watch.streak_limits[:, j]).any()
                    and abs(case.error) < 3 * spread
                )
            else:
                gone = np.isfinite(error) and abs(case.error) < min(0.25 * case.peak, 3 * spread)
        elif case.before is not None:
            change = (core.mean[: core.n_factors] - case.before) / self._health_scale
            index = self.bank.indices[case.hypothesis]
            if case.mode == "ramp":
                case.size = float(change[index] * self._health_scale[index])
            case.peak = max(case.peak, abs(change[index]))
            gone = abs(change[index]) < 0.25 * case.peak and self._residuals_are_back()
        elif case.mode == "slow":
            # The lag is only roughly right, so the state may stray along this command's effect.
            i, rows = case.valve, slice(core.n_factors, core.offsets)
            stray = (
                0.5
                * (core.lagged[i] - core.past[i, core.delays[i]])
                * core.jacobian[: core.order, core.order + i]
            )
            core.covariance[rows, rows] += np.outer(stray, stray)
            gone = False
        else:
            gone = not case.mode and self._residuals_are_back() and self.watch.score[0] < 1
        case.calm = case.calm + 1 if gone else 0

    def _residuals_are_back(self) -> bool:
        return self.watch.values[DISTANCE] < self._diagnoser.limits.distance[0]

    def _close(self, case: Case) -> None:
        if case.sensor >= 0:
            self.core.usable[case.sensor] = True
        elif case.valve >= 0:
            self.core.held[case.valve] = np.nan
        self.confirmed = [other for other in self.confirmed if other is not case]
        if not self.confirmed:
            self.watch.forget()
        self._set_bars()
