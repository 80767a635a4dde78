"""DLR's published figures for LUMEN, and the same figures measured on our engine.

They come from Dresia 2025 (DLR-FB-2025-16, tables 4.6 and 4.7) and Haemisch et al. 2020 (SP2020_00068),
both seen second-hand.
"""

from dataclasses import dataclass

import numpy as np

from lumen_id.engine._plant._engine import Engine
from lumen_id.engine._plant._envelopes import OPENINGS_AT_40_BAR
from lumen_id.engine._plant._signals import DT, SIGNALS, VALVES

POINT_40_BAR = {
    **{"p_cc": 40.0, "r_of": 3.4, "m_lox": 3.8, "m_lng": 2.0, "m_rc": 1.6},
    **{"t_rc": 473.0, "t_lng": 280.0},
}
POINT_60_BAR = {"p_cc": 60.0, "r_of": 3.4, "m_rc": 2.35, "p_rc": 68.4, "t_rc": 408.6, "channel_loss": 23.7}

STEP = 0.1
STATIC_GAINS = {
    "tfv": {
        "p_cc": 3.7,
        "r_of": -0.6,
        "m_lng": 0.6,
        "m_lox": 0.1,
        "m_rc": 0.6,
        "t_rc": -109.8,
        "t_lng": -47.8,
    },
    "tov": {"p_cc": 2.7, "r_of": 0.9, "m_lng": 0.0, "m_lox": 0.6, "m_rc": 0.0, "t_rc": 12.3},
}
TFV_PEAK = 6.5
TFV_OVERSHOOT = TFV_PEAK / STATIC_GAINS["tfv"]["p_cc"] - 1

# Into a band of 2 % of the final value. Where an output is left out, DLR found no response.
BAND = 0.02
SETTLING_TIMES = {
    "tfv": {"m_lng": 15.5, "m_lox": 19.5, "m_rc": 14.9, "p_cc": 19.3, "r_of": 5.4, "t_lng": 23.8},
    "tov": {"m_lng": 0.5, "m_lox": 0.5, "m_rc": 0.5, "p_cc": 0.4, "r_of": 0.6},
    "fcv": {"m_lox": 3.4, "m_rc": 0.5, "p_cc": 1.5, "r_of": 4.4, "t_lng": 10.0},
    "bpv": {"m_lng": 1.4, "m_lox": 7.4, "m_rc": 1.2, "p_cc": 4.7, "r_of": 3.6, "t_lng": 18.9},
    "ocv": {"m_lox": 0.3, "p_cc": 0.3, "r_of": 0.2, "t_lng": 4.7},
    "xcv": {"m_lng": 0.6, "m_lox": 0.4, "m_rc": 0.6, "p_cc": 0.5, "r_of": 0.6, "t_lng": 3.1},
}


def gain_tolerance(published: float) -> float:
    """10 %, or the rounding of the published figure."""
    return max(0.1 * abs(published), 0.05)


def settling_tolerance(published: float) -> float:
    """20 %, or three samples."""
    return max(0.2 * published, 0.15)


def bench_engine(parameters: dict[str, float] | None = None) -> Engine:
    """An engine with six valves and every signal, read without sensor delays."""
    instant = {"pressure_window": 0.0, "flow_delay": 0.0}
    return Engine((parameters or {}) | instant, valves=6, health=(), outputs=tuple(SIGNALS))


def at_rest(engine: Engine, openings: tuple[float, ...]) -> dict[str, float]:
    """Every signal of a `bench_engine` at rest, and the pressure loss of the cooling channels."""
    values = dict(zip(SIGNALS, engine.equilibrium(openings).outputs.tolist(), strict=True))
    return values | {"channel_loss": values["p_lng_pump"] - values["p_rc"]}


@dataclass(frozen=True)
class StepResponse:
    """One output after a step on one valve, from the 40 bar point."""

    values: np.ndarray
    final: float

    @property
    def gain(self) -> float:
        return self.final - self.values[0]

    @property
    def peak(self) -> float:
        return self.values.max() - self.values[0]

    @property
    def overshoot(self) -> float:
        return self.peak / self.gain - 1

    @property
    def remaining(self) -> np.ndarray:
        """At each sample, the largest error that is still to come, as a share of the final value."""
        return np.maximum.accumulate(np.abs(self.values / self.final - 1)[::-1])[::-1]

    @property
    def settling_time(self) -> float:
        return float(np.interp(-BAND, -self.remaining, DT * np.arange(len(self.values))))


def step_responses(engine: Engine, duration: float = 60.0) -> dict[str, dict[str, StepResponse]]:
    """DLR's step tests on a `bench_engine`, by valve and output."""
    start = engine.rest_state(OPENINGS_AT_40_BAR)
    responses = {}
    for valve, openings in zip(VALVES, OPENINGS_AT_40_BAR + STEP * np.eye(len(VALVES)), strict=True):
        series = engine.simulate(np.tile(openings, (round(duration / DT), 1)), start)
        final = at_rest(engine, openings)
        responses[valve] = {name: StepResponse(series[:, j], final[name]) for j, name in enumerate(SIGNALS)}
    return responses
