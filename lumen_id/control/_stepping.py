"""The compiled steps of an episode: the plant, its sensors and the reward, and two ways to drive it."""

from typing import NamedTuple

import numpy as np

from lumen_id._jit import jit
from lumen_id.models._kernel import call_step


class Plant(NamedTuple):
    """A batch of episodes as arrays. The first axis is the episode, and in the logs the second is the sample.

    Row k of ``applied`` is the command that follows reading k. A row of ``limits`` is low, high and penalty.
    """

    address: int
    layout: np.ndarray
    readout: np.ndarray
    parameters: np.ndarray
    delays: np.ndarray
    taps: np.ndarray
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


@jit
def _evaluate(plant: Plant, b: int, k: int, known: int, layout: np.ndarray) -> None:
    """Call the model at sample ``k``. Commands after sample ``known`` are taken to stay as they were."""
    z, n, count = plant.z, plant.states.shape[2], plant.applied.shape[2]
    for i in range(n):
        z[i] = plant.states[b, k, i]
    for i in range(count):
        row = min(k - plant.delays[b, i], known, plant.stuck[b, i] - 1)
        z[n + i] = plant.applied[b, row, i] if row >= 0 else plant.initial[b, i]
    for i in range(plant.conditions.shape[2]):
        z[n + count + i] = plant.conditions[b, k, i]
    call_step(plant.address, plant.parameters[b], layout, z, plant.out, plant.work, plant.work, 0)


@jit
def observe(plant: Plant, b: int, k: int) -> bool:
    """Log the true outputs and the readings at sample ``k``, and say whether a red line is crossed."""
    _evaluate(plant, b, k, k - 1, plant.readout)
    truth, n, tripped = plant.truth, plant.states.shape[2], False
    for j in range(truth.shape[2]):
        value = plant.out[n + j]
        tripped |= not plant.red_lines[j, 0] <= value <= plant.red_lines[j, 1]
        truth[b, k, j] = value if abs(value) < 1e30 else truth[b, max(k - 1, 0), j]
    for j in range(plant.readings.shape[2]):
        value = 0.0
        for lag in range(plant.taps.shape[2]):
            if plant.taps[b, j, lag] != 0.0:
                value += plant.taps[b, j, lag] * truth[b, max(k - lag, 0), j]
        if np.isnan(plant.gain[b, k, j]):
            plant.readings[b, k, j] = plant.readings[b, k - 1, j] if k else value
        else:
            plant.readings[b, k, j] = plant.gain[b, k, j] * value + plant.offset[b, k, j]
    return tripped


@jit
def _step(plant: Plant, b: int, k: int) -> bool:
    """Clip and apply the commands in row ``k``, and observe the next sample."""
    for i in range(plant.applied.shape[2]):
        plant.applied[b, k, i] = min(max(plant.applied[b, k, i], plant.bounds[0, i]), plant.bounds[1, i])
    _evaluate(plant, b, k, k, plant.layout)
    for i in range(plant.states.shape[2]):
        plant.states[b, k + 1, i] = plant.out[i]
    return observe(plant, b, k + 1)


@jit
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
            if moving[b] and not np.isfinite(actions[b, i]):
                return False
    for b in range(len(samples)):
        if moving[b]:
            for i in range(count):
                plant.applied[b, samples[b], i] = actions[b, i]
            tripped = _step(plant, b, samples[b])
            samples[b] += 1
        else:
            tripped = observe(plant, b, samples[b])
        k, reward, place = samples[b], -weights[3] * tripped, 0
        for j in range(plant.readings.shape[2]):
            rows[b, j] = plant.readings[b, k, j]
        place += plant.readings.shape[2]
        for j in range(tracked):
            rows[b, place + j] = target = plant.references[b, k, j]
            error = abs(plant.truth[b, k, plant.watched[j]] - target)
            reward += np.exp(-weights[0] * error / (weights[5 + j] if weights[5 + j] else abs(target))) - 1.0
        place += tracked
        for i in range(count):
            rows[b, place + i] = last = plant.applied[b, k - 1, i] if k else plant.initial[b, i]
            reward -= weights[1] * abs(last - (plant.applied[b, k - 2, i] if k > 1 else plant.initial[b, i]))
        place += count
        for j in range(plant.truth.shape[2]):
            rows[b, place + j] = plant.truth[b, k, j]
        place += plant.truth.shape[2]
        for j in range(plant.conditions.shape[2]):
            rows[b, place + j] = plant.conditions[b, k, j]
        place += plant.conditions.shape[2]
        for j in range(len(plant.limits)):
            value = plant.truth[b, k, plant.watched[tracked + j]]
            rows[b, place + j] = broken = 0.0 if plant.limits[j, 0] <= value <= plant.limits[j, 1] else 1.0
            reward -= broken * plant.limits[j, 2]
        reward -= weights[2] * plant.truth[b, k, int(weights[4])]
        rows[b, -2], rows[b, -1] = tripped, reward if moving[b] else 0.0
    return True


@jit
def follow(fields: tuple, b: int, plan: np.ndarray, gains: np.ndarray) -> int:
    """Run an episode on ``plan`` plus PI feedback from the readings, and return the last sample reached.

    ``gains[0]`` and ``gains[1]`` map the errors to the commands and to their change per sample, both as
    shares of the plan.
    """
    plant = Plant(*fields)
    count, tracked = plan.shape[1], plant.references.shape[2]
    integral, errors = np.zeros(count), np.zeros(tracked)
    observe(plant, b, np.int64(0))
    for k in range(len(plan) - 1):
        for j in range(tracked):
            # The plan needs some samples to act, and feedback should not repeat its work.
            error = plant.references[b, max(k - 8, 0), j] - plant.readings[b, k, plant.watched[j]]
            errors[j] += 0.25 * (error - errors[j])
        for i in range(count):
            command = plan[k, i]
            for j in range(tracked):
                command += plan[k, i] * gains[0, i, j] * errors[j]
                integral[i] += plan[k, i] * gains[1, i, j] * errors[j]
            integral[i] = min(max(integral[i], plant.bounds[0, i] - command), plant.bounds[1, i] - command)
            plant.applied[b, k, i] = command + integral[i]
        if _step(plant, b, k):
            return k + 1
    return len(plan) - 1


@jit
def govern(
    fields: tuple, b: int, plan: np.ndarray, guards: np.ndarray, remedies: np.ndarray, first: int, last: int
) -> int:
    """Run an episode on ``plan``, bent to keep the outputs within ``guards``, and return the last sample reached.

    When output j passes a guard, the run goes back some samples and adds ``remedies[j]`` (shares of the
    commands that raise that output) or its opposite to the plan. The change fades over a few seconds. The guards apply between
    samples ``first`` and ``last``. No reading is used.
    """
    plant = Plant(*fields)
    back, patience, fade = 12, 12, 0.98
    count, steps = plan.shape[1], len(plan) - 1
    added, bend = np.zeros(plan.shape), np.zeros(plan.shape)
    observe(plant, b, np.int64(0))
    k = furthest = tries = 0
    while k < steps:
        for i in range(count):
            bend[k, i] = added[k, i] + (fade * bend[k - 1, i] if k else 0.0)
            wanted = min(max(plan[k, i], plant.bounds[0, i]), plant.bounds[1, i])
            plant.applied[b, k, i] = wanted + bend[k, i]
        tripped = _step(plant, b, k)
        k += 1
        if k >= furthest + back:
            furthest, tries = k, 0
        worst, culprit, sign = 0.0, -1, 0.0
        for j in range(len(guards) if first < k <= last else 0):
            value, before = plant.truth[b, k, j], plant.truth[b, max(k - 4, 0), j]
            for side in range(2):
                outward = 2.0 * side - 1.0
                excess = outward * (value - guards[j, side]) / abs(guards[j, side])
                if excess > worst and outward * (value - before) > 0.0:
                    worst, culprit, sign = excess, j, -outward
        if culprit >= 0 and tries < patience:
            tries += 1
            k = max(k - back, first)
            for i in range(count):
                added[k, i] += sign * remedies[culprit, i] * plant.applied[b, k, i]
        elif tripped:
            return k
    return steps
