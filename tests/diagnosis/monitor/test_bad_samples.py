"""Spikes, dropouts, slow sensors and lost commands, in training and in service."""

import gymnasium
import numpy as np
import pytest

from lumen_id import Workers
from lumen_id.cli import main
from lumen_id.datasets import channel_matrix, make_run, write_table
from lumen_id.diagnosis import (
    ContextObservation,
    Monitor,
    diagnose,
    fit_diagnoser,
    load_diagnoser,
    status,
    verdict,
)
from lumen_id.estimators import tune_noise

ALONE = Workers(1)
COMMANDS = ["u_a", "u_b"]
SENSORS = ["x_a", "x_b", "speed", "flow", "heat", "pressure", "level"]


def spoiled(runs, names, seed):
    """Copies with half a percent of each of these channels spoiled, in bursts of up to three samples."""
    rng, copies = np.random.default_rng(seed), [run.copy(deep=True) for run in runs]
    for name in names:
        for _ in range(sum(run.sizes["time"] for run in runs) // 400):
            values = copies[rng.integers(len(runs))][name].values
            first = rng.integers(len(values))
            bad = rng.choice([0.0, -9999.0, 1e30, 1.5 * values[first]])
            values[first : first + rng.integers(1, 4)] = bad
    return copies


def assert_alike(found, clean):
    assert found.limits.tests == pytest.approx(clean.limits.tests, rel=0.25)
    for name in ("hypotheses", "distance"):
        np.testing.assert_allclose(getattr(found.limits, name), getattr(clean.limits, name), rtol=0.25)
    np.testing.assert_allclose(found.limits.streaks, clean.limits.streaks, rtol=0.01)
    residuals = [np.diag(diagnoser.limits.residual_covariance) for diagnoser in (found, clean)]
    np.testing.assert_allclose(*residuals, rtol=0.1)
    np.testing.assert_allclose(
        *(diagnoser.capability.parameters.pack()["levels"] for diagnoser in (found, clean)), rtol=0.3
    )


def test_bad_training_samples_change_no_limit(rig, model_of_rig, rig_diagnoser):
    runs = spoiled([rig(seed) for seed in range(9)], SENSORS, 0)
    found = fit_diagnoser(runs, model=model_of_rig(), workers=ALONE)
    assert_alike(found, rig_diagnoser)
    assert all(10 < found.summary["outliers"][name]["count"] < 35 for name in SENSORS)
    assert rig_diagnoser.summary["outliers"] == {}
    assert diagnose(found, rig(20, faults=[("sensor_flow", 200, 0.02)]))["alarm"][210:].all()


def test_nor_do_they_without_inputs_and_the_command_counts_them(tmp_path, capsys):
    rng = np.random.default_rng(0)
    load = np.convolve(rng.normal(size=2049), 0.9 ** np.arange(50), "valid")
    readings = 50 + np.outer(load, [1, 2, -1]) + rng.normal(0, 0.2, (2000, 3))
    run = make_run(np.arange(2000.0), dict(zip("abc", readings.T, strict=True)))
    write_table(spoiled([run], "abc", 1), tmp_path / "log.nc")
    assert (
        main(["fit-diagnoser", str(tmp_path / "log.nc"), "--out", str(tmp_path / "d.nc"), "--workers", "1"])
        == 0
    )
    found = load_diagnoser(tmp_path / "d.nc")
    assert f"Bad samples left out: {found.summary['outliers']['a']['count']} of a" in capsys.readouterr().out
    clean = fit_diagnoser(run, workers=ALONE)
    assert found.summary["smallest_faults"].keys() == clean.summary["smallest_faults"].keys()
    for name, sizes in clean.summary["smallest_faults"].items():
        assert found.summary["smallest_faults"][name] == pytest.approx(sizes, rel=0.25)


def test_nor_do_they_change_the_tuned_noise(rig, model_of_rig):
    runs = [rig(seed, 400) for seed in range(2)]
    clean, found = (tune_noise(model_of_rig(), data, workers=1) for data in (runs, spoiled(runs, SENSORS, 2)))
    np.testing.assert_allclose(np.diag(found.sensor), np.diag(clean.sensor), rtol=0.1)


def troubled(rig, seed, samples=450):
    """A healthy run's commands and readings, and the same with bursts of bad values in the first 200 samples."""
    rng, clean = np.random.default_rng(seed), channel_matrix(rig(500 + seed, samples), COMMANDS + SENSORS)
    values = clean.copy()
    for first in [0] * (seed % 3 == 0) + rng.integers(170, size=3).tolist():
        rows, columns = (
            slice(first, first + rng.choice([1, 3, 8, 30])),
            rng.random(9) < rng.choice([0.2, 0.8]),
        )
        bad = rng.choice([np.nan, np.inf, -np.inf, -9999, 1e30, 1e200, 0, 100])
        values[rows, columns] = 100 * clean[rows, columns] if bad == 100 else bad
    return np.split(clean, [2], axis=1), np.split(values, [2], axis=1)


class Replay(gymnasium.Env):
    """Plays a log back. The observation is its commands and readings."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (9,), np.float64)
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, commands, readings):
        self.rows = np.c_[np.r_[commands[:1], commands[:-1]], readings]

    def reset(self, *, seed=None, options=None):
        self.left = iter(self.rows)
        return next(self.left), {}

    def step(self, action):
        return next(self.left), 0.0, False, False, {}


def logged(diagnoser, commands, readings):
    monitor = Monitor(diagnoser)
    return [monitor.step(u, y) for u, y in zip(commands, readings, strict=True)]


def wrapped(diagnoser, commands, readings):
    env = ContextObservation(
        Replay(commands, readings), diagnoser, signals=lambda _, row, __: (row[:2], row[2:], False)
    )
    steps = [env.reset(), *(env.step(0) for _ in readings[1:])]
    assert np.isfinite([step[0][9:] for step in steps]).all()
    return [step[-1]["context"] for step in steps]


@pytest.mark.parametrize("through", [logged, wrapped])
def test_a_monitor_stays_finite_and_rejoins_a_clean_run(rig, rig_diagnoser, through):
    for seed in range(15):
        clean, seen = (through(rig_diagnoser, *signals) for signals in troubled(rig, seed))
        for name in (
            "state",
            "offsets",
            "outputs",
            "health",
            "health_std",
            "measurements",
            "score",
            "probabilities",
        ):
            assert np.abs([getattr(context, name) for context in seen]).max() < 1e12, (seed, name)
        assert not any(context.alarm for context in seen[330:]), seed
        assert seen[-1].usable_sensors.all() and seen[-1].usable_valves.all(), seed
        np.testing.assert_allclose(seen[-1].outputs, clean[-1].outputs, rtol=0.003)


def test_so_does_the_capability_monitor(rig, rig_diagnoser):
    capability = rig_diagnoser.capability  # its memory is a few hundred samples long
    for seed in range(15):
        (commands, readings), bad = troubled(rig, seed, 1000)
        clean, scores = (
            capability.monitor().update_many(commands, readings),
            capability.monitor().update_many(*bad),
        )
        assert np.isfinite(scores).all() and (scores[~(np.abs(np.hstack(bad)) < 9000).all(axis=1)] > 1).all()
        assert np.mean((scores > 1)[700:] & (clean <= 1)[700:]) < 0.02, seed


def test_outliers_that_keep_coming_are_a_fault_and_not_glitches(rig, rig_diagnoser):
    run = rig(130, 500)
    run["flow"][200:] += np.tile([0.5, -0.5, 0.0], 100)
    assert diagnose(rig_diagnoser, run)["alarm"][260:].all()


def test_a_glitch_or_a_start_in_motion_leaves_a_run_healthy(rig, rig_diagnoser):
    for seed in range(6):
        run = rig(120 + seed, 400).isel(time=slice(17 + seed, None))
        for name in SENSORS:
            run[name][100 : 101 + seed % 4] = 0
        result = diagnose(rig_diagnoser, run)
        assert np.flatnonzero(result["alarm"]).tolist() == list(range(100, 101 + seed % 4))
        assert status(result) == "healthy"


def test_a_slow_valve_stays_in_alarm_at_rest_and_is_seen_to_recover(rig, rig_diagnoser):
    alarm = diagnose(rig_diagnoser, rig(103, 900, faults=[("slow_a", 100, 0.2, "", 500)]))["alarm"]
    assert alarm[140:500].all() and not alarm[800:].any()


def slowed(run, names, every, held=False):
    for name in names:
        values = run[name].values
        values[:] = values[::every].repeat(every)[: len(values)]
        values[(np.arange(len(values)) % every > 0) & (not held)] = np.nan
    return run


@pytest.mark.parametrize(("every", "held"), [(2, False), (10, False), (4, True)])
def test_a_sensor_at_a_fraction_of_the_rate_is_diagnosed_like_any_other(rig, rig_diagnoser, every, held):
    healthy = diagnose(rig_diagnoser, slowed(rig(130), ["flow"], every, held))
    assert status(healthy) == "healthy" and not healthy["alarm"][30:].any()
    for mode in ("bias", "frozen", "missing"):
        run = slowed(rig(131, 700, faults=[("sensor_flow", 200, 1.0, mode, 400)]), ["flow"], every, held)
        fault = diagnose(rig_diagnoser, run)["fault"].to_numpy()
        assert set(fault[240:400]) == {"sensor_flow"} and set(fault[600:]) == {"healthy"}, mode


def test_so_is_one_that_was_slow_in_training_or_that_slows_down(rig, model_of_rig, rig_diagnoser):
    diagnoser = fit_diagnoser(
        [slowed(rig(s, 300), ["flow"], 3) for s in range(4)], model=model_of_rig(), workers=1
    )
    result = diagnose(diagnoser, slowed(rig(132, faults=[("sensor_flow", 200, 0.05)]), ["flow"], 3))
    assert not result["alarm"][:200].any() and (result["fault"][220:] == "sensor_flow").all()
    run = rig(133)
    run["flow"][100:][np.arange(400) % 10 > 0] = np.nan
    result = diagnose(rig_diagnoser, run)
    assert result.attrs["findings"] == "[]" and not result["alarm"][160:].any()


@pytest.mark.parametrize("value", [np.nan, -9999.0, 50.0])
def test_a_lost_command_is_reported_as_that_and_hides_no_later_fault(rig, rig_diagnoser, value):
    run = rig(134, faults=[("cooling", 400, -0.15)])
    run["u_a"][100:250] = value
    result = diagnose(rig_diagnoser, run)
    fault = result["fault"].to_numpy()
    assert set(fault[105:250]) == {"command_u_a"} and set(np.r_[fault[:105], fault[250:400]]) == {"healthy"}
    assert set(fault[430:]) == {"cooling"} and result["onset"][200] == pytest.approx(5)
    assert verdict(result.isel(time=slice(400)).assign_attrs(findings="[]")).startswith(
        "Not assessed. Command u_a has no valid value for 36% of the run"
    )
