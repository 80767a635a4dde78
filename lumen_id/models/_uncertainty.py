"""Confidence intervals of anything that a model gives, from the deviations that its fit left in it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lumen_id.models._model import Model, linearised

_STEP = 1e-5  # of a deviation, for a central difference


class Interval(NamedTuple):
    """``value ± half_width``. The width is NaN where the model does not know its uncertainty."""

    value: np.ndarray
    half_width: np.ndarray


def half_width(changes: np.ndarray, level: float = 0.95) -> np.ndarray:
    """Of the interval of a figure that a model's deviations move by these ``changes``, by Student's t."""
    from scipy.special import stdtrit

    return stdtrit(len(changes) - 1, 0.5 + level / 2) * np.linalg.norm(changes, axis=0)


def interval(model: Model, quantity: Callable[[Model], ArrayLike], level: float = 0.95) -> Interval:
    """A smooth ``quantity`` of a model, with its interval by the delta method."""
    value = np.asarray(quantity(model), np.float64)
    if model.deviations is None:
        return Interval(value, np.full(value.shape, np.nan))
    ends = [[quantity(model.shifted(step * row)) for row in model.deviations] for step in (_STEP, -_STEP)]
    changes = np.subtract(*np.array(ends, np.float64)) / (2 * _STEP)
    return Interval(value, half_width(changes, level))


def static_gains(model: Model, inputs: ArrayLike | None = None) -> Interval:
    """The settled change of each output (row) per unit of each input, or NaN if the model does not settle."""
    held = model.complete_inputs(inputs)
    if not model.settles(held):
        return Interval(*np.full((2, len(model.ports.outputs), len(held)), np.nan))
    return interval(model, lambda m: linearised(m.kernel, m.rest_state(held)[: m.order], held).static_gain())
