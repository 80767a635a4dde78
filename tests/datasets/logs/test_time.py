"""Clocks of every kind, and their faults."""

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError
from lumen_id.datasets import read, sample_time, summarize

TIME = np.arange(200) / 20
P = np.round(np.random.default_rng(0).normal(40, 1, 200), 4)


@pytest.fixture
def log(tmp_path):
    def write(columns):
        frame = pd.DataFrame(columns)
        frame.assign(p=P[: len(frame)]).to_csv(tmp_path / "log.csv", index=False)
        return tmp_path / "log.csv"

    return write


def wall(form, start="2025-02-03 23:59:55"):
    return pd.date_range(start, periods=200, freq="50ms").strftime(form)


CLOCKS = {
    "milliseconds": {"t [ms]": np.arange(200) * 50},
    "unit in the name": {"time_us": np.arange(200) * 50_000},
    "camel case": {"elapsedMs": np.arange(200) * 50},
    "epoch seconds": {"timestamp": 1738584000.25 + TIME},
    "epoch milliseconds": {"timestamp": 1738584000250 + np.arange(200) * 50},
    "epoch microseconds": {"time": 1738584000250000 + np.arange(200) * 50_000},
    "epoch nanoseconds": {"time": 1738584000250000000 + np.arange(200) * 50_000_000},
    "iso": {"when": wall("%Y-%m-%dT%H:%M:%S.%f")},
    "iso with a zone": {"when": wall("%Y-%m-%d %H:%M:%S.%f+01:00")},
    "day first": {"Zeit": wall("%d.%m.%Y %H:%M:%S,%f")},
    "month first": {"time": wall("%m/%d/%Y %I:%M:%S.%f %p")},
    "month by name": {"time": wall("%d %b %Y %H:%M:%S.%f")},
    "time of day over midnight": {"time": wall("%H:%M:%S.%f")},
    "minutes and seconds": {"time": wall("%M:%S.%f")},
    "date beside time": {"Date": wall("%Y-%m-%d"), "Time": wall("%H:%M:%S.%f")},
    "milliseconds padded to four digits": {"time": [s[:9] + "0" + s[9:12] for s in wall("%H:%M:%S.%f")]},
    "unnamed": {"idx": TIME},
    "beside a temperature called T": {"T": 20 + P, "time": TIME},
    "two that agree": {"wall": wall("%H:%M:%S"), "t_ms": np.arange(200) * 50},
}


@pytest.mark.parametrize("kind", CLOCKS)
def test_clock(log, kind):
    (run,) = read(log(CLOCKS[kind]))
    np.testing.assert_allclose(run.time, TIME, atol=1e-6)
    np.testing.assert_array_equal(run.p, P)


def test_change_of_zone_within_a_log(log):
    stamps = pd.date_range("2025-03-30 00:59:55", periods=200, freq="50ms", tz="UTC").tz_convert(
        "Europe/Berlin"
    )
    np.testing.assert_allclose(read(log({"time": stamps}))[0].time, TIME)


def test_bare_numbers_that_may_be_milliseconds(log):
    path = log({"time": np.arange(200) * 50})
    with pytest.raises(LumenError, match="--time-unit s or --time-unit ms"):
        read(path)
    assert sample_time(read(path, time_unit="ms")[0]) == 0.05
    assert [sample_time(read(log({"time": np.arange(200) * step}))[0]) for step in (4, 180)] == [4, 180]


def test_day_or_month_first(log):
    path = log({"time": ["01/02/2025", "01/03/2025", "01/04/2025", "01/05/2025"]})
    assert sample_time(read(path, channel_map={"time_format": "%m/%d/%Y"})[0]) == 86400
    with pytest.raises(LumenError, match="day or the month"):
        read(log({"time": ["01/02/2025 10:00", "02/02/2025 10:00", "02/03/2025 10:00"]}))


def test_two_clocks_that_disagree(log):
    path = log({"Timestamp": wall("%H:%M:%S.%f"), "t [ms]": np.arange(200) * 100})
    with pytest.raises(LumenError, match=r"--time 'Timestamp' or --time 't'"):
        read(path)
    assert sample_time(read(path, time="t [ms]")[0]) == 0.1


def test_a_sample_counter_is_not_taken_for_time(log):
    with pytest.raises(LumenError, match=r"--rate HZ, or pass --time 'step'"):
        read(log({"step": np.arange(200)}))


def test_a_clock_for_each_channel(tmp_path):
    rows = [f"{t},{p}," + (f"{2 * t},{p + 1}" if t < 5 else ",") for t, p in zip(TIME, P, strict=True)]
    (tmp_path / "log.csv").write_text("\n".join(["Time,p,Time,q", *rows, ""]))
    (run,) = read(tmp_path / "log.csv")
    np.testing.assert_array_equal(run.q, np.repeat(P[:100] + 1, 2))


@pytest.mark.parametrize("jitter", [0.002, 0.015])
@pytest.mark.parametrize("seed", range(4))
def test_jitter_keeps_every_sample_and_never_moves_one_earlier(log, jitter, seed):
    time = TIME + np.random.default_rng(seed).uniform(-jitter, jitter, 200)
    (run,) = read(log({"time": time}))
    np.testing.assert_array_equal(run.p, P)
    assert sample_time(run) == pytest.approx(0.05)
    assert (run.time >= time - 1e-4).all()


def test_stamps_coarser_than_the_samples(log):
    (run,) = read(log({"time": np.floor(TIME)}))
    np.testing.assert_array_equal(run.p, P)
    np.testing.assert_allclose(run.time, TIME)


def test_repeated_and_swapped_rows():
    rows = np.r_[0:50, 49, 50:100, 101, 100, 102:200]
    (run,) = read({"time": TIME[rows], "p": P[rows]})
    np.testing.assert_array_equal(run.p, P)
    assert "sorted 1 row" in run.attrs["processing"][0]


@pytest.mark.parametrize("stamp", [0.0, 9999.0, -5e9, np.nan])
@pytest.mark.parametrize("row", [0, 1, 100, 199])
def test_corrupt_stamp_drops_only_its_row(log, stamp, row):
    time = 5000 + TIME
    time[row] = stamp
    (run,) = read(path := log({"time": time}))
    np.testing.assert_array_equal(run.p.dropna("time"), np.delete(P, row))
    assert "dropped 1 row" in run.attrs["processing"][0]
    assert summarize(path).runs[0].duration_s == pytest.approx(9.95, abs=0.051)


def test_restarted_clock_starts_a_run(tmp_path):
    parts = [pd.DataFrame({"T": time, "p": P[: len(time)]}) for time in (196 + TIME[:30], TIME, TIME[:80])]
    (tmp_path / "log.TXT").write_text("".join(part.to_csv(index=False) for part in parts))
    runs = read(tmp_path / "log.TXT")
    assert runs.names == ["log_1", "log_2", "log_3"]
    assert [run.sizes["time"] for run in runs] == [30, 200, 80]
