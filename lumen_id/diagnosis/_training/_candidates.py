"""The candidates for a diagnoser's filter: how each is proposed, trained, and scored on held-out healthy data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id._workers import Workers
from lumen_id.datasets.internal import HELD_OUT, Span, Split
from lumen_id.diagnosis._diagnoser._design import tracked_model
from lumen_id.diagnosis._diagnoser._fault_kinds import KINDS
from lumen_id.diagnosis._diagnoser._hypotheses import list_candidates
from lumen_id.diagnosis._diagnoser._limits import Limits
from lumen_id.diagnosis._diagnoser._valves import Pairings, Valve, find_valves
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._monitor._tests._table import TESTS
from lumen_id.diagnosis._offline._diagnose import trace_runs
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.diagnosis._race._cross_fit import splits
from lumen_id.diagnosis._training._autoregression import fit_autoregression
from lumen_id.diagnosis._training._calibration import Trial, healthy_statistics
from lumen_id.diagnosis._training._residuals import PENALTY, describe_healthy
from lumen_id.diagnosis._training._selection import SHORTEST
from lumen_id.estimators import Noise
from lumen_id.estimators.internal import HORIZON, Series, logged_signals, tune_on_series
from lumen_id.models import Model

_FOLDS = 3
# The residuals' covariance comes from about this many samples, in so many windows of at least this length.
_RESIDUAL_SAMPLES, _MOST_WINDOWS, _SHORTEST_WINDOW = 10_000, 33, 600


@dataclass(frozen=True)
class Method:
    """How the filter of a plant's diagnoser is made."""

    inputs: list[str]
    outputs: list[str]
    conditions: tuple[str, ...]
    valves: Pairings | None
    pace: int
    seed: int
    workers: Workers | None

    def identify(self, stretches: list[xr.Dataset], *, quick: bool) -> tuple[Model, Noise | None]:
        """A model, with its noise if that needs no tuning. Without inputs it is an autoregression."""
        if not self.inputs:
            return fit_autoregression(stretches, self.outputs)
        from lumen_id.fitting import fit

        options: dict[str, Any] = {
            "effort": "quick" if quick else "normal",
            "keep_idle": True,
            "auxiliary": [],
            "seed": self.seed,
            "workers": self.workers,
        }
        fitting = partial(fit, stretches, inputs=self.inputs, outputs=self.outputs, **options)
        try:
            return fitting(), None
        except LumenError:  # a drifting sensor may seem to have a dead time that leaves short runs no samples
            return fitting(delays=dict.fromkeys([*self.inputs, *self.outputs], 0.0)), None

    def trials(self, model: Model, noise: Noise | None, stretches: list[xr.Dataset]) -> Iterator[Trial]:
        """Tune the filter on a part, and rank open-loop predictors with and without restarts, the best first."""
        split, series = _splits(stretches)[-1], signals(model, stretches)
        blank = self._tuned(model, noise, _cut(stretches, split.training), _horizon(stretches, self.pace))
        ranked = [_with_residuals(blank, series, restarts, self.workers) for restarts in (True, False)]
        held = [part == HELD_OUT for part in split.parts()]
        for diagnoser, _ in sorted(ranked, key=lambda pair: pair[1]):
            yield Trial(diagnoser, *healthy_statistics(diagnoser, series, self.workers), held)

    def cross_fitted(self, trial: Trial, stretches: list[xr.Dataset]) -> Iterator[Trial]:
        """``trial`` with the statistics of one more fold each time from a model that was fitted without it.

        Those fits are quick ones. They are no better than the final model, so the limits err on the wide side.
        """
        limits = trial.diagnoser.limits
        tables = [[own.copy() for own in part] for part in (trial.statistics, trial.residuals, trial.free)]
        for number, split in enumerate(_splits(stretches), 1):
            log.info(f"Fitting again without part {number} of {_FOLDS}, to calibrate on that")
            training = _cut(stretches, split.training)
            with _quietly():
                blank = self._tuned(*self.identify(training, quick=True), training, limits.horizon)
            fold, _ = _with_residuals(blank, signals(blank.model, training), limits.restarts, self.workers)
            unseen = signals(
                blank.model, [stretches[run].isel(time=slice(rows.stop)) for run, rows in split.held_out]
            )
            for table, found in zip(tables, healthy_statistics(fold, unseen, self.workers), strict=True):
                for (run, rows), own in zip(split.held_out, found, strict=True):
                    table[run][rows] = own[rows]
            statistics, residuals, free = tables
            yield Trial(
                trial.diagnoser, statistics, residuals, free, [np.ones(len(own), bool) for own in free]
            )

    def _tuned(
        self, model: Model, noise: Noise | None, training: list[xr.Dataset], horizon: int
    ) -> Diagnoser:
        valves = find_valves(model.ports, self.valves)
        if noise is None:
            tracked, positions = tracked_model(model, valves), [v.position for v in valves if v.position]
            factors = "health" if tracked.ports.health else "none"
            noise = tune_on_series(
                tracked, signals(model, training), factors, positions, self.workers, self.pace
            )
        return _never_alarming(model, valves, self.conditions, noise, horizon, self.pace)


@contextmanager
def _quietly() -> Iterator[None]:
    """A fold's model is thrown away, so what its fit has to say is of no use."""
    log.addFilter(silence := lambda _: False)
    try:
        yield
    finally:
        log.removeFilter(silence)


def _splits(stretches: list[xr.Dataset]) -> list[Split]:
    return splits([s.sizes["time"] for s in stretches], [s.attrs["name"] for s in stretches], _FOLDS)


def _cut(stretches: list[xr.Dataset], spans: list[Span]) -> list[xr.Dataset]:
    return [stretches[run].isel(time=rows) for run, rows in spans if rows.stop - rows.start >= SHORTEST // 2]


def _horizon(stretches: list[xr.Dataset], pace: int) -> int:
    """Evidence accumulates only for as long as held-out data can calibrate it."""
    return min(
        HORIZON * pace, max(rows.stop - rows.start for _, rows in _splits(stretches)[-1].held_out) // 2
    )


def signals(model: Model, stretches: list[xr.Dataset]) -> list[Series]:
    return [logged_signals(model, stretch) for stretch in stretches]


def _never_alarming(
    model: Model,
    valves: tuple[Valve, ...],
    conditions: tuple[str, ...],
    noise: Noise,
    horizon: int,
    pace: int,
) -> Diagnoser:
    ports = tracked_model(model, valves).ports
    scale = ports.outputs.array("scale")
    limits = Limits(
        tests=dict.fromkeys(TESTS, np.inf),
        hypotheses=np.full(len(list_candidates(ports, valves, list(KINDS), conditions)), np.inf),
        streaks=np.full((2, len(scale)), np.inf),
        residual_covariance=np.diag(scale**2),
        distance=0.0,
        horizon=horizon,
        origins=np.zeros(len(scale)),
        bends=np.zeros(len(scale)),
        distance_covariance=np.diag(scale**2),
        restarts=True,
        ages=True,
        pace=pace,
    )
    return Diagnoser(model=model, valves=valves, noise=noise, limits=limits, conditions=conditions)


def _with_residuals(
    blank: Diagnoser, series: list[Series], restarts: bool, workers: Workers | None
) -> tuple[Diagnoser, float]:
    """``blank`` with the statistics of its open-loop residuals on ``series``, and their penalised cost."""
    diagnoser = replace(blank, limits=replace(blank.limits, restarts=restarts))
    length = max(_RESIDUAL_SAMPLES // len(series), _SHORTEST_WINDOW)
    chosen = np.unique(np.linspace(0, len(series) - 1, _MOST_WINDOWS).round().astype(int))
    runs = trace_runs(diagnoser, _open_loop, [_most_excited(series[i], length) for i in chosen], workers)
    (readings, expected), scale = np.hstack(list(runs)), blank.model.ports.outputs.array("scale")
    limits, cost = describe_healthy(diagnoser.limits, readings, expected, scale)
    return replace(diagnoser, limits=limits), cost + PENALTY * (not restarts)


def _open_loop(monitor: Monitor, _: object) -> tuple[np.ndarray, ...]:
    return monitor.pipeline.residuals.readings, monitor.pipeline.residuals.predictor.expected


def _most_excited(series: Series, length: int) -> Series:
    """The window of this length in which the commands travel furthest, or the first."""
    commands, readings = series
    if len(readings) <= length:
        return series
    moves = np.nan_to_num(np.abs(np.diff(commands, axis=0, prepend=commands[:1])))
    travel = (moves / np.maximum(moves.sum(axis=0), np.finfo(float).tiny)).sum(axis=1).cumsum()
    # The window is taken so that the moves fall after its first tenth, in which the filter starts.
    first = int((travel[length - 1 :] - travel[length // 10 :][: len(travel) - length + 1]).argmax())
    return commands[first : first + length], readings[first : first + length]
