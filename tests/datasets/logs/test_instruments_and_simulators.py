"""The variants that the formats of LabVIEW, oscilloscopes, MDF, Modelica, Simulink and EcosimPro allow."""

from datetime import UTC, datetime

import lvm_read
import numpy as np
import pytest
import scipy.io

from benchmarks.campaigns._log_writers import lvm_header, lvm_segment, save_matlab_7_3, save_modelica
from lumen_id import LumenError
from lumen_id.datasets import read

TIME = np.arange(20) / 10
P, Q = np.round(5 + np.sin(TIME), 3), np.round(np.cos(TIME), 3)


def lines(*columns, separator="\t"):
    rows = zip(*(np.broadcast_to(column, len(columns[-1])) for column in columns), strict=True)
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def text(tmp_path):
    def read_text(content):
        (tmp_path / "log.txt").write_text(content, "utf-8")
        return read(tmp_path / "log.txt")

    return read_text


def check(runs, names=("p", "q"), first=0.0):
    (run,) = runs
    assert list(run) == list(names)
    np.testing.assert_allclose([run.time - first, *run.values()], [TIME, P, Q], atol=1e-6)
    return run


PQ = lvm_segment(["p", "q"], Delta_X=0.1)
LVM = {
    "no x": lvm_header(X_Columns="No") + PQ + lines("", P, Q),
    "an x for each": lvm_header(X_Columns="Multi")
    + lvm_segment(["p", "X_Value", "q"], Delta_X=0.1)
    + lines(TIME, P, TIME, Q),
    "commas": lvm_header(",") + lvm_segment(["p", "q"], ",", Delta_X=0.1) + lines(TIME, P, Q, separator=","),
    "decimal commas": (lvm_header() + PQ + lines(TIME, P, Q)).replace(".", ","),
    "version 1": (lvm_header().replace("Decimal_Separator\t.\n", "") + PQ + lines(TIME, P, Q)).replace(
        ".", ","
    ),
    "milliseconds": lvm_header(X_Columns="No")
    + lvm_segment(["p", "q"], Delta_X=100, X_Unit_Label="ms")
    + lines("", P, Q),
    "absolute": lvm_header(Time_Pref="Absolute") + PQ + lines(3821428800 + TIME, P, Q),
    "scalars with true x": lvm_header() + lvm_segment(["p", "q"], Delta_X=1, Samples=1) + lines(TIME, P, Q),
    "segments that go on": lvm_header(X_Columns="No")
    + (PQ + lines("", P[:10], Q[:10]))
    + (lvm_segment(["p", "q"], Delta_X=0.1, X0=1, Time="12:00:01") + lines("", P[10:], Q[10:])),
    "segments that count anew": lvm_header()
    + (PQ + lines(TIME[:10], P[:10], Q[:10]))
    + (lvm_segment(["p", "q"], Delta_X=0.1, Time="12:00:01") + lines(TIME[:10], P[10:], Q[10:])),
    "special block": lvm_header()
    + "***Start_Special***\nID\t1\n7\t8\t9\n***End_Special***\n"
    + (PQ + lines(TIME, P, Q) + "\t\n"),
    "cut off": lvm_header() + PQ + lines(TIME, P, Q) + "2.0\t5.",
}


@pytest.mark.parametrize("variant", LVM)
def test_lvm(text, variant):
    assert check(text(LVM[variant])).attrs["start"] == "2025-02-03T12:00:00"


def test_lvm_agrees_with_the_lvm_read_library(text, tmp_path):
    (run,) = text(LVM["an x for each"])
    theirs = lvm_read.read(str(tmp_path / "log.txt"), read_from_pickle=False, dump_file=False)[0]
    np.testing.assert_array_equal(theirs["data"][:, :4].T, [run.time, run.p, run.time, run.q])


def test_lvm_with_two_rates_comments_and_escapes(text):
    segment = lvm_segment(["p\\2C in", "q"], Delta_X=[0.1, 0.2], Samples=[10, 5], Y_Unit_Label=["Volts", "N"])
    slow = [*Q[0:10:2], *[""] * 5, *Q[10::2], *[""] * 5]
    (run,) = text(lvm_header() + segment + lines(TIME, P, slow).replace("\n", "\tgo\\2C go\n", 1))
    np.testing.assert_array_equal([run["p, in"], run.q], [P, np.repeat(Q[::2], 2)])
    assert (run["p, in"].units, run.q.units, run.Comment.values[:2].tolist()) == ("V", "N", ["go, go", ""])


def test_lvm_that_holds_no_time(text, tmp_path):
    with pytest.raises(LumenError, match="x axis is frequency"):
        text(lvm_header() + lvm_segment(["p"], Delta_X=0.1, X_Dimension="Frequency") + lines(TIME, P))
    with pytest.raises(LumenError, match="knows no rate"):
        text(lvm_header() + lvm_segment(["p", "q"], Delta_X=1, Samples=1) + lines(np.arange(20), P, Q))
    check(read(tmp_path / "log.txt", rate=10))


def test_lvm_with_more_cells_than_names(text):
    assert text(lvm_header() + PQ + lines(TIME, P, Q, [7] * 20))[0].Comment[0] == "7"
    for extra in (2, 3, 4):
        with pytest.raises(LumenError, match="more cells"):
            text(lvm_header() + PQ + lines(TIME, P, Q, *[Q] * extra))


@pytest.mark.parametrize("line", ["{}= {}\t({})", "{} = {}   ({}) ", "{}= {}\t{}"])
def test_ecosim_spacing(text, line):
    point = "\n".join(["#Group= 1", "TIME= {}", line.format("p", "{}", "J/(kg.K)"), "q= {}", "\n"])
    assert check(text("".join(map(point.format, TIME, P, Q)))).p.units == "J/(kg.K)"


@pytest.mark.parametrize("formula", ["2 * sqrt(X) + 1e-1", "len(X) * X", "X ^ 2"])
def test_an_mdf_formula_is_applied_only_if_it_is_arithmetic(tmp_path, formula):
    from asammdf import MDF, Signal

    with MDF() as file:
        file.append([Signal(np.arange(20), TIME, "bar", "p", {"formula": formula}), Signal(Q, TIME, "", "q")])
        path = file.save(tmp_path / "a.mf4")
    if "sqrt" in formula:
        np.testing.assert_allclose(read(path)[0].p, 2 * np.sqrt(np.arange(20)) + 0.1)
    else:
        with pytest.raises(LumenError, match=r"'p' has the formula .* cannot be applied"):
            read(path)
    assert list(read(path, channel_map={"channels": {"p": {"drop": True}}})[0]) == ["q"]


def side(source):
    settings = ["Record Length,20,Points", "Sample Interval,1e-1,s", f"Source,{source},", "Vertical Units,V,"]
    return settings + [",,"] * 16


SCOPES = {
    "numbered": "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-1.2e+0,1e-1\n"
    + lines(np.arange(2, 22), P, Q, [""] * 20, separator=","),
    "plain": "A title\nCH1,CH2,Start,Increment\nVolt,Volt,-1.0e+0,1e-1\n" + lines(P, Q, separator=","),
    "inline": "CH1V,CH2V,t0 =-1.0e+00, tInc = 1.0e-01,\n" + lines(P, Q, "", [""] * 20, separator=","),
    "side": lines(side("CH1"), TIME - 1, P, "", side("CH2"), TIME - 1, Q, separator=","),
    "above": "Model,X1\nSample Interval,0.1\nVertical Units,V,V\nRecord Length,20,\n,,\nLabel,,\nTIME,CH1,CH2\n"
    + lines(TIME - 1, P, Q, separator=","),
    "other units": "X;CH1;CH2;Increment (us);Start\nSequence;Volt;Volt;100000;-1000 ms\n"
    + lines(np.arange(20), P, Q, separator=";"),
    "times for numbers": "X,CH1,CH2,Start,Increment\nSequence,Volt,Volt,-1,0.1\n"
    + lines(TIME - 1, P, Q, separator=","),
    "x-axis": "x-axis,1,2\nsecond,Volt,Volt\n" + lines(TIME - 1, P, Q, separator=","),
    "tagged": '"Header Size",7\n"TraceName","CH1  ","CH2"\n"BlockSize",20,20\n"VUnit","V","V"\n'
    '"HResolution",1e-1,1e-1\n"HOffset",-1,-1\n"Date","2025/02/03","2025/02/03"\n\n'
    + lines("", P, Q, separator=","),
    "only settings": "Start,-1.0\nIncrement,0.1\nCH1 (V),CH2 (V)\n" + lines(P, Q, separator=","),
}


@pytest.mark.parametrize("variant", SCOPES)
def test_oscilloscopes(text, variant):
    run = check(text(SCOPES[variant]), ["CH1", "CH2"], -1)
    assert (run.CH1.units, run.CH2.units) == ("V", "V")


def test_mdf_with_conversions_invalid_samples_text_and_two_rates(tmp_path):
    from asammdf import MDF, Signal

    states = {"val_0": 0, "text_0": b"idle", "val_1": 1, "text_1": b"burn"}
    with MDF() as file:
        file.start_time = datetime(2025, 2, 3, 12, tzinfo=UTC)
        counts = np.round(1000 * P).astype("i2")
        raw = Signal(counts, TIME, "bar", "p", {"a": 0.001, "b": 1.0}, invalidation_bits=TIME == 1)
        file.append([raw, Signal((TIME > 1).astype("u1"), TIME, name="mode", conversion=states)], "fast")
        file.append([Signal(Q[::2], TIME[::2], "K", "p")], "slow")
        file.append([Signal(Q[:7], 30 * TIME[:7], name="crank", master_metadata=("angle", 2))], "turning")
        file.save(tmp_path / "a.mf4")
    (run,) = read(tmp_path / "a.mf4")
    np.testing.assert_allclose(
        [run["fast.p"], run["slow.p"]], [np.where(TIME == 1, np.nan, P + 1), Q[::2].repeat(2)]
    )
    assert (run["mode"].values[[10, 11]].tolist(), run.attrs["start"]) == (
        ["idle", "burn"],
        "2025-02-03T12:00:00",
    )
    assert "left out 'angle', 'crank': no time is known" in run.attrs["processing"]


@pytest.mark.parametrize("layout", ["binTrans", "binNormal"])
@pytest.mark.parametrize("precision", ["f4", "f8"])
def test_modelica_aliases_parameters_and_events(tmp_path, layout, precision):
    rows = np.column_stack([TIME, P, -Q])
    before_events = [[0.55, 0, 0], [0.55, 1, 1], [1.0, 9, 9], rows[-1]]
    matrices = {
        "name": ["time", "k", "pump.p[1]", "der(x)", "minus_k"],
        "description": ["[s]", "Gain", "Drück [Pa|bar]", "[J/(kg.K):#(type=Real)]", ""],
        "dataInfo": np.array(
            [[0, 1, 0, -1], [1, 2, 0, 0], [2, 2, 0, -1], [2, -3, 0, -1], [1, -2, 0, 0]], "i4"
        ),
        "data_1": np.array([[0, 2.5], [1.9, 2.5]]),
        "data_2": np.insert(rows, [6, 6, 10, 19], before_events, axis=0).astype(precision),
    }
    save_modelica(tmp_path / "a.mat", matrices, layout=layout)
    run = check(read(tmp_path / "a.mat"), ["pump.p[1]", "der(x)"])
    assert [run[name].units for name in run] == ["Pa", "J/(kg.K)"]
    assert run.attrs["file_attributes"] == {"k": 2.5, "minus_k": -2.5}
    save_modelica(tmp_path / "a.mat", {"names": ["Time", "p", "q"], "data": rows * [1, 1, -1]}, "1.0", layout)
    check(read(tmp_path / "a.mat"))


def test_simulink_structures(tmp_path):
    for save in scipy.io.savemat, save_matlab_7_3:
        one = {"values": np.column_stack([P, Q]), "dimensions": 2.0, "label": ""}
        save(tmp_path / "a.mat", {"y": {"time": TIME[:, None], "signals": one}})
        check(read(tmp_path / "a.mat"), ["y_1", "y_2"])
        matrix = {"values": np.array([[P], [Q]]), "label": "", "blockName": "model/Out"}
        save(tmp_path / "a.mat", {"y": {"time": np.empty(0), "signals": matrix}, "tout": TIME[:, None]})
        check(read(tmp_path / "a.mat"), ["Out_1", "Out_2"])


def test_the_long_steps_of_a_solver_are_no_gaps(tmp_path):
    time = np.r_[np.linspace(0, 1, 101), 5, 30]
    scipy.io.savemat(
        tmp_path / "a.mat", {"y": {"time": time, "signals": {"values": np.tanh(9 * time), "label": "p"}}}
    )
    scipy.io.savemat(tmp_path / "b.mat", {"tout": time, "p": np.tanh(9 * time)})
    for run in read([tmp_path / "a.mat", tmp_path / "b.mat"], rate=10):
        assert run.p.count() == run.sizes["time"] == 301


def test_a_stiff_solvers_tiny_steps_do_not_set_the_rate(tmp_path):
    time = np.r_[np.arange(40) * 1e-7, 1:11]
    scipy.io.savemat(tmp_path / "a.mat", {"tout": time, "p": 1 + time})
    (run,) = read(tmp_path / "a.mat")
    assert run.sizes["time"] <= 10_000
    assert (run.time[-1], run.p[-1]) == pytest.approx((10, 11))


def test_a_modelica_alias_of_time_and_names_that_a_long_table_has(tmp_path):
    matrices = {
        "name": ["Time", "id", "value", "ramp.y"],
        "description": ["a"] * 4,
        "dataInfo": np.array([[0, 1], [2, 2], [2, 3], [0, 1]], "i4"),
        "data_2": np.column_stack([TIME, np.arange(20) % 2, P]),
    }
    save_modelica(tmp_path / "a.mat", matrices)
    (run,) = read(tmp_path / "a.mat")
    np.testing.assert_array_equal([run["ramp.y"], run["value"]], [TIME, P])


def report(case, time, status="IS_STEP"):
    about = (
        f'#Group= 1\n#Case= "{case}"\n#Calc= "transient-1"\n#Point= ""\n#Status= {status}\nESI= "1:2:3:4"\n'
    )
    return "".join(
        f"{about}TIME= {t}\nCC.p[1]= {p}e+000\t(Pa)\nCC.cp= {q}\t(J/(kg·K))\n"
        "CC.on= TRUE\t(-)\nCC.Type= Design\t(-)\n\n"
        for t, p, q in zip(time, P, Q, strict=False)
    )


def test_ecosim_cases_steady_points_and_words(text):
    top = "Experiment: a Library: B\nUser: c Date: 2025:02:03 Time: 12:00:00\n" + "-" * 50 + "\n"
    runs = text(top + report("low", [0], "STEADY_NOK") + report("low", TIME) + report("high", TIME))
    assert runs.names == ["log_low", "log_high"]
    for run in runs:
        check([run[["CC.p[1]", "CC.cp"]]], ["CC.p[1]", "CC.cp"])
        assert (run["CC.cp"].units, run["CC.on"][0], run["CC.Type"][0]) == ("J/(kg·K)", 1, "Design")
        assert "solver failed" in run.attrs["processing"][0]
    with pytest.raises(LumenError, match="stands still"):
        text(top + report("", [0, 0, 0], "STEADY_OK"))
