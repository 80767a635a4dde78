"""The user's word outranks the format, the format a column, and a column an attribute. A name decides nothing."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
from nptdms import ChannelObject, TdmsWriter

from lumen_id import LumenError
from lumen_id.cli import main
from lumen_id.datasets import read, sample_time

TIME = np.arange(100) / 50
P = np.round(np.sin(TIME) + 5, 4)
WARMING = 290 + 5 * TIME
NOON = np.datetime64("2025-02-03T12:00")


@pytest.fixture
def tdms(tmp_path):
    def write(properties, **channels):
        with TdmsWriter(tmp_path / "a.tdms") as writer:
            writer.write_segment(
                [ChannelObject("g", n, v, properties) for n, v in {"p": P, **channels}.items()]
            )
        return tmp_path / "a.tdms"

    return write


def check(data, step=0.02, **options):
    (run,) = read(data, channel_map=options)
    assert sample_time(run) == pytest.approx(step, rel=1e-4)
    np.testing.assert_array_equal(run.p, P)
    return run


def test_a_temperature_is_no_clock(tdms):
    for data in tdms({"wf_increment": 0.02}, T=WARMING), {"T": WARMING, "time": TIME, "p": P}:
        np.testing.assert_array_equal(check(data)["T"], WARMING)
    for name in ("T", "T_out", "wall"):
        with pytest.raises(LumenError, match=f"--rate HZ, or pass --time '{name}'"):
            read({name: WARMING, "p": P})
        assert name in check({name: WARMING, "p": P}, rate=50)
    assert list(check({"T": TIME, "p": P})) == ["p"]


def test_a_rising_channel_in_seconds_is_no_second_clock():
    assert "Isp" in check({"time": TIME, "p": P, "Isp [s]": WARMING})


def test_the_user_outranks_the_format_and_the_columns(tdms):
    path = tdms({"wf_increment": 0.5}, ticks=TIME)
    assert check(path, time="ticks").attrs["time_source"] == "the column 'ticks', as stated"
    assert check(path, recorded_rate=50).attrs["time_source"] == "the rate of 50 Hz, as stated"
    check(path, 0.0005, time_unit="ms")
    assert list(check({"time": 7 * TIME, "p": P}, recorded_rate=50)) == ["p"]
    with_gap = {"time": np.delete(TIME, 9), "p": np.delete(P, 9)}
    assert read(with_gap, channel_map={"recorded_rate": 50})[0].p[9].isnull()


def test_a_time_channel_that_contradicts_the_format_stops_with_advice_that_works(tdms, capsys):
    assert check(tdms({"wf_increment": 0.02}, Time=40_000 + 1000 * TIME)).Time.role == "reference"
    path = tdms({"wf_increment": 0.001}, Time=TIME)
    with pytest.raises(LumenError, match="--recorded-rate 1000 or --time 'Time'"):
        read(path)
    check(path, time="Time")
    assert main(["info", str(path), "--recorded-rate", "1000"]) == 0
    assert "over 0.099 s, 1 channel, time from the rate of 1000 Hz" in capsys.readouterr().out


@pytest.mark.parametrize(
    "more",
    [{}, {"wf_start_time": np.datetime64("1904-01-01T00:00")}, {"wf_start_time": NOON, "wf_samples": 1}],
)
def test_an_increment_of_1_is_a_placeholder(tdms, more):
    with pytest.raises(LumenError, match=r"knows no rate.*--rate HZ"):
        read(tdms({"wf_increment": 1.0, **more}))
    check(tdms({"wf_increment": 1.0, **more}), rate=50)
    check(tdms({"wf_increment": 1.0, **more}, Time=TIME))


def test_a_waveform_that_was_acquired_at_1_hz(tdms):
    path = tdms({"wf_increment": 1.0, "wf_start_time": NOON, "wf_samples": 100})
    assert "only a default" in check(path, 1).attrs["processing"][0]
    check(path, rate=50)
    assert read(path, rate=0.5)[0].sizes["time"] == 50


def test_the_unit_of_the_increment(tdms):
    assert (
        check(tdms({"wf_increment": 20.0, "wf_start_offset": 500.0, "wf_xunit_string": "ms"})).time[0] == 0.5
    )
    check(tdms({"wf_increment": 1.0, "wf_xunit_string": "µs"}), 1e-6)
    with pytest.raises(LumenError, match="x axis is in Hz"):
        read(tdms({"wf_increment": 0.5, "wf_xunit_string": "Hz"}))


@pytest.mark.parametrize("name", ["dT", "dt", "FS", "fs", "Ts", "sample_rate"])
def test_a_time_vector_outranks_scalars_and_attributes(tmp_path, name):
    scipy.io.savemat(tmp_path / "a.mat", {"t": TIME, "log": {"p": P, "q": P, name: 5.0}})
    assert check(tmp_path / "a.mat").attrs["file_attributes"] == {f"log.{name}": 5}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["time"], file["p"] = TIME, P
        file["p"].attrs[name] = 5.0
    check(tmp_path / "a.h5")


def test_a_symbol_alone_sets_no_rate(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"p": P, "FS": 400.0})
    with pytest.raises(LumenError, match="--rate HZ"):
        read(tmp_path / "a.mat")
    check(tmp_path / "a.mat", rate=50)
    scipy.io.savemat(tmp_path / "a.mat", {"p": P, "Fs": 50.0})
    for options in ({}, {"rate": 10}):
        with pytest.raises(LumenError, match=r"'Fs' = 50.*--recorded-rate 50"):
            read(tmp_path / "a.mat", **options)
    check(tmp_path / "a.mat", recorded_rate=50)
    check(tmp_path / "a.mat", rate=50)


@pytest.mark.parametrize(
    "line", ["Sample Interval,2.0e-02", "# Sample rate: 0.05 kHz", "Time interval (ms),20"]
)
def test_a_rate_that_a_title_line_spells_out(tmp_path, line):
    (tmp_path / "a.csv").write_text(f"{line}\n" + pd.DataFrame({"p": P, "q": P}).to_csv(index=False))
    assert check(tmp_path / "a.csv").attrs["time_source"].startswith("the line")


@pytest.mark.parametrize("step", [0.001, 0.02, 0.1, 5])
@pytest.mark.parametrize("digits", [10, 17])
def test_matlab_day_numbers(step, digits):
    days = np.round(739651.5 + step * np.arange(100) / 86400, digits)
    assert check({"time": days, "p": P}, step).attrs["start"] == "2025-02-03T12:00:00"


def test_numbers_that_may_be_days_or_seconds():
    check({"time": 739651 + TIME, "p": P})
    jittered = 739651.5 + np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 100)) / 86400
    for time in (739651.0 + np.arange(100), jittered, 45691.5 + TIME / 86400):
        with pytest.raises(LumenError, match="--time-unit s or --time-unit d"):
            read({"time": time, "p": P})
    assert (
        check({"time": 45691.5 + TIME / 86400, "p": P}, time_unit="d").attrs["start"] == "2025-02-03T12:00:00"
    )


@pytest.mark.parametrize(
    ("unit", "values"),
    [
        ("days since 2025-02-03", 0.5 + TIME / 86400),
        ("hours since 2025-2-3 13:00:00 +01:00", TIME / 3600),
        ("seconds since 2025/02/03 12:00:00 0:00", TIME),
        ("seconds since 1904-01-01 00:00:00", 3821428800 + TIME),
        ("Milliseconds Since 2025-02-03T11:00:00Z", 3_600_000 + 20 * np.arange(100)),
    ],
)
def test_an_epoch_lines_up_with_a_wall_clock(tmp_path, unit, values):
    xr.Dataset({"p": ("n", P)}, {"n": ("n", values, {"units": unit})}).to_netcdf(tmp_path / "a.nc")
    assert check(tmp_path / "a.nc").attrs["start"] == "2025-02-03T12:00:00"
    later = pd.DataFrame({"q": P}, pd.date_range("2025-02-03 12:00:00.5", periods=100, freq="20ms"))
    (run,) = read([tmp_path / "a.nc", later], merge=True)
    assert run.q.dropna("time").time[0] == pytest.approx(0.5)


@pytest.mark.parametrize("scale", [1, 1000, 10**6])
def test_unix_time_without_a_header(tmp_path, scale):
    stamps = (1738584000 + np.arange(100) // 5) * scale
    (tmp_path / "a.log").write_text("".join(f"{stamp} {p}\n" for stamp, p in zip(stamps, P, strict=True)))
    (run,) = read(tmp_path / "a.log")
    assert (sample_time(run), run.attrs["start"]) == (0.2, "2025-02-03T12:00:00")


def test_labview_seconds_count_from_1904():
    assert check({"time": 3821428800 + TIME, "p": P}).attrs["start"] == "2025-02-03T12:00:00"


@pytest.mark.parametrize(
    ("arrays", "attributes"),
    [
        ({}, {"sample_rate": 0.05, "sample_rate_unit": "kHz"}),
        ({}, {"sample_interval": 20, "TimeUnits": "ms"}),
        ({"time": 1000 * TIME}, {"time_unit": "ms"}),
        ({"sample_interval": 20}, {}),
    ],
)
def test_a_unit_that_stands_beside_a_rate_or_a_time(tmp_path, arrays, attributes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"p": P, **arrays})
        file.attrs.update(attributes)
        if not attributes:
            file["sample_interval"].attrs["units"] = "ms"
    check(tmp_path / "a.h5")


def test_a_header_that_lacks_the_name_of_the_stamps(tmp_path):
    body = "".join(f"{t},{p},{-p}\n" for t, p in zip(TIME, P, strict=True))
    (tmp_path / "a.log").write_text("ready\np(kPa),q\n" + body)
    assert check(tmp_path / "a.log").p.units == "kPa"
    (tmp_path / "a.log").write_text("p,q\n" + "".join(f"{120 * n + 3},{p},1\n" for n, p in enumerate(P)))
    with pytest.raises(LumenError, match="--time-unit s or --time-unit ms"):
        read(tmp_path / "a.log")
    stamped = "".join(f"12:00:{t:06.3f} -> {p},3\n" for t, p in zip(TIME, P, strict=True))
    for header in ("p,q\n", "11:59:59.000 -> ready\n11:59:59.900 -> p,q\n"):
        (tmp_path / "a.log").write_text(header + stamped)
        check(tmp_path / "a.log")
    stamped = "".join(f"[2025-02-03 12:00:{t:06.3f}] {p} 3\n" for t, p in zip(TIME, P, strict=True))
    for text in (stamped, body.replace(",", " ")):
        (tmp_path / "a.log").write_text("Terminal log 2025.02.03 12:00:00 on COM3\np q\n" + text)
        assert list(check(tmp_path / "a.log")) == ["p", "q"]
    for header in ("time,p\n", "idx,p\n"):
        (tmp_path / "a.log").write_text(header + body)
        with pytest.raises(LumenError, match="more cells"):
            read(tmp_path / "a.log")
