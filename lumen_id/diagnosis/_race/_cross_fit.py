"""Every detector's residuals on healthy samples that it was not fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np

from lumen_id._workers import Workers, as_workers
from lumen_id.datasets.internal import Span, Split, folds
from lumen_id.diagnosis._detector import Detector, Signals
from lumen_id.diagnosis._panel._envelope import NOVELTY, Envelope

_FOLDS, _FEWEST_FOLDS = 5, 3
_WEIGHT_ROWS = 2000
_INSIDE = 0.5  # the least share of the samples that the limits rest on
_UNEVEN = 0.6  # of all samples: with a run this long, the other runs are too little to fit on


@dataclass(frozen=True)
class HeldOut:
    """Lists have an array for each healthy run: the run itself, the envelope's terms, and all residuals."""

    signals: Signals
    envelope: Envelope
    detectors: dict[str, Detector]  # fitted on all runs
    runs: list[np.ndarray]
    terms: list[np.ndarray]
    residuals: list[np.ndarray]

    @cached_property
    def fitted(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The residuals and terms of the final fits, on the runs that they were fitted on."""
        return self.apply(self.runs), self.envelope.terms(self.runs)

    @cached_property
    def inside(self) -> list[np.ndarray]:
        """Which samples count for the limits: those within the conditions of the other folds, or if few are, all.

        The rest would be undecided.
        """
        covered = [self.envelope.covers(terms) for terms in self.terms]
        return covered if np.concatenate(covered).mean() >= _INSIDE else [own | True for own in covered]

    def apply(self, runs: list[np.ndarray]) -> list[np.ndarray]:
        parts = [detector.residuals(runs) for detector in self.detectors.values()]
        return [np.hstack([np.empty((len(run), 0)), *own]) for run, *own in zip(runs, *parts, strict=True)]

    def mean_weights(self, spread: np.ndarray) -> np.ndarray:
        """The mean of one over each residual's healthy size, which depends on the conditions."""
        terms = np.concatenate(self.terms)
        return np.mean(1 / (terms[:: -(-len(terms) // _WEIGHT_ROWS)] @ spread.T), axis=0)

    @property
    def owners(self) -> np.ndarray:
        """The number of each residual's detector."""
        return np.repeat(np.arange(len(self.detectors)), [len(d.sensors) for d in self.detectors.values()])

    def led_by(self, name: str, detector: Detector, residuals: Sequence[np.ndarray]) -> Self:
        """With a further detector in the first place, which was cross-fitted elsewhere."""
        joined = [np.hstack(pair) for pair in zip(residuals, self.residuals, strict=True)]
        return replace(self, detectors={name: detector} | self.detectors, residuals=joined)

    def only(self, kept: np.ndarray) -> Self:
        detectors = {name: d for (name, d), keep in zip(self.detectors.items(), kept, strict=True) if keep}
        return replace(self, detectors=detectors, residuals=[r[:, kept[self.owners]] for r in self.residuals])


def splits(lengths: Sequence[int], names: Sequence[str], most: int) -> list[Split]:
    """Folds of whole runs, so that they show the scatter between runs. From too few, of the record end to end."""
    sizes = np.bincount(np.unique(names, return_inverse=True)[1], lengths)
    if len(sizes) >= _FEWEST_FOLDS and sizes.max() < _UNEVEN * sizes.sum():
        return folds(lengths, min(most, len(sizes)), groups=names)
    starts, edges = np.cumsum([0, *lengths[:-1]]), np.arange(most + 1) * sum(lengths) // most
    ends = np.clip(edges[:, None] - starts, 0, lengths).tolist()
    return [
        Split(
            lengths, [Span(run, slice(a, b)) for run, (a, b) in enumerate(zip(*pair, strict=True)) if a < b]
        )
        for pair in pairwise(ends)
    ]


def cross_fit(
    kinds: dict[str, type[Detector]],
    runs: list[np.ndarray],
    names: Sequence[str],
    signals: Signals,
    seed: int,
    workers: Workers | None,
) -> HeldOut:
    """Runs of one name are held out together. A detector that does not suit them, or some fold, is left out."""
    parts, p = splits([len(run) for run in runs], names, _FOLDS), len(signals.inputs)
    envelope = Envelope.around(np.concatenate(runs)[:, :p])
    terms = [np.empty((len(run), envelope.n_terms)) for run in runs]
    for split in parts:
        own = envelope.within(np.concatenate([runs[run][rows, :p] for run, rows in split.training]))
        for run, rows in split.held_out:
            terms[run][rows] = own.terms([runs[run][: rows.stop]])[0][rows]
    task = partial(_held_out, runs, parts, signals, seed)
    results = zip(kinds, as_workers(workers).map(task, list(kinds.values()), compiled=True), strict=True)
    fits = {name: result for name, result in results if result}
    residuals = [
        np.hstack([np.empty((len(run), 0)), *(own[k] for _, own in fits.values())])
        for k, run in enumerate(runs)
    ]
    envelope = envelope.reaching(np.concatenate(terms)[:, NOVELTY])
    for own_terms in terms:
        own_terms[:, NOVELTY].clip(envelope.usual, out=own_terms[:, NOVELTY])
    return HeldOut(signals, envelope, {name: fit for name, (fit, _) in fits.items()}, runs, terms, residuals)


def _held_out(
    runs: list[np.ndarray], parts: list[Split], signals: Signals, seed: int, kind: type[Detector]
) -> tuple[Detector, list[np.ndarray]] | None:
    if (whole := kind.fit(runs, signals, seed)) is None:
        return None
    residuals = [np.empty((len(run), len(whole.sensors))) for run in runs]
    for split in parts:
        if (fit := kind.fit([runs[run][rows] for run, rows in split.training], signals, seed)) is None:
            return None
        own = fit.residuals([runs[run][: rows.stop] for run, rows in split.held_out])
        for (run, rows), values in zip(split.held_out, own, strict=True):
            residuals[run][rows] = values[rows]
    return whole, residuals
