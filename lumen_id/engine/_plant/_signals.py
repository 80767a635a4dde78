"""The engine's valves and outputs, with their units, lags and noise."""

from dataclasses import dataclass

DT = 0.05

VALVES = ("tfv", "tov", "fcv", "xcv", "ocv", "bpv")


def commanded(valves: int) -> tuple[str, ...]:
    """The valves of a task that has so many: DLR's choice of four for its hot fires, or else the first."""
    return (*VALVES[:3], "bpv") if valves == 4 else VALVES[:valves]


@dataclass(frozen=True)
class Signal:
    """An output. ``noise`` is a share of the reading, and ``lag`` names the parameter that delays it."""

    unit: str
    nominal: float
    scale: float
    noise: float = 0.0
    lag: str = ""


# Noise on p_cc, r_of, flows and temperatures is DLR's. The rest is assumed.
SIGNALS = {
    "p_cc": Signal("bar", 50.0, 10.0, 0.003, "pressure_window"),
    "r_of": Signal("", 3.4, 0.35, 0.03, "flow_delay"),
    "m_lox": Signal("kg/s", 4.7, 1.0, 0.005, "flow_delay"),
    "m_lng": Signal("kg/s", 2.5, 0.6, 0.005, "flow_delay"),
    "m_rc": Signal("kg/s", 2.0, 0.5, 0.005, "flow_delay"),
    "t_rc": Signal("K", 430.0, 60.0, 0.001),
    "t_lng": Signal("K", 260.0, 30.0, 0.001),
    "t_turbine": Signal("K", 540.0, 70.0, 0.001),
    "p_rc": Signal("bar", 68.0, 14.0, 0.003),
    "n_otp": Signal("rpm", 20000.0, 2500.0, 0.001),
    "n_ftp": Signal("rpm", 37000.0, 4500.0, 0.001),
    **{f"x_{valve}": Signal("", 0.4, 0.12, 0.002) for valve in VALVES},
    "m_vent": Signal("kg/s", 1.1, 0.3, 0.01, "flow_delay"),
    "momentum_ratio": Signal("", 18.0, 5.0, 0.01, "flow_delay"),
    "coolant_margin": Signal("", 1.15, 0.15, 0.005, "flow_delay"),
    # No sensor reads the rest.
    "m_oxidiser": Signal("kg/s", 4.7, 1.0),
    "m_fuel": Signal("kg/s", 1.4, 0.3),
    "m_fcv": Signal("kg/s", 0.5, 0.15),
    "m_turbines": Signal("kg/s", 0.8, 0.25),
    "p_lox_pump": Signal("bar", 75.0, 18.0),
    "p_lng_pump": Signal("bar", 90.0, 20.0),
    "t_wall": Signal("K", 650.0, 80.0),
    "q_wall": Signal("kW", 2400.0, 400.0),
    "q_nozzle": Signal("kW", 350.0, 60.0),
    "power_otp": Signal("kW", 50.0, 20.0),
    "power_ftp": Signal("kW", 90.0, 35.0),
}
COMPUTED = ("m_vent", "momentum_ratio", "coolant_margin")


def sensor_names(valves: int) -> tuple[str, ...]:
    """What is measured when so many valves are commanded."""
    names = tuple(SIGNALS)
    positions = (f"x_{valve}" for valve in commanded(valves))
    return (*names[: names.index("x_tfv")], *positions, *COMPUTED * (valves > 4))
