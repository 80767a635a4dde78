"""A model linearised at an operating point: its poles, and its step and frequency responses.

Time is in samples, and the channels' own dead times are left out. `_stacked` says what a stacked array is.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import schur, solve_sylvester

from lumen_id._errors import LumenError
from lumen_id.fitting._validation._stacked import changes_of, stack
from lumen_id.models import Model
from lumen_id.models.internal import differentiate

_AT_ONE = 1e-7  # a pole this near to 1 integrates: rounding splits a double pole by about 1e-8
_ROUNDING = 1e-9  # a share of a path's size below which a figure counts as zero
_NEWTON_STEPS = 50
_DIED_OUT, _LONGEST = 1e-4, 2**30  # what is left of any transient at the last lag, and that lag's limit
# Lags are at first all whole numbers, and then thin out, as far as modes that still ring allow.
_FEWEST_PER_OCTAVE, _MOST_PER_OCTAVE, _PER_PERIOD, _RINGING = 32, 512, 12, 1e-3
_PER_DECADE, _BELOW_SLOWEST = 40, 30  # frequencies, and the factor by which they start below the slowest pole
_GROWTH_SHOWN, _FEWEST_SHOWN = 3.0, 10  # time constants of an unstable response, and samples


def _projector(a: np.ndarray, poles: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The spectral projector onto the modes of ``a`` whose nearest among ``poles`` is a chosen one."""
    if not chosen.any():
        return np.zeros_like(a)
    t, z, k = schur(a, sort=lambda re, im: chosen[np.abs(poles - complex(re, im)).argmin()])
    coupling = solve_sylvester(t[:k, :k], -t[k:, k:], t[:k, k:]) if k < len(a) else t[:, k:]
    return z[:, :k] @ (z[:, :k].T + coupling @ z[:, k:].T)


def _evaluated(model: Model, state: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The state's drift followed by the outputs, and ``[[a, b], [c, d]]``, with the state in units of its scale."""
    values, jacobian = (rows[0] for rows in differentiate(model.kernel, np.r_[state, held][None]))
    n, scale = model.order, model.state_scale
    values[:n] = (values[:n] - state) / scale
    jacobian[:n] /= scale[:, None]
    jacobian[:, :n] *= scale
    return values, jacobian


def _newton_matrix(a: np.ndarray) -> np.ndarray:
    """What turns a drift into the move that ends it, integrators apart: the Drazin inverse of ``1 - a``."""
    poles, identity = np.linalg.eigvals(a), np.eye(len(a))
    integrators = _projector(a, poles, np.abs(poles - 1) < _AT_ONE)
    return np.linalg.solve(identity - a + integrators, identity - integrators)


def _steady_state(model: Model, held: np.ndarray) -> np.ndarray | None:
    """The state, stable or not, in which nothing moves but the integrators."""
    n, state = model.order, model.rest_state(held)[: model.order]
    for _ in range(_NEWTON_STEPS):
        values, jacobian = _evaluated(model, state, held)
        if not (np.isfinite(values).all() and np.isfinite(jacobian).all()):
            break
        move = _newton_matrix(jacobian[:n, :n]) @ values[:n]
        state = state + move * model.state_scale
        if np.abs(move).max(initial=0) <= _ROUNDING * np.abs(state / model.state_scale).max(initial=1):
            return state
    return None


class Asymptotes(NamedTuple):
    """Stacked, by output and input. A step's response tends to ``offset + slope k + curvature k (k - 1) / 2``."""

    offset: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray


class LocalModel:
    """``model`` near its steady state under the inputs ``held``, or near its typical state if it has none.

    Attributes:
        steady: Whether it has such a steady state.
        outputs: The outputs there.
        a, b, c, d: The stacked state-space matrices.
    """

    def __init__(self, model: Model, held: np.ndarray) -> None:
        n, found = model.order, _steady_state(model, held)
        self.steady, state = found is not None, model.state_nominal if found is None else found
        values, jacobian = _evaluated(model, state, held)
        if not (np.isfinite(values).all() and np.isfinite(jacobian).all()):
            raise LumenError(
                f"The model has no finite slopes at {model.ports.describe(held)}. "
                "Try inputs nearer its training data."
            )
        self.outputs = values[n:]
        follow = _newton_matrix(jacobian[:n, :n]) * self.steady * model.state_scale[:, None]

        def matrices(other: Model) -> np.ndarray:
            """A change of the parameters also moves the steady state."""
            drift = _evaluated(other, state, held)[0][:n] - values[:n]
            return _evaluated(other, state + follow @ drift, held)[1]

        whole = stack(model, matrices)
        self.a, self.b = whole[:, :n, :n], whole[:, :n, n:]
        self.c, self.d = whole[:, n:, :n], whole[:, n:, n:]
        self.poles = np.linalg.eigvals(self.a[0]).astype(complex)
        self.integrating = np.abs(self.poles - 1) < _AT_ONE
        self.unstable = (np.abs(self.poles) > 1 - _ROUNDING) & ~self.integrating
        self._integrators, self._growing = (
            np.array([_projector(a, self.poles, chosen) for a in self.a])
            for chosen in (self.integrating, self.unstable)
        )
        self._decaying = np.eye(n) - self._integrators - self._growing

    @cached_property
    def rounding(self) -> np.ndarray:
        """By output and input, the size below which a response is a rounding error."""
        reach = np.outer(np.linalg.norm(self.c[0], axis=1), np.linalg.norm(self.b[0], axis=0))
        return _ROUNDING * (reach + np.abs(self.d[0]))

    @cached_property
    def diverges(self) -> np.ndarray:
        """By output and input, whether the path leads through an unstable mode."""
        seen, excited = np.zeros(self.rounding.shape, bool), self._growing[0] @ self.b[0]
        for _ in range(self.unstable.sum()):
            seen |= np.abs(self.c[0] @ excited) > self.rounding
            excited = self.a[0] @ excited / np.abs(self.poles).max()
        return seen

    @cached_property
    def asymptotes(self) -> Asymptotes:
        identity, summed = np.eye(len(self.poles)), self._integrators @ self.b
        settled = np.linalg.solve(identity - self.a @ self._decaying, self._decaying @ self.b)
        return Asymptotes(self.c @ settled + self.d, self.c @ summed, self.c @ (self.a - identity) @ summed)

    @cached_property
    def radii(self) -> np.ndarray:
        """The stacked magnitudes of the unstable poles."""
        own = self.poles[self.unstable]
        if not len(own):
            return np.empty((len(self.a), 0))
        return np.abs(
            [poles[np.abs(poles - own[:, None]).argmin(axis=1)] for poles in np.linalg.eigvals(self.a)]
        )

    @cached_property
    def growth_time(self) -> float:
        """The time constant of the fastest unstable mode, or the period of one that hardly grows."""
        rates = np.log(self.poles[self.unstable])
        return float(1 / np.maximum(rates.real, np.abs(rates.imag) / (4 * np.pi)).max(initial=1 / _LONGEST))

    @cached_property
    def lags(self) -> np.ndarray:
        """The samples after a step at which its response is computed, until every transient is over."""
        order, power, last = len(self.poles), self.a[0] @ self._decaying[0], 1
        while np.abs(power).max(initial=0) > _DIED_OUT and last < _LONGEST:
            power, last = power @ power, 2 * last
        last = max(last, 2 * (order + _FEWEST_PER_OCTAVE), self.last_unstable_lag * self.unstable.any())
        angles, radii, lags = np.abs(np.angle(self.poles)), np.abs(self.poles).clip(max=1), [0]
        while (lag := lags[-1]) < last:
            fastest = angles[radii**lag > _RINGING].max(initial=1 / _LONGEST)
            stride = min((lag - order) / _FEWEST_PER_OCTAVE, 2 * np.pi / fastest / _PER_PERIOD)
            lags.append(lag + 2 ** int(np.log2(max(stride, lag / _MOST_PER_OCTAVE, 1))))
        return np.array(lags)

    @property
    def last_unstable_lag(self) -> int:
        return max(round(_GROWTH_SHOWN * self.growth_time), _FEWEST_SHOWN)

    def steps(self, source: int) -> np.ndarray:
        """The stacked responses to a unit step on one input, by output and lag. Unstable ones end in NaN."""
        bounded = self._decaying + self._integrators
        steps = self._steps(self.a @ bounded, bounded @ self.b[:, :, [source]], self.lags)
        if (diverging := self.diverges[:, source]).any():
            early = self.lags[self.lags <= self.last_unstable_lag]
            steps[:, diverging] = np.nan
            steps[:, diverging, : len(early)] = self._steps(self.a, self.b[:, :, [source]], early)[
                :, diverging
            ]
        return steps + self.d[:, :, [source]]

    def _steps(self, a: np.ndarray, b: np.ndarray, lags: np.ndarray) -> np.ndarray:
        states, stride = [np.zeros_like(b)], 1
        for wanted in np.diff(lags):
            while stride < wanted:
                a, b, stride = a @ a, a @ b + b, 2 * stride
            states.append(a @ states[-1] + b)
        return self.c @ np.concatenate(states, axis=2)

    def frequencies(self, dead_time: int) -> np.ndarray:
        """Radians per sample, from below the slowest pole and the dead time up to the Nyquist frequency."""
        rates = np.log(self.poles[~self.integrating & (np.abs(self.poles) > _ROUNDING)])
        lowest = np.abs(rates).min(initial=1 / (1 + dead_time + len(self.poles))) / _BELOW_SLOWEST
        grid = np.geomspace(lowest, np.pi, round(_PER_DECADE * np.log10(np.pi / lowest)))
        # A sharp resonance would fall between them, so its peak and its half-power points are added.
        spacing = 10 ** (1 / _PER_DECADE) - 1
        sharp = rates[(np.abs(rates.real) < spacing * rates.imag) & (np.abs(rates.real) > _ROUNDING)]
        peaks = (sharp.imag + np.outer([-1, 0, 1], sharp.real)).ravel()
        return np.union1d(grid, peaks[peaks < np.pi])


class FrequencyResponse:
    """``c (z - a)⁻¹ b + d`` on the unit circle. The two halves of that product also give its changes."""

    def __init__(self, local: LocalModel, frequencies: np.ndarray) -> None:
        self._local, (a, b, c) = local, (local.a[0], local.b[0], local.c[0])
        inverses = (np.linalg.inv(z * np.eye(len(a)) - a) for z in np.exp(1j * frequencies))
        self._states, self._readout = map(np.array, zip(*((r @ b, c @ r) for r in inverses), strict=True))

    def of(self, source: int) -> tuple[np.ndarray, np.ndarray]:
        """One input's response by output and frequency, and how far each deviation moves it."""
        local, states = self._local, self._states[:, :, source].T
        b, d = local.b[:, :, [source]], local.d[:, :, [source]]
        driven = self._readout @ (changes_of(local.a) @ states + changes_of(b)).T
        return local.c[0] @ states + d[0], changes_of(local.c) @ states + changes_of(d) + driven.T
