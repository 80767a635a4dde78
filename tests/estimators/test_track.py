import json

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError, Workers
from lumen_id.cli import main
from lumen_id.datasets import make_run, write_table
from lumen_id.estimators import Filter, _smoother, default_noise, track, tune_noise


def ageing(samples, seed):
    rng = np.random.default_rng(seed)
    return 1 + rng.normal(0, 0.03, 2) + np.arange(samples)[:, None] * rng.normal(0, 5e-5, 2)


def errors(result, truth, skip=100):
    names = json.loads(result.attrs["factors"])
    missed = np.column_stack([result[name] for name in names]) - truth
    return missed[skip:], np.column_stack([result[f"{name}_std"] for name in names])[skip:]


def test_the_bands_hold_the_truth_and_smoothing_narrows_them(plant, series, run_of):
    model, found = plant(bend=0.1), {False: [], True: []}
    for seed in range(12):
        truth = ageing(600, seed)
        run = run_of(model, *series(model, 600, seed, truth))
        for smooth, results in found.items():
            results.append(errors(track(model, run, smooth=smooth), truth))
    (causal, causal_std), (smoothed, smoothed_std) = (
        np.hstack(results).reshape(2, -1) for results in found.values()
    )
    assert np.mean(np.abs(causal) < 1.96 * causal_std) > 0.9
    assert np.mean(np.abs(smoothed) < 1.96 * smoothed_std) > 0.9
    assert causal.std() < 0.004 and causal_std.mean() < 4 * causal.std()
    assert smoothed.std() < 0.8 * causal.std() and (smoothed_std <= causal_std * 1.001).all()


def test_the_smoother_dates_a_jump_and_does_not_depend_on_its_chunks(plant, series, run_of, monkeypatch):
    model, truth = plant(), np.ones((500, 2))
    truth[250:, 1] = 1.1
    run = run_of(model, *series(model, 500, 0, truth))
    result = track(model, run, smooth=True)
    (jump,) = json.loads(result.attrs["jumps"])
    assert jump["factors"] == ["cooling"] and jump["onset"] == pytest.approx(12.5, abs=0.11)
    assert jump["sizes"][0] == pytest.approx(0.1, abs=0.015)
    assert np.abs(np.delete(errors(result, truth, 0)[0], range(247, 253), axis=0)).max() < 0.01
    monkeypatch.setattr(_smoother, "_CHUNK", 70)
    np.testing.assert_allclose(track(model, run, smooth=True)["cooling"], result["cooling"], rtol=1e-9)


def test_it_is_causal_and_never_reads_the_truth(plant, series, run_of):
    model, truth = plant(), ageing(300, 1)
    run = run_of(model, *series(model, 300, 1, truth))
    whole = track(model, run.assign(drive=("time", truth[:, 0], {"units": "", "role": "truth"})))
    assert track(model, run.isel(time=slice(150))).equals(whole.isel(time=slice(150)))


def test_health_carries_over_from_the_last_firing(plant, series, run_of):
    model = plant()
    run = run_of(model, *series(model, 50, 2, np.full((50, 2), 0.9)))
    assert (
        track(model, run, initial={"drive": (0.9, 1e-3)})["drive_std"][0]
        < 1e-3
        < track(model, run)["drive_std"][0]
    )


def test_factors_that_act_alike_are_reported_and_keep_wide_bands(plant, series, run_of):
    model, truth = plant(twin=True), np.tile([0.92, 1.0, 1.0], (600, 1))
    run = run_of(model, *series(model, 600, 3, truth))
    result = track(model, run)
    assert json.loads(result.attrs["inseparable"]) == [["drive", "friction"]]
    missed, deviations = errors(result, truth)
    assert (np.abs(missed) < 1.96 * deviations)[:, [0, 2]].all()
    assert json.loads(track(plant(), run).attrs["inseparable"]) == []


def test_generic_factors_find_a_weakening_command_and_a_sensor_gain(plant, series, run_of):
    model, effect = plant(health=()), np.linspace(1, 0.88, 1500)
    commands, _ = series(model, 1500, 4)
    readings = model.simulate(commands * np.c_[effect, np.ones(1500)]) * [1, 1, 1.02, 1]
    readings += np.random.default_rng(0).standard_normal(readings.shape) * model.ports.outputs.array("noise")
    result = track(model, run_of(model, commands, readings)).isel(time=slice(-200, None)).mean()
    assert float(result["effectiveness_fuel"]) == pytest.approx(effect[-100], abs=0.015)
    assert float(result["effectiveness_air"]) == pytest.approx(1, abs=0.02)
    assert float(result["gain_flow"]) > float(result["gain_pressure"]) + 0.005


def test_tuning_finds_the_real_noise(plant, series, run_of):
    model, pairs = plant(), []
    for seed in range(5):
        commands, readings = series(model, 600, seed)
        readings[:, 2] += 0.04 * np.random.default_rng(seed + 50).standard_normal(600)
        pairs.append((commands, readings))
    runs = [run_of(model, *pair, name=f"run{i}") for i, pair in enumerate(pairs[1:])]
    tuned = tune_noise(model, runs, workers=Workers(1))
    before, after = (
        Filter(model, noise=n, jumps=False, glitches=False).run(*pairs[0]).whitened
        for n in (default_noise(model), tuned)
    )
    assert before[:, 2].std() > 2
    np.testing.assert_allclose(after.std(axis=0), 1, atol=0.1)


def test_data_that_do_not_fit_the_model_are_refused(plant, series, run_of):
    model = plant()
    commands, readings = series(model, 100, 5)
    run = run_of(model, commands, readings)
    with pytest.raises(LumenError, match="one run"):
        track(model, [run, run.assign_attrs(name="other")])
    with pytest.raises(LumenError, match="flow"):
        track(model, run.drop_vars("flow"))
    with pytest.raises(LumenError, match=r"Hz|sample"):
        track(model, make_run(0.1 * np.arange(100), {name: run[name].to_numpy() for name in run.data_vars}))
    with pytest.raises(LumenError, match="No reading"):
        track(model, run_of(model, commands, 1e6 * readings))


def test_the_command_writes_a_table_and_a_report_and_goes_on_past_a_bad_run(
    plant, series, run_of, tmp_path, capsys
):
    model = plant()
    model.save(tmp_path / "model.nc")
    for seed in range(3):
        run = run_of(model, *series(model, 120, seed))
        write_table(run.drop_vars("flow") if seed == 1 else run, tmp_path / f"logs/{seed}.csv")
    paths = [str(tmp_path / name) for name in ("model.nc", "logs", "out.csv", "health.html")]
    assert main(["track", *paths[:2], "--out", paths[2], "--report", paths[3]]) == 1
    assert "flow" in capsys.readouterr().err
    table = pd.read_csv(paths[2])
    assert (
        list(table)[:6] == ["run", "time", "drive", "drive_std", "cooling", "cooling_std"]
        and len(table) == 240
    )
    assert "No factor left its nominal value" in (tmp_path / "health.html").read_text()


def test_a_command_that_starts_late_is_waited_for(plant, series, run_of):
    model, health = plant(), np.ones((400, 2))
    health[200:, 0] = 0.85
    commands, readings = series(model, 400, 1, health)
    later = track(model, run_of(model, commands[7:], readings[7:]))
    commands[:7, 0] = commands[3:7, 1] = np.nan
    result, name = track(model, run_of(model, commands, readings)), model.ports.health[0].name
    assert (result[name][:7] == 1).all() and (result[f"{name}_std"][:7] > 0.05).all()
    np.testing.assert_allclose(result[name][7:], later[name])
    assert json.loads(result.attrs["jumps"])[0]["onset"] == pytest.approx(10, abs=0.1)
