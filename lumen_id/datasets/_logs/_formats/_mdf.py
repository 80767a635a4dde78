"""ASAM MDF files, through asammdf."""

import gc
import re
import sys
from datetime import UTC
from pathlib import Path
from typing import Any

import numpy as np

from lumen_id._errors import LumenError, import_extra
from lumen_id.datasets._limits import check_channels, check_size
from lumen_id.datasets._logs._formats._axes import real_start
from lumen_id.datasets._logs._formats._groups import Array, Group, from_groups
from lumen_id.datasets._recording import Axis, Column, Recording
from lumen_id.datasets._settings import Settings

_TIME = 1  # the synchronisation type of a master channel; others are angle, distance and index
_ARITHMETIC = re.compile(
    r"(X1?|INF|NaN|a?(sin|cos|tan)h?|exp|log(10)?|sqrt|abs|\d+\.?\d*([eE][-+]?\d+)?|\.\d+|[-+*/()<>=\s])*+"
)


def read_mdf(path: Path, settings: Settings) -> Recording:
    notes: list[str] = []
    with _open(path) as file:
        check_channels(sum(len(group.channels) for group in file.groups))
        check_size(sum(group.channel_group.cycles_nr * len(group.channels) for group in file.groups))
        start = file.header.start_time
        origin = real_start((start if start.tzinfo else start.replace(tzinfo=UTC)).timestamp())
        unapplied = _without_unknown_formulas(file)
        groups = [_group(file, number, origin, unapplied, notes) for number in range(len(file.groups))]
    return from_groups(groups, notes)


def _open(path: Path) -> Any:
    asammdf = import_extra("asammdf", "mdf")
    hook = sys.unraisablehook
    try:
        return asammdf.MDF(path, process_bus_logging=False)
    except Exception as error:  # its parser raises errors of many types
        reason = f"{type(error).__name__}: {error}"
        # The half-built reader fails again when it is collected, which would print a traceback.
        sys.unraisablehook = lambda _: None
    gc.collect()
    sys.unraisablehook = hook
    raise LumenError(f"It is a damaged MDF file ({reason}). Export it again.")


def _unknown_formula(conversion: Any) -> str:
    """A formula that is more than arithmetic. asammdf would run it as Python, or take ^ for exclusive or."""
    formula = getattr(conversion, "formula", None) or ""
    if not _ARITHMETIC.fullmatch(formula):
        return f"the formula {formula!r:.80}"
    nested = (getattr(conversion, "referenced_blocks", None) or {}).values()
    return next(filter(None, map(_unknown_formula, nested)), "")


def _without_unknown_formulas(file: Any) -> dict[int, str]:
    """Leave such channels raw. Gives what was not applied to each of them, by its ``id``."""
    unapplied = {}
    for channel in (channel for group in file.groups for channel in group.channels):
        if formula := _unknown_formula(channel.conversion):
            channel.conversion, unapplied[id(channel)] = None, formula
    return unapplied


def _group(
    file: Any, number: int, origin: float | None, unapplied: dict[int, str], notes: list[str]
) -> Group:
    """One channel group, with its conversions applied. Its master is the time, unless it counts something else."""
    header, channels = file.groups[number].channel_group, file.groups[number].channels
    master = file.masters_db.get(number)
    # Since version 4.2 a group may use another's master. Before version 4, a master is always time.
    owner = number if master is not None else getattr(header, "cg_master_index", None)
    leading = file.groups[owner].channels[file.masters_db[owner]] if owner in file.masters_db else None
    timed = leading is not None and getattr(leading, "sync_type", _TIME) == _TIME
    if id(leading) in unapplied:
        raise LumenError(
            f"Its time has {unapplied[id(leading)]}, which cannot be applied. Save scaled values."
        )
    wanted = [(None, number, index) for index in range(len(channels)) if index != master or not timed]
    group = Group((getattr(header, "acq_name", "") or f"group_{number + 1}",))
    axis = None
    for signal in file.select(wanted, copy_master=False) if wanted else ():
        values = signal.samples
        if values.dtype.names or values.ndim > 1:  # its numeric members are channels of their own
            notes.append(f"left out '{signal.name}' as a whole, which is a structure or an array")
            continue
        if values.dtype.kind == "S":
            values = np.char.decode(values, signal.encoding or "utf-8", "replace")
        if signal.invalidation_bits is not None and np.any(signal.invalidation_bits):
            values = np.where(signal.invalidation_bits, "" if values.dtype.kind == "U" else np.nan, values)
        if timed and leading and axis is None:
            stamps = Column(leading.name, signal.timestamps.astype(np.float64), "s")
            axis = Axis(f"the master channel '{leading.name}'", stamps=stamps, origin=origin)
        formula = unapplied.get(id(channels[signal.channel_index]), "")
        group.arrays.append(
            Array(signal.name, values, {} if formula else {"units": signal.unit}, axis, formula)
        )
    return group
