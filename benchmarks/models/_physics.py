"""Grey boxes for two public benchmarks, written from their descriptions of the rigs."""

import numpy as np

from lumen_id.models import GreyBox, Parameter


def _tanks(x: np.ndarray, u: np.ndarray, p: np.ndarray) -> tuple[tuple[float, float], tuple[float]]:
    """Two tanks in series, by Torricelli's law. Part of the upper one's overflow lands in the lower one."""
    upper, lower = x[0], x[1]
    for _ in range(2):
        between = p[0] * np.sqrt(max(upper, 1e-6)) + p[7] * upper
        upper += 2 * (p[3] * (u[0] - p[9]) - between)
        spill = max(upper - 10.0, 0.0)
        upper -= spill
        lower += 2 * (p[1] * between - p[2] * np.sqrt(max(lower, 1e-6)) - p[8] * lower) + p[4] * spill
        lower = min(lower, p[6] - p[5])
    return (upper, lower), (min(x[1] + p[5], 10.0),)


def cascaded_tanks() -> GreyBox:
    parameters = {
        "upper_outflow": Parameter(0.05, 0, 0.2),
        "area_ratio": Parameter(1.0, 0.2, 3),
        "lower_outflow": Parameter(0.05, 0, 0.2),
        "pump": Parameter(0.04, 0, 0.2),
        "spill_share": Parameter(0.5, 0, 2),
        "sensor_offset": Parameter(1.0, -2, 4),
        "brim": Parameter(10.2, 10, 12),
        "upper_laminar": Parameter(0.0, -0.02, 0.02),
        "lower_laminar": Parameter(0.0, -0.02, 0.02),
        "pump_threshold": Parameter(1.0, -2, 3),
    }
    return GreyBox(
        _tanks,
        dt=4.0,
        inputs=["u_0"],
        outputs=["y_0"],
        parameters=parameters,
        state=[5.0, 5.0],
        state_scale=[2.0, 2.0],
    )


def _axis(x: np.ndarray, u: np.ndarray, p: np.ndarray) -> tuple[tuple[float, float], tuple[float]]:
    """A mass with viscous and Coulomb friction that may differ with the direction of travel."""
    direction = x[1] / np.sqrt(x[1] ** 2 + p[5] ** 2)
    acceleration = p[0] * u[0] - (p[1] + p[4] * direction) * x[1] - p[2] * direction - p[3]
    return (x[0] + 1e-3 * x[1], x[1] + 1e-3 * acceleration), (x[0],)


def emps() -> GreyBox:
    parameters = {
        "drive": Parameter(0.4, 0.1, 1),
        "viscous": Parameter(2.0, 0, 6),
        "coulomb": Parameter(0.2, 0, 1),
        "offset": Parameter(0.0, -0.2, 0.2),
        "asymmetry": Parameter(0.0, -1, 1),
        "creep_speed": Parameter(0.002, 0.0005, 0.02),
    }
    return GreyBox(
        _axis,
        dt=1e-3,
        inputs=["u_0"],
        outputs=["y_0"],
        parameters=parameters,
        state=[0.1, 0.0],
        state_scale=[0.1, 0.1],
    )
