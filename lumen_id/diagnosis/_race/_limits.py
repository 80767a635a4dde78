"""The limits of the control charts, from held-out residuals.

Samples are not independent. A chart's healthy level is known only as well as its effective number of independent
values allows (Bartlett's formula): about one a run where runs differ by an offset, and one or two in all where a
sensor drifts. Its limit is widened by Student's t for that number. So a drifting sensor is tested on its quick
changes, and blunts no other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import fft, special
from scipy.optimize import nnls

from lumen_id.diagnosis._panel._charts import SCATTER, START_CHART, WINDOWS, ChartLimits, trace
from lumen_id.diagnosis._panel._envelope import CONSTANT
from lumen_id.diagnosis._threshold import alarm_threshold

_LEVEL_RATE = 1e-3  # each chart is first scaled by the value that it exceeds this often
_LEVEL = float(-special.ndtri(_LEVEL_RATE / 2))  # that of a normal variable, in standard deviations
# By chart, the prior for the mean excess of the largest statistic, as a share of where its tail starts.
_TAILS = (0.2, 0.15, 0.12, 0.1, 0.2)
_RISK = 0.001  # at which Student's quantile is compared with the normal one
_FEWEST = 2.0  # degrees of freedom
_CLIP, _CLIP_LEVELS = 4.0, 2.5  # a sample counts up to this many healthy sizes, or levels of its chart
_UNCLIPPED = 1e6
_LEAST_SPREAD = 0.25  # of a residual's mean size, under any conditions
_LEAST_LEVEL = 0.3  # of what a chart has on white noise
_SPREAD_ROWS, _REWEIGHTINGS = 4000, 3
_LONGEST_SERIES = 4096  # values from which an autocorrelation is estimated
_CHANCE = 1.5  # the estimated autocorrelations, squared, sum to about this many times the true ones
_CONFIDENCE = 0.975  # of each end of the interval


class Allowances(NamedTuple):
    """Standard deviations between days, of sensors or of residuals.

    They are of an error at any time, of an offset from the start of a run, and of the noise over its usual level.
    The offsets of residuals are by the sensor that causes them.
    """

    errors: np.ndarray
    offsets: np.ndarray
    noise: float


@dataclass(frozen=True)
class Levels:
    """Charts on held-out data, whose ``limits`` each alarm at the stated rate, with no allowances yet.

    Attributes:
        degrees, deviations: Of freedom, and the root mean square, by chart and residual.
        largest: For each sample that counts, the largest statistic over its limit.
        normal: The standard deviations that a normal variable exceeds at that rate.
    """

    limits: ChartLimits
    degrees: np.ndarray
    deviations: np.ndarray
    largest: np.ndarray
    normal: float

    def widened(self, factor: float, days: Allowances) -> ChartLimits:
        errors, levels = (
            self.normal * days.errors * (np.arange(len(WINDOWS)) != SCATTER)[:, None],
            self.limits.seen,
        )
        seen, limits = (np.hypot(factor * wider * levels, errors) for wider in (1.0, student(self.degrees)))
        limits[SCATTER] = np.hypot(limits[SCATTER], self.normal * days.noise * self.limits.usual_scatter)
        # The sensors' offsets are estimated by ridge regression, which is their posterior mean.
        effects = days.offsets[days.offsets.any(axis=1)]
        weighted = effects / self.deviations[START_CHART] ** 2
        gains = np.linalg.solve(weighted @ effects.T + np.eye(len(effects)), weighted)
        clips, offsets = (
            _clips(limits, self.limits.clips),
            np.array([gains / self.normal, self.normal * effects]),
        )
        return replace(self.limits, seen=seen, limits=limits, clips=clips, offsets=offsets)


def student(degrees: np.ndarray) -> np.ndarray:
    """The factor on a limit that rests on a standard deviation with so many degrees of freedom."""
    return special.stdtrit(degrees, _RISK) / special.ndtri(_RISK)


def find_levels(
    residuals: Sequence[np.ndarray],
    terms: Sequence[np.ndarray],
    inside: np.ndarray,
    owners: np.ndarray,
    rate: float,
    fitted: tuple[Sequence[np.ndarray], Sequence[np.ndarray]] | None = None,
) -> Levels:
    """Only the samples ``inside`` count. ``owners`` is the number of each residual's detector.

    The final fit is not quite any fold's, so no level is lower than its ``fitted`` residuals and terms need.
    """
    pooled, conditions = np.concatenate(residuals)[inside], np.concatenate(terms)[inside]
    spread = _fit_spread(np.abs(pooled), conditions)
    changes = np.ma.masked_invalid(np.abs(np.diff(pooled / (conditions @ spread.T), axis=0)))
    shape, count = (len(WINDOWS), len(owners)), owners.max(initial=-1) + 1
    blank = ChartLimits(
        detectors=owners,
        spread=spread,
        usual_scatter=np.ma.minimum(changes, _CLIP).mean(axis=0).filled(0.0),
        clips=np.full(shape, _CLIP),
        seen=np.full(shape, np.inf),
        limits=np.full(shape, np.inf),
        joint=np.ones((len(WINDOWS), count)),
        offsets=np.zeros((2, 0, len(owners))),
    )
    blank = replace(
        blank, clips=_clips(_LEVEL * _deviations(trace(blank, residuals, terms)[inside]), blank.clips)
    )
    averages = trace(blank, residuals, terms)[inside]
    levels = np.maximum(_levels(averages), _levels(trace(blank, *fitted)) if fitted else 0.0)
    sizes, joint, largest = (
        _sizes(averages) / levels.astype(np.float32),
        blank.joint,
        np.zeros(averages.shape[:2]),
    )
    for d in range(count):
        own = sizes[:, :, owners == d]
        together = np.sqrt(np.mean(own**2, axis=2))
        normal = np.maximum(together.mean(axis=0) + _LEVEL * together.std(axis=0), 1 / _LEVEL)
        joint[:, d] = np.maximum(np.quantile(together, 1 - _LEVEL_RATE, axis=0), normal)
        largest = np.maximum(largest, np.maximum(own.max(axis=2), together / joint[:, d]))
    # Each window has its own tail, so that the outliers of single samples do not blunt the slow charts.
    factors = np.array(
        [alarm_threshold(column, rate, tail) for column, tail in zip(largest.T, _TAILS, strict=True)]
    )
    factors = np.maximum(factors, 1 / _LEVEL)
    limits = replace(blank, seen=levels * factors[:, None], limits=levels * factors[:, None], joint=joint)
    degrees, normal = degrees_of_freedom(averages), float(-special.ndtri(rate / 2))
    return Levels(limits, degrees, _deviations(averages), (largest / factors).max(axis=1), normal)


def _sizes(averages: np.ndarray) -> np.ndarray:
    sizes = np.abs(averages)
    sizes[:, SCATTER] = np.maximum(averages[:, SCATTER], 0.0)
    return sizes


def _levels(averages: np.ndarray) -> np.ndarray:
    return np.maximum(_LEVEL * _deviations(averages), np.quantile(_sizes(averages), 1 - _LEVEL_RATE, axis=0))


def _clips(levels: np.ndarray, least: np.ndarray) -> np.ndarray:
    clips = np.maximum(least, _CLIP_LEVELS * levels)
    clips[0] = _UNCLIPPED
    return clips


def _deviations(averages: np.ndarray) -> np.ndarray:
    white = (2 * np.array(WINDOWS)[:, None] - 1.0) ** -0.5
    return np.maximum(np.sqrt(np.mean(averages**2, axis=0, dtype=np.float64)), _LEAST_LEVEL * white)


def _fit_spread(sizes: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Each residual's mean size as a sum of the terms, with no weight negative: reweighted least squares."""
    spread, every = np.zeros((sizes.shape[1], terms.shape[1])), -(-len(sizes) // _SPREAD_ROWS)
    for weights, column in zip(spread, sizes.T, strict=True):
        rows = np.flatnonzero(np.isfinite(column))
        mean = column[rows].mean() if column[rows].any() else 1.0
        target, design = column[rows[::every]] / mean, terms[rows[::every]]
        expected = np.ones(len(target))
        for _ in range(_REWEIGHTINGS if len(rows) else 0):
            clipped = np.minimum(target, _CLIP * expected) - _LEAST_SPREAD
            weights[:] = nnls(design / expected[:, None], clipped / expected)[0]
            expected = design @ weights + _LEAST_SPREAD
        weights[CONSTANT] += _LEAST_SPREAD
        weights *= mean
    return spread


def degrees_of_freedom(averages: np.ndarray) -> np.ndarray:
    """Of each chart's mean square: the number of samples over the sum of its squared autocorrelations."""
    degrees = np.empty(averages.shape[1:])
    for chart in range(len(degrees)):
        series = averages[:: -(-len(averages) // _LONGEST_SERIES), chart]
        n = len(series)
        spectrum = np.abs(fft.rfft(series, 2 * n, axis=0)).astype(np.float64) ** 2
        covariance = fft.irfft(spectrum, axis=0)[:n]
        correlation = covariance / np.maximum(covariance[0], np.finfo(float).tiny)
        degrees[chart] = _CHANCE * n / np.maximum(2 * np.sum(correlation**2, axis=0) - 1, 1.0)
    return np.maximum(degrees - 1, _FEWEST)


def rate_interval(
    fitted: np.ndarray, held_out: np.ndarray, charts: Sequence[tuple[Levels, ChartLimits]]
) -> tuple[float, float]:
    """A confidence interval of the share of healthy samples with an alarm.

    The alarms on ``fitted`` samples are too few, and give its lower end. Those on ``held_out`` ones are of poorer
    fits, and give its upper end. Alarms count as a Poisson process of bursts, whose sizes vary as much as they
    are large. One more burst is as long as the slowest chart remembers. To that, each residual adds the alarms
    that it would raise if its scatter were as large as its degrees of freedom allow.
    """
    memory = max(WINDOWS)
    few, many = (
        np.sum(np.diff(np.flatnonzero(own), prepend=-np.inf) > memory) / 2 for own in (fitted, held_out)
    )
    low = special.gammaincinv(few, 1 - _CONFIDENCE) / few * fitted.mean() if few else 0.0
    high = special.gammaincinv(many + 1, _CONFIDENCE) / (many + 1) * (held_out.sum() + memory) / len(held_out)
    for levels, limits in charts:
        widest = levels.deviations * np.sqrt(levels.degrees / special.chdtri(levels.degrees, _CONFIDENCE))
        high += 2 * special.ndtr(-limits.limits / widest).max(axis=0, initial=0).sum()
    return float(low), float(min(high, 1.0))
