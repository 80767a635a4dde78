import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError, Workers
from lumen_id.cli import main
from lumen_id.datasets import make_run, save_runs, write_table
from lumen_id.estimators import Filter, default_noise, track, tune_noise
from lumen_id.estimators._filter import _smoother
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights
from lumen_id.reports import health_report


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


@pytest.fixture
def pump():
    """One sensor, so that the tracker is blind without it. The sensor's noise is 0.3."""

    def build(noise=0.3):
        none = np.zeros((0, 4))
        weights = Weights(
            np.array([[0.8, 0.2, 0.06, 0]]), np.zeros((1, 0)), none, np.eye(1, 4), np.zeros((1, 0)), none
        )
        speed = Channel(
            name="speed", nominal=60, scale=10, low=35, high=85, noise=noise, error=0.03, error_time=1
        )
        drive = Channel(name="drive", nominal=0.6, scale=0.1, low=0.4, high=0.8)
        wear = Channel(name="eta", nominal=1, scale=0.05, low=0.8, high=1.05)
        groups = {"commands": drive, "outputs": speed, "health": wear}
        return Network(Ports(dt=0.05, **{key: Channels([one]) for key, one in groups.items()}), weights)

    return build


def pumped(model, eta, seed=0, hold=20, noise=0.3):
    rng = np.random.default_rng(seed)
    drive = np.repeat(rng.uniform(0.4, 0.8, len(eta) // hold), hold)
    return drive, model.simulate(np.c_[drive, eta])[:, 0] + noise * rng.standard_normal(len(eta))


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize(("step", "hold"), [(1e-9, 20), (1e-9, 1000), (0.3, 1000), (0.3, 20), (2.0, 20)])
def test_a_frozen_sensor_is_not_followed_and_the_band_widens(pump, run_of, smooth, step, hold):
    model = pump(np.hypot(0.3, step / 12**0.5))
    for seed in range(4):
        drive, speed = pumped(model, np.full(1000, 0.95), seed, hold)
        speed = step * np.round(speed / step)
        speed[500 + 3 * seed :] = speed[500 + 3 * seed]
        result = track(model, run_of(model, drive, speed), smooth=smooth)
        assert (np.abs(result["eta"] - 0.95) < 4 * result["eta_std"])[450:].all()
        assert result["eta_std"][-1] > 3 * result["eta_std"][490] and not result["jump"].any()
        (gap,) = json.loads(result.attrs["gaps"])
        assert (gap["channel"], gap["cause"]) == ("speed", "frozen") and 25 <= gap["start"] < 28
        assert "to the end" in result.attrs["not_assessed"]


@pytest.mark.parametrize("hold", [20, 500])
@pytest.mark.parametrize("sensor", ["coarse", "quiet", "noise-free", "sparse", "held"])
def test_a_sensor_that_rightly_repeats_or_pauses_is_used(pump, run_of, sensor, hold):
    noise, step = {"coarse": (0.3, 1.0), "quiet": (0.02, 0.3), "noise-free": (0, 1e-6)}.get(
        sensor, (0.3, 1e-9)
    )
    model, eta = pump(np.hypot(noise, step / 12**0.5)), np.where(np.arange(1500) < 800, 1.0, 0.8)
    drive, speed = pumped(model, eta, 1, hold, noise)
    speed = step * np.round(speed / step)
    if sensor in ("sparse", "held"):
        speed = np.where(np.arange(1500) % 5, np.nan, speed) if sensor == "sparse" else speed[::5].repeat(5)
    for smooth in (False, True):
        result = track(model, run_of(model, drive, speed), smooth=smooth)
        assert np.abs(result["eta"] - eta)[np.r_[200:780, 900:1500]].max() < 0.025
        assert result["eta_std"][[780, -1]].max() < 0.006
        assert result.attrs["outliers"] == "{}"
        assert result.attrs["gaps"] == "[]" and result.attrs["not_assessed"] == '""'


def test_a_sensor_that_rests_at_the_end_of_its_scale_is_not_frozen(pump, run_of):
    model, drive = pump(), np.repeat([0.6, 0.09], 200)
    speed = model.simulate(drive[:, None])[:, 0] + 0.3 * np.random.default_rng(0).standard_normal(400)
    speed[222:] = 9.2
    outputs = Channels([replace(model.ports.outputs[0], low=9.2)])
    commands = Channels([replace(model.ports.commands[0], low=0.09)])
    model = Network(replace(model.ports, commands=commands, outputs=outputs), model.weights)
    assert track(model, run_of(model, drive, speed)).attrs["gaps"] == "[]"


def test_a_glitch_is_counted_and_not_smoothed_into_the_result(pump, run_of):
    model = pump()
    drive, speed = pumped(model, np.full(400, 0.95))
    speed[:2], speed[200:203], speed[-2:] = 80.0 - np.arange(2), -9999.0, 0.0
    result = track(model, run_of(model, drive, speed), smooth=True)
    assert np.abs(result["eta"] - 0.95).max() < 0.01 and not result["jump"].any()
    assert json.loads(result.attrs["outliers"])["speed"] >= 4 and result.attrs["not_assessed"] == '""'


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("short", "too short"),
        ("unread", "usable reading for"),
        ("lost", "&#x27;drive&#x27; was missing"),
        ("outside", "outside the range"),
    ],
)
def test_a_run_that_cannot_show_health_is_not_assessed(pump, run_of, tmp_path, trouble, reason):
    model = pump()
    drive, speed = pumped(model, np.ones(400))
    if trouble == "short":
        drive, speed = drive[:5], speed[:5]
    elif trouble == "unread":
        speed[50:350] = np.nan
    elif trouble == "lost":
        drive[300:] = np.nan
    else:
        drive, speed = drive + 0.6, speed + 30
    health_report(track(model, run_of(model, drive, speed)), tmp_path / "health.html")
    page = (tmp_path / "health.html").read_text()
    assert 'unassessed">Not assessed.' in page and reason in page
    model.save(tmp_path / "model.nc")
    save_runs([run_of(model, drive, speed)], tmp_path / "run.nc")
    paths = [str(tmp_path / name) for name in ("model.nc", "run.nc", "health.csv")]
    assert main(["track", *paths[:2], "--out", paths[2]]) == 1


def test_natural_mistakes_get_an_answer(pump, run_of, tmp_path):
    model = pump()
    drive, speed = pumped(model, np.full(40, 0.9))
    run = run_of(model, drive, speed)
    model.save(path := tmp_path / "model.nc")
    assert track(path, run, initial={"ETA": 0.9})["eta"][0] == pytest.approx(0.9, abs=0.01)
    assert Filter(str(path), noise=default_noise(path)).model.ports == model.ports
    for mistake, message in [
        (lambda: track(run, model), "order of the arguments"),
        (lambda: track(model, run, initial={"eta": 1e200}), "cannot start from"),
        (lambda: track(model, run, initial={"eta": 90}), "cannot start from"),
        (lambda: track(model, run, initial={"eta": "low"}), "cannot start from"),
        (lambda: track(model, run, initial=0.9), "by name"),
        (lambda: track(model, run, noise=0.1), "default_noise"),
        (lambda: track(model, run_of(model, 100 * drive, speed)), "No value of 'drive'"),
        (lambda: default_noise(model, ageing=1e200), "ageing"),
        (lambda: health_report(run, tmp_path / "health.html"), "results of track"),
    ]:
        with pytest.raises(LumenError, match=message):
            mistake()
