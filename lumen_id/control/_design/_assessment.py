"""What a design predicts of its controller, and what it advises. All of it rests on the model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product, takewhile
from typing import Any

import numpy as np

from lumen_id.control._design._controller import Blueprint, DesignedController
from lumen_id.control._design._trials import Outcome, Trials
from lumen_id.control._simulation._faults import Fault
from lumen_id.control._task._response import rest_point
from lumen_id.control._task._task import Task
from lumen_id.datasets.internal import HEALTHY
from lumen_id.models.internal import differentiate

REACHED, UNLOGGED, LIMITED, UNREACHED = "reached", "outside the logs", "beyond a limit", "out of reach"
_FIRST, _EPISODES, _FAULT_EPISODES = 100, 6, 2  # the first is past those of the tuning
_LOSS, _SENSOR_ERROR = 0.15, 0.1  # of a command's effectiveness, and of a reading
_GAINS = (1.0, 1.15, 1.35, 1.6, 2.0, 2.5, 3.2)  # times the gain that the task demands
_DELAYS = (0.0, 0.15, 0.3, 0.6, 1.0, 1.5)  # paces beyond the dead time that it demands
_GRID, _MOST_POINTS = 7, 64  # set points along each output's range, and in all
_TOLERANCE = 0.01  # of that range, or of the output's spread if that is more
_PI_IS_BETTER = (
    "On the model the tuned PI tracks better, though it need not keep the margins or the limits. Compare with "
    "--controller pi, or record more."
)


def assess(blueprint: Blueprint, baseline: Blueprint, trials: Trials, advice: list[str]) -> dict[str, Any]:
    """The summary of a controller, beside the tuned PI of ``baseline``."""
    own, pi = DesignedController(blueprint), DesignedController(baseline)
    task, dt = blueprint.asked.task, own.dt

    def row(name: str, count: int, **trouble: Any) -> dict[str, Any]:
        episodes = [trials.episode(_FIRST + number, **trouble) for number in range(count)]
        ours, theirs = ([trials.run(controller, e) for e in episodes] for controller in (own, pi))
        onset = round(trials.onset / dt)
        delays = [dt * _until_found(outcome.found[onset:]) for outcome in ours]
        return {
            "situation": name,
            "error": _errors(ours, task),
            "pi_error": _errors(theirs, task),
            "over_limit": 100 * float(np.mean([outcome.over for outcome in ours])),
            "found": sorted({outcome.found[-1] for outcome in ours} - {"", HEALTHY}),
            "found_after_s": max(delays) if trouble.get("faults") and max(delays) < np.inf else None,
        }

    faults = {f"{u} loses {_LOSS:.0%}": Fault(f"effectiveness_{u}", -_LOSS) for u in task.command_names}
    faults |= {f"{u} sticks": Fault(f"stuck_{re.sub('^u_', '', u)}") for u in task.command_names}
    faults |= {
        f"{y} reads {_SENSOR_ERROR:.0%} high": Fault(f"sensor_{y}", _SENSOR_ERROR) for y in task.tracked
    }
    rows = [
        row("as logged", _EPISODES),
        row("other gains and dead times", _EPISODES, scatter=True),
        row("ageing", _EPISODES, ages=True),
        *(row(name, _FAULT_EPISODES, faults=[fault]) for name, fault in faults.items()),
    ]
    points = _reach(blueprint)
    if own.kind != "pi" and sum(rows[0]["error"].values()) > sum(rows[0]["pi_error"].values()):
        advice = [_PI_IS_BETTER, *advice]
    return {
        "situations": rows,
        "margins": _margins(own, trials),
        "setpoints": points,
        "advice": _advice(blueprint, points, advice),
    }


def example(controller: DesignedController) -> dict[str, Outcome]:
    """One episode of an ageing plant, under this controller and under the tuned PI."""
    trials = Trials(plan := controller.blueprint, controller.summary.get("seed", 0))
    episode, plans = trials.episode(_FIRST, ages=True), {"pi": replace(plan, kind="pi"), plan.kind: plan}
    return {kind: trials.run(DesignedController(own), episode) for kind, own in plans.items()}


def _errors(outcomes: Sequence[Outcome], task: Task) -> dict[str, float]:
    return dict(
        zip(task.tracked, (100 * np.mean([o.errors for o in outcomes], axis=(0, 1))).tolist(), strict=True)
    )


def _until_found(found: list[str]) -> float:
    return next((k for k, name in enumerate(found) if name not in ("", HEALTHY)), np.inf)


def _margins(controller: DesignedController, trials: Trials) -> dict[str, Any]:
    """The largest tried gain, and the longest further dead time, up to which the loop settles with either alone."""
    asked = controller.blueprint.asked
    gains = [asked.gain * factor for factor in _GAINS]
    delays = sorted({trials.extra_delay + round(share * trials.pace) for share in _DELAYS})
    gain = max(takewhile(lambda gain: trials.stability(controller, gain, 0)[1], gains), default=1.0)
    delay = max(takewhile(lambda delay: trials.stability(controller, 1.0, delay)[1], delays), default=0)
    return {
        "share_of_setpoints": trials.share,
        "gain": gain,
        "dead_time_s": delay * controller.dt,
        "together": {"gain": asked.gain, "dead_time_s": trials.extra_delay * controller.dt},
    }


def _reach(blueprint: Blueprint) -> list[dict[str, Any]]:
    """Set points over the task's range, each with the commands that hold it and whether they can."""
    plant, task = blueprint.plant, blueprint.asked.task
    low, high = np.array([task.references.low, task.references.high])
    shares = np.array(list(product(np.linspace(0, 1, _GRID), repeat=min(len(low), 2))))
    if len(low) > 2:
        shares = np.random.default_rng(0).random((_MOST_POINTS, len(low)))
    outputs, commands = plant.ports.outputs, plant.ports.commands
    rows, points = task.tracked_among(outputs.names), []
    tolerance = _TOLERANCE * np.maximum(high - low, outputs.array("scale")[rows])
    for setpoint in np.unique(low + shares * (high - low), axis=0):
        point = rest_point(plant, task, setpoint)
        held, values = (
            point[plant.order :][: len(commands)],
            differentiate(plant.kernel, point[None])[0][0, plant.order :],
        )
        if not (np.abs(values[rows] - setpoint) <= tolerance).all():
            status = UNREACHED
        elif (commands.excess(held) > 0).any() or (outputs.excess(values)[rows] > 0).any():
            status = UNLOGGED
        elif any(limit.margin(values[outputs.names.index(limit.name)]) < 0 for limit in task.enforced):
            status = LIMITED if len(commands) <= len(rows) else REACHED  # spare commands may yet keep it
        else:
            status = REACHED
        points.append({"setpoint": setpoint.tolist(), "commands": held.tolist(), "status": status})
    return points


def _advice(blueprint: Blueprint, points: list[dict[str, Any]], on_logs: list[str]) -> list[str]:
    """Which test to run next, the most useful first."""
    commands, summary, task = blueprint.plant.ports.commands, blueprint.model.summary, blueprint.asked.task
    advice = []
    needed = np.array(
        [point["commands"] for point in points if point["status"] in (REACHED, UNLOGGED)]
        or [commands.array("nominal")]
    )
    low = np.minimum(needed.min(axis=0), commands.array("low")).clip(task.low, task.high)
    high = np.maximum(needed.max(axis=0), commands.array("high")).clip(task.low, task.high)
    ranges = ",".join(f"{name}={a:.3g}:{b:.3g}" for name, a, b in zip(commands.names, low, high, strict=True))
    rate = 1 / blueprint.model.ports.dt
    test = f"lumen-id excite --inputs {','.join(commands.names)} --range {ranges} --rate {rate:g}"
    if count := sum(point["status"] == UNLOGGED for point in points):
        then = "extrapolates there" if blueprint.asked.extrapolate else "stops short of them"
        advice.append(
            f"{count / len(points):.0%} of the set points lie outside the logs, and the controller {then}. "
            f"Record there: {test}"
        )
    advice += [*on_logs, *summary.get("problems", ())]
    if summary.get("verdict") == "undecided":
        advice.append(summary["reason"])
    return [
        *advice,
        "Run the controller, and design again with those logs added. They show the plant where it is used.",
    ]
