"""What kind of response one output has to one input, and its figures. Time is in samples."""

from dataclasses import dataclass, field

import numpy as np

from lumen_id.fitting._validation._local_model import LocalModel
from lumen_id.fitting._validation._process_models import (
    ADEQUATE,
    Figure,
    ProcessModel,
    StepResponse,
    simplest_fit,
)
from lumen_id.fitting._validation._stacked import changes_of, width_of
from lumen_id.models import Model
from lumen_id.models.internal import half_width

_CLEAR = 1.5  # half widths of its band, about three standard errors, that a response must reach somewhere
_SLIGHT = (
    0.01  # of an output's spread: a usual step that moves it less, and less than its noise, hardly counts
)
_ONSET = 0.02  # of its size: where a response begins if no process model gives its dead time


@dataclass
class Pair:
    """A response's ``form``, its figures with and without intervals, and after how many samples it is over."""

    form: str
    figures: dict[str, Figure] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)
    process: ProcessModel | None = None
    duration: float = 0.0


def _figure(stacked: np.ndarray) -> Figure:
    value, width = float(stacked[0]), float(width_of(stacked))
    return value, value - width, value + width


def _onset(lags: np.ndarray, values: np.ndarray, band: np.ndarray, level: float) -> Figure:
    """The last lag before the response clears ``level`` and its band, and how early and late it could begin."""
    sizes, ends = np.abs(values), np.r_[lags, np.inf]
    earliest, found, latest = (
        int(np.argmax(np.r_[sizes > limit, True]))
        for limit in (level - band, np.fmax(level, band), level + band)
    )
    value = lags[max(found - 1, 1)] if found < len(lags) else np.nan
    if np.isnan(band).all():
        return value, np.nan, np.nan
    return value, ends[max(earliest - 1, 0)], ends[latest]


def _shape(response: StepResponse, band: np.ndarray) -> dict[str, float]:
    """Overshoot, and undershoot (a first move the wrong way), beyond their bands, as shares of the gain."""
    gain, values = response.offset, response.values
    if abs(gain) <= np.fmax(half_width(response.gain_changes), ADEQUATE * response.size):
        return {}
    shares, band_about_gain = values / gain, half_width(response.changes - response.gain_changes[:, None])
    over = np.where(np.abs(values - gain) < band_about_gain, 0, shares - 1)
    under = np.where(np.abs(values) < band, 0, -shares)[: np.argmax(shares > 0.5) + 1]
    return {"overshoot": over.max(initial=0.0), "undershoot": under.max(initial=0.0)}


def describe_pair(model: Model, local: LocalModel, at: tuple[int, int], steps: np.ndarray) -> Pair:
    """The pair ``at`` (output, input), given its stacked ``steps``."""
    lags, steps, rounding = np.r_[-1.0, local.lags], np.pad(steps, [(0, 0), (1, 0)]), local.rounding[at]
    offset, slope, curvature = (part[:, *at] for part in local.asymptotes)
    if local.diverges[at] or abs(curvature[0]) > rounding:
        figures = {"dead_time": _onset(lags, steps[0], width_of(steps), rounding)}
        if local.diverges[at]:
            return Pair("unstable", figures, duration=local.last_unstable_lag)
        figures["integrating_gain"] = _figure(curvature)
        return Pair("double integrator", figures, duration=local.lags[-1])

    offset = offset - offset[0] * (abs(offset[0]) <= rounding)
    figures = {"integrating_gain": _figure(slope)} if abs(slope[0]) > rounding else {}
    integrates = bool(figures) and not abs(slope[0]) <= width_of(slope)
    if not integrates:
        # A fit lets every output see an integrator a little. A drift that may be none must not hide a lag.
        steps, figures["static_gain"] = steps - np.outer(slope, lags.clip(0)), _figure(offset)
    output, source, band = model.ports.outputs[at[0]], model.ports.inputs[at[1]], width_of(steps)
    response = StepResponse(
        lags=lags,
        values=steps[0],
        changes=changes_of(steps),
        offset=offset[0],
        slope=slope[0] * integrates,
        gain_changes=changes_of(slope if integrates else offset),
        earliest=-output.delay - source.delay,
    )
    if not integrates and (np.abs(steps[0]) <= np.fmax(_CLEAR * band, rounding)).all():
        return Pair("undetermined" if (band > rounding).any() else "no response", figures)
    if model.visited is not None and at[1] >= len(model.ports.commands):
        return Pair("health factor", figures, duration=response.settling_time)  # runs do not step one

    slight = not integrates and response.size * source.scale < min(_SLIGHT * output.scale, output.noise)
    if slight and model.deviations is None:
        return Pair("negligible", figures)
    process, fits = simplest_fit(response)
    measures = {"misfit": process.misfit, "settling_time": response.settling_time}
    measures |= {} if integrates else _shape(response, band)
    if fits:
        return Pair(process.form.name, figures | process.figures(), measures, process, response.settling_time)
    if slight or process.excess <= ADEQUATE:
        return Pair("negligible" if slight else "undetermined", figures, duration=response.settling_time)
    figures["dead_time"] = _onset(lags, steps[0], band, _ONSET * response.size)
    form = "integrator and higher order" if integrates else "higher order"
    return Pair(form, figures, measures, duration=response.settling_time)
