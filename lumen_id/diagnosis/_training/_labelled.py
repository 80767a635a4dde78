"""Learning from the runs with labelled faults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets import Runs
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._classifier._examples import Examples
from lumen_id.diagnosis._diagnoser._design import label_order
from lumen_id.diagnosis._labels import UNKNOWN, run_labels
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnose import monitors, workers_for
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.estimators.internal import logged_signals

# A diagnosis is vague if any fault of a component may receive it: ``unknown``, or a command's effectiveness.
# The weight of a fault's being only what the hypotheses say, against 1 for its being a typical labelled one.
_SPECIFIC, _VAGUE = 0.25, 0.02
_UNSEEN_SPECIFIC, _UNSEEN_VAGUE = 0.002, 0.3  # the chance of a diagnosis that a fault's examples never got
_DIRECTIONS, _TESTED = 600, 5000  # samples that are kept, and that are compared with those
_UNLIKE = 0.05  # the share of the latter that may lie beyond the reach
_TIGHTEST_REACH, _UNTESTED_REACH = 0.95, 0.8  # cosines


def learn_labels(
    diagnoser: Diagnoser, runs: Runs, label: str, estimator: Any, seed: int, workers: Workers | None
) -> Examples | None:
    """Run the calibrated diagnoser over the faulty runs, and fit the classifier where it raises an alarm."""
    truths = [run_labels(run, label).astype(str) for run in runs]
    labels = sorted({name for truth in truths for name in np.unique(truth).tolist()} - {HEALTHY, UNKNOWN, ""})
    if not labels:
        return None
    log.info(f"Learning {len(labels)} labelled faults")
    faulty = {index: mask for index, truth in enumerate(truths) if (mask := np.isin(truth, labels)).any()}
    tasks = [(*logged_signals(diagnoser.model, runs[index]), mask) for index, mask in faulty.items()]
    chosen = workers_for(workers, sum(map(len, faulty.values())))
    rows, *found = zip(*chosen.map(partial(_alarmed_samples, monitors(diagnoser)), tasks), strict=True)
    truth = np.concatenate([truths[index][own] for index, own in zip(faulty, rows, strict=True)])
    if silent := sorted(set(labels) - set(truth.tolist())):
        log.info(f"These faults never raised an alarm, so they cannot be named: {', '.join(silent)}.")
    if not len(truth):
        return None

    from lumen_id.diagnosis._classifier._classifier import FaultClassifier

    (features, explanations), groups = map(np.concatenate, found), np.repeat([*faulty], [*map(len, rows)])
    classifier = FaultClassifier(estimator, seed=seed, workers=workers).fit(features, truth, groups).compiled_
    usual = {name: explanations[truth == name].mean(axis=0) for name in classifier.classes}
    directions = _directions(features[:, : len(diagnoser.model.ports.outputs)], truth, groups)
    return Examples(labels, classifier, _explained(diagnoser, labels, usual), *directions)


def _alarmed_samples(
    fresh: Callable[[], Monitor], task: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> tuple[np.ndarray, ...]:
    """A run's faulty samples that raise an alarm, their features, and what the hypotheses say."""
    (commands, readings, faulty), monitor = task, fresh()
    alarmed, explanations = np.zeros(len(faulty), bool), np.empty((len(faulty), len(monitor.labels)))
    features = np.empty((len(faulty), len(monitor.pipeline.residuals.features)))
    for k in range(len(faulty)):
        context = monitor.step(commands[k], readings[k])
        alarmed[k], explanations[k] = context.alarm, context.probabilities
        features[k] = monitor.pipeline.residuals.features
    rows = np.flatnonzero(alarmed & faulty)
    return rows, features[rows], explanations[rows]


def _explained(diagnoser: Diagnoser, labels: list[str], usual: dict[str, np.ndarray]) -> np.ndarray:
    """`Examples.explained`, from the mean probabilities that ``diagnoser`` gave each class."""
    order = label_order(diagnoser.candidates, labels)
    generic = [] if diagnoser.model.ports.health else diagnoser.tracked.ports.health.names
    vague, explained = np.isin(order, [UNKNOWN, *generic]), np.zeros((len(usual), len(order)))
    explained[:, [order.index(name) for name in diagnoser.labels]] = list(usual.values())
    explained = np.maximum(explained, np.where(vague, _UNSEEN_VAGUE, _UNSEEN_SPECIFIC))
    explained[np.arange(len(usual)), [order.index(name) for name in usual]] = 1.0
    return np.vstack([explained, np.where(vague, _VAGUE, _SPECIFIC)])


def _directions(directions: np.ndarray, truth: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, float]:
    """Some of ``directions``, and the cosine within which those of other runs nearly always come to one."""
    chosen = np.linspace(0, len(truth) - 1, min(_DIRECTIONS, len(truth))).astype(int)
    tested = slice(None, None, max(1, len(truth) // _TESTED))
    elsewhere = runs[tested, None] != runs[chosen]
    comparable = (elsewhere & (truth[tested, None] == truth[chosen])).any(axis=1)
    nearest = np.where(elsewhere, directions[tested] @ directions[chosen].T, -1).max(axis=1)[comparable]
    reach = min(float(np.quantile(nearest, _UNLIKE)), _TIGHTEST_REACH) if len(nearest) else _UNTESTED_REACH
    return np.ascontiguousarray(directions[chosen]), reach
