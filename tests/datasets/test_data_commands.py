"""``info``, ``import`` and ``excite``."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError
from lumen_id.cli import main
from lumen_id.datasets import read, summarize

TIME = np.arange(400) / 20
NOISE = np.random.default_rng(0).normal(size=400)


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    frame = pd.DataFrame({"time": TIME, "p [bar]": NOISE, "<script>": 1.0, "=1+1": "$a$"}).drop(
        range(100, 140)
    )
    for name in ("run_10", "run_2"):
        frame.to_csv(f"logs/{name}.csv", index=False)
    (tmp_path / "logs" / "README.txt").write_text("About these logs")
    return tmp_path / "logs"


def test_info_describes_the_data_as_recorded(logs, capsys):
    assert main(["info", "logs", "--json", "--rate", "5"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["name"], run["samples"], run["duration_s"]) for run in runs] == [
        ("run_2", 360, 19.95),
        ("run_10", 360, 19.95),
    ]
    p, recorded = runs[0]["channels"]["p"], np.delete(NOISE, np.s_[100:140])
    assert (p["unit"], p["min"], p["max"], p["missing"], p["gaps"]) == (
        "bar",
        recorded.min(),
        recorded.max(),
        0,
        1,
    )
    assert runs[0]["channels"]["=1+1"]["max"] is None


def test_info_writes_a_report_in_which_names_stay_text(logs, tmp_path, capsys):
    assert main(["info", "logs", "--report", "a.html", "--plot", "a.png", "--draft-map", "a.toml"]) == 0
    assert "dead: constant at 1" in capsys.readouterr().out
    page = (tmp_path / "a.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert main(["import", "logs", "--map", "a.toml", "--out", "a.nc"]) == 0


def test_suspect_sensors():
    channels = {
        "good": NOISE,
        "quiet": np.round(3 * np.sin(TIME / 4) + 0.1 * NOISE),
        "u_held": np.ones(400),
        "dead": np.where(TIME > 5, -273.15, NOISE),
        "frozen": np.where(TIME > 15, 0.3, NOISE),
        "clipped": np.minimum(5 * np.sin(TIME) + 0.1 * NOISE, 4),
    }
    found = summarize({"time": TIME, **channels}).runs[0].channels
    assert {name: [text.split(":")[0] for text in channel.problems] for name, channel in found.items()} == {
        **{name: [] for name in ("good", "quiet", "u_held")},
        **{name: [name] for name in ("dead", "frozen", "clipped")},
    }
    assert read({"time": TIME, **channels})[0].dead[101:].isnull().all()


@pytest.mark.parametrize("out", ["runs.nc", "parts"])
def test_import_records_where_a_run_came_from(logs, out):
    assert main(["import", "logs", "--rate", "10", "--out", out]) == 0
    run = read(out)["run_2"]
    assert run.attrs["source_sha256"] == hashlib.sha256((logs / "run_2.csv").read_bytes()).hexdigest()
    assert "left 1 gap unfilled" in run.attrs["processing"]
    assert run.equals(read("logs", rate=10)[0])


def test_import_to_csv_keeps_units(logs):
    assert main(["import", "logs", "--out", "runs.csv"]) == 0
    assert read("runs.csv")["run_10"].p.units == "bar"


def test_one_bad_log_is_reported_and_the_rest_go_on(logs, capsys):
    (logs / "run_3.csv").write_text("nothing here")
    for command in (["import", "logs", "--out", "runs.nc"], ["info", "logs"]):
        assert main(command) == 1
        assert "run_3.csv" in capsys.readouterr().err
    assert read("runs.nc").names == ["run_2", "run_10"]
    with pytest.raises(LumenError, match=r"run_3\.csv"):
        read("logs")
    assert len(read("logs", skip_bad=True).skipped) == 1


def test_a_failed_import_leaves_files_intact(logs):
    before = (logs / "run_2.csv").read_bytes()
    assert main(["import", "logs", "--out", "logs/run_2.csv"]) == 1
    assert main(["import", "missing.csv", "--out", "logs/run_2.csv"]) == 1
    assert (logs / "run_2.csv").read_bytes() == before


def test_merge_with_a_clock_offset(logs):
    assert main(["import", "logs", "--merge", "--clock-offset", "run_10=0.5", "--out", "runs.nc"]) == 0
    (run,) = read("runs.nc")
    np.testing.assert_array_equal(run["run_10.p"][10:100], run.p[:90])


def test_excite(logs):
    limits = ["--range", "0.2:0.4,b=-2:-1", "--max-rate", "a=0.1"]
    assert main(["excite", "--inputs", "a,b", *limits, "--duration", "30", "--out", "test.csv"]) == 0
    frame = pd.read_csv("test.csv")
    assert len(frame) == 600
    assert frame.a.between(0.2, 0.4).all()
    assert frame.b.between(-2, -1).all()
    assert frame.a.diff().abs().max() * 20 == pytest.approx(0.1)
