"""A network of one hidden layer, fitted to independent samples.

The output weights are solved for at every step, so Levenberg-Marquardt moves only the hidden ones (variable
projection, in Kaufman's form). A step then costs the same for any number of outputs.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

ITERATIONS = 20
_RIDGE = 1e-2  # on the output weights


class Regression(NamedTuple):
    """``targets ≈ direct @ linear.T + act(z @ hidden.T) @ mixing.T``."""

    linear: np.ndarray
    mixing: np.ndarray
    hidden: np.ndarray


class _Solved:
    """The best output weights for some hidden ones. Each target counts relative to its own error."""

    def __init__(self, hidden: np.ndarray, z: np.ndarray, direct: np.ndarray, targets: np.ndarray) -> None:
        sums, count = z @ hidden.T, direct.shape[1]
        roots = 1 / np.sqrt(1 + sums**2)
        self.hidden, self.slopes, self.basis = hidden, roots**3, np.hstack([direct, sums * roots])
        ridge = np.r_[np.full(count, 1e-6), np.full(len(hidden), _RIDGE)]
        self.factor = cho_factor(self.basis.T @ self.basis + np.diag(ridge))
        weights = cho_solve(self.factor, self.basis.T @ targets)
        self.linear, self.mixing, self.errors = (
            weights[:count].T,
            weights[count:].T,
            targets - self.basis @ weights,
        )
        self.variances = (np.sum(self.errors**2, axis=0) + ridge @ weights**2) / len(z) + 1e-12

    def cost(self, precision: np.ndarray) -> float:
        return len(self.errors) * np.log(self.variances).sum() + precision @ self.hidden.ravel() ** 2

    def system(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Gauss-Newton matrix and gradient for the hidden weights."""
        weighted, basis = self.mixing / self.variances[:, None], self.basis.astype(np.float32)
        rows = np.multiply(self.slopes[:, :, None], z[:, None, :], dtype=np.float32).reshape(len(z), -1)
        rows -= basis @ cho_solve(self.factor, basis.T @ rows).astype(np.float32)
        shared = np.kron(self.mixing.T @ weighted, np.ones((z.shape[1],) * 2))
        return (rows.T @ rows) * shared, ((self.errors @ weighted * self.slopes).T @ z).ravel()


def regress(
    z: np.ndarray, direct: np.ndarray, targets: np.ndarray, hidden: np.ndarray, spread: np.ndarray
) -> Regression:
    """Fit from the weights ``hidden``, whose prior has the standard deviation ``spread`` in each column."""
    precision, damping = np.tile(spread**-2.0, len(hidden)), 0.1
    best = _Solved(hidden, z, direct, targets)
    for _ in range(ITERATIONS if len(hidden) else 0):
        matrix, gradient = best.system(z)
        gradient -= precision * best.hidden.ravel()
        diagonal = matrix.diagonal() + precision
        scaling = np.sqrt(diagonal * np.median(diagonal))
        for _ in range(8):
            step = np.linalg.solve(matrix + np.diag(precision + damping * scaling), gradient)
            trial = _Solved(best.hidden + step.reshape(hidden.shape), z, direct, targets)
            if trial.cost(precision) < best.cost(precision):
                break
            damping *= 4
        else:
            break
        best, damping = trial, damping / 4
    return Regression(best.linear, best.mixing, best.hidden)
