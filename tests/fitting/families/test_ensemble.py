import numpy as np
import pytest
import torch

from lumen_id import LumenError, Workers, fit, predict, validate
from lumen_id.datasets import Runs, make_run
from lumen_id.fitting._data._preparation import standardise
from lumen_id.fitting._families._likelihood import LikelihoodTrainer


def run_of(seed, *, low=0.0, high=1.0):
    """A lag behind a dead time, a saturating sensor, and noise that grows with the reading."""
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.uniform(low, high, 40), 12)
    x = np.full(len(u), u[0])
    for k in range(3, len(u)):
        x[k] = 0.8 * x[k - 1] + 0.2 * u[k - 3]
    y = 10 * np.tanh(1.5 * x)
    noisy = y + (0.02 + 0.2 * x**2) * rng.normal(size=len(u))
    return make_run(0.1 * np.arange(len(u)), {"u": u, "y": noisy, "y_clean": y}, name=f"run{seed}")


def fitted(**options):
    runs = [run_of(seed) for seed in range(5)]
    runs[0]["y"][100:130] = np.nan
    return fit(
        runs, inputs=["u"], outputs=["y"], family="ensemble", effort="quick", workers=Workers(1), **options
    )


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def model(request):
    return fitted(device=request.param)


def test_the_free_run_is_well_below_the_noise(model):
    run = run_of(10)
    assert np.sqrt(np.mean((predict(model, run)["y"] - run["y_clean"]) ** 2)) < 0.03


def test_intervals_hold_where_the_noise_is_low_and_where_it_is_high(model):
    quiet, loud = ([run_of(seed, low=low, high=low + 0.3) for seed in (11, 12, 13)] for low in (0.1, 0.65))
    for runs in (quiet, loud):
        assert 0.9 < validate(model, runs).errors["coverage"].item() < 0.99
    low, high = (predict(model, runs[0], interval=0.95)["y_noise"].mean() for runs in (quiet, loud))
    assert high > 2.5 * low


def test_one_step_variances_are_calibrated(model):
    run = run_of(14)
    measured = run["y"].values[:, None]
    mean, variance = model.one_step(run["u"].values[:, None], measured)
    assert 0.9 < np.mean((measured[:, None] - mean) ** 2 < 1.96**2 * variance) < 0.99


def test_members_disagree_outside_the_training_data(model):
    near, far = (predict(model, run_of(15, low=low, high=low + 0.8), interval=0.95) for low in (0.1, -1.2))
    assert far["y_disagreement"].mean() > 5 * near["y_disagreement"].mean()
    assert far["outside"].mean() > 0.9 > 0.05 > near["outside"].mean()


def test_no_tensor_of_an_update_is_left_on_the_cpu(model):
    training = standardise(Runs([run_of(0)]), model.ports)
    trainer = LikelihoodTrainer(model, model.weights, training, feedback=True, device="meta")
    trainer.step(
        np.zeros((5, 4), np.int64), np.zeros((5, 4, model.order // 5)), 1.0, np.random.default_rng(0)
    )
    assert {block.grad.device.type for group in trainer._groups for block in group} == {"meta"}


def test_an_unusable_device_is_refused():
    with pytest.raises(LumenError, match="device 'abacus'"):
        fitted(device="abacus")
