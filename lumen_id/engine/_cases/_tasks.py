"""The engine's tracking tasks and their set points."""

from dataclasses import dataclass

import numpy as np

from lumen_id._arguments import number
from lumen_id._errors import check_choice
from lumen_id.control import Profile, RandomReferences, Task
from lumen_id.control.internal import References
from lumen_id.engine._plant._envelopes import MIXTURE_RATIOS, SHUTDOWN, find_envelope, task_limits
from lumen_id.engine._plant._operating_map import engine_commands, scheduled, setpoint_region, tracked_names

# Times, pressures and mixture ratios for 40 s and 35 to 50 bar. Other tasks stretch them.
_PROFILES = {
    # The fixed profile of the stand-in in leandergrech/rl-rocket-engine-control.
    "known": (
        (0, 5, 5, 10, 10, 15, 18, 22, 24, 27, 27, 33, 33, 36, 38),
        (40, 40, 45, 45, 45, 45, 50, 50, 50, 50, 38, 38, 38, 38, 35),
        (3.4, 3.4, 3.4, 3.4, 3.7, 3.7, 3.7, 3.7, 3.1, 3.1, 3.1, 3.1, 3.5, 3.5, 3.5),
    ),
    # Braking at full thrust, a deep throttle-down, two corrections, and a last push before touchdown.
    "landing": (
        (0, 2, 4, 12, 18, 22, 23, 26, 27, 31, 33, 35, 38),
        (43, 43, 50, 50, 37, 37, 41, 41, 36, 36, 44, 44, 35),
        (3.4,) * 13,
    ),
}


@dataclass(frozen=True)
class _HotFire:
    """Set points of ``p_cc`` alone, with the others that go with them."""

    pressures: References

    low = property(lambda self: scheduled(np.array(self.pressures.low)).tolist())
    high = property(lambda self: scheduled(np.array(self.pressures.high)).tolist())

    def draw(self, rng: np.random.Generator, time: np.ndarray) -> np.ndarray:
        return scheduled(self.pressures.draw(rng, time))


def engine_task(
    *,
    envelope: str = "full",
    valves: int = 2,
    duration: float = 30.0,
    references: str | References = "random",
) -> Task:
    """Track ``p_cc`` and ``r_of`` within DLR's limits. With five or six valves, also vent little.

    Four valves have the task of DLR's hot fires, which also tracks ``t_lng`` and ``m_rc``, from 40 to 60 bar.

    Args:
        envelope: ``full`` (40 to 70 bar) or ``public`` (35 to 50 bar). Five or six valves cover 35 to 80 bar.
        references: ``random``, ``known``, ``landing``, or your own, such as a `Profile`.
    """
    low, high = find_envelope(envelope, valves).pressures
    valves, duration = int(valves), number("The duration", duration)
    if references == "random" and valves == 4:
        references = _HotFire(RandomReferences([low], [high], keep_share=0))
    elif references == "random":
        references = RandomReferences(
            (low, MIXTURE_RATIOS[0]), (high, MIXTURE_RATIOS[1]), setpoint_region(envelope, valves)
        )
    elif isinstance(references, str):
        check_choice("references", references, ("random", *_PROFILES))
        times, pressures, ratios = np.array(_PROFILES[references])
        values = np.column_stack([np.interp(pressures, (35, 50), (low, high)), ratios])
        values = scheduled(values[:, :1]) if valves == 4 else values
        references = Profile((times * abs(duration) / 40).tolist(), values.tolist())
    return Task(
        commands=engine_commands(envelope, valves),
        tracked=tracked_names(valves),
        references=references,
        limits=task_limits(valves),
        shutdown=SHUTDOWN,
        minimise="m_vent" if valves > 4 else None,
        duration=duration,
    )
