"""The post-test report."""

import json
from collections.abc import Sequence

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.datasets.internal import stretches_of
from lumen_id.diagnosis import Diagnoser, status, verdict
from lumen_id.diagnosis.internal import SEPARATOR, SLOWEST, as_diagnoser, support_lines
from lumen_id.reports._health import MOST_PLOTTED, plot_health
from lumen_id.reports._page import RED, Page, as_results, finish_grid, mark_onsets

_MOST_RESIDUALS, _MOST_BANDS = 15, 8
_GOOD = {"healthy": True, "fault": False, "not assessed": None}


def diagnosis_report(
    diagnoser: Diagnoser | PathLike, results: xr.Dataset | Sequence[xr.Dataset], path: PathLike
) -> None:
    """Write what `diagnose` found in one run or several as a self-contained page."""
    diagnoser = as_diagnoser(diagnoser)
    runs = as_results(results)
    found = [status(run) for run in runs]
    if not runs:
        raise LumenError("There is no diagnosis to report. Pass what diagnose or diagnose_runs returned.")
    page = Page("Post-test report" + (f": {runs[0].attrs['name']}" if len(runs) == 1 else ""))
    if len(runs) == 1:
        add_diagnosis(page, diagnoser, runs[0])
    else:
        alarmed = sorted(
            (run for run, word in zip(runs, found, strict=True) if word == "fault"),
            key=lambda run: -int(run["alarm"].sum()),
        )
        unassessed = found.count("not assessed")
        page.verdict(
            f"{len(alarmed)} of {len(runs)} runs show a fault."
            + (f" Not assessed: {unassessed}." if unassessed else ""),
            good=False if alarmed else None if unassessed else True,
        )
        page.table(["Run", "Verdict"], [(run.attrs["name"], verdict(run)) for run in runs])
        if len(alarmed) > MOST_PLOTTED:
            page.text(
                f"The {MOST_PLOTTED} runs with the longest alarms follow. Diagnose another alone for its "
                "plots."
            )
        for run in alarmed[:MOST_PLOTTED]:
            add_diagnosis(page, diagnoser, run, prefix=f"{run.attrs['name']}: ")
    page.text(" ".join(support_lines(diagnoser)[:2]))
    page.save(path)


def add_diagnosis(page: Page, diagnoser: Diagnoser, diagnosis: xr.Dataset, *, prefix: str = "") -> None:
    """Add one run's verdict, timeline, residuals, health and evidence to a page."""
    findings = json.loads(diagnosis.attrs["findings"])
    onsets = [finding["onset"] for finding in findings]
    if prefix:
        page.heading(f"{prefix}Verdict")
    page.verdict(verdict(diagnosis), good=_GOOD[status(diagnosis)])
    page.heading(f"{prefix}Timeline")
    _plot_timeline(page, diagnosis, onsets)
    if reasons := json.loads(diagnosis.attrs["not_capable"]):
        listed = "; ".join(f"{reason} at {time:.6g} s" for reason, time in list(reasons.items())[:5])
        page.text(f"Outside what the healthy data covered: {listed}.")
    page.heading(f"{prefix}Residuals")
    _plot_residuals(page, diagnoser, diagnosis, onsets)
    if factors := [name for name in diagnoser.tracked.ports.health.names if f"{name}_std" in diagnosis]:
        page.heading(f"{prefix}Health")
        plot_health(page, diagnosis, factors, onsets)
    if any(finding["evidence"] for finding in findings):
        page.heading(f"{prefix}Evidence")
        page.text(
            "Each figure is the logarithm of how much likelier the readings were under that hypothesis than "
            "without the fault, when it was confirmed."
        )
    for finding in findings:
        if finding["evidence"]:
            page.table(
                [f"{finding['name']}, from {finding['onset']:.6g} s", "Evidence"],
                [(name, round(value)) for name, value in finding["evidence"].items()],
            )
        elif finding["mode"] in ("frozen", "missing"):
            page.text(f"{finding['name']} was {finding['mode']} for longer than healthy data allow.")


def _plot_timeline(page: Page, diagnosis: xr.Dataset, onsets: list[float]) -> None:
    time = diagnosis["time"].to_numpy()
    combinations, codes = np.unique(diagnosis["faults"].to_numpy().astype(str), return_inverse=True)
    listed = [text.split(SEPARATOR) for text in combinations.tolist()]
    present = {
        name: np.array([name in names for names in listed])[codes]
        for names in listed
        for name in names
        if name
    }
    longest = sorted(present, key=lambda name: -present[name].sum())[:_MOST_BANDS]
    bands = {name: present[name] for name in sorted(longest, key=lambda name: present[name].argmax())}
    bands |= {"alarm": diagnosis["alarm"].to_numpy() > 0, "not capable": diagnosis["capable"].to_numpy() == 0}
    if (undecided := diagnosis["fault"].to_numpy() == "undecided").any():
        bands["undecided"] = undecided
    with page.figure(
        "The score, with the alarm level at 1, and what was flagged when.", 2, row_height=1.8
    ) as axes:
        top, bottom = axes[:, 0]
        top.semilogy(time, np.maximum(diagnosis["score"], 0.02))
        top.axhline(1, color=RED, linewidth=0.8)
        top.set_ylabel("score")
        top.yaxis.set_major_formatter("{x:g}")
        top.yaxis.set_minor_formatter("")
        mark_onsets(top, onsets)
        edges = np.r_[time, time[-1] + np.ptp(time) / max(len(time) - 1, 1)]
        for row, (name, flagged) in enumerate(bands.items()):
            spans = edges[stretches_of(flagged)]
            colour = {"alarm": RED, "not capable": "#8a949e", "undecided": "#8a949e"}.get(name, "C0")
            bottom.broken_barh(
                [(start, end - start) for start, end in spans], (row - 0.35, 0.7), color=colour
            )
        bottom.set_yticks(range(len(bands)), list(bands))
        bottom.set(ylim=(len(bands) - 0.5, -0.5), xlabel="time, s")


def _plot_residuals(page: Page, diagnoser: Diagnoser, diagnosis: xr.Dataset, onsets: list[float]) -> None:
    outputs, usual = diagnoser.model.ports.outputs, np.sqrt(np.diag(diagnoser.limits.residual_covariance))
    residuals = np.array([diagnosis[f"residual_{name}"].to_numpy() for name in outputs.names])
    largest = np.sort(np.argsort(-np.abs(np.nan_to_num(residuals)).mean(axis=1) / usual)[:_MOST_RESIDUALS])
    caption = "Readings less a free run of the healthy model. The band is three healthy standard deviations."
    if len(largest) < len(outputs):
        caption += f" These are the {len(largest)} largest."
    columns = 1 if len(largest) < 4 else 3
    with page.figure(caption, -(-len(largest) // columns), columns, row_height=1.5) as axes:
        for axis, j in zip(axes.flat, largest, strict=False):
            axis.axhspan(-3 * usual[j], 3 * usual[j], color="#2a7f4f", alpha=0.15, linewidth=0)
            drawn = np.ones(len(residuals[j]), bool)
            for first, end in stretches_of(np.isnan(residuals[j])):  # join a slow sensor's readings
                drawn[first:end] = end - first > SLOWEST
            axis.plot(diagnosis["time"][drawn], residuals[j, drawn], linewidth=0.7)
            axis.set_title(outputs[j].name + (f", {outputs[j].unit}" if outputs[j].unit else ""), loc="left")
            mark_onsets(axis, onsets)
        finish_grid(axes, len(largest))
