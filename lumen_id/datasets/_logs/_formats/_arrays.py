"""Files of named arrays in groups: HDF5, MATLAB and TDMS."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import MAX_CHANNELS, check_size
from lumen_id.datasets._logs._clocks._choice import is_time_name
from lumen_id.datasets._recording import Column, Recording, Table, tidy
from lumen_id.datasets._run import ROLES, attribute_value
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._storage._hdf5 import open_hdf5
from lumen_id.datasets._units import normalise, split_header

_GENERIC = ("data", "value", "values", "y", "signal", "samples")
_RUN_NAME = re.compile(r"(run|test|exp|trial|shot|fir)[a-z]*[ _-]?\d+", re.IGNORECASE)
_UNIT_KEYS = ("units", "unit", "unit_string")
_RATE_KEYS = ("fs", "sample_rate", "samplerate", "sampling_rate", "sampling_frequency", "rate_hz")
_STEP_KEYS = ("wf_increment", "dt", "sample_time", "sampling_time")


@dataclass
class Group:
    """Arrays with their attributes, and the group's own attributes and scalars."""

    path: tuple[str, ...]
    arrays: dict[str, tuple[np.ndarray, Mapping[str, Any]]]
    attributes: dict[str, Any]


def _lookup(attributes: Mapping[str, Any], keys: tuple[str, ...], kind: Any) -> Any:
    folded = {str(key).casefold(): attribute_value(value) for key, value in attributes.items()}
    return next((folded[key] for key in keys if isinstance(folded.get(key), kind) and folded[key]), None)


def as_column(header: str, values: np.ndarray, attributes: Mapping[str, Any]) -> Column:
    """A column of numbers, dates or text, with the unit from its attributes or its name."""
    name, unit = (header, "") if "role" in attributes else split_header(tidy(header))
    unit = normalise(_lookup(attributes, _UNIT_KEYS, str) or unit)
    role = _lookup(attributes, ("role",), str)
    if values.dtype.kind == "m":
        values, unit = values / np.timedelta64(1, "s"), "s"
    elif values.dtype.kind in "fiub":
        values = values.astype(np.float64, copy=False)
    elif values.dtype.kind == "c":
        raise LumenError(f"'{name}' holds complex numbers. Store its parts as two channels.")
    elif values.dtype.kind != "M" and role != "label":
        cells = pd.Series(values, dtype=object).map(attribute_value)
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        words = cells.fillna("").astype(str)
        values = numbers if 2 * np.isfinite(numbers).sum() >= (words != "").sum() else words.to_numpy(object)
    return Column(name, values, unit, role if role in ROLES else "")


def _vectors(group: Group, notes: list[str]) -> Iterator[tuple[str, np.ndarray, Mapping[str, Any]]]:
    """Each array of a group as one vector, or as one for each of its fields or columns."""
    for name, (array, attributes) in group.arrays.items():
        array = np.squeeze(array) if array.ndim > 1 else array
        if array.ndim == 1 and array.dtype.names:
            yield from ((part, array[part], {}) for part in array.dtype.names if array[part].ndim == 1)
        elif array.ndim == 1 and len(array):
            yield name, array, attributes
        elif array.ndim == 2 and 0 < min(array.shape) <= MAX_CHANNELS:
            parts = array.T if array.shape[0] >= array.shape[1] else array
            names, units = (np.ravel(attributes.get(key, [])) for key in ("columns", "units"))
            for index, part in enumerate(parts):
                label = attribute_value(names[index]) if len(names) == len(parts) else f"{name}_{index + 1}"
                yield str(label), part, {"units": units[index]} if len(units) == len(parts) else attributes
        else:
            notes.append(f"left out '{name}', of shape {array.shape}")


def _clock(attributes: Mapping[str, Any]) -> tuple[float, float, Any] | None:
    """The step, the first sample's time and the absolute start that attributes declare."""
    rate = _lookup(attributes, _RATE_KEYS, int | float)
    step = _lookup(attributes, _STEP_KEYS, int | float) or (rate and 1 / rate)
    first = _lookup(attributes, ("wf_start_offset", "t0"), int | float) or 0.0
    return (step, first, attributes.get("wf_start_time")) if step and step > 0 else None


def _tables(group: Group, run: str, notes: list[str]) -> Iterator[Table]:
    vectors = list(_vectors(group, notes))
    channels = [name for name, _, _ in vectors if not is_time_name(name)]
    alone = len(channels) == 1 and bool(group.path)
    alike: dict[Any, list[Column]] = {}
    for name, values, attributes in vectors:
        if alone and name in channels:
            attributes = {**group.attributes, **attributes}
            if name.casefold() in _GENERIC:
                name = _lookup(attributes, ("label",), str) or group.path[-1]
        clock = _clock(attributes) or _clock(group.attributes)
        alike.setdefault((len(values), clock), []).append(as_column(name, values, attributes))
    for (length, clock), columns in alike.items():
        table = Table(columns, run=run)
        if clock and not any(is_time_name(column.name) for column in columns):
            table.time = clock[1] + clock[0] * np.arange(length)
            if isinstance(clock[2], np.datetime64) and clock[2] > np.datetime64("1971"):
                table.origin = float((clock[2] - np.datetime64("1970")) / np.timedelta64(1, "s"))
        yield table


def from_groups(groups: list[Group]) -> Recording:
    """Groups such as ``run_1`` are runs. Elsewhere, a shared name gets its group's in front."""
    notes: list[str] = []
    tops = {group.path[0] for group in groups if group.path and _RUN_NAME.fullmatch(group.path[0])}
    found = [
        (group, table)
        for group in groups
        for table in _tables(
            group, group.path[0] if len(tops) > 1 and tops & {*group.path[:1]} else "", notes
        )
    ]
    if not found:
        raise LumenError(
            "It holds no arrays of numbers. In MATLAB, save plain vectors or structs, not tables or objects."
        )
    uses = Counter((table.run, column.name) for _, table in found for column in table.columns)
    for group, table in found:
        for column in table.columns:
            if uses[table.run, column.name] > 1 and group.path and not is_time_name(column.name):
                column.name = f"{group.path[-1]}.{column.name}"
    scalars = {
        str(key): attribute_value(value)
        for group in groups
        if not group.path
        for key, value in group.attributes.items()
    }
    details = {key: value for key, value in scalars.items() if isinstance(value, str | int | float)}
    return Recording([table for _, table in found], {"file_attributes": details} if details else {}, notes)


def read_hdf5(path: Path, settings: Settings) -> Recording:
    """Also reads MATLAB's version 7.3, which is HDF5."""
    import h5py

    groups: dict[tuple[str, ...], Group] = {}
    notes = []
    with open_hdf5(path) as file:
        names: list[str] = []
        file.visit(names.append)
        datasets = {n: file[n] for n in names if not n.startswith("#") and isinstance(file[n], h5py.Dataset)}
        check_size(sum((dataset.size or 0) * max(1, len(dataset.dtype)) for dataset in datasets.values()))
        for name, dataset in datasets.items():
            *folders, leaf = name.split("/")
            attributes = dict(dataset.attrs)
            group = groups.setdefault(tuple(folders), Group(tuple(folders), {}, dict(dataset.parent.attrs)))
            elsewhere = dataset.is_virtual or dataset.external
            if (
                elsewhere
                or not dataset.size
                or h5py.check_ref_dtype(dataset.dtype)
                or "MATLAB_object_decode" in attributes
            ):
                notes.append(f"left out '{name}', which is not a plain array")
            elif attribute_value(attributes.get("MATLAB_class")) == "char":
                group.attributes[leaf] = "".join(map(chr, dataset[...].ravel()))
            elif dataset.size == 1:
                group.attributes[leaf] = dataset[...]
            elif "MATLAB_empty" not in attributes:
                group.arrays[leaf] = (dataset[...], attributes)
    recording = from_groups(list(groups.values()))
    recording.notes += notes
    return recording


def read_matlab(path: Path, settings: Settings) -> Recording:
    import h5py

    if h5py.is_hdf5(path):
        return read_hdf5(path, settings)
    import scipy.io

    check_size(path.stat().st_size / 8)
    with warnings.catch_warnings(action="ignore"):
        content = scipy.io.loadmat(path, simplify_cells=True)
    notes: list[str] = []
    recording = from_groups(list(_structs((), content, notes)))
    recording.notes += notes
    return recording


def _structs(path: tuple[str, ...], content: Mapping[str, Any], notes: list[str]) -> Iterator[Group]:
    group = Group(path, {}, {})
    yield group
    for name, value in content.items():
        if name.startswith("__"):
            continue
        if isinstance(value, dict):
            yield from _structs((*path, name), value, notes)
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            for index, item in enumerate(value):
                yield from _structs((*path, f"{name}_{index + 1}"), item, notes)
        elif isinstance(value, str | int | float):
            group.attributes[name] = value
        elif type(value) is np.ndarray and (
            value.dtype != object or all(isinstance(v, str) for v in value.flat)
        ):
            group.arrays[name] = (value, {})
        else:
            notes.append(
                "left out MATLAB objects (such as categorical arrays or tables), which only MATLAB reads"
            )


def read_tdms(path: Path, settings: Settings) -> Recording:
    from nptdms import TdmsFile

    notes = []
    with TdmsFile.open(path) as file:
        check_size(sum(len(channel) for group in file.groups() for channel in group.channels()))
        groups = [Group((), {}, dict(file.properties))]
        for group in file.groups():
            arrays: dict[str, Any] = {
                channel.name: (channel[:], dict(channel.properties)) for channel in group.channels()
            }
            for name, (_, properties) in arrays.items():
                if "Slope" in properties:  # a stand's own calibration: its unit is not that of the raw values
                    unit = properties.pop("Unit", "")
                    notes.append(
                        f"'{name}' is left raw; the file states slope {properties['Slope']}, offset "
                        f"{properties.get('Offset', 0)} and unit '{unit}', which a channel map can apply"
                    )
            groups.append(Group((group.name,), arrays, dict(group.properties)))
        cut_off = file.file_status.incomplete_final_segment
    recording = from_groups(groups)
    recording.notes += notes + ["its last segment is cut off"] * cut_off
    return recording
