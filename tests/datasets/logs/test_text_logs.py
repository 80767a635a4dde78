"""Delimited text and workbooks, saved in the ways that people save them."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError
from lumen_id.datasets import channel_matrix, read
from lumen_id.datasets._logs._formats._text import _decoding

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "time": np.round(np.arange(60) * 0.05, 2),
        "u_a": np.round(RANDOM.random(60), 4),
        "speed": np.round(21000 + RANDOM.normal(0, 300, 60), 1),
        "p": np.round(40 + RANDOM.normal(0, 0.1, 60), 3),
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def log(tmp_path, text, name="log.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


def assert_clean(run, rows=60):
    np.testing.assert_array_equal(run.time, FRAME.time[:rows])
    np.testing.assert_array_equal(channel_matrix(run, ["u_a", "speed", "p"]), FRAME.to_numpy()[:rows, 1:])
    assert len(run.data_vars) == 3


VARIANTS = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "thousands points": re.sub(r";(2\d)(\d{3}),", r";\1.\2,", GERMAN),
    "thousands spaces": re.sub(r";(2\d)(\d{3}),", ";\\1\u00a0\\2,", GERMAN),
    "thousands commas": re.sub(r",(2\d)(\d{3}\.\d)", r',"\1,\2"', CLEAN),
    "quoted decimal commas": re.sub(r"([\d,]+)", r'"\1"', GERMAN).replace(";", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "spaces and units": "# time [s]  u_a  speed (rpm)  p [bar]\n" + BODY.replace(",", "  "),
    "space after comma": CLEAN.replace(",", ", "),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "no final line end": CLEAN.rstrip(),
    "title rows": "Test 7, stand B\nRate,20\nGain,1,1,1\n\n" + CLEAN,
    "padded title rows": "Test 7,,,\nDate,2025-02-03,12:00,\n,,,\n" + CLEAN,
    "time among the details": "Time,12:00:00\nOperator,none\n" + CLEAN,
    "units row": f"{HEADER}\ns,-,rpm,bar\n{BODY}",
    "sparse units row": f"{HEADER}\ns,,,\n{BODY}",
    "unusual units row": f"{HEADER}\ns,counts,furlong,inHg\n{BODY}",
    "group row": ",Valves,Sensors,Sensors\n" + CLEAN,
    "upper case": CLEAN.upper(),
    "names as words": "Time,U A,Speed,P\n" + BODY,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in data only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "empty rows": CLEAN.replace("\n0.5,", "\n\n,,,\n  \n0.5,"),
    "comment in the data": CLEAN.replace("\n0.5,", '\n# valve 2" opened\n0.5,'),
    "totals": CLEAN + "Total,1,2,3\n",
    "row numbers": FRAME.to_csv(),
    "time last": FRAME.iloc[:, ::-1].to_csv(index=False),
    "newest first": FRAME[::-1].to_csv(index=False),
    "row per channel": FRAME.T.to_csv(header=False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_equals_the_clean_file(tmp_path, variant):
    (run,) = read(log(tmp_path, VARIANTS[variant]))
    assert_clean(run)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    text = "Prüfstand Süd\n" + GERMAN.replace("speed;p", "Düse [°C];Weg [µm]")
    (run,) = read(log(tmp_path, text, encoding=encoding))
    assert (run["Düse"].units, run["Weg"].units) == ("degC", "µm")
    np.testing.assert_array_equal(run["Weg"], FRAME.p)


@pytest.mark.parametrize("name", ["ΔT", "°", "µ", "Обороты", "温度", "x²"])
def test_short_utf_8(tmp_path, name):
    assert list(read(log(tmp_path, f"time,{name}\n0.0,1\n0.1,2\n"))[0]) == [name]


@pytest.mark.parametrize("padding", ["\0" * 4096, "\x1a"])
def test_what_a_memory_card_leaves_after_the_text(tmp_path, padding):
    assert_clean(read(log(tmp_path, CLEAN + padding))[0])


@pytest.mark.parametrize("title", ["PAR1", "MATLAB 9 export", "MDF     test", "FEA1"])
def test_text_that_starts_like_a_signature(tmp_path, title):
    assert_clean(read(log(tmp_path, f"{title}\n{CLEAN}"))[0])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_encoding_that_shows_only_late_in_the_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(_decoding, "BLOCK", 1024)
    frame = FRAME.assign(note=["nothing has happened in the test so far"] * 59 + ["Düse"])
    path = log(tmp_path, frame.to_csv(index=False), encoding=encoding)
    assert read(path)[0].note[-1] == "Düse"
    monkeypatch.setattr(_decoding, "_ENCODING_SAMPLE", 1024)
    with pytest.raises(LumenError, match="--encoding"):
        read(path)
    assert read(path, channel_map={"encoding": encoding})[0].note[-1] == "Düse"


def test_named_encoding(tmp_path):
    path = log(tmp_path, CLEAN.replace("speed", "Обороты"), encoding="cp1251")
    assert "Обороты" in read(path, channel_map={"encoding": "cp1251"})[0]


def test_gzip_without_header(tmp_path):
    (tmp_path / "d.dat.gz").write_bytes(
        gzip.compress(FRAME.iloc[:, 1:].to_csv(sep=" ", header=False, index=False).encode())
    )
    with pytest.raises(LumenError, match=r"d\.dat\.gz.*--rate"):
        read(tmp_path / "d.dat.gz")
    (run,) = read(tmp_path / "d.dat.gz", rate=20)
    assert run.attrs["name"] == "d"
    np.testing.assert_array_equal(run.column_3, FRAME.p)
    np.testing.assert_allclose(run.time, FRAME.time)


@pytest.mark.parametrize("cut", [4, 5, 6, 7, 8, 12, 20])
def test_cut_off_last_line_is_dropped_and_counted(tmp_path, cut):
    (run,) = read(log(tmp_path, CLEAN[:-cut]))
    assert_clean(run, 59)
    assert "dropped 1 row" in run.attrs["processing"][0]


def test_a_last_value_that_may_lack_a_digit_is_reported(tmp_path):
    (run,) = read(log(tmp_path, CLEAN[:-2]))
    assert "may lack digits" in run.attrs["processing"][0]


def test_numbers_as_a_spreadsheet_shows_them(tmp_path):
    rows = ["0.0,40.5%,1.5 bar,(5.5),1a", "0.1,7%,2 bar,2.5-,2a", "0.2,0%,,3,3a"]
    (run,) = read(log(tmp_path, "\n".join(["time,valve,p,x,step", *rows, ""])))
    assert (run.valve.units, run.p.units, run.step[0]) == ("%", "bar", "1a")
    np.testing.assert_array_equal(
        [run.valve, run.p, run.x], [[40.5, 7, 0], [1.5, 2, np.nan], [-5.5, -2.5, 3]]
    )


def test_true_and_false_are_a_switch(tmp_path):
    (run,) = read(log(tmp_path, FRAME.assign(valve=FRAME.time > 1).to_csv(index=False)))
    np.testing.assert_array_equal(run.valve, FRAME.time > 1)


def test_cut_off_label(tmp_path):
    (run,) = read(log(tmp_path, FRAME.assign(fault="healthy").to_csv(index=False)[:-4]))
    assert run.fault.values.tolist() == ["healthy"] * 59


def test_empty_cells_and_columns_stay_missing(tmp_path):
    frame = FRAME.assign(speed=np.nan, p=FRAME.p.where(FRAME.index < 5))
    (run,) = read(log(tmp_path, frame.to_csv(index=False).rstrip()))
    np.testing.assert_array_equal(channel_matrix(run, ["u_a", "speed", "p"]), frame.to_numpy()[:, 1:])
    assert run.attrs["processing"] == []


def test_rows_that_omit_an_empty_last_cell(tmp_path):
    (run,) = read(log(tmp_path, HEADER + ",event\n" + BODY.replace("\n0.5,", ",ignition\n0.5,")))
    assert run.sizes["time"] == 60
    assert run.event.values[8:11].tolist() == ["", "ignition", ""]


def test_words_among_numbers_and_numbers_among_labels(tmp_path):
    frame = FRAME.assign(count=["STANDBY"] * 40 + list(range(20)), fault=["none"] * 10 + [3] * 50)
    (run,) = read(log(tmp_path, frame.to_csv(index=False)))
    np.testing.assert_array_equal(run["count"], [np.nan] * 40 + list(range(20)))
    assert run.fault.values.tolist() == ["none"] * 10 + ["3"] * 50
    assert "40 cells of 'count'" in run.attrs["processing"][0]


def test_default_roles(tmp_path):
    frame = FRAME.assign(p_ref=1.0, p_clean=1.0, fault="healthy")
    (run,) = read(log(tmp_path, frame.to_csv(index=False)))
    assert [run[name].role for name in run] == ["command", "sensor", "sensor", "reference", "truth", "label"]


def test_ambiguous_comma_names_both_readings(tmp_path):
    path = log(tmp_path, "time;p\n" + "".join(f"{n};1,{n + 200}\n" for n in range(20)))
    with pytest.raises(LumenError, match=r"1\.200 or 1200.*--decimal"):
        read(path)
    assert read(path, channel_map={"decimal": "comma"})[0].p[0] == 1.2
    assert read(path, channel_map={"decimal": "point"})[0].p[0] == 1200


def test_commas_as_both_separator_and_decimal_mark_are_refused(tmp_path):
    with pytest.raises(LumenError, match="more cells"):
        read(log(tmp_path, CLEAN.replace(".", ",")), rate=20)


def test_two_lines_of_time_and_value(tmp_path):
    time = np.arange(200) / 100
    np.savetxt(tmp_path / "two.csv", [time, np.sin(time)], delimiter=",")
    np.testing.assert_array_equal(read(tmp_path / "two.csv")[0].column_2, np.sin(time))


def test_wide_table_without_a_clock_asks_for_its_layout(tmp_path):
    values = RANDOM.random((5, 100))
    np.savetxt(tmp_path / "wide.dat", values)
    with pytest.raises(LumenError, match=r"--layout rows.*--layout columns"):
        read(tmp_path / "wide.dat", rate=1)
    run = read(tmp_path / "wide.dat", rate=1, channel_map={"layout": "rows"})[0]
    np.testing.assert_array_equal(run.column_5, values[4])


def test_header_that_returns_in_another_order_is_refused(tmp_path):
    with pytest.raises(LumenError, match="other columns"):
        read(log(tmp_path, CLEAN + FRAME.iloc[:, ::-1].to_csv(index=False)))


def test_block_size_changes_nothing(tmp_path, monkeypatch):
    frame = pd.concat([FRAME] * 40, ignore_index=True).assign(time=np.arange(2400) / 20)
    frame["note"] = [""] * 2000 + ["two\nlines, quoted"] * 400
    path = log(tmp_path, frame.to_csv(index=False))
    whole = read(path)[0]
    monkeypatch.setattr(_decoding, "BLOCK", 1024)
    assert read(path)[0].identical(whole)
    assert whole.sizes["time"] == 2400
    assert whole.note[-1] == "two lines, quoted"


@pytest.mark.parametrize("content", [b"", b"time,p\n", b"just some words\n" * 9, bytes(range(256)) * 9])
@pytest.mark.parametrize("suffix", ["csv", "gz", "xlsx", "mat", "h5", "tdms", "parquet", "nc"])
def test_unusable_file_gets_one_error_that_names_it(tmp_path, content, suffix):
    (tmp_path / f"bad.{suffix}").write_bytes(content)
    with pytest.raises(LumenError, match=rf"bad\.{suffix}"):
        read(tmp_path / f"bad.{suffix}")


def test_workbook_with_notes_and_an_offset_table(tmp_path):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame({"note": ["stand B", 7]}).to_excel(book, sheet_name="notes", index=False)
        FRAME.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    assert_clean(read(tmp_path / "log.xlsx")[0])


def test_sheets_are_runs_if_alike_and_otherwise_need_choosing(tmp_path):
    for name, second in ("alike", FRAME), ("unlike", FRAME[["time", "p"]]):
        with pd.ExcelWriter(tmp_path / f"{name}.xlsx") as book:
            FRAME.to_excel(book, sheet_name="a", index=False)
            second.to_excel(book, sheet_name="b", index=False)
    assert read(tmp_path / "alike.xlsx").names == ["alike_a", "alike_b"]
    with pytest.raises(LumenError, match=r"'a' and 'b'.*--sheet"):
        read(tmp_path / "unlike.xlsx")
    assert_clean(read(tmp_path / "unlike.xlsx", channel_map={"sheet": "a"})[0])
