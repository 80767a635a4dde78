"""The parts of a race: scores, regressions on logs with gaps, and means of candidates."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id.datasets import Runs, make_run
from lumen_id.fitting._data._preparation import prepare
from lumen_id.fitting._networks._average import mean_of
from lumen_id.fitting._networks._structure import Form, NetworkStructure, linear_weights
from lumen_id.fitting._optimiser._estimate import assess
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import cross_validate, fitted_disturbance, fold_errors
from lumen_id.fitting._search._regressions import plain_arx
from lumen_id.models.internal import Weights

RANDOM = np.random.default_rng(0)
INPUTS = np.repeat(RANDOM.uniform(-1, 1, (100, 2)), 8, axis=0)


def folded(**outputs):
    run = make_run(np.arange(len(INPUTS)), {"u": INPUTS[:, 0], "v": INPUTS[:, 1], **outputs})
    return prepare(Runs([run]), ["u", "v"], list(outputs)).split().with_folds()


@pytest.fixture(scope="module")
def training():
    y, z = lfilter([0, 0.3], [1, -0.7], INPUTS, axis=0).T + 0.01 * np.random.default_rng(1).normal(
        size=(2, 800)
    )
    return folded(y=y, z=z)


def network(training, seed, units, delays=(0, 0, 0, 0)):
    random = np.random.default_rng(seed)
    shapes = [(2, 5), (2, units), (units, 5), (2, 5), (2, units), (units, 5)]
    weights = Weights(*(0.25 * random.normal(size=shape) for shape in shapes))
    structure = NetworkStructure(weights, Form("neural", 800), np.ones(2))
    start = Candidate.start(structure, weights.flatten(), training.with_delays(np.array(delays)))
    estimate = assess(start.estimate, start.training)
    return replace(start, estimate=estimate, validation=cross_validate(estimate, start.training, 0.2))


def precise(candidate):
    """Its cross-validation, as if its errors were a thousandth."""
    known = candidate.validation
    return replace(known, score=replace(known.score, squares=1e-6 * known.score.squares))


def test_a_fold_that_diverges_is_lost_and_not_missing(training):
    estimate = network(training, 0, 0).estimate
    lost = replace(estimate, parameters=estimate.parameters * np.nan)
    errors = fold_errors(estimate, training, 2, fitted_disturbance(estimate, training)[0], lost)
    assert errors.size and np.isinf(errors).all()


def test_a_few_missing_readings_do_not_spoil_arx():
    y = lfilter([0, 0.02], [1, -1.9, 0.96], INPUTS[:, 0]) + 1e-4 * np.random.default_rng(0).normal(size=800)
    gappy = np.where(np.arange(800) % 150 // 4 == 20, np.nan, y)
    whole, holed = (np.nanstd(plain_arx(folded(y=values)).free_run) for values in (y, gappy))
    assert holed < 1.5 * whole


@pytest.mark.parametrize("units", [0, 3])
def test_a_mean_gives_each_output_its_shares_whatever_the_dead_times(training, units):
    members = [network(training, 1, units, (2, 0, 0, 1)), network(training, 2, units, (0, 1, 3, 0))]
    shares = np.array([[0.8, 0.3], [0.2, 0.7]])
    mean = mean_of(members, shares, precise(members[0]))
    inputs = np.random.default_rng(3).uniform(-1, 1, (200, 2))
    expected = sum(
        share * member.model.simulate(inputs) for share, member in zip(shares, members, strict=True)
    )
    np.testing.assert_allclose(mean.model.simulate(inputs), expected, atol=2e-3)


def test_a_mean_of_like_models_needs_the_states_of_one(training):
    member = network(training, 1, 3)
    assert mean_of([member] * 3, np.full((3, 2), 1 / 3), precise(member)).model.order == 2


def test_a_mean_keeps_a_slow_mode_that_only_the_initial_state_shows(training):
    f, h = np.array([[0.7, 0, 0.3, 0, 0], [0, 0.999, 0, 0, 0]]), np.array([[1.0, 1, 0, 0, 0]] * 2)
    structure = NetworkStructure(weights := linear_weights(f, h), Form("linear", 800), np.ones(2))
    member = Candidate.start(structure, weights.flatten(), training.released(), initial_states=np.eye(2)[1:])
    mean = mean_of([member] * 2, np.full((2, 2), 0.5), precise(network(training, 1, 0)))
    assert np.sort(np.linalg.eigvals(mean.model.linearize().a)) == pytest.approx([0.7, 0.999])
