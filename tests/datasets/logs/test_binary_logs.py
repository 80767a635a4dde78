"""Formats with typed arrays, and data that is in memory already."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
from nptdms import ChannelObject, TdmsWriter

from lumen_id import LumenError
from lumen_id.datasets import read

TIME = np.arange(50) / 10
P = np.sin(TIME) + 5


def assert_p(runs, unit="", name="p"):
    (run,) = runs
    np.testing.assert_allclose(run.time, TIME, atol=1e-9)
    np.testing.assert_array_equal(run[name], P)
    assert run[name].units == unit
    return run


def test_matlab_vectors_scalars_and_structs(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"time": TIME[:, None], "p": P, "p_atm": 1.01, "gains": [1, 2, 3]})
    run = assert_p(read(tmp_path / "a.mat"))
    assert run.attrs["file_attributes"] == {"p_atm": 1.01}
    assert "left out 'gains'" in run.attrs["processing"][0]
    scipy.io.savemat(
        tmp_path / "b.mat", {"log": {"t": TIME, "signals": {"values": P, "label": "p", "unit": "bar"}}}
    )
    assert_p(read(tmp_path / "b.mat"), "bar")


def test_matlab_7_3(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["time"], file["p"] = TIME[None], P[None]
        file["stand"] = np.array([[ord(letter)] for letter in "north"], np.uint16)
        file["stand"].attrs["MATLAB_class"] = np.bytes_("char")
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert assert_p(read(tmp_path / "a.mat")).attrs["file_attributes"] == {"stand": "north"}


def test_flat_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["p"], file["mode"] = P, [b"idle"] * 50
        file["p"].attrs["units"] = np.bytes_("Bar")
    with pytest.raises(LumenError, match="--rate"):
        read(tmp_path / "a.h5")
    assert assert_p(read(tmp_path / "a.h5", rate=10), "bar")["mode"][0] == "idle"
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file.attrs["sample_rate"] = 10
    assert_p(read(tmp_path / "a.h5"), "bar")


def test_hdf5_with_a_group_and_clock_per_channel(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["channels/p/time"], file["channels/p/data"] = TIME, P
        file["channels/p"].attrs["units"] = "psi"
        file["channels/wall/time"], file["channels/wall/data"] = TIME[::5] * 1000, 300.5 + TIME[::5]
        file["channels/wall/time"].attrs["units"] = "ms"
        file["channels/wall/data"].attrs["unit"] = "K"
    run = assert_p(read(tmp_path / "a.h5"), "psi")
    np.testing.assert_array_equal(run.wall, np.repeat(300.5 + TIME[::5], 5))
    assert run.wall.units == "K"


def test_hdf5_with_a_group_per_run(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("run_1", "run_2"):
            file[f"{name}/time"], file[f"{name}/p"] = TIME, P
    runs = read(tmp_path / "a.h5")
    assert runs.names == ["a_run_1", "a_run_2"]
    assert_p(runs[1:])


def test_array_past_the_limit_is_refused_unread(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("p", (10**11,), "f8", chunks=(1024,))
    with pytest.raises(LumenError, match="limit"):
        read(tmp_path / "a.h5", rate=1)


def test_tdms(tmp_path):
    timed = {"wf_increment": 0.1, "wf_start_time": np.datetime64("2025-02-03T12:00:00"), "unit_string": "bar"}
    for name, properties in ("timed", timed), ("raw", {"Slope": 2.0, "Unit": "psi"}):
        with TdmsWriter(tmp_path / f"{name}.tdms") as writer:
            writer.write_segment([ChannelObject("group", "p", P, properties)])
    assert assert_p(read(tmp_path / "timed.tdms"), "bar").attrs["start"] == "2025-02-03T12:00:00"
    with pytest.raises(LumenError, match="--rate"):
        read(tmp_path / "raw.tdms")
    assert_p(read(tmp_path / "raw.tdms", rate=10))


def test_parquet_and_frames(tmp_path):
    stamps = pd.date_range("2025-02-03 12:00", periods=50, freq="100ms", tz="Europe/Berlin")
    frame = pd.DataFrame({"p [bar]": P, "mode": pd.Categorical(["idle"] * 50)}, index=stamps)
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, tmp_path / "a.parquet"):
        run = assert_p(read(data), "bar")
        assert (run.attrs["start"], run["mode"][0]) == ("2025-02-03T11:00:00", "idle")


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
@pytest.mark.parametrize("unit", ["seconds since ignition", "seconds since 2025-02-03"])
def test_netcdf(tmp_path, engine, unit):
    dataset = xr.Dataset({"p": ("time", P, {"units": "bar"})}, {"time": ("time", TIME, {"units": unit})})
    dataset.to_netcdf(tmp_path / "a.nc", engine=engine)
    assert_p(read(tmp_path / "a.nc"), "bar")


def test_datasets_and_arrays():
    dataset = xr.Dataset({"p": ("time", P)}, {"time": TIME})
    assert assert_p(read(dataset)).p.role == "sensor"
    assert dataset.p.attrs == {}
    assert_p(read(dataset.assign_coords(time=pd.to_timedelta(TIME, "s"))))
    assert_p(read({"time": TIME, "p": P}))
    assert_p(read(np.column_stack([-P, P]), rate=10), name="column_2")
    assert read([dataset, dataset]).names == ["run", "run_2"]


@pytest.mark.parametrize("data", [None, 3, [], {"time": TIME, "p": P[:9]}, pd.DataFrame()])
def test_other_things_are_refused(data):
    with pytest.raises(LumenError):
        read(data)
