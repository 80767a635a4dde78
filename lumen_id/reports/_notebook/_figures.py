"""The main picture of each kind of result. Most are a section of its report, drawn to be kept."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import singledispatch
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError
from lumen_id.control import DesignedController
from lumen_id.datasets import Runs, summarize
from lumen_id.diagnosis import Diagnoser, Review, Scores
from lumen_id.estimators import Life
from lumen_id.evaluation import Evaluation
from lumen_id.fitting import Comparison, Validation, dynamics
from lumen_id.models import Model
from lumen_id.reports import _design, _evaluation, _life, _overview, _score, _validation
from lumen_id.reports._dynamics._report import settling_part
from lumen_id.reports._page import Page, axes_grid, finish_grid
from lumen_id.reports._plots._figure import draw_panel
from lumen_id.reports._plots._panels import BLUE, Panel
from lumen_id.reports._review._report import abnormal_first, add_channels

_MOST_PANELS, _MOST_INPUTS = 12, 6


class _Sketch(Page):
    """A page that keeps its one picture as a figure."""

    drawn: Figure

    @contextmanager
    def figure(
        self, caption: str, rows: int = 1, columns: int = 1, *, row_height: float = 2.0, share_x: bool = True
    ) -> Iterator[np.ndarray]:
        with axes_grid(rows, columns, row_height, share_x) as axes:
            self.drawn = axes[0, 0].figure
            yield axes
            self.drawn.supxlabel(caption, fontsize=9, color="0.35", wrap=True)

    def plots(self, caption: str, x: ArrayLike, panels: Sequence[Panel], **_: Any) -> None:
        shown = panels[:_MOST_PANELS]
        with self.figure(caption, len(shown), row_height=1.4) as axes:
            for axis, panel in zip(axes.flat, shown, strict=True):
                draw_panel(axis, np.asarray(x), panel)
            finish_grid(axes, len(shown))


def main_figure(result: Any) -> Figure:
    _draw(result, sketch := _Sketch(""))
    return sketch.drawn


@singledispatch
def _draw(result: Any, page: Page) -> None:
    raise LumenError(f"A {type(result).__name__} has no picture.")


@_draw.register
def _(runs: Runs, page: Page) -> None:
    shown = summarize(runs[: _overview.MAX_RUNS]).runs
    with page.figure(f"{len(shown)} of {len(runs)} runs.", *_overview.grid(shown), row_height=1.15) as axes:
        _overview.draw_overlaid(axes, shown)


@_draw.register
def _(model: Model, page: Page) -> None:
    outputs, inputs = model.ports.outputs.names[:_MOST_PANELS], model.ports.commands.names[:_MOST_INPUTS]
    if not inputs:
        raise LumenError("This model has no commands, and so no step response to draw.")
    result = settling_part(dynamics(model, inputs=inputs, outputs=outputs))
    caption = "Change of each output per unit of a small step at the nominal inputs, with its 95 % band."
    with page.figure(caption, len(outputs), len(inputs), row_height=1.8) as axes:
        for (j, i), axis in np.ndenumerate(axes):
            pair = result.sel(output=outputs[j], input=inputs[i])
            axis.fill_between(pair["time"], pair["step_low"], pair["step_high"], color=BLUE, alpha=0.2, lw=0)
            axis.plot(pair["time"], pair["step"], color=BLUE)
            axis.set_title(f"{inputs[i]} → {outputs[j]}", loc="left", fontsize=9)
        finish_grid(axes, axes.size)


@_draw.register
def _(diagnoser: Diagnoser, page: Page) -> None:
    if not (smallest := diagnoser.summary.get("smallest_faults")):
        raise LumenError("This diagnoser does not state its smallest faults. Fit it again.")
    outputs = diagnoser.model.ports.outputs
    shares = [100 * smallest.get(f"sensor_{c.name}", {}).get("bias", np.nan) / c.scale for c in outputs]
    caption = "The smallest bias that would be found on each sensor. Without a bar, none would."
    with page.figure(caption, row_height=1.0 + 0.25 * len(outputs)) as axes:
        axes[0, 0].barh(outputs.names, np.where(np.isfinite(shares), shares, 0.0), color=BLUE)
        axes[0, 0].invert_yaxis()
        axes[0, 0].set_xlabel("% of the sensor's healthy standard deviation")


@_draw.register
def _(controller: DesignedController, page: Page) -> None:
    _design.add_example(page, controller)


@_draw.register
def _(validation: Validation, page: Page) -> None:
    _validation.add_free_run(page, validation)


@_draw.register
def _(comparison: Comparison, page: Page) -> None:
    _draw(next(iter(comparison.validations.values())), page)


@_draw.register
def _(scores: Scores, page: Page) -> None:
    _score.add_confusion(page, scores)


@_draw.register
def _(review: Review, page: Page) -> None:
    add_channels(page, run := abnormal_first(review.runs)[0], "", f"{run.name}: {run.verdict}. ")


@_draw.register
def _(life: Life, page: Page) -> None:
    _life.add_history(page, life)


@_draw.register
def _(result: Evaluation, page: Page) -> None:
    _evaluation.add_spread(page, result)
