"""The training region: what a model's training data covered, and how far a point lies from it."""

from functools import cached_property
from typing import Any

import numpy as np

from lumen_id.models._kernel import Kernel, differentiate
from lumen_id.models._ports import Channels, Ports

_BLOCK = 2**14  # samples that are looked up at a time
_FEWEST = 50  # points that say which combinations occurred. With fewer, only the channels' ranges count
# New data of the same kind lies about as far from the points as they lie from each other, once their neighbours
# in time (this share of all) are left out. The reach is a multiple of a high quantile of those distances.
_NEIGHBOURS_IN_TIME, _QUANTILE, _REACH_FACTOR = 0.05, 0.98, 1.5
_LEAST_REACH = 0.25  # standard deviations
_PROTOTYPES = 192  # few enough to be searched in every step of a filter
_PROTOTYPE_REACH, _LEAST_SPACING = 1.4, 0.1  # times their typical spacing, which is in standard deviations


class TrainingRegion:
    """Each channel's range in training, and a sample of the points that the model passed through there.

    Attributes:
        states, inputs, outputs: The points as rows, without dead times. A model that was not fitted has none.
    """

    def __init__(self, ports: Ports, kernel: Kernel, visited: np.ndarray | None) -> None:
        order = kernel.n_states
        points = np.empty((0, order + kernel.n_inputs)) if visited is None else np.array(visited, order="C")
        self.states, self.inputs = points[:, :order], points[:, order:]
        self.outputs = differentiate(kernel, points)[0][:, order:]
        self._ports, self._channels = ports, Channels((*ports.inputs, *ports.outputs))

    def outside(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Per sample of a free run, the channel that lies furthest outside the region, or ""."""
        whole = np.column_stack([inputs, outputs])
        blocks = (np.arange(k, min(k + _BLOCK, len(whole))) for k in range(0, len(whole), _BLOCK))
        culprits = np.concatenate([self._culprits(whole, samples) for samples in blocks])
        return np.array([*self._channels.names, ""], object)[culprits]

    @cached_property
    def _neighbourhood(self) -> tuple[Any, float]:
        """A k-d tree of the standardised inputs and outputs, and how far from them the region reaches."""
        from scipy.spatial import KDTree, distance

        points = np.column_stack([self.inputs, self.outputs]) / self._channels.array("scale")
        order, apart = np.arange(len(points)), distance.cdist(points, points)
        apart[np.abs(order[:, None] - order) < _NEIGHBOURS_IN_TIME * len(points)] = np.inf
        return KDTree(points), max(_REACH_FACTOR * np.quantile(apart.min(axis=1), _QUANTILE), _LEAST_REACH)

    def _culprits(self, whole: np.ndarray, samples: np.ndarray) -> np.ndarray:
        excess = self._channels.excess(whole[samples])
        culprit = np.where((excess > 0).any(axis=1), excess.argmax(axis=1), -1)
        if len(self.inputs) >= _FEWEST:
            tree, reach = self._neighbourhood
            shifts = np.r_[-self._ports.inputs.delays, self._ports.outputs.delays]
            aligned = np.clip(samples[:, None] + shifts, 0, len(whole) - 1)
            points = np.take_along_axis(whole, aligned, axis=0) / self._channels.array("scale")
            novel = np.isinf(tree.query(points, distance_upper_bound=reach)[0]) & (culprit < 0)
            culprit[novel] = np.abs(points[novel] - tree.data[tree.query(points[novel])[1]]).argmax(axis=1)
        return culprit


def prototypes(outputs: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A region as compiled code searches it: some ``outputs`` as columns, and last each one's unit of distance."""
    if len(outputs) < 3 * _PROTOTYPES:
        return np.empty((len(scale), 0))
    points = outputs[np.linspace(0, len(outputs) - 1, _PROTOTYPES).astype(int)] / scale
    others = outputs[:: max(1, len(outputs) // 500)] / scale
    squares = np.sum(others**2, axis=1)[:, None] + np.sum(points**2, axis=1) - 2 * others @ points.T
    reach = max(float(np.sqrt(np.median(np.abs(squares).min(axis=1)))), _LEAST_SPACING) * _PROTOTYPE_REACH
    return np.c_[points.T / reach, scale * reach]
