"""Training an ensemble's members side by side in torch, on the likelihood of windows of the data.

In each window a member is corrected by the measurements up to a random sample, and runs freely from there.
So one loss covers every horizon: the first part teaches the gain and the one-step variance, and the
second keeps the dynamics true in a free run and teaches how the error grows. A few windows start from a
wrong state instead, so that the gain also learns to recover from one.
"""

from dataclasses import dataclass

import numpy as np
import torch

from lumen_id._errors import LumenError
from lumen_id.models.internal import MemberNoise, Weights

_LOST = 4  # One window in this many starts from a wrong state.


@dataclass(frozen=True)
class Series:
    """All records end to end, standardised. ``inputs`` have their dead times applied and end with a 1.

    Attributes:
        ends: For each sample, where its record ends.
        delays: The outputs' dead times.
    """

    inputs: np.ndarray
    outputs: np.ndarray
    ends: np.ndarray
    delays: np.ndarray


def check_device(name: str) -> torch.device:
    """The torch device of this name, if it can be used here."""
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LumenError(
            f"torch cannot use the device '{name}' here ({str(error).splitlines()[0][:120]}). "
            "Use 'cpu', or install a build of torch that supports it."
        ) from error


def _activate(s: torch.Tensor) -> torch.Tensor:
    return s * torch.rsqrt(1 + s * s)


class Trainer:
    """Adam on every member at once. The first axis of each tensor is the member.

    Args:
        shape: Members, windows per member and step, and samples per window.
        rates: The learning rate of each of ``weights``; 0 holds it fixed.
        feedback: Whether later commands reveal the noise. Then only one-step errors move the dynamics.
    """

    def __init__(
        self,
        weights: list[Weights],
        noise: MemberNoise,
        series: Series,
        *,
        shape: tuple[int, int, int],
        rates: list[Weights],
        feedback: bool,
        device: torch.device,
        random: np.random.Generator,
    ) -> None:
        def tensor(array: object, *, trained: bool = False) -> torch.Tensor:
            return torch.tensor(np.array(array), dtype=torch.float32, device=device, requires_grad=trained)

        (members, batch, length), self._feedback, self._random = shape, feedback, random
        self._origins, self._rates = (
            [tensor([own.blocks[name] for own in group]) for name in weights[0].blocks]
            for group in (weights, rates)
        )
        self._moves = [torch.zeros_like(block, requires_grad=True) for block in self._origins]
        self._noise = {name: tensor(array, trained=True) for name, array in vars(noise).items()}
        self._onset = tensor(np.zeros((members, 1, len(series.delays))), trained=True)
        self._inputs, self._outputs = tensor(series.inputs), tensor(np.nan_to_num(series.outputs))
        self._seen, self._ends = tensor(np.isfinite(series.outputs)), torch.tensor(series.ends, device=device)
        self._delays = {int(delay): tensor(series.delays == delay) for delay in np.unique(series.delays)}
        self._clock = torch.arange(length, device=device)[:, None, None]
        self._arrived = (self._clock[..., None] >= torch.tensor(series.delays, device=device)).float()
        self._starts, self._cuts = torch.zeros((2, members, batch), dtype=torch.int64, device=device)
        self._lost = torch.arange(batch, device=device)[:, None] < batch // _LOST
        self._states = tensor(np.zeros((members, batch, len(weights[0].f))))

        gain, *variances = self._noise.values()
        self._groups = [self._moves, [gain], [*variances, self._onset]]
        self._peaks = (1.0, 1e-2, 3e-2)
        self._optimiser = torch.optim.Adam([{"params": group} for group in self._groups], betas=(0.9, 0.99))

    def step(self, starts: np.ndarray, cuts: np.ndarray, states: np.ndarray, pace: float) -> None:
        """One update, at ``pace`` times the peak rates, on windows from ``states`` at ``starts``."""
        states = states.copy()
        lost = states[:, : states.shape[1] // _LOST]
        lost += 0.5 * self._random.standard_normal(lost.shape)
        for target, values in ((self._starts, starts), (self._cuts, cuts), (self._states, states)):
            target.copy_(torch.from_numpy(values))
        for group, peak in zip(self._optimiser.param_groups, self._peaks, strict=True):
            group["lr"] = float(pace * peak)
        self._descend()

    def result(self) -> tuple[list[Weights], MemberNoise]:
        """The members as they stand."""
        dynamics, noise = (
            [block.detach().cpu().double().numpy() for block in group]
            for group in (self._dynamics(), self._noise.values())
        )
        return [Weights(*blocks) for blocks in zip(*dynamics, strict=True)], MemberNoise(*noise)

    @torch.no_grad()
    def assign(self, weights: list[Weights], gain: np.ndarray) -> None:
        """Carry on from these dynamics and gains."""
        for name, origin, move in zip(weights[0].blocks, self._origins, self._moves, strict=True):
            origin.copy_(torch.tensor(np.array([own.blocks[name] for own in weights])))
            move.zero_()
        self._noise["gain"].copy_(torch.tensor(gain))

    def _dynamics(self) -> list[torch.Tensor]:
        return list(map(torch.addcmul, self._origins, self._rates, self._moves))

    def _descend(self) -> None:
        self._optimiser.zero_grad()
        self._loss().backward()
        for group in self._groups:
            slopes = [block.grad.nan_to_num_(0.0, 1e9, -1e9) for block in group if block.grad is not None]
            size = sum(slope.square().sum(dim=tuple(range(1, slope.ndim))) for slope in slopes) ** 0.5
            # Only its direction counts, so one wild window moves a member no further than any other.
            for slope in slopes:
                slope /= torch.as_tensor(size).reshape(-1, *[1] * (slope.ndim - 1)) + 1e-20
        self._optimiser.step()

    def _loss(self) -> torch.Tensor:
        """The mean negative log-likelihood. Windows are laid out as (sample, member, window, channel)."""
        index = self._starts + self._clock
        inside = index < self._ends[self._starts]
        index = torch.where(inside, index, self._starts)
        inputs, measured = self._inputs[index], self._outputs[index]
        seen = self._seen[index] * inside[..., None] * self._arrived
        unaided = torch.where(self._lost, -1, (self._clock - self._cuts)[..., None])
        states, predicted = self._roll(inputs, measured, seen * (unaided < 0))

        noise = self._noise
        points = torch.cat([states.detach(), inputs], dim=3)
        hidden = _activate(torch.einsum("tmbz,muz->tmbu", points, noise["hidden"]))
        logs = torch.einsum("tmbu,mvu->tmbv", hidden, noise["mixing"]) + noise["level"][:, None]
        near, far = logs.clamp(-30, 20).exp().chunk(2, dim=3)
        variance = near + far * -torch.expm1(-unaided.clamp(min=0) * torch.exp(self._onset - 1))
        error = measured - predicted
        if self._feedback:
            error = torch.where(unaided > 0, error.detach(), error)
        recovery = torch.log1p(error.square() / near.detach()) * (self._clock[..., None] >= len(index) // 3)
        terms = torch.where(self._lost, recovery, error.square() / variance + variance.log())
        likelihood = (seen * terms).sum() / (2 * seen.sum() + 1)
        return likelihood + 2e-3 * noise["mixing"].square().mean(dim=1).sum()

    def _roll(
        self, inputs: torch.Tensor, measured: torch.Tensor, corrected: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The states, and the outputs after their dead times."""
        f, wf, vf, h, wh, vh = self._dynamics()
        n, p, pad = f.shape[1], h.shape[1], torch.nn.functional.pad
        first = torch.cat([f, h, vf, vh], dim=1).mT
        second = torch.cat([pad(wf, (0, vh.shape[1])), pad(wh, (vf.shape[1], 0))], dim=1).mT
        feedback, gain = first[:, :n], self._noise["gain"].mT
        driven = torch.einsum("tmbz,mzs->tmbs", inputs, first[:, n:])
        x, states, outputs, predicted = self._states, [], [], []
        for k, drive in enumerate(driven.unbind()):
            states.append(x)
            linear, s = torch.baddbmm(drive, x, feedback).tensor_split([n + p], dim=2)
            x, y = torch.baddbmm(linear, _activate(s), second).tensor_split([n], dim=2)
            outputs.append(y)
            arriving = [(outputs[max(k - delay, 0)], columns) for delay, columns in self._delays.items()]
            y = arriving[0][0]
            for earlier, columns in arriving[1:]:
                y = torch.lerp(y, earlier, columns)
            predicted.append(y)
            x = torch.baddbmm(x, (measured[k] - y) * corrected[k], gain)
        return torch.stack(states), torch.stack(predicted)
