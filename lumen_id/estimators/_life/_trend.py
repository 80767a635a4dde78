"""Remaining life from one unit's own trend.

The margin to a limit is ``level + change * curve(age) + random walk + correlated noise``. The curve is a
straight line, or an exponential that speeds up or levels off. The walk is in the level or in the rate. Every
combination of curve, walk and noise correlation is weighted by how well it explains the history, and futures
are drawn from that mixture.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed
from lumen_id._errors import LumenError
from lumen_id._threads import one_thread
from lumen_id.datasets import Data, channel_name, describe
from lumen_id.datasets.internal import robust_std
from lumen_id.estimators._life._remaining import (
    DRAWS,
    Limits,
    Margin,
    RemainingLife,
    as_limits,
    margin,
    one_history,
)
from lumen_id.estimators._life._shape import equal_bins

# Time is counted from now, in lengths of the history. Past the horizon a limit is "not in sight".
HORIZON = 100.0
_FUTURE = np.r_[0, np.geomspace(0.002, HORIZON, 160)]
_BENDS = np.round(np.arange(-4, 10.01, 0.1), 1)
# The variance that a walk of the level, or of the rate, gathers over the history, in noise variances.
_WALKS = {
    (0.0, 0.0): 0.25,
    **{(4.0**power, 0.0): 0.06 for power in range(6)},
    **{(0.0, 8.0**power): 0.065 for power in range(1, 7)},
}
_CORRELATIONS = {0.0: 0.5, 0.3: 0.2, 0.6: 0.2, 0.85: 0.1}
_BINS = 80
_SUDDEN = 5.0  # standard deviations of the last value from the trend, beyond which it is a new level
_QUANTILES = (0.05, 0.5, 0.95)


class _Draws(NamedTuple):
    level: np.ndarray
    change: np.ndarray
    bend: np.ndarray
    walk: np.ndarray
    turn: np.ndarray


@one_thread()
def remaining_life(history: Data, *, limits: Limits, seed: int = 0) -> RemainingLife:
    """How much longer until the first health factor reaches its limit, judged by this unit's history alone.

    Args:
        history: One run whose ``time`` is the unit's age, such as `health_history` makes. ``FACTOR_std`` is
            used where it is given.
        limits: The value of each factor at which life ends.
        seed: For the drawn futures.
    """
    run, ends = one_history(history), as_limits(limits)
    if not ends:
        raise LumenError("Remaining life needs a limit, such as limits={'eta_ft': 0.85}, or a fleet.")
    random, ages = np.random.default_rng(as_seed(seed)), run["time"].values
    now, span = float(ages[-1]), float(ages[-1] - ages[0])
    lives, forecasts = {}, {}
    for factor, limit in ends.items():
        name, distance = channel_name(run, factor), margin(run, factor, limit)
        if len(distance.ages) < (needed := 5 if distance.deviations is None else 3):
            if distance.values[-1] <= 0:
                lives[name] = np.zeros(DRAWS)
                continue
            raise LumenError(
                f"A trend needs at least {needed} values of '{name}', and {describe(run)} has "
                f"{len(distance.ages)}. Add more firings."
            )
        draws = _from_the_last_value(_posterior(distance, now, span, random), distance, now, span, random)
        paths = _paths(draws, random)
        lives[name] = span * _crossings(paths)
        band = np.quantile(limit + distance.sign * paths[:, ::4], _QUANTILES, axis=1)
        forecasts[name] = (("quantile", "time"), band, {"limit": limit})
    forecast = xr.Dataset(forecasts, {"quantile": list(_QUANTILES), "time": now + span * _FUTURE})
    by_limit = {name: RemainingLife(now, np.sort(values)) for name, values in lives.items()}
    return RemainingLife(now, np.sort(np.min(list(lives.values()), axis=0)), by_limit, forecast)


def _curves(times: np.ndarray, bends: np.ndarray) -> np.ndarray:
    """Times by bends. Each curve rises from -1 at the start of the history to 0 now."""
    rates = np.where(bends == 0, 1e-9, bends)
    return np.expm1(np.minimum(np.outer(times, rates), 50)) / -np.expm1(-rates)


def _posterior(distance: Margin, now: float, span: float, random: np.random.Generator) -> _Draws:
    """Level, change and noise scale are integrated in closed form; the rest lie on a grid."""
    starts, sizes = equal_bins(len(distance.ages), _BINS)
    times, values = (
        np.add.reduceat(a, starts) / sizes for a in ((distance.ages - now) / span, distance.values)
    )
    # Stated deviations give the points their relative weights, and count as one observation of the scale.
    stated = distance.deviations is not None
    noise = np.add.reduceat(distance.deviations, starts) / sizes if distance.deviations is not None else 1.0
    noise = noise / np.sqrt(sizes)
    freedom = len(times) - 2 + stated
    floor = 1.0 if stated else (1e-9 * np.abs(values).max()) ** 2 + 1e-300
    columns = np.column_stack([np.ones_like(times), values, _curves(times, _BENDS)])
    lags = np.abs(np.subtract.outer(*2 * [np.arange(len(times))]))
    near, far = np.minimum.outer(-times, -times), np.maximum.outer(-times, -times)
    wander, turning = np.median(noise) ** 2 * np.array([near, near**2 * (far / 2 - near / 6)])

    cells = []
    for ((walk, turn), walk_prior), (correlation, prior) in product(_WALKS.items(), _CORRELATIONS.items()):
        root = np.linalg.cholesky(np.outer(noise, noise) * correlation**lags + walk * wander + turn * turning)
        white = np.linalg.solve(root, columns)
        ones = white[:, 0] @ white[:, 0]
        means = white[:, 0] @ white[:, 1:] / ones
        centred = white[:, 1:] - np.outer(white[:, 0], means)
        squares = (centred[:, 1:] ** 2).sum(axis=0)
        change = centred[:, 0] @ centred[:, 1:] / squares
        residual = ((centred[:, :1] - change * centred[:, 1:]) ** 2).sum(axis=0) + floor
        evidence = -np.log(np.diag(root)).sum() - (np.log(ones * squares) + freedom * np.log(residual)) / 2
        weight = evidence + np.log(walk_prior * prior * _bend_prior())
        cell = weight, residual, change, squares, means[0], means[1:], ones, _BENDS, walk, turn
        cells.append(np.broadcast_arrays(*cell))
    weights, *table = np.concatenate(cells, axis=1)
    weights = np.exp(weights - weights.max())
    chosen = random.choice(len(weights), DRAWS, p=weights / weights.sum())
    residual, change, squares, value_mean, curve_mean, ones, bend, walk, turn = (row[chosen] for row in table)

    scale = np.sqrt(residual / random.chisquare(freedom, DRAWS))
    change = change + scale * random.standard_normal(DRAWS) / np.sqrt(squares)
    level = value_mean - change * curve_mean + scale * random.standard_normal(DRAWS) / np.sqrt(ones)
    if distance.deviations is not None:
        # A tracker's error is partly a bias, which no averaging removes. Half its variance is taken as such.
        level += np.median(distance.deviations[-5:]) * random.standard_normal(DRAWS) / np.sqrt(2)
    return _Draws(level, change, bend, *scale * np.sqrt([walk, turn]) * np.median(noise))


def _from_the_last_value(
    draws: _Draws, distance: Margin, now: float, span: float, random: np.random.Generator
) -> _Draws:
    """Start the futures from the last value if it has left the trend, which averages over a sudden change.

    An estimate that states its deviation is also taken at its word when it is past the limit.
    """
    last, steps, stated = distance.values[-1], np.diff(distance.values), distance.deviations
    scatter = robust_std(steps - np.median(steps)) / np.sqrt(2)
    deviation = scatter if stated is None else stated[-1]
    since = draws.change * _curves((distance.ages[-1:] - now) / span, draws.bend)[0]
    sudden = abs(last - np.median(draws.level + since)) > _SUDDEN * max(deviation, scatter)
    if not (sudden or (stated is not None and last <= 0)):
        return draws
    errors = deviation * random.standard_normal(DRAWS // 2)
    return draws._replace(level=last - since + np.r_[errors, -errors])


def _bend_prior() -> np.ndarray:
    """Half for a straight line, a little for levelling off, and the rest for wear that speeds up."""
    prior = np.exp(np.where(_BENDS > 0, -_BENDS / 1.5, _BENDS / 0.4))
    prior[_BENDS == 0] = prior.sum()
    return prior


def _paths(draws: _Draws, random: np.random.Generator) -> np.ndarray:
    """Future margins, by time and draw."""
    paths = draws.level + draws.change * _curves(_FUTURE, draws.bend)
    gaps = np.diff(_FUTURE)[:, None]
    walk = (np.sqrt(gaps) * random.standard_normal((len(gaps), DRAWS))).cumsum(axis=0)
    paths[1:] += draws.walk * walk + draws.turn * (gaps * walk).cumsum(axis=0)
    return paths


def _crossings(paths: np.ndarray) -> np.ndarray:
    """When each future first reaches zero."""
    after, draw = (paths <= 0).argmax(axis=0), np.arange(paths.shape[1])
    before = np.maximum(after - 1, 0)
    above, below = paths[before, draw], paths[after, draw]
    share = above / np.where(after > 0, above - below, 1.0)
    return np.where(below <= 0, _FUTURE[before] + share * (_FUTURE[after] - _FUTURE[before]), np.inf)
