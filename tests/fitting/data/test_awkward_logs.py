"""Default fits of logs as test stands make them: with bad samples, idling, long records and other rates."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.signal import lfilter

import lumen_id
from lumen_id import LumenError, Workers, fit, predict, read, validate
from lumen_id.cli import main
from lumen_id.datasets import Runs, make_run, write_table
from lumen_id.fitting import RecursiveFit
from lumen_id.fitting._checks._delays import find_delays
from lumen_id.fitting._data._preparation import prepare
from lumen_id.models import export, to_control
from lumen_id.models._series import output_matrix
from lumen_id.reports import validation_report

QUICK = {"effort": "quick", "workers": Workers(1)}
LINEAR = QUICK | {"family": "linear", "inputs": "u", "outputs": "y"}


def steps(random, samples, hold=20):
    return np.repeat(random.uniform(0.2, 0.8, samples // hold + 1), hold)[:samples]


def lag(u, pole=0.8, delay=0):
    return u[0] + lfilter([0] * (1 + delay) + [1 - pole], [1, -pole], u - u[0])


def as_run(dt=0.1, **channels):
    return make_run(dt * np.arange(len(channels["y"])), channels, roles={"u": "command"})


def plain(seed, samples=1500):
    random = np.random.default_rng(seed)
    u = steps(random, samples)
    return as_run(u=u, y=10 + 5 * lag(u) + random.normal(0, 0.01, samples))


@pytest.fixture(scope="module")
def model():
    return fit(plain(0), **LINEAR)


def test_half_a_percent_of_bad_samples_leave_the_fit_as_good(heater):
    random, runs = np.random.default_rng(0), heater.runs()
    for run in runs:
        for name in ("pressure", "temperature"):
            run[name].values[random.integers(300, size=2)] = random.choice([0, -9999, 1e30, 700], 2)
    runs[0]["u_valve"].values[100] = 65535
    spoiled = heater.fit(runs)
    counts = {name: found["count"] for name, found in spoiled.summary["outliers"].items()}
    assert counts == {"u_valve": 1, "pressure": pytest.approx(24, abs=3), "temperature": 24}
    assert not heater.model().summary["outliers"]
    # Another seed moves one fit's error by more than a fifth, so several are compared.
    errors = [
        [heater.error(heater.fit(data, family="neural", seed=seed)) for seed in range(3)]
        for data in (runs, None)
    ]
    assert np.exp(np.mean(np.log(errors[0]) - np.log(errors[1]))) < 1.2
    assert spoiled.ports.outputs.array("noise") == pytest.approx([0.01, 0.05], rel=0.2)


def test_spikes_that_hide_in_nonlinear_moves_are_found_by_the_fitted_model():
    random = np.random.default_rng(0)
    u = steps(random, 4000, 8)
    y = np.exp(4 * lag(u, 0.5)) + random.normal(0, 0.01, 4000)
    rows = 8 * random.choice(np.arange(5, 490, 8), 12, replace=False) + 2
    y[rows] += 0.8
    assert prepare(read(as_run(u=u, y=y)), "u", "y").outliers.get("y", {"count": 0})["count"] < 6
    found = fit(as_run(u=u, y=y), inputs="u", outputs="y", **QUICK)
    assert 10 <= found.summary["outliers"]["y"]["count"] <= 12
    assert {round(10 * sample["time"]) for sample in found.summary["outliers"]["y"]["first"]} <= set(rows)


def test_bad_samples_move_neither_a_warm_up_nor_a_validation_nor_a_recursive_fit(model):
    clean, spoiled = plain(1), plain(1)
    spoiled["y"].values[[70, 700, 701]] = 0, 1e200, -9999
    ours, theirs = (predict(model, run, warmup=150)["y"].values for run in (clean, spoiled))
    assert np.abs(ours - theirs).max() < 0.01
    validation = validate(model, spoiled)
    assert validation.outliers["y"]["count"] == 3 and not validation.warnings
    online = RecursiveFit(model)
    for u, y in zip(spoiled["u"].values[:800], spoiled["y"].values, strict=False):
        online.update([u], [y])
    assert np.std(predict(online.model, clean)["y"] - clean["y"]) < 0.012


@pytest.mark.parametrize("moving", [slice(60_000, None), slice(71_000, 72_000)])
def test_a_long_record_is_sampled_wherever_an_input_moves(moving):
    random, samples = np.random.default_rng(0), 100_000
    u, late = steps(random, samples), np.full(samples, 0.5)
    late[moving] = steps(random, samples, 13)[moving]
    y = lag(u) - 2 * lag(late, 0.9, 15) + random.normal(0, 0.005, samples)
    found = fit(as_run(u=u, late=late, y=y), **LINEAR | {"inputs": ["u", "late"]})
    assert found.ports.commands.delays.tolist() == [0, 15]
    assert found.linearize().static_gain()[0] == pytest.approx([1, -2], rel=0.01)


@pytest.mark.parametrize(("delay", "pole", "samples"), [(0, 0.99, 6000), (90, 0.5, 600), (900, 0.95, 8000)])
def test_dead_times_are_found_as_far_as_the_record_reaches(delay, pole, samples):
    random = np.random.default_rng(delay)
    u, late = steps(random, samples, 11), steps(random, samples, 17)
    y = lag(u) + lag(late, pole, delay) + random.normal(0, 0.003, samples)
    found = find_delays(prepare(read(as_run(u=u, late=late, y=y)), ["u", "late"], ["y"]))
    assert found == pytest.approx([0, delay, 0], abs=1)


@pytest.mark.parametrize(("start", "samples"), [(400, 1000), (30_000, 72_000)])
def test_a_whole_firing_is_learned_wherever_it_lies_in_the_idling(start, samples):
    u = np.zeros(samples)
    u[start : start + 60] = 1
    level = lag(u, 0.7, 3)
    y = 1 + 20 * level + np.random.default_rng(0).normal(0, 0.02 + 1.5 * level)
    run = as_run(u=u, y=y)
    found = fit(run, inputs="u", outputs="y", **QUICK)
    error = predict(found, run)["y"].values - 1 - 20 * level
    assert np.sqrt(np.mean(error[start : start + 80] ** 2)) < 1.5  # the roughness
    assert found.summary["samples"] <= 1000 and not found.summary["problems"]


def fast_log(seed, factor=10):
    random = np.random.default_rng(seed)
    u = np.repeat(steps(random, 1500), factor)
    y = 10 + 5 * lag(u, 0.8 ** (1 / factor)) + random.normal(0, 0.01, len(u))
    return as_run(0.1 / factor, u=u, y=y)


@pytest.mark.parametrize("causal", [True, False])
def test_a_faster_log_is_read_as_the_training_logs_were(model, causal, tmp_path):
    read(fast_log(1), rate=10, causal=causal).save(tmp_path / "slow.nc")
    model.save(tmp_path / "model.nc")
    assert list(read(tmp_path / "slow.nc")[0]) == ["u", "y"]
    for data in (read(fast_log(1), rate=10, causal=causal), read(tmp_path / "slow.nc", rate=10)):
        assert validate(tmp_path / "model.nc", data).errors["rmse"].item() < 0.011


def test_a_model_of_resampled_logs_takes_one_at_its_own_rate():
    found = fit(read(fast_log(0), rate=10), **LINEAR)
    assert found.ports.outputs[0].filtering == "causal"
    assert validate(found, plain(1)).errors["rmse"].item() < 0.015
    whole, head = (output_matrix(found.ports, run) for run in (plain(1), plain(1).isel(time=slice(99))))
    np.testing.assert_array_equal(whole[:99], head)


def test_a_model_that_explains_nothing_says_so_first(tmp_path, capsys):
    random = np.random.default_rng(0)
    write_table(as_run(u=steps(random, 1000), y=random.normal(size=1000)), log := tmp_path / "log.csv")
    main(["fit", str(log), "--inputs=u", "--outputs=y", "--model=linear", f"--out={tmp_path / 'm.nc'}"])
    assert capsys.readouterr().out.startswith("Problem: The inputs explain little of 'y'")
    assert "explain little" in validate(tmp_path / "m.nc", log).warnings[0]


def test_a_model_without_an_equilibrium_says_so_and_is_not_linearised_for_export(tmp_path):
    random = np.random.default_rng(0)
    u = steps(random, 3000) - 0.5
    found = fit(as_run(u=u, y=np.cumsum(lag(u)) + random.normal(0, 0.01, 3000)), **LINEAR)
    assert found.summary["integrating"] and "integrates" in repr(found)
    with pytest.raises(LumenError, match=r"no equilibrium at u=0\.3"):
        to_control(found, inputs=[0.3])
    assert export(found, tmp_path / "step.casadi", to="casadi").exists()


def test_predict_says_where_an_input_leaves_the_training_range(model, caplog):
    assert not predict(model, plain(0)).attrs["warnings"]
    run = plain(0)
    run["u"].values[300:320] = 2
    (warning,) = predict(model, run).attrs["warnings"]
    assert "'u' leaves its training range" in warning and "at 30 s, for 20 samples" in warning
    assert warning in caplog.text


@pytest.mark.parametrize("trouble", ["short", "unread", "no command", "still"])
def test_a_validation_that_could_assess_little_is_not_green(model, trouble, tmp_path):
    run = plain(0, 25 if trouble == "short" else 1500)
    if trouble in ("unread", "no command"):
        run["y" if trouble == "unread" else "u"].values[300:] = np.nan
    elif trouble == "still":
        run["u"].values[:], run["y"].values[:] = 0.5, 12.5
    validation = validate(model, run)
    assert validation.unassessed[0].startswith("Not assessed")
    validation_report(validation, tmp_path / "report.html")
    assert 'class="verdict"' not in (tmp_path / "report.html").read_text()
    model.save(tmp_path / "model.nc")
    Runs([run]).save(tmp_path / "run.nc")
    assert main(["validate", str(tmp_path / "model.nc"), str(tmp_path / "run.nc")]) == 1


def test_natural_mistakes_get_an_answer(model, tmp_path):
    assert fit(plain(0), **LINEAR | {"order": 2.0, "workers": 2, "seed": 1.0}).order == 2
    model.save(path := tmp_path / "model.nc")
    assert predict(path, plain(1), warmup=20.0).equals(predict(model, plain(1), warmup=20))
    assert lumen_id.adapt(str(path), plain(1), effort="quick", workers=1).order == model.order
    for options in ({"seed": -1}, {"order": 1.5}, {"order": 1e200}, {"workers": 0}, {"delays": {"u": None}}):
        with pytest.raises(LumenError):
            fit(plain(0), **LINEAR | options)
    with pytest.raises(LumenError, match="by channel"):
        fit(plain(0), **LINEAR | {"delays": 0.1})
    with pytest.raises(LumenError, match="in the order u"):
        model.equilibrium({"u": 0.5})
    for function in (predict, validate, lumen_id.adapt):
        with pytest.raises(LumenError, match="order of the arguments"):
            function(plain(0), model)


def test_the_thread_limit_reaches_a_library_that_the_family_loads(monkeypatch):
    script = """
import lumen_id, numpy as np, sys, threadpoolctl
from lumen_id.fitting import _fit
def report(*_, **__):
    pools = threadpoolctl.threadpool_info()
    sys.exit(print("torch" in sys.modules, sys.modules["torch"].get_num_threads(), {p["num_threads"] for p in pools}))
_fit.prepared = report
lumen_id.fit({"time": np.arange(9.0), "u": np.arange(9.0)}, inputs="u", outputs="y", family="ensemble")
"""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "True 1 {1}\n"
