"""What stored runs and other programs' HDF5 and netCDF files have in common: opening, and CF packing."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lumen_id._errors import LumenError

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def open_hdf5(path: Path, **options: Any) -> Any:
    """The file, open for reading. HDF5 locks or flags a file while another program writes it."""
    import h5py

    try:
        return h5py.File(path, "r", **options)
    except OSError as error:
        if isinstance(error, BlockingIOError) or "already open for write" in str(error):
            raise LumenError(
                f"{path} is open for writing in another program. Close it there, or wait until it is written."
            ) from error
        raise


def unpack(values: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    """Apply the scale and offset of the CF conventions, with NaN for their fill values."""
    packing = {key: attributes[key] for key in PACKING if key in attributes}
    if values.dtype.kind not in "fiu" or all(np.all(value != value) for value in packing.values()):
        return values
    packed = xr.Dataset({"values": ([f"axis_{n}" for n in range(values.ndim)], values, packing)})
    with warnings.catch_warnings(action="ignore"):  # of several fill values, all of which it applies
        return xr.decode_cf(packed)["values"].values
