"""How a fleet degrades, as a Gaussian distribution over curves on the fraction of life used.

Many channels are reduced to the few combinations that change by more than their noise. Each is a spline in
``age / life``, whose coefficients differ from unit to unit. A partial history then has a closed-form
likelihood under every candidate life, and Bayes' rule gives the distribution of that life.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

_SPLINES = 6  # per component
_MAX_COMPONENTS = 3
_PRIOR_UNITS = 2.0  # how many units the prior on the scatter between units is worth
_BINS = 100  # that a history is averaged into
_TABLE = 8192  # steps of the fraction of life at which the splines are tabulated


class Evidence(NamedTuple):
    """A history in bins: their ages, and the precision and information that each gives on the components."""

    ages: np.ndarray
    precision: np.ndarray
    information: np.ndarray
    now: float


@dataclass(frozen=True)
class Reduction:
    """``channels = centre + loading @ components + noise``, with ``noise`` a covariance."""

    centre: np.ndarray
    loading: np.ndarray
    noise: np.ndarray

    def evidence(self, ages: np.ndarray, values: np.ndarray) -> Evidence:
        """Each sample counts through the channels that it has."""
        known, rank = np.isfinite(values), self.loading.shape[1]
        precision, information = np.zeros((len(ages), rank, rank)), np.zeros((len(ages), rank))
        patterns = known[:1] if known.all() else np.unique(known[known.any(axis=1)], axis=0)
        for present in patterns:
            rows = (known == present).all(axis=1)
            weights = np.linalg.solve(self.noise[np.ix_(present, present)], self.loading[present])
            precision[rows] = self.loading[present].T @ weights
            information[rows] = (values[rows] - self.centre)[:, present] @ weights
        starts, sizes = equal_bins(len(ages), _BINS)
        age_sums, precision, information = (
            np.add.reduceat(a, starts) for a in (ages, precision, information)
        )
        return Evidence(age_sums / sizes, precision, information, float(ages[-1]))


@dataclass(frozen=True)
class Shape:
    """The fleet's lives, and its curves given the life.

    Attributes:
        log_lives: The logarithm of each unit's life.
        mean, slope: The spline coefficients are ``mean + slope * (log life - the fleet's mean of it)``...
        covariance: ...with this scatter between units.
    """

    log_lives: np.ndarray
    mean: np.ndarray
    slope: np.ndarray
    covariance: np.ndarray

    def log_prior(self, lives: np.ndarray) -> np.ndarray:
        """The predictive density of a log-normal life, up to a constant. Few units give heavy tails."""
        count = len(self.log_lives)
        variance = max(np.var(self.log_lives, ddof=1), 0.01**2) * (1 + 1 / count)
        distance = (np.log(lives) - self.log_lives.mean()) ** 2 / variance
        return -count / 2 * np.log1p(distance / (count - 1)) - np.log(lives)

    def log_likelihood(self, evidence: Evidence, lives: np.ndarray) -> np.ndarray:
        """How well each candidate life explains the history, up to a constant."""
        precision, information = _normal_equations(evidence, lives)
        shift = np.clip(np.log(lives), self.log_lives.min(), self.log_lives.max()) - self.log_lives.mean()
        mean = self.mean + np.outer(shift, self.slope)
        left = information - np.einsum("gij,gj->gi", precision, mean)
        posterior = precision + np.linalg.inv(self.covariance)
        solved = np.linalg.solve(posterior, left[..., None])[..., 0]
        fit = ((information + left) * mean + left * solved).sum(axis=1)
        return (fit - np.linalg.slogdet(posterior)[1]) / 2

    def candidates(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        """Candidate lives, closer together where they are probable, and their log likelihoods."""
        typical = np.exp(self.log_lives.mean())
        longest = 10 * max(np.exp(self.log_lives.max()), evidence.now)
        coarse = evidence.now + np.r_[0, np.geomspace(typical / 300, longest, 40)]
        likelihood = self.log_likelihood(evidence, coarse)
        density = likelihood + self.log_prior(coarse)
        probable = np.flatnonzero(density > density.max() - 8)
        low, high = coarse[np.clip(probable[[0, -1]] + [-1, 1], 0, len(coarse) - 1)]
        fine = np.geomspace(low, high, 34)[1:-1]
        lives, order = np.unique(np.r_[coarse, fine], return_index=True)
        return lives, np.r_[likelihood, self.log_likelihood(evidence, fine)][order]

    def posterior(
        self, lives: np.ndarray, likelihood: np.ndarray, trust: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """A finer grid of lives and the cumulative probability on it. ``trust`` tempers the likelihood."""
        fine = np.interp(np.arange(8 * len(lives) - 7) / 8, np.arange(len(lives)), lives)
        density = trust * np.interp(fine, lives, likelihood) + self.log_prior(fine)
        density = np.exp(density - density.max())
        cumulative = np.r_[0, np.cumsum((density[1:] + density[:-1]) * np.diff(fine))]
        return fine, cumulative / cumulative[-1]


def equal_bins(count: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and the sizes of at most ``bins`` nearly equal groups of ``count`` samples."""
    starts = np.arange(min(count, bins)) * count // min(count, bins)
    return starts, np.diff(starts, append=count)


def fit_reduction(series: list[tuple[np.ndarray, np.ndarray]]) -> Reduction:
    """Principal components of each unit's ages and values, in units of the noise that differences show."""
    histories = [values for _, values in series]
    rows = np.concatenate(histories)
    centre, spread = np.nanmean(rows, axis=0), np.nanstd(rows, axis=0)
    bends = np.concatenate([np.diff(values, 2, axis=0) for values in histories]) / spread
    noise = _covariance(bends) / 6
    variances, directions = np.linalg.eigh(noise)
    root = directions * np.sqrt(np.maximum(variances, 1e-6))
    whiten = np.linalg.inv(root)
    strengths, directions = np.linalg.eigh(whiten @ _covariance((rows - centre) / spread) @ whiten.T)
    chance = (1 + 2 * np.sqrt(len(centre) / len(rows))) ** 2
    rank = int(np.clip((strengths > chance).sum(), 1, _MAX_COMPONENTS))
    root = spread[:, None] * root
    white = Reduction(centre, root @ directions[:, ::-1][:, :rank], root @ root.T)
    excess = np.maximum(_roughness([white.evidence(*unit) for unit in series]) - 1, 0)
    return Reduction(centre, white.loading, white.noise + white.loading * excess @ white.loading.T)


def _roughness(units: list[Evidence]) -> np.ndarray:
    """For each component, the variance of white noise that averages out as slowly as what splines leave.

    Wear that comes in fits and starts is no noise of the sensors, but it says just as little about the curve.
    """
    squares, products, freedom = np.zeros((3, units[0].information.shape[1]))
    for unit in units:
        weights = np.sqrt(np.einsum("bii->bi", unit.precision))
        values = np.einsum("bij,bj->bi", np.linalg.pinv(unit.precision, hermitian=True), unit.information)
        basis = _splines()[0][_places(unit, np.array([unit.now]))[0]]
        for i, weight in enumerate(weights.T):
            design, target = weight[:, None] * basis, weight * values[:, i]
            left = target - design @ np.linalg.lstsq(design, target)[0]
            squares[i] += left @ left
            products[i] += left[1:] @ left[:-1]
            freedom[i] += max(np.count_nonzero(weight) - _SPLINES, 0)
    correlation = np.clip(products / (squares + 1e-12), 0, 0.95)
    return squares / np.maximum(freedom, 1) * (1 + correlation) / (1 - correlation)


def fit_shape(units: list[Evidence], lives: np.ndarray) -> Shape:
    """Expectation-maximisation, with a weak prior that keeps a small fleet from looking uniform."""
    equations = [_normal_equations(unit, life[None]) for unit, life in zip(units, lives, strict=True)]
    precision, information = (np.concatenate(part) for part in zip(*equations, strict=True))
    count, size = information.shape
    shift = np.log(lives) - np.log(lives).mean()
    mean = np.linalg.solve(precision.sum(axis=0) + 1e-9 * np.eye(size), information.sum(axis=0))
    slope, prior = np.zeros(size), _prior_covariance(mean)
    covariance = prior + np.kron(
        np.ones((_SPLINES, _SPLINES)), np.diag(np.var(mean.reshape(_SPLINES, -1), 0))
    )
    for _ in range(30):
        inverse = np.linalg.inv(covariance)
        spread = np.linalg.inv(precision + inverse)
        curves = np.einsum("uij,uj->ui", spread, information + (mean + np.outer(shift, slope)) @ inverse)
        mean = curves.mean(axis=0)
        slope = shift @ curves / (shift @ shift + 1e-12) * count / (count + _PRIOR_UNITS)
        left = curves - mean - np.outer(shift, slope)
        covariance = (left.T @ left + spread.sum(axis=0) + _PRIOR_UNITS * prior) / (count + _PRIOR_UNITS - 2)
    return Shape(np.log(lives), mean, slope, covariance)


def _prior_covariance(mean: np.ndarray) -> np.ndarray:
    """Units differ in level and in amplitude by some percent of the fleet's whole change, and wander."""
    curves = mean.reshape(_SPLINES, -1)
    change = np.diag(np.ptp(curves, axis=0) ** 2 + 1e-2)
    place = np.linspace(0, 1, _SPLINES)
    rise = (curves - curves[0]).ravel()
    level_and_wander = np.kron(0.05**2 + 0.02**2 * np.minimum.outer(place, place), change)
    return level_and_wander + 0.05**2 * np.outer(rise, rise)


def _covariance(rows: np.ndarray) -> np.ndarray:
    """The mean product of each pair of columns, over the rows that have both."""
    known = np.isfinite(rows).astype(float)
    values = np.nan_to_num(rows)
    return values.T @ values / np.maximum(known.T @ known, 1)


@cache
def _splines() -> tuple[np.ndarray, np.ndarray]:
    """The cubic B-splines at fine steps of the fraction of life, and their products."""
    from scipy.interpolate import BSpline

    knots = np.arange(-3, _SPLINES + 1) / (_SPLINES - 3)
    table = BSpline.design_matrix(np.linspace(0, 1, _TABLE + 1), knots, 3).toarray()
    return table, (table[:, :, None] * table[:, None, :]).reshape(len(table), -1)


def _places(evidence: Evidence, lives: np.ndarray) -> np.ndarray:
    """Rows of the spline table, by life and bin."""
    return np.rint(np.clip(evidence.ages / lives[:, None], 0, 1) * _TABLE).astype(int)


def _normal_equations(evidence: Evidence, lives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each life, the precision and information that the history gives on the spline coefficients."""
    (table, products), (bins, rank) = _splines(), evidence.information.shape
    place = _places(evidence, lives)
    blocks = products[place].transpose(0, 2, 1) @ evidence.precision.reshape(bins, -1)
    precision = blocks.reshape(-1, _SPLINES, _SPLINES, rank, rank).transpose(0, 1, 3, 2, 4)
    information = table[place].transpose(0, 2, 1) @ evidence.information
    return precision.reshape(len(lives), _SPLINES * rank, -1), information.reshape(len(lives), -1)
