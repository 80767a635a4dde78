"""Writing one log as each program would. The benchmark times these files, and the tests read them back."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import scipy.io
import xarray as xr


@dataclass
class Log:
    """Channels that were sampled evenly. ``attributes`` go wherever a format has room for them."""

    step: float
    channels: Mapping[str, np.ndarray]
    units: Mapping[str, str]
    attributes: Mapping[str, float] = field(default_factory=dict)

    @property
    def time(self) -> np.ndarray:
        return np.round(self.step * np.arange(len(next(iter(self.channels.values())))), 9)

    def frame(self) -> pd.DataFrame:
        """With the units in the names."""
        named = {f"{name} [{self.units[name]}]": values for name, values in self.channels.items()}
        return pd.DataFrame({"time [s]": self.time, **named})

    def lines(self, separator: str, first: Any = None) -> str:
        """The rows, after a column of ``first`` if that is given."""
        columns = [first] * (first is not None) + list(self.channels.values())
        frame = pd.DataFrame(dict(enumerate(columns)))
        return frame.to_csv(sep=separator, header=False, index=False, lineterminator="\n", na_rep="NaN")


def csv(log: Log, path: Path) -> None:
    log.frame().to_csv(path, index=False)


def long_csv(log: Log, path: Path) -> None:
    names, count = list(log.channels), len(log.time)
    table = {
        "time [s]": np.repeat(log.time, len(names)),
        "tag": np.tile(names, count),
        "value": np.column_stack(list(log.channels.values())).ravel(),
        "unit": np.tile([log.units[name] for name in names], count),
    }
    pd.DataFrame(table).to_csv(path, index=False)


def xlsx(log: Log, path: Path) -> None:
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        log.frame().to_excel(book, index=False)
        for cell in book.book.active[1]:
            cell.data_type = "s"  # a name that starts with = is no formula


def parquet(log: Log, path: Path) -> None:
    log.frame().to_parquet(path)


def netcdf(log: Log, path: Path, engine: Any = "h5netcdf") -> None:
    variables = {
        name: ("n", values, {"units": log.units[name], **log.attributes})
        for name, values in log.channels.items()
    }
    dataset = xr.Dataset(variables, {"n": ("n", log.time, {"units": "s"})}, dict(log.attributes))
    dataset.to_netcdf(path, engine=engine)


def hdf5(log: Log, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file["time"] = log.time
        file["time"].attrs["units"] = "s"
        file.attrs.update(log.attributes)
        for name, values in log.channels.items():
            file[f"daq/{name}"] = values
            file[f"daq/{name}"].attrs.update({"units": log.units[name], **log.attributes})


def tdms(log: Log, path: Path) -> None:
    from nptdms import ChannelObject, TdmsWriter

    start = np.datetime64("2025-02-03T12:00")
    waveform = {"wf_increment": log.step, "wf_start_time": start, **log.attributes}
    with TdmsWriter(path) as writer:
        writer.write_segment(
            [
                ChannelObject("daq", name, values, waveform | {"unit_string": log.units[name]})
                for name, values in log.channels.items()
            ]
        )


def mdf(log: Log, path: Path, version: Any = "4.10") -> None:
    from asammdf import MDF, Signal

    time = log.time
    with MDF(version=version) as file:
        signals = [Signal(values, time, log.units[name], name) for name, values in log.channels.items()]
        file.append(signals, common_timebase=True)
        Path(file.save(path)).rename(path)


def _structure_with_time(log: Log) -> dict[str, Any]:
    signals = [
        {"values": values[:, None], "dimensions": 1.0, "label": name, "unit": log.units[name]}
        for name, values in log.channels.items()
    ]
    return {"simout": {"time": log.time[:, None], "signals": signals, "blockName": "a/b"}, **log.attributes}


def simulink(log: Log, path: Path) -> None:
    content = _structure_with_time(log)
    signals = content["simout"]["signals"]
    fields = [(key, object) for key in signals[0]]
    content["simout"]["signals"] = np.array([tuple(signal.values()) for signal in signals], fields)
    scipy.io.savemat(path, content)


def save_matlab_7_3(path: Path, content: Mapping[str, Any]) -> None:
    """Store numbers, text, structs, and lists of dictionaries as arrays of structs."""

    def store(parent: Any, name: str, value: Any) -> Any:
        if isinstance(value, dict | list):
            node, kind = parent.create_group(name), "struct"
            for key in value if isinstance(value, dict) else value[0]:
                if isinstance(value, dict):
                    store(node, key, value[key])
                else:
                    items = [[store(references, str(len(references)), item[key]).ref] for item in value]
                    node.create_dataset(key, data=items, dtype=h5py.ref_dtype)
        else:
            kind = "char" if isinstance(value, str) else "double"
            array = np.frombuffer(value.encode("utf-16-le"), "<u2") if kind == "char" else np.asarray(value)
            node = parent.create_dataset(
                name, data=np.atleast_2d(array).T if array.size else np.zeros(2, "u8")
            )
            node.attrs.update({} if array.size else {"MATLAB_empty": 1})
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        references = file.create_group("#refs#")
        for name, value in content.items():
            store(file, name, value)
    with path.open("r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def simulink_7_3(log: Log, path: Path) -> None:
    save_matlab_7_3(path, _structure_with_time(log))


def save_modelica(
    path: Path, matrices: Mapping[str, Any], version: str = "1.1", layout: str = "binTrans"
) -> None:
    """Store matrices that have a row for each name or time. A list of strings is a matrix of characters."""
    with path.open("wb") as file:
        for name, matrix in {"Aclass": ["Atrajectory", version, "", layout], **matrices}.items():
            if isinstance(matrix, list):
                rows = np.array([text.encode() for text in matrix])
                matrix = rows.view(np.uint8).reshape(len(rows), -1)
            matrix = matrix.T if layout == "binTrans" and name != "Aclass" else matrix
            kind = {"f8": 0, "f4": 10, "i4": 20, "u1": 51}[matrix.dtype.str[1:]]
            file.write(np.array([kind, *matrix.shape, 0, len(name) + 1], "<i4").tobytes())
            file.write(name.encode() + b"\0" + matrix.tobytes("F"))


def modelica(log: Log, path: Path) -> None:
    places = [(0, 1), *((2, n + 2) for n in range(len(log.channels)))]
    matrices = {
        "name": ["Time", *log.channels],
        "description": [
            "Time in [s]",
            *(f"A value [{unit}|mm]" for unit in map(log.units.get, log.channels)),
        ],
        "dataInfo": np.array([(*place, 0, -1) for place in places], "i4"),
        "data_1": log.time[[0, -1], None],
        "data_2": np.column_stack([log.time, *log.channels.values()]),
    }
    save_modelica(path, matrices)


def lvm_header(separator: str = "\t", **tags: str) -> str:
    tags = {
        "Writer_Version": "2",
        "Separator": "Tab" if separator == "\t" else "Comma",
        "Decimal_Separator": ".",
        "X_Columns": "One",
        "Date": "2025/02/03",
        "Time": "12:00:00",
        **tags,
    }
    rows = [("LabVIEW Measurement", ""), *tags.items(), ("***End_of_Header***", "")]
    return "".join(f"{tag}{separator}{value}\n" for tag, value in rows)


def lvm_segment(names: Sequence[str], separator: str = "\t", **tags: Any) -> str:
    """A segment's header. A tag has a list with an entry for each column after the first, or one for all."""
    tags = {"Samples": 100, "Date": "2025/02/03", "Time": "12:00:00", "X_Dimension": "Time", "X0": 0, **tags}
    rows = [["", ""], ["Channels", sum(name != "X_Value" for name in names), *[""] * len(names)]]
    for tag, value in tags.items():
        rows.append(
            [tag, *(value if isinstance(value, list) else ["" if n == "X_Value" else value for n in names])]
        )
    rows += [["***End_of_Header***", ""], ["X_Value", *names, "Comment"]]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def lvm(log: Log, path: Path) -> None:
    segment = lvm_segment(
        list(log.channels), Y_Unit_Label=list(map(log.units.get, log.channels)), Delta_X=log.step
    )
    path.write_text(lvm_header() + segment + log.lines("\t", log.time), "utf-8")


def ecosim(log: Log, path: Path) -> None:
    about = '#Group= 1\n#Case= ""\n#Calc= "transient-1"\n#Status= IS_STEP\nTIME= {}\n'
    point = about + "".join(f"{name}= {{}}\t({log.units[name]})\n" for name in log.channels) + "\n"
    rows = np.column_stack([log.time, *log.channels.values()]).tolist()
    path.write_text(
        "Experiment: a Library: B\n" + "-" * 40 + "\n" + "".join(point.format(*r) for r in rows), "utf-8"
    )


def json_lines(log: Log, path: Path) -> None:
    frame = log.frame()
    records = (json.dumps(dict(zip(frame, row, strict=True))) for row in frame.to_numpy().tolist())
    path.write_text("\n".join(records) + "\n", "utf-8")


def oscilloscope(log: Log, path: Path) -> None:
    names = ["X", *log.channels, "Start", "Increment"]
    units = ["Sequence", *map(log.units.get, log.channels), 0, log.step]
    header = "".join(";".join(map(str, row)) + ";\n" for row in (names, units))
    path.write_text(header + log.lines(";", np.arange(len(log.time))).replace("\n", ";\n"), "utf-8")


WRITERS: dict[str, Callable[[Log, Path], None]] = {
    "wide.csv": csv,
    "wide.csv.gz": csv,
    "long.csv": long_csv,
    "book.xlsx": xlsx,
    "table.parquet": parquet,
    "netcdf_4.nc": netcdf,
    "netcdf_3.nc": lambda log, path: netcdf(log, path, "scipy"),
    "plain.h5": hdf5,
    "waveforms.tdms": tdms,
    "mdf_4.mf4": mdf,
    "mdf_3.mdf": lambda log, path: mdf(log, path, "3.30"),
    "simulink.mat": simulink,
    "simulink_7_3.mat": simulink_7_3,
    "modelica.mat": modelica,
    "labview.lvm": lvm,
    "ecosim.rpt": ecosim,
    "lines.jsonl": json_lines,
    "oscilloscope.csv": oscilloscope,
}
