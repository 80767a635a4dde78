"""PEDM, the probabilistic ensemble dynamics model of Haider et al. (AAMAS 2023), as a baseline monitor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._arguments import as_seed, whole_number
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._workers import Workers
from lumen_id.datasets import Data, drop_outliers, read
from lumen_id.diagnosis._threshold import alarm_threshold, check_false_alarm_rate
from lumen_id.estimators.internal import one_run
from lumen_id.models import Ensemble, Model
from lumen_id.models.internal import as_model, input_matrix, output_matrix

_CHUNK = 64  # samples whose draws are held in memory at once
_PARTS = 4  # of the runs, of which the last sets the threshold
_LEAST_ERROR = 1e-9  # in output scales
_MOST_DRAWS = 1_000_000


@dataclass(frozen=True)
class Pedm:
    """Draws predictions of each measurement from an ensemble, and scores the error of the closest draw.

    Attributes:
        scale: The unit of each output's error.
        threshold: The error above which the plant is outside the capability.
        draws: Predictions drawn for each sample, shared equally among the members.
    """

    ensemble: Ensemble
    scale: np.ndarray
    threshold: float
    draws: int = 1000
    seed: int = 0

    def assess(self, data: Data) -> xr.Dataset:
        """``score`` and ``capable`` for each sample of one run. The threshold is a score of 1. Causal."""
        run = one_run(data, "assess")
        scores = self._errors(run) / self.threshold
        variables = {"score": ("time", scores), "capable": ("time", scores <= 1)}
        return xr.Dataset(variables, {"time": run["time"]}, {"name": run.attrs.get("name", "run")})

    def _errors(self, run: xr.Dataset) -> np.ndarray:
        error, deviation = _predict(self.ensemble, run)
        return closest_error(error / self.scale, deviation / self.scale, self.draws, self.seed)


def closest_error(error: np.ndarray, deviation: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """The smallest mean squared error among the draws, over the outputs that were measured; else NaN.

    ``error`` and ``deviation`` describe Gaussian predictions, by sample, member and output.
    """
    known, (samples, members, outputs) = np.isfinite(error), error.shape
    error, deviation = np.where(known, error, 0), np.where(known, deviation, 0)
    # Every sample uses the same draws, so their squared errors are one matrix product.
    normal = np.random.default_rng(seed).standard_normal((members, outputs, draws // members))
    powers, smallest = np.concatenate([normal, normal**2], axis=1), np.empty(samples)
    for start in range(0, samples, _CHUNK):
        e, s = (array[start : start + _CHUNK].swapaxes(0, 1) for array in (error, deviation))
        squares = (np.concatenate([-2 * e * s, s**2], axis=2) @ powers).min(axis=2) + (e**2).sum(axis=2)
        smallest[start : start + _CHUNK] = np.maximum(squares.min(axis=0), 0)
    count = known.all(axis=1).sum(axis=1)
    return smallest / np.where(count, count, np.nan)


def fit_pedm(
    data: Data,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    ensemble: Model | PathLike | None = None,
    false_alarm_rate: float = 1e-3,
    draws: int = 1000,
    effort: str = "normal",
    seed: int = 0,
    workers: Workers | None = None,
) -> Pedm:
    """Fit an ensemble to normal runs, and set the threshold on a quarter of them that it did not see.

    Given a fitted ``ensemble``, all of ``data`` sets the threshold, and should be new to it. Errors count in
    units of each output's typical one-step error, so that no channel drowns the others.
    """
    runs, draws, seed = read(data), whole_number("draws", draws, 1, _MOST_DRAWS), as_seed(seed)
    check_false_alarm_rate(false_alarm_rate)
    if ensemble is None:
        from lumen_id.fitting import fit

        if len(runs) < 2:  # blocks would begin in motion, and their first errors would set the threshold
            raise LumenError("PEDM needs two runs: one to fit, and one to set its threshold. Split the log.")
        held = max(1, len(runs) // _PARTS)
        training, runs = runs[:-held], runs[-held:]
        channels: dict[str, Any] = {"inputs": inputs, "outputs": outputs}
        ensemble = fit(training, **channels, family="ensemble", effort=effort, seed=seed, workers=workers)
    ensemble = as_model(ensemble)
    if not isinstance(ensemble, Ensemble) or draws < ensemble.members:
        raise LumenError("PEDM needs a model of the family 'ensemble', and a draw for each of its members.")
    runs, _ = drop_outliers(runs, ensemble.ports.commands.names, ensemble.ports.outputs.names)
    errors = np.concatenate([_predict(ensemble, run)[0].mean(axis=1) for run in runs])
    scale = np.sqrt(np.nanmean(errors**2, axis=0)) + _LEAST_ERROR * ensemble.ports.outputs.array("scale")
    pedm = Pedm(ensemble, scale, 1.0, draws, seed)
    scores = np.concatenate([pedm._errors(run) for run in runs])
    return replace(pedm, threshold=alarm_threshold(scores[~np.isnan(scores)], false_alarm_rate))


def _predict(ensemble: Ensemble, run: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each member's one-step error and standard deviation, by sample, member and output."""
    measured = output_matrix(ensemble.ports, run)
    mean, variance = ensemble.one_step(input_matrix(ensemble.ports, run, health=False), measured)
    return measured[:, None] - mean, np.sqrt(variance)
