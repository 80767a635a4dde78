import pickle
from pathlib import Path

import numpy as np
import pytest

from lumen_id import LumenError, Workers, load_model
from lumen_id.engine import HEALTH, PARAMETERS, Engine, compare_with_published, operating_map, simulate
from lumen_id.engine._calibration._published import at_rest, bench_engine
from lumen_id.engine._plant import _methane, _physics
from lumen_id.engine._plant._envelopes import OPENINGS_AT_40_BAR
from lumen_id.engine._plant._signals import DT, SIGNALS, VALVES

OPENINGS = [OPENINGS_AT_40_BAR, (0.5, 0.4, 0.4, 0.4, 0.8, 0.3), (0.25, 0.3, 0.25, 0.2, 0.3, 0.2)]


def test_every_promised_figure_is_met():
    promised = [figure for figure in compare_with_published() if figure.tolerance is not None]
    assert len(promised) == 39
    assert [figure for figure in promised if not figure.met] == []


def test_the_model_card_is_current():
    card = (Path(__file__).parents[3] / "docs" / "engine.md").read_text("utf-8")
    for name, parameter in PARAMETERS.items():
        assert f"| `{name}` | {parameter.value:.4g} | {parameter.unit} | {parameter.origin} |" in card


@pytest.mark.parametrize("openings", OPENINGS)
def test_mass_balances_at_rest(openings):
    y = at_rest(bench_engine(), openings)
    assert y["m_lng"] == pytest.approx(y["m_rc"] + y["m_fcv"], rel=1e-9)
    assert y["m_lng"] + y["m_lox"] == pytest.approx(y["m_fuel"] + y["m_oxidiser"] + y["m_vent"], rel=1e-9)
    assert y["r_of"] == pytest.approx(y["m_oxidiser"] / y["m_fuel"])


@pytest.mark.parametrize("openings", OPENINGS)
def test_energy_balances_at_rest_by_coolprop(openings):
    properties = pytest.importorskip("CoolProp.CoolProp").PropsSI
    y = at_rest(bench_engine(), openings)

    def enthalpy(temperature, pressure):
        return properties("H", "T", temperature, "P", 1e5 * pressure, "Methane") / 1e3

    feed = enthalpy(PARAMETERS["lng_feed_temperature"].value, PARAMETERS["lng_feed_pressure"].value)
    given = y["m_lng"] * feed + y["power_ftp"] + y["q_wall"] + y["q_nozzle"]
    taken = y["m_fuel"] * enthalpy(y["t_lng"], y["p_cc"]) + y["m_vent"] * enthalpy(y["t_turbine"], y["p_rc"])
    assert taken == pytest.approx(given, rel=1e-3)
    hydraulic = (
        100 * y["m_lng"] * (y["p_lng_pump"] - 6) / 419,
        100 * y["m_lox"] * (y["p_lox_pump"] - 6) / 1143,
    )
    assert 0.4 < hydraulic[0] / y["power_ftp"] < 0.7
    assert 0.4 < hydraulic[1] / y["power_otp"] < 0.7


def test_what_a_transient_does_not_pass_on_is_stored():
    # Slow valves move smoothly, so that sums over samples are good integrals.
    slow = [f"slow_{valve}" for valve in VALVES]
    engine = Engine({"flow_delay": 0, "pressure_window": 0}, valves=6, health=slow, outputs=list(SIGNALS))
    start, end = (engine.rest_state(openings) for openings in OPENINGS[:2])
    states, rows = [start], []
    for _ in range(3000):
        state, outputs = engine.step(states[-1], [*OPENINGS[1], *[0.98] * 6])
        states.append(state)
        rows.append(outputs)
    y, x = dict(zip(SIGNALS, np.transpose(rows), strict=True)), np.array(states[:-1]).T
    place, p, change = _physics.X, engine.parameters, end - start

    kept = np.trapezoid(y["m_lng"] - y["m_fuel"] - y["m_vent"], dx=DT)
    assert kept == pytest.approx(1e-3 * p["manifold_capacity"] * change[place.p_rc], rel=0.01)

    inflow = y["m_lng"] * (3.48 * (p["lng_feed_temperature"] - 111.67) + 0.9) + y["power_ftp"]
    outflow = y["m_fuel"] * x[place.h_mixer] + y["m_vent"] * x[place.h_turbine]
    capacities = {"t_wall": "wall_capacity", "t_jacket": "jacket_capacity", "h_rc": "coolant_mass"}
    capacities |= {"h_turbine": "nozzle_mass", "h_mixer": "mixer_mass"}
    stored = sum(p[capacity] * change[getattr(place, state)] for state, capacity in capacities.items())
    stored += 0.5e-6 * p["ftp_inertia"] * (np.pi / 30) ** 2 * (y["n_ftp"][-1] ** 2 - y["n_ftp"][0] ** 2)
    stored += 1e-3 * p["manifold_capacity"] * np.trapezoid(x[place.h_rc], x[place.p_rc])
    assert np.trapezoid(inflow + y["q_wall"] + y["q_nozzle"] - outflow, dx=DT) == pytest.approx(
        stored, rel=0.01
    )


def test_shipped_table_is_coolprops():
    pytest.importorskip("CoolProp")
    np.testing.assert_allclose(np.load(_methane.TABLE_FILE), _methane.tabulate(), rtol=1e-4)


@pytest.mark.parametrize(
    ("envelope", "valves", "substeps"), [("public", 2, 3), ("full", 2, 3), ("full", 6, 4)]
)
@pytest.mark.parametrize("dead_time", [0.05, 0.037])
def test_halving_the_step_changes_little(envelope, valves, substeps, dead_time):
    coarse = Engine({"dead_time": dead_time}, envelope=envelope, valves=valves)
    fine = Engine({"dead_time": dead_time}, envelope=envelope, valves=valves, substeps=2 * substeps)
    run = simulate("excitation", envelope=envelope, valves=valves, workers=Workers(1))[0]
    commands = np.column_stack([run[name] for name in coarse.ports.commands.names])
    assert 0 < np.abs(coarse.simulate(commands) / fine.simulate(commands) - 1).max() < 5e-4


@pytest.mark.parametrize("valves", [2, 6])
def test_any_commands_give_finite_values(valves):
    engine, rng = Engine(valves=valves), np.random.default_rng(0)
    for _ in range(25):
        levels = rng.choice([-5, 0, 0.02, 0.3, 1, 1e9], (30, valves))
        outputs = engine.simulate(np.repeat(levels, rng.integers(1, 100), axis=0), engine.rest_state())
        assert np.abs(outputs).max() < 1e6


def test_valves_keep_their_dead_time_speed_and_acceleration():
    engine = Engine({"dead_time": 0.075}, health=(), outputs=["x_tfv"])
    commands = np.tile([0.9, 0.3], (20, 1))
    position = engine.simulate(commands, engine.rest_state([0.2, 0.3]))[:, 0]
    speed, push = engine.parameters["valve_speed"], engine.parameters["valve_acceleration"]
    assert position[:3] == pytest.approx([0.2, 0.2, 0.2 + 0.5 * push * 0.025**2])
    assert np.diff(position).max() == pytest.approx(speed * DT)
    assert np.abs(np.diff(position, 2)).max() <= push * DT**2
    assert position.max() == position[-1] == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("factor", "size", "output", "sign"),
    [
        *[
            (name, size, "n_ftp", -1)
            for name, size in [("eta_ft", -0.1), ("bearing_ftp", 0.1), ("blockage_ftp", 0.1)]
        ],
        *[
            (name, size, "n_otp", -1)
            for name, size in [("eta_ot", -0.1), ("bearing_otp", 0.1), ("blockage_otp", 0.1)]
        ],
        ("wall_heat", 0.1, "t_rc", 1),
        ("leak_lng", 0.1, "r_of", 1),
        ("leak_lox", 0.1, "r_of", -1),
    ],
)
def test_each_health_factor_acts_the_right_way(factor, size, output, sign):
    engine = Engine(outputs=[output])
    inputs = engine.complete_inputs(None)
    inputs[2 + HEALTH.index(factor)] += size
    assert sign * (engine.equilibrium(inputs).outputs / engine.equilibrium().outputs - 1) > 0.01


def test_linearisation_gives_the_static_gains():
    engine = Engine()
    inputs = engine.complete_inputs(None)
    moved = np.array([engine.equilibrium(inputs + 1e-4 * unit).outputs for unit in np.eye(len(inputs))]).T
    scale = engine.ports.outputs.array("scale")[:, None]
    expected = (moved - engine.equilibrium().outputs[:, None]) / 1e-4
    np.testing.assert_allclose(
        engine.linearize().static_gain() / scale, expected / scale, rtol=0.02, atol=0.02
    )


def test_a_changed_engine_survives_a_file_and_a_worker(tmp_path):
    engine = Engine(envelope="public", valves=5, health=["eta_ft"]).with_parameters({"ftp_drive": 1.0})
    assert engine.kernel.parameters[list(engine.parameter_bounds).index("ftp_drive")] == 1.0
    engine.save(tmp_path / "engine.nc")
    commands = engine.ports.commands.array("nominal") + np.linspace(0, 0.05, 40)[:, None]
    for copy in load_model(tmp_path / "engine.nc"), pickle.loads(pickle.dumps(engine)):
        np.testing.assert_array_equal(copy.simulate(commands), engine.simulate(commands))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"ftp_driv": 1.0}}, "Unknown engine parameter"),
        ({"parameters": {"ftp_drive": np.nan}}, "Keep it from"),
        ({"valves": 3}, "2, 4, 5, 6"),
        ({"envelope": "wide"}, "public, full"),
        ({"outputs": ["p_cc", "p_cc"]}, "twice"),
        ({"substeps": 1}, "substeps"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(LumenError, match=message):
        Engine(**options)


@pytest.mark.parametrize(
    ("envelope", "valves", "low", "high"),
    [("public", 2, 35, 50), ("full", 2, 40, 70), ("full", 5, 35, 80), ("full", 6, 35, 80)],
)
def test_limits_hold_over_each_envelope(envelope, valves, low, high):
    feasible = operating_map(envelope=envelope, valves=valves)["feasible"]
    assert feasible.sel(p_cc=slice(low, high), r_of=slice(2.999, 3.801)).all()
    assert not feasible.all()


def test_four_valves_are_those_of_six_with_two_held():
    four, six = (Engine(valves=valves, outputs=["p_cc", "t_lng", "m_rc", "x_bpv"]) for valves in (4, 6))
    assert four.ports.commands.names == ["u_tfv", "u_tov", "u_fcv", "u_bpv"]
    commands = four.ports.commands.array("nominal") + np.outer(np.arange(60) > 5, [0.05, -0.03, 0.1, -0.2])
    np.testing.assert_allclose(
        four.simulate(commands), six.simulate(np.insert(commands, [3, 3], [0.35, 0.55], axis=1)), rtol=1e-5
    )
