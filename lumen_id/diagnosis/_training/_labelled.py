"""Learning from the runs with labelled faults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets import Runs
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._classifier._examples import Examples, learn_examples
from lumen_id.diagnosis._diagnoser._design import label_order
from lumen_id.diagnosis._labels import UNKNOWN, run_labels
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnose import monitors, workers_for
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.estimators.internal import logged_signals


def learn_labels(
    diagnoser: Diagnoser, runs: Runs, label: str, estimator: Any, seed: int, workers: Workers | None
) -> Examples | None:
    """Run the calibrated diagnoser over the faulty runs, and fit the classifier where it raises an alarm."""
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
    by_label = np.zeros((len(truth), len(order)))
    by_label[:, [order.index(name) for name in diagnoser.labels]] = np.concatenate(explanations)
    generic = [] if diagnoser.model.ports.health else diagnoser.tracked.ports.health.names
    return learn_examples(
        np.concatenate(features),
        truth,
        np.repeat(faulty, [len(own) for own in rows]),
        by_label,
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
        np.empty((len(faulty), len(like))) for like in (monitor.pipeline.residuals.features, monitor.labels)
    )
    for k in range(len(faulty)):
        context = monitor.step(commands[k], readings[k])
        alarmed[k], features[k], explanations[k] = (
            context.alarm,
            monitor.pipeline.residuals.features,
            context.probabilities,
        )
    rows = np.flatnonzero(alarmed & faulty)
    return rows, features[rows], explanations[rows]
