import json
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from lumen_id import LumenError, Workers, read
from lumen_id.cli import main
from lumen_id.control import Fault
from lumen_id.engine import (
    HEALTH,
    Campaign,
    Engine,
    case_logs,
    case_scenario,
    engine_task,
    simulate,
    write_campaign,
)
from lumen_id.engine._campaigns import _campaign, _files

ONE = Workers(1)


def assert_same(runs, others):
    assert len(runs) == len(others)
    for run, other in zip(runs, others, strict=True):
        xr.testing.assert_equal(run, other)


@pytest.mark.parametrize("campaign", ["excitation", "health", "faults"])
@pytest.mark.parametrize(("envelope", "valves"), [("public", 2), ("full", 2), ("full", 5)])
def test_campaigns_keep_the_limits(campaign, envelope, valves):
    for run in simulate(campaign, runs=10, envelope=envelope, valves=valves, workers=ONE):
        assert not run.attrs["shutdown"]
        for limit in engine_task(envelope=envelope, valves=valves).enforced:
            assert limit.margin(run[f"{limit.name}_true"].values).min() >= 0, (run.attrs["name"], limit.name)


def test_excitation_covers_the_envelope_and_the_model_replays_it():
    runs = simulate("excitation", runs=10, envelope="public", workers=ONE)
    for name, low, high in ("p_cc_true", 35, 50), ("r_of_true", 2.7, 3.9), ("u_tfv", 0.11, 0.69):
        values = np.concatenate([run[name] for run in runs])
        assert values.min() < low and values.max() > high
    replay = Engine(envelope="public", outputs=["t_rc"]).simulate(
        np.column_stack([runs[0]["u_tfv"], runs[0]["u_tov"]])
    )
    np.testing.assert_allclose(replay[:, 0], runs[0]["t_rc"], rtol=0.03)


def test_health_is_truth_and_faults_are_labels():
    run = simulate("health", health=["eta_ft"], workers=ONE)[0]
    assert [name for name in HEALTH if np.ptp(run[name].values)] == ["eta_ft"]
    assert [run[name].attrs["role"] for name in ("u_tfv", "p_cc", "eta_ft", "fault")] == [
        "command",
        "sensor",
        "truth",
        "label",
    ]
    runs = simulate("faults", runs=60, duration=6, workers=ONE)
    last = [str(run["fault"].values[-1]) for run in runs]
    assert 4 <= last.count("healthy") <= 22
    assert {label.split("_")[0] for label in last} >= {
        "bearing",
        "blockage",
        "leak",
        "sensor",
        "stuck",
        "slow",
        "eta",
    }
    assert all(run["fault"].values[0] == "healthy" for run in runs)


def test_a_case_runs_under_feedback_with_chosen_faults_and_ageing():
    faults = [Fault("bearing_otp", 0.1, 10), Fault("sensor_t_rc", 0.1, 20)]
    run = simulate(
        case=3,
        seed=4,
        envelope="public",
        faults=faults,
        ageing=[Fault("eta_ft", -0.05, ramp=30)],
        workers=ONE,
    )[0]
    assert list(dict.fromkeys(run["fault"].values)) == ["healthy", "bearing_otp", "bearing_otp+sensor_t_rc"]
    assert run["eta_ft"][-1] == pytest.approx(0.95)
    assert np.abs(run["p_cc_true"] / run["p_cc_ref"] - 1).mean() < 0.03
    np.testing.assert_array_equal(
        run["p_cc_ref"], case_scenario(3, envelope="public").draw(4).references[:, 0]
    )


def test_case_logs_come_from_the_episodes_own_engine():
    log = case_logs(4, 7)[0]
    commands = np.column_stack([log["u_tfv"], log["u_tov"]])
    errors = [
        np.abs(Engine(parameters, outputs=["n_ftp"]).simulate(commands)[:, 0] / log["n_ftp"] - 1).mean()
        for parameters in (case_scenario(4).engine_parameters(7), None)
    ]
    assert errors[0] < 0.003 and errors[1] > 4 * errors[0]
    assert log.sizes["time"] == 1201 and "parameters" not in log.attrs
    np.testing.assert_array_equal(case_logs(4, 7, noise=0)[0]["u_tfv"], log["u_tfv"])


def test_hot_fire_starts_cold_ends_shut_down_and_has_gaps():
    run = simulate("faults", faults=[Fault("leak_lox", 0.05, 5)], duration=20, style="hot-fire", workers=ONE)[
        0
    ]
    main_stage = run.where(run["phase"] == "main", drop=True)
    assert max(run["p_cc_true"][0], run["p_cc_true"][-1]) < 1.5 < 30 < main_stage["p_cc_true"].min()
    assert run["time"][run["fault"] != "healthy"][0] == pytest.approx(main_stage["time"][0] + 5)
    shares = [float(run[name].notnull().mean()) for name in ("p_cc", "m_lox", "t_rc")]
    assert shares == pytest.approx([1, 0.5, 0.25], abs=0.03)
    steps = run["p_cc"].dropna("time").values * 4096 / 250
    np.testing.assert_allclose(steps, steps.round(), atol=1e-9)


def test_runs_depend_on_seed_and_number_alone(monkeypatch):
    monkeypatch.setattr(_campaign, "_SAMPLES_PER_TASK", 200)
    alone = simulate("health", runs=5, duration=5, workers=ONE)
    assert_same(simulate("health", runs=7, duration=5, workers=Workers(2))[:5], alone)
    assert not np.array_equal(simulate("health", seed=1, duration=5)[0]["p_cc"], alone[1]["p_cc"])


def test_an_interrupted_campaign_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "SAMPLES_PER_PART", 250)
    campaign, folder, made = Campaign(campaign="faults", runs=7, duration=5), tmp_path / "runs", []
    make = Campaign.make

    def interrupted_once(self, indices):
        made.append(indices.start)
        if made == [0, 2, 4]:
            raise KeyboardInterrupt
        return make(self, indices)

    monkeypatch.setattr(Campaign, "make", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        write_campaign(folder, campaign, workers=ONE)
    with pytest.raises(LumenError):
        read(folder)
    with pytest.raises(LumenError, match="something other than this campaign"):
        write_campaign(folder, Campaign(campaign="faults", runs=7, duration=5, seed=1), workers=ONE)
    write_campaign(folder, campaign, workers=ONE)
    assert made == [0, 2, 4, 4, 6]
    assert_same(read(folder), simulate("faults", runs=7, duration=5, workers=ONE))


def test_processes_write_the_same_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "SAMPLES_PER_PART", 250)
    write_campaign(tmp_path / "runs", Campaign(case=7, runs=5, duration=5), workers=Workers(2))
    assert_same(read(tmp_path / "runs"), simulate(case=7, runs=5, duration=5, workers=ONE))


def test_another_process_makes_the_same_runs():
    campaign = Campaign(case=7, duration=5)
    made = Workers(2).map(lambda _: (os.getpid(), campaign.make(range(1))), range(10**5))
    assert_same(next(runs for pid, runs in made if pid != os.getpid()), campaign.make(range(1)))


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(LumenError, match="new folder"):
        write_campaign(tmp_path, Campaign(campaign="excitation"))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a campaign"),
        ({"campaign": "health", "case": 2}, "either a campaign"),
        ({"case": 8}, "Unknown case"),
        ({"campaign": "faults", "runs": 0}, "1 run or more"),
        ({"campaign": "faults", "duration": 1e9}, "Choose 0.05 to"),
        ({"campaign": "faults", "runs": 10**6}, "write_campaign"),
        ({"campaign": "faults", "faults": [Fault("leak")]}, "Unknown fault"),
        ({"campaign": "faults", "faults": ["leak_lox"]}, "Fault"),
        ({"campaign": "faults", "faults": [Fault("leak_lox", 5.0)]}, "share"),
        ({"campaign": "faults", "health": ["eta_ft"]}, "only in the health campaign"),
    ],
)
def test_bad_campaigns_are_refused(options, message):
    with pytest.raises(LumenError, match=message):
        simulate(**options)


def test_simulate_command(tmp_path, capsys):
    out = str(tmp_path / "runs.nc")
    assert (
        main(["simulate", "--case", "6", "--runs", "2", "--seed", "3", "--envelope", "public", "--out", out])
        == 0
    )
    assert_same(read(out), simulate(case=6, runs=2, seed=3, envelope="public"))
    for recipe in (Path(__file__).parents[3] / "datasets").glob("campaign_*.toml"):
        assert main(["simulate", "--recipe", str(recipe), "--runs", "1", "--out", out]) == 0
        assert len(read(out)) == 1
    (bad := tmp_path / "bad.toml").write_text('campaign = "health"\nrunz = 3')
    assert main(["simulate", "--recipe", str(bad), "--out", out]) == 1
    assert "runz" in capsys.readouterr().err


def test_calibrate_command_compares_the_shipped_engine(capsys):
    assert main(["calibrate", "--check", "--json"]) == 0
    assert {figure["met"] for figure in json.loads(capsys.readouterr().out)} == {True, None}
