"""The benchmark's batched SAC must be the algorithm that stable-baselines3 runs."""

import gymnasium
import numpy as np
import pytest
import torch

sb3 = pytest.importorskip("stable_baselines3")


def test_updates_match_stable_baselines(monkeypatch, pytestconfig):
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from benchmarks.loops import _sac

    torch.manual_seed(0)
    agent = sb3.SAC(
        "MlpPolicy", gymnasium.make("Pendulum-v1"), gamma=0.9, learning_rate=_sac.LEARNING_RATE, buffer_size=1
    )
    agent.set_logger(Logger(None, []))
    ours = _sac.Learners(3, 1, [0.5, 0.9], "cpu")

    def pairs():
        """Each weight of the second learner, and the library's."""
        head = [
            torch.cat(both)
            for both in zip(agent.actor.mu.parameters(), agent.actor.log_std.parameters(), strict=True)
        ]
        networks = [(ours.actor, 1, [*agent.actor.latent_pi.parameters(), *head])]
        for own, critic in ((ours.critics, agent.critic), (ours.targets, agent.critic_target)):
            networks += [(own, 1 + 2 * twin, critic.q_networks[twin].parameters()) for twin in range(2)]
        for own, index, theirs in networks:
            for mine, other in zip(own, theirs, strict=True):
                yield mine.data[index], other.data.T if other.ndim == 2 else other.data[None]

    for mine, other in pairs():
        mine.copy_(other)
    for _ in range(5):
        seen, reached, taken, rewards = (torch.randn(64, width) for width in (3, 3, 1, 1))
        ended, noise = (torch.rand(64, 1) < 0.2).float(), torch.randn(2, 64, 1)
        samples, draws = ReplayBufferSamples(seen, taken, reached, ended, rewards), iter(noise)
        monkeypatch.setattr(agent.replay_buffer, "sample", lambda *_, env, samples=samples: samples)
        monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, d=draws, **__: next(d))
        agent.train(1)
        batch = [part.expand(2, -1, -1) for part in (seen, taken, rewards, reached, ended)]
        ours.update(batch, noise[:, None].expand(-1, 2, -1, -1))
    for mine, other in pairs():
        assert (mine - other).abs().mean() < 1e-3 * _sac.LEARNING_RATE
    np.testing.assert_allclose(ours.log_entropy[1].item(), agent.log_ent_coef.item(), rtol=1e-3)
