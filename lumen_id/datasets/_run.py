"""One run: an xarray Dataset on ``time``, and the look-ups that every stage makes in it."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError, check_choice
from lumen_id.datasets._units import convert

ROLES = ("command", "sensor", "reference", "truth", "label")
HEALTHY = "healthy"  # the label of a sample without a fault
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
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]][: len(values)])
    table: dict[str, int] = {}
    codes = [table.setdefault(str(label), len(table)) for label in values[starts]]
    return np.repeat(np.array(codes, np.int32), np.diff(np.r_[starts, len(values)])), list(table)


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
    seconds = np.asarray(time, np.float64)
    variables = {}
    for channel, samples in channels.items():
        values = np.asarray(samples)
        if seconds.ndim != 1 or values.shape != seconds.shape or channel == "time":
            raise LumenError(
                f"Channel '{channel}' of run '{name}' has shape {values.shape}, and time {seconds.shape}. "
                "Give each channel one value per sample, and a name other than 'time'."
            )
        role = (roles or {}).get(channel) or default_role(channel, text=is_text(values))
        check_choice("role", role, ROLES)
        attributes = {"units": (units or {}).get(channel) or "", "role": role}
        variables[channel] = xr.Variable(("time",), values, attributes, fastpath=True)
    attributes = {"name": name, "source": "", **(metadata or {})}
    return xr.Dataset(variables, {"time": ("time", seconds, {"units": "s"})}, attributes)


def describe(run: xr.Dataset) -> str:
    """The run and its file, for messages."""
    source = run.attrs.get("source")
    return f"run '{run.attrs.get('name', 'run')}'" + (f" ({Path(source).name})" if source else "")


def matching(name: str, known: Sequence[str]) -> list[str]:
    """The known names that ``name`` may mean: itself, or else any in another case or with spaces."""
    return [name] if name in known else [other for other in known if _folded(other) == _folded(name)]


def has_channel(run: xr.Dataset, name: str) -> bool:
    """Whether the run has this channel, in any letter case."""
    return bool(matching(name, list(map(str, run.data_vars))))


def channel_name(run: xr.Dataset, name: str) -> str:
    """The run's own spelling of a channel's name."""
    return name if name in run.data_vars else pick(name, list(map(str, run.data_vars)), describe(run))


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
    return [str(name) for name in run.data_vars if run.variables[name].attrs.get("role") == role]


def channel_matrix(run: xr.Dataset, names: Sequence[str], units: Sequence[str] | None = None) -> np.ndarray:
    """A new float64 array of samples by channels, converted to ``units`` where both sides know theirs."""
    matrix = np.empty((run.sizes["time"], len(names)))
    for column, name in enumerate(names):
        variable = run.variables[channel_name(run, name)]
        values, what = variable.values, f"Channel '{name}' of {describe(run)}"
        if is_text(values):
            raise LumenError(f"{what} holds text, such as {str(values[0])!r}. Choose a numeric channel.")
        wanted = "" if units is None else units[column]
        matrix[:, column] = convert(values, variable.attrs.get("units", ""), wanted, what)
    return matrix


def sample_time(run: xr.Dataset) -> float:
    """Seconds between samples."""
    time = run.variables["time"].values
    if len(time) < 2:
        raise LumenError(f"There are fewer than two samples in {describe(run)}. Use a longer log.")
    return float(f"{(time[-1] - time[0]) / (len(time) - 1):.12g}")


def check_sample_time(run: xr.Dataset, dt: float) -> None:
    """Refuse a run that is sampled at another rate than ``1 / dt``, or that skips samples."""
    time = run.variables["time"].values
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
