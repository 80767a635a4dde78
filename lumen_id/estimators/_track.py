"""Health over a run, as a labelled table."""

import json
from collections.abc import Mapping

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import Data, describe, read
from lumen_id.estimators._filter import Filter, Jump
from lumen_id.estimators._noise import Noise
from lumen_id.estimators._separability import inseparable, unobserved
from lumen_id.estimators._smoother import smooth_health
from lumen_id.models import Model
from lumen_id.models._series import check_room, input_matrix, output_matrix


def one_run(data: Data, verb: str) -> xr.Dataset:
    """The only run in ``data``."""
    runs = read(data)
    if len(runs) != 1:
        raise LumenError(
            f"{verb} takes one run, but the data hold {len(runs)}. Call it for each run of "
            "lumen_id.read(...)."
        )
    return runs[0]


def signals(model: Model, run: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """A run's commands and readings. Nothing else in the run is looked at."""
    ports = model.ports
    return input_matrix(ports, run, health=False)[:, : len(ports.commands)], output_matrix(ports, run)


def track(
    model: Model,
    data: Data,
    *,
    smooth: bool = False,
    factors: str = "auto",
    initial: Mapping[str, tuple[float, float]] | None = None,
    noise: Noise | None = None,
) -> xr.Dataset:
    """Estimate the health factors over one run, from its commands and sensors.

    Args:
        smooth: Use the whole run for every sample, for analysis after a test. Otherwise the result is causal.
        factors, initial, noise: As for `Filter`.

    Returns:
        ``FACTOR`` and ``FACTOR_std`` for each factor, and ``jump``, which is 1 where a sudden change was
        confirmed (or, if smoothed, where it began). Its attributes are JSON: ``factors``; ``jumps``, each
        with its onset, factors and sizes; ``inseparable``, the groups of factors that this run cannot tell
        apart; and ``unobserved``, those that it does not show at all.
    """
    run = one_run(data, "track")
    check_room(model.ports, run, 20 if smooth else 10, "Tracking")
    commands, readings = signals(model, run)
    tracker = Filter(model, factors=factors, initial=initial, noise=noise)
    if not tracker.core.n_factors:
        raise LumenError("There is nothing to track with these factors. Choose 'health' or 'generic'.")
    try:
        trace = tracker.run(commands, readings)
    except LumenError as error:
        raise type(error)(f"In {describe(run)}: {error}") from error
    if np.isnan(trace.whitened).all():
        raise LumenError(
            f"No reading in {describe(run)} is near what the model predicts. Check its channels and units."
        )
    channels, time = tracker.model.ports.health, run["time"].to_numpy()
    health, deviations, marks = trace.health, trace.health_std, np.zeros(len(time), np.int8)
    marks[[jump.onset if smooth else jump.found for jump in trace.jumps]] = 1
    if smooth:
        plain = Filter(model, factors=factors, initial=initial, noise=noise, jumps=False)
        openings = {max(j.onset, 1): j.sizes**2 / np.maximum(j.shares, 1e-9) for j in trace.jumps}
        health, deviations = smooth_health(plain, commands, _believed(readings, trace.whitened), openings)

    variables = {}
    for index, channel in enumerate(channels):
        variables[channel.name] = ("time", health[:, index].copy(), {"units": channel.unit})
        variables[f"{channel.name}_std"] = ("time", deviations[:, index].copy(), {"units": channel.unit})
    prior = np.sqrt(tracker.noise.health_start)
    findings = {
        "factors": channels.names,
        "nominal": channels.array("nominal").tolist(),
        "jumps": [_described(jump, channels.names, time) for jump in trace.jumps],
        "inseparable": inseparable(channels.names, tracker.health_covariance, prior),
        "unobserved": unobserved(channels.names, trace.health_std.min(axis=0), prior),
    }
    attributes = {"name": run.attrs["name"], "smoothed": int(smooth)}
    return xr.Dataset(
        variables | {"jump": ("time", marks, {"units": ""})},
        {"time": run["time"]},
        attributes | {name: json.dumps(value) for name, value in findings.items()},
    )


def _believed(readings: np.ndarray, whitened: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(whitened), np.nan, readings)


def _described(jump: Jump, names: list[str], time: np.ndarray) -> dict[str, object]:
    likely = [index for index in np.argsort(-jump.shares) if jump.shares[index] > 0.05]
    return {
        "onset": float(time[jump.onset]),
        "confirmed": float(time[jump.found]),
        "factors": [names[index] for index in likely],
        "probabilities": jump.shares[likely].tolist(),
        "sizes": (jump.sizes[likely] / jump.shares[likely]).tolist(),
    }
