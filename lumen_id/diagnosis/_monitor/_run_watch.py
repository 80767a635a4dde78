"""The run-wise model's say in a monitor's answer."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._diagnoser._fault_kinds import FROZEN, MISSING
from lumen_id.diagnosis._labels import UNDECIDED, UNKNOWN
from lumen_id.diagnosis._monitor._context import Context, Contribution, Finding
from lumen_id.diagnosis._sequences._judge import Judge, Opinion
from lumen_id.diagnosis._sequences._run_wise import RunWise

_SIGNAL_FAILURES = MISSING.mode, FROZEN.mode  # these need no model, so nothing overrules them
_PLAUSIBLE = 0.05


class RunWatch:
    """Adds the run-wise opinion to each context. Where that model leads, it takes the place of the other tests.

    Attributes:
        finding: Its alarm, if it has raised one.
        overruling: Whether it took their place in the last sample.
    """

    def __init__(self, design: MonitorDesign, model: RunWise) -> None:
        self._design, self._model, self._judge = design, model, Judge(model)
        self._channels = [*design.model.ports.commands, *design.model.ports.outputs]
        self._places = [design.labels.index(name) for name in model.labels]
        self._healthy, stuck_at = np.eye(1, len(design.labels)).ravel(), np.full(len(design.valves), np.nan)
        self._no_alarm: dict[str, Any] = {"alarm": False, "mode": "", "size": np.nan, "onset": np.nan}
        self._no_alarm |= {"group": (), "faults": (), "why": ()}
        self._no_alarm |= {"usable_valves": np.isnan(stuck_at), "stuck_at": stuck_at}
        self.reset()

    def reset(self) -> None:
        self._judge.reset()
        self.finding: Finding | None = None
        self.overruling, self._outside = self._model.leads, False
        self._opinion, self._alarm = self._judge.opinion, dict[str, Any]()

    @property
    def doubt(self) -> str:
        """Why the last sample was undecided, or empty."""
        return "" if self.finding else self._opinion.doubt

    @property
    def unjudged(self) -> str:
        """Why the lack of an alarm in the run so far does not show that it was healthy, or empty."""
        if self.doubt:
            return f"The run is undecided: {self.doubt}."
        if self._model.leads and not self.overruling and self._design.summary.get("notices_misfire") is False:
            return (
                "The run does not follow the healthy runs' sequence, and no other test would show a misfire."
            )
        unfinished = self.overruling and not self._judge.complete
        return "The log ends before its sequence does, and its last phase was not judged." * unfinished

    def findings(
        self, others: list[tuple[Finding, dict[str, float]]]
    ) -> list[tuple[Finding, dict[str, float]]]:
        """Those of the other tests that it has not overruled, and its own if that adds a name."""
        kept = [one for one in others if not self.overruling or one[0].mode in _SIGNAL_FAILURES]
        if not self.finding or (kept and self.finding.name in (UNKNOWN, *(one.name for one, _ in kept))):
            return kept
        return [*(one for one in kept if one[0].name != UNKNOWN), (self.finding, {})]

    def step(
        self, commands: ArrayLike, measurements: ArrayLike, context: Context, flag: bool, moved: bool
    ) -> Context:
        """``moved`` says that an input has changed which was constant in the healthy data."""
        readings = np.ravel(measurements).astype(float)
        self._judge.step([*np.ravel(commands).astype(float).tolist(), *readings.tolist()])
        self._outside |= moved or (context.fault == UNDECIDED and bool(self._design.conditions))
        self.overruling = self._model.leads and self._judge.on_sequence and not flag and not self._outside
        if self.overruling and not (context.alarm and context.mode in _SIGNAL_FAILURES):
            context = self._cleared(context, readings)
        return self._with_opinion(context)

    def finish(self, context: Context) -> Context:
        """The last sample's context, given that the log ends there."""
        self._judge.finish()
        return self._with_opinion(context)

    def _cleared(self, context: Context, readings: np.ndarray) -> Context:
        """The context as if no other test had spoken."""
        if context.alarm:
            usable = np.isfinite(readings)
            measurements = np.where(usable, readings, context.measurements)
            context = context._replace(measurements=measurements, usable_sensors=usable, **self._no_alarm)
        return context._replace(score=0.0, fault=HEALTHY, probabilities=self._healthy, capable=True)

    def _with_opinion(self, context: Context) -> Context:
        if self._judge.opinion is not self._opinion:
            self._take(self._judge.opinion)
        score = max(context.score, self._opinion.score if self.finding else min(self._opinion.score, 1.0))
        # A fault that the other tests have named keeps its name, unless the labels know it better.
        if self.finding and (not context.alarm or context.fault == UNKNOWN or self._model.leads):
            faults = tuple(dict.fromkeys([*(n for n in context.faults if n != UNKNOWN), self.finding.name]))
            return context._replace(score=score, faults=faults, **self._alarm)
        if self.doubt and not context.alarm:
            either = (self._healthy + self._healthy[::-1]) / 2
            return context._replace(score=score, fault=UNDECIDED, probabilities=either, capable=False)
        return context._replace(score=score)

    def _take(self, opinion: Opinion) -> None:
        """Outside the healthy conditions, only a gross failure counts."""
        self._opinion, labels = opinion, self._design.labels
        if opinion.score <= 1 or (self._outside and not opinion.gross):
            return
        probabilities = np.zeros(len(labels))
        probabilities[self._places] = opinion.named
        probabilities[-1] += max(1 - probabilities.sum(), 0.0)
        plausible = np.argsort(-probabilities)[: max(np.sum(probabilities >= _PLAUSIBLE), 1)]
        group = tuple(labels[k] for k in plausible)
        onset = opinion.onset * self._design.model.ports.dt
        described: dict[str, Any] = {"mode": "", "size": np.nan, "onset": onset, "group": group}
        self.finding = Finding(name=group[0], probability=float(probabilities.max()), **described)
        why = tuple(
            Contribution(self._channels[j].name, a, b, self._channels[j].unit) for j, a, b in opinion.why
        )
        self._alarm = described | {
            "alarm": True,
            "fault": group[0],
            "probabilities": probabilities,
            "why": why,
        }
