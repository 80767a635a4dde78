"""A run as a list of phases."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr

from lumen_id.datasets._phases._automatic import automatic_boundaries
from lumen_id.datasets._phases._firing import Firing
from lumen_id.datasets._phases._named import PhaseNames, column_boundaries
from lumen_id.datasets._run import as_run, sample_time, time_of

PHASE_KINDS = ("idle", "start", "hold", "ramp", "shutdown")
_ALWAYS_NUMBERED = ("hold", "ramp")


@dataclass(frozen=True)
class Phase:
    """A part of a run, from ``start_s`` up to ``end_s``.

    Attributes:
        kind: ``idle``, ``start``, ``hold``, ``ramp`` or ``shutdown``. A name that the user gave has the kind
            that it begins with, and is otherwise a hold.
        samples: Its rows of the run.
    """

    name: str
    kind: str
    start_s: float
    end_s: float
    samples: slice


def find_phases(
    run: xr.Dataset, *, events: Mapping[str, Any] | None = None, phases: Mapping[str, Any] | None = None
) -> list[Phase]:
    """Split a run into idle, start, each hold and ramp, and shutdown, by its commands and its burn.

    Args:
        events: By name, a time in seconds or a crossing, such as ``{"channel": "p_cc", "above": 5}``.
        phases: Your own phases instead: by name, the time or event at which each begins, such as
            ``"ignition + 0.5"``. A text channel called ``phase`` also names them.
    """
    run = as_run(run)
    return named_phases(run, PhaseNames.of(events or {}, phases or {})) or automatic_phases(
        run, Firing.of(run)
    )


def automatic_phases(run: xr.Dataset, firing: Firing) -> list[Phase]:
    return _numbered(run, automatic_boundaries(firing))


def named_phases(run: xr.Dataset, names: PhaseNames | None) -> list[Phase]:
    """The phases that the user or the log names. None do by default."""
    return _numbered(run, names.boundaries(run) if names and names.phases else column_boundaries(run))


def _numbered(run: xr.Dataset, boundaries: Sequence[tuple[int, str]]) -> list[Phase]:
    """Empty phases are dropped, and a name that returns gets a number."""
    time, dt = time_of(run), sample_time(run)
    phases, uses, first = [], Counter[str](), 0
    for (_, word), (end, _) in zip(boundaries, [*boundaries[1:], (len(time), "")], strict=False):
        if end > first:
            uses[word] += 1
            name = f"{word}_{uses[word]}" if uses[word] > 1 or word in _ALWAYS_NUMBERED else word
            kind = next((kind for kind in PHASE_KINDS if word.casefold().startswith(kind)), "hold")
            span = round(float(time[first]), 9), round(float(time[end - 1] + dt), 9)
            phases.append(Phase(name, kind, *span, slice(first, end)))
            first = end
    return phases
