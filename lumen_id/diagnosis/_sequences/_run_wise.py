"""The run-wise model of a diagnoser: a family, the points at which a run is judged, and the names of its faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lumen_id._files import Packed, embed, embedded
from lumen_id.datasets.internal import HEALTHY
from lumen_id.diagnosis._sequences._family import Comparison, Family
from lumen_id.diagnosis._sequences._fitting import fit_family, repeat_one_sequence
from lumen_id.diagnosis._sequences._limits import FEWEST_RUNS, RUN_RATE
from lumen_id.diagnosis._sequences._naming import Namer
from lumen_id.diagnosis._sequences._samples import Samples
from lumen_id.diagnosis._sequences._statistics import Group

RUN_WISE_FORMAT = 1
_PLAIN = ("columns", "commands", "rate", "weakest", "strongest", "leads")  # the fields that JSON holds
_WEAK = 0.25  # the quantile of the labelled faults' scores
_MOST_NAMERS = 6
_ACCURATE = 0.7  # of the held-out runs of each label, on average, must be named rightly for the model to lead


@dataclass(frozen=True)
class RunWise:
    """Attributes:
    columns: Those of a monitor's inputs and outputs that it compares. The first are ``commands``.
    rate: The share of healthy runs that it may accuse.
    namers: By the number of segments that a run must have completed.
    weakest, strongest: The scores of a weak labelled fault, and of the strongest.
    leads: Whether it alone judges a run that follows the sequence, apart from signals that fail.
    """

    family: Family
    columns: list[int]
    commands: int
    rate: float
    namers: dict[int, Namer]
    weakest: float
    strongest: float
    leads: bool

    @classmethod
    def fit(
        cls,
        runs: Sequence[Samples],
        labels: Sequence[str],
        columns: list[int],
        commands: int,
        *,
        lead: int | None,
        rate: float,
        whole: bool,
        seed: int,
    ) -> Self | None:
        """None unless the healthy runs repeat one sequence. ``whole`` says that each label spans its whole run."""
        healthy = [run for run, label in zip(runs, labels, strict=True) if label == HEALTHY]
        if len(healthy) < FEWEST_RUNS or not repeat_one_sequence(healthy, commands, lead):
            return None
        rate = min(rate, RUN_RATE)
        family, _, held_out = fit_family(healthy, commands, lead, rate)
        if not family.repeats:
            return None
        faulty = [
            (family.compare(run), label) for run, label in zip(runs, labels, strict=True) if label != HEALTHY
        ]
        if not faulty:
            return cls(family, columns, commands, rate, {}, 0.0, 0.0, False)
        names, windows = list(dict.fromkeys([HEALTHY, *labels])), family.windows
        codes = np.array([0] * len(held_out) + [names.index(label) for _, label in faulty])
        table = np.array([*held_out, *(comparison.statistics for comparison, _ in faulty)], np.float32)
        by_window = np.array([family.scores(own).max(axis=1) for own in table])
        # A classifier for each point at which more of the faults have begun to show, and for the end.
        points = np.array(family.timeline.checkpoints)
        scores = np.array([by_window[:, windows.segment < point].max(axis=1) for point in points])
        shown = (scores[:, codes > 0] > 1).sum(axis=1)
        chosen = np.flatnonzero(np.diff(shown[:-1], prepend=0) > 0)[: _MOST_NAMERS - 1]
        namers = {}
        for k in [*chosen, len(points) - 1]:
            usable = np.repeat((windows.segment < points[k]) & (windows.group != Group.LARGE), table.shape[2])
            namers[int(points[k])] = Namer.fit(
                table.reshape(len(table), -1), usable, codes, scores[k], names, seed
            )
        leads = whole and namers[points[-1]].accuracy >= _ACCURATE
        weakest, strongest = np.quantile(scores[-1, codes > 0], [_WEAK, 1]).tolist()
        return cls(family, columns, commands, rate, namers, weakest, strongest, leads)

    @property
    def labels(self) -> list[str]:
        return next((namer.classifier.classes for namer in self.namers.values()), [])

    def compare(self, run: Samples, completed: int) -> Comparison:
        """With the statistics of the first ``completed`` segments only."""
        comparison, seen = self.family.compare(run), (self.family.windows.segment < completed)[:, None]
        gross = comparison.gross * seen[: len(comparison.gross)]
        return comparison._replace(statistics=comparison.statistics * seen, gross=gross)

    def pack(self) -> Packed:
        plain = {name: getattr(self, name) for name in _PLAIN}
        packed: Packed = plain | {"points": list(self.namers)}, {}
        embed(packed, "family", RUN_WISE_FORMAT, self.family.pack())
        for point, namer in self.namers.items():
            embed(packed, f"namer{point}", RUN_WISE_FORMAT, namer.pack())
        return packed

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        def part(name: str) -> Packed:
            return embedded((header, arrays), name, RUN_WISE_FORMAT)

        family = Family.unpack(*part("family"))
        namers = {point: Namer.unpack(*part(f"namer{point}")) for point in header["points"]}
        shape = len(family.windows.test), len(header["columns"])
        if family.centre.shape != shape or any(
            n.columns.max() >= family.centre.size for n in namers.values()
        ):
            raise ValueError("its run-wise model does not match its sequence")
        plain = {name: header[name] for name in _PLAIN}
        return cls(family=family, namers=namers, **plain)
