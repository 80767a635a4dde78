"""The one score of a race: how well a candidate predicts samples that it was not fitted to."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from lumen_id.fitting._data._training import RACE_FOLDS, TEST

# The weight of the one-step error, beside the free run's. Under feedback the commands give the disturbances away,
# so that a biased model has the better free run. The weight therefore rises with the strength of the feedback.
OPEN_LOOP_WEIGHT, CLOSED_LOOP_WEIGHT, _STRENGTHS = 0.2, 0.4, (0.05, 0.5)
_USELESS = 2.0  # standard deviations of an output: free runs that are further off are all as bad
_DIVERGED = 1e3  # likewise, for a single error
_WHITENING_LAGS, _SAMPLES_PER_LAG = 8, 30
_COLOURED = 0.02  # of the variance of errors that count as white
_LEAST_OWN = 0.02  # likewise, of those that are taken to be the model's, since a smaller share would not show
_FLOOR = 1e-8  # the least variance, so that rounding errors decide nothing


def one_step_weight(feedback_strength: float) -> float:
    return float(np.interp(feedback_strength, _STRENGTHS, [OPEN_LOOP_WEIGHT, CLOSED_LOOP_WEIGHT]))


def mean_squares(errors: np.ndarray) -> np.ndarray:
    """Of each column's errors that are not missing, and 0 if all are."""
    squares = np.nansum(errors.clip(-_DIVERGED, _DIVERGED) ** 2, axis=0)
    return squares / np.maximum(np.sum(~np.isnan(errors), axis=0), 1)


class HeldOutErrors(NamedTuple):
    """Samples of all segments by outputs: the errors of a free run through each block, and those one step ahead."""

    free_run: np.ndarray
    one_step: np.ndarray


def _whitened(errors: np.ndarray) -> np.ndarray:
    """The innovations of an autoregression on each column, so that no candidate wins by its noise model alone."""
    known, lags = np.nan_to_num(errors), min(_WHITENING_LAGS, len(errors) // _SAMPLES_PER_LAG)
    result = errors.copy()
    for column, whitened in zip(known.T, result.T, strict=True):
        past = np.lib.stride_tricks.sliding_window_view(np.r_[np.zeros(lags), column[:-1]], lags)
        past = past * np.isfinite(whitened)[:, None]
        moments = past.T @ past
        whitened -= past @ np.linalg.solve(
            moments + (1e-10 * moments.trace() + 1e-30) * np.eye(lags), column @ past
        )
    return result


@dataclass(frozen=True)
class Score:
    """The logarithm of the error, averaged over the outputs, so that 0.01 less is 1 % better.

    Attributes:
        squares, counts: The sums of the squared errors and their numbers, by kind of error, fold and output.
        weight: That of the one-step errors.
    """

    squares: np.ndarray
    counts: np.ndarray
    weight: float

    @classmethod
    def of(cls, errors: HeldOutErrors, folds: np.ndarray, weight: float) -> Self:
        far, near = (np.clip(kind, -_DIVERGED, _DIVERGED) for kind in errors)
        members = folds == np.arange(RACE_FOLDS)[:, None]
        both = np.array([far, _whitened(np.where(((folds >= 0) & (folds != TEST))[:, None], near, np.nan))])
        rows = members.astype(np.float64)
        return cls(rows @ np.nan_to_num(both) ** 2, rows @ np.isfinite(both), weight)

    def _by_output(self, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
        variances = squares / np.maximum(counts, 1) + _FLOOR
        far, near = np.minimum(variances[0], _USELESS**2), variances[1]
        return 0.5 * ((1 - self.weight) * np.log(far) + self.weight * np.log(near))

    @cached_property
    def value(self) -> float:
        return float(self._by_output(self.squares.sum(axis=1), self.counts.sum(axis=1)).mean())

    @property
    def typical(self) -> np.ndarray:
        """Each output's mean score over the folds. Unlike `value`, it is not that of the one hardest fold."""
        counts = self.counts[0] + _FLOOR
        return np.average(self._by_output(self.squares, self.counts), axis=0, weights=counts)

    @property
    def free_run(self) -> np.ndarray:
        """Each output's RMS error."""
        return np.sqrt(self.squares[0].sum(axis=0) / np.maximum(self.counts[0].sum(axis=0), 1))

    @property
    def innovations(self) -> np.ndarray:
        """Likewise, one step ahead."""
        return np.sqrt(self.squares[1].sum(axis=0) / np.maximum(self.counts[1].sum(axis=0), 1))

    @property
    def own_share(self) -> np.ndarray:
        """The share of the free run's variance that is not white, and so may be the model's own error."""
        return np.maximum(1 - self.innovations**2 / (self.free_run**2 + _FLOOR), _LEAST_OWN)

    @cached_property
    def one_step(self) -> "Score":
        """By the one-step errors alone, which is by the held-out likelihood."""
        return replace(self, weight=1.0)

    @cached_property
    def _without_each_fold(self) -> np.ndarray:
        rest = (sums.sum(axis=1, keepdims=True) - sums for sums in (self.squares, self.counts))
        return self._by_output(*rest).mean(axis=-1)

    def standard_error(self, other: "Score") -> float:
        """Of the difference from ``other``, by the jackknife over the folds."""
        return float(np.sqrt((RACE_FOLDS - 1) * np.var(self._without_each_fold - other._without_each_fold)))


@dataclass(frozen=True)
class CrossValidation:
    """A candidate's cross-validation.

    Attributes:
        excess: By output, how much larger the variance of the errors is on the folds left out than in training.
        fitted: That variance in training.
        hedge: What is added to the score, where that is only approximate.
        deviations: As `Model.deviations` has them, or None.
    """

    errors: HeldOutErrors
    score: Score
    deviations: np.ndarray | None
    excess: np.ndarray | float = 0.0
    fitted: np.ndarray | float = 1.0
    hedge: float = 0.0

    @property
    def value(self) -> float:
        return self.score.value + self.hedge

    @property
    def explained(self) -> bool:
        """Whether the free run in training comes as near as the one-step predictions do on the folds."""
        return bool(np.all(self.fitted < self.score.innovations**2))

    def white(self, folds: np.ndarray) -> bool:
        """Whether an autoregression on the one-step errors takes no more from them than chance would."""
        raw = mean_squares(self.errors.one_step[(folds >= 0) & (folds != TEST)])
        chance = 2 * _WHITENING_LAGS / np.maximum(self.score.counts[1].sum(axis=0), 1)
        return bool((raw <= self.score.innovations**2 * (1 + _COLOURED + chance) + _FLOOR).all())

    @property
    def optimism(self) -> float:
        """The logarithm of the ratio of the held-out errors to those in training."""
        return float(0.5 * np.log1p(np.maximum(self.excess, 0) / (self.fitted + _FLOOR)).mean())
