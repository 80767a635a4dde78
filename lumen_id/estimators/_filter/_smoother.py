"""The backward pass of the modified Bryson-Frazier smoother, which inverts no covariance.

With the adjoint ``r`` and its covariance ``N`` at the next sample, the smoothed state is ``mean + P F' r``, and
its covariance ``P - P F' N F P``. Smoothing the health and tuning the noise share the pass.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from lumen_id.estimators._filter._ekf import observation, transition
from lumen_id.estimators._filter._reconfigurable import ReconfigurableFilter
from lumen_id.estimators._filter._records import Ekf

_CHUNK = 1000  # samples whose matrices are held at a time

Series = tuple[np.ndarray, np.ndarray]  # commands and readings, with NaN where missing
Jumps = Mapping[int, np.ndarray]  # a variance to add to the factors, by sample


class FilteredSample:
    """A copy of one sample's measurement update, and of the ``transition`` from it to the next."""

    def __init__(self, ekf: Ekf, index: int) -> None:
        state, size, m, p = ekf.state, len(ekf.scale), ekf.n_sensors, ekf.n_factors
        matrix, seen = np.eye(len(state.covariance)), np.empty_like(state.cross_covariance)
        observation(ekf, state.direct, matrix, seen)
        transition(ekf, state.forward, matrix, np.empty_like(ekf.scratch.stored_rows))
        self.whitener, self.whitened = state.whitener[:, :m].copy(), state.whitened.copy()
        self.observation, self.transition = self.whitener @ seen[:m, :size], matrix[:size, :size]
        self.index, self.gain = index, state.gain[:, :size].copy()
        self.health, self.health_rows = state.mean[:p].copy(), ekf.covariance[:p].copy()
        # What multiplied each term of the process noise, and of the sensors' noise.
        self.process_weights = np.array([state.noise_level, *state.input_noise.tolist()])
        self.sensor_weights = np.array([np.ones(m), state.outputs**2, state.squared_rates])

    def back(self, adjoint: np.ndarray, whitened: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """This sample's adjoint and smoothed innovations, from the next one's adjoint. Both may have columns."""
        adjoint = self.transition.T @ adjoint
        smoothed = whitened - self.gain @ adjoint
        return adjoint + self.observation.T @ smoothed, smoothed


def backwards(tracker: ReconfigurableFilter, series: Series, jumps: Jumps) -> Iterator[FilteredSample]:
    """Filter a run, and give its samples from the last to the first. ``tracker`` must not look for jumps."""
    commands, readings = series

    def forwards(first: int) -> Iterator[int]:
        for k in range(first, min(first + _CHUNK, len(commands))):
            tracker.allow_jump(jumps.get(k, 0.0))
            tracker.step(commands[k], readings[k])
            yield k

    tracker.reset()
    starts, snapshots = range(0, len(commands), _CHUNK), [tracker.snapshot()]
    for first in starts[:-1]:
        list(forwards(first))
        snapshots.append(tracker.snapshot())
    for first in reversed(starts):
        tracker.restore(snapshots.pop())
        yield from reversed([FilteredSample(tracker.ekf, k) for k in forwards(first)])


def smooth_health(tracker: ReconfigurableFilter, series: Series, jumps: Jumps) -> tuple[np.ndarray, ...]:
    """The factors and their standard deviations, given the whole run."""
    health, variance = np.empty((2, min(map(len, series)), tracker.ekf.n_factors))
    adjoint, covariance = np.zeros_like(tracker.ekf.scale), np.zeros_like(tracker.ekf.covariance)
    for sample in backwards(tracker, series, jumps):
        rows = sample.health_rows @ sample.transition.T
        health[sample.index] = sample.health + rows @ adjoint
        variance[sample.index] = sample.health_rows.diagonal() - np.sum(rows @ covariance * rows, axis=1)
        adjoint, _ = sample.back(adjoint, sample.whitened)
        # The same recursion, from each side, gives N = (I - K H)' F' N F (I - K H) + H' S⁻¹ H.
        covariance, _ = sample.back(covariance, 0.0)
        covariance, _ = sample.back(covariance.T, sample.observation)
    return health, np.sqrt(np.maximum(variance, 0.0))
