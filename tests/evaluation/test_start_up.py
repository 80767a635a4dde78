"""Control of a plant that is far from rest at the first sample, on a model of short runs."""

import json

import numpy as np
import pytest

from lumen_id import LumenError, fit
from lumen_id.cli import main
from lumen_id.control import PI, ModelScenario, Mpc, TrackingEnv, load_policy, run_episode
from lumen_id.datasets import channel_matrix
from lumen_id.engine import make_start_up_env, simulate, start_up_task
from lumen_id.estimators import Filter
from lumen_id.evaluation import episode_metrics, evaluate

TASK, OUTPUTS = start_up_task(), ["p_cc", "r_of", "r_gg", "t_gg", "n_ftp"]


def start_ups(runs, seed=0):
    return simulate("excitation", plant="gas-generator", runs=runs, seed=seed, scatter=True, workers=1)


@pytest.fixture(scope="module")
def model():
    delays = dict.fromkeys([*TASK.command_names, "r_of", "r_gg"], 0.04) | dict.fromkeys(
        ["p_cc", "t_gg", "n_ftp"], 0
    )
    options = {"effort": "quick", "order": 8, "hidden": 8, "delays": delays, "feedback": False, "workers": 1}
    return fit(start_ups(30), inputs=TASK.command_names, outputs=OUTPUTS, **options)


def test_a_filter_in_a_loop_forecasts_the_rise_from_its_first_samples(model):
    errors = []
    for run in start_ups(8, seed=1):
        commands, readings = channel_matrix(run, TASK.command_names), channel_matrix(run, OUTPUTS)
        estimator = Filter(model, factors="none", jumps=False, feedback=True)
        for k in range(3):
            estimator.step(commands[max(k - 1, 0)], readings[k])
        forecast = model.simulate(commands[2:13], estimator.state)[-1] + estimator.offsets
        errors.append(abs(forecast[0] / readings[12, 0] - 1))
    assert np.mean(errors) < 0.08


@pytest.mark.parametrize(("kind", "most"), [(Mpc, 22), (PI, 27)])
def test_default_controllers_bring_the_engine_up(model, kind, most):
    env, controller = make_start_up_env(), kind(model, TASK.watching(OUTPUTS))
    episodes = [episode_metrics(run_episode(env, controller, seed=seed), TASK) for seed in range(5)]
    assert not any(episode["shutdown"] for episode in episodes)
    assert np.mean([sum(episode[f"mape_{name}"] for name in TASK.tracked) for episode in episodes]) < most


def test_episodes_of_a_model_begin_where_the_logs_began(model):
    logs, task = start_ups(3, seed=2), TASK.watching(OUTPUTS)
    cold, resting = (TrackingEnv(ModelScenario(model, task, starts=starts)) for starts in (logs, None))
    pressures = {cold.reset(seed=seed)[1]["truth"]["p_cc"] for seed in range(20)}
    assert sorted(pressures) == pytest.approx(sorted(run["p_cc"].values[0] for run in logs), abs=6)
    assert resting.reset(seed=0)[1]["truth"]["p_cc"] > 60
    with pytest.raises(LumenError, match="t_gg"):
        ModelScenario(model, task, starts=logs[0].drop_vars("t_gg"))


def test_the_commands_train_and_evaluate_on_the_start_up(model, tmp_path, monkeypatch, capsys):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setattr("lumen_id.control._pi._tuning._TRIALS", 20)
    monkeypatch.chdir(tmp_path)
    model.save("model.nc")
    start_ups(3).save("logs.nc")
    training = ["train-policy", "model.nc", "--steps", "1000", "--out", "policy.nc"]
    assert main(training) != 0
    assert "--starts" in capsys.readouterr().err
    assert main([*training, "--starts", "logs.nc"]) == 0
    assert load_policy("policy.nc").summary["errors"]["p_cc"] > 5  # it has had the rise to make
    capsys.readouterr()
    options = ["--controller", "mpc,oracle-mpc,policy.nc", "--episodes", "2", "--workers", "1", "--json"]
    assert main(["evaluate", "--plant", "gas-generator", "--model", "model.nc", *options]) == 0
    mpc, oracle, _ = json.loads(capsys.readouterr().out)
    assert mpc["case"] == "start-up"
    assert sum(oracle["settled_mape"].values()) < min(sum(mpc["settled_mape"].values()), 0.3)


def test_the_options_of_the_other_engine_are_refused():
    with pytest.raises(LumenError, match="one task"):
        evaluate(3, plant="gas-generator")
    with pytest.raises(LumenError, match="gas-generator"):
        evaluate(plant="vulcain")
