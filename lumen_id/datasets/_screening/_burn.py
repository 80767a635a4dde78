"""Finding the burns in a long recording, and cutting to them."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets._run import (
    channel_matrix,
    channel_name,
    channels_with_role,
    sample_time,
    stretches_of,
)
from lumen_id.datasets._settings import Settings

# Chamber pressure, thrust, any pressure, any force.
_NAMES = (
    r"p_?cc?\d*|ptc\d*|.*chamber.?press.*|.*p(ressure)?.?chamber.*|.*kammerdruck.*",
    r".*thrust.*|schub",
    r".*pressure.*|.*druck.*",
    r"load.*|force.*",
)


def burn_channels(names: Iterable[str]) -> list[str]:
    """The channels that a burn may show in, best first. A lone channel is taken whatever its name."""
    names = list(names)
    likely = [name for pattern in _NAMES for name in names if re.fullmatch(pattern, name.casefold())]
    return names if len(names) == 1 else likely


def thrust_channels(names: Iterable[str]) -> list[str]:
    """The channels that are named like a thrust, best first."""
    names = list(names)
    return [name for pattern in _NAMES[1::2] for name in names if re.fullmatch(pattern, name.casefold())]


def find_burns(
    time: np.ndarray, values: np.ndarray, threshold: float | None = None
) -> list[tuple[float, float]]:
    """The start and end of each stretch in which a signal stands well above an idle level near zero."""
    if not (known := np.isfinite(values)).all():
        time, values = time[known], values[known]
    if len(values) < 20:
        return []
    smooth = pd.Series(values).rolling(5, center=True, min_periods=1).median().to_numpy()
    if threshold is None:
        # The signal must idle at one end, and rise far above both that level and the noise there.
        ends_idling = [
            end for end in (values[:10], values[-10:]) if abs(np.median(end)) <= 0.2 * smooth.max()
        ]
        if not ends_idling:
            return []
        end = max(ends_idling, key=np.median)  # a sensor's zero may drift in the heat of the burn
        idle = np.median(end)
        rise = smooth.max() - idle
        if rise <= 15 * np.median(abs(np.diff(end))) or idle - smooth.min() > rise / 2:
            return []
        threshold = idle + 0.1 * rise
    first, after = stretches_of(smooth > threshold).T
    starts, ends = time[first], time[after - 1]
    if not len(starts):
        return []
    apart = starts[1:] - ends[:-1] > min(1.0, (ends - starts).max())
    starts, ends = starts[np.r_[True, apart]], ends[np.r_[apart, True]]
    long = ends - starts >= 0.05 * (ends - starts).max()
    return list(zip(starts[long].tolist(), ends[long].tolist(), strict=True))


def _ramp(values: np.ndarray) -> int:
    """How many samples a burn takes to stop rising, or to enter the range of its main stage."""
    middle = values[len(values) // 5 : len(values) - len(values) // 5]
    if not np.isfinite(middle).any():
        return 0
    entered = int(np.argmax(values >= min(np.nanmin(middle), 0.7 * np.nanmedian(middle))))
    head = values[: len(values) // 10]
    width = max(1, len(head) // 20)
    rise = head[width:] - head[:-width]
    return max(entered, int(np.argmax(rise <= 0.02 * np.nanmax(rise))) if np.isfinite(rise).any() else 0)


def cut_to_burns(run: xr.Dataset, settings: Settings) -> list[xr.Dataset]:
    """A run for each burn."""
    if isinstance(settings.burn, str):
        names = [channel_name(run, settings.burn)]
    else:
        names = burn_channels(channels_with_role(run, "sensor"))
    time, burns = run.variables["time"].values, []
    for name in names:
        values = channel_matrix(run, [name])[:, 0]
        if burns := find_burns(time, values, settings.burn_threshold):
            break
    pieces = []
    for number, (start, end) in enumerate(burns, 1):
        margin = settings.burn_margin or 0
        first, last = np.searchsorted(time, start - margin), np.searchsorted(time, end + margin, "right")
        if settings.burn_margin is None:
            burn = values[first:last]
            up, down = _ramp(burn) * (first > 0), _ramp(burn[::-1]) * (last < len(time))
            # The valves are told to close before the signal falls, so the end is cut a little earlier.
            lead = min(int(down), round(0.5 / sample_time(run)), len(burn) // 50)
            first, last = first + up, last - down - lead
        if last - first < 2:
            continue
        span = f"{time[first]:.6g} to {time[last - 1]:.6g} s"
        note = f"cut to the burn in '{name}', {span}: {last - first:,} of {len(time):,} samples"
        piece = run.isel(time=slice(first, last)).copy(deep=True)
        piece.attrs.update(
            burn=time[[first, last - 1]].tolist(), processing=[*run.attrs.get("processing", ()), note]
        )
        if len(burns) > 1:
            piece.attrs["name"] = f"{run.attrs.get('name', 'run')}_burn_{number}"
        pieces.append(piece)
    if pieces:
        return pieces
    where = f"in {', '.join(map(repr, names))}" if names else "without a chamber pressure or thrust"
    raise LumenError(
        f"No burn stands out {where}. Name a channel with --burn-channel, set burn_threshold in a map, "
        "or leave out --burn."
    )
