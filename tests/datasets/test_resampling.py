"""Resampling, merging and cutting to the burn."""

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError
from lumen_id.datasets import cut_idle, make_run, read, sample_time

FAST = np.arange(10_000) / 1000


@pytest.mark.parametrize("causal", [True, False])
def test_sensors_are_filtered_and_commands_held(causal):
    data = {
        "time": FAST,
        "slow": np.sin(2 * np.pi * FAST),
        "hum": np.sin(2 * np.pi * 19 * FAST),
        "u_a": 0.3 + 0.4 * (FAST >= 5),
        "valve": 1.0 * (FAST >= 5),
    }
    (run,) = read(data, rate=20, causal=causal)
    assert sample_time(run) == 0.05
    assert abs(run.hum[20:-20]).max() < 0.03
    delay = 0.0594 if causal else 0
    np.testing.assert_allclose(run.slow[20:-20], np.sin(2 * np.pi * (run.time - delay))[20:-20], atol=0.01)
    np.testing.assert_array_equal(run.u_a, data["u_a"][::50])
    np.testing.assert_array_equal(run.valve, data["valve"][::50])


@pytest.mark.parametrize("rate", [None, 7, 20, 300])
@pytest.mark.parametrize("seed", range(3))
def test_no_fault_shows_before_it_happened(rate, seed):
    random = np.random.default_rng(seed)
    time = np.cumsum(random.uniform(0.002, 0.02, 1000))
    healthy = {"time": time, "p": random.normal(size=1000), "fault": np.full(1000, "healthy")}
    broken = np.arange(1000) >= 500
    faulty = {"time": time, "p": healthy["p"] + 50 * broken, "fault": np.where(broken, "leak", "healthy")}
    one, other = (read(data, rate=rate)[0] for data in (healthy, faulty))
    before = {"time": slice(None, time[500] - 1e-4)}
    assert one.sel(before).equals(other.sel(before))
    assert other.p[-1] > 40
    assert other.fault[-1] == "leak"


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("rate", [None, 20, 2500])
def test_a_long_gap_is_never_bridged(causal, rate):
    time = FAST[(FAST < 4) | (FAST > 6)]
    (run,) = read({"time": time, "p": 1.5 + (time > 5), "u_a": time, "mode": "on"}, rate=rate, causal=causal)
    gap = run.sel(time=slice(4.06, 5.99))
    assert gap.p.isnull().all()
    assert gap.u_a.isnull().all()
    assert (gap["mode"] == "").all()
    np.testing.assert_allclose(run.p.sel(time=slice(6.01, None)), 2.5)


def test_channels_at_different_rates_in_one_table():
    rows = np.arange(10_000)
    data = {
        "time": FAST,
        "wall": np.where(rows % 500 == 0, FAST + 0.25, np.nan),
        "u_a": np.where(rows % 4000 == 0, FAST, np.nan),
    }
    (held,), (centred,) = (read(data, rate=10, causal=causal) for causal in (True, False))
    np.testing.assert_allclose(held.wall, np.floor(held.time * 2) / 2 + 0.25)
    np.testing.assert_allclose(centred.wall[:96], centred.time[:96] + 0.25)
    np.testing.assert_allclose(held.u_a, held.time // 4 * 4)


def test_resampling_a_run_keeps_roles_and_leaves_it_unchanged():
    run = make_run(FAST, {"O/F (raw)": FAST, "eta": FAST}, units={"eta": "%"}, roles={"eta": "truth"})
    before = run.copy(deep=True)
    (slow,) = read(run, rate=50)
    assert (slow.eta.role, slow.eta.units, slow.sizes["time"]) == ("truth", "%", 500)
    assert "O/F (raw)" in slow
    assert run.identical(before)


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(LumenError, match=r"limit.*--rate"):
        read({"time": FAST, "p": FAST}, rate=1e9)


@pytest.fixture
def loggers(tmp_path):
    """Two loggers that share `p`. The second one's clock is 103 s ahead."""

    def p(time):
        return np.exp(-((time - 3) ** 2)) + 0.5 * np.exp(-4 * (time - 7) ** 2)

    pd.DataFrame({"time": FAST[::10], "p": p(FAST[::10])}).to_csv(tmp_path / "daq.csv", index=False)
    slow = FAST[1000:9000:50]
    pd.DataFrame({"time": slow + 103, "p": p(slow), "u_a": slow}).to_csv(tmp_path / "plc.csv", index=False)
    return tmp_path


@pytest.mark.parametrize("how", [{"files": {"plc": {"clock_offset": -103}}}, {"align": "p"}])
def test_merge(loggers, how):
    (run,) = read(loggers, merge=True, channel_map=how)
    assert list(run) == ["p", "plc.p", "u_a"]
    assert run.u_a.sel(time=5.02, method="nearest") == pytest.approx(5)
    assert len(run.attrs["merged"]) == 2


def test_merge_without_overlap_or_with_a_misspelt_name(loggers):
    with pytest.raises(LumenError, match="--clock-offset plc="):
        read(loggers, merge=True)
    with pytest.raises(LumenError, match="'pcl'"):
        read(loggers, merge=True, channel_map={"files": {"pcl": {"clock_offset": -103}}})


def test_merge_by_wall_clock():
    stamps = pd.date_range("2025-02-03 12:00", periods=100, freq="100ms")
    first = pd.DataFrame({"p": np.arange(100.0)}, index=stamps)
    (run,) = read([first, first.rename(columns={"p": "q"})[30:]], merge=True)
    np.testing.assert_array_equal(run.q[30:], run.p[30:])


def firing(name="p_cc"):
    time = np.arange(12_000) / 20
    level = np.interp(
        time, [100, 101, 115, 116, 130, 131, 400, 401, 420, 421], [1, 60, 60, 25, 25, 1, 1, 50, 50, 1]
    )
    level[500] = 90
    return make_run(time, {name: level + np.random.default_rng(0).normal(0, 0.1, len(time))})


def test_each_burn_becomes_a_run_without_its_ramps():
    for runs in (read(firing(), burn=True), read(firing("x"), burn="X")):
        assert runs.names == ["run_burn_1", "run_burn_2"]
        np.testing.assert_allclose(
            [run.attrs["burn"] for run in runs], [[101, 129.5], [401, 419.6]], atol=0.16
        )


def test_burn_with_a_margin_is_not_cut_again():
    runs = read(firing(), burn=True, channel_map={"burn_margin": 5})
    assert cut_idle(runs)[0].time[0] == pytest.approx(95.1, abs=0.11)


def test_a_burn_is_found_despite_rough_combustion_and_a_zero_that_drifts_afterwards():
    time, random = np.arange(700) / 10, np.random.default_rng(0)
    thrust = np.interp(time, [4.9, 5, 50, 50.1, 55, 58], [0, 150, 150, 0, -8, -25])
    thrust += random.normal(0, np.where(thrust > 100, 20, 0.5))
    (run,) = read(make_run(time, {"thrust": thrust}), burn=True, channel_map={"burn_margin": 0})
    assert run.attrs["burn"] == pytest.approx([5, 50], abs=0.11)


def test_a_log_without_a_burn_is_refused():
    time = np.arange(1000) / 20
    with pytest.raises(LumenError, match="No burn"):
        read(make_run(time, {"p_cc": 50 + 20 * np.sin(time)}), burn=True)


@pytest.mark.parametrize("causal", [True, False])
def test_a_spike_of_a_faster_log_spoils_one_sample_at_most(causal):
    time = np.arange(2000) / 100
    clean = 40 + 5 * (time > 7) + np.random.default_rng(0).normal(0, 0.1, len(time))
    spiked = clean.copy()
    spiked[[303, 1000, 1001, 1504]] = 0, -999, -999, 80
    found, wanted = (read({"time": time, "p": p}, rate=20, causal=causal)[0]["p"] for p in (spiked, clean))
    assert np.count_nonzero(np.abs(found - wanted) > 0.1) <= 3
