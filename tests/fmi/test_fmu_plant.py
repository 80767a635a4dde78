"""Campaigns and closed loops on an FMU. It is a tank, exported here, whose C can be made to crash or hang."""

import shutil
import zipfile

import numpy as np
import psutil
import pytest
import tomli_w

from lumen_id import LumenError, evaluate, export, fit, read, simulate, track
from lumen_id.cli import main
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._export._fmu import compiled
from lumen_id.models._families._network import Weights

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")

RECIPE = {
    "duration": 20,
    "outputs": ["flow", "tank.level"],
    "inputs": {"pump": [0.1, 0.9]},
    "noise": {"flow": 0.01, "tank": {"level": 0.01}},
}
HEALTH, TRACK = {"health": {"efficiency": [0.85, 1.05]}}, {"track": {"tank.level": [4.5, 5.5]}}
TROUBLE = """
    static int steps;
    if (inputs[3] > 0 && ++steps > 50) {
        if (inputs[3] == 1) raise(SIGSEGV);
        for (volatile int forever = inputs[3] == 2; forever;) {}
        z[0] = NAN;
    }
"""


def tank():
    ports = Ports(
        dt=0.1,
        commands=Channels([Channel(name="pump", delay=1, nominal=0.5, scale=0.2)]),
        health=Channels(
            [
                Channel(name="efficiency", nominal=1.0, scale=0.05),
                Channel(name="leak"),
                Channel(name="trouble"),
            ]
        ),
        outputs=Channels(
            [Channel(name="flow", nominal=4.0), Channel(name="tank.level", unit="m", nominal=5.0)]
        ),
    )
    f, none = np.array([[0.5, 0, 0.5, 0.1, 0, 0, 0], [0.15, 0.85, 0, 0, -0.15, 0, 0]]), np.zeros((0, 7))
    return Network(ports, Weights(f, np.zeros((2, 0)), none, np.eye(2, 7), np.zeros((2, 0)), none))


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name, content in change({name: old.read(name) for name in old.namelist()}).items():
            new.writestr(name, content)
    return target


@pytest.fixture(scope="module")
def fmu(tmp_path_factory):
    def troubled(files):
        sources = {name[8:]: text.decode() for name, text in files.items() if name.startswith("sources/")}
        sources["tank.c"] = "#include <signal.h>\n" + sources["tank.c"].replace(
            "    equations(z", TROUBLE + "equations(z"
        )
        return files | compiled("tank", sources)

    folder = tmp_path_factory.mktemp("fmu")
    return rewritten(
        export(tank(), folder / "tank.fmu", to="fmu", source_only=True), folder / "plant.fmu", troubled
    )


def true_outputs(run, pump):
    inputs = np.c_[pump, run["efficiency"], run["leak"], np.zeros(len(pump))]
    return tank().simulate(inputs)


def test_a_campaign_logs_what_the_simulator_does_whatever_the_workers(fmu):
    faults = [{"names": ["leak"], "low": 0.2, "high": 0.5, "ramp": 2}, {"names": ["stuck_pump"]}]
    faults += [{"names": "sensor_flow", "mode": mode, "low": 0.1, "high": 0.1} for mode in ("gain", "frozen")]
    recipe = RECIPE | HEALTH | {"faults": faults, "settle": 30}
    runs, seen = simulate(fmu, recipe, runs=16, seed=3, workers=1), set()
    for run, again in zip(runs, simulate(fmu, recipe, runs=5, seed=3, workers=2), strict=False):
        assert run.identical(again)
    for run in runs:
        pump, labels, faulty = (
            run["pump"].values.copy(),
            run["fault"].values,
            run["fault"].values != "healthy",
        )
        mode = "".join(fault["mode"] for fault in run.attrs["faults"])
        seen.add((labels[-1], mode))
        assert not faulty[:66].any() and pump.min() >= 0.1 and pump.max() <= 0.9 and np.ptp(pump) > 0.3
        if labels[-1] == "stuck_pump":
            pump[faulty] = pump[~faulty][-1]
        expected = true_outputs(run, pump)
        np.testing.assert_allclose(np.c_[run["flow_true"], run["tank.level_true"]], expected, atol=1e-9)
        read_flow = expected[:, 0] * np.where(labels == "sensor_flow", 1.1, 1)
        if mode == "frozen":
            read_flow[faulty] = run["flow"].values[~faulty][-1]
        assert 0.003 < np.std(run["flow"] - read_flow) < 0.013
    assert len(seen) == 5
    assert (run["tank.level"].units, run["efficiency"].role, run["efficiency"].nominal) == ("m", "truth", 1)


def test_the_commands_lead_from_an_fmu_to_health_and_to_a_closed_loop(fmu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    leak = {"faults": [{"name": "leak", "size": 1, "onset": 5}], "limits": {"flow": [0, np.inf]}}
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(RECIPE | HEALTH | TRACK | leak))
    plant = ["--fmu", str(fmu), "--recipe", "recipe.toml", "--workers", "1"]
    assert main(["simulate", *plant, "--campaign", "health", "--runs", "9", "--out", "runs.nc"]) == 0
    runs = read("runs.nc")
    channels = {"inputs": ["pump"], "outputs": RECIPE["outputs"], "health": ["efficiency"]}
    model = fit(runs[:8], **channels, family="linear", effort="quick", workers=1)
    assert abs(track(model, runs[8])["efficiency"] - runs[8]["efficiency"])[50:].mean() < 0.01
    model.save("model.nc")
    (tmp_path / "task.toml").write_text(tomli_w.dumps({"commands": RECIPE["inputs"]} | TRACK))
    monkeypatch.setattr("lumen_id.control._pi._tuning._TRIALS", 20)
    assert main(["design", "runs.nc", "--task", "task.toml", "--model", "model.nc", "--out", "own.nc"]) == 0
    assert (
        main(["evaluate", *plant, "--model", "model.nc", "--controller", "mpc,own.nc", "--episodes", "2"])
        == 0
    )
    assert "plant.fmu" in capsys.readouterr().out
    assert main(["simulate", *plant, "--valves", "5", "--out", "other.nc"]) == 1


@pytest.mark.parametrize(
    ("kind", "words"), [(1, "crashed (Segmentation"), (2, "no step for 1 s"), (3, "DoStep")]
)
def test_a_run_that_crashes_hangs_or_fails_costs_only_itself(kind, words, fmu, tmp_path, capsys):
    recipe = RECIPE | {
        "timeout": 1,
        "fault_share": 0.3,
        "faults": [{"names": "trouble", "low": kind, "high": kind}],
    }
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    before = psutil.Process().children()
    options = ["--recipe", f"{tmp_path}/recipe.toml", "--runs", "4", "--seed", "4", "--workers", "1"]
    assert main(["simulate", "--fmu", str(fmu), *options, "--out", f"{tmp_path}/runs.nc"]) == 1
    assert read(tmp_path / "runs.nc").names == ["run_0001", "run_0002", "run_0003"]
    message = capsys.readouterr().err
    assert "Left out run_0000" in message and words in message
    assert set(psutil.Process().children()) <= set(before)


def test_a_crash_in_a_closed_loop_is_that_episodes_shutdown(fmu):
    recipe = RECIPE | TRACK | {"fault_share": 0.5, "faults": [{"names": "trouble", "low": 1, "high": 1}]}
    episodes = evaluate(controllers="pi", fmu=fmu, recipe=recipe, episodes=3, workers=1).episodes
    crashed = episodes["fault"] == "trouble"
    assert 0 < crashed.sum() < 3
    assert (episodes["shutdown"] == crashed).all()
    assert episodes["mape_tank.level"][~crashed].max() < 3


def test_a_fixed_parameter_differs_between_runs_only(fmu, tmp_path):
    def fixed(files):
        parts = files["modelDescription.xml"].split(b'causality="input"')
        joints = [b'causality="input"', *[b'causality="parameter" variability="fixed"'] * 3, b""]
        return files | {"modelDescription.xml": b"".join(map(bytes.__add__, parts, joints))}

    other, recipe = rewritten(fmu, tmp_path / "fixed.fmu", fixed), RECIPE | HEALTH | {"settle": 30}
    runs = simulate(
        other, recipe | {"faults": [{"names": "leak", "low": 0.2, "high": 0.5}]}, runs=8, workers=1
    )
    for run in runs:
        assert np.ptp(run["efficiency"].values) == 0 and len(set(run["fault"].values)) == 1
        np.testing.assert_allclose(run["tank.level_true"], true_outputs(run, run["pump"])[:, 1], atol=1e-9)
    assert np.diff(sorted([0.85, 1.05, *(run["efficiency"].values[0] for run in runs)])).max() < 0.04
    with pytest.raises(LumenError, match="only before a run"):
        simulate(other, recipe | {"faults": [{"name": "leak", "size": 1, "onset": 5}]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": {}}, "Unknown key 'input'"),
        ({"outputs": []}, "needs 'outputs'"),
        ({"outputs": ["flow", "tank_level"]}, "Did you mean 'tank.level'"),
        ({"inputs": {"flow": [0, 1]}}, "cannot be set"),
        ({"inputs": {"pump": [1, 0]}}, "lowest, highest"),
        ({"health": {"pump": [0, 1]}}, "two channels 'pump'"),
        ({"faults": [{"name": "stuck_valve"}]}, "Unknown input 'valve'"),
        ({"faults": [{"name": "leak", "when": 3}]}, "takes name, size, onset"),
        ({"excitation": {"signal": "noise"}}, "Unknown signal"),
        ({"duration": 1e9}, "'duration' must be"),
    ],
)
def test_a_wrong_recipe_is_refused_before_anything_runs(change, message, fmu):
    with pytest.raises(LumenError, match=message):
        simulate(fmu, RECIPE | change)


def test_a_file_that_cannot_run_here_is_refused(tmp_path):
    (tmp_path / "text.fmu").write_text("no archive")
    export(tank(), tmp_path / "sources.fmu", to="fmu", source_only=True)
    for name, message in ("none", "no FMU at"), ("text", "is not an FMU"), ("sources", "fmpy compile"):
        with pytest.raises(LumenError, match=message):
            simulate(tmp_path / f"{name}.fmu", RECIPE)
