import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id._errors import LumenError
from lumen_id._workers import Workers
from lumen_id.datasets import make_run
from lumen_id.diagnosis import fit_pedm
from lumen_id.diagnosis._capability._pedm import closest_error


def plant(seed, bias=0.0):
    random = np.random.default_rng(seed)
    command = np.r_[np.zeros(20), np.repeat(random.uniform(-1, 1, 19), 20)]
    state = lfilter([0, 0.3], [1, -0.7], command)
    a, b = (gain * state + 0.02 * random.normal(size=400) for gain in (1, -2))
    return make_run(0.05 * np.arange(400), {"u": command, "a": a + bias * (np.arange(400) >= 200), "b": b})


def test_the_score_is_the_error_of_the_closest_draw():
    random = np.random.default_rng(0)
    error, spread = random.normal(size=(70, 2, 3)), random.uniform(0.1, 1, (70, 2, 3))
    error[5, :, 0], error[6] = np.nan, np.nan
    draws = np.random.default_rng(1).standard_normal((2, 3, 20))
    squares = np.delete((error[..., None] - spread[..., None] * draws) ** 2, 6, axis=0)
    found = closest_error(error, spread, 40, 1)
    np.testing.assert_allclose(np.delete(found, 6), np.nanmean(squares, axis=2).min(axis=(1, 2)), atol=1e-12)
    assert np.isnan(found[6])


def test_it_keeps_its_false_alarm_rate_and_flags_a_bias():
    runs = [plant(seed) for seed in range(12)]
    pedm = fit_pedm(
        runs, inputs=["u"], outputs=["a", "b"], false_alarm_rate=0.05, effort="quick", workers=Workers(1)
    )
    assert 0.92 < np.mean([pedm.assess(plant(seed))["capable"] for seed in range(20, 40)]) < 0.98
    assert pedm.assess(plant(50, bias=0.3))["capable"][200:].mean() < 0.1
    with pytest.raises(LumenError, match="two runs"):
        fit_pedm(runs[0], inputs=["u"], outputs=["a", "b"])
