"""The detectors that a diagnoser kept, with their limits, and their part of its file."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np

from lumen_id._files import NewerPartError, Packed, embed, embedded, with_prefix
from lumen_id.diagnosis._detector import Detector, Signals
from lumen_id.diagnosis._detectors._table import DETECTORS
from lumen_id.diagnosis._panel._charts import ChartLimits
from lumen_id.diagnosis._panel._envelope import Envelope

PANEL_FORMAT, _DETECTOR_FORMAT = 2, 1
_ARRAYS = ("signatures", "causes", "cold_start", "scaling", "drifts", "sensitivities")
LOW, HIGH, RATE, FURTHEST = range(4)  # the rows of `Panel.drifts`
# A sensor that is off by this share of its usual reading, and by so many standard deviations, has failed.
_FAILED_SHARE, _FAILED_DEVIATIONS = 0.75, 20.0


def widest_drift(centre: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    return np.maximum(_FAILED_SHARE * np.abs(centre), _FAILED_DEVIATIONS * deviations)


@dataclass(frozen=True, kw_only=True, eq=False)
class Panel:
    """The detectors beside the filter, and the conditions of the healthy data.

    Attributes:
        detectors: By name. There may be none, where the model's filter does better than all.
        signatures: By injected fault and residual, the scaled residual per unit of size.
        causes: For each of those faults, the sensor that is biased, or -1 if the plant itself has moved.
        cold_start: For each of a run's first steps, the score that a start in motion may give.
        scaling: The mean and the standard deviation of each signal.
        drifts: For each sensor that drifts, its lowest and its highest healthy reading, how far it may drift
            in a step, and how far from its mean in all. For the others the range is infinite.
        sensitivities: The most that each residual changes with a standard deviation of the sensors.
    """

    signals: Signals
    envelope: Envelope
    detectors: dict[str, Detector]
    limits: ChartLimits
    signatures: np.ndarray
    causes: np.ndarray
    cold_start: np.ndarray
    scaling: np.ndarray
    drifts: np.ndarray
    sensitivities: np.ndarray

    @property
    def sensors(self) -> np.ndarray:
        """The sensor of each residual, or -1."""
        return np.concatenate([np.empty(0, int), *(d.sensors for d in self.detectors.values())])

    def pack(self) -> Packed:
        header: dict[str, Any] = {"signals": asdict(self.signals), "names": list(self.detectors)}
        header["envelope"], own = self.envelope.pack()
        arrays = {f"envelope_{name}": array for name, array in own.items()}
        arrays |= {name: getattr(self, name) for name in _ARRAYS}
        packed = (
            header,
            arrays | {f"chart_{f.name}": getattr(self.limits, f.name) for f in fields(ChartLimits)},
        )
        for number, detector in enumerate(self.detectors.values()):
            embed(packed, f"detector{number}", _DETECTOR_FORMAT, detector.pack())
        return packed

    @classmethod
    def unpack(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        if newer := [name for name in header["names"] if name not in DETECTORS]:
            raise NewerPartError(f"It has the detector '{newer[0]}', which this one lacks. Upgrade lumen_id.")
        signals = Signals(**header["signals"])
        if "chart_offsets" not in arrays:  # format 1 allowed for neither a run's offsets nor further drift
            furthest = widest_drift(*arrays["scaling"][:, len(signals.inputs) :])
            drifts = np.vstack([arrays["drifts"], np.zeros(len(furthest)), furthest])
            offsets = np.zeros((2, 0, len(arrays["chart_detectors"])))
            arrays = arrays | {"chart_offsets": offsets, "drifts": drifts}
        panel = cls(
            signals=signals,
            envelope=Envelope.unpack(
                header["envelope"], with_prefix(arrays, "envelope_"), len(signals.inputs)
            ),
            detectors={
                name: DETECTORS[name].unpack(
                    *embedded((header, arrays), f"detector{number}", _DETECTOR_FORMAT), signals
                )
                for number, name in enumerate(header["names"])
            },
            limits=ChartLimits(**with_prefix(arrays, "chart_")),
            **{name: arrays[name] for name in _ARRAYS},
        )
        sizes, envelope = [len(detector.sensors) for detector in panel.detectors.values()], panel.envelope
        if not (
            panel.drifts.shape == (4, len(signals.outputs))
            and panel.sensitivities.shape == (sum(sizes),)
            and panel.scaling.shape == (2, len(signals.inputs) + len(signals.outputs))
            and panel.limits.suit(sizes, envelope.n_terms)
            and np.isin(panel.causes, range(-1, len(signals.outputs))).all()
            and panel.signatures.shape == (len(panel.causes), sum(sizes))
        ):
            raise ValueError("its charts do not match its detectors")
        if np.isnan(panel.limits.limits).any():
            raise ValueError("its limits are not numbers, so it would never alarm")
        return panel
