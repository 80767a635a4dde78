"""Stretches of the training data, for the regressions that start a fit."""

import numpy as np

from lumen_id.fitting._data._training import Training

_COMPLETE = 0.4  # of the windows: enough to do without interpolation, which blurs a fast response


def windows(
    training: Training, length: int, limit: int, *, shifted: bool = False, complete: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Up to ``limit`` evenly spread windows of inputs and of outputs, as (window, sample, channel).

    None crosses the end of a run. Windows with missing outputs are left out. Where that would leave few,
    and unless ``complete`` is set, those outputs are interpolated instead. ``shifted`` takes the dead times out.
    A run at rest is extended into its past.
    """
    ports, input_parts, output_parts, sources = training.ports, [], [], []
    share = min(1.0, limit / training.samples)
    for record in training.records:
        first = -min(length // 2, len(record) // 4) if record.at_rest else 0
        last = len(record) - length - (int(ports.outputs.delays.max()) if shifted else 0)
        if last < first or np.isnan(record.outputs).all(axis=0).any():
            continue
        starts = np.linspace(first, last, max(1, int(share * (last - first + 1)))).round().astype(int)
        index = (starts[:, None] + np.arange(length))[..., None]
        input_index = np.maximum(index - ports.inputs.delays * shifted, 0)
        output_index = np.maximum(index + ports.outputs.delays * shifted, 0)
        input_parts.append(record.inputs[input_index, np.arange(len(ports.inputs))])
        output_parts.append(record.outputs[output_index, np.arange(len(ports.outputs))])
        sources.append((record, output_index))
    if not input_parts:
        return np.empty((0, length, len(ports.inputs))), np.empty((0, length, len(ports.outputs)))
    inputs, outputs = np.concatenate(input_parts), np.concatenate(output_parts)
    whole = ~np.isnan(outputs).any(axis=(1, 2))
    if not complete and whole.mean() < _COMPLETE:
        channels = np.arange(len(ports.outputs))
        return inputs, np.concatenate(
            [interpolated(record.outputs)[rows, channels] for record, rows in sources]
        )
    return inputs[whole], outputs[whole]


def interpolated(outputs: np.ndarray) -> np.ndarray:
    """``outputs`` with their gaps bridged. A channel without any value stays NaN."""
    if not np.isnan(outputs).any():
        return outputs
    outputs = outputs.copy()
    for column in outputs.T:
        missing = np.isnan(column)
        if missing.all():
            continue
        column[missing] = np.interp(np.flatnonzero(missing), np.flatnonzero(~missing), column[~missing])
    return outputs


def typical_length(training: Training) -> int:
    """The length of the run that holds the median sample."""
    lengths = np.sort([len(record) for record in training.records])
    return int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)])


def columns(*blocks: np.ndarray) -> np.ndarray:
    """Blocks of windows side by side, one row per window."""
    return np.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1, dtype=np.float64)


def gram(matrix: np.ndarray, ridge: float = 1e-9) -> np.ndarray:
    """``matrix.T @ matrix``, made safely positive definite."""
    return matrix.T @ matrix + ridge * len(matrix) * np.eye(matrix.shape[1])
