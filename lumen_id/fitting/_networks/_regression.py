"""A network of one hidden layer, fitted to independent samples.

The output weights are solved for at every step, so Levenberg-Marquardt moves only the hidden ones (variable
projection, in Kaufman's form). A step then costs the same for any number of outputs.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from lumen_id._levenberg_marquardt import Attempt, damped_step, marquardt
from lumen_id.fitting._optimiser._optimiser import damping_scale

_ITERATIONS, _FIRST_DAMPING, _RULE = 20, 0.1, marquardt(factor=4, attempts=8)
_DIRECT_RIDGE, _MIXING_RIDGE = 1e-6, 1e-2


class _Solved:
    """The best output weights for some hidden ones. Each target counts relative to its own error."""

    def __init__(self, z: np.ndarray, direct: np.ndarray, targets: np.ndarray, hidden: np.ndarray) -> None:
        sums, count = z @ hidden.T, direct.shape[1]
        roots = 1 / np.sqrt(1 + sums**2)
        self.hidden, self.slopes, self.basis = hidden, roots**3, np.hstack([direct, sums * roots])
        ridge = np.r_[np.full(count, _DIRECT_RIDGE), np.full(len(hidden), _MIXING_RIDGE)]
        self.factor = cho_factor(self.basis.T @ self.basis + np.diag(ridge))
        weights = cho_solve(self.factor, self.basis.T @ targets)
        self.linear, self.mixing = weights[:count].T, weights[count:].T
        self.errors = targets - self.basis @ weights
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
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``linear, mixing, hidden``, such that ``targets ≈ direct @ linear.T + act(z @ hidden.T) @ mixing.T``.

    It starts from the weights ``hidden``, whose prior has the standard deviation ``spread`` in each column.
    """
    precision, damping = np.tile(spread**-2.0, len(hidden)), _FIRST_DAMPING
    best = _Solved(z, direct, targets, hidden)

    def attempt(damping: float) -> Attempt[_Solved]:
        diagonal = precision + damping * damping_scale(matrix.diagonal() + precision)
        step = np.linalg.solve(matrix + np.diag(diagonal), gradient - precision * best.hidden.ravel())
        moved = _Solved(z, direct, targets, best.hidden + step.reshape(hidden.shape))
        return Attempt(moved, moved.cost(precision))

    for _ in range(_ITERATIONS if len(hidden) else 0):
        matrix, gradient = best.system(z)
        step, damping = damped_step(attempt, best.cost(precision), damping, _RULE)
        if step is None:
            break
        best = step.point
    return best.linear, best.mixing, best.hidden
