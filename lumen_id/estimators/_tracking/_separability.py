"""Which health factors a run cannot tell apart."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components

_ALIKE = 0.9  # the partial correlation of errors above which two factors count as one
# Shares of its prior standard deviation: a factor that keeps more is not well known, or was not observed.
_UNCERTAIN, _UNSEEN = 0.15, 0.7


def inseparable(names: Sequence[str], covariance: np.ndarray, prior: np.ndarray) -> list[list[str]]:
    """Groups of factors whose errors trade off, so that only a combination of them is known.

    Two factors belong together if their errors are nearly fully correlated once the others are known, and
    neither is well known alone. ``prior`` holds each factor's standard deviation before any data.
    """
    deviations = np.sqrt(np.diag(covariance))
    uncertain = deviations > _UNCERTAIN * prior
    scale = np.where(deviations > 0, deviations, 1.0)
    precision = np.linalg.pinv(covariance / np.outer(scale, scale), hermitian=True)
    alike = np.abs(precision) > _ALIKE * np.sqrt(np.abs(np.outer(np.diag(precision), np.diag(precision))))
    count, groups = connected_components(alike & np.outer(uncertain, uncertain), directed=False)
    return [group for g in range(count) if len(group := np.compress(groups == g, names).tolist()) > 1]


def unobserved(names: Sequence[str], deviations: np.ndarray, prior: np.ndarray) -> list[str]:
    """The factors about which the run said next to nothing."""
    return [name for name, share in zip(names, deviations / prior, strict=True) if share > _UNSEEN]
