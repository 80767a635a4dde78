"""Looking back over a run: the backward pass that the smoother and the tuning of noise share.

It is Bryson and Frazier's form, which inverts no covariance. With the adjoint ``r`` and its covariance
``N`` after a sample, the smoothed state is ``mean + P r``, and its covariance ``P - P N P``.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lumen_id.estimators._filter._filter import Filter
from lumen_id.estimators._filter._kernels import observation, transition

_CHUNK = 1000  # samples whose matrices are held at a time


@dataclass(frozen=True)
class Linearised:
    """One sample's update, and the ``transition`` from it to the next."""

    whitener: np.ndarray
    observation: np.ndarray  # whitened
    gain: np.ndarray
    whitened: np.ndarray
    transition: np.ndarray

    @classmethod
    def of(cls, tracker: Filter) -> "Linearised":
        core = tracker.core
        size, m = len(core.mean), len(core.readings)
        matrix = np.eye(len(core.padded_covariance))
        observation(core.handle, core.direct, matrix, core.cross)
        transition(core.handle, core.forward, matrix, core.moved)
        whitener, gain = core.whitener[:, :m].copy(), core.gain[:, :size].copy()
        return cls(
            whitener, whitener @ core.cross[:m, :size], gain, core.whitened.copy(), matrix[:size, :size]
        )


def smooth_health(
    tracker: Filter, commands: np.ndarray, readings: np.ndarray, openings: Mapping[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The factors and their standard deviations, given the whole run.

    ``tracker`` must not look for jumps. ``openings`` adds variance to the factors at some samples.
    """
    size, p = len(tracker.core.mean), tracker.core.n_factors

    def advance(moving: Filter, first: int) -> Iterator[int]:
        for k in range(first, min(first + _CHUNK, len(commands))):
            usual = moving.core.walk[:p].copy()
            moving.core.walk[:p] += openings.get(k, 0.0)
            moving.step(commands[k], readings[k])
            moving.core.walk[:p] = usual
            yield k

    tracker.reset()
    starts = range(0, len(commands), _CHUNK)
    checkpoints = [tracker]
    for first in starts[:-1]:
        checkpoints.append(copy.deepcopy(checkpoints[-1], {id(tracker.model): tracker.model}))
        for _ in advance(checkpoints[-1], first):
            pass

    health, variance = np.empty((2, len(commands), p))
    adjoint, spread = np.zeros(size), np.zeros((size, size))
    for first in reversed(starts):
        moving = checkpoints.pop()
        core = moving.core
        chunk = [
            (k, Linearised.of(moving), core.mean[:p].copy(), core.covariance[:p].copy())
            for k in advance(moving, first)
        ]
        for k, sample, mean, rows in reversed(chunk):
            adjoint, spread = sample.transition.T @ adjoint, sample.transition.T @ spread @ sample.transition
            health[k] = mean + rows @ adjoint
            variance[k] = rows.diagonal() - np.sum(rows @ spread * rows, axis=1)
            kept = np.eye(size) - sample.gain.T @ sample.observation
            adjoint = kept.T @ adjoint + sample.observation.T @ sample.whitened
            spread = kept.T @ spread @ kept + sample.observation.T @ sample.observation
    return health, np.sqrt(np.maximum(variance, 0.0))
