"""Handing control to a fallback when the plant leaves what a policy was trained on."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import DivergenceError, LumenError
from lumen_id.control._controller import Controller

if TYPE_CHECKING:
    from lumen_id.diagnosis import Capability, Context

_HEALTH_MARGIN = 0.5  # in standard deviations of a factor's training data


def next_context(monitor: Any, commands: ArrayLike, measurements: ArrayLike, flag: bool = False) -> "Context":
    """Step a monitor in a control loop, which must go on: one that diverges starts afresh."""
    try:
        return monitor.step(commands, measurements, flag=flag)
    except DivergenceError:
        monitor.reset()
        return monitor.step(commands, measurements, flag=flag)


class Supervisor(Controller):
    """Runs ``controller`` until the capability monitor fires, and then ``fallback``, without a bump.

    Both take the measurements that ``capability`` watches. If ``controller`` has a diagnoser, the capability
    monitor and the fallback get its context's measurements, in which an estimate replaces a wrong sensor.
    Estimated health beyond the model's training range also counts as outside the capability.

    Args:
        patience: Each sample outside the capability counts one, and each inside takes one off. The
            fallback takes over at this count, so a lone false alarm changes nothing.
        resume: The controller returns after this many samples in a row inside. With None it does not
            return before the next `reset`.
        monitor: Makes the context when `step` is given none. The default follows the controller's diagnoser.

    Attributes:
        handed_over: Whether the fallback is in charge.
        reason: What the monitor found at the last hand-over, such as ``response: n_otp``.
    """

    handed_over: bool
    reason: str
    _count: int

    def __init__(
        self,
        controller: Controller,
        fallback: Controller,
        capability: "Capability",
        *,
        patience: int = 10,
        resume: int | None = 100,
        monitor: Any = None,
    ) -> None:
        if patience < 1 or (resume is not None and resume < 1):
            raise LumenError(f"Patience and resume must be at least 1 sample, not {patience} and {resume}.")
        for part in (controller, fallback):
            if list(getattr(part, "sensors", None) or capability.outputs) != capability.outputs:
                raise LumenError(
                    f"{type(part).__name__} takes {', '.join(part.sensors or ())}, but the monitor "
                    f"watches {', '.join(capability.outputs)}. Fit both on the same outputs, in one order."
                )
        self.controller, self.fallback, self.patience, self.resume = controller, fallback, patience, resume
        self.sensors, self.diagnoser = capability.outputs, getattr(controller, "diagnoser", None)
        self._monitor, self._watches_setpoint = capability.monitor(feedback=True), bool(capability.references)
        self._commands = np.full(len(capability.inputs), np.nan)
        self._watcher = monitor
        if monitor is None and self.diagnoser is not None:
            from lumen_id.diagnosis import Monitor

            self._watcher = Monitor(self.diagnoser, feedback=True)
        if self._watcher is not None:
            self._health = health = self._watcher.model.ports.health
            low, high, nominal, scale = (health.array(name) for name in ("low", "high", "nominal", "scale"))
            # A factor that is nominal at one end of its range, such as a leak, passes that end only by error.
            self._floor = np.where(low < nominal, low - _HEALTH_MARGIN * scale, -np.inf)
            self._ceiling = np.where(high > nominal, high + _HEALTH_MARGIN * scale, np.inf)
        self._forget()

    def reset(self, commands: ArrayLike) -> None:
        self._forget()
        self._give_charge(commands)
        self._commands = np.array(commands, np.float64)

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: "Context | None" = None
    ) -> np.ndarray:
        if context is None and self._watcher is not None:
            context = next_context(self._watcher, self._commands, measurements)
        trusted = context.measurements if context is not None and self.diagnoser else measurements
        score = self._monitor.update(self._commands, trusted, setpoint if self._watches_setpoint else ())
        worn = self._health_beyond(context) if context is not None and self._watcher is not None else ""
        inside = score <= 1 and not worn
        if self.handed_over:
            self._count = self._count + 1 if inside else 0
            switch = self._count == self.resume
        else:
            self._count = max(self._count - 1, 0) if inside else self._count + 1
            switch = self._count >= self.patience
        if switch:
            self.handed_over, self._count = not self.handed_over, 0
            self.reason = self._monitor.reason or worn or self.reason
            self._give_charge(self._commands)
        active = self.fallback if self.handed_over else self.controller
        commands = active.step(trusted if self.handed_over else measurements, setpoint, context)
        self._commands, self.degraded = np.array(commands, np.float64), getattr(active, "degraded", False)
        return self._commands.copy()

    def _health_beyond(self, context: "Context") -> str:
        """Names a factor that is surely outside the model's training range, if there is one."""
        beyond = (
            np.maximum(self._floor - context.health, context.health - self._ceiling) > 2 * context.health_std
        )
        return f"health: {self._health[beyond.argmax()].name}" if beyond.any() else ""

    def _forget(self) -> None:
        self.handed_over, self.reason, self._count = False, "", 0
        self._monitor.reset()
        if self._watcher is not None:
            self._watcher.reset()

    def _give_charge(self, commands: ArrayLike) -> None:
        if reset := getattr(self.fallback if self.handed_over else self.controller, "reset", None):
            reset(commands)
