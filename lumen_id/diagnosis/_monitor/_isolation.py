"""Fault isolation: which fault explains an alarm, by the filter's GLR tests."""

from dataclasses import dataclass, field

import numpy as np

from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._diagnoser._fault_kinds import (
    BIAS,
    FROZEN,
    HEALTH_JUMP,
    FaultKind,
    SensorFault,
    ValveFault,
)
from lumen_id.diagnosis._monitor._lasting import LastingEffects
from lumen_id.diagnosis._monitor._open_loop import AGEING_RATE, AGEING_STEP
from lumen_id.diagnosis._monitor._signal_check import SignalCheck
from lumen_id.diagnosis._monitor._tests._distance import Distance
from lumen_id.estimators.internal import GLITCH, ReconfigurableFilter

ABRUPT = 10  # steps: a fault that takes longer to raise an alarm is gradual
_MODEL_ERRORS = 4.0  # a gradual sensor error counts from this many times the model's slow error
_REJECTED = 3.0  # standard deviations at which a reading that the filter leaves out explains an alarm
# A hypothesis may leave this much of the squared innovations unexplained: standard deviations of their
# chi-square, a share of its mean, a constant, and a share of the fault's own effect. A sensor's needs no model.
_CHANCE, _SHARE_OF_NOISE, _ALLOWANCE, _SHARE_OF_EFFECT, _SHARE_OF_SENSOR_EFFECT = 5, 0.15, 30, 0.12, 0.015
_NAMES = 10.0  # the log Bayes factor from which a hypothesis names another test's alarm
_SHARPNESS = 6  # the power of that misfit which gives the odds of an unknown fault
_REFUTED = 3.0  # the misfit of a sensor fault that the open-loop residuals contradict
# Shares of the open-loop residuals that a factor's lasting effect leaves unexplained: the most, how much more than
# the best refutes a factor, and how much more makes one less likely by a factor of e.
_LASTING_MISFIT, _CLEARLY_WORSE, _TOLERANCE = 0.45, 0.2, 0.04


@dataclass(eq=False)
class Case:
    """A suspected or confirmed fault. ``explanation`` has the hypotheses' probabilities, by label."""

    explanation: np.ndarray
    onset: int
    hypothesis: int = -1
    kind: FaultKind | None = None  # None if no hypothesis fits
    size: float = np.nan
    sensor: int = -1
    valve: int = -1
    modelled: bool = True  # once it is confirmed, whether the filter allows for it
    disturbed: int = -1  # the sensor that an unknown fault moves most
    factor: int = (
        -1
    )  # the health factor that changed, once it is confirmed or its lasting effect has shown it
    before: float = np.nan  # and its value before
    error: float = 0.0  # a dropped sensor's smoothed error
    peak: float = 0.0  # the largest such error or change
    gone_for: int = 0  # samples for which it has seemed gone
    departure: float = 0.0  # the largest residual while it was suspected, in healthy standard deviations
    exposure: float = 0.0  # the most that the commands have exposed it
    withdrawn: bool = False  # whether its sensor turned out to be read at a lower rate
    inseparable: bool = False  # whether no further sample could tell its names apart
    borne_out: bool = False  # whether the panel has had an alarm beside it
    name: str = ""  # if it is none of the labels
    named: np.ndarray | None = None  # the probabilities once the labelled examples have had their say
    evidence: dict[str, float] = field(default_factory=dict)

    @property
    def probabilities(self) -> np.ndarray:
        return self.explanation if self.named is None else self.named

    @property
    def mode(self) -> str:
        return self.kind.mode if self.kind else ""

    @property
    def holds(self) -> bool:
        """Whether it holds its valve still."""
        return self.kind is not None and self.kind.holds


class Isolator:
    """Reads the filter and the signal check, and makes a `Case` of what they show."""

    def __init__(self, design: MonitorDesign, tracker: ReconfigurableFilter, signals: SignalCheck) -> None:
        self._design, self._filter, self._bank, self._signals = design, tracker, tracker.bank, signals
        self._pace = design.limits.pace
        self.label_of = np.array([design.labels.index(candidate.name) for candidate in design.candidates])
        noise, nominal = design.noise, design.model.ports.outputs.array("nominal")
        white = np.diag(noise.sensor) + noise.sensor_relative * nominal**2
        self._model_error = (np.diag(design.limits.residual_covariance) - white) * bool(design.valves)
        self._one_hot, self._worst_misfit = np.eye(len(design.labels)), np.zeros(len(design.labels))
        self._factor_labels = np.array(
            [design.labels.index(name) for name in design.model.ports.health.names]
        )
        self._by_label = self.unknown = self._one_hot[-1]

    def restart(self) -> None:
        """A new suspicion begins."""
        self._worst_misfit.fill(0.0)

    def leader(self) -> int | None:
        """The likeliest hypothesis of the likeliest label, if the bank has any belief in an event."""
        if not self._bank.state.belief:
            return None
        probabilities = self._bank.state.probabilities
        self._by_label = np.bincount(self.label_of, probabilities, len(self.unknown))
        return int((probabilities * (self.label_of == self._by_label.argmax())).argmax())

    def is_no_fault(self, h: int) -> bool:
        """Whether hypothesis ``h`` is only ageing, or the release of a stuck valve."""
        ekf, (_, kind, hypothesis) = self._filter.ekf, self._design.candidates[h]
        if self._bank.on_health[h]:
            least = AGEING_RATE / self._pace if kind.grows else AGEING_STEP
            return abs(self._bank.state.sizes[h]) < least * ekf.scale[hypothesis.index]
        return kind.holds and np.isfinite(ekf.adjustments.held[hypothesis.index])

    def is_model_error(self, h: int, suspected_for: int) -> bool:
        """Whether hypothesis ``h`` is a gradual sensor error that is no larger than the model's."""
        ekf, (_, kind, hypothesis) = self._filter.ekf, self._design.candidates[h]
        tests, j, column = self._bank.state, hypothesis.index, self._bank.state.best[h]
        if not isinstance(kind, SensorFault) or tests.age[column] - suspected_for <= ABRUPT * self._pace:
            return False
        error = tests.sizes[h] * kind.effect(ekf.report.outputs[j], tests.age[column], tests.recalled[column])
        return error**2 < _MODEL_ERRORS**2 * self._model_error[j] * ekf.state.noise_level

    def explain(self, h: int, distance: Distance | None, suspected_for: int) -> Case:
        """The case for hypothesis ``h``, after a test of its goodness of fit. ``distance`` may contradict it."""
        tests, label, (_, kind, hypothesis) = self._bank.state, self.label_of[h], self._design.candidates[h]
        column, on_sensor = tests.best[h], isinstance(kind, SensorFault)
        age, explained = tests.age.item(column), max(tests.statistic.item(column), 0.0)
        degrees = (age + 1) * self._filter.ekf.n_sensors
        allowed = _CHANCE * (2 * degrees) ** 0.5 + _SHARE_OF_NOISE * degrees + _ALLOWANCE
        allowed += (_SHARE_OF_SENSOR_EFFECT if on_sensor else _SHARE_OF_EFFECT) * explained
        misfit = (tests.excess.item(column) - explained) / allowed
        # The filter soon absorbs what a sensor fault cannot explain, so its worst misfit is remembered.
        if on_sensor and age >= ABRUPT * self._pace / 2:
            misfit = self._worst_misfit[label] = max(misfit, self._worst_misfit[label])
        # A filter that follows a failing plant may find fault with the one sensor that stays right.
        if on_sensor and distance and distance.points_away_from(hypothesis.index):
            misfit = self._worst_misfit[label] = max(misfit, _REFUTED)
        odds = max(misfit, 0.0) ** _SHARPNESS
        case = Case((self._by_label + odds * self.unknown) / (1 + odds), self._filter.now - age, h)
        if on_sensor and odds < 1 and (kind.grows or age - suspected_for > ABRUPT * self._pace):
            shared = self._design.shared_with_rivals(case.explanation, hypothesis.index)
            if shared is not None:  # the sensor may be the only one that shows the truth, so it is kept
                case.explanation, case.inseparable = shared, True
                return case
        if odds < 1:
            case.kind, case.size = kind, kind.size(tests.sizes.item(h), age, tests.recalled.item(column))
            case.sensor = hypothesis.index if on_sensor else -1
            case.valve = hypothesis.index if isinstance(kind, ValveFault) else -1
        return case

    def reconsider(self, case: Case, effects: LastingEffects) -> Case:
        """``case``, or that of a health factor whose lasting effect fits the residuals much better."""
        (left, by_sensor), labels = effects.fits(), self._factor_labels
        best, named = int(left.argmin()), labels == case.explanation.argmax()
        if case.valve >= 0 or left[best] > min(_LASTING_MISFIT, by_sensor):
            return case
        if named.any() and left[named].item() < left[best] + _CLEARLY_WORSE:
            return case
        odds, explanation = np.exp((left[best] - left) / _TOLERANCE), np.zeros(len(case.explanation))
        explanation[labels] = odds / odds.sum()
        return Case(explanation, case.onset, kind=HEALTH_JUMP, size=effects.size(best), factor=best)

    def valve_fault(self) -> Case | None:
        """For an alarm that another test has raised: the fault of a valve with a position sensor, if that leads.

        Naming takes less evidence than finding does.
        """
        tests = self._bank.state
        h = int(tests.evidence.argmax())
        (_, kind, hypothesis), column = self._design.candidates[h], tests.best[h]
        if not isinstance(kind, ValveFault) or self._bank.position_sensors[hypothesis.index] < 0:
            return None
        if tests.evidence[h] < _NAMES or self.is_no_fault(h):
            return None
        age, explanation = tests.age.item(column), self._one_hot[self.label_of[h]].copy()
        size = kind.size(tests.sizes.item(h), age, tests.recalled.item(column))
        return Case(explanation, self._filter.now - age, h, kind, size, valve=hypothesis.index)

    def without_hypothesis(self, onset: int) -> Case:
        """The case for an alarm that no hypothesis explains: one rejected sensor, or else an unknown fault."""
        rejected = np.flatnonzero(self._signals.outliers > _REJECTED**2).tolist()
        if len(rejected) != 1:
            return Case(self.unknown, onset)
        (sensor,) = rejected
        if (repeats := int(self._signals.repeats.length[sensor])) > GLITCH and self._signals.fresh[sensor]:
            return self.on_sensor(sensor, FROZEN, self._filter.now - repeats)
        return self.on_sensor(sensor, BIAS, onset, self._filter.ekf.report.innovations.item(sensor))

    def on_sensor(self, sensor: int, kind: FaultKind, onset: int, size: float = np.nan) -> Case:
        label = self._design.labels.index(kind.prefix + self._design.model.ports.outputs[sensor].name)
        return Case(self._one_hot[label], onset, kind=kind, size=size, sensor=sensor)
