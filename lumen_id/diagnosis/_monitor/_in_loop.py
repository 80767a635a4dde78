"""A monitor inside a control loop, which must go on whatever happens to it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import DivergenceError, LumenError
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._labels import UNKNOWN
from lumen_id.diagnosis._monitor._context import Context
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.estimators import Filter
from lumen_id.models import Model


class LoopMonitor:
    """Gives a context at every sample, from the previous commands and the present readings.

    Args:
        source: A diagnoser, a model for a filter alone, or any monitor with ``model``, ``reset`` and ``step``.
    """

    def __init__(self, source: MonitorDesign | Model | Monitor) -> None:
        self._source: Any = source
        self._monitor: Any = None  # made when it is first needed, since a loop may give every context
        if isinstance(source, MonitorDesign | Model):
            self.model = model = source.tracked if isinstance(source, MonitorDesign) else source
        else:
            self._monitor, self.model = source, (model := source.model)
        self._sizes = int(model.delay_lines[-1]), len(model.ports.health), len(model.ports.outputs)

    def reset(self) -> None:
        if self._monitor is not None:
            self._monitor.reset()

    def step(
        self,
        commands: ArrayLike,
        readings: ArrayLike,
        *,
        flag: bool = False,
        restart: bool = False,
        given: Context | None = None,
    ) -> Context:
        """The ``given`` context, or else its own. A monitor that diverges starts afresh, as on ``restart``."""
        if given is not None:
            if (len(given.state), len(given.health), len(given.outputs)) != self._sizes:
                raise LumenError(
                    "This context is not from the controller's diagnoser. Pass that one's, or None."
                )
            return given
        if self._monitor is None:
            if isinstance(self._source, Model):
                self._monitor = FilterMonitor(self.model)
            else:  # a controller runs at its model's sample time
                self._monitor = Monitor(self._source, feedback=True, dt=self.model.ports.dt)
        elif restart:
            self.reset()
        for _attempt in range(2):
            try:
                return self._monitor.step(commands, readings, flag=flag)
            except DivergenceError:
                self.reset()
        return _unknown(self.model, len(getattr(self._monitor, "labels", [UNKNOWN])))


class FilterMonitor:
    """Contexts from a filter alone: state and health, but no diagnosis."""

    def __init__(self, model: Model) -> None:
        self.model, self._filter = model, Filter(model, factors="health", feedback=True)
        count = len(model.ports.commands)
        valves = np.ones(count, bool), np.full(count, np.nan)
        self._verdict: Any = (False, HEALTHY, np.ones(1), "", np.nan, np.nan, (), (), *valves)

    def reset(self) -> None:
        self._filter.reset()

    def step(self, commands: ArrayLike, measurements: ArrayLike, *, flag: bool = False) -> Context:
        tracker = self._filter
        tracker.step(commands, measurements)
        plant = tracker.state, tracker.offsets, (outputs := tracker.outputs)
        health = tracker.health, tracker.health_std, tracker.health_covariance
        readings = np.where(np.isnan(tracker.whitened), outputs, measurements)
        usable = np.full(len(outputs), not tracker.waiting)
        return Context(*plant, *health, readings, True, 0.0, usable, *self._verdict)


def _unknown(model: Model, labels: int) -> Context:
    """A context that knows nothing, under an alarm."""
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
