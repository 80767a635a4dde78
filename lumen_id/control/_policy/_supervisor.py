"""Handing control to a fallback when the plant leaves what a policy was trained on."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import opened, whole_number
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.control._interface._controller import Controller
from lumen_id.control._interface._screen import BRIEF_GAP, screen_like
from lumen_id.diagnosis import Capability, Context, load_capability
from lumen_id.diagnosis.internal import LoopMonitor

_HEALTH_MARGIN = 0.5  # in standard deviations of a factor's training data
_SURELY = 2.0  # standard deviations of its estimate by which a factor must be beyond that


class Supervisor(Controller):
    """Runs ``controller`` until the capability monitor fires, and then ``fallback``, without a bump.

    Both take the measurements that ``capability`` watches. Where there is a context, the capability monitor
    and the fallback get its measurements, in which an estimate replaces a failed sensor. Estimated health
    beyond the model's training range also counts as outside the capability.

    The fallback needs the sensors of the tracked outputs. It is not given charge while one of them is
    missing, not believed, standing still, noisy or diagnosed as faulty, and it gives charge back if one fails.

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

    sensors: list[str]
    handed_over: bool
    reason: str
    _count: int  # samples that speak for a change of controller
    _failing: int  # samples in a row in which the fallback has lacked a sensor

    def __init__(
        self,
        controller: Controller,
        fallback: Controller,
        capability: Capability | PathLike,
        *,
        patience: int = 10,
        resume: int | None = 100,
        monitor: Any = None,
    ) -> None:
        capability = opened(capability, Capability, load_capability, "capability")
        patience = whole_number("patience", patience, 1)
        resume = None if resume is None else whole_number("resume", resume, 1)
        for part in (controller, fallback):
            if not hasattr(part, "step"):
                raise LumenError(
                    f"A supervisor takes two controllers, not a {type(part).__name__}. "
                    "A policy's is policy.controller(supervised=False)."
                )
            if list(getattr(part, "sensors", None) or capability.outputs) != capability.outputs:
                raise LumenError(
                    f"{type(part).__name__} takes {', '.join(part.sensors or ())}, but the monitor "
                    f"watches {', '.join(capability.outputs)}. Fit both on the same outputs, in one order."
                )
        self.controller, self.fallback, self.patience, self.resume = controller, fallback, patience, resume
        self.sensors, self.diagnoser = capability.outputs, getattr(controller, "diagnoser", None)
        self._capability = capability.monitor(feedback=True)
        self._watches_setpoint = bool(capability.references)
        self._commands = np.full(len(capability.inputs), np.nan)
        self.screen, source = screen_like(fallback, controller), monitor or self.diagnoser
        self._needed = self.screen.tracked if self.screen else np.arange(len(capability.outputs))
        self._monitor = LoopMonitor(source) if source else None
        if self._monitor is not None:
            self._health = health = self._monitor.model.ports.health
            low, high, nominal, scale = (health.array(name) for name in ("low", "high", "nominal", "scale"))
            # A factor that is nominal at one end of its range, such as a leak, passes that end only by error.
            self._floor = np.where(low < nominal, low - _HEALTH_MARGIN * scale, -np.inf)
            self._ceiling = np.where(high > nominal, high + _HEALTH_MARGIN * scale, np.inf)
        self._forget()

    def reset(self, commands: ArrayLike) -> None:
        self._forget()
        self._commands = self.screen.commands(commands) if self.screen else np.array(commands, np.float64)
        self._give_charge(self._commands.copy())

    def step(
        self, measurements: ArrayLike, setpoint: ArrayLike, context: Context | None = None
    ) -> np.ndarray:
        screen, monitor = self.screen, self._monitor
        if screen is not None:
            screen.step(measurements, setpoint)
            measurements, setpoint = screen.readings.copy(), screen.setpoint.copy()
            if screen.retracted:
                self._capability.reset()
        trusted, worn = measurements, ""
        if monitor is not None:
            restart = bool(screen and screen.misled)
            context = monitor.step(self._commands, measurements, restart=restart, given=context)
            trusted = screen.trusted_readings(context) if screen else context.measurements
            worn = self._health_beyond(context)
        score = self._capability.update(self._commands, trusted, setpoint if self._watches_setpoint else ())
        inside = score <= 1 and not worn
        if not inside or self._count or self.handed_over:
            self._choose(inside, worn, self._usable(measurements, context))
        active = self.fallback if self.handed_over else self.controller
        commands = active.step(trusted if self.handed_over else measurements, setpoint, context)
        self._commands = np.array(commands, np.float64)
        self.degraded = getattr(active, "degraded", False) or bool(screen and screen.degraded)
        return self._commands.copy()

    def _usable(self, readings: ArrayLike, context: Context | None) -> np.ndarray:
        usable = np.isfinite(readings)
        return usable if context is None or self._monitor is None else usable & context.usable_sensors

    def _choose(self, inside: bool, worn: str, usable: np.ndarray) -> None:
        failed = not usable[self._needed].all()
        if self.handed_over:
            self._count, self._failing = (self._count + 1) * inside, (self._failing + 1) * failed
            if self.resume is None or (self._count < self.resume and self._failing <= BRIEF_GAP):
                return
        else:
            self._count = max(self._count - 1, 0) if inside else min(self._count + 1, self.patience)
            if self._count < self.patience or failed or (self.screen and self.screen.standing_still()):
                return
            reason = self._capability.reason or worn
            if self._blames_a_sensor(reason, usable):
                self._count = 0
                return
            self.reason = reason
        self.handed_over, self._count, self._failing = not self.handed_over, 0, 0
        self._give_charge(self._commands.copy())

    def _blames_a_sensor(self, reason: str, usable: np.ndarray) -> bool:
        """Whether the finding is noise that the fallback would act on, or is about a sensor's stand-in."""
        test, _, signal = reason.partition(": ")
        blamed = np.equal(self.sensors, signal)
        replaced = self._monitor is not None and (blamed & ~usable).any()
        return bool(replaced or (test == "noise" and blamed[self._needed].any()))

    def _health_beyond(self, context: Context) -> str:
        """Names a factor that is surely outside the model's training range, if there is one."""
        excess = np.maximum(self._floor - context.health, context.health - self._ceiling)
        beyond = excess > _SURELY * context.health_std
        return f"health: {self._health[beyond.argmax()].name}" if beyond.any() else ""

    def _forget(self) -> None:
        self.handed_over = self.degraded = False
        self.reason, self._count, self._failing = "", 0, 0
        for part in (self._capability, self._monitor, self.screen):
            if part is not None:
                part.reset()

    def _give_charge(self, commands: ArrayLike) -> None:
        if reset := getattr(self.fallback if self.handed_over else self.controller, "reset", None):
            reset(commands)
