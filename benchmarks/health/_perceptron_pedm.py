"""PEDM in its published form: perceptrons that predict the mean and variance of each one-step change."""

import numpy as np
import torch
import xarray as xr

from lumen_id.datasets import Runs, channel_matrix
from lumen_id.diagnosis._capability._pedm import closest_error

MEMBERS, WIDTH, LAGS, STEPS, BATCH = 5, 64, 6, 2500, 256


class PerceptronPedm:
    """Past samples stand in for the state. The networks start from a linear fit, to save training time."""

    def __init__(self, runs: Runs, inputs: list[str], outputs: list[str]) -> None:
        self._names, self._outputs = [*outputs, *inputs], len(outputs)
        rows = np.concatenate([channel_matrix(run, self._names) for run in runs])
        self._centre, self._scale = rows.mean(axis=0), rows.std(axis=0)
        past, change = (np.concatenate(part) for part in zip(*map(self._pairs, runs), strict=True))
        self._linear = np.linalg.lstsq(past, change)[0]
        self._unit, self._spread = (change - past @ self._linear).std(axis=0), past.std(axis=0) + 1e-3
        self._spread[-1] = 1.0
        x, y = self._tensors(past, change)

        torch.manual_seed(0)
        sizes = [(x.shape[1], WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * len(outputs))]
        self._layers = [
            ((0.5 * torch.randn(MEMBERS, a, b) / a**0.5), torch.zeros(MEMBERS, 1, b)) for a, b in sizes
        ]
        optimiser = torch.optim.Adam([array.requires_grad_() for layer in self._layers for array in layer])
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS)
        bootstrap = torch.randint(len(x), (MEMBERS, len(x)))
        for _ in range(STEPS):
            batch = bootstrap[:, torch.randint(len(x), (BATCH,))]
            mean, log_variance = self._forward(x[batch])
            optimiser.zero_grad()
            ((y[batch] - mean) ** 2 * torch.exp(-log_variance) + log_variance).mean().backward()
            optimiser.step()
            schedule.step()

    def assess(self, run: xr.Dataset) -> xr.Dataset:
        x, y = self._tensors(*self._pairs(run))
        with torch.no_grad():
            mean, log_variance = self._forward(x)
        error, spread = (array.numpy().swapaxes(0, 1) for array in (y - mean, torch.exp(log_variance / 2)))
        return xr.Dataset({"score": ("time", closest_error(error, spread, 1000, 0))})

    def _pairs(self, run: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
        """The last sample, its earlier changes and a constant; and the outputs' next change."""
        signals = (channel_matrix(run, self._names) - self._centre) / self._scale
        padded, count = np.pad(signals, ((LAGS, 0), (0, 0)), "edge"), len(signals)
        changes = np.diff(padded, axis=0)
        earlier = [changes[lag : lag + count] for lag in range(LAGS - 1)]
        past = np.column_stack([padded[LAGS - 1 : -1], *earlier, np.ones(count)])
        return past, changes[LAGS - 1 :, : self._outputs]

    def _tensors(self, past: np.ndarray, change: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        left = (change - past @ self._linear) / self._unit
        return torch.tensor(past / self._spread).float(), torch.tensor(left).float()

    def _forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        for weights, bias in self._layers[:-1]:
            x = torch.nn.functional.silu(x @ weights + bias)
        mean, log_variance = (x @ self._layers[-1][0] + self._layers[-1][1]).chunk(2, dim=-1)
        return mean, 6 * torch.tanh(log_variance / 6)
