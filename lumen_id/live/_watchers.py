"""What answers the samples of a stream: a monitor, a filter or a controller."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, kind_of
from lumen_id.control import DesignedController, Policy, load_controller, load_policy
from lumen_id.datasets.internal import Wanted
from lumen_id.diagnosis import Context, Diagnoser, Monitor, load_diagnoser
from lumen_id.diagnosis.internal import DiagnosisColumns
from lumen_id.estimators import Filter
from lumen_id.estimators.internal import health_columns
from lumen_id.models import Model, Ports, load_model

Watched: TypeAlias = Diagnoser | Model | DesignedController | Policy | PathLike
Answer: TypeAlias = dict[str, Any]

_BLIND_SAMPLES = (
    3  # the most that a controller steps through for missing rows. Its commands there were never sent
)


class Watcher(ABC):
    """Takes samples of the ``wanted`` channels, ``dt`` seconds apart."""

    wanted: list[Wanted]
    dt: float

    @abstractmethod
    def reset(self) -> None:
        """Begin a new run."""

    @abstractmethod
    def step(self, samples: Sequence[np.ndarray], start: float) -> Answer:
        """The columns after the last of these samples. The run began at the time ``start``."""

    def first_answer(self) -> Answer:
        """The columns before any sample. The trial step also loads all code, so that no row has to wait for it."""
        columns = self.step([np.full(len(self.wanted), np.nan)], 0.0)
        self.reset()
        return dict.fromkeys(columns)

    def unanswered(self, last: Answer) -> Answer:
        """The columns for a row that says nothing of the plant. They must not read as healthy."""
        return dict.fromkeys(last)

    def finish(self, start: float) -> Answer | None:
        """The last sample's columns, if the end of the run changes their verdict."""
        return None

    def remark(self) -> str:
        """Why the last answer does not rest on the readings, if it does not."""
        return ""


def _wanted(ports: Ports) -> list[Wanted]:
    return [
        Wanted(c.name, c.unit, c in ports.commands, c.filtering) for c in (*ports.commands, *ports.outputs)
    ]


def _row(variables: Mapping[str, Any]) -> Answer:
    """The variables of a table with one sample, as JSON values."""
    return {
        name: None if type(value := column.item()) is float and not math.isfinite(value) else value
        for name, (_, column, _) in variables.items()
    }


class Diagnosing(Watcher):
    def __init__(self, diagnoser: Diagnoser, flag: str | None) -> None:
        self._monitor, ports = Monitor(diagnoser), diagnoser.model.ports
        self._columns = DiagnosisColumns(self._monitor)
        self.wanted, self.dt = _wanted(ports), diagnoser.dt
        self._commands, self._signals = len(ports.commands), len(self.wanted)
        self.wanted += [Wanted(c.name, c.unit, held=True, optional=True) for c in diagnoser.constants]
        self._constants = slice(self._signals, len(self.wanted)) if diagnoser.constants else None
        self._flagged = bool(flag)
        self.wanted += [Wanted(flag, held=True)] if flag else []

    def reset(self) -> None:
        self._monitor.reset()
        self._context: Context | None = None

    def step(self, samples: Sequence[np.ndarray], start: float) -> Answer:
        for sample in samples:
            context = self._monitor.step(
                sample[: self._commands],
                sample[self._commands : self._signals],
                flag=self._flagged and abs(sample[-1]) > 0,
                constants=sample[self._constants] if self._constants else None,
            )
        self._context = context
        return self._columns.row(context, start)

    def finish(self, start: float) -> Answer | None:
        if (last := self._context) is None:
            return None
        final = self._monitor.finish(last)
        return None if final.fault == last.fault else self._columns.row(final, start)


class Tracking(Watcher):
    def __init__(self, model: Model, factors: str) -> None:
        self._filter, ports = Filter(model, factors=factors), model.ports
        self.wanted, self.dt = _wanted(ports), ports.dt
        self._commands = len(ports.commands)

    def reset(self) -> None:
        self._filter.reset()

    def step(self, samples: Sequence[np.ndarray], start: float) -> Answer:
        tracker, known = self._filter, self._filter.jumps
        for sample in samples:
            tracker.step(sample[: self._commands], sample[self._commands :])
        jumped = np.array([bool(tracker.jumps) and not (known and known[-1] is tracker.jumps[-1])], np.int8)
        return _row(health_columns(tracker, tracker.health[:, None], tracker.health_std[:, None], jumped))

    def remark(self) -> str:
        if self._filter.waiting:
            return "A command is missing or far from the model's. Check the channels and their units."
        return "No reading was usable." if np.isnan(self._filter.whitened).all() else ""


class Controlling(Watcher):
    """The stream has the sensors and the set points. If it has the commands too, the controller starts from them."""

    def __init__(self, source: Policy | DesignedController, flag: str | None) -> None:
        self._controller: Any = source.controller() if isinstance(source, Policy) else source
        sensors = source.sensors if isinstance(source, Policy) else source.channels
        self._names, self.dt, self._flagged = source.task.command_names, source.dt, bool(flag)
        commands = source.model.ports.commands if source.model else ()
        units = {channel.name: channel.unit for channel in (*sensors, *commands)}
        self.wanted = [Wanted(c.name, c.unit, filtering=c.filtering) for c in sensors]
        for tracked, name in zip(source.task.tracked, source.task.reference_names, strict=True):
            self.wanted.append(Wanted(name, units.get(tracked, ""), held=True))
        self._ends = len(sensors), len(self.wanted)
        self.wanted += [Wanted(name, units.get(name, ""), held=True, optional=True) for name in self._names]
        self.wanted += [Wanted(flag, held=True)] if flag else []
        self._verdicts = ["alarm", "fault"] * (isinstance(source, DesignedController) and source.kind != "pi")
        self._commands, self._running = np.full(len(self._names), np.nan), False

    def reset(self) -> None:
        self._running = False

    def step(self, samples: Sequence[np.ndarray], start: float) -> Answer:
        sensors, setpoints = self._ends
        if not self._running or len(samples) > _BLIND_SAMPLES + 1:
            samples, applied, self._running = samples[-1:], samples[-1][setpoints:][: len(self._names)], True
            self._controller.reset(np.where(np.isnan(applied), self._commands, applied))
        for sample in samples:
            told = {"flag": abs(sample[-1]) > 0} if self._flagged else {}
            self._commands = self._controller.step(sample[:sensors], sample[sensors:setpoints], **told)
        answer = dict(zip(self._names, self._commands.tolist(), strict=True))
        answer["degraded"] = int(self._controller.degraded)
        if self._verdicts:
            answer |= {"alarm": int(self._controller.context.alarm), "fault": self._controller.context.fault}
        return answer

    def first_answer(self) -> Answer:
        return dict.fromkeys([*self._names, "degraded", *self._verdicts])

    def unanswered(self, last: Answer) -> Answer:
        """The commands are held."""
        return last | {"degraded": 1} | dict.fromkeys(self._verdicts)


def watcher_of(watched: Watched, flag: str | None, factors: str) -> Watcher:
    if isinstance(watched, str | os.PathLike):
        loaders: dict[str, Any] = {"diagnoser": load_diagnoser, "model": load_model, "policy": load_policy}
        loaders["controller"] = load_controller
        watched = loaders.get(kind_of(watched), load_diagnoser)(watched)
    if flag and not isinstance(watched, Diagnoser | DesignedController):
        raise LumenError("Only a diagnoser or a controller takes a flag. Leave it out.")
    if factors != "auto" and not isinstance(watched, Model):
        raise LumenError("Only a model takes a choice of factors. Leave it out.")
    if isinstance(watched, Diagnoser):
        return Diagnosing(watched, flag)
    if isinstance(watched, Model):
        return Tracking(watched, factors)
    if isinstance(watched, Policy | DesignedController):
        return Controlling(watched, flag)
    raise LumenError(
        "A diagnoser, a model, a controller, a policy or the path of its file is needed here, "
        f"not a {type(watched).__name__}."
    )
