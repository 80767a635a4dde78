"""Natural mistakes in calls get the intended result, or one clear error."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from lumen_id import LumenError, load_model
from lumen_id import datasets as d
from lumen_id.engine import Engine
from lumen_id.reports import overview_plot, validation_report

TIME = np.arange(40) / 10
DATA = {"time": TIME, "p_cc [bar]": np.sin(TIME)}
RUN = d.read(DATA)[0]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    d.save_runs(RUN, "run.nc")


@pytest.mark.parametrize("run", [RUN, d.Runs(RUN), [RUN]], ids=["run", "runs", "list"])
def test_a_run_may_come_in_a_collection(run):
    np.testing.assert_allclose(d.channel_matrix(run, "p_cc", "kPa")[:, 0], 100 * np.sin(TIME))
    assert len(d.drop_outliers(run, [], "p_cc")[0]) == 1
    assert d.has_channel(run, "P_CC")
    assert (d.channel_name(run, "P_CC"), d.channels_with_role(run, "sensor")) == ("p_cc", ["p_cc"])
    assert (d.sample_time(run), d.describe(run)) == (0.1, "run 'run'")
    d.check_sample_time(run, 0.1)
    d.write_table(run, "a.csv")
    d.save_runs(run, "a.nc")
    d.save_parts(run, "parts", part_bytes=1e6)
    assert len(d.read(["a.csv", "a.nc", "parts"]) + run) == 4


def test_values_in_other_types():
    assert d.sample_time(d.read(DATA, rate=np.int64(5), causal=0)) == 0.2
    rule = {"valid": [None, 0], "missing": 0, "unit": None}
    assert d.read(DATA, channel_map={"channels": {"p_cc": rule}})[0].p_cc.count() == 8
    run = d.make_run(
        pd.to_timedelta([0, 1], "ms"), pd.DataFrame({"p": pd.Series([1, None], dtype=object), 7: [1, 2]})
    )
    np.testing.assert_array_equal([run.time, run.p, run["7"]], [[0, 0.001], [1, np.nan], [1, 2]])
    runs = d.read([RUN] * 3)
    assert runs[1.0].attrs["name"] == "run_2"
    assert runs[[2, "run"]].names == ["run_3", "run"]
    assert runs[np.array([False, False, True])].names == ["run_3"]
    with pytest.raises(IndexError):
        runs[[True, False]]
    sequence = d.excite("u_a", seed=-2.0, start=0.25, max_rate={"u_a": None}, band=np.array([0.1, 1]))
    assert sequence.u_a[0] == 0.25


@pytest.mark.filterwarnings("error")
def test_a_huge_value_is_read_and_plotted(tmp_path):
    data = {"time": TIME, "p": np.where(TIME == 1, 1e200, TIME)}
    assert d.summarize(data).runs[0].channels["p"].max == d.read(data)[0].p.max() == 1e200
    overview_plot(data, "a.png")
    assert (tmp_path / "a.png").exists()


MISTAKES = """
d.read(DATA, rate="fast") | d.read(DATA, rate=1e200) | d.read(DATA, rate=-1) | d.read(DATA, time=["time"])
d.read(DATA, channel_map=3) | d.read(DATA, burn=["p_cc"]) | d.read(DATA, time_unit=1e-3) | d.read(d.read)
d.summarize(DATA, rate="x") | d.import_logs("run.nc", RUN) | d.summarize(DATA).write_map(None)
d.make_run({"p": TIME}, TIME) | d.make_run(0.1, {"p": TIME}) | d.make_run(TIME, {"p": TIME}, units="bar")
d.make_run(TIME, {"p": [[1], [1, 2]]}) | d.make_run(TIME, {"p": 1j * TIME}) | d.make_run(["a"], {"p": [1]})
d.make_run(pd.date_range("2025", periods=40), {"p": TIME}) | d.make_run(TIME, {"p": TIME}, roles=["sensor"])
d.channel_matrix([RUN, RUN], "p_cc") | d.channel_matrix(RUN, [0]) | d.channel_matrix(RUN, "p_cc", ["bar", "K"])
d.channel_name(RUN, ["p_cc"]) | d.has_channel("p_cc", RUN) | d.sample_time(xr.Dataset()) | d.sample_time(None)
d.check_sample_time(RUN, 0) | d.check_sample_time(RUN, None) | d.channels_with_role(RUN, ["sensor"])
d.save_runs("a.nc", RUN) | d.write_table("a.csv", RUN) | d.save_parts(RUN, None) | d.save_runs(xr.Dataset(), "a.nc")
d.write_table(xr.Dataset(), "a.csv") | d.Runs(3) | d.Runs(RUN)[0.5] | d.Runs(RUN)[None]
d.excite({"a": (0, None)}) | d.excite({"a": 1}) | d.excite("a", seed=0.5) | d.excite("a", duration=1e200)
d.excite("a", rate=None) | d.excite("a", band=1) | d.excite("a", max_rate="fast") | d.excite("a", signal=["chirp"])
validation_report(RUN, "a.html") | load_model(RUN) | Engine().save(None)
overview_plot("a.png", d.summarize(DATA)) | d.describe("run.nc") | d.Runs("run.nc") | d.save_runs("run.nc", "a.nc")
"""


@pytest.mark.parametrize(
    "call", [call.strip() for line in MISTAKES.strip().split("\n") for call in line.split("|")]
)
def test_a_mistake_gets_a_message(call):
    with pytest.raises(LumenError):
        eval(
            call,
            globals()
            | {"xr": xr, "Engine": Engine, "load_model": load_model, "validation_report": validation_report},
        )
