"""Stored runs that other programs have edited, or still hold."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from lumen_id import LumenError
from lumen_id.cli import main
from lumen_id.datasets import Runs, _read, make_run, read

RUNS = Runs(
    make_run(
        np.arange(size) / 10, {"p": 10.0 * n + np.arange(size) / 8, "mode": [f"m{n}"] * size}, name=f"r{n}"
    )
    for n, size in enumerate([6, 6, 9])
)


@pytest.fixture(params=["in memory", "on disk"])
def edited(request, tmp_path, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(_read, "STORED_IN_MEMORY", 0)

    def edit(change, **options):
        RUNS.save(tmp_path / "runs.nc")
        stored = xr.load_dataset(tmp_path / "runs.nc", engine="h5netcdf")
        change(stored).drop_encoding().to_netcdf(tmp_path / "edited.nc", engine="h5netcdf", **options)
        return list(read(tmp_path / "edited.nc"))

    return edit


@pytest.mark.parametrize("chosen", [[1, 2], [1, 0, 2], 2])
def test_selected_runs_keep_their_own_samples(edited, chosen):
    for run, index in zip(edited(lambda stored: stored.isel(run=chosen)), np.ravel(chosen), strict=True):
        xr.testing.assert_identical(run, RUNS[index])


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored.isel(sample=slice(3, None)),
        lambda stored: stored.isel(sample=slice(None, None, -1)),
        lambda stored: stored.drop_vars("run_start").isel(run=[1, 2]),
        lambda stored: stored[["p"]],
    ],
)
def test_samples_that_no_longer_match_their_runs_are_refused(edited, change):
    with pytest.raises(LumenError, match="To store a part"):
        edited(change)


def test_packed_channels_are_unpacked(edited):
    packing = {"dtype": "int16", "scale_factor": 0.125, "add_offset": 5.0, "_FillValue": -99}
    runs = edited(lambda stored: stored.assign(p=stored.p.where(stored.p != 10)), encoding={"p": packing})
    np.testing.assert_array_equal(runs[1].p, [np.nan, *RUNS[1].p[1:]])


def test_added_renamed_and_dropped_channels(edited):
    run = edited(lambda stored: stored.assign(q=2 * stored.p).rename(p="r").drop_vars("mode"))[2]
    assert set(run) == {"q", "r"}
    np.testing.assert_array_equal([run.r, run.q], [RUNS[2].p, 2 * RUNS[2].p])


def test_a_file_that_another_program_writes_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    RUNS.save(path := tmp_path / "runs.nc")
    code = f"import h5py; file = h5py.File({str(path)!r}, 'a'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(LumenError, match="open for writing in another program"):
            read(path)
        writer.communicate(b"\n")
    assert read(path).names == RUNS.names


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "nc"])
def test_file_names_that_are_not_utf_8(tmp_path, capsys, caplog, suffix):
    frame, plain = (
        pd.DataFrame({"time": [0, 0.5, 1], "p": [1.5, 2, 3]}).set_index("time"),
        tmp_path / f"a.{suffix}",
    )
    writers = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}
    writers.get(suffix, frame.to_xarray().to_netcdf)(plain)
    name = os.fsdecode(b"Pr\xfcfung")
    log, out = str(plain.rename(tmp_path / f"{name}.{suffix}")), str(tmp_path / f"{name}_runs.nc")
    assert main(["import", log, "--out", out]) == main(["info", log, out]) == 0
    assert read(out).names == ["Pr\ufffdfung"]
    assert "Pr\ufffdfung" in capsys.readouterr().out.encode().decode()
    assert "Pr\ufffdfung_runs" in caplog.text


def test_the_wall_clock_start_survives_storage_and_resampling(tmp_path):
    stamps = pd.date_range("2025-02-03 12:00:01.5", periods=50, freq="100ms")
    read({"time": stamps, "p": np.arange(50.0)}).save(tmp_path / "runs.nc")
    for rate in (None, 5):
        assert read(tmp_path / "runs.nc", rate=rate)[0].attrs["start"] == "2025-02-03T12:00:01.500000"


def test_the_oldest_allowed_libraries_have_what_is_used():
    """COBYQA came with scipy 1.14, and pint before 0.24.4 does not import with flexparser 0.4."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))["project"]
    floors = dict(entry.split(",")[0].split(">=") for entry in project["dependencies"])
    for name, needed in {"scipy": [1, 14], "pint": [0, 24, 4]}.items():
        assert list(map(int, floors[name].split("."))) >= needed
