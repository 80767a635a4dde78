import json

import numpy as np
import pytest
from scipy.signal import lfilter

from lumen_id.cli import main
from lumen_id.datasets import Runs, make_run, write_table
from lumen_id.diagnosis import diagnose, fit_diagnoser, score, score_diagnoses

SAMPLES = 400


def plant(seed, broken=None):
    """Three sensors on one lag. From mid-run, one of them may read high."""
    random, after = np.random.default_rng(seed), np.arange(SAMPLES) >= SAMPLES // 2
    command = np.r_[np.zeros(20), np.repeat(random.uniform(-1, 1, SAMPLES // 20 - 1), 20)]
    state = lfilter([0, 0.3], [1, -0.7], command)
    channels = {"u_a": command, "fault": np.where(after & bool(broken), f"sensor_{broken}", "healthy")}
    for name, gain in {"a": 1, "b": 2, "c": -1}.items():
        channels[name] = 10 + gain * state + 0.02 * random.normal(size=SAMPLES) + after * (name == broken)
    return make_run(0.05 * np.arange(SAMPLES), channels, name=f"run{seed}")


@pytest.fixture(scope="module")
def diagnoser():
    from lumen_id.fitting import fit

    healthy = [plant(seed) for seed in range(8)]
    model = fit(healthy, inputs=["u_a"], outputs=["a", "b", "c"], family="linear", effort="quick")
    return fit_diagnoser(healthy, model=model)


def test_score_diagnoses_each_run_and_goes_on_past_a_bad_one(diagnoser):
    runs = [plant(10, "a"), plant(11), plant(12, "c")]
    scores = score(diagnoser, [plant(13).drop_vars("b"), *runs], label="FAULT")
    assert scores.total > 0.95
    assert "run13" in scores.skipped[0]
    assert scores.pairs == score_diagnoses([diagnose(diagnoser, r) for r in runs], runs, label="fault").pairs


def test_the_command_prints_json_or_tables_and_writes_a_report(diagnoser, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    diagnoser.save("diagnoser.nc")
    Runs([plant(10, "a"), plant(11)]).save("runs.nc")
    write_table(plant(12).drop_vars("fault"), "unlabelled.csv")
    assert main(["score", "diagnoser.nc", "runs.nc", "--label", "fault", "--json", "--report", "s.html"]) == 0
    assert json.loads(capsys.readouterr().out)["faults"]["sensor_a"]["detected"] == 1
    assert "Confusion matrix" in (tmp_path / "s.html").read_text()
    assert main(["score", "diagnoser.nc", "runs.nc", "unlabelled.csv", "--label", "fault"]) == 1
    printed = capsys.readouterr()
    assert "Of 1 faults, 1 were detected" in printed.out
    assert "unlabelled.csv" in printed.err
