"""The run-wise model in service: it collects a run's samples, and judges them whenever a phase has ended."""

import math
from typing import NamedTuple

import numpy as np

from lumen_id.diagnosis._sequences._departures import Departure, departures, measured_and_expected
from lumen_id.diagnosis._sequences._family import Comparison
from lumen_id.diagnosis._sequences._run_wise import RunWise
from lumen_id.diagnosis._sequences._samples import Samples, cleaned

_MOVED = 3.0  # tolerances: a command that has changed by more has left its hold
_OFTEN = 0.02  # of the sequence: the least time between two looks at it, since a ramp moves all the time
_WAIT = 2.0  # times the usual wait for the first event is remembered
_GIVE_UP = 4.0  # times the longest run: by then the sequence is another one
_SHORTER, _LONGER = 0.95, 1.1  # of the family's shortest and longest: the length of a whole last phase
_RECOGNISED = 0.3  # of the probability of all faults must fall on one, to name it,
_RECOGNISED_FAR, _FAR = 0.7, 2.0  # and so much for a run this many times as far out as any labelled one
_BEYOND_DOUBT = 5.0  # times the limit: an alarm, even where the labels know no fault so small
_CONTRIBUTIONS = 3
_DOUBT = "it differs from the healthy runs as another unit or day might, and resembles no labelled fault"


class Opinion(NamedTuple):
    """Attributes:
    score: Above 1 is an alarm.
    named: The probability of each of the model's labels. What is missing to 1 is that of an unknown fault.
    onset: The sample at which the run first left the family.
    doubt: Why the run is undecided, or empty.
    gross: Whether a response is grossly wrong.
    why: The monitor's column, the reading and the expected value of the channels that left it first.
    """

    score: float = 0.0
    named: np.ndarray = np.zeros(0)
    onset: int = 0
    doubt: str = ""
    gross: bool = False
    why: tuple[tuple[int, float, float], ...] = ()


class Judge:
    """Attributes:
    opinion: The latest. An alarm stands for the rest of the run.
    on_sequence: Whether the run still follows the family's sequence, as far as has been seen.
    complete: Whether all of it has been judged.
    """

    def __init__(self, model: RunWise) -> None:
        self._model, self._timeline = model, (timeline := model.family.timeline)
        watched = timeline.tolerances if timeline.source == "commands" else {}
        self._watched = [(model.columns[int(key)], _MOVED * tolerance) for key, tolerance in watched.items()]
        self._points, self._spacing = timeline.checkpoints, max(self._samples(_OFTEN * timeline.knots[-1]), 1)
        self._memory = self._samples(_WAIT * timeline.longest[0]) + 1
        # The last phase runs from the last command, or without commands it is the whole run. It is whole if the
        # log ends after `_least` samples of it, and over after `_enough` in any case. `_most` are still usual.
        last = slice(-1 if watched else 0, None)
        shortest, longest = timeline.shortest[last].sum(), timeline.longest[last].sum()
        self._least = self._samples(max(_SHORTER * shortest - (longest - shortest), shortest / 2))
        self._most = self._samples(_LONGER * longest)
        fixed = timeline.rigid and timeline.source != "burn"
        self._enough = self._samples(timeline.knots[-1] - timeline.knots[-2]) if fixed else self._most
        self.reset()

    def reset(self) -> None:
        self.opinion, self.on_sequence, self.complete = Opinion(), True, False
        self._rows: list[list[float]] = []
        self._held: list[float] = []
        self._count = self._completed = 0  # the samples so far, and the segments that have been judged
        self._moved, self._looked, self._over = False, -1, False
        self._last_begins = None if self._watched else 0

    def step(self, row: list[float]) -> None:
        """Take in the inputs and outputs of one sample."""
        self._count += 1
        in_last = None if self._last_begins is None else self._count - self._last_begins
        if self._over:
            self.on_sequence = self.on_sequence and in_last is not None and in_last <= self._most
            return
        self._rows.append(row)
        self._watch_commands(row)
        if in_last is not None and in_last >= self._enough:
            self._look(final=True)
        elif self._moved and (self._looked < 0 or self._count - self._looked >= self._spacing):
            self._look(final=False)
        elif self._watched and self._looked < 0 and len(self._rows) > 2 * self._memory:
            del self._rows[: self._memory]
            self.on_sequence = False  # so long a wait is watched sample by sample, until the first event
        elif len(self._rows) > self._samples(_GIVE_UP * self._timeline.longest.sum()) + 2 * self._memory:
            self._over, self.on_sequence = True, False

    def finish(self) -> None:
        """The log has ended. A last phase that is about as long as usual is over too."""
        if self._moved and not self._over:
            self._look(final=False)
        if (
            not self._over
            and self._last_begins is not None
            and self._count - self._last_begins >= self._least
        ):
            self._look(final=True)

    def _watch_commands(self, row: list[float]) -> None:
        held = self._held = self._held or row
        for j, tolerance in self._watched:
            if abs(row[j] - held[j]) > tolerance:
                self._held, self._moved = row, True
            elif math.isnan(held[j]):
                self._held = row

    def _samples(self, seconds: float) -> int:
        return round(seconds / self._timeline.dt)

    def _look(self, *, final: bool) -> None:
        model, timeline = self._model, self._timeline
        self._moved, self._looked, completed = False, self._count, self._points[-1]
        self.complete = self._over = final
        if not final:
            commands = np.array([[row[j] for j in model.columns[: model.commands]] for row in self._rows])
            starts = timeline.starts(Samples(cleaned(commands, model.commands), timeline.dt))
            completed = max((point for point in self._points[:-1] if np.isfinite(starts[point])), default=0)
            if np.isfinite(last := timeline.last_start(starts)):
                self._last_begins = self._count - len(self._rows) + self._samples(last)
        if completed > self._completed:
            run = Samples(cleaned(np.array(self._rows)[:, model.columns], model.commands), timeline.dt)
            self._completed, comparison = completed, model.compare(run, completed)
            self.on_sequence = comparison.differs >= timeline.bounds[completed]
            self._judge(comparison)
        elif not completed:  # the first move is not the sequence's, or is a ramp that has only begun
            self.on_sequence = False

    def _judge(self, comparison: Comparison) -> None:
        model, family = self._model, self._model.family
        gross, named = float(comparison.gross.max()), np.zeros(len(model.labels))
        score = max(float(family.scores(comparison.statistics).max()), gross)
        if self.on_sequence and (points := [point for point in model.namers if point <= self._completed]):
            namer = model.namers[max(points)]
            healthy, *odds = namer.probabilities(comparison.statistics)
            score = max(score, max(odds) / namer.sure)
            needed = _RECOGNISED if score < _FAR * model.strongest else _RECOGNISED_FAR
            if max(odds) > max(healthy, needed * sum(odds)):
                named[1:] = np.divide(odds, sum(odds))
        if self.opinion.score > 1 and not named.any():  # a name stands too, until another is recognised
            named = self.opinion.named
        # Labels show how large this plant's faults are. What is smaller, and like none of them, may be no fault.
        slight = model.namers and gross <= 1 and 1 < score < max(model.weakest, _BEYOND_DOUBT)
        doubt = _DOUBT if slight and not named.any() else ""
        if doubt or score <= 1:
            if self.opinion.score <= 1:
                self.opinion = Opinion(min(score, 1.0), doubt=doubt)
            return
        found = sorted(departures(family, comparison), key=lambda one: (one.first, -one.size))
        start = comparison.aligned.times[found[0].first, 0] if found else 0.0
        onset = self._count - len(self._rows) + self._samples(np.nan_to_num(start))
        self.opinion = Opinion(score, named, onset, "", gross > 1, self._why(comparison, found))

    def _why(self, comparison: Comparison, found: list[Departure]) -> tuple[tuple[int, float, float], ...]:
        first = {one.column: one for one in reversed(found)}
        columns = list(dict.fromkeys(one.column for one in found))[:_CONTRIBUTIONS]
        family = self._model.family
        return tuple(
            (self._model.columns[j], *measured_and_expected(family, comparison, first[j])) for j in columns
        )
