"""Events and phases that the user names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr

from lumen_id._arguments import number
from lumen_id._errors import LumenError, check_choice
from lumen_id.datasets._run import (
    channel_matrix,
    channel_name,
    constant_stretches,
    has_channel,
    is_text,
    time_of,
)

PHASE_COLUMN = "phase"
_OFFSET = re.compile(r"(.+?)\s*([+-])\s*(\d+\.?\d*|\.\d+)\s*s?")


@dataclass(frozen=True)
class Moment:
    """``seconds`` after an event, or on the log's clock if ``event`` is empty."""

    event: str
    seconds: float


@dataclass(frozen=True)
class Crossing:
    """The first time, from ``after`` on, that a channel is beyond a level, having been on its other side."""

    channel: str
    level: float
    sign: int
    after: Moment | None


@dataclass(frozen=True)
class PhaseNames:
    """The ``[events]`` and ``[phases]`` tables of a file. Each phase lasts until the next begins."""

    events: dict[str, Moment | Crossing]
    phases: dict[str, Moment]

    @classmethod
    def of(cls, events: Any, phases: Any) -> Self:
        for title, table in ("events", events), ("phases", phases):
            if not isinstance(table, Mapping):
                raise LumenError(f"[{title}] must be a table of names, not {table!r:.60}.")
        known: dict[str, Moment | Crossing] = {}
        for name, given in events.items():
            read = _crossing if isinstance(given, Mapping) else _moment
            known[name] = read(f"The event '{name}'", given, known)
        return cls(known, {name: _moment(f"The phase '{name}'", at, known) for name, at in phases.items()})

    def event_times(self, run: xr.Dataset) -> dict[str, float]:
        """When each event happened. NaN if it did not."""
        time, times = time_of(run), {"": 0.0}
        for name, event in self.events.items():
            if isinstance(event, Moment):
                times[name] = times[event.event] + event.seconds
                continue
            beyond = event.sign * (channel_matrix(run, [event.channel])[:, 0] - event.level)
            watched = time >= (times[event.after.event] + event.after.seconds if event.after else time[0])
            crossed = watched & (beyond > 0) & np.logical_or.accumulate(beyond <= 0)
            times[name] = float(time[crossed.argmax()]) if crossed.any() else np.nan
        return {name: times[name] for name in self.events}

    def boundaries(self, run: xr.Dataset) -> list[tuple[int, str]]:
        """The first sample of each phase that took place, in order."""
        time, times = time_of(run), self.event_times(run) | {"": 0.0}
        starts = {name: times[at.event] + at.seconds for name, at in self.phases.items()}
        half_sample = np.ptp(time) / max(len(time) - 1, 1) / 2
        found = [(int(np.searchsorted(time, at - half_sample)), name) for name, at in starts.items()]
        return [(0, "idle"), *sorted(found, key=lambda boundary: boundary[0])]


def column_boundaries(run: xr.Dataset) -> list[tuple[int, str]]:
    """Where a text channel called ``phase`` changes, if there is one."""
    if not has_channel(run, PHASE_COLUMN):
        return []
    values = run.variables[channel_name(run, PHASE_COLUMN)].values
    if not is_text(values):
        return []
    named = np.flatnonzero(values != "")
    starts = named[constant_stretches(values[named])[0]]
    return [(0, "idle"), *((int(start), str(values[start])) for start in starts)] if len(starts) else []


def _moment(what: str, given: Any, events: Mapping[str, Any]) -> Moment:
    if not isinstance(given, str):
        return Moment("", number(f"{what}, if it is a time in seconds,", given))
    name, seconds = given.strip(), 0.0
    if name not in events and (match := _OFFSET.fullmatch(name)):
        name, seconds = match[1], float(match[2] + match[3])
    if name not in events:
        raise LumenError(
            f"{what} refers to '{given}', which is no event above it. Give seconds, an event from [events], "
            'or one with an offset, such as "ignition + 0.5".'
        )
    return Moment(name, seconds)


def _crossing(what: str, given: Mapping[str, Any], events: Mapping[str, Any]) -> Crossing:
    for key in given:
        check_choice(f"key in {what[0].lower()}{what[1:]}:", key, ("channel", "above", "below", "after"))
    sides = [side for side in ("above", "below") if side in given]
    if len(sides) != 1 or not isinstance(given.get("channel"), str):
        raise LumenError(f'{what} needs a channel and one level, as in {{ channel = "p_cc", above = 5 }}.')
    level = number(f"{what}'s level", given[sides[0]])
    after = _moment(what, given["after"], events) if "after" in given else None
    return Crossing(given["channel"], level, 1 if sides == ["above"] else -1, after)
