"""Chance constraints from scenarios: how far an MPC must stay from its limits to keep them with some probability.

A scenario draws what the controller does not know: the present state, health and offsets from the filter's
covariance, their paths and those of the measured disturbances from random walks, and the model's parameters from
the fit's uncertainty. Each follows the plan until feedback could have answered it. A limit is then tightened by
the normal quantile of the scenarios' spread.
"""

from statistics import NormalDist

import numpy as np

from lumen_id._compiled import Record, jit
from lumen_id.control._adaptation._adaptable import Adaptable
from lumen_id.control._adaptation._monitor import ControlMonitor
from lumen_id.control._mpc._kernels import planned
from lumen_id.control._mpc._planner import Planner
from lumen_id.control._mpc._problem import MpcProblem
from lumen_id.models import Kernel
from lumen_id.models.internal import buffers, evaluate

_SCENARIOS, _MODELS = 24, 4  # beside the expected one, and the draws of the parameters that they share
_MEMORY = 200  # samples over which a measured disturbance's variance per sample is averaged
_JITTER = 1e-9  # of the variances, so that a singular covariance has a root


def _root(covariance: np.ndarray) -> np.ndarray:
    variances = np.maximum(covariance.diagonal(), 0.0)
    try:
        return np.linalg.cholesky(covariance + np.diag(_JITTER * variances + np.finfo(float).tiny))
    except np.linalg.LinAlgError:
        return np.diag(np.sqrt(variances))


class _Paths(Record):
    """Departures from the estimate: of the factors, the state and the offsets. Scenario 0 is the expected one."""

    parameters: np.ndarray  # by scenario
    start: np.ndarray  # by scenario
    shocks: np.ndarray  # by scenario and sample
    sizes: np.ndarray  # a factor on each entry of a shock
    outputs: np.ndarray  # the results, by scenario, sample and watched output

    def __init__(self, parameters: np.ndarray, shocks: np.ndarray, watched: int) -> None:
        self.parameters, self.shocks, self.sizes = parameters, shocks, np.ones(shocks.shape[2])
        self.start, self.outputs = np.zeros(shocks[:, 0].shape), np.zeros((*shocks.shape[:2], watched))


class ChanceConstraints:
    """Tightens the limits of ``planner``, so that each holds at a sample with this ``probability``."""

    def __init__(
        self, model: Adaptable, monitor: ControlMonitor, planner: Planner, probability: float
    ) -> None:
        self._monitor, self._planner, self._quantile = monitor, planner, NormalDist().inv_cdf(probability)
        ports, random, watched = model.ports, np.random.default_rng(0), planner.problem.objective.watched
        reaction = ports.commands.delays.max() + ports.outputs.delays[watched].max() + monitor.pace // 2
        walk = monitor.walk
        self._measured = slice(model.estimated, len(ports.health))
        walk[self._measured, self._measured] = np.eye(len(model.disturbances))
        # The same standard draws serve at every step, so that the limits do not jitter.
        draws = random.standard_normal((_SCENARIOS + 1, min(reaction + 2, planner.steps) + 1, len(walk)))
        draws[0] = 0.0
        draws *= np.sqrt(_SCENARIOS / np.sum(draws**2, axis=0))
        models = [model.drawn(random).kernel.parameters for _ in range(_MODELS)]
        parameters = np.array([model.kernel.parameters, *models * (_SCENARIOS // _MODELS)])
        self._draws, self._paths = draws[:, 0], _Paths(parameters, draws[:, 1:] @ _root(walk).T, len(watched))
        self.reset()

    def reset(self) -> None:
        self._last, self._samples = self._monitor.disturbances.copy(), -1
        self._paths.sizes[self._measured] = 0.0

    def tighten(self) -> None:
        """Call this once the planner has the estimate."""
        paths, now = self._paths, self._monitor.disturbances
        if len(now):
            self._samples += 1
            sizes, share = (
                paths.sizes[self._measured],
                bool(self._samples) / np.clip(self._samples, 1, _MEMORY),
            )
            sizes[:], self._last[:] = np.sqrt(sizes**2 + share * ((now - self._last) ** 2 - sizes**2)), now
        paths.start[:] = self._draws @ _root(self._monitor.covariance).T
        _follow_plan(self._planner.problem, paths)
        spread = np.sqrt(np.mean((paths.outputs[1:] - paths.outputs[0]) ** 2, axis=0)).max(axis=0)
        if np.isfinite(spread).all():
            self._planner.problem.bounds.back_off(self._quantile * spread)


@jit
def _follow_plan(mpc: MpcProblem, paths: _Paths) -> None:
    """The filter has already made up for a model's error where it is now. So only that error's change counts."""
    state, own, watched = mpc.state, mpc.kernel, mpc.objective.watched
    z, out, jacobian, work = buffers(own)
    n, count, factors = own.n_states, len(state.commands), state.health.shape[2]
    away, bias, first = np.empty(len(paths.sizes)), np.empty(len(out)), np.empty(len(out))
    for s in range(len(paths.start)):
        kernel = Kernel(
            own.address, paths.parameters[s], own.layout, n, own.n_inputs, own.n_outputs, own.work_size
        )
        for i in range(len(away)):
            away[i] = paths.start[s, i]
        for t in range(paths.shocks.shape[1]):
            for i in range(count):
                z[n + i] = planned(mpc, t, i)
            for i in range(factors):
                z[n + count + i] = state.health[0, min(t, state.health.shape[1] - 1), i]
            if t == 0:
                for i in range(n):
                    z[i] = state.estimate[i]
                evaluate(kernel, z, out, jacobian, work, False)
                for r in range(len(out)):
                    first[r] = first[r] if s else out[r]
                    bias[r] = out[r] - first[r]
            for i in range(factors):
                z[n + count + i] += away[i]
            for i in range(n):
                z[i] += away[factors + i]
                away[factors + i] = 0.0
            evaluate(kernel, z, out, jacobian, work, False)
            for place, j in enumerate(watched):
                paths.outputs[s, t, place] = out[n + j] - bias[n + j] + away[factors + n + j]
            for i in range(n):
                z[i] = out[i] - bias[i]
            for i in range(len(away)):
                away[i] += paths.sizes[i] * paths.shocks[s, t, i]
