"""A self-contained HTML page. Everything that it is given is shown as text, never as markup."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lumen_id._files import PathLike, atomic
from lumen_id.reports._plots._packing import Plots, scripts
from lumen_id.reports._plots._panels import RED, Jump, Panel

BAND_95 = 1.96  # standard deviations
STAND_IN = "The figures are those of a stand-in engine, not of LUMEN."
_SEARCHED = 8  # panels, from which they can be looked up by name
_TOOLS = {"in": "Zoom in", "out": "Zoom out", "left": "Pan left", "right": "Pan right", "whole": "Whole"}
_HINT = "Drag or Ctrl+wheel zooms, Shift+drag pans, a double click resets."
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2530; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5dbe1 }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; display: block;
        overflow-x: auto }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #e3e7eb; text-align: left }
figure { margin: 1rem 0 } img { max-width: 100% } figcaption { color: #55616e; font-size: .9rem }
summary { cursor: pointer; color: #1f66b0 }
.verdict { padding: .8rem 1rem; font-size: 1.1rem; border-left: 5px solid #2a7f4f; background: #eef7f1 }
.verdict.bad { border-color: #b3362c; background: #fbefee }
.verdict.unassessed { border-color: #8a949e; background: #f0f2f4 }
"""
_PLOTS: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "legend.framealpha": 0.85,
}


class Page:
    """A report, built from top to bottom."""

    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._parts = [f"<h1>{self._title}</h1>"]
        self._plots: list[Plots] = []

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def verdict(self, text: str, *, good: bool | None) -> None:
        """Green or red, or grey with ``good=None`` where the data cannot say."""
        kind = " unassessed" if good is None else "" if good else " bad"
        self._parts.append(f'<p class="verdict{kind}">{escape(text)}</p>')

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        lines = [_row("th", header), *(_row("td", row) for row in rows)]
        self._parts.append(f"<table>{''.join(lines)}</table>")

    @contextmanager
    def figure(
        self, caption: str, rows: int = 1, columns: int = 1, *, row_height: float = 2.0, share_x: bool = True
    ) -> Iterator[np.ndarray]:
        """Yield a grid of axes to draw on, then add the picture to the page."""
        picture = io.BytesIO()
        with plot(picture, rows, columns, row_height=row_height, share_x=share_x) as axes:
            yield axes
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        caption = escape(caption)
        self._parts.append(
            f'<figure><img alt="{caption}" src="{source}"><figcaption>{caption}</figcaption></figure>'
        )

    @contextmanager
    def folded(self, summary: str, *, shown: bool = False) -> Iterator[None]:
        """What is added within the block stays out of sight until ``summary`` is clicked."""
        self._parts.append(f"<details{' open' * shown}><summary>{escape(summary)}</summary>")
        yield
        self._parts.append("</details>")

    def plots(
        self,
        caption: str,
        x: ArrayLike,
        panels: Sequence[Panel],
        *,
        axis: str | None = None,
        x_label: str = "time, s",
        log_x: bool = False,
    ) -> None:
        """Add interactive plots, one below the other, against a rising ``x``.

        They zoom and pan together, and with all others that name the same ``axis``.
        """
        if not panels:
            return
        axis = f"plots {len(self._plots)}" if axis is None else axis
        self._plots.append(Plots(np.asarray(x, float), panels, axis, x_label, log_x))
        tools = "".join(f'<button value="{value}">{text}</button>' for value, text in _TOOLS.items())
        tools += '<input type="search" size="12" placeholder="Find a plot">' * (len(panels) >= _SEARCHED)
        titles = (escape(panel.name + f", {panel.unit}" * bool(panel.unit)) for panel in panels)
        boxes = "".join(
            f'<div class="panel" data-name="{escape(panel.name)}"><b title="{title}">{title}</b></div>'
            for panel, title in zip(panels, titles, strict=True)
        )
        self._parts.append(
            f'<figure class="plots"><figcaption>{escape(caption)}</figcaption>'
            f'<div class="tools">{tools} {_HINT}</div>{boxes}</figure>'
        )

    def jumps(self, jumps: Sequence[Jump], *, axis: str, first: int = 1) -> None:
        """Add a numbered list. A click on a line takes the plots of this ``axis`` to its place."""
        items = "".join(
            f'<li><button style="border-color: {escape(jump.colour)}" data-axis="{escape(axis)}" '
            f'data-panel="{escape(jump.panel)}" data-start="{jump.start}" data-end="{jump.end}">'
            f"{escape(jump.text)}</button></li>"
            for jump in jumps
        )
        self._parts.append(f'<ol class="jumps" start="{first}">{items}</ol>')

    def fragment(self) -> str:
        """What was added, without the title or a style, to be placed in another page."""
        return f"<div>{''.join(self._parts[1:])}</div>"

    def save(self, path: PathLike) -> None:
        head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{self._title}</title>'
        ending = [scripts(self._plots)] if self._plots else []
        with atomic(path) as scratch:
            scratch.write_text(
                "\n".join([head, f"<style>{_STYLE}</style>", *self._parts, *ending, "</html>"]), "utf-8"
            )


@contextmanager
def axes_grid(rows: int, columns: int, row_height: float, share_x: bool) -> Iterator[np.ndarray]:
    """Yield the axes of a new figure, to be drawn on in the house style."""
    import matplotlib as mpl  # a page with only interactive plots saves the time that this takes

    from lumen_id.reports._plots._figure import ShownFigure

    with mpl.rc_context(_PLOTS):
        figure = ShownFigure(figsize=(10, rows * row_height + 0.4), dpi=100, layout="constrained")
        yield figure.subplots(rows, columns, sharex=share_x, squeeze=False)


@contextmanager
def plot(
    target: Any, rows: int = 1, columns: int = 1, *, row_height: float = 2.0, share_x: bool = True
) -> Iterator[np.ndarray]:
    """Yield a grid of axes, then write the picture to ``target`` as PNG."""
    with axes_grid(rows, columns, row_height, share_x) as axes:
        yield axes
        axes[0, 0].figure.savefig(target, format="png")


def as_results(results: xr.Dataset | Sequence[xr.Dataset]) -> list[xr.Dataset]:
    """The result of one run or those of several, as a list."""
    return (
        list(results) if isinstance(results, Iterable) and not isinstance(results, xr.Dataset) else [results]
    )


def shade(axis: Any, time: Any, where: Any, **style: Any) -> None:
    """Shade the whole height of a plot at the times ``where`` is true."""
    axis.fill_between(time, 0, 1, where=where, transform=axis.get_xaxis_transform(), linewidth=0, **style)


def mark_onsets(axis: Any, onsets: list[float]) -> None:
    for onset in onsets:
        axis.axvline(onset, color=RED, linestyle="--", linewidth=0.9)


def finish_grid(axes: np.ndarray, used: int, label: str = "time, s") -> None:
    """Hide the unused axes, and label the last one of each column."""
    for axis in axes.flat[used:]:
        axis.set_visible(False)
    for axis in axes.flat[max(used - axes.shape[1], 0) : used]:
        axis.set_xlabel(label)
        axis.tick_params(labelbottom=True)


def _row(tag: str, cells: Sequence[object]) -> str:
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"
