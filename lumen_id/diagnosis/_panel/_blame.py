"""Which sensor the charts point to: their averages, matched with the signatures of the injected faults."""

import numpy as np

from lumen_id._compiled import Record, array, jit
from lumen_id.diagnosis._panel._charts import SCATTER, Charts
from lumen_id.diagnosis._panel._panel import Panel

# A fault's probability falls with the share of the charts' squares that its signature leaves unexplained. An
# unknown fault counts as leaving the first share, and the probability falls by a factor of e with each second.
_UNEXPLAINED, _TOLERANCE = 0.35, 0.04
_TINY = 1e-300


class Blame(Record):
    """``probabilities`` are for a bias of each sensor and last for any other fault. ``sizes`` are in its unit."""

    signatures: np.ndarray
    causes: np.ndarray
    probabilities: np.ndarray = array("causes")
    sizes: np.ndarray = array("causes")
    unexplained: np.ndarray = array("causes")

    def __init__(self, panel: Panel) -> None:
        super().__init__(causes=len(panel.signals.outputs) + 1)
        self.signatures, self.causes = (
            np.array(panel.signatures, np.float64, order="C"),
            panel.causes.astype(np.int64),
        )


@jit
def match(blame: Blame, charts: Charts) -> None:
    """Fill in ``blame`` from the chart that gives the score."""
    unexplained, seen, limits = blame.unexplained, charts.tested[charts.chart], charts.limits[charts.chart]
    unexplained.fill(1.0)
    blame.sizes.fill(np.nan)
    unexplained[-1] = _UNEXPLAINED
    for fault in range(len(blame.causes) if charts.chart != SCATTER else 0):
        shared, own, total, cause = 0.0, _TINY, 0.0, blame.causes[fault]
        for i in range(len(seen)):
            expected, found = blame.signatures[fault, i] / limits[i], seen[i] / limits[i]
            shared += expected * found
            own += expected**2
            total += found**2
        left = 1.0 - shared**2 / (own * total + _TINY)
        if left < unexplained[cause]:
            unexplained[cause], blame.sizes[cause] = left, shared / own
    least, total = unexplained.min(), 0.0
    for cause in range(len(unexplained)):
        blame.probabilities[cause] = np.exp((least - unexplained[cause]) / _TOLERANCE)
        total += blame.probabilities[cause]
    for cause in range(len(unexplained)):
        blame.probabilities[cause] /= total
