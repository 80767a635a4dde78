"""Under a constant set point, a valve that weakens looks much like one that is stuck."""

import numpy as np
import pytest

from lumen_id import design
from lumen_id.datasets import make_run

SETPOINT = 1.5


def rise(level, inflow):
    return level + 0.2 * (inflow - 0.5 * np.sqrt(level))


@pytest.fixture(scope="module")
def controller():
    random, runs = np.random.default_rng(0), []
    for number in range(4):
        commands, levels = np.repeat(random.uniform(0.2, 0.9, 99), random.integers(2, 40, 99))[:300], [1.0]
        for command in commands[:-1]:
            levels.append(rise(levels[-1], command))
        channels = {"u_in": commands, "level": levels + random.normal(0, 0.005, 300)}
        runs.append(make_run(np.arange(300), channels, name=f"run_{number}"))
    task = {"commands": {"u_in": (0, 1)}, "track": {"level": (0.5, 2.0)}}
    return design(runs, task, effort="quick", predict=False, workers=1)


def episode(controller, inflow, seed, setpoint=lambda k: SETPOINT):
    random, level, levels, faults = np.random.default_rng(seed), 1.0, [], []
    controller.reset([0.5])
    for k in range(300):
        (command,) = controller.step([level + random.normal(0, 0.005)], [setpoint(k)])
        levels.append(level := rise(level, inflow(k, command)))
        faults.append(controller.context.fault)
    return np.array(levels), faults


@pytest.mark.parametrize("seed", range(3))
def test_a_valve_that_slowly_weakens_is_not_given_up(controller, seed):
    levels, faults = episode(controller, lambda k, command: (1 - 0.1 * k / 300) * command, seed)
    assert "stuck_in" not in faults and np.abs(levels[60:] / SETPOINT - 1).max() < 0.02


def test_a_stuck_valve_is_found_once_it_has_to_move_and_is_soon_used_again(controller):
    levels, faults = episode(
        controller, lambda k, command: 0.61 if 80 < k < 200 else command, 0, lambda k: 1.5 if k < 100 else 1.1
    )
    assert faults[190] == "stuck_in" and "stuck_in" not in faults[260:]
    assert abs(levels[-1] - 1.1) < 0.03
