"""Faults that are injected into healthy runs, and the smallest size at which each detector would find them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lumen_id.diagnosis._panel._charts import SCATTER, WINDOWS, ChartLimits
from lumen_id.diagnosis._panel._panel import RATE
from lumen_id.diagnosis._race._cross_fit import HeldOut
from lumen_id.diagnosis._race._days import between_days
from lumen_id.diagnosis._race._limits import Allowances

_PROBE_SAMPLES = 600  # that the faults are injected into
_SMALL, _LARGE = 0.2, 3.0  # standard deviations: the sizes of a bias. The detectors are not linear
_FASTEST_DRIFT = 4.0  # the standard deviations between days that a sensor's highest rate of drift stands for
_PLANT_MODES = 3  # principal directions of the sensors, along which a fault of the plant moves them together


@dataclass(frozen=True)
class Injected:
    """What faults of unit size do to the scaled residuals. A unit is one healthy standard deviation of a sensor.

    Attributes:
        directions: By lasting fault and sensor: a bias on each sensor, and then the modes of the plant.
        shifts, large_shifts: By lasting fault and residual, at a small size and at a large one.
        scatter: By sensor and residual, for white noise on that sensor.
        drift: For each residual, what it shows if each drifting sensor drifts as fast as it may.
        deviations: Of each sensor, in its unit.
        days: How the sensors may differ between days, in those.
    """

    directions: np.ndarray
    shifts: np.ndarray
    large_shifts: np.ndarray
    scatter: np.ndarray
    drift: np.ndarray
    deviations: np.ndarray
    days: Allowances

    @property
    def allowances(self) -> Allowances:
        """What the sensors' `days` give each residual."""
        (errors, offsets, noise), m = self.days, len(self.deviations)
        errors = np.hypot(np.sqrt(errors**2 @ self.shifts[:m] ** 2), self.drift / _FASTEST_DRIFT)
        return Allowances(errors, offsets[:, None] * self.shifts[:m], noise)

    def only(self, residuals: np.ndarray) -> Self:
        shifts, large, scatter = (a[:, residuals] for a in (self.shifts, self.large_shifts, self.scatter))
        return replace(self, shifts=shifts, large_shifts=large, scatter=scatter, drift=self.drift[residuals])

    def smallest(self, limits: ChartLimits) -> np.ndarray:
        """By detector and fault, the size that takes a chart to its limit. The faults of noise come last."""
        total = (limits.usual_scatter + limits.limits[SCATTER]) ** 2 - limits.usual_scatter**2
        lasting = np.abs(self.shifts)[:, None] / limits.limits[:SCATTER]
        noisy, sizes = self.scatter / np.sqrt(total), []
        for d, joint in enumerate(limits.joint[:SCATTER].T):
            own = lasting[..., limits.detectors == d]
            best = np.maximum(own.max(axis=2), np.sqrt(np.mean(own**2, axis=2)) / joint).max(axis=1)
            sizes.append(np.r_[best, noisy[:, limits.detectors == d].max(axis=1, initial=0)])
        return 1 / np.maximum(np.reshape(sizes, (-1, len(lasting) + len(noisy))), 1e-12)


def inject(held: HeldOut, spread: np.ndarray, drifts: np.ndarray, seed: int) -> Injected:
    p, random = len(held.signals.inputs), np.random.default_rng(seed)
    readings = np.ma.masked_invalid(np.concatenate(held.runs)[:, p:])
    centre, m = readings.mean(axis=0).filled(0.0), readings.shape[1]
    deviations = np.maximum(readings.std(axis=0).filled(0.0), np.finfo(float).tiny ** 0.25)
    standard = ((readings - centre) / deviations).filled(0.0)
    modes = np.linalg.eigh(standard.T @ standard)[1].T[::-1][: min(_PLANT_MODES, max(m // 3, 1))]
    directions = np.r_[np.eye(m), modes / np.abs(modes).max(axis=1, keepdims=True)]
    order = random.permutation(len(held.runs))
    chosen = order[: np.searchsorted(np.cumsum([len(held.runs[k]) for k in order]), _PROBE_SAMPLES) + 1]
    probes = [held.runs[k][:_PROBE_SAMPLES] for k in chosen]
    healthy, weight = np.concatenate(held.apply(probes)), held.mean_weights(spread)

    def effect(errors: Sequence[np.ndarray]) -> np.ma.MaskedArray:
        faulty = [run.copy() for run in probes]
        for run, error in zip(faulty, errors, strict=True):
            run[:, p:] += error * deviations
        return np.ma.masked_invalid((np.concatenate(held.apply(faulty)) - healthy) * weight)

    shifts, large = (
        np.array([effect([size * d] * len(probes)).mean(axis=0).filled(0.0) / size for d in directions])
        for size in (_SMALL, _LARGE)
    )
    noise = [_SMALL * random.standard_normal((len(run), 1)) for run in probes]
    changes = (np.ma.diff(effect([white * d for white in noise]), axis=0) for d in directions[:m])
    scatter = np.array([np.abs(change).mean(axis=0).filled(0.0) / _SMALL for change in changes])
    ages, drift = [np.arange(len(run))[:, None] for run in probes], np.zeros(len(weight))
    early = np.concatenate(ages)[:, 0] < max(WINDOWS)
    for d in np.diag(drifts[RATE] / deviations)[drifts[RATE] > 0]:
        drift = np.hypot(drift, effect([age * d for age in ages])[early].mean(axis=0).filled(0.0))
    days = between_days(held, centre, deviations, drifts[RATE] > 0)
    return Injected(directions, shifts, large, scatter, drift, deviations, days)
