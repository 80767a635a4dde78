"""The run-wise model in service: it collects a run's samples, and judges them whenever a phase has ended."""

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
_SHORTER, _LONGER = 0.95, 1.1  # of the family's: the last segment of a whole run, where their lengths vary
_RECOGNISED = 0.3  # of the probability of all faults must fall on one, to name it
_BEYOND_DOUBT = 5.0  # times the limit: an alarm, even where the labels know no fault so small
_CONTRIBUTIONS = 3
_DOUBT = "it differs from the healthy runs as another unit or day might, and resembles no labelled fault"


class Opinion(NamedTuple):
    """Attributes:
    score: Above 1 is an alarm.
    named: The probability of each of the model's labels. What is missing to 1 is that of an unknown fault.
    onset: The sample at which the run first left the family.
    doubt: Why the run is undecided, or empty.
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
        self._model, self._timeline = model, model.family.timeline
        watched = self._timeline.tolerances if self._timeline.source == "commands" else {}
        self._watched = [(model.columns[int(key)], _MOVED * tolerance) for key, tolerance in watched.items()]
        self._points, dt = self._timeline.checkpoints, self._timeline.dt
        self._spacing = max(round(_OFTEN * self._timeline.knots[-1] / dt), 1)
        self._memory = round(_WAIT * self._timeline.longest[0] / dt) + 1
        self.reset()

    def reset(self) -> None:
        self.opinion, self.on_sequence, self.complete = Opinion(), True, False
        self._rows: list[list[float]] = []
        self._held: list[float] = []
        self._dropped = self._overrun = 0  # the samples before those that are kept, and after the sequence
        self._completed, self._moved, self._looked = 0, False, -1
        self._due = self._samples(_GIVE_UP * self._timeline.longest.sum()) + 2 * self._memory
        self._last_begins = None if self._watched else 0
        if not self._watched:
            self._due = self._length_of_last(self._timeline.longest.sum())

    def step(self, row: list[float]) -> None:
        """Take in the inputs and outputs of one sample."""
        if self.complete or not self._due:
            self._overrun += 1
            self.on_sequence = self.on_sequence and self._overrun <= self._samples(
                self._timeline.longest[-1] * _LONGER - self._timeline.shortest[-1]
            )
            return
        self._rows.append(row)
        self._held = self._held or row
        if any(
            abs(row[j] - self._held[j]) > tolerance or self._held[j] != self._held[j]
            for j, tolerance in self._watched
        ):
            self._held, self._moved = row, True
        if self._watched and self._looked < 0 and not self._moved and len(self._rows) > 2 * self._memory:
            del self._rows[: self._memory]
            self._dropped += self._memory
            self.on_sequence = False  # so long a wait is watched sample by sample, until the first event
        if len(self._rows) >= self._due:
            self._look(final=self._last_begins is not None)
            self._due, self.on_sequence = 0, self.on_sequence and self.complete
        elif self._moved and (self._looked < 0 or len(self._rows) - self._looked >= self._spacing):
            self.on_sequence |= self._looked < 0
            self._look(final=False)

    def finish(self) -> None:
        """The log has ended. A last phase that is as long as usual, but for a little, is over too."""
        if self.complete or not self._due:
            return
        if self._moved:
            self._look(final=False)
        if self._last_begins is not None:
            usual = self._timeline.shortest[-1] if self._watched else self._timeline.shortest.sum()
            if len(self._rows) - self._last_begins >= self._samples(_SHORTER * usual):
                self._look(final=True)

    def _samples(self, seconds: float) -> int:
        return round(seconds / self._timeline.dt)

    def _length_of_last(self, longest: float) -> int:
        """The samples after which the last segment is over, even if the log goes on."""
        timeline = self._timeline
        if timeline.source == "burn" or not timeline.rigid:
            return self._samples(longest * (_LONGER if timeline.varied else 1))
        return self._samples(timeline.knots[-1] - timeline.knots[-2])

    def _look(self, *, final: bool) -> None:
        model, self._moved, self._looked = self._model, False, len(self._rows)
        run = Samples(cleaned(np.array(self._rows)[:, model.columns], model.commands), self._timeline.dt)
        starts = self._timeline.starts(run)
        completed = max((point for point in self._points[:-1] if np.isfinite(starts[point])), default=0)
        if final:
            completed, self.complete = self._points[-1], True
        elif self._watched and np.isfinite(starts[-2]):
            self._last_begins = self._samples(starts[-2])
            self._due = self._last_begins + self._length_of_last(self._timeline.longest[-1])
        if completed > self._completed or not completed:
            self._completed, comparison = completed, model.compare(run, completed)
            bins = self._timeline.bounds[completed]
            self.on_sequence = self.on_sequence and completed > 0 and comparison.differs >= bins
            self._judge(comparison)

    def _judge(self, comparison: Comparison) -> None:
        model, family = self._model, self._model.family
        gross, named = float(comparison.gross.max()), np.zeros(len(model.labels))
        score = max(float(family.scores(comparison.statistics).max()), gross)
        if self.on_sequence and (points := [point for point in model.namers if point <= self._completed]):
            namer = model.namers[max(points)]
            healthy, *odds = namer.probabilities(comparison.statistics)
            score = max(score, max(odds) / namer.sure)
            if max(odds) > max(healthy, _RECOGNISED * sum(odds)):
                named[1:] = np.divide(odds, sum(odds))
        # Labels show how large this plant's faults are. What is smaller, and like none of them, may be no fault.
        slight = model.namers and gross <= 1 and 1 < score < max(model.weakest, _BEYOND_DOUBT)
        doubt = _DOUBT if slight and not named.any() else ""
        if doubt or score <= 1:
            if self.opinion.score <= 1:
                self.opinion = Opinion(min(score, 1.0), doubt=doubt)
            return
        found = sorted(departures(family, comparison), key=lambda one: (one.first, -one.size))
        start = comparison.aligned.times[found[0].first, 0] if found else 0.0
        onset = self._dropped + self._samples(np.nan_to_num(start))
        self.opinion = Opinion(score, named, onset, "", gross > 1, self._why(comparison, found))

    def _why(self, comparison: Comparison, found: list[Departure]) -> tuple[tuple[int, float, float], ...]:
        first = {one.column: one for one in reversed(found)}
        columns = list(dict.fromkeys(one.column for one in found))[:_CONTRIBUTIONS]
        family = self._model.family
        return tuple(
            (self._model.columns[j], *measured_and_expected(family, comparison, first[j])) for j in columns
        )
