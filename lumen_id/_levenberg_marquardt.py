"""The damping loop of Levenberg-Marquardt. Each caller brings its own linear algebra and its test of convergence."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

Point = TypeVar("Point")

_LEAST_DAMPING = 1e-12
_FASTEST_FALL = 0.2  # the least factor on the damping after a step
_OPTIMISM = 1.15  # on the gain ratio, since a sketched Gauss-Newton matrix is not exact


class Attempt(NamedTuple, Generic[Point]):
    """Where a damped step ends, the cost there, and the fall in cost that the quadratic model promised."""

    point: Point
    cost: float
    promised: float = 1.0


class DampingRule(NamedTuple):
    """The damping after a failure, given how many came before it, and after a success, given the gain ratio."""

    attempts: int
    raised: Callable[[float, int], float]
    lowered: Callable[[float, float], float]


def _by_gain_ratio(damping: float, ratio: float) -> float:
    return max(damping * max(_FASTEST_FALL, 1 - (2 * min(ratio, 1) * _OPTIMISM - 1) ** 3), _LEAST_DAMPING)


# After Nielsen (1999). It is the only rule that reads `Attempt.promised`.
NIELSEN = DampingRule(9, lambda damping, failures: damping * (2.0 + 2 * failures), _by_gain_ratio)


def marquardt(factor: float, attempts: int, least_raised: float = 0.0) -> DampingRule:
    """Marquardt's rule: up or down by one factor."""
    return DampingRule(attempts, lambda old, _: max(factor * old, least_raised), lambda old, _: old / factor)


def damped_step(
    attempt: Callable[[float], Attempt[Point]], cost: float, damping: float, rule: DampingRule = NIELSEN
) -> tuple[Attempt[Point] | None, float]:
    """Raise the damping until ``attempt(damping)`` lowers ``cost``. Gives that attempt, and the next damping."""
    for failures in range(rule.attempts):
        if (step := attempt(damping)).cost < cost:
            return step, rule.lowered(damping, (cost - step.cost) / step.promised)
        damping = rule.raised(damping, failures)
    return None, damping
