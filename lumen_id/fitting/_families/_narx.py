"""Fitting a polynomial NARX model: sysidentpy ranks the terms, and the optimiser refines them."""

from collections.abc import Iterator, Sequence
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
from lumen_id.fitting._search._candidates import Candidate, best_of, ranked
from lumen_id.fitting._search._search import CandidateKind, Search, refit_all
from lumen_id.fitting._search._trainer import Trainer
from lumen_id.models import Kernel, Narx, Ports
from lumen_id.models.internal import Factor, Terms, narx_kernel, rollout

_LAGS, _DEGREES, _TERM_COUNTS = (1, 2, 3, 5, 8), (1, 2, 3), (3, 4, 6, 9, 14, 22)
_LENGTH_PER_LAG, _WINDOWS_PER_TERM = 10, 5  # samples that a lag needs of a run, and a term of the regression
_FEWEST_WINDOWS, _WINDOWS = 20, 5000
_FIRST_POOL, _LATER_POOL = 500, 1500  # nonlinear terms to choose from: for an output at first, later for all
_LINEAR_PRIOR, _PRODUCT_PRIOR = 10.0, 0.3  # standard deviations of a coefficient
_DAMPING = 1e-4  # at first, since least squares starts near the optimum
_SHARE = 0.1  # of the budget, for a round
_RACE_LAGS, _RACE_STARTS = (2, 4), 3
_CATCH_UP, _GROWTH_GAIN = 0.7, 0.3  # of the score: what training, and then further terms, may bring
_LARGER, _BOUND = 1.5, 30.0  # of the inputs that test a polynomial, and of its outputs in standard deviations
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

    def model_change(self, parameters: np.ndarray, change: np.ndarray) -> np.ndarray:
        return change

    def describe(self) -> str:
        degree, lags = max(map(len, self.terms.products)), max(lag for _, lag in self.terms.memory)
        return f"NARX model with {len(self.terms.products)} terms of degree {degree} and {lags} lags"


def narx_prior(model: Narx, freedom: float, feedback: bool) -> Structure:
    precision = np.full(len(model.coefficients), freedom**-2)
    return NarxStructure(model.terms).with_prior(model.coefficients, precision)


def _terms_of(estimate: Estimate) -> Terms:
    assert isinstance(estimate.structure, NarxStructure)
    return estimate.structure.terms


def _merit(start: Candidate) -> float:
    """Akaike's final prediction error of an untrained start, as a logarithm."""
    estimate = start.estimate
    charge = len(estimate.parameters) * estimate.autocorrelation_time / estimate.errors.counts[TRAIN].sum()
    return estimate.log_error(TRAIN) + charge if not estimate.diverged else np.inf


def _starts(
    search: Search, teacher: Candidate | None, lags: Sequence[int], degrees: Sequence[int]
) -> list[Candidate]:
    """The best least-squares models of each lag and degree.

    Sensor noise in the lagged outputs misleads a one-step ranking. So a ``teacher``'s outputs rank terms too.
    """
    sample, longest, starts = search.sample, search.sample.typical_length / _LENGTH_PER_LAG, []
    for source in [sample] if teacher is None else [sample, _denoised(sample, teacher)]:
        for depth in [search.order] if search.order else [depth for depth in lags if depth <= longest]:
            for degree in degrees:
                starts += sorted(_least_squares(search, source, depth, degree), key=_merit)[:2]
    return sorted((start for start in starts if np.isfinite(_merit(start))), key=_merit)


def _every_start(search: Search) -> list[Candidate]:
    trainer = Trainer("quick", search.trainer.new_seed(), search.trainer.workers)
    stated = search.sample.ports.delays.astype(np.float64)
    quick = replace(search, family="neural", trainer=trainer, order=None, stated=stated)
    networks = [] if search.feedback.found else train_networks(quick, network_starts(quick))
    if not (starts := _starts(search, best_of(networks) if networks else None, _LAGS, _DEGREES)):
        raise LumenError("Every NARX model diverged on these runs. Use --model neural, which cannot.")
    return starts[: 3 * search.trainer.effort.starts // 2]


def _promising_starts(search: Search) -> list[Candidate]:
    """For a race of all families: a few small polynomials, if they come near the leader untrained."""
    if (
        search.order
        or search.hidden
        or not search.entered
        or (leader := best_of(search.entered)).validation is None
    ):
        return []
    starts = _starts(search, None if search.feedback.found else leader, _RACE_LAGS, _DEGREES[1:])
    reach = (
        0.5 * np.log(leader.validation.fitted + 1e-12).mean()
        + _CATCH_UP * leader.validation.score.own_share.mean() ** 0.5
    )
    return [start for start in starts[:_RACE_STARTS] if _merit(start) < reach]


def _train(search: Search, starts: list[Candidate]) -> list[Candidate]:
    """Successive halving, which keeps a third after each round. Then the winner gains terms while that pays."""
    trainer, iterations = search.trainer, search.trainer.effort.iterations // 5
    while True:
        starts = ranked(trainer.train(starts, iterations, share=_SHARE))
        log.info("Best of %d NARX models: %s", len(starts), starts[0].describe())
        starts, iterations = starts[: max(1, len(starts) // 3)], 2 * iterations
        if len(starts) == 1:
            break
    if search.hopeless(starts[0], _GROWTH_GAIN):
        return starts
    return [trainer.grow(starts[0], partial(_extensions, search), trainer.effort.iterations // 2, _SHARE)]


def _bounded(candidates: list[Candidate]) -> list[Candidate]:
    """Those that stay in bounds on inputs that are new and somewhat larger. A polynomial need not."""

    def stays(candidate: Candidate) -> bool:
        inputs = np.concatenate([segment.inputs for segment in candidate.training.segments], dtype=np.float64)
        inputs = _LARGER * np.concatenate([inputs, inputs[::-1]])
        outputs = np.empty((len(inputs), len(candidate.training.ports.outputs)))
        rollout(candidate.estimate.kernel, candidate.estimate.initial_states[0].copy(), inputs, outputs)
        return bool((np.abs(outputs) < _BOUND).all())

    return list(filter(stays, candidates))


CANDIDATES = [CandidateKind(_every_start, _train)]
NARX = CandidateKind(
    _promising_starts,
    lambda search, starts: _bounded(_train(search, starts)),
    lambda search, finalists: _bounded(refit_all(search, finalists)),
)


def _denoised(sample: Training, teacher: Candidate) -> Training:
    """The sample with the teacher's outputs in place of the measured ones."""
    assess(teacher.estimate, teacher.training, residuals := list[np.ndarray]())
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
    root = np.linalg.cholesky(moments / np.outer(size, size) + _FIRST_RIDGE * len(size) * np.eye(len(size))).T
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
    if not (products := _products(data.ports, lags, degree, bool(search.indirect), _FIRST_POOL)):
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
    estimate = Estimate(
        NarxStructure(terms), coefficients, gain if search.feedback.found else gain[:0], states
    )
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
    return Candidate(grown, candidate.training)


def _extensions(search: Search, best: Candidate, failures: int) -> list[Candidate]:
    return [larger for degree in _DEGREES[1:] if (larger := _extended(search, best, degree))]


def _extended(search: Search, best: Candidate, degree: int) -> Candidate | None:
    """``best`` with a third more terms: those that promise most, on the Jacobian of the fit's own error."""
    ports, terms = best.training.ports, _terms_of(best.estimate)
    products = partial(
        _products, ports, feedback=bool(search.indirect), limit=_LATER_POOL // len(ports.outputs)
    )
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
    try:
        root = np.linalg.cholesky(matrix[np.ix_(order, order)])
    except np.linalg.LinAlgError:  # The terms are too much alike to be ranked.
        return None
    target = solve_triangular(root, gradient[order], lower=True)[-len(new) :]
    table = np.column_stack([root[-len(new) :, -len(new) :].T, target])
    moments = table.T @ table
    moments[-1, -1] *= 2  # Leave a part of the target unexplained, so that the matrix is positive definite.
    chosen = _rank_terms(moments, min(len(offered), max(2, len(present) // 3)))
    return _with_terms(best, [offered[i] for i in chosen])
