"""Learning from the runs with labelled faults."""

from typing import Any

import numpy as np

from lumen_id._workers import Workers
from lumen_id.datasets import Runs
from lumen_id.diagnosis._classifier._examples import Examples
from lumen_id.diagnosis._diagnoser._design import label_order
from lumen_id.diagnosis._labels import NO_FAULT, UNKNOWN, run_labels
from lumen_id.diagnosis._monitor._context import Context
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._offline._diagnose import trace_runs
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
) -> tuple[Examples | None, float]:
    """Run the calibrated filter over the faulty runs, and fit the classifier where it raises an alarm.

    Also return the share of all faulty samples that it names rightly, when their run is held out.
    """
    truths = [run_labels(run, label).astype(str) for run in runs]
    labels = sorted({name for truth in truths for name in np.unique(truth).tolist()} - NO_FAULT)
    if not labels:
        return None, 0.0
    faulty, samples = [index for index, truth in enumerate(truths) if np.isin(truth, labels).any()], []
    traces = trace_runs(diagnoser, _seen, [logged_signals(diagnoser.model, runs[i]) for i in faulty], workers)
    for index, (alarms, *tables) in zip(faulty, traces, strict=True):
        rows = (alarms > 0) & np.isin(truths[index], labels)
        samples.append([table[rows] for table in (*tables, truths[index], np.full(len(rows), index))])
    features, explanations, truth, groups = map(np.concatenate, zip(*samples, strict=True))
    if len(set(truth.tolist())) < 2:
        return None, 0.0

    from lumen_id.diagnosis._classifier._classifier import FaultClassifier

    fitted = FaultClassifier(estimator, seed=seed, workers=workers).fit(features, truth, groups)
    classifier, right = fitted.compiled_, np.sum(fitted.classes_[fitted.held_out_.argmax(axis=1)] == truth)
    usual = {name: explanations[truth == name].mean(axis=0) for name in classifier.classes}
    directions = typical_directions(features[:, : len(diagnoser.model.ports.outputs)], truth, groups)
    examples = Examples(labels, classifier, _explained(diagnoser, labels, usual), *directions)
    return examples, float(right / sum(np.isin(own, labels).sum() for own in truths))


def _seen(monitor: Monitor, context: Context) -> tuple[Any, ...]:
    return context.alarm, monitor.pipeline.residuals.features, context.probabilities


def _explained(diagnoser: Diagnoser, labels: list[str], usual: dict[str, np.ndarray]) -> np.ndarray:
    """`Examples.explained`, from the mean probabilities that ``diagnoser`` gave each class."""
    order = label_order(diagnoser.candidates, labels)
    generic = [] if diagnoser.model.ports.health else diagnoser.tracked.ports.health.names
    vague, explained = np.isin(order, [UNKNOWN, *generic]), np.zeros((len(usual), len(order)))
    explained[:, [order.index(name) for name in diagnoser.labels]] = list(usual.values())
    explained = np.maximum(explained, np.where(vague, _UNSEEN_VAGUE, _UNSEEN_SPECIFIC))
    explained[np.arange(len(usual)), [order.index(name) for name in usual]] = 1.0
    return np.vstack([explained, np.where(vague, _VAGUE, _SPECIFIC)])


def typical_directions(
    directions: np.ndarray, truth: np.ndarray, runs: np.ndarray
) -> tuple[np.ndarray, float]:
    """Some of ``directions``, and the cosine within which those of other runs nearly always come to one."""
    chosen = np.linspace(0, len(truth) - 1, min(_DIRECTIONS, len(truth))).astype(int)
    tested = slice(None, None, max(1, len(truth) // _TESTED))
    elsewhere = runs[tested, None] != runs[chosen]
    comparable = (elsewhere & (truth[tested, None] == truth[chosen])).any(axis=1)
    nearest = np.where(elsewhere, directions[tested] @ directions[chosen].T, -1).max(axis=1)[comparable]
    reach = min(float(np.quantile(nearest, _UNLIKE)), _TIGHTEST_REACH) if len(nearest) else _UNTESTED_REACH
    return np.ascontiguousarray(directions[chosen]), reach
