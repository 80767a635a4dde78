"""Gains, time constants, dead times, and step and frequency responses, with their intervals."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import name_list, number
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._threads import one_thread
from lumen_id.datasets.internal import pick
from lumen_id.fitting._validation._local_model import FrequencyResponse, LocalModel
from lumen_id.fitting._validation._pair import Pair, describe_pair
from lumen_id.fitting._validation._stacked import width_of
from lumen_id.models import Channels, Model
from lumen_id.models.internal import as_model, half_width

_ENDS = ("", "_low", "_high")  # of the names of a figure and of its interval
# Each figure's unit, and the power of the sample time that brings it there.
_PER_INPUT = "output per input"
_FIGURES = {
    "static_gain": (_PER_INPUT, 0),
    "integrating_gain": (f"{_PER_INPUT} per s", -1),
    "time_constant": ("s", 1),
    "second_time_constant": ("s", 1),
    "natural_frequency": ("rad/s", -1),
    "damping": ("", 0),
    "zero_time_constant": ("s", 1),
    "dead_time": ("s", 1),
}
_MEASURES = {
    "misfit": ("", 0),
    "overshoot": ("", 0),
    "undershoot": ("", 0),
    "settling_time": ("s", 1),
    "resonance": ("rad/s", -1),
}
_DELAYED = ("dead_time", "settling_time")  # figures that include the channels' own dead times
_FIT_SUMMARY = "verdict reason problems held_out held_out_interval arx winner runner_up undetermined_gains"
_SHOWN, _TAIL = 1.5, 10  # settling times that the step responses cover, and samples beyond
_PROMINENT, _LEAST_PEAK = 2**0.5, 0.1  # a resonance rises by this factor, to this share of the static gain


@one_thread()
def dynamics(
    model: Model | PathLike,
    *,
    at: Mapping[str, float] | None = None,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
) -> xr.Dataset:
    """Each input and output pair's gain, time constants and dead time, and its step and Bode responses.

    The model is linearised in its steady state. Each pair gets the simplest first- or second-order process
    model that fits its step response, and no time constants if none does.

    Args:
        at: The operating point, as inputs by name. Those left out are nominal.
        inputs, outputs: The channels to describe. The default is all.

    Returns:
        By ``output`` and ``input``, in their units and seconds: the ``form`` of the response; ``static_gain``,
        ``integrating_gain``, ``time_constant``, ``second_time_constant``, ``natural_frequency``, ``damping``,
        ``zero_time_constant`` and ``dead_time``; and the form's ``misfit``, ``overshoot``, ``undershoot``,
        ``settling_time`` and ``resonance``. By ``time``, ``step`` and the process model's ``step_fit``. By
        ``frequency`` in rad/s, ``magnitude`` and ``phase``. By ``pole``, the ``pole_magnitude`` and
        ``pole_frequency`` of the unstable ones. ``NAME_low`` and ``NAME_high`` bound a 95 % interval.
        NaN stands for what does not apply or is not known. The attribute ``warnings`` has a line for each
        reason for doubt, and ``fit`` has the fit's verdict as JSON.

    Example:
        >>> import lumen_id
        >>> from lumen_id.engine import simulate
        >>> logs = simulate("excitation", runs=4, duration=20, envelope="public")
        >>> model = lumen_id.fit(logs[:3], inputs=["u_tfv", "u_tov"], outputs=["p_cc"], family="process")
        >>> pair = lumen_id.dynamics(model).sel(input="u_tov", output="p_cc")
        >>> pair["static_gain"].item() > 0
        True
    """
    model = as_model(model)
    ports, held = model.ports, _operating_point(model, at)
    rows, columns = _chosen(ports.outputs, outputs, "output"), _chosen(ports.inputs, inputs, "input")
    local, dt = LocalModel(model, held), ports.dt
    delays = np.add.outer(ports.outputs.delays[rows], ports.inputs.delays[columns])
    pairs, steps = np.empty(delays.shape, object), np.empty((3, *delays.shape, len(local.lags)))
    for i, source in enumerate(columns):
        stacked = local.steps(source)[:, rows]
        steps[:, :, i] = _banded(stacked[0], width_of(stacked))
        pairs[:, i] = [
            describe_pair(model, local, (row, source), stacked[:, j]) for j, row in enumerate(rows)
        ]
    frequencies, bode = _bode(local, rows, columns, pairs, delays)
    samples, curves = _step_curves(local.lags, steps, pairs, delays)

    axes, variables = ("output", "input"), dict[str, Any]()
    variables["form"] = axes, np.array([[pair.form for pair in row] for row in pairs])
    for name, (unit, values) in _figures(pairs, delays, dt).items():
        variables[name] = axes, values, {"units": unit}
    for name, values in curves.items():
        variables[name] = (*axes, "time"), values, {"units": _PER_INPUT}
    for name, values in bode.items():
        variables[name] = (*axes, "frequency"), values, {"units": "deg" if "phase" in name else _PER_INPUT}
    variables |= _unstable_poles(local, dt)
    variables |= {"input_value": ("input", held[columns]), "output_value": ("output", local.outputs[rows])}
    variables["input_scale"] = "input", ports.inputs.array("scale")[columns]
    coordinates = {
        "time": ("time", dt * samples, {"units": "s"}),
        "frequency": ("frequency", frequencies / dt, {"units": "rad/s"}),
    }
    labels: dict[str, Any] = {}
    for axis, channels, chosen in (("output", ports.outputs, rows), ("input", ports.inputs, columns)):
        labels[axis] = [channels[k].name for k in chosen]
        labels[f"{axis}_unit"] = axis, [channels[k].unit for k in chosen]
    attributes = {
        "family": model.family,
        "dt": dt,
        "at": json.dumps(dict(zip(ports.inputs.names, held.tolist(), strict=True))),
        "fit": json.dumps({key: model.summary[key] for key in _FIT_SUMMARY.split() if key in model.summary}),
        "intervals": int(model.deviations is not None),
        "warnings": "\n".join(_warnings(model, held, local)),
    }
    return xr.Dataset(variables, coordinates | labels, attributes)


def _banded(values: np.ndarray, width: np.ndarray) -> np.ndarray:
    return np.array([values, values - width, values + width])


def _operating_point(model: Model, at: Mapping[str, float] | None) -> np.ndarray:
    names, held = model.ports.inputs.names, model.complete_inputs(None)
    if not isinstance(at, Mapping | None):
        raise LumenError(
            f"Give the operating point by name, as in {{{names[0]!r}: {held[0]:g}}}, not {at!r:.60}."
        )
    for name, value in (at or {}).items():
        held[names.index(pick(name, names, "the model", "input"))] = number(f"The input '{name}'", value)
    return held


def _chosen(channels: Channels, names: str | Sequence[str] | None, kind: str) -> list[int]:
    known = channels.names
    found = dict.fromkeys(pick(name, known, "the model", kind) for name in name_list(names) or known)
    return [known.index(name) for name in found]


def _figures(pairs: np.ndarray, delays: np.ndarray, dt: float) -> dict[str, tuple[str, np.ndarray]]:
    """Each variable's unit, and its values by output and input."""
    found: dict[str, tuple[str, np.ndarray]] = {}
    for name, (unit, power) in (_FIGURES | _MEASURES).items():
        if name in _FIGURES:
            table = np.array([[pair.figures.get(name, [np.nan] * 3) for pair in row] for row in pairs])
        else:
            table = np.array([[[pair.measures.get(name, np.nan)] for pair in row] for row in pairs])
        if name in _DELAYED:
            table = np.maximum(table + delays[..., None], 0)
        if name == "integrating_gain":
            table[np.array([[pair.form == "double integrator" for pair in row] for row in pairs])] /= dt
        found |= {
            name + end: (unit, table[..., k] * dt**power) for k, end in enumerate(_ENDS[: table.shape[2]])
        }
    return found


def _step_curves(
    lags: np.ndarray, steps: np.ndarray, pairs: np.ndarray, delays: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Samples that suit every pair, and there the responses with their dead times."""
    samples = np.r_[np.arange(delays.max()), delays.max() + lags]
    ends = [
        delay + _SHOWN * pair.duration + _TAIL for pair, delay in zip(pairs.flat, delays.flat, strict=True)
    ]
    samples = samples[: np.searchsorted(samples, max(ends)) + 1]
    curves = np.full((4, *delays.shape, len(samples)), np.nan)
    for at, pair in np.ndenumerate(pairs):
        own = samples - delays[at]
        for curve, values in zip(curves, steps, strict=False):
            curve[at] = np.interp(own, lags, values[at], left=0 * values[at][0])
            if (late := own > lags[-1]).any():  # only a ramp still moves
                curve[at][late] += (own[late] - lags[-1]) * np.diff(values[at][-2:]) / np.diff(lags[-2:])
        if process := pair.process:
            curves[-1][at] = process.form.step(process.parameters, own)
    return samples, {f"step{end}": curve for end, curve in zip((*_ENDS, "_fit"), curves, strict=True)}


@np.errstate(all="ignore")
def _bode(
    local: LocalModel, rows: list[int], columns: list[int], pairs: np.ndarray, delays: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Frequencies, and there the magnitudes and phases with their bands. It also notes each pair's resonance."""
    frequencies = local.frequencies(delays.max())
    response = FrequencyResponse(local, frequencies)
    magnitudes, phases = np.empty((2, 3, *delays.shape, len(frequencies)))
    for i, source in enumerate(columns):
        values, moves = response.of(source)
        values, moves = values[rows], moves[:, rows]
        values[[pair.form == "no response" for pair in pairs[:, i]]] = 0
        size, turned = np.abs(values), moves * np.exp(-1j * np.angle(values))
        magnitudes[:, :, i] = np.maximum(_banded(size, along := half_width(turned.real)), 0)
        # A dead time within the state turns the phase too fast to be unwrapped, so it is taken out first.
        inner = np.outer([pair.figures.get("dead_time", [0])[0] for pair in pairs[:, i]], frequencies)
        phase = np.unwrap(np.angle(values * np.exp(1j * inner))) - inner
        phase -= 2 * np.pi * (phase[:, :1] > 0.75 * np.pi) + np.outer(delays[:, i], frequencies)
        across = np.where(along >= size, np.pi, np.minimum(half_width(turned.imag) / size, np.pi))
        phases[:, :, i] = np.degrees(_banded(np.where(size > 0, phase, np.nan), across))
        for pair, own in zip(pairs[:, i], magnitudes[:, :, i].swapaxes(0, 1), strict=True):
            _note_resonance(pair, frequencies, own[0], own[1])
    curves = {"magnitude": magnitudes, "phase": phases}
    return frequencies, {name + end: c for name in curves for end, c in zip(_ENDS, curves[name], strict=True)}


def _note_resonance(pair: Pair, frequencies: np.ndarray, size: np.ndarray, least: np.ndarray) -> None:
    """The highest peak whose band stands out from the valleys on both sides of it."""
    left, right = np.minimum.accumulate(size), np.minimum.accumulate(size[::-1])[::-1]
    floor = _LEAST_PEAK * abs(pair.figures.get("static_gain", [0])[0])
    peaks = np.fmin(size, least) > np.maximum(_PROMINENT * np.maximum(left, right), floor)
    oscillates = pair.process is None or pair.figures.get("damping", [1])[0] < 1
    if peaks.any() and oscillates and "misfit" in pair.measures:
        pair.measures["resonance"] = frequencies[np.argmax(size * peaks)]


def _unstable_poles(local: LocalModel, dt: float) -> dict[str, Any]:
    """One of each conjugate pair, the fastest first."""
    poles = local.poles[local.unstable]
    order = [k for k in np.argsort(-np.abs(poles)) if poles[k].imag >= 0]
    sizes = _banded(local.radii[0], width_of(local.radii))[:, order]
    found: dict[str, Any] = {
        f"pole_magnitude{end}": ("pole", row) for end, row in zip(_ENDS, sizes, strict=True)
    }
    return found | {"pole_frequency": ("pole", np.abs(np.angle(poles[order])) / dt, {"units": "rad/s"})}


def _warnings(model: Model, held: np.ndarray, local: LocalModel) -> list[str]:
    """What is doubtful about the operating point."""
    ports, found = model.ports, []
    for channels, values in ((ports.inputs, held), (ports.outputs, local.outputs)):
        found += [
            f"The operating point is outside the training data: '{channel.name}' is {value:.4g}, where the data "
            f"cover {channel.low:.4g} to {channel.high:.4g}."
            for channel, value, excess in zip(channels, values, channels.excess(values), strict=True)
            if excess > 0
        ]
    if not found and (name := model.region.outside(held[None], local.outputs[None])[0]):
        found.append(
            "The operating point is outside the training data: each channel is within its range, but they never "
            f"had these values together, least of all '{name}'."
        )
    if found:
        found.append("The figures are an extrapolation, which the intervals do not allow for.")
    if not local.steady:
        found.append(
            "The model has no steady state at this operating point, so it is linearised at its typical state."
        )
    return found
