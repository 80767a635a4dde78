"""What the classifier of labelled faults sees of a sample: the charts' averages, and the signals' own."""

import numpy as np

from lumen_id._compiled import Record, array, finite, jit
from lumen_id.diagnosis._panel._charts import SCATTER, Charts

_SLOW = 2  # the first of the charts that are used, which the scatter follows
_WINDOW = 16.0  # steps
_TINY = 1e-12


def columns(residuals: int, signals: int) -> dict[str, np.ndarray]:
    """The sets of features that a classifier may be given. ``direction`` changes sign with a fault."""
    own = (SCATTER - _SLOW + 1) * residuals + 1
    return {
        "direction": np.arange((SCATTER - _SLOW) * residuals),
        "residuals": np.arange(own),
        "signals": own + np.arange(3 * signals),
        "both": np.arange(own + 3 * signals),
    }


class Features(Record):
    """The charts come as one direction and its size, since a fault's direction says what it is at any size.

    Each signal then gives its moving average, its mean over the run so far, and its mean distance from the first.
    """

    centre: np.ndarray
    scale: np.ndarray
    values: np.ndarray = array("features")
    counts: np.ndarray = array("signals")

    def __init__(self, residuals: int, scaling: np.ndarray) -> None:
        (self.centre, self.scale), signals = np.array(scaling, np.float64, order="C"), scaling.shape[1]
        super().__init__(features=len(columns(residuals, signals)["both"]), signals=signals)


@jit
def describe(features: Features, charts: Charts, row: np.ndarray) -> None:
    values, n, total = features.values, charts.averages.shape[1], _TINY
    for c in range(_SLOW, SCATTER + 1):
        for i in range(n):
            values[(c - _SLOW) * n + i] = ratio = charts.averages[c, i] / charts.seen[c, i]
            total += ratio * ratio
    end = (SCATTER - _SLOW + 1) * n
    for i in range(end):
        values[i] /= np.sqrt(total)
    values[end] = 0.5 * np.log(total)
    for j in range(len(row)):
        value = (row[j] - features.centre[j]) / features.scale[j]
        if finite(value):
            features.counts[j] += 1.0
            place, count = end + 1 + 3 * j, features.counts[j]
            values[place] += (value - values[place]) / min(count, _WINDOW)
            values[place + 1] += (value - values[place + 1]) / count
            values[place + 2] += (abs(value - values[place]) - values[place + 2]) / min(count, 4 * _WINDOW)
