"""Firings against the family of their predecessors."""

import numpy as np
import pytest

from lumen_id import LumenError, review
from lumen_id.engine import simulate
from tests.firings import batch, changed, firing

BASELINE = [firing(seed) for seed in range(10)]


def reviewed(run, baseline=BASELINE, **options):
    return review(run, baseline=baseline, **options).runs[0]


def verdicts(runs, baseline):
    return [run.verdict for run in review(runs, baseline=baseline).runs]


def test_about_one_healthy_firing_in_a_hundred_is_abnormal():
    found = []
    for first in range(100, 580, 40):
        runs = [firing(seed, rate=25, hold=4) for seed in range(first, first + 35)]
        found += verdicts(runs[10:], runs[:10])
    assert found.count("abnormal") <= 0.02 * len(found) and found.count("normal") >= 0.96 * len(found)


def test_a_late_ignition_is_found_where_it_began():
    result = reviewed(firing(20, late=0.3))
    first = result.findings[0]
    assert result.verdict == "abnormal" and result.reason == first.text
    assert first.channel in ("p_cc", "thrust", "p_feed") and first.start_s == pytest.approx(2.35, abs=0.1)
    assert "fell below the family" in first.text and "in start" in first.text
    assert [one.start_s for one in result.findings] == sorted(one.start_s for one in result.findings)
    assert result.notes[0].startswith("start.ignition_delay was 0.6")
    assert "m_ox" not in [one.channel for one in result.findings]


@pytest.mark.parametrize("commands", [True, False])
@pytest.mark.parametrize(
    "options", [{"wait": 7.3}, {"hold": 15}, {"hold": 3}, {"wait": 0.5, "hold": 9}, {"rate": 200}]
)
def test_another_wait_hold_or_rate_is_compared_like_with_like(options, commands):
    baseline = [firing(seed, commands=commands, wait=2 + seed / 7) for seed in range(10)]
    healthy, wait = firing(21, commands=commands, **options), options.get("wait", 2)
    drop = changed(healthy, "m_ox", wait + 1.5, wait + 2, lambda values, _: 0.75 * values)
    good, bad = review([healthy, drop], baseline=baseline).runs
    assert good.verdict == "normal", good.reason
    assert [(one.channel, one.start_s) for one in bad.findings] == [
        ("m_ox", pytest.approx(wait + 1.5, abs=0.1))
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("commands", [True, False])
def test_few_firings_show_a_misfire_and_call_nothing_normal(count, commands):
    baseline = [firing(seed, burn=1 + 0.15 * seed, commands=commands) for seed in range(count)]
    runs = [firing(22, commands=commands), firing(23, burn=0.15, commands=commands)]
    good, bad = review(runs, baseline=baseline).runs
    assert (good.verdict, bad.verdict) == ("undecided", "abnormal") and "It takes 5" in good.reason
    assert {"p_cc", "thrust"} <= {one.channel for one in bad.findings}


def test_a_misfire_that_is_cut_short_is_abnormal():
    assert reviewed(firing(23, burn=0.1, hold=2, wait=4), BASELINE[:4]).verdict == "abnormal"


def test_an_oscillation_too_fast_for_the_bins_is_found():
    baseline = [firing(seed, rate=1000) for seed in range(6)]
    run = changed(
        firing(24, rate=1000), "p_cc", 6, 10, lambda values, time: values + 0.5 * np.sin(2000 * time)
    )
    (finding,) = reviewed(run, baseline).findings
    assert (finding.kind, finding.channel) == ("roughness", "p_cc") and finding.start_s == pytest.approx(
        6, abs=0.2
    )


def test_another_command_is_not_blamed_on_the_engine_but_hides_no_misfire():
    result = reviewed(firing(25, flow=0.85))
    assert result.verdict == "undecided" and [(one.kind, one.channel) for one in result.findings] == [
        ("sequence", "u_ox")
    ]
    assert reviewed(firing(25, flow=0.85, burn=0.1)).verdict == "abnormal"
    assert reviewed(firing(25, throttle=True)).verdict == "undecided"


def test_what_was_not_compared_is_not_normal():
    for part in slice(400), slice(400, None):
        assert "does not hold all" in reviewed(firing(26).isel(time=part)).reason
    assert "lacks thrust" in reviewed(firing(26).drop_vars("thrust")).reason
    excited = [
        run.assign(u_ox=run["u_ox"].copy(data=np.random.default_rng(k).random(650)))
        for k, run in enumerate(BASELINE)
    ]
    assert "do not repeat" in reviewed(excited[0], excited).reason


def test_a_sensor_that_fails_is_named_once_unless_it_always_did():
    lost = changed(firing(27), "p_feed", 5, 8, lambda values, _: np.nan)
    frozen = changed(firing(27), "t_wall", 5, 9, lambda values, _: values[0])
    for run, channel in (lost, "p_feed"), (frozen, "t_wall"):
        result = reviewed(run)
        assert result.verdict == "abnormal" and result.sensors[channel] != "ok"
        assert [(one.kind, one.channel, one.start_s) for one in result.findings] == [("sensor", channel, 5)]
    dead = [changed(run, "p_feed", 0, 99, lambda values, _: 0) for run in BASELINE]
    result = reviewed(dead[0], dead)
    assert result.verdict == "normal" and "dead" in result.sensors["p_feed"]


def test_a_lone_spike_and_a_slow_sensor_are_no_fault():
    result = reviewed(changed(firing(28), "thrust", 5, 5.02, lambda values, _: 9999))
    assert result.verdict == "normal" and "1 spike" in result.sensors["thrust"]
    slow = [run.assign(t_wall=run["t_wall"].where(np.arange(650) % 25 == 0)) for run in BASELINE]
    assert reviewed(slow[0], slow).verdict == "normal"


@pytest.mark.parametrize("count", [3, 9])
def test_a_misfire_in_the_baseline_hides_no_other(count):
    result = reviewed(firing(29, burn=0.2), [*BASELINE[:count], firing(30, burn=0.2)])
    assert result.verdict == "abnormal" and "firing_30 was left out" in " ".join(result.notes)


def test_a_firing_is_never_its_own_baseline():
    runs = [*BASELINE[:7], firing(31, late=0.4)]
    assert verdicts(runs, runs) == ["normal"] * 7 + ["abnormal"]


def test_units_and_letter_case_may_differ():
    def in_kpa(run):
        run = run.rename(p_cc="P_CC")
        return run.assign(P_CC=(100 * run["P_CC"]).assign_attrs(units="kPa", role="sensor"))

    assert verdicts([firing(32), in_kpa(firing(33))], [in_kpa(run) for run in BASELINE]) == ["normal"] * 2
    with pytest.raises(LumenError, match="none of the sensors"):
        review(firing(32), baseline=batch(0))


def test_batches_from_several_lots_show_an_offset_that_their_scatter_hides():
    baseline = [batch(seed) for seed in range(60)]
    assert verdicts([batch(seed) for seed in range(100, 150)], baseline).count("abnormal") <= 2
    results = review([batch(200 + j, offset=j, size=2) for j in range(7)], baseline=baseline).runs
    assert sum(run.findings[0].channel == f"x{j}" for j, run in enumerate(results)) >= 6


def test_one_broken_off_run_leaves_the_family_whole():
    baseline = [batch(0).isel(time=slice(8)), *(batch(seed) for seed in range(1, 30))]
    assert verdicts([batch(100), batch(101, offset=1, size=4)], baseline) == ["normal", "abnormal"]


def test_commands_that_change_places_are_the_same_sequence():
    def with_purge(seed, shift):
        run = firing(seed)
        return run.assign(u_purge=run["u_ox"].copy(data=1.0 * (np.arange(650) >= 500 + shift)))

    assert (
        verdicts([with_purge(20, -1), with_purge(21, 0)], [with_purge(k, 1) for k in range(10)])
        == ["normal"] * 2
    )


def test_a_larger_family_with_many_channels_keeps_the_rate():
    runs = simulate("firings", plant="gas-generator", runs=80, seed=2, duration=12)
    assert verdicts(runs[20:], runs[:20]).count("abnormal") <= 3


def test_faults_of_the_gas_generators_start_are_found_and_timed():
    baseline = simulate("firings", plant="gas-generator", runs=10, seed=0)
    faulty = [
        run for run in simulate("faults", plant="gas-generator", runs=30, seed=1) if run.attrs["faults"]
    ]
    delays = [
        result.findings[0].start_s - run.attrs["first_effect"]
        for run, result in zip(faulty, review(faulty, baseline=baseline).runs, strict=True)
        if result.verdict == "abnormal"
    ]
    assert len(delays) >= 0.85 * len(faulty) and np.mean(np.abs(delays) < 0.21) >= 0.85
