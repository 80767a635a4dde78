"""What a fit leaves in a model besides its parameters: a verdict, a noise model and the training region."""

from dataclasses import replace
from typing import Any

import numpy as np

from lumen_id._progress import log
from lumen_id.datasets.internal import GAP
from lumen_id.fitting._data._training import RACE_FOLDS, TEST
from lumen_id.fitting._data._windows import shifted_rows
from lumen_id.fitting._optimiser._disturbance import fit_disturbance
from lumen_id.fitting._optimiser._estimate import FREE_RUN, assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import fitted_disturbance, fold_errors
from lumen_id.fitting._search._regressions import plain_arx
from lumen_id.fitting._search._score import mean_squares
from lumen_id.fitting._search._verdict import Evidence, verdict
from lumen_id.models import Channels, Model
from lumen_id.models.internal import rollout

REGION_POINTS = 1000  # that stand for the training region
_SAMPLES = 300_000  # whose residuals give the noise levels
_BLOCK = 30_000  # samples that are simulated at a time
_DIVERGED = 1000.0  # standard deviations of an output: a free run that is further off has diverged
_LEAST_WHITE = 0.25  # of the innovations' variance, since a filter must not take a reading as exact
_MOST_SLOW = 0.9999  # of the variance, so that some white noise is left
_BETWEEN_RUNS = 3.0  # times the variance within the data, since a fit absorbs most of a slow drift
_LEAST_EIGENVALUE = 0.01  # of a correlation matrix, which pairwise estimates can leave indefinite


def finished_model(final: Candidate, tested: Candidate, sufficient: bool = False, **notes: Any) -> Model:
    """``final`` as a model, with its findings and ``notes``. ``tested`` never saw its held-out samples."""
    ports, unstable = final.training.ports, final.estimate.structure.unstable
    sample = tested.training if tested.validation else tested.training.with_folds()
    # A user's run is longer than a held-out block, so the figure is that of a free run from the start of each run.
    # An unstable model has no free run, and its errors are those one step ahead.
    own = tested.estimate if unstable else tested.estimate.with_criterion(FREE_RUN)
    errors = fold_errors(own, sample, TEST, fitted_disturbance(own, sample)[0])[-1]
    residuals, points, diverged = (_predictor_run if unstable else _free_run)(final)
    simple = np.full(len(ports.outputs), np.nan)
    if len(errors) and (baseline := plain_arx(sample)):
        simple = mean_squares(baseline[int(unstable)][sample.folds == TEST])
    model = _with_noise_model(final.model, residuals, mean_squares(errors))
    scale = np.r_[model.state_scale, ports.inputs.array("scale")]
    visited = points * scale + np.r_[model.state_nominal, ports.inputs.array("nominal")]
    model = model.replace(visited=visited, deviations=final.validation and final.validation.deviations)
    summary = verdict(
        model,
        Evidence(
            final, sample, errors, simple, mean_squares(np.concatenate(residuals)), diverged, sufficient
        ),
    )
    data = {"runs": len(final.training.segments), "samples": final.training.samples}
    return model.replace(summary=summary | data | {"outliers": final.training.outliers} | notes)


def announced(model: Model) -> Model:
    """Log the model's problems."""
    for problem in model.summary["problems"]:
        log.warning("%s", problem)
    return model


def _predictor_run(final: Candidate) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """`_free_run` for a linear model that only its predictor can run: the innovations drive it along."""
    estimate, training, points = final.estimate, final.training, []
    assess(estimate, training, residuals := list[np.ndarray]())
    delays, kernel, outputs = (
        training.ports.inputs.delays,
        estimate.kernel,
        np.empty((1, len(training.ports.outputs))),
    )
    for state, segment, errors in zip(
        estimate.initial_states.copy(), training.segments, residuals, strict=True
    ):
        rows = np.arange(segment.first, len(segment))[: -(-REGION_POINTS * len(segment) // training.samples)]
        late = np.pad(np.nan_to_num(errors), ((0, training.ports.outputs.delays.max()), (0, 0)))
        inputs = shifted_rows(segment.inputs, rows, -delays).astype(np.float64)
        for held, innovation in zip(
            inputs, shifted_rows(late, rows, training.ports.outputs.delays), strict=True
        ):
            points.append(np.r_[state, held])
            rollout(kernel, state, held[None], outputs)
            state += estimate.gain @ innovation
    return residuals, np.array(points), np.zeros(outputs.size, bool)


def _free_run(final: Candidate) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Simulate all the training data, block by block.

    Returns the residuals of blocks spread evenly over it, a sample of the states and delayed inputs that
    the model passes through, and which outputs diverged.
    """
    ports, samples, kernel = final.training.ports, final.training.samples, final.estimate.kernel
    residuals, points, diverged = [], [], np.zeros(kernel.n_outputs, bool)
    stride, passed, kept = -(-samples // REGION_POINTS), 0, 0
    for state, segment in zip(final.estimate.initial_states.copy(), final.training.segments, strict=True):
        for begin in range(segment.first, len(segment), _BLOCK):
            block = np.arange(begin, min(begin + _BLOCK, len(segment)))
            inputs = shifted_rows(segment.inputs, block, -ports.inputs.delays).astype(np.float64)
            predicted, done = np.empty((len(inputs), kernel.n_outputs)), 0
            for k in range(-passed % stride, len(inputs), stride):
                rollout(kernel, state, inputs[done:k], predicted[done:k])
                points.append(np.r_[state, inputs[k]])
                done = k
            rollout(kernel, state, inputs[done:], predicted[done:])
            passed, astray = passed + len(inputs), ~(np.abs(predicted) < _DIVERGED)
            diverged |= astray.any(axis=0)
            if kept * samples < passed * _SAMPLES:
                kept += len(inputs)
                predicted[astray], errors = _DIVERGED, np.full(predicted.shape, np.nan)
                for j, delay in enumerate(ports.outputs.delays):
                    rows = slice(begin + delay, begin + len(inputs))
                    error = segment.outputs[rows, j] - predicted[: max(len(inputs) - delay, 0), j]
                    errors[delay:, j] = np.where(segment.part[rows] == GAP, np.nan, error)
                residuals.append(errors)
    visited = np.array(points)
    return residuals, visited[(np.abs(visited) < _DIVERGED**2).all(axis=1)], diverged


def _offsets(residuals: np.ndarray) -> np.ndarray:
    """The variance of each output's offset from run to run, from how far its errors wander within the data."""
    parts = np.array_split(residuals, RACE_FOLDS)
    means = [np.nansum(part, axis=0) / np.maximum(np.isfinite(part).sum(axis=0), 1) for part in parts]
    return _BETWEEN_RUNS * mean_squares(np.array(means))


def _with_noise_model(model: Model, residuals: list[np.ndarray], held_out: np.ndarray) -> Model:
    """Split standardised ``residuals`` into white sensor noise and slow model error: see `NoiseModel`.

    The white part and the correlation time are those of the Box-Jenkins criterion. Training residuals flatter
    a model, so the slow part is raised halfway to the ``held_out`` variances: those come from the model before
    its last round, which had seen less data.
    """
    outputs, ((decay, gain), innovations) = model.ports.outputs, fit_disturbance(residuals)
    joined = np.concatenate(residuals)
    products, pairs = np.zeros((2, len(outputs), len(outputs)))
    for errors in residuals:
        seen = np.isfinite(errors).astype(np.float64)
        known = np.where(seen, errors, 0.0)
        products += known[1:].T @ known[:-1]
        pairs += seen[1:].T @ seen[:-1]
    total, counts, scale = (
        mean_squares(joined) + 1e-12,
        np.isfinite(joined).sum(axis=0),
        outputs.array("scale"),
    )
    scatter = total / np.sqrt(np.maximum(counts, 4))  # A smaller slow part could not be told from none.
    slow = np.clip(total - innovations * np.maximum(1 - gain, _LEAST_WHITE), scatter, _MOST_SLOW * total)
    white, times = total - slow, -model.ports.dt / np.log(decay)

    correlation = (products + products.T) / (2 * np.maximum(pairs, 1) * np.sqrt(np.outer(slow, slow)))
    np.fill_diagonal(correlation, 1.0)
    values, vectors = np.linalg.eigh(correlation)
    correlation = vectors * values.clip(_LEAST_EIGENVALUE) @ vectors.T
    slow = np.sqrt(slow * np.maximum(slow, held_out - white))
    spread = scale * np.sqrt(slow / correlation.diagonal())
    levels = zip(
        outputs, *(scale * np.sqrt([white, slow, _offsets(joined)])).tolist(), times.tolist(), strict=True
    )
    outputs = Channels(replace(c, noise=n, error=e, offset=o, error_time=t) for c, n, e, o, t in levels)
    ports = replace(model.ports, outputs=outputs)
    return model.replace(ports=ports, error_covariance=correlation * np.outer(spread, spread))
