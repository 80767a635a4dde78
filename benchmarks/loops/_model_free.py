"""The model-free baseline: SAC with stacked observations, trained on the randomised engine itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.loops import _sac
from lumen_id.control import Episode, Reward, Scenario
from lumen_id.control._policy._observation import PolicyDesign
from lumen_id.control._policy._policy import Actor, Policy
from lumen_id.control._rl._batch import TrainingBatch
from lumen_id.engine import case_scenario

STEPS = 300_000
CASES = (2, 3, 4, 5, 6)
_SIDE_BY_SIDE = 20


class Setting(NamedTuple):
    action: str
    stack: int
    discount: float
    bound: float = 0.2


@dataclass(frozen=True)
class _Mixture:
    """Each episode comes from one of several scenarios."""

    scenarios: Sequence[Scenario]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scenarios[0], name)

    def draw(self, seed: int, faults: None = None) -> Episode:
        return self.scenarios[seed % len(self.scenarios)].draw(seed, faults)


def untrained(setting: Setting) -> Policy:
    scenario = case_scenario(2)
    return Policy(
        actor=Actor((), "relu", squash=True),
        design=PolicyDesign(action=setting.action, stack=setting.stack, bound=setting.bound, context=False),
        task=scenario.task,
        sensors=scenario.sensors,
        dt=scenario.ports.dt,
        summary={"algorithm": "sac", **setting._asdict()},
    )


def train(
    learners: Sequence[tuple[Setting, int]], device: str, steps: int = STEPS, report: Callable | None = None
) -> list[Policy]:
    """A policy for each setting and seed. Its domain randomisation is the cases that it is tested on."""
    engine = _Mixture([case_scenario(case) for case in CASES])
    policies = [untrained(setting) for setting, _ in learners]
    batches = [
        TrainingBatch(engine, _SIDE_BY_SIDE, policy, reward=Reward(shutdown=50), smoothness=0.2, seed=seed)
        for policy, (_, seed) in zip(policies, learners, strict=True)
    ]
    actors = _sac.train(batches, [setting.discount for setting, _ in learners], steps, device, report)
    return [replace(policy, actor=actor) for policy, actor in zip(policies, actors, strict=True)]
