"""The report on a unit's health history and remaining life."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike, atomic
from lumen_id.datasets import Data, channel_name, channels_with_role
from lumen_id.estimators import Life, RemainingLife
from lumen_id.estimators.internal import Limits, as_limits, one_history
from lumen_id.reports._health import gap_words
from lumen_id.reports._life_text import UNITS, life_summary, life_table, order_words
from lumen_id.reports._page import Page, plot

_LISTED = 40
_BAND_90 = 1.645  # standard deviations


def life_report(life: Life, path: PathLike) -> None:
    """Write the verdict, the health history with its forecast, and the risk over time as one HTML file."""
    if not isinstance(life, Life):
        raise LumenError(
            f"A life report takes the result of life(...) and then a path, not a {type(life).__name__}."
        )
    page, remaining, unit = Page("Health and remaining life"), life.remaining, UNITS[life.clock]
    page.verdict(life_summary(life), good=None if life.status == "not assessed" else life.status == "good")
    if life.limits:
        page.table(*life_table(life))
    risk = round(100 * remaining.probability_within(life.firing_length)) or "under 1"
    basis = "this unit's own trend" if remaining.by_limit else "the fleet's histories"
    page.text(
        f"The chance that life ends within the next firing is {risk} %. The prediction rests on {basis}, "
        "assumes that the unit is used as before, and cannot foresee a sudden fault."
    )
    page.heading("Health history")
    names = _factors(life.history, life.limits)
    add_history(page, life)
    if _reach(remaining) > 0 and np.isfinite(remaining.samples).any():
        page.heading("Risk")
        with page.figure("The probability that life has ended, against further use.", row_height=2.6) as axes:
            times = np.linspace(0, _reach(remaining), 400)
            axes[0, 0].plot(times, [100 * remaining.probability_within(time) for time in times])
            axes[0, 0].set(xlabel=f"from now ({unit})", ylabel="percent", ylim=(0, 101), xlim=times[[0, -1]])
    page.heading("Firings")
    page.text(order_words(life))
    if len(life.firings) > _LISTED:
        page.text(f"The last {_LISTED} of {len(life.firings)}.")
    rows = [
        [
            firing["name"],
            firing["duration_s"],
            *(firing["health"][name] for name in names),
            _jumps(firing),
            gap_words(firing["gaps"], firing["outliers"]),
        ]
        for firing in life.firings[-_LISTED:]
    ]
    page.table(["Firing", "Duration (s)", *names, "Sudden changes", "Left out"], rows)
    if life.skipped or life.unread:
        page.heading("Firings not tracked")
        page.table(["Reason"], [[message] for message in life.skipped + life.unread])
    page.save(path)


def add_history(page: Page, life: Life) -> None:
    names = _factors(life.history, life.limits)
    with page.figure("Estimated health and its forecast, with 90 % bands.", len(names)) as axes:
        _draw_history(axes[:, 0], life.history, names, life.limits, life.remaining)
        axes[-1, 0].set_xlabel(f"age ({UNITS[life.clock]})")


def plot_history(
    history: Data,
    path: PathLike,
    *,
    limits: Limits | None = None,
    remaining: RemainingLife | None = None,
) -> None:
    """Write a PNG of a health history, with any limits and the forecast of a remaining life."""
    run = one_history(history)
    ends = {channel_name(run, name): limit for name, limit in as_limits(limits).items()}
    names = _factors(run, ends)
    with atomic(path) as scratch, plot(scratch, len(names)) as axes:
        _draw_history(axes[:, 0], run, names, ends, remaining)
        axes[-1, 0].set_xlabel("age")


def _factors(history: xr.Dataset, limits: Mapping[str, float]) -> list[str]:
    names = [name for name in channels_with_role(history, "sensor") if not name.endswith("_std")]
    return [*limits, *(name for name in names if name not in limits)]


def _draw_history(
    axes: Any,
    history: xr.Dataset,
    names: list[str],
    limits: Mapping[str, float],
    remaining: RemainingLife | None,
) -> None:
    ages = history["time"].values
    end = ages[-1] + (_reach(remaining) if remaining else 0)
    for panel, name in zip(axes, names, strict=True):
        values = history[name].values
        panel.plot(ages, values, ".-" if len(ages) < 60 else "-", label="estimate")
        if f"{name}_std" in history:
            band = _BAND_90 * history[f"{name}_std"].values
            panel.fill_between(ages, values - band, values + band, alpha=0.25, linewidth=0)
        if name in limits:
            panel.axhline(limits[name], color="C3", linestyle="--", label="limit")
        panel.margins(y=0.15)
        panel.set(ylabel=name, ylim=panel.get_ylim(), xlim=(min(ages[0], 0), end))
        if remaining and remaining.forecast is not None and name in remaining.forecast:
            time, (lower, median, upper) = remaining.forecast["time"], remaining.forecast[name]
            panel.plot(time, median, color="C1", label="forecast")
            panel.fill_between(time, lower, upper, color="C1", alpha=0.2, linewidth=0)
        elif remaining and name == names[0] and 0 < remaining.median < np.inf:
            low, high = np.minimum(remaining.age + np.array(remaining.interval()), end)
            panel.axvspan(low, high, color="C1", alpha=0.2, linewidth=0, label="end of life")
    axes[0].legend()


def _reach(remaining: RemainingLife) -> float:
    """How far ahead a plot looks."""
    if np.isinf(remaining.median):
        return remaining.age
    return min(1.1 * remaining.quantile(0.97), max(3 * remaining.median, remaining.age))


def _jumps(firing: Mapping[str, Any]) -> str:
    return "; ".join(f"{' or '.join(jump['factors'])} at {jump['onset']:g} s" for jump in firing["jumps"])
