"""The algorithms of stable-baselines3, set up for a compiled surrogate."""

from collections.abc import Callable
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv

from lumen_id._errors import LumenError
from lumen_id.control._policy._policy import Actor
from lumen_id.control._rl._batch import TrainingBatch

_EXPLORATION = (0.35, 0.05)  # PPO's action noise at the start and at the end


class _Episodes(VecEnv):
    """A `TrainingBatch` as stable-baselines3 takes it."""

    def __init__(self, batch: TrainingBatch, reward_scale: float) -> None:
        self._batch, self._scale = batch, reward_scale
        observations, actions = batch.shape
        super().__init__(batch.size, Box(-np.inf, np.inf, (observations,)), Box(-1, 1, (actions,)))

    def reset(self) -> np.ndarray:
        return self._batch.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        step = self._batch.step(self._actions)
        ended = step.terminated | step.truncated
        infos: list[dict[str, Any]] = [{} for _ in ended]
        for i in np.flatnonzero(ended):
            infos[i] = {"terminal_observation": step.reached[i], "TimeLimit.truncated": step.truncated[i]}
        self.rewards = step.rewards
        return step.observations, (self._scale * step.rewards).astype(np.float32), ended, infos

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise AttributeError(attr_name)

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **options: Any) -> list[Any]:
        raise AttributeError(method_name)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs


class _Progress(BaseCallback):
    """Reports each step, and narrows PPO's exploration on a schedule, which it would not learn in time."""

    def __init__(self, steps: int, report: Callable[[float, float], None]) -> None:
        super().__init__()
        self._steps, self._report = steps, report

    def _on_rollout_start(self) -> None:
        if isinstance(self.model, sb3.PPO):
            spread = np.interp(self.model.num_timesteps / self._steps, (0, 1), np.log(_EXPLORATION))
            self.model.policy.log_std.requires_grad_(False).fill_(spread)

    def _on_step(self) -> bool:
        self._report(min(self.num_timesteps / self._steps, 1.0), self.locals["env"].rewards.mean())
        return True


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise LumenError(f"torch cannot use the device '{device}' ({error}). Use cpu.") from error


def learn(
    batch: TrainingBatch,
    algorithm: str,
    steps: int,
    report: Callable[[float, float], None],
    *,
    discount: float,
    seed: int,
    device: str,
) -> Actor:
    """Train on ``batch``. ``report`` is given the share done and the mean reward after each of its steps."""
    env = _Episodes(batch, 10 * (1 - discount))
    shared: dict[str, Any] = {"gamma": discount, "seed": seed, "device": device}
    agent: Any
    if algorithm == "ppo":
        agent = sb3.PPO(
            "MlpPolicy",
            env,
            learning_rate=lambda remaining: 1.5e-3 * min(max(1.5 * remaining, 0.02), 1.0),
            n_steps=128,
            batch_size=32 * batch.size,
            n_epochs=8,
            gae_lambda=0.8,
            policy_kwargs={"net_arch": {"pi": [64, 64], "vf": [128, 128]}},
            **shared,
        )
    else:
        shared |= {
            "learning_rate": lambda remaining: 1e-3 * min(max(2 * remaining, 0.05), 1.0),
            "buffer_size": min(steps, 1_000_000) + 4 * batch.size,
            "learning_starts": min(5000, steps // 10),
            "gradient_steps": max(batch.size // 8, 1),
            "train_freq": 1,
            "tau": 0.02,
            "policy_kwargs": {"net_arch": [128, 128]},
        }
        if algorithm == "sac":
            agent = sb3.SAC("MlpPolicy", env, ent_coef="auto_0.05", **shared)
        else:
            noise = NormalActionNoise(np.zeros(batch.shape[1]), np.full(batch.shape[1], 0.15))
            agent = sb3.TD3("MlpPolicy", env, action_noise=noise, target_policy_noise=0.1, **shared)
    agent.set_logger(Logger(None, []))
    agent.learn(steps, callback=_Progress(steps, report))
    return actor_of(agent)


def actor_of(agent: Any) -> Actor:
    """The deterministic part of an agent's policy, as arrays."""
    on_policy = isinstance(agent, sb3.PPO)
    if on_policy:
        parts = [agent.policy.mlp_extractor.policy_net, agent.policy.action_net]
    else:
        parts = [agent.actor.latent_pi, agent.actor.mu] if isinstance(agent, sb3.SAC) else [agent.actor.mu]
    linear = [module for part in parts for module in part.modules() if isinstance(module, torch.nn.Linear)]
    layers = tuple(torch.vstack([layer.weight.T, layer.bias]).detach().cpu().numpy() for layer in linear)
    return Actor(layers, "tanh" if on_policy else "relu", squash=not on_policy)
