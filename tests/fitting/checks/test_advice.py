import json

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import LumenError
from lumen_id.cli import main
from lumen_id.datasets import make_run, write_table
from lumen_id.fitting import advise

N = 2000
TIME = 0.05 * np.arange(N)


def steps(seed, hold=15):
    return np.repeat(np.random.default_rng(seed).uniform(-1, 1, N // hold + 1), hold)[:N]


def lag(u, delay=0):
    return lfilter([0] * (delay + 1) + [0.3], [1, -0.7], u)


def plant(a, b, *, seed=0, gain=1.0, **more):
    noise = 0.01 * np.random.default_rng(100 + seed).normal(size=N)
    return make_run(TIME, {"a": a, "b": b, "y": lag(a, 4) + gain * lag(b, 1) + noise, **more})


def found(run, outputs=("y",)):
    return [(f.kind, f.channel) for f in advise(run, inputs=["a", "b"], outputs=outputs).findings]


@pytest.mark.parametrize("seed", range(8))
def test_good_data_draws_no_complaint_and_shows_its_dead_times(seed):
    advice = advise(plant(steps(seed), steps(seed + 50, 22), seed=seed), inputs=["a", "b"], outputs=["y"])
    assert advice.findings == ()
    np.testing.assert_allclose(advice.dead_times.sel(output="y"), [0.2, 0.05])


def test_a_slow_multisine_is_rich_however_fast_it_is_sampled():
    phases = np.random.default_rng(0).uniform(0, 7, (15, 1))
    multisine = np.sin(2 * np.pi * np.arange(1, 16)[:, None] * TIME / 50 + phases).sum(axis=0)
    assert found(plant(multisine, steps(1))) == []


@pytest.mark.parametrize(
    "signal", [np.sin(TIME), np.sin(20 * TIME), np.sin(TIME) + np.sin(2.7 * TIME), 1.0 * (TIME > 40)]
)
def test_sines_and_a_single_step_are_weak(signal):
    assert found(plant(signal, steps(1))) == [("weak", "a")]


def test_an_input_lost_in_the_noise_is_weak():
    assert found(plant(steps(0), steps(1, 22), gain=1e-5)) == [("weak", "b")]


@pytest.mark.parametrize("shift", [0, 5])
def test_inputs_that_move_together_are_named_once(shift):
    run = plant(steps(0), 3 - 2 * np.roll(steps(0), shift) + 0.02 * steps(1))
    (finding,) = advise(run, inputs=["a", "b"], outputs=["y"]).findings
    assert (finding.kind, finding.serious) == ("collinear", True)
    assert "'a'" in finding.message and "'b'" in finding.message


def test_constant_two_level_dead_and_gappy_channels():
    run = plant(np.sign(steps(0)), np.ones(N), dead=np.random.default_rng(3).normal(size=N))
    run["y"][::3] = np.nan
    expected = {("constant", "b"), ("unexplained", "dead"), ("two-level", "a"), ("missing", "y")}
    assert set(found(run, ["y", "dead"])) == expected
    with pytest.raises(LumenError, match="'b' is constant"):
        advise(run, inputs=["b"], outputs=["y"])


def test_a_controller_is_noticed():
    noise, reference, b = 0.05 * np.random.default_rng(0).normal(size=N), steps(0, 100), steps(1)
    a, y, x, integral = np.zeros(N), np.zeros(N), 0.0, 0.0
    for k in range(N):
        y[k] = x + noise[k]
        integral += 0.1 * (reference[k] - y[k])
        a[k] = 0.5 * (reference[k] - y[k]) + integral
        x = 0.8 * x + 0.2 * a[k] + 0.05 * b[k]
    assert found(make_run(TIME, {"a": a, "b": b, "y": y})) == [("feedback", "a")]


def test_the_command_prints_text_and_json(tmp_path, capsys):
    write_table(plant(np.sin(TIME), steps(1)), tmp_path / "log.csv")
    command = ["advise", str(tmp_path / "log.csv"), "--inputs", "a,b", "--outputs", "y"]
    assert main(command) == 0
    assert "Problem: 'a' holds no more than one frequency" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["ok"], printed["inputs"]["a"]["order"]) == (False, 2)
    assert printed["dead_times_s"]["y"]["b"] == pytest.approx(0.05)
