"""Fitting a diagnoser."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import (
    Data,
    Runs,
    channel_matrix,
    check_sample_time,
    cut_idle,
    drop_outliers,
    read,
    sample_time,
)
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._capability._capability import check_false_alarm_rate, learn_capability
from lumen_id.diagnosis._classifier._examples import Examples, learn_examples
from lumen_id.diagnosis._diagnoser._diagnoser import Diagnoser, label_order, tracked_model
from lumen_id.diagnosis._diagnoser._valves import Valve, find_valves
from lumen_id.diagnosis._gaps import usual_gaps
from lumen_id.diagnosis._labels import UNKNOWN, run_labels
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnose import monitors, workers_for
from lumen_id.diagnosis._training._autoregression import fit_autoregression
from lumen_id.diagnosis._training._calibration import calibrate, observe_healthy, uncalibrated
from lumen_id.diagnosis._training._misfire import notices_misfire
from lumen_id.diagnosis._training._selection import choose_channels, healthy_stretches, split_folds
from lumen_id.estimators import Noise
from lumen_id.estimators.internal import drop_glitches, logged_signals, tune_on_series
from lumen_id.models import Channels, Model, Ports
from lumen_id.models.internal import as_model


def fit_diagnoser(
    data: Data,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    label: str | None = None,
    model: Model | PathLike | None = None,
    valves: Mapping[str, tuple[str, str | None]] | None = None,
    false_alarm_rate: float = 1e-4,
    classifier: Any = None,
    seed: int = 0,
    workers: Workers | None = None,
) -> Diagnoser:
    """Learn a plant's healthy behaviour, calibrate the alarm, and learn any labelled faults.

    The healthy data should look like service: the same controller, operating range and scatter between runs.
    Bad samples are left out, and listed in ``summary["outliers"]``. Long idling is thinned, as in `fit`.

    Args:
        inputs: The commands. They default to the channels with that role, and there may be none.
        outputs: The sensors. They default to the other channels with that role.
        label: The channel that names each sample's fault, or says ``healthy``. Without, all data is healthy.
        model: A model of the plant. Its health inputs become faults that need no examples.
            Without, one is fitted.
        valves: The command and position sensor of each valve, by name.
            ``u_NAME`` and ``x_NAME`` pair by default.
        false_alarm_rate: The share of healthy samples that may raise an alarm.
            It is calibrated on held-out runs.
        classifier: A scikit-learn classifier for the labelled faults.
    """
    check_false_alarm_rate(false_alarm_rate)
    model, seed, workers = None if model is None else as_model(model), as_seed(seed), as_workers(workers)
    runs = read(data)
    logged = healthy_stretches(runs, label)
    inputs, outputs = choose_channels(logged, inputs, outputs, label, model)
    log.info(f"Inputs: {', '.join(inputs) or 'none'}. Outputs: {', '.join(outputs)}.")
    runs, outliers = drop_outliers(runs, inputs, outputs)
    stretches = list(cut_idle(Runs(healthy_stretches(runs, label)), inputs, outputs))
    if model is None and not inputs:
        find_valves(Ports(dt=1.0, commands=Channels(), outputs=Channels()), valves)
        first, noise = _autoregression(stretches, outputs)
        stretches = drop_glitches(first, stretches, outliers, noise)
        candidates = iter([_without_inputs(stretches, outputs, workers)])
    else:
        if model is None:
            from lumen_id.fitting import fit

            training, _ = split_folds(stretches, 3)[-1]
            model = fit(training, inputs=inputs, outputs=outputs, keep_idle=True, seed=seed, workers=workers)
        own_valves, stretches = find_valves(model.ports, valves), drop_glitches(model, stretches, outliers)
        candidates = _with_model(model, own_valves, *split_folds(stretches, 3)[-1], workers)

    gaps = usual_gaps([channel_matrix(stretch, outputs) for stretch in logged])
    for diagnoser, familiar, held_out in candidates:
        series = [logged_signals(diagnoser.model, stretch) for stretch in stretches]
        limits = calibrate(diagnoser, familiar, held_out, series, gaps, false_alarm_rate)
        diagnoser = replace(diagnoser, limits=limits)
        if (noticed := notices_misfire(diagnoser, series) if inputs else None) is not False:
            break
    if noticed is False and not diagnoser.problems:  # those would be the cause, and every verdict names them
        raise LumenError(
            f"The fit failed: the limits that {len(held_out)} held-out samples support are so wide that a plant "
            f"which does not respond to {', '.join(inputs)} would pass as healthy. Add healthy runs, leave out "
            "any that are not, or allow a higher false-alarm rate."
        )
    log.info(
        f"Calibrated for false alarms on {100 * false_alarm_rate:g} % of samples, from {len(held_out)} "
        "held-out ones"
    )
    summary = {
        "false_alarm_rate": false_alarm_rate,
        "healthy_samples": sum(len(readings) for _, readings in series),
        "held_out_samples": len(held_out),
        "outliers": outliers,
        "notices_misfire": noticed,
    }
    diagnoser = replace(diagnoser, summary=summary)
    examples = _learn_labels(diagnoser, runs, label, classifier, seed, workers) if label else None
    capability = learn_capability(stretches, logged, (inputs, outputs, []), diagnoser.model, seed=seed)
    return replace(diagnoser, examples=examples, capability=capability)


def _with_model(
    model: Model,
    valves: tuple[Valve, ...],
    training: list[xr.Dataset],
    unseen: list[xr.Dataset],
    workers: Workers | None,
) -> Iterator[tuple[Diagnoser, np.ndarray, np.ndarray]]:
    """Diagnosers, best first, each with its statistics on the training data and on the unseen."""
    known, fresh = ([logged_signals(model, stretch) for stretch in part] for part in (training, unseen))
    tracked = tracked_model(model, valves)
    noise = tune_on_series(
        tracked,
        known,
        "health" if tracked.ports.health else "none",
        [v.position for v in valves if v.position],
        workers,
    )
    for diagnoser in uncalibrated(model, valves, noise, known + fresh, fresh, workers):
        familiar, held_out = (observe_healthy(diagnoser, part, workers).statistics for part in (known, fresh))
        yield diagnoser, familiar, held_out


def _without_inputs(
    stretches: list[xr.Dataset], outputs: list[str], workers: Workers | None
) -> tuple[Diagnoser, np.ndarray, np.ndarray]:
    """An autoregression is quick to fit, so each part is held out in turn, and then all are used."""
    splits = split_folds(stretches, 5)

    def fitted(parts: list[xr.Dataset]) -> Diagnoser:
        model, noise = _autoregression(parts, outputs)
        known, fresh = ([logged_signals(model, part) for part in group] for group in (parts, splits[0][1]))
        return uncalibrated(model, (), noise, known, fresh, workers)[0]

    folds = []
    for training, unseen in splits:
        diagnoser = fitted(training)
        series = [logged_signals(diagnoser.model, part) for part in unseen]
        folds.append(observe_healthy(diagnoser, series, workers).statistics)
    held_out = np.concatenate(folds)
    return fitted(stretches), held_out[:0], held_out


def _autoregression(stretches: list[xr.Dataset], outputs: list[str]) -> tuple[Model, Noise]:
    dt, units = sample_time(stretches[0]), [stretches[0][name].attrs["units"] for name in outputs]
    for stretch in stretches:
        check_sample_time(stretch, dt)
    return fit_autoregression(
        [channel_matrix(part, outputs, units) for part in stretches], outputs, units, dt
    )


def _learn_labels(
    diagnoser: Diagnoser, runs: Runs, label: str, estimator: Any, seed: int, workers: Workers | None
) -> Examples | None:
    truths = [run_labels(run, label).astype(str) for run in runs]
    labels = sorted({name for truth in truths for name in np.unique(truth).tolist()} - {HEALTHY, UNKNOWN, ""})
    if not labels:
        return None
    log.info(f"Learning {len(labels)} labelled faults")
    faulty = [index for index, truth in enumerate(truths) if np.isin(truth, labels).any()]
    tasks = [
        (*logged_signals(diagnoser.model, runs[index]), np.isin(truths[index], labels)) for index in faulty
    ]
    chosen = workers_for(workers, sum(len(task[0]) for task in tasks))
    rows, features, explanations = zip(
        *chosen.map(partial(_alarmed_samples, monitors(diagnoser)), tasks), strict=True
    )
    truth = np.concatenate([truths[index][own] for index, own in zip(faulty, rows, strict=True)])
    if silent := sorted(set(labels) - set(truth.tolist())):
        log.info(f"These faults never raised an alarm, so they cannot be named: {', '.join(silent)}.")
    if not len(truth):
        return None
    order = label_order(diagnoser.candidates, labels)
    spread = np.zeros((len(truth), len(order)))
    spread[:, [order.index(name) for name in diagnoser.labels]] = np.concatenate(explanations)
    generic = [] if diagnoser.model.ports.health else diagnoser.tracked.ports.health.names
    return learn_examples(
        np.concatenate(features),
        truth,
        np.repeat(faulty, [len(own) for own in rows]),
        spread,
        labels=labels,
        order=order,
        vague=np.isin(order, [UNKNOWN, *generic]),
        n_outputs=len(diagnoser.model.ports.outputs),
        estimator=estimator,
        seed=seed,
        workers=workers,
    )


def _alarmed_samples(
    fresh: Callable[[], Monitor], task: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> tuple[np.ndarray, ...]:
    """A run's faulty samples that raise an alarm, their features, and what the hypotheses say."""
    commands, readings, faulty = task
    monitor, alarmed = fresh(), np.zeros(len(faulty), bool)
    features, explanations = (
        np.empty((len(faulty), len(like))) for like in (monitor.watch.features, monitor.labels)
    )
    for k in range(len(faulty)):
        context = monitor.step(commands[k], readings[k])
        alarmed[k], features[k], explanations[k] = (
            context.alarm,
            monitor.watch.features,
            context.probabilities,
        )
    rows = np.flatnonzero(alarmed & faulty)
    return rows, features[rows], explanations[rows]
