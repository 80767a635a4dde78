"""The figures of one closed-loop episode. docs/control.md defines them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import instance
from lumen_id._errors import check_choice
from lumen_id.control import Task
from lumen_id.datasets import sample_time

BAND = 0.02
_SWINGS = 6  # an oscillation is sustained after this many half cycles
_CALM, _ALLOWANCE = 40, 20  # samples within the band that mean recovery, and those that a step may take


def episode_metrics(run: xr.Dataset, task: Task) -> dict[str, Any]:
    """Errors in percent and times in seconds, on true values where the run has them as ``X_true``.

    ``settling_s`` and ``overshoot`` are lists, with an entry per step of the set points. After a shutdown,
    the rest of the task's duration counts as an error of 100 % and as time over a limit.
    """
    instance("The task", task, Task)
    dt = sample_time(instance("The episode", run, xr.Dataset))
    for name in (*task.command_names, *task.reference_names):
        check_choice("channel of this episode", name, run.data_vars)
    setpoints, errors = _table(run, task.reference_names), relative_errors(run, task)
    units, sizes = task.error_units(setpoints), np.abs(errors)
    shutdown = bool(run.attrs.get("shutdown"))
    lost = max(round(task.duration / dt) + 1 - len(errors), 0) * shutdown
    holds, steps = list(_holds(setpoints)), _steps(setpoints)
    late = np.concatenate([np.arange((start + end) // 2, end) for start, end in holds] or [np.zeros(0, int)])
    metrics: dict[str, Any] = {}
    for j, name in enumerate(task.tracked):
        metrics[f"mape_{name}"] = 100 * (sizes[:, j].sum() + lost) / (len(sizes) + lost)
        metrics[f"settled_mape_{name}"] = 100 * sizes[late, j].mean() if len(late) else np.nan
        metrics[f"iae_{name}"] = dt * (sizes[:, j] @ units[:, j] + lost * units[-1, j])
    outside = ~(sizes <= BAND).all(axis=1)
    after_steps = [(start, end) for start, end in holds if start in steps]
    metrics["settling_s"] = [dt * _after_last(outside[start:end]) for start, end in after_steps]
    metrics["overshoot"] = [
        100 * max(np.max(errors[start:end, j] / size), 0.0)
        for start, end in after_steps
        for j, size in enumerate((setpoints[start] - setpoints[start - 1]) / units[start])
        if abs(size) > BAND
    ]
    swings = [_sustained(errors[start:end, j]) for start, end in holds for j in range(len(task.tracked))]
    metrics["oscillation"] = 100 * max(swings, default=0.0)
    metrics["valve_travel"] = np.abs(np.diff(_table(run, task.command_names), axis=0)).sum()
    broken = np.zeros(len(errors), bool)
    for limit in task.limits:
        if f"{limit.name}_true" in run or limit.name in run:
            over = ~(limit.margin(true_values(run, limit.name)) >= 0)
            metrics[f"limit_s_{limit.name}"] = dt * over.sum()
            broken |= over & limit.enforced
    metrics["violation_s"] = dt * (broken.sum() + lost)
    if task.minimise:
        metrics[f"total_{task.minimise}"] = dt * true_values(run, task.minimise)[1:].sum()
    onset = min((fault["onset"] for fault in run.attrs.get("faults", ())), default=np.inf)
    for start in steps:
        outside[start : start + _ALLOWANCE] = False
    outside = np.append(outside, np.ones(lost, bool))
    metrics["recovery_s"] = (
        dt * _until_calm(outside[int(onset / dt) :]) if onset < dt * len(errors) else np.nan
    )
    metrics["degraded_s"] = dt * run["degraded"].values[:-1].sum() if "degraded" in run else 0.0
    return metrics | {"shutdown": float(shutdown)}


def true_values(run: xr.Dataset, name: str) -> np.ndarray:
    return run.variables[f"{name}_true" if f"{name}_true" in run else name].values


def relative_errors(run: xr.Dataset, task: Task) -> np.ndarray:
    """Samples by tracked outputs."""
    setpoints = _table(run, task.reference_names)
    values = np.column_stack([true_values(run, name) for name in task.tracked])
    return (values - setpoints) / task.error_units(setpoints)


def first_loss(oracle: xr.Dataset, task: Task) -> int | None:
    """The sample from which the oracle, its flag up, first stays outside the band for a step's allowance."""
    lost = oracle["degraded"].values & (np.abs(relative_errors(oracle, task)) > BAND).any(axis=1)
    lasting = np.flatnonzero(np.convolve(lost, np.ones(_ALLOWANCE, int))[_ALLOWANCE - 1 :] == _ALLOWANCE)
    return int(lasting[0]) if len(lasting) else None


def flag_delay(run: xr.Dataset, loss: int) -> float:
    """Seconds from that sample until the run's own flag is up, or until its end."""
    return sample_time(run) * np.append(run["degraded"].values[loss:], True).argmax()


def _table(run: xr.Dataset, names: list[str]) -> np.ndarray:
    return np.column_stack([run.variables[name].values for name in names])


def _moving(setpoints: np.ndarray) -> np.ndarray:
    """Whether each sample's set points differ from those before."""
    change = np.abs(np.diff(setpoints, axis=0, prepend=setpoints[:1]))
    return (change > 1e-8 * np.abs(setpoints).max(axis=0)).any(axis=1)


def _holds(setpoints: np.ndarray) -> Iterator[tuple[int, int]]:
    """The stretches in which no set point moves."""
    edges = [0, *np.flatnonzero(_moving(setpoints)).tolist(), len(setpoints)]
    return ((start, end) for start, end in pairwise(edges) if end - start > _ALLOWANCE)


def _steps(setpoints: np.ndarray) -> set[int]:
    moving = np.append(_moving(setpoints), False)
    return set((1 + np.flatnonzero(moving[1:-1] & ~moving[:-2] & ~moving[2:])).tolist())


def _after_last(outside: np.ndarray) -> int:
    return int(np.flatnonzero(outside).max(initial=-1)) + 1


def _until_calm(outside: np.ndarray) -> int:
    marks = np.r_[-1, np.flatnonzero(outside), len(outside) + _CALM]
    return int(marks[(np.diff(marks) > _CALM).argmax()]) + 1


def _sustained(error: np.ndarray) -> float:
    """The largest amplitude that each of `_SWINGS` half cycles in a row reaches."""
    centred = error - np.median(error)
    centred = centred[centred != 0]
    starts = np.flatnonzero(np.diff(np.sign(centred), prepend=0))
    if len(starts) < _SWINGS:
        return 0.0
    peaks = np.maximum.reduceat(np.abs(centred), starts)
    return float(np.lib.stride_tricks.sliding_window_view(peaks, _SWINGS).min(axis=1).max())
