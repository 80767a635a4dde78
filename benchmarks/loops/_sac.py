"""Soft actor-critic for several independent learners at once, as the model-free baseline.

The update is that of stable-baselines3, and a test holds the two together. That library needs 25 minutes
or more for one learner's 300,000 updates. Here all learners share batched products and, on a GPU, one
recorded CUDA graph, so that several settings and seeds can be compared.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lumen_id.control._policy._policy import Actor
from lumen_id.control._rl._batch import TrainingBatch

HIDDEN, BATCH, TAU, LEARNING_RATE, RANDOM_STEPS = (256, 256), 256, 0.005, 6e-4, 5000


def _network(count: int, sizes: Sequence[int], device: str) -> list[Tensor]:
    """Weights and biases in turn for ``count`` networks, drawn as torch draws a linear layer's."""
    shapes = [(inputs, (count, rows, outputs)) for inputs, outputs in pairwise(sizes) for rows in (inputs, 1)]
    return [
        ((2 * torch.rand(shape) - 1) / inputs**0.5).to(device).requires_grad_() for inputs, shape in shapes
    ]


def _forward(network: Sequence[Tensor], values: Tensor) -> Tensor:
    for index in range(0, len(network), 2):
        values = torch.baddbmm(network[index + 1], values.relu() if index else values, network[index])
    return values


class Learners:
    """The networks of as many learners as there are discounts. Every tensor's first axis is the learner."""

    def __init__(self, width: int, actions: int, discounts: Sequence[float], device: str) -> None:
        count, self.actions = len(discounts), actions
        self.discounts = torch.tensor(discounts, device=device)[:, None, None]
        self.actor = _network(count, (width, *HIDDEN, 2 * actions), device)
        self.critics = _network(2 * count, (width + actions, *HIDDEN, 1), device)
        self.targets = [weights.detach().clone() for weights in self.critics]
        self.log_entropy = torch.zeros((count, 1, 1), device=device, requires_grad=True)
        self.rate = torch.tensor(LEARNING_RATE, device=device)
        self._optimisers = [
            torch.optim.Adam(group, self.rate, fused=True, capturable=device != "cpu")
            for group in (self.critics, [*self.actor, self.log_entropy])
        ]

    def sample(self, observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log densities."""
        mean, log_std = _forward(self.actor, observations).chunk(2, -1)
        log_std = log_std.clamp(-20, 2)
        actions = torch.tanh(mean + log_std.exp() * noise)
        density = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi) - torch.log(1 - actions**2 + 1e-6)
        return actions, density.sum(-1, keepdim=True)

    def update(self, batch: Sequence[Tensor], noise: Tensor) -> None:
        """One gradient step on observations, actions, rewards, next observations and terminations."""
        observations, actions, rewards, reached, terminated = batch
        entropy = self.log_entropy.detach().exp()
        with torch.no_grad():
            following, density = self.sample(reached, noise[1])
            value = _values(self.targets, reached, following).amin(0) - entropy * density
            target = rewards + (1 - terminated) * self.discounts * value
        self._descend(0, 0.5 * (_values(self.critics, observations, actions) - target) ** 2)
        chosen, density = self.sample(observations, noise[0])
        value = _values([weights.detach() for weights in self.critics], observations, chosen).amin(0)
        self._descend(1, entropy * density - value - self.log_entropy * (density.detach() - self.actions))
        with torch.no_grad():
            torch._foreach_lerp_(self.targets, self.critics, TAU)

    def _descend(self, which: int, losses: Tensor) -> None:
        self._optimisers[which].zero_grad()
        losses.mean(-2).sum().backward()
        self._optimisers[which].step()

    def actor_of(self, learner: int, width: int) -> Actor:
        """A learner's mean action, from the first ``width`` entries of its observation."""
        arrays = [weights[learner].detach().cpu().numpy() for weights in self.actor]
        arrays[0] = arrays[0][:width]
        layers = [np.vstack(arrays[index : index + 2]) for index in range(0, len(arrays), 2)]
        return Actor((*layers[:-1], layers[-1][:, : self.actions].copy()), "relu", squash=True)


def _values(critics: Sequence[Tensor], observations: Tensor, actions: Tensor) -> Tensor:
    return _forward(critics, torch.cat([observations, actions], -1).repeat(2, 1, 1)).unflatten(0, (2, -1))


def _recorded(step: Callable[[], None]) -> Callable[[], None]:
    """``step`` as a CUDA graph."""
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def train(
    batches: Sequence[TrainingBatch],
    discounts: Sequence[float],
    steps: int,
    device: str,
    report: Callable[[int, np.ndarray, Learners], None] | None = None,
) -> list[Actor]:
    """Give each learner ``steps`` steps of its own episodes, and a gradient step for each of them."""
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    count, size, actions = len(batches), batches[0].size, batches[0].shape[1]
    widths = [batch.shape[0] for batch in batches]
    width = 4 * -(-(max(widths) + actions) // 4) - actions  # shorter observations end in zeros
    learners, lengths = Learners(width, actions, discounts, device), (width, actions, 1, width, 1)
    memory, filled = torch.zeros((count, steps, sum(lengths)), device=device), torch.zeros((), device=device)
    everyone = torch.arange(count, device=device)[:, None]

    def update() -> None:
        picks = (torch.rand((count, BATCH), device=device) * (filled - 0.5)).long()
        noise = torch.randn((2, count, BATCH, actions), device=device)
        learners.update([part.contiguous() for part in memory[everyone, picks].split(lengths, -1)], noise)

    rows, present = (
        np.zeros((count, size, sum(lengths)), np.float32),
        np.zeros((count, size, width), np.float32),
    )
    seen, taken, rewards, reached, terminated = np.split(rows, np.cumsum(lengths[:-1]), -1)
    for index, batch in enumerate(batches):
        present[index, :, : widths[index]] = batch.reset()
    learn = None
    for done in range(0, steps - size + 1, size):
        seen[:] = present
        with torch.no_grad():
            noise = torch.randn(taken.shape, device=device)
            chosen = learners.sample(torch.as_tensor(present, device=device), noise)[0]
            taken[:] = (chosen if done >= RANDOM_STEPS else 2 * torch.rand_like(noise) - 1).cpu().numpy()
        if done >= RANDOM_STEPS:
            learn = learn or (update if device == "cpu" else _recorded(update))
            learners.rate.fill_(LEARNING_RATE * min(max(2 * (1 - done / steps), 0.05), 1.0))
            for _ in range(size):
                learn()
        for index, batch in enumerate(batches):
            step, own = batch.step(taken[index]), slice(widths[index])
            present[index, :, own], reached[index, :, own] = step.observations, step.reached
            rewards[index, :, 0], terminated[index, :, 0] = step.rewards, step.terminated
        memory[:, done : done + size] = torch.as_tensor(rows, device=device)
        filled.fill_(done + size)
        if report:
            report(done + size, rewards.mean(axis=(1, 2)), learners)
    return [learners.actor_of(index, own) for index, own in enumerate(widths)]
