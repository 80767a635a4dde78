"""`watch` beside `diagnose`, `track` and a policy's own loop, on clean and on untidy streams."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError, Monitor, Workers, diagnose, fit_diagnoser, load_policy, read, track, watch
from lumen_id.datasets import make_run
from lumen_id.models import Channels
from tests.diagnosis.conftest import rig_model, rig_run

DT, SENSORS = 0.05, "x_a,x_b,speed,flow,heat,pressure,level"
PROGRAM = [sys.executable, "-c", "import sys; from lumen_id.cli import main; sys.exit(main())", "watch"]


@pytest.fixture(scope="module")
def diagnoser():
    return fit_diagnoser([rig_run(seed) for seed in range(9)], model=rig_model(), workers=Workers(1))


@pytest.fixture
def table():
    return rig_run(20, 300, [("cooling", 150, -0.15)]).to_dataframe().reset_index()


def lines(table, **options):
    return table.to_csv(index=False, lineterminator="\n", **options).splitlines(keepends=True)


def logged(rows, folder, **options):
    (folder / "log.csv").write_text("".join(rows), "utf-8")
    return read(folder / "log.csv", **options)[0]


def assert_same(answers, offline, tolerance=1e-7):
    found = pd.DataFrame(answers)
    assert list(found) == ["time", "row_status", "row_note", *offline.data_vars]
    for name, variable in offline.data_vars.items():
        if variable.dtype.kind in "OU":
            assert found[name].tolist() == variable.values.tolist(), name
        else:
            expected = np.where(np.isfinite(variable), variable, np.nan)
            np.testing.assert_allclose(
                found[name].astype(float), expected, tolerance, tolerance, err_msg=name
            )


def statuses(answers):
    return [answer["row_status"] for answer in answers]


def test_a_diagnoser_gives_the_columns_of_diagnose(diagnoser, table, tmp_path):
    table["time"] += 100
    table.loc[40:42, "speed"], table.loc[60, "u_a"], table.loc[70, "heat"] = np.nan, np.nan, -9999
    table["tripped"] = table.index >= 150
    answers = list(watch(diagnoser, lines(table), flag="tripped"))
    assert_same(answers, diagnose(diagnoser, logged(lines(table), tmp_path), flag="tripped"))
    assert answers[-1]["fault"] == "cooling"
    json.dumps(answers, allow_nan=False)


def test_a_diagnoser_that_averages_its_samples_gives_them_too(table):
    model, runs = rig_model(), [rig_run(seed, 400) for seed in range(6)]
    fast = [make_run(np.arange(800) * DT / 2, {n: run[n].values.repeat(2) for n in run}) for run in runs]
    diagnoser = fit_diagnoser(fast, model=model, time_step=DT, workers=Workers(1))
    table = table.loc[table.index.repeat(2)].assign(time=np.arange(600) * DT / 2)
    assert diagnoser.stride == 2
    assert_same(list(watch(diagnoser, lines(table))), diagnose(diagnoser, table))


def test_a_verdict_that_only_the_end_of_a_run_gives_has_a_line_of_its_own(diagnoser, table, monkeypatch):
    monkeypatch.setattr(Monitor, "finish", lambda _, last: last._replace(alarm=True, fault="unknown"))
    answers = list(watch(diagnoser, lines(table[:50]) * 2))
    assert statuses(answers) == ["ok"] * 50 + ["end", "restart"] + ["ok"] * 49 + ["end"]
    assert_same(answers[:49] + answers[50:51], diagnose(diagnoser, table[:50]))


@pytest.mark.parametrize("factors", ["auto", "generic"])
def test_a_model_gives_the_columns_of_track(factors, table):
    answers = list(watch(rig_model(), lines(table), factors=factors))
    assert_same(answers, track(rig_model(), table, factors=factors))
    assert any(answer["jump"] for answer in answers)


def test_maps_and_units_are_those_of_read(table, tmp_path):
    model = rig_model()
    outputs = [replace(c, unit={"pressure": "bar", "heat": "K"}.get(c.name, "")) for c in model.ports.outputs]
    model = model.replace(ports=replace(model.ports, outputs=Channels(outputs)))
    stand = table.drop(columns=["time", "pressure", "heat", "flow", "speed"]).assign(
        **{"t [ms]": 1000 * table["time"], "PT 7 [V]": (table["pressure"] - 2) / 10},
        **{"HEAT [degC]": table["heat"] - 273.15, "f1": table["flow"] / 4, "speed": table["speed"]},
    )
    stand.loc[30, "speed"], stand.loc[35, "PT 7 [V]"] = 777, 9.9
    rules = {
        "pressure": {
            "source": "PT 7",
            "scale": 10,
            "offset": 2,
            "unit": "bar",
            "to": "Pa",
            "valid": [0, 6e6],
        },
        "flow": {"formula": "4 * f1"},
        "f1": {"drop": True},
        "speed": {"missing": [777]},
    }
    rows = ["Stand 3;;\n", ";;\n", *lines(stand, sep=";", decimal=",")]
    answers = list(watch(model, rows, channel_map={"channels": rules}))
    assert_same(answers, track(model, logged(rows, tmp_path, channel_map={"channels": rules})))
    assert answers[-1]["time"] == pytest.approx(299 * DT)


@pytest.mark.parametrize(("thousands", "decimal"), [",.", ".,", "\xa0,"])
def test_a_mark_between_thousands_is_not_taken_for_the_decimal_one(thousands, decimal, table):
    table["heat"] = table["heat"].round(2)
    spelled = [f"{100 * value:,.0f}".replace(",", thousands) for value in table["heat"]]
    rows = lines(table.assign(heat=spelled), sep=";", decimal=decimal)
    answers = list(watch(rig_model(), rows, channel_map={"channels": {"heat": {"scale": 0.01}}}))
    assert_same(answers, track(rig_model(), table))


@pytest.mark.parametrize("clock", ["jitter", "drift", "dates", "unix", "none"])
def test_an_uneven_clock_gives_each_row_its_sample(clock, table):
    expected, time = track(rig_model(), table), table.pop("time")
    stamps = {
        "jitter": time + np.random.default_rng(0).uniform(-0.3, 0.3, len(time)) * DT,
        "drift": time * 1.004,
        "dates": pd.Timestamp("2026-03-01 23:59:55") + pd.to_timedelta(time, "s"),
        "unix": (1.8e12 + 1000 * time).round().astype(np.int64),
    }
    answers = list(watch(rig_model(), lines(table.assign(time=stamps[clock]) if clock in stamps else table)))
    assert set(statuses(answers)) == {"ok"}
    assert_same(answers, expected)


def resampled(table, rate):
    time = np.arange(0, table["time"].iloc[-1] + 1e-9, 1 / rate)
    last = np.searchsorted(table["time"], time + 1e-9) - 1
    columns = {name: np.interp(time, table["time"], table[name]) for name in table.columns[3:-1]}
    return pd.DataFrame(
        {"time": time} | {name: table[name].values[last] for name in ("u_a", "u_b")} | columns
    )


@pytest.mark.parametrize(
    ("rate", "filtering", "tolerance"),
    [(100, "none", 1e-7), (50, "none", 1e-7), (20, "causal", 1e-7), (200, "causal", 1e-3), (200, "", 1e-3)],
)
def test_another_rate_is_resampled_as_read_does(rate, filtering, tolerance, table):
    model, fast = rig_model(), resampled(table.iloc[:140], rate)
    outputs = Channels(replace(channel, filtering=filtering) for channel in model.ports.outputs)
    model = model.replace(ports=replace(model.ports, outputs=outputs))
    answers, offline = list(watch(model, lines(fast))), track(model, read(fast, rate=20))
    assert len(answers) == len(fast)
    stepped = [answer for answer in answers if answer["row_status"] != "held"]
    assert_same(stepped, offline.isel(time=slice(len(stepped))), tolerance)
    assert len(stepped) >= offline.sizes["time"] - 1


def test_a_slower_source_is_not_taken_for_a_fault(diagnoser):
    for seed in (30, 31, 32):
        answers = pd.DataFrame(watch(diagnoser, lines(rig_run(seed).to_dataframe().reset_index()[::2])))
        assert answers["alarm"].mean() < 0.01
        assert "slower than the model" in answers["row_note"].iloc[-1]


def test_bad_rows_are_answered_and_cost_only_themselves(diagnoser, table, caplog):
    header, *rows = lines(table)
    untidy, expected = [header], []
    instead = {
        20: [(rows[20][:30] + "\n", "damaged")],
        40: [],
        41: [(rows[41], "ok"), (rows[40], "late"), (rows[41], "late")],
        60: [("9" + rows[60], "jump")],
        80: [("\ufffd\x00x" + rows[80], "damaged"), ("x" * 200_000, "damaged"), ("oops\n", "damaged")],
        100: [(header, None), ("\n", None), ("# resumed\n", None), (rows[100], "ok")],
    }
    for k, row in enumerate(rows):
        for line, status in instead.get(k, [(row, "ok")]):
            untidy.append(line)
            expected += [status] * bool(status)
    answers = list(watch(diagnoser, untidy))
    assert statuses(answers) == expected
    assert all(a["alarm"] is a["fault"] is None and a["row_note"] for a in answers if a["row_status"] != "ok")
    table.loc[[20, 40, 60, 80], "x_a":"level"] = np.nan
    table.loc[60, ["u_a", "u_b"]] = np.nan  # they change there, and no row says when
    kept, offline = np.delete(np.arange(len(rows)), [20, 40, 60, 80]), diagnose(diagnoser, table)
    assert_same([a for a in answers if a["row_status"] == "ok"], offline.isel(time=kept))
    assert "2 late, 1 jump, 4 damaged" in caplog.text


def test_a_new_header_may_reorder_the_columns_and_have_a_row_of_units(table):
    model, second = rig_model(), table.iloc[100:, ::-1].assign(time=table["time"] * 1000)
    header, *rows = lines(second, sep="\t")
    rows = [*lines(table.iloc[:100]), header, "\t" * 10 + "ms\n", *rows]
    assert_same(list(watch(model, rows)), track(model, table))


def test_a_long_gap_is_filled_and_a_clock_that_starts_again_begins_a_new_run(table):
    model, (header, *rows) = rig_model(), lines(table)
    answers = list(watch(model, [header, *rows[:50], *rows[100:], *rows]))
    assert statuses(answers) == ["ok"] * 50 + ["jump"] + ["ok"] * 199 + ["jump", "restart"] + ["ok"] * 298
    assert_same(answers[251:], track(model, table).isel(time=slice(1, None)))
    assert_same(list(watch(model, [header, *rows] * 2))[300:], track(model, table))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "must begin with a header"),
        (["0,1,2\n"], "must begin with a header"),
        (["time,u_a,u_b,x_a\n", "0,1,2,3\n"], "no column 'x_b'"),
        ([f"time,u_a,u_b,{SENSORS}", f"time,u_b,u_c,{SENSORS}", "0,1,2,3,4,5,6,7,8,9"], "no column 'u_a'"),
        ([{"u_a": 1}], "line of text"),
    ],
)
def test_a_stream_that_cannot_be_used_is_refused(rows, message):
    with pytest.raises(LumenError, match=message):
        list(watch(rig_model(), rows))


def test_a_policy_answers_as_in_its_own_loop_and_holds_over_a_bad_row(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format-1/policy.nc.gz"
    (path := tmp_path / "policy.nc").write_bytes(gzip.decompress(stored.read_bytes()))
    policy, random = load_policy(path), np.random.default_rng(0)
    task, sensors, controller = policy.task, policy.sensors, policy.controller()
    readings = sensors.array("nominal") + 0.05 * sensors.array("scale") * random.normal(
        size=(30, len(sensors))
    )
    setpoint, start = np.add(task.references.low, task.references.high) / 2, (task.low + task.high) / 2
    names = ["time", *sensors.names, *task.reference_names, *task.command_names]
    table = pd.DataFrame(
        [[k * policy.dt, *row, *setpoint, *start] for k, row in enumerate(readings)], columns=names
    )
    answers = pd.DataFrame(watch(path, [*lines(table), "cut\n"]))
    controller.reset(start)
    expected = [controller.step(row, setpoint) for row in readings]
    np.testing.assert_allclose(answers[task.command_names], [*expected, expected[-1]], rtol=1e-9)
    assert answers["degraded"].iloc[-1] == 1


def test_a_growing_file_is_followed_and_recorded_and_its_silence_reported(table, tmp_path, caplog):
    (header, *rows), path, copy = lines(table), tmp_path / "log.csv", tmp_path / "copy.csv"
    path.write_text(header + rows[0] + rows[1][:20])
    answers = watch(rig_model(), path, follow=True, record=copy, silence=0.05)
    heard = (answer for answer in answers if answer["row_status"] != "silent")
    first, silent = next(heard), next(answers)
    assert (first["row_status"], silent["row_status"], silent["drive"]) == ("ok", "silent", None)
    assert "has been silent" in caplog.text
    with path.open("a") as file:
        file.write(rows[1][20:] + rows[2])
    found = [first, *islice(heard, 2)]
    (tmp_path / "new.csv").write_text(header + rows[3])
    (tmp_path / "new.csv").replace(path)
    assert_same([*found, next(heard)], track(rig_model(), table).isel(time=slice(4)))
    answers.close()
    np.testing.assert_allclose(read(copy)[0]["speed"], table["speed"][:4])
    with pytest.raises(LumenError, match="already uses"):
        watch(rig_model(), path, follow=True, record=path)


def test_the_command_answers_each_row_at_once_and_ends_quietly_on_a_closed_pipe(diagnoser, table, tmp_path):
    diagnoser.save(tmp_path / "diagnoser.nc")
    header, *rows = (line.encode() for line in lines(table))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*PROGRAM, tmp_path / "diagnoser.nc"], bufsize=0, **pipes) as process:
        process.stdin.write(b"\xef\xbb\xbf" + header)
        for row, status in (rows[0], "ok"), (b"\xff\xfe\n", "damaged"), (rows[1][:-1] + b"\r\n", "ok"):
            process.stdin.write(row)
            assert json.loads(process.stdout.readline())["row_status"] == status
        process.stdout.close()
        process.stdin.write(rows[2])
        assert process.wait(60) == 141
        assert b"Error" not in process.stderr.read()


def test_memory_stays_flat(diagnoser, table):
    header, *rows = lines(table.iloc[:100].drop(columns="time"))
    answers = watch(diagnoser, [header, *rows * 100])
    # Python's own caches fill at first. After that, one object kept for each row would add 5,000.
    blocks = [sys.getallocatedblocks() for k, _ in enumerate(answers) if k % 5000 == 4999]
    assert blocks[1] - blocks[0] < 2000
