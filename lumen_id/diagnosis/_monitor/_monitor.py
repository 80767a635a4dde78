"""The online monitor. Offline diagnosis steps the same object through a log."""

from collections import deque
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import entry_point
from lumen_id._errors import DivergenceError
from lumen_id._files import PathLike
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._diagnoser._design import MonitorDesign, as_design
from lumen_id.diagnosis._diagnoser._fault_kinds import LOST_COMMAND, MISSING
from lumen_id.diagnosis._gaps import BRIEF_GAP
from lumen_id.diagnosis._labels import UNKNOWN
from lumen_id.diagnosis._monitor._case import Case
from lumen_id.diagnosis._monitor._casebook import Casebook
from lumen_id.diagnosis._monitor._context import Context, Finding
from lumen_id.diagnosis._monitor._second_opinion import SecondOpinion
from lumen_id.diagnosis._monitor._streaks import ABSENCES
from lumen_id.diagnosis._monitor._watch import Watch, observe
from lumen_id.estimators import Filter
from lumen_id.estimators.internal import WILD_READING, Bank

_RAISED = 1.01  # the least score under an alarm, whatever raised it
_PLAUSIBLE = 0.05  # the probability at which a fault joins the group


class Monitor:
    """Tracks a plant and diagnoses its faults, one sample at a time.

    Args:
        feedback: Whether `step` is given the previous commands, as in a control loop, and not those that a
            log holds in the same row as the measurements.

    Attributes:
        model: The model that a context's state and health belong to.
        labels: The diagnoses that a context's probabilities refer to.
    """

    def __init__(self, diagnoser: MonitorDesign | PathLike, *, feedback: bool = False) -> None:
        diagnoser = as_design(diagnoser)
        self.diagnoser, self.model, self.labels = diagnoser, diagnoser.tracked, diagnoser.labels
        factors, limits = "health" if self.model.ports.health else "none", diagnoser.limits
        # The first filter works around confirmed faults. The witness goes on assuming a healthy plant.
        self.filter, self._witness = (
            Filter(self.model, factors=factors, noise=diagnoser.noise, jumps=False, feedback=feedback)
            for _ in range(2)
        )
        bank = Bank(self.filter.core, diagnoser.hypotheses, patience=np.inf, horizon=limits.horizon)
        bank.position_sensor[:], bank.to_command[:] = diagnoser.positions
        self.filter.use_bank(bank)
        self.watch = Watch(self.filter.core, limits)
        self.casebook = Casebook(diagnoser, self.filter, self.watch)
        self._capability = diagnoser.capability.monitor(feedback=feedback) if diagnoser.capability else None
        count = len(diagnoser.valves)
        shared = np.eye(len(self.labels))[0], np.ones(count, bool), np.full(count, np.nan)
        for array in shared:
            array.flags.writeable = False
        self._healthy = (False, HEALTHY, shared[0], "", np.nan, np.nan, (), (), *shared[1:])
        self._unknown, parts = np.eye(len(self.labels))[-1], self.filter.core.parts
        self._parts = tuple(
            parts[name]
            for name in ("state", "offsets", "outputs", "health", "health_std", "health_covariance")
        )
        self._consults = True
        self._opinion = SecondOpinion(partial(_without_opinion, diagnoser, feedback))
        self._load()
        self.reset()

    def reset(self) -> None:
        """Start a new run."""
        if self._capability:
            self._capability.reset()
        self.filter.reset()
        self._opinion.reset()
        self._cases: deque[tuple[Case, int]] = deque(
            maxlen=100
        )  # each with the sample that its onset counts from
        self._abandoned = 0  # samples before the start of the present filter
        self._start_tests()

    @property
    def findings(self) -> list[tuple[Finding, dict[str, float]]]:
        """The faults confirmed in this run, each with the log Bayes factors of its leading hypotheses."""
        return [
            (self._finding(case, start), case.evidence) for case, start in self._cases if not case.withdrawn
        ]

    @property
    def capability_reason(self) -> str:
        """Why the last context was not ``capable``."""
        return self._capability.reason if self._capability else ""

    def step(self, commands: ArrayLike, measurements: ArrayLike, *, flag: bool = False) -> Context:
        """Take in one sample. NaN means missing. ``flag`` says that something outside has seen a fault."""
        core, watch = self.filter.core, self.watch
        given = watch.without_held(measurements) if watch.holding[0] else measurements
        sound = self._advance(commands, given)
        tested, waiting = self._witness.core if self._witnessing else core, self.filter.waiting
        notable = not waiting and self._observe(
            watch.handle, core.handle, core.gate.handle, tested.handle, self.filter.bank.handle
        )
        screened = (core.commands, core.readings) if waiting else (watch.commands, watch.filled)
        capable = self._capability is None or self._capability.update(*screened) <= 1
        report, (state, offsets, outputs, health, deviations, covariance) = core.report.copy(), self._parts
        measured, usable = watch.cleaned.copy(), core.used.copy()
        if waiting or (notable and watch.blind[0]):
            score, verdict = self._pause(bool(flag), report[outputs], measured, usable)
            capable = False
        elif notable or flag or self._alert or not sound:
            score, verdict = self._judge(bool(flag) or not sound, report[outputs], measured, usable)
        else:
            score, verdict = max(watch.score.item(0), self.filter.bank.status.item(0)), self._healthy
        if self._opinion.needed and self._consults:
            self._consult(commands, measurements, verdict[0])
        return Context(
            report[state],
            report[offsets],
            report[outputs],
            report[health],
            report[deviations],
            report[covariance].reshape(core.n_health, core.n_health),
            measured,
            capable,
            score,
            usable,
            *verdict,
        )

    def _load(self) -> None:
        core = self.filter.core
        handles = self.watch.handle, core.handle, core.gate.handle, core.handle, self.filter.bank.handle
        self._observe = entry_point(observe, *handles)

    def _consult(self, commands: ArrayLike, measurements: ArrayLike, alarm: bool) -> None:
        """Go on as the second opinion, if it has shown the alarm to come from a bad start."""
        if better := self._opinion.step(commands, measurements, alarm):
            other, began = better
            for name in (
                "filter",
                "_witness",
                "watch",
                "casebook",
                "_alert",
                "_witnessing",
                "_waited",
                "_slow_states",
            ):
                own = getattr(self, name)
                setattr(self, name, getattr(other, name))
                setattr(other, name, own)
            self._abandoned = began + other._abandoned

    def _start_tests(self) -> None:
        self.watch.reset()
        self.casebook.reset()
        self._alert = self._witnessing = False
        self._waited = self.filter.waited
        self._slow_states: np.ndarray = np.empty(0)  # as they were when a command was lost

    def _advance(self, commands: ArrayLike, measurements: ArrayLike) -> bool:
        """Step the filters. One that diverges starts anew, and that is not sound."""
        tracker, core, sound = self.filter, self.filter.core, True
        try:
            tracker.step(commands, measurements)
        except DivergenceError:
            self._abandoned, sound = self._abandoned + tracker.waited + int(core.flags[0]) - 1, False
            tracker.reset()
            self._start_tests()
            tracker.step(commands, measurements)
        if tracker.waited != self._waited:  # the filter has only now made its start
            self._start_tests()
        if self._witnessing:
            try:
                self._witness.step(core.commands, core.readings)
            except DivergenceError:
                self._witness.core.copy_from(core)
        return sound

    def _pause(
        self, flag: bool, outputs: np.ndarray, measured: np.ndarray, usable: np.ndarray
    ) -> tuple[float, Any]:
        """Nothing can be tested without the commands. For more than a brief gap, that is an alarm of its own."""
        core, watch, book = self.filter.core, self.watch, self.casebook
        if self.filter.waiting:
            lost, gaps = np.isnan(core.commands), np.full(len(core.commands), self.filter.waited)
            lost &= self.filter.waited > BRIEF_GAP
            usable[:] = np.abs(core.readings - outputs) < WILD_READING * core.output_scale
            measured[:], watch.residuals[:] = np.where(usable, core.readings, outputs), np.nan
            empty = not usable.any()
        else:
            lost, gaps, empty = watch.lost, core.command_gaps, watch.empty[0]
            book.pause()
            self._hold_slow_states()
        now, names = int(core.flags[0]) - 1, self.model.ports.commands.names
        cases = [*book.confirmed]
        for i in np.flatnonzero(lost).tolist():
            name = LOST_COMMAND.prefix + names[i]
            cases.append(Case(self._unknown, now - int(gaps[i]) + 1, kind=LOST_COMMAND, name=name))
        if not cases and (empty or flag):
            cases = [Case(self._unknown, now, kind=MISSING if empty else None)]
        self._alert, watch.alarmed[0] = bool(cases), bool(book.confirmed)
        return (_RAISED, self._verdict(cases, outputs, measured, usable)) if cases else (0.0, self._healthy)

    def _hold_slow_states(self) -> None:
        """The filter learns neither health nor offsets from a plant whose commands it does not know."""
        core = self.filter.core
        rows = np.r_[: core.n_factors, core.offsets : core.lines[0]]
        if not len(self._slow_states):
            self._slow_states = core.mean[rows]
        core.mean[rows] = self._slow_states
        if self.watch.blind[0] == 1:
            self._slow_states = np.empty(0)

    def _judge(
        self, flag: bool, outputs: np.ndarray, measured: np.ndarray, usable: np.ndarray
    ) -> tuple[float, Any]:
        core, book, watch = self.filter.core, self.casebook, self.watch
        if not self._witnessing:
            self._witness.core.copy_from(core)
        book.review(flag)
        self._witnessing = bool(book.confirmed)
        filed = [case for case, _ in self._cases]
        self._cases.extend([(case, self._start) for case in book.confirmed if case not in filed])
        cases = [*book.confirmed, book.suspect] if book.suspect else book.confirmed
        if not cases and watch.empty[0]:  # with no reading at all, nothing says that it is healthy
            cases = [Case(self._unknown, int(core.flags[0] - watch.streaks[ABSENCES].min()), kind=MISSING)]
        self._alert = watch.alarmed[0] = bool(cases)
        if not cases:
            return book.strength, self._healthy
        return max(watch.score.item(0), book.strength, _RAISED), self._verdict(
            cases, outputs, measured, usable
        )

    def _verdict(
        self, cases: list[Case], outputs: np.ndarray, measured: np.ndarray, usable: np.ndarray
    ) -> tuple[Any, ...]:
        """A context's fields from ``alarm`` on. It takes the faulty sensors out of ``measured`` and ``usable``."""
        stuck_at = self.filter.core.held.copy()
        for case in cases:
            if case is not self.casebook.suspect or case.explanation.max() > 0.5:
                if case.sensor >= 0:
                    usable[case.sensor], measured[case.sensor] = False, outputs[case.sensor]
                elif case.holds:
                    stuck_at[case.valve] = case.size
        names = [case.name or self.labels[case.probabilities.argmax()] for case in cases]
        # A later disturbance without a label does not displace a fault that has one.
        named = [case for case, name in zip(cases, names, strict=True) if name != UNKNOWN and not case.name]
        shown = named[-1] if named else cases[0]
        group, onset = self._group(shown), self._onset(shown, self._start)
        described = group[0], shown.probabilities.copy(), shown.mode, shown.size, onset, group
        return (True, *described, tuple(dict.fromkeys(names)), np.isnan(stuck_at), stuck_at)

    def _group(self, case: Case) -> tuple[str, ...]:
        """The plausible names, likeliest first."""
        if case.name:
            return (case.name,)
        probabilities = case.probabilities
        plausible = (probabilities >= _PLAUSIBLE).nonzero()[0].tolist() or [int(probabilities.argmax())]
        return tuple(
            [self.labels[index] for index in sorted(plausible, key=probabilities.item, reverse=True)]
        )

    @property
    def _start(self) -> int:
        """The sample of the run that the filter counts from."""
        return self._abandoned + self.filter.waited

    def _onset(self, case: Case, start: int) -> float:
        return max(start + case.onset, 0) * self.model.ports.dt

    def _finding(self, case: Case, start: int) -> Finding:
        group, best = self._group(case), float(case.probabilities.max())
        return Finding(
            name=group[0],
            probability=best,
            mode=case.mode,
            size=case.size,
            onset=self._onset(case, start),
            group=group,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_observe"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._load()


def _without_opinion(diagnoser: MonitorDesign, feedback: bool) -> Monitor:
    monitor = Monitor(diagnoser, feedback=feedback)
    monitor._consults, monitor._capability = False, None
    return monitor
