"""netCDF files and xarray Datasets, by the CF conventions."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_size
from lumen_id.datasets._logs._clocks._names import says_time
from lumen_id.datasets._logs._formats._groups import Array, Group, as_column, from_groups
from lumen_id.datasets._notes import as_missing
from lumen_id.datasets._recording import Axis, Recording
from lumen_id.datasets._run import attribute_value
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._storage._hdf5 import PACKING, unpack
from lumen_id.datasets._units import SECONDS

_OUR_ATTRIBUTES = ("start", "processing", "time_source", "burn")  # another program means other things by them
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


_SCALING = re.compile(r"^(scal(e|ing)|gain|slope|offset|intercept)(_?factor)?$", re.IGNORECASE)


def physical_values(
    name: str, stored: np.ndarray, attributes: Mapping[str, Any], unwritten: Any, notes: list[str]
) -> np.ndarray:
    """Values unpacked, and NaN where they are fill values, ``unwritten`` or outside the valid range."""
    if stored.dtype.kind not in "fiu":
        return stored
    values = unpack(stored, {key: attribute_value(value) for key, value in attributes.items()})
    if unapplied := [key for key in attributes if key not in PACKING and _SCALING.search(key)]:
        notes.append(
            f"kept '{name}' as stored: no convention says what its attributes {', '.join(unapplied)} mean. "
            "If they calibrate it, give its scale and offset in a channel map"
        )
    invalid = np.zeros(stored.shape, bool)
    if unwritten is not None:
        invalid |= stored == stored.dtype.type(unwritten)
    low, high = _valid_range(attributes)
    for limit, beyond in (low, np.less), (high, np.greater):
        if limit is not None:
            # The range is of the packed values. Many files give it for the unpacked ones, and then as floats.
            packed = not (np.asarray(limit).dtype.kind == "f" and stored.dtype.kind != "f")
            invalid |= beyond(stored if packed and "_Unsigned" not in attributes else values, limit)
    return as_missing(values, invalid & ~np.isnan(values), "unwritten or invalid value", f"'{name}'", notes)


def _valid_range(attributes: Mapping[str, Any]) -> list[Any]:
    both = np.ravel(attributes.get("valid_range", []))
    limits: Any = both if len(both) == 2 else [attributes.get("valid_min"), attributes.get("valid_max")]
    return [np.ravel(limit)[0] if np.asarray(limit).dtype.kind in "fiu" else None for limit in limits]


def _time_axis(name: str, variable: xr.Variable, values: np.ndarray) -> Axis | None:
    """The axis that a dimension's coordinate declares, if that is time."""
    column, attributes = as_column(name, values, {**variable.attrs, "role": ""}), variable.attrs
    unit, since, _ = column.unit.partition(" since ")
    calendar = str(attributes.get("calendar", "standard")).casefold()
    early = re.search(r" since (\d{1,4})[-/]", column.unit)
    julian = early and int(early[1]) < 1583 and calendar != "proleptic_gregorian"
    if since and (julian or calendar not in _CALENDARS):  # such as a model's: only elapsed time counts
        column.unit = f"{unit} since a date of another calendar"
    marked = attributes.get("axis") == "T" or attributes.get("standard_name") == "time"
    counter = values.dtype.kind in "iu" and np.array_equal(values, np.arange(len(values)))
    named = (says_time(name) or name == "t") and not unit and not counter
    if values.dtype.kind in "mM" or unit in SECONDS or since or marked or named:
        return Axis(f"the coordinate '{name}'", stamps=column)
    return None


def _unpacked(name: str, variable: xr.Variable, notes: list[str]) -> np.ndarray:
    from h5netcdf.legacyapi import default_fillvals

    # What netCDF leaves in samples that were never written. Bytes have none, since all their values are in use.
    by_default = "_FillValue" not in variable.attrs and variable.dtype.itemsize > 1
    unwritten = default_fillvals.get(variable.dtype.str[1:]) if by_default else None
    return physical_values(name, variable.values, variable.attrs, unwritten, notes)


def _axes(dataset: xr.Dataset, values: dict[Any, np.ndarray], above: dict[Any, Axis]) -> dict[Any, Axis]:
    """The dimensions that are time. A group sees those of the groups above it, unless it has its own."""
    own = {n: _time_axis(str(n), v, values[n]) for n, v in dataset.variables.items() if v.dims == (n,)}
    lengths = {name: len(axis.stamps.values) for name, axis in above.items() if axis.stamps}
    seen = {name: above[name] for name, size in lengths.items() if dataset.sizes.get(name, size) == size}
    return {name: axis for name, axis in (seen | own).items() if axis}


def _group(
    path: tuple[str, ...],
    dataset: xr.Dataset,
    values: dict[Any, np.ndarray],
    axes: dict[Any, Axis],
    notes: list[str],
) -> Group:
    """A second dimension gives a channel for each of its entries."""
    group = Group(path, [], dict(dataset.attrs))
    bounds = {str(variable.attrs.get("bounds")) for variable in dataset.variables.values()}
    for name, variable in dataset.variables.items():
        if not variable.ndim:
            group.add_scalar(str(name), values[name], variable.attrs)
        elif name in bounds:
            notes.append(f"left out '{name}', the bounds of a coordinate")
        elif name not in axes or variable.dims != (name,):
            along = max(variable.dims, key=lambda dimension: (dimension in axes, dataset.sizes[dimension]))
            attributes, across = dict(variable.attrs), [other for other in variable.dims if other != along]
            if len(across) == 1 and across[0] in dataset.coords:
                attributes["columns"] = [str(attribute_value(label)) for label in values[across[0]]]
            oriented = np.moveaxis(values[name], variable.dims.index(along), 0)
            group.arrays.append(Array(str(name), oriented, attributes, axes.get(along)))
    return group


def _from_datasets(datasets: Mapping[str, xr.Dataset], *, raw: bool) -> Recording:
    """The groups of a file by their paths. With ``raw``, their values are as stored."""
    check_size(sum(variable.size for found in datasets.values() for variable in found.variables.values()))
    notes: list[str] = []
    groups = []
    axes: dict[tuple[str, ...], dict[Any, Axis]] = {(): {}}
    by_path = {tuple(filter(None, place.split("/"))): dataset for place, dataset in datasets.items()}
    for path in sorted(by_path, key=len):
        variables = by_path[path].variables.items()
        values = {name: _unpacked(str(name), v, notes) if raw else v.values for name, v in variables}
        axes[path] = _axes(by_path[path], values, axes[path[:-1]])
        groups.append(_group(path, by_path[path], values, axes[path], notes))
    recording = from_groups(groups, notes)
    attributes = dict(datasets["/"].attrs)
    recording.name = str(attributes.pop("name", "run"))
    details = recording.metadata.get("file_attributes", {})
    scalars = {key: value for key, value in details.items() if key not in datasets["/"].attrs}
    if raw and not any("role" in variable.attrs for variable in datasets["/"].variables.values()):
        scalars |= {key: attribute_value(attributes.pop(key)) for key in _OUR_ATTRIBUTES if key in attributes}
    elif isinstance(attributes.get("processing"), str):  # netCDF stores a list of one as its item
        attributes["processing"] = [attributes["processing"]]
    recording.metadata = ({"file_attributes": scalars} if scalars else {}) | attributes
    return recording


def from_dataset(dataset: xr.Dataset) -> Recording:
    """A Dataset in memory is decoded already. Its ``time`` is in seconds, unless it says otherwise."""
    if "lumen_id_kind" in dataset.attrs:
        raise LumenError("It is a file of lumen_id's, opened with xarray. Pass its path instead.")
    if "time" in dataset.coords and "units" not in dataset["time"].attrs:
        dataset = dataset.assign_coords(time=dataset["time"].assign_attrs(units="s"))
    return _from_datasets({"/": dataset}, raw=False)


def read_netcdf(path: Path, settings: Settings) -> Recording:
    options: dict[str, Any] = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta"), False)
    # Without indexes, nothing is loaded before the size is checked.
    options |= {"decode_coords": False, "create_default_indexes": False}
    with path.open("rb") as file:
        classic = file.read(3) == b"CDF"
        file.seek(0)
        if classic:
            datasets = {"/": xr.open_dataset(file, engine="scipy", **options)}
        else:
            datasets = xr.open_groups(file, engine="h5netcdf", phony_dims="sort", **options)
        try:
            if "lumen_id_kind" in datasets["/"].attrs:
                raise LumenError(
                    "It is a file of lumen_id's that was saved again as netCDF-3. Save it as netCDF-4."
                )
            return _from_datasets(datasets, raw=True)
        finally:
            for dataset in datasets.values():
                dataset.close()
