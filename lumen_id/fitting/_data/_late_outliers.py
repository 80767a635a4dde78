"""Bad samples that only a fitted model shows: in fast, nonlinear moves, where the first screen allows much."""

import copy
from dataclasses import replace

import numpy as np

from lumen_id.datasets.internal import Stretches, add_to_account, sensor_glitches
from lumen_id.fitting._data._training import Segment, Training
from lumen_id.models import Model

_BLOCK = 2**16  # samples that are screened at a time
_MATERIAL = 0.05  # of an output's squared error: glitches that make up less are not worth another fit
_DIVERGED = 1e6  # standard deviations: a residual this large says nothing of the sensor


def without_late_outliers(training: Training, model: Model) -> Training | None:
    """``training`` without the glitches in the model's residuals, or None if they are too small to matter."""
    outputs, found = training.ports.outputs, []
    total, spoiled = np.zeros((2, len(outputs)))
    for batch in _batches(training):
        residuals = np.concatenate([_residuals(model, piece) for _, piece in batch])
        inputs = np.concatenate([piece.inputs for _, piece in batch], dtype=np.float64).T
        stretches = Stretches(np.array([len(piece) for _, piece in batch]))
        marks = np.column_stack([sensor_glitches(column, inputs, stretches) for column in residuals.T])
        total += np.nansum(residuals**2, axis=0)
        spoiled += np.sum(residuals**2, axis=0, where=marks)
        for (i, piece), own in zip(batch, stretches.split(marks), strict=True):
            found += [(i, j, piece.offset + np.flatnonzero(bad)) for j, bad in enumerate(own.T) if bad.any()]
    if not (spoiled > _MATERIAL * total).any():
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


def _residuals(model: Model, piece: Segment) -> np.ndarray:
    """Of a free run from rest, standardised. A wrong start leaves a smooth error, which is no glitch."""
    inputs, outputs = model.ports.inputs, model.ports.outputs
    predicted = model.simulate(inputs.array("nominal") + inputs.array("scale") * piece.inputs)
    residuals = piece.outputs - (predicted - outputs.array("nominal")) / outputs.array("scale")
    return np.where(np.abs(residuals) < _DIVERGED, residuals, np.nan)
