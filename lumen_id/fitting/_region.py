"""The region that a model's training data covered, and where a run leaves it."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from lumen_id.fitting._warmup import estimate_state
from lumen_id.models import Channels, Model
from lumen_id.models._kernel import advance, differentiate
from lumen_id.models._series import input_matrix, output_matrix

_POINTS = 1000
_MARGIN = 0.05


def record_region(model: Model, runs: Sequence[xr.Dataset]) -> None:
    """Keep a sample of the states and delayed inputs that ``model`` passes through on ``runs``."""
    ports, points, start = model.ports, [], 0
    stride = -(-sum(run.sizes["time"] for run in runs) // _POINTS)
    scratch = np.empty((stride, len(ports.outputs)))
    for run in runs:
        inputs = input_matrix(ports, run)
        state, done = estimate_state(model, inputs, output_matrix(ports, run)[:50]), 0
        for sample in range(start, len(inputs), stride):
            advance(model.kernel, ports.delays, state, inputs[done:sample], scratch)
            points.append(np.r_[state, inputs[sample]][model.wiring[0]])
            done = sample
        start = (start - len(inputs)) % stride
    finite = np.array(points)[np.isfinite(points).all(axis=1)]
    if len(finite):
        model.extras["visited"] = finite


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
            self._reach = max(1.5 * np.quantile(apart.min(axis=1), 0.95), 0.25)

    def outside(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Per sample of a free run, the channel that lies furthest outside the region, or ""."""
        values = np.column_stack([inputs, outputs])
        low, high, scale = (self._channels.array(field) for field in ("low", "high", "scale"))
        margin = _MARGIN * np.where(np.isfinite(high - low), high - low, 0.0)
        excess = np.maximum(low - margin - values, values - high - margin) / scale
        culprit = np.where((excess > 0).any(axis=1), excess.argmax(axis=1), -1)
        if self._tree is not None:
            shifts = np.r_[-self._ports.inputs.delays, self._ports.outputs.delays]
            aligned = np.clip(np.arange(len(values))[:, None] + shifts, 0, len(values) - 1)
            points = np.take_along_axis(values, aligned, axis=0) / scale
            nearby = self._tree.query(points, distance_upper_bound=self._reach)[0]
            novel = np.isinf(nearby) & (culprit < 0)
            nearest = self._tree.data[self._tree.query(points[novel])[1]]
            culprit[novel] = np.abs(points[novel] - nearest).argmax(axis=1)
        return np.array([*self._channels.names, ""], object)[culprit]
