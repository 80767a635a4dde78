"""The runs that a diagnoser learned from, at its own time step, so that it can take in more without the logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr

from lumen_id._files import Packed
from lumen_id.datasets import channel_matrix, make_run
from lumen_id.datasets.internal import HEALTHY, encode_labels
from lumen_id.diagnosis._labels import run_labels
from lumen_id.models import Ports

ARCHIVE_FORMAT = 1
LABEL = "lumen_id_label"  # the channel of a restored run's labels
_MOST_VALUES = 500_000  # 2 MB


@dataclass(frozen=True, eq=False)
class Archive:
    """Runs and their labels.

    Attributes:
        names, lengths: Of the runs, whose ``values`` and label ``codes`` lie end to end.
        values: Less each channel's nominal value, in single precision.
        options: Those of `fit_diagnoser` that a later fit keeps.
    """

    names: list[str]
    lengths: list[int]
    labels: list[str]
    options: dict[str, Any]
    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, runs: Sequence[xr.Dataset], ports: Ports, label: str | None, options: dict[str, Any]) -> Self:
        """If there is too much, it takes the latest runs of each label in turn, and the start of a long one."""
        channels = [*ports.commands, *ports.outputs]
        labels = [run_labels(r, label) if label else np.full(r.sizes["time"], HEALTHY, object) for r in runs]
        room, turns, seen = _MOST_VALUES // len(channels), [], dict[str, int]()
        for own in reversed(labels):
            seen[own[-1]] = seen.get(own[-1], 0) + 1
            turns.append(seen[own[-1]] / (len(runs) if own[-1] == HEALTHY else 1) ** 0.5)
        longest, kept = max(room // min(len(runs), 5), 1), []
        for k in len(runs) - 1 - np.argsort(turns, kind="stable"):
            if (length := min(len(labels[k]), longest)) <= room:
                kept.append((int(k), length))
                room -= length
        kept.sort()
        names, units = [c.name for c in channels], [c.unit for c in channels]
        values = np.concatenate([channel_matrix(runs[k], names, units)[:n] for k, n in kept])
        codes, texts = encode_labels(np.concatenate([labels[k][:n] for k, n in kept]))
        return cls(
            [runs[k].attrs["name"] for k, _ in kept],
            [length for _, length in kept],
            list(texts),
            options,
            (values - [channel.nominal for channel in channels]).astype(np.float32),
            codes.astype(np.int32),
        )

    def runs(self, ports: Ports) -> list[xr.Dataset]:
        channels, cuts = [*ports.commands, *ports.outputs], np.cumsum(self.lengths)[:-1]
        values = self.values + np.array([channel.nominal for channel in channels])
        parts = np.split(values, cuts), np.split(np.array(self.labels)[self.codes], cuts)
        return [
            make_run(
                ports.dt * np.arange(len(own)),
                {c.name: column for c, column in zip(channels, own.T, strict=True)} | {LABEL: labels},
                name=name,
                units={channel.name: channel.unit for channel in channels},
            )
            for name, own, labels in zip(self.names, *parts, strict=True)
        ]

    def pack(self) -> Packed:
        header = {name: getattr(self, name) for name in ("names", "lengths", "labels", "options")}
        return header, {"values": self.values, "codes": self.codes}

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        return cls(**header, values=arrays["values"], codes=arrays["codes"])
