"""What is taken off a drifting sensor beyond its healthy range, so that it is tested on its quicker changes."""

import numpy as np

from lumen_id._compiled import Record, array, finite, jit, variable
from lumen_id.diagnosis._panel._panel import FURTHEST, HIGH, LOW, RATE, Panel

_FAR = 1.0  # standard deviations beyond its range, from which a drifting sensor's level says nothing


class Tares(Record):
    drifts: np.ndarray
    scaling: np.ndarray  # of the sensors
    far: int = variable(-1)  # a sensor that has drifted far
    amounts: np.ndarray = array("sensors")
    seen: np.ndarray = array("sensors", dtype=np.bool_)
    rows: np.ndarray = array(1, "signals")  # the last sample less the amounts

    def __init__(self, panel: Panel) -> None:
        p, m = len(panel.signals.inputs), len(panel.signals.outputs)
        super().__init__(sensors=m, signals=p + m)
        self.drifts, self.scaling = (
            np.array(a, np.float64, order="C") for a in (panel.drifts, panel.scaling[:, p:])
        )


@jit
def tare(tares: Tares, row: np.ndarray) -> None:
    """A sensor that begins beyond its range is moved into it. Later the amount changes at the rate of drift."""
    amounts, p = tares.amounts, len(row) - len(tares.amounts)
    tares.far = -1
    for i in range(p):
        tares.rows[0, i] = row[i]
    for j in range(len(amounts)):
        low, high, rate = tares.drifts[LOW, j], tares.drifts[HIGH, j], tares.drifts[RATE, j]
        reading, centre, deviation = row[p + j], tares.scaling[0, j], tares.scaling[1, j]
        if finite(reading):
            beyond = reading - amounts[j] - min(max(reading - amounts[j], low), high)
            failed = abs(reading - centre) >= tares.drifts[FURTHEST, j]
            if not (failed or tares.seen[j]):
                amounts[j] = reading - centre if abs(beyond) > _FAR * deviation else beyond
            elif not failed:
                amounts[j] += min(max(beyond, -rate), rate)
            tares.seen[j] = True
        tares.rows[0, p + j] = reading - amounts[j]
        tares.far = j if abs(amounts[j]) > _FAR * deviation else tares.far
