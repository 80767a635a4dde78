"""Naming a fault from labelled examples, together with what the hypotheses say."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lumen_id._compiled import Record, array, jit, variable
from lumen_id._files import Packed, embed, embedded
from lumen_id.diagnosis._classifier._program import CLASSIFIER_FORMAT, CompiledClassifier

EXAMPLES_FORMAT = 1
_LEAST_GAIN = 0.002  # of a new sample in the means
_TRUST_POWER = 4  # of the resemblance, so that a fault which is often unlike the examples gets no label


@dataclass(frozen=True)
class Examples:
    """What labelled faults look like.

    Attributes:
        labels: All that the training data used. The classifier knows those that raised an alarm.
        explained: For each of the classifier's classes, how often the hypotheses gave each diagnosis.
            A last row weighs each diagnosis itself.
        directions: Of the quick residual in the training data.
        reach: The cosine to the nearest of those above which a residual is like the examples.
    """

    labels: list[str]
    classifier: CompiledClassifier
    explained: np.ndarray
    directions: np.ndarray
    reach: float

    def pack(self) -> Packed:
        header = {"labels": self.labels, "reach": self.reach}
        packed = header, {"explained": self.explained, "prototypes": self.directions}
        embed(packed, "classifier", CLASSIFIER_FORMAT, self.classifier.pack())
        return packed

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        classifier = CompiledClassifier.unpack(*embedded((header, arrays), "classifier", CLASSIFIER_FORMAT))
        return cls(header["labels"], classifier, arrays["explained"], arrays["prototypes"], header["reach"])


class Namer(Record):
    """Accumulates the classifier's opinion of one fault."""

    explained: np.ndarray
    directions: np.ndarray
    reach: float
    targets: np.ndarray  # the place of each class among the labels
    now: np.ndarray = array("classes")  # the classifier's probabilities,
    mean: np.ndarray = array("classes")  # and their mean so far
    resemblance: float = variable(0.0)  # the share of the samples that were like some example
    samples: int = variable(0)

    def __init__(self, examples: Examples, labels: list[str]) -> None:
        self._classifier, classes = examples.classifier, examples.classifier.classes
        if examples.explained.shape != (len(classes) + 1, len(labels)):
            raise ValueError("the examples do not match the labels")
        super().__init__(classes=len(classes))
        self.explained, self.directions, self.reach = (
            examples.explained,
            examples.directions,
            float(examples.reach),
        )
        self.targets = np.array([labels.index(name) for name in classes])
        # Load the compiled code now, so that no alarm has to wait for it.
        self.name(np.zeros(len(self._classifier.fill)), np.zeros(len(labels)))
        self.clear()

    def name(self, features: np.ndarray, explanation: np.ndarray) -> np.ndarray:
        """Probabilities by label, from this sample's features and the hypotheses' probabilities."""
        self._classifier.predict_into(features, self.now)
        _name(self, features, explanation, combined := np.zeros(len(explanation)))
        return combined


@jit
def _name(namer: Namer, features: np.ndarray, explanation: np.ndarray, combined: np.ndarray) -> None:
    """Update the means, and hand each hypothesis's probability to the labelled faults that it has stood for."""
    mean, explained, nearest = namer.mean, namer.explained, -1.0
    for k in range(len(namer.directions)):
        cosine = 0.0
        for j in range(namer.directions.shape[1]):
            cosine += namer.directions[k, j] * features[j]
        nearest = max(nearest, cosine)
    namer.samples += 1
    gain = max(1.0 / namer.samples, _LEAST_GAIN)
    for c in range(len(mean)):
        mean[c] += gain * (namer.now[c] - mean[c])
    namer.resemblance += gain * ((nearest >= namer.reach) - namer.resemblance)
    trust = namer.resemblance**_TRUST_POWER
    for h in range(len(explanation)):
        total = itself = explained[len(mean), h]
        for c in range(len(mean)):
            total += trust * mean[c] * explained[c, h]
        combined[h] += explanation[h] * itself / total
        for c in range(len(mean)):
            combined[namer.targets[c]] += explanation[h] * trust * mean[c] * explained[c, h] / total
