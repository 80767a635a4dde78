"""What TDMS, netCDF, HDF5 and workbooks declare about their values is applied, or is an error."""

import zipfile
from datetime import timedelta

import h5netcdf
import h5py
import numpy as np
import openpyxl
import pytest
import xarray as xr
import xlwt
from nptdms import ChannelObject, GroupObject, TdmsWriter

from lumen_id import LumenError
from lumen_id.datasets import read

TIME = np.arange(20) / 10
COUNTS = np.arange(20, dtype=np.int16) % 7


def tdms_with_scale(path, kind, *, on_group=False, **more):
    scale = {"NI_Number_Of_Scales": 1, "NI_Scale[0]_Scale_Type": kind, **more}
    scale |= {"NI_Scale[0]_Linear_Slope": 0.5, "NI_Scale[0]_Linear_Y_Intercept": 1.0}
    own = {"wf_increment": 0.1, "unit_string": "bar"} | ({} if on_group else scale)
    with TdmsWriter(path) as writer:
        writer.write_segment(
            [GroupObject("g", scale if on_group else {}), ChannelObject("g", "p", COUNTS, own)]
        )
    return path


@pytest.mark.parametrize("on_group", [False, True])
def test_tdms_scales(tmp_path, on_group):
    path = tmp_path / "a.tdms"
    np.testing.assert_array_equal(
        read(tdms_with_scale(path, "Linear", on_group=on_group))[0].p, COUNTS / 2 + 1
    )
    applied = tdms_with_scale(path, "Map", on_group=on_group, NI_Scaling_Status="scaled")
    np.testing.assert_array_equal(read(applied)[0].p, COUNTS)
    with pytest.raises(LumenError, match=r"'p' has a scale of the type 'Map'.*give its 'unit'"):
        read(tdms_with_scale(path, "Map", on_group=on_group))
    run = read(path, channel_map={"channels": {"p": {"scale": 2, "unit": "psi"}}})[0]
    np.testing.assert_array_equal(run.p, 2 * COUNTS)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_netcdf_packing_fill_values_and_ranges(tmp_path, engine):
    def but(value, dtype):
        return np.where(TIME == 0.5, value, COUNTS).astype(dtype)

    packed = {"scale_factor": 0.5, "add_offset": 40.0}
    variables = {
        "filled": (but(-99, "i2"), packed | {"_FillValue": np.int16(-99)}),
        "unwritten": (but(-32767, "i2"), packed),
        "packed_range": (but(90, "i2"), packed | {"valid_range": np.array([0, 9], "i2")}),
        "unpacked_range": (but(90, "i2"), packed | {"valid_max": 50.0}),
        "float": (but(9.969209968386869e36, "f4"), {}),
        "marked": (but(-1, "f8"), {"missing_value": -1.0}),
        "low": (but(-1, "f8"), {"valid_min": 0.0}),
    }
    dataset = xr.Dataset({name: ("time", *entry) for name, entry in variables.items()}, {"time": TIME})
    dataset.float.encoding["_FillValue"] = dataset.marked.encoding["_FillValue"] = None
    dataset.to_netcdf(tmp_path / "a.h5", engine=engine)
    (run,) = read(tmp_path / "a.h5")
    for name, (_, attributes) in variables.items():
        expected = but(np.nan, "f8")
        np.testing.assert_array_equal(
            run[name], expected / 2 + 40 if "add_offset" in attributes else expected
        )


def test_netcdf_groups_share_the_time_above_them_or_have_their_own(tmp_path):
    with h5netcdf.File(tmp_path / "a.nc", "w") as file:
        file.dimensions.update({"time": 20, "probe": 30, "depth": 2})
        file.create_variable("time", ("time",), data=TIME)
        file.create_variable("gain", (), data=2.5)
        file.create_variable("field", ("time", "probe", "depth"), "f4")
        file.create_variable("a/b/p", ("time",), data=1.0 * COUNTS)
        file.create_variable("a/wall", ("probe", "time"), data=np.ones((30, 20)))
        file.create_group("slow").dimensions["time"] = 10
        file["slow"].create_variable("time", ("time",), data=TIME[::2])
        file["slow"].create_variable("p", ("time",), data=TIME[::2] + 0.5)
    (run,) = read(tmp_path / "a.nc")
    assert set(run) == {"b.p", "slow.p", *(f"wall_{n + 1}" for n in range(30))}
    np.testing.assert_array_equal(run["b.p"], COUNTS)
    np.testing.assert_allclose(run["slow.p"], np.repeat(TIME[::2], 2) + 0.5)
    assert run.attrs["file_attributes"] == {"gain": 2.5}
    assert "left out 'field'" in run.attrs["processing"][0]


def test_a_second_dimension_with_names(tmp_path):
    dataset = xr.Dataset({"p": (("probe", "time"), [TIME**2, -TIME])}, {"time": TIME, "probe": ["in", "out"]})
    dataset.to_netcdf(tmp_path / "a.nc")
    for data in (dataset, tmp_path / "a.nc"):
        np.testing.assert_array_equal(read(data)[0]["out"], -TIME)


def test_netcdf_bounds_calendars_and_attributes_with_our_names(tmp_path):
    clock = {"units": "days since 2025-02-30", "calendar": "360_day", "bounds": "edges"}
    variables = {"p": ("time", TIME**2), "edges": (("time", "two"), np.column_stack([TIME, TIME]))}
    foreign = {"start": 5, "processing": 3}
    xr.Dataset(variables, {"time": ("time", 30000 + TIME, clock)}, foreign).to_netcdf(tmp_path / "a.nc")
    (run,) = read(tmp_path / "a.nc")
    assert (list(run), run.time[1], run.attrs["file_attributes"]) == (["p"], 8640, foreign)
    assert "start" not in run.attrs


def test_hdf5_unwritten_samples_and_links(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["time"], file["again"] = TIME, h5py.SoftLink("/p")
        file.create_dataset("p", (20,), "f8", fillvalue=-1.0)[:15] = COUNTS[:15]
        file["p"].attrs["Scale"] = 0.1
    (run,) = read(tmp_path / "a.h5")
    assert (list(run), run.p.count()) == (["p"], 15)
    assert "left out 'again', which is a link" in run.attrs["processing"]
    assert any("kept 'p' as stored" in note and "Scale" in note for note in run.attrs["processing"])


def book(path, header, cells, formats=(), merges=()):
    """A sheet whose table starts at B2."""
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for row in [[], *header, *cells]:
        sheet.append([None, *row])
    for column, form in dict(formats).items():
        for cell in sheet[column][len(header) + 1 :]:
            cell.number_format = form
    for span in merges:
        sheet.merge_cells(span)
    workbook.save(path)
    return read(path)[0]


@pytest.mark.parametrize("header", ["time [h]", "time [min]", "time"])
def test_durations_are_seconds_whatever_the_header_says(tmp_path, header):
    run = book(tmp_path / "a.xlsx", [[header, "p"]], [[timedelta(seconds=7000 * n), n] for n in range(20)])
    np.testing.assert_array_equal(run.time, 7000 * np.arange(20))


def test_times_of_day_that_run_past_midnight(tmp_path):
    run = book(tmp_path / "a.xlsx", [["time", "p"]], [[n / 24, n] for n in range(20, 30)], {"B": "h:mm:ss"})
    np.testing.assert_array_equal(run.time, 3600 * np.arange(10))


def test_names_under_a_merged_cell_beside_plain_headers(tmp_path):
    header = [["time", "Pressure", None, "F", "n"], [None, "p1", "p2"]]
    run = book(tmp_path / "a.xlsx", header, [[t, 1.5, 2.5, 3.5, 4.5] for t in TIME], merges=["C2:D2"])
    assert list(run) == ["p1", "p2", "F", "n"]


def test_percent_cells(tmp_path):
    header = [["time", "a [%]", "b", "c [-]", "d [%]", "e_pct"]]
    formats = {"C": "0.0%", "D": "0%", "E": "0%", "F": '0.00"%"', "G": "0%"}
    run = book(tmp_path / "a.xlsx", header, [[t, *[0.07] * 5] for t in TIME], formats)
    found = [(run[name].item(0), run[name].units) for name in run]
    assert found == [(7, "%"), (0.07, "1"), (0.07, "1"), (0.07, "%"), (7, "%")]


def test_percent_cells_in_xls_and_ods(tmp_path):
    workbook, percent = xlwt.Workbook(), xlwt.easyxf(num_format_str="0%")
    sheet = workbook.add_sheet("log")
    sheet.write(0, 0, "time"), sheet.write(0, 1, "a [%]")
    for row, time in enumerate(TIME, 1):
        sheet.write(row, 0, time), sheet.write(row, 1, 0.4, percent)
    workbook.save(tmp_path / "a.xls")

    def cell(kind, value):
        shown = (
            f"><text:p>{value}</text:p></table:table-cell>"
            if kind == "string"
            else f' office:value="{value}"/>'
        )
        return f'<table:table-cell office:value-type="{kind}"{shown}'

    rows = [cell("string", "time") + cell("string", "a [%]")]
    rows += [cell("float", time) + cell("percentage", 0.4) for time in TIME]
    spaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><table:table table:name="log">{table}</table:table>'
            "</office:document-content>",
        )
    for name in ("a.xls", "a.ods"):
        np.testing.assert_array_equal(read(tmp_path / name)[0].a, np.full(20, 40))


def test_merged_headers(tmp_path):
    header = [["time", "Pressure [bar]", None, "Wall [K]", None], [None, "in", "out", "in", "mid"]]
    cells = [[t, 1.5, 2.5, 3.5, 4.5] for t in TIME]
    run = book(tmp_path / "a.xlsx", header, cells, merges=["B2:B3", "C2:D2", "E2:F2"])
    found = {name: (run[name].item(0), run[name].units) for name in run}
    assert found == {
        "Pressure.in": (1.5, "bar"),
        "out": (2.5, "bar"),
        "Wall.in": (3.5, "K"),
        "mid": (4.5, "K"),
    }
    (tmp_path / "a.csv").write_text(
        "time,Pressure,\n,p1,p2\ns,bar,bar\n" + "".join(f"{t},1,2\n" for t in TIME)
    )
    assert list(read(tmp_path / "a.csv")[0]) == ["p1", "p2"]
