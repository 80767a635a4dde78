"""The race between plain classifiers of labelled faults: estimators and sets of features, judged on held-out runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._labels import NO_FAULT
from lumen_id.diagnosis._panel._features import columns
from lumen_id.diagnosis._panel._panel import Panel
from lumen_id.diagnosis._panel._recognition import Recogniser, log_odds
from lumen_id.diagnosis._panel._watch import PanelWatch
from lumen_id.diagnosis._race._cross_fit import HeldOut
from lumen_id.diagnosis._threshold import alarm_threshold
from lumen_id.diagnosis._training._labelled import typical_directions

_FAULTY_ROWS, _HEALTHY_ROWS, _LEAST_ROWS = 2500, 1500, 3  # in all, and of each run
_MIRRORED = 3  # every so many examples are also shown with the opposite sign
_BLOCKS = 3  # that stand for runs, where a label has only one
_DETECTED_RUNS = 3  # the fewest of a fault, and of health, from which the classifier may raise an alarm
_BETTER = 0.01  # in accuracy, for a less plain candidate to be taken
_LEAST_ODDS = 2.0  # logarithmic, for an alarm
_TAIL = 0.1  # the prior for the mean excess of the healthy log odds


@dataclass(frozen=True)
class _Table:
    features: np.ndarray
    labels: np.ndarray
    runs: np.ndarray
    blamed: np.ndarray  # the panel's probabilities by sensor, or NaN without an alarm

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.features[rows], self.labels[rows], self.runs[rows], self.blamed[rows])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def runs_of(self, label: str) -> int:
        return len(np.unique(self.runs[self.labels == label]))


def learn_recogniser(
    panel: Panel,
    held: HeldOut,
    examples: Sequence[tuple[np.ndarray, np.ndarray]],
    rival: float,
    rate: float,
    options: tuple[Any, int, Workers | None],
) -> Recogniser | None:
    """``examples`` are the signals and labels of runs, and ``rival`` the accuracy that it must beat to lead.

    ``options`` are the estimator, seed and workers of `FaultClassifier`.
    """
    from lumen_id.diagnosis._classifier._classifier import FaultClassifier

    if (table := _tabulate(panel, held, examples)) is None:
        return None
    (estimator, seed, workers), names = options, np.unique(table.labels).tolist()
    sets, counts = columns(len(panel.sensors), held.runs[0].shape[1]), [table.runs_of(n) for n in names]
    # From one run of a fault, the signals would only tell that day from the others.
    kinds = ["residuals"] * bool(panel.detectors) + ["signals", "both"][: 1 + bool(panel.detectors)] * (
        min(counts) > 1
    )
    if not kinds:
        return None
    log.info(f"Learning {len(names) - 1} labelled faults")
    table, faults, best, leader = _in_blocks(table), table.labels != HEALTHY, None, -np.inf
    mirrored = table[np.flatnonzero(faults)[::_MIRRORED]]
    mirrored.features[:, sets["direction"]] *= -1
    for word, template in _estimators(estimator).items():
        for kind in kinds:
            shown = _Table.join([table, mirrored]) if kind == "residuals" else table
            fitted = FaultClassifier(template, seed=seed, workers=workers)
            fitted.fit(shown.features[:, sets[kind]], shown.labels, shown.runs)
            right = fitted.classes_[fitted.held_out_.argmax(axis=1)] == shown.labels
            if (
                accuracy := np.mean([right[shown.labels == name].mean() for name in names])
            ) > leader + _BETTER:
                leader, best = accuracy, (fitted, kind, f"{word} on {kind}")
    assert best
    fitted, kind, method = best
    held_out, is_fault = fitted.held_out_[: len(faults)], fitted.classes_ != HEALTHY
    named = fitted.classes_[(held_out * is_fault).argmax(axis=1)] == table.labels
    detects = is_fault & (np.minimum(counts, counts[names.index(HEALTHY)]) >= _DETECTED_RUNS)
    odds = log_odds(held_out, detects)
    threshold = max(alarm_threshold(odds[~faults], rate, _TAIL), _LEAST_ODDS)
    directions, reach = _directions(_Table.join([table[faults], mirrored]), sets["direction"])
    return Recogniser(
        classifier=fitted.compiled_,
        columns=sets[kind],
        detects=detects & (odds[faults] > threshold).any(),
        threshold=threshold,
        directions=directions,
        reach=reach,
        blamed=_blamed(table, names),
        leads=bool(named[faults].mean() > rival + _BETTER),
        method=method,
    )


def _estimators(given: Any) -> dict[str, Any]:
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    if given is not None:
        return {type(given).__name__: given}
    return {"linear discriminant": LinearDiscriminantAnalysis("lsqr", "auto"), "extra trees": None}


def _tabulate(
    panel: Panel, held: HeldOut, examples: Sequence[tuple[np.ndarray, np.ndarray]]
) -> _Table | None:
    """Samples of the faults, and of the healthy runs with their held-out residuals."""
    faulty = [
        (run, labels, rows) for run, labels in examples if (rows := ~np.isin(labels, list(NO_FAULT))).any()
    ]
    if not faulty:
        return None
    watch, parts = PanelWatch(panel), list[_Table]()
    quiet = np.full(len(panel.signals.outputs), np.nan)

    def add(run: np.ndarray, residuals: np.ndarray, labels: np.ndarray, rows: np.ndarray, most: int) -> None:
        chosen = set(
            rows[np.linspace(len(rows) - 1, 0, min(max(most, _LEAST_ROWS), len(rows))).astype(int)].tolist()
        )
        watch.reset()
        features, blamed = [], []
        for k in range(max(chosen) + 1):
            watch.step(run[k], described=True, residuals=residuals[k])
            if k in chosen:
                features.append(watch.features.values.copy())
                blamed.append(watch.blame().probabilities[:-1].copy() if watch.charts.score > 1 else quiet)
        parts.append(
            _Table(
                np.array(features), labels[sorted(chosen)], np.full(len(chosen), len(parts)), np.array(blamed)
            )
        )

    for run, labels, rows in faulty:
        add(run, held.apply([run])[0], labels, np.flatnonzero(rows), _FAULTY_ROWS // len(faulty))
    for run, residuals in zip(held.runs, held.residuals, strict=True):
        add(run, residuals, np.full(len(run), HEALTHY), np.arange(len(run)), _HEALTHY_ROWS // len(held.runs))
    return _Table.join(parts)


def _in_blocks(table: _Table) -> _Table:
    """A label that one run shows can be cross-validated only on blocks of that run."""
    runs = _BLOCKS * table.runs
    for name in np.unique(table.labels):
        if table.runs_of(name) == 1:
            rows = np.flatnonzero(table.labels == name)
            runs[rows] += _BLOCKS * np.arange(len(rows)) // len(rows)
    return replace(table, runs=runs)


def _blamed(table: _Table, names: list[str]) -> np.ndarray:
    blamed = np.ma.masked_invalid(table.blamed)
    shares = [blamed[table.labels == name].mean(axis=0).filled(0.0) * (name != HEALTHY) for name in names]
    return np.array(shares, np.float32)


def _directions(table: _Table, direction: np.ndarray) -> tuple[np.ndarray, float]:
    if not len(direction):
        return np.empty((0, 0)), 1.0
    directions, reach = typical_directions(table.features[:, direction], table.labels, table.runs // _BLOCKS)
    return directions.astype(np.float32), reach
