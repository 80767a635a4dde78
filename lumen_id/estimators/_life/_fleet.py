"""Remaining life from what a fleet of like units has shown."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, name_list
from lumen_id._errors import LumenError
from lumen_id._files import PathLike, load_arrays, reading, save_arrays
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id.datasets import Data, channel_matrix, channel_name, channels_with_role, describe, read
from lumen_id.estimators._life._remaining import DRAWS, Limits, RemainingLife, as_limits, margin, one_history
from lumen_id.estimators._life._shape import Evidence, Reduction, Shape, fit_reduction, fit_shape

FLEET_FORMAT = 1
_FEWEST_UNITS = 4
_TRUSTS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.3, 0.2, 0.12, 0.07, 0.04, 0.02, 0.01)
_CUTS = np.array([0.35, 0.55, 0.75, 0.9])


@dataclass(frozen=True)
class Fleet:
    """The shape of degradation and the spread of lives that `fit_fleet` learned.

    Attributes:
        channels, units: What a history must hold.
        limits: The values that end a life. Empty if the histories ended in failure.
        clock: ``seconds`` or ``firings`` for histories that `health_history` made, and otherwise empty.
        trust: The weight, at most 1, that made held-out units' predictions best. It is low where units differ
            in ways that the fleet is too small to show.
    """

    channels: list[str]
    units: list[str]
    limits: dict[str, float]
    clock: str
    trust: float
    reduction: Reduction = field(repr=False)
    shape: Shape = field(repr=False)

    @property
    def lives(self) -> np.ndarray:
        """Each unit's life; for a unit still in service, one draw of it."""
        return np.exp(self.shape.log_lives)

    def remaining_life(self, history: Data) -> RemainingLife:
        """How much longer a unit lasts. Its ``time`` must count from new, on the fleet's clock."""
        run = one_history(history)
        _check_clock(run, self.clock)
        ages, values = _series(run, self.channels, self.units)
        now = float(ages[-1])
        if _end(run, self.limits) is not None:
            return RemainingLife(now, np.zeros(DRAWS))
        candidates = self.shape.candidates(self.reduction.evidence(ages, values))
        lives, cumulative = self.shape.posterior(*candidates, self.trust)
        return RemainingLife(now, np.interp((np.arange(DRAWS) + 0.5) / DRAWS, cumulative, lives) - now)

    def save(self, path: PathLike) -> None:
        """Write a fleet file, atomically."""
        header = {name: value for name, value in vars(self).items() if name not in ("reduction", "shape")}
        save_arrays(path, "fleet", FLEET_FORMAT, header, vars(self.reduction) | vars(self.shape))


def load_fleet(path: PathLike) -> Fleet:
    """Open what `Fleet.save` wrote."""
    header, arrays = load_arrays(path, "fleet", FLEET_FORMAT)
    with reading(path, "fleet"):
        reduction = Reduction(*(arrays[part.name] for part in fields(Reduction)))
        return Fleet(**header, reduction=reduction, shape=Shape(*(arrays[p.name] for p in fields(Shape))))


@one_thread()
def fit_fleet(
    histories: Data,
    *,
    channels: str | Sequence[str] | None = None,
    limits: Limits | None = None,
    in_service: str | Collection[str] = (),
    seed: int = 0,
) -> Fleet:
    """Learn how units degrade and how long they last.

    Args:
        histories: A run per unit, whose ``time`` is the unit's age since new.
        channels: What shows the wear: health factors, or sensors read at one operating point. The default is
            the limited factors, or without limits every sensor. Constant channels are left out.
        limits: The value of each factor at which life ends. A unit that has reached none is in service.
            Without limits, each history ends in failure.
        in_service: The names of histories that end before failure, when there are no limits.
        seed: For the lives that are drawn for units in service.
    """
    runs, worn = list(read(histories)), as_limits(limits)
    in_service, seed = name_list(in_service), as_seed(seed)
    if unknown := set(in_service) - {run.attrs.get("name") for run in runs}:
        raise LumenError(f"No history is called {', '.join(sorted(unknown))}. Check in_service.")
    ends = [_end(run, worn) if worn else _last_age(run, in_service) for run in runs]
    if (ended := len(ends) - ends.count(None)) < _FEWEST_UNITS:
        raise LumenError(
            f"A fleet needs at least {_FEWEST_UNITS} units that reached the end of their life, and {ended} "
            f"of these {len(runs)} did. Add histories, or predict from the unit's own trend, without a fleet."
        )
    names, units = _choose_channels(runs, name_list(channels) or list(worn))
    clock, series = max(map(_clock, runs)), []
    for run, end in zip(runs, ends, strict=True):
        _check_clock(run, clock)
        ages, values = _series(run, names, units)
        alive = ages <= (np.inf if end is None else end)
        if end is not None and alive.sum() < 5:
            raise LumenError(
                f"There are {alive.sum()} samples before the end of life in {describe(run)}, and a fleet "
                "needs 5 from each unit. Leave it out, or record health more often."
            )
        series.append((ages[alive], values[alive]))

    reduction = fit_reduction(series)
    evidence = [reduction.evidence(*unit) for unit in series]
    failed = np.flatnonzero([end is not None for end in ends])
    lives = _complete_lives(evidence, np.array(ends, float), np.random.default_rng(seed))
    trust = _choose_trust(reduction, series, evidence, lives, failed)
    return Fleet(names, units, worn, clock, trust, reduction, fit_shape(evidence, lives))


def _series(run: xr.Dataset, names: list[str], units: list[str]) -> tuple[np.ndarray, np.ndarray]:
    ages, values = run["time"].values, channel_matrix(run, names, units)
    values[np.isinf(values)] = np.nan
    if np.isnan(values).all():
        raise LumenError(f"There are no values of {', '.join(names)} in {describe(run)}. Leave it out.")
    if ages[0] < 0 or ages[-1] <= 0:
        raise LumenError(
            f"The time of {describe(run)} runs from {ages[0]:g} to {ages[-1]:g}. It must count from new."
        )
    return ages, values


def _clock(run: xr.Dataset) -> str:
    """A history that went through a CSV file has no attributes, but its rows still show its clock."""
    if "clock" in run.attrs or "firing" not in run:
        return run.attrs.get("clock", "")
    counted = (np.diff(run["time"]) == 1).all() and len(set(run["firing"].values)) == run.sizes["time"]
    return "firings" if counted else "seconds"


def _check_clock(run: xr.Dataset, clock: str) -> None:
    if clock and _clock(run) not in ("", clock):
        raise LumenError(
            f"The age in {describe(run)} counts {_clock(run)}, but the fleet's counts {clock}. "
            "Make all histories with the same clock."
        )


def _last_age(run: xr.Dataset, in_service: Collection[str]) -> float | None:
    return None if run.attrs.get("name") in in_service else float(run["time"][-1])


def _end(run: xr.Dataset, limits: Mapping[str, float]) -> float | None:
    """When the first limit was reached: the step from healthy to worn that contradicts the fewest samples.

    So one noisy reading past the limit, followed by healthy ones, does not end a life.
    """
    ends = []
    for factor, limit in limits.items():
        distance = margin(run, factor, limit)
        step = np.r_[0, np.cumsum(np.where(distance.values > 0, 1, -1))].argmax()
        ends += distance.ages[step : step + 1].tolist()
    return min(ends, default=None)


def _choose_channels(runs: list[xr.Dataset], wanted: Sequence[str]) -> tuple[list[str], list[str]]:
    first = runs[0]
    sensors = [name for name in channels_with_role(first, "sensor") if not name.endswith("_std")]
    names = [channel_name(first, name) for name in wanted] or sensors
    units = [first[name].attrs.get("units", "") for name in names]
    rows = np.concatenate([_series(run, names, units)[1] for run in runs])
    varying = np.fmax.reduce(rows) > np.fmin.reduce(rows)
    if not varying.any():
        raise LumenError(f"None of {', '.join(names)} changes in these histories. Choose channels that wear.")
    if not varying.all():
        log.info(f"Left out, being constant or empty: {', '.join(np.array(names)[~varying])}.")
    return np.array(names)[varying].tolist(), np.array(units)[varying].tolist()


def _complete_lives(evidence: list[Evidence], ends: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw a life for each unit in service. Leaving those units out would keep only the short-lived."""
    lives, running = ends.copy(), np.flatnonzero(np.isnan(ends))
    for _ in range(6 if len(running) else 0):
        known = np.flatnonzero(np.isfinite(lives))
        shape = fit_shape([evidence[i] for i in known], lives[known])
        for i in running:
            grid, cumulative = shape.posterior(*shape.candidates(evidence[i]), 1.0)
            lives[i] = np.interp(random.random(), cumulative, grid)
    return lives


def _choose_trust(
    reduction: Reduction,
    series: list[tuple[np.ndarray, np.ndarray]],
    evidence: list[Evidence],
    lives: np.ndarray,
    failed: np.ndarray,
) -> float:
    """Predict held-out units from parts of their histories, and keep the trust with the best log score."""
    scores, folds = np.zeros(len(_TRUSTS)), min(len(failed), 8)
    for fold in range(folds):
        held = failed[fold::folds]
        rest = np.setdiff1d(np.arange(len(lives)), held)
        shape = fit_shape([evidence[i] for i in rest], lives[rest])
        for i in held[:15]:
            ages, values = series[i]
            for count in np.maximum((_CUTS * len(ages)).astype(int), 2):
                candidates = shape.candidates(reduction.evidence(ages[:count], values[:count]))
                # A life is known only to the nearest sample.
                around = lives[i] + np.array([-0.5, 0.5]) * (ages[-1] - ages[-2])
                for place, trust in enumerate(_TRUSTS):
                    low, high = np.interp(around, *shape.posterior(*candidates, trust))
                    scores[place] += np.log(high - low + 1e-9)
    return _TRUSTS[scores.argmax()]
