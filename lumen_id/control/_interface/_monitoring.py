"""A monitor inside a control loop, which must go on whatever happens to it."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import DivergenceError
from lumen_id.control._interface._screen import Screen
from lumen_id.models import Model

if TYPE_CHECKING:
    from lumen_id.diagnosis import Context


def next_context(monitor: Any, commands: ArrayLike, measurements: ArrayLike, flag: bool = False) -> "Context":
    """Step a monitor. One that diverges starts afresh, and if that fails too, the context knows nothing."""
    for _attempt in range(2):
        try:
            return monitor.step(commands, measurements, flag=flag)
        except DivergenceError:
            monitor.reset()
    return _unknown(monitor.model, len(getattr(monitor, "labels", [None])))


def screened_context(monitor: Any, commands: ArrayLike, screen: Screen, flag: bool = False) -> "Context":
    """The context from the readings that ``screen`` has just passed. A monitor that was misled starts afresh."""
    if screen.misled:
        monitor.reset()
    return next_context(monitor, commands, screen.readings, flag)


def trusted_readings(context: "Context", screen: Screen) -> np.ndarray:
    """The context's measurements, with its estimate also in place of any that ``screen`` did not pass."""
    if not screen.incomplete:
        return context.measurements
    return np.where(np.isnan(screen.readings), context.outputs, context.measurements)


def is_blind(context: "Context | None") -> bool:
    """Whether the context rests on no reading at all."""
    return context is None or True not in context.usable_sensors.tolist()


def _unknown(model: Model, labels: int) -> "Context":
    from lumen_id.diagnosis import Context
    from lumen_id.diagnosis.internal import UNKNOWN

    ports = model.ports
    outputs, health = np.full(len(ports.outputs), np.nan), np.full(len(ports.health), np.nan)
    return Context(
        state=np.full(model.delay_lines[-1], np.nan),
        offsets=outputs,
        outputs=outputs,
        health=health,
        health_std=health,
        health_covariance=np.outer(health, health),
        measurements=outputs,
        capable=False,
        score=np.inf,
        usable_sensors=np.zeros(len(outputs), bool),
        alarm=True,
        fault=UNKNOWN,
        probabilities=np.eye(labels)[-1],
        mode="",
        size=np.nan,
        onset=np.nan,
        group=(UNKNOWN,),
        faults=(UNKNOWN,),
        usable_valves=np.ones(len(ports.commands), bool),
        stuck_at=np.full(len(ports.commands), np.nan),
    )
