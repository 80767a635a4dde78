"""Diagnosis of recorded runs."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._progress import with_progress
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Data, channel_matrix, check_sample_time, describe, read, sample_time
from lumen_id.diagnosis._averaging import averaged, block_means
from lumen_id.diagnosis._diagnoser._constants import logged_constants
from lumen_id.diagnosis._diagnoser._design import MonitorDesign
from lumen_id.diagnosis._labels import UNDECIDED
from lumen_id.diagnosis._monitor._context import Context
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnoser import Diagnoser, as_diagnoser
from lumen_id.diagnosis._offline._table import DiagnosisColumns
from lumen_id.estimators.internal import PerThread, Series, logged_signals, naming, one_run
from lumen_id.models.internal import check_room

_PROCESS_SAMPLES = 40_000  # with fewer, starting other processes costs more than it saves
_COPIES = 12  # of a run's channels, that its diagnosis takes in memory

Probe = Callable[[Monitor, Context], tuple[Any, ...]]


def diagnose(diagnoser: Diagnoser | PathLike, data: Data, *, flag: str | None = None) -> xr.Dataset:
    """Step a `Monitor` through one run. The result is causal, and rests on commands and sensors alone.

    Args:
        flag: A channel that is not zero while something outside reports a fault.

    Returns:
        Per sample: ``score``, ``alarm``, ``fault``, ``p_LABEL``, ``size``, ``onset``, ``group``, ``capable``,
        ``mode``, ``faults`` and ``why`` as in `Context`, with lists joined by ``|``; then ``FACTOR``,
        ``FACTOR_std``, and each sensor's ``residual_CHANNEL`` from the healthy model. The attribute
        ``findings`` lists the confirmed faults as JSON, and ``problems`` and ``vouches`` are the diagnoser's.

    Example:
        >>> import lumen_id
        >>> import numpy as np
        >>> from lumen_id.datasets import make_run
        >>> noise = np.random.default_rng(0).normal(size=(3, 2000))
        >>> run = make_run(np.arange(2000), {"flow": 50 + noise[0], "power": 20 + noise[0] + 0.1 * noise[1]})
        >>> diagnoser, today = lumen_id.fit_diagnoser(run.sel(time=slice(1500))), run.sel(time=slice(1501, None))
        >>> today["power"][250:] += 3
        >>> lumen_id.diagnose(diagnoser, today)["alarm"].values[[100, 400]].tolist()
        [0, 1]
    """
    return diagnosing(diagnoser, flag=flag)(data)


def diagnosing(diagnoser: Diagnoser | PathLike, *, flag: str | None = None) -> Callable[[Data], xr.Dataset]:
    """`diagnose` as a function of the run alone, which keeps its monitor from one run to the next."""
    return partial(_diagnose, _monitors(as_diagnoser(diagnoser)), flag)


def _monitors(diagnoser: Diagnoser) -> Callable[[], Monitor]:
    """A source of monitors at the start of a run, which makes one for each thread."""
    return partial(_at_start, PerThread(partial(Monitor, diagnoser)))


def _at_start(own: PerThread[Monitor]) -> Monitor:
    monitor = own()
    monitor.reset()
    return monitor


def in_steps(diagnoser: MonitorDesign, run: xr.Dataset) -> tuple[xr.Dataset, int]:
    """The run's means over each of the diagnoser's steps, and the samples in one. It may be logged faster."""
    dt = sample_time(run) if run.sizes["time"] > 1 else diagnoser.dt
    stride = max(round(diagnoser.model.ports.dt / dt), diagnoser.stride)
    check_sample_time(run, diagnoser.model.ports.dt / stride)
    if run.sizes["time"] < stride:
        raise LumenError(
            f"The {describe(run)} is shorter than one step of {stride * dt:g} s. Give a longer one."
        )
    return averaged(run, stride), stride


def _diagnose(fresh: Callable[[], Monitor], flag: str | None, data: Data) -> xr.Dataset:
    run, monitor = one_run(data, "diagnose"), fresh()
    model, start = monitor.diagnoser.model, float(run.variables["time"].values[0])
    check_room(model.ports, run, _COPIES, "Diagnosing")
    steps, stride = in_steps(monitor.diagnoser, run)
    (commands, readings), time = logged_signals(model, steps), steps.variables["time"].values
    raised = np.abs(channel_matrix(run, [flag])[:, 0]) > 0 if flag else np.zeros(len(time) * stride)
    flags = (block_means(raised, stride) > 0).tolist()
    constants = logged_constants(monitor.diagnoser.constants, steps)
    # The first row is for the samples before the first step is complete.
    table, reasons = DiagnosisColumns(monitor, 1 + len(time)), dict[str, float]()
    table.add(0, monitor.before_first_step(), start)
    with naming(run):
        capable, undecided = True, False
        for k, sample in enumerate(zip(commands, readings, flags, strict=True)):
            if constants.size:
                monitor.take_constants(constants[k])
            context = monitor.step_block(*sample)
            table.add(1 + k, context := monitor.finish(context) if k == len(time) - 1 else context, start)
            if (capable or undecided != (context.fault == UNDECIDED)) and not context.capable:
                reasons.setdefault(monitor.capability_reason, float(time[k]))
            capable, undecided = context.capable, context.fault == UNDECIDED
    rows = np.arange(1, run.sizes["time"] + 1) // stride
    findings = [
        asdict(finding) | {"onset": start + finding.onset, "evidence": evidence}
        for finding, evidence in monitor.findings
    ]
    own = monitor.diagnoser
    notes = {
        "findings": findings,
        "not_capable": reasons,
        "problems": own.problems * own.filter_leads,
        "vouches": own.vouches,
        "unjudged": monitor.unjudged,
    }
    notes["stride"] = stride
    return xr.Dataset(
        {name: (axis, values[rows], units) for name, (axis, values, units) in table.variables().items()},
        {"time": run.variables["time"]},
        {"name": run.attrs["name"]} | {name: json.dumps(note) for name, note in notes.items()},
    )


def diagnose_runs(
    diagnoser: Diagnoser | PathLike, data: Data, *, flag: str | None = None, workers: Workers | None = None
) -> list[xr.Dataset]:
    """`diagnose` each run, in parallel."""
    task, runs = diagnosing(diagnoser, flag=flag), read(data)
    return list(
        with_progress("Diagnosing", workers_for(workers, sum(runs.lengths)).map(task, runs), len(runs))
    )


def trace_runs(
    diagnoser: Diagnoser, probe: Probe, series: Sequence[Series], workers: Workers | None
) -> Iterator[list[np.ndarray]]:
    """For each run, in parallel, what ``probe`` reads after each step of a monitor: tables with a row per sample."""
    chosen = workers_for(workers, sum(len(readings) for _, readings in series))
    traces = chosen.map(partial(_trace, _monitors(diagnoser), probe), series)
    return with_progress("Calibrating", traces, len(series))


def _trace(fresh: Callable[[], Monitor], probe: Probe, series: Series) -> list[np.ndarray]:
    (commands, readings), monitor, tables = series, fresh(), list[np.ndarray]()
    for k in range(len(readings)):
        rows = probe(monitor, monitor.step_block(commands[k], readings[k], False))
        tables = tables or [np.empty((len(readings), *np.shape(row))) for row in rows]
        for table, row in zip(tables, rows, strict=True):
            table[k] = row
    return tables


def workers_for(workers: Workers | None, samples: int) -> Workers:
    """The workers to use for stepping a monitor through so many samples."""
    chosen = as_workers(workers)
    return chosen if chosen.scheduler or samples > _PROCESS_SAMPLES else Workers(1)
