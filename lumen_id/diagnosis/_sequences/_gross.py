"""Failures that are plain against even a few runs: under half the weakest response, or twice the strongest."""

from typing import NamedTuple, Self

import numpy as np

from lumen_id.diagnosis._sequences._statistics import Test, Windows, moments

_GROSS = {1: 4.0, 2: 3.0, 3: 2.0}  # the factor, by the number of runs: one or two hardly show their range
_LONG = 0.1  # of the time for which a channel responds: the shortest window that counts
_FEWEST_BINS = 8
_STRONG = 0.4  # of the channel's largest response: the least that a window's must be,
_CLEAR = 10.0  # and so many times the noise at rest
_UNCERTAIN = 3.0  # standard errors of a window's mean, which widen the runs' range of responses
_CONSISTENT = 4.0  # the most that the strongest run's may be of the weakest's
_DEVIATIONS = 4.0  # of the logarithm of the response, which a gross failure also exceeds


class Responses(NamedTuple):
    """The signed limits on a channel's rise from rest, in each level window. NaN where it has no clear one."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, responses: np.ndarray, windows: Windows, errors: np.ndarray, noise: np.ndarray) -> Self:
        """From runs by windows by channels, their standard ``errors``, and each channel's ``noise`` at rest."""
        widths = windows.widths[windows.test == Test.LEVEL, None]
        mean = moments(responses)[1]
        sizes = responses * np.sign(mean)
        weakest, strongest = np.fmin.reduce(sizes), np.fmax.reduce(sizes)
        strong = np.abs(mean) >= _STRONG * np.fmax.reduce(np.where(widths >= _FEWEST_BINS, np.abs(mean), 0))
        long = widths >= np.maximum(_FEWEST_BINS, _LONG * np.sum(strong & (widths == 1), axis=0))
        clear = long & strong & (weakest > _CLEAR * noise) & (strongest < _CONSISTENT * weakest)
        count, centre, squares = moments(np.log(np.where(clear, sizes, np.nan)))
        reach = _DEVIATIONS * np.sqrt(squares / np.maximum(count - 1, 1))
        factor = _GROSS[min(len(responses), max(_GROSS))]
        low = np.minimum(
            np.maximum(weakest - _UNCERTAIN * errors, weakest / 2) / factor, np.exp(centre - reach)
        )
        high = np.maximum((strongest + _UNCERTAIN * errors) * factor, np.exp(centre + reach))
        return cls(low * np.sign(mean), high * np.sign(mean))

    def excess(self, response: np.ndarray) -> np.ndarray:
        """How many times too weak or too strong a run's response is. It is gross above 1."""
        return np.nan_to_num(np.maximum(1 / np.maximum(response / self.low, 1e-3), response / self.high))
