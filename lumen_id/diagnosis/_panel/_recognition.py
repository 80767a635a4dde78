"""A plain classifier of labelled faults on the panel's features. It names an alarm, and may raise one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lumen_id._files import Packed, embed, embedded
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._classifier._program import CLASSIFIER_FORMAT, CompiledClassifier

RECOGNISER_FORMAT = 1
_ARRAYS = ("columns", "detects", "directions", "blamed")
_UNTRUSTED, _OWN_NAME = (
    0.15,
    0.04,
)  # the weights of a label without the classifier, and of a sensor's own name
_LEAST = 1e-12  # a probability


def log_odds(probabilities: np.ndarray, among: np.ndarray) -> np.ndarray:
    """That the class is ``among`` these."""
    return np.log((probabilities @ among + _LEAST) / (probabilities @ ~among + _LEAST))


@dataclass(frozen=True, kw_only=True, eq=False)
class Recogniser:
    """What the plain classifier learned.

    Attributes:
        columns: The features that ``classifier`` takes. One of its classes is ``healthy``.
        detects, threshold: The classes that it raises an alarm for, and the log odds from which it does.
        directions, reach: Examples of the charts' averages, and the cosine above which a sample is like one.
        blamed: By class and sensor, how much of its examples' alarms the panel blamed on that sensor.
        leads: Whether it named held-out runs better than the classifier on the filter's residuals.
        method: Its estimator and features, in words.
    """

    classifier: CompiledClassifier
    columns: np.ndarray
    detects: np.ndarray
    threshold: float
    directions: np.ndarray
    reach: float
    blamed: np.ndarray
    leads: bool
    method: str

    @property
    def labels(self) -> list[str]:
        return [name for name in self.classifier.classes if name != HEALTHY]

    def resembles(self, features: np.ndarray) -> bool:
        direction = features[: self.directions.shape[1]].astype(self.directions.dtype)
        return bool((self.directions @ direction).max(initial=-1) >= self.reach)

    def share_out(
        self, classes: np.ndarray, trust: float, blame: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities of its classes, and those that stay with each sensor and last with any other fault.

        ``classes`` is the classifier's opinion, and ``trust`` how far the fault resembles the examples. A sensor's
        ``blame`` goes to the labels that it has stood for, whatever the fault's size and sign.
        """
        trusted, untrusted = trust * classes, 1 - trust + _LEAST
        claims = trusted + _UNTRUSTED
        by_sensor, other = (
            blame[:-1] / (claims @ self.blamed + _OWN_NAME),
            blame[-1] / (trusted.sum() + untrusted),
        )
        claimed = claims * (self.blamed @ by_sensor) + trusted * other
        return claimed, np.concatenate((_OWN_NAME * by_sensor, (untrusted * other,)))

    def pack(self) -> Packed:
        header = {name: getattr(self, name) for name in ("threshold", "reach", "leads", "method")}
        packed = header, {name: getattr(self, name).astype(np.float32) for name in _ARRAYS}
        embed(packed, "classifier", CLASSIFIER_FORMAT, self.classifier.pack())
        return packed

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        return cls(
            classifier=CompiledClassifier.unpack(
                *embedded((header, arrays), "classifier", CLASSIFIER_FORMAT)
            ),
            columns=arrays["columns"].astype(int),
            blamed=arrays["blamed"],
            detects=arrays["detects"] > 0,
            directions=arrays["directions"],
            **{name: header[name] for name in ("threshold", "reach", "leads", "method")},
        )
