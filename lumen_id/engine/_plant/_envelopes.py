"""Where the valves stand and how far they may move, and the engine's limits."""

from dataclasses import dataclass, replace

from lumen_id._errors import check_choice
from lumen_id.control import Limit

# TFV, TOV and BPV are published. The other three are assumed, and their areas fitted to suit.
OPENINGS_AT_40_BAR = (0.30, 0.21, 0.30, 0.35, 0.55, 0.73)

# DLR's limits and penalties. With two or four valves, the last three are only reported.
LIMITS = (
    Limit("r_of", 2.5, 4.0),
    Limit("t_turbine", high=700.0),
    Limit("n_otp", high=28_000.0),
    Limit("n_ftp", high=50_000.0),
    Limit("p_rc", low=46.0),
    Limit("t_lng", 210.0, 300.0),
    Limit("momentum_ratio", low=10.0),
    Limit("coolant_margin", low=1.0, penalty=0.2),
)

# Assumed red lines, at which the test stand ends a firing.
SHUTDOWN = (
    Limit("p_cc", 12.0, 110.0),
    Limit("r_of", 1.0, 10.0),
    Limit("t_turbine", high=1000.0),
    Limit("n_otp", high=35_000.0),
    Limit("n_ftp", high=62_000.0),
)


@dataclass(frozen=True)
class Envelope:
    """One way to run the engine.

    Attributes:
        openings: Of all six valves: typical for those that are commanded, fixed for the rest.
        ranges: Of each commanded valve.
        pressures: The range of chamber pressure set points, in bar.
        reserve: The share by which a set point, at rest, stays clear of every enforced limit.
    """

    openings: tuple[float, ...]
    ranges: tuple[tuple[float, float], ...]
    pressures: tuple[float, float]
    reserve: float = 0.03


MIXTURE_RATIOS = (3.0, 3.8)
# The set points of DLR's hot fires with four valves, at 40 and at 60 bar. Its schedule of the coolant flow was not
# found, so that runs straight between the flows that it has published for those pressures.
HOT_FIRE = {"p_cc": (40.0, 60.0), "r_of": (3.0, 3.0), "t_lng": (270.0, 270.0), "m_rc": (1.6, 2.35)}
# With five or six valves, the calibration stores openings at these pressures and mixture ratios.
SCHEDULE_PRESSURES = (35.0, 44.0, 53.0, 62.0, 68.0, 74.0, 77.0, 80.0)
SCHEDULE_RATIOS = (3.0, 3.4, 3.8)

_WIDE = ((0.1, 1.0), (0.1, 1.0), (0.1, 0.9), (0.1, 1.0), (0.15, 1.0), (0.0, 1.0))
_TWO_VALVES = {
    "public": Envelope(OPENINGS_AT_40_BAR, ((0.1, 0.7), (0.1, 0.5)), (35.0, 50.0)),
    "full": Envelope((0.40, 0.29, 0.52, 0.27, 1.0, 0.56), ((0.1, 1.0), (0.1, 0.8)), (40.0, 70.0)),
}
_MORE_VALVES = {
    4: Envelope(
        (0.35, 0.25, 0.37, *OPENINGS_AT_40_BAR[3:5], 0.42),
        ((0.2, 0.7), (0.1, 0.4), _WIDE[2], _WIDE[5]),
        (40.0, 60.0),
    ),
    5: Envelope((0.38, 0.35, 0.32, 0.28, 0.55, 0.1), _WIDE[:5], (35.0, 80.0), reserve=0.01),
    6: Envelope((0.38, 0.35, 0.35, 0.35, 0.7, 0.35), _WIDE, (35.0, 80.0), reserve=0.01),
}


def find_envelope(name: str, valves: int) -> Envelope:
    """The envelope of that name. With more than two valves there is only one."""
    check_choice("envelope", name, _TWO_VALVES)
    check_choice("number of valves", valves, (2, *_MORE_VALVES))
    return _TWO_VALVES[name] if valves == 2 else _MORE_VALVES[valves]


def task_limits(valves: int) -> tuple[Limit, ...]:
    """Every limit, of which two or four valves need keep only the first five."""
    return tuple(replace(limit, enforced=valves > 4 or i < 5) for i, limit in enumerate(LIMITS))
