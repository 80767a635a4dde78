"""Naming a fault from labelled examples, together with what the hypotheses say."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lumen_id._compiled import jit
from lumen_id._files import Packed, embed, embedded
from lumen_id._workers import Workers
from lumen_id.diagnosis._classifier._program import CLASSIFIER_FORMAT, CompiledClassifier

EXAMPLES_FORMAT = 1
# The weight of a fault's being only what the hypotheses say, against 1 for its being a typical labelled one.
_SPECIFIC, _VAGUE = 0.25, 0.02
_PROTOTYPES = 600


@dataclass(frozen=True)
class Examples:
    """What labelled faults look like.

    Attributes:
        labels: All that the training data used. The classifier knows those that raised an alarm.
        explained: For each of the classifier's classes, how often the hypotheses gave each diagnosis.
            A last row weighs each diagnosis itself.
        prototypes: Directions of the quick residual in the training data.
        reach: The cosine to the nearest prototype above which a residual is familiar.
    """

    labels: list[str]
    classifier: CompiledClassifier
    explained: np.ndarray
    prototypes: np.ndarray
    reach: float

    def pack(self) -> Packed:
        header = {"labels": self.labels, "reach": self.reach}
        packed = header, {"explained": self.explained, "prototypes": self.prototypes}
        embed(packed, "classifier", CLASSIFIER_FORMAT, self.classifier.pack())
        return packed

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        classifier = CompiledClassifier.unpack(*embedded((header, arrays), "classifier", CLASSIFIER_FORMAT))
        return cls(header["labels"], classifier, arrays["explained"], arrays["prototypes"], header["reach"])


class Namer:
    """Accumulates the classifier's opinion of one fault."""

    def __init__(self, examples: Examples, labels: list[str]) -> None:
        self._examples, count = examples, len(examples.classifier.classes)
        if examples.explained.shape != (count + 1, len(labels)):
            raise ValueError("the examples do not match the labels")
        self._targets = np.array([labels.index(name) for name in examples.classifier.classes])
        self._now, self._memory = np.zeros(count), np.zeros(count + 2)
        # Load the compiled code now, so that no alarm has to wait for it.
        self.name(np.zeros(len(examples.classifier.fill)), np.zeros(len(labels)))
        self.reset()

    def reset(self) -> None:
        self._memory.fill(0.0)

    def name(self, features: np.ndarray, explanation: np.ndarray) -> np.ndarray:
        """Probabilities by label, from this sample's features and the hypotheses' probabilities."""
        examples, combined = self._examples, np.zeros(len(explanation))
        examples.classifier.predict_into(features, self._now)
        _remember(self._memory, self._now, features, examples.prototypes, examples.reach)
        _combine(self._memory, examples.explained, self._targets, explanation, combined)
        return combined


@jit
def _remember(
    memory: np.ndarray, now: np.ndarray, features: np.ndarray, prototypes: np.ndarray, reach: float
) -> None:
    """``memory`` holds the mean probabilities, the mean familiarity, and their count."""
    nearest = -1.0
    for p in range(len(prototypes)):
        cosine = 0.0
        for j in range(prototypes.shape[1]):
            cosine += prototypes[p, j] * features[j]
        nearest = max(nearest, cosine)
    memory[-1] += 1.0
    share = max(1.0 / memory[-1], 0.002)
    for c in range(len(now)):
        memory[c] += share * (now[c] - memory[c])
    memory[-2] += share * ((nearest >= reach) - memory[-2])


@jit
def _combine(
    memory: np.ndarray,
    explained: np.ndarray,
    targets: np.ndarray,
    explanation: np.ndarray,
    combined: np.ndarray,
) -> None:
    """Hand each hypothesis's probability to the labelled faults that it has been seen to stand for."""
    familiar = memory[-2] ** 4
    for h in range(len(explanation)):
        total = explained[-1, h]
        for c in range(len(targets)):
            total += familiar * memory[c] * explained[c, h]
        combined[h] += explanation[h] * explained[-1, h] / total
        for c in range(len(targets)):
            combined[targets[c]] += explanation[h] * familiar * memory[c] * explained[c, h] / total


def learn_examples(
    features: np.ndarray,
    truth: np.ndarray,
    runs: np.ndarray,
    explanations: np.ndarray,
    *,
    labels: list[str],
    order: list[str],
    vague: np.ndarray,
    n_outputs: int,
    estimator: Any,
    seed: int,
    workers: Workers | None,
) -> Examples:
    """Fit to faulty samples that raised an alarm.

    ``explanations`` has the hypotheses' probabilities, by the diagnoses in ``order``. ``vague`` marks those
    that any fault of a component may receive.
    """
    from lumen_id.diagnosis._classifier._classifier import FaultClassifier

    fitted = FaultClassifier(estimator, seed=seed, workers=workers).fit(features, truth, groups=runs)
    classes = fitted.compiled_.classes
    explained = np.array([explanations[truth == name].mean(axis=0) for name in classes])
    explained = np.maximum(explained, np.where(vague, 0.3, 0.002))
    explained[np.arange(len(classes)), [order.index(name) for name in classes]] = 1.0
    explained = np.vstack([explained, np.where(vague, _VAGUE, _SPECIFIC)])

    directions = features[:, :n_outputs]
    chosen = np.linspace(0, len(truth) - 1, min(_PROTOTYPES, len(truth))).astype(int)
    tested = slice(None, None, max(1, len(truth) // 5000))
    cosines = directions[tested] @ directions[chosen].T
    elsewhere = runs[tested, None] != runs[chosen]
    comparable = (elsewhere & (truth[tested, None] == truth[chosen])).any(axis=1)
    nearest = np.where(elsewhere, cosines, -1).max(axis=1)[comparable]
    reach = min(float(np.quantile(nearest, 0.05)), 0.95) if len(nearest) else 0.8
    return Examples(labels, fitted.compiled_, explained, np.ascontiguousarray(directions[chosen]), reach)
