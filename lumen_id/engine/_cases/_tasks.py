"""The engine's tracking tasks and their set points."""

import numpy as np

from lumen_id._arguments import number
from lumen_id._errors import check_choice
from lumen_id.control import Profile, RandomReferences, Task
from lumen_id.control.internal import References
from lumen_id.engine._plant._envelopes import MIXTURE_RATIOS, SHUTDOWN, find_envelope, task_limits
from lumen_id.engine._plant._operating_map import TRACKED, engine_commands, setpoint_region

# Rows of time, pressure and mixture ratio for 40 s and 35 to 50 bar. Other tasks stretch them.
_PROFILES = {
    # The fixed profile of the stand-in in leandergrech/rl-rocket-engine-control.
    "known": (
        *(
            (0, 40, 3.4),
            (5, 40, 3.4),
            (5, 45, 3.4),
            (10, 45, 3.4),
            (10, 45, 3.7),
            (15, 45, 3.7),
            (18, 50, 3.7),
        ),
        *((22, 50, 3.7), (24, 50, 3.1), (27, 50, 3.1), (27, 38, 3.1), (33, 38, 3.1), (33, 38, 3.5)),
        *((36, 38, 3.5), (38, 35, 3.5)),
    ),
    # Braking at full thrust, a deep throttle-down, two corrections, and a last push before touchdown.
    "landing": (
        *(
            (0, 43, 3.4),
            (2, 43, 3.4),
            (4, 50, 3.4),
            (12, 50, 3.4),
            (18, 37, 3.4),
            (22, 37, 3.4),
            (23, 41, 3.4),
        ),
        *((26, 41, 3.4), (27, 36, 3.4), (31, 36, 3.4), (33, 44, 3.4), (35, 44, 3.4), (38, 35, 3.4)),
    ),
}


def engine_task(
    *,
    envelope: str = "full",
    valves: int = 2,
    duration: float = 30.0,
    references: str | References = "random",
) -> Task:
    """Track ``p_cc`` and ``r_of`` within DLR's limits. With five or six valves, also vent little.

    Args:
        envelope: ``full`` (40 to 70 bar) or ``public`` (35 to 50 bar). More valves cover 35 to 80 bar.
        references: ``random``, ``known``, ``landing``, or your own, such as a `Profile`.
    """
    low, high = find_envelope(envelope, valves).pressures
    valves, duration = int(valves), number("The duration", duration)
    if references == "random":
        references = RandomReferences(
            (low, MIXTURE_RATIOS[0]), (high, MIXTURE_RATIOS[1]), setpoint_region(envelope, valves)
        )
    elif isinstance(references, str):
        check_choice("references", references, ("random", *_PROFILES))
        times, pressures, ratios = np.transpose(_PROFILES[references])
        values = np.column_stack([np.interp(pressures, (35, 50), (low, high)), ratios])
        references = Profile((times * abs(duration) / 40).tolist(), values.tolist())
    return Task(
        commands=engine_commands(envelope, valves),
        tracked=TRACKED,
        references=references,
        limits=task_limits(valves),
        shutdown=SHUTDOWN,
        minimise="m_vent" if valves > 2 else None,
        duration=duration,
    )
