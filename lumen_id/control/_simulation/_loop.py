"""The closed loop. It alone holds both the environment and the controller."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, name_list
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._interface._controller import Controller, take_vector
from lumen_id.control._interface._screen import screen_like
from lumen_id.control._simulation._environment import TrackingEnv
from lumen_id.diagnosis import Context
from lumen_id.models import Model

_ROLES = {"degraded": "truth", "alarm": "truth", "capable": "truth", "diagnosis": "label"}


def run_episode(
    env: TrackingEnv,
    controller: Controller,
    *,
    seed: int = 0,
    options: dict[str, Any] | None = None,
    preview: bool = False,
) -> xr.Dataset:
    """One episode under ``controller``, as a run.

    Beside the environment's log it has ``degraded`` and, if the controller has a monitor, ``alarm``,
    ``capable`` and ``diagnosis``. The controller gets copies of its measurements and of the set point. An
    ``informed`` one also gets the plant's flag, and with ``preview`` the set points to come.
    """
    plant: Any = getattr(env, "unwrapped", env)
    if not (hasattr(plant, "observation_names") and hasattr(plant, "task") and hasattr(controller, "step")):
        raise LumenError(
            f"An episode takes a TrackingEnv and then a controller, not a {type(plant).__name__} and a "
            f"{type(controller).__name__}. A policy's is load_policy(path).controller()."
        )
    task, names = plant.task, plant.observation_names
    sensors = getattr(controller, "sensors", None)
    measured = _places(plant.sensors.names if sensors is None else name_list(sensors), names)
    wanted = _places(task.reference_names, names)
    monitor = _monitor(controller, names, plant.dt) if getattr(controller, "diagnoser", None) else None
    observation, info = env.reset(seed=as_seed(seed), options=options)
    commands = np.array(info["commands"], np.float64)
    if hasattr(controller, "reset"):
        controller.reset(commands.copy())
    rows: list[tuple[Any, ...]] = []
    raised, informed, ended = _flag(names), getattr(controller, "informed", False), False
    future = plant.episode.references[1:].copy() if preview else None
    while not ended:
        context = monitor(commands, observation, observation[wanted]) if monitor else None
        told = {"flag": raised(observation), "future": future if future is None else future[len(rows) :]}
        answer = controller.step(
            observation[measured], observation[wanted], context, **told if informed else {}
        )
        context = getattr(controller, "context", None) if informed else context
        verdict = (context.alarm, context.capable, context.fault) if context else ()
        rows.append((bool(getattr(controller, "degraded", False)), *verdict))
        take_vector(commands, answer, "controller's result", task.command_names)
        observation, _, terminated, truncated, info = env.step(commands)
        commands, ended = info["commands"], terminated or truncated
    columns = zip(_ROLES.items(), zip(*rows, rows[-1], strict=True), strict=False)
    return plant.to_run().assign(
        {name: ("time", list(values), {"units": "", "role": role}) for (name, role), values in columns}
    )


def check_rate(model: Model, dt: float) -> None:
    if abs(model.ports.dt / dt - 1) > 1e-3:
        raise LumenError(
            f"The model steps every {model.ports.dt:g} s, and the plant every {dt:g} s. "
            "Fit it at the plant's rate."
        )


def _places(wanted: Sequence[str], names: list[str]) -> np.ndarray:
    for name in wanted:
        check_choice("observation", name, names)
    return np.array([names.index(name) for name in wanted], np.intp)


def _flag(names: list[str]) -> Callable[[np.ndarray], bool]:
    """Whether an observation has the plant's flag up."""
    place = names.index("fault_flag") if "fault_flag" in names else None
    return lambda observation: place is not None and bool(0 < observation[place] <= 1)


def _monitor(controller: Any, names: list[str], dt: float) -> Callable[..., Context]:
    """The loop's own monitor, which also gets the plant's flag. It sees what the controller's screen passes."""
    from lumen_id.diagnosis.internal import LoopMonitor

    monitor, screen = LoopMonitor(controller.diagnoser), screen_like(controller)
    check_rate(monitor.model, dt)
    sensors = monitor.model.ports.outputs.names
    places, screened = _places(sensors, names), screen if screen and screen.names == sensors else None
    flag = _flag(names)

    def step(commands: np.ndarray, observation: np.ndarray, setpoint: np.ndarray) -> Context:
        raised = flag(observation)
        if screened is None:
            return monitor.step(commands, observation[places], flag=raised)
        screened.step(observation[places], setpoint)
        return monitor.step(commands, screened.readings, flag=raised, restart=screened.misled)

    return step
