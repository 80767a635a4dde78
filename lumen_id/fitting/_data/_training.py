"""Standardised runs, and the parts of them that a fit searches on and holds out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from lumen_id.datasets.internal import GAP, HELD_OUT, TRAIN, Split, deal, training_spans
from lumen_id.models import Channel, Channels, Ports

FOLDS = 4  # One run in this many is held out. From fewer runs, blocks are.
RACE_FOLDS = 6  # of the cross-validation that scores a candidate
TEST, UNSCORED = RACE_FOLDS, -1  # in place of a fold
_BLOCKS_PER_FOLD, _SHORTEST_BLOCK = (1, 3, 9, 27, 81), 30  # the latter in samples
_MOST_TRAVEL = 0.75  # of an input's total variation, in one fold
_FOLD_ORDER = (2, 1, 3, 0)  # Runs are sorted by length, so the middle folds are the most typical.
_LEAST_HELD, _MOST_HELD = 0.1, 0.45  # of all samples, in a fold of whole runs
_BLOCKS = np.array([[0.35, 0.47], [0.87, 1.0]])  # held out of each run, as fractions of its length
_BLOCK_SHIFTS = (0.0, 0.13, 0.26)  # how much earlier they may lie
_TRAINED_TRAVEL = 0.5  # of each input's total variation: what a split should leave in training
_PIECES = 8  # the fewest that a subset of a long run is made of
_LEAD_IN, _LENGTH_PER_LEAD_IN = 50, 5  # samples that determine a free initial state: up to a fifth of a run


class Signals(NamedTuple):
    """A segment as compiled code takes it, samples by channels. ``part`` marks each TRAIN, HELD_OUT or GAP."""

    inputs: np.ndarray
    outputs: np.ndarray
    part: np.ndarray
    first: int = 0


@dataclass(frozen=True)
class Segment:
    """A run or a piece of one, as standardised float32 arrays, without dead times applied.

    ``index`` is the run's place among those that were given, and ``offset`` where in it the segment begins.
    ``name`` is the run's, and ``start`` the time of its first sample.
    ``fold`` marks, for a race, the fold of the cross-validation that scores each sample, or TEST or UNSCORED.
    ``first`` is the sample that its initial state belongs to. Earlier ones only fill the dead times.
    Single precision halves the memory, and rounds away what a change of units does to the last digits.
    """

    index: int
    inputs: np.ndarray
    outputs: np.ndarray
    part: np.ndarray
    at_rest: bool
    name: str = "run"
    start: float = 0.0
    offset: int = 0
    first: int = 0
    fold: np.ndarray = field(default_factory=lambda: np.empty(0, np.int8))

    def __len__(self) -> int:
        return len(self.part)

    def signals(self, length: int | None = None) -> Signals:
        return Signals(self.inputs[:length], self.outputs[:length], self.part[:length], self.first)

    @property
    def warm_up(self) -> int:
        """How many samples determine a free initial state."""
        return min(len(self) // _LENGTH_PER_LEAD_IN, _LEAD_IN)

    @property
    def lead_in(self) -> int:
        """Where those samples end."""
        return self.first + self.warm_up

    def starting_at(self, first: int) -> Self:
        """This segment with a free initial state at the sample ``first``, and its warm-up in training."""
        moved = replace(self, first=first, at_rest=False, part=self.part.copy())
        moved.part[:first], moved.part[first : moved.lead_in] = GAP, TRAIN
        return moved

    def piece(self, rows: slice) -> Self:
        at_rest, offset = self.at_rest and rows.start == 0, self.offset + rows.start
        arrays = {name: getattr(self, name)[rows] for name in ("inputs", "outputs", "part", "fold")}
        return replace(self, **arrays, at_rest=at_rest, offset=offset, first=max(self.first - rows.start, 0))

    def travel(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Each input's total variation: the sum of its absolute steps, or of those that arrive at ``rows``."""
        steps = np.abs(np.diff(self.inputs, axis=0))
        return (steps if rows is None else steps[rows[1:]]).sum(axis=0, dtype=np.float64)


@dataclass(frozen=True)
class Training:
    """Segments, with the ports that say how they were standardised, and the account of their bad samples."""

    ports: Ports
    segments: tuple[Segment, ...]
    outliers: dict[str, Any] = field(default_factory=dict)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(segment) for segment in self.segments])

    @property
    def samples(self) -> int:
        return sum(map(len, self.segments))

    @property
    def typical_length(self) -> int:
        """The length of the segment that holds the median sample."""
        lengths = np.sort(self.lengths)
        return int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)])

    def with_segments(self, segments: Iterable[Segment]) -> Self:
        return replace(self, segments=tuple(segments))

    def with_parts(self, parts: Iterable[np.ndarray]) -> Self:
        return self.with_segments(replace(s, part=part) for s, part in zip(self.segments, parts, strict=True))

    def with_channels(self, change: Callable[[Channel], Channel]) -> Self:
        """The same data with each input, and then each output, described anew."""
        names = ("commands", "health", "outputs")
        groups: dict[str, Any] = {name: Channels(map(change, getattr(self.ports, name))) for name in names}
        return replace(self, ports=replace(self.ports, **groups))

    def with_delays(self, delays: np.ndarray) -> Self:
        """The same data for a model with these dead times: the inputs', then the outputs'."""
        left = iter(delays.tolist())
        return self.with_channels(lambda channel: replace(channel, delay=next(left)))

    def with_outputs(self, chosen: np.ndarray) -> Self:
        """With only the outputs at these places."""
        ports = replace(self.ports, outputs=Channels(self.ports.outputs[j] for j in chosen))
        segments = (replace(s, outputs=s.outputs.take(chosen, axis=1)) for s in self.segments)
        return replace(self, ports=ports).with_segments(segments)

    def split(self) -> Self:
        """Mark a quarter as held out.

        A lone firing in an idle log must not be part of it. So the first choice is taken that leaves enough
        of each input's total variation in training, or else the one that comes nearest.
        """
        total, best, most = sum(segment.travel() for segment in self.segments), self, -1.0
        for choice in _split_choices(self.lengths):
            marked = self.with_parts(choice.parts())
            seen = sum(segment.travel(segment.part == TRAIN) for segment in marked.segments)
            if (share := np.min((seen + 1e-9) / (total + 1e-9))) > most:
                best, most = marked, share
            if most >= _TRAINED_TRAVEL:
                break
        return best.with_known_past()

    def with_folds(self) -> Self:
        """Lay the training samples end to end, and cut them into the blocks of a cross-validation.

        The held-out samples become its TEST. No lead-in is scored, since a user would have a warm-up there.
        """
        folds = [np.where(s.part == HELD_OUT, TEST, UNSCORED).astype(np.int8) for s in self.segments]
        scored = [(s.part == TRAIN) & (np.arange(len(s)) >= s.lead_in) for s in self.segments]
        counts, pairs = list(map(np.count_nonzero, scored)), zip(self.segments, scored, strict=True)
        steps = [np.abs(np.diff(s.inputs, axis=0, prepend=s.inputs[:1]))[rows] for s, rows in pairs]
        blocks = _fold_labels(np.concatenate(steps))
        for segment, fold, rows, own in zip(
            self.segments, folds, scored, np.split(blocks, np.cumsum(counts)), strict=False
        ):
            fold[rows], fold[: segment.lead_in] = own, UNSCORED
        return self.with_segments(replace(s, fold=fold) for s, fold in zip(self.segments, folds, strict=True))

    @cached_property
    def folds(self) -> np.ndarray:
        """The segments' ``fold`` end to end, with UNSCORED in any gap or lead-in."""
        return np.concatenate(
            [
                np.where((s.part == GAP) | (np.arange(len(s)) < s.lead_in), UNSCORED, s.fold)
                for s in self.segments
            ]
        )

    def with_known_past(self, moving: Sequence[bool] | None = None) -> Self:
        """Start each segment in motion once its dead times hold logged inputs. ``moving`` names further ones."""
        delay, moving = int(self.ports.inputs.delays.max()), moving or [False] * len(self.segments)
        return self.with_segments(
            s if s.at_rest and not free else s.starting_at(max(s.first, min(delay, len(s) // 2)))
            for s, free in zip(self.segments, moving, strict=True)
        )

    def released(self) -> Self:
        """With a free initial state for every segment."""
        return self.with_known_past([True] * len(self.segments))

    def without_held_out(self) -> Self:
        """Each stretch of training samples, as a segment of its own."""
        spans = training_spans(segment.part for segment in self.segments)
        return self.with_segments(self.segments[run].piece(rows) for run, rows in spans)

    def subset(self, limit: int) -> Self:
        """About ``limit`` samples, in pieces that are spread over the data and over each input's moves."""
        if self.samples <= limit:
            return self
        pieces = []
        for segment in self.segments:
            edges = np.linspace(0, len(segment), 1 + math.ceil(len(segment) * _PIECES / limit)).astype(int)
            pieces += [segment.piece(slice(*ends)) for ends in pairwise(edges.tolist())]
        count = round(len(pieces) * limit / self.samples)
        return self.with_segments(pieces[i] for i in _covering(np.array([p.travel() for p in pieces]), count))


def _split_choices(lengths: np.ndarray) -> Iterator[Split]:
    """Ways to hold out a quarter, best first: whole runs if there are enough, and then blocks."""
    for fold in _FOLD_ORDER if len(lengths) >= FOLDS else ():
        held = deal(np.arange(len(lengths)), FOLDS) == fold
        if _LEAST_HELD < lengths[held].sum() / lengths.sum() < _MOST_HELD:
            yield Split.of_runs(lengths, held)
    yield from (Split.of_blocks(lengths, _BLOCKS - shift) for shift in _BLOCK_SHIFTS)


def _fold_labels(steps: np.ndarray) -> np.ndarray:
    """Each sample's fold, given the inputs' absolute ``steps``.

    A fold that held most moves of an input could not be predicted by any model. So the blocks are made shorter, and
    dealt in turn, until that is so for as few inputs as can be.
    """
    count, options = len(steps), []
    for blocks in (n for n in _BLOCKS_PER_FOLD if n == 1 or count >= n * RACE_FOLDS * _SHORTEST_BLOCK):
        labels = np.arange(count) * blocks * RACE_FOLDS // max(count, 1) % RACE_FOLDS
        travel = np.array([steps[labels == fold].sum(axis=0, dtype=np.float64) for fold in range(RACE_FOLDS)])
        options.append((np.sum(travel.max(axis=0) > _MOST_TRAVEL * travel.sum(axis=0)), labels))
    return min(options, key=lambda option: option[0])[1]


def _covering(travels: np.ndarray, count: int) -> list[int]:
    """The first piece, and greedily those that add most to what is covered of each input and of the log.

    A square root makes the first moves of an input worth most, so one that seldom moves is not missed.
    """
    shares, zones = travels / (travels.max(axis=0) + 1e-30), np.arange(len(travels)) * count // len(travels)
    covered, fresh, chosen = shares[0].copy(), (zones > 0).astype(np.float64), [0]
    fresh[0] = -np.inf
    while len(chosen) < count:
        best = int(np.argmax(fresh + np.sum(np.sqrt(covered + shares) - np.sqrt(covered), axis=1)))
        covered += shares[best]
        fresh[zones == zones[best]] = np.minimum(fresh[zones == zones[best]], 0.0)
        fresh[best] = -np.inf
        chosen.append(best)
    return sorted(chosen)
