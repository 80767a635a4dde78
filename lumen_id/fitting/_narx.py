"""Fitting a polynomial NARX model: sysidentpy ranks the terms, and the optimiser refines their coefficients."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from lumen_id._errors import LumenError
from lumen_id._progress import log
from lumen_id.fitting._candidates import Candidate, Trials, best_of
from lumen_id.fitting._optimiser import Estimate, Structure, assess
from lumen_id.fitting._passes import TRAIN, Derivatives
from lumen_id.fitting._training import Training
from lumen_id.fitting._windows import gram, typical_length, windows
from lumen_id.models._kernel import Kernel
from lumen_id.models._narx import Factor, Terms, narx_kernel

MAX_CANDIDATE_TERMS = 1500
LAGS = (1, 2, 3, 5, 8)
TERM_COUNTS = (4, 6, 9, 14, 22, 34)


class NarxStructure(Structure):
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        spread = np.array([10.0 if len(product) < 2 else 0.3 for product in terms.products])
        super().__init__(np.zeros(len(spread)), spread**-2)

    def kernel(self, parameters: np.ndarray) -> Kernel:
        return narx_kernel(self.terms, parameters)

    def derivatives(self, parameters: np.ndarray) -> Derivatives:
        base, count = self.kernel(parameters).parameters, len(parameters)
        return Derivatives.by_differences(base + np.eye(count, len(base), len(base) - count), np.ones(count))

    def describe(self) -> str:
        degree, lags = max(map(len, self.terms.products)), max(lag for _, lag in self.terms.memory)
        return f"{len(self.terms.products)} terms of degree {degree}, {lags} lags"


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


def _first_guesses(
    source: Training, lags: int, degree: int, feedback: bool
) -> Iterator[tuple[Terms, np.ndarray]]:
    """Models of rising size, by least squares on the one-step error."""
    ports = source.ports
    p, n_commands, n_inputs = len(ports.outputs), len(ports.commands), len(ports.inputs)
    factors: list[Factor] = [(j, lag) for j in range(p) for lag in range(1, lags + 1)]
    factors += [(p + i, lag) for i in range(n_commands) for lag in range(int(feedback), lags + 1)]
    factors += [(p + i, 0) for i in range(n_commands, n_inputs)]
    if degree > 1 and comb(len(factors) + degree, degree) > MAX_CANDIDATE_TERMS:
        return
    products = [c for d in range(1, degree + 1) for c in combinations_with_replacement(factors, d)]
    unseen = [np.where(r.part[:, None] == TRAIN, r.outputs, np.nan) for r in source.records]
    records = tuple(replace(r, outputs=y) for r, y in zip(source.records, unseen, strict=True))
    inputs, outputs = windows(replace(source, records=records), lags + 1, 8000, shifted=True, complete=True)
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
        np.array(firsts, np.float64)[:, signals],
    )
    return Candidate(assess(replace(estimate, damping=1e-4), training), training)


def search_narx(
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
    field, iterations = field[: 3 * trials.effort.starts], trials.effort.iterations // 5
    while len(field) > 1:
        field = sorted(trials.train(field, trials.affordable(field, iterations, 0.25)), key=lambda c: c.score)
        log.info("Best of %d: %s", len(field), field[0].describe())
        field, iterations = field[: max(1, len(field) // 3)], 2 * iterations
    return best_of(field)
