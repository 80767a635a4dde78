"""Diagnosis of recorded runs."""

import json
from dataclasses import asdict
from functools import partial

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._workers import Workers
from lumen_id.datasets import Data, channel_matrix, describe, read
from lumen_id.diagnosis._diagnoser import Diagnoser
from lumen_id.diagnosis._monitor import Monitor
from lumen_id.diagnosis._watch import feature_names
from lumen_id.estimators._track import one_run, signals
from lumen_id.models._series import check_room

SEPARATOR = "|"
PROCESS_SAMPLES = 40_000  # with fewer, starting other processes costs more than it saves


def diagnose(diagnoser: Diagnoser, data: Data, *, flag: str | None = None) -> xr.Dataset:
    """Step a `Monitor` through one run. The result is causal, and rests on commands and sensors alone.

    Args:
        flag: A channel that is not zero while something outside reports a fault.

    Returns:
        Per sample: ``score``, ``alarm``, ``fault``, ``p_LABEL``, ``size``, ``onset``, ``group``, ``capable``,
        ``mode`` and ``faults`` as in `Context`, with lists joined by ``|``; then ``FACTOR``,
        ``FACTOR_std``, and each sensor's ``residual_CHANNEL`` from the healthy model. The attribute
        ``findings`` lists the confirmed faults as JSON.
    """
    run, monitor = one_run(data, "diagnose"), Monitor(diagnoser)
    check_room(diagnoser.model.ports, run, 12, "Diagnosing")
    commands, readings = signals(diagnoser.model, run)
    count, ports, start = len(readings), monitor.model.ports, float(run["time"][0])
    flags = (np.abs(channel_matrix(run, [flag])[:, 0]) > 0).tolist() if flag else [False] * count
    numbers, residuals = np.empty((count, 5)), np.empty(readings.shape)
    probabilities = np.empty((count, len(monitor.labels)))
    health, deviations = np.empty((2, count, len(ports.health)))
    words = np.full((4, count), "", object)
    words[0] = monitor.labels[0]
    reasons: dict[str, float] = {}
    try:
        for k in range(count):
            context = monitor.step(commands[k], readings[k], flag=flags[k])
            numbers[k] = context.score, context.alarm, context.size, context.onset, context.capable
            probabilities[k], residuals[k] = context.probabilities, monitor.watch.residuals
            health[k], deviations[k] = context.health, context.health_std
            if context.alarm:
                words[:, k] = (
                    context.fault,
                    SEPARATOR.join(context.group),
                    context.mode,
                    SEPARATOR.join(context.faults),
                )
            if not context.capable and (k == 0 or numbers[k - 1, 4]):
                reasons.setdefault(monitor.capability_reason, float(run["time"][k]))
    except LumenError as error:
        raise type(error)(f"In {describe(run)}: {error}") from error

    columns = {"score": numbers[:, 0], "alarm": numbers[:, 1].astype(np.int8), "fault": words[0]}
    columns |= {f"p_{label}": column for label, column in zip(monitor.labels, probabilities.T, strict=True)}
    columns |= {"size": numbers[:, 2], "onset": start + numbers[:, 3], "group": words[1]}
    columns |= {"capable": numbers[:, 4].astype(np.int8), "mode": words[2], "faults": words[3]}
    units = {"onset": "s"}
    for channel, mean, deviation in zip(ports.health, health.T, deviations.T, strict=True):
        own = {channel.name: mean, f"{channel.name}_std": deviation}
        columns, units = (
            columns | {n: v for n, v in own.items() if n not in columns},
            dict.fromkeys(own, channel.unit) | units,
        )
    for channel, column in zip(ports.outputs, residuals.T, strict=True):
        columns[f"residual_{channel.name}"], units[f"residual_{channel.name}"] = column, channel.unit
    findings = [
        asdict(finding) | {"onset": start + finding.onset, "evidence": evidence}
        for finding, evidence in monitor.findings
    ]
    return xr.Dataset(
        {name: ("time", column, {"units": units.get(name, "")}) for name, column in columns.items()},
        {"time": run["time"]},
        {"name": run.attrs["name"], "findings": json.dumps(findings), "not_capable": json.dumps(reasons)},
    )


def diagnose_runs(
    diagnoser: Diagnoser, data: Data, *, flag: str | None = None, workers: Workers | None = None
) -> list[xr.Dataset]:
    """`diagnose` each run, in parallel."""
    runs = read(data)
    return list(workers_for(workers, sum(runs.lengths)).map(partial(diagnose, diagnoser, flag=flag), runs))


def workers_for(workers: Workers | None, samples: int) -> Workers:
    """The workers to use for stepping a monitor through so many samples."""
    chosen = workers or Workers()
    return chosen if chosen.scheduler or samples > PROCESS_SAMPLES else Workers(1)


def run_features(diagnoser: Diagnoser, data: Data) -> xr.DataArray:
    run, monitor, ports = one_run(data, "features"), Monitor(diagnoser), diagnoser.model.ports
    commands, readings = signals(diagnoser.model, run)
    table = np.empty((len(readings), len(monitor.watch.features)))
    for k in range(len(table)):
        monitor.step(commands[k], readings[k])
        table[k] = monitor.watch.features
    names = feature_names(ports.outputs.names)
    return xr.DataArray(table, {"time": run["time"], "feature": names}, ("time", "feature"))
