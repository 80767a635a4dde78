import numpy as np
import pytest

from lumen_id import DivergenceError, LumenError
from lumen_id.datasets import make_run
from lumen_id.fitting._validation._predict import predict
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models._families._network import Weights


def network(a, b, c, *, units=0, delays=(0, 0, 0, 0), noise=1e-3, error=0.0):
    rng = np.random.default_rng(1)
    n, ny = len(a), len(c)
    width = n + np.shape(b)[1] + 1
    weights = Weights(
        np.column_stack([a, b, np.zeros(n)]),
        0.1 * rng.normal(size=(n, units)),
        0.5 * rng.normal(size=(units, width)),
        np.column_stack([c, np.zeros((ny, width - n))]),
        0.3 * rng.normal(size=(ny, units)),
        0.5 * rng.normal(size=(units, width)),
    )
    commands = [Channel(name=f"u{i}", delay=delays[i]) for i in range(np.shape(b)[1])]
    outputs = [
        Channel(name=f"y{j}", unit="bar", delay=delays[2 + j], noise=noise, error=error, error_time=5.0)
        for j in range(ny)
    ]
    return Network(Ports(dt=0.1, commands=Channels(commands), outputs=Channels(outputs)), weights)


def resonant(**options):
    a = [[0.9, 0.3, 0], [-0.3, 0.9, 0], [0, 0, 0.95]]
    return network(a, [[0.3, 0], [0, 0.2], [0.2, -0.2]], [[1, 0, 0.5], [0, 1, -1]], **options)


def record(model, *, skip, seed=0, samples=200, noise=1e-3, name="run"):
    """A noisy run that starts ``skip`` samples after rest, and its true outputs."""
    rng = np.random.default_rng(seed)
    u = rng.normal(size=(skip + samples, len(model.ports.inputs)))
    truth = model.simulate(u)[skip:]
    values = np.column_stack([u[skip:], truth + noise * rng.normal(size=truth.shape)])
    channels = dict(zip(model.ports.inputs.names + model.ports.outputs.names, values.T, strict=True))
    return make_run(0.1 * np.arange(samples), channels, name=name), truth


def miss(result, truth, after):
    return np.sqrt(np.mean((result.to_array().values.T - truth)[after:] ** 2))


def test_without_warmup_the_run_starts_at_rest_and_needs_no_outputs():
    model = resonant(units=3, delays=(2, 0, 1, 3))
    run, truth = record(model, skip=0)
    result = predict(model, run.drop_vars(["y0", "y1"]))
    assert miss(result, truth, 0) < 1e-12
    assert result["y0"].attrs["units"] == "bar"
    np.testing.assert_array_equal(result["time"], run["time"])


@pytest.mark.parametrize("units", [0, 3])
@pytest.mark.parametrize("delays", [(0, 0, 0, 0), (4, 1, 0, 3)])
def test_warmup_finds_the_state_and_the_inputs_from_before_the_log(units, delays):
    model = resonant(units=units, delays=delays)
    run, truth = record(model, skip=100)
    assert miss(predict(model, run), truth, 15) > 0.02
    assert miss(predict(model, run, warmup=15), truth, 15) < 3e-4
    assert miss(predict(model, run, warmup=15), truth, 0) < 2e-3


def test_later_measurements_are_never_read():
    model = resonant(units=3, delays=(1, 0, 0, 4))
    run, _ = record(model, skip=50)
    blanked = run.copy(deep=True)
    blanked["y0"][12:], blanked["y1"][12:] = np.nan, 1e9
    assert predict(model, blanked, warmup=12).equals(predict(model, run, warmup=12))


def test_missing_samples_in_the_warmup_are_skipped():
    model = resonant(units=3)
    run, truth = record(model, skip=50)
    run["y0"][::2], run["y1"][:5] = np.nan, np.nan
    assert miss(predict(model, run, warmup=20), truth, 20) < 5e-4


def test_a_short_noisy_warmup_barely_disturbs_a_run_that_starts_at_rest():
    model = resonant(noise=1.0)
    runs = [record(model, skip=0, seed=seed, noise=1.0, samples=30) for seed in range(20)]
    assert np.median([miss(predict(model, run, warmup=4), truth, 4) for run, truth in runs]) < 0.02


def test_an_integrator_is_picked_up_far_from_nominal():
    model = network([[1, 0.01], [0, 0.99]], [[0], [0.1]], [[1, 0]], noise=1e-5, error=0.05)
    run, truth = record(model, skip=3000, noise=1e-5)
    assert abs(truth[0, 0]) > 1
    assert miss(predict(model, run, warmup=20), truth, 20) < 0.01


def test_a_long_warmup_does_not_carry_drift_over():
    model = network([[1.0]], [[0.01]], [[1.0]], error=0.05)
    run, truth = record(model, skip=0, samples=3200)
    shift = 3.0 * (np.arange(3200) > 1500)
    run["y0"] += shift
    assert miss(predict(model, run, warmup=3000), truth + shift[:, None], 3000) < 0.05


def test_several_runs_keep_their_names():
    model = resonant()
    runs = [record(model, skip=0, name=name)[0] for name in ("a", "b")]
    assert predict(model, runs).names == ["a", "b"]


def test_divergence_names_run_time_and_channel():
    model = network([[0.5, 0], [0, 1.5]], [[1], [1]], [[1, 0], [0, 1]])
    run, _ = record(model, skip=0, name="hot")
    with pytest.raises(DivergenceError, match=r"'hot'.* at \d\.\d s, first in 'y1'"):
        predict(model, run)


def test_unusable_warmups_are_refused():
    model = resonant()
    run, _ = record(model, skip=0)
    with pytest.raises(LumenError, match="0 to 200 samples"):
        predict(model, run, warmup=201)
    run["y0"][:5] = run["y1"][:5] = np.nan
    with pytest.raises(LumenError, match="hold no value of y0, y1"):
        predict(model, run, warmup=5)
