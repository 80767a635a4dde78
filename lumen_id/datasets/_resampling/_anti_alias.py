"""The filter against aliasing, and how a run that went through it is made like one that did not.

The causal filter delays a sensor by more than a sample, which a model reads as a change of the plant. So a
resampled run keeps what the filter removed from each sensor, as a coordinate, and a model keeps how its
training logs were filtered: ``causal``, ``centred`` or ``none``. An empty text means that it is not known.
"""

import numpy as np
import xarray as xr

from lumen_id.datasets._run import REMOVED, REMOVED_BY, channel_name, stretches_of

ORDER, CUTOFF = 4, 0.35  # of a Butterworth filter; the cutoff is a share of the new rate
DELAY = 2.613 / (2 * np.pi * CUTOFF)  # of that filter when it is causal, in new samples
NOTE = "against aliasing"  # in a run's ``processing``


def filtering(run: xr.Dataset, channel: str) -> str:
    """How this channel of the run was filtered."""
    name = channel_name(run, channel)
    for manner, suffix in REMOVED_BY.items():
        if name + suffix in run.variables:
            return manner
    kept = any(str(other).endswith(REMOVED) for other in run.coords)
    return "" if not kept and any(NOTE in note for note in run.attrs.get("processing", ())) else "none"


def common_filtering(manners: set[str]) -> str:
    """The filtering that runs of all these kinds can be given."""
    return next(manner for manner in ("", "causal", "centred", "none") if manner in manners)


def refiltered(run: xr.Dataset, channel: str, manner: str) -> xr.Dataset:
    """The run with this channel filtered in another ``manner``, as far as its samples allow. It stays causal."""
    own = filtering(run, channel) if manner else ""
    if not own or own == manner:
        return run
    name = channel_name(run, channel)
    values = run.variables[name].values
    if own in REMOVED_BY:
        values = values + run.variables[name + REMOVED_BY[own]].values
    if manner == "causal":
        values = _delayed_by_filter(values)
    return run.assign({name: xr.Variable(("time",), values, run.variables[name].attrs)})


def _delayed_by_filter(values: np.ndarray) -> np.ndarray:
    """What the causal filter would give for a signal that runs straight from sample to sample."""
    from scipy.signal import butter, cont2discrete, lfilter

    numerator, denominator, _ = cont2discrete(butter(ORDER, 2 * np.pi * CUTOFF, analog=True), 1.0, "foh")
    result = np.full(len(values), np.nan)
    for start, stop in stretches_of(np.isfinite(values)):
        first = values[start]
        result[start:stop] = first + lfilter(numerator[0], denominator, values[start:stop] - first)
    return result
