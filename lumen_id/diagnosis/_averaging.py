"""Block means, by which a diagnoser steps through an oversampled log at the plant's own pace."""

import numpy as np
import xarray as xr

from lumen_id._arguments import number
from lumen_id._errors import LumenError
from lumen_id.datasets.internal import is_text

WHOLE = 1e-3  # how near a number of samples must be to a whole one


def samples_in(step: float, dt: float) -> int:
    """How many samples of ``dt`` seconds make one ``step``."""
    step, dt = (float(number("A time in seconds", value, 1e-12, 1e12)) for value in (step, dt))
    if round(step / dt) < 1 or abs(step / dt - round(step / dt)) > WHOLE * step / dt:
        raise LumenError(
            f"The time step of {step:g} s is not a whole number of samples of {dt:g} s. Choose one that is."
        )
    return round(step / dt)


def block_means(values: np.ndarray, stride: int) -> np.ndarray:
    """The mean of what is known in each whole block of ``stride`` rows. A block that repeats a value keeps it."""
    blocks = (
        values[: len(values) // stride * stride].reshape(-1, stride, *values.shape[1:]).astype(np.float64)
    )
    known = np.isfinite(blocks)
    least = np.where(known, blocks, np.inf).min(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return least[:, 0] + np.where(known, blocks - least, 0.0).sum(axis=1) / known.sum(axis=1)


def averaged(run: xr.Dataset, stride: int) -> xr.Dataset:
    """A row for each whole block, at the time of its last sample. Text that changes within a block is left empty."""
    if stride == 1:
        return run
    means = run.isel(time=slice(stride - 1, None, stride))
    for name, variable in run.data_vars.items():
        if is_text(values := variable.to_numpy()):
            first, last = values[::stride][: means.sizes["time"]], means[name].to_numpy()
            means[name] = means[name].copy(data=np.where(first == last, last, ""))
        else:
            means[name] = ("time", block_means(values, stride), variable.attrs)
    return means
