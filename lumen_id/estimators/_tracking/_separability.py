"""Which health factors a run cannot tell apart."""

from collections.abc import Sequence

import numpy as np

_ALIKE = 0.9  # the correlation of errors above which two factors count as one
_UNSEEN = 0.7  # a factor that keeps this share of its first doubt was not observed


def inseparable(names: Sequence[str], covariance: np.ndarray, prior: np.ndarray) -> list[list[str]]:
    """Groups of factors whose errors trade off, so that only a combination of them is known.

    Two factors belong together if their errors are nearly fully correlated once the others are known, and
    neither is well known alone. ``prior`` holds each factor's standard deviation before any data.
    """
    deviations = np.sqrt(np.diag(covariance))
    doubtful = deviations > 0.15 * prior
    if doubtful.sum() < 2:
        return []
    scale = np.where(deviations > 0, deviations, 1.0)
    precision = np.linalg.pinv(covariance / np.outer(scale, scale), hermitian=True)
    alike = np.abs(precision) > _ALIKE * np.sqrt(np.abs(np.outer(np.diag(precision), np.diag(precision))))
    linked = alike & np.outer(doubtful, doubtful) | np.eye(len(names), dtype=bool)
    for _ in range(len(names).bit_length()):  # each round doubles the length of the chains
        linked = linked @ linked
    groups = {tuple(np.flatnonzero(row)) for row in linked if row.sum() > 1}
    return [[names[index] for index in group] for group in sorted(groups)]


def unobserved(names: Sequence[str], deviations: np.ndarray, prior: np.ndarray) -> list[str]:
    """The factors about which the run said next to nothing."""
    return [name for name, share in zip(names, deviations / prior, strict=True) if share > _UNSEEN]
