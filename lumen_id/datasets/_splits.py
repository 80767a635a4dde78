"""Held-out data: whole runs or blocks with a gap, alone or as the folds of a cross-validation.

Everything here works on the runs' lengths and on ranges of indices, so it serves arrays and datasets alike.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.datasets._run import stretches_of

TRAIN, HELD_OUT, GAP = 0, 1, 2  # the parts of a split
_LENGTH_PER_GAP, _LONGEST_GAP = 50, 100  # samples; a gap outlasts most correlation and costs 2 % of a run
_DOMINANT = 0.6  # of all samples: with a run this long, folds of whole runs would be too uneven

Lengths = Sequence[int] | np.ndarray


def usual_gap(length: int) -> int:
    """The samples to leave out on each side of a held-out block, in a run of this length."""
    return min(length // _LENGTH_PER_GAP, _LONGEST_GAP)


class Span(NamedTuple):
    """Consecutive samples of one run."""

    run: int
    rows: slice


@dataclass(frozen=True)
class Split:
    """The spans that are held out of some runs. ``gap`` gives, for a run's length, the unused samples beside each."""

    lengths: Lengths
    held_out: Sequence[Span]
    gap: Callable[[int], int] = usual_gap

    @classmethod
    def of_runs(cls, lengths: Lengths, held: ArrayLike) -> Self:
        """Hold out the whole runs where ``held`` is true."""
        return cls(lengths, [Span(int(run), slice(0, int(lengths[run]))) for run in np.flatnonzero(held)])

    @classmethod
    def of_blocks(
        cls, lengths: Lengths, blocks: Iterable[Sequence[float]], gap: Callable[[int], int] = usual_gap
    ) -> Self:
        """Hold out the same ``blocks`` of every run, each a start and a stop as fractions of its length."""
        spans = [
            Span(run, slice(int(start * length), int(stop * length)))
            for start, stop in blocks
            for run, length in enumerate(lengths)
        ]
        return cls(lengths, spans, gap)

    def parts(self) -> list[np.ndarray]:
        """For each run, whether each sample is TRAIN, HELD_OUT or GAP."""
        parts = [np.full(length, TRAIN, np.int8) for length in self.lengths]
        for run, rows in self.held_out:
            gap = self.gap(len(parts[run]))
            parts[run][max(rows.start - gap, 0) : rows.stop + gap] = GAP
        for run, rows in self.held_out:
            parts[run][rows] = HELD_OUT
        return parts

    @property
    def training(self) -> list[Span]:
        return training_spans(self.parts())


def training_spans(parts: Iterable[np.ndarray]) -> list[Span]:
    """Each unbroken stretch of TRAIN in these runs."""
    return [
        Span(run, slice(*ends))
        for run, part in enumerate(parts)
        for ends in stretches_of(part == TRAIN).tolist()
    ]


def deal(keys: ArrayLike, count: int) -> np.ndarray:
    """Each item's fold, when they are dealt out in the order of their ``keys``. Equal keys stratify the folds."""
    return np.argsort(np.argsort(keys, kind="stable")) % count


def folds(
    lengths: Lengths, count: int, *, groups: ArrayLike | None = None, gap: Callable[[int], int] = usual_gap
) -> list[Split]:
    """A k-fold cross-validation: of whole runs, balanced by length, or from too few, of one block in each run.

    Runs with the same entry in ``groups`` stay together, and count as one run.
    """
    group_of = np.arange(len(lengths)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(group_of, lengths)
    if len(sizes) < count or sizes.max() >= _DOMINANT * sizes.sum():
        edges = np.outer(np.arange(count + 1), lengths) // count
        return [
            Split(
                lengths,
                [Span(run, slice(*ends)) for run, ends in enumerate(edges[i : i + 2].T.tolist())],
                gap,
            )
            for i in range(count)
        ]
    fold_of, totals = np.empty(len(sizes), int), np.zeros(count)
    for group in np.argsort(-sizes, kind="stable"):  # the longest first, each to the emptiest fold
        fold_of[group] = totals.argmin()
        totals[fold_of[group]] += sizes[group]
    return [Split.of_runs(lengths, fold_of[group_of] == fold) for fold in range(count)]


def interleaved_folds(lengths: Lengths, count: int, block: int) -> list[Split]:
    """The runs end to end, cut into blocks of ``block`` samples that are dealt to the folds in turn, with no gap."""
    spans, first = [list[Span]() for _ in range(count)], 0
    for run, length in enumerate(map(int, lengths)):
        for start in range(-(first % block), length, block):
            rows = slice(max(start, 0), min(start + block, length))
            spans[(first + start) // block % count].append(Span(run, rows))
        first += length
    return [Split(lengths, held_out, lambda _: 0) for held_out in spans]
