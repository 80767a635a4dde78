"""Noise levels by maximum likelihood.

One backward pass gives the likelihood's slope for every variance at once, as the difference of what the data
show and what the present levels expect. Each level is multiplied by their ratio until the two agree. The
expectation comes from passing white noise backward beside the innovations.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lumen_id._compiled import entry_point
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Data, cut_idle, drop_outliers, read
from lumen_id.estimators._filter._ekf import deviance
from lumen_id.estimators._filter._filter import Filter, with_factors
from lumen_id.estimators._filter._generic import position_sensors
from lumen_id.estimators._filter._noise import VALVE_MOTION, Noise, default_noise
from lumen_id.estimators._filter._reconfigurable import ReconfigurableFilter
from lumen_id.estimators._filter._smoother import FilteredSample, Series, backwards
from lumen_id.estimators._tracking._reuse import PerThread
from lumen_id.estimators._tracking._screening import drop_glitches
from lumen_id.estimators._tracking._signals import logged_signals
from lumen_id.models import Model
from lumen_id.models.internal import as_model, held, prototypes

_ROUNDS = 12
_PROBES = 4  # white sequences from which the expectation is estimated (Hutchinson's estimator)
_PIECE, _SAMPLES = 600, 9000  # the most samples in one pass, and in all
_DECAY_ROUNDS, _DECAY_POWERS = (2, 5, 8), (1, 0.2, 4)  # when to try these multiples of the offsets' decay
_PRIOR = 2.0  # pseudo-observations that hold a level which the data say little about
_STEP = 4.0  # the largest factor by which a round changes a level


class _Moments(NamedTuple):
    """Sums of squared adjoints: by term of the process noise, by term of the sensors' noise, and at the start."""

    process: np.ndarray
    sensor: np.ndarray
    start: np.ndarray


@one_thread()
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
    cleaned = drop_glitches(model, list(cut_idle(runs, *channels)), outliers)
    series = [logged_signals(model, run) for run in cleaned]
    tracked, positions = with_factors(model, factors), list(position_sensors(model.ports).values())
    return tune_on_series(tracked, series, "none" if factors == "none" else "auto", positions, workers)


def tune_on_series(
    model: Model,
    series: Sequence[Series],
    factors: str,
    position_names: list[str],
    workers: Workers | None,
    pace: int = 1,
) -> Noise:
    """`tune_noise` on pairs of commands and readings. ``model`` already has its factors, which are `Noise.paced`."""
    pieces = [(u[k : k + _PIECE], y[k : k + _PIECE]) for u, y in series for k in range(0, len(u), _PIECE)]
    wanted = max(1, round(len(pieces) * min(1, _SAMPLES / sum(len(u) for u, _ in pieces))))
    pieces = [pieces[index] for index in np.linspace(0, len(pieces) - 1, wanted).round().astype(int)]
    log.info(f"Tuning the filter's noise on {sum(len(u) for u, _ in pieces)} samples")
    noise, workers = _opening_guess(model, series).paced(pace), as_workers(workers)
    positions = np.isin(model.ports.outputs.names, position_names)
    make = partial(ReconfigurableFilter, model, factors=factors, jumps=False, glitches=False)
    for number in range(_ROUNDS):
        if number in _DECAY_ROUNDS:
            options = [replace(noise, offset_decay=noise.offset_decay**power) for power in _DECAY_POWERS]
            noise = min(options, key=lambda option: _deviance(make(noise=option), pieces))
        parts = workers.map(partial(_moments, PerThread(partial(make, noise=noise))), list(enumerate(pieces)))
        sides = (map(sum, zip(*side, strict=True)) for side in zip(*parts, strict=True))  # shown, expected
        noise = _improved(noise, *map(_Moments._make, sides))
    # A valve's rare long moves are predicted far worse than its usual ones.
    return replace(noise, sensor_motion=np.maximum(noise.sensor_motion, 0.5 * VALVE_MOTION * positions))


def free_run(model: Model, commands: np.ndarray) -> np.ndarray:
    """The model's outputs, with each missing command held."""
    return model.simulate(held(commands))


def _opening_guess(model: Model, series: Sequence[Series]) -> Noise:
    """The default levels, with a start for the term that they leave at zero."""
    noise, outputs = default_noise(model), model.ports.outputs
    if not noise.familiar.size:  # the model does not say what it was fitted on
        predicted = np.concatenate([free_run(model, commands) for commands, _ in series])
        predicted = predicted[np.isfinite(predicted).all(axis=1)]
        noise = replace(noise, familiar=prototypes(predicted, outputs.array("scale")))
    size = outputs.array("nominal") ** 2 + outputs.array("scale") ** 2
    return replace(noise, sensor=noise.sensor / 2, sensor_relative=np.diag(noise.sensor) / 2 / size)


def _deviance(tracker: Filter, pieces: Sequence[Series]) -> float:
    of_sample, total = entry_point(deviance, tracker.ekf), 0.0
    for piece in pieces:
        tracker.reset()
        for commands, readings in zip(*piece, strict=True):
            tracker.step(commands, readings)
            total += of_sample(tracker.ekf)
    return total


def _moments(own: PerThread[ReconfigurableFilter], task: tuple[int, Series]) -> list[_Moments]:
    """What a piece shows, and what the present levels expect."""
    (seed, (commands, readings)), ekf = task, own().ekf
    # The first column is that of the innovations, and the others are probes.
    whitened = np.random.default_rng(seed).standard_normal((*readings.shape, 1 + _PROBES)) / np.sqrt(_PROBES)
    adjoints, samples = np.zeros((len(readings) + 1, len(ekf.scale), 1 + _PROBES)), deque[FilteredSample]()
    for sample in backwards(own(), (commands, readings), {}):
        k = sample.index
        whitened[k, :, 0] = sample.whitened
        adjoints[k], whitened[k] = sample.back(adjoints[k + 1], whitened[k])
        samples.appendleft(sample)
    process_weights = np.array([sample.process_weights for sample in samples])[1:].T
    sensor_weights = np.array([sample.sensor_weights for sample in samples])
    sensors = np.array([sample.whitener.T for sample in samples]) @ whitened
    noisy, first = adjoints[1:-1, ekf.n_factors : ekf.rates], adjoints[0, ekf.offsets : ekf.rates]
    return [
        _Moments(
            np.tensordot(process_weights, noisy[..., columns] @ noisy[..., columns].mT, 1),
            np.einsum("kwj,kj->wj", sensor_weights, np.sum(sensors[..., columns] ** 2, axis=2)),
            np.sum(first[:, columns] ** 2, axis=1),
        )
        for columns in (slice(1), slice(1, None))
    ]


def _improved(noise: Noise, shown: _Moments, expected: _Moments) -> Noise:
    def ratio(levels: np.ndarray, shown: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return np.clip((levels * shown + _PRIOR) / (levels * expected + _PRIOR), 1 / _STEP, _STEP)

    process, *per_move = map(_rescaled, [noise.process, *noise.stirred], shown.process, expected.process)
    levels = np.array([np.diag(noise.sensor), noise.sensor_relative, noise.sensor_motion])
    white, relative, motion = levels * ratio(levels, shown.sensor, expected.sensor)
    widening = np.maximum(ratio(np.diag(noise.offset_start), shown.start, expected.start), 1.0) ** 0.5
    return replace(
        noise,
        process=process,
        stirred=np.reshape(per_move, noise.stirred.shape),
        sensor=np.diag(white),
        sensor_relative=relative,
        sensor_motion=motion,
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
    turned = root @ vectors * np.sqrt(np.clip(values, 1 / _STEP, _STEP))
    return turned @ turned.T
