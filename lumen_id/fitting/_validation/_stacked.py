"""Intervals as `models.internal.interval` gives them, for figures that are computed in stages.

An array that is *stacked* has the model's own figure first along axis 0, and then that of the model moved a little
along each of its deviations. A model that has no deviations gives intervals of NaN.
"""

from collections.abc import Callable

import numpy as np

from lumen_id.models import Model
from lumen_id.models.internal import half_width

_SHIFT = 1e-6  # of a deviation; small, since a slow pole makes a gain far from linear in the parameters


def stack(model: Model, quantity: Callable[[Model], np.ndarray]) -> np.ndarray:
    rows = () if model.deviations is None else model.deviations
    return np.array([quantity(model), *(quantity(model.shifted(_SHIFT * row)) for row in rows)])


def changes_of(stacked: np.ndarray) -> np.ndarray:
    """How far each deviation moves a stacked figure."""
    return (stacked[1:] - stacked[0]) / _SHIFT


def width_of(stacked: np.ndarray) -> np.ndarray:
    return half_width(changes_of(stacked))
