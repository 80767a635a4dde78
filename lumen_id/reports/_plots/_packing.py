"""A page's plots as one JSON text, thinned to fit so that peaks survive, and the scripts that draw them."""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.reports._plots._panels import Panel

PAGE_VALUES = 1_800_000  # numbers in a page's plots. Each takes 5.3 bytes, which makes about 10 MB
_FEWEST, _MOST = 400, 200_000  # points of one line, if it has that many
_DETAIL = 8  # times the points of other panels, for a detailed one


@dataclass(frozen=True)
class Plots:
    """Panels on one ``x``. All those with the same ``axis`` zoom together."""

    x: np.ndarray
    panels: Sequence[Panel]
    axis: str
    x_label: str
    log_x: bool


def thin(x: np.ndarray, values: np.ndarray, points: int) -> tuple[np.ndarray, np.ndarray]:
    """At most ``points`` of a line: the lowest and the highest value of each bucket, in their order."""
    if len(x) <= points:
        return x, values
    width = -(-2 * len(x) // (points - points % 2))
    buckets = np.pad(values, (0, -len(x) % width), "edge").reshape(-1, width)
    missing = np.isnan(buckets)
    extremes = np.where(missing, np.inf, buckets).argmin(1), np.where(missing, -np.inf, buckets).argmax(1)
    kept = np.take_along_axis(buckets, np.sort(np.column_stack(extremes), axis=1), axis=1)
    starts = np.arange(0, len(x), width)
    ends = np.minimum(starts + width, len(x)) - 1
    quarter = (x[ends] - x[starts]) / 4
    return np.column_stack([x[starts] + quarter, x[ends] - quarter]).ravel(), kept.ravel()


def _thin_edge(x: np.ndarray, values: np.ndarray, points: int, outermost: np.ufunc) -> tuple[Any, Any]:
    """One edge of a band, which thinning may only widen."""
    if values.ndim == 0:
        return x[[0, -1]], np.full(2, values)
    x_kept, kept = thin(x, values, points)
    return (x, values) if len(x) <= points else (x_kept, np.repeat(outermost(kept[::2], kept[1::2]), 2))


def _points(groups: Sequence[Plots]) -> int:
    """The most points of an ordinary line with which the page keeps to its size."""
    sizes: list[int] = []
    weights: list[int] = []
    for group in groups:
        for panel in group.panels:
            lines = [trace.values for trace in panel.traces]
            lines += [edge for band in panel.bands for edge in (band.low, band.high)]
            sizes += map(np.size, lines)
            weights += [_DETAIL if panel.detailed else 1] * len(lines)
    options = np.geomspace(_FEWEST, _MOST, 80).astype(int)
    totals = np.minimum(np.minimum(np.outer(options, weights), _MOST), sizes).sum(axis=1)
    return int(options[totals <= PAGE_VALUES].max(initial=_FEWEST))


def scripts(groups: Sequence[Plots]) -> str:
    """The style, data and scripts that end a page with these plots."""
    arrays: dict[str, int] = {}

    def stored(values: np.ndarray, kind: str) -> int:
        with np.errstate(over="ignore"):
            return arrays.setdefault(base64.b64encode(values.astype(kind).tobytes()).decode(), len(arrays))

    def line(x: np.ndarray, values: np.ndarray) -> list[int]:
        return [stored(x, "<f8"), stored(values, "<f4")]

    def pack(group: Plots, panel: Panel, points: int) -> dict[str, Any]:
        def along(x: ArrayLike | None) -> np.ndarray:
            return group.x if x is None else np.asarray(x, float)

        traces = [
            {"label": trace.label, "colour": trace.colour, "style": trace.style}
            | {"line": line(*thin(along(trace.x), np.asarray(trace.values, float), points))}
            for trace in panel.traces
        ]
        bands = [
            {"label": band.label, "colour": band.colour}
            | {
                side: line(*_thin_edge(along(band.x), np.asarray(edge, float), points, outermost))
                for side, edge, outermost in (("low", band.low, np.fmin), ("high", band.high, np.fmax))
            }
            for band in panel.bands
        ]
        drawn = {"traces": traces, "bands": bands, "spans": [asdict(span) for span in panel.spans]}
        bounds = panel.bounds if panel.bounds and np.isfinite(panel.bounds).all() else None
        return drawn | {"log": panel.log, "height": panel.height, "bounds": bounds}

    points = _points(groups)
    packed = [
        {"axis": group.axis, "label": group.x_label, "log": group.log_x, "range": group.x[[0, -1]].tolist()}
        | {"panels": [pack(group, p, min(points * _DETAIL**p.detailed, _MOST)) for p in group.panels]}
        for group in groups
    ]
    # With no "<" left in it, no name can end the element that holds it.
    data = json.dumps({"groups": packed, "arrays": list(arrays)}, default=float).replace("<", "\\u003c")
    licence, style, library, own_style, own = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in (
            "uplot/LICENSE",
            "uplot/uPlot.min.css",
            "uplot/uPlot.iife.min.js",
            "plots.css",
            "plots.js",
        )
    )
    return (
        f'<style>{style}{own_style}</style><script type="application/json" id="plot-data">{data}</script>\n'
        f'<script type="text/javascript">/* uPlot\n{licence}*/\n{library}\n{own}</script>'
    )
