"""Models to start from, by subspace identification."""

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, gram, least_squares, windows
from lumen_id.fitting._networks._regression import regress
from lumen_id.fitting._networks._structure import linear_weights
from lumen_id.models.internal import Weights, spectral_radius

HORIZON = 30  # samples to look back and ahead
_REGRESSORS, _SHORTEST = 240, 4  # Many channels shorten the horizon to keep to these, but not below this.
_HORIZONS_PER_RUN, _SAMPLES_PER_REGRESSOR = 5, 12  # the fewest that the data must hold
_FEWEST_WINDOWS, _WINDOWS = 10, 6000
_RIDGE = 1e-8
_FAST_POLE = 0.5  # a radius within which no pole is moved


class Subspace:
    """The directions of the past that best predict the future outputs, strongest first. They serve as states."""

    def __init__(self, training: Training, horizon: int = HORIZON) -> None:
        training = training.without_held_out()
        ports, length = training.ports, training.typical_length
        m, channels = len(ports.commands), len(ports.commands) + len(ports.outputs)
        by_length = (length - int(ports.outputs.delays.max())) // _HORIZONS_PER_RUN
        by_samples = training.samples // (_SAMPLES_PER_REGRESSOR * channels)
        depth = max(1, min(horizon, max(_SHORTEST, _REGRESSORS // channels), by_length, by_samples))
        inputs, outputs = windows(training, 2 * depth, _WINDOWS, shifted=True)
        if len(inputs) < _FEWEST_WINDOWS:
            raise LumenError(
                f"The runs are too short to fit: a typical one has {length} samples with "
                "every output present. Record for longer."
            )
        past, later = (
            columns(inputs[:, k : k + depth, :m], outputs[:, k : k + depth], inputs[:, k, m:]) for k in (0, 1)
        )
        mean = past.mean(axis=0)
        past, later = past - mean, later - mean
        regressors = columns(past, inputs[:, depth:, :m], np.ones(len(past)))
        moments, size = gram(regressors, _RIDGE), past.shape[1]
        # The oblique projection of the future outputs on the past, along the future inputs, as in N4SID.
        effect = np.linalg.solve(moments, regressors.T @ columns(outputs[:, depth:]))[:size]
        strengths, directions = np.linalg.eigh(effect.T @ moments[:size, :size] @ effect / len(past))
        useful = np.flatnonzero(strengths > 1e-12 * strengths[-1])[::-1]
        projection = effect @ directions[:, useful] / np.sqrt(strengths[useful])
        self.rank = len(useful)
        self._states, self._next = past @ projection, later @ projection
        self._inputs, self._outputs = inputs[:, depth], outputs[:, depth]

    def model(self, order: int, radius: float, indirect: tuple[int, ...] = ()) -> tuple[Weights, np.ndarray]:
        """A linear model with its poles within ``radius``, and the gain of its one-step predictor."""
        n = min(order, self.rank)
        z = columns(self._states[:, :n], self._inputs, np.ones(len(self._inputs)))
        used = ~np.isin(np.arange(z.shape[1]) - n, indirect)
        f, h = least_squares(z, self._next[:, :n]), least_squares(z * used, self._outputs)
        gain = least_squares(self._outputs - z @ h.T, self._next[:, :n] - z @ f.T)
        poles, modes = np.linalg.eig(f[:, :n])
        if np.abs(poles).max() > radius:
            poles = poles * np.minimum(1, radius / np.maximum(np.abs(poles), _FAST_POLE))
            f[:, :n] = (modes * poles @ np.linalg.pinv(modes)).real
        if spectral_radius(f[:, :n] - gain @ h[:, :n]) >= 1:
            gain[:] = 0
        return linear_weights(f, h), gain

    def network(self, start: Weights, spread: np.ndarray) -> Weights:
        """``start``, which is `model` with idle hidden units, with those fitted to these states.

        Its poles stay, so it remains stable. A weight that is 0 in every unit or output stays 0, and ``spread``
        is the prior on the others.
        """
        n = len(start.f)
        z = columns(self._states[:, :n], self._inputs, np.ones(len(self._inputs)))
        fed, vf, f = start.vf.any(axis=0), start.vf.copy(), start.f.copy()
        moves = self._next[:, :n] - z[:, :n] @ f[:, :n].T
        f[:, n:], wf, vf[:, fed] = regress(z[:, fed], z[:, n:], moves, vf[:, fed], spread[fed])
        read, h, vh = start.h.any(axis=0), start.h.copy(), start.vh.copy()
        h[:, read], wh, vh[:, read] = regress(
            z[:, read], z[:, read], self._outputs, vh[:, read], spread[read]
        )
        return Weights(f, wf, vf, h, wh, vh)
