"""The cross-validation to first order, against refits without each fold."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id.datasets import Runs, make_run
from lumen_id.fitting._data._preparation import prepare
from lumen_id.fitting._data._training import RACE_FOLDS
from lumen_id.fitting._networks._committee import _without
from lumen_id.fitting._networks._structure import Form, NetworkStructure, linear_weights
from lumen_id.fitting._optimiser._disturbance import Disturbance, fit_disturbance
from lumen_id.fitting._optimiser._estimate import BOX_JENKINS, FREE_RUN, INNOVATIONS, assess
from lumen_id.fitting._optimiser._optimiser import curvature, improve
from lumen_id.fitting._search._candidates import Candidate
from lumen_id.fitting._search._cross_validation import cross_validate, fitted_disturbance, fold_errors


def start(criterion):
    random = np.random.default_rng(0)
    u = np.repeat(random.normal(size=60), 10)
    y = lfilter([0, 0.3], [1, -0.7], u) + lfilter([0.05], [1, -0.9], random.normal(size=600))
    y[200:215] = np.nan
    training = prepare(Runs([make_run(np.arange(600), {"u": u, "y": y})]), ["u"], ["y"]).split().with_folds()
    weights = linear_weights(np.array([[0.6, 0.3, 0.0]]), np.array([[1.0, 0.0, 0.0]]))
    structure = NetworkStructure(weights, Form("linear", 600), np.ones(1))
    return Candidate.start(structure, weights.flatten(), training).estimate.with_criterion(
        criterion
    ), training


@pytest.mark.parametrize("criterion", [FREE_RUN, BOX_JENKINS, INNOVATIONS])
def test_one_step_of_gauss_newton_stands_in_for_a_refit(criterion):
    estimate, training = start(criterion)
    estimate = improve(estimate, training, 40, 0.0)
    found, disturbance = (
        cross_validate(estimate, training, 0.0).errors.free_run,
        fitted_disturbance(estimate, training)[0],
    )
    misses, moves = [], []
    for fold in range(RACE_FOLDS):
        refit = improve(estimate, _without(training, fold), 3, 0.0)
        exact, unmoved = (fold_errors(one, training, fold, disturbance)[0] for one in (refit, estimate))
        misses.append(np.nansum((found[training.folds == fold] - exact) ** 2))
        moves.append(np.nansum((unmoved - exact) ** 2))
    assert sum(misses) < 0.1 * sum(moves)


def test_the_box_jenkins_gradient_is_that_of_the_innovations():
    estimate, training = start(BOX_JENKINS)
    estimate = assess(replace(estimate, disturbance=Disturbance(np.array([0.9]), np.array([0.6]))), training)
    ends = [
        [
            assess(replace(estimate, parameters=moved), training).errors.squares[0, 0]
            for moved in estimate.parameters + step * np.eye(6)
        ]
        for step in (1e-6, -1e-6)
    ]
    expected = -np.subtract(*ends) / 4e-6 / estimate.variances()
    np.testing.assert_allclose(curvature(estimate, training, 0).gradient, expected, rtol=1e-3, atol=1e-2)


def test_a_disturbance_is_told_from_white_noise():
    white, fresh = np.random.default_rng(0).normal(size=(2, 20_000))
    errors = np.column_stack([white + lfilter([0.3], [1, -0.98], fresh), white])
    (decay, gain), variances = fit_disturbance([errors])
    assert 1 - decay[0] == pytest.approx(0.02, rel=0.25)
    np.testing.assert_allclose((1 - gain) * variances, 1.0, rtol=0.06)
