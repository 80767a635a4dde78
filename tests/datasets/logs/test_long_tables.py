"""A row for each time, name and value, and JSON lines."""

import json

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError
from lumen_id.datasets import read

TIME = np.arange(30) / 10
WIDE = pd.DataFrame({"time": TIME, "p": np.round(np.sin(TIME), 3), "n": 2000 + 1.5 * np.arange(30)})
STACKED = WIDE.melt("time", var_name="tag")
LONG = STACKED.sort_values("time", kind="stable")


def read_csv(tmp_path, frame, **options):
    frame.to_csv(tmp_path / "a.csv", index=False, **options)
    return read(tmp_path / "a.csv")


def check(run, names=("p", "n")):
    assert set(run) == set(names)
    np.testing.assert_allclose(np.column_stack([run.time, *(run[name] for name in names)]), WIDE)


STAMPS = pd.Timestamp("2025-02-03") + pd.to_timedelta(LONG.time, "s")
TABLES = {
    "by time": LONG,
    "by name": STACKED,
    "newest first": LONG.sort_values("time", ascending=False, kind="stable"),
    "other words": LONG.rename(columns={"tag": "Größe", "value": "Betrag"}),
    "historian": pd.DataFrame({"TagName": LONG.tag, "DateTime": STAMPS, "Value": LONG.value, "Quality": 192}),
    "influx": pd.DataFrame(
        {"table": 0, "_time": STAMPS, "_value": LONG.value, "_field": LONG.tag, "_measurement": "a"}
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_name_becomes_a_channel(tmp_path, kind):
    check(read(TABLES[kind])[0])
    check(read_csv(tmp_path, TABLES[kind])[0])


def test_without_a_header_with_numbers_for_names_and_with_runs(tmp_path):
    stamped = LONG.assign(time=STAMPS)
    check(read_csv(tmp_path, stamped, header=False)[0])
    check(read(LONG.assign(tag=LONG.tag.map({"p": 7, "n": 12})))[0], ["tag_7", "tag_12"])
    runs = read_csv(tmp_path, pd.concat([LONG.assign(run="a"), LONG.assign(run="b")]))
    assert runs.names == ["a", "b"]
    check(runs["b"])


def test_units_quality_states_and_other_rates(tmp_path):
    rows = [(t, "p", p, "bar", "Bad" if t == 1 else "Good") for t, p in zip(TIME, WIDE.p, strict=True)]
    rows += [(t, "mode", "idle" if t < 2 else "burn", "", "Good") for t in (0, 1, 2)]
    rows += [(t, "u_open", str(t > 0), "", "Good") for t in (0, 1)]
    frame = pd.DataFrame(rows, columns=["time", "name", "value", "unit", "quality"]).sort_values("time")
    (run,) = read_csv(tmp_path, frame)
    np.testing.assert_array_equal(run.p, WIDE.p.where(TIME != 1))
    np.testing.assert_array_equal(run.u_open, TIME >= 1)
    assert (run.p.units, run["mode"].values[[19, 20]].tolist()) == ("bar", ["idle", "burn"])
    assert not any("with text" in note for note in run.attrs["processing"])
    with pytest.raises(LumenError, match="'p' is given in bar and in psi"):
        read(frame.assign(unit=frame.unit.where(frame.time < 2, "psi")))


@pytest.mark.parametrize("header", [("Item", "Betrag"), ("what", "value")])
def test_a_name_that_comes_seldom(header):
    rare = LONG[(LONG.tag == "p") | (LONG.time * 10 % 8 == 0)].set_axis(["time", *header], axis=1)
    assert set(read(rare)[0]) == {"p", "n"}


def test_names_that_are_scanned_in_turn_keep_their_last_samples():
    (run,) = read(LONG.assign(time=LONG.time + 0.02 * (LONG.tag == "n")))
    np.testing.assert_array_equal([run[name].dropna("time") for name in ("p", "n")], [WIDE.p, WIDE.n])


def test_several_values_for_each_name():
    (run,) = read(pd.concat([WIDE.assign(sensor="a"), WIDE.assign(sensor="b")]).sort_values("time"))
    assert set(run) == {"a.p", "a.n", "b.p", "b.n"}


def test_units_named_after_the_key_and_not_given_to_raw_values():
    named = LONG.rename(columns={"tag": "signal_name", "value": "signal_value"})
    (run,) = read(named.assign(signal_unit=LONG.tag.map({"p": "bar", "n": "rpm"})))
    check(run)
    assert run.n.units == "rpm"
    (run,) = read(LONG.rename(columns={"value": "eng"}).assign(raw=np.arange(60), unit="bar"))
    assert (run["p.eng"].units, run["p.raw"].units) == ("bar", "")


def test_a_column_that_tells_rows_with_one_stamp_apart_holds_names():
    both = pd.concat([WIDE.assign(pump="a"), WIDE.assign(pump="b", p=7.0)]).sort_values("time", kind="stable")
    check(read(both)[0][["a.p", "a.n"]], ["a.p", "a.n"])
    coarse = WIDE.assign(time=np.arange(30) // 5, way=["up", "down"] * 15)
    assert list(read(coarse)[0]) == ["p", "n", "way"]


@pytest.mark.parametrize("label", ["fault", "name", "channel"])
def test_a_label_beside_measurements_makes_no_long_table(label):
    words = np.repeat(["a", "b", "a"], 10)
    assert list(read(WIDE[["time", "p"]].assign(**{label: words}))[0]) == ["p", label]
    assert list(read(WIDE.assign(switch=["on", "off"] * 15, id=np.arange(30)))[0]) == [
        "p",
        "n",
        "switch",
        "id",
    ]


def test_blocks_of_whole_tests_stay_runs():
    assert len(read(pd.concat([WIDE.assign(name="a"), WIDE.assign(name="b")]))) == 2
    assert set(read(WIDE.assign(value=1.5, name="a"))[0]) == {"p", "n", "value", "name"}


def read_json(tmp_path, records, before="", after="\n"):
    (tmp_path / "a.jsonl").write_text(before + "\n".join(map(json.dumps, records)) + after)
    return read(tmp_path / "a.jsonl")[0]


ROWS = WIDE.to_numpy().tolist()
RECORDS = {
    "nested": ([{"head": {"time": t}, "a": {"p": p, "b": {"n": n}}} for t, p, n in ROWS], ["a.p", "a.b.n"]),
    "lists": ([{"ts": t, "v": [p, n]} for t, p, n in ROWS], ["v_1", "v_2"]),
    "ros": (
        [
            {"p": p, "n": n, "stamp": {"sec": 1738584000 + int(t), "nanosec": round(t % 1 * 1e9)}}
            for t, p, n in ROWS
        ],
        ["p", "n"],
    ),
    "quoted numbers": ([{"t": t, "p": str(p), "n": n} for t, p, n in ROWS], ["p", "n"]),
    "objects by place": ([{"t": t, "v": [{"x": p}, {"x": n}]} for t, p, n in ROWS], ["v_1.x", "v_2.x"]),
    "details first": ([{"stand": "B", "gain": 2}, *WIDE.to_dict("records")], ["p", "n"]),
    "with units": ([{"t": t, "p": {"value": p, "unit": "bar"}, "n": n} for t, p, n in ROWS], ["p", "n"]),
    "long": (LONG.to_dict("records"), ["p", "n"]),
    "messages": ([m for t, p, n in ROWS for m in ({"t": t, "p": p}, {"t": t, "n": n})], ["p", "n"]),
    "readings": (
        [{"time": t, "all": [{"name": "p", "value": p}, {"name": "n", "value": n}]} for t, p, n in ROWS],
        ["p", "n"],
    ),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_json_lines(tmp_path, kind):
    records, names = RECORDS[kind]
    check(read_json(tmp_path, records), names)
    run = read_json(tmp_path, records, "booting\n", '\n{"time": 3.0, "p": 1')
    check(run, names)
    assert "skipped 1 line without a whole JSON object" in run.attrs["processing"]


def test_one_json_list_of_samples_or_a_list_on_each_line(tmp_path):
    check(read_json(tmp_path, [["time", "p", "n"], *ROWS]))
    for indent in (None, 2):
        WIDE.to_json(tmp_path / "a.json", orient="records", indent=indent)
        check(read(tmp_path / "a.json")[0])


def test_json_values_that_change_type(tmp_path):
    run = read_json(tmp_path, [{"time": t, "p": "ERR" if t == 1 else p, "on": t > 1} for t, p, _ in ROWS])
    np.testing.assert_array_equal([run.p, run.on], [WIDE.p.where(TIME != 1), TIME > 1])


def test_json_may_spell_a_unit_in_several_ways(tmp_path):
    def records(later):
        return [{"time": t, "p": {"value": p, "unit": "bar" if t < 2 else later}} for t, p, _ in ROWS]

    assert read_json(tmp_path, records("Bar")).p.units == "bar"
    with pytest.raises(LumenError, match="'p' is given in bar and in psi"):
        read_json(tmp_path, records("psi"))
