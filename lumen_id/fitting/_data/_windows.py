"""Windows of the training data, for the regressions that check it and that start a fit."""

from dataclasses import replace

import numpy as np

from lumen_id.fitting._data._training import Training

COMPLETE = 0.4  # of the windows: enough to do without interpolation, which blurs a fast response


def shifted_rows(values: np.ndarray, rows: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """``values`` at ``rows``, each channel later by its shift. Before the first sample, that sample holds."""
    if len(shifts) and (shifts == shifts[0]).all():
        return values.take(np.maximum(rows + shifts[0], 0), axis=0)
    result = np.empty((*rows.shape, len(shifts)), values.dtype)
    for shift in np.unique(shifts):
        channels = np.flatnonzero(shifts == shift)
        result[..., channels] = values[np.maximum(rows + shift, 0)[..., None], channels]
    return result


def delayed_inputs(training: Training) -> np.ndarray:
    """The inputs of all segments end to end, as the model feels them."""
    shifts = -training.ports.inputs.delays
    return np.vstack([shifted_rows(s.inputs, np.arange(len(s)), shifts) for s in training.segments])


def windows(
    training: Training,
    length: int,
    limit: int,
    *,
    shifted: bool = False,
    complete: bool = False,
    recent: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Up to ``limit`` evenly spread windows of inputs and of outputs, as (window, sample, channel).

    None crosses the end of a run. Windows with missing outputs are left out. Where that would leave few,
    and unless ``complete`` is set, those outputs are interpolated instead. ``shifted`` takes the dead times out.
    A run at rest is extended into its past. With ``recent``, only so many last samples of the outputs are given.
    """
    before, after = -training.ports.inputs.delays * shifted, training.ports.outputs.delays * shifted
    share, sources = min(1.0, limit / training.samples), []
    for segment in training.segments:
        first = -min(length // 2, len(segment) // 4) if segment.at_rest else 0
        last = len(segment) - length - int(after.max())
        if last >= first and not np.isnan(segment.outputs).all(axis=0).any():
            starts = np.linspace(first, last, max(1, int(share * (last - first + 1)))).round().astype(int)
            sources.append((segment, starts[:, None] + np.arange(length)))
    if not sources:
        return np.empty((0, length, len(before))), np.empty((0, length, len(after)))
    whole = [_without_gaps(segment.outputs, rows, after) for segment, rows in sources]
    if complete or np.concatenate(whole).mean() >= COMPLETE:
        sources = [(segment, rows[kept]) for (segment, rows), kept in zip(sources, whole, strict=True)]
    else:
        sources = [(replace(s, outputs=interpolated(s.outputs)), rows) for s, rows in sources]
    return (
        np.concatenate([shifted_rows(segment.inputs, rows, before) for segment, rows in sources]),
        np.concatenate(
            [shifted_rows(segment.outputs, rows[:, -recent:], after) for segment, rows in sources]
        ),
    )


def _without_gaps(outputs: np.ndarray, rows: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Which windows of ``rows`` have every output."""
    gaps = np.zeros(len(rows), bool)
    for j in np.flatnonzero(np.isnan(outputs).any(axis=0)):
        gaps |= np.isnan(shifted_rows(outputs[:, j, None], rows, shifts[j, None])).any(axis=(1, 2))
    return ~gaps


def interpolated(outputs: np.ndarray) -> np.ndarray:
    """``outputs`` with their gaps bridged. A channel without any value stays NaN."""
    outputs = outputs.copy()
    for column, missing in zip(outputs.T, np.isnan(outputs).T, strict=True):
        if missing.any() and not missing.all():
            column[missing] = np.interp(np.flatnonzero(missing), np.flatnonzero(~missing), column[~missing])
    return outputs


def columns(*blocks: np.ndarray) -> np.ndarray:
    """Blocks of windows side by side, one row per window."""
    return np.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1, dtype=np.float64)


def gram(matrix: np.ndarray, ridge: float = 1e-9) -> np.ndarray:
    """``matrix.T @ matrix``, made safely positive definite."""
    return matrix.T @ matrix + ridge * len(matrix) * np.eye(matrix.shape[1])


def least_squares(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The coefficients, a row for each target, from the normal equations."""
    return np.linalg.solve(gram(regressors), regressors.T @ targets).T
