"""The closed loop. It alone holds both the environment and the controller."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, name_list
from lumen_id._errors import LumenError, check_choice
from lumen_id.control._interface._controller import Controller, take_vector
from lumen_id.control._interface._monitoring import next_context, screened_context
from lumen_id.control._interface._screen import screen_like
from lumen_id.control._simulation._environment import TrackingEnv
from lumen_id.models import Model


def run_episode(
    env: TrackingEnv, controller: Controller, *, seed: int = 0, options: dict[str, Any] | None = None
) -> xr.Dataset:
    """One episode under ``controller``, as a run.

    Beside the environment's log it has ``degraded`` and, if the controller has a diagnoser, ``alarm``,
    ``capable`` and ``diagnosis``. The controller gets copies of its measurements and of the set point.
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
    watcher = _Watcher(controller, names, plant.dt)
    observation, info = env.reset(seed=as_seed(seed), options=options)
    commands = np.array(info["commands"], np.float64)
    if hasattr(controller, "reset"):
        controller.reset(commands.copy())
    degraded, ended = [], False
    while not ended:
        context = watcher.step(commands, observation, observation[wanted])
        answer = controller.step(observation[measured], observation[wanted], context)
        degraded.append(bool(getattr(controller, "degraded", False)))
        take_vector(commands, answer, "controller's result", task.command_names)
        observation, _, terminated, truncated, info = env.step(commands)
        commands, ended = info["commands"], terminated or truncated
    columns = {"degraded": degraded, **watcher.columns()}
    attributes = {"units": "", "role": "truth"}
    return plant.to_run().assign(
        {
            name: (
                "time",
                [*values, values[-1]],
                attributes | ({"role": "label"} if name == "diagnosis" else {}),
            )
            for name, values in columns.items()
        }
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


class _Watcher:
    """The monitor of a controller that asks for one, and its verdicts."""

    def __init__(self, controller: Controller, names: list[str], dt: float) -> None:
        self._verdicts: list[tuple[bool, bool, str]] = []
        self._monitor = None
        if diagnoser := getattr(controller, "diagnoser", None):
            from lumen_id.diagnosis import Monitor

            check_rate(diagnoser.model, dt)
            self._monitor = Monitor(diagnoser, feedback=True)
            self._places = _places(diagnoser.model.ports.outputs.names, names)
            screen = screen_like(controller)
            self._screen = screen if screen and screen.names == diagnoser.model.ports.outputs.names else None
            self._flag = names.index("fault_flag") if "fault_flag" in names else None

    def step(self, commands: np.ndarray, observation: np.ndarray, setpoint: np.ndarray) -> Any:
        if self._monitor is None:
            return None
        flag = self._flag is not None and 0 < observation[self._flag] <= 1
        if self._screen is None:
            context = next_context(self._monitor, commands, observation[self._places], flag)
        else:
            self._screen.step(observation[self._places], setpoint)
            context = screened_context(self._monitor, commands, self._screen, flag)
        self._verdicts.append((context.alarm, context.capable, context.fault))
        return context

    def columns(self) -> dict[str, Sequence[Any]]:
        return dict(zip(("alarm", "capable", "diagnosis"), zip(*self._verdicts, strict=True), strict=False))
