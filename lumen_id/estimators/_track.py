"""Health over a run, as a labelled table."""

import json
from collections.abc import Mapping
from functools import partial

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import Data, describe
from lumen_id.estimators._filter import Filter, Jump, Trace
from lumen_id.estimators._noise import Noise
from lumen_id.estimators._reuse import PerThread
from lumen_id.estimators._separability import inseparable, unobserved
from lumen_id.estimators._signals import logged_signals, naming, one_run, signals
from lumen_id.estimators._smoother import smooth_health
from lumen_id.models import Model
from lumen_id.models._series import check_room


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
    return Tracker(model, smooth=smooth, factors=factors, noise=noise)(data, initial)


class Tracker:
    """`track` for many runs with the same options."""

    def __init__(
        self, model: Model, *, smooth: bool = False, factors: str = "auto", noise: Noise | None = None
    ) -> None:
        self._model, self._smooth = model, smooth
        make = partial(Filter, model, factors=factors, noise=noise)
        self._filter, self._plain = PerThread(make), PerThread(partial(make, jumps=False, glitches=False))

    def __call__(self, data: Data, initial: Mapping[str, tuple[float, float]] | None = None) -> xr.Dataset:
        run, tracker = one_run(data, "track"), self._filter()
        if not tracker.core.n_factors:
            raise LumenError("There is nothing to track with these factors. Choose 'health' or 'generic'.")
        check_room(self._model.ports, run, 20 if self._smooth else 10, "Tracking")
        commands, readings = logged_signals(self._model, run)
        tracker.start_from(initial)
        with naming(run):
            trace = tracker.run(commands, readings)
        if np.isnan(trace.whitened).all():
            raise LumenError(
                f"No reading in {describe(run)} is near what the model predicts. Check its channels and units."
            )
        if self._smooth:
            self._plain().start_from(initial)
            believed = np.where(np.isnan(trace.whitened), np.nan, readings)
            openings = {max(j.onset, 1): j.sizes**2 / np.maximum(j.shares, 1e-9) for j in trace.jumps}
            estimates = smooth_health(self._plain(), signals(self._model, run)[0], believed, openings)
        else:
            estimates = trace.health, trace.health_std
        health, deviations = (np.array(estimate.T, order="C") for estimate in estimates)
        marks, variables = np.zeros(len(readings), np.int8), {}
        marks[[jump.onset if self._smooth else jump.found for jump in trace.jumps]] = 1
        for channel, mean, deviation in zip(tracker.model.ports.health, health, deviations, strict=True):
            variables[channel.name] = ("time", mean, {"units": channel.unit})
            variables[f"{channel.name}_std"] = ("time", deviation, {"units": channel.unit})
        attributes = {"name": run.attrs["name"], "smoothed": int(self._smooth)}
        findings = _findings(tracker, trace, run.variables["time"].values)
        return xr.Dataset(
            variables | {"jump": ("time", marks, {"units": ""})},
            {"time": run.variables["time"]},
            attributes | {name: json.dumps(value) for name, value in findings.items()},
        )


def _findings(tracker: Filter, trace: Trace, time: np.ndarray) -> dict[str, object]:
    channels, prior = tracker.model.ports.health, np.sqrt(tracker.noise.health_start)
    return {
        "factors": channels.names,
        "nominal": channels.array("nominal").tolist(),
        "jumps": [_described(jump, channels.names, time) for jump in trace.jumps],
        "inseparable": inseparable(channels.names, tracker.health_covariance, prior),
        "unobserved": unobserved(channels.names, trace.health_std.min(axis=0), prior),
    }


def _described(jump: Jump, names: list[str], time: np.ndarray) -> dict[str, object]:
    likely = [index for index in np.argsort(-jump.shares) if jump.shares[index] > 0.05]
    return {
        "onset": float(time[jump.onset]),
        "confirmed": float(time[jump.found]),
        "factors": [names[index] for index in likely],
        "probabilities": jump.shares[likely].tolist(),
        "sizes": (jump.sizes[likely] / jump.shares[likely]).tolist(),
    }
