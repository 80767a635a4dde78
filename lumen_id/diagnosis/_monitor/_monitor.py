"""The online monitor. Offline diagnosis steps the same object through a log."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._files import PathLike
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._diagnoser._design import MonitorDesign, as_design
from lumen_id.diagnosis._labels import UNKNOWN
from lumen_id.diagnosis._monitor._context import Context, Finding
from lumen_id.diagnosis._monitor._isolation import Case
from lumen_id.diagnosis._monitor._pipeline import UNTESTED, Pipeline
from lumen_id.diagnosis._monitor._second_opinion import SecondOpinion

_PLAUSIBLE = 0.05  # the probability at which a fault joins the group
_KEPT_FINDINGS = 100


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
        self.pipeline = Pipeline(diagnoser, feedback)
        self._opinion = SecondOpinion(partial(Pipeline, diagnoser, feedback))
        self._capability = diagnoser.capability.monitor(feedback=feedback) if diagnoser.capability else None
        healthy, stuck_at = np.eye(1, len(self.labels)).ravel(), np.full(len(diagnoser.valves), np.nan)
        usable = np.isnan(stuck_at)
        for shared in (healthy, usable, stuck_at):
            shared.flags.writeable = False
        self._healthy = (False, HEALTHY, healthy, "", np.nan, np.nan, (), (), usable, stuck_at)
        self._cases: dict[Case, int] = {}  # the last ones confirmed, each with its `Pipeline.start`

    def reset(self) -> None:
        """Start a new run."""
        if self._capability:
            self._capability.reset()
        self.pipeline.reset()
        self._opinion.reset()
        self._cases.clear()

    @property
    def findings(self) -> list[tuple[Finding, dict[str, float]]]:
        """The faults confirmed in this run, each with the log Bayes factors of its leading hypotheses."""
        return [(self._finding(c, start), c.evidence) for c, start in self._cases.items() if not c.withdrawn]

    @property
    def capability_reason(self) -> str:
        """Why the last context was not ``capable``."""
        return self._capability.reason if self._capability else ""

    def step(self, commands: ArrayLike, measurements: ArrayLike, *, flag: bool = False) -> Context:
        """Take in one sample. NaN means missing. ``flag`` says that something outside has seen a fault."""
        pipeline = self.pipeline
        score = pipeline.step(commands, measurements, bool(flag))
        signals, report = pipeline.residuals.signals, pipeline.filter.ekf.report
        capable = self._capability is None or self._capability.update(signals.commands, signals.filled) <= 1
        measured, usable = signals.cleaned.copy(), signals.used.copy()
        verdict = self._verdict(measured, usable) if pipeline.cases else self._healthy
        if self._opinion.needed:
            self.pipeline = self._opinion.step(pipeline, commands, measurements)
        plant = report.state.copy(), report.offsets.copy(), report.outputs.copy()
        health = report.health.copy(), report.health_std.copy(), report.health_covariance.copy()
        capable = capable and pipeline.mode not in UNTESTED
        return Context(*plant, *health, measured, capable, score, usable, *verdict)

    def _verdict(self, measured: np.ndarray, usable: np.ndarray) -> tuple[Any, ...]:
        """A context's fields from ``alarm`` on. It takes the faulty sensors out of ``measured`` and ``usable``."""
        pipeline, ekf = self.pipeline, self.pipeline.filter.ekf
        cases, stuck_at = pipeline.cases, ekf.adjustments.held.copy()
        for case in pipeline.manager.confirmed:
            self._cases.setdefault(case, pipeline.start)
        while len(self._cases) > _KEPT_FINDINGS:
            del self._cases[next(iter(self._cases))]
        for case in cases:
            if case is not pipeline.manager.suspect or case.explanation.max() > 0.5:
                if case.sensor >= 0:
                    usable[case.sensor], measured[case.sensor] = False, ekf.report.outputs[case.sensor]
                elif case.holds:
                    stuck_at[case.valve] = case.size
        names = [case.name or self.labels[case.probabilities.argmax()] for case in cases]
        # A later disturbance without a label does not displace a fault that has one.
        named = [case for case, name in zip(cases, names, strict=True) if name != UNKNOWN and not case.name]
        shown = named[-1] if named else cases[0]
        group, onset = self._group(shown), self._onset(shown, pipeline.start)
        described = group[0], shown.probabilities.copy(), shown.mode, shown.size, onset, group
        return (True, *described, tuple(dict.fromkeys(names)), np.isnan(stuck_at), stuck_at)

    def _group(self, case: Case) -> tuple[str, ...]:
        """The plausible names, likeliest first."""
        probabilities = case.probabilities
        plausible = (probabilities >= _PLAUSIBLE).nonzero()[0].tolist() or [int(probabilities.argmax())]
        plausible.sort(key=probabilities.item, reverse=True)
        return (case.name,) if case.name else tuple([self.labels[index] for index in plausible])

    def _onset(self, case: Case, start: int) -> float:
        return max(start + case.onset, 0) * self.model.ports.dt

    def _finding(self, case: Case, start: int) -> Finding:
        group, p, onset = self._group(case), float(case.probabilities.max()), self._onset(case, start)
        return Finding(name=group[0], probability=p, mode=case.mode, size=case.size, onset=onset, group=group)
