import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lumen_id import LumenError, read
from lumen_id.cli import main
from lumen_id.control import Fault
from lumen_id.engine import GasGeneratorEngine, make_start_up_env, simulate
from lumen_id.engine._gas_generator._physics import X


def fire(campaign="firings", **options):
    return simulate(campaign, plant="gas-generator", workers=1, **options)


def during(run, phase):
    return run.isel(time=run["phase"].values == phase)


def test_it_rests_at_its_design_point():
    engine = GasGeneratorEngine()
    rest = dict(zip(engine.ports.outputs.names, engine.equilibrium().outputs, strict=True))
    design = {"p_cc": 100, "r_of": 5.2, "r_gg": 0.9, "n_otp": 13_500, "n_ftp": 34_900, "thrust": 815}
    assert {name: rest[name] for name in design} == pytest.approx(design, rel=1e-3)
    assert 850 < rest["t_gg"] < 950  # from the energy balance, and not a parameter
    assert engine.settles()


def test_away_from_it_the_chamber_follows_the_flow_and_the_pumps_their_similarity_law():
    engine = GasGeneratorEngine()
    high, low = engine.equilibrium(), engine.equilibrium([0.37, 0.38, 0.61])
    share = dict(zip(engine.ports.outputs.names, low.outputs / high.outputs, strict=True))
    assert 0.75 < share["p_cc"] < 0.85
    assert low.state[X.m_oc] / high.state[X.m_oc] == pytest.approx(share["p_cc"], rel=0.01)
    assert share["p_lh2"] == pytest.approx(share["n_ftp"] ** 2, rel=0.04)


def test_a_finer_integration_gives_the_same_firing():
    run, results = fire(noise=0)[0], []
    for engine in GasGeneratorEngine(), GasGeneratorEngine(substeps=200):
        inputs = np.column_stack([run[name] for name in engine.ports.inputs.names])
        results.append(engine.simulate(inputs, engine.augment(engine.cold_state, inputs[0]))[:, 0])
    np.testing.assert_allclose(*results, atol=1.0)
    np.testing.assert_allclose(results[0], run["p_cc"], atol=1.0)


def test_a_firing_goes_from_idle_through_two_holds_and_back():
    runs = fire(runs=20)
    for run in runs:
        assert list(dict.fromkeys(run["phase"].values)) == ["idle", "start", "hold", "ramp", "shutdown"]
        assert during(run, "idle")["n_ftp"].max() == 0
        assert run["p_cc_true"][[0, -1]].values == pytest.approx(1, abs=0.01)
        assert during(run, "hold")["p_cc"][[50, -1]].values == pytest.approx([100, 80], rel=0.04)
        assert during(run, "hold")["t_gg"].max() < 1000
        assert set(run["fault"].values) == {"healthy"}
    assert 0.2 < np.std([run["p_cc_true"][250] for run in runs]) < 1.5
    assert runs[0]["u_starter"].attrs["role"] == "command"


def test_a_faulty_firing_is_the_healthy_one_until_its_first_effect():
    kinds = set()
    for faulty, sound in zip(fire("faults", runs=30), fire(runs=30), strict=True):
        if not faulty.attrs["faults"]:
            np.testing.assert_array_equal(faulty["p_cc"], sound["p_cc"])
            assert "first_effect" not in faulty.attrs
            continue
        (fault,), first, channel = (
            faulty.attrs[k] for k in ("faults", "first_effect", "first_effect_channel")
        )
        kinds.add(fault["name"].split("_")[0])
        assert fault["onset"] < first < fault["onset"] + 0.3
        difference = np.abs(faulty[channel] - sound[channel])
        assert difference.sel(time=slice(fault["onset"])).max() == 0
        assert difference.sel(time=first, method="nearest") > 0
        labelled = faulty["time"].values[faulty["fault"].values == fault["name"]]
        assert labelled[0] == pytest.approx(fault["onset"])
    assert kinds == {"late", "slow", "weak"}


def test_each_fault_of_the_start_does_what_its_name_says():
    def faulty(name, size):
        return fire(faults=[Fault(name, size)], noise=0)[0]

    def when(run, name, level):
        return run["time"].values[(run[name] > level).values.argmax()]

    sound = fire(noise=0)[0]
    late = faulty("late_ignition_cc", 0.4)
    assert when(late, "p_cc", 1.3) - when(sound, "p_cc", 1.3) == pytest.approx(0.4, abs=0.05)
    slow = faulty("slow_vch", 0.5)
    assert when(slow, "x_vch", 0.9) - 2 == pytest.approx(2 * (when(sound, "x_vch", 0.9) - 2), abs=0.12)
    assert when(faulty("weak_starter", 0.3), "p_cc", 50) > when(sound, "p_cc", 50) + 0.15
    assert faulty("weak_starter", 1.0)["p_cc"].sel(time=slice(4.5)).max() < 5


def test_a_start_up_episode_continues_the_sequence_and_feels_its_faults():
    env = make_start_up_env()
    sound = env.reset(seed=3)[1]
    weak = env.reset(seed=3, options={"faults": [Fault("weak_starter", 0.3)]})[1]
    assert 20 < sound["truth"]["p_cc"] < 35
    assert weak["truth"]["n_ftp"] < 0.85 * sound["truth"]["n_ftp"]
    assert (sound["fault"], weak["fault"]) == ("healthy", "weak_starter")


def test_too_much_oxygen_crosses_the_red_line():
    env = make_start_up_env()
    env.reset(seed=0)
    while not any((step := env.step([1.0, 0.25, 0.6]))[2:4]):
        pass
    assert step[2]
    assert step[4]["truth"]["t_gg"] > 1300


def test_the_environment_is_registered_and_passes_the_checker():
    check_env(gymnasium.make("lumen_id/StartUp-v0", normalise=True).unwrapped, skip_render_check=True)
    many = gymnasium.make_vec("lumen_id/StartUp-v0", 3).reset(seed=5)[0]
    np.testing.assert_array_equal(many[1], make_start_up_env().reset(seed=6)[0])


def test_the_command_writes_firings(tmp_path):
    path = tmp_path / "firings.nc"
    options = ["--plant", "gas-generator", "--campaign", "faults", "--runs", "2", "--duration", "12"]
    assert main(["simulate", *options, "--out", str(path)]) == 0
    stored, made = read(path)[0], fire("faults", duration=12)[0]
    np.testing.assert_allclose(stored["p_cc"], made["p_cc"], rtol=1e-6)
    assert stored.attrs["first_effect"] == made.attrs["first_effect"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"campaign": "health"}, "firings"),
        ({"valves": 5}, "no option 'valves'"),
        ({"duration": 3}, "duration"),
        ({"faults": [Fault("weak_starter", 30)]}, "from 0 to 1"),
        ({"faults": [Fault("leak_lng", 0.1)]}, "leak_lng"),
        ({"parameters": {"starter_flow": -1}}, "starter_flow"),
    ],
)
def test_what_this_engine_cannot_do_is_refused(options, message):
    with pytest.raises(LumenError, match=message):
        fire(**options)
