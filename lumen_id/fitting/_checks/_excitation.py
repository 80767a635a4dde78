"""Measures of how much the inputs of a data set can reveal."""

import numpy as np
from scipy import fft, special
from scipy.signal import lfilter

from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import columns, gram, windows

_SPECTRUM, _IN_BAND = 2**14, 0.95  # the most samples in a periodogram, and the power in the bandwidth
_RICHEST, _WEAKEST = 12, 1e-3  # the highest order that is told, and the least relative eigenvalue that counts
_LAG_CYCLES = 0.4  # of the bandwidth's frequency, between lags: just under the Nyquist limit
_ROWS = 20_000  # of a regression
_LEVELS, _MOVE, _DWELL = 20, 0.1, 0.01  # in a range, a move's share of it, and a level's share of the time
_PLENTY = 1000  # moves, at which counting stops, so that a long record costs little
_SHIFT, _SHIFTED = 10, 100  # the most shifts of one input, and of all
_LENGTH_PER_SHIFT, _SAMPLES_PER_SHIFT = 10, 40  # samples that a shift needs, of a run and in all
_OWN_LAGS, _TIME_SCALES, _SCALE_RATIO = 8, 6, 3.0  # of an output's past, and of the inputs' low-pass filters
_LEAST_FREEDOM = 10  # degrees of freedom for an F-test


def bandwidths(training: Training) -> np.ndarray:
    """For each input, the frequency below which 95 % of its variation lies, in cycles per sample."""
    size = fft.next_fast_len(min(training.typical_length, _SPECTRUM))
    power = np.zeros((size // 2 + 1, len(training.ports.inputs)))
    for segment in training.segments:
        for piece in np.array_split(segment.inputs, -(-len(segment) // size)):
            taper = np.hanning(len(piece))[:, None]
            power += np.abs(fft.rfft((piece - piece.mean(axis=0)) * taper, size, axis=0)) ** 2
    return (power.cumsum(axis=0) >= _IN_BAND * power.sum(axis=0)).argmax(axis=0) / size


def excitation_order(training: Training, column: int, bandwidth: float) -> int:
    """The order of persistent excitation: how many directions an input's past spans. A sine has two.

    The lags are spaced by the input's own time scale, so that fast sampling does not look like poverty.
    """
    stride = max(1, int(min(_LAG_CYCLES / max(bandwidth, 1e-9), training.typical_length / (3 * _RICHEST))))
    lags, moments = stride * np.arange(_RICHEST), np.zeros((_RICHEST, _RICHEST))
    for segment in training.segments:
        starts = np.arange(0, len(segment) - lags[-1], max(1, training.samples // _ROWS))
        if len(starts):
            past = segment.inputs[starts[:, None] + lags, column].astype(np.float64)
            moments += gram(past - past.mean(axis=0), 0.0)
    strengths = np.linalg.eigvalsh(moments)
    return int((strengths > _WEAKEST * strengths[-1]).sum())


def moves_and_levels(training: Training, column: int) -> tuple[int, int]:
    """How often an input moves by a tenth of its range, and how many twentieths of it it dwells in."""
    channel, moves, dwell = training.ports.inputs[column], 0, np.zeros(_LEVELS)
    for segment in training.segments:
        values = segment.inputs[:, column] * channel.scale + channel.nominal
        share = (values - channel.low) / (channel.high - channel.low)
        dwell += np.bincount((_LEVELS * share).astype(int).clip(0, _LEVELS - 1), minlength=_LEVELS)
        anchor = share[0]
        for value in share[np.flatnonzero(np.diff(np.floor(2 * _LEVELS * share))) + 1]:
            if moves >= _PLENTY:
                break
            if abs(value - anchor) > _MOVE:
                moves, anchor = moves + 1, value
    return moves, int((dwell > _DWELL * dwell.sum()).sum())


def collinearity(training: Training) -> tuple[np.ndarray, np.ndarray]:
    """The share of each input's variance that the others explain, shifted or not, and which does most."""
    count = len(training.ports.inputs)
    by_data = training.typical_length // _LENGTH_PER_SHIFT, training.samples // (_SAMPLES_PER_SHIFT * count)
    reach = min(_SHIFT, _SHIFTED // count, *by_data)
    inputs, _ = windows(training, 2 * reach + 1, _ROWS // 2, recent=1)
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
    """The p-value of an F-test of "this input (column) does nothing to this output (row)".

    Each output is regressed on its own past and on the inputs, smoothed over several time scales.
    """
    ports, own = training.ports, _OWN_LAGS
    scales = min(_TIME_SCALES, 1 + int(np.log(training.typical_length / own) / np.log(_SCALE_RATIO)))
    poles = 1 - 1 / _SCALE_RATIO ** np.arange(scales)
    stride, banks, pasts = max(1, training.samples // _ROWS), [], []
    for segment in training.segments:
        changes, rows = segment.inputs - segment.inputs[0], np.arange(own, len(segment), stride)
        bank = np.stack([lfilter([1 - pole], [1, -pole], changes, axis=0) for pole in poles], axis=2)
        banks.append((bank + segment.inputs[0, :, None])[rows].reshape(len(rows), bank[0].size))
        pasts.append(segment.outputs[rows[:, None] - np.arange(own, -1, -1)])
    smoothed, past = np.concatenate(banks), np.concatenate(pasts)
    result = np.full((len(ports.outputs), len(ports.inputs)), np.nan)
    for j in range(len(ports.outputs)):
        # Where gaps leave few unbroken stretches, a missing past value counts as the mean.
        seen = np.isfinite(past[:, -1, j])
        table = np.column_stack([smoothed[seen], np.ones(seen.sum()), np.nan_to_num(past[seen, :, j])])
        if (freedom := len(table) - table.shape[1]) < _LEAST_FREEDOM:
            continue
        inverse = np.linalg.inv(gram(table))
        for i, tested in enumerate(np.arange(smoothed.shape[1]).reshape(len(ports.inputs), -1)):
            cross = inverse[tested, -1]
            rest = inverse[np.ix_(tested, tested)] - np.outer(cross, cross) / inverse[-1, -1]
            explained = cross @ np.linalg.solve(rest, cross) / inverse[-1, -1]
            result[j, i] = special.fdtrc(len(tested), freedom, explained * freedom / len(tested))
    return result
