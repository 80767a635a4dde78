"""Whether the commands were reacting to the outputs."""

from typing import NamedTuple

import numpy as np

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, gram, least_squares, windows

THRESHOLD = 0.05  # of a command's innovations: where the outputs explain more, a controller was running
_LAGS, _OUTPUT_LAGS = 30, 6  # the most, of each channel
_REGRESSORS, _OUTPUT_REGRESSORS = 120, 60  # the most, of all commands and of all outputs
_LENGTH_PER_LAG, _SAMPLES_PER_LAG, _WINDOWS_PER_REGRESSOR = 8, 30, 4  # samples that each needs
_WINDOWS = 6000
_STRAIGHT, _SCHEDULED = 1e-3, 0.6  # a second difference within a hold or ramp, and their share in a schedule
_REWEIGHTINGS, _CAUCHY_SCALE, _LEAST_SCALE = 4, 3, 1e-4  # the scale is in median absolute innovations
_CLEAR, _TIED = (
    1.0,
    0.05,
)  # log-likelihood ratios per sample for a causal order: decisive, and too small to count
_CHANCE_Z = 6  # standard deviations of a chi-squared variable that chance is allowed


def _entropy(values: np.ndarray) -> float:
    """Vasicek's estimate, less a constant that depends on their number."""
    ordered, span = np.sort(values), round(len(values) ** 0.5)
    return float(np.log(ordered[span:] - ordered[:-span] + _LEAST_SCALE).mean())


def _causal_order(
    past: np.ndarray, output: np.ndarray, command: np.ndarray, unexplained: np.ndarray
) -> float:
    """The log-likelihood ratio per sample of "the output moves the command at once" against the reverse.

    Innovations that are not Gaussian, such as steps, are independent only in the true order (Shimizu et al. 2006).
    """
    pair = np.column_stack([output, command])
    caused, cause = (pair - past @ least_squares(past, pair).T).T
    direct = caused - cause * (cause @ caused) / (cause @ cause + 1e-30)
    return _entropy(cause) + _entropy(direct) - _entropy(caused) - _entropy(unexplained)


class Feedback(NamedTuple):
    """By command: the share of its innovations that the outputs explain, and whether it opposes the present ones.

    Such a command can have no direct feedthrough in a model, which would only learn the controller from it.
    """

    strength: np.ndarray
    instant: np.ndarray

    @property
    def found(self) -> bool:
        return bool(self.strength.max() > THRESHOLD)


def find_feedback(training: Training, declared: bool | None = None) -> Feedback:
    """What the data show beyond chance, unless the user has ``declared`` whether a controller was acting.

    This is Granger's test, with Cauchy weights so that a few large set-point steps do not hide the controller.
    The present outputs count too if the command opposes them, as a controller does and a direct path seldom does.
    """
    n_commands, n_outputs = len(training.ports.commands), len(training.ports.outputs)
    if declared is not None:
        return Feedback(np.full(n_commands, float(declared)), np.full(n_commands, declared))
    by_data = training.typical_length // _LENGTH_PER_LAG, training.samples // (_SAMPLES_PER_LAG * n_commands)
    lags = max(1, min(_LAGS, _REGRESSORS // n_commands, *by_data))
    output_lags = max(1, min(lags, _OUTPUT_LAGS, _OUTPUT_REGRESSORS // n_outputs))
    inputs, outputs = windows(training, lags + 1, _WINDOWS, recent=output_lags + 1)
    strength, opposed, extra = np.zeros(n_commands), np.zeros(n_commands, bool), output_lags * n_outputs
    if len(inputs) < _WINDOWS_PER_REGRESSOR * (lags * n_commands + extra):
        return Feedback(strength, opposed)
    past = columns(inputs[:, :-1, :n_commands], np.ones(len(inputs)), outputs[:, :-1])
    present = columns(outputs[:, -1])
    effects = least_squares(past, present).T[: lags * n_commands].reshape(lags, n_commands, -1)
    # The direction of a response: its whole sum over the lags, which a drifting disturbance cancels, and its peak.
    sums = effects[::-1].cumsum(axis=0)
    totals, peaks = sums[-1], np.take_along_axis(sums, np.abs(sums).argmax(axis=0)[None], axis=0)[0]
    for i in range(n_commands):
        if np.mean(np.abs(np.diff(inputs[:, -3:, i], min(2, lags))) < _STRAIGHT) > _SCHEDULED:
            continue  # A command that mostly holds or ramps follows a schedule.
        table, weights = np.column_stack([past, present, inputs[:, -1, i]]), np.ones(len(inputs))
        for _ in range(_REWEIGHTINGS):
            moments = gram(table * weights[:, None])
            law = np.linalg.solve(moments[:-1, :-1], moments[:-1, -1])
            innovations = np.abs(table @ np.r_[law, -1.0])
            weights = 1 / np.hypot(1.0, innovations / (_CAUCHY_SCALE * np.median(innovations) + _LEAST_SCALE))
        shares = np.linalg.cholesky(moments)[-1, -extra - n_outputs - 1 :] ** 2
        instant = law[-n_outputs:]
        order = _causal_order(past, present @ instant, inputs[:, -1, i], table @ np.r_[law, -1.0])
        opposed[i] = instant @ peaks[i] < 0 and (
            order > _CLEAR or (order > -_TIED and instant @ totals[i] < 0)
        )
        counted = extra + n_outputs * opposed[i]
        chance = (counted + _CHANCE_Z * np.sqrt(2 * counted)) / (len(inputs) - table.shape[1])
        strength[i] = max(0.0, shares[:counted].sum() / shares.sum() - chance)
    return Feedback(strength, opposed & (strength > THRESHOLD))
