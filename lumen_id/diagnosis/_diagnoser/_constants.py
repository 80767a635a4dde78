"""Commands and conditions that never moved in the healthy data. No model knows them, so any change is outside."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from lumen_id.datasets import channel_matrix, has_channel


class Constant(NamedTuple):
    name: str
    unit: str
    value: float
    is_condition: bool


def logged_constants(constants: Sequence[Constant], run: xr.Dataset) -> np.ndarray:
    """Samples by constants. One that the run lacks is NaN."""
    values = np.full((run.sizes["time"], len(constants)), np.nan)
    for column, constant in zip(values.T, constants, strict=True):
        if has_channel(run, constant.name):
            column[:] = channel_matrix(run, [constant.name], [constant.unit])[:, 0]
    return values
