"""The two standard methods of process monitoring, whose residuals are linear in the signals and their past."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lumen_id._compiled import Record, array, finite, jit
from lumen_id.diagnosis._detector import Signals, Stream
from lumen_id.diagnosis._detectors._memory import (
    STAGES,
    FromMemory,
    Memory,
    MemoryStream,
    fit_scaling,
    remember,
    training_table,
)

_EXPLAINED = 0.9  # the share of the variance that the principal components keep
_RIDGES = 10.0 ** np.arange(-5, 1)  # on the past, per sample
_PAST_STAGES = 3  # of the memory, after the present
_BLOCKS = 4  # of consecutive samples, held out in turn to choose the ridge
_FLOOR = 1e-9  # keeps a covariance definite


@dataclass(frozen=True, eq=False)
class Projection(FromMemory):
    """Its residuals are ``matrix`` times the memory, plus ``offset``."""

    matrix: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, scaling: np.ndarray, table: np.ndarray, errors: np.ndarray, scores: np.ndarray) -> Self:
        """From the maps to the sensors' ``errors`` and to some ``scores``, which ``table`` centres."""
        matrix = np.zeros((len(errors) + len(scores), table.shape[1]))
        matrix[:, : errors.shape[1]] = np.r_[errors, scores]
        sensors = np.r_[np.arange(len(errors)), np.full(len(scores), -1)]
        return cls(scaling, sensors, matrix, -matrix @ table.mean(axis=0))

    def shapes(self, signals: int) -> dict[str, tuple[int, ...]]:
        count = len(self.sensors)
        return super().shapes(signals) | {"matrix": (count, STAGES * signals), "offset": (count,)}

    def stream(self) -> Stream:
        return MemoryStream(self, _advance, _Map(self))


class PrincipalComponents(Projection):
    """What the leading components leave of each sensor (the Q statistic), and their scores (Hotelling's T²).

    The scores come as the sensors' parts of T², since the components themselves differ from fold to fold.
    """

    @classmethod
    def fit(cls, runs: Sequence[np.ndarray], signals: Signals, seed: int) -> Self:
        p, n = len(signals.inputs), len(signals.inputs) + len(signals.outputs)
        table, _ = training_table(runs, scaling := fit_scaling(runs, p, logarithmic=False), seed)
        variances, axes = np.linalg.eigh(np.cov(table[:, :n].T).reshape(n, n) + _FLOOR * np.eye(n))
        kept = np.cumsum(variances) > (1 - _EXPLAINED) * variances.sum()
        kept[0] = False
        rest, leading = axes[:, ~kept], axes[:, kept]
        return cls.of(scaling, table, (rest @ rest.T)[p:], (leading / variances[kept] ** 0.5 @ leading.T)[p:])


class CanonicalVariates(Projection):
    """The errors of predicting the sensors from the canonical variates of the past and the present inputs.

    They come by sensor, and whitened. The states are shrunk by a ridge and not cut off, so no order is chosen.
    """

    @classmethod
    def fit(cls, runs: Sequence[np.ndarray], signals: Signals, seed: int) -> Self:
        p, m = len(signals.inputs), len(signals.outputs)
        table, _ = training_table(runs, scaling := fit_scaling(runs, p, logarithmic=False), seed)
        centred = (table - table.mean(axis=0))[:, : (1 + _PAST_STAGES) * (p + m)]
        present = np.arange(p, p + m)
        past = np.delete(np.arange(centred.shape[1]), present)
        blocks = np.array_split(centred, _BLOCKS)
        held_out = np.concatenate(
            [
                block[:, present]
                - block[:, past] @ _ridge_fits([*blocks[:i], *blocks[i + 1 :]], past, present)
                for i, block in enumerate(blocks)
            ],
            axis=1,
        )
        best = np.abs(held_out).mean(axis=1).argmin(axis=0)
        errors = np.zeros((m, centred.shape[1]))
        errors[:, present] = np.eye(m)
        errors[:, past] = -_ridge_fits(blocks, past, present)[best, :, np.arange(m)]
        residuals = held_out[best, :, np.arange(m)]
        covariance = residuals @ residuals.T / len(centred) + _FLOOR * np.eye(m)
        deviations = np.sqrt(np.diag(covariance))
        shrunk = covariance / np.outer(deviations, deviations) + m / len(centred) * np.eye(m)
        variances, axes = np.linalg.eigh(shrunk)
        return cls.of(scaling, table, errors, axes / variances**0.5 @ axes.T / deviations @ errors)


def _ridge_fits(blocks: list[np.ndarray], past: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Weights by ridge, column of the past and sensor."""
    rows = np.concatenate(blocks)
    variances, axes = np.linalg.eigh(rows[:, past].T @ rows[:, past] / len(rows))
    shared = axes.T @ (rows[:, past].T @ rows[:, present]) / len(rows)
    return axes @ (shared / (variances + _RIDGES[:, None])[..., None])


class _Map(Record):
    matrix: np.ndarray
    offset: np.ndarray
    first_sensor: int
    values: np.ndarray = array("cells")

    def __init__(self, fit: Projection) -> None:
        cells = int(np.flatnonzero(fit.matrix.any(axis=0)).max(initial=fit.scaling.shape[1] - 1)) + 1
        super().__init__(cells=cells)
        self.matrix, self.offset = (np.array(a, np.float64, order="C") for a in (fit.matrix, fit.offset))
        self.first_sensor = fit.first_sensor


@jit
def _advance(fit: _Map, memory: Memory, rows: np.ndarray, residuals: np.ndarray) -> None:
    values, present, n = fit.values, memory.present, rows.shape[1]
    for k in range(len(rows)):
        remember(memory, rows[k])
        for i in range(len(values)):
            values[i] = memory.stages[i]
        for i in range(fit.first_sensor, n):  # a sensor under test is not clipped
            values[i] = present[i] if finite(present[i]) else values[i]
        for r in range(len(fit.offset)):
            total = fit.offset[r]
            for i in range(len(values)):
                total += fit.matrix[r, i] * values[i]
            read = finite(present[fit.first_sensor + r % (n - fit.first_sensor)])
            residuals[k, r] = total if read else np.nan
