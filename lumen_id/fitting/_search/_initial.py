"""Models to start from, by subspace identification."""

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, gram, typical_length, windows
from lumen_id.fitting._optimiser._regression import regress
from lumen_id.models.internal import Weights


class Subspace:
    """The directions of the past that best predict the future outputs, strongest first.

    Args:
        horizon: The most samples to look back and ahead.
    """

    def __init__(self, training: Training, horizon: int = 30) -> None:
        ports = training.ports
        n_commands, channels = len(ports.commands), len(ports.commands) + len(ports.outputs)
        usable = typical_length(training) - int(ports.outputs.delays.max())
        depth = max(
            1, min(horizon, max(4, 240 // channels), usable // 5, training.samples // (12 * channels))
        )
        inputs, outputs = windows(training, 2 * depth, 6000, shifted=True)
        if len(inputs) < 10:
            raise LumenError(
                f"The runs are too short to fit: a typical one has {typical_length(training)} samples with "
                "every output present. Record for longer."
            )
        past, later = (
            columns(
                inputs[:, k : k + depth, :n_commands], outputs[:, k : k + depth], inputs[:, k, n_commands:]
            )
            for k in (0, 1)
        )
        mean = past.mean(axis=0)
        past, later = past - mean, later - mean
        regressors = columns(past, inputs[:, depth:, :n_commands], np.ones(len(past)))
        moments, size = gram(regressors, 1e-8), past.shape[1]
        effect = np.linalg.solve(moments, regressors.T @ columns(outputs[:, depth:]))[:size]
        strengths, directions = np.linalg.eigh(effect.T @ moments[:size, :size] @ effect / len(past))
        useful = np.flatnonzero(strengths > 1e-12 * strengths[-1])[::-1]
        projection = effect @ directions[:, useful] / np.sqrt(strengths[useful])
        self._states, self._next = past @ projection, later @ projection
        self._inputs, self._outputs = inputs[:, depth], outputs[:, depth]

    def model(self, order: int, radius: float, *, feedthrough: bool = True) -> tuple[Weights, np.ndarray]:
        """A linear model with its poles within ``radius``, and the gain of its one-step predictor."""
        n = min(order, self._states.shape[1])
        z = columns(self._states[:, :n], self._inputs, np.ones(len(self._inputs)))
        f = np.linalg.solve(gram(z), z.T @ self._next[:, :n]).T
        used = np.r_[np.ones(n), np.full(self._inputs.shape[1], feedthrough), 1.0]
        h = np.linalg.solve(gram(z * used), (z * used).T @ self._outputs).T
        errors = self._outputs - z @ h.T
        gain = np.linalg.solve(gram(errors), errors.T @ (self._next[:, :n] - z @ f.T)).T
        poles, modes = np.linalg.eig(f[:, :n])
        if np.abs(poles).max() > radius:
            poles = poles * np.minimum(1, radius / np.maximum(np.abs(poles), 0.5))
            f[:, :n] = (modes * poles @ np.linalg.pinv(modes)).real
        if np.abs(np.linalg.eigvals(f[:, :n] - gain @ h[:, :n])).max() >= 1:
            gain[:] = 0
        none = np.zeros((0, z.shape[1]))
        return Weights(f, np.zeros((n, 0)), none, h, np.zeros((len(h), 0)), none), gain

    def network(self, start: Weights, spread: np.ndarray) -> Weights:
        """``start``, which is `model` with idle hidden units, with those fitted to these states.

        Its poles stay, so it remains stable. A hidden weight that is 0 in every unit stays 0, and ``spread``
        is the prior on the others.
        """
        n = len(start.f)
        z = columns(self._states[:, :n], self._inputs, np.ones(len(self._inputs)))
        fed, vf, f = start.vf.any(axis=0), start.vf.copy(), start.f.copy()
        moves = self._next[:, :n] - z[:, :n] @ f[:, :n].T
        f[:, n:], wf, vf[:, fed] = regress(z[:, fed], z[:, n:], moves, vf[:, fed], spread[fed])
        h, wh, vh = regress(z, z, self._outputs, start.vh, spread)
        return Weights(f, wf, vf, h, wh, vh)
