"""Noise levels by maximum likelihood.

One backward pass gives the likelihood's slope for every variance at once, as the difference of what the data
show and what the present levels expect. Each level is multiplied by their ratio until the two agree. The
expectation comes from passing white noise backward beside the innovations.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Data, cut_idle, drop_outliers, read
from lumen_id.estimators._filter._filter import Filter, with_factors
from lumen_id.estimators._filter._generic import position_sensors
from lumen_id.estimators._filter._noise import VALVE_MOTION, Noise, default_noise
from lumen_id.estimators._filter._smoother import Linearised
from lumen_id.estimators._tracking._reuse import PerThread
from lumen_id.estimators._tracking._screening import drop_glitches
from lumen_id.estimators._tracking._signals import logged_signals
from lumen_id.models import Model
from lumen_id.models.internal import as_model, prototypes

Series = tuple[np.ndarray, np.ndarray]  # commands and readings, with NaN where missing

_ROUNDS, _PROBES, _PIECE, _SAMPLES = 12, 4, 600, 9000
_DECAY_ROUNDS = (2, 5, 8)
_PRIOR = 2.0  # pseudo-observations that hold a level which the data say little about


def tune_noise(
    model: Model | PathLike, data: Data, *, factors: str = "auto", workers: Workers | None = None
) -> Noise:
    """The noise levels under which healthy runs are most likely, for ``Filter(model, factors=factors)``.

    This also learns how much worse the model is while commands move. How fast health may change is kept.
    Bad samples are left out and long idling is thinned, as in `fit`.
    """
    model = as_model(model)
    channels = model.ports.commands.names, model.ports.outputs.names
    runs, outliers = drop_outliers(read(data), *channels)
    series = [
        logged_signals(model, run) for run in drop_glitches(model, list(cut_idle(runs, *channels)), outliers)
    ]
    return tune_on_series(
        with_factors(model, factors),
        series,
        "none" if factors == "none" else "auto",
        list(position_sensors(model.ports).values()),
        workers,
    )


def tune_on_series(
    model: Model, series: Sequence[Series], factors: str, position_names: list[str], workers: Workers | None
) -> Noise:
    """`tune_noise` on pairs of commands and readings. ``model`` already has its factors."""
    pieces = [(u[k : k + _PIECE], y[k : k + _PIECE]) for u, y in series for k in range(0, len(u), _PIECE)]
    wanted = max(1, round(len(pieces) * min(1, _SAMPLES / sum(len(u) for u, _ in pieces))))
    pieces = [pieces[index] for index in np.linspace(0, len(pieces) - 1, wanted).round().astype(int)]
    log.info(f"Tuning the filter's noise on {sum(len(u) for u, _ in pieces)} samples")
    noise, workers = _opening_guess(model, series), as_workers(workers)
    positions = np.isin(model.ports.outputs.names, position_names)
    for number in range(_ROUNDS):
        if number in _DECAY_ROUNDS:
            options = [replace(noise, offset_decay=noise.offset_decay**power) for power in (1, 0.2, 4)]
            noise = max(options, key=lambda option: _likelihood(model, option, factors, pieces))
        own = PerThread(partial(Filter, model, factors=factors, noise=noise, jumps=False, glitches=False))
        sums = list(workers.map(partial(_moments, own), list(enumerate(pieces))))
        noise = _improved(noise, *(np.sum(parts, axis=0) for parts in zip(*sums, strict=True)))
    # A valve's rare long moves are predicted far worse than its usual ones.
    return replace(noise, sensor_motion=np.maximum(noise.sensor_motion, 0.5 * VALVE_MOTION * positions))


def free_run(model: Model, commands: np.ndarray) -> np.ndarray:
    """The model's outputs, with each missing command held."""
    return model.simulate(pd.DataFrame(commands).ffill().bfill().to_numpy(np.float64, copy=True))


def _opening_guess(model: Model, series: Sequence[Series]) -> Noise:
    """The default levels, with a start for the term that they leave at zero."""
    noise, outputs = default_noise(model), model.ports.outputs
    if not noise.familiar.size:  # the model does not say what it was fitted on
        predicted = np.concatenate([free_run(model, commands) for commands, _ in series])
        predicted = predicted[np.isfinite(predicted).all(axis=1)]
        noise = replace(noise, familiar=prototypes(predicted, outputs.array("scale")))
    size = outputs.array("nominal") ** 2 + outputs.array("scale") ** 2
    return replace(
        noise,
        sensor=noise.sensor / 2,
        sensor_relative=np.diag(noise.sensor) / 2 / size,
    )


def _likelihood(model: Model, noise: Noise, factors: str, pieces: Sequence[Series]) -> float:
    tracker, total = Filter(model, factors=factors, noise=noise, jumps=False, glitches=False), 0.0
    core = tracker.core
    for commands, readings in pieces:
        tracker.reset()
        diagonals = np.empty(readings.shape)
        for k in range(len(readings)):
            tracker.step(commands[k], readings[k])
            diagonals[k] = core.whitener.diagonal()
            total -= core.whitened @ core.whitened / 2
        total += np.log(diagonals[diagonals > 0]).sum()
    return total


def _moments(own: PerThread[Filter], task: tuple[int, Series]) -> tuple[np.ndarray, ...]:
    """Shown and expected sums for the process, sensor and starting levels, stacked in that order."""
    seed, (commands, readings) = task
    tracker = own()
    tracker.reset()
    core, count, m = tracker.core, *readings.shape
    samples, stir, weights = [], np.empty((count, core.stir.size)), np.ones((count, 3, m))
    for k in range(count):
        tracker.step(commands[k], readings[k])
        samples.append(Linearised.of(tracker))
        stir[k], weights[k, 1], weights[k, 2] = core.stir, core.outputs**2, core.unrest
    innovations = np.random.default_rng(seed).standard_normal((count, m, 1 + _PROBES)) / np.sqrt(_PROBES)
    innovations[:, :, 0] = [sample.whitened for sample in samples]
    adjoints, adjoint = (
        np.empty((count, len(core.mean), 1 + _PROBES)),
        np.zeros((len(core.mean), 1 + _PROBES)),
    )
    for k in reversed(range(count)):
        sample = samples[k]
        adjoint = sample.transition.T @ adjoint
        innovations[k] -= sample.gain @ adjoint
        adjoints[k] = adjoint = adjoint + sample.observation.T @ innovations[k]
    sensors = np.array([sample.whitener.T for sample in samples]) @ innovations
    noisy = adjoints[1:, core.n_factors : core.rates]
    halves = (slice(0, 1), slice(1, None))
    process = [np.tensordot(stir[1:].T, noisy[..., h] @ noisy[..., h].transpose(0, 2, 1), 1) for h in halves]
    sensor = [np.einsum("kwj,kj->wj", weights, np.sum(sensors[..., h] ** 2, axis=2)) for h in halves]
    start = [np.sum(adjoints[0, core.offsets : core.rates, h] ** 2, axis=1) for h in halves]
    return np.array(process), np.array(sensor), np.array(start)


def _improved(noise: Noise, process: np.ndarray, sensor: np.ndarray, start: np.ndarray) -> Noise:
    def ratio(levels: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return np.clip((levels * sums[0] + _PRIOR) / (levels * sums[1] + _PRIOR), 0.25, 4.0)

    matrices = [_rescaled(matrix, *process[:, i]) for i, matrix in enumerate([noise.process, *noise.stirred])]
    white = np.array([np.diag(noise.sensor), noise.sensor_relative, noise.sensor_motion])
    white *= ratio(white, sensor)
    widening = np.maximum(ratio(np.diag(noise.offset_start), start), 1.0) ** 0.5
    return replace(
        noise,
        process=matrices[0],
        stirred=np.reshape(matrices[1:], noise.stirred.shape),
        sensor=np.diag(white[0]),
        sensor_relative=white[1],
        sensor_motion=white[2],
        offset_start=noise.offset_start * np.outer(widening, widening),
    )


def _rescaled(covariance: np.ndarray, shown: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The matrix form of multiplying a level by shown over expected."""
    scale = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    root = scale[:, None] * vectors * np.sqrt(np.maximum(values, 1e-8))
    shown, expected = (root.T @ sums @ root + _PRIOR * np.eye(len(root)) for sums in (shown, expected))
    values, vectors = np.linalg.eigh(expected)
    inverse_root = vectors / np.sqrt(values) @ vectors.T
    values, vectors = np.linalg.eigh(inverse_root @ shown @ inverse_root)
    turned = root @ vectors * np.sqrt(np.clip(values, 0.25, 4.0))
    return turned @ turned.T
