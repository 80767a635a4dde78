"""Whether the commands were reacting to the outputs."""

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, gram, typical_length, windows

THRESHOLD = 0.05


def feedback_strength(training: Training) -> np.ndarray:
    """For each command, the share of its surprises that the outputs explain, beyond chance.

    This is Granger's test, reweighted so that a few large set-point steps do not hide the controller.
    The present outputs count too if the command opposes them, as a controller does and a direct path does not.
    """
    n_commands, n_outputs = len(training.ports.commands), len(training.ports.outputs)
    lags = max(
        1, min(30, 120 // n_commands, typical_length(training) // 8, training.samples // (30 * n_commands))
    )
    output_lags = max(1, min(lags, 6, 60 // n_outputs))
    inputs, outputs = windows(training, lags + 1, 6000)
    strength, extra = np.zeros(n_commands), output_lags * n_outputs
    if len(inputs) < 4 * (lags * n_commands + extra):
        return strength
    past = columns(inputs[:, :-1, :n_commands], np.ones(len(inputs)), outputs[:, -output_lags - 1 : -1])
    present = columns(outputs[:, -1])
    effects = (
        np.linalg.solve(gram(past), past.T @ present)[: lags * n_commands]
        .reshape(lags, n_commands, -1)
        .sum(axis=0)
    )
    for i in range(n_commands):
        if np.mean(np.abs(np.diff(inputs[:, -3:, i], min(2, lags))) < 1e-3) > 0.6:
            continue  # A command that mostly holds or ramps follows a schedule.
        table, weights = np.column_stack([past, present, inputs[:, -1, i]]), np.ones(len(inputs))
        for _ in range(4):
            moments = gram(table * weights[:, None])
            law = np.linalg.solve(moments[:-1, :-1], moments[:-1, -1])
            surprise = np.abs(table @ np.r_[law, -1.0])
            weights = 1 / np.hypot(1.0, surprise / (3 * np.median(surprise) + 1e-4))
        shares = np.linalg.cholesky(moments)[-1, -extra - n_outputs - 1 :] ** 2
        counted = extra + n_outputs * (law[-n_outputs:] @ effects[i] < 0)
        chance = (counted + 6 * np.sqrt(2 * counted)) / (len(inputs) - table.shape[1])
        strength[i] = max(0.0, shares[:counted].sum() / shares.sum() - chance)
    return strength


def has_feedback(training: Training) -> bool:
    return bool(feedback_strength(training).max() > THRESHOLD)
