"""Control charts on scaled residuals: exponentially weighted moving averages (EWMA) of each, and of its scatter.

Each chart is tested by itself, and with the others of its detector by their root mean square. An offset that a
residual has had since the run began, and that another day could explain, is taken off before the test.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lumen_id._compiled import Record, array, finite, inline, jit, variable

# Steps that each chart averages over. A step follows from the plant's time scale.
WINDOWS = (1, 4, 16, 64, 16)
SCATTER = len(WINDOWS) - 1  # the chart of a residual's changes from step to step. The others are of its mean
START_CHART = 2  # over whose window a run's first offsets are measured
_HARMLESS = 0.5  # of the slowest chart's level: so much of an offset is left on
_OFFSET_MARGIN = 1.5  # on the offset that the sensors' explain, since the detectors are not linear
_GONE = 0.35  # the share of a large slow average below which a quicker one shows that the fault has ended


@dataclass(frozen=True, kw_only=True, eq=False)
class ChartLimits:
    """Arrays are by chart and residual, unless they say otherwise.

    Attributes:
        detectors: For each residual, the number of its detector.
        spread: By residual and term of the envelope, the weights that give the residual's healthy size.
        usual_scatter: For each residual.
        clips: The most that one sample counts, so that an outlier is soon forgotten.
        seen: The levels that the healthy data support if they show the whole scatter between runs.
        limits: Those that allow for how little of it they may show.
        joint: By chart and detector, the limit on the root mean square of its averages over their limits.
        offsets: By steady sensor and residual: the gains from a run's first residuals to that sensor's offset, as
            a share of the largest that another day explains, and what the largest does to the residuals.
    """

    detectors: np.ndarray
    spread: np.ndarray
    usual_scatter: np.ndarray
    clips: np.ndarray
    seen: np.ndarray
    limits: np.ndarray
    joint: np.ndarray
    offsets: np.ndarray

    def suit(self, detectors: Sequence[int], terms: int) -> bool:
        """Whether they are for so many residuals of each detector. Compiled code checks no index."""
        n, charts = sum(detectors), len(WINDOWS)
        return (
            self.detectors.tolist() == np.repeat(np.arange(len(detectors)), detectors).tolist()
            and (self.spread.shape, self.usual_scatter.shape) == ((n, terms), (n,))
            and (self.offsets.ndim, self.offsets.shape[::2]) == (3, (2, n))
            and self.clips.shape == self.seen.shape == self.limits.shape == (charts, n)
            and self.joint.shape == (charts, len(detectors))
        )


class Charts(Record):
    detectors: np.ndarray
    spread: np.ndarray
    usual_scatter: np.ndarray
    clips: np.ndarray
    seen: np.ndarray
    limits: np.ndarray
    joint: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray  # of each detector's residuals
    averages: np.ndarray = array(len(WINDOWS), "residuals")
    tested: np.ndarray = array(len(WINDOWS), "residuals")  # the same without the run's offsets
    first_mean: np.ndarray = array("residuals")
    first_count: np.ndarray = array("residuals")
    age: int = variable(0)
    offset: np.ndarray = array("residuals")  # of this run
    last: np.ndarray = array("residuals", initial=np.nan)
    squares: np.ndarray = array("detectors")
    score: float = variable(0.0)  # the largest statistic over its limit
    doubt: float = variable(0.0)  # the largest average over what was seen
    chart: int = variable(0)  # that gives the score

    def __init__(self, limits: ChartLimits) -> None:
        super().__init__(residuals=len(limits.detectors), detectors=limits.joint.shape[1])
        vars(self).update({name: np.array(a, np.float64, order="C") for name, a in vars(limits).items()})
        self.detectors = np.array(limits.detectors, np.int64)
        self.counts = np.bincount(self.detectors).astype(np.float64)


@inline
def _find_offsets(charts: Charts) -> None:
    """The means of a run's first residuals, as far as offsets of the steady sensors explain them."""
    means, offset, gains, effects = charts.first_mean, charts.offset, charts.offsets[0], charts.offsets[1]
    for i in range(len(means)):
        offset[i] = 0.0
        if finite(charts.last[i]):
            charts.first_count[i] += 1.0
            means[i] += (charts.last[i] - means[i]) / charts.first_count[i]
    for sensor in range(len(gains)):
        share = 0.0
        for i in range(len(means)):
            share += gains[sensor, i] * means[i]
        for i in range(len(means)):
            offset[i] += min(max(share, -1.0), 1.0) * effects[sensor, i]
    for i in range(len(means)):
        beyond = max(abs(means[i]) - _HARMLESS * charts.seen[SCATTER - 1, i], 0.0)
        offset[i] = np.sign(means[i]) * min(beyond, _OFFSET_MARGIN * abs(offset[i]))


@inline
def _average(charts: Charts, residuals: np.ndarray, terms: np.ndarray) -> None:
    averages = charts.averages
    for i in range(len(residuals)):
        size = 0.0
        for t in range(len(terms)):
            size += charts.spread[i, t] * terms[t]
        value = residuals[i] / size
        if not finite(value):
            continue
        change, charts.last[i] = abs(value - charts.last[i]) - charts.usual_scatter[i], value
        for c in range(len(WINDOWS)):
            new, most = change if c == SCATTER else value, charts.clips[c, i]
            most += abs(charts.offset[i]) * (c != SCATTER)
            if finite(new):
                averages[c, i] += (min(max(new, -most), most) - averages[c, i]) / WINDOWS[c]
        for c in range(2, SCATTER):
            slow = averages[c, i]
            if abs(slow) > charts.limits[c - 1, i] and averages[c - 1, i] / slow < _GONE:
                for slower in range(c, SCATTER):
                    averages[slower, i] *= max(averages[c - 1, i] / slow, 0.0) * _GONE


@jit
def update(charts: Charts, residuals: np.ndarray, terms: np.ndarray) -> float:
    """Take in a sample's residuals and its terms of the envelope, and return the score."""
    _average(charts, residuals, terms)
    if charts.age < WINDOWS[START_CHART]:
        charts.age += 1
        _find_offsets(charts)
    charts.score = charts.doubt = 0.0
    for c in range(len(WINDOWS)):
        charts.squares.fill(0.0)
        largest = 0.0
        for i in range(len(residuals)):
            # The offset may pass, as a start in motion does. So anything between it and 0 is as good as 0.
            average, offset = charts.averages[c, i], charts.offset[i]
            if c == SCATTER:
                average, offset = max(average, 0.0), 0.0
            charts.tested[c, i] = average - min(max(average, min(offset, 0.0)), max(offset, 0.0))
            charts.doubt = max(charts.doubt, abs(average) / charts.seen[c, i])
            ratio = abs(charts.tested[c, i]) / charts.limits[c, i]
            charts.squares[charts.detectors[i]] += ratio * ratio
            largest = max(largest, ratio)
        for d in range(len(charts.squares)):
            largest = max(largest, np.sqrt(charts.squares[d] / charts.counts[d]) / charts.joint[c, d])
        if largest > charts.score:
            charts.score, charts.chart = largest, c
    return charts.score


@jit
def _trace(charts: Charts, residuals: np.ndarray, terms: np.ndarray, averages: np.ndarray) -> None:
    for k in range(len(residuals)):
        _average(charts, residuals[k], terms[k])
        for c in range(len(WINDOWS)):
            for i in range(residuals.shape[1]):
                averages[k, c, i] = charts.averages[c, i]


def trace(limits: ChartLimits, residuals: Sequence[np.ndarray], terms: Sequence[np.ndarray]) -> np.ndarray:
    """The averages over these runs, end to end: samples by charts by residuals."""
    charts, first = Charts(limits), 0
    averages = np.empty((sum(map(len, residuals)), *charts.averages.shape), np.float32)
    for values, own in zip(residuals, terms, strict=True):
        charts.clear()
        _trace(charts, np.ascontiguousarray(values), own, averages[first : first + len(values)])
        first += len(values)
    return averages


@jit
def _score_all(charts: Charts, residuals: np.ndarray, terms: np.ndarray, found: np.ndarray) -> None:
    for k in range(len(residuals)):
        found[k] = update(charts, residuals[k], terms[k])


def scores(limits: ChartLimits, residuals: Sequence[np.ndarray], terms: Sequence[np.ndarray]) -> np.ndarray:
    """The scores over these runs, end to end."""
    charts, found = Charts(limits), [np.empty(len(values)) for values in residuals]
    for values, own, run in zip(residuals, terms, found, strict=True):
        charts.clear()
        _score_all(charts, np.ascontiguousarray(values), own, run)
    return np.concatenate(found)
