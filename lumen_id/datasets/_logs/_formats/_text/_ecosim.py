"""EcosimPro's reports: a block for each point in time, with a line ``name= value<tab>(unit)`` for each variable."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_channels, check_size
from lumen_id.datasets._logs._formats._text._decoding import Text
from lumen_id.datasets._notes import count_note
from lumen_id.datasets._recording import Axis, Column, Recording, Table, numbers_or_text, rows_by_code, tidy
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._units import normalise


def _lines(content: str, notes: list[str]) -> Any:
    """The name and the rest of each line. Names come as codes."""
    if not content.endswith(("\n", ")")):
        content = content.rpartition("\n")[0]
        notes.append("dropped 1 line that is cut off")
    others: list[Any] = []

    def skip(row: Any) -> str:
        others.extend([row] * bool(row.text.strip(" \t-")))
        return "skip"

    lines = pyarrow.csv.read_csv(
        pa.py_buffer(content[re.search(r"(?m)^#\w+ *= ", content).start() :].encode()),  # type: ignore[union-attr]
        pyarrow.csv.ReadOptions(column_names=["name", "rest"], use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(delimiter="=", quote_char=False, invalid_row_handler=skip),
        pyarrow.csv.ConvertOptions(
            column_types={"name": pa.dictionary(pa.int32(), pa.string()), "rest": pa.large_string()}
        ),
    )
    notes += count_note(len(others), "line", "skipped {} without one name and one value")
    return lines.unify_dictionaries().combine_chunks()


def _variable(name: str, rest: Any, points: np.ndarray, count: int) -> Column:
    found_unit = re.search(r'\t\s*([^\t"]*\S)\s*$|(\([^"]*\))\s*$', rest[0].as_py().lstrip())
    unit = found_unit[1] or found_unit[2] if found_unit else ""
    cells = pc.list_element(pc.split_pattern(rest, unit, max_splits=1, reverse=True), 0) if unit else rest
    cells = pc.ascii_trim(cells, ' \t"')
    try:
        cells[:1].cast(pa.float64())  # a cast of many words is slow to fail
        found = cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        found = numbers_or_text(cells.to_numpy(zero_copy_only=False), label=name[0] == "#")
    values = np.full(count, np.nan if found.dtype.kind == "f" else "", found.dtype)
    values[points] = found
    return Column(name, values, normalise(unit) if found.dtype.kind == "f" else "")


def read_ecosim(text: Text, settings: Settings) -> Recording:
    notes: list[str] = []
    lines = _lines(text.whole(), notes)
    coded, rest = lines["name"].chunk(0), lines["rest"].chunk(0)
    names, codes = [tidy(name) for name in coded.dictionary.to_pylist()], coded.indices.to_numpy()
    points = np.cumsum(codes == codes[0]) - 1
    check_channels(len(names))
    check_size(len(names) * (points[-1] + 1))
    columns = {
        name: _variable(name, rest.take(rows), points[rows], points[-1] + 1)
        for name, rows in zip(names, rows_by_code(codes), strict=True)
    }
    about = {name: columns.pop(name).values for name in names if name[:1] == "#" or name == "ESI"}
    if "TIME" not in columns:
        raise LumenError("It is an EcosimPro report without TIME. Add that to the reported variables.")
    time = columns.pop("TIME")
    time.unit = time.unit or "s"
    failed = sum(status.endswith("_NOK") for status in about.get("#Status", ()))
    notes += count_note(failed, "point", "has {} at which EcosimPro's solver failed")
    cases = [
        about[key].astype(str) for key in ("#Group", "#Case") if key in about and len(set(about[key])) > 1
    ]
    runs = np.array(["_".join(part.removesuffix(".0") for part in case) for case in zip(*cases, strict=True)])
    tables = []
    for run in dict.fromkeys(runs.tolist() or [""]):
        rows = runs == run if cases else slice(None)
        axis = Axis("EcosimPro's TIME", stamps=time.take(rows), solver=True)
        tables.append(Table([column.take(rows) for column in columns.values()], run=run, axis=axis))
    return Recording(tables, notes=notes)
