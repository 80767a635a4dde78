"""Fitting a polynomial NARX model: sysidentpy ranks the terms, and the optimiser refines them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy.linalg import solve_triangular

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._data._windows import gram, typical_length, windows
from lumen_id.fitting._optimiser._optimiser import Estimate, Structure, add_priors, assess, curvature
from lumen_id.fitting._optimiser._passes import TRAIN, Derivatives
from lumen_id.fitting._search._candidates import EFFORTS, Candidate, Trials, on_all
from lumen_id.fitting._search._findings import finished_model
from lumen_id.fitting._search._search import Search
from lumen_id.models import Kernel, Model, Narx, Ports
from lumen_id.models.internal import Factor, Terms, narx_kernel

MAX_CANDIDATE_TERMS = 1500
LAGS = (1, 2, 3, 5, 8)
TERM_COUNTS = (3, 4, 6, 9, 14, 22)


class NarxStructure(Structure):
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        spread = np.array([10.0 if len(product) < 2 else 0.3 for product in terms.products])
        super().__init__(np.zeros(len(spread)), spread**-2)

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return narx_kernel(self.terms, parameters)

    def model(self, parameters: np.ndarray, ports: Ports) -> Narx:
        return Narx(ports, self.terms, parameters)

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        memory = self.terms.memory
        return Derivatives(
            rows=np.array([(memory.index((j, 1)), len(memory) + j) for j in self.terms.outputs])
        )

    def sample_work(self, n_states: int, predictor: bool) -> float:
        return 4e-7 + len(self.centre) * (1e-8 + 6e-11 * n_states**2) + 1e-9 * n_states**2

    def describe(self) -> str:
        degree, lags = max(map(len, self.terms.products)), max(lag for _, lag in self.terms.memory)
        return f"{len(self.terms.products)} terms of degree {degree}, {lags} lags"


def fit_narx(search: Search, sample: Training, training: Training) -> Model:
    denoised = None if search.feedback else _denoise(search, sample)
    best = _search_terms(sample, denoised, search.trials, lags=search.order, feedback=search.feedback)
    return finished_model(search.trials.finish(best, training), best)


def narx_prior(model: Narx, freedom: float, feedback: bool) -> Structure:
    structure = NarxStructure(model.terms)
    structure.centre, structure.precision = model.coefficients, np.full(len(model.coefficients), freedom**-2)
    return structure


def _denoise(search: Search, sample: Training) -> Training:
    """``sample`` with the outputs of a quick neural fit in place of the measured ones."""
    trials = Trials(EFFORTS["quick"], int(search.trials.random.integers(2**30)), search.trials.workers)
    quick = replace(search, family="neural", trials=trials, order=None, movable=np.zeros_like(search.movable))
    teacher, residuals = on_all(quick.run(quick.linear_models(sample)), sample), list[np.ndarray]()
    assess(teacher.estimate, teacher.training, residuals)
    pairs = zip(sample.records, residuals, strict=True)
    return replace(
        sample, records=tuple(replace(r, outputs=(r.outputs - e).astype(np.float32)) for r, e in pairs)
    )


def terms_of(estimate: Estimate) -> Terms:
    assert isinstance(estimate.structure, NarxStructure)
    return estimate.structure.terms


def rank_terms(moments: np.ndarray, count: int) -> np.ndarray:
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


def _first_guesses(
    source: Training, lags: int, degree: int, feedback: bool
) -> Iterator[tuple[Terms, np.ndarray]]:
    """Models of rising size, by least squares on the one-step error."""
    p, n_inputs = len(source.ports.outputs), len(source.ports.inputs)
    products = _products(source.ports, lags, degree, feedback, MAX_CANDIDATE_TERMS // 3)
    if not products:
        return
    unseen = [np.where(r.part[:, None] == TRAIN, r.outputs, np.nan) for r in source.records]
    records = tuple(replace(r, outputs=y) for r, y in zip(source.records, unseen, strict=True))
    inputs, outputs = windows(replace(source, records=records), lags + 1, 5000, shifted=True, complete=True)
    signals = np.concatenate([outputs, inputs], axis=2, dtype=np.float64)[:, ::-1].T.copy()
    table = np.array(
        [*(np.prod([signals[f] for f in product], axis=0) for product in products), *signals[:p, 0]]
    ).T
    if len(table) < 20:
        return
    mean = table.mean(axis=0)
    moments, count = gram(table - mean, 1e-11), len(products)
    most = min(count, TERM_COUNTS[-1], len(table) // 5)
    ranked = [rank_terms(moments[np.ix_(*[np.r_[:count, count + j]] * 2)], most) for j in range(p)]
    for size in sorted({min(size, most) for size in TERM_COUNTS}):
        chosen, coefficients = [], []
        for j, order in enumerate(ranked):
            kept = np.sort(order[:size])
            solved = np.linalg.solve(moments[np.ix_(kept, kept)], moments[kept, count + j])
            chosen += [(j, ()), *((j, products[t]) for t in kept)]
            coefficients += [mean[count + j] - mean[kept] @ solved, *solved]
        yield (
            Terms(p, n_inputs, tuple(j for j, _ in chosen), tuple(t for _, t in chosen)),
            np.array(coefficients),
        )


def _candidate(terms: Terms, coefficients: np.ndarray, training: Training, feedback: bool) -> Candidate:
    signals = [signal for signal, _ in terms.memory]
    firsts = [
        np.nan_to_num(np.r_[record.outputs[0], record.inputs[0]], nan=0.0) for record in training.records
    ]
    gain = np.array(
        [[factor == (j, 1) for j in range(terms.n_outputs)] for factor in terms.memory], np.float64
    )
    estimate = Estimate(
        NarxStructure(terms),
        coefficients,
        gain[: None if feedback else 0],
        np.take(np.array(firsts, np.float64), signals, axis=1),
    )
    return Candidate(assess(replace(estimate, damping=1e-4), training), training)


def _search_terms(
    training: Training, denoised: Training | None, trials: Trials, *, lags: int | None, feedback: bool
) -> Candidate:
    """The best NARX model on the held-out data.

    Sensor noise in the lagged outputs misleads a one-step ranking. So terms are ranked on ``denoised`` too.
    """
    field = []
    for source in (training, denoised) if denoised else (training,):
        for depth in [lags] if lags else [depth for depth in LAGS if depth <= typical_length(training) / 10]:
            for degree in (1, 2, 3):
                guesses = [
                    _candidate(*guess, training, feedback)
                    for guess in _first_guesses(source, depth, degree, feedback)
                ]
                field += sorted(guesses, key=lambda candidate: candidate.score)[:2]
    field = sorted((c for c in field if np.isfinite(c.score)), key=lambda candidate: candidate.score)
    if not field:
        raise LumenError("Every NARX model diverged on these runs. Use --model neural, which cannot.")
    field, iterations = field[: 2 * trials.effort.starts], trials.effort.iterations // 5
    while len(field) > 1:
        field = sorted(trials.train(field, trials.affordable(field, iterations, 0.1)), key=lambda c: c.score)
        log.info("Best of %d: %s", len(field), field[0].describe())
        field, iterations = field[: max(1, len(field) // 3)], 2 * iterations

    def extensions(best: Candidate, _: int) -> list[Candidate]:
        return [c for degree in (2, 3) if (c := _extended(best, degree, feedback, trials)) is not None]

    return trials.grow(field[0], extensions, trials.effort.iterations // 2, 0.1)


def _with_terms(candidate: Candidate, added: list[tuple[int, tuple[Factor, ...]]]) -> Candidate:
    """The same model with further terms, whose coefficients are zero."""
    estimate, old = candidate.estimate, terms_of(candidate.estimate)
    outputs, products = zip(*added, strict=True)
    terms = replace(old, outputs=old.outputs + outputs, products=old.products + products)
    # An added lag starts at the value of the longest one that the signal had.
    held = [
        max(((lag, i) for i, (s, lag) in enumerate(old.memory) if s == f[0] and lag <= f[1]), default=(0, 0))[
            1
        ]
        for f in terms.memory
    ]
    known = np.array([factor in old.memory for factor in terms.memory])[:, None]
    grown = Estimate(
        NarxStructure(terms),
        np.pad(estimate.parameters, (0, len(added))),
        estimate.gain[held] * known if len(estimate.gain) else estimate.gain,
        np.ascontiguousarray(estimate.starts[:, held]),
        estimate.sums,
        1e-4,
    )
    return replace(candidate, estimate=grown)


def _extended(best: Candidate, degree: int, feedback: bool, trials: Trials) -> Candidate | None:
    """``best`` with the terms that promise most, ranked this time on the Jacobian of the fit's own error."""
    ports, terms = best.training.ports, terms_of(best.estimate)
    depth, limit = max(lag for _, lag in terms.memory), MAX_CANDIDATE_TERMS // len(ports.outputs)
    curved = next(
        (c for lags in range(depth, 0, -1) if (c := _products(ports, lags, degree, feedback, limit))), []
    )
    present = set(zip(terms.outputs, terms.products, strict=True))
    pool = dict.fromkeys([*_products(ports, depth, 1, feedback, limit), *curved])
    offered = [
        (j, product) for j in range(len(ports.outputs)) for product in pool if (j, product) not in present
    ]
    if not 0 < len(offered) <= 2 * MAX_CANDIDATE_TERMS:
        return None
    whole = _with_terms(best, offered)
    trials.spent += 2 * whole.step_work
    system = curvature(whole.estimate, whole.training, 0)
    add_priors(system, whole.estimate, whole.estimate.redundancy)
    matrix, gradient = system.reduced(0.0)[:2]
    matrix[np.diag_indices(len(matrix))] *= 1 + 1e-5
    new = len(present) + np.arange(len(offered))
    order = np.r_[np.delete(np.arange(len(matrix)), new), new]
    # What the offered terms add once the present ones have been refitted.
    root = np.linalg.cholesky(matrix[np.ix_(order, order)])
    target = solve_triangular(root, gradient[order], lower=True)[-len(new) :]
    table = np.column_stack([root[-len(new) :, -len(new) :].T, target])
    moments = table.T @ table
    moments[-1, -1] *= 2
    chosen = rank_terms(moments, min(len(offered), max(2, len(present) // 3)))
    return _with_terms(best, [offered[i] for i in chosen])
