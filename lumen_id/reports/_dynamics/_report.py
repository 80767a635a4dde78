"""The report on a model's gains, time constants, dead times, and step and Bode responses."""

from contextlib import nullcontext

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.reports._dynamics import _text as text
from lumen_id.reports._dynamics._verdict import add_fit_verdict
from lumen_id.reports._page import Page
from lumen_id.reports._plots._panels import BLUE, GREEN, GREY, ORANGE, Band, Panel, Trace

_PLOTTED, _UNFOLDED, _UNFOLDED_ROWS = 200, 12, 60  # pairs
_PHASE_SHOWN = 540  # degrees below its start; a dead time takes the phase down without end
_DECADES_SHOWN = 6  # of a magnitude, below its peak
_SHOWN, _TAIL = 1.5, 10  # settling times that a step plot covers, and samples beyond
_NONLINEAR = 0.01  # the share of a response by which a finite step must differ from it to be drawn


def dynamics_report(result: xr.Dataset, path: PathLike) -> None:
    """Write the result of `dynamics` as one HTML page."""
    if not (
        isinstance(result, xr.Dataset) and "form" in result and result["form"].dims == ("output", "input")
    ):
        raise LumenError("The first argument must be the result of dynamics(model), with all its dimensions.")
    page, problems = Page(f"Dynamics of the {result.attrs['family']} model"), text.fit_problems(result)
    units = dict(zip(result["output"].values, result["output_unit"].values, strict=True))
    add_fit_verdict(
        page, text.fit_summary(result), units, warned=bool(problems or text.dynamics_warnings(result))
    )
    for problem in problems:
        page.verdict(problem, good=False)
    add_dynamics(page, result)
    page.save(path)


def add_dynamics(page: Page, result: xr.Dataset, finite: xr.DataArray | None = None) -> None:
    """Add the table and the plots. ``finite`` has the whole model's responses to steps up and down."""
    page.heading("Gains, time constants and dead times")
    for warning in text.dynamics_warnings(result):
        page.verdict(warning, good=False)
    page.text(f"{text.operating_point(result)} {text.DEFINITIONS}")
    header, rows = text.dynamics_table(result)
    with page.folded(f"The table of {len(rows):,} pairs") if len(rows) > _UNFOLDED_ROWS else nullcontext():
        page.table(header, [[cell.replace(" ± ", "\xa0±\xa0") for cell in row] for row in rows])
    for note in text.dynamics_notes(result):
        page.text(note)

    page.heading("Step and Bode responses")
    shown = ~np.isin(result["form"].values, ["no response", "health factor"])
    if shown.sum() > _PLOTTED:
        page.text(
            f"Only the {_PLOTTED} strongest of {shown.sum():,} responses are drawn. For others, name their "
            "inputs and outputs to the dynamics command."
        )
        order = np.argsort(-text.pair_sizes(result), axis=None, kind="stable")
        shown.flat[order[_PLOTTED:]] = False
    if not shown.any():
        page.text("There is no response to draw.")
    for i in np.flatnonzero(shown.any(axis=0)):
        own = result.isel(input=i, output=shown[:, i])
        with page.folded(f"Steps on {own['input'].item()}") if shown.sum() > _UNFOLDED else nullcontext():
            _add_steps(page, own, finite)
        with page.folded(f"Bode plots of {own['input'].item()}") if shown.sum() > 1 else nullcontext():
            _add_bode(page, own)


def _pairs(own: xr.Dataset) -> list[tuple[str, str, xr.Dataset]]:
    """For each of one input's pairs: its name, its unit and its part of the result."""
    pairs = (own.isel(output=j) for j in range(own.sizes["output"]))
    return [
        (
            f"{pair['input'].item()} → {pair['output'].item()}",
            text.gain_unit({key: pair[key].item() for key in ("output_unit", "input_unit")}),
            pair,
        )
        for pair in pairs
    ]


def _band(low: np.ndarray, high: np.ndarray) -> list[Band]:
    return [Band("95 % band", low, high, BLUE)] if np.isfinite(low).any() else []


def settling_part(result: xr.Dataset) -> xr.Dataset:
    """``result`` with its step responses cut soon after the last has settled."""
    if result["settling_time"].isnull().all() or result["form"].isin(["unstable", "double integrator"]).any():
        return result
    return result.sel(time=slice(_SHOWN * result["settling_time"].max().item() + _TAIL * result.attrs["dt"]))


def _add_steps(page: Page, own: xr.Dataset, finite: xr.DataArray | None) -> None:
    own = settling_part(own)
    time, panels, differs = own["time"].values, [], False
    for name, unit, pair in _pairs(own):
        step = pair["step"].values
        traces = [Trace("model", step)]
        if pair["step_fit"].notnull().any():
            traces.append(Trace(pair["form"].item(), pair["step_fit"].values, ORANGE, "dashed"))
        if finite is not None and pair["form"] != "unstable":
            both = finite.sel(input=pair["input"].item(), output=pair["output"].item())
            up, down = (np.interp(time, both["time"].values, curve, right=np.nan) for curve in both.values)
            if (np.abs([up - step, down - step]) > _NONLINEAR * np.abs(step).max()).any():
                traces += [Trace("up", up, GREEN, "dashed"), Trace("down", down, GREY, "dashed")]
                differs = True
        panels.append(Panel(name, traces, unit, _band(pair["step_low"].values, pair["step_high"].values)))
    caption = f"Change of each output per unit of a small step on '{own['input'].item()}'."
    nonlinear = (
        " 'up' and 'down' follow steps of half a standard deviation, and differ as the model is nonlinear."
    )
    page.plots(caption + nonlinear * differs, time, panels)


def _add_bode(page: Page, own: xr.Dataset) -> None:
    panels = []
    for name, unit, pair in _pairs(own):
        size, low, high = (pair[f"magnitude{end}"].values for end in ("", "_low", "_high"))
        floor = max(size.min() / 10, size.max() / 10**_DECADES_SHOWN)
        bands = _band(np.maximum(low, floor), np.maximum(high, floor))
        trace = Trace("model", np.where(size >= floor, size, np.nan))
        panels.append(Panel(f"{name}: magnitude", [trace], unit, bands, log=True))
        near = pair["phase"].values > pair["phase"].values[0] - _PHASE_SHOWN
        phase, low, high = (
            np.where(near, pair[f"phase{end}"].values, np.nan) for end in ("", "_low", "_high")
        )
        panels.append(
            Panel(f"{name}: phase", [Trace("model", phase)], "degrees", _band(low, high), height=120)
        )
    caption = (
        f"Frequency response to '{own['input'].item()}', in rad/s up to the Nyquist frequency. The phase includes "
        f"the dead time, and is drawn until it has fallen by {_PHASE_SHOWN} degrees."
    )
    page.plots(caption, own["frequency"].values, panels, x_label="rad/s", log_x=True)
