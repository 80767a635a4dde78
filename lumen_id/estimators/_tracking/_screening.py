"""Bad training samples that only a model shows, as in the midst of a transient or at the edge of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._progress import log
from lumen_id.datasets.internal import describe_outliers, stretches_of, without_rows
from lumen_id.estimators._filter._filter import Filter
from lumen_id.estimators._filter._gate import GLITCH
from lumen_id.estimators._filter._noise import Noise
from lumen_id.estimators._tracking._signals import logged_signals, naming
from lumen_id.models import Model

_FAR = 20.0  # times the root mean square of the innovations that were accepted
_BEYOND = 2.0  # and times the largest of them
_RECURS = 3  # the fewest runs in which something recurs


def drop_glitches(
    model: Model, runs: Sequence[xr.Dataset], account: dict[str, Any], noise: Noise | None = None
) -> list[xr.Dataset]:
    """The runs with NaN where a filter held a far reading back and the sensor soon returned.

    What recurs in half of the runs is the plant's own, such as a hard start. The rest is added to ``account``,
    which is that of `drop_outliers`.
    """
    tracker, names = Filter(model, factors="none", noise=noise, jumps=False), model.ports.outputs.names
    traces = []
    for run in runs:
        with naming(run):
            trace = tracker.run(*logged_signals(model, run))
        traces.append((np.abs(np.nan_to_num(trace.innovations)).T, np.isfinite(trace.whitened).T))
    bad: list[dict[str, list[np.ndarray]]] = [{} for _ in runs]
    for j, name in enumerate(names):
        # The first innovations are those of an estimate that has yet to settle.
        usual = np.concatenate([sizes[j, GLITCH:][used[j, GLITCH:]] for sizes, used in traces])
        far = max(_FAR * np.sqrt(np.mean(usual**2)), _BEYOND * usual.max()) if len(usual) else np.inf
        found = [_glitches((sizes[j] > far) & ~used[j]) for sizes, used in traces]
        if sum(map(bool, found)) < max(len(runs) / 2, _RECURS):
            for own, rows in zip(bad, found, strict=True):
                own.update({name: rows} if rows else {})
    cleaned = [without_rows(run, own, account) if own else run for run, own in zip(runs, bad, strict=True)]
    for name in dict.fromkeys(name for own in bad for name in own):
        log.info("In all: %s", describe_outliers(name, account[name]))
    return cleaned


def _glitches(far: np.ndarray) -> list[np.ndarray]:
    """The rows of each brief stretch of far readings, unless the filter went on to follow them."""
    return [np.arange(a, end) for a, end in stretches_of(far) if end - a < GLITCH + (end == len(far))]
