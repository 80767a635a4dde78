"""The result of `dynamics` as a table, as sentences and as JSON."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from lumen_id.reports._dynamics._verdict import fit_notes, is_doubted, verdict_line

Row = dict[str, Any]

_LISTED, _DECIMALS = 20, 6
_LOPSIDED = 1.25  # the ratio of an interval's two sides from which it is given by its ends
_UNDETERMINED = 10.0  # the ratio of a time constant's bounds from which the data cannot say what it is
_NOTABLE = 0.05  # overshoot or undershoot
_NO_INTERVALS = (
    "There are no intervals, since this model does not hold the uncertainty of its parameters. Ensembles, grey "
    "boxes and files from earlier releases do not."
)
_HEALTH = (
    "A health factor has only its gain: it hardly moves within a run, so logs do not show how fast it acts."
)
DEFINITIONS = (
    "The misfit is the largest error of the process model, as a share of the step response's size. "
    "A negative zero means an inverse response."
)


def pair_rows(result: xr.Dataset) -> Iterator[Row]:
    """Each pair's names, units and figures."""
    table = result[[name for name, values in result.items() if values.dims == ("output", "input")]]
    yield from table.to_dataframe(["output", "input"]).reset_index().to_dict("records")


def gain_unit(row: Row) -> str:
    output, source = (
        f"({unit})" if "/" in unit else unit for unit in (row["output_unit"], row["input_unit"])
    )
    return f"{output or 1}/{source}" if source not in ("", "1") else row["output_unit"]


def _ends(row: Row, name: str) -> tuple[float, float, float]:
    return row[name], row[f"{name}_low"], row[f"{name}_high"]


def _with_interval(row: Row, name: str) -> str:
    """A value and its interval, with no more digits than that warrants."""
    value, low, high = _ends(row, name)
    if math.isnan(value):
        return ""
    below, above = value - low, high - value
    if not (width := max(below, above)) > 0:
        return f"{value:.4g}"
    if not math.isfinite(width) or width > _LOPSIDED * min(below, above):
        return f"{value:.3g} ({low:.3g} to {high:.3g})"
    decimals = 1 - math.floor(math.log10(width))
    digits = f".{decimals}f" if 0 <= decimals <= _DECIMALS else ".6g"
    return " ± ".join(f"{round(figure, decimals) + 0.0:{digits}}" for figure in (value, width))


def _gain(row: Row) -> str:
    if not math.isnan(row["static_gain"]):
        return f"{_with_interval(row, 'static_gain')} {gain_unit(row)}".strip()
    if math.isnan(row["integrating_gain"]):
        return ""
    per = "per s²" if row["form"] == "double integrator" else "per s"
    return " ".join(filter(None, [_with_interval(row, "integrating_gain"), gain_unit(row), per]))


def _lags(row: Row) -> str:
    if row["damping"] < 1:
        return f"{_with_interval(row, 'natural_frequency')} rad/s, damping {_with_interval(row, 'damping')}"
    return ", ".join(
        filter(None, (_with_interval(row, n) for n in ("time_constant", "second_time_constant")))
    )


def dynamics_table(result: xr.Dataset) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each pair. A column that no pair has a figure for is left out."""
    header = ["output", "input", "gain", "time constants [s]", "zero [s]", "dead time [s]", "form", "misfit"]
    rows = [
        [
            row["output"],
            row["input"],
            _gain(row),
            _lags(row),
            "at the origin"
            if math.isinf(row["zero_time_constant"])
            else _with_interval(row, "zero_time_constant"),
            _with_interval(row, "dead_time"),
            "the data cannot say" if row["form"] == "undetermined" else row["form"],
            "" if math.isnan(row["misfit"]) else f"{row['misfit']:.1%}",
        ]
        for row in pair_rows(result)
    ]
    kept = [k for k in range(len(header)) if any(row[k] for row in rows)]
    return [header[k] for k in kept], [[row[k] for k in kept] for row in rows]


def operating_point(result: xr.Dataset) -> str:
    units = dict(zip(result["input"].values, result["input_unit"].values, strict=True))
    held = [f"{name} = {value:.4g} {units.get(name, '')}".strip() for name, value in _held(result).items()]
    return f"Linearised at {', '.join(held)}." + " The intervals are at 95 %." * result.attrs["intervals"]


def _held(result: xr.Dataset) -> dict[str, float]:
    return json.loads(result.attrs["at"])


def fit_summary(result: xr.Dataset) -> dict[str, Any]:
    return json.loads(result.attrs["fit"])


def fit_problems(result: xr.Dataset) -> list[str]:
    """The model's problems, but for the one that its verdict states."""
    summary = fit_summary(result)
    return [problem for problem in summary.get("problems", ()) if problem != summary.get("reason")]


def dynamics_warnings(result: xr.Dataset) -> list[str]:
    """What is wrong with the operating point, and each unstable pole."""
    found, dt = result.attrs["warnings"].splitlines(), result.attrs["dt"]
    for pole in _poles(result):
        size, low, _ = _ends(pole, "pole_magnitude")
        swings = f" and swings at {pole['pole_frequency']:.4g} rad/s" * (pole["pole_frequency"] > 0)
        grows = "never decays" if math.isclose(size, 1) else f"doubles every {dt / math.log2(size):.3g} s"
        found.append(
            f"Unstable pole at |z| = {_with_interval(pole, 'pole_magnitude')}: its mode {grows}{swings}."
            + " The data cannot say whether the plant is unstable too."
            * (low < 1 and not math.isclose(low, 1))
        )
    return _capped(found, "warnings")


def _poles(result: xr.Dataset) -> list[Row]:
    return (
        result[[name for name, values in result.items() if values.dims == ("pole",)]]
        .to_pandas()
        .to_dict("records")
    )


def _capped(sentences: list[str], kind: str) -> list[str]:
    more = len(sentences) - _LISTED
    return sentences[:_LISTED] + [f"There are {more} more such {kind}."] * (more > 0)


def _remarks(row: Row) -> Iterator[str]:
    if row["form"] in ("undetermined", "negligible"):
        return
    if row["form"].endswith("higher order"):
        yield "no first- or second-order model fits, so it has no time constants"
    if row["undershoot"] > _NOTABLE:
        yield f"it first moves the wrong way, by {row['undershoot']:.0%} of the gain"
    if row["overshoot"] > _NOTABLE:
        yield f"it overshoots by {row['overshoot']:.0%}"
    if not math.isnan(row["resonance"]):
        yield f"it resonates at {row['resonance']:.3g} rad/s"
    if row["static_gain_low"] < 0 < row["static_gain_high"]:
        yield "the data cannot say what sign its static gain has"
    if not math.isnan(row["static_gain"] + row["integrating_gain"]):
        yield f"the data cannot say whether it also drifts ({_with_interval(row, 'integrating_gain')} per s)"
    for name in (
        ("time_constant", "second_time_constant") if not row["damping"] < 1 else ("natural_frequency",)
    ):
        if row[f"{name}_high"] > _UNDETERMINED * row[f"{name}_low"]:
            yield f"the data cannot say what its {name.replace('_', ' ')} is"


def dynamics_notes(result: xr.Dataset) -> list[str]:
    """What the table does not show."""
    remarks = ((row, "; ".join(_remarks(row))) for row in pair_rows(result))
    notes = _capped(
        [f"'{row['input']}' to '{row['output']}': {text}." for row, text in remarks if text], "notes"
    )
    health = bool((result["form"] == "health factor").any())
    return [_NO_INTERVALS] * (not result.attrs["intervals"]) + [_HEALTH] * health + notes


def dynamics_preamble(result: xr.Dataset) -> list[str]:
    """The lines that a reader needs before the table."""
    summary = fit_summary(result)
    warnings = [f"Warning: {text}" for text in (*fit_problems(result), *dynamics_warnings(result))]
    verdict = "Warning: " * is_doubted(summary) + verdict_line(summary)
    return [line for line in (verdict, *fit_notes(summary), *warnings, operating_point(result)) if line]


def dynamics_json(result: xr.Dataset) -> dict[str, Any]:
    """Everything but the curves."""
    return {
        "family": result.attrs["family"],
        "dt": result.attrs["dt"],
        "at": _held(result),
        "fit": fit_summary(result),
        "intervals": bool(result.attrs["intervals"]),
        "pairs": list(pair_rows(result)),
        "unstable_poles": _poles(result),
        "warnings": [*fit_summary(result).get("problems", ()), *dynamics_warnings(result)],
        "notes": dynamics_notes(result),
    }


def pair_sizes(result: xr.Dataset) -> np.ndarray:
    """By output and input, the largest step response as a share of that output's largest."""
    sizes = np.fmax.reduce(np.abs(result["step"].values), axis=2) * result["input_scale"].values
    return sizes / np.maximum(sizes.max(axis=1, keepdims=True), np.finfo(float).tiny)
