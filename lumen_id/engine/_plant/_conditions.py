"""The engine's inputs besides its commands: what can wear or break, and what surrounds it."""

from dataclasses import dataclass

from lumen_id.engine._plant._signals import VALVES
from lumen_id.models import Channel


@dataclass(frozen=True)
class EngineFault:
    """One way in which the engine degrades. `_physics` reads each of its names as ``work[C.name]``.

    Attributes:
        names: Its health factors. Of a pair, the fuel side's comes first.
        nominal: Their value on a sound engine.
        covered: The range over which the health campaign moves them.
        sizes: The least and greatest change in a sudden fault.
        shaft_loss: For a pair, about the share of its shaft's drive that is lost per unit of change.
        in_cases: Whether cases 6 and 7 draw it. The fault campaign draws every kind.
    """

    names: tuple[str, ...]
    nominal: float
    covered: tuple[float, float]
    sizes: tuple[float, float]
    shaft_loss: float = 0.0
    in_cases: bool = False


FAULT_KINDS = (
    # Turbine torque.
    EngineFault(("eta_ft", "eta_ot"), 1.0, (0.78, 1.1), (-0.20, -0.05), shaft_loss=-1.0),
    EngineFault(("wall_heat",), 1.0, (0.9, 1.12), (0.05, 0.12)),
    # Added share of the pump's torque.
    EngineFault(
        ("bearing_ftp", "bearing_otp"), 0.0, (0.0, 0.28), (0.10, 0.25), shaft_loss=0.8, in_cases=True
    ),
    # Lost share of the turbine nozzle's area.
    EngineFault(
        ("blockage_ftp", "blockage_otp"), 0.0, (0.0, 0.28), (0.10, 0.25), shaft_loss=0.7, in_cases=True
    ),
    # Share of the pump's flow that is lost at its outlet.
    EngineFault(("leak_lng", "leak_lox"), 0.0, (0.0, 0.14), (0.05, 0.12), shaft_loss=1.0, in_cases=True),
)

HEALTH = tuple(name for kind in FAULT_KINDS for name in kind.names)

# The health factors come first.
CONDITIONS = {
    name: Channel(name=name, nominal=nominal, scale=(high - low) / 4, low=low, high=high)
    for name, nominal, low, high in (
        *((name, kind.nominal, *kind.covered) for kind in FAULT_KINDS for name in kind.names),
        ("feed_lox", 1.0, 0.8, 1.1),  # pump inlet pressure
        ("feed_lng", 1.0, 0.8, 1.1),
        ("main_valves", 1.0, 0.0, 1.0),  # opening of MOV and MFV, for start-up and shutdown
        ("starter", 0.0, 0.0, 1.0),  # spin-up gas on both turbines
        *((f"slow_{valve}", 0.0, 0.0, 0.95) for valve in VALVES),  # lost share of speed and acceleration
    )
}
