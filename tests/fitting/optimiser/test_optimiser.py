from dataclasses import replace

import numpy as np
import pytest

from lumen_id.datasets import Runs, make_run
from lumen_id.fitting._data._preparation import standardise
from lumen_id.fitting._families._narx import NarxStructure
from lumen_id.fitting._networks._structure import Form, NetworkStructure, linear_weights
from lumen_id.fitting._optimiser._estimate import Estimate, Structure, assess
from lumen_id.fitting._optimiser._optimiser import curvature
from lumen_id.models import Channel, Channels, Ports


class ByDifferences(NetworkStructure):
    derivatives = Structure.derivatives


@pytest.mark.parametrize("at_rest", [True, False])
@pytest.mark.parametrize("predictor", [True, False])
@pytest.mark.parametrize("kind", [NetworkStructure, ByDifferences, NarxStructure])
def test_the_gradient_and_curvature_match_differences(heater, kind, predictor, at_rest):
    model = heater.model("narx" if kind is NarxStructure else "neural")
    training = standardise(heater.runs([0, 1], samples=80), model.ports)
    training.segments[0].outputs[10:20, 1] = np.nan
    training = training.with_segments(replace(s, at_rest=at_rest) for s in training.segments)
    if kind is NarxStructure:
        structure, parameters = kind(model.terms), model.coefficients
    else:
        structure, parameters = (
            kind(model.weights, Form("neural", 80), np.ones(model.order)),
            model.weights.flatten(),
        )
    random = np.random.default_rng(0)
    gain = 0.002 * random.normal(size=(model.order * predictor, 2))
    estimate = assess(Estimate(structure, parameters, gain, np.zeros((2, model.order))), training)
    system, direction = curvature(estimate, training, 0), random.normal(size=len(parameters) + gain.size)

    def residuals(step):
        moved, kept = step * direction, []
        changes = {
            "parameters": parameters + moved[: len(parameters)],
            "gain": gain + moved[len(parameters) :].reshape(gain.shape),
        }
        assess(replace(estimate, **changes), training, kept)
        return np.nan_to_num(np.concatenate(kept) / np.sqrt(estimate.variances())).ravel()

    slope = (residuals(-1e-7) - residuals(1e-7)) / 2e-7
    assert direction @ system.matrix @ direction == pytest.approx(slope @ slope, rel=2e-3)
    assert direction @ system.gradient == pytest.approx(
        slope @ residuals(0), abs=1e-3 * np.linalg.norm(slope) * 18
    )


def test_the_sketch_of_a_long_record_is_close_to_the_exact_matrix(heater, monkeypatch):
    model = heater.model("linear")
    training = standardise(heater.runs(range(4), samples=2000), model.ports)
    structure = NetworkStructure(model.weights, Form("linear", 2000), np.ones(model.order))
    estimate = assess(
        Estimate(structure, model.weights.flatten(), np.empty((0, 2)), np.zeros((4, model.order))), training
    )
    sketched = curvature(estimate, training, 0).matrix
    monkeypatch.setattr("lumen_id.fitting._optimiser._optimiser.SKETCH_ROWS", 10**4)
    exact = curvature(estimate, training, 0).matrix
    assert not np.array_equal(sketched, exact)
    np.testing.assert_allclose(sketched.diagonal(), exact.diagonal(), rtol=0.2)


def test_the_sketch_sees_every_fast_mode_of_a_free_initial_state():
    random, n, samples = np.random.default_rng(0), 6, 8000
    names = [f"y{j}" for j in range(n)]
    channels = {name: random.normal(size=samples) for name in ("u", *names)}
    ports = Ports(
        dt=1.0, commands=Channels([Channel(name="u")]), outputs=Channels(Channel(name=name) for name in names)
    )
    training = standardise(Runs([make_run(np.arange(samples), channels)]), ports).released()
    # Each output shows its own state, which is all but gone after one sample.
    weights = linear_weights(0.1 * np.eye(n, n + 2), np.eye(n, n + 2))
    structure = NetworkStructure(weights, Form("linear", samples), np.ones(n))
    estimate = assess(Estimate(structure, weights.flatten(), np.empty((0, n)), np.zeros((1, n))), training)
    [block] = curvature(estimate, training, 0).blocks
    assert np.linalg.eigvalsh(block) == pytest.approx(1, rel=0.1)
