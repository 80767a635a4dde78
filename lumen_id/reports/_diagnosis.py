"""The post-test report."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.datasets.internal import stretches_of
from lumen_id.diagnosis import Diagnoser, status, verdict
from lumen_id.diagnosis.internal import SEPARATOR, SLOWEST, as_diagnoser, describe_finding, support_lines
from lumen_id.reports._health import MOST_PLOTTED, plot_health
from lumen_id.reports._page import Page, as_results
from lumen_id.reports._plots._panels import (
    BLUE,
    GREY,
    RED,
    Band,
    Jump,
    Panel,
    Trace,
    onset_lines,
    spans_where,
)

_MOST_BANDS, _LOWEST_SCORE = 8, 0.02
_AFTER_ONSET = 0.1  # of a run: the least that a jump to a fault shows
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
    time, axis = diagnosis["time"].to_numpy(), f"diagnosis of {diagnosis.attrs['name']}"
    if findings:
        page.jumps([_jump(finding, diagnosis) for finding in findings], axis=axis)
    page.heading(f"{prefix}Timeline")
    page.plots(
        "The score, with the alarm level at 1, and what was flagged when.",
        time,
        _timeline(diagnosis, onsets),
        axis=axis,
    )
    if reasons := json.loads(diagnosis.attrs["not_capable"]):
        listed = "; ".join(f"{reason} at {at:.6g} s" for reason, at in list(reasons.items())[:5])
        page.text(f"Outside what the healthy data covered: {listed}.")
    page.heading(f"{prefix}Residuals")
    caption = (
        "Readings less a free run of the healthy model, largest first. The band is three healthy deviations."
    )
    page.plots(caption, time, _residuals(diagnoser, diagnosis, onsets), axis=axis)
    if factors := [name for name in diagnoser.tracked.ports.health.names if f"{name}_std" in diagnosis]:
        page.heading(f"{prefix}Health")
        plot_health(page, diagnosis, factors, onsets, axis)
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


def _jump(finding: dict[str, Any], diagnosis: xr.Dataset) -> Jump:
    """From a fault's onset to the alarm that followed, in the plot that shows it."""
    time, onset, name = diagnosis["time"].to_numpy(), finding["onset"], finding["name"]
    alarms = time[(diagnosis["alarm"].to_numpy() > 0) & (time >= onset)]
    end = max(alarms[0] if len(alarms) else time[-1], onset + _AFTER_ONSET * np.ptp(time))
    return Jump(describe_finding(finding, diagnosis), onset, float(end), name.removeprefix("sensor_"))


def _timeline(diagnosis: xr.Dataset, onsets: list[float]) -> list[Panel]:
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
    flags = [(name, present[name], BLUE) for name in sorted(longest, key=lambda name: present[name].argmax())]
    flags += [("undecided", diagnosis["fault"].to_numpy() == "undecided", GREY)]
    flags += [("not capable", diagnosis["capable"].to_numpy() == 0, GREY)]
    score = Trace("score", np.maximum(diagnosis["score"].to_numpy(), _LOWEST_SCORE))
    level = Trace("alarm level", [1, 1], RED, "dashed", time[[0, -1]])
    spans = [*spans_where(time, diagnosis["alarm"].to_numpy() > 0, "alarm"), *onset_lines(onsets)]
    return [
        Panel("score", [score, level], spans=spans, log=True, detailed=True, height=180),
        *(
            Panel(
                f"flagged: {name}",
                [Trace("flagged", where, colour)],
                spans=spans_where(time, where, "", colour),
                height=60,
            )
            for name, where, colour in flags
            if where.any()
        ),
    ]


def _residuals(diagnoser: Diagnoser, diagnosis: xr.Dataset, onsets: list[float]) -> list[Panel]:
    outputs, usual = diagnoser.model.ports.outputs, np.sqrt(np.diag(diagnoser.limits.residual_covariance))
    residuals = np.array([diagnosis[f"residual_{name}"].to_numpy() for name in outputs.names])
    time, panels = diagnosis["time"].to_numpy(), []
    for j in np.argsort(-np.abs(np.nan_to_num(residuals)).mean(axis=1) / usual):
        drawn = np.ones(len(time), bool)
        for first, end in stretches_of(np.isnan(residuals[j])):  # join a slow sensor's readings
            drawn[first:end] = end - first > SLOWEST or end - first == len(time)
        trace, band = (
            Trace("residual", residuals[j, drawn], x=time[drawn]),
            Band("healthy", -3 * usual[j], 3 * usual[j]),
        )
        panels.append(
            Panel(outputs[j].name, [trace], outputs[j].unit, [band], onset_lines(onsets), height=110)
        )
    return panels
