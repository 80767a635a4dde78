"""The names of diagnoses, and the labels of runs."""

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError
from lumen_id.datasets import channel_name, describe
from lumen_id.datasets.internal import HEALTHY, encode_labels, is_text

UNKNOWN, UNDECIDED = "unknown", "undecided"
NO_FAULT = frozenset({HEALTHY, UNKNOWN, UNDECIDED, ""})  # labels that name no fault
SEPARATOR = "|"  # between the names in one cell of a diagnosis


def run_labels(run: xr.Dataset, label: str) -> np.ndarray:
    """Each sample's label: ``healthy`` in any letter case, and empty where there is none."""
    values = run.variables[channel_name(run, label)].values
    if not is_text(values):
        if np.isnan(values).all():
            return np.full(len(values), "", object)
        raise LumenError(
            f"The label '{label}' of {describe(run)} holds numbers. Use the faults' names, and '{HEALTHY}'."
        )
    codes, names = encode_labels(values)
    names = ["" if name == "nan" else name.strip() for name in names]
    return np.array([HEALTHY if name.casefold() == HEALTHY else name for name in names], object)[codes]
