"""One clock for all the runs of a sequence.

Events tie the runs together: the moves of the commands, the phases that a user names, or ignition and burn-out.
They cut the sequence into segments, and each segment into bins. A run is then a mean and a variance in each bin.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from lumen_id.datasets.internal import Move, burns_in, find_moves, move_tolerance
from lumen_id.diagnosis._sequences._samples import Samples

Source = Literal["commands", "burn", "clock"]
Events = dict[str, list[Move]]  # in seconds, by the command's column or the phase's name
_BINS, _SEGMENT_BINS = 1200, 60  # for a sequence, by duration; and the fewest for a segment with such samples
_CUT_SHORT = 0.8  # of the family's shortest: a shorter segment is not stretched to the end
_TAIL = 0.25  # of a segment, before ignition or burn-out, is timed from that event
_ODD_LENGTH = 2.0  # a segment this many times shorter or longer than usual is no precedent
_TOGETHER = 0.02  # of the sequence: events so close may change places
_OUTER = 0.25  # the quantile of the runs' lengths before the first event and after the last that is compared
_ALIKE = 0.5  # of a command's range: two moves that end further apart are not the same move


class Aligned(NamedTuple):
    """A run on the common clock. Bins that it does not reach hold NaN.

    Attributes:
        mean, variance: Bins by channels.
        times: The seconds after its first sample at which each bin begins and ends.
        lengths: Those of its segments, in seconds. NaN where an event is missing.
        whole: Whether it has the first event and the last.
        dt: Its own sample time.
    """

    mean: np.ndarray
    variance: np.ndarray
    times: np.ndarray
    lengths: np.ndarray
    whole: bool
    dt: float


@dataclass(frozen=True)
class Timeline:
    """The common clock.

    Attributes:
        source: Where the events come from, beside any named phases. ``tolerances`` has the columns that show them.
        dt: The runs' usual sample time.
        events: The typical run's.
        knots: The seconds at which each segment begins, and the last ends.
        shortest, longest: Each segment's length among the runs.
        counts: Each segment's bins.
        rigid: Whether time runs true from each event, as in a transient, so that only the later half of a
            segment is stretched. If not, all of it is, as in a batch that runs at its own pace.
    """

    source: Source
    dt: float
    tolerances: dict[str, float]
    events: Events
    knots: np.ndarray
    shortest: np.ndarray
    longest: np.ndarray
    counts: np.ndarray
    rigid: bool

    @classmethod
    def of(cls, runs: Sequence[Samples], source: Source, columns: Sequence[int] = ()) -> Self | None:
        """The clock of these runs, or None if most of them do not share any such event."""
        tolerances = {
            str(j): float(np.median([move_tolerance(run.values[:, j]) for run in runs])) for j in columns
        }
        found = [_events(run, source, tolerances) for run in runs]
        events = _typical(found)
        if source != "clock" and not events:
            return None
        dt = float(np.median([run.dt for run in runs]))
        inner = np.unique(np.round(np.array(_times(events)) / dt)) * dt
        events = {key: [_on_grid(move, dt) for move in moves] for key, moves in events.items()}
        times = np.array(
            [
                np.r_[0, _matched(events, own, inner), run.duration]
                for own, run in zip(found, runs, strict=True)
            ]
        )
        lengths = np.diff(times)
        outer = np.round(np.nanquantile(lengths[:, [0, -1]], _OUTER if len(inner) else 0.5, axis=0) / dt) * dt
        lead_in = max(outer[0], dt) if len(inner) else 0.0
        knots = np.r_[0, lead_in + inner, lead_in + inner.max(initial=0) + max(outer[1], dt)]
        events = {key: [_on_grid(move, dt, lead_in) for move in moves] for key, moves in events.items()}
        spans = np.diff(knots)
        counts = np.minimum(np.round(spans / dt), np.maximum(_BINS * spans / knots[-1], _SEGMENT_BINS))
        lengths[(lengths < spans / _ODD_LENGTH) | (lengths > spans * _ODD_LENGTH)] = np.nan
        shortest, longest = np.fmin(np.fmin.reduce(lengths), spans), np.fmax(np.fmax.reduce(lengths), spans)
        tolerances = {key: tolerance for key, tolerance in tolerances.items() if key in events}
        return cls(source, dt, tolerances, events, knots, shortest, longest, counts.astype(int), True)

    @property
    def bounds(self) -> np.ndarray:
        """The first bin of each segment, and the number of bins."""
        return np.r_[0, self.counts.cumsum()]

    @property
    def edges(self) -> np.ndarray:
        """The seconds at which each bin begins, and the last ends."""
        return np.interp(np.arange(self.counts.sum() + 1), self.bounds, self.knots)

    @property
    def varied(self) -> bool:
        """Whether the runs differ in the length of a segment, other than the wait before or after a burn."""
        varied = self.longest - self.shortest > 1.5 * np.diff(self.knots) / self.counts
        return bool((varied[1:-1] if self.source == "burn" else varied).any())

    @property
    def tail(self) -> float:
        """The share of a segment that leads up to the next event. A burn dies before it is seen to be out."""
        return _TAIL * (self.source == "burn" and self.rigid)

    @property
    def checkpoints(self) -> list[int]:
        """The knots at which a phase is seen at once to have ended: where a command leaves its hold, and the last."""
        events = self.events.values() if self.source == "commands" else ()
        starts = [move.start for moves in events for move in moves]
        return sorted({*(int(np.abs(self.knots - start).argmin()) for start in starts), len(self.counts)})

    def starts(self, run: Samples) -> np.ndarray:
        """The seconds at which a run reached each knot, or NaN. The last is its end."""
        matched = _matched(self.events, _events(run, self.source, self.tolerances), self.knots[1:-1])
        return np.r_[0, matched, run.duration]

    def last_start(self, starts: np.ndarray) -> float:
        """When the last segment began, given a run's `starts`. NaN if it has not."""
        ahead = self.knots[-2] - self.knots[:-1]
        known = np.flatnonzero(np.isfinite(starts[:-1]) & (ahead <= _TOGETHER * self.knots[-1]))
        known = known[known > 0] if self.events else known
        return float(starts[known[-1]] + ahead[known[-1]]) if len(known) else np.nan

    def align(self, run: Samples) -> Aligned:
        times = self.starts(run)
        starts, ends = self._bin_times(times)
        offset = max(self.dt - run.dt, 0) / 2  # the family's samples stand for the time around them
        first, end = (np.round((side - offset) / run.dt + 1e-6) for side in (starts, ends))
        inside = (first >= 0) & (np.maximum(end, first + 1) <= len(run.values))
        mean, variance = np.full((2, len(first), run.values.shape[1]), np.nan)
        if inside.any():
            mean[inside], variance[inside] = _moments(run.values, first[inside], end[inside])
        edges = np.where(inside, first, np.nan), np.where(inside, np.maximum(end, first + 1), np.nan)
        early = (self.knots[1:] - self.knots[1]) <= _TOGETHER * self.knots[-1]
        whole = bool(np.isfinite(times[1:][early]).any() and np.isfinite(self.last_start(times)))
        return Aligned(mean, variance, run.dt * np.column_stack(edges), np.diff(times), whole, run.dt)

    def _bin_times(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """When each bin begins and ends in a run that reached the knots at these ``times``."""
        edges, last = self.edges, len(self.knots) - 1
        starts, ends = np.full((2, len(edges) - 1), np.nan)
        known = np.flatnonzero(np.isfinite(times))
        for left, right in pairwise(known):
            bins = slice(self.bounds[left], self.bounds[right])
            own = edges[bins.start : bins.stop + 1] - self.knots[left]
            usual, length = own[-1], times[right] - times[left]
            waiting, open_ended = left == 0 and right < last, right == last and right - left > 1
            outer = self.rigid and (left == 0 or right == last)
            head, tail = min(usual, length) * self.rigid / 2, min(usual, length) * self.tail * (right < last)
            within = np.ones(len(own) - 1, bool)
            if outer or open_ended or length < _CUT_SHORT * self.shortest[left:right].sum():
                back = (own[:-1] >= usual - tail) | waiting  # these bins are counted back from the next event
                within = back | (own[1:] <= length - tail + (own[1] - own[0]) / 4)
                sides = [side + (length - usual) * back for side in (own[:-1], own[1:])]
            else:
                own = np.interp(own, [0, head, usual - tail, usual], [0, head, length - tail, length])
                sides = [own[:-1], own[1:]]
            starts[bins], ends[bins] = (np.where(within, times[left] + side, np.nan) for side in sides)
        return starts, ends

    def to_json(self) -> dict[str, Any]:
        events = {key: [list(map(float, move)) for move in moves] for key, moves in self.events.items()}
        plain = {
            key: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in vars(self).items()
        }
        return plain | {"events": events}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        arrays = {key: np.array(stored[key]) for key in ("knots", "shortest", "longest", "counts")}
        events = {key: [Move(*move) for move in moves] for key, moves in stored["events"].items()}
        return cls(**{**stored, **arrays, "events": events})


def _moments(values: np.ndarray, first: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance from each ``first`` sample up to its ``end``, or of that sample alone."""
    first, end = first.astype(int), np.maximum(end, first + 1).astype(int)
    if (end - first == 1).all():
        return values[first], 0 * values[first]
    sizes, cuts = end - first, np.column_stack([first, end]).ravel()
    mean, variance = np.empty((2, len(first), values.shape[1]))
    for j, column in enumerate(values.T):
        column = np.append(column, 0.0)  # so that the last end is an index too
        mean[:, j] = np.add.reduceat(column, cuts)[::2] / sizes
        variance[:, j] = np.add.reduceat(np.square(column, out=column), cuts)[::2] / sizes - mean[:, j] ** 2
    return mean, np.maximum(variance, 0)


def _events(run: Samples, source: Source, tolerances: Mapping[str, float]) -> Events:
    events = {f"phase {name}": [Move(start, start, 0, 1)] for name, start in run.named.items() if start > 0}
    for key, tolerance in tolerances.items():
        values = run.values[:, int(key)]
        if source == "commands":
            moves = find_moves(values, tolerance)
        else:
            burns = burns_in(run.dt * np.arange(len(values)), values, False)
            moves = [
                Move(k, k, side, 1 - side)
                for burn in burns
                for side, k in enumerate(burn)
                if 0 < k < len(values)
            ]
        events[key] = [move._replace(start=move.start * run.dt, end=move.end * run.dt) for move in moves]
    return events


def _pattern(moves: Sequence[Move]) -> tuple[bool, ...]:
    return tuple(bool(move.after > move.before) for move in moves)


def _times(events: Events) -> list[float]:
    return [time for moves in events.values() for move in moves for time in (move.start, move.end)]


def _on_grid(move: Move, dt: float, delay: float = 0.0) -> Move:
    return move._replace(start=round(move.start / dt) * dt + delay, end=round(move.end / dt) * dt + delay)


def _typical(found: Sequence[Events]) -> Events:
    """The events that at least half of the runs share, at their median times after the first of them."""
    usual = {}
    for key in dict.fromkeys(key for events in found for key in events):
        pattern, count = Counter(_pattern(events.get(key, [])) for events in found).most_common(1)[0]
        if pattern and 2 * count >= len(found) and count >= min(len(found), 2):
            usual[key] = pattern
    shared = [{key for key in usual if _pattern(events.get(key, [])) == usual[key]} for events in found]
    keys = max(shared, key=len)
    members = [
        {key: events[key] for key in keys} for events, own in zip(found, shared, strict=True) if own >= keys
    ]
    origins = np.array([[min(_times(events), default=0.0)] * 2 + [0, 0] for events in members])[:, None]
    return {
        key: [
            Move(*move) for move in np.median(np.array([events[key] for events in members]) - origins, axis=0)
        ]
        for key in usual
        if key in keys
    }


def _matched(typical: Events, own: Events, inner: np.ndarray) -> np.ndarray:
    """When a run reached each of the ``inner`` knots. NaN where it did not, or did so out of order."""
    times = np.full(len(inner), np.nan)
    for key, moves in typical.items():
        for usual, move in _paired(moves, own.get(key, [])):
            for knot, time in (usual.start, move.start), (usual.end, move.end):
                index = np.abs(inner - knot).argmin()
                times[index] = np.fmin(times[index], time)
    # Of two events that have changed places, keep the one whose time is nearer to the usual.
    delay = np.abs(times - inner - np.nanmedian(times - inner)) if np.isfinite(times).any() else times
    while len(swapped := np.flatnonzero(np.diff(times[known := np.flatnonzero(np.isfinite(times))]) <= 0)):
        pair = known[swapped[0] : swapped[0] + 2]
        times[pair[delay[pair].argmax()]] = np.nan
    return times


def _paired(usual: Sequence[Move], own: Sequence[Move]) -> list[tuple[Move, Move]]:
    """The moves that correspond, by the alignment of two sequences (Needleman-Wunsch, with free gaps)."""
    if _pattern(usual) == _pattern(own):
        return list(zip(usual, own, strict=True))
    extent = np.ptp([level for move in usual for level in (move.before, move.after)]) or 1.0
    gains, best = np.zeros((2, len(usual) + 1, len(own) + 1))
    for i in reversed(range(len(usual))):
        for j in reversed(range(len(own))):
            if _pattern([usual[i]]) == _pattern([own[j]]):
                gains[i, j] = _ALIKE - abs(usual[i].after - own[j].after) / extent
            best[i, j] = max(best[i + 1, j], best[i, j + 1], best[i + 1, j + 1] + gains[i, j])
    pairs, i, j = [], 0, 0
    while i < len(usual) and j < len(own):
        # Of moves that are much alike, as in a train of pulses, the earliest are paired.
        if gains[i, j] > 0 and best[i + 1, j + 1] + gains[i, j] >= best[i, j] - _ALIKE / 10:
            pairs.append((usual[i], own[j]))
            i, j = i + 1, j + 1
        elif best[i + 1, j] >= best[i, j + 1]:
            i += 1
        else:
            j += 1
    return pairs
