import json

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id import LumenError, Workers, load_model
from lumen_id.cli import main
from lumen_id.datasets import Runs, make_run, write_table
from lumen_id.fitting import compare
from lumen_id.fitting._compare import hold_out

OPTIONS = {"inputs": ["u"], "outputs": ["y"], "effort": "quick", "workers": Workers(1)}


def wiener_run(seed, samples=400):
    rng = np.random.default_rng(seed)
    u = np.repeat(np.r_[0, rng.uniform(-1, 1, samples // 8 - 1)], 8)
    y = np.tanh(3 * lfilter([0, 0.15], [1, -0.85], u)) + 0.02 * rng.normal(size=samples)
    return make_run(0.1 * np.arange(samples), {"u": u, "y": y}, name=f"run{seed}")


def test_the_right_family_wins_and_its_intervals_hold_on_new_runs():
    result = compare(
        [wiener_run(seed) for seed in range(4)],
        families=["linear", "hammerstein", "wiener"],
        held_out=[wiener_run(seed) for seed in range(10, 16)],
        **OPTIONS,
    )
    assert result.best.family == result.ranking["family"].values[0] == "wiener"
    assert (np.diff(result.ranking["score"]) > 0).all()
    assert result.ranking["rmse"].sel(family="wiener").item() == pytest.approx(0.02, rel=0.2)
    for family in ("linear", "wiener"):
        assert 0.9 <= result.validations[family].errors["coverage"].item() <= 0.99


def test_whole_runs_are_held_out_whatever_their_order_or_else_a_block_after_a_gap():
    runs = [wiener_run(seed) for seed in range(8)]
    for order in (runs, runs[::-1]):
        training, test = hold_out(Runs(order), ["u"])
        assert test.names == ["run3", "run7"]
        assert len(training) == 6 and not set(training.names) & set(test.names)
    (training,), (test,) = hold_out(Runs(runs[:1]), ["u"])
    assert test.sizes["time"] == 100
    assert training["time"][-1] + 0.5 < test["time"][0]


def test_bad_requests_are_refused():
    with pytest.raises(LumenError, match="Unknown model family 'arx'"):
        compare(wiener_run(0), families=["linear", "arx"], **OPTIONS)
    with pytest.raises(LumenError, match="no channel 'y'"):
        compare(wiener_run(0).drop_vars("y"), families=["linear"], **OPTIONS)


def test_the_command_ranks_draws_and_saves(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(wiener_run(0, 1200), "log.csv")
    command = "compare log.csv --inputs u --outputs y --models linear,wiener --effort quick --workers 1"
    assert main([*command.split(), "--json", "--report", "report.html", "--out", "model.nc"]) == 0
    assert [row["family"] for row in json.loads(capsys.readouterr().out)["ranking"]] == ["wiener", "linear"]
    assert load_model("model.nc").family == "wiener"
    assert "The best: wiener" in (tmp_path / "report.html").read_text()


def test_the_ranking_is_made_on_the_burn_and_not_on_the_idling_after_it():
    burn, idle = wiener_run(0, 1600), np.zeros(800)
    u = np.r_[idle, burn["u"], idle]
    y = np.tanh(3 * lfilter([0, 0.15], [1, -0.85], u)) + 0.02 * np.random.default_rng(0).normal(size=len(u))
    channels = {"u": u, "p_cc": 40 + 3 * y}
    result = compare(
        make_run(0.1 * np.arange(3200), channels), families=["wiener"], **OPTIONS | {"outputs": ["p_cc"]}
    )
    assert result.ranking["rmse"].item() < 0.2
    assert result.ranking["nrmse"].item() < 0.2  # on idling alone it would be about 1 or more
