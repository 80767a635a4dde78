import numpy as np
import pandas as pd
import pytest

from lumen_id import LumenError
from lumen_id.control import Command, Limit, RandomReferences, Task
from lumen_id.datasets import make_run
from lumen_id.evaluation import Evaluation, episode_metrics

TASK = Task(
    commands=(Command("u", 0, 1),),
    tracked=("y",),
    references=RandomReferences([10], [20]),
    limits=(Limit("y", high=20.5), Limit("z", low=0, enforced=False)),
    duration=19.9,
)
TIME = 0.1 * np.arange(200)


def metrics(y, reference, **metadata):
    channels = {"u": np.arange(200) % 2 / 100, "y": 0 * y, "y_true": y, "y_ref": reference, "z": TIME - 0.95}
    return episode_metrics(
        make_run(TIME[: len(y)], {n: v[: len(y)] for n, v in channels.items()}, metadata=metadata), TASK
    )


def test_a_step_by_hand():
    reference = np.where(TIME < 9.95, 10.0, 20.0)
    y = reference.copy()
    y[100:103], y[103:108] = 10.0, 21.0
    found = metrics(y, reference)
    expected = {"mape_y": (3 * 50 + 5 * 5) / 200, "iae_y": 3.5, "settled_mape_y": 0, "valve_travel": 1.99}
    expected |= {"violation_s": 0.5, "limit_s_y": 0.5, "limit_s_z": 1.0, "oscillation": 0}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert (*found["settling_s"], *found["overshoot"]) == pytest.approx((0.8, 10))


def test_a_ramp_is_no_step_and_a_step_that_never_settles_takes_its_whole_hold():
    reference = np.interp(TIME, [2, 5, 11.9, 11.95], [10, 15, 15, 20])
    assert metrics(reference.clip(0, 15), reference)["settling_s"] == pytest.approx([8.0])


def test_only_a_lasting_oscillation_counts():
    reference, wave = np.full(200, 10.0), 0.3 * np.sin(2 * np.pi * TIME / 1.2)
    assert metrics(reference + wave, reference)["oscillation"] == pytest.approx(3, rel=0.02)
    assert metrics(reference + wave * np.exp(-2 * TIME), reference)["oscillation"] < 0.05


def test_recovery_ends_with_the_last_excursion():
    reference = np.full(200, 10.0)
    y = reference.copy()
    y[55:60] = y[70:75] = 11
    assert metrics(y, reference, faults=[{"name": "leak", "onset": 5.0}])["recovery_s"] == pytest.approx(2.5)


def test_a_shutdown_is_no_way_to_a_good_score():
    found = metrics(np.full(50, 10.0), np.full(50, 10.0), shutdown=True)
    assert (found["mape_y"], found["violation_s"]) == pytest.approx((75, 15))


def test_paired_intervals_cover_the_true_difference():
    rng, count, covered = np.random.default_rng(0), 40, []
    for _ in range(100):
        shared, own = rng.exponential(1.0, count), rng.normal(0, 0.1, (2, count))
        rows = pd.DataFrame(
            {"case": 2, "controller": np.repeat(["a", "b"], count), "seed": np.tile(np.arange(count), 2)}
            | {"mape_y": (shared + own + [[0.0], [0.3]]).ravel()}
        )
        row = Evaluation(plant="", task=TASK, episodes=rows, examples={}).differences().iloc[0]
        covered.append([row[f"{name}_low"] < 0.3 < row[f"{name}_high"] for name in ("mean", "tail")])
        assert row["mean_high"] - row["mean_low"] < 0.15
    assert (np.mean(covered, axis=0) >= 0.89).all()


@pytest.mark.parametrize("method", [Evaluation.table, Evaluation.differences])
def test_a_misspelt_kind_of_episode_is_refused(method):
    result = Evaluation(plant="", task=TASK, episodes=pd.DataFrame({"kind": ["stuck"]}), examples={})
    with pytest.raises(LumenError, match="ordinary, stuck, unreachable"):
        method(result, kind="stuk")
