"""Of many sensors a few race, and the others are regressed on the winner's predictions."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import fit, predict
from lumen_id.datasets import Runs, make_run
from lumen_id.fitting._data._preparation import prepare
from lumen_id.fitting._data._representatives import representatives
from lumen_id.fitting._networks._readout import _regressed
from lumen_id.fitting._networks._structure import linear_weights
from lumen_id.fitting._search._trainer import Trainer
from lumen_id.models.internal import static_gains

NOISE, LATE = 0.03, 4
GAINS = np.array([[1.0, 0.0], [0.0, 1.0], [0.7, -0.7], [0.5, 0.9], [-0.8, 0.4], [0.9, 0.1]])
NAMES = [f"y{j}" for j in range(len(GAINS))]


@pytest.fixture(autouse=True)
def _few_are_many(monkeypatch):
    monkeypatch.setattr("lumen_id.fitting._race.MOST_RACED", 3)
    monkeypatch.setattr("lumen_id.fitting._data._representatives._REPRESENTATIVES", 2)


def run(seed, bend=0.0, noise=NOISE):
    """Two lags and six sensors. The fifth reads late, the fourth is bent, and the last has gaps."""
    random = np.random.default_rng(seed)
    u = np.repeat(np.r_[np.zeros((1, 2)), random.uniform(-1, 1, (19, 2))], 20, axis=0)
    y = (
        np.transpose([lfilter([0, 1 - a], [1, -a], x) for a, x in zip((0.6, 0.9), u.T, strict=True)])
        @ GAINS.T
    )
    y[:, 4], y[:, 3] = np.r_[np.zeros(LATE), y[:-LATE, 4]], y[:, 3] + bend * y[:, 3] ** 2
    y += noise * random.normal(size=y.shape) * [0.3, 0.3, 1, 1, 1, 1]
    y[random.random(len(y)) < 0.3 * bool(noise), 5] = np.nan
    return make_run(np.arange(len(y)), {"a": u[:, 0], "b": u[:, 1], **dict(zip(NAMES, y.T, strict=True))})


def errors(model, **options):
    truth = run(99, noise=0.0, **options)
    return np.sqrt(((predict(model, truth)[NAMES] - truth[NAMES]) ** 2).mean().to_dataarray().values)


def test_a_twin_and_a_noisy_sensor_are_passed_over():
    runs = [run(seed) for seed in range(4)]
    runs = [
        r.assign(twin=r["y0"] * 2, hum=r["y0"] * 0 + np.random.default_rng(0).normal(size=400)) for r in runs
    ]
    names = ["hum", "y0", "twin", "y1"]
    chosen = {names[j] for j in representatives(prepare(Runs(runs), ["a", "b"], names))}
    assert chosen in ({"y0", "y1"}, {"twin", "y1"})


def test_late_and_patchy_sensors_get_their_gains_with_intervals():
    model = fit(
        [run(seed) for seed in range(4)], inputs=["a", "b"], outputs=NAMES, family="linear", effort="quick"
    )
    assert model.family == "linear" and len(model.summary["raced"]) == 2
    assert (errors(model) < NOISE / 3).all() and model.summary["verdict"] == "good"
    np.testing.assert_allclose([model.summary["held_out"][name] for name in NAMES[2:]], NOISE, rtol=0.25)
    gains = static_gains(model)
    assert np.mean(np.abs(gains.value - GAINS) < gains.half_width) > 0.8 and gains.half_width.max() < 0.03


def test_a_bent_sensor_gets_hidden_units():
    model = fit([run(seed, bend=0.2) for seed in range(4)], inputs=["a", "b"], outputs=NAMES, effort="quick")
    assert "y3" not in model.summary["raced"]
    assert (errors(model, bend=0.2) < NOISE / 2).all()


def test_no_sensor_leans_on_a_state_that_the_raced_ones_do_not_show():
    random = np.random.default_rng(0)
    raced = linear_weights(np.zeros((2, 4)), np.array([[1.0, 0.0, 0.0, 0.0]]))
    points = np.column_stack([random.normal(size=(600, 3)), np.ones(600)])
    readings = points[:, :1] ** 2 + 0.1 * points[:, 1:2]
    search = SimpleNamespace(indirect=(), family=None, hidden=None, trainer=Trainer("quick", 0, 1))
    known = SimpleNamespace(score=SimpleNamespace(free_run=np.array([0.01]), own_share=np.ones(1)))
    layer, solution = _regressed(search, raced, known, points, readings, np.arange(600) // 100)
    whole = layer.joined(raced, solution.coefficients[-1], np.arange(2))
    assert len(whole.vh) and not whole.h[:, 1].any() and not whole.vh[:, 1].any()
    assert solution.fitted.item() == pytest.approx(0.1**2, rel=0.3)
