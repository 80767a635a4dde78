"""Fitting the named parameters of a physical model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numba
import numpy as np

from lumen_id._arguments import name_list
from lumen_id._errors import DivergenceError, LumenError, check_choice
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id._workers import Workers
from lumen_id.datasets import Data, read
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._checks._feedback import find_feedback
from lumen_id.fitting._data._preparation import prepare_for
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._optimiser._estimate import Structure, rest_state
from lumen_id.fitting._optimiser._optimiser import MODERATE, posterior
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._report import announced, finished_model
from lumen_id.fitting._search._trainer import ROUND_SHARE, Trainer
from lumen_id.models import Kernel, Model, Ports, StepFunction
from lumen_id.models.internal import as_model, call_step, input_matrix

_SIZES_PER_SPAN = 4  # A parameter's size is this part of its bounds' span, or without bounds its first guess.
_PRIOR_SPREAD = 3.0  # sizes: it only settles what the data leaves open
_START_SPREAD, _START_REACH = 0.4, 0.9  # of random starts: in sizes, and as a share of the way to a bound
_SHARE = 0.4  # of the budget, for the starts
_PER_DERIVATIVE = 2e-8  # seconds, for `sample_work`
# A parameter is undetermined if its standard error is this share of the prior's. It also is if others can all
# but cancel it, with this variance inflation factor, and leave this many sizes of error.
_PRIOR_SHARE, _INFLATION, _MATERIAL_ERROR = 0.2, 1e4, 0.1
_CORRELATED = 0.7  # groups the undetermined ones
_INNER_ADDRESS, _COLUMNS, _ROWS, _INNER_LAYOUT = range(4)  # the layout of `_standardised_step`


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
    # parameters: offset and scale of z, the same of out, then the model's.
    m, rows = layout[_COLUMNS], layout[_ROWS]
    for i in range(m):
        work[i] = parameters[i] + parameters[m + i] * z[i]
    scratch, own = numba.carray(work, m + 1), numba.carray(parameters, 2 * (m + rows) + 1)[2 * (m + rows) :]
    results, slopes = numba.carray(out, rows), numba.carray(jacobian, 1)
    own_layout = numba.carray(layout, _INNER_LAYOUT + 1)[_INNER_LAYOUT:]
    call_step(layout[_INNER_ADDRESS], own, own_layout, scratch, results, slopes, scratch[m:], differentiate)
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
        by_span = np.diff(self.bounds, axis=0)[0] / _SIZES_PER_SPAN
        self.size = np.where(np.isfinite(by_span), by_span, np.where(self.guess, np.abs(self.guess), 1.0))
        self.low, self.high = (self.bounds - self.guess) / self.size
        groups, centre, size = (ports.inputs, ports.outputs), start.state_nominal, start.state_scale
        self.scaling = np.hstack([np.r_[centre, g.array("nominal"), size, g.array("scale")] for g in groups])

    def values(self, parameters: np.ndarray) -> dict[str, float]:
        values = np.clip(self.guess + self.size * parameters, *self.bounds)
        return dict(zip(self.names, values.tolist(), strict=True))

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

    def sample_work(self, order: int, one_step: bool) -> float:
        return _PER_DERIVATIVE * order * (2 * order + len(self.names))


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
    trainer, model, parameters = Trainer(effort, seed, workers), as_model(model), name_list(parameters)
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
    runs = read(data)
    with one_thread():
        training = prepare_for(model.ports, runs)
        sample = training.subset(trainer.effort.samples).split()
        structure = _PhysicalStructure(model, names, training.ports)
        try:
            best = _multistart(structure, sample, trainer)
        except DivergenceError:
            for run in runs:  # an error in the user's function says more
                model.simulate(input_matrix(model.ports, run))
            raise
        if closed := find_feedback(sample, feedback).found:
            gain = np.zeros((model.order, len(model.ports.outputs)))
            with_gain = replace(best, estimate=replace(best.estimate, gain=gain))
            [best] = trainer.train([with_gain], trainer.effort.iterations)
        final = trainer.refit(best, training)
        return _with_uncertainty(announced(finished_model(final, best, feedback=closed)), structure, final)


def _multistart(structure: _PhysicalStructure, training: Training, trainer: Trainer) -> Candidate:
    draws = _START_SPREAD * trainer.random.normal(size=(trainer.effort.starts, len(structure.names)))
    draws[0], starts = 0.0, []  # the user's first guess
    for parameters in draws.clip(_START_REACH * structure.low, _START_REACH * structure.high):
        kernel = structure.kernel(parameters)
        states = [rest_state(kernel, s.inputs[0], np.zeros(kernel.n_states)) for s in training.segments]
        starts.append(Candidate.start(structure, parameters, training, initial_states=np.array(states)))
    trained = trainer.train(starts, trainer.effort.iterations, MODERATE, share=_SHARE)
    best = min(trained, key=lambda candidate: candidate.estimate.log_error(TRAIN) + (not candidate.stable))
    if best.estimate.diverged:
        raise DivergenceError(
            "The model diverges on these runs from every start. Check its equations and first guesses."
        )
    log.info("Best of %d starts: %s", len(starts), best.describe())
    return trainer.train([best], trainer.effort.iterations, share=ROUND_SHARE)[0]


def _with_uncertainty(model: Model, structure: _PhysicalStructure, final: Candidate) -> GreyBoxFit:
    from scipy.sparse.csgraph import connected_components

    estimate, names, count = final.estimate, structure.names, len(structure.names)
    information = posterior(estimate, final.training).reduced(0.0)[0] / estimate.autocorrelation_time
    ridge = 1e-9 * np.diag(np.arange(estimate.unknowns) >= count)  # The gain has no prior.
    covariance = np.linalg.inv(information + ridge)[:count, :count]
    spread, inflation = np.sqrt(covariance.diagonal()), covariance.diagonal() * information.diagonal()[:count]
    cancelled = (inflation > _INFLATION) & (spread > _MATERIAL_ERROR)
    loose = np.flatnonzero((spread > _PRIOR_SHARE * _PRIOR_SPREAD) | cancelled)
    correlation = (covariance / np.outer(spread, spread))[np.ix_(loose, loose)]
    total, labels = connected_components(np.abs(correlation) > _CORRELATED, directed=False)
    on_bound = (estimate.parameters <= structure.low) | (estimate.parameters >= structure.high)
    errors = dict(zip(names, (spread * structure.size).tolist(), strict=True))
    groups = [tuple(names[i] for i in loose[labels == group]) for group in range(total)]
    summary = model.summary | {"standard_errors": errors, "inseparable": list(map(list, groups))}
    model, values = model.replace(summary=summary), structure.values(estimate.parameters)
    bound = [name for name, stuck in zip(names, on_bound, strict=True) if stuck]
    return GreyBoxFit(model, values, errors, groups, bound)
