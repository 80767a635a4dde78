"""Reports on a validation, and on a comparison of families."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lumen_id import fitting
from lumen_id._arguments import instance
from lumen_id._files import PathLike
from lumen_id.datasets.internal import describe_outliers
from lumen_id.fitting import Validation
from lumen_id.fitting.internal import WHITE
from lumen_id.models import Channel
from lumen_id.reports._dynamics._report import add_dynamics
from lumen_id.reports._dynamics._verdict import add_fit_verdict, is_doubted
from lumen_id.reports._page import Page, finish_grid
from lumen_id.reports._plots._panels import BLUE, GREY, Band, Panel, Trace, spans_where

_LISTED = 30
_MOST_OUTPUTS, _MOST_COMMANDS = 12, 5  # in a grid of plots
_PASSED = "No run diverges or strays far from the training region, and the intervals hold."


def validation_report(validation: Validation, path: PathLike) -> None:
    """Write the fit's verdict, the errors, the residual tests and the model's dynamics as one HTML page."""
    instance("The first argument", validation, Validation)
    page = Page(f"Validation of the {validation.model.family} model")
    _add_validation(page, validation)
    page.save(path)


def comparison_report(comparison: "fitting.Comparison", path: PathLike) -> None:
    """Write the ranking, then the winner's validation, as one HTML page."""
    page = Page("Model families compared")
    page.text(
        "The score is the free-run RMS error on held-out data, as a share of each output's standard "
        "deviation (geometric mean over the outputs). Lower is better. Each output's column is its RMS error."
    )
    page.table(*comparison.table())
    for family, reason in comparison.failures.items():
        page.text(f"Not ranked: {family}. {reason}")
    page.heading(f"The best: {comparison.best.family}")
    _add_validation(page, next(iter(comparison.validations.values())))
    page.save(path)


def _add_validation(page: Page, validation: Validation) -> None:
    """Add all that ``validation`` found to ``page``."""
    model, warnings = validation.model, validation.warnings
    units = {channel.name: channel.unit for channel in model.ports.outputs}
    sound = not (warnings or is_doubted(model.summary))
    add_fit_verdict(page, model.summary, units, warned=not sound)
    warnings = [warning for warning in warnings if warning != model.summary.get("reason")]
    for warning in warnings[:_LISTED]:
        page.verdict(warning, good=None if warning in validation.unassessed else False)
    if len(warnings) > _LISTED:
        page.text(f"There are {len(warnings) - _LISTED} more warnings.")
    if sound:
        page.verdict(_PASSED, good=True)
    elif not validation.warnings:
        page.text(_PASSED)
    page.heading("Free run")
    page.table(*validation.table())
    for name, found in validation.outliers.items():
        page.text(describe_outliers(name, found))
    add_free_run(page, validation)
    _runs(page, validation)
    page.heading("Error against horizon")
    _horizon(page, validation)
    page.heading("Residual tests")
    for note in validation.notes or [WHITE]:
        page.text(note)
    _residuals(page, validation)
    add_dynamics(page, fitting.dynamics(model), validation.responses["response"])


def _label(channel: Channel) -> str:
    return f"{channel.name} [{channel.unit}]" if channel.unit else channel.name


def add_free_run(page: Page, validation: Validation) -> None:
    worst, panels = validation.worst, []
    time = worst["time"].values
    outside = spans_where(time, worst["outside"].values)
    for channel in validation.model.ports.outputs:
        own = worst.sel(output=channel.name)
        measured, predicted, width = (own[key].values for key in ("measured", "predicted", "half_width"))
        traces = [Trace("measured", measured, GREY), Trace("free run", predicted)]
        error, interval = Trace("error", measured - predicted, GREY), Band("interval", -width, width, BLUE)
        panels += [
            Panel(channel.name, traces, channel.unit, spans=outside),
            Panel(f"error of {channel.name}", [error], channel.unit, [interval], outside, height=110),
        ]
    page.plots(
        f"The run with the largest error, '{worst.attrs['name']}', and that error, with the 95 % prediction "
        "interval. Red marks where the run leaves the training region.",
        time,
        panels,
    )


def _runs(page: Page, validation: Validation) -> None:
    runs, outputs = validation.runs, validation.model.ports.outputs
    order = np.argsort(-np.nanmean(runs["rmse"].values / outputs.array("scale"), axis=1))[:_LISTED]
    page.text(f"RMS error by run, largest first ({len(order)} of {runs.sizes['run']}):")
    page.table(
        ["run", *map(_label, outputs), "outside the training region"],
        [[runs["run"].values[i], *runs["rmse"].values[i], f"{runs['outside'].values[i]:.1%}"] for i in order],
    )


def _largest(sizes: ArrayLike, most: int) -> np.ndarray:
    """The places of so many largest ``sizes``, in their own order. One that is NaN counts as the largest."""
    return np.sort(np.argsort(sizes)[-most:])


def _horizon(page: Page, validation: Validation) -> None:
    ports = validation.model.ports
    errors = validation.errors["rmse"].values / ports.outputs.array("scale")
    shown = [ports.outputs[j] for j in _largest(errors, _MOST_OUTPUTS)]
    columns = min(3, len(shown))
    caption = (
        "RMS error of predictions from a filtered state. The free run uses no measurements after its start."
    )
    caption += f" These are the {len(shown)} outputs with the largest errors." * (len(shown) < len(errors))
    with page.figure(caption, -(-len(shown) // columns), columns, row_height=2.2) as axes:
        for plot, channel in zip(axes.flat, shown, strict=False):
            curve = validation.horizon.sel(output=channel.name)
            plot.semilogx(ports.dt * curve["horizon"], curve, "o-", markersize=3, label="prediction")
            plot.axhline(
                float(validation.errors["rmse"].sel(output=channel.name)), color="C1", label="free run"
            )
            plot.axhline(channel.noise, color="0.4", linestyle=":", label="sensor noise")
            plot.set(ylabel=_label(channel), ylim=(0, 1.08 * plot.get_ylim()[1]))
            plot.xaxis.set_major_formatter("{x:g}")
            plot.xaxis.set_minor_formatter("")
        finish_grid(axes, len(shown), "horizon [s]")
        axes[0, 0].legend()


def _label_columns(axes: np.ndarray, titles: list[str], label: str) -> None:
    for top, title in zip(axes[0], titles, strict=True):
        top.set_title(title)
    finish_grid(axes, axes.size, label)


def _correlation(plot: Any, tests: xr.Dataset, name: str) -> None:
    lags, band = tests["lag"].values, tests[f"{name}_band"].values
    plot.fill_between(lags, -band, band, alpha=0.25, linewidth=0)
    plot.plot(lags, tests[name].values, ".-", color="0.2", markersize=3, linewidth=0.7)


def _residuals(page: Page, validation: Validation) -> None:
    every = validation.residuals
    own, crossed = (
        (abs(every[name]) / every[f"{name}_band"]).fillna(0).max("lag")
        for name in ("autocorrelation", "input_correlation")
    )
    shown = every.isel(
        output=_largest(np.fmax(own, crossed.max("input")), _MOST_OUTPUTS),
        input=_largest(crossed.max("output"), _MOST_COMMANDS),
    )
    outputs, commands = (shown[axis].values.tolist() for axis in ("output", "input"))
    caption = (
        "Correlation of the one-step errors with their own past and each command's. "
        "By chance, one lag in 20 leaves its band."
    )
    caption += " These are the channels that leave it furthest." * (shown.sizes != every.sizes)
    with page.figure(caption, len(outputs), 1 + len(commands), row_height=1.6) as axes:
        for row, name in zip(axes, outputs, strict=True):
            tests = shown.sel(output=name)
            _correlation(row[0], tests, "autocorrelation")
            row[0].set_ylabel(name)
            for plot, source in zip(row[1:], commands, strict=True):
                _correlation(plot, tests.sel(input=source), "input_correlation")
        _label_columns(axes, ["own past", *commands], "lag [samples]")
