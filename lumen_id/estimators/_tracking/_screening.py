"""Bad training samples that only a model shows, as in the midst of a transient or at the edge of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._progress import log
from lumen_id.datasets.internal import (
    Stretches,
    describe_outliers,
    sensor_glitches,
    stretches_of,
    without_rows,
)
from lumen_id.estimators._filter._filter import Filter
from lumen_id.estimators._filter._gate import GLITCH
from lumen_id.estimators._filter._noise import Noise
from lumen_id.estimators._filter._smoother import Series
from lumen_id.estimators._tracking._signals import logged_signals, naming
from lumen_id.models import Model
from lumen_id.models.internal import held

_FAR = 20.0  # times the root mean square of the innovations that were accepted
_BEYOND = 2.0  # and times the largest of them
_RECURS = 3  # the fewest runs in which something recurs
MATERIAL = 0.05  # of an output's squared error: glitches that make up less are not worth leaving out
_DIVERGED = 1e6  # standard deviations: a residual this large says nothing of the sensor


def drop_glitches(
    model: Model, runs: Sequence[xr.Dataset], account: dict[str, Any], noise: Noise | None = None
) -> list[xr.Dataset]:
    """The runs with NaN where a free run shows a glitch, or a filter held a far reading back that soon returned.

    What the filter finds in half of the runs is the plant's own, such as a hard start. The rest is added to
    ``account``, which is that of `drop_outliers`.
    """
    tracker, names = Filter(model, factors="none", noise=noise, jumps=False), model.ports.outputs.names
    traces, series = [], [logged_signals(model, run) for run in runs]
    for run, signals in zip(runs, series, strict=True):
        with naming(run):
            trace = tracker.run(*signals)
        traces.append((np.abs(np.nan_to_num(trace.innovations)).T, np.isfinite(trace.whitened).T))
    marks = _free_run_glitches(model, series)
    for j in range(len(names)):
        # The first innovations are those of an estimate that has yet to settle.
        usual = np.concatenate([sizes[j, GLITCH:][used[j, GLITCH:]] for sizes, used in traces])
        far = max(_FAR * np.sqrt(np.mean(usual**2)), _BEYOND * usual.max()) if len(usual) else np.inf
        found = [_glitches((sizes[j] > far) & ~used[j]) for sizes, used in traces]
        if sum(map(bool, found)) < max(len(runs) / 2, _RECURS):
            for mask, rows in zip(marks, found, strict=True):
                mask[rows, j] = True
    bad = [
        {n: [np.flatnonzero(row)] for n, row in zip(names, mask.T, strict=True) if row.any()}
        for mask in marks
    ]
    cleaned = [without_rows(run, own, account) if own else run for run, own in zip(runs, bad, strict=True)]
    for name in dict.fromkeys(name for own in bad for name in own):
        log.info("In all: %s", describe_outliers(name, account[name]))
    return cleaned


def residual_glitches(
    readings: np.ndarray, predicted: np.ndarray, inputs: np.ndarray, stretches: Stretches
) -> tuple[np.ndarray, np.ndarray]:
    """A free run's residuals, and where they show a glitch. All are samples by channels, in standard deviations.

    A wrong start leaves a smooth error, which is no glitch. Nor is an error of several samples in which the
    prediction bends more than the reading does.
    """
    residuals = np.where(np.abs(readings - predicted) < _DIVERGED, readings - predicted, np.nan)
    marks = np.array([sensor_glitches(column, inputs.T, stretches) for column in residuals.T])
    for j in np.flatnonzero(marks.any(axis=1)):
        signals = stretches.each_extended(np.array([readings[:, j], readings[:, j] - residuals[:, j]]))
        bends = np.abs(np.diff(signals, 2))[:, stretches.rows - 1]
        for first, end in stretches_of(marks[j]):
            marks[j, first:end] = end - first == 1 or np.greater(*bends[:, first:end].sum(axis=1))
    return residuals, marks.T


def _free_run_glitches(model: Model, series: Sequence[Series]) -> list[np.ndarray]:
    """For each run, samples by sensors. Without commands, a free run shows no more than the signals did."""
    if not model.ports.commands:
        return [np.zeros(y.shape, bool) for _, y in series]
    given, scale = [held(u) for u, _ in series], model.ports.outputs.array("scale")
    readings, predicted = np.vstack([y for _, y in series]), np.vstack([model.simulate(u) for u in given])
    stretches, inputs = Stretches(np.array([len(u) for u in given])), np.nan_to_num(np.vstack(given))
    residuals, marks = residual_glitches(readings / scale, predicted / scale, inputs, stretches)
    material = np.sum(residuals**2, axis=0, where=marks) > MATERIAL * np.nansum(residuals**2, axis=0)
    return stretches.split(marks & material)


def _glitches(far: np.ndarray) -> list[int]:
    """The rows of each brief stretch of far readings, unless the filter went on to follow them."""
    return [k for a, end in stretches_of(far) if end - a < GLITCH + (end == len(far)) for k in range(a, end)]
