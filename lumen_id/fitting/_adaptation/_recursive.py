"""Adapting a model online, as measurements arrive."""

from collections import deque

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import whole_number
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id.datasets.internal import THRESHOLD
from lumen_id.fitting._adaptation._adapt import Factors, prior_of
from lumen_id.fitting._optimiser._optimiser import padded_columns
from lumen_id.fitting._optimiser._passes import Signals, accumulate, measure
from lumen_id.models import Model, Network
from lumen_id.models.internal import as_model, settle

_WILD = 100.0  # standard deviations of the training data: a value further off is missing


class RecursiveFit:
    """A recursive Gauss-Newton fit of the free-run error, with ``model`` as the prior.

    The state and its sensitivities are carried along, and the parameters take one step per ``block`` of
    samples. Old data fades towards the prior, never to nothing, so a long hold cannot wind the fit up.

    Args:
        memory: The time constant of forgetting, in seconds. The default is 2,000 samples.
        freedom: How far the weights may move, as a share of the prior of a fresh fit. A network's
            gains, offsets and speeds may always move further, as in `adapt`.
        block: Samples per parameter step.
    """

    def __init__(
        self, model: Model | PathLike, *, memory: float | None = None, freedom: float = 0.005, block: int = 20
    ) -> None:
        model, block = as_model(model), whole_number("block", block, 1)
        ports, n = model.ports, model.order
        memory = 2000 * ports.dt if memory is None else memory
        if not (freedom > 0 and memory > block * ports.dt):
            raise LumenError("`freedom` must be positive, and `memory` longer than one block.")
        self._start, self._block, self._keep = model, block, np.exp(-block * ports.dt / memory)
        self._structure = prior_of(model, freedom)
        self._parameters = self._structure.centre
        self._fitted = np.flatnonzero(np.r_[np.ones(n, bool), self._structure.free])
        # The unknowns are the initial state, and then the parameters.
        covariance = np.diag(np.r_[np.ones(n), 1 / self._structure.precision])
        if isinstance(model, Network):
            factors = Factors(model.weights, ports)
            steps = np.diag(1e-4 * factors.precision**-0.5)
            likely = 1e4 * (np.array([factors.applied(step).flatten() for step in steps]) - self._parameters)
            covariance[n:, n:] += likely.T @ likely
        self._information = self._prior = np.linalg.inv(covariance[np.ix_(self._fitted, self._fitted)])
        self._columns = padded_columns(n, len(self._parameters))
        self._sensitivity = np.eye(n, self._columns, dtype=np.float32)
        self._state: np.ndarray | None = None
        self._nominal, self._scale = (
            np.r_[ports.inputs.array(f), ports.outputs.array(f)] for f in ("nominal", "scale")
        )
        floor = np.hypot(model.noise_model.white, model.noise_model.slow) / ports.outputs.array("scale")
        self._variances = np.maximum(floor, 1e-3) ** 2
        self._before, self._after = int(ports.inputs.delays.max()), int(ports.outputs.delays.max())
        self._samples: deque[np.ndarray] = deque()

    @property
    def model(self) -> Model:
        """The model as adapted so far."""
        start = self._start
        return self._structure.model(self._parameters, start.ports).replace(
            summary=dict(start.summary), error_covariance=start.error_covariance, visited=start.visited
        )

    def update(self, commands: ArrayLike, measurements: ArrayLike) -> None:
        """Take one sample, in the model's channel order. A NaN measurement is skipped; a NaN command is held."""
        inputs, outputs = (
            self._start.complete_inputs(commands),
            np.atleast_1d(np.asarray(measurements, np.float64)),
        )
        if outputs.shape != self._variances.shape or inputs.ndim != 1:
            raise LumenError(
                f"Give one sample, with measurements of {', '.join(self._start.ports.outputs.names)}."
            )
        sample = (np.r_[inputs, outputs] - self._nominal) / self._scale
        missing = ~(np.abs(sample) < _WILD)
        sample[missing] = np.nan
        missing[len(inputs) :] = False
        sample[missing] = self._samples[-1][missing] if self._samples else 0.0
        if self._state is None:
            self._state, kernel = np.zeros(self._start.order), self._structure.kernel(self._parameters)
            if not settle(kernel, self._state, np.ones(kernel.n_states), sample[: len(inputs)]):
                self._state[:] = 0.0
            self._samples.extend([sample] * self._before)
        self._samples.append(sample)
        if len(self._samples) > self._before + self._block + self._after:
            self._step(self._state, np.array(self._samples))
            for _ in range(self._block):
                self._samples.popleft()

    def _step(self, state: np.ndarray, window: np.ndarray) -> None:
        ports, structure, n = self._start.ports, self._structure, len(state)
        rows = (
            self._before + np.arange(self._block)[:, None] + np.r_[-ports.inputs.delays, ports.outputs.delays]
        )
        aligned = np.take_along_axis(window, rows, axis=0).astype(np.float32)
        inputs, outputs = map(np.ascontiguousarray, np.hsplit(aligned, [len(ports.inputs)]))
        signals = Signals(inputs, outputs, np.zeros(self._block, np.int8))
        kernel, p = structure.kernel(self._parameters), len(ports.outputs)
        delays, gain, sums = np.zeros_like(ports.delays), np.empty((0, p)), np.zeros((3, p, 3))
        errors = np.full(outputs.shape, np.nan)
        measure(kernel, delays, gain, signals, state.copy(), sums, errors)
        if not np.isfinite(sums).all():
            raise LumenError("The model has diverged. Start a new RecursiveFit from a network, which cannot.")
        # A glitch stands out from the errors beside it, which a change of the plant does not.
        sizes = np.nan_to_num(np.abs(errors))
        glitches = sizes > THRESHOLD * np.maximum(np.quantile(sizes, 0.7, axis=0), np.sqrt(self._variances))
        outputs[glitches] = errors[glitches] = np.nan
        # An output counts for less while it is far off, so one bad stretch cannot take over the fit.
        bias = np.nansum(errors, axis=0) / np.maximum(np.isfinite(errors).sum(axis=0), 1)
        variances = self._variances + bias**2
        jacobian, gradient = np.zeros((self._block * p, self._columns), np.float32), np.zeros(self._columns)
        accumulate(
            kernel, structure.derivatives(self._parameters), delays, gain, signals, (2 * variances) ** -0.5, state,
            self._sensitivity.ravel(), np.empty((0, 0), np.float32), jacobian.ravel(), p, 0, gradient,
        )  # fmt: skip
        used, fading = jacobian[:, self._fitted].astype(np.float64), (1 - self._keep) * self._prior
        self._information = self._keep * self._information + used.T @ used + fading
        pull = fading @ np.r_[np.zeros(n), structure.centre - self._parameters][self._fitted]
        step = np.zeros(self._columns)
        step[self._fitted] = np.linalg.solve(self._information, gradient[self._fitted] + pull)
        for _ in range(8):
            moved = self._parameters + step[n : n + len(self._parameters)]
            if np.isfinite(structure.violations(moved)[0]).all():
                self._parameters = moved
                state += self._sensitivity @ step
                return
            step /= 2
