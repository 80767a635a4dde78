"""Adapting a model online, as measurements arrive."""

from collections import deque

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._arguments import whole_number
from lumen_id._compiled import padded
from lumen_id._errors import LumenError
from lumen_id._files import PathLike
from lumen_id._threads import one_thread
from lumen_id.datasets.internal import THRESHOLD, TRAIN
from lumen_id.fitting._adaptation._adapt import Factors, prior_of
from lumen_id.fitting._data._training import Signals
from lumen_id.fitting._data._windows import shifted_rows
from lumen_id.fitting._optimiser import _passes as passes
from lumen_id.fitting._optimiser._disturbance import Disturbance
from lumen_id.fitting._optimiser._estimate import no_errors, rest_state
from lumen_id.models import Channels, Model, Network
from lumen_id.models.internal import as_model

_MEMORY = 2000  # samples
_WILD = 100.0  # standard deviations of the training data: a value further off is missing
_LEAST_ERROR = 1e-3  # in the same unit
_DIFFERENCE = 1e-4  # of a factor's prior standard deviation: the step that finds its effect on the weights
_USUAL = 0.7  # the quantile of a block's errors that glitches stand out from
_HALVINGS = 8  # of a step that would make the model unstable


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
        memory = _MEMORY * ports.dt if memory is None else memory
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
            moves = map(factors.applied, np.diag(_DIFFERENCE * factors.precision**-0.5))
            likely = (1 / _DIFFERENCE) * (np.array([moved.flatten() for moved in moves]) - self._parameters)
            covariance[n:, n:] += likely.T @ likely
        self._information = self._prior = np.linalg.inv(covariance[np.ix_(self._fitted, self._fitted)])
        self._sensitivity = np.eye(n, padded(n + len(self._parameters), passes.LANES), dtype=np.float32)
        self._state: np.ndarray | None = None
        self._nominal, self._scale = map(Channels(ports.inputs + ports.outputs).array, ("nominal", "scale"))
        noise = model.noise_model
        errors = np.hypot(noise.white, noise.slow) / ports.outputs.array("scale")
        self._variances = np.maximum(errors, _LEAST_ERROR) ** 2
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
        inputs, outputs = self._start.complete_inputs(commands), np.array(measurements, float, ndmin=1)
        if outputs.shape != self._variances.shape or inputs.ndim != 1:
            names = ", ".join(self._start.ports.outputs.names)
            raise LumenError(f"Give one sample, with measurements of {names}.")
        sample = (np.r_[inputs, outputs] - self._nominal) / self._scale
        missing = ~(np.abs(sample) < _WILD)
        sample[missing] = np.nan
        missing[len(inputs) :] = False
        sample[missing] = self._samples[-1][missing] if self._samples else 0.0
        if self._state is None:
            kernel = self._structure.kernel(self._parameters)
            self._state = rest_state(kernel, sample[: len(inputs)], np.zeros(kernel.n_states))
            self._samples.extend([sample] * self._before)
        self._samples.append(sample)
        if len(self._samples) > self._before + self._block + self._after:
            self._step(self._state, np.array(self._samples))
            for _ in range(self._block):
                self._samples.popleft()

    @one_thread()
    def _step(self, state: np.ndarray, window: np.ndarray) -> None:
        ports, structure, (n, columns) = self._start.ports, self._structure, self._sensitivity.shape
        shifts = np.r_[-ports.inputs.delays, ports.outputs.delays]
        aligned = shifted_rows(window, self._before + np.arange(self._block), shifts).astype(np.float32)
        inputs, outputs = map(np.ascontiguousarray, np.hsplit(aligned, [len(ports.inputs)]))
        signals, p = Signals(inputs, outputs, np.full(self._block, TRAIN, np.int8)), len(ports.outputs)
        predictor = passes.Predictor.of(
            structure.kernel(self._parameters), 0 * shifts, np.empty((0, p)), Disturbance.none()
        )
        errors, totals = np.full(outputs.shape, np.nan), no_errors(p)
        passes.measure(predictor, signals, state.copy(), totals, errors)
        if not np.isfinite(totals).all():
            raise LumenError("The model has diverged. Start a new RecursiveFit from a network, which cannot.")
        # A glitch stands out from the errors beside it, which a change of the plant does not.
        sizes = np.nan_to_num(np.abs(errors))
        glitches = sizes > THRESHOLD * np.maximum(np.quantile(sizes, _USUAL, axis=0), self._variances**0.5)
        outputs[glitches] = errors[glitches] = np.nan
        # An output counts for less while it is far off, so one bad stretch cannot take over the fit.
        bias = np.nansum(errors, axis=0) / np.maximum(np.isfinite(errors).sum(axis=0), 1)
        jacobian, weight = np.zeros((errors.size, columns), "f4"), (2 * (self._variances + bias**2)) ** -0.5
        sums = passes.Sketch(np.zeros(columns), jacobian.ravel(), weight, groups=p, seed=0)
        trajectory = passes.Trajectory(state, self._sensitivity.ravel())
        passes.accumulate(predictor, structure.derivatives(self._parameters), signals, trajectory, sums)
        used, fading = jacobian[:, self._fitted].astype(np.float64), (1 - self._keep) * self._prior
        self._information = self._keep * self._information + used.T @ used + fading
        pull = fading @ np.r_[np.zeros(n), structure.centre - self._parameters][self._fitted]
        step = np.zeros(columns)
        step[self._fitted] = np.linalg.solve(self._information, sums.gradient[self._fitted] + pull)
        for _ in range(_HALVINGS):
            if structure.allows(moved := self._parameters + step[n : n + len(self._parameters)]):
                self._parameters = moved
                state += self._sensitivity @ step
                return
            step /= 2
