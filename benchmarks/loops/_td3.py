"""The model-free baseline of the start-up: stable-baselines3's TD3, trained on the engine itself."""

from dataclasses import replace

import numpy as np

from lumen_id.control import Policy, PolicyDesign, Reward
from lumen_id.control._policy._policy import Actor
from lumen_id.control._rl._agents import learn
from lumen_id.control._rl._batch import TrainingBatch
from lumen_id.engine import start_up_scenario

STEPS, _REPORT_EVERY = 100_000, 5000
DESIGN = PolicyDesign(action="rate", stack=2, context=False)


def train(reward: Reward, seed: int = 0) -> Policy:
    """It sees every sensor, and has our policy's other inputs and its actions. Each step has a gradient step."""
    scenario, rewards = start_up_scenario(), []
    policy = Policy(
        actor=Actor((), "relu", squash=True),
        design=DESIGN,
        task=scenario.task,
        sensors=scenario.sensors,
        dt=scenario.ports.dt,
        summary={"algorithm": "td3"},
    )

    def report(progress: float, reward: float) -> None:
        rewards.append(reward)
        if len(rewards) % _REPORT_EVERY == 0:
            print(f"TD3 at {progress:.0%}: mean reward {np.mean(rewards[-_REPORT_EVERY:]):.3f}", flush=True)

    batch = TrainingBatch(scenario, 1, policy, reward=reward, smoothness=0.2, seed=seed)
    return replace(policy, actor=learn(batch, "td3", STEPS, report, discount=0.95, seed=seed, device="cpu"))
