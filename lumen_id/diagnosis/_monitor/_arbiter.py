"""One answer from the filter, the panel of detectors and the labelled examples: a fault, none, or undecided.

Inside the conditions of the healthy data, any of them that won its place in the race raises the alarm. Outside,
their errors are not known, so it takes a fault that began inside, a dead signal, or evidence beyond doubt.
"""

import numpy as np

from lumen_id._compiled import jit
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._diagnoser._fault_kinds import BIAS, MISSING
from lumen_id.diagnosis._monitor._fault_manager import CONFIRM
from lumen_id.diagnosis._monitor._isolation import ABRUPT, Case
from lumen_id.diagnosis._monitor._pipeline import RAISED, UNTESTED, Pipeline
from lumen_id.diagnosis._monitor._signal_check import SignalCheck
from lumen_id.diagnosis._panel._charts import WINDOWS
from lumen_id.diagnosis._panel._envelope import beyond_constant
from lumen_id.diagnosis._panel._panel import Panel
from lumen_id.diagnosis._panel._recognition import log_odds
from lumen_id.diagnosis._panel._watch import BEYOND_DOUBT, PanelWatch
from lumen_id.estimators.internal import Ekf, copy

_NO_ALARM = 0.99  # the highest score without one
_MEMORY = max(WINDOWS)  # steps: for which names are averaged, and after which a quiet case is over
_LIKELY = 0.5
_FEW_RUNS = "it differs from the healthy runs by no more than so few of them leave open"


class Arbiter:
    """Follows a `Pipeline` through one run.

    Attributes:
        cases: The faults that the last sample has an alarm for.
        own: The case that the panel has raised, if it is among those.
        doubt: Why the last sample is undecided, or empty.
        moved: An input that was constant in the healthy data and now has another value, or empty.
    """

    def __init__(self, design: MonitorDesign, panel: Panel, pipeline: Pipeline, feedback: bool) -> None:
        self._design, self.watch, self._recogniser = design, PanelWatch(panel), design.recogniser
        self._feedback, self._p, labels = feedback, len(panel.signals.inputs), design.labels
        self._row, self._readings = (np.empty(n + len(panel.signals.outputs)) for n in (self._p, 0))
        self._blamed = np.array(
            [*(labels.index(BIAS.prefix + y) for y in panel.signals.outputs), len(labels) - 1]
        )
        self._shares = np.zeros(len(self._blamed))  # of the blame: by sensor, and last for any other fault
        self._pace, self._positions = design.limits.pace, design.positions[0]
        classes = self._recogniser.classifier.classes if self._recogniser else []
        self._classes = np.array([labels.index(name) for name in classes], int)
        self._odds, self._classified = np.empty(len(classes)), -1  # and the sample that they are of
        self._detects = bool(self._recogniser and self._recogniser.detects.any())
        # Load the compiled code now, so that no step has to wait for it.
        _gather(self._row, self._readings, pipeline.residuals.signals, pipeline.filter.ekf, False, False)
        if self._recogniser:
            self._classify(0)
        self.reset()

    def reset(self) -> None:
        self.watch.reset()
        self._readings.fill(np.nan)
        self.cases: list[Case] = []
        self.own: Case | None = None
        self._case: Case | None = None
        self.doubt, self._now, self._left, self._admitted = "", -1, 0, False
        self._alarmed, self._standing, self._quiet, self._alone, self._classified = 0, 0, 0, 0, -1
        self.moved, self._excess = "", 0.0
        self._constant = ""  # the last that has moved since the plant was inside
        self._named, self._like, self._samples = np.zeros(len(self._classes)), 0.0, 0

    @property
    def lasting(self) -> bool:
        """Whether the panel's case has stood for long enough to be a finding."""
        return self._alarmed >= CONFIRM * self._pace

    @property
    def insists(self) -> bool:
        """Whether the panel's alarm has stood for so long that the filter should look harder for its cause."""
        return self._standing >= ABRUPT * self._pace

    def take_constants(self, values: list[float]) -> None:
        """The present values of the diagnoser's constants."""
        pairs = zip(self._design.constants, values, strict=True)
        excess, name = max(
            ((beyond_constant(value, c.value), c.name) for c, value in pairs), default=(0.0, "")
        )
        self.moved, self._excess = name * (excess > 0), excess

    def step(self, pipeline: Pipeline, filter_score: float, flag: bool) -> float:
        """Follow a sample that the pipeline has taken in, and return the score."""
        self._now, prompted = self._now + 1, self.insists
        watch, leads = self.watch, self._design.filter_leads
        score, doubt = self._weigh(self._step_panel(pipeline))
        outside = watch.position.outside > 0
        widening = BEYOND_DOUBT + watch.position.excess if outside else 1.0
        recognised = self._recognition() if self._detects and not outside else 0.0
        score = max(score, recognised)
        self._standing = self._standing + 1 if score > 1 else 0
        self._follow(score > 1, pipeline)

        if leads and not self._admit(pipeline, outside, widening**2):
            filter_score = min(filter_score / widening**2, _NO_ALARM)
            doubt = doubt or _FEW_RUNS * bool(pipeline.cases)
        self.cases = [case for case in pipeline.cases if flag or self._admitted or self._stands(case)]
        # Without evidence of its own, the filter's suspicion is only the panel's.
        if prompted and not flag and pipeline.manager.strength <= 1:
            self.cases = [case for case in self.cases if case is not pipeline.manager.suspect]
        if not leads:
            filter_score = 0.0
        if watch.panel.detectors:
            self._release(pipeline)
        self.own = self._case if score > 1 and (not self.cases or self._knows_better()) else None
        self.cases = [self.own] if self.own else self.cases
        if self._recogniser:
            self._name(recognised > 1)
        self.doubt = "" if self.cases else doubt
        return max(score, filter_score, RAISED * bool(self.cases))

    def _weigh(self, score: float) -> tuple[float, str]:
        """The panel's score for where the plant is, and any reason why its silence says nothing."""
        watch, leads, doubt = self.watch, self._design.filter_leads, ""
        outside = watch.position.outside > 0
        if not (outside or watch.position.away):
            self._left, self._constant = self._now + 1, ""
        self._constant = self.moved or self._constant
        if outside:
            if not (watch.position.passing and watch.panel.detectors and watch.charts.doubt <= 1):
                name = self._constant or watch.panel.signals.inputs[watch.position.furthest]
                doubt = f"{name} is outside the healthy conditions"
            began_inside = self._standing - (self._now - self._left) >= ABRUPT * self._pace
            score = score if began_inside else watch.score_outside()
        # A filter finds the state of a run that begins in motion, and the detectors do not.
        if watch.cold_start > 0 and (
            leads or (score <= watch.cold_start and self._standing < ABRUPT * self._pace)
        ):
            doubt = doubt or "the run may have begun in motion" * (score > 1 and not leads)
            score = min(score, _NO_ALARM)
        elif watch.charts.doubt > 1:
            doubt = doubt or _FEW_RUNS
        if watch.drifted:
            doubt = doubt or f"{watch.drifted} drifts, and has left its healthy range"
        return score, doubt

    def _step_panel(self, pipeline: Pipeline) -> float:
        """In a control loop, a measurement waits for the commands that a log would hold beside it."""
        ekf, signals, row, p = pipeline.filter.ekf, pipeline.residuals.signals, self._row, self._p
        if pipeline.mode in UNTESTED:
            self.watch.reset()
            self._readings.fill(np.nan)
            return 0.0
        _gather(row, self._readings, signals, ekf, self._feedback, self._design.filter_leads)
        if any(ekf.sample.command_gaps.tolist()):
            row[:p][~pipeline.filter.gate.possible_commands.contains(row[:p])] = np.nan
        score = self.watch.step(row, described=self._recogniser is not None)
        if self.moved:
            self.watch.position.leave(self._excess)
        return score

    def _admit(self, pipeline: Pipeline, outside: bool, widening: float) -> bool:
        """Whether the cases of a filter that leads count. Once they do, they do while they last."""
        if not pipeline.cases:
            self._admitted = False
        elif not self._admitted:
            onset = pipeline.start + min(case.onset for case in pipeline.cases)
            began_inside, abrupt = onset < self._left - 1, self._now - onset <= ABRUPT * self._pace
            # A model that extrapolates errs like a fault of the plant, so the panel judges those if it can.
            alone = not self.watch.panel.detectors
            strength = max(pipeline.tests.score, pipeline.manager.strength)
            located = alone or all(max(c.sensor, c.valve) >= 0 for c in pipeline.cases)
            # Evidence that gathers slowly may be the model's error, and once confirmed it would keep the alarm up.
            borne_out = alone or abrupt or strength > BEYOND_DOUBT**2 or self.watch.charts.doubt > 1
            inside, plain = not outside or began_inside, located and strength > widening
            self._admitted = (inside and borne_out) or (outside and plain) or self._standing > 0
        return self._admitted or not (outside or pipeline.cases)

    def _stands(self, case: Case) -> bool:
        """Whether a case needs no model, or is one that the panel's alarm bears out and cannot name itself."""
        if case.kind is MISSING or case.name:
            return True
        frozen = case.departure == np.inf
        if frozen and self._readings[case.sensor] != 0:  # at no flow, a meter rightly stays at 0
            return True
        if case.valve >= 0:  # it shows only while its command moves, so it stands once it is borne out
            case.borne_out |= bool(self._standing and self._positions[case.valve] >= 0)
            return case.borne_out
        if not (self._standing and self._case):
            return False
        return case.sensor >= 0 and self._case.explanation[self._blamed[case.sensor]] > _LIKELY

    def _knows_better(self) -> bool:
        """Whether the panel blames a sensor or a valve for the one fault that the filter has no name for."""
        case, *others = self.cases
        nameless = case.kind is None and case.probabilities.argmax() == len(case.probabilities) - 1
        return nameless and not others and self._case is not None and self._case.kind is not None

    def _release(self, pipeline: Pipeline) -> None:
        """A filter that has confirmed a fault which nothing bears out starts anew."""
        self._alone = (
            self._alone + 1 if pipeline.manager.confirmed and not (self.cases or self._standing) else 0
        )
        if self._alone > _MEMORY * self._pace:
            pipeline.reset(self._now + 1)

    def _follow(self, alarm: bool, pipeline: Pipeline) -> None:
        """Keep the panel's case up to date. Alarms with brief gaps are one case."""
        self._quiet = 0 if alarm else self._quiet + 1
        if not alarm:
            self._case = self._case if self._quiet <= (_MEMORY * self._pace if self.lasting else 0) else None
            return
        if self._case is None:
            self._case, self._alarmed = Case(np.zeros(len(self._design.labels)), self._now), 0
        case, blame = self._case, self.watch.blame()
        self._alarmed += 1
        self._shares += (blame.probabilities - self._shares) / min(self._alarmed, _MEMORY)
        case.explanation.fill(0.0)
        case.explanation[self._blamed], sensor = self._shares, int(self._shares[:-1].argmax())
        if (shared := self._design.shared_with_rivals(case.explanation, sensor)) is not None:
            case.explanation = shared  # the charts do not see how a fault began
        blamed, valve = (
            case.explanation[self._blamed[sensor]] > _LIKELY,
            pipeline.manager.isolator.valve_fault(),
        )
        if valve and (not blamed or sensor == self._positions[valve.valve]):
            case.explanation, case.sensor = valve.explanation, -1
            case.kind, case.size, case.valve = valve.kind, valve.size, valve.valve
        elif blamed:
            case.kind, case.sensor, case.valve = BIAS, sensor, -1
            case.size = blame.sizes[sensor] if np.isfinite(blame.sizes[sensor]) else case.size
        else:
            case.kind, case.sensor, case.valve, case.size = None, -1, -1, np.nan

    def _classify(self, sample: int) -> np.ndarray:
        assert self._recogniser
        if sample != self._classified:
            features, self._classified = self.watch.features.values[self._recogniser.columns], sample
            self._recogniser.classifier.predict_into(features, self._odds)
        return self._odds

    def _recognition(self) -> float:
        """The score of the faults that the classifier detects by itself."""
        assert self._recogniser
        odds = float(log_odds(self._classify(self._now), self._recogniser.detects))
        return max(odds, 0.0) / self._recogniser.threshold

    def _name(self, recognised: bool) -> None:
        """Hand the first fault's probability to the labels, as far as it has resembled their examples."""
        assert self._recogniser
        if not self.cases:
            if self._case is None:
                self._samples = 0
            return
        case = self.cases[0]
        if (
            len(self.cases) > 1
            or case.name
            or case.kind is MISSING
            or not (self.own or self._recogniser.leads)
        ):
            return
        classes, self._samples = self._classify(self._now) * (self._classes > 0), self._samples + 1
        gain, like = 1 / min(self._samples, _MEMORY), self._recogniser.resembles(self.watch.features.values)
        self._named += gain * (classes / max(classes.sum(), 1e-300) - self._named)
        self._like += gain * ((recognised or like) - self._like)
        # What is no sensor's fault by the hypotheses is for the examples to name, and otherwise keeps its name.
        blame, named = case.explanation[self._blamed], case.explanation.copy()
        blame[-1], named[self._blamed[:-1]] = 1 - blame[:-1].sum(), 0.0
        if recognised:
            blame[:-1], named[:-1], blame[-1], named[-1] = 0.0, 0.0, 1.0, 1.0
        claimed, kept = self._recogniser.share_out(self._named, min(self._like / _LIKELY, 1.0) ** 2, blame)
        named *= kept[-1] / max(named.sum(), 1e-300)
        named[self._blamed[:-1]] += kept[:-1]
        named[self._classes] += claimed
        case.named = named


@jit
def _gather(
    row: np.ndarray, latest: np.ndarray, signals: SignalCheck, ekf: Ekf, late: bool, leads: bool
) -> None:
    """The panel's row, with the ``latest`` readings or, if ``late``, the ones before.

    The filter bridges a gap that the healthy data did not have, and if it ``leads``, a glitch.
    """
    copy(row[: ekf.n_commands], signals.commands)
    for j in range(len(latest)):
        bridged = signals.absences.length[j] > signals.healthy_gaps[j] or (leads and signals.glitch[j])
        bridged |= signals.holding and signals.on_time[j] and not signals.fresh[j]
        reading = ekf.report.outputs[j] if bridged else ekf.sample.readings[j]
        row[ekf.n_commands + j], latest[j] = latest[j] if late else reading, reading
