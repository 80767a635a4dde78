"""The search for a controller's tuning, on simulated episodes. Only a loop that keeps its margins counts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._progress import log, with_progress
from lumen_id.control._design._controller import Blueprint, DesignedController, Tuning
from lumen_id.control._design._trials import Trials
from lumen_id.control._pi._pi import PIGains
from lumen_id.control._pi._tuning import TRAVEL, VIOLATION, tune_pi
from lumen_id.control._task._response import middle_point, rise_samples

SHARES = (0.8, 0.3)  # of the set points' range, at whose corners the loop must settle
_EPISODES = 6
_HORIZON, _HORIZONS = 2.5, (12, 100)  # paces at first, and the least and most samples
# A model flatters bold settings, since its own errors are not in it. So the search goes no further than these.
_FIRST = {"move_weight": 0.1, "margin": 0.005, "speed": 1.0}
_RANGES = {"move_weight": (0.003, 1e4), "margin": (0.005, 0.04), "speed": (0.7, 2.0), "rejection": (1, 256)}
# Of one step of the search.
_FACTORS = {"rejection": 4.0, "move_weight": 3.0, "horizon": 1.6, "speed": 1.4, "margin": 2.0}
# Of the set points, over their size. In a narrower range, such as a furnace's, relative errors are smaller, and so
# the commands' travel must cost less.
_USUAL_RANGE = 0.3
_WORTH = 0.03  # the share of the median error that a step must gain
_CALMER = 7  # the most steps to a loop that keeps its margins
_RESERVE = 1.5  # on the further gain and dead time that the task asks for
_PI_STEP = 0.75  # of a PI's feedback gains, in one such step


def _keeps_margins(blueprint: Blueprint, trials: Trials) -> bool:
    """The plant is not the model, so on the model it needs more than the margins that are asked for."""
    controller, gain, delay = DesignedController(blueprint), blueprint.asked.gain, trials.extra_delay
    demands = (gain, delay), (1 + _RESERVE * (gain - 1), int(_RESERVE * delay))
    return all(trials.stability(controller, *more)[0] for more in demands)


def tune(blueprint: Blueprint, seed: int) -> tuple[Blueprint, Trials]:
    """A model may be wild at the edge of its logs. If no tuning settles there, the middle has to do."""
    for share in SHARES:
        trials = Trials(blueprint, seed, share)
        if tuned := (_tuned_pi if blueprint.kind == "pi" else _tuned_mpc)(blueprint, trials):
            _check_tracking(tuned, trials)
            return tuned, trials
    asked = blueprint.asked
    raise LumenError(
        f"No tuning of the {blueprint.kind} settles on this model with {asked.gain:g} times the gain and "
        f"{asked.dead_time:g} s more dead time. Check the model with `lumen-id validate`, narrow the set points, "
        "or ask for less with 'gain' and 'dead_time' under [options]."
    )


def _check_tracking(blueprint: Blueprint, trials: Trials) -> None:
    """Refuse a loop that settles, but far from its set points. So does one whose commands rest on their bounds."""
    controller, task, outputs = (
        DesignedController(blueprint),
        blueprint.asked.task,
        blueprint.plant.ports.outputs,
    )
    outcomes = [trials.run(controller, trials.draw(number)) for number in range(_EPISODES)]
    misses = np.median(np.vstack([own.errors * task.error_units(own.references) for own in outcomes]), axis=0)
    spreads = outputs.array("scale")[task.tracked_among(outputs.names)]
    allowed = np.maximum(np.subtract(task.references.high, task.references.low), spreads)
    if not misses[worst := int(np.argmax(misses / allowed))] <= allowed[worst]:
        raise LumenError(
            f"On its own model the {blueprint.kind} leaves '{task.tracked[worst]}' further from its set points than "
            "they range, so the model cannot reach them. Check the set points and the commands' bounds, and the "
            "model's gains with `lumen-id dynamics`. List under [signals] which sensors and health factors to use."
        )


def tuned_gains(blueprint: Blueprint, seed: int) -> PIGains:
    """The PI's best gains on the episodes on which an MPC is tuned."""
    return tune_pi(blueprint.plant, Trials(blueprint, seed), episodes=_EPISODES, seed=0)


def _tuned_pi(blueprint: Blueprint, trials: Trials) -> Blueprint | None:
    """With its gains lowered until it keeps the margins."""
    for _ in range(2 * _CALMER):
        if _keeps_margins(blueprint, trials):
            return blueprint
        gains = blueprint.gains
        assert gains is not None
        proportional, integral = (
            tuple(_PI_STEP * k for k in own) for own in (gains.proportional, gains.integral)
        )
        blueprint = replace(blueprint, gains=replace(gains, proportional=proportional, integral=integral))
    return None


def _tuned_mpc(blueprint: Blueprint, trials: Trials) -> Blueprint | None:
    """A coordinate search, from the first of some ever calmer tunings that keeps the margins."""
    log.info(f"Tuning the {blueprint.kind} on {_EPISODES} episodes")
    dt, task, episodes = (
        blueprint.model.ports.dt,
        blueprint.asked.task,
        list(map(trials.draw, range(_EPISODES))),
    )
    ranges = _RANGES | {"horizon": (dt * _HORIZONS[0], dt * _HORIZONS[1])}
    low, high = np.array([task.references.low, task.references.high])
    narrowness = min(np.max((high - low) / task.error_units((low + high) / 2)) / _USUAL_RANGE, 1.0) or 1.0
    has_margin = bool(task.enforced) and blueprint.probability is None

    @cache
    def cost(tuning: Tuning) -> tuple[float, float]:
        """And what a step from there must gain. The median leaves out set points that no tuning can reach."""
        controller, span = DesignedController(replace(blueprint, tuning=tuning)), task.high - task.low
        outcomes = [trials.run(controller, episode) for episode in episodes]
        travel = np.mean([np.abs(np.diff(own.commands, axis=0)) / span for own in outcomes])
        errors, over = np.array([own.errors for own in outcomes]), np.mean([own.over for own in outcomes])
        total = errors.mean() + narrowness * TRAVEL * travel + VIOLATION * over
        return float(total), _WORTH * float(np.median(errors))

    def robust(tuning: Tuning) -> bool:
        return _keeps_margins(replace(blueprint, tuning=tuning), trials)

    best = next(filter(robust, _ever_calmer(blueprint, trials)), None)
    if best is None:
        return None
    for name, factor in with_progress("Tuning", _FACTORS.items(), len(_FACTORS)):
        for step in (factor, 1 / factor) * (name != "margin" or has_margin):
            start, end = best, ranges[name][step > 1]
            while (step * getattr(best, name) / end - 1) * (step - 1) <= 0:
                other = replace(best, **{name: step * getattr(best, name)})
                if not (cost(other)[0] < np.subtract(*cost(best)) and robust(other)):
                    break
                best = other
            if best != start:
                break
    return replace(blueprint, tuning=best)


def _ever_calmer(blueprint: Blueprint, trials: Trials) -> Iterator[Tuning]:
    """A short horizon is cheap, but misleads on a plant that first goes the wrong way. So a long one is tried too."""
    plant, task = blueprint.plant, blueprint.supported_task
    slowest = rise_samples(plant, task, middle_point(plant, task))
    short, long = (
        np.clip([_HORIZON * trials.pace, 2 * _HORIZON * slowest], *_HORIZONS).round() * plant.ports.dt
    )
    for step in range(_CALMER):
        calmer = {"move_weight": _FIRST["move_weight"] * 4**step, "speed": _FIRST["speed"] / 1.6**step}
        for horizon in dict.fromkeys([float(short), float(long)]):
            yield Tuning(horizon=horizon, margin=_FIRST["margin"], **calmer)
