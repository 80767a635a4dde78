"""The region that a model's training data covered, and where a run leaves it."""

import numpy as np
import xarray as xr

from lumen_id.datasets import describe
from lumen_id.datasets.internal import counted
from lumen_id.models import Channels, Model
from lumen_id.models.internal import differentiate

_MARGIN = 0.05  # of a range: how far beyond it a model is still trusted
_BLOCK = 2**14


def _excess(channels: Channels, values: np.ndarray) -> np.ndarray:
    """How far each value lies beyond its training range and a margin, in standard deviations. Negative inside."""
    low, high, scale = (channels.array(field) for field in ("low", "high", "scale"))
    margin = _MARGIN * np.where(np.isfinite(high - low), high - low, 0.0)
    return np.maximum(low - margin - values, values - high - margin) / scale


def range_warnings(channels: Channels, run: xr.Dataset, values: np.ndarray) -> list[str]:
    """A sentence for each channel whose ``values`` leave its training range."""
    return [
        f"In {describe(run)}, '{channel.name}' leaves its training range of {channel.low:.4g} to {channel.high:.4g} "
        f"at {run['time'].values[np.argmax(excess > 0)]:g} s, for {counted(np.sum(excess > 0), 'sample')}, and "
        f"reaches {column[excess.argmax()]:.4g}. The model can only guess there."
        for channel, column, excess in zip(channels, values.T, _excess(channels, values).T, strict=True)
        if excess.max() > 0
    ]


class Region:
    """Each channel's range in training and, if the model recorded them, the combinations that occurred."""

    def __init__(self, model: Model) -> None:
        self._ports = model.ports
        self._channels = Channels((*model.ports.inputs, *model.ports.outputs))
        self._tree = None
        visited = model.extras.get("visited")
        if visited is not None and len(visited) >= 50:
            from scipy.spatial import KDTree, distance

            outputs = differentiate(model.kernel, np.ascontiguousarray(visited))[0][:, model.order :]
            points = np.column_stack([visited[:, model.order :], outputs]) / self._channels.array("scale")
            self._tree = KDTree(points)
            # New data of the same kind lies about as far from these points as they lie from each other,
            # once their neighbours in time are left out.
            order, apart = np.arange(len(points)), distance.cdist(points, points)
            apart[np.abs(order[:, None] - order) < len(points) / 20] = np.inf
            self._reach = max(1.5 * np.quantile(apart.min(axis=1), 0.98), 0.25)

    def outside(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Per sample of a free run, the channel that lies furthest outside the region, or ""."""
        whole = np.column_stack([inputs, outputs])
        blocks = (np.arange(k, min(k + _BLOCK, len(whole))) for k in range(0, len(whole), _BLOCK))
        culprits = np.concatenate([self._culprits(whole, samples) for samples in blocks])
        return np.array([*self._channels.names, ""], object)[culprits]

    def _culprits(self, whole: np.ndarray, samples: np.ndarray) -> np.ndarray:
        excess, scale = _excess(self._channels, whole[samples]), self._channels.array("scale")
        culprit = np.where((excess > 0).any(axis=1), excess.argmax(axis=1), -1)
        if self._tree is not None:
            shifts = np.r_[-self._ports.inputs.delays, self._ports.outputs.delays]
            aligned = np.clip(samples[:, None] + shifts, 0, len(whole) - 1)
            points = np.take_along_axis(whole, aligned, axis=0) / scale
            nearby = self._tree.query(points, distance_upper_bound=self._reach)[0]
            novel = np.isinf(nearby) & (culprit < 0)
            nearest = self._tree.data[self._tree.query(points[novel])[1]]
            culprit[novel] = np.abs(points[novel] - nearest).argmax(axis=1)
        return culprit
