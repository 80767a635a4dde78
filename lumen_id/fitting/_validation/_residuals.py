"""Whether residuals are white and unrelated to the inputs. No lag crosses from one run into another."""

import numpy as np
import xarray as xr
from scipy import fft, special

_Z95 = 1.959964
_BLOCK = 2**20  # values that are transformed at a time, which bounds the memory
_UNPAIRED = 1e-10  # of the variance at lag 0: what rounding leaves at a lag without pairs


class ResidualTests:
    """Correlations up to ``lags`` samples, pooled over the runs that are added."""

    def __init__(self, inputs: list[str], outputs: list[str], lags: int) -> None:
        self._inputs, self._outputs, self._lags = inputs, outputs, lags
        self._auto, self._auto_variance = np.zeros((2, lags + 1, len(outputs)))
        self._cross, self._cross_variance = np.zeros((2, lags + 1, len(inputs), len(outputs)))
        self._input_energy = np.zeros(len(inputs))

    def add(self, inputs: np.ndarray, residuals: np.ndarray) -> None:
        """Take in one run, as samples by channels. NaN residuals are skipped."""
        samples, kept = len(residuals), slice(self._lags + 1)
        if not samples:
            return
        size = fft.next_fast_len(2 * max(samples, self._lags + 1), real=True)
        u = fft.rfft((inputs - inputs.mean(axis=0)) * (np.ptp(inputs, axis=0) > 0), size, axis=0)
        auto_u = fft.irfft(np.abs(u) ** 2, size, axis=0)
        self._input_energy += auto_u[0]
        overlap = np.maximum(samples - np.arange(self._lags + 1), 0) / samples**2
        for first in range(0, len(self._outputs), width := max(1, _BLOCK // size)):
            some = slice(first, first + width)
            errors = np.nan_to_num(residuals[:, some])
            e = fft.rfft(errors, size, axis=0)
            for i in range(len(self._inputs)):
                self._cross[:, i, some] += fft.irfft(e * u[:, i, None].conj(), size, axis=0)[kept]
            auto_e = fft.irfft(np.abs(e) ** 2, size, axis=0)
            self._auto[:, some] += auto_e[kept]
            # Bartlett's formula: slow residuals and slow inputs correlate by chance far more than white ones.
            self._cross_variance[..., some] += overlap[:, None, None] * (auto_u.T @ auto_e)
            # This variance holds even where the noise level varies.
            squares = np.abs(fft.rfft(errors**2, size, axis=0)) ** 2
            self._auto_variance[:, some] += fft.irfft(squares, size, axis=0)[kept]

    def result(self) -> xr.Dataset:
        """Correlations, the half-widths of their 95 % bands, and a p-value for each whole test.

        Lags start at 1, since under feedback an input rightly depends on the present residual.
        """
        lags, energy = self._lags, self._auto[0]
        auto_std = np.sqrt(np.maximum(self._auto_variance[1:], 0.0))
        cross_std = np.sqrt(np.maximum(self._cross_variance[1:], 0.0))
        with np.errstate(all="ignore"):
            norm = np.sqrt(self._input_energy[:, None] * energy)
            # A sensor that is read at every few samples has no pairs at the other lags.
            paired = self._auto_variance[1:] > _UNPAIRED * self._auto_variance[0]
            statistic = np.sum(np.where(paired, self._auto[1:] / auto_std, 0.0) ** 2, axis=0)  # Box-Pierce
            whiteness = np.where(paired.any(axis=0), special.chdtrc(paired.sum(axis=0), statistic), np.nan)
            largest = np.abs(self._cross[1:] / cross_std).max(axis=0)
            independence = np.minimum(lags * special.erfc(largest / np.sqrt(2)), 1.0)  # Bonferroni
            variables = {
                "autocorrelation": (("lag", "output"), self._auto[1:] / energy),
                "autocorrelation_band": (("lag", "output"), _Z95 * auto_std / energy),
                "input_correlation": (("lag", "input", "output"), self._cross[1:] / norm),
                "input_correlation_band": (("lag", "input", "output"), _Z95 * cross_std / norm),
                "whiteness_p": (("output",), whiteness),
                "independence_p": (("input", "output"), independence),
            }
        axes = {"lag": np.arange(1, lags + 1), "input": self._inputs, "output": self._outputs}
        return xr.Dataset(variables, axes)
