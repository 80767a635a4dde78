"""One sample's way from the filter to the faults that are present: filter, residuals, tests, fault manager."""

from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import entry_point
from lumen_id._errors import DivergenceError
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._diagnoser._fault_kinds import LOST_COMMAND, MISSING
from lumen_id.diagnosis._monitor._fault_manager import FaultManager
from lumen_id.diagnosis._monitor._isolation import Case
from lumen_id.diagnosis._monitor._residuals import Residuals, generate
from lumen_id.diagnosis._monitor._tests._table import Battery, run_tests
from lumen_id.estimators.internal import ReconfigurableFilter

RAISED = 1.01  # the least score under an alarm, whatever raised it


class Mode(Enum):
    WAITING = auto()  # some command has had no value yet
    BLIND = auto()  # a command is lost, or was until just now
    QUIET = auto()  # no test is over its threshold, and no fault is present
    REVIEWING = auto()  # the fault manager is at work


UNTESTED = (Mode.WAITING, Mode.BLIND)


class Pipeline:
    """Its ``filter`` is reconfigured for confirmed faults. A nominal one then goes on assuming a healthy plant.

    Attributes:
        cases: The faults that the last sample has an alarm for, oldest first.
    """

    def __init__(self, design: MonitorDesign, feedback: bool) -> None:
        model, factors = design.tracked, "health" if design.tracked.ports.health else "none"
        self.filter, self._nominal = (
            ReconfigurableFilter(model, factors=factors, noise=design.noise, jumps=False, feedback=feedback)
            for _ in range(2)
        )
        self.filter.test(design.hypotheses, design.limits.horizon, design.positions, design.limits.pace)
        self.residuals = Residuals(design, self.filter.ekf, self._nominal.ekf)
        self.tests = Battery(design.limits, self.residuals)
        self.manager = FaultManager(design, self.filter, self.residuals, self.tests)
        self._unknown = np.eye(len(design.labels))[-1]
        self._load()
        self.reset()

    def reset(self, first: int = 0) -> None:
        """Start anew, at this sample of a run."""
        self._first, self.mode = first, Mode.WAITING
        self.filter.reset()
        self._reset_tests()

    def _reset_tests(self) -> None:
        for part in (self.residuals, self.tests, self.manager):
            part.reset()
        self.cases: list[Case] = []
        self._alarmed, self._reconfigured, self._waited = False, False, self.filter.waited
        self._pinned: np.ndarray | None = None

    @property
    def start(self) -> int:
        """The sample of the run that the filter, and so a case's onset, counts from."""
        return self._first + self.filter.waited

    def step(self, commands: ArrayLike, measurements: ArrayLike, flag: bool) -> float:
        """Take in one sample, and return its score."""
        diverged = self._step_filters(commands, measurements)
        tracker, signals = self.filter, self.residuals.signals
        if tracker.waiting:
            possible = tracker.gate.possible_commands.contains(tracker.ekf.sample.commands)
            signals.check_unfiltered(tracker.ekf, tracker.plausible(), possible, tracker.waited)
            self.mode = Mode.WAITING
            return self._pause(flag, np.full(len(signals.lost), tracker.waited))
        lapse = self._generate(self.residuals, self._reconfigured, self._alarmed, self.manager.only_ageing)
        score = max(self._run_tests(self.tests), tracker.bank.state.score)
        if lapse and signals.blind:
            self.mode = Mode.BLIND
            self.manager.pause()
            # The filter is to learn neither health nor offsets from a plant whose commands it does not know.
            pinned = tracker.pin_slow_states(self._pinned)
            self._pinned = pinned if signals.blind > 1 else None
            return self._pause(flag, tracker.ekf.sample.command_gaps)
        if score > 1 or lapse or flag or diverged or self.cases:
            self.mode = Mode.REVIEWING
            return self._review(flag or diverged)
        self.mode = Mode.QUIET
        return score

    def _step_filters(self, commands: ArrayLike, measurements: ArrayLike) -> bool:
        """Say whether the filter diverged, in which case it has started anew."""
        tracker, signals, diverged = self.filter, self.residuals.signals, False
        measurements = signals.without_held(measurements) if signals.holding else measurements
        try:
            tracker.step(commands, measurements)
        except DivergenceError:
            self.reset(self.start + tracker.now)
            tracker.step(commands, measurements)
            diverged = True
        if tracker.waited != self._waited:  # it has only now made its start
            self._reset_tests()
        if self._reconfigured:
            try:
                self._nominal.step(tracker.ekf.sample.commands, tracker.ekf.sample.readings)
            except DivergenceError:
                self._nominal.restore(tracker.snapshot())
        return diverged

    def _review(self, flag: bool) -> float:
        manager, signals = self.manager, self.residuals.signals
        if not self._reconfigured:
            self._nominal.restore(self.filter.snapshot())
        manager.review(flag)
        self.cases = [*manager.confirmed, manager.suspect] if manager.suspect else [*manager.confirmed]
        if not self.cases and signals.empty:  # with no reading at all, nothing says that it is healthy
            onset = self.filter.now + 1 - int(signals.absences.length.min())
            self.cases = [Case(self._unknown, onset, kind=MISSING)]
        self._reconfigured, self._alarmed = bool(manager.confirmed), bool(self.cases)
        return max(self.tests.score, manager.strength, RAISED) if self.cases else manager.strength

    def _pause(self, flag: bool, gaps: np.ndarray) -> float:
        """Nothing can be tested without the commands. For more than a brief gap, that is an alarm of its own."""
        signals, now = self.residuals.signals, self.filter.now
        self.cases, self._alarmed = [*self.manager.confirmed], bool(self.manager.confirmed)
        for i in np.flatnonzero(signals.lost).tolist():
            name = LOST_COMMAND.prefix + self.filter.model.ports.commands[i].name
            self.cases.append(Case(self._unknown, now - int(gaps[i]) + 1, kind=LOST_COMMAND, name=name))
        if not self.cases and (signals.empty or flag):
            self.cases = [Case(self._unknown, now, kind=MISSING if signals.empty else None)]
        return RAISED if self.cases else 0.0

    def _load(self) -> None:
        self._generate = entry_point(generate, self.residuals, False, False, False)
        self._run_tests = entry_point(run_tests, self.tests)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_generate", "_run_tests"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()
