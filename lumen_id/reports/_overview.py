"""An overview of logs as they were recorded."""

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, as_path, atomic
from lumen_id.datasets import Data, RunSummary, Summary, summarize
from lumen_id.reports._page import RED, Page, finish_grid, plot

_MAX_CHANNELS = 60
MAX_RUNS = 10
_ROW_HEIGHT = 1.15


def overview_report(summary: Summary | Data, path: PathLike) -> None:
    """Write a page with each run's channels and repairs, and plots of the first ten runs."""
    path, summary = as_path(path), _as_summary(summary)
    page = Page("Overview of the logs")
    suspect = sum(bool(channel.problems) for run in summary.runs for channel in run.channels.values())
    page.verdict(
        f"Runs: {len(summary.runs)}. Channels that seem dead, frozen or clipped: {suspect}. "
        f"Logs that could not be read: {len(summary.skipped)}.",
        good=not suspect and not summary.skipped,
    )
    for message in summary.skipped:
        page.text(message)
    for index, run in enumerate(summary.runs):
        page.heading(run.name)
        page.text(f"{run.headline()}.")
        page.table(*run.table())
        if run.notes:
            page.table(["Found or done while reading"], [[note] for note in run.notes])
        if index < MAX_RUNS and (names := list(run.channels)[:_MAX_CHANNELS]):
            caption = (
                f"{len(names)} of {len(run.channels)} channels. Burns are shaded, and suspect channels red."
            )
            with page.figure(caption, *_shape(names), row_height=_ROW_HEIGHT) as axes:
                _draw(axes, [run], names)
    page.save(path)


def overview_plot(summary: Summary | Data, path: PathLike) -> None:
    """Write a picture of every channel, with the first ten runs over each other."""
    if as_path(path).suffix.lower() != ".png":
        raise LumenError(f"The plot is a PNG picture, so end the name {path} in .png.")
    runs = _as_summary(summary).runs[:MAX_RUNS]
    with atomic(path) as scratch, plot(scratch, *grid(runs), row_height=_ROW_HEIGHT) as axes:
        draw_overlaid(axes, runs)


def grid(runs: list[RunSummary]) -> tuple[int, int]:
    """The rows and columns that `draw_overlaid` needs."""
    return _shape(_channels(runs))


def draw_overlaid(axes: np.ndarray, runs: list[RunSummary]) -> None:
    _draw(axes, runs, _channels(runs))
    if len(runs) > 1:
        lines = {line.get_gid(): line for axis in axes.flat for line in axis.lines}
        axes[0, 0].figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=5)


def _channels(runs: list[RunSummary]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.channels))[:_MAX_CHANNELS]


def _as_summary(given: Summary | Data) -> Summary:
    return given if isinstance(given, Summary) else summarize(given)


def _shape(names: list[str]) -> tuple[int, int]:
    columns = 1 if len(names) <= 6 else 2
    return max(1, -(-len(names) // columns)), columns


def _draw(axes: np.ndarray, runs: list[RunSummary], names: list[str]) -> None:
    for axis, name in zip(axes.flat, names, strict=False):
        for index, run in enumerate(runs):
            if (channel := run.channels.get(name)) is None:
                continue
            alone = len(runs) == 1
            colour = RED if channel.problems and alone else f"C{index}"
            axis.plot(*channel.outline, color=colour, linewidth=0.8, gid=run.name)
            axis.set_title(name[:60] + (f" [{channel.unit}]" if channel.unit else ""), loc="left", fontsize=9)
            if alone and 0 < len(channel.labels) <= 6:
                axis.set_yticks(range(len(channel.labels)), [label[:16] for label in channel.labels])
            for start, end in run.burns if alone else ():
                axis.axvspan(start, end, color="#e9a23b", alpha=0.25, linewidth=0)
    finish_grid(axes, len(names), "seconds after the first sample")
