"""What a detector is: a causal generator of residuals, learned from healthy runs.

The race in `fit_diagnoser` does the rest for each row of `DETECTORS`. It fits the detector once for each fold and
once on all runs, scales its held-out residuals, sets the limits of their control charts, and keeps it if it is
the best at finding some injected fault. The charts' averages are also the features for labelled faults.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lumen_id._files import Packed


@dataclass(frozen=True)
class Signals:
    """The columns of a run's array: ``inputs`` and then ``outputs``, every ``dt`` seconds. NaN means missing."""

    inputs: list[str]
    outputs: list[str]
    dt: float


class Stream(ABC):
    """A detector's state in one run. It can be pickled."""

    @abstractmethod
    def reset(self) -> None:
        """Start a new run."""

    @abstractmethod
    def advance(self, rows: np.ndarray) -> np.ndarray:
        """Take in the next samples, one or many, and return samples by residuals.

        A residual has any unit, and is near 0 on a healthy plant. NaN means that there is nothing new to test.
        """

    @abstractmethod
    def compared(self, residual: int) -> tuple[float, float]:
        """What was measured and what was expected for the last value of a sensor's residual, in its unit."""


class Detector(ABC):
    """A fitted generator of residuals.

    Attributes:
        sensors: For each residual, the number of the output that it tests, or -1 if it mixes several.
    """

    sensors: np.ndarray

    @classmethod
    @abstractmethod
    def fit(cls, runs: Sequence[np.ndarray], signals: Signals, seed: int) -> Self | None:
        """Learn from healthy runs, or return None if the method does not suit them.

        For the same ``signals``, every fit must give the same `sensors`.
        """

    @abstractmethod
    def stream(self) -> Stream:
        """A state at the start of a run."""

    @abstractmethod
    def pack(self) -> Packed:
        """JSON values and arrays; `unpack` undoes it."""

    @classmethod
    @abstractmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray], signals: Signals) -> Self:
        """Raise ValueError if the arrays do not fit the ``signals``."""

    def residuals(self, runs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Those of whole runs."""
        stream, found = self.stream(), []
        for run in runs:
            stream.reset()
            found.append(stream.advance(run))
        return found
