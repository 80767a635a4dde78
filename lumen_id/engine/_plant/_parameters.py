"""The engine's parameters: their values, bounds and origins."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from lumen_id._errors import LumenError, check_choice

CALIBRATION_FILE = Path(__file__).parents[1] / "data" / "calibration.json"
CALIBRATION: dict[str, Any] = json.loads(CALIBRATION_FILE.read_text("utf-8"))


@dataclass(frozen=True)
class EngineParameter:
    """One number of the physical model.

    Attributes:
        value: What the nominal engine uses.
        low, high: The bounds for any fit.
        origin: ``published``, ``fitted`` to published figures, or ``assumed``.
        guess: Where the calibration starts from.
    """

    value: float
    low: float
    high: float
    unit: str
    origin: str
    description: str
    guess: float


# Name, starting value, bounds, unit, origin and meaning. Areas are effective: discharge coefficient included.
_TABLE = (
    ("lox_feed_pressure", 6.0, 3.0, 12.0, "bar", "assumed", "LOX pump inlet pressure"),
    ("lng_feed_pressure", 6.0, 3.0, 12.0, "bar", "assumed", "LNG pump inlet pressure"),
    ("lng_feed_temperature", 114.0, 105.0, 125.0, "K", "assumed", "LNG pump inlet temperature"),
    ("otp_head", 0.16, 0.08, 0.4, "bar/krpm²", "fitted", "LOX pump head at no flow"),
    ("otp_slope", 0.1, 0.02, 0.4, "bar s/(krpm kg)", "fitted", "Fall of that head with flow"),
    ("otp_drag", 1.1, 0.2, 5.0, "W/krpm³", "fitted", "Disc and bearing friction"),
    ("otp_efficiency", 0.85, 0.6, 1.0, "", "assumed", "LOX pump efficiency before slope and drag"),
    ("otp_inertia", 4.7, 0.5, 15.0, "g m²", "fitted", "Shaft inertia"),
    ("otp_radius", 0.08, 0.03, 0.13, "m", "fitted", "Turbine blade radius"),
    ("otp_drive", 0.74, 0.4, 2.0, "", "fitted", "Turbine torque coefficient"),
    ("otp_nozzle_area", 80.0, 30.0, 120.0, "mm²", "fitted", "Turbine nozzle throat"),
    ("ftp_head", 0.065, 0.03, 0.15, "bar/krpm²", "fitted", "LNG pump head at no flow"),
    ("ftp_slope", 0.07, 0.02, 0.4, "bar s/(krpm kg)", "fitted", "Fall of that head with flow"),
    ("ftp_drag", 0.32, 0.05, 1.5, "W/krpm³", "fitted", "Disc and bearing friction"),
    ("ftp_efficiency", 0.85, 0.6, 1.0, "", "assumed", "LNG pump efficiency before slope and drag"),
    ("ftp_inertia", 9.5, 0.5, 20.0, "g m²", "fitted", "Shaft inertia"),
    ("ftp_radius", 0.065, 0.03, 0.11, "m", "fitted", "Turbine blade radius"),
    ("ftp_drive", 1.0, 0.4, 2.0, "", "fitted", "Turbine torque coefficient"),
    ("ftp_nozzle_area", 110.0, 50.0, 180.0, "mm²", "fitted", "Turbine nozzle throat"),
    (
        "admission_loss",
        0.5,
        0.0,
        1.0,
        "",
        "assumed",
        "Share of turbine torque lost per blocked share of nozzle",
    ),
    ("tfv_area", 187.0, 60.0, 500.0, "mm²", "fitted", "TFV, fully open"),
    ("tfv_curve", 0.3, -0.8, 0.8, "", "fitted", "Quadratic share of TFV's area against opening"),
    ("tov_area", 225.0, 60.0, 400.0, "mm²", "fitted", "TOV, fully open"),
    ("tov_curve", -0.1, -0.8, 0.8, "", "fitted", "Quadratic share of TOV's area against opening"),
    ("fcv_area", 28.0, 12.0, 80.0, "mm²", "fitted", "FCV, fully open"),
    ("xcv_area", 253.0, 100.0, 800.0, "mm²", "fitted", "XCV, fully open"),
    ("ocv_area", 125.0, 80.0, 180.0, "mm²", "published", "OCV, fully open: 0.5 bar/(kg/s)² at 75 %"),
    ("bpv_area", 53.0, 20.0, 140.0, "mm²", "fitted", "BPV, fully open"),
    ("lox_injector_area", 87.0, 70.0, 180.0, "mm²", "fitted", "LOX injector"),
    ("fuel_injector_area", 155.0, 120.0, 320.0, "mm²", "fitted", "Fuel injector"),
    ("injector_area_ratio", 3.2, 1.5, 4.0, "", "assumed", "LOX over fuel exit area; sets the momentum ratio"),
    ("chamber_gain", 8.25, 7.4, 9.0, "bar s/kg", "fitted", "Peak c* over throat area"),
    ("best_ratio", 2.55, 2.0, 3.0, "", "fitted", "Mixture ratio of peak c*"),
    ("ratio_loss", 0.38, 0.15, 0.5, "", "fitted", "Fall of c* away from that ratio"),
    ("chamber_lag", 0.05, 0.04, 0.1, "s", "assumed", "Lag of chamber and feed lines"),
    ("channel_area", 130.0, 80.0, 220.0, "mm²", "fitted", "Cooling channels, as one orifice"),
    ("channel_gas_share", 0.6, 0.1, 0.9, "", "fitted", "Weight of the outlet density in their loss"),
    ("manifold_capacity", 4.5, 4.0, 20.0, "g/bar", "fitted", "Mass stored in the warm manifold"),
    ("wall_heat_flow", 2030.0, 1500.0, 2800.0, "kW", "fitted", "Heat into a 700 K wall at the 40 bar point"),
    ("heat_by_injection", 0.57, 0.0, 0.9, "", "fitted", "Its elasticity to injection temperature"),
    ("heat_by_ratio", -0.65, -1.2, 1.2, "", "fitted", "Its slope with the oxidiser mass fraction"),
    ("wall_conductance", 9.0, 4.0, 25.0, "kW/K", "fitted", "Hot wall to coolant, at 1.6 kg/s"),
    ("wall_capacity", 3.5, 2.0, 40.0, "kJ/K", "fitted", "Heat capacity of the hot wall"),
    ("jacket_conductance", 8.0, 0.5, 25.0, "kW/K", "fitted", "Jacket and pipes to coolant, at 1.6 kg/s"),
    ("jacket_capacity", 20.0, 2.0, 80.0, "kJ/K", "fitted", "Heat capacity of jacket and pipes"),
    ("coolant_mass", 1.0, 0.7, 3.0, "kg", "assumed", "Heat storage of the channels, as a mass of coolant"),
    ("nozzle_heat_flow", 310.0, 100.0, 500.0, "kW", "fitted", "Nozzle-extension heat at 40 bar and 600 K"),
    ("nozzle_mass", 0.8, 0.5, 10.0, "kg", "fitted", "Its heat storage, as a mass of methane"),
    ("mixer_mass", 1.35, 0.3, 10.0, "kg", "fitted", "The mixer's heat storage, as a mass of methane"),
    ("valve_speed", 2.5, 1.0, 5.0, "1/s", "assumed", "Speed limit; a full stroke takes under 0.5 s"),
    ("valve_acceleration", 30.0, 10.0, 100.0, "1/s²", "assumed", "Acceleration limit"),
    ("dead_time", 0.05, 0.0, 0.2, "s", "published", "Valve dead time, within DLR's 0.03 to 0.08 s"),
    ("pressure_window", 0.1, 0.0, 0.3, "s", "published", "Moving average of p_cc, within 0.05 to 0.15 s"),
    ("flow_delay", 0.2, 0.0, 0.5, "s", "published", "Flow-meter delay, within 0.10 to 0.25 s"),
)

PARAMETERS = {
    name: EngineParameter(CALIBRATION["parameters"].get(name, guess), low, high, unit, origin, text, guess)
    for name, guess, low, high, unit, origin, text in _TABLE
}


def check_parameters(values: Mapping[str, float], known: Mapping[str, EngineParameter]) -> None:
    """Refuse an unknown name, and a value that is far beyond its bounds."""
    for name, value in values.items():
        check_choice("engine parameter", name, known)
        low, high = known[name].low, known[name].high
        if not (issubclass(type(value), Real) and low - 0.25 * abs(low) <= value <= high + 0.25 * abs(high)):
            raise LumenError(f"Engine parameter '{name}' is {value}. Keep it from {low:g} to {high:g}.")
