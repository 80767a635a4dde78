"""What an interactive plot shows. Every array runs along the plot's ``x``, unless it has one of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.datasets.internal import stretches_of

BLUE, ORANGE, GREEN, RED, GREY = "#1f66b0", "#d9730d", "#2a7f4f", "#b3362c", "#7b8794"
_MOST_SPANS = 200


@dataclass(frozen=True)
class Trace:
    """A line. NaN leaves a gap."""

    label: str
    values: ArrayLike
    colour: str = BLUE
    style: Literal["line", "dashed", "dots", "joined dots"] = "line"
    x: ArrayLike | None = None


@dataclass(frozen=True)
class Band:
    """The area between two lines, or between two numbers."""

    label: str
    low: ArrayLike
    high: ArrayLike
    colour: str = GREEN
    x: ArrayLike | None = None


@dataclass(frozen=True)
class Span:
    """A stretch of the x axis that is shaded in any ``colour``, or that has a ``bar`` below it.

    One without length is a dashed line.
    """

    start: float
    end: float
    label: str = ""
    colour: str = RED
    bar: bool = False


@dataclass(frozen=True)
class Panel:
    """One plot. A jump finds it by its ``name``. With ``detailed`` it is the last to be thinned.

    Its vertical axis follows what is in view, within any ``bounds``.
    """

    name: str
    traces: Sequence[Trace]
    unit: str = ""
    bands: Sequence[Band] = ()
    spans: Sequence[Span] = ()
    log: bool = False
    detailed: bool = False
    height: int = 150
    bounds: tuple[float, float] | None = None


@dataclass(frozen=True)
class Jump:
    """A line of text that, when clicked, zooms to a stretch and scrolls to the panel of this name."""

    text: str
    start: float
    end: float
    panel: str = ""
    colour: str = RED


def spans_where(x: np.ndarray, where: np.ndarray, label: str = "", colour: str = RED) -> list[Span]:
    """A span for each stretch of true values. Of very many, those with the shortest gaps are joined."""
    stretches = stretches_of(where)
    if len(stretches) > _MOST_SPANS:
        widest = np.sort(np.argsort(stretches[:-1, 1] - stretches[1:, 0])[: _MOST_SPANS - 1])
        stretches = np.column_stack([stretches[np.r_[0, widest + 1], 0], stretches[np.r_[widest, -1], 1]])
    edges = np.r_[x, x[-1] + np.ptp(x) / max(len(x) - 1, 1)]
    return [Span(float(start), float(end), label, colour) for start, end in edges[stretches]]


def onset_lines(onsets: Sequence[float]) -> list[Span]:
    return [Span(onset, onset) for onset in onsets]
