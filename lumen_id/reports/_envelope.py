"""Maps of where the engine's limits hold at rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from lumen_id._files import PathLike, atomic
from lumen_id.reports._page import plot

_HOLDS, _BROKEN, _UNREACHED = "#cfe8d5", "#f4cfca", "#e9ecef"


def plot_envelopes(maps: Sequence[xr.Dataset], path: PathLike) -> None:
    """Draw results of `engine.operating_map`, two to a row, as one PNG."""
    rows, columns = (len(maps) + 1) // 2, min(len(maps), 2)
    with atomic(path) as scratch, plot(scratch, rows, columns, row_height=3.2, share_x=False) as axes:
        lines: dict[str, Line2D] = {}
        for axis, operating_map in zip(axes.flat, maps, strict=False):
            lines |= _draw(axis, operating_map)
        for axis in axes.flat[len(maps) :]:
            axis.set_visible(False)
        keys = {
            _HOLDS: "enforced limits hold",
            _BROKEN: "one is broken",
            _UNREACHED: "out of the valves' reach",
        }
        handles = [Patch(color=colour, label=text) for colour, text in keys.items()]
        handles.append(Patch(fill=False, edgecolor="black", label="set points"))
        reported = Line2D([], [], color="grey", linestyle="dashed", label="dashed: only reported")
        axes[0, 0].figure.legend(
            handles=[*handles, *lines.values(), reported], loc="outside lower center", ncols=4, frameon=False
        )


def _draw(axis: Any, operating_map: xr.Dataset) -> dict[str, Line2D]:
    """Draw one map, and return a key for each limit that crosses it."""
    pressures, ratios = operating_map["p_cc"].values, operating_map["r_of"].values
    verdict = operating_map["reached"].values.astype(int) + operating_map["feasible"].values
    colours = ListedColormap([_UNREACHED, _BROKEN, _HOLDS])
    axis.pcolormesh(pressures, ratios, verdict.T, cmap=colours, vmin=0, vmax=2)
    lines = {}
    for i, name in enumerate(operating_map["limit"].values):
        margin = operating_map["margin"].values[..., i].T
        if np.nanmin(margin) < -1e-6 < np.nanmax(margin):
            style = "solid" if operating_map["enforced"].values[i] else "dashed"
            axis.contour(pressures, ratios, margin, [0], colors=f"C{i}", linestyles=style, linewidths=1.4)
            lines[name] = Line2D([], [], color=f"C{i}", label=name)
    left, right, bottom, top = operating_map.attrs["setpoints"]
    axis.add_patch(Rectangle((left, bottom), right - left, top - bottom, fill=False))
    valves = operating_map.attrs["valves"]
    title = (
        f"Two valves, {operating_map.attrs['envelope']}"
        if valves == 2
        else f"{valves} valves, on their schedule"
    )
    axis.set(title=title, xlabel="p_cc (bar)", ylabel="r_of")
    axis.grid(False)
    return lines
