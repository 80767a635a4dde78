"""The online monitor. Offline diagnosis steps the same object through a log."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.datasets._run import HEALTHY
from lumen_id.diagnosis._case import Case
from lumen_id.diagnosis._casebook import Casebook
from lumen_id.diagnosis._context import Context, Finding
from lumen_id.diagnosis._diagnoser import Diagnoser
from lumen_id.diagnosis._fault_kinds import MISSING
from lumen_id.diagnosis._labels import UNKNOWN
from lumen_id.diagnosis._watch import BRIEF_GAP, Watch, observe
from lumen_id.estimators import Filter
from lumen_id.estimators._bank import Bank
from lumen_id.estimators._record import entry_point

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

    def __init__(self, diagnoser: Diagnoser, *, feedback: bool = False) -> None:
        self.diagnoser, self.model, self.labels = diagnoser, diagnoser.tracked, diagnoser.labels
        factors, limits = "health" if self.model.ports.health else "none", diagnoser.limits
        # The first filter works around confirmed faults. The witness goes on assuming a healthy plant.
        self.filter, self._witness = (
            Filter(self.model, factors=factors, noise=diagnoser.noise, jumps=False, feedback=feedback)
            for _ in range(2)
        )
        bank = Bank(self.filter.core, diagnoser.hypotheses, patience=np.inf, horizon=int(limits.horizon[0]))
        bank.position_sensor[:], bank.to_command[:] = diagnoser.positions
        self.filter.use_bank(bank)
        self.watch = Watch(self.filter.core, limits.tests, limits.streaks, limits.residual_covariance)
        self.casebook = Casebook(diagnoser, self.filter, self.watch)
        self._capability = diagnoser.capability.monitor(feedback=feedback) if diagnoser.capability else None
        count = len(diagnoser.valves)
        shared = np.eye(len(self.labels))[0], np.ones(count, bool), np.full(count, np.nan)
        for array in shared:
            array.flags.writeable = False
        self._healthy = (False, HEALTHY, shared[0], "", np.nan, np.nan, (), (), *shared[1:])
        parts = self.filter.core.parts
        self._parts = tuple(
            parts[name]
            for name in ("state", "offsets", "outputs", "health", "health_std", "health_covariance")
        )
        self._load()
        self.reset()

    def reset(self) -> None:
        """Start a new run."""
        for part in (self.filter, self.watch, self.casebook, self._capability):
            if part is not None:
                part.reset()
        self._alert = self._witnessing = False
        self._cases: deque[Case] = deque(maxlen=100)

    @property
    def findings(self) -> list[tuple[Finding, dict[str, float]]]:
        """The faults confirmed in this run, each with the log Bayes factors of its leading hypotheses."""
        return [(self._finding(case), case.evidence) for case in self._cases]

    @property
    def capability_reason(self) -> str:
        """Why the last context was not ``capable``."""
        return self._capability.reason if self._capability else ""

    def step(self, commands: ArrayLike, measurements: ArrayLike, *, flag: bool = False) -> Context:
        """Take in one sample. NaN means missing. ``flag`` says that something outside has seen a fault."""
        core, watch = self.filter.core, self.watch
        self.filter.step(commands, measurements)
        tested = core
        if self._witnessing:
            self._witness.step(core.commands, core.readings)
            tested = self._witness.core
        waiting = self.filter.waiting
        notable = not waiting and self._observe(
            watch.handle, core.handle, tested.handle, self.filter.bank.handle
        )
        capable = self._capability is None or self._capability.update(core.commands, core.readings) <= 1
        report, (state, offsets, outputs, health, deviations, covariance) = core.report.copy(), self._parts
        measured, usable = watch.cleaned.copy(), core.used.copy()
        if waiting:
            score, verdict = self._wait(bool(flag), report[outputs], measured, usable)
            capable = False
        elif notable or flag or self._alert:
            score, verdict = self._judge(bool(flag), report[outputs], measured, usable)
        else:
            score, verdict = max(watch.score.item(0), self.filter.bank.status.item(0)), self._healthy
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
        self._observe = entry_point(
            observe, self.watch.handle, core.handle, core.handle, self.filter.bank.handle
        )

    def _wait(
        self, flag: bool, outputs: np.ndarray, measured: np.ndarray, usable: np.ndarray
    ) -> tuple[float, Any]:
        """Nothing can be tested before every command is known. For more than a brief gap, that is an alarm."""
        readings = self.filter.core.readings
        usable[:], self.watch.residuals[:] = np.isfinite(readings), np.nan
        measured[:] = np.where(usable, readings, outputs)
        if self.filter.waited <= BRIEF_GAP and usable.any() and not flag:
            return 0.0, self._healthy
        return _RAISED, self._verdict([self._no_data(-self.filter.waited)], self.filter.core.held.copy())

    def _no_data(self, onset: int) -> Case:
        return Case(np.eye(len(self.labels))[-1], onset, kind=MISSING)

    def _judge(
        self, flag: bool, outputs: np.ndarray, measured: np.ndarray, usable: np.ndarray
    ) -> tuple[float, Any]:
        core, book, watch = self.filter.core, self.casebook, self.watch
        if not self._witnessing:
            self._witness.core.copy_from(core)
        book.review(flag)
        self._witnessing = bool(book.confirmed)
        self._cases.extend([case for case in book.confirmed if case not in self._cases])
        cases = [*book.confirmed, book.suspect] if book.suspect else book.confirmed
        if not cases and watch.streaks[1].all():  # with no reading at all, nothing says that it is healthy
            cases = [self._no_data(int(core.flags[0] - watch.streaks[1].min()))]
        self._alert = watch.alarmed[0] = bool(cases)
        if not cases:
            return book.strength, self._healthy
        stuck_at = core.held.copy()
        for case in cases:
            if case is not book.suspect or case.explanation.max() > 0.5:
                if case.sensor >= 0:
                    usable[case.sensor], measured[case.sensor] = False, outputs[case.sensor]
                elif case.holds:
                    stuck_at[case.valve] = case.size
        return max(watch.score.item(0), book.strength, _RAISED), self._verdict(cases, stuck_at)

    def _verdict(self, cases: list[Case], stuck_at: np.ndarray) -> tuple[Any, ...]:
        """A context's fields from ``alarm`` on."""
        names = [self.labels[case.probabilities.argmax()] for case in cases]
        # A later disturbance without a name does not displace a fault that has one.
        named = [case for case, name in zip(cases, names, strict=True) if name != UNKNOWN]
        shown = named[-1] if named else cases[0]
        group = self._group(shown)
        described = group[0], shown.probabilities.copy(), shown.mode, shown.size, self._onset(shown), group
        return (True, *described, tuple(dict.fromkeys(names)), np.isnan(stuck_at), stuck_at)

    def _group(self, case: Case) -> tuple[str, ...]:
        """The plausible names, likeliest first."""
        probabilities = case.probabilities
        plausible = (probabilities >= _PLAUSIBLE).nonzero()[0].tolist() or [int(probabilities.argmax())]
        return tuple(
            [self.labels[index] for index in sorted(plausible, key=probabilities.item, reverse=True)]
        )

    def _onset(self, case: Case) -> float:
        return max(self.filter.waited + case.onset, 0) * self.model.ports.dt

    def _finding(self, case: Case) -> Finding:
        group, best = self._group(case), float(case.probabilities.max())
        return Finding(
            name=group[0],
            probability=best,
            mode=case.mode,
            size=case.size,
            onset=self._onset(case),
            group=group,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_observe"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._load()
