"""The MPC of a designed controller, with its own monitor."""

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._compiled import finite, jit
from lumen_id._errors import LumenError
from lumen_id.control._adaptation._adaptable import Adaptable
from lumen_id.control._adaptation._monitor import ControlMonitor
from lumen_id.control._adaptation._scenarios import ChanceConstraints
from lumen_id.control._interface._controller import is_blind
from lumen_id.control._mpc._mpc import PlanningController
from lumen_id.control._mpc._planner import Planner
from lumen_id.control._mpc._settings import MpcSettings
from lumen_id.control._task._task import Task
from lumen_id.diagnosis import Context
from lumen_id.diagnosis.internal import LoopMonitor
from lumen_id.models import Channels

_TRUSTED = 0.05  # of a command's logged range: how far beyond it the model still holds
_PROBE, _PROBE_PACES = 0.3, 4  # a stuck valve's command swings by this share of its spread, so long each way
_WEAKEST = 0.5  # the least effectiveness for which a command is given more room


def _logged(channels: Channels, share: float) -> np.ndarray:
    """The lowest and the highest logged values, widened by this share of their range."""
    ends = np.array([channels.array("low"), channels.array("high")])
    return ends + share * np.outer([-1, 1], ends[1] - ends[0])


def supported_bounds(model: Adaptable, task: Task) -> np.ndarray:
    """The lowest and the highest commands that the task allows and the logs support."""
    return _logged(model.ports.commands, _TRUSTED).clip(task.low, task.high)


@jit
def _widen(
    bounds: np.ndarray, logged: np.ndarray, allowed: np.ndarray, origins: np.ndarray, health: np.ndarray
) -> None:
    """A command that has lost effectiveness may go as much further, since its effect is then still as logged."""
    for i, origin in enumerate(origins):
        for side in range(2):
            end = origin + (logged[side, i] - origin) / (
                max(health[i], _WEAKEST) if finite(health[i]) else 1.0
            )
            end = max(end, logged[1, i]) if side else min(end, logged[0, i])
            bounds[side, i] = min(max(end, allowed[0, i]), allowed[1, i])


class MonitoredMpc(PlanningController):
    """MPC on the contexts of a `ControlMonitor`, which explains ``speed``, ``rejection`` and ``adapts``.

    Args:
        probability: With which each limit is to hold, by `ChanceConstraints`. None plans for the estimate alone.
        extrapolate: Whether the commands may go where the logs did not.
    """

    def __init__(
        self,
        model: Adaptable,
        task: Task,
        settings: MpcSettings,
        *,
        speed: float,
        rejection: float,
        adapts: bool,
        probability: float | None,
        extrapolate: bool,
    ) -> None:
        super().__init__(Planner(model, task, settings, preview=bool(model.disturbances)), task)
        self._model, self.monitor = model, ControlMonitor(model, task, speed, rejection, adapts=adapts)
        self._loop = LoopMonitor(self.monitor)  # type: ignore[arg-type]
        self._chances = None
        if probability is not None and task.enforced:
            self._chances = ChanceConstraints(model, self.monitor, self.planner, probability)
        self._allowed = np.array([task.low, task.high])
        self._logged = self._allowed if extrapolate else _logged(model.ports.commands, _TRUSTED)
        self._bounds, self._plausible = self._allowed.copy(), _logged(model.disturbances, 1.0)
        # The measured disturbances, newest first. For each predicted sample, `_due` is the row that acts then.
        self._past = np.empty((model.disturbances.delays.max(initial=0) + 1, len(model.disturbances)))
        self._due = np.maximum(model.disturbances.delays - np.arange(self.planner.steps)[:, None], 0)
        self.context: Context | None = None

    def reset(self, commands: ArrayLike) -> None:
        self.planner.set_bounds(*self._allowed)
        super().reset(commands)
        self._loop.reset()
        if self._chances:
            self._chances.reset()
        self._past[:], self._flag, self._probed, self.context = np.nan, False, 0, None

    def inform(self, disturbances: np.ndarray, flag: bool, future: ArrayLike | None) -> None:
        """Take what else is known before a `step`. An implausible disturbance keeps its last value."""
        self._flag, past = flag, self._past
        self.planner.set_future(() if future is None else self._foreseen(future))
        if past.size:
            believed = (disturbances >= self._plausible[0]) & (disturbances <= self._plausible[1])
            past[1:], past[0] = past[:-1].copy(), np.where(believed, disturbances, past[0])
            np.copyto(past, past[0], where=np.isnan(past))

    def _foreseen(self, future: ArrayLike) -> np.ndarray:
        """The coming set points, up to the first that is not plausible."""
        names, ranges = self.task.tracked, self.screen.ranges
        try:
            rows = np.asarray(future[: self.planner.steps], np.float64)  # type: ignore[index]
            rows = rows.reshape(len(rows), len(names))
        except (TypeError, ValueError, IndexError):
            raise LumenError(
                f"The future set points must be rows of one number each for {', '.join(names)}, not {future!r:.200}."
            ) from None
        plausible = (rows >= ranges.plausible_low[-len(names) :]) & (
            rows <= ranges.plausible_high[-len(names) :]
        )
        return rows if plausible.all() else rows[: plausible.all(axis=1).argmin()]

    def estimate(self, commands: np.ndarray, context: Context | None) -> bool:
        screen, planner, model = self.screen, self.planner, self._model
        if self._past.size:
            coming = np.take_along_axis(self._past, self._due, axis=0)
            coming = np.where(np.isnan(coming), model.disturbances.array("nominal"), coming)
            self.monitor.disturbances[:] = coming[0]
        self.context = context = self._loop.step(
            commands, screen.readings, flag=self._flag, restart=screen.misled
        )
        planner.set_estimate(context.state, context.offsets)
        planner.set_faults(context.health, context.stuck_at)
        if self._past.size:
            planner.state.health[:, :, model.estimated :] = coming
        _widen(self._bounds, self._logged, self._allowed, model.origins, context.health)
        planner.set_bounds(*self._bounds)
        if self._chances:
            self._chances.tighten()
        if context.alarm and not context.usable_valves.all():
            self._probe(context.stuck_at)
        return is_blind(context)

    def _probe(self, stuck_at: np.ndarray) -> None:
        """Swing each stuck valve's command, which the planner then holds. Only so can it show that it is free."""
        commands, moves = self.planner.state.commands, self.planner.problem.moves
        self._probed += 1
        side = 1 if self._probed // (_PROBE_PACES * self.monitor.pace) % 2 else -1
        wanted = np.clip(stuck_at + side * _PROBE * self._model.ports.commands.array("scale"), *self._bounds)
        reach = moves.rate * moves.span
        np.copyto(commands, wanted.clip(commands - reach, commands + reach), where=np.isfinite(stuck_at))
