"""Which gaps in a channel are usual."""

from collections.abc import Sequence

import numpy as np

from lumen_id.datasets.internal import stretches_of

BRIEF_GAP = 5  # samples for which any signal may be missing without an alarm
SLOWEST = 50  # samples for which a sensor is awaited before it has shown its rate
GAP_MARGIN = 3  # a sensor is missing once a gap is this many times its usual ones, and a brief gap more
_RARE = 0.01  # the share of samples that brief gaps may take up and still be mishaps


def usual_gaps(series: Sequence[np.ndarray]) -> np.ndarray:
    """The longest gap of each column that sets a precedent, in samples.

    Rare, brief gaps set none. Nor does a run that lacks the channel throughout.
    """
    longest = np.zeros(series[0].shape[1])
    for j in range(len(longest)):
        masks = [missing for values in series if not (missing := np.isnan(values[:, j])).all()]
        gaps = np.concatenate([[0], *(np.diff(stretches_of(missing)).ravel() for missing in masks)])
        if gaps.max() > BRIEF_GAP or gaps.sum() > _RARE * sum(map(len, masks)):
            longest[j] = gaps.max()
    return longest


def bridged(values: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """``values`` with a straight line across each gap that is longer than is ``usual`` for its column."""
    filled = values.copy()
    for column, longest in zip(filled.T, usual, strict=True):
        missing = np.isnan(column)
        known, gaps = np.flatnonzero(~missing), stretches_of(missing)
        for first, end in gaps[np.diff(gaps).ravel() > longest] if len(known) else ():
            column[first:end] = np.interp(np.arange(first, end), known, column[known])
    return filled
