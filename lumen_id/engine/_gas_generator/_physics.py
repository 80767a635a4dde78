"""The gas-generator engine's equations, compiled. docs/gas-generator.md describes them.

Units are bar, kg/s, K, kJ/kg and seconds. Shaft speeds, and the flows of pump and turbine maps, are shares of
their design values. The functions take pointers: to the parameters, and to one scratch array.
"""

from typing import Any

import numpy as np

from lumen_id._compiled import inline, jit
from lumen_id.engine._gas_generator._parameters import PARAMETERS
from lumen_id.engine._gas_generator._signals import CONTROL_VALVES, DT, PORTS, VALVES
from lumen_id.engine._plant._components import (
    differences,
    line_flow,
    places,
    power_08,
    turbine_area,
    valve_travel,
)
from lumen_id.models import StepFunction

AMBIENT_PRESSURE, AMBIENT_TEMPERATURE = 1.0, 288.0
_SPENT = 10.0  # seconds after which the clock of an igniter or the starter stops

# Name, value at rest, and about the value at 100 bar.
STATES = (
    ("n_otp", 0.0, 1.0),
    ("n_ftp", 0.0, 1.0),
    ("m_oc", 0.0, 205.0),  # the four lines' flows: LOX and hydrogen, to chamber and gas generator
    ("m_hc", 0.0, 36.0),
    ("m_og", 0.0, 4.0),
    ("m_hg", 0.0, 4.5),
    ("dome", 0.0, 1.0),  # its filled share
    ("lox_cc", 0.0, 1.6),  # kg in the chamber and in the gas generator, burnt or not
    ("lh2_cc", 0.0, 0.29),
    ("lox_gg", 0.0, 0.08),
    ("lh2_gg", 0.0, 0.09),
    ("starter_gas", 0.0, 0.0),
    ("flame_cc", 0.0, 1.0),  # the share that burns, of what could
    ("flame_gg", 0.0, 1.0),
    ("t_fuel", AMBIENT_TEMPERATURE, 100.0),
    ("t_manifold", AMBIENT_TEMPERATURE, 880.0),
    ("t_gg", AMBIENT_TEMPERATURE, 880.0),
    ("clock_cc", 0.0, _SPENT),  # seconds since each charge was fired
    ("clock_gg", 0.0, _SPENT),
    ("clock_starter", 0.0, _SPENT),
    *((f"x_{valve}", 0.0, 0.6 if valve in CONTROL_VALVES else 1.0) for valve in VALVES),
    *((f"v_{valve}", 0.0, 0.0) for valve in VALVES),
)

# The scratch array starts with a copy of the step's argument, and goes on with what the design point implies.
N, N_VALVES, N_CONTROL = len(STATES), len(VALVES), len(CONTROL_VALVES)
P = places(PARAMETERS, 0)
X = places((name for name, _, _ in STATES), 0)
C = places(PORTS.inputs.names, N)
D = places(("m_oc", "m_hc", "m_og", "m_hg", "rt_cc", "rt_gg", "t_cc", "otp_inlet", "spouting"), C[-1] + 1)
Y = places(PORTS.outputs.names, 0)
ARGUMENTS, RESULTS, MOVED = C[-1] + 1, N + len(Y), D[-1] + 1
WORK_SIZE = MOVED + RESULTS

# Hydrogen and oxygen. Heats are per kg of the propellant named, and specific heats are those at 298 K.
_REFERENCE, _COLDEST = 298.0, 40.0
_HEAT_OF_OXYGEN, _STOICHIOMETRIC = 15_110.0, 7.94
_WARMING_LH2, _WARMING_LOX = 3900.0, 400.0  # from the liquid to 298 K
_CP_HYDROGEN, _CP_STEAM, _CP_OXYGEN = 14.3, 1.86, 0.92
_R_HYDROGEN, _R_OXYGEN, _R_STARTER = 4.124, 0.260, 0.42  # the last is assumed
_CP_DOUBLING = 5500.0  # K above 298 at which the mean specific heat, dissociation included, has doubled
_EXPANSION = 0.275  # R over cp of the turbines' gas
_PUMPED_LH2 = 35.0  # K

_TRACE = 1e-9  # kg, or kg/s, in a ratio that would be 0 / 0 at rest
_FLAMMABLE = 2e-3  # the share of its design mass of each propellant at which a flame is half sustained
_SPREADING = 3.0  # how much faster a flame lights the rest than an igniter does
_IGNITER_RISE, _STARTER_RISE = 0.02, 0.08  # seconds
_STICTION = 0.01  # the share of the design speed below which dry friction fades
_METER_FLOOR = 0.01  # the share of its design flow of hydrogen below which a mixture ratio fades to 0
_LOWEST_EXIT_PRESSURE = 0.6  # share of the design pressure below which the jet separates from the nozzle


@inline
def _ramp(time: float, length: float) -> float:
    return min(max(time / length, 0.0), 1.0)


@inline
def _burn(lox: float, lh2: float, flame: float) -> tuple[float, float]:
    """The temperature and gas constant of a mixture, by its energy balance. Unburnt LOX stays liquid."""
    oxygen, hydrogen = lox / (lox + lh2 + _TRACE), (lh2 + _TRACE) / (lox + lh2 + _TRACE)
    burnt = flame * min(oxygen, _STOICHIOMETRIC * hydrogen)
    heat = _HEAT_OF_OXYGEN * burnt - _WARMING_LH2 * hydrogen - _WARMING_LOX * oxygen
    used = burnt / _STOICHIOMETRIC
    rise = heat / (
        _CP_HYDROGEN * (hydrogen - used) + _CP_STEAM * (burnt + used) + _CP_OXYGEN * (oxygen - burnt)
    )
    rise = 2.0 * rise / (1.0 + np.sqrt(1.0 + 4.0 * rise / _CP_DOUBLING))
    # Steam has as many moles as the hydrogen that it came from.
    return max(_REFERENCE + rise, _COLDEST), _R_HYDROGEN * hydrogen + _R_OXYGEN * (flame * oxygen - burnt)


@inline
def _absolute(pressure: float) -> float:
    """A chamber's pressure, from that of its propellants. When they run out, air takes their place."""
    return np.sqrt(pressure * pressure + AMBIENT_PRESSURE**2)


@inline
def _spouting(param: Any, pressure: float, rt: float) -> float:
    """Proportional to the speed of gas that has expanded through a turbine's nozzle."""
    ratio = min(pressure / AMBIENT_PRESSURE, param[P.turbine_pressure_ratio])
    return np.sqrt(rt * (1.0 - ratio**-_EXPANSION) + _TRACE)


@jit
def _design(param: Any, work: Any) -> None:
    """Write what follows from the design point."""
    lh2 = param[P.total_flow] / (1.0 + param[P.pump_ratio])
    work[D.m_hg] = param[P.gg_flow] / (1.0 + param[P.gg_ratio])
    work[D.m_og] = param[P.gg_flow] - work[D.m_hg]
    work[D.m_hc], work[D.m_oc] = lh2 - work[D.m_hg], param[P.total_flow] - lh2 - work[D.m_og]
    work[D.t_cc], constant = _burn(work[D.m_oc], work[D.m_hc], 1.0)
    work[D.rt_cc] = constant * work[D.t_cc]
    temperature, constant = _burn(work[D.m_og], work[D.m_hg], 1.0)
    work[D.rt_gg] = constant * temperature
    work[D.otp_inlet] = turbine_area(param[P.vgc_area], 0.0, param[P.design_opening], 1.0)
    work[D.spouting] = _spouting(param, param[P.gg_pressure], work[D.rt_gg])


@inline
def _chamber(param: Any, work: Any) -> tuple[float, float, float]:
    """Its pressure, its temperature, and the share of its contents that leaves per second."""
    temperature, constant = _burn(work[X.lox_cc], work[X.lh2_cc], work[X.flame_cc])
    energy = constant * temperature * work[C.eta_cc] ** 2 / work[D.rt_cc]
    full = param[P.chamber_residence] * (work[D.m_oc] + work[D.m_hc])
    pressure = param[P.chamber_pressure] * energy * (work[X.lox_cc] + work[X.lh2_cc]) / full
    return _absolute(pressure), temperature, np.sqrt(energy) / param[P.chamber_residence]


@inline
def _gas_generator(param: Any, work: Any) -> tuple[float, float, float]:
    """Its pressure, and the temperature and ``R T`` of its gas, mixed with the starter's, at the turbines."""
    temperature, constant = _burn(work[X.lox_gg], work[X.lh2_gg], work[X.flame_gg])
    mass = work[X.lox_gg] + work[X.lh2_gg]
    own, starter = constant * mass, _R_STARTER * work[X.starter_gas]
    wall, moles = work[X.t_manifold], own + starter + _TRACE
    temperature = (own * temperature + starter * param[P.starter_temperature] + _TRACE * wall) / moles
    temperature -= param[P.manifold_loss] * (temperature - wall)
    full = param[P.gg_residence] * param[P.gg_flow] * work[D.rt_gg]
    pressure = _absolute(param[P.gg_pressure] * moles * temperature / full)
    return pressure, temperature, moles * temperature / (mass + work[X.starter_gas] + _TRACE)


@inline
def _pumps(param: Any, work: Any) -> tuple[float, float, float, float]:
    """The flows through the LOX and the hydrogen pump, and then their outlet pressures."""
    q_o = (work[X.m_oc] + work[X.m_og]) / (work[D.m_oc] + work[D.m_og])
    q_h = (work[X.m_hc] + work[X.m_hg]) / (work[D.m_hc] + work[D.m_hg])
    droop, feed_o, feed_h = param[P.head_droop], param[P.lox_feed_pressure], param[P.lh2_feed_pressure]
    head_o = (param[P.lox_pump_pressure] - feed_o) * ((1.0 + droop) * work[X.n_otp] ** 2 - droop * q_o * q_o)
    head_h = (param[P.lh2_pump_pressure] - feed_h) * ((1.0 + droop) * work[X.n_ftp] ** 2 - droop * q_h * q_h)
    return q_o, q_h, feed_o * work[C.feed_lox] + head_o, feed_h * work[C.feed_lh2] + head_h


@inline
def _line(
    flow: float,
    drop: float,
    design: tuple[float, float],
    valve: float,
    opening: float,
    rest: float,
    lag: float,
) -> float:
    """The next flow, by an implicit step. None runs backwards.

    ``design`` is the line's flow and pressure loss. Of that loss, ``valve`` is the valve's share at an
    ``opening`` of 1, and ``rest`` the others'. ``lag`` is the inertance, in steps.
    """
    if opening < _TRACE:
        return 0.0
    resistance = valve / opening**2 + rest
    return design[0] * line_flow(drop / design[1] + lag * flow / design[0], lag, resistance)


@inline
def _feed(param: Any, work: Any, pressures: tuple[float, float, float, float], h: float) -> None:
    """Advance the four lines, given the pressures of both pumps, the chamber and the gas generator."""
    p_o, p_h, p_cc, p_gg = pressures
    lag, main, own = param[P.line_lag] / h, param[P.main_valve_share], param[P.gg_valve_share]
    pump_o, pump_h = param[P.lox_pump_pressure], param[P.lh2_pump_pressure]
    chamber, generator, warm = param[P.chamber_pressure], param[P.gg_pressure], param[P.warm_share]
    # Warm hydrogen is a gas, whose loss goes with its temperature over its pressure.
    volume = work[X.t_fuel] / param[P.injection_temperature] * (pump_h + chamber) / (max(p_h, p_cc) + p_cc)
    jacket = 1.0 - main - warm + warm * volume
    x_o = work[X.x_vgo] * work[C.area_vgo] / param[P.design_opening]
    x_h = work[X.x_vgh] * work[C.area_vgh] / param[P.design_opening]
    oc, hc = (work[D.m_oc], pump_o - chamber), (work[D.m_hc], pump_h - chamber)
    og, hg = (work[D.m_og], pump_o - generator), (work[D.m_hg], pump_h - generator)
    work[X.m_oc] = _line(work[X.m_oc], p_o - p_cc, oc, main, work[X.x_vco], 1.0 - main, lag)
    work[X.m_hc] = _line(work[X.m_hc], p_h - p_cc, hc, main, work[X.x_vch], jacket, lag)
    work[X.m_og] = _line(work[X.m_og], p_o - p_gg, og, own, x_o, 1.0 - own, lag)
    work[X.m_hg] = _line(work[X.m_hg], p_h - p_gg, hg, own, x_h, 1.0 - own, lag)


@inline
def _spin(param: Any, speed: float, flow: float, gas: float, jet: float, ratio: float) -> float:
    """A shaft's net torque, as a share of the design torque: an impulse turbine's, less a pump's."""
    idle, dry = param[P.idle_torque], param[P.dry_friction]
    load = (1.0 - dry) * speed * (idle * speed + (1.0 - idle) * flow) + dry * _ramp(speed, _STICTION)
    return gas * (jet - ratio * speed) / (1.0 - ratio) - load


@inline
def _shaft_time(inertia: float, speed: float, power: float) -> float:
    """The seconds in which the design torque would reach the design speed."""
    return inertia * (speed * np.pi / 30.0) ** 2 / (1e3 * power)


@inline
def _flame(param: Any, flame: float, age: float, lox: float, lh2: float, h: float) -> float:
    """The next burning share. ``age`` counts from when the igniter lights, and the masses are shares."""
    igniter = _ramp(age, _IGNITER_RISE) * _ramp(param[P.igniter_burn] - age, _IGNITER_RISE)
    lean = (min(lox, lh2) / _FLAMMABLE) ** 2
    grows, dies = (igniter + _SPREADING * flame) * lean / (1.0 + lean), 1.0 / (1.0 + lean)
    share = h / param[P.flame_time]
    return (flame + share * grows) / (1.0 + share * (grows + dies))


@inline
def _run_chamber(param: Any, work: Any, gas: tuple[float, float, float], h: float) -> None:
    """Advance the dome, the chamber's contents and flame, and its cooling jacket."""
    pressure, temperature, leaving = gas
    # The dome passes on what it gets once it is full, and drains when VCO closes.
    filling, held = work[X.m_oc] / param[P.dome_mass], work[X.dome]
    draining = _ramp(_STICTION - work[X.x_vco], _STICTION) / param[P.dome_drain]
    work[X.dome] = (held + h * filling) / (1.0 + h * (filling + draining))
    injected = work[X.m_oc] + param[P.dome_mass] * (held - work[X.dome]) / h
    work[X.lox_cc] = (work[X.lox_cc] + h * injected) / (1.0 + h * leaving)
    work[X.lh2_cc] = (work[X.lh2_cc] + h * work[X.m_hc]) / (1.0 + h * leaving)
    age = work[X.clock_cc] - max(param[P.ignition_delay] + work[C.late_ignition_cc], 0.0)
    stay = param[P.chamber_residence]
    lox, lh2 = work[X.lox_cc] / (stay * work[D.m_oc]), work[X.lh2_cc] / (stay * work[D.m_hc])
    work[X.flame_cc] = _flame(param, work[X.flame_cc], age, lox, lh2, h)
    full = work[D.m_hc] * (param[P.injection_temperature] - _PUMPED_LH2)
    heat = power_08((pressure - AMBIENT_PRESSURE) / (param[P.chamber_pressure] - AMBIENT_PRESSURE))
    heat *= full * work[X.flame_cc] * temperature / work[D.t_cc]
    cooling = work[X.m_hc] * (work[X.t_fuel] - _PUMPED_LH2)
    work[X.t_fuel] += h * _CP_HYDROGEN * (heat - cooling) / param[P.jacket_capacity]


@inline
def _run_turbines(
    param: Any, work: Any, gas: tuple[float, float, float], flows: tuple[float, float], h: float
) -> None:
    """Advance the gas generator's contents and flame, its manifold, and both shafts."""
    pressure, temperature, rt = gas
    stay, share, mass = param[P.gg_residence], param[P.otp_gas_share], work[X.lox_gg] + work[X.lh2_gg]
    inlet = turbine_area(param[P.vgc_area] * work[C.area_vgc], 0.0, work[X.x_vgc], 1.0) / work[D.otp_inlet]
    speed = np.sqrt(rt / work[D.rt_gg])
    flux = speed * (mass + work[X.starter_gas]) / (stay * param[P.gg_flow])
    jet = _spouting(param, pressure, rt) / work[D.spouting]
    net_o = _spin(
        param, work[X.n_otp], flows[0], work[C.eta_ot] * flux * inlet, jet, param[P.otp_speed_ratio]
    )
    net_f = _spin(param, work[X.n_ftp], flows[1], work[C.eta_ft] * flux, jet, param[P.ftp_speed_ratio])
    work[X.n_otp] += h * net_o / _shaft_time(param[P.otp_inertia], param[P.otp_speed], param[P.otp_power])
    work[X.n_ftp] += h * net_f / _shaft_time(param[P.ftp_inertia], param[P.ftp_speed], param[P.ftp_power])

    age, end = work[X.clock_starter], param[P.starter_burn] + param[P.starter_tail]
    burning = _ramp(age, _STARTER_RISE) * _ramp(end - age, param[P.starter_tail])
    starter = param[P.starter_flow] * max(1.0 - work[C.weak_starter], 0.0) * burning
    kept = 1.0 / (1.0 + h * speed * (1.0 - share + share * inlet) / stay)
    work[X.lox_gg] = kept * (work[X.lox_gg] + h * work[X.m_og])
    work[X.lh2_gg] = kept * (work[X.lh2_gg] + h * work[X.m_hg])
    work[X.starter_gas] = kept * (work[X.starter_gas] + h * starter)
    age = work[X.clock_gg] - max(param[P.ignition_delay] + work[C.late_ignition_gg], 0.0)
    lox, lh2 = work[X.lox_gg] / (stay * work[D.m_og]), work[X.lh2_gg] / (stay * work[D.m_hg])
    work[X.flame_gg] = _flame(param, work[X.flame_gg], age, lox, lh2, h)
    film = h * power_08(flux)
    work[X.t_manifold] += film * (temperature - work[X.t_manifold]) / param[P.manifold_lag]
    work[X.t_gg] += film * (temperature - work[X.t_gg]) / param[P.thermocouple_lag]


@inline
def _actuate(param: Any, work: Any, h: float) -> None:
    """Move the valves, and the clock of each charge that has been fired."""
    for v in range(N_VALVES):
        position, speed = work[X.x_vgo + v], work[X.v_vgo + v]
        target = min(max(work[C.u_vgo + v], 0.0), 1.0)
        if target != position or speed != 0.0:
            ease = max(1.0 - work[C.slow_vgo + v], 1e-6)
            top = ease * (param[P.valve_speed] if v < N_CONTROL else param[P.main_valve_speed])
            position, speed = valve_travel(
                position, speed, target, h, top, ease * param[P.valve_acceleration]
            )
            work[X.x_vgo + v], work[X.v_vgo + v] = min(max(position, 0.0), 1.0), speed
    for i in range(X.clock_starter - X.clock_cc + 1):
        if work[C.u_igniter_cc + i] > 0.5 or work[X.clock_cc + i] > 0.5 * h:
            work[X.clock_cc + i] = min(work[X.clock_cc + i] + h, _SPENT)


@inline
def _read(param: Any, work: Any, out: Any, y: int) -> None:
    """Write the outputs to ``out[y:]``."""
    p_cc, lox, lh2 = _chamber(param, work)[0], work[X.m_oc] + work[X.m_og], work[X.m_hc] + work[X.m_hg]
    _, _, out[y + Y.p_lox], out[y + Y.p_lh2] = _pumps(param, work)
    out[y + Y.p_cc], out[y + Y.p_gg] = p_cc, _gas_generator(param, work)[0]
    out[y + Y.m_lox], out[y + Y.m_lh2] = lox, lh2
    out[y + Y.r_of] = lox / max(lh2, _METER_FLOOR * (work[D.m_hc] + work[D.m_hg]))
    out[y + Y.r_gg] = work[X.m_og] / max(work[X.m_hg], _METER_FLOOR * work[D.m_hg])
    out[y + Y.t_gg], out[y + Y.t_fuel] = work[X.t_gg], work[X.t_fuel]
    out[y + Y.n_otp], out[y + Y.n_ftp] = (
        param[P.otp_speed] * work[X.n_otp],
        param[P.ftp_speed] * work[X.n_ftp],
    )
    # The air presses on the whole exit or, once the jet has separated, on the area that it still fills.
    share = (p_cc - AMBIENT_PRESSURE) / (param[P.chamber_pressure] - AMBIENT_PRESSURE)
    loss = (param[P.vacuum_thrust] - param[P.sea_level_thrust]) * _ramp(share, _LOWEST_EXIT_PRESSURE)
    out[y + Y.thrust] = param[P.vacuum_thrust] * share - loss
    for v in range(N_VALVES):
        out[y + Y.x_vgo + v] = work[X.x_vgo + v]


@jit
def _sample(param: Any, layout: Any, z: Any, out: Any, first: Any, work: Any) -> None:
    """Write the next state and the present outputs to ``out[first:]``. ``layout[0]`` counts the substeps.

    Flows, contents and flames are far faster than a sample, so each takes an implicit Euler step in turn.
    """
    for i in range(ARGUMENTS):  # a search for an equilibrium may try negative speeds, flows and contents
        work[i] = max(z[i], 0.0) if i < X.starter_gas else z[i]
    _design(param, work)
    _read(param, work, out, first + N)
    for _ in range(layout[0]):
        h = DT / layout[0]
        _actuate(param, work, h)
        chamber, generator, (q_o, q_h, p_o, p_h) = (
            _chamber(param, work),
            _gas_generator(param, work),
            _pumps(param, work),
        )
        _feed(param, work, (p_o, p_h, chamber[0], generator[0]), h)
        _run_chamber(param, work, chamber, h)
        _run_turbines(param, work, generator, (q_o, q_h), h)
    for i in range(N):
        out[first + i] = work[i]


@StepFunction
def step(param: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int) -> None:
    """The model interface's step, with Jacobians by forward differences."""
    _sample(param, layout, z, out, np.int64(0), work)
    if differentiate:
        differences(_sample, param, layout, z, out, jacobian, work, (RESULTS, ARGUMENTS), MOVED)
