"""What the equations of both engines share: lines, turbine inlets, valves and Jacobians, compiled."""

from collections import namedtuple
from collections.abc import Iterable
from typing import Any

import numpy as np

from lumen_id._compiled import inline, jit, pasted


def places(names: Iterable[str], start: int) -> Any:
    """Consecutive indices by name, in a form that compiled code reads as constants."""
    fields = list(names)
    return namedtuple("Places", fields)(*range(start, start + len(fields)))


@inline
def line_flow(drop: float, linear: float, quadratic: float) -> float:
    """The flow that loses ``drop`` = linear * flow + quadratic * flow². None runs backwards."""
    drop = max(drop, 0.0)
    return 2.0 * drop / (linear + np.sqrt(linear * linear + 4.0 * quadratic * drop))


@inline
def power_08(x: float) -> float:
    """x to the power 0.8, within 0.5 % from 0.4 to 2.5, at a fraction of the cost."""
    return 0.8 * np.sqrt(x * np.sqrt(x)) + 0.2 * x


@inline
def turbine_area(area: float, curve: float, opening: float, nozzle: float) -> float:
    """A valve and its turbine's nozzle in series, as one choked throat."""
    valve = area * opening * (1.0 + curve * (opening - 1.0))
    return valve * nozzle / np.sqrt(valve * valve + nozzle * nozzle + 1e-9)


@jit
def valve_travel(
    position: float, speed: float, target: float, time: float, top: float, push: float
) -> tuple[float, float]:
    """Position and speed after ``time`` on the fastest path to ``target`` within both limits. It is exact."""
    sign = 1.0 if target - position >= speed * abs(speed) / (2.0 * push) else -1.0
    distance, start = sign * (target - position), sign * speed
    peak = min(np.sqrt(max(push * distance + 0.5 * start * start, 0.0)), top)
    rise = abs(peak - start) / push
    if time < rise:
        end = start + (peak - start) * time / rise
        return position + sign * 0.5 * (start + end) * time, sign * end
    covered, braking = 0.5 * (start + peak) * rise, peak / push
    cruise = max(distance - covered - 0.5 * peak * braking, 0.0) / max(peak, 1e-300)
    if time < rise + cruise:
        return position + sign * (covered + peak * (time - rise)), sign * peak
    left = max(rise + cruise + braking - time, 0.0)
    return target - sign * 0.5 * push * left * left, sign * push * left


@pasted
def differences(
    sample: Any, param: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, shape: Any, spare: int
) -> None:
    """The Jacobian of ``sample``, whose result at ``z`` is in ``out``. It overwrites ``work[spare:]``."""
    rows, columns = shape
    for column in range(columns):
        value = z[column]
        # Openings and lost shares stop at 1, so their differences go towards the middle.
        change = 1e-7 * (1.0 + abs(value)) * (-1.0 if value > 0.5 else 1.0)
        z[column] = value + change
        sample(param, layout, z, work, np.int64(spare), work)
        z[column] = value
        for row in range(rows):
            jacobian[row * columns + column] = (work[spare + row] - out[row]) / change
