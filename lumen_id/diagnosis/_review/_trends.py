"""Each metric against the firing's number, and its drifts and changes."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy.ndimage import median_filter
from scipy.special import fdtrc

from lumen_id.datasets import make_run
from lumen_id.datasets.internal import robust_std
from lumen_id.diagnosis._review._result import Metric, Trend
from lumen_id.diagnosis._review._words import amount, digits_for

FEWEST_FIRINGS = 6
_RATE = 0.01  # of campaigns without any trend, in which one is marked
_SIDE = 2  # firings before and after a change, at least
_RESOLUTION = 1e-4  # of a metric's size: the least scatter that is assumed
_OUTLIER = 5.0  # deviations from its neighbours' median, beyond which a single firing is no part of a trend
_SHARED = 0.5  # of the firings must have a metric


def history_of(names: Sequence[str], metrics: Sequence[Sequence[Metric]]) -> xr.Dataset:
    """A run whose time counts the firings, with a channel for each metric that is common among them."""
    columns: dict[str, np.ndarray] = {}
    units = {}
    for number, own in enumerate(metrics):
        for metric in own:
            if metric.key not in columns:
                columns[metric.key], units[metric.key] = np.full(len(names), np.nan), metric.unit
            columns[metric.key][number] = metric.value
    kept = {key: values for key, values in columns.items() if np.isfinite(values).mean() >= _SHARED}
    return make_run(
        np.arange(1.0, len(names) + 1),
        kept | {"firing": np.array(names)},
        name="trends",
        units=units,
        roles=dict.fromkeys(kept, "sensor"),
    )


def find_trends(history: xr.Dataset, dt: float) -> list[Trend]:
    """The metrics that a line or a step explains far better than a constant, the clearest first."""
    keys = [str(key) for key in history.data_vars if key != "firing"]
    found = (_trend(history, key, len(keys), dt) for key in keys)
    return sorted(
        (trend for trend in found if trend and trend.chance < _RATE), key=lambda trend: trend.chance
    )


def _trend(history: xr.Dataset, key: str, tests: int, dt: float) -> Trend | None:
    """F tests, with Bonferroni's allowance for the number of ``tests``, the two shapes and a step's places."""
    values, unit = history.variables[key].values, history.variables[key].attrs["units"]
    numbers = 1 + np.flatnonzero(np.isfinite(values))
    if len(values := values[numbers - 1]) < FEWEST_FIRINGS:
        return None
    least = max(_RESOLUTION * np.abs(values).max(), dt / 2 * (unit == "s"), 1e-30)
    scatter = max(robust_std(np.diff(values) - np.median(np.diff(values))) / np.sqrt(2), least)
    usual = np.abs(values - median_filter(values, 3, mode="mirror")) <= _OUTLIER * scatter
    numbers, values, count = numbers[usual], values[usual], int(usual.sum())
    if count < FEWEST_FIRINGS:
        return None
    splits = np.arange(_SIDE, count - _SIDE + 1)
    shapes = np.vstack([numbers, np.arange(count) >= splits[:, None]])
    shapes = shapes - shapes.mean(axis=1, keepdims=True)
    sizes, total = np.square(shapes).sum(axis=1), np.square(values - values.mean()).sum()
    slopes = shapes @ values / sizes
    explained = np.square(slopes) * sizes
    ratios = explained / np.maximum((total - explained) / (count - 2), least**2)
    chances = 2 * tests * fdtrc(1, count - 2, ratios) * np.r_[1, np.full(len(splits), len(splits))]
    best = int(chances.argmin())
    before, after = (values.mean() + slopes[best] * shapes[best, [0, -1]]).tolist()
    digits, firing = digits_for(before, after - before), int(numbers[splits[best - 1] if best else 0])
    change = f"from {amount(before, '', digits)} to {amount(after, unit, digits)}"
    if best:
        text = f"{key} changed {change} at firing {firing}, {history['firing'].values[firing - 1]}."
    else:
        text = f"{key} drifts {change} over firings {firing} to {numbers[-1]}, by {amount(slopes[0], unit, 2)} each."
    return Trend(key, "change" if best else "drift", firing, before, after, float(chances[best]), text)
