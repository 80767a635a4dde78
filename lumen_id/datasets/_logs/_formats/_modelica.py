"""The result files of Dymola and OpenModelica: MATLAB version 4, with tables of names and aliases."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_channels, check_size
from lumen_id.datasets._notes import count_note
from lumen_id.datasets._recording import Axis, Column, Recording, Table, tidy
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import normalise

# As in "Pressure [Pa|bar]" and "Open [:#(type=Boolean)]". Values are in the first unit; the second is for display.
_UNIT = re.compile(r"\[([^\[\]|:]*)(\|[^\[\]:]*)?(:#.*)?\]$")
_PARAMETERS = 1  # the number of the matrix that holds what does not change


def _strings(letters: np.ndarray) -> list[str]:
    """The rows of a matrix of characters. scipy takes each byte for Latin-1, but they are UTF-8."""
    rows = np.ascontiguousarray(letters).view(np.uint32).astype(np.uint8)
    return [tidy(row.tobytes().partition(b"\0")[0].decode(errors="replace")) for row in rows]


def read_modelica(path: Path, settings: Settings) -> Recording:
    import scipy.io

    check_size(path.stat().st_size / 8)
    with path.open("rb") as raw:
        content: dict[str, Any] = scipy.io.loadmat(raw, chars_as_strings=False)
    kind, version, *layout = _strings(content.pop("Aclass"))
    if kind != "Atrajectory":
        raise LumenError(f"It is a Modelica file of the kind '{kind}'. Give the result of a simulation.")
    if "binTrans" in layout:
        content = {name: matrix.T for name, matrix in content.items() if isinstance(matrix, np.ndarray)}
    if version == "1.0":  # a plain table, time first
        names, content["data_2"] = _strings(content["names"]), content["data"]
        places, remarks = np.array([(2 * bool(n), n + 1) for n in range(len(names))]), []
    else:
        names, remarks = _strings(content["name"]), _strings(content["description"])
        places = content["dataInfo"][:, :2].astype(int)
    remarks = remarks if len(remarks) == len(names) else [""] * len(names)

    # Each name has a matrix and a column there, counted from 1. A minus sign makes it a negated alias.
    numbers = [int(number) for number in np.unique(places[:, 0]) if number > _PARAMETERS]
    if not numbers or not all(len(content[f"data_{number}"]) for number in numbers):
        raise LumenError("It is a Modelica result without trajectories. Check that the simulation finished.")
    check_channels(int((places[:, 0] > _PARAMETERS).sum()))
    check_size(sum(len(content[f"data_{n}"]) * (places[:, 0] == n).sum() for n in numbers))
    rows = {number: _by_variable(content[f"data_{number}"]) for number in numbers}
    times = {number: Column("time", rows[number][0], "s") for number in numbers}
    tables = {n: Table([], axis=Axis("Modelica's time", stamps=times[n], solver=True)) for n in numbers}
    parameters = {}
    for name, remark, (number, column) in zip(names, remarks, places.tolist(), strict=True):
        number = number or numbers[0]  # 0 is the time, which may have aliases too
        if number == _PARAMETERS:
            parameters[name] = float(np.sign(column) * content["data_1"][0, abs(column) - 1])
        elif number in tables and not (abs(column) == 1 and name.casefold() == "time"):
            values, unit = rows[number][abs(column) - 1], _UNIT.search(remark)
            tables[number].columns.append(
                Column(name, values if column > 0 else -values, normalise(unit[1] if unit else ""))
            )
    notes = count_note(len(parameters), "parameter", "kept {} in the attribute 'file_attributes'")
    metadata = {"file_attributes": parameters} if parameters else {}
    return Recording([table for table in tables.values() if table.columns], metadata, notes)


def _by_variable(matrix: np.ndarray) -> np.ndarray:
    """A contiguous row for each column. Turning a block at a time keeps the work within the cache."""
    rows = np.empty(matrix.shape[::-1])
    for start in range(0, len(matrix), step := max(16, 2**15 // matrix.shape[1])):
        rows[:, start : start + step] = matrix[start : start + step].T
    return rows
