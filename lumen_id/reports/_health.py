"""The health report."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.reports._page import BAND_95, Page, as_results
from lumen_id.reports._plots._panels import BLUE, Band, Panel, Trace, onset_lines

MOST_PLOTTED = 12  # runs
_MOST_GAPS = 6  # that are spelled out
# The attributes of a result, and what stands for one that a stored result lacks.
_FINDINGS = dict.fromkeys(("factors", "nominal", "jumps", "inseparable", "unobserved", "gaps"), "[]")
_FINDINGS |= {"model_problems": "[]", "outliers": "{}", "extrapolated": "false", "not_assessed": '""'}


def health_report(results: xr.Dataset | Sequence[xr.Dataset], path: PathLike) -> None:
    """Write what `track` found in one run or several as a self-contained page."""
    runs = as_results(results)
    if not all(isinstance(run, xr.Dataset) and "factors" in run.attrs for run in runs):
        raise LumenError("A health report takes the results of track(model, run), and then a path.")
    page = Page("Health report")
    for number, health in enumerate(runs):
        found = {name: json.loads(health.attrs.get(name, absent)) for name, absent in _FINDINGS.items()}
        for problem in found["model_problems"] if number == 0 else ():
            page.text(f"Problem with the model: {problem}")
        if len(runs) > 1:
            page.heading(health.attrs["name"])
        rows = [
            (name, usual, float(health[name][-1]), BAND_95 * float(health[f"{name}_std"][-1]))
            for name, usual in zip(found["factors"], found["nominal"], strict=True)
        ]
        _add_verdict(page, found, rows)
        for group in found["inseparable"]:
            page.text(f"This run cannot separate {', '.join(group)}: only their joint effect is known.")
        if found["unobserved"]:
            page.text(
                f"Not assessed, since this run says next to nothing about them: {', '.join(found['unobserved'])}."
            )
        if left_out := gap_words(found["gaps"], found["outliers"]):
            page.text(f"Left out: {left_out}.")
        page.table(["Factor", "Nominal", "At the end", "95 % band, ±"], rows)
        if number < MOST_PLOTTED:
            plot_health(page, health, found["factors"], [jump["onset"] for jump in found["jumps"]])
    page.save(path)


def gap_words(gaps: Sequence[Mapping[str, Any]], outliers: Mapping[str, int]) -> str:
    """What the tracker could not use."""
    parts = [
        f"{g['channel']} {g['cause']} from {g['start']:.6g} to {g['end']:.6g} s" for g in gaps[:_MOST_GAPS]
    ]
    parts += [f"{len(gaps) - _MOST_GAPS} more gaps"] * (len(gaps) > _MOST_GAPS)
    parts += [f"{count} outlier{'s' * (count > 1)} of {name}" for name, count in outliers.items()]
    return "; ".join(parts)


def _add_verdict(page: Page, found: Mapping[str, Any], rows: list[tuple[str, float, float, float]]) -> None:
    concerns = [
        f"{' or '.join(jump['factors'])} changed suddenly at {jump['onset']:.6g} s."
        for jump in found["jumps"]
    ]
    concerns += [
        f"{name} ended at {value:.3f} ± {band:.3f}."
        for name, usual, value, band in rows
        if abs(value - usual) > 1.5 * band
    ]
    reason = found["not_assessed"]
    if found["extrapolated"] or (reason and not concerns):
        page.verdict(f"Not assessed. {reason}", good=None)
    elif concerns:
        page.verdict(" ".join([*concerns, reason]).strip(), good=False)
    else:
        shown = " that this run shows" * bool(found["unobserved"])
        page.verdict(f"No factor{shown} left its nominal value.", good=True)


def plot_health(
    page: Page, health: xr.Dataset, factors: list[str], onsets: list[float], axis: str | None = None
) -> None:
    """Each factor with its 95 % band, and a line at each onset."""
    panels = []
    for name in factors:
        mean, width = health[name].to_numpy(), BAND_95 * health[f"{name}_std"].to_numpy()
        band = Band("95 %", mean - width, mean + width, BLUE)
        # The band is wide before the filter has settled, and would flatten the rest.
        settled, margin = mean[len(mean) // 50 :], 2 * np.median(width) + 1e-12
        bounds = settled.min() - margin, settled.max() + margin
        panels.append(Panel(name, [Trace("estimate", mean)], "", [band], onset_lines(onsets), bounds=bounds))
    caption = "Health factors with 95 % bands. A dashed line marks the onset of a sudden change."
    page.plots(caption, health["time"].to_numpy(), panels, axis=axis)
