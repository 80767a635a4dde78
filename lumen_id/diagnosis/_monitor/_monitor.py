"""The online monitor. Offline diagnosis steps the same object through a log."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._averaging import samples_in
from lumen_id.diagnosis._diagnoser._design import MonitorDesign, as_design
from lumen_id.diagnosis._labels import UNDECIDED, UNKNOWN
from lumen_id.diagnosis._monitor._arbiter import Arbiter
from lumen_id.diagnosis._monitor._blocks import Blocks
from lumen_id.diagnosis._monitor._context import Context, Contribution, Finding
from lumen_id.diagnosis._monitor._isolation import Case
from lumen_id.diagnosis._monitor._pipeline import UNTESTED, Pipeline
from lumen_id.diagnosis._monitor._run_watch import RunWatch
from lumen_id.diagnosis._monitor._second_opinion import SecondOpinion

_PLAUSIBLE = 0.05  # the probability at which a fault joins the group
_KEPT_FINDINGS = 100
_CONTRIBUTIONS, _CONTRIBUTES = 3, 0.5  # the most that are given, and their least share of the largest


class Monitor:
    """Tracks a plant and diagnoses its faults, one sample at a time.

    Where the diagnoser's step is several samples long, it works on their means, and a context stands until the
    next step is complete.

    Args:
        feedback: Whether `step` is given the previous commands, as in a control loop, and not those that a
            log holds in the same row as the measurements.
        dt: The time between samples, in seconds, if it is not that of the healthy logs.

    Attributes:
        model: The model that a context's state and health belong to.
        labels: The diagnoses that a context's probabilities refer to.
        stride: The samples in one step.
    """

    def __init__(
        self, diagnoser: MonitorDesign | PathLike, *, feedback: bool = False, dt: float | None = None
    ) -> None:
        diagnoser = as_design(diagnoser)
        self.diagnoser, self.model, self.labels = diagnoser, diagnoser.tracked, diagnoser.labels
        self.stride = diagnoser.stride if dt is None else samples_in(self.model.ports.dt, dt)
        self._blocks = Blocks(self.model.ports, self.stride, feedback) if self.stride > 1 else None
        in_loop, feedback = feedback, feedback and not self._blocks
        self.pipeline = Pipeline(diagnoser, feedback)
        self._opinion = SecondOpinion(partial(Pipeline, diagnoser, feedback))
        self._arbiter = (
            Arbiter(diagnoser, diagnoser.panel, self.pipeline, feedback) if diagnoser.panel else None
        )
        self._run_watch = (
            None if in_loop or not diagnoser.run_wise else RunWatch(diagnoser, diagnoser.run_wise)
        )
        self._capability = diagnoser.capability.monitor(feedback=feedback) if diagnoser.capability else None
        healthy, stuck_at = np.eye(1, len(self.labels)).ravel(), np.full(len(diagnoser.valves), np.nan)
        usable, either = np.isnan(stuck_at), (healthy + healthy[::-1]) / 2
        for shared in (healthy, either, usable, stuck_at):
            shared.flags.writeable = False
        self._none_stuck = stuck_at
        self._healthy = (False, HEALTHY, healthy, "", np.nan, np.nan, (), (), usable, stuck_at)
        self._undecided: tuple[Any, ...] = (False, UNDECIDED, either, *self._healthy[3:])
        self._cases: dict[Case, int] = {}  # the last confirmed, with the step that each onset counts from
        self._scale = np.sqrt(np.diag(diagnoser.limits.residual_covariance))
        self.reset()

    def reset(self) -> None:
        """Start a new run."""
        for part in (
            self._capability,
            self.pipeline,
            self._opinion,
            self._arbiter,
            self._blocks,
            self._run_watch,
        ):
            if part:
                part.reset()
        self._cases.clear()
        self._standing: Context | None = None

    @property
    def findings(self) -> list[tuple[Finding, dict[str, float]]]:
        """The faults confirmed in this run, each with the log Bayes factors of its leading hypotheses."""
        found = [(self._finding(c, start), c.evidence) for c, start in self._cases.items() if not c.withdrawn]
        return self._run_watch.findings(found) if self._run_watch else found

    @property
    def unjudged(self) -> str:
        """Why the run-wise model cannot call the run so far healthy, though it has raised no alarm. Or empty."""
        return self._run_watch.unjudged if self._run_watch else ""

    @property
    def capability_reason(self) -> str:
        """Why the last context was not ``capable``."""
        if doubt := next(
            (part.doubt for part in (self._run_watch, self._arbiter) if part and part.doubt), ""
        ):
            return f"{UNDECIDED}: {doubt}"
        return self._capability.reason if self._capability else ""

    def step(
        self,
        commands: ArrayLike,
        measurements: ArrayLike,
        *,
        flag: bool = False,
        constants: ArrayLike | None = None,
    ) -> Context:
        """Take in one sample. NaN means missing. ``flag`` says that something outside has seen a fault.

        Any conditions follow the commands, as in ``diagnoser.inputs``. ``constants`` are the present values of
        ``diagnoser.constants``. While one is not what it was in the healthy data, the plant is outside those.
        """
        if constants is not None:
            self.take_constants(constants)
        if self._blocks is None:
            return self.step_block(commands, measurements, bool(flag))
        if means := self._blocks.add(commands, measurements, bool(flag)):
            self._standing = self.step_block(*means)
        context, readings = self._standing or self.before_first_step(), self._blocks.readings
        return context._replace(
            measurements=np.where(
                context.usable_sensors & np.isfinite(readings), readings, context.measurements
            )
        )

    def take_constants(self, values: ArrayLike) -> None:
        names = [constant.name for constant in self.diagnoser.constants]
        try:
            values = np.array(values, np.float64).reshape(len(names))
        except (TypeError, ValueError) as error:
            raise LumenError(
                f"The diagnoser's constants are {', '.join(names) or '(none)'}. Give a number for each: {error}."
            ) from error
        if self._arbiter:
            self._arbiter.take_constants(values.tolist())

    def before_first_step(self) -> Context:
        ports = self.model.ports
        outputs, health = ports.outputs.array("nominal"), ports.health.array("nominal")
        variances = self.diagnoser.noise.health_start
        plant = np.full(self.model.delay_lines[-1], np.nan), np.zeros(len(outputs)), outputs
        readings: tuple[Any, ...] = outputs, False, 0.0, np.ones(len(outputs), bool)
        return Context(*plant, health, np.sqrt(variances), np.diag(variances), *readings, *self._undecided)

    def step_block(self, commands: ArrayLike, measurements: ArrayLike, flag: bool) -> Context:
        """`step` for the means of a whole step's samples."""
        pipeline, arbiter = self.pipeline, self._arbiter
        score = pipeline.step(commands, measurements, flag or bool(arbiter and arbiter.insists))
        signals, ekf = pipeline.residuals.signals, pipeline.filter.ekf
        capable = self._capability is None or self._capability.update(signals.commands, signals.filled) <= 1
        capable = capable and pipeline.mode not in UNTESTED
        measured, usable, report = signals.cleaned.copy(), signals.used.copy(), ekf.report
        plant = report.state.copy(), report.offsets.copy(), report.outputs.copy()
        health = report.health.copy(), report.health_std.copy(), report.health_covariance.copy()
        cases = pipeline.cases
        verdict: tuple[Any, ...] = self._healthy
        if arbiter:
            score, cases = arbiter.step(pipeline, score, flag), arbiter.cases
            if arbiter.doubt:
                capable, verdict = False, self._undecided
            if len(cases) - bool(arbiter.own) < len(pipeline.cases):
                usable = signals.fresh.copy()  # the filter has dropped no sensor with good reason
                measured[usable] = ekf.sample.readings[usable]
        if cases:
            verdict = self._verdict(cases, measured, usable)
        if self._opinion.needed and self.diagnoser.filter_leads:
            self.pipeline = self._opinion.step(pipeline, commands, measurements)
        context = Context(*plant, *health, measured, capable, score, usable, *verdict)
        if self._run_watch:
            return self._run_watch.step(
                commands, measurements, context, flag, bool(arbiter and arbiter.moved)
            )
        return context

    def finish(self, last: Context) -> Context:
        """The ``last`` sample's context, now that the run has ended with it. That ends a sequence's last phase."""
        return self._run_watch.finish(last) if self._run_watch else last

    def _verdict(self, cases: list[Case], measured: np.ndarray, usable: np.ndarray) -> tuple[Any, ...]:
        """A context's fields from ``alarm`` on. It takes the faulty sensors out of ``measured`` and ``usable``."""
        pipeline, ekf, arbiter = self.pipeline, self.pipeline.filter.ekf, self._arbiter
        own, stuck_at = arbiter.own if arbiter else None, self._none_stuck.copy()
        start, why = 0 if own else pipeline.start, self._why(cases)
        for case in cases:
            confirmed = bool(arbiter and arbiter.lasting) if own else case in pipeline.manager.confirmed
            if confirmed:
                self._cases.setdefault(case, start)
            if own and self.diagnoser.filter_leads:
                continue  # a controller works around only what the filter does
            if confirmed or case.explanation.max() > 0.5:
                if case.sensor >= 0:
                    estimate = ekf.sample.readings[case.sensor] - case.size if own else np.nan
                    usable[case.sensor] = False
                    measured[case.sensor] = (
                        estimate if np.isfinite(estimate) else ekf.report.outputs[case.sensor]
                    )
                elif case.holds:
                    stuck_at[case.valve] = case.size
        while len(self._cases) > _KEPT_FINDINGS:
            del self._cases[next(iter(self._cases))]
        names = [case.name or self.labels[case.probabilities.argmax()] for case in cases]
        # A later disturbance without a label does not displace a fault that has one.
        named = [case for case, name in zip(cases, names, strict=True) if name != UNKNOWN and not case.name]
        shown = named[-1] if named else cases[0]
        group, onset = self._group(shown), self._onset(shown, start)
        described = group[0], shown.probabilities.copy(), shown.mode, shown.size, onset, group
        return (True, *described, tuple(dict.fromkeys(names)), np.isnan(stuck_at), stuck_at, why)

    def _why(self, cases: list[Case]) -> tuple[Contribution, ...]:
        """From the panel if the alarm is its own. Otherwise, the largest residuals from the open-loop predictor."""
        residuals, outputs = self.pipeline.residuals, self.model.ports.outputs
        if self._arbiter and self._arbiter.own:
            found = self._arbiter.watch.contributions(_CONTRIBUTIONS)
        else:
            readings, expected = self.pipeline.filter.ekf.sample.readings, residuals.predictor.expected
            sizes = np.fmax(np.abs(residuals.open_loop) / self._scale, 0.0).tolist()
            blamed, least = [case.sensor for case in cases if case.sensor >= 0], _CONTRIBUTES * max(sizes)
            largest = sorted((j for j, size in enumerate(sizes) if size > least), key=lambda j: -sizes[j])
            chosen = list(dict.fromkeys(blamed + largest))[:_CONTRIBUTIONS]
            found = [(j, readings.item(j), expected.item(j)) for j in chosen]
        return tuple([Contribution(outputs[j].name, a, b, outputs[j].unit) for j, a, b in found])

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
