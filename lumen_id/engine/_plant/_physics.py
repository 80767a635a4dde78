"""The engine's equations, compiled. docs/engine.md describes them.

Units are bar, kg/s, K, kJ/kg, kW, mm² and thousands of rpm. The functions take pointers: to the parameters,
and to one scratch array that they share.
"""

from typing import Any

import numpy as np

from lumen_id._compiled import apart, inline, jit
from lumen_id.engine._plant import _methane
from lumen_id.engine._plant._components import (
    differences,
    line_flow,
    places,
    power_08,
    turbine_area,
    valve_travel,
)
from lumen_id.engine._plant._conditions import CONDITIONS
from lumen_id.engine._plant._parameters import PARAMETERS
from lumen_id.engine._plant._signals import DT, SIGNALS, VALVES
from lumen_id.models import StepFunction

# Name, typical value and typical deviation. Each commanded valve adds its position, speed and last command.
STATES = (
    ("n_otp", 20.0, 3.0),
    ("n_ftp", 36.0, 5.0),
    ("p_cc", 45.0, 10.0),
    ("p_rc", 62.0, 14.0),
    ("m_fcv", 0.45, 0.2),
    ("h_rc", 1200.0, 200.0),
    ("h_turbine", 1550.0, 250.0),
    ("h_mixer", 770.0, 100.0),
    ("t_wall", 670.0, 80.0),
    ("t_jacket", 450.0, 70.0),
)


N = len(STATES)
P = places(PARAMETERS, 0)
X = places((name for name, _, _ in STATES), 0)
NET, GAIN, START, TOTAL = N, 2 * N, 3 * N, 4 * N  # a state's inflow, rate per inflow, and Runge-Kutta sums
C = places(CONDITIONS, 5 * N)
Y = places(SIGNALS, 5 * N + len(C))
CONDITION, OPENING, SLOW, SPEED = C[0], Y.x_tfv, C.slow_tfv, Y[-1] + 1
# The parameter array ends with every condition's default value and then every valve's opening.
DEFAULTS, N_CONDITIONS, N_VALVES = len(P), len(C), len(VALVES)
MOVED = SPEED + N_VALVES
WORK_SIZE = MOVED + N + 3 * N_VALVES + len(Y)
# The layout holds these four counts, the numbers of the valves with the commanded ones first, and then the place
# in ``work`` of each health input and each output.
SUBSTEPS, COMMANDED, HEALTH_COUNT, OUTPUT_COUNT, NUMBERS = range(5)
PLACES = NUMBERS + N_VALVES

_TABLE = np.load(_methane.TABLE_FILE).astype(np.float64).ravel()
_H_STEP, _H_COUNT = _methane.ENTHALPY_STEP, _methane.ENTHALPY_COUNT
_P_STEP, _P_COUNT = _methane.PRESSURE_STEP, _methane.PRESSURE_COUNT

LOX_DENSITY = 1143.0
COOLANT_PER_BAR = 0.035  # the assumed least coolant flow, in kg/s per bar of chamber pressure
_KRPM = 1000 * np.pi / 30  # in rad/s
_CHOKED = 2.087e-3  # flow = this * area * pressure / sqrt(pressure / density), for cp/cv = 1.25
_ORIFICE = 5e6  # loss = this * flow² / (density * area²)
_SPOUTING = 2.0 * np.sqrt(1e3)  # nozzle exit speed over sqrt(pressure / density), at a pressure ratio of 13
_FLAME = 3500.0
_CLOSED = 1e-3  # the share of its area that a closed liquid or mixer valve leaves open
_FCV_LAG = 0.05


@inline
def _methane_at(enthalpy: float, pressure: float) -> tuple[float, float]:
    """Temperature, and pressure over density."""
    row = min(max(0.0, enthalpy / _H_STEP - 1.0), _H_COUNT - 1.001)
    column = min(max(0.0, pressure / _P_STEP - 1.0), _P_COUNT - 1.001)
    i, j = min(max(0, int(row)), _H_COUNT - 2), min(max(0, int(column)), _P_COUNT - 2)
    a, b = row - i, column - j
    near = 2 * (i * _P_COUNT + j)
    far = near + 2 * _P_COUNT
    w00, w01, w10, w11 = (1 - a) * (1 - b), (1 - a) * b, a * (1 - b), a * b
    return (
        w00 * _TABLE[near] + w01 * _TABLE[near + 2] + w10 * _TABLE[far] + w11 * _TABLE[far + 2],
        w00 * _TABLE[near + 1] + w01 * _TABLE[near + 3] + w10 * _TABLE[far + 1] + w11 * _TABLE[far + 3],
    )


@inline
def _loss(area: float, opening: float) -> float:
    """An orifice's pressure loss per flow² and specific volume."""
    return _ORIFICE / (area * max(opening, _CLOSED)) ** 2


@apart
def _balances(param: Any, work: Any, report: Any) -> None:
    """From the state, openings and conditions, write each state's net inflow and, if asked, the signals."""
    n_o, n_f = max(work[X.n_otp], 0.0), max(work[X.n_ftp], 0.0)
    p_cc, p_rc, m_fcv = max(work[X.p_cc], 0.5), max(work[X.p_rc], 0.5), max(work[X.m_fcv], 0.0)
    h_rc, h_turbine, h_mixer, t_wall = work[X.h_rc], work[X.h_turbine], work[X.h_mixer], work[X.t_wall]
    t_rc, pv_rc = _methane_at(h_rc, p_rc)
    t_turbine, pv_turbine = _methane_at(h_turbine, p_rc)
    t_lng, pv_lng = _methane_at(h_mixer, p_cc)
    v_rc, v_lng = pv_rc / (100.0 * p_rc), pv_lng / (100.0 * p_cc)
    subcooling = param[P.lng_feed_temperature] - 111.67
    v_cold = 1.0 / (422.4 - 1.46 * subcooling)
    main = work[C.main_valves]

    # Oxidiser: pump, OCV, MOV and injector in series.
    pumped_o = 1.0 / max(1.0 - work[C.leak_lox], 0.05)
    head_o, slope_o = param[P.otp_head] * n_o * n_o, param[P.otp_slope] * n_o + 0.5
    feed_o = param[P.lox_feed_pressure] * work[C.feed_lox]
    loss_o = (_loss(param[P.ocv_area], work[Y.x_ocv]) + _loss(param[P.lox_injector_area], main)) / LOX_DENSITY
    m_oxidiser = line_flow(feed_o + head_o - p_cc, slope_o * pumped_o, loss_o)
    m_lox = m_oxidiser * pumped_o

    # Fuel: the pump feeds the channels and FCV. XCV and FCV meet in the mixer, ahead of the injector.
    pumped_f = 1.0 / max(1.0 - work[C.leak_lng], 0.05)
    head_f, slope_f = param[P.ftp_head] * n_f * n_f, (param[P.ftp_slope] * n_f + 0.5) * pumped_f
    supply = param[P.lng_feed_pressure] * work[C.feed_lng] + head_f - slope_f * m_fcv
    v_channel = v_cold + param[P.channel_gas_share] * (v_rc - v_cold)
    m_rc = line_flow(supply - p_rc, slope_f + 1.0, _loss(param[P.channel_area], 1.0) * v_channel)
    p_pump = supply - slope_f * m_rc
    m_lng = (m_rc + m_fcv) * pumped_f
    injector = _loss(param[P.fuel_injector_area], 1.0) * v_lng
    m_xcv = line_flow(
        p_rc - p_cc - injector * m_fcv * m_fcv,
        2.0 * injector * m_fcv + 1.0,
        _loss(param[P.xcv_area], work[Y.x_xcv] * main) * v_rc + injector,
    )
    m_fuel = m_xcv + m_fcv
    fcv_drop = p_pump - p_cc - injector * m_fuel * m_fuel
    fcv_target = line_flow(fcv_drop, 2.0, _loss(param[P.fcv_area], work[Y.x_fcv] * main) * v_cold)

    # Bleed: through the nozzle extension, then overboard through the turbines and BPV.
    root = np.sqrt(pv_turbine)
    flux, spouting = _CHOKED * p_rc / root, _SPOUTING * root
    nozzle_f = param[P.ftp_nozzle_area] * max(1.0 - work[C.blockage_ftp], 0.0)
    nozzle_o = param[P.otp_nozzle_area] * max(1.0 - work[C.blockage_otp], 0.0)
    m_turbine_f = flux * turbine_area(param[P.tfv_area], param[P.tfv_curve], work[Y.x_tfv], nozzle_f)
    m_turbine_o = flux * turbine_area(param[P.tov_area], param[P.tov_curve], work[Y.x_tov], nozzle_o)
    m_bleed = m_turbine_f + m_turbine_o + flux * param[P.bpv_area] * work[Y.x_bpv]

    # Shafts. Torques are in kW per krpm. The turbines are impulse stages.
    blade_o, blade_f = _KRPM * param[P.otp_radius], _KRPM * param[P.ftp_radius]
    gas_o, gas_f = m_turbine_o + 0.03 * work[C.starter], m_turbine_f + 0.3 * work[C.starter]
    gas_o *= 1.0 - param[P.admission_loss] * work[C.blockage_otp]
    gas_f *= 1.0 - param[P.admission_loss] * work[C.blockage_ftp]
    drive_o = 1e-3 * work[C.eta_ot] * param[P.otp_drive] * gas_o * blade_o * (spouting - blade_o * n_o)
    drive_f = 1e-3 * work[C.eta_ft] * param[P.ftp_drive] * gas_f * blade_f * (spouting - blade_f * n_f)
    load_o = (100.0 / LOX_DENSITY * param[P.otp_head] * m_lox + 1e-3 * param[P.otp_drag] * n_o) * n_o
    load_f = (100.0 * v_cold * param[P.ftp_head] * m_lng + 1e-3 * param[P.ftp_drag] * n_f) * n_f
    load_o, load_f = load_o / param[P.otp_efficiency], load_f / param[P.ftp_efficiency]
    work[NET + X.n_otp] = drive_o - load_o * (1.0 + work[C.bearing_otp])
    work[NET + X.n_ftp] = drive_f - load_f * (1.0 + work[C.bearing_ftp])

    # Chamber.
    m_total, best = m_oxidiser + m_fuel, param[P.best_ratio] * m_fuel
    off_best = (m_oxidiser - best) ** 2 / (m_oxidiser**2 + best**2 + 1e-9)
    p_target = max(param[P.chamber_gain] * (1.0 - param[P.ratio_loss] * off_best) * m_total, 1.0)
    work[NET + X.p_cc] = p_target - work[X.p_cc]
    work[NET + X.p_rc] = m_rc - m_xcv - m_bleed
    work[NET + X.m_fcv] = fcv_target - work[X.m_fcv]

    # Heat. Below 5 bar the flame fades out.
    flame = power_08(p_cc / 40.0) * min(max(0.25 * (p_cc - 1.0), 0.0), 1.0) * work[C.wall_heat]
    q_wall = param[P.wall_heat_flow] * flame * (_FLAME - t_wall) / (_FLAME - 700.0)
    q_wall *= 1.0 + param[P.heat_by_injection] * (t_lng / 280.0 - 1.0)
    q_wall *= 1.0 + param[P.heat_by_ratio] * (m_oxidiser / (m_total + 1e-9) - 3.4 / 4.4)
    q_nozzle = param[P.nozzle_heat_flow] * flame * (_FLAME - t_turbine) / (_FLAME - 600.0)
    film = power_08(m_rc / 1.6)
    q_coolant = param[P.wall_conductance] * film * (t_wall - t_rc)
    q_jacket = param[P.jacket_conductance] * film * (work[X.t_jacket] - t_rc)
    h_cold = 3.48 * subcooling + 0.9 + load_f * n_f / max(m_lng, 0.2)
    work[NET + X.t_wall] = q_wall - q_coolant
    work[NET + X.t_jacket] = -q_jacket
    work[NET + X.h_rc] = m_rc * (h_cold - h_rc) + q_coolant + q_jacket
    work[NET + X.h_turbine] = m_bleed * (h_rc - h_turbine) + q_nozzle
    work[NET + X.h_mixer] = m_xcv * (h_rc - h_mixer) + m_fcv * (h_cold - h_mixer)

    if not report:
        return
    r_of = m_oxidiser / max(m_fuel, 0.01)
    work[Y.p_cc], work[Y.r_of], work[Y.p_rc] = p_cc, r_of, p_rc
    work[Y.m_lox], work[Y.m_lng], work[Y.m_rc] = m_lox, m_lng, m_rc
    work[Y.t_rc], work[Y.t_lng], work[Y.t_turbine], work[Y.t_wall] = t_rc, t_lng, t_turbine, t_wall
    work[Y.n_otp], work[Y.n_ftp] = 1e3 * n_o, 1e3 * n_f
    work[Y.m_vent], work[Y.coolant_margin] = m_bleed, m_rc / (COOLANT_PER_BAR * p_cc)
    flux_ratio = param[P.injector_area_ratio] / max(r_of, 0.1)
    work[Y.momentum_ratio] = min(LOX_DENSITY * v_lng * flux_ratio**2, 1e3)
    work[Y.m_oxidiser], work[Y.m_fuel], work[Y.m_fcv] = m_oxidiser, m_fuel, m_fcv
    work[Y.m_turbines] = m_turbine_f + m_turbine_o
    work[Y.p_lox_pump], work[Y.p_lng_pump] = feed_o + head_o - slope_o * m_lox, p_pump
    work[Y.q_wall], work[Y.q_nozzle] = q_wall, q_nozzle
    work[Y.power_otp], work[Y.power_ftp] = drive_o * n_o, drive_f * n_f


@inline
def _storage(param: Any, work: Any) -> None:
    """Write how fast each state moves per unit of net inflow."""
    work[GAIN + X.n_otp] = 1e6 / (_KRPM**2 * param[P.otp_inertia])
    work[GAIN + X.n_ftp] = 1e6 / (_KRPM**2 * param[P.ftp_inertia])
    work[GAIN + X.p_cc], work[GAIN + X.p_rc] = 1.0 / param[P.chamber_lag], 1e3 / param[P.manifold_capacity]
    work[GAIN + X.m_fcv], work[GAIN + X.h_rc] = 1.0 / _FCV_LAG, 1.0 / param[P.coolant_mass]
    work[GAIN + X.h_turbine], work[GAIN + X.h_mixer] = 1.0 / param[P.nozzle_mass], 1.0 / param[P.mixer_mass]
    work[GAIN + X.t_wall] = 1.0 / param[P.wall_capacity]
    work[GAIN + X.t_jacket] = 1.0 / param[P.jacket_capacity]


@jit
def _move_valves(param: Any, layout: Any, z: Any, work: Any, before: float, time: float) -> None:
    """Move the commanded valves for ``time``. The last command still holds for the first ``before`` of it."""
    count = layout[COMMANDED]
    for i in range(count):
        v = layout[NUMBERS + i]
        ease = max(1.0 - work[SLOW + v], 1e-6)
        for part in range(2):
            span = time - before if part else before
            target = min(max(z[N + (2 + part) * count + i], 0.0), 1.0)
            if span > 0.0 and (target != work[OPENING + v] or work[SPEED + v] != 0.0):
                top, push = ease * param[P.valve_speed], ease * param[P.valve_acceleration]
                position, work[SPEED + v] = valve_travel(
                    work[OPENING + v], work[SPEED + v], target, span, top, push
                )
                work[OPENING + v] = min(max(position, 0.0), 1.0)


@jit
def _sample(param: Any, layout: Any, z: Any, out: Any, first: Any, work: Any) -> None:
    """Write the next state, by classical Runge-Kutta, and the present outputs to ``out[first:]``."""
    substeps, count, n_health = layout[SUBSTEPS], layout[COMMANDED], layout[HEALTH_COUNT]
    n = N + 3 * count
    for i in range(N):
        work[i] = z[i]
    for i in range(N_CONDITIONS):
        work[CONDITION + i] = param[DEFAULTS + i]
    for i in range(n_health):
        work[layout[PLACES + i]] = z[n + count + i]
    for i in range(N_VALVES):
        v = layout[NUMBERS + i]
        work[OPENING + v] = z[N + i] if i < count else param[DEFAULTS + N_CONDITIONS + v]
        work[SPEED + v] = z[N + count + i] if i < count else 0.0
    _balances(param, work, np.bool_(True))
    _storage(param, work)
    for j in range(layout[OUTPUT_COUNT]):
        out[first + n + j] = work[layout[PLACES + n_health + j]]
    h = DT / max(substeps, 1)
    waiting = max(param[P.dead_time] - DT * np.floor(param[P.dead_time] / DT + 1e-9), 0.0)
    for index in range(4 * substeps):
        stage = index % 4
        if stage % 2:
            before = min(waiting, 0.5 * h)
            waiting -= before
            _move_valves(param, layout, z, work, before, 0.5 * h)
        if index:
            _balances(param, work, np.bool_(False))
        if stage == 0:
            for i in range(N):
                work[START + i] = work[TOTAL + i] = work[i]
        weight, reach = h / 3 if 0 < stage < 3 else h / 6, h if stage == 2 else 0.5 * h
        for i in range(N):
            rate = work[NET + i] * work[GAIN + i]
            work[TOTAL + i] += weight * rate
            work[i] = work[TOTAL + i] if stage == 3 else work[START + i] + reach * rate
    for i in range(N):
        out[first + i] = work[i]
    for i in range(count):
        v = layout[NUMBERS + i]
        out[first + N + i], out[first + N + count + i] = work[OPENING + v], work[SPEED + v]
        out[first + N + 2 * count + i] = z[n + i]


@StepFunction
def step(param: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int) -> None:
    """The model interface's step, with Jacobians by forward differences."""
    n = N + 3 * layout[COMMANDED]
    columns, rows = n + layout[COMMANDED] + layout[HEALTH_COUNT], n + layout[OUTPUT_COUNT]
    _sample(param, layout, z, out, np.int64(0), work)
    if differentiate:
        differences(_sample, param, layout, z, out, jacobian, work, (rows, columns), MOVED)
