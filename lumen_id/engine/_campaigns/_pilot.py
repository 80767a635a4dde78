"""What moves the valves in a campaign: an excitation that keeps the limits, or a simple feedback loop."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from lumen_id.control import Episode
from lumen_id.control.internal import Simulator, follow, govern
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
_QUIET_START = 1.0
_GUARD = 0.015  # how far inside a limit the excitation is turned back
_REMEDY = 0.025  # the share by which the openings then change at each try
# Gains of the p_cc and r_of loops. The integral ones are per second.
_PROPORTIONAL, _INTEGRAL = (0.8, 0.25), (0.6, 0.7)
# Rates per sample, and the lead (or lag) on TFV and TOV: the fuel shaft is slow, and heat overshoots.
_SHAPING = ((0.13, 2.0, -0.7), (0.008, -0.27, -0.12))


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
        shift += 0.8 * change @ _sensitivity(episode.metadata["envelope"], valves).health.T
    return plan * np.exp(shift)


def run_within_limits(simulator: Simulator, place: int, plan: np.ndarray, first: int, last: int) -> int:
    """Follow ``plan`` as the enforced limits allow between two samples. Returns the last one reached."""
    guards, remedies = _guards(simulator.episodes[place].metadata["envelope"], plan.shape[1])
    return govern(simulator.fields, place, plan, guards, remedies, first, last)


@cache
def _guards(envelope: str, valves: int) -> tuple[np.ndarray, np.ndarray]:
    names = output_names(valves)
    guards = np.tile([-1e30, 1e30], (len(names), 1))
    for limit in task_limits(valves):
        if limit.enforced:
            guards[names.index(limit.name)] = np.clip(
                [limit.low * (1 + _GUARD), limit.high * (1 - _GUARD)], -1e30, 1e30
            )
    gains = _sensitivity(envelope, valves).outputs
    return guards, _REMEDY * gains / np.linalg.norm(gains, axis=1, keepdims=True)


def run_under_feedback(simulator: Simulator, place: int) -> int:
    """Track the set points with trim and a decoupled PI on TFV and TOV. Returns the last sample."""
    episode = simulator.episodes[place]
    valves = len(episode.commands)
    inverse = np.zeros((valves, 2))
    inverse[:2] = np.linalg.inv(_sensitivity(episode.metadata["envelope"], valves).outputs[:2, :2])
    gains = np.array([inverse * _PROPORTIONAL, inverse * _INTEGRAL * DT])
    shaping = np.zeros((len(_SHAPING), 1 + valves))
    shaping[:, :3] = _SHAPING
    return follow(simulator.fields, place, _trim_plan(episode), gains, shaping)
