"""The task file: what a user asks of a controller."""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from lumen_id._arguments import instance, name_list, number, ranges, store
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id.control._task._references import RandomReferences
from lumen_id.control._task._task import Command, Limit, Task

TaskOption: TypeAlias = PathLike | Mapping[str, Any] | Task

_TABLES = ("commands", "track", "limits", "rates", "signals", "options")
_SIGNALS = ("sensors", "disturbances", "health")
_OPTIONS = ("extrapolate", "minimise", "priority", "dead_time", "gain", "probability")


@dataclass(frozen=True, kw_only=True)
class Specification:
    """A task, and what else its file says. docs/design.md explains each entry."""

    task: Task
    rates: dict[str, float] = field(default_factory=dict)
    sensors: list[str] | None = None
    disturbances: list[str] = field(default_factory=list)
    health: list[str] | None = None
    extrapolate: bool = False
    priority: list[str] | None = None
    dead_time: float = 0.1
    gain: float = 1.3
    probability: float = 0.95

    def __post_init__(self) -> None:
        task = self.task
        for name in (*_SIGNALS, "priority"):
            store(self, **{name: None if (given := getattr(self, name)) is None else name_list(given)})
        for name, rate in self.rates.items():
            number(f"The rate of '{name}'", rate, np.finfo(float).tiny)
        instance("'extrapolate'", self.extrapolate, bool)
        number("'dead_time', in seconds,", self.dead_time, 0)
        number("'gain'", self.gain, 1, 10)
        number("'probability'", self.probability, 0.5, 0.9999)
        roles = [*task.command_names, *self.watched, *self.disturbances, *(self.health or ())]
        if twice := [name for name in roles if roles.count(name) > 1]:
            raise LumenError(f"'{twice[0]}' is named in two roles. Keep one.")

    @property
    def watched(self) -> list[str]:
        """The outputs that a model must have."""
        task = self.task
        return list(
            dict.fromkeys([*task.tracked, *(x.name for x in task.enforced), *name_list(task.minimise)])
        )

    @classmethod
    def load(cls, given: TaskOption) -> Self:
        """From a TOML file, a dictionary of its tables, or a `Task`."""
        if isinstance(given, Task):
            given = cls(task=given).tables()
        if not isinstance(given, str | os.PathLike | Mapping):
            raise LumenError(
                f"The task is a TOML file, a dictionary of its tables or a Task, not {given!r:.60}."
            )
        try:
            return cls._of(
                given if isinstance(given, Mapping) else tomllib.loads(Path(given).read_text("utf-8-sig"))
            )
        except (OSError, ValueError) as error:
            raise LumenError(
                f"Cannot use the task{'' if isinstance(given, Mapping) else f' {given}'}: {error}"
            ) from error

    @classmethod
    def _of(cls, tables: Mapping[str, Any]) -> Self:
        for key, table in tables.items():
            check_choice("table", key, _TABLES)
            instance(f"[{key}]", table, dict)
        for table, known in (("signals", _SIGNALS), ("options", _OPTIONS)):
            for key in tables.get(table, ()):
                check_choice(f"key of [{table}]", key, known)
        commands, limits = ranges("bounds", tables.get("commands")), ranges("limits", tables.get("limits"))
        tracked = ranges("set points", tables.get("track"), single=True)
        if not (commands and tracked):
            raise LumenError("It needs [commands] and [track], each with lines such as NAME = [0.1, 0.7].")
        options = {**tables.get("signals", {}), **tables.get("options", {})}
        low, high = zip(*tracked.values(), strict=True)
        task = Task(
            commands=tuple(Command(name, *ends) for name, ends in commands.items()),
            tracked=tuple(tracked),
            references=RandomReferences(low, high),
            limits=tuple(Limit(name, *ends) for name, ends in limits.items()),
            minimise=next(iter(name_list(options.pop("minimise", None))), None),
        )
        for limit in task.limits:
            if (name := limit.name) in tracked and (
                tracked[name][0] > limit.high or tracked[name][1] < limit.low
            ):
                raise LumenError(f"Every set point of '{name}' is beyond its limits. Change one of the two.")
        return cls(task=task, rates=dict(tables.get("rates", {})), **options)

    def tables(self) -> dict[str, Any]:
        """What `load` takes, as JSON values."""
        task, own = self.task, vars(self) | {"minimise": self.task.minimise}
        ends = np.transpose([task.references.low, task.references.high]).tolist()
        return {
            "commands": {c.name: (float(c.low), float(c.high)) for c in task.commands},
            "track": dict(zip(task.tracked, ends, strict=True)),
            "limits": {x.name: (float(x.low), float(x.high)) for x in task.enforced},
            "rates": self.rates,
            "signals": {key: own[key] for key in _SIGNALS},
            "options": {key: own[key] for key in _OPTIONS},
        }

    def spelled(self, spelling: Callable[[str], str]) -> Self:
        """With every channel under the name that ``spelling`` gives for it."""
        tables = self.tables()
        for key in ("commands", "track", "limits", "rates"):
            tables[key] = {spelling(name): value for name, value in tables[key].items()}
        for table, keys in (("signals", _SIGNALS), ("options", ("minimise", "priority"))):
            for key in keys:
                if tables[table][key] is not None:
                    tables[table][key] = [spelling(name) for name in name_list(tables[table][key])]
        spelled = self.load(tables)
        for name in spelled.rates:
            check_choice("command in [rates]", name, spelled.task.command_names)
        for name in spelled.priority or ():
            check_choice("tracked output in 'priority'", name, spelled.task.tracked)
        return spelled
