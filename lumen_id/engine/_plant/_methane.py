"""Methane properties from CoolProp, tabulated over enthalpy and pressure for the compiled code."""

from pathlib import Path

import numpy as np

from lumen_id._errors import import_extra
from lumen_id._files import PathLike, atomic

TABLE_FILE = Path(__file__).parents[1] / "data" / "methane.npy"

# Enthalpy is in kJ/kg above the liquid at its normal boiling point, and pressure in bar.
ENTHALPY_STEP, ENTHALPY_COUNT = 20.0, 176
PRESSURE_STEP, PRESSURE_COUNT = 5.0, 37


def tabulate() -> np.ndarray:
    """Temperature (K) and pressure over density (kJ/kg), by enthalpy and pressure.

    Enthalpy starts at one step, as does pressure. CoolProp extrapolates its equation of state above 625 K.
    """
    coolprop = import_extra("CoolProp.CoolProp", "calibration")
    fluid = coolprop.AbstractState("HEOS", "Methane")
    table = np.empty((ENTHALPY_COUNT, PRESSURE_COUNT, 2), np.float32)
    for j in range(PRESSURE_COUNT):
        pressure = (j + 1) * PRESSURE_STEP * 1e5
        hot = []
        for temperature in np.arange(600.0, 1200.0, 2.0):
            fluid.update(coolprop.PT_INPUTS, pressure, temperature)
            hot.append((fluid.hmass(), temperature, pressure / fluid.rhomass() / 1e3))
        enthalpies, *columns = np.transpose(hot)
        for i in range(ENTHALPY_COUNT):
            enthalpy = (i + 1) * ENTHALPY_STEP * 1e3
            if enthalpy > enthalpies[0]:
                table[i, j] = [np.interp(enthalpy, enthalpies, column) for column in columns]
            else:
                fluid.update(coolprop.HmassP_INPUTS, enthalpy, pressure)
                table[i, j] = fluid.T(), pressure / fluid.rhomass() / 1e3
    return table


def write_table(path: PathLike) -> None:
    """Write what `TABLE_FILE` holds."""
    table = tabulate()
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.save(file, table)
