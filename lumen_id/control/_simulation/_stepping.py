"""The compiled steps of an episode: the plant, its sensors and the reward, and two ways to drive it."""

from typing import Any, NamedTuple

import numpy as np

from lumen_id._compiled import Function, cached, finite, jit
from lumen_id.models.internal import call_step


def _borrowing(function: Function) -> Function:
    """Like `jit`, for code that allocates nothing. It saves counting references to a `Plant`'s arrays."""
    return cached(function, nogil=True, _nrt=False)


class Plant(NamedTuple):
    """A batch of episodes as arrays. Tables over time go by sample, then episode; other arrays by episode.

    Row k of ``applied`` is the command that follows reading k. A row of ``limits`` is low, high and penalty.
    ``spans`` holds where each sensor's non-zero ``taps`` start and end.
    """

    address: int
    layout: np.ndarray
    readout: np.ndarray
    parameters: np.ndarray
    delays: np.ndarray
    taps: np.ndarray
    spans: np.ndarray
    stuck: np.ndarray
    initial: np.ndarray
    references: np.ndarray
    conditions: np.ndarray
    gain: np.ndarray
    offset: np.ndarray
    states: np.ndarray
    applied: np.ndarray
    truth: np.ndarray
    readings: np.ndarray
    bounds: np.ndarray
    watched: np.ndarray
    limits: np.ndarray
    red_lines: np.ndarray
    z: np.ndarray
    out: np.ndarray
    work: np.ndarray


@_borrowing
def _evaluate(plant: Plant, b: int, k: Any, known: Any, layout: np.ndarray) -> None:
    """Call the model at sample ``k``. Commands after sample ``known`` are taken to stay as they were."""
    z, n, count = plant.z, plant.states.shape[2], plant.applied.shape[2]
    for i in range(n):
        z[i] = plant.states[k, b, i]
    for i in range(count):
        row = min(k - plant.delays[b, i], known, plant.stuck[b, i] - 1)
        z[n + i] = plant.applied[row, b, i] if row >= 0 else plant.initial[b, i]
    for i in range(plant.conditions.shape[2]):
        z[n + count + i] = plant.conditions[k, b, i]
    call_step(plant.address, plant.parameters[b], layout, z, plant.out, plant.work, plant.work, 0)


@_borrowing
def observe(plant: Plant, b: int, k: Any) -> bool:
    """Log the true outputs and the readings at sample ``k``, and say whether a red line is crossed."""
    _evaluate(plant, b, k, k - 1, plant.readout)
    truth, n, tripped = plant.truth, plant.states.shape[2], False
    for j in range(truth.shape[2]):
        value = plant.out[n + j]
        tripped |= not plant.red_lines[j, 0] <= value <= plant.red_lines[j, 1]
        truth[k, b, j] = value if abs(value) < 1e30 else truth[max(k - 1, 0), b, j]
    for j in range(plant.readings.shape[2]):
        value = 0.0
        for lag in range(plant.spans[b, 0, j], plant.spans[b, 1, j]):
            value += plant.taps[b, j, lag] * truth[max(k - lag, 0), b, j]
        if np.isnan(plant.gain[k, b, j]):
            plant.readings[k, b, j] = plant.readings[k - 1, b, j] if k else value
        else:
            plant.readings[k, b, j] = plant.gain[k, b, j] * value + plant.offset[k, b, j]
    return tripped


@_borrowing
def _step(plant: Plant, b: int, k: int) -> bool:
    """Clip and apply the commands in row ``k``, and observe the next sample."""
    for i in range(plant.applied.shape[2]):
        plant.applied[k, b, i] = min(max(plant.applied[k, b, i], plant.bounds[0, i]), plant.bounds[1, i])
    _evaluate(plant, b, k, k, plant.layout)
    for i in range(plant.states.shape[2]):
        plant.states[k + 1, b, i] = plant.out[i]
    return observe(plant, b, k + 1)


@_borrowing
def step_batch(
    fields: tuple,
    samples: np.ndarray,
    moving: np.ndarray,
    actions: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
) -> bool:
    """Step the ``moving`` episodes, and describe the present sample of each in ``rows``.

    A row holds the readings, set points, last commands, true outputs, conditions, a flag per limit, the
    shutdown flag and the reward. ``weights`` are the four of `Reward`, the index of the output to minimise,
    and per set point the size of a unit error, or 0 to use the set point. Returns False, and does nothing,
    if an action is not finite.
    """
    plant = Plant(*fields)
    count, tracked = actions.shape[1], plant.references.shape[2]
    for b in range(len(samples)):
        for i in range(count):
            if moving[b] and not finite(actions[b, i]):
                return False
    for b in range(len(samples)):
        if moving[b]:
            for i in range(count):
                plant.applied[samples[b], b, i] = actions[b, i]
            tripped = _step(plant, b, samples[b])
            samples[b] += 1
        else:
            tripped = observe(plant, b, samples[b])
        k, reward, place = samples[b], -weights[3] * tripped, 0
        for j in range(plant.readings.shape[2]):
            rows[b, j] = plant.readings[k, b, j]
        place += plant.readings.shape[2]
        for j in range(tracked):
            rows[b, place + j] = target = plant.references[k, b, j]
            error = abs(plant.truth[k, b, plant.watched[j]] - target)
            reward += np.exp(-weights[0] * error / (weights[5 + j] if weights[5 + j] else abs(target))) - 1.0
        place += tracked
        for i in range(count):
            rows[b, place + i] = last = plant.applied[k - 1, b, i] if k else plant.initial[b, i]
            reward -= weights[1] * abs(last - (plant.applied[k - 2, b, i] if k > 1 else plant.initial[b, i]))
        place += count
        for j in range(plant.truth.shape[2]):
            rows[b, place + j] = plant.truth[k, b, j]
        place += plant.truth.shape[2]
        for j in range(plant.conditions.shape[2]):
            rows[b, place + j] = plant.conditions[k, b, j]
        place += plant.conditions.shape[2]
        for j in range(len(plant.limits)):
            value = plant.truth[k, b, plant.watched[tracked + j]]
            rows[b, place + j] = broken = 0.0 if plant.limits[j, 0] <= value <= plant.limits[j, 1] else 1.0
            reward -= broken * plant.limits[j, 2]
        reward -= weights[2] * plant.truth[k, b, int(weights[4])]
        rows[b, -2], rows[b, -1] = tripped, reward if moving[b] else 0.0
    return True


@jit
def follow(fields: tuple, b: int, plan: np.ndarray, gains: np.ndarray, shaping: np.ndarray) -> int:
    """Run an episode on ``plan`` plus PI feedback from the readings, and return the last sample reached.

    ``gains[0]`` and ``gains[1]`` map the errors to the commands and to their change per sample, both as
    shares of the plan. A row of ``shaping`` is a rate per sample and a weight per command: that much of the
    plan's high-pass at this rate is added. The feedback follows the set points' low-pass at the first rate.
    """
    plant = Plant(*fields)
    count, tracked = plan.shape[1], plant.references.shape[2]
    integral, errors, lagging = np.zeros(count), np.zeros(tracked), np.zeros(tracked)
    passed = np.zeros((len(shaping), count))
    observe(plant, b, np.int64(0))
    for k in range(len(plan) - 1):
        before = max(k - 1, 0)
        for j in range(tracked):
            change = plant.references[k, b, j] - plant.references[before, b, j]
            lagging[j] = (1.0 - shaping[0, 0]) * lagging[j] + change
            error = plant.references[k, b, j] - lagging[j] - plant.readings[k, b, plant.watched[j]]
            errors[j] += 0.3 * (error - errors[j])
        for i in range(count):
            command = plan[k, i]
            for row in range(len(shaping)):
                passed[row, i] = (1.0 - shaping[row, 0]) * passed[row, i] + plan[k, i] - plan[before, i]
                command += shaping[row, 1 + i] * passed[row, i]
            for j in range(tracked):
                command += plan[k, i] * gains[0, i, j] * errors[j]
                integral[i] += plan[k, i] * gains[1, i, j] * errors[j]
            room = 0.5 * plan[k, i]
            integral[i] = min(max(integral[i], -room), plant.bounds[1, i] - plan[k, i] + 0.1 * room)
            plant.applied[k, b, i] = command + integral[i]
        if _step(plant, b, k):
            return k + 1
    return len(plan) - 1


@jit
def govern(
    fields: tuple, b: int, plan: np.ndarray, guards: np.ndarray, remedies: np.ndarray, first: int, last: int
) -> int:
    """Run an episode on ``plan``, bent to keep within ``guards``, and return the last sample reached.

    When output j passes a guard between samples ``first`` and ``last``, the run goes back a little, softens
    the plan's moves since then, and adds ``remedies[j]`` (shares of the commands that raise that output) or
    its opposite. That addition fades over some seconds. No reading is used, so noise has no effect.
    """
    plant = Plant(*fields)
    back, patience, fade = 8, 16, 0.97
    count, steps = plan.shape[1], len(plan) - 1
    added, bend = np.zeros(plan.shape), np.zeros(plan.shape)
    observe(plant, b, np.int64(0))
    k = furthest = tries = 0
    while k < steps:
        for i in range(count):
            bend[k, i] = added[k, i] + (fade * bend[k - 1, i] if 0 < k < last else 0.0)
            wanted = min(max(plan[k, i], plant.bounds[0, i]), plant.bounds[1, i])
            plant.applied[k, b, i] = wanted + bend[k, i]
        tripped = _step(plant, b, k)
        k += 1
        if k >= furthest + 3:
            furthest, tries = k, 0
        worst, culprit, sign = 0.0, -1, 0.0
        for j in range(len(guards) if first < k <= last else 0):
            value, before = plant.truth[k, b, j], plant.truth[max(k - 4, 0), b, j]
            for side in range(2):
                outward = 2.0 * side - 1.0
                excess = outward * (value - guards[j, side]) / abs(guards[j, side])
                if excess > worst and outward * (value - before) > 0.0:
                    worst, culprit, sign = excess, j, -outward
        if culprit >= 0 and tries < patience:
            tries += 1
            end, k = k, max(k - back, first)
            for i in range(count):
                added[k, i] += sign * remedies[culprit, i] * plant.applied[k, b, i]
                for later in range(k + 1, end + 1):
                    plan[later, i] += 0.2 * (plan[k, i] - plan[later, i])
        elif tripped:
            return k
    return steps
