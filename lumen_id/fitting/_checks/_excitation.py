"""Measures of how much the inputs of a data set can reveal."""

import numpy as np
from scipy import fft, special
from scipy.signal import lfilter

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, gram, typical_length, windows

RICHEST = 12


def bandwidths(training: Training) -> np.ndarray:
    """For each input, the frequency below which 95 % of its variation lies, in cycles per sample."""
    size = fft.next_fast_len(min(typical_length(training), 2**14))
    power = np.zeros((size // 2 + 1, len(training.ports.inputs)))
    for record in training.records:
        for piece in np.array_split(record.inputs, -(-len(record) // size)):
            taper = np.hanning(len(piece))[:, None]
            power += np.abs(fft.rfft((piece - piece.mean(axis=0)) * taper, size, axis=0)) ** 2
    return (power.cumsum(axis=0) >= 0.95 * power.sum(axis=0)).argmax(axis=0) / size


def excitation_order(training: Training, column: int, bandwidth: float) -> int:
    """How many independent directions an input's past spans, up to `RICHEST`. A sine has two.

    The lags are spaced by the input's own time scale, so that fast sampling does not look like poverty.
    """
    stride = max(1, int(min(0.4 / max(bandwidth, 1e-9), typical_length(training) / (3 * RICHEST))))
    lags, moments = stride * np.arange(RICHEST), np.zeros((RICHEST, RICHEST))
    for record in training.records:
        starts = np.arange(0, len(record) - lags[-1], max(1, training.samples // 20_000))
        if len(starts):
            past = record.inputs[starts[:, None] + lags, column].astype(np.float64)
            moments += gram(past - past.mean(axis=0), 0.0)
    strengths = np.linalg.eigvalsh(moments)
    return int((strengths > 1e-3 * strengths[-1]).sum())


def moves_and_levels(training: Training, column: int) -> tuple[int, int]:
    """How often an input moves by a tenth of its range, and how many twentieths of it it dwells in."""
    channel, moves, dwell = training.ports.inputs[column], 0, np.zeros(20)
    for record in training.records:
        share = (record.inputs[:, column] * channel.scale + channel.nominal - channel.low) / (
            channel.high - channel.low
        )
        dwell += np.bincount((20 * share).astype(int).clip(0, 19), minlength=20)
        anchor = share[0]
        # Counting stops at a number that is plenty, so a long record costs little.
        for value in share[np.flatnonzero(np.diff(np.floor(40 * share))) + 1]:
            if moves >= 1000:
                break
            if abs(value - anchor) > 0.1:
                moves, anchor = moves + 1, value
    return moves, int((dwell > 0.01 * dwell.sum()).sum())


def redundancy(training: Training) -> tuple[np.ndarray, np.ndarray]:
    """The share of each input's variance that the others explain, shifted or not, and which does most."""
    count = len(training.ports.inputs)
    reach = min(10, 100 // count, typical_length(training) // 10, training.samples // (40 * count))
    inputs = windows(training, 2 * reach + 1, 10_000)[0]
    shares, partners = np.zeros(count), np.zeros(count, int)
    if count < 2 or not len(inputs):
        return shares, partners
    table = columns(inputs.transpose(0, 2, 1))
    moments, owner = gram(table - table.mean(axis=0), 1e-8), np.repeat(np.arange(count), 2 * reach + 1)
    for i, now in enumerate(np.arange(count) * (2 * reach + 1) + reach):
        others = np.flatnonzero(owner != i)
        cross = moments[others, now]
        shares[i] = cross @ np.linalg.solve(moments[np.ix_(others, others)], cross) / moments[now, now]
        partners[i] = owner[others[np.argmax(cross**2 / moments.diagonal()[others])]]
    return shares, partners


def influence_p(training: Training) -> np.ndarray:
    """The p-value of "this input (column) does nothing to this output (row)".

    Each output is regressed on its own past and on the inputs, smoothed over several time scales.
    """
    ports, own = training.ports, 8
    poles = 1 - 1 / 3.0 ** np.arange(min(6, 1 + int(np.log(typical_length(training) / 8) / np.log(3))))
    stride, banks, pasts = max(1, training.samples // 20_000), [], []
    for record in training.records:
        bank = np.stack(
            [lfilter([1 - p], [1, -p], record.inputs - record.inputs[0], axis=0) for p in poles], axis=2
        )
        rows = np.arange(own, len(record), stride)
        banks.append((bank + record.inputs[0, :, None])[rows].reshape(len(rows), bank[0].size))
        pasts.append(record.outputs[rows[:, None] - np.arange(own, -1, -1)])
    smoothed, past = np.concatenate(banks), np.concatenate(pasts)
    result = np.full((len(ports.outputs), len(ports.inputs)), np.nan)
    for j in range(len(ports.outputs)):
        # Where gaps leave few unbroken stretches, a missing past value counts as the mean.
        seen = np.isfinite(past[:, -1, j])
        table = np.column_stack([smoothed[seen], np.ones(seen.sum()), np.nan_to_num(past[seen, :, j])])
        freedom = len(table) - table.shape[1]
        if freedom < 10:
            continue
        inverse = np.linalg.inv(gram(table))
        for i, tested in enumerate(np.arange(smoothed.shape[1]).reshape(len(ports.inputs), -1)):
            cross = inverse[tested, -1]
            rest = inverse[np.ix_(tested, tested)] - np.outer(cross, cross) / inverse[-1, -1]
            explained = cross @ np.linalg.solve(rest, cross) / inverse[-1, -1]
            result[j, i] = special.fdtrc(len(tested), freedom, explained * freedom / len(tested))
    return result
