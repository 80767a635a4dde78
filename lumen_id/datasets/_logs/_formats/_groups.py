"""From named arrays in groups, as most binary formats hold them, to tables of columns."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import MAX_CHANNELS, check_size
from lumen_id.datasets._logs._clocks._names import is_time_name, says_time
from lumen_id.datasets._logs._formats._axes import attribute_axis, unit_beside
from lumen_id.datasets._recording import Axis, Column, Recording, Table, numbers_or_text, tidy
from lumen_id.datasets._run import ROLES, attribute_value
from lumen_id.datasets._units import normalise, split_header

_GENERIC = ("data", "value", "values", "y", "signal", "samples")
_RUN_NAME = re.compile(r"(run|test|exp|trial|shot|fir)[a-z]*[ _-]?\d+", re.IGNORECASE)
_UNIT_KEYS = ("units", "unit", "unit_string", "ni_unitdescription")


@dataclass
class Array:
    """``axis`` is the time that the format declares, and ``unapplied`` as in `Column`."""

    name: str
    values: np.ndarray
    attributes: Mapping[str, Any] = field(default_factory=dict)
    axis: Axis | None = None
    unapplied: str = ""


@dataclass
class Group:
    """Arrays, and the group's own attributes and scalars."""

    path: tuple[str, ...]
    arrays: list[Array] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)

    def add_scalar(self, name: str, value: Any, attributes: Mapping[str, Any]) -> None:
        self.attributes[name] = value
        if unit := _text_attribute(attributes, _UNIT_KEYS):
            self.attributes[f"{name}_units"] = unit


def _text_attribute(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    folded = {str(key).casefold(): attribute_value(value) for key, value in attributes.items()}
    return next((folded[key] for key in keys if isinstance(folded.get(key), str) and folded[key]), "")


def as_column(header: str, values: np.ndarray, attributes: Mapping[str, Any]) -> Column:
    """A column of numbers, dates or text, with the unit from its attributes or its name."""
    role, unit = _text_attribute(attributes, ("role",)), normalise(_text_attribute(attributes, _UNIT_KEYS))
    name, in_name = (header, "") if role in ROLES else split_header(tidy(header))
    if unit and in_name not in ("", unit):  # then the brackets are part of the name
        name = tidy(header)
    unit = unit or in_name
    if values.dtype.kind == "m":
        values, unit = values / np.timedelta64(1, "s"), "s"
    elif values.dtype.kind in "fiub":
        values = values.astype(np.float64, copy=False)
    elif values.dtype.kind == "c":
        raise LumenError(f"'{name}' holds complex numbers. Store its parts as two channels.")
    elif values.dtype.kind != "M":
        values = numbers_or_text(values, label=role == "label")
    return Column(name, values, unit, role if role in ROLES else "")


def _vectors(group: Group, notes: list[str]) -> Iterator[Array]:
    """Each array of a group as one vector, or as one for each of its fields or columns."""
    clocks = {array.values.size for array in group.arrays if is_time_name(array.name)}
    for array in group.arrays:
        values = np.squeeze(array.values) if array.values.ndim > 1 else array.values
        attributes = array.attributes
        samples = {len(array.axis.stamps.values)} if array.axis and array.axis.stamps else clocks
        if values.ndim == 1 and values.dtype.names:
            parts = [(part, values[part]) for part in values.dtype.names]
            notes += [f"left out '{name}', of shape {part.shape}" for name, part in parts if part.ndim > 1]
        elif values.ndim == 1 and len(values):
            yield replace(array, values=values)
            continue
        elif values.ndim == 2 and 0 < min(values.shape) <= MAX_CHANNELS:
            along = max((0, 1), key=lambda axis: (values.shape[axis] in samples, values.shape[axis]))
            columns, names = np.moveaxis(values, along, 1), np.ravel(attributes.get("columns", []))
            labels = [f"{array.name}_{number + 1}" for number in range(len(columns))]
            labels = [str(attribute_value(name)) for name in names] if len(names) == len(columns) else labels
            parts = list(zip(labels, columns, strict=True))
        else:
            notes.append(f"left out '{array.name}', of shape {values.shape}")
            continue
        units = np.ravel(attributes.get("units", []))
        shared = {
            k: v for k, v in attributes.items() if not (values.dtype.names and k.casefold() in _UNIT_KEYS)
        }
        for index, (name, part) in enumerate(parts):
            own = {"units": units[index]} if len(units) == len(parts) else {}
            if part.ndim == 1:
                yield replace(array, name=name, values=part, attributes=shared | own)


def _tables(group: Group, run: str, notes: list[str]) -> Iterator[Table]:
    vectors = list(_vectors(group, notes))
    alone = bool(group.path) and sum(not is_time_name(vector.name) for vector in vectors) == 1
    shared = attribute_axis(group.attributes)
    alike: dict[tuple[int, Axis | None], list[Column]] = {}
    for vector in vectors:
        name, attributes = vector.name, vector.attributes
        if alone and not is_time_name(name):
            attributes = {**group.attributes, **attributes}
            if name.casefold() in _GENERIC and vector.axis is None:
                name = _text_attribute(attributes, ("label",)) or group.path[-1]
        column = replace(as_column(name, vector.values, attributes), unapplied=vector.unapplied)
        if is_time_name(column.name) and not column.unit:
            column.unit = normalise(unit_beside(column.name, group.attributes))
        axis = vector.axis or attribute_axis(vector.attributes) or shared
        alike.setdefault((len(vector.values), axis), []).append(column)
    return (Table(columns, run=run, axis=axis) for (_, axis), columns in alike.items())


def from_groups(groups: list[Group], notes: list[str]) -> Recording:
    """Groups such as ``run_1`` are runs. Elsewhere, a shared name gets its group's in front."""
    check_size(sum(array.values.size for group in groups for array in group.arrays))
    tops = {group.path[0] for group in groups if group.path and _RUN_NAME.fullmatch(group.path[0])}
    found = []
    for group in groups:
        run = group.path[0] if len(tops) > 1 and tops & {*group.path[:1]} else ""
        found += [(group, table) for table in _tables(group, run, notes)]
    if not found:
        raise LumenError(
            f"It holds no arrays of numbers{': ' * bool(notes)}{'; '.join(notes[:3])}. "
            "Save plain vectors, matrices or structs of them."
        )
    uses = Counter((table.run, column.name) for _, table in found for column in table.columns)
    for group, table in found:
        for column in table.columns:
            clock = says_time(column.name) or (is_time_name(column.name) and table.axis is None)
            if uses[table.run, column.name] > 1 and group.path and not clock:
                column.name = f"{group.path[-1]}.{column.name}"
    scalars = {
        ".".join((*group.path, str(key))): attribute_value(value)
        for group in groups
        for key, value in group.attributes.items()
    }
    details = {key: value for key, value in scalars.items() if isinstance(value, str | int | float)}
    return Recording([table for _, table in found], {"file_attributes": details} if details else {}, notes)
