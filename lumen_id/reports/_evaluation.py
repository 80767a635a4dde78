"""The report of a closed-loop evaluation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._files import PathLike
from lumen_id.control import Task
from lumen_id.evaluation import Evaluation
from lumen_id.evaluation.internal import figure_text, true_values
from lumen_id.reports._page import RED, STAND_IN, Page

_KINDS = {
    "ordinary": "Ordinary episodes",
    "stuck": "Episodes with a stuck valve",
    "unreachable": "Other episodes in which the oracle loses a set point",
}


def evaluation_report(result: Evaluation, path: PathLike) -> None:
    """Write the tables, the spread of the errors and an episode of each case as one HTML page."""
    rows = result.episodes
    page = Page(f"Controllers on {result.plant}")
    page.verdict(_verdict(result), good=not rows["shutdown"].any())
    page.text(
        f"Every controller ran the same {rows['seed'].nunique()} episodes of each case, from seed "
        f"{rows['seed'].min()}. Errors are in percent of the set point. A step has settled once every "
        "output stays within 2 %. p90 is the 90th percentile."
        + f" {STAND_IN}"
        * result.plant.startswith("the built-in")
    )
    page.heading("All episodes")
    page.table(*result.table())
    add_spread(page, result)
    if rows["controller"].nunique() > 1:
        page.heading("Paired differences")
        page.text("In the error summed over the outputs, with 95 % intervals. Below zero is an improvement.")
        page.table(*result.difference_table())
    page.heading("Transients")
    columns = {"settling_s": "settling s", "overshoot": "overshoot %", "oscillation": "oscillation %"}
    columns |= {"recovery_s": "recovery s", "degraded_s": "flag up s"}
    grouped = {"settled_mape": "settled {} %", "iae": "IAE {}"}
    entries = result.summary()
    header = [title.format(name) for title in grouped.values() for name in result.task.tracked]
    figures = [[*(v for group in grouped for v in e[group].values()), *map(e.get, columns)] for e in entries]
    _add_table(page, entries, [*header, *columns.values()], figures)
    if limits := list(entries[0]["limit_s"]):
        page.heading("Seconds over each limit")
        enforced = [limit.name for limit in result.task.enforced]
        header = [name + " (only reported)" * (name not in enforced) for name in limits]
        _add_table(page, entries, header, [e["limit_s"].values() for e in entries])
    if rows["kind"].nunique() > 1:
        for kind, title in _KINDS.items():
            if share := (rows["kind"] == kind).mean():
                page.heading(f"{title}: {100 * share:.0f} %")
                page.table(*result.table(kind=kind))
    for case, runs in result.examples.items():
        page.heading(f"The first episode of {'case ' * (not isinstance(case, str))}{case}")
        add_episode(page, runs, result.task)
    page.save(path)


def add_episode(page: Page, runs: Mapping[str, xr.Dataset], task: Task) -> None:
    """Plot one episode under several controllers: true outputs, set points and commands."""
    longest = max(runs.values(), key=lambda run: run.sizes["time"])
    faults = longest.attrs.get("faults", ())
    caption = "True outputs and commands. Set points are dashed, and limits red."
    caption += "".join(f" The fault {fault['name']} starts at {fault['onset']:.1f} s." for fault in faults)
    names = [*task.tracked, *([task.minimise] if task.minimise else []), *task.command_names]
    with page.figure(caption, len(names), row_height=1.6) as axes:
        for axis, name in zip(axes[:, 0], names, strict=True):
            for label, run in runs.items():
                axis.plot(run["time"], true_values(run, name), label=label, linewidth=1)
            if name in task.tracked:
                axis.plot(longest["time"], longest[f"{name}_ref"], "k--", linewidth=0.8)
            _mark_limits(axis, task, name)
            for fault in faults:
                axis.axvline(fault["onset"], color="0.4", linestyle=":")
            unit = longest[name].attrs.get("units") if name in longest else ""
            axis.set_ylabel(f"{name} ({unit})" if unit else name)
        axes[0, 0].figure.legend(axes[0, 0].lines[: len(runs)], runs, loc="outside upper center", ncols=5)
        axes[-1, 0].set_xlabel("time (s)")


def _mark_limits(axis: Any, task: Task, name: str) -> None:
    low, high = axis.get_ylim()
    for bound in np.ravel([(limit.low, limit.high) for limit in task.enforced if limit.name == name]):
        if low <= bound <= high:
            axis.axhline(bound, color=RED, linewidth=0.8)


def add_spread(page: Page, result: Evaluation) -> None:
    rows, tracked = result.episodes, result.task.tracked
    cases, controllers = rows["case"].unique().tolist(), rows["controller"].unique().tolist()
    with page.figure("Each episode's error, and a bar at the median.", len(tracked), row_height=2.2) as axes:
        for axis, name in zip(axes[:, 0], tracked, strict=True):
            for number, controller in enumerate(controllers):
                own = rows[rows["controller"] == controller]
                shift, errors = 0.8 * (number + 0.5) / len(controllers) - 0.4, own[f"mape_{name}"]
                axis.plot(own["case"].map(cases.index) + shift, errors, ".", color=f"C{number}", alpha=0.5)
                medians = errors.groupby(own["case"], sort=False).median()
                axis.plot(np.arange(len(cases)) + shift, medians, "k_", markersize=12)
            axis.set(yscale="log", ylabel=f"{name} error (%)", xlim=(-0.5, len(cases) - 0.5))
            axis.yaxis.set_major_formatter("{x:g}")
            axis.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
        axes[-1, 0].set_xticks(range(len(cases)), [f"case {case}" for case in cases])
        axes[0, 0].figure.legend(axes[0, 0].lines[::2], controllers, loc="outside upper center", ncols=5)


def _add_table(page: Page, entries: list[dict[str, Any]], header: list[str], figures: list[Any]) -> None:
    """A row of ``figures`` for each case and controller."""
    pairs = zip(entries, figures, strict=True)
    rows = [[entry["case"], entry["controller"], *map(figure_text, own)] for entry, own in pairs]
    page.table(["case", "controller", *header], rows)


def _verdict(result: Evaluation) -> str:
    rows = result.episodes
    errors = (
        rows[[f"mape_{name}" for name in result.task.tracked]].sum(axis=1).groupby(rows["controller"]).mean()
    )
    ranking = ", ".join(f"{label} {figure_text(error)} %" for label, error in errors.sort_values().items())
    stopped = rows.groupby("controller")["shutdown"].sum()
    shutdowns = "".join(
        f" {label} ended {n:.0f} episodes in a shutdown." for label, n in stopped.items() if n
    )
    return f"Mean error, summed over the outputs: {ranking}.{shutdowns}"
