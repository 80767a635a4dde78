"""One run goes into every format and comes back the same, whatever its channels are called."""

import gzip
import lzma
import sys
import zipfile
import zlib

import numpy as np
import pytest
import scipy.io

from benchmarks.campaigns._log_writers import WRITERS, Log
from lumen_id import LumenError
from lumen_id.datasets import _limits, make_run, read, summarize, write_table

AWKWARD = [
    "T",
    "t",
    "dT",
    "dt",
    "FS",
    "fs",
    "Ts",
    "T_out",
    "value",
    "data",
    "x.y",
    "T (in)",
    "p (cc)",
    "a[1]",
    "a[1,2]",
]
AWKWARD += ["O/F", "Δp", "Düse 2", "=1+1", "<b>", "2nd", "name", "Isp"]
UNITS = ["bar", "K", "degC", "kg/s", "%", "rpm", "µm", "J/(kg.K)", "s", "1"]
OURS = ("runs.nc", "runs.csv")
# What a format cannot hold in a name or a unit.
FORBIDDEN = {"netcdf_4.nc": "/", "netcdf_3.nc": "/Δ=<", "plain.h5": "/", "mdf_3.mdf": "Δ", "ecosim.rpt": "="}


def random_log(seed, forbidden=""):
    """Half of its channels ramp as evenly as a clock, and its attributes look like rates."""
    random = np.random.default_rng(seed)
    count, step = random.integers(12, 90), random.choice([1e-4, 0.002, 0.05, 0.25, 3.0])
    names = [str(name) for name in random.permutation(AWKWARD) if not set(name) & set(forbidden)][:9]
    channels = {}
    for name in names:
        ramp = random.choice([0, 290]) + random.choice([0.05, 2]) * np.arange(count)
        channels[name] = np.round(ramp if random.random() < 0.5 else random.normal(40, 9, count), 4)
    channels[names[-1]][random.integers(1, count - 1)] = np.nan
    units = {name: str(random.choice(UNITS[:-2] if name in ("t", "T", "Ts") else UNITS)) for name in names}
    return Log(float(step), channels, units, {"FS": 50.0, "dT": 5.0, "dt": 7.0, "fs": 11.0})


@pytest.mark.parametrize("file", [*WRITERS, *OURS])
def test_a_run_comes_back_with_its_times_values_and_units(tmp_path, file):
    for seed in range(8):
        log, path = random_log(seed, FORBIDDEN.get(file, "")), tmp_path / f"{seed}_{file}"
        if file in OURS:
            run = make_run(log.time, log.channels, units=log.units, metadata=log.attributes)
            write_table(run, path, units=True)
        else:
            WRITERS[file](log, path)
        (run,) = read(path)
        np.testing.assert_allclose(run.time, log.time, atol=1e-9)
        assert {name: run[name].units for name in run} == log.units
        for name, values in log.channels.items():
            np.testing.assert_array_equal(run[name], values)


@pytest.mark.parametrize("file", WRITERS)
def test_the_content_decides_the_format_and_info_names_the_clock(tmp_path, file):
    log = random_log(0, "/Δ=<")
    WRITERS[file](log, tmp_path / file)
    for other in ("a.h5", "a.csv", "a"):
        (tmp_path / other).write_bytes((tmp_path / file).read_bytes())
        (run,) = summarize(tmp_path / other).runs
        assert (run.duration_s, len(run.channels)) == (pytest.approx(log.time[-1]), 9)
        assert run.time_source
        assert f"time from {run.time_source}" in run.headline()


@pytest.mark.parametrize("file", WRITERS)
def test_a_file_that_is_cut_short_is_refused_or_gives_only_true_values(tmp_path, file):
    log, path = random_log(1, "/Δ=<"), tmp_path / file
    WRITERS[file](log, path)
    content = path.read_bytes()
    for share in (0.02, 0.41, 0.83):
        path.write_bytes(content[: int(share * len(content))])
        try:
            run = read(path)[0]
        except LumenError as error:
            assert file in str(error)
            continue
        for name in run:
            assert np.isin(run[name][:-1].dropna("time"), log.channels[name]).all()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"%PDF-1.7\n1 0 obj\n", "a PDF document"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "a picture"),
        (b"SQLite format 3\0" + bytes(99), "an SQLite database"),
        (b"\x93NUMPY\1\0", "a NumPy array"),
        (b"TDSh" + bytes(99), "the index of a TDMS file"),
        (b"<?xml version='1.0'?>\n" + b"<row>1, 2, 3</row>\n" * 9, "an XML or HTML document"),
        (b'{\n "time": [\n  0.1,\n  0.2,\n  0.3\n ]\n}\n', "one JSON document"),
        (b'{"time": [0.1, 0.2], "p": [1, 2]}', "one JSON document"),
        (b"{'time': 0.1, 'p': 1.5}\n" * 9, "Python's printed dictionaries"),
        (b"started\n" + b'10:00:01 INFO {"time": 0.1, "p": 1.5}\n' * 9, "JSON lines with text in front"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "a Git LFS pointer"),
        (np.random.default_rng(0).normal(size=999).tobytes(), "binary data"),
        (gzip.compress(b"TDSm" + bytes(99)), "a compressed TDMS file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named_and_gets_no_useless_advice(tmp_path, content, kind):
    for name in ("a.csv", "a.mat"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(LumenError, match=kind) as error:
            read(tmp_path / name, rate=10)
        assert " --" not in str(error.value)


def test_a_zip_archive_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("log.csv", "time,p\n0,1\n")
    with pytest.raises(LumenError, match=r"zip archive, with 'log\.csv'. Unpack"):
        read(tmp_path / "a.zip")


def test_the_message_names_the_extra_that_reads_mdf(tmp_path, monkeypatch):
    (tmp_path / "a.mf4").write_bytes(b"MDF     4.10    ")
    monkeypatch.setitem(sys.modules, "asammdf", None)
    with pytest.raises(LumenError, match=r"\[mdf\]"):
        read(tmp_path / "a.mf4")


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_an_archive_that_unpacks_past_the_limit_is_refused_before_it_is_parsed(
    tmp_path, monkeypatch, compress
):
    """The damaged end is never reached."""
    monkeypatch.setattr(_limits, "max_values", lambda: 10**8)
    (tmp_path / "a.gz").write_bytes(compress(b"time,p\n") + compress(b"0,1\n" * 2**20) * 200 + b"damaged")
    with pytest.raises(LumenError, match="more than the limit"):
        read(tmp_path / "a.gz")


def test_a_compressed_matlab_variable_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "a.mat", {"p": np.zeros(10**6, np.uint8)}, do_compression=True)
    assert len(zlib.decompress((tmp_path / "a.mat").read_bytes()[136:])) > 10**6
    monkeypatch.setattr(_limits, "max_values", lambda: 500_000)
    monkeypatch.delattr(scipy.io, "loadmat")
    with pytest.raises(LumenError, match="more than the limit"):
        read(tmp_path / "a.mat", rate=1)
