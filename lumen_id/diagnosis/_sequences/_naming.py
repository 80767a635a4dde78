"""Naming labelled faults from a run's statistics against the family."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lumen_id._files import Packed
from lumen_id.datasets.internal import deal
from lumen_id.diagnosis._classifier._program import CompiledClassifier

_FOLDS, _TREES = 3, 150
_PER_LABEL = 60  # statistics that are kept for each label: those that set it apart best
_WEAKER, _STILL_PLAIN = 3, 2.0  # weaker copies of each example, down to so many times the alarm limit
_LIKELY = 0.5


@dataclass(frozen=True)
class Namer:
    """A classifier on some ``columns`` of the flattened statistics. Its first class is the healthy one.

    Attributes:
        sure: The probability of a fault above which it raises an alarm by itself. No held-out healthy run had it.
        accuracy: The share of held-out runs that it named rightly, averaged over the labels.
    """

    columns: np.ndarray
    classifier: CompiledClassifier
    sure: float
    accuracy: float

    @classmethod
    def fit(
        cls,
        table: np.ndarray,
        usable: np.ndarray,
        codes: np.ndarray,
        scores: np.ndarray,
        names: list[str],
        seed: int,
    ) -> Self:
        """The better of extra trees and a linear discriminant, from runs by statistics and their alarm ``scores``."""
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
        from sklearn.ensemble import ExtraTreesClassifier

        from lumen_id.diagnosis._classifier._convert import convert

        random, folds = np.random.default_rng(seed), deal(codes, _FOLDS)
        tested = np.bincount(codes)[codes] > 1

        def fitted(estimator: Any, rows: np.ndarray) -> tuple[np.ndarray, Any]:
            columns = np.flatnonzero(usable)[_telling(table[rows][:, usable], codes[rows])]
            return columns, estimator.fit(
                *_with_weaker(table[rows][:, columns], codes[rows], scores[rows], random)
            )

        def cross_validated(estimator: Any) -> tuple[float, float]:
            held_out = np.zeros((len(codes), len(names)))
            for fold in np.unique(folds):
                if len(seen := np.unique(codes[folds != fold])) > 1:
                    columns, _ = fitted(estimator, folds != fold)
                    held_out[np.ix_(folds == fold, seen)] = estimator.predict_proba(
                        table[folds == fold][:, columns]
                    )
            right = held_out.argmax(axis=1) == codes
            accuracy = np.mean([right[codes == code].mean() for code in np.unique(codes[tested])])
            return float(accuracy), float(np.clip(held_out[codes == 0, 1:].max(), _LIKELY, 1.0))

        estimators: list[Any] = [
            ExtraTreesClassifier(_TREES, class_weight="balanced", random_state=seed % 2**32)
        ]
        if np.bincount(codes).min() >= 2 * _FOLDS:
            estimators.append(LinearDiscriminantAnalysis("lsqr", "auto"))
        figures = [cross_validated(estimator) for estimator in estimators]
        best = max(range(len(figures)), key=lambda k: figures[k][0])
        columns, estimator = fitted(estimators[best], np.ones(len(codes), bool))
        plain = np.r_[1.0, 1e-12, np.zeros(len(names))]
        compiled = CompiledClassifier(
            names, np.zeros(len(columns)), plain, convert(estimator, len(columns), len(names))
        )
        return cls(columns, compiled, (figures[best][1] + 1) / 2, figures[best][0])

    def probabilities(self, statistics: np.ndarray) -> np.ndarray:
        return self.classifier.predict_proba(statistics.ravel()[None, self.columns])[0]

    def pack(self) -> Packed:
        header, arrays = self.classifier.pack()
        return header | {"sure": self.sure, "accuracy": self.accuracy}, arrays | {"columns": self.columns}

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        return cls(
            arrays["columns"], CompiledClassifier.unpack(header, arrays), header["sure"], header["accuracy"]
        )


def _telling(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The columns that best set each label apart from the healthy runs, and from all the others."""
    chosen = []
    for code in np.unique(codes[codes > 0]):
        own = table[codes == code]
        for others in table[codes == 0], table[codes != code]:
            distance = np.abs(own.mean(axis=0) - others.mean(axis=0)) / (
                own.std(axis=0) + others.std(axis=0) + 1
            )
            chosen.append(np.argsort(-distance, kind="stable")[: _PER_LABEL // 2])
    return np.unique(chosen)


def _with_weaker(
    table: np.ndarray, codes: np.ndarray, scores: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Examples are mostly of large faults. Blends with healthy runs stand for smaller ones."""
    plain = np.repeat(np.flatnonzero((codes > 0) & (scores > _STILL_PLAIN)), _WEAKER)
    shares = ((_STILL_PLAIN / scores[plain]) ** random.random(len(plain)))[:, None]
    healthy = table[random.choice(np.flatnonzero(codes == 0), len(plain))]
    return np.vstack([table, shares * table[plain] + (1 - shares) * healthy]), np.r_[codes, codes[plain]]
