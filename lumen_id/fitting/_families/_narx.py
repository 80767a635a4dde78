"""Fitting a polynomial NARX model: sysidentpy ranks the terms, and the optimiser refines them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy.linalg import solve_triangular

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.datasets.internal import TRAIN
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import gram, windows
from lumen_id.fitting._networks._nonlinear import network_starts, train_networks
from lumen_id.fitting._optimiser._estimate import Estimate, Structure, assess
from lumen_id.fitting._optimiser._optimiser import posterior
from lumen_id.fitting._optimiser._passes import Derivatives
from lumen_id.fitting._search._candidates import Candidate, ranked
from lumen_id.fitting._search._search import CandidateKind, Search
from lumen_id.fitting._search._trainer import Trainer
from lumen_id.models import Kernel, Narx, Ports
from lumen_id.models.internal import Factor, Terms, narx_kernel

_LAGS, _DEGREES, _TERM_COUNTS = (1, 2, 3, 5, 8), (1, 2, 3), (3, 4, 6, 9, 14, 22)
_LENGTH_PER_LAG, _WINDOWS_PER_TERM = 10, 5  # samples that a lag needs of a run, and a term of the regression
_FEWEST_WINDOWS, _WINDOWS = 20, 5000
_FIRST_POOL, _LATER_POOL = 500, 1500  # nonlinear terms to choose from: for an output at first, later for all
_LINEAR_PRIOR, _PRODUCT_PRIOR = 10.0, 0.3  # standard deviations of a coefficient
_DAMPING = 1e-4  # at first, since least squares starts near the optimum
_SHARE = 0.1  # of the budget, for a round
_FIRST_RIDGE, _LATER_RIDGE = 1e-11, 1e-5
_OVERHEAD, _PER_TERM, _PER_PRODUCT, _PER_ENTRY = 4e-7, 1e-8, 6e-11, 1e-9  # seconds, for `sample_work`


class NarxStructure(Structure):
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        spread = np.array([_LINEAR_PRIOR if len(term) < 2 else _PRODUCT_PRIOR for term in terms.products])
        super().__init__(np.zeros(len(spread)), spread**-2)

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return narx_kernel(self.terms, parameters)

    def model(self, parameters: np.ndarray, ports: Ports) -> Narx:
        return Narx(ports, self.terms, parameters)

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        memory, outputs = self.terms.memory, self.terms.outputs
        return Derivatives(rows=np.array([(memory.index((j, 1)), len(memory) + j) for j in outputs]))

    def sample_work(self, order: int, one_step: bool) -> float:
        return _OVERHEAD + len(self.centre) * (_PER_TERM + _PER_PRODUCT * order**2) + _PER_ENTRY * order**2

    def describe(self) -> str:
        degree, lags = max(map(len, self.terms.products)), max(lag for _, lag in self.terms.memory)
        return f"{len(self.terms.products)} terms of degree {degree}, {lags} lags"


def narx_prior(model: Narx, freedom: float, feedback: bool) -> Structure:
    precision = np.full(len(model.coefficients), freedom**-2)
    return NarxStructure(model.terms).with_prior(model.coefficients, precision)


def _terms_of(estimate: Estimate) -> Terms:
    assert isinstance(estimate.structure, NarxStructure)
    return estimate.structure.terms


def _starts(search: Search) -> list[Candidate]:
    """The best least-squares models of each lag and degree.

    Sensor noise in the lagged outputs misleads a one-step ranking. So terms are ranked on denoised data too.
    """
    sample, longest, starts = search.sample, search.sample.typical_length / _LENGTH_PER_LAG, []
    for source in (sample,) if search.feedback else (sample, _denoised(search)):
        for depth in [search.order] if search.order else [lags for lags in _LAGS if lags <= longest]:
            for degree in _DEGREES:
                starts += ranked(_least_squares(search, source, depth, degree))[:2]
    if not (starts := ranked(start for start in starts if np.isfinite(start.score))):
        raise LumenError("Every NARX model diverged on these runs. Use --model neural, which cannot.")
    return starts[: 2 * search.trainer.effort.starts]


def _train(search: Search, starts: list[Candidate]) -> list[Candidate]:
    """Successive halving, which keeps a third after each round. Then the winner gains terms while that pays."""
    trainer, iterations = search.trainer, search.trainer.effort.iterations // 5
    while len(starts) > 1:
        starts = ranked(trainer.train(starts, iterations, share=_SHARE))
        log.info("Best of %d: %s", len(starts), starts[0].describe())
        starts, iterations = starts[: max(1, len(starts) // 3)], 2 * iterations
    return [trainer.grow(starts[0], partial(_extensions, search), trainer.effort.iterations // 2, _SHARE)]


CANDIDATES = [CandidateKind(_starts, _train)]


def _denoised(search: Search) -> Training:
    """The sample with the outputs of a quick neural fit in place of the measured ones."""
    trainer, sample = Trainer("quick", search.trainer.new_seed(), search.trainer.workers), search.sample
    quick = replace(search, family="neural", trainer=trainer, order=None, movable=search.movable & False)
    teacher, residuals = train_networks(quick, network_starts(quick))[0].on_all(sample), list[np.ndarray]()
    assess(teacher.estimate, teacher.training, residuals)
    pairs = zip(sample.segments, residuals, strict=True)
    return sample.with_segments(replace(s, outputs=(s.outputs - e).astype(np.float32)) for s, e in pairs)


def _rank_terms(moments: np.ndarray, count: int) -> np.ndarray:
    """The ``count`` most useful regressors by sysidentpy's forward orthogonal least squares.

    ``moments`` is the Gram matrix of the centred regressors and, last, the target. Its square root stands in
    for the data: it gives the same choice far faster, and has none of the exact zeros on which sysidentpy's
    Householder step fails.
    """
    from sysidentpy.model_structure_selection import FROLS

    size = np.sqrt(moments.diagonal())
    root = np.linalg.cholesky(moments / np.outer(size, size)).T
    mirror = np.random.default_rng(0).normal(size=len(root))
    root -= np.outer(2 * mirror / (mirror @ mirror), mirror @ root)
    selector = FROLS(ylag=1, xlag=1)
    selector.max_lag = 0
    return selector.error_reduction_ratio(root[:, :-1].copy(), root[:, -1:].copy(), count)[1][:count]


def _products(ports: Ports, lags: int, degree: int, feedback: bool, limit: int) -> list[tuple[Factor, ...]]:
    """Every term up to this lag and degree, or none if nonlinear ones would exceed ``limit``."""
    p, n_commands, n_inputs = len(ports.outputs), len(ports.commands), len(ports.inputs)
    factors = [(j, lag) for j in range(p) for lag in range(1, lags + 1)]
    factors += [(p + i, lag) for i in range(n_commands) for lag in range(int(feedback), lags + 1)]
    factors += [(p + i, 0) for i in range(n_commands, n_inputs)]
    if degree > 1 and comb(len(factors) + degree, degree) > limit:
        return []
    return [product for d in range(1, degree + 1) for product in combinations_with_replacement(factors, d)]


def _least_squares(search: Search, data: Training, lags: int, degree: int) -> Iterator[Candidate]:
    """Models of rising size, by least squares on the one-step error."""
    p, n_inputs = len(data.ports.outputs), len(data.ports.inputs)
    if not (products := _products(data.ports, lags, degree, search.feedback, _FIRST_POOL)):
        return
    seen = (replace(s, outputs=np.where(s.part[:, None] == TRAIN, s.outputs, np.nan)) for s in data.segments)
    inputs, outputs = windows(data.with_segments(seen), lags + 1, _WINDOWS, shifted=True, complete=True)
    if len(inputs) < _FEWEST_WINDOWS:
        return
    signals = np.concatenate([outputs, inputs], axis=2, dtype=np.float64)[:, ::-1].T.copy()
    regressors = [np.prod([signals[factor] for factor in product], axis=0) for product in products]
    table, count = np.array([*regressors, *signals[:p, 0]]).T, len(products)
    mean, most = table.mean(axis=0), min(count, _TERM_COUNTS[-1], len(table) // _WINDOWS_PER_TERM)
    moments = gram(table - mean, _FIRST_RIDGE)
    rankings = [_rank_terms(moments[np.ix_(*[np.r_[:count, count + j]] * 2)], most) for j in range(p)]
    for size in sorted({min(size, most) for size in _TERM_COUNTS}):
        chosen, coefficients = [], []
        for j, ranking in enumerate(rankings):
            kept = np.sort(ranking[:size])
            solved = np.linalg.solve(moments[np.ix_(kept, kept)], moments[kept, count + j])
            chosen += [(j, ()), *((j, products[t]) for t in kept)]
            coefficients += [mean[count + j] - mean[kept] @ solved, *solved]
        yield _candidate(search, Terms(p, n_inputs, *zip(*chosen, strict=True)), np.array(coefficients))


def _candidate(search: Search, terms: Terms, coefficients: np.ndarray) -> Candidate:
    """Its past is each segment's first sample. Under feedback, measurements replace its newest outputs."""
    firsts = np.array([np.r_[s.outputs[0], s.inputs[0]] for s in search.sample.segments], np.float64)
    states = np.take(np.nan_to_num(firsts), [signal for signal, _ in terms.memory], axis=1)
    gain = np.array([[factor == (j, 1) for j in range(terms.n_outputs)] for factor in terms.memory], float)
    estimate = Estimate(NarxStructure(terms), coefficients, gain if search.feedback else gain[:0], states)
    return Candidate(assess(replace(estimate, damping=_DAMPING), search.sample), search.sample)


def _with_terms(candidate: Candidate, added: list[tuple[int, tuple[Factor, ...]]]) -> Candidate:
    """The same model with further terms, whose coefficients are zero."""
    estimate, old = candidate.estimate, _terms_of(candidate.estimate)
    outputs, products = zip(*added, strict=True)
    terms = replace(old, outputs=old.outputs + outputs, products=old.products + products)
    # An added lag starts at the value of the longest one that the signal had.
    longest = {signal: i for i, (signal, _) in enumerate(old.memory)}
    held = [old.memory.index(f) if f in old.memory else longest.get(f[0], 0) for f in terms.memory]
    known = np.array([factor in old.memory for factor in terms.memory])[:, None]
    gain = estimate.gain[held] * known if estimate.one_step else estimate.gain
    parameters, states = np.pad(estimate.parameters, (0, len(added))), estimate.initial_states.take(held, 1)
    grown = Estimate(NarxStructure(terms), parameters, gain, states, estimate.errors, _DAMPING)
    return replace(candidate, estimate=grown)


def _extensions(search: Search, best: Candidate, failures: int) -> list[Candidate]:
    return [larger for degree in _DEGREES[1:] if (larger := _extended(search, best, degree))]


def _extended(search: Search, best: Candidate, degree: int) -> Candidate | None:
    """``best`` with a third more terms: those that promise most, on the Jacobian of the fit's own error."""
    ports, terms = best.training.ports, _terms_of(best.estimate)
    products = partial(_products, ports, feedback=search.feedback, limit=_LATER_POOL // len(ports.outputs))
    depth, present = max(lag for _, lag in terms.memory), set(zip(terms.outputs, terms.products, strict=True))
    curved = next((found for lags in range(depth, 0, -1) if (found := products(lags, degree))), [])
    pool = dict.fromkeys([*products(depth, 1), *curved])
    offered = [(j, term) for j in range(len(ports.outputs)) for term in pool if (j, term) not in present]
    if not 0 < len(offered) <= 2 * _LATER_POOL:
        return None
    search.trainer.charge([whole := _with_terms(best, offered)], 2)
    matrix, gradient, *_ = posterior(whole.estimate, whole.training).reduced(0.0)
    matrix[np.diag_indices(len(matrix))] *= 1 + _LATER_RIDGE
    new = len(present) + np.arange(len(offered))
    order = np.r_[np.delete(np.arange(len(matrix)), new), new]
    # What the offered terms add once the present ones have been refitted.
    root = np.linalg.cholesky(matrix[np.ix_(order, order)])
    target = solve_triangular(root, gradient[order], lower=True)[-len(new) :]
    table = np.column_stack([root[-len(new) :, -len(new) :].T, target])
    moments = table.T @ table
    moments[-1, -1] *= 2  # Leave a part of the target unexplained, so that the matrix is positive definite.
    chosen = _rank_terms(moments, min(len(offered), max(2, len(present) // 3)))
    return _with_terms(best, [offered[i] for i in chosen])
