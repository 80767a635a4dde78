"""The gas-generator engine's commands, conditions and sensors. All noise levels and lags are assumed."""

from lumen_id.models import Channel, Channels, Ports

DT = 0.04

# A controller commands the first three: the gas generator's LOX and hydrogen, and the LOX turbine's gas.
VALVES = ("vgo", "vgh", "vgc", "vco", "vch")
CONTROL_VALVES = VALVES[:3]
# The sequencer's own commands. To the model they are conditions, since no controller may set them.
SEQUENCED = ("u_vco", "u_vch", "u_igniter_cc", "u_igniter_gg", "u_starter")

# Name, nominal value, and the least and greatest that the equations take.
_CONDITIONS = (
    *((name, 1.0, 0.0, 1.0) for name in SEQUENCED),
    ("late_ignition_cc", 0.0, 0.0, 2.0),  # seconds
    ("late_ignition_gg", 0.0, 0.0, 2.0),
    ("weak_starter", 0.0, 0.0, 1.0),  # lost share of its gas flow
    *((f"slow_{valve}", 0.0, 0.0, 1.0) for valve in VALVES),  # lost share of speed and acceleration
    ("eta_ft", 1.0, 0.0, 2.0),  # factor on the turbine's torque
    ("eta_ot", 1.0, 0.0, 2.0),
    ("eta_cc", 1.0, 0.5, 1.5),  # factor on the chamber's characteristic velocity
    ("feed_lox", 1.0, 0.0, 2.0),  # factor on the pump's inlet pressure
    ("feed_lh2", 1.0, 0.0, 2.0),
    *((f"area_{valve}", 1.0, 0.0, 2.0) for valve in CONTROL_VALVES),  # factor on the valve's flow area
)

# Name, unit, value at 100 bar, noise as a share of the reading, and delay in samples.
_SENSORS = (
    ("p_cc", "bar", 100.0, 0.003, 0),
    ("r_of", "", 5.2, 0.007, 1),
    ("r_gg", "", 0.9, 0.007, 1),
    ("p_gg", "bar", 85.0, 0.003, 0),
    ("t_gg", "K", 880.0, 0.002, 0),
    ("n_otp", "rpm", 13500.0, 0.001, 0),
    ("n_ftp", "rpm", 34900.0, 0.001, 0),
    ("m_lox", "kg/s", 210.0, 0.005, 1),
    ("m_lh2", "kg/s", 40.0, 0.005, 1),
    ("p_lox", "bar", 130.0, 0.003, 0),
    ("p_lh2", "bar", 155.0, 0.003, 0),
    ("t_fuel", "K", 100.0, 0.002, 0),
    ("thrust", "kN", 815.0, 0.005, 0),
    *((f"x_{valve}", "", 0.6, 0.001, 0) for valve in VALVES),
)
RELATIVE_NOISE = tuple(noise for *_, noise, _ in _SENSORS)
NOISE_FLOOR = 0.0005  # of the value at 100 bar: what a sensor shows at any reading
_SPREAD = 0.15  # a typical deviation, as a share of the value at 100 bar

PORTS = Ports(
    dt=DT,
    commands=Channels(
        Channel(name=f"u_{valve}", delay=1, nominal=0.6, scale=0.2, low=0.0, high=1.0)
        for valve in CONTROL_VALVES
    ),
    health=Channels(
        Channel(name=name, nominal=nominal, scale=0.1, low=low, high=high)
        for name, nominal, low, high in _CONDITIONS
    ),
    outputs=Channels(
        Channel(
            name=name,
            unit=unit,
            delay=delay,
            nominal=value,
            scale=_SPREAD * value,
            noise=value * (noise**2 + NOISE_FLOOR**2) ** 0.5,
        )
        for name, unit, value, noise, delay in _SENSORS
    ),
)
