"""NI's TDMS files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lumen_id.datasets._limits import check_size
from lumen_id.datasets._logs._formats._axes import waveform_axis
from lumen_id.datasets._logs._formats._groups import Array, Group, from_groups
from lumen_id.datasets._recording import Axis, Recording
from lumen_id.datasets._resampling._stamps import unix_time
from lumen_id.datasets._settings import Settings


def read_tdms(path: Path, settings: Settings) -> Recording:
    from nptdms import TdmsFile

    notes: list[str] = []
    # An open file keeps npTDMS from trusting an index file beside it, which may be stale.
    with path.open("rb") as raw:
        index = TdmsFile.read_metadata(raw)
        check_size(sum(len(channel) for group in index.groups() for channel in group.channels()))
        raw.seek(0)
        file = TdmsFile.read(raw)
    groups = [Group((), [], dict(file.properties))]
    for group in file.groups():
        arrays = [_array(channel, [group.properties, file.properties], notes) for channel in group.channels()]
        axes = {(len(array.values), array.axis) for array in arrays if array.axis}
        for array in arrays:  # a plain array among waveforms of its length was recorded with them
            alike = [] if array.axis else [axis for length, axis in axes if length == len(array.values)]
            array.axis = alike[0] if len(alike) == 1 else array.axis
        groups.append(Group((group.name,), arrays, dict(group.properties)))
    if file.file_status.incomplete_final_segment:
        notes.append("its last segment is cut off")
    return from_groups(groups, notes)


def _array(channel: Any, above: list[Mapping[str, Any]], notes: list[str]) -> Array:
    properties = dict(channel.properties)
    if "Slope" in properties:  # a stand's own calibration: its unit is not that of the raw values
        notes.append(
            f"'{channel.name}' is left raw; the file states slope {properties['Slope']}, offset "
            f"{properties.get('Offset', 0)} and unit '{properties.pop('Unit', '')}', which a channel map can apply"
        )
    axis = _axis({**above[1], **above[0], **properties})
    if unapplied := _unknown_scale([properties, *above]):
        return Array(channel.name, channel.read_data(scaled=False), {}, axis, unapplied)
    return Array(channel.name, channel[:], properties, axis)


def _axis(properties: Mapping[str, Any]) -> Axis | None:
    if "wf_increment" not in properties:
        return None
    start = properties.get("wf_start_time")
    return waveform_axis(
        "the property 'wf_increment'",
        float(properties["wf_increment"]),
        float(properties.get("wf_start_offset", 0)),
        properties.get("wf_xunit_string") or ("Hz" if properties.get("wf_xname") == "Frequency" else "s"),
        unix_time(start) if isinstance(start, np.datetime64) else None,
        properties.get("wf_samples"),
    )


def _unknown_scale(levels: list[Mapping[str, Any]]) -> str:
    """The scale that the channel, its group or the file declares, if npTDMS would skip it and give raw values."""
    from nptdms.log import log_manager
    from nptdms.scaling import get_scaling

    for properties in levels:
        kinds = [str(value) for key, value in properties.items() if key.endswith("]_Scale_Type")]
        if (
            kinds
            and properties.get("NI_Scaling_Status") != "scaled"
            and properties.get("NI_Number_Of_Scales", 1)
        ):
            level = log_manager.log_level
            log_manager.set_level("ERROR")  # its warning would only repeat our message
            try:
                known = get_scaling(properties, {}, {}) is not None
            finally:
                log_manager.set_level(level)
            return "" if known else f"a scale of the type '{' and '.join(kinds)}'"
    return ""
