"""Training an ensemble's members side by side in torch, on the likelihood of windows of the data.

In each window a member is corrected by the measurements up to a random sample, and runs freely from there.
So one loss covers every horizon: the first part teaches the gain and the one-step variance, and the
second keeps the dynamics true in a free run and teaches how the error grows. A few windows start from a
wrong state instead, so that the gain also learns to recover from one.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from lumen_id._errors import LumenError
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import delayed_inputs
from lumen_id.models import Ensemble
from lumen_id.models.internal import MemberNoise, Weights

_WINDOW = 64  # samples, beyond the dead times
_LOST, _LOST_BY = 4, 0.5  # One window in this many starts from a state that is wrong by this much.
_RECOVERY = 3  # Such a window is judged after its first third.
_EARLIEST_CUT, _LATEST_CUT = 8, 2  # The others run freely from between an eighth and a half of their length.
_PEAK_RATES = (1.0, 1e-2, 3e-2)  # of the dynamics, which have rates of their own, the gain, and the variances
_BETAS = (0.9, 0.99)
_LOG_VARIANCES = (-30, 20)  # within which single precision is safe
_STEEPEST = 1e9  # stands in for an infinite slope
_WEIGHT_DECAY = 2e-3  # on the noise model's mixing weights


def check_device(name: str) -> None:
    """Refuse a torch device that cannot be used here."""
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LumenError(
            f"torch cannot use the device '{name}' here ({str(error).splitlines()[0][:120]}). "
            "Use 'cpu', or install a build of torch that supports it."
        ) from error


def _activate(s: torch.Tensor) -> torch.Tensor:
    return s * torch.rsqrt(1 + s * s)


def _tensor(device: str, array: object, *, trained: bool = False) -> torch.Tensor:
    return torch.tensor(np.array(array), dtype=torch.float32, device=device, requires_grad=trained)


class LikelihoodTrainer:
    """Adam on every member at once. The first axis of each tensor is the member.

    Args:
        rates: The learning rate of each weight; 0 holds it fixed.
        feedback: Whether later commands reveal the noise. Then only one-step errors move the dynamics.
    """

    def __init__(
        self, model: Ensemble, rates: list[Weights], training: Training, feedback: bool, device: str
    ) -> None:
        self._device, self._feedback, tensor = device, feedback, partial(_tensor, device)
        outputs, delays = np.vstack([s.outputs for s in training.segments]), training.ports.outputs.delays
        self._origins, self._rates = self._blocks(model.weights), self._blocks(rates)
        self._moves = [torch.zeros_like(block, requires_grad=True) for block in self._origins]
        self._noise = {name: tensor(array, trained=True) for name, array in vars(model.noise).items()}
        self._onset = tensor(np.zeros((model.members, 1, len(delays))), trained=True)
        # All segments end to end. The inputs end with a 1, and ``_ends`` says where each sample's segment ends.
        self._inputs = tensor(np.c_[delayed_inputs(training), np.ones(len(outputs))])
        self._outputs, self._seen = tensor(np.nan_to_num(outputs)), tensor(np.isfinite(outputs))
        self._ends = torch.tensor(np.repeat(training.lengths.cumsum(), training.lengths), device=device)
        self._delays = {int(delay): tensor(delays == delay) for delay in np.unique(delays)}
        self._clock = torch.arange(_WINDOW + int(delays.max()), device=device)[:, None, None]
        self._arrived = (self._clock[..., None] >= torch.tensor(delays, device=device)).float()
        gain, *variances = self._noise.values()
        self._groups = [self._moves, [gain], [*variances, self._onset]]
        self._optimiser = torch.optim.Adam([{"params": group} for group in self._groups], betas=_BETAS)

    def step(self, starts: np.ndarray, states: np.ndarray, rate: float, random: np.random.Generator) -> None:
        """One update, at ``rate`` times the peak rates, on windows from ``states`` at the samples ``starts``."""
        states, lost, length = states.copy(), np.s_[:, : starts.shape[1] // _LOST], len(self._clock)
        cuts = random.integers(length // _EARLIEST_CUT, length // _LATEST_CUT, starts.shape)
        states[lost] += _LOST_BY * random.standard_normal(states[lost].shape)
        for group, peak in zip(self._optimiser.param_groups, _PEAK_RATES, strict=True):
            group["lr"] = float(rate * peak)
        self._optimiser.zero_grad()
        firsts, free_from = torch.tensor(np.array([starts, cuts]), device=self._device)
        self._loss(firsts, free_from, _tensor(self._device, states)).backward()
        for blocks in self._groups:
            slopes = [b.grad.nan_to_num_(0.0, _STEEPEST, -_STEEPEST) for b in blocks if b.grad is not None]
            size = sum(slope.square().sum(dim=tuple(range(1, slope.ndim))) for slope in slopes) ** 0.5
            # Only its direction counts, so one wild window moves a member no further than any other.
            for slope in slopes:
                slope /= torch.as_tensor(size).reshape(-1, *[1] * (slope.ndim - 1)) + 1e-20
        self._optimiser.step()

    def result(self) -> tuple[list[Weights], MemberNoise]:
        """The members as they stand."""
        groups = self._dynamics(), self._noise.values()
        dynamics, noise = ([block.detach().cpu().double().numpy() for block in group] for group in groups)
        return [Weights(*blocks) for blocks in zip(*dynamics, strict=True)], MemberNoise(*noise)

    @torch.no_grad()
    def assign(self, model: Ensemble) -> None:
        """Carry on from this model's dynamics and gains."""
        self._origins = self._blocks(model.weights)
        for move in self._moves:
            move.zero_()
        self._noise["gain"].copy_(torch.tensor(model.noise.gain))

    def _blocks(self, members: Sequence[Weights]) -> list[torch.Tensor]:
        return [_tensor(self._device, [own.blocks[name] for own in members]) for name in members[0].blocks]

    def _dynamics(self) -> list[torch.Tensor]:
        return list(map(torch.addcmul, self._origins, self._rates, self._moves))

    def _loss(self, starts: torch.Tensor, cuts: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """The mean negative log-likelihood. Windows are laid out as (sample, member, window, channel)."""
        index = starts + self._clock
        inside = index < self._ends[starts]
        index = torch.where(inside, index, starts)
        inputs, measured = self._inputs[index], self._outputs[index]
        seen = self._seen[index] * inside[..., None] * self._arrived
        lost = torch.arange(starts.shape[1], device=self._device)[:, None] < starts.shape[1] // _LOST
        unaided = torch.where(lost, -1, (self._clock - cuts)[..., None])
        states, predicted = self._roll(states, inputs, measured, seen * (unaided < 0))

        noise = self._noise
        points = torch.cat([states.detach(), inputs], dim=3)
        hidden = _activate(torch.einsum("tmbz,muz->tmbu", points, noise["hidden"]))
        logs = torch.einsum("tmbu,mvu->tmbv", hidden, noise["mixing"]) + noise["level"][:, None]
        near, far = logs.clamp(*_LOG_VARIANCES).exp().chunk(2, dim=3)
        variance = near + far * -torch.expm1(-unaided.clamp(min=0) * torch.exp(self._onset - 1))
        error = measured - predicted
        if self._feedback:
            error = torch.where(unaided > 0, error.detach(), error)
        recovered = self._clock[..., None] >= len(index) // _RECOVERY
        recovery = torch.log1p(error.square() / near.detach()) * recovered  # a Cauchy loss
        terms = torch.where(lost, recovery, error.square() / variance + variance.log())
        likelihood = (seen * terms).sum() / (2 * seen.sum() + 1)
        return likelihood + _WEIGHT_DECAY * noise["mixing"].square().mean(dim=1).sum()

    def _roll(
        self, x: torch.Tensor, inputs: torch.Tensor, measured: torch.Tensor, corrected: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`Ensemble.one_step` in torch, from ``x``: the states, and the outputs after their dead times."""
        f, wf, vf, h, wh, vh = self._dynamics()
        n, p, pad = f.shape[1], h.shape[1], torch.nn.functional.pad
        first = torch.cat([f, h, vf, vh], dim=1).mT
        second = torch.cat([pad(wf, (0, vh.shape[1])), pad(wh, (vf.shape[1], 0))], dim=1).mT
        feedback, gain = first[:, :n], self._noise["gain"].mT
        driven = torch.einsum("tmbz,mzs->tmbs", inputs, first[:, n:])
        states, outputs, predicted = [], [], []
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
