"""Health over a run, as a labelled table."""

import json
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.datasets import Data, describe
from lumen_id.datasets.internal import stretches_of
from lumen_id.estimators._filter._filter import Filter, Initial, Jump, Trace
from lumen_id.estimators._filter._gate import FROZEN, USED
from lumen_id.estimators._filter._noise import Noise
from lumen_id.estimators._filter._reconfigurable import ReconfigurableFilter
from lumen_id.estimators._filter._smoother import Series, smooth_health
from lumen_id.estimators._tracking._coverage import Coverage
from lumen_id.estimators._tracking._reuse import PerThread
from lumen_id.estimators._tracking._separability import inseparable, unobserved
from lumen_id.estimators._tracking._signals import logged_signals, naming, one_run
from lumen_id.models import Model
from lumen_id.models.internal import as_model, check_room

_LIKELY = 0.05  # the probability from which a factor is listed as a cause of a jump


def track(
    model: Model | PathLike,
    data: Data,
    *,
    smooth: bool = False,
    factors: str = "auto",
    initial: Initial | None = None,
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
        apart; ``unobserved``, those that it does not show at all; ``model_problems``, from its fit; ``gaps``,
        where a channel was missing, frozen or implausible; ``outliers``, counted by sensor; ``extrapolated``,
        whether the commands were mostly outside the training range; and ``not_assessed``, why the run cannot
        show that the plant is healthy, or an empty text.

    Example:
        >>> import lumen_id
        >>> from lumen_id.engine import simulate
        >>> logs = simulate("excitation", runs=4, duration=20, envelope="public")
        >>> model = lumen_id.fit(logs[:3], inputs=["u_tfv", "u_tov"], outputs=["p_cc"], family="process")
        >>> health = lumen_id.track(model, logs[3], factors="effectiveness")
        >>> "effectiveness_u_tfv" in health and "effectiveness_u_tfv_std" in health
        True
    """
    return Tracker(model, smooth=smooth, factors=factors, noise=noise)(data, initial)


class Tracker:
    """`track` for many runs with the same options. ``options`` are those of the `Filter`."""

    def __init__(self, model: Model | PathLike, *, smooth: bool = False, **options: Any) -> None:
        self._model, self._smooth = as_model(model), smooth
        self._filter = PerThread(partial(Filter, self._model, **options))
        plain = partial(ReconfigurableFilter, self._model, **options, jumps=False, glitches=False)
        self._plain = PerThread(plain)

    def __call__(self, data: Data, initial: Initial | None = None) -> xr.Dataset:
        run, tracker = one_run(data, "track"), self._filter()
        if not tracker.ekf.n_factors:
            raise LumenError("There is nothing to track with these factors. Choose 'health' or 'generic'.")
        check_room(self._model.ports, run, 20 if self._smooth else 10, "Tracking")
        commands, readings = logged_signals(self._model, run)
        tracker.start_from(initial)
        with naming(run):
            trace = tracker.run(commands, readings)
        if tracker.waiting:
            wild = ~tracker.gate.possible_commands.contains(commands).any(axis=0)
            channel = self._model.ports.commands[int(wild.argmax())]
            raise LumenError(
                f"No value of '{channel.name}' in {describe(run)} is near the model's, which are about "
                f"{channel.nominal:.4g} {channel.unit}".rstrip()
                + ". Check the channel and its unit."
            )
        if np.isnan(trace.whitened).all():
            raise LumenError(
                f"No reading in {describe(run)} is near what the model predicts. Check its channels and units."
            )
        estimates: tuple[np.ndarray, ...] = trace.health, trace.health_std
        if self._smooth:
            self._plain().start_from(initial)
            estimates = _smoothed(self._plain(), trace, tracker.waited, (commands, readings))
        health, deviations = (np.array(estimate.T, order="C") for estimate in estimates)
        marks = np.zeros(len(readings), np.int8)
        marks[[jump.onset if self._smooth else jump.found for jump in trace.jumps]] = 1
        attributes = {"name": run.attrs["name"], "smoothed": int(self._smooth)}
        time = run.variables["time"].values
        findings = _findings(tracker, trace, time, Coverage(self._model.ports, trace, commands, time))
        return xr.Dataset(
            health_columns(tracker, health, deviations, marks),
            {"time": run.variables["time"]},
            attributes | {name: json.dumps(value) for name, value in findings.items()},
        )


def health_columns(
    tracker: Filter, health: np.ndarray, deviations: np.ndarray, marks: np.ndarray
) -> dict[str, Any]:
    """The variables of `track`. The estimates are factors by samples."""
    variables = {}
    for channel, mean, deviation in zip(tracker.model.ports.health, health, deviations, strict=True):
        variables[channel.name] = ("time", mean, {"units": channel.unit})
        variables[f"{channel.name}_std"] = ("time", deviation, {"units": channel.unit})
    return variables | {"jump": ("time", marks, {"units": ""})}


def _smoothed(
    plain: ReconfigurableFilter, trace: Trace, first: int, series: Series
) -> tuple[np.ndarray, ...]:
    """Look back over the readings that the causal filter accepted, from the sample at which it started."""
    commands, readings = series
    accepted = np.where(trace.verdicts == USED, readings, np.nan)
    for column, values, frozen in zip(accepted.T, readings.T, (trace.verdicts == FROZEN).T, strict=True):
        # In hindsight, a sensor was frozen from its first repeat.
        rows = np.flatnonzero(np.isfinite(values))
        for start, end in stretches_of(np.diff(values[rows]) == 0) if frozen.any() else ():
            if frozen[rows[end]]:
                column[rows[start + 1 : end + 1]] = np.nan
    given = commands[first:].copy()
    given[0] = commands[first - trace.command_gaps[first], range(commands.shape[1])]  # the last known ones
    jumps = {max(j.onset - first, 1): j.sizes**2 / np.maximum(j.shares, 1e-9) for j in trace.jumps}
    health, deviations = smooth_health(plain, (given, accepted[first:]), jumps)
    return np.pad(health, ((first, 0), (0, 0)), "edge"), np.r_[trace.health_std[:first], deviations]


def _findings(tracker: Filter, trace: Trace, time: np.ndarray, coverage: Coverage) -> dict[str, object]:
    channels, prior = tracker.model.ports.health, np.sqrt(tracker.noise.health_start)
    jumped = {channels.names[jump.shares.argmax()] for jump in trace.jumps}
    unseen = unobserved(channels.names, trace.health_std.min(axis=0), prior)
    hidden = [name for name in unseen if name not in jumped]
    return {
        "factors": channels.names,
        "nominal": channels.array("nominal").tolist(),
        "jumps": [_described(jump, channels.names, time) for jump in trace.jumps],
        "inseparable": inseparable(channels.names, tracker.health_covariance, prior),
        "unobserved": hidden,
        "model_problems": tracker.model.summary.get("problems", []),
        "gaps": coverage.gaps(),
        "outliers": coverage.outliers(),
        "extrapolated": bool(coverage.outside()),
        "not_assessed": coverage.obstacle()
        or "The run shows none of the factors." * (len(hidden) == len(channels)),
    }


def _described(jump: Jump, names: list[str], time: np.ndarray) -> dict[str, object]:
    likely = [index for index in np.argsort(-jump.shares) if jump.shares[index] > _LIKELY]
    return {
        "onset": float(time[jump.onset]),
        "confirmed": float(time[jump.found]),
        "factors": [names[index] for index in likely],
        "probabilities": jump.shares[likely].tolist(),
        "sizes": (jump.sizes[likely] / jump.shares[likely]).tolist(),
    }
