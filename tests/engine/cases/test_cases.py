import pickle
import subprocess
import sys
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lumen_id import LumenError
from lumen_id.control import Fault
from lumen_id.engine import PARAMETERS, Engine, case_scenario, make_env, make_vector_env


def hold(env, seed, wobble=0.0, options=None):
    _, info = env.reset(seed=seed, options=options)
    trim, done, k = info["commands"], False, 0
    while not done:
        *_, terminated, truncated, _ = env.step(trim * (1 + wobble * np.sin(0.2 * (k := k + 1))))
        done = terminated or truncated
    return env.to_run()


@pytest.mark.filterwarnings("error", "ignore:.*symmetric and normalized")
@pytest.mark.parametrize("case", range(1, 8))
@pytest.mark.parametrize("options", [{}, {"envelope": "public", "normalise": True}, {"valves": 6}])
def test_gymnasiums_checker_passes(case, options):
    check_env(gymnasium.make(f"lumen_id/Case{case}-v0", **options).unwrapped)


def test_make_vec_uses_the_compiled_batch():
    envs = gymnasium.make_vec("lumen_id/Case6-v0", 3, duration=10)
    observations, _ = envs.reset(seed=0)
    assert type(envs) is type(make_vector_env(6, 1))
    assert observations.shape == (3, 16)


@pytest.mark.parametrize("case", [2, 3, 4])
@pytest.mark.parametrize("valves", [2, 5])
def test_episodes_start_at_rest_on_the_set_point(case, valves):
    env = make_env(case, envelope="public", valves=valves)
    reached = []
    for seed in range(20):
        _, info = env.reset(seed=seed)
        reached.append(abs(info["truth"]["p_cc"] / info["setpoint"]["p_cc"] - 1) < 1e-6)
        assert env.step(info["commands"])[4]["truth"]["p_cc"] == pytest.approx(
            info["truth"]["p_cc"], rel=1e-6
        )
    assert np.mean(reached) >= (1 if case == 2 else 0.8)


@pytest.mark.parametrize(("case", "envelope", "valves"), [(4, "public", 2), (4, "full", 2), (3, "full", 5)])
def test_a_changed_engine_starts_inside_the_limits(case, envelope, valves):
    env = make_env(case, envelope=envelope, valves=valves)
    for seed in range(200):
        violations = env.reset(seed=seed)[1]["violations"]
        assert not any(violations[limit.name] for limit in env.task.enforced)


def test_noise_set_points_and_faults_ignore_the_actions():
    still, moving = (hold(make_env(7), 11, wobble) for wobble in (0.0, 0.05))
    assert not np.allclose(still["t_rc"], moving["t_rc"])
    for name in "p_cc_ref", "fault", "feed_lox", "bearing_ftp":
        np.testing.assert_array_equal(still[name], moving[name])
    np.testing.assert_allclose(still["t_rc"] / still["t_rc_true"], moving["t_rc"] / moving["t_rc_true"])


def test_a_longer_episode_continues_a_shorter_one():
    short, long = (hold(make_env(3, duration=duration), 5) for duration in (10, 25))
    for name in "p_cc_ref", "r_of", "feed_lng":
        np.testing.assert_allclose(short[name], long[name][:201], rtol=1e-12)


def test_sensors_have_the_published_noise_and_lags():
    noisy, clean = (hold(make_env(2, duration=100, noise=noise), 0, 0.05) for noise in (1.0, 0.0))
    for name, share in {"p_cc": 0.003, "r_of": 0.03, "m_rc": 0.005, "t_lng": 0.001}.items():
        assert np.std(noisy[name] / clean[name]) == pytest.approx(share, rel=0.06)
    np.testing.assert_allclose(clean["r_of"][4:], clean["r_of_true"][:-4])
    np.testing.assert_allclose(clean["p_cc"][2:], np.convolve(clean["p_cc_true"], [0.25, 0.5, 0.25], "valid"))
    assert 0.01 < clean["feed_lox"].std() < 0.04


def test_the_oracles_view_predicts_the_plant_exactly():
    env, rng = (
        make_env(4, faults=[Fault("leak_lox", 0.1, 1.0, 1.0), Fault("stuck_tov", onset=2.0)]),
        np.random.default_rng(0),
    )
    _, info = env.reset(seed=2)
    episode, commands = env.episode, info["commands"] + rng.normal(0, 0.01, (80, 2))
    for command in commands[:10]:
        env.step(command)
    state, held = env.state, commands.copy()
    held[episode.stuck[1] :, 1] = held[episode.stuck[1] - 1, 1]
    predicted = episode.model.simulate(np.hstack([held, episode.conditions[:80]])[10:], state)
    for command in commands[10:]:
        env.step(command)
    run, outputs = env.to_run(), episode.model.ports.outputs
    for j, channel in enumerate(outputs):
        np.testing.assert_allclose(
            predicted[:, j], run[f"{channel.name}_true"][10 - channel.delay : 80 - channel.delay]
        )
    assert np.ptp(run["x_tov_true"].values[48:]) == 0


def test_a_running_environment_goes_on_in_another_process():
    env = make_env(3)
    env.reset(seed=0)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).step([0.4, 0.3])[1])"
    there = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(env), capture_output=True, check=True
    )
    assert float(there.stdout) == pytest.approx(env.step([0.4, 0.3])[1])


def test_a_slow_valve_moves_slowly():
    env = make_env(2, faults=[Fault("slow_tfv", 0.9)])
    env.reset(seed=0)
    positions = [env.step([1.0, 0.3])[4]["truth"]["x_tfv"] for _ in range(10)]
    assert np.diff(positions).max() == pytest.approx(0.1 * PARAMETERS["valve_speed"].value * 0.05)


def test_parameter_error_has_its_ranges():
    def spread(case, name):
        return np.array([case_scenario(case).engine_parameters(seed)[name] for seed in range(100)])

    for case, width in (3, 0.04), (4, 0.08):
        assert (
            0.9 * width
            < np.abs(spread(case, "wall_heat_flow") / PARAMETERS["wall_heat_flow"].value - 1).max()
            <= width
        )
    drive = spread(4, "otp_drive") / PARAMETERS["otp_drive"].value - 1
    assert 0.04 <= np.abs(drive).min() < np.abs(drive).max() <= 0.08
    assert drive.min() < 0 < drive.max()
    assert 0.03 <= spread(3, "dead_time").min() < spread(3, "dead_time").max() <= 0.08
    assert spread(4, "flow_delay").min() > PARAMETERS["flow_delay"].value


def test_case_5_ages_without_a_label():
    run = hold(make_env(5), 0)
    assert 0.88 <= run["eta_ft"][-1] <= 0.94 and 0.88 <= run["eta_ot"][-1] <= 0.94
    assert 1 <= run["wall_heat"][-1] <= 1.08
    assert run["eta_ft"][0] == 1 and set(run["fault"].values) == {"healthy"}


def test_faults_are_drawn_evenly_in_the_middle_third():
    scenario = case_scenario(7)
    faults = [scenario.draw(seed).faults[0] for seed in range(500)]
    sizes = {
        "bearing": (0.1, 0.25),
        "blockage": (0.1, 0.25),
        "leak": (0.05, 0.12),
        "sensor": (0.05, 0.2),
        "stuck": (0, 0),
    }
    kinds = [fault.name.split("_")[0] for fault in faults]
    assert all(70 < count < 130 for count in Counter(kinds).values())
    for kind, fault in zip(kinds, faults, strict=True):
        assert 10 <= fault.onset <= 20 and sizes[kind][0] <= abs(fault.size) <= sizes[kind][1]


def test_only_case_6_has_the_flag_and_it_rises_with_the_fault():
    assert "fault_flag" not in make_env(7).observation_names
    env = make_env(6)
    _, info = env.reset(seed=1)
    steps = [env.step(info["commands"]) for _ in range(450)]
    assert [step[0][-1] for step in steps] == [step[4]["fault"] != "healthy" for step in steps]
    assert steps[0][0][-1] == 0 and steps[-1][0][-1] == 1
    with pytest.raises(LumenError, match="Unknown observation"):
        make_env(7, observation=["p_cc", "fault_flag"])


@pytest.mark.parametrize("envelope", ["public", "full"])
@pytest.mark.parametrize("references", ["random", "known", "landing"])
def test_a_healthy_engine_keeps_the_limits_at_every_set_point(envelope, references):
    from lumen_id.control._task._trim import trim

    scenario = case_scenario(2, envelope=envelope, references=references)
    engine, task = Engine(envelope=envelope, health=()), scenario.task
    for setpoint in np.vstack([scenario.draw(seed).references[::40] for seed in range(3)]):
        _, commands = trim(engine, task, setpoint, engine.complete_inputs(None))
        values = dict(zip(engine.ports.outputs.names, engine.equilibrium(commands).outputs, strict=True))
        assert [values["p_cc"], values["r_of"]] == pytest.approx(setpoint)
        assert min(limit.margin(values[limit.name]) for limit in task.enforced) > 0


def test_more_valves_enforce_more_limits():
    two, five = (case_scenario(2, valves=valves).task for valves in (2, 5))
    assert [limit.name for limit in two.enforced] == ["r_of", "t_turbine", "n_otp", "n_ftp", "p_rc"]
    assert len(five.enforced) == len(two.limits) == 8 and five.minimise == "m_vent"


def test_starving_the_fuel_pump_is_a_reported_shutdown():
    env, terminated = make_env(2), False
    env.reset(seed=0)
    while not terminated:
        observation, reward, terminated, truncated, info = env.step([0.1, 0.8])
        assert np.isfinite(observation).all() and not truncated
    assert info["shutdown"] and reward < -200 and env.to_run().attrs["shutdown"]


@pytest.mark.parametrize("case", [1, 3, 7])
def test_the_hot_fire_task_starts_on_four_set_points_that_follow_the_pressure(case):
    env = make_env(case, valves=4)
    for seed in range(5):
        info = env.reset(seed=seed)[1]
        assert {name: info["truth"][name] for name in env.task.tracked} == pytest.approx(
            info["setpoint"], rel=1e-5
        )
        p_cc, r_of, t_lng, m_rc = env.episode.references.T
        assert 40 <= p_cc.min() < p_cc.max() <= 60 and set(r_of) == {3.0} and set(t_lng) == {270.0}
        np.testing.assert_allclose(m_rc, np.interp(p_cc, (40, 60), (1.6, 2.35)))
