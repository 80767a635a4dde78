"""Standardised runs, and the parts of them that a fit searches on and holds out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from lumen_id.datasets.internal import stretches_of
from lumen_id.fitting._optimiser._passes import GAP, HELD_OUT, TRAIN, Signals
from lumen_id.models import Channels, Ports

_PIECES = 8  # the fewest that a subset of a long run is made of
_ABSORBED = 10  # samples of dead time whose unknown inputs a free initial state stands in for


@dataclass(frozen=True)
class Record:
    """One run as standardised float32 arrays, samples by channels, without dead times applied.

    ``index`` is its place among the runs as they were given, and ``offset`` where in that run it begins.
    ``name`` is the run's, and ``start`` the time of its first sample.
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

    def __len__(self) -> int:
        return len(self.part)

    def signals(self, length: int | None = None) -> Signals:
        return Signals(self.inputs[:length], self.outputs[:length], self.part[:length])

    def delayed_inputs(self, ports: Ports, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The inputs as the model feels them, in double precision."""
        rows = (np.arange(start, len(self) if stop is None else stop)[:, None] - ports.inputs.delays).clip(0)
        return np.take_along_axis(self.inputs, rows, axis=0).astype(np.float64)

    def released(self) -> Self:
        """This record with a free initial state, and its first samples in training to set that."""
        part = self.part.copy()
        part[: min(len(self) // 5, 50)] = TRAIN
        return replace(self, at_rest=False, part=part)

    def piece(self, start: int, stop: int) -> Self:
        inputs, outputs, part = (array[start:stop] for array in self.signals())
        at_rest = self.at_rest and start == 0
        return replace(
            self, inputs=inputs, outputs=outputs, part=part, at_rest=at_rest, offset=self.offset + start
        )

    def travel(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The sum of each input's absolute steps, or of those that arrive at ``rows``."""
        steps = np.abs(np.diff(self.inputs, axis=0))
        return (steps if rows is None else steps[rows[1:]]).sum(axis=0, dtype=np.float64)


@dataclass(frozen=True)
class Training:
    """Records, with the ports that say how they were standardised, and the account of their bad samples."""

    ports: Ports
    records: tuple[Record, ...]
    outliers: dict[str, Any] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return sum(map(len, self.records))

    def with_delays(self, delays: np.ndarray) -> Self:
        """The same data for a model with these dead times: the inputs', then the outputs'."""
        ports, left = self.ports, iter(delays.tolist())
        commands, health, outputs = (
            Channels([replace(channel, delay=next(left)) for channel in group])
            for group in (ports.commands, ports.health, ports.outputs)
        )
        return replace(self, ports=replace(ports, commands=commands, health=health, outputs=outputs))

    def split(self) -> Self:
        """Mark a quarter as held out: whole runs, or from fewer than four, blocks with a gap on each side.

        A lone firing in an idle log must not be among them. So the first choice is taken that leaves half
        of each input's travel in training, or else the one that comes nearest.
        """
        total, best, most = sum(record.travel() for record in self.records), [], -1.0
        for parts in _held_out_choices(np.array([len(record) for record in self.records])):
            seen = sum(record.travel(part == TRAIN) for record, part in zip(self.records, parts, strict=True))
            if (share := np.min((seen + 1e-9) / (total + 1e-9))) > most:
                best, most = parts, share
            if most >= 0.5:
                break
        marked = (replace(record, part=part) for record, part in zip(self.records, best, strict=True))
        return replace(
            self, records=tuple(r if r.at_rest else r.released() for r in marked)
        ).with_known_past()

    def with_known_past(self) -> Self:
        """Without the first samples of each record in motion, which answer inputs from before it began."""
        delay, records = int(self.ports.inputs.delays.max()), list(self.records)
        for i, record in enumerate(records if delay > _ABSORBED else ()):
            if not record.at_rest:
                records[i] = replace(record, part=record.part.copy())
                records[i].part[: min(delay, len(record) // 2)] = GAP
        return replace(self, records=tuple(records))

    def without_held_out(self) -> Self:
        """Each stretch of training samples, as a record of its own."""
        spans = (
            (record, span) for record in self.records for span in stretches_of(record.part == TRAIN).tolist()
        )
        return replace(self, records=tuple(record.piece(*span) for record, span in spans))

    def subset(self, limit: int) -> Self:
        """About ``limit`` samples, in pieces that are spread over the data and over each input's moves."""
        if self.samples <= limit:
            return self
        pieces = []
        for record in self.records:
            edges = np.linspace(0, len(record), 1 + math.ceil(len(record) * _PIECES / limit)).astype(int)
            pieces += [record.piece(*span) for span in pairwise(edges.tolist())]
        count = round(len(pieces) * limit / self.samples)
        chosen = _covering(np.array([piece.travel() for piece in pieces]), count)
        return replace(self, records=tuple(pieces[i] for i in chosen))


def _held_out_choices(lengths: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Ways to mark each sample of runs of these lengths as TRAIN, HELD_OUT or GAP, best first."""
    for fold in (2, 1, 3, 0) if len(lengths) >= 4 else ():
        if 0.1 < lengths[fold::4].sum() / lengths.sum() < 0.45:
            yield [np.full(n, HELD_OUT if i % 4 == fold else TRAIN, np.int8) for i, n in enumerate(lengths)]
    for earlier in (0.0, 0.13, 0.26):
        parts = [np.full(n, TRAIN, np.int8) for n in lengths]
        for n, part in zip(lengths, parts, strict=True):
            gap = min(n // 50, 100)
            for start, stop in (np.array([[0.35, 0.47], [0.87, 1.0]]) - earlier) * n:
                part[int(start) - gap : int(stop) + gap] = GAP
                part[int(start) : int(stop)] = HELD_OUT
        yield parts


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
