"""Bad samples that only a fitted model shows: in fast, nonlinear moves, where the first screen allows much."""

import copy
from dataclasses import replace

import numpy as np

from lumen_id.datasets.internal import Stretches, add_to_account
from lumen_id.estimators.internal import MATERIAL, residual_glitches
from lumen_id.fitting._data._training import Segment, Training
from lumen_id.models import Model

_BLOCK = 2**16  # samples that are screened at a time


def without_late_outliers(training: Training, model: Model) -> Training | None:
    """``training`` without the glitches in the model's residuals, or None if they are too small to matter."""
    if model.summary["unstable"]:  # It has no free run.
        return None
    outputs, found = training.ports.outputs, []
    total, spoiled = np.zeros((2, len(outputs)))
    for batch in _batches(training):
        readings = np.concatenate([piece.outputs for _, piece in batch], dtype=np.float64)
        predicted = np.concatenate([_free_run(model, piece) for _, piece in batch])
        inputs = np.concatenate([piece.inputs for _, piece in batch], dtype=np.float64)
        stretches = Stretches(np.array([len(piece) for _, piece in batch]))
        residuals, marks = residual_glitches(readings, predicted, inputs, stretches)
        total += np.nansum(residuals**2, axis=0)
        spoiled += np.sum(residuals**2, axis=0, where=marks)
        for (i, piece), own in zip(batch, stretches.split(marks), strict=True):
            found += [(i, j, piece.offset + np.flatnonzero(bad)) for j, bad in enumerate(own.T) if bad.any()]
    if not (spoiled > MATERIAL * total).any():
        return None
    segments, account = list(training.segments), copy.deepcopy(training.outliers)
    for i in {i for i, _, _ in found}:
        segments[i] = replace(segments[i], outputs=segments[i].outputs.copy())
    for i, j, rows in found:
        segment, channel = segments[i], outputs[j]
        times, values = segment.start + training.ports.dt * rows, segment.outputs[rows, j]
        add_to_account(account, channel.name, segment.name, times, channel.nominal + channel.scale * values)
        segment.outputs[rows, j] = np.nan
    return replace(training, segments=tuple(segments), outliers=account)


def _batches(training: Training) -> list[list[tuple[int, Segment]]]:
    """Pieces of the segments, each with its segment's place, in groups of about a block."""
    batches, size = list[list[tuple[int, Segment]]](), _BLOCK
    for i, segment in enumerate(training.segments):
        for start in range(0, len(segment), _BLOCK):
            if size >= _BLOCK:
                batches.append([])
                size = 0
            batches[-1].append((i, piece := segment.piece(slice(start, start + _BLOCK))))
            size += len(piece)
    return batches


def _free_run(model: Model, piece: Segment) -> np.ndarray:
    """The outputs from rest, standardised."""
    inputs, outputs = model.ports.inputs, model.ports.outputs
    predicted = model.simulate(inputs.array("nominal") + inputs.array("scale") * piece.inputs)
    return (predicted - outputs.array("nominal")) / outputs.array("scale")
