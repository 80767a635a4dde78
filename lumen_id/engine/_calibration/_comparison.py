"""Our engine's figures beside DLR's, as the tables of the model card."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lumen_id.engine._calibration import _published as published
from lumen_id.engine._plant._envelopes import OPENINGS_AT_40_BAR
from lumen_id.engine._plant._parameters import CALIBRATION


@dataclass(frozen=True)
class Figure:
    """One published figure and ours. ``tolerance`` is None where the calibration promises none."""

    test: str
    quantity: str
    published: float
    ours: float
    tolerance: float | None = None

    @property
    def met(self) -> bool | None:
        return None if self.tolerance is None else bool(abs(self.ours - self.published) <= self.tolerance)


def compare_with_published(calibration: Mapping[str, Any] | None = None) -> list[Figure]:
    """Repeat DLR's tests on the shipped engine, or on a result of `calibrate`."""
    calibration = calibration or CALIBRATION
    engine = published.bench_engine(calibration["parameters"])
    figures = []
    for test, openings, point in (
        ("40 bar point", OPENINGS_AT_40_BAR, published.POINT_40_BAR),
        ("60 bar point", calibration["cooling_point"], published.POINT_60_BAR),
    ):
        values = published.at_rest(engine, openings)
        figures += [
            Figure(test, name, value, values[name], max(0.01 * value, 0.05)) for name, value in point.items()
        ]
    responses = published.step_responses(engine)
    for valve, gains in published.STATIC_GAINS.items():
        for name, gain in gains.items():
            ours = responses[valve][name].gain
            figures.append(
                Figure(f"{valve.upper()} static gain", name, gain, ours, published.gain_tolerance(gain))
            )
    pressure, overshoot = responses["tfv"]["p_cc"], 100 * published.TFV_OVERSHOOT
    figures += [
        Figure("TFV peak", "p_cc", published.TFV_PEAK, pressure.peak, 0.1 * published.TFV_PEAK),
        Figure("TFV overshoot, %", "p_cc", overshoot, 100 * pressure.overshoot, 0.1 * overshoot),
    ]
    for valve, times in published.SETTLING_TIMES.items():
        for name, time in times.items():
            tolerance = published.settling_tolerance(time) if valve in published.STATIC_GAINS else None
            ours = responses[valve][name].settling_time
            figures.append(Figure(f"{valve.upper()} settling, s", name, time, ours, tolerance))
    return figures
