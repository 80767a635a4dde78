import numpy as np
import pytest

from lumen_id import LumenError
from lumen_id.datasets import channel_matrix, check_sample_time, make_run, read, summarize

TIME = np.arange(4) / 10


@pytest.mark.parametrize(
    ("header", "value", "wanted", "expected"),
    [
        ("x [psi]", 145.0377377, "bar", 10),
        ("x (PSIG)", 0, "bar", 1.01325),
        ("x [bar(g)]", 1, "Pa", 201325),
        ("x [MPA]", 1, "barg", 8.98675),
        ("x / °C", 20, "K", 293.15),
        ("x (deg F)", 212, "degC", 100),
        ("x [Hz]", 500, "rpm", 30000),
        ("x [rad/s]", 2 * np.pi, "rpm", 60),
        ("x [1/min]", 7, "rpm", 7),
        ("x [%]", 40, "-", 0.4),
        ("x in g/s", 40, "kg s-1", 0.04),
        ("x [widgets]", 3, "widgets", 3),
        ("x", 3, "bar", 3),
    ],
)
def test_conversion(header, value, wanted, expected):
    (run,) = read({"time": TIME, header: np.full(4, value)})
    np.testing.assert_allclose(channel_matrix(run, ["X"], [wanted]), expected, rtol=1e-8)


@pytest.mark.parametrize("unit", ["K", "widgets", "9**9**9", "m^9^9^9"])
def test_a_unit_of_another_kind_is_refused(unit):
    with pytest.raises(LumenError, match=r"Channel 'p' of run 'a'.*cannot be converted to bar"):
        channel_matrix(make_run(TIME, {"p": TIME}, name="a", units={"p": unit}), ["p"], ["bar"])


def test_brackets_that_hold_no_unit_stay_in_the_name():
    assert list(read({"time": TIME, "p (inlet)": TIME, "a[0]": TIME, "a[1]": TIME})[0]) == [
        "p (inlet)",
        "a[0]",
        "a[1]",
    ]


def test_lookup_errors():
    run = make_run(TIME, {"p_cc": TIME, "fault": ["a"] * 4})
    with pytest.raises(LumenError, match="Did you mean 'p_cc'"):
        channel_matrix(run, ["p_c"])
    with pytest.raises(LumenError, match="holds text"):
        channel_matrix(run, ["fault"])
    with pytest.raises(LumenError, match=r"10 Hz.*--rate 20"):
        check_sample_time(run, 0.05)


RAW = {
    "tick": [0, 100, 200, 300],
    "PT 1": [1.0, 2.0, -99.0, 9.0],
    "FT1 [g/s]": [3000.0, 3000.0, 6000.0, 3000.0],
    "FT2": [1.0, 2.0, 2.0, 0.0],
    "code": [0, 0, 2, 2],
}
MAP = """
time = "tick"
time_unit = "ms"
[channels]
p_cc = { source = "PT 1", missing = [-99], scale = 100, unit = "psig", to = "bar", valid = [0, 50] }
m_lox = { source = "FT1 [g/s]", to = "kg/s" }
FT2 = { drop = true }
fault = { source = "code", role = "label" }
"O/F" = { formula = "m_lox / 'FT2'" }
"""


def test_channel_map(tmp_path):
    (tmp_path / "map.toml").write_text(MAP)
    (run,) = read(RAW, channel_map=tmp_path / "map.toml")
    assert list(run) == ["p_cc", "m_lox", "fault", "O/F"]
    np.testing.assert_allclose(run.time, TIME)
    np.testing.assert_allclose(run.p_cc, [7.908, 14.803, np.nan, np.nan], atol=1e-3)
    np.testing.assert_allclose(run["O/F"], [3, 1.5, 3, np.nan])
    assert run.fault.values.tolist() == ["0", "0", "2", "2"]
    assert "2 invalid values of 'p_cc' read as missing" in run.attrs["processing"]
    assert list(summarize(RAW, channel_map=tmp_path / "map.toml").runs[0].channels) == list(run)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"rat": 3}, "Unknown key.*'rat'"),
        ({"rate": "fast"}, "must be a float"),
        ({"rate": 0}, "positive"),
        ({"channels": {"p": {"scael": 2}}}, "'scael'"),
        ({"channels": {"p": {"valid": [3, 1]}}}, "lowest, highest"),
        ({"channels": {"p": {"to": "bar"}}}, "unit of 'p' is unknown"),
        ({"channels": {"x": {"source": "nothing"}}}, "no column 'nothing'"),
        ({"channels": {"q": {"source": "p"}}}, "second 'q'"),
        ({"channels": {"x": {"formula": "__import__('os').getcwd()"}}}, "Cannot use the formula"),
        ({"channels": {"x": {"formula": "p +"}}}, "Cannot use the formula"),
    ],
)
def test_bad_map(content, message):
    with pytest.raises(LumenError, match=message):
        read({"time": TIME, "p": TIME, "q": TIME}, channel_map=content)


def test_draft_map_reads_the_same_data_and_is_never_overwritten(tmp_path):
    summary = summarize(RAW, channel_map={"time": "tick", "time_unit": "ms"})
    summary.write_map(tmp_path / "map.toml")
    (run,) = read(RAW, channel_map=tmp_path / "map.toml")
    assert run.PT_1.values.tolist() == RAW["PT 1"]
    assert run.FT1.units == "g/s"
    with pytest.raises(LumenError, match="exists already"):
        summary.write_map(tmp_path / "map.toml")


def converted(unit, wanted):
    return channel_matrix(make_run([0], {"x": [45.0]}, units={"x": unit}), "x", wanted).item()


@pytest.mark.parametrize(
    ("unit", "wanted", "expected"),
    [
        ("deg", "rad", np.pi / 4),
        ("deg/s", "rpm", 7.5),
        ("rpm/s", "Hz/s", 0.75),
        ("Hz/s", "rad/s^2", 90 * np.pi),
        ("bar/Hz", "bar/rpm", 0.75),
        ("counts/s", "Hz", 45),
        ("ppm", "%", 0.0045),
        ("delta_degC", "K", 45),
        ("degC/min", "K/s", 0.75),
        ("degF", "degC", 65 / 9),
    ],
)
def test_angles_counts_and_differences_convert(unit, wanted, expected):
    assert converted(unit, wanted) == pytest.approx(expected)


@pytest.mark.parametrize(
    "pair",
    [
        "deg %",
        "counts %",
        "counts deg",
        "rad 1",
        "deg/s %/s",
        "counts/s rpm",
        "dB %",
        "dB 1",
        "dBm W",
        "delta_degC degC",
    ],
)
def test_kinds_that_pint_confuses_are_refused(pair):
    for unit, wanted in (pair.split(), pair.split()[::-1]):
        with pytest.raises(LumenError, match="cannot be converted"):
            converted(unit, wanted)


def test_only_engineering_symbols_in_round_brackets_are_units(tmp_path):
    whole = ["T (in)", "p (cc)", "x (rod)", "p (at)", "r (A/F)", "r (L/D)", "O / F", "a[1,2]"]
    whole += ["q (A)", "q (B)", "n (min)", "n (max)"]
    units = {"I (A)": "A", "v (in/s)": "in/s", "rho (kg/m3)": "kg/m3", "s (µm)": "µm", "d [in]": "in"}
    (tmp_path / "a.csv").write_text(
        "\n".join([";".join(["time", *whole, *units]), *(f"{t}" + ";1" * 17 for t in TIME)]), "utf-8"
    )
    (run,) = read(tmp_path / "a.csv")
    expected = dict.fromkeys(whole, "") | {header.split()[0]: unit for header, unit in units.items()}
    assert {name: run[name].units for name in run} == expected


def test_a_formula_brings_like_quantities_to_one_unit():
    data = {"time": TIME, "a [kg/s]": [3.0] * 4, "b [g/s]": [1000.0] * 4, "c [K]": TIME, "d [degC]": TIME}
    for formula, expected in {"a + b": 4, "a / b": 3, "1000 * a / b": 3, "max(a, b) - b": 2}.items():
        assert read(data, channel_map={"channels": {"x": {"formula": formula}}})[0].x[0] == pytest.approx(
            expected
        )
    with pytest.raises(LumenError, match="different zeros"):
        read(data, channel_map={"channels": {"x": {"formula": "c - d"}}})
