import numpy as np
import pytest

from lumen_id import LumenError
from lumen_id.models import Channel, Channels, Ensemble, Ports, load_model
from lumen_id.models._families._ensemble import MemberNoise
from lumen_id.models._families._network import Weights

RANDOM = np.random.default_rng(0)
INPUTS = 5 + RANDOM.normal(size=(40, 2))
MEASURED = 20 + RANDOM.normal(size=(40, 3))


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(1)
    commands = [Channel(name="a", delay=2, nominal=5.0), Channel(name="b", nominal=5.0, scale=2.0)]
    outputs = [Channel(name=f"y{j}", delay=j, nominal=20.0, scale=3.0) for j in range(3)]
    shapes = [(4, 7), (4, 5), (5, 7), (3, 7), (3, 2), (2, 7)]
    members = [Weights(*(0.2 * rng.normal(size=shape) for shape in shapes)) for _ in range(3)]
    noise = MemberNoise(
        *(0.1 * rng.normal(size=shape) for shape in [(3, 4, 3), (3, 6), (3, 6, 2), (3, 2, 7)])
    )
    return Ensemble(Ports(dt=0.1, commands=Channels(commands), outputs=Channels(outputs)), members, noise)


def test_the_free_run_is_the_mean_of_the_members_and_disagreement_their_spread(model):
    runs = np.array([model.member(index).simulate(INPUTS) for index in range(3)])
    forecast = model.forecast(INPUTS)
    np.testing.assert_allclose(model.simulate(INPUTS), runs.mean(axis=0), atol=1e-8)
    np.testing.assert_allclose(forecast.mean, runs.mean(axis=0), atol=1e-8)
    np.testing.assert_allclose(forecast.disagreement, runs.std(axis=0, ddof=1), atol=1e-8)


def test_jacobians_match_differences(model):
    state = model.rest_state() + 0.3 * np.random.default_rng(2).normal(size=model.delay_lines[-1])
    point, slopes = np.r_[state, INPUTS[0]], model.linearize(state, INPUTS[0])

    def step(z):
        return np.concatenate(model.step(z[:-2], z[-2:]))

    differences = np.array(
        [(step(point + move) - step(point - move)) / 2e-6 for move in 1e-6 * np.eye(len(point))]
    )
    np.testing.assert_allclose(
        np.block([[slopes.a, slopes.b], [slopes.c, slopes.d]]), differences.T, atol=1e-7
    )


def test_one_step_is_causal_and_the_same_sample_by_sample(model):
    mean, variance = model.one_step(INPUTS, MEASURED)
    states = model.member_states(INPUTS[0])
    pieces = [model.one_step(INPUTS[k : k + 1], MEASURED[k : k + 1], states) for k in range(40)]
    np.testing.assert_array_equal(np.concatenate(pieces, axis=1), [mean, variance])

    changed = model.one_step(INPUTS, np.where(np.arange(40)[:, None] >= 20, np.nan, MEASURED))[0]
    np.testing.assert_array_equal(changed[:21], mean[:21])
    assert np.isfinite(changed).all() and not np.allclose(changed[21], mean[21])


def test_a_saved_ensemble_keeps_its_noise_model(model, tmp_path):
    model.save(tmp_path / "model.nc")
    loaded = load_model(tmp_path / "model.nc")
    np.testing.assert_array_equal(loaded.one_step(INPUTS, MEASURED), model.one_step(INPUTS, MEASURED))


def test_wrong_shapes_are_refused(model):
    with pytest.raises(LumenError, match="y0, y1, y2"):
        model.one_step(INPUTS, MEASURED[:, :2])
    with pytest.raises(LumenError, match="member_states"):
        model.one_step(INPUTS, MEASURED, model.rest_state())
