"""Unit conversion."""

import numpy as np

from lumen_id._errors import LumenError


def convert(values: np.ndarray, unit: str, wanted: str, what: str) -> np.ndarray:
    """Convert values where both units are known."""
    if not unit or not wanted or unit == wanted:
        return values
    import pint

    try:
        return pint.Quantity(values, unit).to(wanted).magnitude
    except pint.PintError as error:
        raise LumenError(f"{what} is in {unit}, which cannot be converted to {wanted}.") from error
