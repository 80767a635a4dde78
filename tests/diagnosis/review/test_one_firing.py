"""Metrics, excursions, red lines and predictions."""

import numpy as np
import pytest

from lumen_id import LumenError, review
from lumen_id.datasets import make_run
from lumen_id.diagnosis._review._metrics import dominant_oscillation
from tests.firings import changed, firing


def reviewed(run, **options):
    return review(run, **options).runs[0]


def test_metrics_match_a_firing_whose_figures_are_known():
    time = np.arange(15_000) / 1000
    p_cc = np.interp(time, [2.25, 2.75, 2.85, 3.0, 12, 13], [1, 21, 24, 21, 21, 1])
    p_cc += 0.2 * np.sin(2 * np.pi * 37 * time) * ((time > 3) & (time < 12))
    channels = {"u_ox": 1.0 * ((time >= 2) & (time < 12)), "p_cc": p_cc, "thrust": 30 + 50 * (p_cc - 1)}
    result = reviewed(make_run(time, channels, units={"p_cc": "bar", "thrust": "N"}))
    expected = {
        "start.ignition_delay": 0.3,
        "start.rise_time": 0.4,
        "start.overshoot": 15,
        "hold_1.p_cc.mean": 21,
        "hold_1.p_cc.roughness": 0.2 / np.sqrt(2),
        "hold_1.p_cc.oscillation_frequency": 37,
        "hold_1.p_cc.oscillation_amplitude": 0.2,
        "shutdown.shutdown_time": 0.9,
        "firing.total_impulse": 50 * np.trapezoid(p_cc - 1, time),
    }
    assert {key: result.metric(key) for key in expected} == pytest.approx(expected, rel=0.05)
    assert result.to_json()["units"]["total_impulse"] == "N*s"


def test_noise_has_no_dominant_oscillation_and_hides_no_slow_one():
    noise = np.random.default_rng(0).normal(size=(200, 500))
    assert sum(dominant_oscillation(values) is not None for values in noise) <= 2
    slow = noise[0] + 3 * np.sin(2 * np.pi * 0.011 * np.arange(500))
    assert dominant_oscillation(slow) == pytest.approx((0.011, 3), rel=0.1)


@pytest.mark.parametrize("commands", [True, False])
def test_alone_a_steady_firing_is_undecided_and_an_excursion_is_a_finding(commands):
    for seed in range(10):
        result = reviewed(firing(seed, commands=commands, throttle=commands and seed % 2))
        assert (result.verdict, result.findings) == ("undecided", []) and set(result.sensors.values()) == {
            "ok"
        }
    for start in 4, 7:
        run = changed(
            firing(0, commands=commands),
            "p_cc",
            start,
            start + 2,
            lambda p, t: p + 8 * np.sin(np.pi * (t - t[0]) / 2),
        )
        (finding,) = reviewed(run).findings
        assert (finding.kind, finding.channel) == ("excursion", "p_cc") and " bar" in finding.text
        assert (finding.start_s, finding.end_s) == pytest.approx((start, start + 2), abs=0.2)


def test_a_flame_out_is_a_finding():
    result = reviewed(changed(firing(0), "p_cc", 4, 10, lambda values, _: values - 19))
    assert (result.findings[0].channel, result.findings[0].start_s) == ("p_cc", pytest.approx(4, abs=0.1))


def test_a_red_line_holds_in_its_phase_and_after_its_persistence():
    run = changed(firing(0), "p_cc", 5, 5.2, lambda values, _: 30)
    assert reviewed(firing(0), limits={"limits": {"hold": {"p_cc": [18, 25]}}}).verdict == "normal"
    assert reviewed(firing(0), limits={"limits": {"p_cc": [18, 25]}}).findings[0].start_s == 0
    assert reviewed(run, limits={"limits": {"start": {"p_cc": [0, 25]}}}).verdict != "abnormal"
    assert (
        reviewed(run, limits={"limits": {"persistence": 0.22, "hold": {"p_cc": [18, 25]}}}).verdict
        != "abnormal"
    )
    limits = {"limits": {"hold_1": {"P_CC": {"high": 2.5, "unit": "MPa", "persistence": 0.2}}}}
    result = reviewed(run, limits=limits)
    (finding,) = [one for one in result.findings if one.decisive]
    assert result.verdict == "abnormal" and (finding.kind, finding.start_s, finding.end_s) == (
        "red line",
        5,
        5.2,
    )
    assert (
        "above its red line of 25 bar from 5 to 5.2 s, in hold_1" in finding.text and "30 bar" in finding.text
    )


def test_a_red_line_that_could_not_be_checked_is_not_passed():
    blind = changed(firing(0), "p_cc", 5, 7, lambda values, _: np.nan)
    assert reviewed(blind, limits={"limits": {"p_cc": [0, 25]}}).verdict == "undecided"
    assert "no phase hold_2" in reviewed(firing(0), limits={"limits": {"hold_2": {"p_cc": [0, 25]}}}).reason


def test_red_lines_follow_named_phases():
    limits = {
        "events": {"ignition": {"channel": "p_cc", "above": 5}, "cutoff": {"channel": "u_ox", "below": 0.5}},
        "phases": {"start": "ignition", "mainstage": "ignition + 1", "shutdown": "cutoff"},
        "limits": {"mainstage": {"p_cc": [18, 25]}},
    }
    result = reviewed(firing(0, late=1), limits=limits)
    assert result.verdict == "normal" and result.events == pytest.approx(
        {"ignition": 3.33, "cutoff": 10}, abs=0.05
    )
    assert result.metric("mainstage.p_cc.mean") == pytest.approx(20, abs=1)
    assert "ignition did not take place" in " ".join(reviewed(firing(0, burn=0), limits=limits).notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\np_cc = [5, 1]", "above its high limit"),
        ("[limits]\np_cc = 5", r"\[low, high\]"),
        ("[limits]\np_cc = { hi = 5 }", r"\[low, high\]"),
        ("[limits]\np_cc = { high = 5, persist = 1 }", "persist"),
        ("[limits]\np_cc = [0, nan]", "finite"),
        ("[limits]\np_c = [0, 5]", "Did you mean 'p_cc'"),
        ("[limits.hld]\np_cc = [0, 5]", "no phase 'hld'"),
        ("[limit]\np_cc = [0, 5]", "Unknown table"),
        ('[phases]\nburn = "ignition"', "no event above it"),
        ('[events]\nlit = { channel = "p_cc" }', "one level"),
        ("[limits", "limits.toml"),
    ],
)
def test_a_bad_limits_file_gets_one_clear_error(text, message, tmp_path):
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(LumenError, match=message):
        review(firing(0), limits=tmp_path / "limits.toml")


@pytest.mark.parametrize("commands", [True, False])
def test_a_prediction_is_met_on_any_clock_and_a_weak_burn_departs_from_it(commands):
    prediction = firing(0, rate=100, wait=0.5 if commands else 20, commands=commands).drop_vars(
        ["t_wall", "m_ox"]
    )
    assert reviewed(firing(1), prediction=prediction).verdict == "normal"
    weak = changed(firing(1), "thrust", 6, 10, lambda values, _: 0.85 * values)
    (finding,) = reviewed(weak, prediction=prediction).findings
    assert (finding.kind, finding.channel, finding.start_s) == (
        "prediction",
        "thrust",
        pytest.approx(6, abs=0.1),
    )
    assert reviewed(weak, prediction=prediction, limits={"tolerances": {"thrust": 250}}).verdict == "normal"


def test_a_prediction_of_half_the_firing_cannot_call_it_normal():
    assert "covers only" in reviewed(firing(1), prediction=firing(0).isel(time=slice(300))).reason


def test_a_model_predicts_from_the_commands(heater):
    runs = [run for run in map(heater.run, range(50, 80)) if abs(run["wear"][0] - 1) < 0.01][:1]
    weak = changed(runs[0], "pressure", 15, 30, lambda values, _: values - 1)
    good, bad = review([runs[0], weak], model=heater.model()).runs
    assert good.verdict == "normal" and bad.verdict == "abnormal"
    assert (bad.findings[0].channel, bad.findings[0].start_s) == ("pressure", pytest.approx(15, abs=1))
