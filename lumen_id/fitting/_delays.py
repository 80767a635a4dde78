"""Dead times, from the first lag at which each command helps to predict each output."""

from collections.abc import Mapping

import numpy as np

from lumen_id._errors import LumenError
from lumen_id.fitting._training import Training
from lumen_id.fitting._windows import columns, gram, typical_length, windows


def first_responses(training: Training, *, feedback: bool = False) -> np.ndarray:
    """The lag in samples at which each output (row) first responds to each command; NaN if it is unclear.

    Each output is regressed on its own past and the commands'. A command's shortest lags are then dropped
    for as long as the Bayesian information criterion allows. Under feedback, lag 0 is the controller's.
    """
    ports = training.ports
    n_commands, first = len(ports.commands), int(feedback)
    lags = max(
        2, min(300 // n_commands, 200, typical_length(training) // 6, training.samples // (12 * n_commands))
    )
    own = min(lags - 1, 16)
    inputs, outputs = windows(training, lags + first, 12_000)
    found = np.full((len(ports.outputs), n_commands), np.nan)
    if len(inputs) < 2 * (lags * n_commands + own):
        return found
    fixed = columns(
        inputs[:, :lags, :n_commands].transpose(0, 2, 1), inputs[:, -1, n_commands:], np.ones(len(inputs))
    )
    shared, penalty = gram(fixed), np.log(len(inputs))
    for j in range(len(ports.outputs)):
        past = columns(outputs[:, -own - 1 :, j])
        cross = fixed.T @ past
        whole = np.block([[shared, cross], [cross.T, gram(past)]])
        for i in range(n_commands):
            tested = np.arange(i * lags, (i + 1) * lags)
            order = np.r_[np.delete(np.arange(len(whole) - 1), tested), tested, len(whole) - 1]
            last = np.linalg.cholesky(whole[np.ix_(order, order)])[-1]
            # What each lag explains beyond all longer ones, in units of the residual variance.
            gains = (last[-2 : -lags - 2 : -1] / last[-1]) ** 2 * (len(inputs) - len(whole))
            onset = int(np.argmin(np.r_[0.0, np.cumsum(gains - penalty)]))
            # A response that is slow to stand clear of the noise began before it showed.
            clear = np.flatnonzero(np.cumsum(gains[onset:] - 1) > 3 * penalty)
            quiet = gains[:onset].sum() < onset + 5 * np.sqrt(2 * onset) + 2 * penalty
            # A slow output's tail can pass for a long dead time, but it has no sharp start.
            quiet &= onset < 10 or gains[onset : onset + 2 + onset // 10].sum() > 12 * penalty
            if len(clear) and clear[0] <= 3 + onset // 4 and quiet and onset < 0.8 * lags:
                found[j, i] = first + max(onset - clear[0], 0)
    return found


def find_delays(
    training: Training, *, feedback: bool = False, declared: Mapping[str, float] | None = None
) -> np.ndarray:
    """Whole-sample dead times of the inputs, then the outputs, for a model that responds a step later.

    Data cannot tell a valve's delay from a sensor's. The part common to all outputs goes to the inputs,
    except for what ``declared`` (seconds, by channel) assigns.
    """
    ports = training.ports
    total = np.maximum(first_responses(training, feedback=feedback) - 1, 0)
    stated = declared_delays(training, declared)
    commands, outputs = stated[: len(ports.commands)], stated[len(ports.inputs) :]
    common = np.fmin.reduce(total - np.nan_to_num(outputs)[:, None], axis=0)
    commands = np.where(np.isnan(commands), np.nan_to_num(common).clip(0), commands)
    rest = np.fmin.reduce(total - commands, axis=1)
    outputs = np.where(np.isnan(outputs), np.nan_to_num(rest).clip(0), outputs)
    return np.r_[commands, np.zeros(len(ports.health)), outputs].astype(np.int64)


def declared_delays(training: Training, declared: Mapping[str, float] | None) -> np.ndarray:
    """The user's dead times in samples, for the inputs and then the outputs, with NaN where none is given."""
    ports = training.ports
    names = [name.casefold() for name in (*ports.inputs.names, *ports.outputs.names)]
    stated = np.full(len(names), np.nan)
    for name, seconds in (declared or {}).items():
        if name.casefold() not in names or name.casefold() in map(str.casefold, ports.health.names):
            raise LumenError(f"A dead time is given for '{name}', which is not among the inputs or outputs.")
        if not 0 <= seconds < typical_length(training) * ports.dt / 2:
            raise LumenError(
                f"The dead time of '{name}' is {seconds:g} s. Give 0 to half the length of a run."
            )
        stated[names.index(name.casefold())] = np.floor(seconds / ports.dt + 1e-6)
    return stated
