"""The sequencer: what it commands, and when. Times are seconds from its start, and all are assumed."""

import numpy as np

from lumen_id.engine._gas_generator._signals import SEQUENCED

# When each part is first commanded. Hydrogen leads into both chambers, so that they light fuel-rich.
FIRST_COMMAND = {
    "vch": 0.0,
    "vgc": 0.0,
    "vco": 0.48,
    "igniter_cc": 0.8,
    "starter": 1.32,
    "vgh": 1.76,
    "vgo": 1.92,
    "igniter_gg": 2.04,
}
HAND_OVER = 2.2  # the gas generator has just lit, and a controller may take the three control valves
STARTED = 5.0  # the engine has reached its first hold

# Seconds after the cut-off at which each valve closes. LOX goes first, and VGC stays open.
_CLOSING = {"vgo": 0.0, "vgh": 0.12, "vco": 0.0, "vch": 0.8, "vgc": np.inf}
_VCO_STAGES = (1.52, 2.0, 2.4), (0.02, 0.25, 1.0)  # times and openings: it follows the hydrogen pump up
_PULSE = 0.2  # the length of a firing command
_EARLY = 1e-6  # so that a sample that falls on an event has it


def _open(valve: str, time: np.ndarray, cut_off: float) -> np.ndarray:
    return (time >= FIRST_COMMAND[valve] - _EARLY) & (time < cut_off + _CLOSING[valve] - _EARLY)


def sequenced(time: np.ndarray, cut_off: float) -> np.ndarray:
    """The commands that only the sequencer gives, as samples by `SEQUENCED`."""
    columns = {
        "u_vch": _open("vch", time, cut_off),
        "u_vco": _open("vco", time, cut_off) * np.interp(time, *_VCO_STAGES),
    }
    for charge in ("igniter_cc", "igniter_gg", "starter"):
        age = time + _EARLY - FIRST_COMMAND[charge]
        columns[f"u_{charge}"] = (age >= 0) & (age < _PULSE)
    return np.column_stack([columns[name] for name in SEQUENCED])


def valve_commands(time: np.ndarray, cut_off: float, openings: np.ndarray) -> np.ndarray:
    """Those of VGO, VGH and VGC, which stand at ``openings`` while the sequence has them open."""
    return openings * np.column_stack([_open(valve, time, cut_off) for valve in ("vgo", "vgh", "vgc")])
