import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

from lumen_id import LumenError
from lumen_id.datasets import (
    Runs,
    _limits,
    _read,
    make_run,
    read,
    save_parts,
    save_runs,
    write_table,
)
from lumen_id.datasets._storage import _write


def example_runs():
    """Runs of unequal lengths, channels and units. fixtures/runs-format-1.nc holds exactly these."""
    first = make_run(
        np.arange(4) / 10,
        {
            "O/F": [3.0, np.nan, 3.2, 3.3],
            "O_F": np.arange(4),
            "Δp": np.ones(4, "f4"),
            "fault": ["healthy", "", "Leck ü", "=1"],
        },
        name="first",
        units={"Δp": "bar"},
        metadata={"seed": 2**70, "faults": [{"kind": "leak"}], "hot": True, "none": None},
    )
    second = make_run(
        5 + np.arange(2.0), {"Δp": [1.5, 2.5], "alarm": [True, False]}, name="2", units={"Δp": "psi"}
    )
    return Runs([first, second])


def assert_same(runs, expected):
    assert runs.names == expected.names
    for run, other in zip(runs, expected, strict=True):
        xr.testing.assert_identical(run, other)
        assert [run[name].dtype.kind for name in run] == [other[name].dtype.kind for name in other]


@pytest.mark.parametrize("batch", [0, 2**25])
def test_round_trip(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(_write, "_BATCH_BYTES", batch)
    example_runs().save(tmp_path / "runs.nc")
    runs = read(tmp_path / "runs.nc")
    assert_same(runs, example_runs())
    assert_same(pickle.loads(pickle.dumps(runs[::-1])), example_runs()[::-1])
    assert runs["2"].sizes["time"] == 2


def test_a_file_of_format_1_still_opens():
    assert_same(read(Path(__file__).parents[1] / "fixtures" / "runs-format-1.nc"), example_runs())


def test_plain_xarray_opens_one_ragged_array(tmp_path):
    example_runs().save(tmp_path / "runs.nc")
    with xr.open_dataset(tmp_path / "runs.nc", engine="h5netcdf") as stored:
        assert stored.run_length.values.tolist() == [4, 2]
        assert stored.O_F.long_name == "O/F"
        np.testing.assert_array_equal(stored.O_F, [3, np.nan, 3.2, 3.3, np.nan, np.nan])


def test_a_campaign_in_parts_stays_on_disk(tmp_path, monkeypatch):
    save_parts(iter(example_runs()), tmp_path / "parts", part_bytes=1)
    assert len(list((tmp_path / "parts").iterdir())) == 2
    monkeypatch.setattr(_read, "STORED_IN_MEMORY", 0)
    runs = read(tmp_path / "parts")
    assert_same(runs, example_runs())
    example_runs().save(tmp_path / "parts" / "part-00000.nc")
    with pytest.raises(LumenError, match="was replaced"):
        runs[0]


def test_interrupted_writing_damages_nothing_and_is_never_read_as_whole(tmp_path):
    def interrupted():
        yield from example_runs()
        raise KeyboardInterrupt

    example_runs()[:1].save(tmp_path / "runs.nc")
    for save, path in (save_runs, "runs.nc"), (save_parts, "parts"):
        with pytest.raises(KeyboardInterrupt):
            save(interrupted(), tmp_path / path)
    assert read(tmp_path / "runs.nc").names == ["first"]
    with pytest.raises(LumenError, match="has not finished"):
        read(tmp_path / "parts")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_gives_one_message_and_keeps_the_old_file(tmp_path):
    write_table(make_run(np.arange(50_000.0), {"p": np.ones(50_000)}), tmp_path / "log.csv")
    (tmp_path / "runs.nc").write_text("old")
    code = (
        "import resource, sys; from lumen_id.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536));"
        "sys.exit(main(['import', 'log.csv', '--out', 'runs.nc']))"
    )
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert (tmp_path / "runs.nc").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_newer_cut_and_altered_files_are_refused(tmp_path):
    path = tmp_path / "runs.nc"
    save_runs([make_run(np.arange(100.0), {"p": np.full(100, np.pi)})], path)
    good = path.read_bytes()
    for content in (good[: len(good) // 2], good.replace(np.float64(np.pi).tobytes(), bytes(8), 1)):
        path.write_bytes(content)
        with pytest.raises(LumenError, match="damaged"):
            read(path)
    path.write_bytes(good)
    with h5py.File(path, "a") as file:
        file.attrs["lumen_id_format"] = 99
    with pytest.raises(LumenError, match="Upgrade"):
        read(path)


def test_csv_keeps_text_as_text_and_reads_back(tmp_path):
    channels = {"=1+1": [0.1, -2.0], "<script>": [1 / 3, np.nan], "note": ["@SUM(A1)", "a,b"]}
    runs = Runs(make_run([0.0, 0.1], channels, name=name) for name in ("-a", "b"))
    write_table(runs, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[:2] == [
        "run,time,'=1+1,<script>,note",
        "'-a,0.0,0.1,0.3333333333333333,'@SUM(A1)",
    ]
    again = read(tmp_path / "out.csv")
    assert again.names == runs.names
    assert again[1].equals(runs[1])


def test_size_limit_holds_for_one_log_and_for_many(tmp_path, monkeypatch):
    for name in "ab":
        write_table(make_run(np.arange(100.0), {"p": np.ones(100)}), tmp_path / f"{name}.csv")
    for limit, remedy in (100, "Split the log"), (300, "lumen-id import"):
        monkeypatch.setattr(_limits, "max_values", lambda limit=limit: limit)
        with pytest.raises(LumenError, match=remedy):
            read(tmp_path)


def test_a_long_run_on_disk_can_be_read_in_parts(tmp_path, monkeypatch):
    time = np.arange(40_000.0)
    runs = [
        make_run(time, {"p": time + n, "open": time > n, "mode": np.where(time > n, "b", "a")})
        for n in (1, 7)
    ]
    Runs(runs).save(tmp_path / "runs.nc")
    monkeypatch.setattr(_read, "STORED_IN_MEMORY", 0)
    for lazy, run in zip(read(tmp_path / "runs.nc").lazily(), runs, strict=True):
        for rows in slice(None), slice(5, 30, 4), slice(None, None, -3), slice(9, 9), -1:
            xr.testing.assert_equal(lazy.isel(time=rows), run.isel(time=rows))
