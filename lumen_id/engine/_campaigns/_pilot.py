"""What moves the valves in a campaign: an excitation that keeps the limits, or a simple feedback loop."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from lumen_id._compiled import jit
from lumen_id.control import Episode
from lumen_id.control.internal import Plant, Simulator, step_plant
from lumen_id.engine._plant._conditions import HEALTH
from lumen_id.engine._plant._engine import Engine
from lumen_id.engine._plant._envelopes import task_limits
from lumen_id.engine._plant._operating_map import output_names, setpoint_grid
from lumen_id.engine._plant._signals import DT

# Random steps on each valve: the range of their length in seconds, their largest share of the opening, and
# the share of them that are not zero. Slow steps, dither, and the kicks that a fast controller gives.
_LAYERS = (((1.0, 6.0), 0.12, 0.8), ((0.1, 0.8), 0.10, 0.5), ((0.1, 0.4), 0.6, 0.06))
# The fuel shaft is slow, so a controller drives TFV to its stops, and for longer.
_TFV_LAYER = ((0.2, 0.9), 1.2, 0.08)
_QUIET_START = 1.0  # seconds
_COMPENSATED = 0.8  # the share of a change of health that the openings make up for
_GUARD = 0.015  # how far inside a limit the excitation is turned back
_REMEDY = 0.025  # the share by which the openings then change at each try
_SOFTENING = 0.2  # the share of the plan's last moves that each try takes back
_BACK, _TRIES, _FADE = 8, 16, 0.97  # samples to go back, tries in one place, and a remedy's decay per sample
_TREND, _PASSED = 4, 3  # samples that show an output's direction, and that leave a difficult place behind
# Gains of the p_cc and r_of loops. The integral ones are per second.
_PROPORTIONAL, _INTEGRAL = (0.8, 0.25), (0.6, 0.7)
_SMOOTHING = 0.3  # the share of a new error in its low-pass
# Two high-passes of the plan are added to it: their rates per sample, and each one's lead on TFV and TOV.
# The fuel shaft is slow, and heat overshoots.
_LEAD_RATES, _LEADS = (0.13, 0.008), ((2.0, -0.7), (-0.27, -0.12))


@dataclass(frozen=True)
class _Sensitivity:
    """Mid-envelope, in shares of the openings: their effect after 1 s, and their answer to each factor."""

    outputs: np.ndarray
    health: np.ndarray


@cache
def _sensitivity(envelope: str, valves: int) -> _Sensitivity:
    grid = setpoint_grid(envelope, valves)
    openings = grid.commands[len(grid.pressures) // 2, len(grid.ratios) // 2]
    linear = Engine(envelope=envelope, valves=valves, outputs=output_names(valves)).linearize(inputs=openings)
    state = np.zeros_like(linear.b)
    for _ in range(round(1.0 / DT)):
        state = linear.a @ state + linear.b
    static = linear.static_gain()[:2]
    answer = np.zeros((valves, len(HEALTH)))
    answer[:2] = -np.linalg.solve(static[:, :2] * openings[:2], static[:, valves:])
    return _Sensitivity((linear.c @ state)[:, :valves] * openings, answer)


def _trim_plan(episode: Episode) -> np.ndarray:
    """The healthy engine's openings at each set point, scaled to start from those of this engine."""
    grid = setpoint_grid(episode.metadata["envelope"], len(episode.commands))
    plan = grid.lookup(grid.commands, episode.references)
    return plan * (episode.commands / plan[0])


def excitation_plan(
    episode: Episode, rng: np.random.Generator, *, strength: float, compensate: bool
) -> np.ndarray:
    """Openings that roam the envelope. With ``compensate`` they follow the health, as under control."""
    plan = _trim_plan(episode)
    samples, valves = plan.shape
    shift = np.zeros_like(plan)
    for valve in range(valves):
        for (shortest, longest), size, share in _LAYERS if valve else (*_LAYERS, _TFV_LAYER):
            count = int(samples * DT / shortest) + 1
            ends = np.cumsum(rng.uniform(shortest, longest, count)) + _QUIET_START
            levels = rng.uniform(-size, size, count + 1) * (rng.random(count + 1) < share)
            levels[0] = 0.0
            shift[:, valve] += strength * levels[np.searchsorted(ends, DT * np.arange(samples))]
    if compensate:
        change = episode.conditions[:, : len(HEALTH)] - episode.conditions[0, : len(HEALTH)]
        shift += _COMPENSATED * change @ _sensitivity(episode.metadata["envelope"], valves).health.T
    return plan * np.exp(shift)


def run_within_limits(simulator: Simulator, plan: np.ndarray, first: int, last: int) -> int:
    """Follow ``plan`` as the enforced limits allow between two samples. Returns the last one reached."""
    guards = _guards(simulator.episodes[0].metadata["envelope"], plan.shape[1])
    return _govern(simulator.plant, 0, plan, *guards, first, last)


@cache
def _guards(envelope: str, valves: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each output: its lower and upper guard, and the shares of the openings that raise it."""
    names, gains = output_names(valves), _sensitivity(envelope, valves).outputs
    low, high = np.full(len(names), -np.inf), np.full(len(names), np.inf)
    for limit in task_limits(valves):
        if limit.enforced:
            row = names.index(limit.name)
            low[row], high[row] = limit.low * (1 + _GUARD), limit.high * (1 - _GUARD)
    return low, high, _REMEDY * gains / np.linalg.norm(gains, axis=1, keepdims=True)


@jit
def _govern(
    plant: Plant,
    place: int,
    plan: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    remedies: np.ndarray,
    first: int,
    last: int,
) -> int:
    """A command governor that backtracks. It uses no reading, so noise has no effect.

    When an output passes a guard, the run goes back a little, softens the plan's moves since then, and adds
    that output's remedy or its opposite. The addition fades over some seconds.
    """
    added, bend, commands = np.zeros(plan.shape), np.zeros(plan.shape), np.zeros(plan.shape[1])
    k = furthest = tries = 0
    while k < len(plan) - 1:
        for i in range(len(commands)):
            bend[k, i] = added[k, i] + (_FADE * bend[k - 1, i] if 0 < k < last else 0.0)
            commands[i] = min(max(plan[k, i], plant.limits.low[i]), plant.limits.high[i]) + bend[k, i]
        tripped = step_plant(plant, place, k, commands)
        k += 1
        if k >= furthest + _PASSED:
            furthest, tries = k, 0
        worst, culprit, sign = 0.0, -1, 0.0
        for j in range(len(low) if first < k <= last else 0):
            value, before = plant.truth[k, place, j], plant.truth[max(k - _TREND, 0), place, j]
            for guard, outward in (low[j], -1.0), (high[j], 1.0):
                excess = outward * (value - guard) / abs(guard)  # NaN where there is no guard
                if excess > worst and outward * (value - before) > 0.0:
                    worst, culprit, sign = excess, j, -outward
        if culprit >= 0 and tries < _TRIES:
            end, k, tries = k, max(k - _BACK, first), tries + 1
            for i in range(len(commands)):
                added[k, i] += sign * remedies[culprit, i] * plant.applied[k, place, i]
                for later in range(k + 1, end + 1):
                    plan[later, i] += _SOFTENING * (plan[k, i] - plan[later, i])
        elif tripped:
            break
    return k


def run_under_feedback(simulator: Simulator) -> int:
    """Track the set points with trim and a decoupled PI on TFV and TOV. Returns the last sample."""
    episode = simulator.episodes[0]
    inverse = np.linalg.inv(_sensitivity(episode.metadata["envelope"], len(episode.commands)).outputs[:2, :2])
    return _follow(simulator.plant, 0, _trim_plan(episode), inverse * _PROPORTIONAL, inverse * _INTEGRAL * DT)


@jit
def _follow(
    plant: Plant, place: int, plan: np.ndarray, proportional: np.ndarray, integral: np.ndarray
) -> int:
    """The gains map errors to shares of the plan. The set points trail, to let the first lead act."""
    loops, references = len(proportional), plant.scripts.references
    sums, errors, lagging = np.zeros(loops), np.zeros(loops), np.zeros(loops)
    passed = np.zeros((len(_LEADS), loops))
    for k in range(len(plan) - 1):
        before, commands = max(k - 1, 0), plan[k].copy()
        for j in range(loops):
            setpoint = references[k, place, j]
            lagging[j] = (1.0 - _LEAD_RATES[0]) * lagging[j] + (setpoint - references[before, place, j])
            errors[j] += _SMOOTHING * (setpoint - lagging[j] - plant.readings[k, place, j] - errors[j])
        for i in range(loops):
            for row, rate in enumerate(_LEAD_RATES):
                passed[row, i] = (1.0 - rate) * passed[row, i] + plan[k, i] - plan[before, i]
                commands[i] += _LEADS[row][i] * passed[row, i]
            for j in range(loops):
                commands[i] += plan[k, i] * proportional[i, j] * errors[j]
                sums[i] += plan[k, i] * integral[i, j] * errors[j]
            # Anti-windup: the integral at most halves an opening, or takes it just past its stop.
            sums[i] = min(max(sums[i], -0.5 * plan[k, i]), plant.limits.high[i] - 0.95 * plan[k, i])
            commands[i] += sums[i]
        if step_plant(plant, place, k, commands):
            return k + 1
    return len(plan) - 1
