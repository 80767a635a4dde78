"""Plants unlike the rig: a slow one with a long dead time, one that rings, and one that is oversampled."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import Workers, fit
from lumen_id.datasets import make_run
from lumen_id.diagnosis import diagnose, fit_diagnoser, load_diagnoser, status


def steps(rng, samples, low, high, shortest):
    return np.repeat(rng.uniform(low, high, samples), rng.integers(shortest, 4 * shortest, samples))[:samples]


def through(numerator, denominator, signal):
    return signal[0] + lfilter(numerator, denominator, signal - signal[0])


def oven(seed, samples=1200, gain=1.0):
    """A heater with 12 samples of dead time warms the core, which warms the wall."""
    rng = np.random.default_rng(seed)
    power = steps(rng, samples, 2, 8, 30)
    core = through(np.r_[np.zeros(13), 0.05], [1, -0.95], 30 * gain * power)
    wall = through([0, 0.03], [1, -0.97], 0.6 * core)
    noise = rng.normal(0, [0.25, 0.15], (samples, 2)).T
    channels = {"u_heat": power, "core": 293 + core + noise[0], "wall": 293 + wall + noise[1]}
    return make_run(2.0 * np.arange(samples), channels, name=f"oven_{seed}")


def line(seed, samples=1200):
    """A curved valve feeds a lightly damped line."""
    rng = np.random.default_rng(seed)
    valve = steps(rng, samples, 0.25, 0.8, 20)
    opening = through([0, 0.3], [1, -0.7], valve)
    pressure = through([0, 0.08], [1, -1.87, 0.95], 1 + 6 * opening**1.7)
    flow = 4 * opening * np.sqrt(pressure.clip(0))
    noise = rng.normal(0, [0.012, 0.02], (samples, 2)).T
    channels = {"u_valve": valve, "pressure": pressure + noise[0], "flow": flow + noise[1]}
    return make_run(0.005 * np.arange(samples), channels, name=f"line_{seed}")


@pytest.fixture(scope="module")
def diagnoser():
    runs = [oven(seed) for seed in range(10)]
    model = fit(
        runs[:4], inputs="u_heat", outputs=["core", "wall"], family="linear", effort="quick", workers=1
    )
    return fit_diagnoser(runs[4:], model=model, workers=1)


def test_a_start_in_motion_behind_a_dead_time_is_no_fault(diagnoser):
    found = []
    for seed in range(30, 42):
        run = oven(seed, 1500)
        move = np.flatnonzero(np.diff(run["u_heat"]))[2]
        found.append(status(diagnose(diagnoser, run.isel(time=slice(move + seed - 28, None)))))
    assert "fault" not in found and found.count("healthy") >= 9


@pytest.mark.parametrize("every", [2, 5, 10])
def test_nor_is_a_slow_sensor_there(diagnoser, every):
    for seed in range(30, 42):
        run = oven(seed, 300)
        run["core"][np.arange(300) % every != 1] = np.nan
        assert status(diagnose(diagnoser, run)) != "fault", seed


def test_a_loss_from_the_first_sample_still_is(diagnoser):
    assert {status(diagnose(diagnoser, oven(seed, 300, gain=0.9))) for seed in range(30, 36)} == {"fault"}


def test_a_command_that_is_impossible_from_the_start_is_reported_as_lost(diagnoser):
    run = oven(30, 400)
    run["u_heat"][:200] = -999
    assert set(diagnose(diagnoser, run)["fault"][10:200].to_numpy()) == {"command_u_heat"}


def test_spikes_that_hide_in_the_ringing_do_not_widen_the_limits():
    runs, rng = [line(seed) for seed in range(12)], np.random.default_rng(0)
    model = fit(runs[:6], inputs="u_valve", outputs=["pressure", "flow"], effort="quick", workers=1)
    spoiled = [run.copy(deep=True) for run in runs[6:]]
    for run in spoiled:
        for name in ("pressure", "flow"):
            run[name].values[rng.integers(0, 1200, 6)] += rng.choice([-1, 1], 6) * rng.uniform(0.2, 0.8, 6)
    clean, found = (fit_diagnoser(data, model=model, workers=1) for data in (runs[6:], spoiled))
    assert clean.summary["outliers"] == {}
    assert all(found.summary["outliers"][name]["count"] >= 33 for name in ("pressure", "flow"))
    np.testing.assert_allclose(*(np.diag(d.limits.residual_covariance) for d in (found, clean)), rtol=0.2)


def oversampled(seed, slower=1.0):
    """A valve with a lag of 0.2 s fills a tank, at 100 Hz. Halfway, the valve becomes so many times slower."""
    rng, position, level, rows = np.random.default_rng(seed), 0.5, 0.5, []
    commands = np.r_[np.full(100, 0.5), np.repeat(rng.uniform(0.3, 0.7, 24), 200)]
    for k, command in enumerate(commands):
        rows.append((position, level))
        level += (position - level) / 100
        position += (command - position) / (20 * (slower if 2 * k > len(commands) else 1))
    x, y = np.transpose(rows + rng.normal(0, 0.003, (len(rows), 2)))
    return make_run(0.01 * np.arange(len(x)), {"u_in": commands, "x_in": x, "level": y}, name=f"fill_{seed}")


def test_a_given_model_that_is_oversampled_keeps_the_plants_time_scale(tmp_path):
    channels = {"inputs": ["u_in"], "outputs": ["x_in", "level"], "workers": Workers(1)}
    model = fit(oversampled(9), family="linear", order=2, effort="quick", **channels)
    fit_diagnoser([oversampled(seed) for seed in range(3)], model=model, **channels).save(tmp_path / "d.nc")
    found = load_diagnoser(tmp_path / "d.nc")
    assert found.limits.pace >= 4 and found.stride == 1
    result = diagnose(found, oversampled(5, slower=10))
    assert not result["alarm"][:2450].any() and (result["faults"][-1000:] == "slow_in").all()
