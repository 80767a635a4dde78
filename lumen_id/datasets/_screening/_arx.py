"""The robust ARX model whose residuals show glitches, and what counts as one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

THRESHOLD = 7.0  # standard deviations; smaller errors hardly move a least-squares fit
LONGEST = 12  # samples in one glitch, unless they all hold one value
ORDER = 4  # of the autoregression
INPUT_LAGS, _INPUT_TERMS = 24, 96  # the most lags of one input, and of all together
ROWS = 4000  # that the regression is fitted on
NEIGHBOURS = 20  # residuals on each side of a glitch that give the local noise level
PAD = max(INPUT_LAGS, NEIGHBOURS + LONGEST + ORDER)  # samples that extend each end of a stretch
_FLOOR = 1e-3  # of a signal's range: the least noise level, for logs without noise
ABRUPT = 0.2  # of its peak: a glitch is at least this large at both its ends,
UNRESOLVED = 3  # unless it has so few samples that no shape shows
LEFTOVER = 0.1  # of the residuals that a glitch explains: how much may remain after it
FEW = 0.05  # of the samples: more pulses than this are what the signal is like
_MAD = 1.4826  # standard deviations per median absolute deviation


@dataclass(frozen=True)
class Stretches:
    """Stretches laid end to end, each extended at both ends so that no lag reaches into another."""

    lengths: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        """Where the real samples lie."""
        shifts = PAD * (1 + 2 * np.arange(len(self.lengths)))
        return np.arange(self.lengths.sum()) + np.repeat(shifts, self.lengths)

    @property
    def ends(self) -> np.ndarray:
        """The real samples so near an end of their stretch that the motion beyond it matters."""
        place = np.arange(self.lengths.sum()) - np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)
        return self.rows[np.minimum(place, np.repeat(self.lengths, self.lengths) - 1 - place) < 2 * ORDER]

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.lengths.cumsum()[:-1])

    def kept(self, chosen: np.ndarray) -> "Stretches":
        counts = np.array([part.sum() for part in self.split(chosen)])
        return Stretches(counts[counts > 0])

    def extended(self, values: np.ndarray) -> np.ndarray:
        """``values`` with each gap bridged, and each stretch at rest before and after."""
        parts = []
        for part in self.split(values):
            known = np.flatnonzero(~np.isnan(part))
            if not len(known):
                part = np.zeros(len(part))
            elif len(known) < len(part):
                part = np.interp(np.arange(len(part)), known, part[known])
            first, last = (np.full(PAD, np.sort(end)[len(end) // 2]) for end in (part[:7], part[-7:]))
            parts += [first, part, last]
        return np.concatenate(parts)

    def each_extended(self, signals: np.ndarray) -> np.ndarray:
        """`extended` for each row, of which there may be none."""
        return np.reshape([self.extended(row) for row in signals], (-1, (self.lengths + 2 * PAD).sum()))


@dataclass(frozen=True)
class Arx:
    """One sensor's residuals under ``denominator(q) y = numerators(q) u + residual``, on extended stretches."""

    denominator: np.ndarray
    numerators: np.ndarray
    residuals: np.ndarray
    deviation: float


def robust_std(errors: np.ndarray) -> Any:
    """The standard deviation of errors about zero, along the last axis, from their median size."""
    return _MAD * np.median(np.abs(errors), axis=-1)


def usual_range(values: np.ndarray) -> float:
    """The range of a signal, apart from its rarest values."""
    return float(np.ptp(np.quantile(values[:: 1 + len(values) // ROWS], [FEW / 2, 1 - FEW / 2])))


def fit_arx(sensor: np.ndarray, inputs: np.ndarray, rows: np.ndarray) -> Arx:
    """Least squares on ``rows``, repeated without those that a large residual touches."""
    lags = max(1, min(INPUT_LAGS, min(_INPUT_TERMS, len(rows) // 10) // max(len(inputs), 1)))
    some = rows[:: 1 + len(rows) // ROWS]
    level, scale = np.median(sensor[some]), usual_range(sensor[rows]) or 1.0
    sensor = (sensor - level) / scale
    lagged = inputs[:, some[:, None] - np.arange(lags)].transpose(1, 0, 2).reshape(len(some), -1)
    table = np.column_stack([lagged, sensor[some[:, None] - np.arange(ORDER, -1, -1)]])
    # Values far outside the bulk would decide the first fit alone.
    used = (np.abs(table[:, -ORDER - 1 :]) < 3).all(axis=1)
    steps = np.abs(np.diff(sensor[rows[: 5 * ROWS]]))
    floor = max(_FLOOR, 0.5 * min(steps[steps > 0].min(initial=1.0), 0.1))  # a converter's step is no glitch
    for _ in range(3):
        chosen = table[used] if used.sum() > 2 * table.shape[1] else table
        mean = chosen.mean(axis=0)
        moments = (chosen - mean).T @ (chosen - mean)
        moments += 1e-8 * np.diag(moments.diagonal() + len(chosen))
        law = np.linalg.solve(moments[:-1, :-1], moments[:-1, -1])
        denominator, numerators = np.r_[1.0, -law[: -ORDER - 1 : -1]], law[:-ORDER].reshape(-1, lags)
        residuals = np.convolve(sensor, denominator)[: len(sensor)]
        for signal, numerator in zip(inputs, numerators, strict=True):
            residuals -= np.convolve(signal, numerator)[: len(sensor)]
        residuals -= np.median(residuals[some])
        deviation = max(float(robust_std(residuals[some])), floor)
        used = (np.abs(residuals[some[:, None] - np.arange(ORDER + 1)]) < THRESHOLD * deviation).all(axis=1)
        if used.all():
            break
    return Arx(denominator, scale * numerators, scale * residuals, scale * deviation)
