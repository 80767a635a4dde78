"""The start that a fit takes when many sensors show the state."""

import numpy as np
import pytest

from lumen_id import Workers, fit
from lumen_id.datasets import make_run, read
from lumen_id.datasets.internal import HELD_OUT
from lumen_id.fitting._data._preparation import prepare
from lumen_id.fitting._networks import _nonlinear
from lumen_id.fitting._networks._regression import regress

SENSORS = [f"y_{j}" for j in range(6)]


def runs(count, seed=0):
    """Two tanks in series, whose outflows are curved, under six sensors."""
    random, made = np.random.default_rng(seed), []
    for number in range(count):
        u = np.repeat(random.uniform(0.3, 1.5, (40, 2)), 20, axis=0)
        x, states = np.array([u[0, 0] ** 2, (u[0, 0] / u[0, 1]) ** 2]), []
        for pump, valve in u:
            states.append(x)
            x = x + 0.3 * np.array([pump - x[0] ** 0.5, x[0] ** 0.5 - valve * x[1] ** 0.5])
        a, b = np.transpose(states)
        readings = np.array([a, b, a**0.5, b**0.5, a * b, a / (1 + b)]) + 1e-3 * random.normal(size=(6, 800))
        channels = dict(zip(["pump", "valve", *SENSORS], [*u.T, *readings], strict=True))
        made.append(make_run(np.arange(800.0), channels, name=f"run_{number}"))
    return made


def test_the_regression_finds_a_network_of_its_own_size():
    random = np.random.default_rng(0)
    z = np.c_[random.normal(size=(2000, 3)), np.ones(2000)]
    sums = z @ random.normal(size=(4, 3))
    targets = sums / np.sqrt(1 + sums**2) @ random.normal(size=(3, 5)) + z @ random.normal(size=(4, 5))
    linear, mixing, hidden = regress(z, z, targets, 0.3 * random.normal(size=(5, 4)), np.ones(4))
    sums = z @ hidden.T
    assert np.std(z @ linear.T + sums / np.sqrt(1 + sums**2) @ mixing.T - targets) < 0.01


@pytest.mark.parametrize("count", [1, 4])
def test_the_regression_sees_no_held_out_sample(count):
    training = prepare(read(runs(count)), ["pump", "valve"], SENSORS).split()
    for segment in training.segments:
        segment.outputs[segment.part == HELD_OUT] = np.inf
    seen = training.without_held_out()
    assert 0.6 < seen.samples / training.samples < 0.8
    assert all(np.isfinite(segment.outputs).all() for segment in seen.segments)


@pytest.mark.parametrize("family", ["neural", "wiener", "hammerstein"])
def test_a_regressed_start_keeps_its_family_and_beats_the_linear_model(family, monkeypatch):
    def error(family):
        options = {"family": family, "effort": "quick", "order": 3, "hidden": 8, "workers": Workers(1)}
        model = fit(runs(8), inputs=["pump", "valve"], outputs=SENSORS, **options)
        assert model.family == family
        (new,) = runs(1, seed=1)
        misses = model.simulate(np.c_[new["pump"], new["valve"]]) - np.transpose([new[n] for n in SENSORS])
        return np.exp(np.log(misses.std(axis=0)).mean())

    monkeypatch.setattr(_nonlinear, "_STARTS", [_nonlinear._Start(0, "regression")])
    assert error(family) < 0.8 * error("linear")
