"""The conditions that the healthy data covered. They are of the inputs alone, since a fault moves the sensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from lumen_id._compiled import Record, array, finite, inline, jit, variable
from lumen_id._files import Packed
from lumen_id.datasets.internal import stretches_of
from lumen_id.diagnosis._prototypes import farthest_points

_PROTOTYPES = 256
# Farthest points also mark where the plant only passed through. Where it stayed is shown by the distance to the
# so-manieth nearest of a sample in time, beyond what this share of the healthy samples have.
_SAMPLE, _NEIGHBOURS, _DENSE = 200, 5, 0.75
# The plant is between the operating points of the healthy data if it stays this many times that far from them, and
# at least so many scales, for this many times as long as a healthy run did, and some steps more.
_APART, _LEAST_APART, _LONGER, _BRIEFLY = 3.0, 0.15, 1.5, 4
# Of an input's size. One that moved less, as ambient pressure in a day, is measured in this.
_RESOLUTION = 0.03
_MARGIN = 0.5  # scales beyond its range, from which an input is outside
_FURTHEST = 100.0  # scales, for an input that was always 0
# The distance from the nearest prototype that is still inside, as the root mean square in scales: a margin on
# what held-out runs reach, within these bounds.
_REACH_QUANTILE, _REACH_MARGIN, _LEAST_REACH, _MOST_REACH = 0.999, 1.25, 0.3, 0.5
_ACTIVITY_WEIGHTS = (0.4, 0.05)  # of a new sample, in the averages that the inputs' movement is measured from
_WAKE, _LONGEST_WAKE = 2, 128  # steps that count as outside after a return: for each step away, and at most
# The first of the terms. Those for each input's position come last.
CONSTANT, NOVELTY, SPARSITY, ACTIVITY = range(4)
_POSITIONS = ACTIVITY + len(_ACTIVITY_WEIGHTS)
_CENTRE, _SCALE, _LOW, _HIGH = range(4)


@dataclass(frozen=True, eq=False)
class Envelope:
    """``ranges`` has each input's centre and scale, and its lowest and highest value in those terms."""

    ranges: np.ndarray
    prototypes: np.ndarray
    sample: np.ndarray
    dense: float = 0.0
    passage: int = 0  # the most steps for which the plant may be apart from the `sample`
    reach: float = _LEAST_REACH
    usual: float = 0.0  # the median held-out novelty. Nothing shows that residuals shrink any nearer

    @classmethod
    def around(cls, inputs: np.ndarray) -> Self:
        known = np.ma.masked_invalid(inputs)
        if not inputs.size:
            return cls(np.empty((_HIGH + 1, 0)), np.empty((0, 1)), np.empty((0, 1)))
        centre = known.mean(axis=0).filled(0.0)
        scale = np.maximum(known.std(axis=0).filled(0.0), _RESOLUTION * np.abs(centre) + 1e-100)
        points = ((known - centre) / scale).filled(0.0)
        ranges = np.array([centre, scale, points.min(axis=0), points.max(axis=0)])
        sample = points[np.linspace(0, len(points) - 1, _SAMPLE).astype(int)]
        distances = np.sort(np.sqrt(np.mean((sample[:, None] - sample) ** 2, axis=2)))[:, _NEIGHBOURS]
        envelope = cls(
            ranges, farthest_points(points, _PROTOTYPES), sample.T, float(np.quantile(distances, _DENSE))
        )
        (terms,) = envelope.terms([inputs])
        longest = np.diff(stretches_of(terms[:, SPARSITY] > envelope.apart)).max(initial=0)
        return replace(envelope, passage=int(_LONGER * longest) + _BRIEFLY)

    @property
    def apart(self) -> float:
        return max(_APART * self.dense, _LEAST_APART)

    @property
    def n_terms(self) -> int:
        return _POSITIONS + 2 * self.ranges.shape[1]

    def pack(self) -> Packed:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return {name: value for name, value in vars(self).items() if name not in arrays}, arrays

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, Any], inputs: int) -> Self:
        envelope = cls(**header, **arrays)
        if envelope.ranges.shape != (_HIGH + 1, inputs) or not all(
            len(points) == inputs and points.shape[1] for points in (envelope.prototypes, envelope.sample)
        ):
            raise ValueError("its envelope does not match its inputs")
        return envelope

    def within(self, training: np.ndarray) -> Self:
        """The same scaling, around the ``training`` inputs alone."""
        points = np.nan_to_num((training - self.ranges[_CENTRE]) / self.ranges[_SCALE])
        return replace(self, prototypes=farthest_points(points, _PROTOTYPES)) if points.size else self

    def reaching(self, novelty: np.ndarray) -> Self:
        """With the reach that this ``novelty`` of held-out samples shows."""
        reach = np.clip(_REACH_MARGIN * np.quantile(novelty, _REACH_QUANTILE), _LEAST_REACH, _MOST_REACH)
        return replace(self, reach=float(reach), usual=float(np.median(novelty)))

    def covers(self, terms: np.ndarray) -> np.ndarray:
        """Whether the samples of a run with these terms are within its reach, and past any wake."""
        moves = np.where(terms[:, NOVELTY] > self.reach, _WAKE, -1).tolist()
        wakes = accumulate(moves, lambda wake, move: min(max(wake + move, 0), _LONGEST_WAKE), initial=0)
        return np.array(list(wakes))[1:] == 0

    def terms(self, runs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`Position.terms` at each sample of these runs, whose first columns are the inputs."""
        position, found = Position(self), [np.empty((len(run), self.n_terms)) for run in runs]
        for run, terms in zip(runs, found, strict=True):
            position.clear()
            _trace(position, np.ascontiguousarray(run), terms)
        return found


class Position(Record):
    """Where a run is, in the envelope."""

    ranges: np.ndarray
    prototypes: np.ndarray
    sample: np.ndarray
    dense: float
    apart: float
    passage: int
    reach: float
    usual: float
    # What the size of a healthy residual may depend on, none of it negative: a constant, the distance from the
    # healthy data and from where they dwelt, how much the inputs move,
    # and how far each is from either end of its range.
    terms: np.ndarray = array("terms")
    outside: int = variable(0)  # steps for which the plant will count as outside
    away: int = variable(0)  # steps in a row that were apart from where the healthy plant dwelt
    between: bool = variable(False)  # whether it is outside for that reason alone
    # Whether it is only on its way: within each input's range, and not staying apart from the healthy data.
    passing: bool = variable(True)
    excess: float = variable(0.0)  # how far outside it is, in scales
    furthest: int = variable(0)  # the input that is most to blame
    seen: np.ndarray = array("inputs", dtype=np.bool_)
    point: np.ndarray = array("inputs")
    averages: np.ndarray = array(len(_ACTIVITY_WEIGHTS), "inputs")
    distances: np.ndarray = array("prototypes")
    to_sample: np.ndarray = array("sample")
    least: np.ndarray = array(_NEIGHBOURS)

    def __init__(self, envelope: Envelope) -> None:
        inputs, prototypes = envelope.prototypes.shape
        super().__init__(
            terms=envelope.n_terms, inputs=inputs, prototypes=prototypes, sample=envelope.sample.shape[1]
        )
        self.sample, self.dense = np.array(envelope.sample, np.float64, order="C"), envelope.dense
        self.ranges = np.array(envelope.ranges, np.float64, order="C")
        self.prototypes, self.reach = np.array(envelope.prototypes, np.float64, order="C"), envelope.reach
        self.usual, self.apart, self.passage = envelope.usual, envelope.apart, envelope.passage

    def leave(self, excess: float) -> None:
        """Count the last sample as this far outside, for a reason that the inputs do not show."""
        self.excess = max(excess, self.excess * (self.outside > 0))
        self.outside, self.between, self.passing = min(self.outside + 1 + _WAKE, _LONGEST_WAKE), False, False


def beyond_constant(value: float, healthy: float) -> float:
    """How many scales outside an input is that was constant in the healthy data. If it is missing, none."""
    excess = abs(value - healthy) / (_RESOLUTION * abs(healthy) + 1e-100) - _MARGIN
    return min(excess, _FURTHEST) if excess > 0 else 0.0


@jit
def _last_of_least(values: np.ndarray, least: np.ndarray) -> float:
    least.fill(np.inf)
    for value in values:
        if value < least[-1]:
            place = len(least) - 1
            while place and value < least[place - 1]:
                least[place], place = least[place - 1], place - 1
            least[place] = value
    return least[-1]


@inline
def locate(position: Position, row: np.ndarray) -> None:
    """Take in a sample. A missing input is held."""
    ranges, point, terms, distances = position.ranges, position.point, position.terms, position.distances
    p, beyond = len(point), 0.0
    terms.fill(0.0)
    distances.fill(0.0)
    position.to_sample.fill(0.0)
    for i in range(p):
        if finite(row[i]):
            point[i] = (row[i] - ranges[_CENTRE, i]) / ranges[_SCALE, i]
        for a in range(len(_ACTIVITY_WEIGHTS)):
            move = point[i] - position.averages[a, i]
            terms[ACTIVITY + a] += abs(move) / p * position.seen[i]
            position.averages[a, i] += move * (_ACTIVITY_WEIGHTS[a] if position.seen[i] else 1.0)
        position.seen[i] |= finite(row[i])
        above, below = point[i] - ranges[_LOW, i], ranges[_HIGH, i] - point[i]
        terms[_POSITIONS + 2 * i] = min(max(above, 0.0), above + below)
        terms[_POSITIONS + 2 * i + 1] = min(max(below, 0.0), above + below)
        beyond = max(beyond, -above, -below)
        # What an input does far beyond its range, the healthy data cannot show. Only the range tests that.
        near = min(max(point[i], ranges[_LOW, i] - above - below), ranges[_HIGH, i] + above + below)
        for k in range(len(distances)):
            distances[k] += (near - position.prototypes[i, k]) ** 2
        for k in range(len(position.to_sample)):
            position.to_sample[k] += (near - position.sample[i, k]) ** 2
    if p:
        terms[SPARSITY] = max(
            np.sqrt(_last_of_least(position.to_sample, position.least) / p) - position.dense, 0.0
        )
    nearest, largest = distances.argmin(), -1.0
    novelty = np.sqrt(distances[nearest] / max(p, 1))
    terms[CONSTANT], terms[NOVELTY] = 1.0, max(novelty, position.usual)
    excess = max(beyond - _MARGIN, novelty - position.reach)
    position.away = position.away + 1 if terms[SPARSITY] > position.apart else 0
    position.passing = beyond <= _MARGIN and position.away <= position.passage
    if excess > 0.0 or position.away > position.passage:
        position.outside, position.excess = min(position.outside + _WAKE, _LONGEST_WAKE), max(excess, 0.0)
        position.between = excess <= 0.0
        for i in range(p):
            if abs(point[i] - position.prototypes[i, nearest]) > largest:
                largest, position.furthest = abs(point[i] - position.prototypes[i, nearest]), i
    else:
        position.outside = max(position.outside - 1, 0)


@jit
def _trace(position: Position, rows: np.ndarray, terms: np.ndarray) -> None:
    for k in range(len(rows)):
        locate(position, rows[k])
        for i in range(len(position.terms)):
            terms[k, i] = position.terms[i]


@jit
def step(position: Position, row: np.ndarray) -> int:
    locate(position, row)
    return position.outside
