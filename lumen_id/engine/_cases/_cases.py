"""The seven test cases, as scenarios and as Gymnasium environments."""

from collections.abc import Sequence

from lumen_id._arguments import listed, whole_number
from lumen_id._errors import check_choice
from lumen_id.control import Fault, FaultRange, Reward, TrackingEnv, TrackingVectorEnv
from lumen_id.control.internal import References, RewardOption
from lumen_id.engine._cases._scenario import EngineScenario
from lumen_id.engine._cases._tasks import engine_task
from lumen_id.engine._plant._conditions import FAULT_KINDS
from lumen_id.engine._plant._signals import commanded, sensor_names

CASES = range(1, 8)


def fault_ranges(valves: int = 2, *, every_kind: bool = False) -> tuple[FaultRange, ...]:
    """The five kinds of fault in cases 6 and 7, or with ``every_kind`` those of the fault campaign."""
    valves = whole_number("valves", valves, 2, 6)
    sensors = [f"sensor_{name}" for name in sensor_names(valves)]
    in_cases = (
        *(FaultRange(kind.names, *kind.sizes) for kind in FAULT_KINDS if kind.in_cases),
        FaultRange(sensors, 0.05, 0.20, signed=True),
        FaultRange([f"stuck_{valve}" for valve in commanded(valves)]),
    )
    others = (
        *(FaultRange(kind.names, *kind.sizes) for kind in FAULT_KINDS if not kind.in_cases),
        FaultRange([f"slow_{valve}" for valve in commanded(valves)], 0.85, 0.95),
        FaultRange(sensors, 0.05, 0.20, "bias", signed=True),
        FaultRange(sensors, 0.03, 0.15, "drift", signed=True),
        FaultRange(sensors, mode="frozen"),
    )
    return in_cases + others if every_kind else in_cases


def case_scenario(
    case: int,
    *,
    envelope: str = "full",
    valves: int = 2,
    duration: float = 30.0,
    references: str | References | None = None,
    faults: Sequence[Fault | FaultRange] | None = None,
    ageing: Sequence[Fault] | None = None,
    noise: float = 1.0,
) -> EngineScenario:
    """The episodes of one case. docs/cases.md defines the seven.

    Args:
        envelope, valves, duration, references: As for `engine_task`. Only case 1 defaults to ``known``.
        faults: In place of the case's own.
        ageing: Changes that carry no label, on top of the case's own.
        noise: A factor on the sensor noise.
    """
    check_choice("case", case, CASES)
    valves = whole_number("valves", valves, 2, 6)
    references = references or ("known" if case == 1 else "random")
    return EngineScenario(
        task=engine_task(envelope=envelope, valves=valves, duration=duration, references=references),
        envelope=envelope,
        scatter={3: "published", 4: "wide"}.get(case, "none"),
        wear=case == 5,
        faults=(fault_ranges(valves) if case >= 6 else ()) if faults is None else listed(faults),
        ageing=listed(ageing),
        flag=case == 6,
        noise=noise,
    )


def make_env(
    case: int = 2,
    *,
    envelope: str = "full",
    valves: int = 2,
    duration: float = 30.0,
    references: str | References | None = None,
    faults: Sequence[Fault | FaultRange] | None = None,
    ageing: Sequence[Fault] | None = None,
    noise: float = 1.0,
    observation: Sequence[str] | None = None,
    reward: RewardOption = Reward(),  # noqa: B008
    normalise: bool = False,
) -> TrackingEnv:
    """The environment of one case. The options are those of `case_scenario` and `TrackingEnv`."""
    scenario = case_scenario(
        case,
        envelope=envelope,
        valves=valves,
        duration=duration,
        references=references,
        faults=faults,
        ageing=ageing,
        noise=noise,
    )
    return TrackingEnv(scenario, observation=observation, reward=reward, normalise=normalise)


def make_vector_env(
    case: int,
    num_envs: int,
    *,
    envelope: str = "full",
    valves: int = 2,
    duration: float = 30.0,
    references: str | References | None = None,
    faults: Sequence[Fault | FaultRange] | None = None,
    ageing: Sequence[Fault] | None = None,
    noise: float = 1.0,
    observation: Sequence[str] | None = None,
    reward: RewardOption = Reward(),  # noqa: B008
    normalise: bool = False,
) -> TrackingVectorEnv:
    """``num_envs`` of `make_env`, stepped in one compiled call."""
    scenario = case_scenario(
        case,
        envelope=envelope,
        valves=valves,
        duration=duration,
        references=references,
        faults=faults,
        ageing=ageing,
        noise=noise,
    )
    return TrackingVectorEnv(scenario, num_envs, observation=observation, reward=reward, normalise=normalise)
