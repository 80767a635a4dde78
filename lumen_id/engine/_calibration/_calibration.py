"""Fit the engine's free parameters to DLR's published figures."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, atomic
from lumen_id._progress import log
from lumen_id.engine._calibration import _published as published
from lumen_id.engine._plant._engine import Engine
from lumen_id.engine._plant._envelopes import (
    LIMITS,
    OPENINGS_AT_40_BAR,
    SCHEDULE_PRESSURES,
    SCHEDULE_RATIOS,
    find_envelope,
)
from lumen_id.engine._plant._parameters import PARAMETERS
from lumen_id.engine._plant._signals import DT

_FITTED = {name: parameter for name, parameter in PARAMETERS.items() if parameter.origin == "fitted"}


@dataclass(frozen=True)
class _Point:
    """A steady state to reach. The fit chooses the first ``free`` openings, starting from ``openings``.

    ``targets`` maps a signal to its value and the miss that counts as one. The first ``limits`` must hold.
    """

    openings: tuple[float, ...]
    free: int
    targets: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    limits: int = 0
    most: float = 0.95


def _set_point(p_cc: float, r_of: float) -> dict[str, tuple[float, float]]:
    return {"p_cc": (p_cc, 0.2), "r_of": (r_of, 0.02)}


_MISSES = {"p_cc": 0.03, "r_of": 0.004, "t_rc": 1.5, "t_lng": 1.5, "p_rc": 0.5, "channel_loss": 0.5}
_POINTS = {
    "40 bar": _Point(
        OPENINGS_AT_40_BAR,
        0,
        {name: (value, _MISSES.get(name, 0.025)) for name, value in published.POINT_40_BAR.items()}
        | {"m_turbines": (0.59, 0.1), "t_turbine": (590.0, 25.0), "t_wall": (700.0, 80.0)},
    ),
    # The speeds are those of the turbopumps' own tests, at about these flows.
    "60 bar": _Point(
        (0.5, 0.3, 0.55, 0.9, 0.75, 0.5),
        6,
        {name: (value, _MISSES.get(name, 0.01)) for name, value in published.POINT_60_BAR.items()}
        | {"n_otp": (22_000.0, 700.0), "n_ftp": (41_000.0, 2500.0), "x_ocv": (0.75, 0.1)},
        most=1.0,
    ),
    "public, high": _Point((0.6, 0.32, *OPENINGS_AT_40_BAR[2:]), 2, _set_point(50.0, 3.05), 5, most=0.66),
    "public, low": _Point((0.23, 0.17, *OPENINGS_AT_40_BAR[2:]), 2, _set_point(35.0, 3.55), 5),
    "80 bar, rich": _Point((0.7, 0.45, 0.4, 0.4, 0.9, 0.2), 5, _set_point(80.0, 3.0), 8, most=0.92),
    "80 bar, lean": _Point((0.55, 0.7, 0.4, 0.4, 0.9, 0.2), 5, _set_point(80.0, 3.8), 8, most=0.92),
}


def calibrate(path: PathLike | None = None) -> dict[str, Any]:
    """Fit the engine to DLR's figures, from fixed starting values. It takes about a minute.

    Returns the fitted ``parameters``, the openings at the 60 bar ``cooling_point`` and the valve
    ``schedules``, and writes them to ``path`` as JSON. ``Engine(result["parameters"])`` is the new engine.
    """
    parameters, cooling_point = fit_parameters()
    schedules = {str(valves): fit_schedule(parameters, valves) for valves in (5, 6)}
    result = {"format": 1, "parameters": parameters, "cooling_point": cooling_point, "schedules": schedules}
    if path is not None:
        with atomic(path) as scratch:
            scratch.write_text(json.dumps(result, indent=1) + "\n", "utf-8")
    return result


def fit_schedule(parameters: dict[str, float], valves: int) -> list[list[list[float]]]:
    """Openings by pressure and mixture ratio that keep clear of every limit and of the valves' stops."""
    from scipy.optimize import least_squares

    engine, envelope = published.bench_engine(parameters), find_envelope("full", valves)
    typical, fixed = np.array(envelope.openings[:valves]), envelope.openings[valves:]

    def misses(openings: np.ndarray, p_cc: float, r_of: float) -> list[float]:
        values = published.at_rest(engine, (*openings, *fixed))
        return [
            *((values[name] - value) / unit for name, (value, unit) in _set_point(p_cc, r_of).items()),
            *(40 * max(0.06 - limit.margin(values[limit.name]), 0) for limit in LIMITS[1:]),
            *(0.5 * np.log(openings / typical)),
            *(3 * np.maximum(openings[:2] - 0.45, 0)),
        ]

    low, high = np.transpose(envelope.ranges)
    bounds = (low + 0.02, high - 0.02)

    def best(*setpoint: float) -> list[float]:
        found = least_squares(misses, typical, bounds=bounds, args=setpoint, diff_step=1e-5)
        return found.x.round(4).tolist()

    return [[best(p_cc, r_of) for r_of in SCHEDULE_RATIOS] for p_cc in SCHEDULE_PRESSURES]


def fit_parameters() -> tuple[dict[str, float], list[float]]:
    """The fitted parameters, and the openings at the 60 bar cooling point."""
    from scipy.optimize import least_squares

    first = [parameter.guess for parameter in _FITTED.values()]
    low, high = [p.low for p in _FITTED.values()], [p.high for p in _FITTED.values()]
    for point in _POINTS.values():
        first += point.openings[: point.free]
        low += [0.02] * point.free
        high += [point.most] * point.free
    origin, span = np.array(low), np.subtract(high, low)
    scaled, count = (first - origin) / span, len(_FITTED)
    guess = scaled[:count].copy()

    def unpack(scaled: np.ndarray) -> tuple[tuple[float, ...], dict[str, tuple[float, ...]]]:
        values = iter((origin + span * scaled).tolist())
        parameters = tuple(next(values) for _ in _FITTED)
        return parameters, {
            name: (*(next(values) for _ in range(point.free)), *point.openings[point.free :])
            for name, point in _POINTS.items()
        }

    def residuals(scaled: np.ndarray) -> np.ndarray:
        parameters, openings = unpack(scaled)
        misses = [_point_misses(parameters, name, openings[name]) for name in _POINTS]
        return np.concatenate([*misses, _step_misses(parameters), scaled[:count] - guess])

    # Openings first: a point that starts far off would drag the parameters away from the step responses.
    scaled[count:] = least_squares(
        lambda openings: residuals(np.r_[guess, openings]),
        scaled[count:],
        bounds=(0, 1),
        diff_step=1e-5,
        ftol=1e-3,
    ).x
    result = least_squares(residuals, scaled, bounds=(0, 1), diff_step=1e-5, ftol=1e-4, max_nfev=70)
    log.info("Fitted %d parameters in %d steps, to a cost of %.2f.", count, result.njev, result.cost)
    parameters, openings = unpack(result.x)
    rounded = {name: float(f"{value:.5g}") for name, value in zip(_FITTED, parameters, strict=True)}
    return rounded, [round(opening, 4) for opening in openings["60 bar"]]


@lru_cache(4)
def _engine(parameters: tuple[float, ...]) -> Engine:
    return published.bench_engine(dict(zip(_FITTED, parameters, strict=True)))


@lru_cache(1024)
def _point_misses(parameters: tuple[float, ...], name: str, openings: tuple[float, ...]) -> list[float]:
    point = _POINTS[name]
    try:
        values = published.at_rest(_engine(parameters), openings)
    except LumenError:
        return [1e3] * (len(point.targets) + point.limits)
    misses = [(values[signal] - value) / unit for signal, (value, unit) in point.targets.items()]
    return misses + [
        200 * max(0.025 - limit.margin(values[limit.name]), 0) for limit in LIMITS[: point.limits]
    ]


@lru_cache(128)
def _step_misses(parameters: tuple[float, ...]) -> list[float]:
    """Each miss pulls gently, and hard once it nears its tolerance."""
    responses = published.step_responses(_engine(parameters), 30.0)
    pressure, excess = responses["tfv"]["p_cc"], published.TFV_PEAK - published.STATIC_GAINS["tfv"]["p_cc"]
    shares = [(pressure.peak - published.TFV_PEAK) / (0.1 * excess)]
    shares.append((pressure.overshoot / published.TFV_OVERSHOOT - 1) / 0.1)
    for valve, gains in published.STATIC_GAINS.items():
        shares += [(responses[valve][n].gain - g) / published.gain_tolerance(g) for n, g in gains.items()]
    misses = [*shares, *(10 * max(abs(share) - 0.85, 0) for share in shares)]
    for valve, times in published.SETTLING_TIMES.items():
        for name, time in times.items():
            remaining = responses[valve][name].remaining / published.BAND
            early, on_time, late = np.interp(
                (time + np.array([-0.85, 0, 0.85]) * published.settling_tolerance(time)) / DT,
                np.arange(len(remaining)),
                remaining,
            )
            required = valve in published.STATIC_GAINS
            misses.append((2.0 if required else 0.4) * np.tanh(on_time - 1))
            misses += [30 * required * max(miss, 0) for miss in (1.02 - early, late - 0.98)]
    return misses
