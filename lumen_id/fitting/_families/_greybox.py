"""Fitting the named parameters of a physical model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from lumen_id._arguments import as_seed, name_list
from lumen_id._errors import DivergenceError, LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._workers import Workers, as_workers
from lumen_id.datasets import Data, read
from lumen_id.fitting._checks._feedback import has_feedback
from lumen_id.fitting._data._preparation import prepare_for
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._optimiser import Estimate, Structure, add_priors, curvature, rest_start
from lumen_id.fitting._search._candidates import EFFORTS, Candidate, Trials, best_of, release_moving
from lumen_id.fitting._search._findings import finished_model
from lumen_id.models import Kernel, Model, Ports, StepFunction
from lumen_id.models.internal import as_model, call_step, input_matrix

_PRIOR_SPREAD = 3.0  # in units of a parameter's size: it only settles what the data leaves open
_INSEPARABLE = 1e-4


class Physical(Protocol):
    """A model with named parameters, such as a `GreyBox` or the engine."""

    @property
    def parameters(self) -> Mapping[str, float]: ...
    @property
    def parameter_bounds(self) -> Mapping[str, tuple[float, float]]: ...
    def with_parameters(self, values: Mapping[str, float]) -> Model: ...


@dataclass(frozen=True)
class GreyBoxFit:
    """A fitted physical model, and how well the data determines it.

    Attributes:
        standard_errors: They allow for errors that are correlated in time, but not for wrong equations.
        inseparable: Groups of parameters that these data cannot tell apart. One alone has no visible effect.
        at_bounds: Parameters that ended on a bound.
    """

    model: Model
    values: dict[str, float]
    standard_errors: dict[str, float]
    inseparable: list[tuple[str, ...]]
    at_bounds: list[str]

    def __str__(self) -> str:
        lines = [
            f"{name} = {value:.6g} ± {self.standard_errors[name]:.2g}"
            + " (at a bound)" * (name in self.at_bounds)
            for name, value in self.values.items()
        ]
        return "\n".join([*lines, *(f"The data cannot determine: {', '.join(g)}" for g in self.inseparable)])


@StepFunction
def _standardised_step(
    parameters: Any, layout: Any, z: Any, out: Any, jacobian: Any, work: Any, differentiate: int
) -> None:
    # parameters: offset and scale of z, the same of out, then the model's. layout: three entries, then its.
    m, rows = layout[1], layout[2]
    for i in range(m):
        work[i] = parameters[i] + parameters[m + i] * z[i]
    scratch = numba.carray(work, m + 1)
    call_step(
        layout[0], numba.carray(parameters, 2 * (m + rows) + 1)[2 * (m + rows) :], numba.carray(layout, 4)[3:],
        scratch, numba.carray(out, rows), numba.carray(jacobian, 1), scratch[m:], differentiate,
    )  # fmt: skip
    for r in range(rows):
        scale = parameters[2 * m + rows + r]
        out[r] = (out[r] - parameters[2 * m + r]) / scale
        if differentiate:
            for i in range(m):
                jacobian[r * m + i] *= parameters[m + i] / scale


class _PhysicalStructure(Structure):
    """The parameters' changes from their first guesses, in units of their sizes."""

    def __init__(self, start: Model, names: Sequence[str], ports: Ports) -> None:
        super().__init__(np.zeros(len(names)), np.full(len(names), _PRIOR_SPREAD**-2))
        self.start, self.names = cast(Physical, start), list(names)
        self.guess = np.array([self.start.parameters[name] for name in names])
        self.bounds = np.array([self.start.parameter_bounds[name] for name in names]).T
        span = self.bounds[1] - self.bounds[0]
        self.size = np.where(np.isfinite(span), span / 4, np.where(self.guess, np.abs(self.guess), 1.0))
        self.low, self.high = (self.bounds - self.guess) / self.size
        self.scaling = np.concatenate(
            [
                part
                for group in (ports.inputs, ports.outputs)
                for part in (
                    start.state_nominal,
                    group.array("nominal"),
                    start.state_scale,
                    group.array("scale"),
                )
            ]
        )

    def values(self, parameters: np.ndarray) -> dict[str, float]:
        return dict(
            zip(self.names, np.clip(self.guess + self.size * parameters, *self.bounds).tolist(), strict=True)
        )

    def kernel(self, parameters: np.ndarray) -> Kernel:
        inner = self.start.with_parameters(self.values(parameters)).kernel
        m, rows = inner.n_states + inner.n_inputs, inner.n_states + inner.n_outputs
        return inner._replace(
            address=_standardised_step.address,
            parameters=np.concatenate([self.scaling, inner.parameters]),
            layout=np.r_[inner.address, m, rows, inner.layout],
            work_size=m + inner.work_size,
        )

    def model(self, parameters: np.ndarray, ports: Ports) -> Model:
        model = self.start.with_parameters(self.values(parameters))
        if not np.array_equal(model.ports.delays, ports.delays):
            raise LumenError(
                "A parameter that sets a dead time cannot be fitted. Leave it out of `parameters`."
            )
        return model.replace(ports=ports)

    def sample_work(self, n_states: int, predictor: bool) -> float:
        return 2e-8 * n_states * (2 * n_states + len(self.names))


def fit_greybox(
    data: Data,
    model: Model | PathLike,
    *,
    parameters: str | Sequence[str] | None = None,
    effort: str = "normal",
    feedback: bool | None = None,
    seed: int = 0,
    workers: Workers | None = None,
) -> GreyBoxFit:
    """Fit the parameters of a `GreyBox` or of the engine, from several starts within their bounds.

    Args:
        parameters: Those to fit. The default is all that their bounds do not fix.
        feedback: Whether a controller set the commands. By default this is detected.
    """
    check_choice("effort", effort, EFFORTS)
    model, parameters, seed = as_model(model), name_list(parameters), as_seed(seed)
    if not hasattr(model, "parameter_bounds"):
        raise LumenError(f"A {model.family} model has no named parameters. Use `adapt` to refit it.")
    bounds = cast(Physical, model).parameter_bounds
    for name in parameters:
        check_choice("parameter", name, bounds)
    names = [name for name in dict.fromkeys(parameters or bounds) if bounds[name][0] < bounds[name][1]]
    if not names:
        raise LumenError(
            "There is nothing to fit. Give at least one parameter a low bound below its high bound."
        )
    runs, trials = read(data), Trials(EFFORTS[effort], seed, as_workers(workers))
    with threadpool_limits(1):
        training = prepare_for(model.ports, runs)
        sample = training.subset(trials.effort.samples).split()
        structure = _PhysicalStructure(model, names, training.ports)
        try:
            best = _race(structure, sample, trials)
        except DivergenceError:
            for run in runs:  # an error in the user's function says more
                model.simulate(input_matrix(model.ports, run))
            raise
        if has_feedback(sample) if feedback is None else feedback:
            gain = np.zeros((model.order, len(model.ports.outputs)))
            best = trials.train(
                [replace(best, estimate=replace(best.estimate, gain=gain))], trials.effort.iterations
            )[0]
        final = trials.finish(best, training)
        return _with_uncertainty(finished_model(final, best), structure, final)


def _race(structure: _PhysicalStructure, training: Training, trials: Trials) -> Candidate:
    field = []
    for start in range(trials.effort.starts):
        drawn = np.clip(
            0.4 * trials.random.normal(size=len(structure.names)), 0.9 * structure.low, 0.9 * structure.high
        )
        kernel = structure.kernel(parameters := drawn * (start > 0))
        typical = np.zeros(kernel.n_states)
        starts = [typical if (rest := rest_start(kernel, r)) is None else rest for r in training.records]
        field.append(
            Candidate(
                Estimate(structure, parameters, np.empty((0, kernel.n_outputs)), np.array(starts)), training
            )
        )
    best = best_of(trials.train(field, trials.affordable(field, trials.effort.iterations, 0.4), 1e-4))
    if not np.isfinite(best.score):
        raise DivergenceError(
            "The model diverges on these runs from every start. Check its equations and first guesses."
        )
    log.info("Best of %d starts: %s", len(field), best.describe())
    return trials.train([release_moving(best)], trials.affordable([best], trials.effort.iterations, 0.2))[0]


def _with_uncertainty(model: Model, structure: _PhysicalStructure, final: Candidate) -> GreyBoxFit:
    from scipy.sparse.csgraph import connected_components

    estimate, names, count = final.estimate, structure.names, len(structure.names)
    system = curvature(estimate, final.training, 0)
    add_priors(system, estimate, estimate.redundancy)
    information = system.reduced(0.0)[0] / estimate.redundancy
    covariance = np.linalg.inv(
        information + 1e-9 * np.diag(np.r_[np.zeros(count), np.ones(estimate.gain.size)])
    )
    covariance = covariance[:count, :count]
    spread = np.sqrt(covariance.diagonal())
    # A parameter is undetermined if the prior is about all that holds it, or if others can all but cancel it.
    alone = 1 / (covariance.diagonal() * information.diagonal()[:count])
    loose = np.flatnonzero((spread > 0.2 * _PRIOR_SPREAD) | ((alone < _INSEPARABLE) & (spread > 0.1)))
    correlation = (covariance / np.outer(spread, spread))[np.ix_(loose, loose)]
    total, labels = connected_components(np.abs(correlation) > 0.7, directed=False)
    on_bound = (estimate.parameters <= structure.low) | (estimate.parameters >= structure.high)
    errors = dict(zip(names, (spread * structure.size).tolist(), strict=True))
    groups = [tuple(names[i] for i in loose[labels == group]) for group in range(total)]
    summary = model.summary | {"standard_errors": errors, "inseparable": list(map(list, groups))}
    bound = [name for name, stuck in zip(names, on_bound, strict=True) if stuck]
    return GreyBoxFit(
        model.replace(summary=summary), structure.values(estimate.parameters), errors, groups, bound
    )
