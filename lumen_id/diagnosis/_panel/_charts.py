"""Control charts on scaled residuals: exponentially weighted moving averages (EWMA) of each, and of its scatter.

Each chart is tested by itself, and with the others of its detector by their root mean square.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lumen_id._compiled import Record, array, finite, inline, jit, variable

WINDOWS = (
    1,
    4,
    16,
    64,
    16,
)  # steps that each chart averages over. A step follows from the plant's time scale
SCATTER = (
    len(WINDOWS) - 1
)  # the chart of how much a residual changes from step to step. The others are of its mean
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
    """

    detectors: np.ndarray
    spread: np.ndarray
    usual_scatter: np.ndarray
    clips: np.ndarray
    seen: np.ndarray
    limits: np.ndarray
    joint: np.ndarray

    def suit(self, detectors: Sequence[int], terms: int) -> bool:
        """Whether they are for so many residuals of each detector. Compiled code checks no index."""
        n, charts = sum(detectors), len(WINDOWS)
        return (
            self.detectors.tolist() == np.repeat(np.arange(len(detectors)), detectors).tolist()
            and (self.spread.shape, self.usual_scatter.shape) == ((n, terms), (n,))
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
    counts: np.ndarray  # of each detector's residuals
    averages: np.ndarray = array(len(WINDOWS), "residuals")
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
            new = change if c == SCATTER else value
            if finite(new):
                averages[c, i] += (
                    min(max(new, -charts.clips[c, i]), charts.clips[c, i]) - averages[c, i]
                ) / WINDOWS[c]
        for c in range(2, SCATTER):
            slow = averages[c, i]
            if abs(slow) > charts.limits[c - 1, i] and averages[c - 1, i] / slow < _GONE:
                for slower in range(c, SCATTER):
                    averages[slower, i] *= max(averages[c - 1, i] / slow, 0.0) * _GONE


@jit
def update(charts: Charts, residuals: np.ndarray, terms: np.ndarray) -> float:
    """Take in a sample's residuals and its terms of the envelope, and return the score."""
    _average(charts, residuals, terms)
    charts.score = charts.doubt = 0.0
    for c in range(len(WINDOWS)):
        charts.squares.fill(0.0)
        largest = 0.0
        for i in range(len(residuals)):
            size = max(charts.averages[c, i], 0.0) if c == SCATTER else abs(charts.averages[c, i])
            ratio, charts.doubt = size / charts.limits[c, i], max(charts.doubt, size / charts.seen[c, i])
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
