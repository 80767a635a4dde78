"""The health report."""

import json
from collections.abc import Sequence

import numpy as np
import xarray as xr

from lumen_id._files import PathLike
from lumen_id.reports._page import Page, finish_grid, mark_onsets, thinned

MOST_PLOTTED = 12  # runs


def health_report(results: xr.Dataset | Sequence[xr.Dataset], path: PathLike) -> None:
    """Write what `track` found in one run or several as a self-contained page."""
    runs = [results] if isinstance(results, xr.Dataset) else list(results)
    page = Page("Health report")
    for number, health in enumerate(runs):
        factors, nominal, jumps, groups, unseen = (
            json.loads(health.attrs[name])
            for name in ("factors", "nominal", "jumps", "inseparable", "unobserved")
        )
        if len(runs) > 1:
            page.heading(health.attrs["name"])
        last = [(name, float(health[name][-1]), 1.96 * float(health[f"{name}_std"][-1])) for name in factors]
        moved = [
            f"{name} ended at {value:.3f} ± {band:.3f}."
            for (name, value, band), usual in zip(last, nominal, strict=True)
            if abs(value - usual) > 1.5 * band
        ]
        sudden = [
            f"{' or '.join(jump['factors'])} changed suddenly at {jump['onset']:.6g} s." for jump in jumps
        ]
        blind = ["This run shows none of the factors."] * (len(unseen) == len(factors))
        concerns = " ".join(sudden + moved + blind)
        page.verdict(concerns or "No factor left its nominal value.", good=not concerns)
        for group in groups:
            page.text(f"This run cannot separate {', '.join(group)}: only their joint effect is known.")
        if unseen:
            page.text(f"This run says next to nothing about {', '.join(unseen)}.")
        rows = [(name, usual, value, band) for (name, value, band), usual in zip(last, nominal, strict=True)]
        page.table(["Factor", "Nominal", "At the end", "95 % band, ±"], rows)
        if number < MOST_PLOTTED:
            plot_health(page, health, factors, [jump["onset"] for jump in jumps])
    page.save(path)


def plot_health(page: Page, health: xr.Dataset, factors: list[str], onsets: list[float]) -> None:
    """Each factor with its 95 % band, and a line at each onset."""
    shown = thinned(health)
    time, columns = shown["time"].to_numpy(), 1 if len(factors) < 4 else 3
    caption = "Health factors with 95 % bands. A dashed line marks the onset of a sudden change."
    with page.figure(caption, -(-len(factors) // columns), columns, row_height=1.6) as axes:
        for axis, name in zip(axes.flat, factors, strict=False):
            mean, band = shown[name].to_numpy(), 1.96 * shown[f"{name}_std"].to_numpy()
            axis.fill_between(time, mean - band, mean + band, alpha=0.25, linewidth=0)
            axis.plot(time, mean)
            axis.set_title(name, loc="left")
            margin = 2 * np.median(band) + 0.05 * np.ptp(mean) + 1e-12
            axis.set_ylim(mean[len(mean) // 50 :].min() - margin, mean[len(mean) // 50 :].max() + margin)
            mark_onsets(axis, onsets)
        finish_grid(axes, len(factors))
