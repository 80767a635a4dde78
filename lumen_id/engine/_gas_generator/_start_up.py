"""The start-up as a control task, and as a Gymnasium environment."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from lumen_id._arguments import listed, number
from lumen_id.control import (
    Command,
    Fault,
    FaultRange,
    Limit,
    RandomReferences,
    Reward,
    Task,
    TrackingEnv,
    TrackingVectorEnv,
)
from lumen_id.control.internal import RewardOption, trim
from lumen_id.engine._gas_generator._engine import GasGeneratorEngine
from lumen_id.engine._gas_generator._scenario import GasGeneratorScenario
from lumen_id.engine._gas_generator._sequence import HAND_OVER
from lumen_id.engine._gas_generator._signals import PORTS

LOW_SETPOINT, HIGH_SETPOINT = (80.0, 5.2, 0.9), (100.0, 5.2, 0.9)
DURATION = 4.0
_LEAST_OPENING = 0.25
_FOR_EVER = 1e9  # seconds


def start_up_task(*, duration: float = DURATION) -> Task:
    """Bring the gas-generator engine to a chamber pressure of 80 to 100 bar, at both its mixture ratios."""
    return Task(
        commands=tuple(Command(name, _LEAST_OPENING, 1.0) for name in PORTS.commands.names),
        tracked=("p_cc", "r_of", "r_gg"),
        references=RandomReferences(LOW_SETPOINT, HIGH_SETPOINT, hold=(_FOR_EVER, _FOR_EVER)),
        limits=(Limit("t_gg", high=1000), Limit("n_otp", high=15_000), Limit("n_ftp", high=38_500)),
        shutdown=(Limit("t_gg", high=1300), Limit("n_otp", high=17_000), Limit("n_ftp", high=44_000)),
        duration=number("The duration", duration),
    )


@cache
def trim_openings(setpoint: tuple[float, ...]) -> tuple[float, ...]:
    """The openings of VGO, VGH and VGC that hold the nominal engine there."""
    engine = GasGeneratorEngine()
    return tuple(trim(engine, start_up_task(), np.array(setpoint), engine.complete_inputs(None))[1].tolist())


def start_up_scenario(
    *,
    duration: float = DURATION,
    faults: Sequence[Fault | FaultRange] | None = None,
    ageing: Sequence[Fault] | None = None,
    noise: float = 1.0,
) -> GasGeneratorScenario:
    """Start-ups of engines with worn turbines. An episode begins when the gas generator has just lit.

    Args:
        faults: Such as `START_FAULTS`. The default is none.
        ageing: Changes that carry no label.
        noise: A factor on the sensor noise.
    """
    return GasGeneratorScenario(
        task=start_up_task(duration=duration),
        begins=HAND_OVER,
        wear=True,
        faults=listed(faults),
        ageing=listed(ageing),
        noise=noise,
    )


def make_start_up_env(
    *,
    duration: float = DURATION,
    faults: Sequence[Fault | FaultRange] | None = None,
    ageing: Sequence[Fault] | None = None,
    noise: float = 1.0,
    observation: Sequence[str] | None = None,
    reward: RewardOption = Reward(),  # noqa: B008
    normalise: bool = False,
) -> TrackingEnv:
    """The start-up's environment. The options are those of `start_up_scenario` and `TrackingEnv`."""
    scenario = start_up_scenario(duration=duration, faults=faults, ageing=ageing, noise=noise)
    return TrackingEnv(scenario, observation=observation, reward=reward, normalise=normalise)


def make_start_up_vector_env(
    num_envs: int,
    *,
    duration: float = DURATION,
    faults: Sequence[Fault | FaultRange] | None = None,
    ageing: Sequence[Fault] | None = None,
    noise: float = 1.0,
    observation: Sequence[str] | None = None,
    reward: RewardOption = Reward(),  # noqa: B008
    normalise: bool = False,
) -> TrackingVectorEnv:
    """``num_envs`` of `make_start_up_env`, stepped in one compiled call."""
    scenario = start_up_scenario(duration=duration, faults=faults, ageing=ageing, noise=noise)
    return TrackingVectorEnv(scenario, num_envs, observation=observation, reward=reward, normalise=normalise)
