"""What is left out of training data: bad samples, and long idling."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id.datasets import Runs, cut_idle, drop_outliers, make_run


def rig(seed, samples=2000):
    random = np.random.default_rng(seed)
    valve = np.repeat(random.uniform(0.3, 0.8, samples // 25), 25)
    flow = valve[0] + lfilter([0, 0, 0.25], [1, -0.75], valve - valve[0])
    return {"u_valve": valve, "p": 50 * np.sqrt(flow) + random.normal(0, 0.05, samples)}


def as_runs(*logs):
    return Runs(make_run(0.01 * np.arange(len(log["p"])), log, name=f"r{i}") for i, log in enumerate(logs))


def dropped(log, channel="p"):
    runs, account = drop_outliers(as_runs(log), ["u_valve"], ["p"])
    rows = np.flatnonzero(np.isnan(runs[0][channel].values) & ~np.isnan(log[channel])).tolist()
    assert account.get(channel, {"count": 0})["count"] == len(rows)
    return rows


@pytest.mark.parametrize("value", [0, 70, -9999, 65535, 1e30, 1e200, np.inf])
@pytest.mark.parametrize("rows", [[0], [1999], [333, 334, 335], [100, 103, 700, 1201], list(range(800, 860))])
def test_bad_readings_are_found_and_nothing_else(value, rows):
    log = rig(0)
    log["p"][rows] = value
    assert dropped(log) == rows


def test_small_spikes_are_found_in_a_sensor_that_is_read_at_a_fraction_of_the_rate():
    log = rig(1)
    log["p"][np.arange(2000) % 3 > 0] = np.nan
    log["p"][[321, 1521]] += 5
    assert dropped(log) == [321, 1521]


@pytest.mark.parametrize("value", [0, 55, -9999])
def test_a_logged_command_that_the_plant_never_felt_is_left_out(value):
    log = rig(2)
    log["u_valve"][[310, 1212, 1213]] = value
    assert (dropped(log, "u_valve"), dropped(log)) == ([310, 1212, 1213], [])


def test_a_long_sentinel_in_a_command_is_left_out_and_a_rare_firing_is_not():
    log = rig(2)
    log["u_valve"][500:530] = 9999
    assert dropped(log, "u_valve") == list(range(500, 530))
    for length in (4, 30):
        log = firings([(900, 900 + length)], 2000)
        log["u_valve"] += np.random.default_rng(1).normal(0, 1e-3, 2000)
        assert dropped(log, "u_valve") == dropped(log) == []


def test_real_fast_transients_stay():
    random, log = np.random.default_rng(0), rig(3)
    log["u_valve"][[410, 1310]] = 1.0  # pulses that the plant answers
    valve = log["u_valve"]
    log["p"] = 50 * (valve[0] + lfilter([0, 0.8], [1, -0.2], valve - valve[0])) + random.normal(0, 0.05, 2000)
    log["p"][2:] += 100 * np.maximum(-np.diff(valve), 0)[:-1]  # water hammer, whenever the valve closes
    log["p"][607:620] += 8 * (-0.6) ** np.arange(13)  # a pop that rings down
    log["p"][1600:1700] += random.normal(0, 4, 100)  # rough combustion
    assert dropped(log) == dropped(log, "u_valve") == []


def test_an_ignition_spike_stays_though_most_steps_have_none():
    logs = [rig(seed, 1000) for seed in range(4)]
    for seed, log in enumerate(logs):
        log["u_valve"][:100] = 0
        log["p"] = 50 * lfilter([0, 0.25], [1, -0.75], log["u_valve"])
        log["p"] += np.random.default_rng(seed).normal(0, 0.05, 1000)
        log["p"][106 + seed % 2] += 30
    logs[2]["p"][506] += 30
    assert [
        (s["run"], s["time"]) for s in drop_outliers(as_runs(*logs), "u_valve", "p")[1]["p"]["first"]
    ] == [("r2", pytest.approx(5.06))]


def test_a_position_sensor_that_reads_exactly_zero_while_its_valve_is_shut_stays():
    log = rig(0)
    log["u_valve"][:50] = log["u_valve"][1950:] = 0
    log["p"] = np.roll(log["u_valve"], 2) * np.random.default_rng(0).normal(1, 0.002, 2000)
    assert dropped(log) == []


def test_clean_logs_are_returned_as_they_are():
    coarse = rig(5)
    coarse["p"] = np.round(coarse["p"] / 0.5) * 0.5
    runs = as_runs(*map(rig, range(5)), coarse)
    assert drop_outliers(runs, "u_valve", "p") == (runs, {})


def test_the_account_says_where_and_the_given_run_is_not_changed(caplog):
    log = rig(0)
    log["p"][500] = 0
    runs = as_runs(rig(1), log)
    with caplog.at_level("INFO", "lumen_id"):
        account = drop_outliers(runs, ["u_valve"], ["p"])[1]
    assert account == {"p": {"count": 1, "first": [{"run": "r1", "time": 5.0, "value": 0.0}]}}
    assert "1 bad sample of 'p': 0 at 5 s in 'r1'" in caplog.text
    assert runs[1]["p"][500] == 0


def firings(opened, samples=60_000):
    random, valve = np.random.default_rng(0), np.zeros(samples)
    for start, stop in opened:
        valve[start:stop] = 1
    level = lfilter([0, 0.02], [1, -0.98], valve)
    return {"u_valve": valve, "p": 1 + 30 * level + random.normal(0, 0.05 + 2 * level)}


def test_long_idling_is_thinned_and_each_firing_keeps_its_rest_on_both_sides():
    opened = [(20_000, 20_600), (45_000, 45_300)]
    pieces = cut_idle(as_runs(firings(opened)))
    assert len(pieces) == 2
    for piece, (start, stop) in zip(pieces, opened, strict=True):
        first, last = piece["time"].values[[0, -1]] * 100
        assert start - 600 < first <= start - 200 and stop + 350 < last < stop + 2000
        assert piece["u_valve"].sum() == stop - start


def test_what_never_idles_for_long_stays_whole():
    random, samples = np.random.default_rng(0), 60_000
    step = 1.0 * (np.arange(samples) > 100)
    for log in (
        firings([(900, 1200)], 2800),
        rig(0, samples),
        {"u_valve": np.ones(samples), "p": random.normal(size=samples)},
        {"u_valve": step, "p": lfilter([3e-5], [1, 3e-5 - 1], step)},  # a slow plant
        {"u_valve": step, "u_noise": random.normal(size=samples), "p": step + random.normal(size=samples)},
    ):
        assert cut_idle(as_runs(log)).lengths == [len(log["p"])]


def test_commands_are_screened_without_sensors():
    log = rig(2)
    log["u_valve"][310] = -9999
    assert drop_outliers(as_runs(log), ["u_valve"], [])[1]["u_valve"]["count"] == 1
    assert drop_outliers(as_runs(log), [], [])[1] == {}
