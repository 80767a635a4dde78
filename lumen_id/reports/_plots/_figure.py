"""Figures for people to keep: one that a notebook shows, and the interactive plots drawn on it."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lumen_id.reports._plots._panels import Panel

_STYLES = {"line": "-", "dashed": "--", "dots": ".", "joined dots": ".-"}


class ShownFigure(Figure):
    """A notebook shows it, whether or not pyplot is in use."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def draw_panel(axis: Any, x: np.ndarray, panel: Panel) -> None:
    for band in panel.bands:
        own = x if band.x is None else band.x
        axis.fill_between(
            own, band.low, band.high, color=band.colour, alpha=0.2, linewidth=0, label=band.label
        )
    for trace in panel.traces:
        own = x if trace.x is None else trace.x
        axis.plot(own, trace.values, _STYLES[trace.style], color=trace.colour, label=trace.label)
    for span in (span for span in panel.spans if span.colour):
        if span.start == span.end:
            axis.axvline(span.start, color=span.colour, linestyle="--", linewidth=0.9)
        else:
            height, alpha = (0.05, 1.0) if span.bar else (1.0, 0.12)
            axis.axvspan(span.start, span.end, ymax=height, color=span.colour, alpha=alpha, linewidth=0)
    axis.set_title(panel.name + f", {panel.unit}" * bool(panel.unit), loc="left", fontsize=9)
    axis.set_yscale("log" if panel.log else "linear")
    if len(panel.traces) + len(panel.bands) > 1:
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
