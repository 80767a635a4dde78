"""The limits file: red lines by phase, tolerances on a prediction, and the user's events and phases."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lumen_id._arguments import number
from lumen_id._errors import LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id.datasets.internal import PHASE_KINDS, PhaseNames

_TABLES = ("limits", "tolerances", "events", "phases")
_KEYS = ("low", "high", "persistence", "unit")


@dataclass(frozen=True)
class RedLine:
    """A channel may be outside ``low`` to ``high`` for less than ``persistence`` seconds, in one ``phase`` or all."""

    channel: str
    phase: str
    low: float
    high: float
    persistence: float
    unit: str


@dataclass(frozen=True)
class Limits:
    """A limits file's tables. ``source`` names it in messages."""

    red_lines: list[RedLine]
    tolerances: dict[str, float]
    names: PhaseNames
    source: str

    @classmethod
    def load(cls, given: PathLike | Mapping[str, Any] | None) -> Self:
        if not isinstance(given, str | os.PathLike | Mapping | None):
            raise LumenError(f"The limits are a TOML file or a dictionary, not {given!r:.60}.")
        source = "the limits" if isinstance(given, Mapping | None) else f"the limits file {given}"
        try:
            content = (
                given or {}
                if isinstance(given, Mapping | None)
                else tomllib.loads(Path(given).read_text("utf-8-sig"))
            )
            for key in content:
                check_choice("table", key, _TABLES)
            limits, tolerances, events, phases = (_table(f"[{key}]", content.get(key, {})) for key in _TABLES)
            margins = {
                name: number(f"The tolerance of '{name}'", value, 0) for name, value in tolerances.items()
            }
            return cls(list(_red_lines(limits, "", 0.0)), margins, PhaseNames.of(events, phases), source)
        except (OSError, ValueError) as error:
            raise LumenError(f"Cannot use {source}: {error}") from error

    def check_phases(self, seen: set[str]) -> None:
        """Refuse a red line for a phase that no firing could have, since a misspelt one would never be crossed."""
        known = {name.casefold() for name in [*seen, *self.names.phases, *PHASE_KINDS]}
        for phase in (line.phase for line in self.red_lines if line.phase):
            kind, _, count = phase.casefold().rpartition("_")
            if phase.casefold() not in known and not (count.isdecimal() and kind in known):
                raise LumenError(
                    f"There is no phase '{phase}' for {self.source}. Choose from: {', '.join(sorted(known))}."
                )


def _table(what: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise LumenError(f"{what} must be a table of names, not {given!r:.60}.")
    return given


def _red_lines(table: Mapping[str, Any], phase: str, persistence: float) -> Iterator[RedLine]:
    """A table's own ``persistence`` holds for its lines, and for the phases within it."""
    persistence = number("A persistence, in seconds,", table.get("persistence", persistence), 0)
    for name, given in table.items():
        if name == "persistence":
            continue
        if isinstance(given, Mapping) and not phase and not {"low", "high"} & given.keys():
            yield from _red_lines(given, name, persistence)
            continue
        if isinstance(given, list | tuple) and len(given) == 2:
            given = {"low": given[0], "high": given[1]}
        if not (isinstance(given, Mapping) and {"low", "high"} & given.keys()):
            raise LumenError(
                f"Give the limit of '{name}' as [low, high], or as {{ high = 60, persistence = 0.1 }}."
            )
        for key in given:
            check_choice(f"key in the limit of '{name}':", key, _KEYS)
        low, high = (
            end if given.get(key, end) == end else number(f"The {key} limit of '{name}'", given[key])
            for key, end in (("low", -np.inf), ("high", np.inf))
        )
        if low > high:
            raise LumenError(f"The low limit of '{name}', {low:g}, is above its high limit, {high:g}.")
        own = number(f"The persistence of '{name}', in seconds,", given.get("persistence", persistence), 0)
        yield RedLine(name, phase, low, high, own, str(given.get("unit", "")))
