"""Bad samples that only a fitted model shows: in fast, nonlinear moves, where the first screen allows much."""

import copy
from dataclasses import replace

import numpy as np

from lumen_id.datasets.internal import Stretches, add_to_account, sensor_glitches
from lumen_id.fitting._data._training import Record, Training
from lumen_id.models import Model

_BLOCK = 2**16  # samples that are screened at a time
_MATERIAL = 0.05  # of an output's squared error: glitches that make up less are not worth another fit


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
        for (i, piece), own in zip(batch, np.split(marks, stretches.lengths.cumsum()[:-1]), strict=True):
            found += [
                (i, j, piece.offset + np.flatnonzero(own[:, j])) for j in np.flatnonzero(own.any(axis=0))
            ]
    if not (spoiled > _MATERIAL * total).any():
        return None
    records, account = list(training.records), copy.deepcopy(training.outliers)
    for i in {i for i, _, _ in found}:
        records[i] = replace(records[i], outputs=records[i].outputs.copy())
    for i, j, rows in found:
        record, channel = records[i], outputs[j]
        times, values = record.start + training.ports.dt * rows, record.outputs[rows, j]
        add_to_account(account, channel.name, record.name, times, channel.nominal + channel.scale * values)
        record.outputs[rows, j] = np.nan
    return replace(training, records=tuple(records), outliers=account)


def _batches(training: Training) -> list[list[tuple[int, Record]]]:
    """Pieces of the records, each with its record's place, in groups of about a block."""
    batches, size = list[list[tuple[int, Record]]](), _BLOCK
    for i, record in enumerate(training.records):
        for start in range(0, len(record), _BLOCK):
            if size >= _BLOCK:
                batches.append([])
                size = 0
            batches[-1].append((i, record.piece(start, start + _BLOCK)))
            size += len(batches[-1][-1][1])
    return batches


def _residuals(model: Model, piece: Record) -> np.ndarray:
    """Of a free run from rest, standardised. A wrong start leaves a smooth error, which is no glitch."""
    inputs, outputs = model.ports.inputs, model.ports.outputs
    predicted = model.simulate(inputs.array("nominal") + inputs.array("scale") * piece.inputs)
    residuals = piece.outputs - (predicted - outputs.array("nominal")) / outputs.array("scale")
    return np.where(np.abs(residuals) < 1e6, residuals, np.nan)
