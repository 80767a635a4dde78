import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from lumen_id import DivergenceError, LumenError
from lumen_id.cli import main
from lumen_id.datasets import make_run, write_table
from lumen_id.estimators import default_noise
from lumen_id.fitting import fit, predict, validate
from lumen_id.fitting._validation._residuals import ResidualTests
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights


def model_of(pole=0.8, gain=2.0, *, error=0.0, output="y"):
    """y = gain * lag(a, two samples late) - lag(b)."""
    f = np.array([[pole, 0, 1 - pole, 0, 0], [0, 0.5, 0, 0.5, 0]])
    weights = Weights(
        f,
        np.zeros((2, 0)),
        np.zeros((0, 5)),
        np.array([[gain, -1.0, 0, 0, 0]]),
        np.zeros((1, 0)),
        np.zeros((0, 5)),
    )
    commands = [Channel(name="a", delay=2, low=-1, high=1), Channel(name="b", low=-1, high=1)]
    sensor = Channel(
        name=output, unit="bar", delay=1, noise=0.05, error=error, error_time=3.0, low=-3, high=3
    )
    return Network(Ports(dt=0.1, commands=Channels(commands), outputs=Channels([sensor])), weights)


def run_of(seed, *, samples=600, drift=0.0, inputs=None, output="y"):
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.uniform(-1, 1, (samples // 10, 2)), 10, axis=0) if inputs is None else inputs
    keep = np.exp(-0.1 / 3.0)
    slow = drift * lfilter([np.sqrt(1 - keep**2)], [1, -keep], rng.normal(size=len(u)))
    y = model_of().simulate(u)[:, 0] + 0.05 * rng.normal(size=len(u)) + slow
    return make_run(0.1 * np.arange(len(u)), {"a": u[:, 0], "b": u[:, 1], output: y}, name=f"run{seed}")


def test_the_true_model_passes_every_check():
    runs = [run_of(seed) for seed in range(4)]
    runs[0]["y"][100:150] = np.nan
    result = validate(model_of(), runs)
    assert (result.warnings, result.notes) == ([], [])
    assert result.errors["rmse"].item() == pytest.approx(0.05, rel=0.05)
    assert 0.935 < result.errors["coverage"].item() < 0.965
    np.testing.assert_allclose(result.horizon, 0.05, rtol=0.1)
    np.testing.assert_allclose(result.responses["static_gain"], [[2.0, -1.0]])
    response = result.responses["response"].sel(input="a", direction="down", output="y")
    np.testing.assert_allclose(response[:6], [0, 0, 0, 0, 0.4, 0.72], atol=1e-9)


def test_errors_are_those_of_predict_after_the_warmup():
    model, run = model_of(0.75), run_of(0)
    error = (run["y"] - predict(model, run, warmup=30)["y"]).values[30:]
    found = validate(model, run, warmup=30).errors.sel(output="y")
    expected = [
        np.sqrt(np.mean(error**2)),
        error.mean(),
        np.abs(error).max(),
        np.sqrt(np.mean(error**2)) / run["y"][30:].std(),
    ]
    np.testing.assert_allclose([found[name] for name in ("rmse", "bias", "largest", "nrmse")], expected)


def test_a_wrong_time_constant_is_traced_to_its_input():
    result = validate(model_of(0.7), [run_of(seed) for seed in range(3)])
    assert result.residuals["whiteness_p"].item() < 1e-6
    assert result.residuals["independence_p"].sel(input="a") < 1e-6
    assert result.residuals["independence_p"].sel(input="b") > 0.01
    assert "inside the 95 % prediction interval" in result.warnings[0]


def test_a_slow_error_grows_with_the_horizon_as_theory_says():
    result = validate(model_of(error=0.3), [run_of(seed, samples=2000, drift=0.3) for seed in range(4)])
    errors = result.horizon.sel(output="y")
    for steps in (10, 20, 100):
        kept = default_noise(model_of(error=0.3)).offset_decay.item() ** steps
        expected = np.sqrt(0.05**2 + 0.3**2 * (1 - 2 * kept * np.exp(-steps / 30) + kept**2))
        assert errors.sel(horizon=steps) == pytest.approx(expected, rel=0.15)
    assert errors.sel(horizon=1) < 0.12
    assert 0.92 < result.errors["coverage"].item() < 0.98


@pytest.mark.parametrize("pole", [0.0, 0.9])
def test_one_lag_in_twenty_leaves_its_band_by_chance(pole):
    rng, outside, rejected = np.random.default_rng(0), [], []
    for _ in range(150):
        tests = ResidualTests(["u"], ["e"], 20)
        for samples in (500, 150):
            noise = rng.normal(size=(samples, 1)) * np.linspace(0.5, 2, samples)[:, None]
            errors = np.where(rng.random((samples, 1)) < 0.1, np.nan, lfilter([1], [1, -pole], noise, axis=0))
            tests.add(np.repeat(rng.normal(size=(samples // 10, 1)), 10, axis=0), errors)
        found = tests.result()
        outside.append(
            [
                (abs(found[n]) > found[f"{n}_band"]).values.mean()
                for n in ("autocorrelation", "input_correlation")
            ]
        )
        rejected.append([found["whiteness_p"].item() < 0.05, found["independence_p"].item() < 0.05])
    (own, cross), (coloured, dependent) = np.mean(outside, axis=0), np.mean(rejected, axis=0)
    assert 0.025 < cross < 0.075
    assert dependent < 0.07
    assert coloured == 1 if pole else 0.035 < own < 0.065 and 0.01 < coloured < 0.1


def test_leaving_the_training_range_is_flagged_with_time_and_channel():
    run = run_of(0)
    run["b"][400:] = 1.5
    result = validate(model_of(), run)
    assert result.runs["outside"].item() == pytest.approx(1 / 3, abs=0.01)
    assert any("from 40 s on, mostly in 'b'" in warning for warning in result.warnings)
    assert predict(model_of(), run, interval=0.95)["outside"][400:].all()


def test_an_unseen_combination_inside_every_range_is_flagged():
    def together(seed, sign):
        a = np.repeat(np.random.default_rng(seed).uniform(-1, 1, 100), 10)
        return run_of(seed, inputs=np.column_stack([a, sign * a + 0.01 * np.sin(np.arange(1000))]))

    model = fit(
        [together(seed, 1) for seed in range(3)],
        inputs=["a", "b"],
        outputs=["y"],
        family="linear",
        effort="quick",
    )
    same, opposed = validate(model, [together(7, 1), together(8, -1)]).runs["outside"].values
    assert same < 0.02
    assert opposed > 0.5


def test_a_diverging_run_is_reported_and_the_rest_go_on():
    wild = run_of(1)
    wild["a"][300:] = 1e6
    result = validate(model_of(), [run_of(0), wild])
    assert result.runs["run"].values.tolist() == ["run0"]
    assert "run 'run1' at 30.4 s, first in 'y'" in result.failures[0]
    assert result.failures[0] in result.warnings
    with pytest.raises(DivergenceError):
        validate(model_of(), wild)
    with pytest.raises(LumenError, match="no measurements"):
        validate(model_of(), wild.assign(y=wild["y"] * np.nan))


def test_an_integrator_has_no_static_gain():
    model = model_of()
    model = Network(
        model.ports, replace(model.weights, f=np.array([[1, 0, 0.01, 0, 0], [0, 0.5, 0, 0.5, 0.0]]))
    )
    assert validate(model, run_of(0)).responses["static_gain"].isnull().all()


def test_the_commands(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "<b>$y$"
    model_of(output=name).save("model.nc")
    for seed in range(2):
        write_table(run_of(seed, output=name), f"logs/run{seed}.csv")
    assert main(["validate", "model.nc", "logs", "--json", "--report", "report.html"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["outputs"][name]["rmse_by_horizon"]["10"] == pytest.approx(0.05, rel=0.15)
    assert [run["name"] for run in printed["runs"]] == ["run0", "run1"]
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 2 and page.count('class="panel"') == 8 and name not in page
    assert main(["validate", "model.nc", "logs/run0.csv"]) == 0
    assert "RMS error" in capsys.readouterr().out

    assert main(["predict", "model.nc", "logs/run0.csv", "--warmup", "20", "--out", "one.csv"]) == 0
    assert list(pd.read_csv("one.csv")) == ["time", name]
    write_table(run_of(2).drop_vars("b"), "logs/lacking.csv")
    assert main(["predict", "model.nc", "logs", "--interval", "--out", "all.csv"]) == 1
    assert "lacking.csv" in capsys.readouterr().err
    table = pd.read_csv("all.csv")
    assert list(table) == ["run", "time", name, f"{name}_low", f"{name}_high", "outside"]
    assert len(table) == 1200


def test_whiteness_is_tested_where_a_sensor_is_read_at_every_other_sample():
    white, coloured = run_of(0, samples=3000), run_of(0, samples=3000)
    coloured["y"].values[:] += 0.2 * np.sin(0.9 * np.arange(3000))
    for run in white, coloured:
        run["y"].values[::2] = np.nan
    assert validate(model_of(), white).residuals["whiteness_p"] > 0.01
    assert "not white" in validate(model_of(), coloured).notes[0]
