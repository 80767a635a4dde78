"""One run: an xarray Dataset on ``time``, and the look-ups that every stage makes in it."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from lumen_id._arguments import name_list
from lumen_id._errors import LumenError, check_choice
from lumen_id.datasets._units import convert

ROLES = ("command", "sensor", "reference", "truth", "label")
HEALTHY = "healthy"  # the label of a sample without a fault
# How the coordinates are named that hold what a filter against aliasing removed from a channel.
REMOVED_BY = {manner: f" (removed by {manner} filter)" for manner in ("causal", "centred")}
REMOVED = tuple(REMOVED_BY.values())
_RATE_TOLERANCE = 1e-3


def _folded(name: str) -> str:
    return name.casefold().replace(" ", "_")


def default_role(name: str, *, text: bool = False) -> str:
    """The role that a channel's name implies."""
    name = _folded(name)
    if text:
        return "label"
    if name.endswith(("_clean", "_true")):
        return "truth"
    if name.endswith("_ref"):
        return "reference"
    return "command" if name.startswith("u_") else "sensor"


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OSTU"


def stretches_of(flags: np.ndarray) -> np.ndarray:
    """A row for each unbroken stretch of true values: its first index, and the one after its last."""
    return np.flatnonzero(np.diff(np.r_[False, flags, False])).reshape(-1, 2)


def constant_stretches(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first index and the length of each stretch of equal values: their run-length encoding."""
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])
    return starts, np.diff(starts, append=len(values))


def attribute_value(value: Any) -> Any:
    """An attribute from a binary file as a plain number or text, if it is a single one."""
    if getattr(value, "shape", ()) is None:  # how HDF5 gives an empty one
        return ""
    value = value.item() if getattr(value, "size", 0) == 1 else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def decode_labels(codes: np.ndarray, labels: Sequence[str]) -> np.ndarray:
    """The text for each code, and "" for -1. Long columns share their strings, to bound memory."""
    table = np.array([*labels, ""], str)
    return (table if table.itemsize * len(codes) < 2**25 else table.astype(object))[codes]


def encode_labels(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """A code per sample, and the text of each code. Labels seldom change, so only changes are looked up."""
    starts, lengths = constant_stretches(values)
    table: dict[str, int] = {}
    codes = [table.setdefault(str(label), len(table)) for label in values[starts]]
    return np.repeat(np.array(codes, np.int32), lengths), list(table)


def make_run(
    time: ArrayLike,
    channels: Mapping[str, ArrayLike],
    *,
    name: str = "run",
    units: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Build a run from arrays.

    Args:
        time: Seconds, on a uniform grid. `read` resamples a run whose time is uneven.
        channels: A value per sample for each channel. NaN means missing.
        name: The run's name in tables and messages.
        units: Units by channel, where known.
        roles: ``command``, ``sensor``, ``reference``, ``truth`` or ``label`` by channel. By default
            ``u_*`` is a command, ``*_ref`` a reference, ``*_clean`` and ``*_true`` are truth, text is
            a label, and the rest are sensors.
        metadata: Further attributes: anything that JSON can hold.
    """
    if not hasattr(channels, "items"):
        raise LumenError('Give the time first, and then the channels by name, as in {"p_cc": values}.')
    for option, given in ("units", units), ("roles", roles), ("metadata", metadata):
        if not isinstance(given, Mapping | None):
            raise LumenError(f"'{option}' must be a dictionary by name, not {given!r:.60}.")
    seconds = _samples(time, f"The time of run '{name}'")
    if seconds.dtype.kind == "m":
        seconds = seconds / np.timedelta64(1, "s")
    if seconds.dtype.kind not in "fiu" or seconds.ndim != 1:
        raise LumenError(
            f"The time of run '{name}' must be seconds, one number per sample. "
            'For dates or a sample rate, use read({"time": dates, ...}) or read(arrays, rate=HZ).'
        )
    seconds = seconds.astype(np.float64, copy=False)
    variables = {}
    for key, samples in channels.items():
        channel, values = str(key), _samples(samples, f"Channel '{key}' of run '{name}'")
        if values.shape != seconds.shape or channel == "time":
            raise LumenError(
                f"Channel '{channel}' of run '{name}' has shape {values.shape}, and time {seconds.shape}. "
                "Give each channel one value per sample, and a name other than 'time'."
            )
        role = (roles or {}).get(channel) or default_role(channel, text=is_text(values))
        check_choice("role", role, ROLES)
        attributes = {"units": str((units or {}).get(channel) or ""), "role": role}
        variables[channel] = xr.Variable(("time",), values, attributes, fastpath=True)
    attributes = {"name": str(name), "source": "", **(metadata or {})}
    removed = {key: variables.pop(key) for key in list(variables) if key.endswith(REMOVED)}
    # Given a ready index, xarray does not import dask and pint to see whether the time is one of their arrays.
    stamps = pd.Index(seconds, name="time", copy=False)
    index = xr.indexes.PandasIndex(stamps, "time", seconds.dtype, fastpath=True)
    run = xr.Dataset(variables, xr.Coordinates.from_xindex(index), attributes)
    run.variables["time"].attrs["units"] = "s"
    return run.assign_coords(removed) if removed else run


def _samples(given: ArrayLike, what: str) -> np.ndarray:
    """An array of real numbers or text. Among numbers, None means missing."""
    try:
        values = np.asarray(given)
    except ValueError as error:
        raise LumenError(f"{what} has rows of unequal lengths. Give one value per sample.") from error
    if values.dtype.kind == "c":
        raise LumenError(f"{what} holds complex numbers. Give its parts as two channels.")
    numbers = values.dtype == object and all(isinstance(value, Real | None) for value in values.flat)
    return values.astype(np.float64) if numbers and values.size else values


def as_run(run: Any) -> xr.Dataset:
    """The run itself, or the only run of a collection."""
    if isinstance(run, Sequence) and not isinstance(run, str):
        if len(run) != 1:
            raise LumenError(f"One run is needed here, and there are {len(run)}. Choose one, as in runs[0].")
        run = run[0]
    if not isinstance(run, xr.Dataset):
        raise LumenError(
            f"A run is needed here, not a {type(run).__name__}. Read it with lumen_id.read(...), "
            "or check the order of the arguments."
        )
    return run


def describe(run: xr.Dataset) -> str:
    """The run and its file, for messages."""
    run = as_run(run)
    source = run.attrs.get("source")
    return f"run '{run.attrs.get('name', 'run')}'" + (f" ({Path(source).name})" if source else "")


def matching(name: str, known: Sequence[str]) -> list[str]:
    """The known names that ``name`` may mean: itself, or else any in another case or with spaces."""
    if not isinstance(name, str):
        raise LumenError(f"Give one name as text, such as 'p_cc', not {name!r:.60}.")
    return [name] if name in known else [other for other in known if _folded(other) == _folded(name)]


def has_channel(run: xr.Dataset, name: str) -> bool:
    """Whether the run has this channel, in any letter case."""
    return bool(matching(name, list(map(str, as_run(run).data_vars))))


def channel_name(run: xr.Dataset, name: str) -> str:
    """The run's own spelling of a channel's name."""
    run = as_run(run)
    exact = isinstance(name, str) and name in run.data_vars
    return name if exact else pick(name, list(map(str, run.data_vars)), describe(run))


def pick(name: str, known: Sequence[str], where: str, kind: str = "channel") -> str:
    """The one known name that ``name`` means, or an error that lists the choices."""
    found = matching(name, known)
    if len(found) > 1:
        raise LumenError(
            f"In {where}, '{name}' could mean {' or '.join(map(repr, found))}. Spell it exactly."
        )
    if not found:
        close = get_close_matches(name, known, 1)
        listed = ", ".join(known[:40]) + (", ..." if len(known) > 40 else "")
        hint = f"Did you mean '{close[0]}'?" if close else "Check the name, or rename it in a channel map."
        raise LumenError(f"There is no {kind} '{name}' in {where}. It has: {listed}. {hint}")
    return found[0]


def channels_with_role(run: xr.Dataset, role: str) -> list[str]:
    """The names of the run's channels that have this role."""
    check_choice("role", role, ROLES)
    run = as_run(run)
    return [str(name) for name in run.data_vars if run.variables[name].attrs.get("role") == role]


def channel_matrix(run: xr.Dataset, names: Sequence[str], units: Sequence[str] | None = None) -> np.ndarray:
    """A new float64 array of samples by channels, converted to ``units`` where both sides know theirs."""
    run, names = as_run(run), name_list(names)
    if units is not None:
        units = [units] * len(names) if isinstance(units, str) else name_list([unit or "" for unit in units])
        if len(units) != len(names):
            raise LumenError(f"There are {len(units)} units for {len(names)} channels. Give one for each.")
    matrix = np.empty((len(time_of(run)), len(names)))
    for column, name in enumerate(names):
        variable = run.variables[channel_name(run, name)]
        values, what = variable.values, f"Channel '{name}' of {describe(run)}"
        if is_text(values):
            raise LumenError(f"{what} holds text, such as {str(values[0])!r}. Choose a numeric channel.")
        wanted = "" if units is None else units[column]
        matrix[:, column] = convert(values, variable.attrs.get("units", ""), wanted, what)
    return matrix


def time_of(run: xr.Dataset) -> np.ndarray:
    time = run.variables.get("time")
    if time is None or time.dims != ("time",) or time.dtype.kind not in "fiu":
        raise LumenError("This Dataset has no 'time' in seconds. Make it a run with read(dataset).")
    return time.values


def sample_time(run: xr.Dataset) -> float:
    """Seconds between samples."""
    time = time_of(run := as_run(run))
    if len(time) < 2:
        raise LumenError(f"There are fewer than two samples in {describe(run)}. Use a longer log.")
    return float(f"{(time[-1] - time[0]) / (len(time) - 1):.12g}")


def check_sample_time(run: xr.Dataset, dt: float) -> None:
    """Refuse a run that is sampled at another rate than ``1 / dt``, or that skips samples."""
    if not issubclass(type(dt), Real) or not 0 < dt < np.inf:
        raise LumenError(f"The sample time must be a positive number of seconds, not {dt!r:.60}.")
    time = time_of(run := as_run(run))
    if len(time) < 2:
        return
    steps = np.diff(time)
    if not steps.max() < 1.9 * steps.min():
        raise LumenError(
            f"The samples of {describe(run)} are {steps.min():.6g} to {steps.max():.6g} s apart. "
            "Put it on a uniform grid with --rate HZ (in Python, read(..., rate=HZ))."
        )
    if abs((found := sample_time(run)) - dt) > _RATE_TOLERANCE * dt:
        raise LumenError(
            f"The sample rate of {describe(run)} is {1 / found:.6g} Hz, but {1 / dt:.6g} Hz is needed. "
            f"Resample it with --rate {1 / dt:.6g} (in Python, read(..., rate={1 / dt:.6g}))."
        )
