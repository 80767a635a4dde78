"""The gas-generator engine's parameters. Most state its design point, by which the equations are scaled."""

from lumen_id.engine._plant._parameters import EngineParameter

_RANGE = 1.25  # the factor by which a value may differ, either way

# Name, value, unit, origin and meaning. What is published is so for Vulcain 1.
_TABLE = (
    ("chamber_pressure", 100.0, "bar", "published", "Chamber pressure"),
    ("total_flow", 250.0, "kg/s", "published", "Flow through both pumps"),
    ("vacuum_thrust", 1075.0, "kN", "published", "Thrust in vacuum"),
    ("sea_level_thrust", 815.0, "kN", "published", "Thrust at sea level"),
    ("otp_speed", 13500.0, "rpm", "published", "LOX turbopump speed"),
    ("ftp_speed", 34900.0, "rpm", "published", "Hydrogen turbopump speed"),
    ("otp_power", 3300.0, "kW", "published", "LOX turbine power"),
    ("ftp_power", 11900.0, "kW", "published", "Hydrogen turbine power"),
    ("pump_ratio", 5.2, "", "assumed", "LOX over hydrogen, through the pumps"),
    ("gg_ratio", 0.9, "", "assumed", "LOX over hydrogen, into the gas generator"),
    ("gg_flow", 8.5, "kg/s", "assumed", "Flow through the gas generator"),
    ("gg_pressure", 85.0, "bar", "assumed", "Gas generator pressure"),
    ("lox_feed_pressure", 3.5, "bar", "assumed", "LOX pump inlet pressure"),
    ("lh2_feed_pressure", 3.2, "bar", "assumed", "Hydrogen pump inlet pressure"),
    ("lox_pump_pressure", 130.0, "bar", "assumed", "LOX pump outlet pressure"),
    ("lh2_pump_pressure", 155.0, "bar", "assumed", "Hydrogen pump outlet pressure"),
    ("head_droop", 0.2, "", "assumed", "A pump's head at no flow is higher by this share"),
    ("idle_torque", 0.4, "", "assumed", "A pump's share of its torque at no flow"),
    ("dry_friction", 0.01, "", "assumed", "Friction of seals and bearings, as a share of the torque"),
    ("otp_inertia", 0.6, "kg m²", "assumed", "Shaft inertia"),
    ("ftp_inertia", 0.35, "kg m²", "assumed", "Shaft inertia"),
    ("otp_speed_ratio", 0.12, "", "assumed", "Blade speed over spouting speed"),
    ("ftp_speed_ratio", 0.25, "", "assumed", "Blade speed over spouting speed"),
    ("turbine_pressure_ratio", 16.0, "", "assumed", "Of both turbines, once their exhausts are choked"),
    ("otp_gas_share", 0.3, "", "assumed", "The LOX turbine's share of the gas"),
    ("design_opening", 0.6, "", "assumed", "Of VGO, VGH and VGC"),
    ("gg_valve_share", 0.6, "", "assumed", "VGO's and VGH's share of their line's pressure loss"),
    ("main_valve_share", 0.1, "", "assumed", "VCO's and VCH's share of their line's pressure loss"),
    ("vgc_area", 1.5, "", "assumed", "VGC fully open, over the LOX turbine's nozzle"),
    ("warm_share", 0.4, "", "assumed", "Share of the hydrogen line's loss that is in warm gas"),
    ("line_lag", 0.03, "s", "assumed", "A line's inertance times its flow, over its pressure loss"),
    ("dome_mass", 2.0, "kg", "assumed", "LOX that fills the chamber's injector dome"),
    ("dome_drain", 0.3, "s", "assumed", "Time constant in which the dome empties"),
    ("chamber_residence", 0.008, "s", "assumed", "Residence time in the chamber, with vaporisation"),
    ("gg_residence", 0.02, "s", "assumed", "The same in the gas generator and turbine manifolds"),
    ("injection_temperature", 100.0, "K", "assumed", "Hydrogen after the cooling jacket"),
    ("jacket_capacity", 60.0, "kJ/K", "assumed", "Heat capacity of the cooling jacket"),
    ("manifold_loss", 0.06, "", "assumed", "Share of its excess temperature that gas loses to the manifold"),
    ("manifold_lag", 4.0, "s", "assumed", "Time constant in which the manifold warms"),
    ("thermocouple_lag", 0.1, "s", "assumed", "Time constant of t_gg's probe"),
    ("ignition_delay", 0.1, "s", "assumed", "From an igniter's command to its flame"),
    ("igniter_burn", 2.0, "s", "assumed", "How long an igniter burns"),
    ("flame_time", 0.04, "s", "assumed", "Time constant in which a flame spreads or dies"),
    ("starter_flow", 4.0, "kg/s", "assumed", "Gas from the starter's solid charge"),
    ("starter_burn", 0.8, "s", "assumed", "How long it burns at that flow"),
    ("starter_tail", 0.3, "s", "assumed", "How long its flow then takes to end"),
    ("starter_temperature", 1300.0, "K", "assumed", "Of the starter's gas"),
    ("valve_speed", 2.5, "1/s", "assumed", "Speed limit of VGO, VGH and VGC"),
    ("main_valve_speed", 1.5, "1/s", "assumed", "Speed limit of VCO and VCH"),
    ("valve_acceleration", 30.0, "1/s²", "assumed", "Acceleration limit of every valve"),
)

PARAMETERS = {
    name: EngineParameter(value, value / _RANGE, value * _RANGE, unit, origin, text, value)
    for name, value, unit, origin, text in _TABLE
}
