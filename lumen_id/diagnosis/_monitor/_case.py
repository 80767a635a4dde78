"""One fault, as the monitor follows it."""

from dataclasses import dataclass, field

import numpy as np

from lumen_id.diagnosis._diagnoser._fault_kinds import FaultKind


@dataclass(eq=False)
class Case:
    """A suspected or confirmed fault. ``explanation`` has the hypotheses' probabilities, by label."""

    explanation: np.ndarray
    onset: int
    hypothesis: int = -1
    kind: FaultKind | None = None  # None if no hypothesis fits
    size: float = np.nan
    sensor: int = -1
    valve: int = -1
    modelled: bool = True  # once it is confirmed, whether the filter allows for it
    disturbed: int = -1  # the sensor that an unknown fault moves most
    factor: int = -1  # once it is confirmed, the health factor that changed
    before: float = np.nan  # and its value before
    error: float = 0.0  # a dropped sensor's smoothed error
    peak: float = 0.0  # the largest such error or change
    gone_for: int = 0  # samples for which it has seemed gone
    departure: float = 0.0  # the largest residual while it was suspected, in healthy standard deviations
    exposure: float = 0.0  # the most that the commands have exposed it
    withdrawn: bool = False  # whether its sensor turned out to be read at a lower rate
    name: str = ""  # if it is none of the labels
    named: np.ndarray | None = None  # the probabilities once the labelled examples have had their say
    evidence: dict[str, float] = field(default_factory=dict)

    @property
    def probabilities(self) -> np.ndarray:
        return self.explanation if self.named is None else self.named

    @property
    def mode(self) -> str:
        return self.kind.mode if self.kind else ""

    @property
    def holds(self) -> bool:
        """Whether it holds its valve still."""
        return self.kind is not None and self.kind.holds
