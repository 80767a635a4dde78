"""Low-order process models, and the simplest of them that fits a step response. Time is in samples.

With gain K and dead time θ, they are ``K exp(-θ s)`` over 1, ``τ s + 1`` or ``T² s² + 2 ζ T s + 1``, with or without
a zero ``τz s + 1`` and an integrator ``1 / s``.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import leastsq

from lumen_id.models.internal import half_width

# Misfits, as shares of the response's size. Beyond the model's own uncertainty, the first ends the search, and the
# second is the most that passes. The third is the most that passes however uncertain the model is.
CLOSE, ADEQUATE, _LOOSEST = 0.01, 0.05, 0.15
_WORTH_A_PARAMETER = 2.0  # the factor by which a less simple form must cut the misfit
_SETTLED, _FEWEST = (
    0.02,
    10,
)  # the band of the settling time, and the samples that are watched beyond that time
_LOG_RANGE = 30.0  # of the parameters that are logarithms
_CRITICAL = 1e-10  # the least size of ζ² - 1, which keeps the two poles apart
_DIFFERENCE, _TOLERANCE, _EVALUATIONS = 1e-6, 1e-6, 40  # of the Jacobian and the optimiser, by parameter
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)

Figure = tuple[float, float, float]  # a value, and the ends of its interval


class Form(NamedTuple):
    """Its parameters are K, θ, then log τ or log T and log ζ, then K τz."""

    name: str
    integrates: bool
    order: int
    zero: bool = False

    @property
    def jumps(self) -> bool:
        """Whether the output jumps at the dead time, which samples then show only as a whole number."""
        return self.order + self.integrates == self.zero

    def step(self, parameters: np.ndarray, lags: np.ndarray) -> np.ndarray:
        gain, dead_time, *rest = parameters.tolist()
        time = np.maximum(lags - dead_time, 0.0)
        scales = [math.exp(min(max(value, -_LOG_RANGE), _LOG_RANGE)) for value in rest[: self.order]]
        # The denominator's own step response and its slope, and what its ramp response trails the ramp by.
        if self.order == 0:
            level, slope, trail = np.ones_like(time), 0.0, 0.0
        elif self.order == 1:
            left = np.exp(time / -scales[0])
            level, slope = 1 - left, left / scales[0]
            trail = scales[0] * level if self.integrates else 0.0
        else:
            period, damping = scales
            square = damping**2 - 1
            root = 1j * math.sqrt(-square) if square < -_CRITICAL else math.sqrt(max(square, _CRITICAL))
            slow, fast = -1 / (period * (damping + root)), -(damping + root) / period
            first = np.exp(slow * time)
            apart = ((first - np.exp(fast * time)) / (slow - fast)).real
            level, slope = 1 - first.real + slow.real * apart, apart / period**2
            trail = 2 * damping * period * level + apart if self.integrates else 0.0
        if self.integrates:
            level, slope = time - trail, level
        response = gain * level + rest[-1] * slope if self.zero else gain * level
        return response * (lags >= dead_time) if self.jumps else response


FORMS = (  # the simplest first
    Form("static", False, 0),
    Form("first order", False, 1),
    Form("second order", False, 2),
    Form("first order with zero", False, 1, True),
    Form("second order with zero", False, 2, True),
    Form("integrator", True, 0),
    Form("integrator and lag", True, 1),
    Form("integrator with zero", True, 0, True),
    Form("integrator and lag with zero", True, 1, True),
    Form("integrator and second order", True, 2),
    Form("integrator and second order with zero", True, 2, True),
)


@dataclass(frozen=True)
class StepResponse:
    """A response at some ``lags``, the first of which lies before the step. It tends to ``offset + slope lags``.

    ``changes`` and ``gain_changes`` say how far each of the model's deviations moves the values and the gain.
    ``earliest`` is the least dead time that is causal.
    """

    lags: np.ndarray
    values: np.ndarray
    changes: np.ndarray
    offset: float
    slope: float
    gain_changes: np.ndarray
    earliest: float

    @property
    def gain(self) -> float:
        return self.slope or self.offset

    @cached_property
    def settling_time(self) -> float:
        """From when the response stays near its asymptote, by a share of the furthest that it was from it."""
        distance = np.abs(self.values - self.offset - self.slope * self.lags)
        moving = np.flatnonzero(distance > _SETTLED * distance.max())
        return float(self.lags[min(moving.max(initial=0) + 1, len(self.lags) - 1)])

    @cached_property
    def size(self) -> float:
        """The largest value, or for an integrator the largest until it has settled on its ramp."""
        last = self.settling_time + _FEWEST if self.slope else np.inf
        return float(np.abs(self.values[self.lags <= last]).max())

    @cached_property
    def watched(self) -> slice:
        """The lags that a fit uses."""
        return slice(np.searchsorted(self.lags, 2 * self.settling_time + _FEWEST, "right"))

    @cached_property
    def levelling(self) -> np.ndarray:
        """What settles at the gain: the values, or an integrator's slope."""
        return np.gradient(self.values, self.lags) if self.slope else self.values

    def reaches(self, share: float) -> float:
        """When `levelling` first gets to this share of its largest size."""
        size = np.abs(self.levelling)
        k = max(int(np.argmax(size >= share * size.max())), 1)
        return float(np.interp(share * size.max(), size[k - 1 : k + 1], self.lags[k - 1 : k + 1]))

    @cached_property
    def weights(self) -> np.ndarray:
        """Equal times count equally during the rise, and equal factors after it, so a slow tail cannot take over."""
        lags, rise = self.lags[self.watched], max(self.reaches(0.63), 1.0)
        return np.sqrt(np.gradient(lags) / np.maximum(lags, rise)) / self.size


@dataclass(frozen=True)
class ProcessModel:
    """A form that was fitted to a response.

    Attributes:
        changes: How far each of the model's deviations moves the parameters.
        misfit: The largest error, as a share of the response's size.
        excess: The same, of what lies beyond the error's own interval.
    """

    form: Form
    parameters: np.ndarray
    changes: np.ndarray
    misfit: float
    excess: float

    @np.errstate(all="ignore")
    def figures(self) -> dict[str, Figure]:
        """The time constants and so on. Those that are positive have their intervals from their logarithms."""
        values, widths, form = self.parameters, half_width(self.changes), self.form
        ends = np.array([values, values - widths, values + widths])
        found = {"dead_time": ends[:, 1]}
        if form.jumps:
            found["dead_time"] = ends[:, 1] - [0, 1, 0]
        scales = np.exp(ends)
        if form.order == 1:
            found["time_constant"] = scales[:, 2]
        if form.order == 2:
            found |= {"natural_frequency": 1 / scales[[0, 2, 1], 2], "damping": scales[:, 3]}
            if values[3] >= 0:
                found |= self._two_time_constants()
        if form.zero:
            lead = values[-1] / values[0]
            width = half_width((self.changes[:, -1] - lead * self.changes[:, 0]) / values[0])
            found["zero_time_constant"] = np.array([lead, lead - width, lead + width])
        return {name: (value, low, high) for name, (value, low, high) in found.items()}

    def _two_time_constants(self) -> dict[str, np.ndarray]:
        """Their ranges over the ellipse of log T and log ζ, since their slopes are infinite at ζ = 1."""
        changes, centre = self.changes[:, 2:4], self.parameters[2:4, None]
        axes = np.linalg.eigh(changes.T @ changes)[1]
        ellipse = centre + axes * half_width(changes @ axes) @ [_CIRCLE.real, _CIRCLE.imag]
        period, damping = np.exp(np.hstack([centre, ellipse]).clip(-_LOG_RANGE, _LOG_RANGE))
        spread = np.exp(np.arccosh(np.maximum(damping, 1)))
        both = {"time_constant": period * spread, "second_time_constant": period / spread}
        return {name: np.array([times[0], times.min(), times.max()]) for name, times in both.items()}


def _starts(form: Form, response: StepResponse, simpler: list[ProcessModel]) -> Iterator[list[float]]:
    """Values for the parameters after the gain."""
    lags, level, gain = response.lags[response.watched], response.levelling[response.watched], response.gain
    if form.jumps:
        moves = np.abs(np.diff(response.values) / np.diff(response.lags))
        jump = int(np.argmax(moves >= moves.max() / 4)) + 1
        onset, lead = response.lags[jump], response.values[jump] - gain * form.order
        time = max((response.settling_time - onset) / -math.log(_SETTLED), 0.1)
        yield [
            onset,
            *[math.log(time)] * form.order,
            *[(lead + gain) * time if form.order else lead] * form.zero,
        ]
        return
    if form.order == 0:
        yield [-response.offset / gain]
        return
    early, late = response.reaches(0.283), response.reaches(0.632)  # Smith's two points, a third of τ and τ
    time = max(1.5 * (late - early), 0.1)
    if not form.zero:
        yield (
            [late - time, math.log(time)] if form.order == 1 else [late - 1.2 * time, math.log(time / 2), 0.2]
        )
    for other in simpler:
        if form.zero and other.form.order == form.order and not other.form.zero:
            yield [*other.parameters[1:], 0.0]
    # Integrated as often as its order, the differential equation is linear in its coefficients.
    onset = max(response.reaches(_SETTLED) - 0.5, response.earliest)
    time, once = lags - onset, cumulative_trapezoid(level, lags, initial=0)
    twice, after = cumulative_trapezoid(once, lags, initial=0), time > 0
    if form.order == 1:
        columns, target = [level, np.ones_like(time)], gain * time - once
    else:
        columns, target = [level, once, np.ones_like(time), time], gain * time**2 / 2 - twice
    weights = (response.weights / np.maximum(time, 1) ** (form.order - 1))[after]
    found = np.linalg.lstsq(np.array(columns).T[after] * weights[:, None], target[after] * weights)[0]
    if (found[: form.order] > 0).all() and (form.order == 2 or form.zero):
        period = found[0] ** (1 / form.order)
        damping = [math.log(found[1] / (2 * period))] if form.order == 2 else []
        yield [onset, math.log(period), *damping, *[-found[-1]] * form.zero]


def _fitted(form: Form, response: StepResponse, simpler: list[ProcessModel]) -> ProcessModel:
    """Least squares with the gain held at its true value, and the changes through that fit's Jacobian."""
    watched, weights, size = response.watched, response.weights, response.size
    lags, values, fixed = response.lags[watched], response.values[watched], 1 + form.jumps

    def causal(start: np.ndarray, free: np.ndarray) -> np.ndarray:
        parameters = np.concatenate([start[:fixed], free])
        parameters[1] = max(parameters[1], response.earliest)
        return parameters

    def errors(free: np.ndarray, start: np.ndarray) -> np.ndarray:
        return (form.step(causal(start, free), lags) - values) * weights

    def optimised(rest: list[float]) -> np.ndarray:
        start = np.array([response.gain, max(rest[0], response.earliest), *rest[1:]])
        if len(start) == fixed:
            return start
        options = {"ftol": _TOLERANCE, "xtol": _TOLERANCE, "maxfev": _EVALUATIONS * len(start)}
        return causal(start, leastsq(errors, start[fixed:], (start,), full_output=True, **options)[0])

    found = map(optimised, _starts(form, response, simpler))
    best = min(found, key=lambda parameters: np.sum(errors(parameters[fixed:], parameters) ** 2))
    error = np.abs(form.step(best, response.lags) - response.values)
    changes, allowed = np.zeros((len(response.changes), len(best))), np.zeros_like(error)
    if len(changes):
        moves = np.diag(_DIFFERENCE * np.r_[size, 1, [1] * form.order, [size] * form.zero])
        jacobian = np.array(
            [(form.step(best + m, lags) - form.step(best - m, lags)) / m.sum() / 2 for m in moves]
        )
        changes[:, 0] = response.gain_changes
        left = response.changes[:, watched] - np.outer(changes[:, 0], jacobian[0])
        changes[:, fixed:] = left * weights @ np.linalg.pinv(jacobian[fixed:] * weights)
        absorbing = jacobian[2 if best[1] == response.earliest else fixed :]  # not a dead time at its bound
        allowed[watched] = half_width(left - left * weights @ np.linalg.pinv(absorbing * weights) @ absorbing)
    return ProcessModel(
        form, best, changes, error.max() / size, max((error - allowed)[watched].max(), 0) / size
    )


def simplest_fit(response: StepResponse) -> tuple[ProcessModel, bool]:
    """The simplest process model that fits and True, or the nearest one and False.

    A model fits if it is `CLOSE`. Failing that, it must be `ADEQUATE`, and no other may be much closer.
    """
    tried: list[ProcessModel] = []
    for form in FORMS:
        if form.integrates == bool(response.slope):
            tried.append(fit := _fitted(form, response, tried))
            if fit.excess <= CLOSE and fit.misfit <= _LOOSEST:
                return fit, True
    adequate = [fit for fit in tried if fit.excess <= ADEQUATE and fit.misfit <= _LOOSEST]
    if not adequate:
        return min(tried, key=lambda fit: fit.misfit), False
    least = min(fit.excess for fit in adequate)
    return next(fit for fit in adequate if fit.excess <= _WORTH_A_PARAMETER * least), True
