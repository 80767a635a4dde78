"""The candidates for a diagnoser: how each is proposed, trained, and scored on held-out healthy data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from lumen_id._workers import Workers
from lumen_id.diagnosis._diagnoser._design import tracked_model
from lumen_id.diagnosis._diagnoser._fault_kinds import KINDS
from lumen_id.diagnosis._diagnoser._hypotheses import list_candidates
from lumen_id.diagnosis._diagnoser._limits import Limits
from lumen_id.diagnosis._diagnoser._valves import Pairings, Valve, find_valves
from lumen_id.diagnosis._monitor._monitor import Monitor
from lumen_id.diagnosis._monitor._tests._table import TESTS
from lumen_id.diagnosis._offline._diagnose import trace_runs
from lumen_id.diagnosis._offline._diagnoser import Diagnoser
from lumen_id.diagnosis._training._autoregression import fit_autoregression
from lumen_id.diagnosis._training._calibration import Trial, healthy_statistics
from lumen_id.diagnosis._training._residuals import PENALTY, describe_healthy
from lumen_id.diagnosis._training._selection import HealthyData, split_folds
from lumen_id.estimators import Noise
from lumen_id.estimators.internal import HORIZON, Series, logged_signals, tune_on_series
from lumen_id.models import Model

_PARTS = 3  # of the data, of which a slow fit holds out the last
_FOLDS = 5  # which a quick fit holds out in turn
# The residuals' covariance comes from about this many samples, in so many windows of at least this length.
_RESIDUAL_SAMPLES, _MOST_WINDOWS, _SHORTEST_WINDOW = 10_000, 33, 600


@dataclass(frozen=True)
class Method:
    """How a plant's diagnoser is made."""

    model: Model  # a first one, whose filter finds the glitches that the signals alone do not show
    noise: Noise | None
    trials: Callable[[list[xr.Dataset]], Iterator[Trial]]  # from stretches without those, the best first


def choose_method(
    data: HealthyData, model: Model | None, valves: Pairings | None, seed: int, workers: Workers | None
) -> Method:
    """The one place where a plant without inputs is treated differently."""
    if model is None and not data.inputs:
        model, noise = fit_autoregression(data.stretches, data.outputs)
        find_valves(model.ports, valves)  # refuses any
        return Method(model, noise, partial(_cross_validated, data.outputs, workers))
    if model is None:
        from lumen_id.fitting import fit

        training, _ = split_folds(data.stretches, _PARTS)[-1]
        model = fit(
            training, inputs=data.inputs, outputs=data.outputs, keep_idle=True, seed=seed, workers=workers
        )
    return Method(model, None, partial(_held_out_once, model, find_valves(model.ports, valves), workers))


def _held_out_once(
    model: Model, valves: tuple[Valve, ...], workers: Workers | None, stretches: list[xr.Dataset]
) -> Iterator[Trial]:
    """Tune the filter, and rank open-loop predictors with and without restarts by their residuals."""
    fitted, held_out = (signals(model, part) for part in split_folds(stretches, _PARTS)[-1])
    tracked, positions = tracked_model(model, valves), [valve.position for valve in valves if valve.position]
    noise = tune_on_series(tracked, fitted, "health" if tracked.ports.health else "none", positions, workers)
    blank = _never_alarming(model, valves, noise, held_out)
    ranked = [_with_residuals(blank, fitted + held_out, restarts, workers) for restarts in (True, False)]
    for diagnoser, _ in sorted(ranked, key=lambda pair: pair[1]):
        yield Trial(diagnoser, *(healthy_statistics(diagnoser, part, workers) for part in (fitted, held_out)))


def _cross_validated(
    outputs: list[str], workers: Workers | None, stretches: list[xr.Dataset]
) -> Iterator[Trial]:
    """An autoregression is quick to fit, so each part is held out in turn, and then all are used."""
    folds = split_folds(stretches, _FOLDS)

    def train(parts: list[xr.Dataset]) -> Diagnoser:
        model, noise = fit_autoregression(parts, outputs)
        blank = _never_alarming(model, (), noise, signals(model, folds[0][1]))
        return _with_residuals(blank, signals(model, parts), True, workers)[0]

    def score(training: list[xr.Dataset], held_out: list[xr.Dataset]) -> np.ndarray:
        return healthy_statistics(diagnoser := train(training), signals(diagnoser.model, held_out), workers)

    statistics = np.concatenate([score(*fold) for fold in folds])
    yield Trial(train(stretches), statistics[:0], statistics)


def signals(model: Model, stretches: list[xr.Dataset]) -> list[Series]:
    return [logged_signals(model, stretch) for stretch in stretches]


def _never_alarming(
    model: Model, valves: tuple[Valve, ...], noise: Noise, held_out: list[Series]
) -> Diagnoser:
    """Its evidence accumulates only for as long as the ``held_out`` data can calibrate it."""
    ports = tracked_model(model, valves).ports
    scale = ports.outputs.array("scale")
    limits = Limits(
        tests=dict.fromkeys(TESTS, np.inf),
        hypotheses=np.full(len(list_candidates(ports, valves, list(KINDS))), np.inf),
        streaks=np.full((2, len(scale)), np.inf),
        residual_covariance=np.diag(scale**2),
        distance=0.0,
        horizon=min(HORIZON, max(len(readings) for _, readings in held_out) // 2),
        origins=np.zeros(len(scale)),
        bends=np.zeros(len(scale)),
        distance_covariance=np.diag(scale**2),
        restarts=True,
        ages=True,
    )
    return Diagnoser(model=model, valves=valves, noise=noise, limits=limits)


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
